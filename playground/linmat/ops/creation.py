"""`asarray`, `array`, `zeros` and `empty`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

from ..core import options
from ..core.dtypes import DType, as_dtype, float32, float64, int32
from ..core.errors import ShapeError
from ..core.view import MAX_AXES, View
from ..engine import gpu_tensors, host, memory, recording
from ..engine.array import Array, from_bits
from ..engine.call import call
from ..engine.copying import copy
from ..engine.device import Device, DeviceLike, best, chosen, resolve
from ..plan.joining import Join
from . import ids
from .delivery import delivered, place_of_result

# Vectors up to this size keep a host copy, so that `signs` can be checked without waiting for the GPU.
_MIRROR_BYTES = 1 << 18


def asarray(data: Any, dtype: Any = None, device: DeviceLike = None) -> Array:
    """`data` as an `Array`. Host data is copied, to the default device unless one is named.

    An `Array` or a GPU tensor stays on its device unless one is named. An `Array` that needs no change is returned.
    Lists that hold `Array`s are stacked on the device of the first.
    """
    wanted = None if dtype is None else as_dtype(dtype, exact=True)
    if isinstance(data, list | tuple) and (first := _first_array(data)) is not None:
        return _stacked(data, wanted, first.device if device is None else resolve(device))
    if wanted is int32 and not isinstance(data, Array):
        result = from_bits(ids.from_host(data, "asarray: data", booleans=True), int32, chosen(device) or best())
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


def array(data: Any, dtype: Any = None, device: DeviceLike = None, *, out: Any = None) -> Any:
    """`asarray`, except that it copies an `Array` too.

    >>> a = lm.array([1, 2])
    >>> lm.array(a) is a, lm.array([a, a]).shape
    (False, (2, 2))
    """
    if out is None:
        result = asarray(data, dtype, device)
        return result.copy() if result is data else result
    held = str(getattr(out, "dtype", "float32")).removeprefix("torch.") if dtype is None else dtype
    return delivered("array", asarray(data, held, place_of_result(device, out)), out, None)


def stacked_if_arrays(data: Any, device: Device) -> Any:
    """Lists that hold `Array`s as one `Array` on `device`, and anything else as it is."""
    holds_arrays = isinstance(data, list | tuple) and _first_array(data) is not None
    return _stacked(data, None, device) if holds_arrays else data


def _first_array(items: Sequence[Any], depth: int = 0) -> Array | None:
    if depth > MAX_AXES:
        raise ShapeError(f"asarray: data has lists within lists more than {MAX_AXES} deep, or holds itself.")
    # A long list of numbers, or of rows of them, is passed over without a loop in Python.
    kinds = set(map(type, items))
    if kinds <= {list, tuple}:
        kinds = set(map(type, chain.from_iterable(items)))
    if not any(issubclass(kind, Array | list | tuple) for kind in kinds):
        return None
    for item in items:
        found = _first_array(item, depth + 1) if isinstance(item, list | tuple) else item
        if isinstance(found, Array):
            return found
    return None


def _stacked(items: Sequence[Any], dtype: DType | None, place: Device) -> Array:
    def part(item: Any) -> Any:
        options.required("asarray", **{"an item of data": item})
        if dtype is not None:
            return asarray(item, dtype, place)
        if isinstance(item, Array):
            lacking = item.dtype is float64 and float64 not in place.dtypes
            return asarray(item, float32 if lacking else None, place)
        # Host data is left for promotion, where it follows the arrays beside it.
        return stacked_if_arrays(item, place)

    parts = [part(item) for item in items]
    result: Array = call(Join("asarray", len(parts), 0, new_axis=True), parts)
    return result


def empty(shape: Any, dtype: Any = "float32", device: DeviceLike = None) -> Array:
    """An `Array` whose values are whatever its memory held."""
    result = allocate("empty", shape, dtype, device)
    # Any other byte is no boolean, and stray int32 would be refused as indices.
    return result if result.dtype.is_float else copy(0, result, result.dtype)


def zeros(shape: Any, dtype: Any = "float32", device: DeviceLike = None) -> Array:
    """An `Array` of zeros, filled on the device."""
    result = allocate("zeros", shape, dtype, device)
    return copy(0, result, result.dtype)


def allocate(function: str, shape: Any, dtype: Any, device: DeviceLike) -> Array:
    view = View.dense(float32 if dtype is None else as_dtype(dtype, exact=True), options.shape(function, shape))
    place = chosen(device) or best()
    place._require(view.dtype, function)
    return memory.allocate(view, place)
