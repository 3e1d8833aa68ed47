"""Every WGSL variant, forced, one below, at and one above its edges."""

import itertools

import pytest

import linmat as lm
from linmat.backends.webgpu import gemm_kernels, tuning
from linmat.backends.webgpu.variants import Direct, Matrices, Matvec, Radix, Small, Tile, needs, workgroup_bytes

from .checks import ACTIVATIONS, assert_exact, assert_product, guarded, integers, normal, placed, product, transform
from .matrix_stand_in import matrices_on
from .targets import SELECTED, open_target, retargeted

RADICES = [variant for variant in tuning.all_variants() if isinstance(variant, Radix)]
PRODUCTS = [variant for variant in tuning.all_variants() if variant not in RADICES]
TILE = tuning.PORTABLE.medium
LAYOUTS = list(itertools.product((False, True), repeat=2))


def name(variant):
    return variant.name


def device_for(variant, weakest):
    """Variants with optional features, or much workgroup memory, need the device with all that it offers."""
    if not needs(variant) and workgroup_bytes(variant) <= weakest.backend.target.limits.workgroup_bytes:
        return weakest
    device = open_target(next(name for name in SELECTED if name.startswith("webgpu")))
    target = device.backend.target
    # Subgroup matrices have a stand-in.
    features = target.features.union(needs(variant) if isinstance(variant, Matrices) else ())
    if not target._replace(features=features).offers(variant):
        pytest.skip(f"{device} lacks the features or the workgroup memory for {variant.name}")
    return device


def edges(variant):
    """The (M, K, N) that a workgroup covers in two turns, or for a few rows in one."""
    if isinstance(variant, Small | Direct):
        return 8, 8, 8
    m, k, n = gemm_kernels.reach(variant, 16)
    return m, k if isinstance(variant, Matvec) else 2 * k, n


def check_product(device, rng, variant, shape, *, trans_a=False, trans_b=False, dtype="float32", lead=0, splits=None):
    m, k, n = shape
    if device.is_software and isinstance(variant, Tile) and variant.bk > 16:
        # It would take many seconds to compile so many depths written out. The edges are the same in a loop.
        variant = variant._replace(unroll=False)
    device, dtype = device_for(variant, device), "float16" if isinstance(variant, Matrices) else dtype
    a, b, c = integers(rng, 2, m, k), integers(rng, 2, k, n), integers(rng, m, n)
    left = placed(a, dtype, device, transposed=trans_a, lead=lead)
    right = placed(b, dtype, device, transposed=trans_b, lead=lead)
    with guarded((2, m, n), dtype, device, lead=4 + lead, gap=4) as out:
        with matrices_on(device), retargeted(device, variant, splits), lm.profile() as p:
            lm.gemm(left, right, placed(c, dtype, device, lead=lead), alpha=0.5, beta=2, out=out)
        assert [call.kernel for call in p.calls] == [variant.name + "+gemm_combine" * bool(splits)]
        assert_exact(out, 0.5 * product(a, b) + 2 * c)


@pytest.mark.parametrize("variant", PRODUCTS, ids=name)
def test_product_edges(shader_gpu, rng, variant):
    m, k, n = edges(variant)
    # Odd offsets give every size the same scalar loads, so that this compiles few shaders.
    for dm, dk, dn in [*itertools.product((-1, 1), repeat=3), (0, 0, 0), (0, 1, 0), (0, 1 - k, 0)]:
        check_product(shader_gpu, rng, variant, (m + dm, k + dk, n + dn), trans_b=True, lead=1)


@pytest.mark.parametrize("variant", PRODUCTS, ids=name)
def test_product_edges_with_vectors(shader_gpu, rng, variant):
    m, k, n = edges(variant)
    for shape in [(m, k, n), (m + 8, 2 * k, n + 8), (max(m - 8, 8), 3 * k, max(n - 8, 8))]:
        check_product(shader_gpu, rng, variant, shape, trans_a=True)


@pytest.mark.parametrize(("trans_b", "extra"), [(True, 8), (False, 8), (True, 4), (False, 3)])
def test_subgroup_matrix_layouts(shader_gpu, rng, trans_b, extra):
    shape = [size + extra for size in edges(tuning.FLAT_MATRICES)]
    check_product(shader_gpu, rng, tuning.FLAT_MATRICES, shape, trans_a=extra == 3, trans_b=trans_b)


@pytest.mark.parametrize(
    ("variant", "splits"), [(TILE, 2), (TILE, 11), (Matvec(8, 16), 3), (tuning.FLAT_MATRICES, 2)], ids=str
)
def test_split_depths(shader_gpu, rng, variant, splits):
    m, step, n = gemm_kernels.reach(variant, 2)
    for k in (splits * 2 * step, splits * 2 * step - 1, (splits - 1) * 2 * step + 1):
        check_product(shader_gpu, rng, variant, (m + 1 - 2 * (m == 2), k, n + 1), lead=1, splits=splits)


