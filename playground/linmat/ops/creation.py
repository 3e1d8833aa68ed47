"""`asarray`, `zeros` and `empty`."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..core import options, ram
from ..core.dtypes import DType, NDArray, as_dtype, encode, float32, float64, int32
from ..core.view import View
from ..engine import array, gpu_tensors, host, recording
from ..engine.call import call
from ..engine.device import Device, DeviceLike, best, chosen, resolve
from ..engine.storage import Storage, upload
from ..plan.elementwise import Arithmetic
from . import ids

# Vectors up to this size keep a host copy, so that `signs` can be checked without waiting for the GPU.
_MIRROR_BYTES = 1 << 18


def asarray(data: Any, dtype: Any = None, device: DeviceLike = None) -> array.Array:
    """`data` as an `Array`. Host data is copied, to the default device unless one is named.

    An `Array` or a GPU tensor stays on its device unless one is named. An `Array` that needs no change is returned.
    """
    wanted = None if dtype is None else as_dtype(dtype, ids=True)
    if wanted is int32 and not isinstance(data, array.Array):
        return from_bits(ids.from_host(data, "asarray: ids"), int32, chosen(device) or best())
    if gpu_tensors.is_gpu_tensor(data):
        data = gpu_tensors.copy(data, wanted)
    if isinstance(data, array.Array):
        place = data.device if device is None else resolve(device)
        if wanted is None or wanted is data.dtype:
            return data.to(place)
        return data.astype(wanted).to(place) if wanted in data.device.dtypes else data.to(place).astype(wanted)
    values, form = host.coerce(data, "asarray: data")
    place = chosen(device) or best()
    source = form.dtype("asarray: data")
    wanted = wanted or source or (float64 if float64 in place.dtypes else float32)
    place._require(wanted, "asarray")
    require_room(place, values.size * wanted.itemsize)
    bits = host.convert(values, source, wanted)
    if record := recording.current():
        record.watch(values, "asarray: data")
        # The function may write the result, so each replay starts from the uploaded values again.
        return from_bits(bits, wanted, place).copy()
    return from_bits(bits, wanted, place, mirror=bits.ndim == 1 and bits.nbytes <= _MIRROR_BYTES)


def require_room(device: Device, nbytes: int) -> None:
    """Refuses a large array that the host or `device` has no room for, before its values are put together."""
    if nbytes > ram.UNCHECKED_BYTES:
        ram.require(nbytes)
        device.backend.allocate(nbytes)


def from_bits(bits: NDArray, dtype: DType, device: Device, *, mirror: bool | None = None) -> array.Array:
    """A copy of contiguous storage bits on `device`. Ids keep a `mirror` unless told not to."""
    backend = device.backend
    storage = Storage(device, backend, upload(backend, bits), bits.nbytes)
    if (dtype is int32 if mirror is None else mirror) and not backend.host_memory:
        storage.mirror = ram.empty(bits.shape, bits.dtype)
        storage.mirror[...] = bits
    return array.Array(storage, View.dense(dtype, bits.shape))


def empty(shape: Any, dtype: Any = "float32", device: DeviceLike = None) -> array.Array:
    """An `Array` whose values are whatever its memory held."""
    return _allocate("empty", shape, dtype, device)


def zeros(shape: Any, dtype: Any = "float32", device: DeviceLike = None) -> array.Array:
    """An `Array` of zeros, filled on the device."""
    result = _allocate("zeros", shape, dtype, device)
    if result.dtype is not int32:
        call(Arithmetic("copy", (0.0).hex(), result.shape), (None,), result, result.dtype)
    return result


def _allocate(function: str, shape: Any, dtype: Any, device: DeviceLike) -> array.Array:
    view = View.dense(float32 if dtype is None else as_dtype(dtype, ids=True), options.shape(function, shape))
    place = chosen(device) or best()
    place._require(view.dtype, function)
    if view.dtype is int32:
        require_room(place, view.nbytes)
        return from_bits(encode(np.broadcast_to(np.int32(0), view.shape), int32), int32, place)
    backend = place.backend
    storage = Storage(place, backend, backend.allocate(view.nbytes), view.nbytes)
    if record := recording.current():
        record.made.add(storage)
    return array.Array(storage, view)
