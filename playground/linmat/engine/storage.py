"""`Storage`: one buffer on one opened device, shared by all the arrays that view it."""

from __future__ import annotations

from typing import TypeAlias
from weakref import ref

import numpy as np

from ..backends.protocol import CANNOT_BLOCK, Backend, Buffer
from ..core.dtypes import NDArray
from ..core.errors import DeviceError, DeviceLostError
from ..core.excerpts import Excerpt
from . import downloads, faults, profiling
from .device import Device

Extent: TypeAlias = tuple[int, int]
"""Where a buffer's bytes start and end."""


def extent_of(buffer: Buffer) -> Extent:
    if isinstance(buffer, np.ndarray):
        start = buffer.ctypes.data
        return start, start + buffer.nbytes
    extent: Extent = buffer.extent
    return extent


def overlap(first: Extent, second: Extent) -> bool:
    return max(first[0], second[0]) < min(first[1], second[1])


class Storage:
    __slots__ = (
        "__weakref__",
        "_extent",
        "backend",
        "buffer",
        "checked",
        "device",
        "mirror",
        "nbytes",
        "origin",
        "readonly",
        "shared",
    )

    def __init__(self, device: Device, backend: Backend, buffer: Buffer, nbytes: int, readonly: bool = False) -> None:
        self.device = device
        self.backend = backend
        self.buffer = buffer
        self.nbytes = nbytes
        self.readonly = readonly
        self.mirror: NDArray | None = None
        """A host copy of a GPU buffer, for values that may be needed without a read."""
        self.origin: Excerpt | None = None
        """The part of a file that the values were loaded from, until they are written."""
        self.checked: object = None
        """The last check that the values passed, so that it need not read them again."""
        self.shared = False
        """Whether the values may change with no call of ours, or belong to another storage too."""
        live = device._live
        live[ref(self, live.pop)] = nbytes

    def forget(self) -> None:
        """Every write must come by here, or what is known of the old values would pass for the new ones."""
        self.mirror = self.origin = self.checked = None

    def share(self) -> None:
        self.shared = True
        self.forget()

    @property
    def extent(self) -> Extent:
        try:
            return self._extent
        except AttributeError:
            self._extent: Extent = extent_of(self.buffer)
            return self._extent


def require_alive(storage: Storage) -> None:
    if storage.backend.lost:
        raise DeviceLostError(f"{storage.device} was lost after this array was made, and the array with it.")


def require_blocking(backend: Backend, what: str) -> None:
    downloads.require_allowed(backend, what)
    if not backend.can_block():
        raise DeviceError(f"{what} needs a blocking read from the GPU. {CANNOT_BLOCK}")


def read_origin(origin: Excerpt) -> NDArray:
    """For a browser that cannot block, where the file is the only other place that has the values."""
    data = origin.read()
    if data is None:
        raise DeviceError(
            f"{origin.file.name} was changed after this array was loaded from it, so its values need a blocking read "
            f"from the GPU. {CANNOT_BLOCK}"
        )
    return data


def upload(backend: Backend, data: NDArray) -> Buffer:
    """A new buffer that holds contiguous `data`."""
    buffer = backend.allocate(data.nbytes)
    if data.nbytes:
        backend.write(buffer, data)
        if not backend.host_memory:
            profiling.record_transfer(uploaded=data.nbytes)
    return buffer


def download(backend: Backend, buffer: Buffer, offset: int, into: NDArray) -> None:
    """Call `require_blocking` first."""
    if into.nbytes:
        backend.read(buffer, offset, into)
        if not backend.host_memory:
            profiling.record_transfer(downloaded=into.nbytes)
    if faults.unchecked:
        faults.check(backend)


async def download_async(backend: Backend, buffer: Buffer, offset: int, into: NDArray) -> None:
    downloads.require_allowed(backend, "Array.numpy_async()")
    if into.nbytes:
        await backend.read_async(buffer, offset, into)
        if not backend.host_memory:
            profiling.record_transfer(downloaded=into.nbytes)
    await faults.check_async(backend)
