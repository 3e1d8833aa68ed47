"""New arrays with given values: `full` and its kin, `eye` and `arange`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..core import options, ram
from ..core.dtypes import DType, as_dtype, bool_, encode, float32, int32, to_numpy
from ..core.errors import ArgumentError, DTypeError, ShapeError
from ..core.view import Shape, View
from ..engine import gpu_tensors, host, memory, recording
from ..engine.array import Array, from_bits
from ..engine.device import DeviceLike
from .creation import allocate
from .delivery import as_it_is, delivered, place_of_result
from .elementwise import assign


def full(shape: Any, fill_value: Any, dtype: Any = None, device: DeviceLike = None, *, out: Any = None) -> Any:
    """An `Array` of `fill_value`, filled on the device. A Python number gives float32, int32 or bool, by its type.

    >>> lm.full(2, 7).dtype, lm.full(2, 0.5).tolist()
    ('int32', [0.5, 0.5])
    """
    options.required("full", fill_value=fill_value)
    if isinstance(fill_value, Array) and device is None:
        device = fill_value.device
    held = _dtype(dtype, out) or _dtype_of_fill(fill_value)
    return _filled("full", options.shape("full", shape), fill_value, held, device, out)


def ones(shape: Any, dtype: Any = None, device: DeviceLike = None, *, out: Any = None) -> Any:
    """An `Array` of ones, float32 unless told."""
    return _filled("ones", options.shape("ones", shape), 1, _dtype(dtype, out) or float32, device, out)


def full_like(x: Any, /, fill_value: Any, dtype: Any = None, device: DeviceLike = None, *, out: Any = None) -> Any:
    """`fill_value` in the shape of `x`, and in its kind, dtype and device unless told."""
    options.required("full_like", fill_value=fill_value)
    return _filled_like("full_like", x, fill_value, dtype, device, out)


def zeros_like(x: Any, /, dtype: Any = None, device: DeviceLike = None, *, out: Any = None) -> Any:
    """Zeros in the shape of `x`, and in its kind, dtype and device unless told."""
    return _filled_like("zeros_like", x, 0, dtype, device, out)


def ones_like(x: Any, /, dtype: Any = None, device: DeviceLike = None, *, out: Any = None) -> Any:
    """Ones in the shape of `x`, and in its kind, dtype and device unless told."""
    return _filled_like("ones_like", x, 1, dtype, device, out)


def empty_like(x: Any, /, dtype: Any = None, device: DeviceLike = None, *, out: Any = None) -> Any:
    """`zeros_like`, except that the values may be whatever the memory held."""
    if isinstance(x, Array) and out is None and (held := _dtype(dtype, None) or x.dtype).is_float:
        return allocate("empty_like", x.shape, held, device or x.device)
    return _filled_like("empty_like", x, 0, dtype, device, out)


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    k: int = 0,
    dtype: Any = None,
    device: DeviceLike = None,
    *,
    out: Any = None,
) -> Any:
    """A matrix with ones on diagonal `k`, and zeros elsewhere. A positive `k` is above the main diagonal.

    >>> lm.eye(2, 3, k=1, dtype="int32").tolist()
    [[0, 1, 0], [0, 0, 1]]
    """
    rows = options.integer("eye", "n_rows", n_rows, minimum=0)
    cols = rows if n_cols is None else options.integer("eye", "n_cols", n_cols, minimum=0)
    k = options.integer("eye", "k", k)
    result = _target("eye", (rows, cols), _dtype(dtype, out) or float32, device, out)
    assign(result, 0)
    corner = memory.layout_of(result[max(-k, 0) :, max(k, 0) :])
    diagonal = corner._replace(shape=(min(corner.shape),), strides=(sum(corner.strides),))
    assign(memory.with_view(result, diagonal), 1)
    return _finished("eye", result, out)


def arange(
    start: Any, /, stop: Any = None, step: Any = 1, dtype: Any = None, device: DeviceLike = None, *, out: Any = None
) -> Any:
    """From `start` up to but without `stop`, or from 0 up to `start`. Integers give int32, and floats float32.

    >>> lm.arange(3).tolist(), lm.arange(1, 2, 0.25).tolist()
    ([0, 1, 2], [1.0, 1.25, 1.5, 1.75])
    """
    given = {"start": 0 if stop is None else start, "stop": start if stop is None else stop, "step": step}
    first, last, step = (_bound(name, value) for name, value in given.items())
    if step == 0:
        raise ArgumentError("arange: step is 0, so it would never reach stop.")
    whole = all(isinstance(x, int) for x in (first, last, step))
    held = _dtype(dtype, out) or (int32 if whole else float32)
    if held is bool_ or (held is int32 and (first % 1 or step % 1)):
        raise DTypeError(f"arange: {held} cannot hold steps of {step} from {first}. Use a float dtype.")
    steps = -((first - last) // step) if whole else (last - first) / step
    if steps >= 1 << 62:
        raise ShapeError(f"arange: steps of {step} from {first} to {last} are more than an array can hold.")
    count = math.ceil(max(steps, 0))
    if held is int32 and count and not all(-(1 << 31) <= x < 1 << 31 for x in (first, first + (count - 1) * step)):
        raise ArgumentError(f"arange: {first} to {last} is out of range for int32. Use a float dtype.")

    place = place_of_result(device, out)
    place._require(held, "arange")
    memory.require_room(place, count * held.itemsize)
    # The host has float64, so each value is rounded once. It also gets to know int32 that may serve as indices.
    ram.require(count * 8)
    values = np.arange(count, dtype=np.float64)
    values *= float(step)
    values += float(first)
    result = from_bits(encode(values, held), held, place)
    if out is None and recording.current():
        # The function may write the result, so each replay starts from the uploaded values again.
        return result.copy()
    return _finished("arange", result, out)


def _bound(name: str, value: Any) -> float:
    if isinstance(value, int | np.integer) and abs(int(value)) < 1 << 63:
        return int(value)
    if isinstance(value, int):
        raise ArgumentError(f"arange: {name} is past 2⁶³. Pass it as a float.")
    return options.finite("arange", name, value)


def _dtype(dtype: Any, out: Any) -> DType | None:
    """The one that was asked for, else that of `out`."""
    if dtype is None and hasattr(out, "dtype"):
        dtype = str(out.dtype).removeprefix("torch.")
    return None if dtype is None else as_dtype(dtype, exact=True)


def _dtype_of_fill(value: Any) -> DType:
    if isinstance(value, Array):
        return value.dtype
    values, form = host.coerce(gpu_tensors.to_host(value), "full: fill_value")
    # NumPy's float64 scalars are Python floats too, and mostly arise unasked.
    if isinstance(value, float | list | tuple) and values.dtype.kind == "f":
        return float32
    return host.kind_of(form.element, "full: fill_value").dtype


def _target(name: str, shape: Shape, dtype: DType, device: DeviceLike, out: Any) -> Array:
    """`out` if it can be filled where it lies. Any other is checked when a new array is copied to it."""
    place = place_of_result(device, out)
    if isinstance(out, Array) and (out.shape, out.dtype, out.device) == (shape, dtype, place):
        return out
    return allocate(name, shape, dtype, place)


def _finished(name: str, result: Array, out: Any) -> Any:
    return result if result is out else delivered(name, result, out, None)


def _filled(name: str, shape: Shape, value: Any, dtype: DType, device: DeviceLike, out: Any) -> Any:
    result = _target(name, shape, dtype, device, out)
    assign(result, value)
    return _finished(name, result, out)


def _filled_like(name: str, x: Any, value: Any, dtype: Any, device: DeviceLike, out: Any) -> Any:
    x = as_it_is(name, x)
    shape = tuple(x.shape)
    if isinstance(x, Array) and out is None:
        return _filled(name, shape, value, _dtype(dtype, x) or x.dtype, device or x.device, None)
    if out is not None:
        return _filled(name, shape, value, _dtype(dtype, out) or float32, device, out)
    recording.refuse(f"{name} with its result on the host")
    return delivered(name, _in_its_library(name, x, value, dtype), None, device)


def _in_its_library(name: str, x: Any, value: Any, dtype: Any) -> Any:
    """For NumPy and tensors. They keep integers of any width, which pass through int32."""
    theirs = str(getattr(x.dtype, "name", x.dtype)).removeprefix("torch.")
    other_integers = dtype is None and "int" in theirs and theirs != "int32"
    held = int32 if other_integers else as_dtype(theirs if dtype is None else dtype, exact=True)
    view = View.dense(held, tuple(x.shape))
    if host.is_torch(x) or gpu_tensors.is_gpu_tensor(x):
        result = gpu_tensors.empty_like(x, view)
    else:
        result = ram.empty(view.shape, to_numpy(held))
    _filled(name, view.shape, value, held, None, result)
    if not other_integers:
        return result
    converted = result.to(x.dtype) if host.is_torch(x) else result.astype(x.dtype)
    if (converted != result).any() or (theirs.startswith("u") and (result < 0).any()):
        raise ArgumentError(f"{name}: {value} is out of range for {theirs}. Pass a dtype that holds it.")
    return converted
