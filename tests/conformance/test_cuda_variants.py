"""Every CUDA kernel and every way through cuBLASLt, forced, one below, at and one above its edges."""

import itertools

import numpy as np
import pytest

import linmat as lm
from linmat.backends.cuda import tuning
from linmat.core.dtypes import as_dtype
from linmat.plan import bases

from .attention_checks import assert_attention
from .checks import (
    ACTIVATIONS,
    DTYPES,
    HALVES,
    assert_exact,
    assert_product,
    assert_within,
    guarded,
    integers,
    normal,
    placed,
    product,
    transform,
)
from .targets import open_target, retargeted


@pytest.fixture
def cuda():
    return open_target("cuda")


def kernels(function, *args, **options):
    with lm.profile() as p:
        function(*args, **options)
    return p.calls[-1].kernel


@pytest.mark.parametrize("rows", tuning.MATVEC_ROWS)
@pytest.mark.parametrize("dtypes", [*((d, d) for d in DTYPES), *(("float32", d) for d in HALVES)], ids="-".join)
def test_matvec_edges(cuda, rng, rows, dtypes):
    tensor_cores = dtypes[0] == "float16" or (dtypes[0] == "bfloat16" and cuda.backend.target.capability >= 80)
    for variant in {tuning.matvec(rows, as_dtype(dtypes[1]), tensor_cores, wide) for wide in (False, True)}:
        turn = variant.warps * getattr(variant, "lanes", 4) * variant.unroll * (4 if dtypes[1] == "float32" else 8)
        sizes = {rows // 2 + 1, rows}, (8, turn - 8, turn, 2 * turn + 8), (2 * variant.cols + d for d in (-1, 0, 1))
        for m, k, n in itertools.product(*sizes):
            x, w, b = integers(rng, 2, m, k), integers(rng, 2, n, k), integers(rng, n)
            left, right = placed(x, dtypes[0], cuda, lead=8), placed(w, dtypes[1], cuda, lead=8)
            with guarded((2, m, n), dtypes[0], cuda, lead=1, gap=1) as out, retargeted(cuda, variant):
                options = {"alpha": 0.5, "beta": 2, "trans_b": True, "out": out, "out_dtype": dtypes[0]}
                assert kernels(lm.gemm, left, right, b, **options) == variant.name
                assert_exact(out, 0.5 * product(x, w.mT) + 2 * b)


@pytest.mark.parametrize("dtype", [*DTYPES, "float64"])
@pytest.mark.parametrize("forced", ["cublaslt", "gemm_small"])
def test_layouts_need_no_copy(cuda, rng, dtype, forced):
    flags = list(itertools.product((False, True), repeat=3))
    for (m, k, n), lead, (trans_a, trans_b, trans_out) in itertools.product([(40, 64, 24), (33, 17, 1)], (0, 1), flags):
        a, b = integers(rng, 2, 1, m, k), integers(rng, 1, 3, k, n)
        left = placed(a, dtype, cuda, transposed=trans_a, lead=lead)
        right = placed(b, dtype, cuda, transposed=trans_b, lead=lead)
        shape = (2, 3, n, m) if trans_out else (2, 3, m, n)
        with guarded(shape, dtype, cuda, lead=8 + lead, gap=8) as out, retargeted(cuda, forced):
            out = out.mT if trans_out else out
            assert kernels(lm.matmul, left, right, out=out) == forced
            assert_exact(out, a @ b)


@pytest.mark.parametrize("dtype", [*DTYPES, "float64"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_epilogues_fused_or_not(cuda, rng, dtype, activation):
    x, w, b, r = (normal(rng, *shape, dtype=dtype) for shape in ((2, 24, 64), (40, 64), (40,), (2, 24, 40)))
    x[1, 3, 5] = np.nan
    clean = ~np.isnan(x).any(-1)
    for bias, residual, out_dtype, lead in itertools.product((0, 1), (0, 1), {dtype, "float32", "float16"}, (0, 1)):
        operands = [placed(v, dtype, cuda, lead=lead) if used else None for v, used in ((b, bias), (r, residual))]
        with guarded(r.shape, out_dtype, cuda, lead=8) as out, retargeted(cuda, "cublaslt"):
            options = {"activation": activation, "residual": operands[1], "out": out, "out_dtype": out_dtype}
            used = kernels(lm.linear, placed(x, dtype, cuda), placed(w, dtype, cuda), operands[0], **options)
            if activation is None and out_dtype == dtype != "float64" and not lead:
                assert used == "cublaslt"
            expected = ACTIVATIONS[activation](x[clean] @ w.T + bias * b) + residual * r[clean]
            magnitude = np.abs(x[clean]) @ np.abs(w.T) + np.abs(b) + np.abs(r[clean])
            assert_within(lm.asarray(out.numpy()[clean], out_dtype, "cpu"), expected, magnitude, 16)
            assert np.isnan(out.numpy()[~clean]).all()


def test_what_cublaslt_cannot_read_is_copied(cuda, rng):
    a, b, c = integers(rng, 3, 40, 128), integers(rng, 64, 48), integers(rng, 40, 1)
    left, right = lm.asarray(a, "bfloat16", cuda)[::-1, :, ::2], lm.asarray(b, "float16", cuda)[::-1]
    with guarded((3, 40, 96), "float32", cuda) as out, retargeted(cuda, "cublaslt"):
        used = kernels(lm.gemm, left, right, c, alpha=2, beta=-1, out=out[..., ::2])
        assert used == "elementwise+cublaslt+epilogue"
        assert_exact(out[..., ::2], 2 * a[::-1, :, ::2] @ b[::-1] - c)


@pytest.mark.parametrize("dtype", HALVES)
def test_split_sums_are_not_rounded_to_half(cuda, rng, dtype):
    a, b = normal(rng, 32, 1 << 16, dtype=dtype), normal(rng, 1 << 16, 32, dtype=dtype)
    y = lm.asarray(a, dtype, cuda) @ lm.asarray(b, dtype, cuda)
    assert_product(y, a, b)


def test_tf32_only_when_asked_for(cuda):
    x = lm.asarray(np.full((512, 512), 1024.25), "float32", cuda)
    eye = np.eye(512, dtype=np.float32)
    assert_exact(lm.matmul(x, eye), x.numpy())
    fast = lm.linear(x, eye, activation="gelu_tanh", precision="fast")
    assert_exact(fast, np.full((512, 512), 1024 if cuda.backend.target.capability >= 80 else 1024.25))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bits", range(17))
def test_fwht_rows_edges(cuda, rng, bits, dtype):
    n = 1 << bits
    per_tile, unit = max((1 << tuning.fwht(bits, as_dtype(dtype)).tile_bits) // n, 2), max(8 // n, 1)
    for rows in (per_tile - unit, per_tile, per_tile + unit):
        x = integers(rng, rows, n)
        with guarded(x.shape, dtype, cuda, lead=8) as out:
            assert kernels(lm.fwht, placed(x, dtype, cuda), norm="backward", out=out).startswith("fwht_rows")
            assert_exact(out, transform(x))


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(DTYPES, 2)))
@pytest.mark.parametrize("n", [64, 2048])
def test_fwht_rows_with_casts_blocks_and_signs(cuda, rng, source, target, n):
    x, signs = integers(rng, 37, 3 * n), rng.choice([-1, 1], 3 * n)
    options = {"block": n, "signs": lm.asarray(signs, target, cuda), "scale": 1 / 8, "out_dtype": target}
    function = lm.fwht if n == 64 else lm.ifwht
    with guarded(x.shape, target, cuda, lead=8) as out:
        assert kernels(function, placed(x, source, cuda), out=out, **options) == "fwht_rows"
        if function is lm.fwht:
            assert_exact(out, transform((x * signs).reshape(-1, n)).reshape(x.shape) / 8)
        else:
            assert_exact(out, transform(x.reshape(-1, n)).reshape(x.shape) * signs * 8 / n)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("bits", [0, 1, 4, 7, 8, 12, 13])
def test_fwht_strided_edges(cuda, rng, bits, dtype):
    edge = max(4096 >> bits, 32)
    for count, axis in itertools.product((edge - 1, edge, edge + 1), (1, 2)):
        x = np.ascontiguousarray(np.moveaxis(integers(rng, 2, count, 1 << bits), 2, axis))
        with guarded(x.shape, dtype, cuda, lead=1, gap=1) as out, retargeted(cuda, "fwht_strided"):
            assert kernels(lm.fwht, placed(x, dtype, cuda), axis, norm="backward", out=out) == "fwht_strided"
            assert_exact(out, transform(x, axis))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bits", [1, 2, 3, 4, 5, 6, 11])
def test_fwht_column_edges(cuda, rng, bits, dtype):
    expected = "fwht_columns" if bits <= 5 else "fwht_tiles"
    for cols in (252, 256, 260):
        x = integers(rng, 2, 1 << bits, cols)
        with guarded(x.shape, dtype, cuda, gap=4) as out:
            assert kernels(lm.fwht, placed(x, dtype, cuda), 1, scale=0.5, out=out).startswith(expected)
            assert_exact(out, transform(x, 1) / 2)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((3, 64, 3), 1), ((5, 128, 72), 1), ((4096, 17), 0), ((4096, 40), 0), ((3, 171, 8), 2), ((3, 1 << 15), 1)],
    ids=str,
)
def test_fwht_tile_edges(cuda, rng, shape, axis, dtype):
    x, signs = integers(rng, *shape), rng.choice([-1, 1], shape[axis])
    along = signs.reshape(-1, *[1] * (len(shape) - axis - 1))
    with guarded(shape, dtype, cuda, lead=8, gap=8) as out:
        assert kernels(lm.fwht, placed(x, dtype, cuda), axis, signs=signs, norm="backward", out=out) == "fwht_tiles"
        assert_exact(out, transform(x * along, axis))
        lm.ifwht(placed(x, dtype, cuda, lead=1), axis, signs=signs, norm="forward", out=out)
        assert_exact(out, transform(x, axis) * along)


