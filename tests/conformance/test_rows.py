"""softmax, layer_norm and rms_norm."""

import math

import numpy as np
import pytest

import linmat as lm
from linmat.backends.webgpu import tuning

from .checks import assert_exact, assert_within, dtypes_of, guarded, normal, placed, rounded
from .targets import retargeted

OPS = ("softmax", "layer_norm", "rms_norm")
VECTORS = {"softmax": (), "layer_norm": ("weight", "bias"), "rms_norm": ("weight",)}
INF, NAN = np.inf, np.nan


def check(op, result, x, axis=-1, weight=1.0, bias=0.0, eps=None):
    """Compares with the definition in float64."""
    x = np.moveaxis(np.asarray(x, np.float64), axis, -1)
    if op == "softmax":
        shifted = x - x.max(-1, keepdims=True)
        expected = np.exp(shifted) / np.exp(shifted).sum(-1, keepdims=True)
        magnitude = expected * (1 - shifted)
    else:
        eps = {"layer_norm": 1e-5, "rms_norm": 1e-6}[op] if eps is None else eps
        centred = x - x.mean(-1, keepdims=True) if op == "layer_norm" else x
        deviation = np.sqrt(np.square(centred).mean(-1, keepdims=True) + eps)
        expected = centred / deviation * weight + bias
        magnitude = (np.abs(x) + np.abs(x).mean(-1, keepdims=True)) / deviation * np.abs(weight) + np.abs(bias)
    assert_within(result, np.moveaxis(expected, -1, axis), np.moveaxis(magnitude, -1, axis), 8 + math.log2(x.shape[-1]))


def vectors_for(op, rng, n, dtype="float32"):
    return {name: normal(rng, n, dtype=dtype) for name in VECTORS[op]}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("shape", [(1,), (300, 7), (9, 33), (3, 3, 384), (2, 2049)], ids=str)
def test_rows_match_the_definition(device, rng, op, shape):
    x, vectors = rounded(3 * normal(rng, *shape) + 1, "float32"), vectors_for(op, rng, shape[-1])
    with guarded(shape, "float32", device) as out:
        assert getattr(lm, op)(placed(x, "float32", device), **vectors, out=out) is out
        check(op, out, x, **vectors)


@pytest.mark.parametrize(("op", "dtype"), [*zip(OPS, ("float16", "bfloat16", "float16"), strict=True)])
def test_half_rows_at_any_axis_and_strides(device, rng, op, dtype):
    x = normal(rng, 3, 5, 7, dtype=dtype)
    for axis in (0, 1, -1):
        vectors = vectors_for(op, rng, x.shape[axis], dtype)
        backwards = {name: placed(v[::-1], dtype, device, lead=1)[::-1] for name, v in vectors.items()}
        with guarded(x.shape, dtype, device, lead=1, gap=2) as out:
            getattr(lm, op)(placed(x, dtype, device, transposed=True, lead=1)[::-1], axis=axis, **backwards, out=out)
            check(op, out, x[::-1], axis, **vectors)


def require_hardware(device):
    if device.is_software:
        pytest.skip("a software adapter holds no row in registers")


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rows_around_what_a_team_or_a_tile_holds(device, rng, op, dtype):
    require_hardware(device)
    for n in (16, 17, 65, 255, 511, 512, 520, 1536, 1537, 8192, 8200, 32767, 32768, 32769, 70000):
        x, vectors = normal(rng, 5 if n < 9000 else 2, n, dtype=dtype), vectors_for(op, rng, n, dtype)
        x[0] = np.sort(x[0])
        with guarded(x.shape, dtype, device) as out:
            given = {name: placed(vector, dtype, device) for name, vector in vectors.items()}
            check(op, getattr(lm, op)(placed(x, dtype, device), **given, out=out), x, **vectors)


@pytest.mark.parametrize("op", OPS)
def test_rows_that_lie_side_by_side(device, rng, op):
    require_hardware(device)
    for n, across in ((3, 70), (16, 33), (17, 32), (1024, 35), (1025, 17), (4096, 9), (4097, 2)):
        x, vectors = normal(rng, 2, n, across), vectors_for(op, rng, n)
        with guarded(x.shape, "float32", device) as out:
            check(op, getattr(lm, op)(placed(x, "float32", device), **vectors, axis=1, out=out), x, 1, **vectors)


