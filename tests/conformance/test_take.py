"""take, and int32 Arrays."""

import pickle

import numpy as np
import pytest

import linmat as lm

from .checks import assert_exact, dtypes_of, guarded, integers, placed


@pytest.mark.parametrize(
    ("table_shape", "ids_shape"), [((9, 8), (5,)), ((9, 5), (2, 3)), ((9, 2, 3), ()), ((9,), (7,))]
)
def test_take(device, rng, table_shape, ids_shape):
    table, ids = integers(rng, *table_shape, high=99), rng.integers(0, 9, ids_shape)
    result = lm.take(table, ids.tolist(), device=device)
    assert type(result) is np.ndarray
    assert_exact(result, table[ids])
    assert_exact(lm.take(table, lm.asarray(ids, "int32", device)), table[ids])


def test_take_at_any_strides_and_dtype(device, rng):
    table, ids = integers(rng, 9, 5, high=99), rng.integers(0, 9, (4, 6))
    for dtype in dtypes_of(device):
        with guarded((3, 4, 5), dtype, device, lead=1, gap=1) as out:
            lm.take(
                placed(table, dtype, device, transposed=True)[::-1], lm.asarray(ids, np.int32, device).T[::-2], out=out
            )
            assert_exact(out, table[::-1][ids.T[::-2]])


def test_many_ids_from_a_large_table(device, rng):
    """The table's bytes times the number of ids pass 2³², which a 32-bit host cannot count."""
    table, ids = integers(rng, 1 << 15, 8, high=99), rng.integers(0, 1 << 15, 5000)
    assert_exact(lm.take(table, ids, device=device), table[ids])


def test_take_nothing_and_into_the_table(device, rng):
    x = integers(rng, 4, 8)
    table = lm.asarray(x, device=device)
    assert lm.take(table, []).shape == (0, 8)
    assert_exact(lm.take(table, [3, 2, 1, 0], out=table), x[::-1])


@pytest.mark.parametrize("wrong", [4, -1, 1 << 40])
def test_ids_out_of_range_are_refused(device, wrong):
    table, out = lm.zeros((4, 2), device=device), np.ones((2, 2), np.float32)
    for ids in (lambda: [0, wrong], lambda: lm.asarray([0, wrong], "int32", device)):
        with pytest.raises(lm.ArgumentError, match=f"{wrong}.* out of range"):
            lm.take(table, ids(), out=out)
    assert out.all()


def test_int32_holds_ids(device):
    ids, table = lm.zeros(4, "int32", device), lm.asarray(np.arange(9), "float32", device)
    before = lm.take(table, ids)
    ids[1:] = [5, 7, 8]
    assert (ids.dtype, ids.numpy().dtype, ids[::-1].tolist()) == ("int32", np.int32, [8, 7, 5, 0])
    assert (before.tolist(), lm.take(table, pickle.loads(pickle.dumps(ids))).tolist()) == ([0] * 4, [0, 5, 7, 8])
    assert_exact(lm.take(table, ids), [0, 5, 7, 8])
    for misuse in (
        lambda: lm.fwht(ids),
        lambda: lm.asarray([0.5], "int32", device),
        lambda: lm.take(table, [0.0]),
        lambda: lm.take(table, [True]),
        lambda: lm.take(table, table),
    ):
        with pytest.raises(lm.DTypeError):
            misuse()


def test_a_host_table_of_integers_gives_floats_as_it_always_did(device):
    ids = lm.asarray([1], "int32", device)
    for table in (np.int32([4, 1]), np.array([False, True])):
        taken = lm.take(table, ids)
        assert (taken.dtype.is_float, taken.tolist()) == (True, [1])
