"""fwht and ifwht, entry by entry against the matrix."""

import math

import numpy as np
import pytest

import linmat as lm
from linmat.plan.hadamard import natural_positions

from .checks import (
    HALVES,
    assert_exact,
    assert_within,
    dtypes_of,
    guarded,
    integers,
    normal,
    placed,
    sylvester,
    transform,
    walsh,
)


@pytest.mark.parametrize("n", [1, 2, 4, 64, 128, 256])
def test_identity_gives_the_sylvester_matrix(device, n):
    assert_exact(lm.fwht(np.eye(n, dtype=np.float32), norm="backward", device=device), sylvester(n))
    assert_exact(lm.hadamard(n), sylvester(n))


def test_the_fast_reference_is_the_matrix():
    np.testing.assert_array_equal(transform(np.eye(512)), sylvester(512))


@pytest.mark.parametrize("bits", [13, 14, 17, 21])
def test_long_rows(device, rng, bits):
    x, signs = integers(rng, 3 if bits < 20 else 1, 1 << bits), rng.choice([-1.0, 1.0], 1 << bits)
    expected = transform(x * signs)
    with guarded(x.shape, "float32", device) as out:
        lm.fwht(x, norm="backward", signs=signs, out=out)
        assert_exact(out, expected)
        lm.ifwht(out, norm="backward", signs=signs, out=out)
        assert_exact(out, x)


@pytest.mark.parametrize("n", [128, 1 << 16])
def test_random_rows_round_once(device, rng, n):
    for dtype in dtypes_of(device):
        x = normal(rng, 2, n, dtype=dtype)
        y = lm.asarray(x, dtype, device)
        lm.fwht(y, out=y)
        # Each stage adds an error in proportion to the root mean square of the row.
        assert_within(y, transform(x) / math.sqrt(n), np.sqrt((x * x).mean()), 4 + 2 * math.log2(n))


@pytest.mark.parametrize(
    ("options", "factor"),
    [
        ({}, 1 / 8),
        ({"norm": "backward"}, 1),
        ({"norm": "forward"}, 1 / 64),
        ({"scale": -0.5}, -0.5),
        ({"scale": 2, "norm": "forward"}, 2),
    ],
    ids=str,
)
def test_factors(device, rng, options, factor):
    x = integers(rng, 3, 64)
    y = lm.fwht(x, device=device, **options)
    assert_exact(y, factor * x @ sylvester(64))
    assert_exact(lm.ifwht(y, device=device, **options), x)


@pytest.mark.parametrize("order", ["natural", "sequency", "dyadic"])
@pytest.mark.parametrize("n", [2, 4, 64])
def test_orders_with_blocks_and_signs(device, rng, order, n):
    x, signs = integers(rng, 5, 3 * n), rng.choice([-1, 1], 3 * n)
    options = {"order": order, "block": n, "signs": signs, "norm": "backward", "device": device}
    y = lm.fwht(x, **options)
    assert_exact(y, (x * signs) @ np.kron(np.eye(3), walsh(n, order)).T)
    assert_exact(lm.ifwht(y, **options), x)


def test_order_in_place_along_a_strided_half_axis(device, rng):
    x = integers(rng, 16, 3)
    y = lm.asarray(x, "float16", device)
    lm.fwht(y, 0, order="sequency", norm="backward", out=y)
    assert_exact(y, walsh(16, "sequency") @ x)


@pytest.mark.parametrize(
    ("shape", "axis"), [((64, 12), 0), ((3, 16, 7), 1), ((2, 8, 3, 50), -3), ((2048, 20), 0), ((7, 2), 1)], ids=str
)
def test_any_axis(device, rng, shape, axis):
    x, signs = integers(rng, *shape), rng.choice([-1, 1], shape[axis])
    expected = transform(np.moveaxis(np.moveaxis(x, axis, -1) * signs, -1, axis), axis)
    with guarded(shape, "float32", device) as out:
        lm.fwht(placed(x, "float32", device), axis, signs=lm.asarray(signs, device=device), norm="backward", out=out)
        assert_exact(out, expected)


@pytest.mark.parametrize("dtype", HALVES)
def test_half_types_at_odd_offsets_and_strides(device, rng, dtype):
    x = integers(rng, 5, 32)
    with guarded(x.shape, dtype, device, lead=1, gap=1) as out:
        lm.fwht(placed(x, dtype, device, lead=3)[::-1], norm="backward", out=out)
        assert_exact(out, x[::-1] @ sylvester(32))


def test_half_input_is_left_alone(device):
    x = lm.asarray([1, 2, 3, 4], "float16", device)
    assert_exact(lm.fwht(x), [5, -1, -2, 0])
    assert_exact(x, [1, 2, 3, 4])


def test_half_sums_do_not_overflow(device):
    y = lm.fwht(np.full(128, 60000, np.float16), norm="forward", device=device)
    assert_exact(y, 60000 * np.eye(128)[0])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("on_device", [False, True])
