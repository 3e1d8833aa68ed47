"""Every CPU kernel, on every instruction set that runs here, one below, at and one above its edges."""

import itertools
import re
from contextlib import contextmanager

import numpy as np
import pytest

import linmat as lm
from linmat.backends.cpu import blocks, library
from linmat.backends.cpu.abi import Sizes
from linmat.core.dtypes import as_dtype
from linmat.engine import plan_cache

from .checks import (
    ACTIVATIONS,
    HALVES,
    assert_exact,
    assert_product,
    guarded,
    integers,
    normal,
    placed,
    product,
    rounded,
    transform,
)
from .targets import CPUS, SELECTED, open_target

WIDE = ("float32", "float64")
PRODUCT_KERNELS = ("dot", "sweep", "tiled")


@pytest.fixture(params=[name for name in CPUS if name in SELECTED])
def cpu(request):
    return open_target(request.param)


def sizes(cpu, dtype="float32"):
    if cpu.backend.target is None:
        # The NumPy path has one edge: the elements that it transforms at a time.
        return Sizes(*[4] * (len(Sizes._fields) - 2), fwht_run=1 << 12, fwht_tile=blocks.BLOCK)
    return cpu.backend.target.kernels.sizes(as_dtype("float64" if dtype == "float64" else "float32"))


@contextmanager
def forced(cpu, kernel):
    """Has the block use `kernel`, and checks that it did."""
    usual = cpu.backend.target
    cpu.backend.target = usual and usual._replace(forced=kernel)
    plan_cache.clear()
    try:
        with lm.profile() as p:
            yield
    finally:
        cpu.backend.target = usual
        plan_cache.clear()
    (used,) = {call.kernel.partition("+")[0] for call in p.calls}
    variant, *_, last = re.split("[_/]", used)
    assert (variant, last) == (usual.kernels.name, kernel) if usual else variant == "numpy"


def around(*edges):
    return sorted({edge + step for edge in edges for step in (-1, 0, 1)} - {0})


def check_product(cpu, rng, kernel, shape, dtype, *, trans_a=False, trans_b=None, batch=(2,)):
    m, k, n = shape
    a, b, c = integers(rng, *batch, m, k), integers(rng, *batch, k, n), integers(rng, m, n)
    left = placed(a, dtype, cpu, transposed=trans_a, lead=1)
    right = placed(b, dtype, cpu, transposed=kernel == "dot" if trans_b is None else trans_b, lead=1)
    added = placed(c, dtype, cpu)
    with guarded((*batch, m, n), dtype, cpu, lead=3, gap=2) as out:
        with forced(cpu, kernel):
            lm.gemm(left, right, added, alpha=0.5, beta=2, out=out)
        assert_exact(out, 0.5 * product(a, b) + 2 * c)


def test_the_default_is_the_best_that_runs_here():
    best = [*library.variants().values()][-1]
    assert f"{best.title} kernels" in open_target("cpu").description


@pytest.mark.parametrize("dtype", WIDE)
def test_tile_edges(cpu, rng, dtype):
    s = sizes(cpu, dtype)
    for m, n in itertools.product(range(1, s.tile_rows + 2), around(s.lanes, s.tile_cols)):
        check_product(cpu, rng, "tiled", (m, s.lanes + 1, n), dtype)


@pytest.mark.parametrize("dtype", [*WIDE, *HALVES])
def test_tile_depths_in_every_layout(cpu, rng, dtype):
    s = sizes(cpu, dtype)
    for k, trans_a, trans_b in itertools.product(around(s.lanes, s.tile_depth), (False, True), (False, True)):
        shape = s.tile_rows + 1, k, s.tile_cols + 1
        check_product(cpu, rng, "tiled", shape, dtype, trans_a=trans_a, trans_b=trans_b)


@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("trans_b", [False, True])
def test_band_and_block_edges(cpu, rng, dtype, trans_b):
    s = sizes(cpu, dtype)
    shapes = [(m, s.tile_depth + 1, s.tile_cols + 1) for m in around(s.band_rows, s.block_rows)]
    for shape in [*shapes, *((s.tile_rows + 1, s.tile_depth + 1, n) for n in around(s.block_cols))]:
        check_product(cpu, rng, "tiled", shape, dtype, trans_b=trans_b, batch=())


@pytest.mark.parametrize("kernel", ["dot", "sweep"])
@pytest.mark.parametrize("dtype", [*WIDE, *HALVES])
def test_stream_edges(cpu, rng, kernel, dtype):
    s = sizes(cpu, dtype)
    shapes = [(m, s.lanes + 9, s.lanes + 1) for m in range(1, s.stream_rows + 2)]
    for m in (1, s.dot_rows + 1):
        shapes += [(m, k, 3) for k in around(s.lanes, 8, s.tile_depth, s.stream_depth)]
        shapes += [(m, 9, n) for n in (*around(s.dot_cols, 8, s.lanes, 384), 4097)]
    for shape in shapes:
        check_product(cpu, rng, kernel, shape, dtype, trans_a=shape[2] % 2 == 0)


