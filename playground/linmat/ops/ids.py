"""Indices: how they become int32, and their check on the host."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..core import ram
from ..core.dtypes import NDArray, int32
from ..core.errors import DTypeError, IndexingError
from ..engine import gpu_tensors, host, memory, recording
from ..engine.array import Array


def from_host(data: Any, what: str, *, booleans: bool = False) -> NDArray:
    """Integers as contiguous int32."""
    values, _ = host.coerce(gpu_tensors.to_host(data), what)
    result = ram.empty(values.shape, np.int32)
    kinds = "biu" if booleans else "iu"
    if values.size and (values.dtype.kind not in kinds or "bfloat16" in str(getattr(data, "dtype", ""))):
        raise DTypeError(f"{what} must be integers, not {getattr(data, 'dtype', values.dtype)}.")
    host.require_int32(values, what)
    if record := recording.current():
        record.watch(values, what)
    np.copyto(result, values, casting="unsafe")
    return result


def operand(ids: Any, what: str) -> Any:
    """An int32 `Array` as it is, and anything else as int32 on the host."""
    if not isinstance(ids, Array):
        return from_host(ids, what)
    if ids.dtype is not int32:
        raise DTypeError(f'{what} is an Array of {ids.dtype}. Make it with lm.asarray(ids, dtype="int32").')
    return ids


def check_range(ids: Any, rows: int, what: str, wraps: bool = False) -> bool:
    """Checks an `operand`, if the host knows its values. Says whether it did. With `wraps`, they may be negative."""

    def check(values: NDArray) -> None:
        least = -rows if wraps else 0
        if values.size and not least <= int(values.min()) <= int(values.max()) < rows:
            wrong = values[(values < np.int64(least)) | (values >= np.int64(rows))].flat[0]
            raise IndexingError(f"{what}: row {wrong} is out of range for a table of {rows} rows.")

    if isinstance(ids, Array):
        return memory.check_values(ids, check, None)
    check(ids)
    return True
