"""Work past 65,535 workgroups or the binding limit: at the real sizes, and under tiny limits that cut every way."""

import math
from unittest import mock

import numpy as np
import pytest

import linmat as lm
from linmat.backends.webgpu import backend, lower_quantized, tuning
from linmat.backends.webgpu.kernel import Kernel

from .checks import assert_exact, guarded, integers, placed, product, transform, walsh
from .targets import retargeted


def filled(shape, value, device):
    result = lm.empty(shape, device=device)
    result[...] = value
    return result


def test_more_batches_than_a_grid_axis(device):
    count = np.arange(65537, dtype=np.float32)[:, None, None]
    y = lm.matmul(count * np.eye(2, dtype=np.float32), np.ones((65537, 2, 2), np.float32), device=device)
    assert (y == count).all()


def test_more_outputs_than_a_grid_axis(device):
    j = np.arange(300000, dtype=np.float32)
    assert_exact(lm.linear(np.ones((1, 4), np.float32), j[:, None].repeat(4, 1), device=device), [4 * j])


def test_copy_of_a_large_transpose(device):
    x = np.arange(2049 * 2049, dtype=np.float32).reshape(2049, 2049)
    assert (lm.asarray(x, device=device).T.copy().numpy() == x.T).all()


def test_output_past_the_binding_limit(device):
    y = lm.matmul(np.ones((528000, 1), np.float32), np.ones((1, 64), np.float32), device=device)
    assert y.shape == (528000, 64)
    assert y.min() == y.max() == 1


def test_weight_past_the_binding_limit(device):
    y = lm.linear(np.ones((1, 768), np.float32), filled((50257, 768), 1, device))
    assert_exact(y, np.full((1, 50257), 768))


def test_layer_with_a_weight_past_the_binding_limit(shader_gpu):
    j = np.arange(50257, dtype=np.float32)
    layer = lm.Linear.from_weights(np.broadcast_to(j[:, None] % 1021, (50257, 768)), j, device=shader_gpu)
    assert_exact(layer(np.ones((1, 768), np.float32)), [768 * (j % 1021) + j])


def test_longest_promised_row(device):
    n, spikes = 1 << 24, {5: 1, 0xABCDEF: 2, 0x800400: -4}
    x = lm.zeros(n, device=device)
    for place, height in spikes.items():
        x[place] = height
    y = lm.fwht(x, norm="backward", out=x).numpy()
    index = np.arange(n, dtype=np.uint32)
    for place, height in spikes.items():
        y -= height * (1 - 2 * (np.bitwise_count(index & place) & 1).view(np.int8))
    assert not y.any()


