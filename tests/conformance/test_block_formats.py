"""Every block format against the weight that its codes are documented to mean."""

import itertools
import pickle

import numpy as np
import pytest

import linmat as lm
from linmat.backends.webgpu import lower_quantized
from linmat.backends.webgpu.tuning import FAMILIES, PORTABLE
from linmat.backends.webgpu.variants import Matrices, Tile

from .checks import assert_exact, assert_within, guarded, integers, normal, placed, product
from .formats import COVERING, Format, random_layer, turned
from .matrix_stand_in import matrices_on
from .targets import retargeted

NVIDIA = FAMILIES["nvidia"]


def rounded_inputs(rng, rows, width, group_size):
    """Values that 8-bit activations hold exactly, and whose products with any level stay exact when summed."""
    x = integers(rng, rows, width, high=3)
    x[:, :: group_size or width] = 127
    scales = 2.0 ** rng.integers(-1, 1, (rows, width))[:, :: group_size or width]
    return (x * scales.repeat(group_size or width, 1)[:, :width]).astype(np.float32)


@pytest.mark.parametrize("format", COVERING, ids=str)
@pytest.mark.parametrize("m", [1, 7, 67])
def test_exact_at_the_edges(shader_device, rng, format, m):
    for k, n in [(7, 3), (101, 17), (1059, 35), (4211, 5)][: 3 if m > 7 else 4]:
        x, b = integers(rng, m, k, high=3), integers(rng, n)
        layer, w = random_layer(rng, format, n, k, shader_device, bias=b)
        assert_exact(layer.dequantize(), w)
        with guarded((m, n), "float32", shader_device, gap=1) as out:
            layer(placed(x, "float32", shader_device), out=out)
            assert_exact(out, product(x, w.T) + b)


WHOLE_UNITS = [format for format in COVERING if (format.group_size or 32) % 32 == 0]


@pytest.mark.parametrize(("format", "m"), list(zip(WHOLE_UNITS, itertools.cycle([7, 1]))), ids=str)
def test_exact_with_rounded_inputs(shader_device, rng, format, m):
    for k, n in [(7, 3), (161, 17), (1059, 35)]:
        x, b, r = rounded_inputs(rng, m, k, format.group_size), integers(rng, n), integers(rng, m, n)
        layer, w = random_layer(rng, format, n, k, shader_device, bias=b, activation_bits=8)
        with guarded((m, n), "float32", shader_device, gap=1) as out:
            layer(placed(x, "float32", shader_device), residual=r, out=out)
            assert_exact(out, product(x, w.T) + b + r)


SMALL_TILE, LARGE_TILE = Tile(32, 32, 16, 4, 4, unroll=False), Tile(128, 128, 8, 8, 8, unroll=False)


