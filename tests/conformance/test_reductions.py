"""The reductions, against NumPy in float64."""

import math
import warnings
from unittest import mock

import numpy as np
import pytest

import linmat as lm
from linmat.backends import teams
from linmat.engine import plan_cache

from .checks import assert_exact, assert_within, dtypes_of, guarded, integers, placed, rounded
from .layouts import every_dtype, scattered
from .targets import CPUS, SELECTED, open_target, retargeted

NAMES = ("sum", "mean", "max", "min", "var", "std", "argmax", "argmin", "any", "all")


# The other CPU targets run the same NumPy code, and the other WebGPU targets the same shaders.
ALIKE = [*CPUS[1:], *[name for name in SELECTED if name.startswith("webgpu")][:-1]]


@pytest.fixture(params=[name for name in SELECTED if name not in ALIKE])
def device(request):
    return open_target(request.param)


def reference(name, x, axis=None, keepdims=False, **options):
    x = np.asarray(x, np.float64)
    if name.startswith("arg") and isinstance(axis, tuple):
        axes = sorted(each % x.ndim for each in axis)
        moved = np.moveaxis(x, axes, range(-len(axes), 0))
        found = getattr(np, name)(moved.reshape(*moved.shape[: x.ndim - len(axes)], -1), -1)
        return np.expand_dims(found, tuple(axes)) if keepdims else found
    with warnings.catch_warnings(action="ignore"):
        return np.asarray(getattr(np, name)(x, axis, keepdims=keepdims, **options))


def dtype_of(name, dtype):
    if name in ("mean", "var", "std"):
        return dtype if "float" in dtype else "float32"
    if name.startswith("arg") or (name, dtype) == ("sum", "bool"):
        return "int32"
    return "bool" if name in ("any", "all") else dtype


def check(name, a, x, axis=None, keepdims=False):
    """`x` holds small integers, so only what divides may be inexact."""
    result, expected = getattr(lm, name)(a, axis=axis, keepdims=keepdims), reference(name, x, axis, keepdims)
    assert result.dtype == dtype_of(name, a.dtype)
    if name in ("mean", "var", "std"):
        assert_within(result, expected, np.abs(expected), 2 if name == "mean" else 16)
    else:
        assert_exact(result, expected)


@pytest.mark.parametrize("name", NAMES)
def test_any_shape_strides_axes_and_dtype(device, name):
    rng = np.random.default_rng(NAMES.index(name))
    # Each new pair of a reduction and a dtype is a shader to compile, so the GPUs take turns at the dtypes.
    dtypes = every_dtype(device)
    for dtype in dtypes if device.kind == "cpu" else [dtypes[NAMES.index(name) % len(dtypes)]]:
        for _ in range(12 if device.kind == "cpu" else 4):
            shape = rng.choice([1, 2, 3, 4, 8, 13, 40], rng.integers(0, 5))[: 3 + (rng.random() < 0.2)]
            a, x = scattered(rng, shape, dtype, device)
            axes = tuple(int(axis - rng.integers(2) * x.ndim) for axis in rng.permutation(x.ndim) if rng.random() < 0.6)
            check(name, a, x, None if rng.random() < 0.2 else axes, bool(rng.integers(2)))


