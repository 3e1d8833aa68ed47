"""x[ids], take and x[ids] = values, with indices that the host knows and with those that only the device does."""

import asyncio
import sys

import numpy as np
import pytest

import linmat as lm

from .checks import assert_exact, integers, placed
from .targets import retargeted


def computed(ids, device):
    """Indices whose values the host does not have."""
    return lm.asarray(np.asarray(ids) - 1, "int32", device) + 1


KEYS = [
    lambda i: i,
    lambda i: (slice(None), i),
    lambda i: (..., i),
    lambda i: (1, i, slice(None, None, -2)),
    lambda i: (2, slice(1, None), i),
    lambda i: (None, ..., i, 0),
    lambda i: (i, None, 1),
    lambda i: (0, ..., i),
]


@pytest.mark.parametrize("ids", [[2, 0, -1], [[1, -3], [1, 2]], 1, []], ids=str)
@pytest.mark.parametrize("kind", ["list", "device"])
def test_reads_and_writes_follow_numpy(device, rng, ids, kind):
    x = integers(rng, 4, 5, 7, high=99)
    a, known = lm.asarray(x, device=device), np.array(ids, np.int32)
    given = computed(known, device) if kind == "device" else ids
    for key in KEYS:
        assert_exact(a[key(given)], x[key(known)])
        values = integers(rng, *x[key(known)].shape, high=99)
        a[key(given)] = x[key(known)] = values
        assert_exact(a, x)


@pytest.mark.parametrize("dtype", ["float16", "int32", "bool"])
def test_of_repeated_indices_the_last_is_written_whole(device, rng, dtype):
    ids, values = rng.integers(-5, 5, 700), rng.integers(0, 2 if dtype == "bool" else 99, (700, 3)).astype(dtype)
    expected, a = np.zeros((6, 3), dtype), lm.zeros((6, 3), dtype, device)
    expected[ids] = values
    a[computed(ids, device)] = lm.asarray(values, dtype, device)
    np.testing.assert_array_equal(a, expected)
    np.testing.assert_array_equal(lm.take(a, [2, 0], axis=-1), expected[:, [2, 0]])


def test_assignment_broadcasts_casts_and_may_overlap(device):
    x = np.arange(12, dtype=np.float32).reshape(4, 3)
    a = lm.asarray(x, device=device)
    for target, ids in ((x, np.array([3, 1])), (a, computed([3, 1], device))):
        target[ids] = target[:2]
        target[:, [0, 2]] += 10
        target[[0]] = 7
        target[ids, 1:] = [5, 6]
    assert_exact(a, x)
    order = lm.asarray([2, 0, 1], "int32", device)
    order[order] = order[::-1]
    assert order.tolist() == [0, 2, 1]


@pytest.mark.parametrize("wrong", [4, -5, 2**31 - 1, -(2**31) + 1])
@pytest.mark.parametrize("wait", [lambda a: a.numpy(), lambda a: lm.synchronize(a.device)], ids=["read", "wait"])
def test_an_index_out_of_range_touches_nothing_and_is_reported_once(device, wrong, wait):
    memory = lm.asarray(np.arange(24).reshape(12, 2), "float32", device)
    table = memory[4:8]
    for use in (lambda ids: table[ids], lambda ids: table.__setitem__(ids, -1), lambda ids: lm.take(table, ids)):
        with pytest.raises(IndexError, match=f"{wrong} is out of range"):
            use(computed([wrong, wrong], device))
            wait(memory)
        assert_exact(memory, np.arange(24).reshape(12, 2))
        with pytest.raises(IndexError, match=f"{wrong} is out of range"):
            use([0, wrong])


def test_take_refuses_negative_indices_that_the_device_computed(device):
    with pytest.raises(IndexError, match="-1 is out of range"):
        lm.take(lm.zeros(3, device=device), computed([-1], device)).numpy()
    with pytest.raises(IndexError, match="0 is out of range"):
        lm.zeros((0, 3), device=device)[computed([0], device)].numpy()


