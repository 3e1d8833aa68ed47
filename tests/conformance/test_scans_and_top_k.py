"""`cumulative_sum` and `top_k`."""

import math

import numpy as np
import pytest

import linmat as lm

from .checks import assert_exact, assert_within, dtypes_of, guarded, integers, placed, rounded
from .layouts import every_dtype, scattered
from .targets import retargeted


def cases(rng, device):
    """Views, each with its values and an axis."""
    for dtype in every_dtype(device):
        for _ in range(12 if device.kind == "cpu" else 2):
            a, x = scattered(rng, rng.choice([1, 2, 3, 8, 9, 70], rng.integers(1, 4)), dtype, device)
            yield a, x, int(rng.integers(-x.ndim, x.ndim))


def test_sums_of_any_shape_strides_axis_and_dtype(device, rng):
    for a, x, axis in cases(rng, device):
        initial = bool(rng.integers(2))
        result, expected = lm.cumulative_sum(a, axis=axis, include_initial=initial), x.cumsum(axis)
        assert result.dtype == ("int32" if a.dtype == "bool" else a.dtype)
        assert_exact(result, np.insert(expected, 0, 0, axis) if initial else expected)


@pytest.mark.parametrize("n", [1, 7, 8, 9, 64, 65, 2047, 2048, 2049, 4096, 40001])
def test_sums_at_the_edges_of_a_stretch(device, rng, n):
    x = integers(rng, 3 if n > 3000 else 37, n)
    with guarded(x.shape, "float32", device) as out:
        assert_exact(lm.cumulative_sum(placed(x, "float32", device), axis=1, out=out), x.cumsum(1))
    assert_exact(lm.asarray(x.T.copy(), device=device).cumsum(0), x.T.cumsum(0))


def test_long_sums_are_accurate(device):
    n = 1 << 18
    for dtype in {"float32", "float64"} & {*dtypes_of(device)}:
        tenth = rounded(0.1, dtype)
        expected = tenth * np.arange(1, n + 1)
        assert_within(lm.asarray(np.full(n, tenth), dtype, device).cumsum(), expected, expected, math.log2(n))


def test_nan_and_infinities_only_reach_later_sums(device):
    x = np.ones((2, 5000), np.float32)
    x[0, 4999], x[1, [2050, 4100]] = np.nan, (np.inf, -np.inf)
    with np.errstate(invalid="ignore"):
        assert_exact(lm.cumulative_sum(x, axis=1, device=device), x.cumsum(1))


def test_sums_wrap_convert_and_work_in_place(device):
    counts = lm.asarray([2**30] * 3, "int32", device)
    assert counts.cumsum().tolist() == [2**30, -(2**31), -(2**30)]
    assert counts.cumsum(dtype="float32").tolist() == [2**30, 2**31, 3 * 2**30]
    a = lm.asarray([[1.5, 1.5], [2.5, 1]], "float32", device)
    assert a.T.cumsum(dtype="int32").tolist() == [1, 3, 4, 5]
    assert a.cumsum(1, out=a).tolist() == [[1.5, 3], [2.5, 3.5]]


def test_sums_of_nothing(device):
    a = lm.zeros((2, 0), device=device)
    assert lm.cumulative_sum(a, axis=1).shape == (2, 0)
    assert lm.cumulative_sum(a, axis=1, include_initial=True).tolist() == [[0], [0]]
    assert lm.cumulative_sum(lm.asarray(3.0, "float32", device)).tolist() == [3]
    with pytest.raises(lm.ShapeError, match="needs an axis"):
        lm.cumulative_sum(a)


def check_top(a, x, k, axis=-1):
    values, indices = lm.top_k(a, k, axis=axis)
    nan = np.isnan(x)
    expected = np.lexsort((-np.where(nan, 0, x), ~nan), axis).take(range(k), axis)
    assert (values.dtype, indices.dtype) == (a.dtype, "int32")
    assert_exact(indices, expected)
    assert_exact(values, np.take_along_axis(x, expected, axis))


