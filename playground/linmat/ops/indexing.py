"""`x[key]` and `x[key] = value`, where the key holds an array of indices beside integers, slices, None and `...`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..core.errors import IndexingError
from ..core.view import View
from ..engine import memory
from ..engine.array import Array
from ..plan.gather import taken_shape
from . import ids as indices
from .elementwise import assignable
from .gather import gather, scatter

_NAME = "indexing"
_BASIC = frozenset({int, slice, type(None), type(...)})


class _Selection(NamedTuple):
    source: Array
    """The array under the rest of the key."""
    ids: Any
    axis: int


def holds_indices(key: Any) -> bool:
    if type(key) is not tuple:
        return type(key) not in _BASIC and _is_array(key)
    return not _BASIC.issuperset(map(type, key)) and any(map(_is_array, key))


def _is_array(item: Any) -> bool:
    """An `Array` counts even with no axes, since using it as a number would download it."""
    return isinstance(item, Array | list | tuple | range) or getattr(item, "ndim", 0) > 0


def _selection(x: Array, key: Any) -> _Selection:
    items = key if isinstance(key, tuple) else (key,)
    places = [i for i, item in enumerate(items) if _is_array(item)]
    if len(places) > 1:
        raise IndexingError(
            f"an Array takes an array of indices on one axis at a time, and this key has {len(places)}. "
            "Index twice, or index x.reshape(-1) with rows * width + columns."
        )
    (place,) = places
    if _holds_booleans(items[place]):
        raise IndexingError(
            "an Array takes no mask as an index, because the result's shape would depend on the data. "
            "Use lm.where(mask, a, b), or x.numpy()[mask]."
        )
    ids = indices.operand(items[place], f"{_NAME}: the indices")
    view = x._view.subscript((*items[:place], slice(None), *items[place + 1 :]))
    axis = _axis_of(items, place, view)
    # As in NumPy, integers count as indices too, and if anything lies between those, their axes go first.
    advanced = [i for i, item in enumerate(items) if not (item is None or item is ... or isinstance(item, slice))]
    if advanced[-1] - advanced[0] >= len(advanced):
        view, axis = view.permute([axis, *range(axis), *range(axis + 1, view.ndim)]), 0
    return _Selection(memory.with_view(x, view), ids, axis)


def _holds_booleans(item: Any) -> bool:
    while isinstance(item, list | tuple) and item:
        item = item[0]
    return isinstance(item, bool | np.bool_) or "bool" in str(getattr(item, "dtype", ""))


def _axis_of(items: tuple[Any, ...], place: int, view: View) -> int:
    """Where the axis that `items[place]` stands for lies in the view that the other items leave."""

    def axes(part: tuple[Any, ...]) -> int:
        return sum(item is None or isinstance(item, slice) for item in part)

    if any(item is ... for item in items[:place]):
        return view.ndim - 1 - axes(items[place + 1 :])
    return axes(items[:place])


def take_at(x: Array, key: Any) -> Array:
    source, ids, axis = _selection(x, key)
    result: Array = gather(_NAME, source, ids, None, like=0, axis=axis, wraps=True)
    return result


def put_at(x: Array, key: Any, value: Any) -> None:
    target, ids, axis = _selection(x, key)
    shape = taken_shape(target.shape, axis, ids.shape)
    values = assignable(value, target, shape)
    if values.dtype is not target.dtype:
        values = values.astype(target.dtype)
    scatter(_NAME, target, ids, memory.with_view(values, values._view.broadcast(shape)), axis)