@pytest.mark.parametrize(
    ("format", "tile", "splits"),
    [*((format, SMALL_TILE, 1) for format in COVERING), (COVERING[0], LARGE_TILE, 1), (COVERING[6], SMALL_TILE, 3)],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_tiles_load_through_the_decoder(shader_gpu, rng, format, tile, splits):
    for m, k, n in [(2, 3, 1), (tile.bm + 1, 211, tile.bn + 3)]:
        x, b, r = integers(rng, m, k), integers(rng, n), integers(rng, m, n)
        layer, w = random_layer(rng, format, n, k, shader_gpu, bias=b, activation="relu")
        with guarded((m, n), "float32", shader_gpu, gap=1) as out:
            with retargeted(shader_gpu, tile, splits), lm.profile() as p:
                layer(placed(x, "float32", shader_gpu), residual=r, out=out)
            assert f"{tile.name}_quantized" in p.calls[0].kernel
            assert_exact(out, np.maximum(product(x, w.T) + b, 0) + r)


INTEGER_TILES = [
    *((format, SMALL_TILE) for format in WHOLE_UNITS[::2]),
    (Format(8, "signed", None), NVIDIA.large_integers),
    (Format(4, "zeros", 64), NVIDIA.medium_integers),
    (Format(4, "levels", 96), PORTABLE.medium_integers),
]


@pytest.mark.parametrize(("format", "tile"), INTEGER_TILES, ids=lambda value: getattr(value, "name", str(value)))
def test_integer_tiles(shader_gpu, rng, format, tile):
    for m, k, n in [(tile.bm - 1, 225, 3), (tile.bm + 1, 211, tile.bn + 3)]:
        x, b, r = rounded_inputs(rng, m, k, format.group_size), integers(rng, n), integers(rng, m, n)
        layer, w = random_layer(rng, format, n, k, shader_gpu, bias=b, activation_bits=8)
        with guarded((m, n), "float32", shader_gpu, gap=1) as out:
            with retargeted(shader_gpu, tile), lm.profile() as p:
                layer(placed(x, "float32", shader_gpu), residual=r, out=out)
            assert "gemm_integer" in p.calls[0].kernel
            assert_exact(out, product(x, w.T) + b + r)


@pytest.mark.parametrize("block", [None, 32])
def test_subgroup_matrices_take_decoded_slabs(shader_gpu, rng, monkeypatch, block):
    monkeypatch.setattr(lower_quantized, "_SLAB_BYTES", 2 * 96 * 16)
    arguments, turn = turned(rng, 96, block) if block else ({}, np.eye(96))
    layer, w = random_layer(rng, Format(4, "zeros", 32), 40, 96, shader_gpu, **arguments)
    x, plain = normal(rng, 129, 96, dtype="float16"), w @ turn
    with matrices_on(shader_gpu), retargeted(shader_gpu, Matrices(32, 32, 32, 16, 16)), lm.profile() as p:
        y = layer(placed(x, "float16", shader_gpu))
    assert "matrices" in p.calls[0].kernel
    assert_within(y, x @ plain.T, np.linalg.norm(x, axis=1)[:, None] * np.linalg.norm(plain, axis=1), 1 << 12)


@pytest.mark.parametrize("m", [1, 3, 9])
def test_the_few_rows_of_other_families(shader_gpu, rng, m):
    x = integers(rng, m, 1059)
    layer, w = random_layer(rng, Format(4, "zeros", 64), 67, 1059, shader_gpu)
    with guarded((m, 67), "float32", shader_gpu, gap=1) as out, retargeted(shader_gpu, table=NVIDIA):
        layer(placed(x, "float32", shader_gpu), out=out)
        assert_exact(out, product(x, w.T))


def test_fast_precision_is_an_option(shader_device, rng):
    layer, w = random_layer(rng, Format(4, "levels", 64), 17, 101, shader_device)
    x = integers(rng, 7, 101)
    assert_exact(layer(x, precision="fast"), product(x, w.T))
    with pytest.raises(lm.ArgumentError, match="precision"):
        layer(x, precision="half")


@pytest.mark.parametrize(("block", "dtype"), [(None, "float32"), (64, "float16"), (192, "float16")])
def test_gains_and_rotation(shader_device, rng, block, dtype):
    arguments, turn = turned(rng, 192, block, dtype)
    layer, w = random_layer(rng, Format(4, "levels", 64), 20, 192, shader_device, **arguments)
    np.testing.assert_allclose(layer.dequantize(), w @ turn, rtol=1e-6, atol=1e-6)
    x = normal(rng, 2, 3, 192)
    magnitude = np.linalg.norm(x @ turn.T, axis=-1, keepdims=True) * np.linalg.norm(w, axis=1)
    assert_within(layer(x), x @ (w @ turn).T, magnitude, 16)


def test_the_smallest_float16_scales_count(shader_device):
    scales = np.array([[2.0**-24, 3 * 2.0**-20]], np.float16)
    layer = lm.QuantizedLinear.from_codes(np.ones((1, 64), int), scales, bits=4, device=shader_device)
    assert_exact(layer(np.ones((1, 64), np.float32)), [[32 * 49 * 2.0**-24]])


def test_state_survives_pickles_and_replay(shader_device, rng):
    arguments, _ = turned(rng, 192, 64)
    layer, _ = random_layer(rng, Format(5, "levels", 96), 20, 192, shader_device, **arguments)
    x = lm.asarray(normal(rng, 5, 192), "float32", shader_device)
    twin = pickle.loads(pickle.dumps(layer))
    assert (repr(twin), twin.nbytes) == (repr(layer), layer.nbytes)
    assert_exact(twin(x), layer(x).numpy())
    assert_exact(lm.capture(layer, x * 0)(x), layer(x).numpy())
