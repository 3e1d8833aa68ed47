"""The same answer twice, bit for bit, and what NaN and infinity may touch."""

import sys

import numpy as np
import pytest

import linmat as lm

from .checks import ACTIVATIONS, dtypes_of, integers, product, rounded
from .targets import SELECTED

LIKE_NUMPY = [name for name in SELECTED if not name.startswith("webgpu")]


def linear(k, n, **options):
    def make(device, rng, dtype):
        weight, bias = rng.standard_normal((n, k)), rng.standard_normal(n)
        return k, lm.Linear.from_weights(weight, bias, dtype=dtype, device=device, **options)

    return make


def quantized(k, **options):
    def make(device, rng, dtype):
        return k, lm.QuantizedLinear.from_weights(rng.standard_normal((19, k)), device=device, **options)

    return make


def matmul(k, n):
    def make(device, rng, dtype):
        b = lm.asarray(rng.standard_normal((k, n)), dtype, device)
        return k, lambda x: x @ b

    return make


def plain(k, function):
    return lambda device, rng, dtype: (k, function)


# By name: the numbers of rows, and what makes the width and a function that works row by row. All edges are ragged.
WORK = {
    "linear": ((3, 67), linear(261, 35, activation="relu")),
    "linear aligned": ((5, 68), linear(256, 72, activation="gelu")),
    "linear deep": ((3,), linear(70_001, 3)),
    "matmul": ((3, 67), matmul(261, 35)),
    "matmul small": ((5,), matmul(7, 5)),
    "matmul batched": ((5,), plain(63, lambda x: x.reshape(-1, 9, 7) @ x.reshape(-1, 7, 9))),
    "4 bits": ((3, 67), quantized(101, group_size=None)),
    "8 bits rotated": ((3, 67), quantized(192, bits=8, rotate=64, activation_bits=8)),
    "fwht short": ((67,), plain(2, lm.fwht)),
    "fwht sequency": ((5,), plain(64, lambda x: lm.fwht(x, order="sequency"))),
    "fwht columns": ((37,), plain(64, lambda x: lm.fwht(x.T.copy(), 0).T)),
    "fwht long": ((3,), lambda device, rng, dtype: (1 << (13 if device.is_software else 17), lm.fwht)),
    "fwht base": ((5,), plain(768, lm.fwht)),
    "fwht large base": ((5,), plain(72, lm.ifwht)),
    "softmax": ((5,), plain(261, lm.softmax)),
    "layer_norm": ((5,), plain(261, lm.layer_norm)),
    "rms_norm": ((5,), plain(3, lm.rms_norm)),
    "take": ((5,), plain(7, lambda x: lm.take(x, range(len(x))))),
    "arithmetic": ((5,), plain(7, lambda x: x * x - x)),
}

# Shaders are slow to compile in software, so the weakest target takes only work where two rows of halves share a word.
NARROW = ("linear", "matmul small", "4 bits", "rms_norm", "take", "arithmetic")
FEWER = {"webgpu-apple-limits": (), "webgpu-default-limits": () if sys.platform == "emscripten" else NARROW}
CASES = [(target, name) for target in SELECTED for name in FEWER.get(target, WORK)]


def bits_of(result):
    return result.numpy().reshape(len(result), -1).view(np.uint8)


@pytest.mark.parametrize(("device", "name"), CASES, indirect=["device"])
def test_rows_repeat_bit_for_bit_whatever_other_rows_and_old_memory_hold(device, rng, name):
    counts, make = WORK[name]
    dtypes = dtypes_of(device)
    if device.is_software:
        dtypes = ["float16" if "default" in device.name else "float32"]
        counts = counts[-1:] if sys.platform == "emscripten" else counts
    for dtype in dtypes:
        width, function = make(device, rng, dtype)
        for rows in counts:
            x = rng.standard_normal((rows, width))
            given = lm.asarray(x, dtype, device)
            first = bits_of(function(given))
            for row, bad in ((rows - 2, np.nan), (rows - 1, np.inf)):
                spoilt, others = x.copy(), np.arange(rows) != row
                spoilt[row, [0, -1]] = bad
                found = bits_of(function(lm.asarray(spoilt, dtype, device)))
                assert (found[others] == first[others]).all(), f"{bad} in row {row} of {rows}, {dtype}"
                assert (found[row] != first[row]).any()
            # This leaves NaN in every buffer that the next calls will be given.
            function(lm.asarray(np.full_like(x, np.nan), dtype, device))
            assert (bits_of(function(given)) == first).all()
            assert (bits_of(lm.capture(function, given)(given)) == first).all()


def assert_same(result, expected):
    values = np.asarray(result, np.float64)
    np.testing.assert_allclose(values, rounded(expected, result.dtype), rtol=2.0**-7, atol=1e-5)


@pytest.mark.parametrize("shape", [(3, 7, 5), (4, 512, 64), (136, 256, 72)], ids=str)
@pytest.mark.parametrize("device", LIKE_NUMPY, indirect=True)
def test_products_treat_nan_and_infinity_as_numpy_does(device, rng, shape):
    m, k, n = shape
    x, w, b = integers(rng, m, k), integers(rng, n, k), integers(rng, n)
    x[0, -1], x[1, 0], x[2, :2], w[-1, 3], b[0] = np.nan, np.inf, (np.inf, -np.inf), -np.inf, np.nan
    with np.errstate(all="ignore"):
        sums = product(x, w.T)
        for dtype in dtypes_of(device):
            left, right, bias = (lm.asarray(v, dtype, device) for v in (x, w, b))
            for activation, function in ACTIVATIONS.items():
                assert_same(lm.linear(left, right, bias, activation=activation), function(sums + b))
            assert_same(lm.gemm(left, right, alpha=0, trans_b=True), 0 * sums)


@pytest.mark.parametrize("device", LIKE_NUMPY, indirect=True)
def test_overflow_gives_infinity_and_subnormals_survive(device):
    for dtype, large, tiny in (("float32", 2.0**127, 2.0**-140), ("float16", 2.0**15, 2.0**-24)):
        x = lm.asarray([[large, large], [-large, -large], [tiny, tiny]], dtype, device)
        for result in (lm.fwht(x, norm="backward")[:, 0], x @ np.ones(2, dtype), x[:, 0] + x[:, 1]):
            assert result.tolist() == [np.inf, -np.inf, 2 * tiny]


@pytest.mark.parametrize("device", [name for name in LIKE_NUMPY if name != "cuda"], indirect=True)
def test_long_sums_keep_their_digits(device):
    # Equal terms are the worst case: every rounding goes the same way.
    k, term = (1 << 21) + 5, np.float32(0.1)
    for m, n, transposed in ((1, 1, True), (2, 3, True), (2, 3, False), (9, 5, False)):
        a, b = np.broadcast_to(np.full(k, term), (m, k)), np.ones((n, k) if transposed else (k, n), np.float16)
        y = lm.gemm(a, b, np.float32(1), alpha=2, beta=-3, trans_b=transposed, device=device)
        np.testing.assert_allclose(y, np.full((m, n), 2 * k * float(term) - 3), rtol=1e-5)