def test_every_second_element_in_place(device, dtype, on_device):
    whole = lm.asarray(np.arange(8), dtype, device) if on_device else np.arange(8, dtype=dtype)
    assert_exact(lm.fwht(whole[::2], norm="backward", device=device), [12, -4, -8, 0])
    lm.fwht(whole[::2], norm="backward", out=whole[::2], device=device)
    assert_exact(whole, [12, 1, -4, 3, -8, 5, 0, 7])


@pytest.mark.parametrize("on_device", [False, True])
def test_output_shifted_against_the_input(device, rng, on_device):
    x = integers(rng, 601, 64)
    whole = lm.asarray(x, device=device) if on_device else x.copy()
    lm.fwht(whole[:-1], norm="backward", out=whole[1:], device=device)
    assert_exact(whole, np.vstack([x[:1], transform(x[:-1])]))


def test_signs_inside_the_output(device, rng):
    x = rng.choice([-1, 1], (600, 64)).astype(np.float32)
    whole = lm.asarray(x, device=device)
    lm.fwht(whole, signs=whole[0], norm="backward", out=whole)
    assert_exact(whole, transform(x * x[0]))


def test_empty_and_single(device):
    assert lm.fwht(np.ones((0, 8), np.float32), device=device).shape == (0, 8)
    assert_exact(lm.fwht(np.float32([7]), device=device), [7])
    with pytest.raises(lm.ShapeError, match="length 0"):
        lm.fwht(np.ones(0, np.float32), device=device)


def test_integers_do_not_wrap(device):
    assert_exact(lm.fwht(np.full(256, 100, np.int8), norm="backward", device=device), 25600 * np.eye(256)[0])


def test_nan_stays_in_its_row(device, rng):
    x = integers(rng, 5, 64)
    x[2, 9] = np.nan
    assert_exact(lm.fwht(x, norm="backward", device=device), transform(x))


def test_rotating_input_and_weight_keeps_the_product(device, rng):
    x, w = integers(rng, 3, 192), integers(rng, 8, 192)
    rotated = (lm.fwht(lm.asarray(v, device=device), block=64) for v in (x, w))
    assert_exact(lm.linear(*rotated), x @ w.T)


@pytest.mark.parametrize("order", ["sequency", "dyadic"])
@pytest.mark.parametrize(("shape", "axis"), [((5, 8), 1), ((3, 4096), 1), ((2, 1 << 17), 1), ((2048, 12), 0)], ids=str)
def test_orders_at_every_length(device, rng, order, shape, axis):
    x, n = integers(rng, *shape), shape[axis]
    rank = np.arange(n) ^ (np.arange(n) >> 1) * (order == "sequency")
    natural = sum((rank >> bit & 1) * (n >> bit + 1) for bit in range(n.bit_length() - 1))
    with guarded(shape, "float32", device) as out:
        lm.fwht(x, axis, order=order, norm="backward", out=out)
        assert_exact(out, transform(x, axis).take(natural, axis))
        assert_exact(lm.ifwht(out, axis, order=order, norm="backward", out=out), x)


@pytest.mark.parametrize(
    ("shape", "axis", "gap"), [((3, 1 << 16), 1, 0), ((2, 1 << 16), 1, 4), ((8192, 20), 0, 0)], ids=str
)
def test_long_ordered_halves_with_signs(device, rng, shape, axis, gap):
    x, signs = integers(rng, *shape), rng.choice([-1, 1], shape[axis])
    natural = transform(x * (signs if axis else signs[:, None]), axis)
    with guarded(shape, "float32", device, gap=gap) as out:
        lm.fwht(
            placed(x, "float16", device), axis, order="sequency", signs=signs, scale=1, out=out, out_dtype="float32"
        )
        assert_exact(out, natural.take(natural_positions(shape[axis], "sequency"), axis))


@pytest.mark.parametrize(("shape", "axis"), [((37, 8), 1), ((33, 128), 1), ((3, 4096), 1), ((64, 40), 0)], ids=str)
def test_half_types_in_wide_words(device, rng, shape, axis):
    x, signs = integers(rng, *shape), rng.choice([-1, 1], shape[axis])
    with guarded(shape, "float16", device, lead=8) as out:
        lm.ifwht(placed(x, "bfloat16", device), axis, signs=signs, norm="forward", out=out, out_dtype="float16")
        assert_exact(out, transform(x, axis) * (signs if axis else signs[:, None]))


def test_wide_words_round_at_the_edges_of_float16(device):
    edges = np.float32([2.0**-14, 65504, 65520, 1 + 2.0**-11, 1 + 3 * 2.0**-11, 2.0**-25, 3e-6, 0, 1e6])
    values = np.concatenate([edges, -edges, np.nextafter(edges[:7], 0), np.nextafter(edges[:7], np.inf)])
    y = lm.fwht(values[:, None] * np.eye(8, dtype=np.float32)[0], norm="backward", out_dtype="float16", device=device)
    assert_exact(y, values[:, None] * np.ones(8))
