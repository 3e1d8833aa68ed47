"""Making and arranging arrays, against NumPy, over seeded shapes, strides and dtypes."""

import numpy as np
import pytest

import linmat as lm

from .checks import assert_exact, guarded

DTYPES = ["float32", "float16", "int32", "bool"]


def strided(rng, shape, dtype, device):
    """Equal NumPy and device arrays, with their axes permuted, stepped and reversed in memory."""
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 2, -1], len(shape))
    whole = rng.integers(-4, 5, [shape[axis] * abs(steps[axis]) for axis in order]).astype(dtype)
    key = (*(slice(None, None, int(step)) for step in steps), ...)
    back = np.argsort(order).tolist()
    return whole.transpose(back)[key], lm.asarray(whole, dtype, device).transpose(back)[key]


def any_shape(rng, lowest_rank=0):
    return tuple(rng.choice([0, 1, 1, 2, 3, 3, 4, 5, 8], rng.integers(lowest_rank, 4)).tolist())


def assert_same(result, expected):
    np.testing.assert_array_equal(np.asarray(result), expected, strict=True)


def arrangements(rng, shape):
    rank = len(shape)
    yield "reshape", (shape[::-1],)
    yield "broadcast_to", ((2, *(3 if n == 1 else n for n in shape)),)
    yield "expand_dims", (int(rng.integers(-rank - 1, rank + 1)),)
    yield "expand_dims", ((0, -1),)
    yield "squeeze", (tuple(i - rank for i, n in enumerate(shape) if n == 1)[:1],)
    yield "squeeze", ()
    yield "permute_dims", (tuple(rng.permutation(rank).tolist()),)
    yield "flip", (tuple(i for i in range(rank) if rng.random() < 0.5),)
    yield "flip", ()


