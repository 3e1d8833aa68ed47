"""Every way through a quantised layer on CUDA, forced, one below, at and one above its edges."""

import itertools

import numpy as np
import pytest

import linmat as lm
from linmat.backends.cuda import tuning
from linmat.backends.cuda.lower_hopper import PACES
from linmat.backends.cuda.packed_choice import Problem, candidates
from linmat.backends.cuda.tuning import HopperTile, Packed, PackedTile, Slabs

from .checks import ACTIVATIONS, assert_exact, assert_within, guarded, integers, normal, placed, product
from .formats import COVERING, Format, random_layer, turned
from .targets import open_target, retargeted
from .test_block_formats import WHOLE_UNITS, rounded_inputs
from .test_prologue import prepared

FOUR_BITS, TABLE, PER_ROW = Format(4, "signed", 128, "float32"), Format(4, "levels", 64), Format(8, "signed", None)
UNSHIFTED = [format for format in COVERING if format.meaning in ("signed", "levels")] + [Format(4, "levels", 16)]
SMALL = PackedTile(1, 2, 3, 1, 2, 64, 3, resident=False)
WARPGROUPS = PackedTile(1, 16, 8, 1, 2, 128, 3, warpgroups=True, resident=False)
OLD_CARDS = Packed(4, 4, 4, 1, 3)
IN_SLICES = "quantized_input+gemm_quantized_hopper"
HOPPER_TILES = [(tile, rounded) for rounded, tiles in PACES.items() for tile in tiles]


@pytest.fixture
def cuda():
    device = open_target("cuda")
    if device.backend.target.capability < 80:
        pytest.skip("these kernels need sm_80")
    return device


@pytest.fixture
def hopper(cuda):
    if cuda.backend.target.capability != 90:
        pytest.skip("this kernel needs sm_90")
    return cuda


def run(layer, x, variant, kernels=None, **options):
    with retargeted(layer.device, variant), lm.profile() as p:
        y = layer(x, **options)
    assert kernels is None or p.calls[-1].kernel == kernels
    return y


def check_edges(device, rng, format, variant, dtype, sizes, rounded=False):
    for m, k, n in sizes:
        x = rounded_inputs(rng, m, k, format.group_size) if rounded else integers(rng, m, k)
        b, r = integers(rng, n), integers(rng, m, n)
        layer, w = random_layer(rng, format, n, k, device, bias=b, activation_bits=8 if rounded else None)
        with guarded((m, n), "float32", device, gap=4 if n % 4 == 0 else 1) as out:
            run(layer, placed(x, dtype, device, lead=8), variant, residual=r, out=out, out_dtype="float32")
            assert_exact(out, product(x, w.T) + b + r)


def edges(tile, terms=1):
    rows, cols, depth = tile.lines // terms, tile.cols, tile.depth
    return [
        (rows - 1, 8, cols + 1),
        (rows, depth, cols),
        (rows + 1, depth * (tile.stages * tile.splits + 1) + 8, 2 * cols - 1),
    ]


def chosen_tiles(integers):
    """Every shape that can be chosen, with the numbers of splits in turn."""
    kinds = itertools.product((8, 16, 32, 64), (False, True))
    problems = [Problem(lines, 1, 4096, 4, integers, warpgroups, False, 1) for lines, warpgroups in kinds]
    tiles = sorted({tile for problem in [*problems, problems[0]._replace(k=576)] for tile in candidates(problem)})
    return [tile._replace(splits=splits) for tile, splits in zip(tiles, itertools.cycle((1, 2, 4)))]


@pytest.mark.parametrize("tile", chosen_tiles(integers=False), ids=lambda tile: "-".join(map(str, tile[:-1])))
def test_tiles_at_their_edges(cuda, rng, tile):
    check_edges(cuda, rng, TABLE, tile, "float16", edges(tile))


