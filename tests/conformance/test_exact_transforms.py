"""Transforms of integers, which are exact or refused, and along several axes."""

import numpy as np
import pytest

import linmat as lm

from .checks import assert_exact, guarded, integers, sylvester, transform, walsh


def test_int32_is_exact_up_to_its_limits(device, rng):
    x = rng.integers(-(1 << 25), 1 << 25, (5, 64)).astype(np.int32)
    x[0], x[1] = -(1 << 25), np.eye(64)[3] * ((1 << 31) - 1)
    y = lm.fwht(lm.asarray(x, "int32", device), norm="backward")
    assert y.dtype == "int32"
    np.testing.assert_array_equal(y.numpy(), x @ sylvester(64))
    np.testing.assert_array_equal(lm.ifwht(y, norm="backward", out=y).numpy(), x)


@pytest.mark.parametrize(("n", "order"), [(192, "natural"), (1 << 14, "natural"), (1 << 14, "sequency")])
def test_int32_with_signs_bases_and_orders(device, rng, n, order):
    x, signs = rng.integers(-(1 << 21), 1 << 21, (2, n)), rng.choice([-1, 1], n)
    options = {"norm": "backward", "order": order, "signs": lm.asarray(signs, "int32", device)}
    y = lm.fwht(lm.asarray(x, "int32", device), **options)
    expected = lm.fwht(1.0 * x * signs, norm="backward", order=order, device="cpu")
    np.testing.assert_array_equal(y.numpy(), expected)
    np.testing.assert_array_equal(lm.ifwht(y, **options).numpy(), x)


@pytest.mark.parametrize(
    ("shape", "axis", "order"),
    [((1, 1 << 18), 1, "natural"), ((1 << 16,), 0, "sequency"), ((32, 7), 0, "natural")],
    ids=str,
)
def test_int32_is_checked_in_every_pass(device, rng, shape, axis, order):
    x, options = rng.integers(-(1 << 19), 1 << 19, shape), {"axis": axis, "norm": "backward", "order": order}
    y = lm.fwht(lm.asarray(x, "int32", device), **options)
    np.testing.assert_array_equal(y.numpy(), lm.fwht(1.0 * x, **options, device="cpu"))
    np.testing.assert_array_equal(lm.ifwht(y, **options).numpy(), x)
    # Only the last butterfly overflows.
    with pytest.raises(lm.DTypeError, match="int32 cannot hold"):
        lm.fwht(lm.asarray(np.full(shape, (1 << 31) // shape[axis]), "int32", device), **options).numpy()


@pytest.mark.parametrize(
    ("function", "first"), [(lm.fwht, [(1 << 31) - 1, 1]), (lm.fwht, [0, -(1 << 31)]), (lm.ifwht, [1, 0])]
)
def test_what_int32_cannot_hold_is_an_error(device, function, first):
    x = np.zeros((5, 64), np.int32)
    x[3, :2] = first
    with pytest.raises(lm.DTypeError, match="int32 cannot hold"):
        function(lm.asarray(x, "int32", device), norm="backward").numpy()
    assert not lm.fwht(lm.asarray(0 * x, "int32", device), norm="backward").numpy().any()


def test_int32_refuses_a_factor_that_is_not_exact(device):
    for options in ({}, {"scale": 0.3}):
        with pytest.raises(lm.DTypeError, match='norm="backward"'):
            lm.fwht(lm.asarray([1, 2], "int32", device), **options)


def test_host_integers_are_exact_or_refused(device):
    bits = 53 if "float64" in map(str, device.dtypes) else 24
    top = 1 << bits
    assert lm.fwht([4 * top, 0], norm="backward", device=device).tolist() == [4 * top] * 2
    assert lm.fwht([top + 1, top - 1], norm="backward", device=device).tolist() == [2 * top, 2]
    assert lm.fwht([top + 1, top], device=device)[1] == pytest.approx(0.5**0.5)
    for norm in ("backward", "forward"):
        with pytest.raises(lm.DTypeError, match=f"{top + 1}.*exactly"):
            lm.fwht([top + 1, 0], norm=norm, device=device)
    assert (
        lm.fwht([(1 << 24) + 1, 0], norm="backward", out_dtype="int32", device=device).tolist() == [(1 << 24) + 1] * 2
    )


def test_host_integers_are_divided_exactly(device, rng):
    x = rng.integers(-999, 999, (3, 80))
    assert_exact(lm.ifwht(x @ lm.hadamard(80, "int64").T, norm="backward", device=device), x)


def test_xor_convolution(device, rng):
    a, b = rng.integers(0, 64, (2, 1024))
    index = np.arange(1024)
    left, right = (lm.fwht(lm.asarray(x, "int32", device), norm="backward") for x in (a, b))
    np.testing.assert_array_equal(lm.ifwht(left * right, norm="backward").numpy(), b[index[:, None] ^ index] @ a)


@pytest.mark.parametrize(
    ("shape", "axes", "order", "dtype"),
    [
        ((12, 16), (0, 1), "natural", "float32"),
        ((16, 3, 4), (-1, 0), "natural", "float16"),
        ((8, 16), [1, 0], "sequency", "float32"),
    ],
    ids=str,
)
def test_several_axes(device, rng, shape, axes, order, dtype):
    x = expected = integers(rng, *shape)
    for axis in axes:
        matrix = lm.hadamard(shape[axis]) if order == "natural" else walsh(shape[axis], order)
        expected = np.moveaxis(np.tensordot(matrix, expected, (1, axis)), 0, axis)
    with guarded(shape, dtype, device) as out:
        assert_exact(lm.fwht(lm.asarray(x, dtype, device), axes, order=order, scale=0.5, out=out), expected / 2)
        np.testing.assert_allclose(lm.ifwht(out, axes, order=order, scale=0.5).numpy(), x, atol=1e-6)


def test_several_axes_of_int32_in_blocks(device, rng):
    x = rng.integers(-(1 << 26), 1 << 26, (8, 12))
    y = lm.fwht(lm.asarray(x, "int32", device), (0, 1), block=4, norm="backward")
    np.testing.assert_array_equal(y.numpy(), transform(transform(x.reshape(2, 4, 3, 4), 1), 3).reshape(8, 12))


def test_refused_axes(device):
    x = np.ones((4, 4), np.float32)
    for says, axes, signs in [("twice", (1, -1), None), ("at least one", (), None), ("signs", (0, 1), x[0])]:
        with pytest.raises(lm.ArgumentError, match=says):
            lm.fwht(x, axes, signs=signs, device=device)
