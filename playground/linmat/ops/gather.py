"""`take`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..core import options
from ..core.dtypes import int32
from ..engine import host
from ..engine.call import call
from ..engine.device import DeviceLike
from ..engine.profiling import Report
from ..plan.gather import Take
from ..plan.operation import Operation
from . import ids as row_ids


def take(table: Any, ids: Any, *, out: Any = None, out_dtype: Any = None, device: DeviceLike = None) -> Any:
    """The rows `table[ids]`, for integer `ids` of any shape, or an int32 `Array`. Negative ids are refused.

    >>> lm.take([[1, 2], [3, 4]], [1, 1, 0]).tolist()
    [[3.0, 4.0], [3.0, 4.0], [1.0, 2.0]]
    """
    options.required("take", table=table, ids=ids)
    return gather("take", table, ids, out, out_dtype, device)


def gather(
    name: str,
    table: Any,
    ids: Any,
    out: Any,
    out_dtype: Any = None,
    device: DeviceLike = None,
    like: int | None = None,
    report: Report | None = None,
) -> Any:
    shape = table.shape if hasattr(table, "shape") else host.coerce(table, f"{name}: table")[0].shape
    return look_up(Take(name), (table, ids), shape[0] if shape else None, out, out_dtype, device, like, report)


def look_up(
    op: Operation,
    operands: Sequence[Any],
    rows: int | None,
    out: Any,
    out_dtype: Any = None,
    device: DeviceLike = None,
    like: int | None = None,
    report: Report | None = None,
) -> Any:
    """Runs an operation whose second operand is ids into a table of so many `rows`."""
    table, ids, *others = operands
    checked = row_ids.operand(ids, f"{op.name}: ids")
    if rows is not None:
        row_ids.check_range(checked, rows, op.name)
    if not host.is_torch(ids):
        return call(op, (table, checked, *others), out, out_dtype, device, like, report)
    # The ids went through the host to be checked, but they still decide the kind and place of the result.
    result = call(op, (table, host.to_torch(checked, int32), *others), out, out_dtype, device, like, report)
    return result.to(ids.device) if like is not None and out is None else result