@pytest.mark.parametrize(
    ("n", "dtype"),
    [*zip((20, 40, 48, 96, 576, 1408, 2304, 9216, 10944, 11008, 18944), itertools.cycle(DTYPES)), (10944, "float32")],
)
def test_fwht_tensor_edges(cuda, rng, n, dtype):
    if cuda.backend.target.capability < 80:
        pytest.skip("this card's tensor cores have no bfloat16")
    base = lm.hadamard(bases.base_order(n), "float64")
    for rows in (2, 66 if n < 1000 else 5):
        x, signs = integers(rng, rows, n, high=(1 << 24) // n if dtype == "float32" else 3), rng.choice([-1, 1], n)
        x[1, 7] = np.inf
        with guarded(x.shape, dtype, cuda, lead=8) as out:
            assert kernels(lm.fwht, placed(x, dtype, cuda), signs=signs, norm="backward", out=out) == "fwht_tensor"
            assert_exact(out, (base @ transform((x * signs).reshape(rows, len(base), -1))).reshape(x.shape))


@pytest.mark.parametrize(("shape", "axis"), [((21, 1 << 19), 1), ((1 << 14, 696), 0)], ids=str)
def test_fwht_in_pieces(cuda, rng, shape, axis):
    x = integers(rng, *shape)
    y = lm.asarray(x, "float16", cuda)
    assert_exact(lm.fwht(y, axis, norm="backward", out=y), transform(x, axis))


def test_more_axes_than_a_kernel_takes(cuda, rng):
    x = integers(rng, *[2] * 11)
    a = lm.asarray(x, device=cuda)
    assert_exact(a.T + a, x.T + x)
    assert_exact(a.T @ a, x.T @ x)
    assert_exact(lm.fwht(a.T, norm="backward"), transform(x.T))


def test_more_than_two_to_the_31_elements(cuda, rng):
    rows, n = (1 << 21) + 3, 1024
    last, w = integers(rng, 3, n, high=1), integers(rng, 8, n, high=1)
    try:
        x, y = lm.zeros((rows, n), "float16", cuda), lm.empty((rows, n), "float16", cuda)
    except lm.OutOfMemoryError:
        pytest.skip("this card does not hold two arrays of 4 GiB")
    x[-3:] = last
    narrow = lm.linear(x, w.astype(np.float16))
    assert_exact(narrow[-3:], last @ w.T)
    assert_exact(lm.linear(w.astype(np.float16), x)[:, -3:], w @ last.T)
    assert_exact(lm.fwht(x, norm="backward", out=y)[-3:], transform(last))
    assert_exact(lm.fwht(x[:, ::-1], norm="backward", out=y)[-3:], transform(last[:, ::-1]))
    assert_exact(lm.matmul(narrow, w.astype(np.float16), out=y)[-3:], last @ w.T @ w)


@pytest.mark.parametrize(
    ("dtype", "width"), [("float16", 64), ("bfloat16", 72), ("float16", 128), ("float32", 64), ("float32", 100)]
)
def test_the_large_tiles_of_attention(rng, dtype, width):
    """There are enough rows to fill the card, and neither they nor the keys fill their last tile."""
    device = open_target("cuda")
    heads = device.backend.target.multiprocessors
    values = [normal(rng, heads, tokens, width, dtype=dtype) for tokens in (131, 197, 197)]
    result = lm.attention(*(lm.asarray(x, dtype, device) for x in values), causal=True)
    assert_attention(result[-2:], *(x[-2:] for x in values), dtype, causal=True)


@pytest.mark.parametrize("transposed", [False, True])
def test_large_half_products_of_odd_sizes_go_through_padded_copies(cuda, rng, transposed):
    a, b, bias = integers(rng, 2, 1025, 1027), integers(rng, 1027, 1029), integers(rng, 1029)
    left, right = (placed(each, "float16", cuda, transposed=transposed) for each in (a, b))
    with guarded((2, 1025, 1029), "float16", cuda) as out, lm.profile() as p:
        lm.linear(left, right.T, placed(bias, "float16", cuda), out=out)
        assert_exact(out, (product(a, b) + bias).astype("float16"))
    assert any(call.kernel.endswith("cublaslt+epilogue") for call in p.calls)
