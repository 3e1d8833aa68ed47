"""Row ids, and int32 `Array`s, which hold nothing else.

No kernel writes ids, so every int32 `Array` keeps its values on the host too. They can be checked without a read.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..core import ram
from ..core.dtypes import NDArray, int32
from ..core.errors import ArgumentError, DeviceError, DTypeError, IndexingError
from ..engine import array, gpu_tensors, host, recording
from ..engine.storage import Storage, require_alive, send
from . import creation


def from_host(data: Any, what: str) -> NDArray:
    """Integers as contiguous int32."""
    values, _ = host.coerce(gpu_tensors.to_host(data), what)
    result = ram.empty(values.shape, np.int32)
    if values.size and (values.dtype.kind not in "iu" or "bfloat16" in str(getattr(data, "dtype", ""))):
        raise DTypeError(f"{what} must be integers, not {getattr(data, 'dtype', values.dtype)}.")
    if values.size and not -(1 << 31) <= int(values.min()) <= int(values.max()) < 1 << 31:
        raise IndexingError(f"{what} go from {values.min()} to {values.max()}, which is out of range for int32.")
    if record := recording.current():
        record.watch(values, what)
    np.copyto(result, values, casting="unsafe")
    return result


def operand(ids: Any, what: str) -> Any:
    """An int32 `Array` as it is, and anything else as int32 on the host."""
    if not isinstance(ids, array.Array):
        return from_host(ids, what)
    if ids.dtype is not int32:
        raise DTypeError(f'{what} is an Array of {ids.dtype}. Make it with lm.asarray(ids, dtype="int32").')
    return ids


def memory(storage: Storage) -> NDArray:
    values: NDArray = storage.buffer if storage.mirror is None else storage.mirror
    return values


def values_of(ids: Any) -> NDArray:
    """The values of an `operand`, in place."""
    return ids._view.over(memory(ids._storage)) if isinstance(ids, array.Array) else ids


def check_range(ids: Any, rows: int, what: str) -> None:
    values = values_of(ids)
    if values.size and values.view(np.uint32).max() >= min(rows, 1 << 31):
        wrong = values[(values < 0) | (values >= np.int64(rows))].flat[0]
        raise IndexingError(f"{what}: row {wrong} is out of range for a table of {rows} rows.")


def copy(source: array.Array, out: array.Array | None, dtype: Any) -> array.Array:
    """A dense copy, or an assignment to `out`."""
    if source.dtype is not int32 or dtype is not int32:
        raise DTypeError(f"int32 holds only ids for take, and does not convert between {source.dtype} and {dtype}.")
    if recording.current():
        raise ArgumentError("capture cannot record a copy of int32 ids. Pass them in the shape that take needs.")
    if out is None:
        return creation.from_bits(values_of(source).copy(), int32, source.device)
    if source.device is not out.device:
        raise DeviceError(f"copy was given two devices, {source.device} and {out.device}. Use .to(device).")
    require_alive(out._storage)
    values_of(out)[...] = values_of(source)
    publish(out._storage)
    return out


def publish(storage: Storage) -> None:
    """Brings the device's ids up to date with the host's."""
    if storage.mirror is not None:
        send(storage.backend, storage.buffer, storage.mirror)
