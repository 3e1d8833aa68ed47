"""What the functions that compute nothing share: taking any kind of array as it is, and `out=` and `device=`."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..core import options
from ..core.errors import DeviceError
from ..engine import gpu_tensors, host
from ..engine.array import Array
from ..engine.call import call
from ..engine.device import Device, DeviceLike, best, chosen, resolve
from ..plan.elementwise import Expression


def as_it_is(name: str, x: Any) -> Any:
    """An `Array`, a tensor or a NumPy array, unchanged. Lists and numbers become NumPy floats, or booleans."""
    if isinstance(x, Array):
        return x
    options.required(name, x=x)
    host.require_no_gradient(x, f"{name}: x")
    if gpu_tensors.is_gpu_tensor(x):
        return x
    values, _ = host.coerce(x, f"{name}: x")
    if host.is_torch(x):
        return x
    untyped = isinstance(x, list | tuple | int) and values.dtype != bool
    return np.asarray(x, np.float64 if untyped else None)


def place_of_result(device: DeviceLike, out: Any) -> Device:
    """Where a new array is made: beside `out` if there is one."""
    if isinstance(out, Array) and device is None:
        return out.device
    if gpu_tensors.is_gpu_tensor(out):
        return resolve(f"cuda:{gpu_tensors.ordinal_of(out)}")
    place = chosen(device) or best()
    return place if out is None or isinstance(out, Array) else resolve("cpu")


def delivered(name: str, result: Any, out: Any, device: DeviceLike) -> Any:
    """`result`, or `out` with its values."""
    if out is not None:
        # From host to host, no GPU is needed.
        on_host = not any(isinstance(x, Array) or gpu_tensors.is_gpu_tensor(x) for x in (result, out))
        place = device and resolve(device)
        return call(Expression(name, 1), (result,), out, None, "cpu" if on_host else place)
    if device is not None:
        place = resolve(device)
        if isinstance(result, Array) and place is not result.device:
            raise DeviceError(f"{name} was given two devices, {place} and {result.device}. Move it with .to(device).")
    return result