@pytest.mark.parametrize("tile", chosen_tiles(integers=True), ids=lambda tile: "-".join(map(str, tile[:-1])))
def test_integer_tiles_at_their_edges(cuda, rng, tile):
    check_edges(cuda, rng, PER_ROW, tile, "float32", edges(tile)[1:], rounded=True)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("format", [*COVERING, FOUR_BITS, PER_ROW], ids=str)
def test_tiles_load_through_the_decoder(cuda, rng, format, dtype):
    check_edges(cuda, rng, format, SMALL, dtype, edges(SMALL, 3 if dtype == "float32" else 1)[1:])


@pytest.mark.parametrize("format", [*WHOLE_UNITS, FOUR_BITS, Format(8, "zeros", None)], ids=str)
def test_integer_tiles_load_through_the_decoder(cuda, rng, format):
    check_edges(cuda, rng, format, SMALL, "float32", [(17, 549, 49)], rounded=True)


@pytest.mark.parametrize(
    ("format", "dtype"),
    list(zip([*UNSHIFTED, FOUR_BITS, PER_ROW], itertools.cycle(["float16", "float32"]))),
    ids=str,
)
def test_warpgroups_load_through_the_decoder(cuda, rng, format, dtype):
    check_edges(cuda, rng, format, WARPGROUPS, dtype, edges(WARPGROUPS, 3 if dtype == "float32" else 1))
    check_edges(cuda, rng, format._replace(group_size=None), WARPGROUPS, "float32", [(129, 549, 130)], rounded=True)


def check_slices(device, rng, format, tile, dtype, sizes, rounded=False):
    for m, k, n in sizes:
        x = rounded_inputs(rng, m, k, None) if rounded else integers(rng, m, k, high=1)
        b, r = integers(rng, n), integers(rng, m, n)
        layer, w = random_layer(rng, format, n, k, device, bias=b, activation_bits=8 if rounded else None)
        with guarded((m, n), dtype, device, gap=4 if n % 4 == 0 else 1) as out:
            run(layer, placed(x, dtype, device), tile, IN_SLICES, residual=placed(r, dtype, device), out=out)
            assert_within(out, product(x, w.T) + b + r, 0, 0)


