"""`Parameter`: values that a layer owns, on the host and on the devices where they are used."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from ..core.dtypes import DType, NDArray, bfloat16, decode, float64
from ..core.errors import DTypeError
from ..engine import gpu_tensors, host, memory, recording
from ..engine.array import Array, from_bits
from ..engine.device import Device, resolve


def read(data: Any, what: str) -> tuple[NDArray, DType | None]:
    """Any kind of array on the host, and its dtype. bfloat16 comes as its bits."""
    data = gpu_tensors.owned(data)
    if isinstance(data, Array):
        return data._host_bits(), data.dtype
    values, form = host.coerce(data, what)
    if record := recording.current():
        record.watch(values, what)
    return values, form.dtype(what)


def narrowed(values: NDArray, source: DType | None, dtype: DType) -> NDArray:
    """The result of `read` as bits of `dtype`, unless a finite value would become infinite."""
    bits = host.convert(values, source, dtype)
    if source is not dtype:
        overflow = np.isinf(decode(bits, dtype))
        if overflow.any() and np.isfinite(lost := decode(values, source or float64)[overflow]).any():
            raise DTypeError(f"{lost[np.isfinite(lost)][0]} is too large for weights of {dtype}. Use a wider dtype.")
    return bits


class Parameter:
    """Never changes: a layer replaces the whole object, so no device copy can be stale."""

    def __init__(self, bits: NDArray, dtype: DType, device: Device | None = None) -> None:
        """Takes over contiguous `bits`, which nothing else may hold, and uploads them to `device` if there is one."""
        self.bits = bits
        self.dtype = dtype
        # NumPy lets a view become writable again while the array that owns the memory is.
        for part in (bits, bits.base):
            if part is not None:
                part.flags.writeable = False
        self._copies: dict[Device, Array] = {}
        if device is not None:
            self.on(device)

    @cached_property
    def digest(self) -> str:
        """Names the values across processes."""
        import hashlib  # Slow to import, and only Dask needs it.

        hashed = hashlib.sha256(f"{self.dtype} {self.bits.shape}".encode())
        hashed.update(self.bits.reshape(-1).data)
        return hashed.hexdigest()

    @staticmethod
    def copy_of(values: NDArray, source: DType | None, dtype: DType, device: Device) -> Parameter:
        """From the result of `read`."""
        bits = narrowed(values, source, dtype)
        return Parameter(bits.copy() if not bits.size or np.may_share_memory(bits, values) else bits, dtype, device)

    def on(self, device: Device) -> Array:
        """The values on `device`, uploaded again if it was lost."""
        copy = self._copies.get(device)
        if copy is None or memory.backend_of(copy).lost:
            copy = self._copies[device] = memory.constant(self.bits, self.dtype, device)
        return copy

    def export(self) -> NDArray | Array:
        """A host copy in the true dtype: an `Array` on the CPU for bfloat16, which NumPy lacks."""
        return from_bits(self.bits, self.dtype, resolve("cpu")) if self.dtype is bfloat16 else self.bits.copy()