@pytest.mark.parametrize("dtype", [*WIDE, *HALVES])
def test_packed_weight_edges(cpu, rng, dtype):
    s = sizes(cpu, dtype)
    for k, n in [*itertools.product(around(s.tile_depth), around(s.tile_cols)), (s.tile_depth + 3, s.block_cols + 1)]:
        w, b = integers(rng, n, k), integers(rng, n)
        layer = lm.Linear.from_weights(w, b, dtype=dtype, device=cpu)
        for m in (1, s.tile_rows // 2 + 1, 2 * s.tile_rows + 1):
            x = integers(rng, m, k)
            given = placed(x, dtype, cpu)
            with guarded((m, n), dtype, cpu, gap=1) as out:
                with forced(cpu, "packed"):
                    layer(given, out=out)
                assert_exact(out, product(x, w.T) + b)


def test_a_layer_packs_once_and_new_weights_anew(cpu, rng):
    x, w = integers(rng, 12, 96), integers(rng, 80, 96)
    layer = lm.Linear.from_weights(w, device=cpu)
    for weight in (w, -w):
        layer.weight = weight
        panels = layer._weight.on(cpu)._storage.buffer.derived
        assert_exact(layer(x), x @ weight.T)
        first = [id(packed) for packed in panels.values()]
        assert_exact(layer(x[:5]), x[:5] @ weight.T)
        assert len(first) == (cpu.backend.target is not None)
        assert [id(packed) for packed in panels.values()] == first


@pytest.mark.parametrize("kernel", [*PRODUCT_KERNELS, "blas"])
@pytest.mark.parametrize(("dtype", "out_dtype"), [("float32", "float32"), ("float32", "float16"), ("float64",) * 2])
def test_epilogue_on_every_kernel(cpu, rng, kernel, dtype, out_dtype):
    x, w, b, r = integers(rng, 19, 21), integers(rng, 1030, 21), integers(rng, 1030), integers(rng, 19, 1030)
    operands = placed(x, dtype, cpu), placed(w, dtype, cpu, transposed=kernel == "sweep"), placed(b, dtype, cpu)
    residual = placed(r, "float32", cpu, transposed=True)
    for gap in (0, 1):
        with guarded(r.shape, out_dtype, cpu, gap=gap) as out:
            with forced(cpu, kernel):
                lm.linear(*operands, activation="relu", residual=residual, out=out, out_dtype=out_dtype)
            assert_exact(out, np.maximum(product(x, w.T) + b, 0) + r)


@pytest.mark.parametrize("kernel", [*PRODUCT_KERNELS, "blas"])
@pytest.mark.parametrize("dtype", WIDE)
def test_random_products_are_accurate_and_repeat_bit_for_bit(cpu, rng, kernel, dtype):
    a, b = normal(rng, 7, 1500, dtype=dtype), normal(rng, 1500, 210, dtype=dtype)
    operands = placed(a, dtype, cpu), placed(b, dtype, cpu, transposed=kernel == "dot")
    with forced(cpu, kernel):
        results = [lm.matmul(*operands) for _ in range(4)]
    assert_product(results[0], a, b)
    assert len({y.numpy().tobytes() for y in results}) == 1


@pytest.mark.parametrize("kernel", PRODUCT_KERNELS)
def test_padding_makes_no_nan_of_infinity(cpu, rng, kernel):
    a, b = np.abs(integers(rng, 5, 19)) + 1, np.abs(integers(rng, 19, 21)) + 1
    a[-1, -1], b[-1, 0], b[0, -1] = np.inf, -np.inf, np.nan
    operands = placed(a, "float32", cpu), placed(b, "float32", cpu, transposed=kernel == "dot")
    with forced(cpu, kernel):
        y = lm.matmul(*operands)
    with np.errstate(invalid="ignore"):
        assert_exact(y, (a[:, :, None] * b).sum(1))


@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name])
@pytest.mark.parametrize("dtype", WIDE)
def test_activations_of_nan_and_infinity(cpu, activation, dtype):
    x = np.array([np.nan, np.inf, -np.inf, 0])
    y = lm.linear(x.astype(dtype)[:, None], np.ones((1, 1), dtype), activation=activation, device=cpu)
    with np.errstate(invalid="ignore"):
        assert_exact(y[:, 0], ACTIVATIONS[activation](x))


@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_value_widens_exactly_and_every_tie_rounds_to_even(cpu, dtype):
    bits = np.arange(1 << 16, dtype=np.uint32)
    with np.errstate(invalid="ignore", over="ignore"):
        values = bits.astype(np.uint16).view(np.float16) if dtype == "float16" else (bits << 16).view(np.float32)
        values = values.astype(np.float32)
        values[np.isnan(values)] = np.nan
        # A transform of length 1 is a plain conversion.
        assert_exact(lm.fwht(lm.asarray(values, dtype, cpu), block=1, out_dtype="float32"), values)
        normals = values[(np.abs(values) >= 2.0**-126) | (dtype == "float16")]
        ties = np.append(normals[:-1] / 2 + normals[1:] / 2, np.float32([65520, 1e-30, 3.4e38]))
        near = np.concatenate([np.nextafter(ties, np.float32(-np.inf)), ties, np.nextafter(ties, np.float32(np.inf))])
        expected = rounded(near, dtype).astype(np.float32)
    np.testing.assert_array_equal(lm.fwht(lm.asarray(near, device=cpu), block=1, out_dtype=dtype).numpy(), expected)


