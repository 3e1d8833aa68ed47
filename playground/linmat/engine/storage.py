"""`Storage`: one buffer on one opened device, shared by all the arrays that view it."""

from __future__ import annotations

from ..backends.protocol import CANNOT_BLOCK, Backend, Buffer
from ..core.dtypes import NDArray
from ..core.errors import DeviceError, DeviceLostError
from . import profiling
from .device import Device


class Storage:
    __slots__ = (
        "__weakref__",
        "backend",
        "buffer",
        "checked_signs",
        "device",
        "mirror",
        "nbytes",
        "readonly",
        "shared",
    )

    def __init__(self, device: Device, backend: Backend, buffer: Buffer, nbytes: int, readonly: bool = False) -> None:
        self.device = device
        self.backend = backend
        self.buffer = buffer
        self.nbytes = nbytes
        self.readonly = readonly
        # A host copy of a GPU buffer, for values that may be needed without a read. A kernel that writes drops it.
        self.mirror: NDArray | None = None
        self.checked_signs: object = None
        """A view that was found to hold only ±1. A kernel that writes drops this too."""
        self.shared = False
        device._live[id(self)] = nbytes

    def share(self) -> None:
        """Notes that from now on the values may change with no call of ours, so nothing about them is remembered."""
        self.shared = True
        self.mirror = self.checked_signs = None

    def __del__(self) -> None:
        self.device._live.pop(id(self), None)


def require_alive(storage: Storage) -> None:
    if storage.backend.lost:
        raise DeviceLostError(f"{storage.device} was lost after this array was made, and the array with it.")


def require_blocking(backend: Backend, what: str) -> None:
    if not backend.can_block():
        raise DeviceError(f"{what} needs a blocking read from the GPU. {CANNOT_BLOCK}")


def upload(backend: Backend, data: NDArray) -> Buffer:
    """A new buffer that holds contiguous `data`."""
    buffer = backend.allocate(data.nbytes)
    send(backend, buffer, data)
    return buffer


def send(backend: Backend, buffer: Buffer, data: NDArray) -> None:
    if data.nbytes:
        backend.write(buffer, data)
        if not backend.host_memory:
            profiling.record_transfer(uploaded=data.nbytes)


def download(backend: Backend, buffer: Buffer, offset: int, into: NDArray) -> None:
    if into.nbytes:
        backend.read(buffer, offset, into)
        if not backend.host_memory:
            profiling.record_transfer(downloaded=into.nbytes)


async def download_async(backend: Backend, buffer: Buffer, offset: int, into: NDArray) -> None:
    if into.nbytes:
        await backend.read_async(buffer, offset, into)
        if not backend.host_memory:
            profiling.record_transfer(downloaded=into.nbytes)
