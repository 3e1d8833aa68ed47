"""Array: views, assignment, casts and arithmetic, against NumPy."""

import asyncio
import copy
import operator
import pickle
import sys

import numpy as np
import pytest

import linmat as lm

from .checks import HALVES, assert_exact, assert_within, dtypes_of, guarded, integers, normal, rounded


def test_creation(device):
    for dtype in dtypes_of(device):
        lm.asarray(np.ones((3, 5)), dtype, device)
        zeros = lm.zeros((3, 5), dtype, device)
        assert (zeros.shape, zeros.ndim, zeros.size, zeros.dtype, zeros.device) == ((3, 5), 2, 15, dtype, device)
        assert_exact(zeros, np.zeros((3, 5)))
    assert lm.empty(7, device=device).dtype == np.float32
    assert lm.zeros((), device=device).numpy().shape == ()
    assert lm.zeros((0, 4), device=device).T.numpy().shape == (4, 0)


def test_data_is_copied_both_ways(device):
    x = np.float32([1, 2, 3])
    a = lm.asarray(x, device=device)
    x[0] = 9
    a.numpy()[1] = 9
    assert_exact(a, [1, 2, 3])
    assert lm.asarray(a) is a
    assert a.to(device) is a


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[1],
        lambda a: a[-1, 2, 3],
        lambda a: a[:, ::-2, 1:4],
        lambda a: a[..., None, 1],
        lambda a: a[5:1],
        lambda a: a.T,
        lambda a: a.mT[1:],
        lambda a: a.transpose(1, 0, 2),
        lambda a: a.transpose((2, 0, -2)).reshape(5, -1),
        lambda a: a.T.reshape(-1),
        lambda a: a[:, 1:3].reshape(3, 10, 1),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_views_read_and_write_like_numpy(device, view, dtype):
    x = np.arange(60, dtype=dtype).reshape(3, 4, 5)
    a = lm.asarray(x, device=device)
    assert_exact(view(a), view(x))
    if np.ndim(view(x)):
        view(a)[...] = view(x)[...] = -1
        assert_exact(a, x)


def test_assignment_broadcasts_casts_and_may_overlap(device, rng):
    x = integers(rng, 6, 8)
    a = lm.asarray(x, device=device)
    for target in (x, a):
        target[1:] = target[:-1]
        target[0] = [1, 2, 3, 4, 5, 6, 7, 8]
        target[:, 2:4] = np.float64([[[0.5, 0.25]]])
        target[4, 4] = 7
        target[0, 0], target[0, 1] = target[0, 1], target[0, 0]
        target[::2] += 1
        target[:, ::-1] = target
    assert_exact(a, x)


@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_value_survives_and_ties_round_to_even(device, dtype):
    codes = np.arange(1 << 16, dtype=np.uint32)
    exact = (codes << 16).view(np.float32) if dtype == "bfloat16" else codes.astype(np.uint16).view(np.float16)
    exact = exact[np.isfinite(exact)].astype(np.float32)
    assert_exact(lm.asarray(exact, dtype, device).astype("float32"), exact)
    # float32 subnormals are left out: a GPU may flush them.
    rising = np.sort(exact[exact > 1e-37]).astype(np.float64)
    ties = ((rising[1:] + rising[:-1]) / 2).astype(np.float32)
    x = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [65519.9, 65520, 1e9, 2.0**-25, 1e-9]])
    x = np.concatenate([x, -x, [np.inf, -np.inf, np.nan]]).astype(np.float32)
    assert_exact(lm.asarray(x, device=device).astype(dtype), x)
    assert_exact(lm.asarray(x, dtype, device), x)


def test_float64_rounds_to_bfloat16_once(device):
    assert_exact(
        lm.asarray(np.float64([1 + 2**-8 + 2**-40, 1 + 3 * 2**-8 - 2**-40]), "bfloat16", device), [1 + 2**-7] * 2
    )


