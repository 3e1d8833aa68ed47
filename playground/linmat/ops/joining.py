"""`concat` and `stack`."""

from __future__ import annotations

from typing import Any

from ..core import options
from ..core.errors import ArgumentError
from ..engine.call import call
from ..engine.device import DeviceLike
from ..plan.joining import Join


def concat(arrays: Any, /, axis: int | None = 0, *, out: Any = None, device: DeviceLike = None) -> Any:
    """The arrays end to end along `axis`, in their promoted dtype. With `axis=None` each is flattened first.

    >>> lm.concat([lm.arange(2), lm.arange(3)]).tolist()
    [0, 1, 0, 1, 2]
    """
    along = None if axis is None else options.integer("concat", "axis", axis)
    parts = _parts("concat", arrays)
    return call(Join("concat", len(parts), along, new_axis=False), parts, out, None, device)


def stack(arrays: Any, /, axis: int = 0, *, out: Any = None, device: DeviceLike = None) -> Any:
    """Arrays of one shape along a new `axis`, in their promoted dtype.

    >>> lm.stack([lm.arange(2), lm.arange(2) + 5], axis=1).tolist()
    [[0, 5], [1, 6]]
    """
    along = options.integer("stack", "axis", axis)
    parts = _parts("stack", arrays)
    return call(Join("stack", len(parts), along, new_axis=True), parts, out, None, device)


def _parts(name: str, arrays: Any) -> tuple[Any, ...]:
    if not isinstance(arrays, list | tuple) and len(getattr(arrays, "shape", ())) == 0:
        raise ArgumentError(f"{name} takes a list or a tuple of arrays, not {type(arrays).__name__}.")
    parts = tuple(arrays)
    if not parts:
        raise ArgumentError(f"{name} was given no arrays, and needs at least one.")
    options.required(name, **{f"arrays[{i}]": part for i, part in enumerate(parts) if part is None})
    return parts