def test_top_of_any_shape_strides_axis_and_dtype(device, rng):
    for a, x, axis in cases(rng, device):
        check_top(a, x, int(rng.integers(1, x.shape[axis] + 1)), axis)


SIZES = [(1, 1, 1), (700, 8, 2), (70, 33, 33), (3, 2048, 64), (3, 2049, 65), (2, 4096, 1), (2, 4097, 50)]
SIZES += [(9, 256, 100), (9, 257, 100), (3, 2049, 101), (2, 4099, 100), (2, 4097, 128), (1, 200000, 100)]
SIZES += [(1, 9000, 512), (1, 9000, 513), (2, 9000, 1025), (1, 20001, 5000), (1, 20001, 20001), (1, 150000, 50)]


@pytest.mark.parametrize(("rows", "n", "k"), SIZES)
def test_top_at_the_edges_of_tiles_and_lists(device, rng, rows, n, k):
    x = integers(rng, rows, n, high=n // 8)
    x[0, -1] = n
    check_top(placed(x, "float32", device, lead=1), x, k)


@pytest.mark.parametrize("k", [1, 100, 101])
def test_top_of_ordered_and_periodic_rows(device, rng, k):
    """With a period of one workgroup, a few threads hold all the large elements."""
    rising = np.arange(8192.0)
    x = np.stack([rising, -rising, rising % 256, 16 * (rising % 256) + rng.integers(0, 16, 8192), 0 * rising])
    check_top(lm.asarray(x, "float32", device), x, k)


@pytest.mark.parametrize("k", [20, 5000])
def test_top_with_nan_infinities_and_zeros(device, rng, k):
    x = rng.choice([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, -1.0], (3, 5000), p=[0.001] * 3 + [0.247] + [0.25] * 3)
    x[1] = -np.inf
    for dtype in dtypes_of(device)[:: 1 if device.kind == "cpu" else 2]:
        check_top(lm.asarray(x, dtype, device), x, k)


def test_top_at_the_ends_of_int32(device, rng):
    x = np.full((2, 4100), -(2**31))
    x[1, [4099, 7, 8]] = 2**31 - 1, 2**31 - 2, 2**31 - 1
    check_top(lm.asarray(x, "int32", device), x.astype(np.float64), 9)


def test_top_with_out_and_host_data(device):
    x = np.float32([[1, 5, 3], [4, 2, 6]])
    for out in [
        (np.zeros((2, 2), np.float32), np.zeros((2, 2), np.int32)),
        (lm.zeros((2, 2), device=device), lm.zeros((2, 2), "int32", device).T),
    ]:
        values, indices = lm.top_k(x, 2, out=out, device=device)
        assert values is out[0]
        assert indices is out[1]
        assert (values.tolist(), indices.tolist()) == ([[5, 3], [6, 4]], [[1, 2], [2, 0]])
    assert [type(each) for each in lm.top_k(x, 1, device=device)] == [np.ndarray] * 2
    assert [each.shape for each in lm.top_k(x, 0, device=device)] == [(2, 0)] * 2
    for error, k in [(lm.ShapeError, 4), (lm.ArgumentError, -1), (lm.ArgumentError, 1.0)]:
        with pytest.raises(error, match="k is"):
            lm.top_k(x, k, device=device)


@pytest.mark.parametrize("shape", [(40001,), (300, 100)], ids=str)
def test_an_axis_that_reaches_past_a_binding(shader_gpu, rng, shape):
    x = integers(rng, *shape, high=99)
    a = lm.asarray(x, device=shader_gpu)
    with retargeted(shader_gpu, binding_bytes=1 << 16):
        assert_exact(a.cumsum(0), x.cumsum(0))
        check_top(a, x, 250, axis=0)
        check_top(a, x, 9, axis=0)
        if x.ndim == 1:
            with pytest.raises(lm.OutOfMemoryError, match="one binding"):
                lm.top_k(a, x.size)
