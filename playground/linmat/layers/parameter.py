"""`Parameter`: values that a layer owns, on the devices where they are used, and in a file or on the host."""

from __future__ import annotations

import weakref
from functools import cached_property
from typing import Any

import numpy as np

from ..core.dtypes import DType, NDArray, bfloat16, decode, float64
from ..core.errors import DeviceLostError, DTypeError
from ..engine import gpu_tensors, host, memory, recording
from ..engine.array import Array, from_bits
from ..engine.device import Device, resolve
from ..engine.memory import Reload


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
    if source is dtype:
        return bits
    infinite = np.isinf(decode(bits, dtype))
    if infinite.any():
        given = decode(values, source or float64)[infinite]
        overflowed = given[np.isfinite(given)]
        if overflowed.size:
            raise DTypeError(f"{overflowed[0]} is too large for weights of {dtype}. Use a wider dtype.")
    return bits


def _read_only(bits: NDArray) -> NDArray:
    # NumPy lets a view become writable again while the array that owns the memory is.
    for part in (bits, bits.base):
        if part is not None:
            part.flags.writeable = False
    return bits


class Parameter:
    """Never changes: a layer replaces the whole object, so no device copy can be stale."""

    def __init__(self, bits: NDArray, dtype: DType, device: Device | None = None, reload: Reload | None = None) -> None:
        """Takes over contiguous `bits`, which nothing else may hold, and uploads them to `device` if there is one.

        With `reload`, which must give these very bits or None, a parameter on a GPU keeps no copy on the host.
        """
        self.dtype = dtype
        self.shape = bits.shape
        self.nbytes = bits.nbytes
        self._kept: NDArray | None = _read_only(bits)
        self._lent = weakref.ref(bits)
        """The latest host copy, for as long as somebody else holds it."""
        self._copies: dict[Device, Array] = {}
        self._reload: Reload | None = None
        if device is not None:
            self.on(device)
            if reload is not None and not device.backend.host_memory:
                self._kept, self._reload = None, reload

    @property
    def bits(self) -> NDArray:
        """The values on the host, read-only. This may read a file, so use `shape` and `nbytes` where they will do."""
        bits = self._lent() if self._kept is None else self._kept
        if bits is None:
            assert self._reload is not None
            bits = self._reload()
            if bits is None:
                # The file is of no more use, so from now on the host's copy is the one that outlives the device.
                bits = self._kept = self._downloaded()
            self._lent = weakref.ref(_read_only(bits))
        return bits

    def _downloaded(self) -> NDArray:
        for copy in list(self._copies.values()):
            if not memory.backend_of(copy).lost:
                return copy._host_bits()
        raise DeviceLostError(
            "the layer's device was lost, and the file that its weights came from has been written to since they "
            "were loaded. Load the layer again."
        )

    @cached_property
    def digest(self) -> str:
        """Names the values across processes."""
        import hashlib  # Slow to import, and only Dask needs it.

        hashed = hashlib.sha256(f"{self.dtype} {self.shape}".encode())
        hashed.update(self.bits.reshape(-1).data)
        return hashed.hexdigest()

    @staticmethod
    def copy_of(
        values: NDArray, source: DType | None, dtype: DType, device: Device, reload: Reload | None = None
    ) -> Parameter:
        """From the result of `read`. `reload` gives `values` again."""

        def reload_narrowed() -> NDArray | None:
            again = None if reload is None else reload()
            return None if again is None else narrowed(again, source, dtype)

        bits = narrowed(values, source, dtype)
        if not bits.size or np.may_share_memory(bits, values):
            bits = bits.copy()
        return Parameter(bits, dtype, device, None if reload is None else reload_narrowed)

    def on(self, device: Device) -> Array:
        """The values on `device`, uploaded again if it was lost."""
        copy = self._copies.get(device)
        if copy is None or memory.backend_of(copy).lost:
            copy = self._copies[device] = memory.constant(self.bits, self.dtype, device)
        return copy

    def export(self) -> NDArray | Array:
        """A host copy in the true dtype: an `Array` on the CPU for bfloat16, which NumPy lacks."""
        return from_bits(self.bits, self.dtype, resolve("cpu")) if self.dtype is bfloat16 else self.bits.copy()