def test_an_awaited_read_reports_it_too(gpu):
    if sys.platform == "emscripten":
        from pyodide.ffi import run_sync
    else:
        run_sync = asyncio.run

    # A notebook's kernel shows any error that leaves `run_sync`, even one that is then caught.
    async def read():
        for wait in (lambda y: y.numpy_async(), lambda _: lm.synchronize_async(gpu)):
            y = lm.zeros(3, device=gpu)[computed([3], gpu)]
            with pytest.raises(IndexError, match="index 3 is out of range for an axis of length 3"):
                await wait(y)

    run_sync(read())


@pytest.mark.parametrize("argument", [False, True])
def test_a_recorded_position_moves(device, rng, argument):
    cache, position, rows = lm.zeros((2, 5, 8), device=device), lm.asarray(-1, "int32", device), integers(rng, 5, 2, 8)

    def append(k, pos=position):
        pos += 1
        cache[:, pos] = k

    given = [position] * argument
    step = lm.capture(append, lm.zeros((2, 8), device=device), *given)
    with lm.no_downloads():
        for row in rows:
            step(lm.asarray(row, device=device), *given)
    assert_exact(cache, rows.transpose(1, 0, 2))
    with pytest.raises(IndexError, match="5 is out of range"):
        step(lm.zeros((2, 8), device=device), *given)
        cache.numpy()
    assert_exact(cache, rows.transpose(1, 0, 2))


def test_a_replay_checks_indices_that_were_known_when_it_was_recorded(device):
    table = lm.asarray([5, 6, 7], "float32", device)
    step = lm.capture(lambda ids: table[ids], lm.asarray([0], "int32", device))
    assert step(computed([2], device)).tolist() == [7]
    with pytest.raises(IndexError, match="3 is out of range"):
        step(computed([3], device)).numpy()


def test_tables_past_the_binding_limit(shader_gpu, rng):
    x, ids = integers(rng, 9000, 2), rng.integers(-9000, 9000, 9000)
    a, values = placed(x, "float32", shader_gpu), integers(rng, 9000, 2, high=99)
    with retargeted(shader_gpu, binding_bytes=1 << 15):
        a[computed(ids, shader_gpu)] = x[ids] = values
        assert_exact(a[computed(ids, shader_gpu)], x[ids])
    assert_exact(a, x)


@pytest.mark.parametrize(
    ("key", "error", "says"),
    [
        (([0], [1]), IndexError, "one axis at a time"),
        ([True, False], IndexError, "lm.where"),
        (np.array([True, False]), IndexError, "lm.where"),
        ([0.5], lm.DTypeError, "must be integers"),
        ((0, 0, [0]), IndexError, "too many"),
    ],
)
def test_other_keys_are_refused(device, key, error, says):
    with pytest.raises(error, match=says):
        lm.zeros((2, 2), device=device)[key]


def test_no_downloads_refuses_every_way_to_read(gpu):
    x = lm.asarray([1, 2], "float32", gpu) * 1
    reads = (x.numpy, x.tolist, lambda: np.exp(x), lambda: x == 1, lambda: bool(x[0]), lambda: x.to("cpu"))
    with lm.no_downloads():
        for read in (*reads, lambda: lm.fwht([1, 2], device=gpu), lambda: x.numpy_async().send(None)):
            with pytest.raises(lm.DeviceError, match="no_downloads"):
                read()
        lm.synchronize(gpu)
        assert repr(x).startswith("Array(shape=(2,)")
        assert lm.zeros(1, device="cpu").tolist() == [0]
    assert x.tolist() == [1, 2]


def test_a_refused_download_of_a_list_of_arrays_is_a_device_error(device):
    x = lm.ones(2, device=device)
    with pytest.raises(lm.DeviceError, match=r"add: x2: .* read-back"):
        lm.capture(lambda x: x + [x, x], x)  # noqa: RUF005


def test_a_list_of_indices_that_holds_arrays_stays_on_the_device(device):
    def swap_extremes(x):
        least, most = x.argmin(), x.argmax()
        x[[least, most]] = x[[most, least]]
        return x[[[most, -1], [0, 0]]]

    x = lm.asarray([3, 9, 1, 4], "float32", device)
    with lm.no_downloads():
        picked = lm.capture(swap_extremes, x)(x)
    assert (x.tolist(), picked.tolist()) == ([3, 1, 9, 4], [[1, 4], [3, 3]])
    with pytest.raises(lm.DTypeError):
        x[[x.max(), 0]]
