"""Every block format against the weight that its codes are documented to mean."""

import itertools
import pickle

import numpy as np
import pytest

import linmat as lm
from linmat.backends.webgpu.tuning import FAMILIES, PACKED_MATRICES, PORTABLE
from linmat.backends.webgpu.variants import Matrices, Tile

from .checks import assert_exact, assert_within, guarded, integers, normal, placed, product
from .formats import COVERING, Format, random_layer, turned
from .matrix_stand_in import matrices_on
from .targets import SELECTED, open_target, retargeted
from .test_shader_variants import device_for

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
    [
        *((format, SMALL_TILE, 1) for format in COVERING),
        (COVERING[0], LARGE_TILE, 1),
        (COVERING[6], SMALL_TILE, 3),
        (COVERING[3], NVIDIA.narrow[-1], 2),
    ],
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


SMALL_MATRICES = Matrices(16, 32, 32, 16, 16)


def on_matrices(layer, x, tile=SMALL_MATRICES, splits=1, **options):
    """The result, and the kernels before the product."""
    with matrices_on(layer.device), retargeted(layer.device, tile, splits), lm.profile() as p:
        y = layer(x, **options)
    before, found, _ = p.calls[-1].kernel.partition(f"{tile.name}_quantized")
    assert found
    return y, before


@pytest.mark.parametrize(
    ("format", "tile", "splits"),
    [
        *((format, SMALL_MATRICES, 1) for format in COVERING),
        *((COVERING[3], tile, splits) for tile, splits in zip(PACKED_MATRICES, itertools.cycle([2, 1]))),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_subgroup_matrices_load_through_the_decoder(shader_gpu, rng, format, tile, splits):
    device = device_for(tile, shader_gpu)
    for m, k, n in [(tile.bm - 1, 7, 3), (tile.bm + 1, 2 * tile.bk + 35, tile.bn + 3)]:
        x, b, r = integers(rng, m, k, high=1), integers(rng, n), integers(rng, m, n)
        layer, w = random_layer(rng, format, n, k, device, bias=b)
        with guarded((m, n), "float16", device, gap=1) as out:
            x_array, residual = (placed(values, "float16", device) for values in (x, r))
            on_matrices(layer, x_array, tile, splits, residual=residual, out=out)
            assert_within(out, product(x, w.T) + b + r, 0, 0)


@pytest.mark.parametrize(("dtype", "activation_bits"), [("float16", 8), ("bfloat16", None)])
def test_subgroup_matrices_take_scaled_rows(shader_gpu, rng, dtype, activation_bits):
    layer, w = random_layer(rng, Format(4, "zeros", None), 35, 101, shader_gpu, activation_bits=activation_bits)
    x = rounded_inputs(rng, 17, 101, None) * (1 if activation_bits else 2.0 ** rng.integers(-90, 90, (17, 1)))
    y, before = on_matrices(layer, placed(x, dtype, shader_gpu), splits=2)
    assert before == "quantize+"
    assert_within(y, product(x, w.T), 0, 0)


@pytest.mark.parametrize(("k", "block", "joined"), [(96, 32, True), (1056, None, True), (96, 48, False)])
def test_subgroup_matrices_take_turned_rows(shader_gpu, rng, k, block, joined):
    """The turned rows lie beyond float16's range."""
    arguments, turn = turned(rng, k, block)
    codes, scales = rng.integers(-8, 8, (35, k)), np.full((35, 1), 2.0**-13)
    layer = lm.QuantizedLinear.from_codes(codes, scales, bits=4, **arguments, device=shader_gpu)
    x, w = integers(rng, 17, k, high=3) * 2.0**14, codes * scales
    y, before = on_matrices(layer, placed(x, "float16", shader_gpu))
    assert (before == "layer_rounded+") == joined
    magnitude = np.linalg.norm(x @ turn.T, axis=1)[:, None] * np.linalg.norm(w, axis=1)
    assert_within(y, x @ (w @ turn).T, magnitude, 1 << 11)


@pytest.mark.parametrize("k", [64, 1024, 1088])
def test_rounding_joins_the_rotation(shader_gpu, rng, k):
    """The rotation is exact, and gives values on the grid."""
    wanted, signs = rounded_inputs(rng, 3, k, None), rng.choice([-1, 1], k)
    x = lm.ifwht(wanted, block=64, signs=signs, device="cpu")
    layer, w = random_layer(rng, Format(8, "signed", None), 5, k, shader_gpu, rotate=64, signs=signs, activation_bits=8)
    with lm.profile() as p:
        assert_exact(layer(x), product(wanted, w.T))
    assert p.calls[-1].kernel == "layer_rounded+gemm_quantized"


@pytest.mark.parametrize("variant", NVIDIA.packed, ids=str)
@pytest.mark.parametrize(("dtype", "activation_bits"), [("float32", None), ("float16", None), ("float32", 8)])
def test_few_rows_at_their_edges(shader_gpu, rng, variant, dtype, activation_bits):
    """Halves in whole runs of eight are fetched that many at a time. The variant for one row never gets more."""
    device, turn = open_target(next(name for name in SELECTED if name.startswith("webgpu"))), 32 * variant.lanes
    for m, k, n in [
        (max(variant.rows - 1, 1), turn - 8, variant.cols - 1),
        (variant.rows + (variant.rows > 1), 2 * turn + 8, variant.cols + 1),
    ]:
        x = rounded_inputs(rng, m, k, 64) if activation_bits else integers(rng, m, k)
        layer, w = random_layer(rng, Format(4, "zeros", 64), n, k, device, activation_bits=activation_bits)
        with guarded((m, n), "float32", device, gap=1) as out:
            with retargeted(device, table=PORTABLE._replace(packed=(variant,))), lm.profile() as p:
                layer(placed(x, dtype, device, lead=8), out=out, out_dtype="float32")
            assert p.calls[-1].kernel.endswith("gemm_quantized")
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
