"""`take`, and the calls behind `x[ids]` and `x[ids] = values`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core import options
from ..core.dtypes import int32
from ..core.view import normalize_axis
from ..engine import host
from ..engine.array import Array
from ..engine.call import call
from ..engine.device import DeviceLike
from ..engine.profiling import Report
from ..plan.gather import Put, Take
from ..plan.operation import Operation
from . import ids as indices


def take(
    table: Any, ids: Any, axis: int = 0, *, out: Any = None, out_dtype: Any = None, device: DeviceLike = None
) -> Any:
    """The slices of `table` along `axis` that `ids` name: integers of any shape, or an int32 `Array`.

    Negative ids are refused; `table[ids]` counts them from the end.

    >>> lm.take([[1, 2], [3, 4]], [1, 1, 0]).tolist()
    [[3.0, 4.0], [3.0, 4.0], [1.0, 2.0]]
    >>> lm.take([[1, 2], [3, 4]], [1], axis=1).tolist()
    [[2.0], [4.0]]
    """
    options.required("take", table=table, ids=ids)
    return gather("take", table, ids, out, out_dtype, device, axis=options.integer("take", "axis", axis))


def gather(
    name: str,
    table: Any,
    ids: Any,
    out: Any,
    out_dtype: Any = None,
    device: DeviceLike = None,
    like: int | None = None,
    report: Report | None = None,
    *,
    axis: int = 0,
    wraps: bool = False,
) -> Any:
    given = indices.operand(ids, f"{name}: ids")
    shape = tuple(table.shape) if hasattr(table, "shape") else host.coerce(table, f"{name}: table")[0].shape
    checked = not shape or indices.check_range(given, shape[normalize_axis(name, axis, shape)], name, wraps)
    return look_up(
        Take(name, axis, wraps, checked, exact=isinstance(table, Array)),
        (table, given),
        ids,
        out,
        out_dtype,
        device,
        like,
        report,
    )


def look_up(
    op: Operation,
    operands: Sequence[Any],
    ids: Any,
    out: Any,
    out_dtype: Any = None,
    device: DeviceLike = None,
    like: int | None = None,
    report: Report | None = None,
) -> Any:
    """Runs an operation whose second operand is the `indices.operand` of the caller's `ids`."""
    if not host.is_torch(ids):
        return call(op, operands, out, out_dtype, device, like, report)
    # A tensor of ids went through the host to be checked, but it still decides the kind and place of the result.
    table, given, *others = operands
    result = call(op, (table, host.to_torch(given, int32), *others), out, out_dtype, device, like, report)
    return result.to(ids.device) if like is not None and out is None else result


def scatter(name: str, target: Array, ids: Any, values: Array, axis: int) -> None:
    """`ids` is an `indices.operand`, and `values` has the shape of the slices that it names."""
    length = target.shape[axis]
    checked = indices.check_range(ids, length, name, wraps=True)
    distinct = not isinstance(ids, Array) and len(np.unique(ids % max(length, 1))) == ids.size
    call(Put(name, target.shape, axis, True, checked, distinct), (values, ids), target, target.dtype)