def test_a_deep_narrow_product_is_split_and_repeats_exactly(webgpu, rng):
    x, weight, bias, residual = normal(rng, 20, 6001), normal(rng, 18, 6001), normal(rng, 18), normal(rng, 20, 18)
    operands = [lm.asarray(each, "float32", webgpu) for each in (x, weight, bias, residual)]
    with retargeted(webgpu, table=tuning.PORTABLE), lm.profile() as p:
        sums, again = (lm.linear(*operands[:2]) for _ in range(2))
        finished = lm.linear(*operands[:3], activation="relu", residual=operands[3])
    assert {call.kernel for call in p.calls} == {f"{TILE.name}+gemm_combine"}
    assert_product(sums, x, weight.T)
    assert sums.numpy().tobytes() == again.numpy().tobytes()
    biased = sums.numpy() + bias.astype("float32")
    assert_exact(finished, ACTIVATIONS["relu"](biased) + residual.astype("float32"))


@pytest.mark.parametrize(("m", "a_dtype"), [(1, "float16"), (3, "float32"), (2, "bfloat16")])
def test_matvec_with_runs_of_eight(shader_gpu, rng, m, a_dtype):
    variant, b_dtype = Matvec(16, 8, width=2), "bfloat16" if a_dtype == "bfloat16" else "float16"
    _, step, n = gemm_kernels.reach(variant, m)
    for k in (2 * step, step + 8):
        x, weight = integers(rng, m, k), integers(rng, n + 1, k)
        with retargeted(shader_gpu, variant):
            y = lm.linear(placed(x, a_dtype, shader_gpu), placed(weight, b_dtype, shader_gpu), out_dtype="float32")
        assert_exact(y, product(x, weight.T))


@pytest.mark.parametrize(("trans_a", "trans_b"), LAYOUTS)
@pytest.mark.parametrize("vectors", [False, True])
def test_tile_layouts(shader_gpu, rng, trans_a, trans_b, vectors):
    variant = TILE
    shape = [size + (4 if vectors else 3) for size in edges(variant)]
    check_product(shader_gpu, rng, variant, shape, trans_a=trans_a, trans_b=trans_b)


def test_tiles_in_several_bands(shader_gpu, rng):
    variant = TILE
    check_product(shader_gpu, rng, variant, (10 * variant.bm + 4, 4, 2 * variant.bn + 4))


@pytest.mark.parametrize(("dtype", "lead"), [("float16", 1), ("bfloat16", 0)])
def test_tiles_of_half_types(shader_gpu, rng, dtype, lead):
    variant = TILE
    shape = [size + (3 if lead else 4) for size in edges(variant)]
    check_product(shader_gpu, rng, variant, shape, dtype=dtype, lead=lead)


@pytest.mark.parametrize("m", [1, 2, 3, 7])
@pytest.mark.parametrize("trans_b", [False, True])
def test_matvec_row_counts(shader_gpu, rng, m, trans_b):
    variant = tuning.PORTABLE.few_rows if trans_b else tuning.PORTABLE.across
    _, k, n = edges(variant)
    check_product(shader_gpu, rng, variant, (m, k + (4 if m % 2 else 3), n + (4 if m % 2 else 1)), trans_b=trans_b)


# The other variants differ only in how the butterflies are shared out, which these lengths cover.
LENGTHS = [(each, bits) for each in RADICES for bits in (range(1, 14) if each == tuning.PORTABLE.radix else (2, 7, 12))]


@pytest.mark.parametrize(("variant", "bits"), LENGTHS, ids=str)
def test_fwht_edges(shader_gpu, rng, variant, bits):
    per_tile = max((1 << variant.tile_bits) >> bits, 2)
    for rows in (per_tile - 1, per_tile, per_tile + 1):
        x = integers(rng, rows, 1 << bits)
        with guarded(x.shape, "float32", shader_gpu) as out:
            with retargeted(shader_gpu, variant), lm.profile() as p:
                lm.fwht(placed(x, "float32", shader_gpu), norm="backward", out=out)
            assert [call.kernel for call in p.calls] == [variant.name]
            assert_exact(out, transform(x))


@pytest.mark.parametrize("variant", RADICES, ids=name)
@pytest.mark.parametrize("bits", [1, 5, 8])
def test_fwht_column_edges(shader_gpu, rng, variant, bits):
    per_tile = max((1 << variant.tile_bits) >> bits, 16)
    for cols in (per_tile - 1, per_tile, per_tile + 1):
        x = integers(rng, 2, 1 << bits, cols)
        with guarded(x.shape, "float32", shader_gpu) as out, retargeted(shader_gpu, variant):
            lm.fwht(placed(x, "float32", shader_gpu), 1, norm="backward", out=out)
            assert_exact(out, transform(x, 1))


def test_fwht_of_long_rows_in_registers_and_in_pieces(shader_gpu, rng):
    table = tuning.PORTABLE._replace(fwht_bits=14, fwht_piece=1 << 16)
    for shape in ((2, 1 << 14), (3, 1 << 15), (3, 1 << 16)):
        x = integers(rng, *shape)
        with retargeted(shader_gpu, table=table):
            assert_exact(lm.fwht(x, norm="backward", device=shader_gpu), transform(x))


@pytest.mark.parametrize(("n", "dtype"), [(208, "float32"), (1408, "float16")])
def test_fwht_table_edges(shader_gpu, rng, n, dtype):
    for rows in (1, 67):
        x = integers(rng, rows, n)
        with guarded(x.shape, dtype, shader_gpu, gap=4) as out:
            with retargeted(shader_gpu, table=tuning.PORTABLE), lm.profile() as p:
                lm.fwht(placed(x, dtype, shader_gpu), norm="backward", out=out)
            assert [call.kernel for call in p.calls] == ["fwht_table"]
            assert_exact(out, product(x, lm.hadamard(n).T))
