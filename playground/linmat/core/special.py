"""The NumPy forms of the scalar functions that NumPy lacks, on float32 or float64."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from .dtypes import NDArray

# erfc underflows in float64 soon after this.
_LARGEST = 26.0


@cache
def erfc_series(itemsize: int) -> tuple[tuple[float, ...], float, float]:
    """Chebyshev coefficients of erfc(z)·exp(z²)/t in t = 2/(2+z), and the map from t to the series' variable."""

    def scaled(ts: NDArray) -> NDArray:
        return np.array([math.erfc(2 / t - 2) * math.exp((2 / t - 2) ** 2) / t for t in ts])

    degree = 10 if itemsize == 4 else 24
    series = np.polynomial.Chebyshev.interpolate(scaled, degree, domain=[2 / (2 + _LARGEST), 1])
    shift, stretch = series.mapparms()
    return tuple(map(float, series.coef)), float(shift), float(stretch)


def normal_cdf(x: NDArray) -> NDArray:
    # The tail is computed by itself, so that small results keep their digits.
    coefficients, shift, stretch = erfc_series(x.itemsize)
    z = np.abs(x) * math.sqrt(0.5)
    t = 2 / (2 + np.minimum(z, _LARGEST))
    u = shift + stretch * t
    current, previous = np.zeros_like(x), np.zeros_like(x)
    for coefficient in coefficients[:0:-1]:
        current, previous = 2 * u * current - previous + coefficient, current
    tail = 0.5 * t * (u * current - previous + coefficients[0]) * np.exp(-z * z)
    return np.asarray(np.where(x < 0, tail, 1 - tail))


def gated(x: NDArray, gate: NDArray) -> NDArray:
    """x times the logistic function of `gate`."""
    return np.asarray(x / (1 + np.exp(-gate)))


def truncated(x: NDArray) -> NDArray:
    """As int32, the way that the GPUs convert: toward zero, to the nearest end of the range, and NaN to 0."""
    return np.asarray(np.nan_to_num(np.asarray(x, np.float64)).clip(-(2.0**31), 2.0**31 - 1), np.int32)


def erf(x: NDArray) -> NDArray:
    # Below 1, subtracting the tail from 1 would lose digits, so Taylor's series stands in.
    size = np.abs(x)
    square = np.minimum(size, 1) ** 2
    series = np.zeros_like(x)
    for n in reversed(range(11 if x.itemsize == 4 else 19)):
        series = 2 / math.sqrt(math.pi) / (math.factorial(n) * (2 * n + 1)) - square * series
    beyond_one = 1 - 2 * normal_cdf(np.asarray(-math.sqrt(2) * size))
    return np.asarray(np.copysign(np.where(size < 1, size * series, beyond_one), x))


def power(x: NDArray, y: NDArray) -> NDArray:
    """NumPy refuses negative powers of integers. A GPU cannot, so every device gives their whole part."""
    if x.dtype.kind == "f":
        if y.size and y.flat[0] == 0.5:
            # For one such exponent NumPy takes a square root, which differs from a power at -inf and at -0.
            x = np.where((y == 0.5) & (np.isinf(x) | (x == 0)), np.abs(x), x)
        return np.asarray(np.power(x, y))
    negative = y < 0
    if not negative.any():
        return np.asarray(np.power(x, y))
    powers = np.power(x, np.where(negative, y & 1, y))
    return np.where(negative & (np.abs(x) != 1), 0, powers)
