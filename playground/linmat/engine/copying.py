"""Copies and casts of `Array`s, which the engine needs for itself."""

from __future__ import annotations

from typing import Any

from ..core import ram
from ..core.dtypes import DType, bool_, int32
from ..plan.elementwise import Expression
from . import memory, recording
from .array import Array
from .call import call

_COPY = Expression("copy", 1)
_CASTS = {dtype: Expression("copy", 1, ((f"as_{dtype}", (0,)),)) for dtype in (int32, bool_)}


def copy(source: Any, out: Array | None, dtype: DType) -> Array:
    """`source`, which may be a Python number, in `dtype`: as a new dense array, or broadcast into `out`."""
    is_array = type(source) is Array
    op = _COPY if dtype.is_float or (is_array and source.dtype is dtype) else _CASTS[dtype]
    if out is not None and (not is_array or source._view.shape != out._view.shape):
        op = Expression("copy", 1, op.steps, out._view.shape)
    if dtype is int32 and not (recording.active and recording.current()):
        return _copy_indices(op, source, out)
    result: Array = call(op, (source,), out, dtype)
    return result


def _copy_indices(op: Expression, source: Any, out: Array | None) -> Array:
    """Repeats the copy on the host where that knows all the values, so that they can still be checked at once."""
    values: Any = source if type(source) is int else None
    if type(source) is Array and source.dtype is int32:
        values = memory.known_bits(source)
    mirror = None if out is None else out._storage.mirror
    result: Array = call(op, (source,), out, int32)
    storage = result._storage
    if values is None or storage.shared or storage.backend.host_memory:
        return result
    if mirror is None and result.nbytes == storage.nbytes:
        mirror = ram.empty((result.size,), int32.storage)
    if mirror is not None:
        result._view.over(mirror)[...] = values
        storage.mirror = mirror
    return result