@pytest.mark.parametrize("dtype", DTYPES)
def test_arranging(device, rng, dtype):
    for _ in range(6):
        x, a = strided(rng, any_shape(rng), dtype, device)
        for name, arguments in arrangements(rng, x.shape):
            function, expected = getattr(lm, name), getattr(np, name)(x, *arguments)
            out = lm.zeros(expected.shape, dtype, device)
            with lm.no_downloads():
                result = function(a, *arguments)
                assert function(a, *arguments, out=out, device=device) is out
            on_host = function(x, *arguments)
            assert (type(result), type(on_host)) == (lm.Array, np.ndarray)
            for each in (result, out, on_host):
                assert_same(each, expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_joining(device, rng, dtype):
    for _ in range(6):
        shape = any_shape(rng, lowest_rank=1)
        axis = int(rng.integers(len(shape)))
        uneven = [(*shape[:axis], int(n), *shape[axis + 1 :]) for n in rng.integers(0, 6, 3)]
        for name, shapes, along in [("concat", uneven, axis), ("concat", uneven, None), ("stack", [shape] * 3, ~axis)]:
            xs, arrays = zip(*(strided(rng, each, dtype, device) for each in shapes), strict=True)
            function, expected = getattr(lm, name), getattr(np, name)(xs, axis=along)
            with lm.no_downloads():
                result = function([*arrays[:2], xs[2]], axis=along)
            assert_same(result, expected)
            assert_same(function(xs, axis=along, device=device), expected)


@pytest.mark.parametrize(("name", "dtype"), [("less", "float16"), ("remainder", "int32"), ("logical_xor", "bool")])
@np.errstate(all="ignore")
def test_scalar_functions_at_any_strides(device, rng, name, dtype):
    for _ in range(6):
        shape = any_shape(rng)
        other = tuple(n if rng.random() < 0.6 else 1 for n in shape[rng.integers(2) :])
        (x, a), (y, b) = strided(rng, shape, dtype, device), strided(rng, other, dtype, device)
        expected = getattr(np, name)(x, y)
        _, out = strided(rng, shape, expected.dtype, device)
        assert_same(getattr(lm, name)(a, b, out=out), expected)


def test_joining_promotes_and_may_overlap_its_output(device):
    ids = lm.arange(6, device=device)
    assert_same(lm.concat([ids[:2], ids[:2] > 0]), np.int32([0, 1, 0, 1]))
    assert_same(lm.concat([ids[:2], ids[:1] + 0.5, [7]]), np.float32([0, 1, 0.5, 7]))
    assert lm.concat([ids[4:], ids[:4]], out=ids).tolist() == [4, 5, 0, 1, 2, 3]
    assert lm.flip(ids, out=ids).tolist() == [3, 2, 1, 0, 5, 4]


def test_joining_a_part_that_grows(device):
    grown = lm.zeros((2, 0), device=device)
    for step in range(12):
        grown = lm.concat([grown, lm.full((2, 1), float(step), device=device)], axis=1)
    assert_exact(grown, np.tile(np.arange(12), (2, 1)))


def test_a_broadcast_view_refuses_writes_that_would_race(device):
    row = lm.ones(3, device=device)
    wide = lm.broadcast_to(row, (2, 3))
    for write in (
        lambda: wide.__iadd__(1),
        lambda: wide.__setitem__(..., 0),
        lambda: wide.__setitem__([0, 1], np.zeros((2, 3))),
        lambda: lm.eye(2, 3, out=wide),
        lambda: lm.stack([row, row], out=wide),
    ):
        with pytest.raises(lm.ArgumentError, match="share memory"):
            write()
    assert row.tolist() == [1, 1, 1]


@pytest.mark.parametrize("dtype", DTYPES)
def test_making(device, dtype):
    a, x = lm.zeros((2, 3), dtype, device), np.zeros((2, 3), dtype)
    for name, *arguments in [
        ("ones", (2, 3)),
        ("full", (), 3),
        ("eye", 3),
        *(("eye", 2, 4, k) for k in (-3, -1, 1, 3, 9)),
    ]:
        function, expected = getattr(lm, name), getattr(np, name)(*arguments, dtype=dtype)
        with lm.no_downloads():
            result = function(*arguments, dtype=dtype, device=device)
        assert result.device is device
        assert_same(result, expected)
        assert_same(function(*arguments, out=np.zeros_like(expected)), expected)
    for name, *arguments in [("zeros_like",), ("ones_like",), ("full_like", 3)]:
        function, expected = getattr(lm, name), getattr(np, name)(x, *arguments)
        assert (function(a, *arguments).device, type(function(x, *arguments))) == (device, np.ndarray)
        assert_same(function(a, *arguments), expected)
        assert_same(function(x, *arguments), expected)
    like = lm.empty_like(a)
    assert (like.shape, like.dtype, like.device) == (a.shape, a.dtype, device)


def test_making_into_a_strided_output(device):
    with guarded((3, 4), "float32", device, lead=1, gap=1) as out:
        assert_exact(lm.eye(3, 4, k=1, out=out), np.eye(3, 4, 1))
        assert_exact(lm.full((3, 4), 2, out=out), np.full((3, 4), 2))
        assert_exact(lm.arange(3, out=out[:, 1]), np.arange(3))
        assert_exact(lm.array(np.eye(3, 4), out=out), np.eye(3, 4))


def test_default_dtypes(device):
    fills = (True, 1, 1.0, np.float16(1), lm.ones((), "bfloat16", device))
    assert [lm.full(1, x, device=device).dtype for x in fills] == ["bool", "int32", "float32", "float16", "bfloat16"]
    assert lm.ones(1, device=device).dtype == lm.eye(1, device=device).dtype == "float32"
    assert_same(lm.full_like(np.arange(2), 7), np.full_like(np.arange(2), 7))


@pytest.mark.parametrize(
    "bounds", [(5,), (0,), (-3,), (2, 11, 3), (5, -5, -2), (2**31 - 3, 2**31), (2.5,), (0, 1, 0.125), (1, -1, -0.3)]
)
def test_arange(device, bounds):
    expected = np.arange(*bounds)
    assert_same(lm.arange(*bounds, device=device), expected.astype("float32" if expected.dtype == float else "int32"))


@pytest.mark.parametrize("dtype", [*DTYPES, "bfloat16"])
def test_lists_of_arrays_stay_on_their_device_in_their_dtype(device, dtype):
    a = lm.asarray([1, 0, 1], dtype, device)
    with lm.no_downloads():
        nested, converted = lm.asarray([[a, a], (a, a)]), lm.array([a, [0, 1, 0]], "float32")
    assert (nested.device, nested.dtype, nested.tolist()) == (device, dtype, [[[1, 0, 1]] * 2] * 2)
    assert (converted.device, converted.dtype, converted.tolist()) == (device, "float32", [[1, 0, 1], [0, 1, 0]])
    assert lm.asarray([a, a], device="cpu").device.name == "cpu"


def test_array_copies(device):
    a = lm.array([1], device=device)
    lm.array(a)[0] = 5
    assert a.tolist() == [1.0]


def test_under_capture(device):
    def function(x):
        counts = lm.arange(3, device=device)
        counts += 1
        rows = lm.stack([lm.flip(x), lm.ones_like(x) * counts, lm.asarray([x[2], x[0], x[1]])])
        return lm.concat([rows + lm.eye(3, device=device), lm.broadcast_to(x, (1, 3))])

    replay = lm.capture(function, lm.zeros(3, device=device))
    for x in np.float32([[1, 2, 3], [6, 5, 4]]):
        rows = np.stack([x[::-1], [1, 2, 3], np.roll(x, 1)]) + np.eye(3)
        assert_exact(replay(lm.asarray(x, device=device)), np.concatenate([rows, x[None]]))


def test_bad_input(device):
    a, loop = lm.zeros((2, 3), device=device), []
    loop += [loop, loop]
    refusals = {
        lm.ShapeError: [
            lambda: lm.concat([a, a.T]),
            lambda: lm.concat([a, a[0]]),
            lambda: lm.concat([a, a], axis=2),
            lambda: lm.stack([a, a[:1]]),
            lambda: lm.stack([a, a], axis=-4),
            lambda: lm.asarray([a, a[0]]),
            lambda: lm.asarray(loop),
            lambda: a.dot([[1], [2, 3]]),
            lambda: lm.squeeze(a, 0),
            lambda: lm.flip(a, (0, -2)),
            lambda: lm.expand_dims(a, 3),
            lambda: lm.permute_dims(a, (0,)),
            lambda: lm.broadcast_to(a, (3,)),
            lambda: lm.reshape(a.T, (6,), copy=False),
            lambda: lm.ones(5, out=a),
            lambda: lm.arange(0, 1e300, 1e-300),
        ],
        lm.ArgumentError: [
            lambda: lm.concat([]),
            lambda: lm.stack([a, None]),
            lambda: lm.asarray([a, None]),
            lambda: lm.stack(5),
            lambda: lm.eye(-1),
            lambda: lm.arange(0, 5, 0),
            lambda: lm.arange(np.inf),
            lambda: lm.arange(2**31, 2**31 + 2),
            lambda: lm.full(2, 2**31, device=device),
            lambda: lm.full_like(np.zeros(2, np.uint8), -1),
        ],
        lm.DTypeError: [
            lambda: lm.full(2, 0.5, "int32", device),
            lambda: lm.full(2, "a"),
            lambda: lm.arange(0, 2, 0.5, "int32"),
            lambda: lm.ones((2, 3), "int32", out=a),
            lambda: lm.flip(np.zeros(2, complex)),
        ],
        lm.OutOfMemoryError: [lambda: lm.arange(1e15, device=device), lambda: lm.eye(1 << 25, device=device)],
    }
    for error, attempts in refusals.items():
        for attempt in attempts:
            with pytest.raises(error):
                attempt()
    assert not a.numpy().any()