@pytest.mark.parametrize("op", [operator.add, operator.sub, operator.mul, operator.truediv])
def test_arithmetic_broadcasts(device, rng, op):
    x, y = normal(rng, 3, 1, 5), normal(rng, 4, 1)
    a, b = lm.asarray(x, "float32", device), lm.asarray(y, "float32", device)
    cases = [
        (a, b, x, y),
        (a, 3, x, 3),
        (0.5, a, 0.5, x),
        (y.astype(np.float32), a, y, x),
        (a, [[2], [4]], x, [[2], [4]]),
    ]
    for left, right, *values in cases:
        result, expected = op(left, right), op(*values)
        assert isinstance(result, lm.Array)
        # WGSL allows a division 2.5 units in the last place.
        assert_within(result, expected, np.abs(expected), 4 if op is operator.truediv else 0)


def test_negation_and_signed_zero(device):
    a = lm.asarray([1, -2, 0], "float32", device)
    assert np.signbit((-a).numpy()).tolist() == [True, False, True]
    assert np.signbit((a[:1] * 0.0).numpy()).tolist() == [False]
    assert np.signbit((a[:1] * -0.0).numpy()).tolist() == [True]


@pytest.mark.parametrize("dtype", HALVES)
def test_half_writes_spare_their_neighbours(device, rng, dtype):
    x = normal(rng, 301, 3, dtype=dtype)
    with guarded(x.shape, dtype, device, lead=1, gap=2) as out:
        out[...] = lm.asarray(x, dtype, device) * 3
        assert_exact(out, rounded(x * 3, dtype))


def test_promotion(device):
    half, brain, single = (lm.asarray([1, 2], dtype, device) for dtype in ("float16", "bfloat16", "float32"))
    assert [(half * 2.5).dtype, (brain + 1).dtype] == ["float16", "bfloat16"]
    wider = [half + brain, half + single, half + [1, 2], half + np.int64([1, 2]), half + np.float64([1, 2])]  # noqa: RUF005
    for result in wider:
        assert result.dtype == "float32"
        assert_exact(result, [2, 4])
    assert lm.asarray([1, 2], device=device).dtype == ("float64" if "float64" in device.dtypes else "float32")


def test_moving_copying_and_pickling(device):
    a = lm.asarray([[1, 2], [3, 4]], "bfloat16", device).T
    twins = [a.to("cpu").copy().to(device), copy.copy(a), copy.deepcopy(a), pickle.loads(pickle.dumps(a))]
    a[...] = 0
    for twin in twins:
        assert (twin.dtype, twin.device) == ("bfloat16", device)
        assert_exact(twin, [[1, 3], [2, 4]])


def test_dlpack_gives_a_host_copy_only_when_asked(gpu):
    x = lm.asarray([1, 2], "float32", gpu)
    assert np.from_dlpack(x, device="cpu").tolist() == [1, 2]
    with pytest.raises(BufferError):
        np.from_dlpack(x, device="cpu", copy=False)


def test_python_protocols(device):
    a = lm.asarray([[1, 2], [3, 4]], "float32", device)
    assert (len(a), [row.tolist() for row in a], float(a[1, 0])) == (2, [[1, 2], [3, 4]], 3.0)
    assert (a == [[1, 0], [3, 4]]).tolist() == [[True, False], [True, True]]
    assert np.square(a).tolist() == [[1, 4], [9, 16]]
    assert "[3., 4.]" in repr(a)
    assert f"device={device}" in repr(a)
    total = alias = np.ones((2, 2), np.float32)
    total += a
    assert alias.tolist() == [[2, 3], [4, 5]]


def test_awaited_reads(device):
    async def read():
        await lm.init()
        a = lm.asarray([1, 2, 3], "float16", device) * 2
        results = await asyncio.gather(a.numpy_async(), a[1:].numpy_async(), a[::-2].numpy_async())
        await lm.synchronize_async(device)
        return [result.tolist() for result in results]

    if sys.platform == "emscripten":
        from pyodide.ffi import run_sync
    else:
        run_sync = asyncio.run
    if device.kind == "cpu" and sys.platform == "emscripten":
        # The CPU is also tested in browsers that cannot block, where nothing can drive a coroutine but a cell.
        with pytest.raises(StopIteration) as finished:
            lm.asarray([2, 4, 6], device=device).numpy_async().send(None)
        assert finished.value.value.tolist() == [2, 4, 6]
    else:
        assert run_sync(read()) == [[2, 4, 6], [4, 6], [6, 2]]