@pytest.mark.parametrize(("tile", "rounded"), HOPPER_TILES, ids=str)
def test_hopper_tiles_at_their_edges(hopper, rng, tile, rounded):
    """In the last two sizes, the stages go round, and a block does several tiles."""
    rows, cols, blocks = tile.lines, tile.cols, hopper.backend.target.multiprocessors
    sizes = [
        (rows - 1, 8, cols + 1),
        (rows, 128, cols),
        (rows + 1, 1160, 2 * cols - 1),
        (2050, 136, blocks * cols // 8),
    ]
    check_slices(hopper, rng, PER_ROW if rounded else TABLE, tile, "float32" if rounded else "float16", sizes, rounded)


@pytest.mark.parametrize(
    ("format", "dtype"), list(zip([*COVERING, FOUR_BITS], itertools.cycle(["float16", "bfloat16"]))), ids=str
)
def test_hopper_tiles_load_through_the_decoder(hopper, rng, format, dtype):
    tile, sizes = HopperTile(2, 128), [(129, 101, 17), (7, 1187, 131)]
    check_slices(hopper, rng, format, tile, dtype, sizes)
    if format.meaning in ("signed", "levels"):
        check_slices(hopper, rng, format._replace(group_size=None), tile, "float32", sizes, rounded=True)


def test_hopper_tiles_take_turned_input(hopper, rng):
    arguments, turn = turned(rng, 320, 64)
    layer, w = random_layer(rng, Format(4, "zeros", 64), 40, 320, hopper, activation="silu", **arguments)
    x = normal(rng, 11, 320, dtype="float16")
    y = run(layer, placed(x, "float16", hopper, transposed=True), HopperTile(2, 128), IN_SLICES)
    magnitude = np.linalg.norm(x @ turn.T, axis=1)[:, None] * np.linalg.norm(w, axis=1)
    assert_within(y, ACTIVATIONS["silu"](x @ (w @ turn).T), magnitude, 1 << 11)


def test_hopper_tiles_take_the_prologue(hopper, rng):
    layer, w = random_layer(rng, TABLE, 40, 200, hopper)
    x, gate, norm = normal(rng, 11, 200, dtype="float16"), normal(rng, 11, 200, dtype="float16"), normal(rng, 200)
    operands = {"gate": placed(gate, "float16", hopper), "norm": placed(norm, "float32", hopper)}
    y = run(layer, placed(x, "float16", hopper), HopperTile(2, 128), IN_SLICES, **operands, out_dtype="float16")
    values = prepared(x, norm, gate)
    assert_within(y, values @ w.T, np.linalg.norm(values, axis=1)[:, None] * np.linalg.norm(w, axis=1), 1 << 11)


@pytest.mark.parametrize(("group_size", "dtype"), [(32, "float16"), (64, "bfloat16"), (None, "float32")])
def test_tables_of_pairs(cuda, rng, group_size, dtype):
    tile = SMALL._replace(pairs=True, resident=True)
    check_edges(cuda, rng, Format(4, "levels", group_size), tile, dtype, [(1, 520, 47), (17, 136, 49)])


@pytest.mark.parametrize("rounded", [False, True])
def test_the_kernel_of_older_cards(cuda, rng, rounded):
    check_edges(cuda, rng, TABLE, OLD_CARDS, "float32", [(3, 1024, 15), (5, 1059, 17)], rounded)


@pytest.mark.parametrize(("m", "k"), [(1, 2048), (1, 2049), (2, 4096), (2, 4100), (3, 9001)])
def test_float32_input_keeps_every_bit(cuda, rng, m, k):
    """Each output picks one input, beside others that are up to 2^200 times as large."""
    x = (normal(rng, m, k) * 2.0 ** rng.integers(-100, 100, (m, k))).astype(np.float32)
    picked = [0, k - 1, *rng.integers(0, k, 31)]
    codes = (np.arange(k) == np.array(picked)[:, None]).astype(np.int8)
    layer = lm.QuantizedLinear.from_codes(codes, np.ones((33, 1)), bits=4, device=cuda)
    assert_exact(layer(x), x[:, picked])


@pytest.mark.parametrize("m", [1, 5])
def test_an_infinity_stays_one_and_spoils_only_its_row(cuda, m):
    layer = lm.QuantizedLinear.from_codes(np.ones((3, 72), int), np.ones((3, 1)), bits=4, device=cuda)
    x = np.ones((m + 1, 72), np.float32)
    x[0, 70] = -np.inf
    assert_exact(layer(x), [[-np.inf] * 3, *[[72] * 3] * m])


@pytest.mark.parametrize(
    ("block", "m", "dtype", "kernels"),
    [
        (64, 1, "float16", "layer_row"),
        (64, 2, "float16", "gemm_quantized_tensor"),
        (256, 2, "float32", "gemm_quantized_tensor"),
        (None, 1, "float32", "layer_row"),
        (4, 3, "float32", "quantized_input+gemm_quantized_tensor"),
        (64, 19, "float16", "quantized_input+gemm_quantized_tensor"),
        (768, 3, "bfloat16", None),
    ],
)
def test_scaling_and_rotation_join_a_kernel(cuda, rng, block, m, dtype, kernels):
    arguments, turn = turned(rng, 768, block)
    layer, w = random_layer(rng, TABLE, 37, 768, cuda, **arguments)
    x = normal(rng, m, 768, dtype=dtype)
    y = run(layer, placed(x, dtype, cuda, transposed=m == 3), None, kernels, out_dtype="float32")
    assert_within(y, x @ (w @ turn).T, np.linalg.norm(x @ turn.T, axis=1)[:, None] * np.linalg.norm(w, axis=1), 16)


@pytest.mark.parametrize("format", [TABLE, PER_ROW], ids=str)
def test_rounding_joins_the_rotation(cuda, rng, format):
    """Rows longer than a block's threads cover at once. The rotation is exact, and gives values on the grid."""
    wanted, signs = rounded_inputs(rng, 3, 8256, format.group_size), rng.choice([-1, 1], 8256)
    x = lm.ifwht(wanted, block=64, signs=signs, device="cpu")
    layer, w = random_layer(rng, format, 5, 8256, cuda, rotate=64, signs=signs, activation_bits=8)
    assert_exact(run(layer, x, None, "quantized_input+gemm_quantized_tensor"), product(wanted, w.T))


def test_fast_precision_has_the_range_of_float32(cuda, rng):
    layer, w = random_layer(rng, TABLE, 37, 8264, cuda)
    x = (normal(rng, 4, 8264) * np.array([[1e-25], [1], [1e25], [0]])).astype(np.float32)
    magnitude = np.linalg.norm(x.astype(np.float64), axis=1)[:, None] * np.linalg.norm(w, axis=1)
    fast = layer(x, precision="fast")
    assert_within(fast, product(x, w.T), magnitude, 1 << 10)
    assert (fast != layer(x)).any()


def test_half_input_may_outgrow_its_type_as_it_turns(cuda):
    codes, scales = np.eye(8, 64, dtype=int), np.full((8, 1), 2.0**-10)
    layer = lm.QuantizedLinear.from_codes(codes, scales, bits=4, gains=np.full(64, 16.0), rotate=64, device=cuda)
    assert_exact(layer(np.full((5, 64), 2.0**15, np.float16)), np.eye(1, 8).repeat(5, 0) * 2.0**12)


@pytest.mark.parametrize(
    ("format", "dtype"), list(zip(COVERING, itertools.cycle(["float16", "float16", "bfloat16"]))), ids=str
)
def test_slabs_at_their_edges(cuda, rng, format, dtype):
    for k, n, lines in [(264, 17, 8), (40, 513, 256), (101, 9, 9)]:
        x, b, r = integers(rng, 9, k, high=1), integers(rng, n), integers(rng, 9, n)
        layer, w = random_layer(rng, format, n, k, cuda, bias=b)
        with guarded((9, n), dtype, cuda, gap=1) as out:
            with retargeted(cuda, Slabs(2 * k * lines)), lm.profile() as p:
                layer(placed(x, dtype, cuda), residual=placed(r, dtype, cuda), out=out)
            assert "dequantize" in p.calls[-1].kernel
            assert_within(out, product(x, w.T) + b + r, 0, 0)


def test_slabs_hold_the_weight_in_the_original_basis(cuda, rng):
    arguments, turn = turned(rng, 320, 64)
    layer, w = random_layer(rng, Format(4, "zeros", 64), 40, 320, cuda, activation="silu", **arguments)
    x, plain = normal(rng, 11, 320, dtype="float16"), w @ turn
    y = run(layer, placed(x, "float16", cuda), Slabs(2 * 320 * 24))
    magnitude = np.linalg.norm(x, axis=1)[:, None] * np.linalg.norm(plain, axis=1)
    assert_within(y, ACTIVATIONS["silu"](x @ plain.T), magnitude, 1 << 11)


@pytest.mark.parametrize(("scale", "value"), [(2.0**-30, 2.0**14), (2.0**8, 2.0**-14), (2.0**18, 2.0**-14)])
def test_weights_beyond_float16_are_not_decoded_to_it(cuda, scale, value):
    layer = lm.QuantizedLinear.from_codes(np.ones((8, 64), int), np.full((8, 1), scale), bits=4, device=cuda)
    x = np.full((tuning.SLAB_ROWS, 64), value, np.float16)
    assert_exact(layer(x), np.full((len(x), 8), 64 * scale * value))
