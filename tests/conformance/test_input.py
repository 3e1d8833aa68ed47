"""Host data of every kind works. Bad input is refused by name, before `out` is touched."""

import numpy as np
import pytest

import linmat as lm

from .checks import assert_exact, integers, sylvester


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def misaligned(x):
    memory = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    memory[...] = x
    return memory


def in_records(x):
    records = np.zeros(x.shape, [("flag", "u1"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


WRITABLE = {
    "fortran": np.asfortranarray,
    "gaps": lambda x: x.repeat(3, -1)[..., ::3],
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "big-endian": lambda x: x.astype(">f4"),
    "misaligned": misaligned,
    "records": in_records,
}
KINDS = {
    **WRITABLE,
    "read-only": read_only,
    "list": np.ndarray.tolist,
    "tuples": lambda x: tuple(map(tuple, x)),
    "int16": lambda x: x.astype(">i2"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_host_operands(device, rng, kind):
    x, w = integers(rng, 5, 4), integers(rng, 6, 4)
    given = KINDS[kind](x)
    y = lm.linear(given, w, device=device)
    assert (type(y), y.dtype) == (np.ndarray, np.float32)
    assert_exact(y, x @ w.T)
    assert_exact(lm.fwht(given, device=device), x @ sylvester(4) / 2)
    assert_exact(lm.asarray(given, device=device), x)


@pytest.mark.parametrize("kind", WRITABLE)
def test_host_outputs(device, rng, kind):
    x, w = integers(rng, 5, 4), integers(rng, 6, 4)
    out = WRITABLE[kind](np.full((5, 6), np.nan, np.float32))
    assert lm.linear(lm.asarray(x, device=device), w, out=out) is out
    np.testing.assert_array_equal(out, x @ w.T)


def test_broadcast_host_operands_are_not_expanded(device, rng):
    row, w = integers(rng, 4), integers(rng, 6, 4)
    with lm.profile() as p:
        y = lm.linear(np.broadcast_to(row, (1000, 4)), w, device=device)
    assert p.bytes_uploaded <= row.nbytes + w.nbytes
    assert_exact(y, np.tile(row @ w.T, (1000, 1)))


def test_lists_are_not_narrowed_beside_float64():
    assert lm.matmul([0.1], np.float64([1]), device="cpu") == 0.1


def test_float64_is_never_narrowed_unasked(device):
    x = np.full((2, 2), 0.1)
    assert lm.matmul(lm.asarray(x, "float32", device), x).dtype == "float32"
    attempts = [lambda: lm.matmul(x, x, device=device), lambda: lm.asarray(x, device=device)]
    for attempt in attempts:
        if "float64" in device.dtypes:
            assert attempt().dtype == "float64"
        else:
            with pytest.raises(lm.DTypeError, match='dtype="float32"'):
                attempt()


def ones(*shape):
    return np.ones(shape, np.float32)


X, W = ones(2, 4), ones(4, 4)
REFUSED = [
    (lm.ShapeError, r"512 features \(shape \(4, 512\)\).*expects 768", lm.linear, (ones(4, 512), ones(3, 768)), {}),
    (lm.ShapeError, r"weight has shape \(4,\)", lm.linear, (X, ones(4)), {}),
    (lm.ShapeError, r"bias has shape \(3,\)", lm.linear, (X, W, ones(3)), {}),
    (lm.ShapeError, r"residual has shape \(3, 4\)", lm.linear, (X, W), {"residual": ones(3, 4)}),
    (lm.ShapeError, r"out has shape \(2, 4\)", lm.linear, (X, ones(5, 4)), {}),
    (lm.ShapeError, "4 and 3", lm.matmul, (X, ones(3, 4)), {}),
    (lm.ShapeError, r"\(2,\) and \(3,\)", lm.matmul, (ones(2, 2, 4), ones(3, 4, 4)), {}),
    (lm.ShapeError, r"shape \(\)", lm.matmul, (X, 2.0), {}),
    (lm.ShapeError, "not rectangular", lm.matmul, ([[1, 2], [3]], W), {}),
    (lm.ShapeError, r"c has shape \(3,\)", lm.gemm, (X, W, ones(3)), {}),
    (lm.ShapeError, "length 18.*block=2", lm.fwht, (ones(2, 18),), {}),
    (lm.ShapeError, "block=8 does not divide", lm.fwht, (X,), {"block": 8}),
    (lm.ShapeError, "block=24 is the largest .* 12, 8, 4, 2[.]", lm.fwht, (np.ones(24),), {"block": 10}),
    (lm.ShapeError, "block=8 is the largest .* do 4, 2[.]", lm.fwht, (np.ones(24),), {"block": 10, "order": "dyadic"}),
    (lm.ShapeError, "powers of two.*block=4 is .* does 2[.]", lm.fwht, (np.ones(12),), {"order": "sequency"}),
    (lm.ShapeError, "block=24 is .* does 12[.]", lm.fwht, (np.ones(24),), {"block": 8, "base": lm.hadamard(12)}),
    (lm.ShapeError, "axis 2", lm.fwht, (X, 2), {}),
    (lm.ShapeError, r"signs has shape \(2,\)", lm.ifwht, (X,), {"signs": [1, -1]}),
    (lm.ArgumentError, "element 2 is 0", lm.fwht, (X,), {"signs": [1, -1, 0, 1]}),
    (lm.ArgumentError, "'unit'", lm.fwht, (X,), {"norm": "unit"}),
    (lm.ArgumentError, "'gray'", lm.fwht, (X,), {"order": "gray"}),
    (lm.ArgumentError, "block is 0", lm.fwht, (X,), {"block": 0}),
    (lm.ArgumentError, r"block is 4\.0", lm.fwht, (X,), {"block": 4.0}),
    (lm.ArgumentError, "scale is 0", lm.ifwht, (X,), {"scale": 0}),
    (lm.ArgumentError, "scale is nan", lm.fwht, (X,), {"scale": float("nan")}),
    (lm.ArgumentError, "'tanh'", lm.linear, (X, W), {"activation": "tanh"}),
    (lm.ArgumentError, "'tf32'", lm.matmul, (X, W), {"precision": "tf32"}),
    (lm.ArgumentError, "no c", lm.gemm, (X, W), {"beta": 2}),
    (lm.ArgumentError, "alpha is '2'", lm.gemm, (X, W), {"alpha": "2"}),
    (lm.ArgumentError, "trans_b is 'N'", lm.gemm, (X, W), {"trans_b": "N"}),
    (lm.ArgumentError, "weight is None", lm.linear, (X, None), {}),
    (lm.DTypeError, "complex64", lm.matmul, (X.astype(np.complex64), W), {}),
    (lm.DTypeError, "object", lm.fwht, (X.astype(object),), {}),
    (lm.DTypeError, "U1", lm.fwht, ([["a"] * 4] * 2,), {}),
    (lm.DTypeError, "masked", lm.fwht, (np.ma.masked_equal(X, 1),), {}),
    (lm.DTypeError, "'int8'", lm.matmul, (X, W), {"out_dtype": "int8"}),
    (lm.DTypeError, "out has dtype float32 but the result is float16", lm.fwht, (X.astype(np.float16),), {}),
    (lm.DeviceError, "'tpu'", lm.matmul, (X, W), {"device": "tpu"}),
    (lm.DeviceError, "'cpu:7'", lm.matmul, (X, W), {"device": "cpu:7"}),
]


@pytest.mark.parametrize(("error", "says", "function", "args", "options"), REFUSED, ids=[case[1] for case in REFUSED])
def test_refusals_leave_out_untouched(device, error, says, function, args, options):
    for out in (7 * X, lm.asarray(7 * X, device=device)):
        with pytest.raises(error, match=says), lm.profile() as p:
            function(*args, **{"out": out, "device": device, **options})
        assert (p.calls, p.bytes_uploaded) == ([], 0)
        assert_exact(out, 7 * X)


def test_outputs_that_cannot_be_written(device):
    frozen = read_only(X)
    with pytest.raises(lm.ArgumentError, match="read-only"):
        lm.fwht(frozen, out=frozen, device=device)
    assert_exact(frozen, X)
    for row_step in (0, 12):
        with pytest.raises(lm.ArgumentError, match="share memory"):
            lm.fwht(X, out=np.lib.stride_tricks.as_strided(ones(8), (2, 4), (row_step, 4)), device=device)
    with pytest.raises(lm.ArgumentError, match="list"):
        lm.fwht(X, out=X.tolist(), device=device)


def test_signs_on_the_device_are_checked_too(device):
    signs = lm.asarray([1, -1, 1, 1], device=device)
    computed = -signs
    lm.fwht(X, signs=computed)
    with lm.profile() as p:
        lm.fwht(X, signs=signs), lm.fwht(X, signs=computed)
    assert p.bytes_downloaded == 0
    for changed in (signs, computed):
        changed[3] = 0.5
        with pytest.raises(lm.ArgumentError, match=r"element 3 is 0\.5"):
            lm.fwht(X, signs=changed)


def test_two_devices_are_refused(gpu):
    here, there = lm.asarray(W, device="cpu"), lm.asarray(W, device=gpu)
    for attempt in (lambda: here @ there, lambda: lm.fwht(there, device="cpu"), lambda: lm.fwht(there, out=here)):
        with pytest.raises(lm.DeviceError, match="two devices"):
            attempt()


def test_bad_views(device):
    a = lm.asarray(X, device=device)
    for key in (2, (0, -5), (0, 0, 0), [0, 2], True, 0.5, np.s_[::0]):
        with pytest.raises(IndexError) as caught:
            a[key]
        assert isinstance(caught.value, lm.LinmatError)
    for attempt in (lambda: a.reshape(3, -1), lambda: a.transpose(0, 0), lambda: a[0].mT, lambda: a + ones(3)):
        with pytest.raises(lm.ShapeError):
            attempt()
    with pytest.raises(lm.ShapeError, match=r"\(2, 4\)"):
        a[0] = X


def test_rotation_that_does_not_fit_names_the_blocks_that_do():
    with pytest.raises(lm.ShapeError, match="rotate=96 is the largest that works, and so do 48, 32, 24,"):
        lm.QuantizedLinear.from_weights(ones(2, 96), rotate=10, group_size=32, device="cpu")