@pytest.mark.parametrize(
    ("op", "n", "axis"),
    [
        *(("softmax", 13, 0), ("layer_norm", 128, 1), ("softmax", 129, 1), ("rms_norm", 500, 0), ("softmax", 1300, 0)),
        *(("rms_norm", 3, 1), ("layer_norm", 7, 1), ("softmax", 13, 1), ("layer_norm", 39, 1)),
    ],
)
def test_rows_that_a_shader_holds_in_registers(shader_gpu, rng, op, n, axis):
    x, vectors = normal(rng, 35, n), vectors_for(op, rng, n)
    x[1, -1] = NAN
    stored = placed(x if axis else x.T, "float32", shader_gpu)
    with guarded(stored.shape, "float32", shader_gpu) as out, retargeted(shader_gpu, table=tuning.FAMILIES["nvidia"]):
        getattr(lm, op)(stored, **vectors, axis=axis, out=out)
        result = out if axis else out.T
        check(op, result[::2], x[::2], **vectors)
        assert np.isnan(result[1].numpy()).all()


def test_a_long_softmax_that_is_mostly_masked(device):
    x = np.full((3, 40000), -INF, np.float32)
    x[1, [5, -1]], x[2, 0], x[2, -1] = -3e38, -3e38, 3e38
    expected = np.zeros(x.shape)
    expected[1, [5, -1]], expected[2, -1] = 0.5, 1
    assert_within(lm.softmax(x, device=device), expected, expected, 8)


@pytest.mark.parametrize("op", OPS)
def test_rows_of_host_data_in_place_and_empty(device, rng, op):
    function, x = getattr(lm, op), normal(rng, 4, 7).astype(np.float32)
    result = function(x, device=device)
    assert (type(result), result.dtype) == (np.ndarray, np.float32)
    check(op, result, x)
    resident = lm.asarray(x, device=device)
    check(op, function(resident, out=resident), x)
    assert [function(lm.zeros(shape, device=device)).shape for shape in ((0, 3), (3, 0))] == [(0, 3), (3, 0)]
    if "float64" in dtypes_of(device):
        x, vectors = rng.standard_normal((3, 300)), vectors_for(op, rng, 300, "float64")
        result = function(x, **vectors, device=device)
        assert result.dtype == np.float64
        check(op, result, x, **vectors)


def test_softmax_of_masks_and_large_values(device):
    x = [[-INF, -INF, -INF], [5, -INF, 5], [1e4, 1e4, -1e4], [3e38, -3e38, 0], [-3e38, -INF, -3e38], [-INF, -999, -INF]]
    expected = [[0, 0, 0], [0.5, 0, 0.5], [0.5, 0.5, 0], [1, 0, 0], [0.5, 0, 0.5], [0, 1, 0]]
    result = lm.softmax(lm.asarray(x, "float32", device))
    assert_within(result, np.array(expected), np.array(expected), 8)


def test_masks_and_faults_stay_in_their_own_columns(device, rng):
    x = normal(rng, 5, 300)
    x[:, 1], x[1:, 2], x[:2, 3] = -INF, -INF, (3e38, -3e38)
    x[4, 17], x[0, 299] = NAN, INF
    result = lm.softmax(placed(x, "float32", device), 0).numpy()
    np.testing.assert_allclose(result[:, 1:4].T, [[0] * 5, *[[1, 0, 0, 0, 0]] * 2], rtol=1e-6)
    assert np.flatnonzero(np.isnan(result).any(0)).tolist() == [17, 299]
    assert np.isnan(result[:, [17, 299]]).all()
    check("softmax", result[:, 18:299], x[:, 18:299], 0)


def test_softmax_keeps_subnormal_results(device):
    if device.kind == "webgpu":
        pytest.skip("WGSL may flush them")
    x = np.array([0, -88, -95, -100], np.float32)
    np.testing.assert_allclose(lm.softmax(x, device=device), np.exp(x.astype(np.float64)), rtol=1e-5, atol=2.0**-149)


def test_layer_norm_of_float16_whose_squares_overflow(device):
    result = lm.layer_norm(np.array([795, -795], np.float16), device=device)
    assert result.dtype == np.float16
    assert_exact(result, [1, -1])


@pytest.mark.parametrize("op", OPS[1:])
@pytest.mark.parametrize("eps", [0, 1e-5, 4])
def test_norms_across_the_range_of_float32(device, rng, op, eps):
    x = rounded(rng.uniform(-1, 1, (5, 7)) * [[3e38], [1e20], [1], [1e-3], [1e-30]], "float32")
    check(op, getattr(lm, op)(lm.asarray(x, "float32", device), eps=eps), x, eps=eps)


def test_variance_survives_a_large_mean(device, rng):
    x = rounded(normal(rng, 4, 7) + 4096, "float32")
    check("layer_norm", lm.layer_norm(lm.asarray(x, "float32", device)), x)


@pytest.mark.parametrize("eps", [0, 1e-12])
def test_rows_with_no_spread_give_zeros(device, eps):
    x = lm.asarray(np.repeat([[0], [0.1], [-12345.678], [3e38]], 7, 1), "float32", device)
    assert_exact(lm.layer_norm(x, eps=eps), np.zeros((4, 7)))
    assert_exact(lm.rms_norm(x[:1], eps=eps), np.zeros((1, 7)))


