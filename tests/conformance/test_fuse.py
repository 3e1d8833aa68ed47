"""fuse: the same values as NumPy gives for the plain function, in one kernel."""

import numpy as np
import pytest

import linmat as lm

from .checks import assert_exact, integers, normal, placed
from .targets import retargeted


def kernels_of(function, *arguments):
    with lm.profile() as p:
        result = function(*arguments)
    (call,) = p.calls
    return result, call.kernel


def exp(x):
    return np.exp(x)


def softmax(x):
    powers = exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def test_a_chain_of_several_inputs_and_outputs_is_one_kernel(device, rng):
    def chain(a, b, *, c, gain):
        y = (a * b - c) * gain
        return {"y": y, "pair": [-y, y < 0], "gain": gain}

    a, b, c = integers(rng, 3, 1, 5), integers(rng, 4, 1), integers(rng, 5)
    given = [lm.asarray(x, device=device) for x in (a, b)]
    for gain in (2, 0.5, -3.0):
        result, kernel = kernels_of(lambda gain=gain: lm.fuse(chain)(*given, c=c, gain=gain))
        expected = chain(a, b, c=c, gain=gain)
        assert (kernel.removeprefix("numpy_"), result["gain"], result["pair"][1].dtype) == ("elementwise", gain, "bool")
        assert_exact(result["y"], expected["y"])
        np.testing.assert_array_equal(result["pair"], expected["pair"])


@pytest.mark.parametrize("shape", [(1, 1), (70, 3), (3, 5, 64), (9, 257), (2, 5000)], ids=str)
def test_reductions_over_the_last_axis_share_the_kernel(device, rng, shape):
    x = normal(rng, *shape) * 3
    result, kernel = kernels_of(lm.fuse(softmax), placed(x, "float32", device, lead=shape[-1] % 2))
    assert kernel in ("row_formula", "numpy_rowformula")
    np.testing.assert_allclose(result, softmax(x), rtol=1e-5)


FUNCTIONS = {
    "per row": lambda x, y: ((x * y).sum(-1), x.max(-1, keepdims=True), x - x.min(-1, keepdims=True)),
    "across and along": lambda x, y: x.sum(-1) * y + x,
    "all": lambda x, y: (x - (x * y).sum(), x.max(), np.sum(y, dtype="float32")),
    "other lengths": lambda x, y: (x.sum(-1, keepdims=True) + y.sum(-1), y * 2, x),
    "statistics": lambda x, y: (x.mean(-1), (x + y).var(-1, keepdims=True), x.std(), x.var(-1, ddof=1)),
    "tests": lambda x, y: ((x < y).sum(-1), (x < y).any(-1), (x > -3).all(-1)),
    "searches": lambda x, y: (x.argmax(-1), (x * y).argmin(-1, keepdims=True)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_any_mix_of_shapes(device, rng, name):
    x, y = integers(rng, 8, 8), integers(rng, 8)
    results = lm.fuse(FUNCTIONS[name])(lm.asarray(x, device=device), lm.asarray(y, device=device))
    expected = FUNCTIONS[name](x, y)
    for result, value in zip(*(each if type(each) is tuple else [each] for each in (results, expected)), strict=True):
        assert (result.shape, result.dtype) == (value.shape, value.dtype.name.replace("int64", "int32"))
        np.testing.assert_allclose(result.numpy().astype(float), value, rtol=1e-6)


def test_long_rows_are_summed_in_stretches(device):
    x = lm.asarray(np.full((2, 100_003), 0.1, np.float32), device=device)
    total, share = lm.fuse(lambda x: (x.sum(-1), x / x.sum(-1, keepdims=True)))(x)
    np.testing.assert_allclose(total, 100_003 * np.float64(np.float32(0.1)), rtol=1e-6)
    np.testing.assert_allclose(share, 1 / 100_003, rtol=1e-6)


def test_nan_empty_axes_and_half_types(device):
    x = lm.asarray([[1, np.nan, 3], [60000, 60000, -np.inf]], "float16", device)
    largest, place, mean = lm.fuse(lambda x: (x.max(-1), x.argmax(-1), lm.maximum(x, 0).mean(-1)))(x)
    assert (largest.dtype, mean.dtype, place.tolist()) == ("float16", "float16", [1, 0])
    assert_exact(largest, [np.nan, 60000])
    assert_exact(mean, [np.nan, 40000])
    assert_exact(lm.fuse(lambda x: x.sum(-1) + 1)(x[:, :0]), [1, 1])
    assert lm.fuse(lambda x: (x * 2, x.sum(-1)))(x[:, :0])[1].tolist() == [0, 0]
    with pytest.raises(lm.ShapeError, match="empty axis"):
        lm.fuse(lambda x: x.max(-1))(x[:, :0])


def test_more_operands_than_a_kernel_takes(device, rng):
    given = [integers(rng, 3, 6) for _ in range(35)]
    total = lm.fuse(lambda *xs: sum(xs) - sum(xs).sum(-1, keepdims=True))
    assert_exact(total(*(lm.asarray(x, device=device) for x in given)), total.__wrapped__(*given))


def test_rows_past_the_binding_limit(shader_gpu, rng):
    x = integers(rng, 150, 150)
    centred = lm.fuse(lambda x: x - x.max(-1, keepdims=True))
    with retargeted(shader_gpu, binding_bytes=1 << 15):
        for view in (lambda a: a, lambda a: a.T, lambda a: a.reshape(2, -1)):
            assert_exact(centred(view(lm.asarray(x, device=shader_gpu))), centred.__wrapped__(view(x)))


def test_it_sees_present_values_nests_and_is_captured(device):
    rate, shift = [2.0], lm.asarray([1, 2], "float32", device)
    inner = lm.fuse(lambda x: x * rate[0])

    @lm.fuse
    def outer(x):
        y = alias = inner(x)
        y += shift
        return alias.astype("int32")

    x = lm.asarray([10.25, 20], "float32", device)
    step = lm.capture(outer, x)
    assert (outer(x).tolist(), step(x + 1).tolist()) == ([21, 42], [23, 44])
    rate[0] = 3.0
    assert outer(x).tolist() == [31, 62]


def test_it_answers_in_the_kind_of_its_input():
    result = lm.fuse(softmax)(np.zeros((2, 4)))
    assert (type(result), result.dtype, result.tolist()) == (np.ndarray, np.float64, [[0.25] * 4] * 2)


def writes(x):
    x += 1
    return x


@pytest.mark.parametrize(
    ("function", "says"),
    [
        (lambda x: x @ x, "matmul"),
        (lambda x: lm.matmul(x, x), "matmul"),
        (lambda x: lm.linear(x, x), "linear"),
        (lambda x: lm.fwht(x * 2), "fwht"),
        (lambda x: x if x.sum() < 0 else -x, "branches on data"),
        (lambda x: x.sum(0), "sum is over axis 0"),
        (lambda x: x[0], "indexes"),
        (lambda x: x.T, "Array.T"),
        (lambda x: x.numpy(), "Array.numpy"),
        (lambda x: float(x.sum()), "Python number"),
        (lambda x: np.arctan(x), "arctan"),
        (writes, "add writes into"),
    ],
)
def test_what_cannot_be_traced_is_named(function, says):
    x = lm.zeros((2, 2), device="cpu")
    with pytest.raises(lm.ArgumentError, match=says):
        lm.fuse(function)(x)
    assert lm.fuse(lambda x: x + 1)(x).tolist() == [[1, 1]] * 2
