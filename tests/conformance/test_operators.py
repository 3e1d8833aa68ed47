"""`Array`'s operators and methods, and the int32 and bool arrays that they work on."""

import operator
import pickle
import tracemalloc

import numpy as np
import pytest

import linmat as lm

from .checks import assert_exact

ARITHMETIC = ["floordiv", "mod", "pow"]
BITWISE = ["and", "or", "xor", "lshift", "rshift"]
COMPARISONS = ["lt", "le", "gt", "ge"]
X, Y = np.array([[7, -7, 0, 3], [2, -1, 5, -4]]), np.array([1, 2, 3, 4])


def assert_same(result, expected, device):
    assert (type(result), result.device) == (lm.Array, device)
    np.testing.assert_array_equal(result.numpy(), expected, strict=True)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, "int32") for name in ARITHMETIC + BITWISE + COMPARISONS] + [(name, "float32") for name in ("pow", "ge")],
)
def test_operators(device, name, dtype):
    function = getattr(operator, f"__{name}__")
    x, y = X.astype(dtype), Y.astype(dtype)
    a, b = lm.asarray(x, dtype, device), lm.asarray(y, dtype, device)
    with lm.no_downloads():
        results = [function(a, b), function(a, y), function(a, 2), function(3, b)]
    for result, expected in zip(results, [function(x, y)] * 2 + [function(x, 2), function(3, y)], strict=True):
        assert_same(result, expected, device)
    if name not in COMPARISONS:
        assert getattr(operator, f"__i{name}__")(a, b) is a
        assert_same(a, function(x, y), device)


def test_unary_operators(device):
    for function in (abs, operator.pos, operator.invert):
        assert_same(function(lm.asarray(X, "int32", device)), function(X.astype(np.int32)), device)


def test_booleans(device):
    p, q = np.array([True, True, False, False]), np.array([True, False, True, False])
    a, b = lm.asarray(p, "bool", device), lm.asarray(q, "bool", device)
    assert_same((a & ~b) | (a ^ True), (p & ~q) | (p ^ True), device)
    assert_same(lm.logical_and(a * 0.5, b * 2), p & q, device)
    for refused in (lambda: -a, lambda: a - b, lambda: ~(a * 1.0), lambda: a & 0.5, lambda: operator.iadd(a, 1)):
        with pytest.raises(lm.DTypeError):
            refused()


def test_negative_powers_of_integers(device):
    a = lm.asarray([1, -1, 2], "int32", device)
    with pytest.raises(lm.ArgumentError, match=r"Write -1\.0"):
        a**-1
    assert (a**-1.0).tolist() == [1, -1, 0.5]
    assert (a ** lm.full(3, -3, device=device)).tolist() == [1, -1, 0]


def test_clip(device):
    a, x = lm.asarray(X, "int32", device), X.astype(np.int32)
    for bounds in [(-2, 3), (None, 3), (0, None), (None, None), (5, 1), (-Y.astype(np.int32), 2)]:
        assert_same(lm.clip(a, *bounds), np.clip(x, *bounds), device)
    assert lm.clip(a, max=0, out=a) is a
    assert_same(a, np.minimum(x, 0), device)


def test_numpy_keeps_answering_for_its_own_functions(device):
    a, x = lm.asarray(Y, "float32", device), Y.astype(np.float32)
    for function in (np.exp, np.abs, np.squeeze, np.ravel, lambda v: x < v, lambda v: x**v, lambda v: v == x):
        result = function(a)
        assert type(result) is np.ndarray
        np.testing.assert_array_equal(result, function(x))


def test_an_int32_scalar_is_an_index(device):
    a = lm.asarray([2, 0], "int32", device)
    assert ("abc"[a[0]], np.arange(5)[a].tolist()) == ("c", [2, 0])
    for other in (a, a[:1], a[0] * 1.0, a[0] > 0):
        with pytest.raises(lm.DTypeError, match="index"):
            operator.index(other)


def test_flatten_squeeze_and_dot(device, rng):
    a = lm.asarray(X, "float32", device)
    a.flatten()[:] = 0
    assert_exact(a.T.flatten(), X.T.flatten())
    assert (a[:1, None].squeeze().shape, a[:1, None].squeeze(1).shape) == ((4,), (1, 4))
    for first, second in [((4,), (4,)), ((2, 4), (4, 3)), ((2, 3, 4), (5, 4, 2)), ((4,), (2, 4, 3)), ((2, 4), ())]:
        x, y = rng.integers(-3, 4, first), rng.integers(-3, 4, second)
        assert_exact(lm.asarray(x, "float32", device).dot(lm.asarray(y, "float32", device)), np.dot(x, y))


def test_a_missing_numpy_name_says_how_to_get_numpy(device):
    a = lm.zeros(2, device=device)
    with pytest.raises(AttributeError, match=r"x\.numpy\(\)\.argsort"):
        _ = a.argsort
    with pytest.raises(AttributeError, match=r"lm\.concat, or np\.concatenate.*x\.numpy\(\)"):
        _ = lm.concatenate
    assert not any(hasattr(a, name) for name in ("__array_namespace__", "nonsense"))


@pytest.mark.parametrize("dtype", ["int32", "bool"])
def test_exact_arrays_are_assigned_shown_and_pickled(device, dtype):
    a, x = lm.asarray(X, dtype, device), X.astype(dtype)
    for key, value in [
        ((0, 1), 0),
        ((0, 2), True),
        ((1, 3), 2.0),
        (1, [0, 3, 0, 1]),
        ((..., 0), np.array([False, True])),
    ]:
        a[key] = x[key] = value
        assert_same(a, x, device)
    assert_same(pickle.loads(pickle.dumps(a.T)), x.T, device)
    assert np.array2string(x, separator=", ", prefix="Array(") in repr(a)
    assert f">{x[1, 1]}<" in a._repr_html_()


def test_a_numpy_result_with_no_axes_is_a_scalar(device):
    v = np.float32([1, 2])
    for result in (lm.matmul(v, v, device=device), lm.add(v[0], 4, device=device)):
        assert (type(result), result) == (np.float32, 5)
    out = np.zeros((), np.float32)
    assert lm.matmul(v, v, out=out, device=device) is out
    assert out == 5


def test_adding_bfloat16_on_the_cpu_takes_small_temporaries():
    a = lm.ones(1 << 22, "bfloat16", "cpu")
    out = a + a
    tracemalloc.start()
    try:
        lm.add(a, out, out=out)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < a.nbytes / 4
    assert (out.numpy() == 3).all()
