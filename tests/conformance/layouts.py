"""Arrays of small integers at random strides."""

import numpy as np

import linmat as lm

from .checks import dtypes_of


def every_dtype(device):
    return list(dict.fromkeys([*dtypes_of(device), "int32", "bool"]))


def scattered(rng, shape, dtype, device):
    """A view of this shape with its axes in any order in memory, with gaps, and backwards. And its values."""
    order = rng.permutation(len(shape)).tolist()
    steps = rng.choice([1, 1, 1, -1, 2], len(shape)).tolist()
    starts = rng.choice([0, 0, 1, 4], len(shape)).tolist()
    sizes = [start + int(shape[axis]) * abs(step) for axis, start, step in zip(order, starts, steps, strict=True)]
    whole = np.asarray(rng.integers(-3, 4, sizes))
    whole = np.asarray(whole > 0) if dtype == "bool" else whole
    skip, stride = (*(slice(start, None) for start in starts), ...), (*(slice(None, None, step) for step in steps), ...)
    a, x = (
        each[skip][stride].transpose(np.argsort(order).tolist()) for each in (lm.asarray(whole, dtype, device), whole)
    )
    return a, x.astype(np.float64)
