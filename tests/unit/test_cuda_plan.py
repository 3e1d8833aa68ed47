"""The logic of the CUDA backend that needs no card: the mapping onto cuBLAS, and the schedule of the FWHT."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from linmat.backends.cuda import blas_plan, lower_fwht, tuning
from linmat.backends.cuda.blas_plan import BlasCall, alignment, as_matrix
from linmat.core.dtypes import bfloat16, float16, float32
from linmat.core.view import View
from linmat.plan.specs import Gemm, Scratch

from ..conformance.checks import transform


def column_major(memory, view, batch):
    """The matrix that cuBLAS would use, from nothing but the numbers that it is given."""
    stored = as_matrix(view)
    assert stored.ld >= stored.rows
    start = view.offset + batch * view.strides[0]
    matrix = np.lib.stride_tricks.as_strided(memory[start:], (stored.rows, stored.cols), (4, 4 * stored.ld))
    return matrix.T if stored.transposed else matrix


@st.composite
def matrices(draw, slot, rows, cols, shared):
    flipped, gap = draw(st.booleans()), draw(st.integers(0, 2))
    stored = View.dense(float32, (2, cols, rows + gap) if flipped else (2, rows, cols + gap), slot)
    view = (stored.swap_last() if flipped else stored).narrow(1, 0, rows).narrow(2, 0, cols)
    view = view._replace(offset=draw(st.integers(0, 3)))
    return view.narrow(0, 0, 1).broadcast(view.shape) if shared and draw(st.booleans()) else view


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.data(), *[st.integers(1, 4)] * 3)
def test_row_major_products_become_one_column_major_call(data, m, k, n):
    a, b, out = (data.draw(matrices(i, *shape, i < 2)) for i, shape in enumerate([(m, k), (k, n), (m, n)]))
    memory = np.random.default_rng(0).integers(-9, 9, (3, 64)).astype(np.float32)
    expected = a.over(memory[0]) @ b.over(memory[1])
    (call,) = blas_plan.steps(Gemm(a, b, out), Scratch(3))
    assert not as_matrix(call.views[3]).transposed
    for batch in range(2):
        left, right, _, result = (column_major(memory[view.slot], view, batch) for view in call.views[:4])
        result[...] = left @ right
    np.testing.assert_array_equal(out.over(memory[2]), expected)


def names(a=float16, out=float16, bias=None, **options):
    spec = Gemm(
        View.dense(a, (1, 8, 8), 0), View.dense(float16, (1, 8, 8), 1), View.dense(out, (1, 8, 8), 2), **options
    )
    steps = list(blas_plan.steps(spec, Scratch(5)))
    return [f"{step.name}+bias" if isinstance(step, BlasCall) and step.bias else step.name for step in steps]


def test_what_is_fused():
    bias, whole = View(float16, (1, 8, 8), (0, 0, 1), 0, 3), View.dense(float16, (1, 8, 8), 4)
    assert names(out=float32) == names(c=whole, beta=3.0) == names(residual=whole) == ["cublaslt"]
    assert names(c=bias, residual=whole) == names(c=bias, activation="relu") == ["cublaslt+bias"]
    assert names(activation="gelu_tanh", allow_tf32=True) == ["cublaslt"]
    for options in (
        {"activation": "gelu"},
        {"activation": "gelu_tanh"},
        {"activation": "relu", "residual": whole},
        {"c": bias._replace(offset=1)},
        {"c": bias, "out": float32},
        {"out": bfloat16},
        {"alpha": 0.0},
    ):
        assert names(**options) == ["cublaslt", "epilogue"]
    assert names(a=float32, out=float32) == ["elementwise", "cublaslt"]


def test_repeated_rows_and_columns_are_multiplied_once():
    a, b = View(float32, (1, 500, 8), (0, 0, 1), 0, 0), View(float32, (1, 8, 600), (0, 1, 0), 0, 1)
    scratch = Scratch(3)
    call, epilogue = blas_plan.steps(Gemm(a, b, View.dense(float32, (1, 500, 600), 2)), scratch)
    assert (call.spec.a.shape, call.spec.b.shape, scratch.slots) == ((1, 1, 8), (1, 8, 1), [4])
    sums = epilogue.views[2]
    assert (sums.size, sums.bounds()) == (500 * 600, (0, 1))


def test_alignment_counts_offsets_lines_and_batches():
    view = View.dense(float16, (2, 4, 128))
    assert alignment(view) == 256
    assert alignment(view._replace(offset=1)) == 2
    assert alignment(view._replace(strides=(1024, 132, 1))) == 8
    assert alignment(view._replace(strides=(520, 128, 1))) == 16


@pytest.mark.parametrize(("x", "out"), list(itertools.product((float32, float16), repeat=2)))
@pytest.mark.parametrize("bits", range(lower_fwht.MAX_ROW_BITS + 1))
def test_every_schedule_is_the_transform(bits, x, out):
    variant = tuning.fwht(bits, x)
    tile_bits = max(variant.tile_bits, bits)
    plan = lower_fwht.schedule(range(bits), tile_bits, variant, x, out)
    done = list(range(min(bits, 2)))
    done += [2 + plan.layouts[0][variant.register_bits + lane] for lane in range(5) if plan.shuffles >> lane & 1]
    for layout, mask in zip(plan.layouts, plan.butterflies, strict=True):
        assert sorted(layout) == list(range(tile_bits - 2))
        assert mask < 1 << variant.register_bits
        done += [2 + bit for place, bit in enumerate(layout) if mask >> place & 1]
    values = np.random.default_rng(0).integers(-3, 4, 1 << tile_bits).astype(np.float64)
    expected = transform(values.reshape(-1, 1 << bits)).ravel()
    for bit in done:
        values = transform(values.reshape(-1, 2, 1 << bit), 1).ravel()
    np.testing.assert_array_equal(values, expected)


def test_a_large_half_product_of_odd_widths_is_padded_for_cublaslt():
    a, b, out = (
        View.dense(float16, (1, *shape), slot) for slot, shape in enumerate([(999, 2051), (2051, 1101), (999, 1101)])
    )
    (call,) = (step for step in blas_plan.steps(Gemm(a, b, out), Scratch(3)) if isinstance(step, BlasCall))
    assert [view.shape[1:] for view in (call.spec.a, call.spec.b, call.spec.out)] == [
        (999, 2056),
        (2056, 1104),
        (999, 1104),
    ]
