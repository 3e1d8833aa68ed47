"""Copies that change the order of axes, at the edges of their tiles."""

import itertools

import numpy as np
import pytest

import linmat as lm

from .checks import assert_exact, dtypes_of, guarded, integers, placed


def check_copy(device, source, expected, dtype, tiled=True, **layout):
    with guarded(expected.shape, dtype, device, **layout) as out:
        with lm.profile() as p:
            out[...] = source
        assert_exact(out, expected)
    if device.kind != "cpu" and tiled:
        assert [call.kernel for call in p.calls] == ["transpose"]


@pytest.mark.parametrize(
    "shape", [(256, 128), (260, 132), (255, 129), (2049, 16), (6601, 5), (16, 2052), (7, 4700)], ids=str
)
def test_the_edges_of_each_tile(device, rng, shape):
    x = integers(rng, *shape, high=10000)
    check_copy(device, placed(x, "float32", device).T, x.T, "float32")


@pytest.mark.parametrize(("length", "lead"), [(6, 0), (130, 2), (130, 1)])
def test_large_copies_of_half_rows(device, rng, length, lead):
    x = integers(rng, 33, (1 << 15) // length + 1, length)
    with guarded(x.swapaxes(0, 1).shape, "float16", device, lead=lead, gap=2) as out:
        out[...] = placed(x, "float16", device).transpose(1, 0, 2)
        assert_exact(out, x.swapaxes(0, 1))


def test_every_permutation_of_four_axes(device, rng):
    x = integers(rng, 3, 17, 31, 33, high=10000)
    resident = placed(x, "float32", device)
    for order in itertools.permutations(range(4)):
        check_copy(device, resident.transpose(order), x.transpose(order), "float32", tiled=False)


@pytest.mark.parametrize(
    ("source", "result", "lead"),
    [("float16", "float16", 1), ("bfloat16", "bfloat16", 0), ("bfloat16", "float32", 0), ("float64", "float16", 0)],
)
def test_other_floats_at_any_strides(device, rng, source, result, lead):
    source = source if source in dtypes_of(device) else "float32"
    x = integers(rng, 2, 132, 128, high=100)
    check_copy(device, placed(x, source, device, lead=lead)[:, ::-1].mT, x[:, ::-1].mT, result, lead=lead, gap=4)


@pytest.mark.parametrize("dtype", ["int32", "bool"])
def test_integers_and_masks(device, rng, dtype):
    x = rng.integers(-(1 << 31), 1 << 31, (255, 132), np.int32)
    x = x > 0 if dtype == "bool" else x
    np.testing.assert_array_equal(lm.asarray(x, dtype, device).T.copy().numpy(), x.T)