def test_array_past_the_buffer_limit_is_refused(webgpu):
    limit = webgpu.backend.driver.limits.buffer_bytes
    with pytest.raises(lm.OutOfMemoryError, match=f"buffer limit of {limit // 256 * 256:,}"):
        lm.empty(limit // 4 + 1, device=webgpu)
    tall = np.broadcast_to(np.float32(1), (math.isqrt(limit), 1))
    with pytest.raises(lm.OutOfMemoryError, match="buffer limit"):
        lm.matmul(tall, tall.T, device=webgpu)


def test_what_can_never_run_is_refused_before_anything_is_compiled(webgpu):
    def ones(*shape):
        return np.broadcast_to(np.float32(1), shape)

    driver, hurried = webgpu.backend.driver, webgpu.backend.target.tuning._replace(submit_work=1 << 18)
    layer = lm.QuantizedLinear.from_weights(np.ones((1, 1024)), activation_bits=8, device=webgpu)
    with mock.patch.object(driver, "create_pipeline", None):
        with retargeted(webgpu, table=hurried), pytest.raises(lm.OutOfMemoryError, match="past the limit of 16,384"):
            lm.matmul(ones(1024, 4096), ones(4096, 1024), device=webgpu)
        with (
            mock.patch.object(driver, "limits", driver.limits._replace(buffer_bytes=1 << 20)),
            pytest.raises(lm.OutOfMemoryError, match=r"working memory .* buffer limit of 1,048,576"),
        ):
            layer(ones(2000, 1024))
        with (
            mock.patch.object(lower_quantized, "_MAX_GROUP", 32),
            mock.patch.object(webgpu.backend, "target", webgpu.backend.target._replace(capped_loops=True)),
            pytest.raises(lm.OutOfMemoryError, match="limit of 32"),
        ):
            layer(ones(3, 1024))


@pytest.mark.parametrize(("params", "groups"), [({"runs": 1 << 32}, 1), ({}, 65535**2 + 1)])
def test_counts_never_wrap_around(params, groups):
    with pytest.raises(lm.OutOfMemoryError, match="32-bit limit"):
        Kernel("any", "any.wgsl", {}, {}, (), (), params, groups)


def test_an_upload_goes_in_pieces(webgpu, rng):
    x = integers(rng, 1001).astype(np.float16)
    with mock.patch.object(backend, "_UPLOAD_BYTES_IN_FLIGHT", 512):
        assert_exact(lm.asarray(x, device=webgpu), x)


@pytest.fixture
def cramped(shader_gpu):
    with retargeted(shader_gpu, binding_bytes=1 << 15, grid_width=3):
        yield shader_gpu


@pytest.mark.parametrize("shape", [(1, 140, 144, 148), (9, 44, 48, 52), (1, 2, 512, 72)], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_products_cut_along_every_axis(cramped, rng, shape, transposed):
    count, m, k, n = shape
    x, w, b, r = integers(rng, count, m, k), integers(rng, n, k), integers(rng, n), integers(rng, count, m, n)
    operands = (placed(v, "float32", cramped, transposed=transposed) for v in (x, w))
    with guarded((count, m, n), "float16", cramped) as out:
        lm.linear(*operands, b, activation="relu", residual=r, out=out, out_dtype="float16")
        assert_exact(out, np.maximum(product(x, w.T) + b, 0) + r)


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [((301, 64), 1, "float32"), ((64, 301), 0, "float32"), ((1 << 15,), 0, "float32"), ((3, 1 << 14), 1, "float16")],
    ids=str,
)
def test_transforms_cut_along_every_axis(cramped, rng, shape, axis, dtype):
    x, signs = integers(rng, *shape, high=1), rng.choice([-1, 1], shape[axis])
    along = signs if axis else signs.reshape(-1, *[1] * (len(shape) - 1))
    y = lm.asarray(x, dtype, cramped)
    assert_exact(lm.ifwht(y, axis, signs=signs, norm="forward"), transform(x, axis) * along)
    assert_exact(lm.fwht(y, axis, signs=signs, norm="backward", out=y), transform(x * along, axis))


def test_reordering_is_cut_by_rows_and_within_them(cramped, rng):
    x = integers(rng, 301, 64)
    assert_exact(lm.fwht(x, order="sequency", norm="backward", device=cramped), x @ walsh(64, "sequency").T)
    row = integers(rng, 1 << 14)
    for order in ("dyadic", "sequency"):
        assert_exact(lm.fwht(row, order=order, device=cramped), lm.fwht(row, order=order, device="cpu"))


def test_a_tile_is_never_longer_than_a_binding(cramped, rng):
    x = integers(rng, 3, 1 << 14, high=1)
    with retargeted(cramped, table=tuning.FAMILIES["nvidia"]):
        assert_exact(lm.fwht(x, norm="backward", device=cramped), transform(x))


def test_arithmetic_cut_along_every_axis(cramped, rng):
    x = integers(rng, 151, 151)
    a = lm.asarray(x, device=cramped)
    assert_exact(a[::-1] - a.T, x[::-1] - x.T)


@pytest.mark.parametrize("transposed", [False, True])
def test_rows_are_taken_and_replaced_across_cuts(cramped, rng, transposed):
    table, ids, values = integers(rng, 301, 151), rng.permutation(301)[:100], integers(rng, 100, 151)
    assert_exact(lm.take(placed(table, "float32", cramped, transposed=transposed), ids), table[ids])
    executor = lm.DynamicExecutor(cramped)
    executor.prime(table)
    executor.update_rows(ids, values)
    table[ids] = values
    assert_exact(executor.one_hot(np.arange(301)), table)


@pytest.mark.parametrize("activation_bits", [None, 8])
def test_quantised_layers_and_bases_across_cuts(cramped, rng, activation_bits):
    x, w = integers(rng, 70, 192), integers(rng, 400, 192, high=7)
    x[:, ::64], w[:, ::64] = 127, 7
    layer = lm.QuantizedLinear.from_weights(w, w[:, 1], activation_bits=activation_bits, device=cramped)
    assert_exact(layer(placed(x, "float32", cramped, transposed=True)), product(x, w.T) + w[:, 1])
    assert_exact(lm.fwht(x, norm="backward", device=cramped), product(x, lm.hadamard(192).T))