@pytest.mark.parametrize("eps", [0.0, 1e-60, 1e-6])
@pytest.mark.parametrize("rows", [1, 3])
def test_a_layers_own_norm_of_zeros_gives_zeros(device, rows, eps):
    layer = lm.QuantizedLinear.from_codes(np.ones((2, 32), int), np.ones((2, 1)), bits=4, group_size=32, device=device)
    result = layer(np.zeros((rows, 32), np.float32), norm=np.ones(32, np.float32), eps=eps)
    assert_exact(result, np.zeros((rows, 2)))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("n", [7, 33, 33001])
def test_a_nan_stays_in_its_row(device, rng, op, n):
    x, vectors = normal(rng, 9, n), vectors_for(op, rng, n)
    x[1, 0], x[3, -1], x[5, 2], x[7] = NAN, -NAN, INF, -INF
    x[7, 3] = NAN if op == "softmax" else 0
    result = getattr(lm, op)(lm.asarray(x, "float32", device), **vectors).numpy()
    assert np.isnan(result[1::2]).all()
    check(op, result[::2], x[::2], **vectors)


def test_more_rows_than_a_grid_axis(device):
    x = lm.zeros((65537 * 8, 36), "float16", device)
    x[:, 0] = 99
    y = lm.softmax(x, out_dtype="float32").numpy()
    np.testing.assert_allclose(y[:, 0], 1, rtol=1e-6)
    assert y[:, 1:].max() < 1e-30


def test_a_row_longer_than_a_software_adapter_will_loop(device):
    n = 17 << 20
    x = lm.zeros(n, device=device)
    x[n // 2 :] = 2
    y = lm.layer_norm(x, eps=0).numpy().reshape(2, -1)
    np.testing.assert_allclose([y.min(1), y.max(1)], [[-1, 1], [-1, 1]], rtol=1e-6)


@pytest.mark.parametrize("axis", [0, 1])
def test_rows_past_the_binding_limit(webgpu, rng, axis):
    x = normal(rng, 33, 35)
    vectors = vectors_for("layer_norm", rng, x.shape[axis])
    weight = lm.asarray(vectors["weight"][:, None].repeat(40, 1), "float32", webgpu)[:, 3]
    with guarded(x.shape, "float32", webgpu) as out, retargeted(webgpu, binding_bytes=2048):
        lm.layer_norm(placed(x, "float32", webgpu), weight, vectors["bias"], axis=axis, out=out)
        check("layer_norm", out, x, axis, **vectors)


@pytest.mark.parametrize("op", OPS)
def test_one_row_past_the_binding_limit(shader_gpu, rng, op):
    # Stretches have 448 values here.
    for n in (449, 896, 1347):
        x, vectors = normal(rng, 3, n) + np.linspace(0, 4, n), vectors_for(op, rng, n)
        x = rounded(x, "float32")
        x[1, -1] = NAN
        with guarded(x.shape, "float32", shader_gpu, lead=1) as out, retargeted(shader_gpu, binding_bytes=2048):
            getattr(lm, op)(placed(x, "float32", shader_gpu, lead=1), **vectors, out=out)
            check(op, out[::2], x[::2], **vectors)
            assert np.isnan(out[1].numpy()).all()


def test_bad_rows_input_is_refused_before_any_work(device):
    x, out = lm.zeros((2, 3), device=device), np.full((2, 3), 7, np.float32)
    for error, cause, misuse in (
        (lm.ShapeError, "axis 2", lambda: lm.softmax(x, 2, out=out)),
        (lm.ShapeError, r"shape \(\)", lambda: lm.softmax(x[0, 0], out=out)),
        (lm.ShapeError, r"weight .*\(2,\).*\(3,\)", lambda: lm.rms_norm(x, [1, 1], out=out)),
        (lm.ShapeError, r"bias .*\(1, 3\)", lambda: lm.layer_norm(x, None, [[1, 1, 1]], out=out)),
        (lm.ShapeError, "out has shape", lambda: lm.softmax(x.T, out=out)),
        (lm.ArgumentError, "axis", lambda: lm.softmax(x, 1.0, out=out)),
        (lm.ArgumentError, "x is None", lambda: lm.layer_norm(None, out=out)),
        (lm.ArgumentError, "eps", lambda: lm.layer_norm(x, eps=-1e-5, out=out)),
        (lm.ArgumentError, "eps", lambda: lm.rms_norm(x, eps=NAN, out=out)),
        (lm.ArgumentError, "eps", lambda: lm.rms_norm(x, eps=1e80, out=out)),
        (lm.DTypeError, "complex", lambda: lm.rms_norm(x, np.ones(3, complex), out=out)),
        (lm.DTypeError, "int32", lambda: lm.softmax(lm.zeros((2, 3), "int32", device), out=out)),
    ):
        with pytest.raises(error, match=cause):
            misuse()
    assert (out == 7).all()
