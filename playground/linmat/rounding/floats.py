"""Reading the floats that a user hands over, and bringing them into a range where float32 can square them."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..core import ram
from ..core.dtypes import NDArray, decode, float64
from ..core.errors import ArgumentError
from ..engine import gpu_tensors, host
from ..engine.array import Array
from ..engine.device import Device, DeviceLike, automatic, chosen, resolve


def read(data: Any, what: str) -> NDArray:
    """Any kind of array as finite NumPy values, in its own memory where that is possible."""
    if isinstance(data, Array):
        data = data.astype("float32") if data.dtype.name == "bfloat16" else data
        data = data.numpy()
    elif host.is_torch(data):
        data = data.detach()
    values, form = host.coerce(gpu_tensors.to_host(data), what)
    ram.require(values.nbytes)
    values = decode(values, form.dtype(what) or float64)
    # NaN passes through both, and neither makes a copy.
    if values.size and not (np.isfinite(values.min()) and np.isfinite(values.max())):
        place = tuple(map(int, np.argwhere(~np.isfinite(values))[0]))
        raise ArgumentError(f"{what} is {values[place]} at {place}, and must be finite (no NaN or infinity).")
    return values


def normalised_rows(values: NDArray) -> tuple[NDArray, NDArray]:
    """Each row as float32 with a peak from ½ to 1, and the exponents [rows, 1] of two that restore it."""
    wide = values if values.dtype == np.float32 else values.astype(np.float64)
    exponents = np.frexp(np.abs(wide).max(1, keepdims=True))[1]
    return np.ldexp(wide, -exponents).astype(np.float32, copy=False), exponents


def typical(values: NDArray) -> float:
    """The median of those that are positive, or 1 if none is."""
    positive = values[values > 0]
    return float(np.median(positive)) if positive.size else 1.0


def working_device(device: DeviceLike) -> Device:
    """Where the heavy products run. Their results steer the next step, so it must be one that can be waited for."""
    place = chosen(device) or automatic(None)
    return place if place.backend.can_block() else resolve("cpu")