def check_transform(cpu, rng, kernel, shape, dtype, *, signed=False, gap=0):
    axis = -2 if kernel == "columns" else -1
    x, signs = integers(rng, *shape), rng.choice([-1, 1], shape[axis]) if signed else None
    weights = np.expand_dims(signs, tuple(range(1, -axis))) if signed else 1
    given = placed(x, dtype, cpu, lead=1)
    with guarded(shape, dtype, cpu, lead=1, gap=gap) as out:
        with forced(cpu, kernel):
            lm.fwht(given, axis, scale=0.5, signs=signs, out=out)
        assert_exact(out, 0.5 * transform(x * weights, axis))
        out[...] = given
        with forced(cpu, kernel):
            lm.ifwht(out, axis, norm="forward", signs=signs, out=out)
        assert_exact(out, transform(x, axis) * weights)


@pytest.mark.parametrize("dtype", [*WIDE, *HALVES])
def test_fwht_of_rows_within_a_run(cpu, rng, dtype):
    run = sizes(cpu, dtype).fwht_run
    for n in (1 << bits for bits in range(run.bit_length())):
        for rows in around(run // n):
            check_transform(cpu, rng, "rows", (rows, n), dtype)
        check_transform(cpu, rng, "rows", (2, 5, n), dtype, gap=1)
        check_transform(cpu, rng, "rows", (5, n), dtype, signed=True)


@pytest.mark.parametrize("dtype", [*WIDE, "float16"])
@pytest.mark.parametrize("signed", [False, True])
def test_fwht_of_rows_up_to_a_tile_and_beyond(cpu, rng, dtype, signed):
    s = sizes(cpu, dtype)
    for bits in range(s.fwht_run.bit_length(), s.fwht_tile.bit_length() + 1):
        check_transform(cpu, rng, "rows", (2, 1 << bits), dtype, signed=signed)


@pytest.mark.parametrize("dtype", [*WIDE, "bfloat16"])
def test_fwht_of_columns(cpu, rng, dtype):
    s = sizes(cpu, dtype)
    shapes = [(2, n, cols) for n in (2, 8, 32) for cols in around(s.lanes, 2 * s.lanes) if cols > 1]
    shapes += [(4, cols) for cols in around(1024)] + [(1 << bits, 65) for bits in range(6, 13)]
    for i, shape in enumerate(shapes):
        check_transform(cpu, rng, "columns", shape, dtype, signed=i % 2, gap=i % 3)


@pytest.mark.parametrize(
    "shape", [(9000, 3, 3), (3, 9000, 3), (2000, 40, 3), (2000, 8, 8), (1, 70000, 1), (130, 130, 130)], ids=str
)
@pytest.mark.parametrize("transposed", [False, True])
def test_thin_and_large_layers_on_the_usual_route(cpu, rng, shape, transposed):
    m, k, n = shape
    x, w, b = integers(rng, m, k), integers(rng, n, k), integers(rng, n)
    expected = np.maximum(product(x, w.T) + b, 0)
    assert_exact(lm.linear(x, placed(w, "float32", cpu, transposed=transposed), b, activation="relu"), expected)
    layer = lm.Linear.from_weights(w, b, activation="relu", device=cpu)
    with guarded((n, m) if transposed else (m, n), "float32", cpu) as out:
        assert_exact(layer(x, out=out.T if transposed else out), expected)


def test_what_the_kernels_cannot_take_goes_to_numpy(cpu, rng):
    x = integers(rng, *[3] * 8, 2, 2)
    many_axes = (slice(None, None, 2),) * 8
    a = lm.asarray(x, device=cpu)[many_axes]
    half = lm.asarray(x, "float16", cpu)[many_axes]
    with lm.profile() as p:
        results = a @ a, lm.fwht(a, norm="backward"), lm.fwht(half[(0,) * 8], norm="backward", out_dtype="float64")
    assert [call.kernel for call in p.calls] == ["numpy_gemm", "numpy_hadamard", "numpy_hadamard"]
    x = x[many_axes]
    for y, expected in zip(results, (x @ x, transform(x), transform(x[(0,) * 8])), strict=True):
        assert_exact(y, expected)


@pytest.mark.parametrize("lead", [0, 5])
def test_fwht_written_past_the_cache(cpu, rng, monkeypatch, lead):
    monkeypatch.setattr("linmat.backends.cpu.lower._STREAMED_BYTES", 0)
    for shape in ((2, 8), (35, 256)):
        x = integers(rng, *shape)
        with guarded(shape, "float32", cpu, lead=lead) as out:
            assert_exact(lm.fwht(x, scale=0.25, out=out), transform(x) / 4)
