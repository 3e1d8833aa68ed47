"""The scalar functions over all of float32, where a GPU's built-ins are loose, and where results must be exact."""

import math

import numpy as np
import pytest

import linmat as lm
from linmat.core.scalars import SCALARS

from .test_scalars import assert_close

UNARY = "sqrt rsqrt reciprocal exp expm1 log log2 log10 log1p sin cos tan tanh erf sigmoid floor ceil round trunc sign"
COUNT = 4000


def any_floats(rng):
    """Normal numbers of every size, and both signs."""
    bits = rng.integers(1 << 23, 255 << 23, COUNT) | rng.integers(0, 2, COUNT) << 31
    return bits.astype(np.uint32).view(np.float32)


def computed(name, device, *given):
    given = [np.asarray(x, np.float32) for x in given]
    with np.errstate(all="ignore"):
        expected = SCALARS[name].numpy(*(x.astype(np.float64) for x in given))
    return getattr(lm, name)(*(lm.asarray(x, device=device) for x in given)), expected


@np.errstate(all="ignore")
def check(name, device, *given):
    assert_close(*computed(name, device, *given), SCALARS[name].ulps)


@pytest.mark.parametrize("name", UNARY.split())
def test_every_size(device, rng, name):
    near_one = 1 + rng.standard_normal(COUNT) * 10.0 ** rng.uniform(-7, 0, COUNT)
    # The last is the float32 that is nearest to a multiple of π/2.
    near_zeros_of_sine = np.append(rng.integers(1, 20000, COUNT) * (np.pi / 2), 16367173 * 2.0**72)
    moderate = rng.uniform(-1, 1, COUNT) * rng.choice([1, 4, 88], COUNT)
    ends = [np.finfo(np.float32).max, 8388607.5, -8388607.5, 0.49999997, 12287.999, 12288]
    check(name, device, np.concatenate([any_floats(rng), near_one, -near_one, near_zeros_of_sine, moderate, ends]))


def test_the_reference_for_erf():
    x = np.concatenate([np.linspace(-6, 6, 2001), 10.0 ** np.arange(-30, 0)])
    np.testing.assert_allclose(SCALARS["erf"].numpy(x), list(map(math.erf, x)), rtol=4 * 2.0**-52)


def test_powers_over_the_whole_range(device, rng):
    bases = np.concatenate([np.abs(any_floats(rng)), rng.uniform(0.5, 2, COUNT), 1 + rng.uniform(-1e-4, 1e-4, COUNT)])
    bases = bases.astype(np.float32)
    bases = bases[bases != 1]
    check("pow", device, bases, rng.uniform(-125, 135, len(bases)) / np.log2(bases))
    check("pow", device, rng.uniform(-3, 3, COUNT), rng.integers(-40, 41, COUNT))


def test_a_half_as_a_python_number_is_a_power_and_no_root(device):
    result = (lm.asarray([-np.inf, -0.0, 9], "float32", device) ** 0.5).numpy()
    assert result.tolist() == [np.inf, 0, 3]
    assert not np.signbit(result).any()


def test_what_a_float_holds_comes_out_exact(device):
    bases, exponents = np.meshgrid(np.arange(-300.0, 301), np.arange(17.0))
    with np.errstate(over="ignore"):
        held = (bases**exponents).astype(np.float32) == bases**exponents
    whole, twos = np.arange(4096.0), np.arange(-126.0, 128)
    for name, *given in [
        ("pow", bases[held], exponents[held]),
        ("pow", whole**2, np.full(4096, 0.5)),
        ("pow", np.full(len(twos), 2), twos),
        ("sqrt", whole**2),
        ("log2", 2**twos),
        ("floor_divide", whole * 49, np.full(4096, 49)),
    ]:
        result, expected = computed(name, device, *given)
        np.testing.assert_array_equal(result.numpy(), expected, err_msg=name)


@pytest.mark.parametrize("name", ["divide", "floor_divide", "remainder"])
def test_division_of_any_two_sizes(device, rng, name):
    x = np.concatenate([any_floats(rng), rng.uniform(-1000, 1000, COUNT), np.arange(COUNT) * 0.1])
    y = np.concatenate([any_floats(rng), rng.uniform(-3, 3, COUNT), np.full(COUNT, 0.1)])
    check(name, device, x, y)


@pytest.mark.parametrize("name", ["log", "sqrt", "rsqrt", "floor", "ceil", "sign"])
def test_subnormal_arguments(device, name):
    check(name, device, [1e-45, -1e-45, 3e-41, -3e-41, 1.1e-38])


def test_a_subnormal_remainder_still_counts(device):
    for name in ("floor_divide", "remainder"):
        check(name, device, [-(2.0**-110) - 2.0**-130], [2.0**-110])


def test_subnormals_compare_as_they_are(device):
    for name in ("less", "equal"):
        check(name, device, [0, 1e-45, -1e-45, 2e-45, -0.0], [1e-45, 0, 0, 3e-45, 0])


@pytest.mark.parametrize("name", ["sqrt", "expm1", "log1p", "sin", "tan", "tanh", "erf", "abs", "ceil", "round"])
def test_a_zero_keeps_its_sign(device, name):
    result, expected = computed(name, device, [0.0, -0.0, 0.25, -0.25 if name != "sqrt" else 4])
    np.testing.assert_array_equal(np.signbit(result.numpy()), np.signbit(expected))


@pytest.mark.parametrize("name", ["floor_divide", "remainder", "pow", "bitwise_left_shift", "bitwise_right_shift"])
@np.errstate(all="ignore")
def test_integers_of_every_size(device, rng, name):
    x, y = (rng.integers(-(2**31), 2**31, (2, COUNT)) >> rng.integers(0, 32, (2, COUNT))).astype(np.int32)
    y = y & 0x7FFFFFFF if name == "pow" else y
    result = getattr(lm, name)(lm.asarray(x, "int32", device), lm.asarray(y, "int32", device))
    np.testing.assert_array_equal(result.numpy(), getattr(np, name)(x, y))
