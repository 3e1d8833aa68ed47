"""What the layers above may do with an `Array`'s memory. Only the engine touches its `Storage`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ..backends.protocol import Backend, Buffer, Frozen, Launch
from ..core import ram
from ..core.dtypes import DType, NDArray
from ..core.excerpts import Excerpt
from ..core.view import View
from . import profiling, recording, storage
from .array import Array, from_bits
from .device import Device, resolve
from .storage import Storage

Reload: TypeAlias = Callable[[], NDArray | None]
"""Gives contiguous storage bits again from their file, or None if the file has changed."""


def allocate(view: View, device: Device) -> Array:
    """An `Array` with this dense view, whose values are whatever its memory held."""
    backend = device.backend
    made = Storage(device, backend, backend.allocate(view.nbytes), view.nbytes)
    if record := recording.current():
        record.made.add(made)
    return Array(made, view)


def require_room(device: Device, nbytes: int) -> None:
    """Refuses a large array that the host or `device` has no room for, before its values are put together."""
    if nbytes > ram.UNCHECKED_BYTES:
        ram.require(nbytes)
        device.backend.allocate(nbytes)


def constant(bits: NDArray, dtype: DType, device: Device) -> Array:
    """Contiguous `bits` that never change, on `device`. The CPU uses them where they lie."""
    backend = device.backend
    if not backend.host_memory:
        return from_bits(bits, dtype, device, mirror=False)
    frozen = Storage(device, backend, Frozen.over(bits), bits.nbytes, readonly=True)
    return Array(frozen, View.dense(dtype, bits.shape))


def loaded(bits: NDArray, dtype: DType, device: Device, origin: Excerpt | None) -> Array:
    """A copy on `device` of contiguous `bits` that came from a file."""
    # Layers and save_safetensors need the values on the host, even where they could not be read back.
    x = from_bits(bits, dtype, device, mirror=origin is None and not device.backend.can_block())
    x._storage.origin = origin
    return x


def reloader(x: object) -> Reload | None:
    """The way back to the present values of `x`, if it is an `Array` that is still as it was loaded from a file."""
    if not isinstance(x, Array) or x._storage.origin is None:
        return None
    origin, view = x._storage.origin, x._view

    def reload() -> NDArray | None:
        data = origin.read()
        return None if data is None else np.asarray(view.over(data), order="C")

    return reload


def borrowed(buffer: Buffer, nbytes: int, view: View, device: Device | None = None, readonly: bool = False) -> Array:
    """An `Array` over memory that another library owns, on `device` or on the CPU."""
    place = device or resolve("cpu")
    theirs = Storage(place, place.backend, buffer, nbytes, readonly)
    theirs.share()
    return Array(theirs, view)


def lend(x: Array) -> Buffer:
    """The buffer of `x`, for another library that may write it."""
    require_alive(x)
    x._storage.share()
    return x._storage.buffer


def layout_of(x: Array) -> View:
    return x._view


def with_view(x: Array, view: View) -> Array:
    """Another view of the same memory."""
    return Array(x._storage, view)


def backend_of(x: Array) -> Backend:
    """The one that holds `x`, which may have been lost since."""
    return x._storage.backend


def is_readonly(x: Array) -> bool:
    return x._storage.readonly


def require_alive(x: Array) -> None:
    storage.require_alive(x._storage)


def share_memory(x: Array, y: Array) -> bool:
    """Whether their buffers overlap, whatever parts of them they view."""
    ours, theirs = x._storage, y._storage
    return ours is theirs or (ours.backend is theirs.backend and storage.overlap(ours.extent, theirs.extent))


def known_bits(x: Array) -> NDArray | None:
    """The storage bits of `x`, in place, if the host has them without a read."""
    held = x._storage
    record = recording.current() if recording.active else None
    if record and record.computes(held):
        return None
    memory = held.buffer if held.backend.host_memory else held.mirror
    return None if memory is None else x._view.over(memory)


def check_values(x: Array, check: Callable[[NDArray], None], name: Hashable | None) -> bool:
    """Passes the storage bits of `x` to `check`, now and before each replay. Says whether they could be had.

    With a `name` for the check, a GPU is waited for if it can be, and a pass is remembered until `x` is written.
    """
    held, record = x._storage, recording.current() if recording.active else None
    if record and record.computes(held):
        return False
    if record:
        record.guards.append(lambda: check_values(x, check, name))
        record.inspected.add(held)
    if name is not None and held.checked == (name, x._view):
        return True
    bits = known_bits(x)
    if bits is None:
        if name is None or record or not held.backend.can_block():
            return False
        bits = x._host_bits()
    check(bits)
    # Host memory is cheap to check again, and shared memory may change with no call of ours.
    if not (held.backend.host_memory or held.shared):
        held.checked = name, x._view
    return True


def run(name: str, launch: Launch, arrays: Sequence[Array], written: Sequence[Array]) -> None:
    """Runs or records a launch that was made outside a plan, on the buffers of `arrays`."""
    first = arrays[0]._storage
    buffers: list[Any] = [x._storage.buffer for x in arrays]
    for x in written:
        x._storage.forget()
    if record := recording.current():
        record.add(first.backend, [(launch, buffers)], [x._storage for x in written])
    else:
        profiling.run(name, first.device, first.backend, [(launch, buffers)])
