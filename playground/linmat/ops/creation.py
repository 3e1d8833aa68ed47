"""`asarray`, `zeros` and `empty`."""

from __future__ import annotations

from typing import Any

from ..core import options
from ..core.dtypes import as_dtype, float32, float64, int32
from ..core.view import View
from ..engine import gpu_tensors, host, memory, recording
from ..engine.array import Array, from_bits
from ..engine.copying import copy
from ..engine.device import DeviceLike, best, chosen, resolve
from . import ids

# Vectors up to this size keep a host copy, so that `signs` can be checked without waiting for the GPU.
_MIRROR_BYTES = 1 << 18


def asarray(data: Any, dtype: Any = None, device: DeviceLike = None) -> Array:
    """`data` as an `Array`. Host data is copied, to the default device unless one is named.

    An `Array` or a GPU tensor stays on its device unless one is named. An `Array` that needs no change is returned.
    """
    wanted = None if dtype is None else as_dtype(dtype, exact=True)
    if wanted is int32 and not isinstance(data, Array):
        result = from_bits(ids.from_host(data, "asarray: data"), int32, chosen(device) or best())
        return result.copy() if recording.current() else result
    if gpu_tensors.is_gpu_tensor(data):
        data = gpu_tensors.copy(data, wanted)
    if isinstance(data, Array):
        place = data.device if device is None else resolve(device)
        if wanted is None or wanted is data.dtype:
            return data.to(place)
        can_hold = not wanted.is_float or wanted in data.device.dtypes
        return data.astype(wanted).to(place) if can_hold else data.to(place).astype(wanted)
    values, form = host.coerce(data, "asarray: data")
    place = chosen(device) or best()
    source = form.dtype("asarray: data")
    wanted = wanted or source or (float64 if float64 in place.dtypes else float32)
    place._require(wanted, "asarray")
    memory.require_room(place, values.size * wanted.itemsize)
    bits = host.convert(values, source, wanted)
    if record := recording.current():
        record.watch(values, "asarray: data")
        # The function may write the result, so each replay starts from the uploaded values again.
        return from_bits(bits, wanted, place).copy()
    return from_bits(bits, wanted, place, mirror=bits.ndim == 1 and bits.nbytes <= _MIRROR_BYTES)


def empty(shape: Any, dtype: Any = "float32", device: DeviceLike = None) -> Array:
    """An `Array` whose values are whatever its memory held."""
    result = _allocate("empty", shape, dtype, device)
    # Any other byte is no boolean, and stray int32 would be refused as indices.
    return result if result.dtype.is_float else copy(0, result, result.dtype)


def zeros(shape: Any, dtype: Any = "float32", device: DeviceLike = None) -> Array:
    """An `Array` of zeros, filled on the device."""
    result = _allocate("zeros", shape, dtype, device)
    return copy(0, result, result.dtype)


def _allocate(function: str, shape: Any, dtype: Any, device: DeviceLike) -> Array:
    view = View.dense(float32 if dtype is None else as_dtype(dtype, exact=True), options.shape(function, shape))
    place = chosen(device) or best()
    place._require(view.dtype, function)
    return memory.allocate(view, place)