@pytest.fixture(params=["usual", "hurried"])
def pace(request):
    """When hurried, rows of a few thousand elements already take several passes."""
    changes = {} if request.param == "usual" else {"most_turns": 1, "least_turns": 1}
    with mock.patch.object(teams, "PACE", teams.PACE._replace(**changes)):
        plan_cache.clear()
        yield
    plan_cache.clear()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_rows_of_every_length_and_alignment(device, rng, pace, dtype):
    """NaN lies on both sides of the rows, where aligned loads reach."""
    for lead, n in enumerate([1, 3, 7, 8, 15, 16, 17, 33, 64, 129, 511, 513, 4095, 4096, 8193, 70001]):
        x = integers(rng, 3 if n > 200 else 70, n)
        x[0, -1], x[1, 0] = 9, 9
        a = placed(x, dtype, device, lead=lead % 8)
        check("sum", a, x, 1)
        check("argmax", a, x, 1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_columns_of_every_number(device, rng, pace, dtype):
    for n, cols in [(1, 8), (2, 1030), (33, 132), (31, 129), (700, 2), (3001, 7), (2049, 8), (1100, 12), (600, 128)]:
        x = integers(rng, n, cols)
        x[-1, -1], x[0, 0] = -9, -9
        a = placed(x, dtype, device, lead=8)
        with guarded((cols,), dtype, device) as out:
            assert_exact(lm.sum(a, axis=0, out=out), x.sum(0))
        check("argmin", a, x, 0)


@pytest.mark.parametrize("dtype", ["int32", "bool"])
def test_long_rows_and_columns_of_integers(device, rng, dtype):
    x = rng.integers(-3, 4, (9001, 16)).astype(dtype)
    a = lm.asarray(x, dtype, device)
    for axis in (None, 0):
        check("sum", a, x, axis)
        check("argmax", a, x, axis)


@pytest.mark.parametrize("name", ["max", "min", "argmax", "argmin", "sum", "any"])
@pytest.mark.parametrize("transposed", [False, True], ids=["rows", "columns"])
def test_nan_infinities_and_ties(device, pace, name, transposed):
    x = np.zeros((12, 5000), np.float32)
    x[1], x[2], x[3] = -np.inf, np.inf, np.nan
    x[4, [4999, 4200]] = np.nan
    x[5, [17, 4100, 4500]] = np.inf, -np.nan, np.nan
    x[6, [9, 4098]] = np.inf, -np.inf
    x[7, ::2], x[8, 1::2] = -0.0, -0.0
    x[9, [4097, 4096, 4990]], x[10, [300, 44, 4800]] = 2, -2
    x[11, 4999] = -np.inf
    check(name, placed(x, "float32", device, transposed=transposed), x, 1)


def test_the_ends_of_int32(device):
    low, high = -(2**31), 2**31 - 1
    x = np.array([[low] * 4, [high] * 4, [high, low, high, low], [high - 2, high, high - 2, high]], np.int32)
    a = lm.asarray(x, "int32", device)
    for name in ("max", "min", "argmax", "argmin"):
        check(name, a, x, 1)
    assert_exact(a.sum(1), x.sum(1, np.int32))
    np.testing.assert_allclose(a.mean(1), x.mean(1), rtol=2e-7, atol=0.5)
    np.testing.assert_allclose(a.var(1), x.var(1), rtol=1e-6)


def test_a_sum_of_ones_goes_past_where_float32_stops_counting(device):
    ones = lm.asarray(np.ones(1 << 13, np.float32), device=device)
    # Repeated, the ones take no memory.
    repeated = lm.Array(ones._storage, ones._view.broadcast(((1 << 11) + 3, 1 << 13)))
    assert repeated.sum().item() == repeated.size


@pytest.mark.parametrize("shape", [(1 << 20,), (1 << 18, 3), (1 << 14, 64)], ids=str)
def test_sums_are_pairwise(device, shape):
    """Added one after another, these would be hundreds of roundings off."""
    for dtype in {"float32", "float64"} & {*dtypes_of(device)}:
        tenth = rounded(0.1, dtype)
        a = lm.asarray(np.full(shape, tenth), dtype, device)
        expected = np.full(shape[1:], tenth * shape[0])
        assert_within(a.sum(0), expected, expected, math.log2(shape[0]))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_types_add_in_float32(device, dtype):
    a = lm.asarray(np.full(40000, 4.0), dtype, device)
    assert a.mean().item() == 4
    assert a.sum(dtype="float32").item() == lm.sum(a, out_dtype="float32").item() == 160000


def test_results_repeat_bit_for_bit(device, rng):
    a = lm.asarray(rng.standard_normal((20000, 8)), "float32", device)
    for axis in (None, 0):
        assert len({a.sum(axis).numpy().tobytes() for _ in range(4)}) == 1


def test_var_has_no_cancellation(device, rng):
    x = rounded(3e6 + rng.standard_normal((3, 4001)), "float32")
    x[1], x[2, 0] = rounded(0.1, "float32"), 0
    np.testing.assert_allclose(lm.asarray(x, "float32", device).var(1), x.var(1), rtol=2e-6, atol=1e-30)


@pytest.mark.parametrize("correction", [1, 0.5, 3, 7])
def test_correction(device, correction):
    x = np.float32([[1, 2, 6], [4, 4, 4], [1, np.inf, 2]])
    a, expected = lm.asarray(x, device=device), reference("std", x, 1, ddof=correction)
    np.testing.assert_allclose(lm.std(a, axis=1, correction=correction), expected, rtol=1e-6)
    np.testing.assert_allclose(a.var(1, ddof=correction), expected**2, rtol=1e-6)


def test_the_mean_of_equal_integers_is_exact(device):
    a = lm.asarray(np.arange(1, 101)[:, None] * np.ones(100), "float32", device)
    for n in (3, 7, 41, 97):
        assert_exact(a[:, :n].mean(1), np.arange(1, 101))


def test_dtype_converts_the_elements_first(device):
    a, counts = lm.asarray([1.75, 1.75, 2049], "float32", device), lm.asarray([2**30] * 4, "int32", device)
    for result, dtype, expected in [
        (a.sum(dtype="int32"), "int32", 2051),
        (a[2:].sum(dtype="float16"), "float16", 2048),
        (counts.sum(dtype="float32"), "float32", 2**32),
        (lm.argmax(a, out_dtype="float32"), "float32", 2),
    ]:
        assert (result.dtype, result.item()) == (dtype, expected)


@pytest.mark.parametrize("name", NAMES)
def test_empty_arrays(device, name):
    function, x = getattr(lm, name), np.zeros((0, 3), np.float32)
    a = lm.asarray(x, device=device)
    assert function(a, axis=1).shape == (0,)
    if "max" in name or "min" in name:
        with pytest.raises(lm.ShapeError, match="at least one element"):
            function(a, axis=0)
    else:
        assert_exact(function(a, axis=0), reference(name, x, 0))


def test_host_data_and_out(device, rng):
    x = integers(rng, 6, 6)
    result = lm.sum(x[::-1], axis=1, device=device)
    assert type(result) is np.ndarray
    assert_exact(result, x[::-1].sum(1))
    out = np.zeros((6, 2), np.int32)[:, 1]
    assert lm.argmax(x, axis=0, out=out, device=device) is out
    assert_exact(out, x.argmax(0))
    a = lm.asarray(x, device=device)
    lm.sum(a, axis=0, out=a[:, 2])
    assert_exact(a[:, 2], x.sum(0))


def test_under_capture(device, rng):
    def work(a):
        return a.var(1), a.argmax(), a.cumsum(1), *lm.top_k(a, 3)

    replay = lm.capture(work, lm.zeros((4, 5000), device=device))
    for _ in range(2):
        a = lm.asarray(integers(rng, 4, 5000, high=99), device=device)
        for replayed, direct in zip(replay(a), work(a), strict=True):
            assert_exact(replayed, direct.numpy())


@pytest.mark.parametrize("shape", [(70001,), (700, 100), (3, 20000)], ids=str)
def test_an_axis_that_reaches_past_a_binding(shader_gpu, rng, shape):
    x = integers(rng, *shape, high=999)
    a = lm.asarray(x, device=shader_gpu)
    with retargeted(shader_gpu, binding_bytes=1 << 16):
        check("sum", a, x, 0)
        check("argmax", a, x, 0)
        np.testing.assert_allclose(a.var(0), reference("var", x, 0), rtol=1e-6)


def test_what_is_refused(device):
    a = lm.zeros((2, 3), device=device)
    endless = lm.Array(a._storage, a._view.narrow(1, 0, 1).broadcast((2, 1 << 31)))
    for error, words, work in [
        (lm.ShapeError, "out of range", lambda: a.sum(2)),
        (lm.ShapeError, "twice", lambda: a.max((1, -1))),
        (lm.ShapeError, "int32", lambda: endless.argmax(1)),
        (lm.ShapeError, "out has shape", lambda: a.sum(0, out=a)),
        (lm.ArgumentError, "axis", lambda: a.sum(1.0)),
        (lm.ArgumentError, "keepdims", lambda: a.sum(keepdims="yes")),
        (lm.ArgumentError, "only one", lambda: a.var(ddof=1, correction=1)),
        (lm.ArgumentError, "finite", lambda: a.var(correction=np.nan)),
        (lm.ArgumentError, "None", lambda: lm.sum(None)),
        (lm.DTypeError, "dtype is bool", lambda: a.sum(dtype=bool)),
        (lm.DTypeError, "dtype is int32", lambda: a.mean(dtype="int32")),
    ]:
        with pytest.raises(error, match=words):
            work()


@pytest.mark.parametrize("name", [*NAMES, "cumsum", "amax", "nansum", "ptp", "prod"])
def test_numpys_own_functions_give_numpy_values(device, rng, name):
    x = integers(rng, 4, 5)
    a, function = lm.asarray(x, device=device), getattr(np, name)
    calls = [{}, {"axis": 1}, *([{"axis": 0, "keepdims": True}] if name != "cumsum" else [])]
    if name in ("sum", "mean", "var", "any"):
        calls.append({"where": x > 0})
    for options in calls:
        result, expected = function(a, **options), function(x, **options)
        assert type(result) is type(expected)
        np.testing.assert_array_equal(result, expected, strict=True)
