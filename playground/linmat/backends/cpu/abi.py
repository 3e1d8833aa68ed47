"""The structures of native/cpu/plan.h, packed from specs."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from ...core.dtypes import DType, bfloat16, bool_, float16, float32, float64, int32
from ...core.formats import MOST_TABLE_BITS, SHIFTS, BlockFormat
from ...core.special import erfc_series
from ...core.view import Shape, View
from ...plan.specs import ROW_OPS, Attention, Gemm, Hadamard, Quantize, QuantizedGemm, QuantizedLayer, Rope, RowOp
from ...plan.symbols import apply, pack

MAX_BATCH_AXES = 6
ACTIVATIONS = (None, "relu", "gelu", "gelu_tanh", "silu")
"""Those that native/cpu/activation.h has in vector form, in the order of its enum."""

_MAX_SERIES = 25
_DTYPES = (float32, float16, bfloat16, float64, int32, bool_)
_ORDERS = ("natural", "dyadic", "sequency", "zigzag")
_ISIZE = "q" if sys.maxsize > 1 << 32 else "i"

Fields: TypeAlias = Iterator[tuple[str, Any]]


class Sizes(NamedTuple):
    """One variant's tile and block sizes, as native/cpu/tuning.h explains them."""

    lanes: int
    tile_rows: int
    tile_cols: int
    tile_depth: int
    band_rows: int
    block_rows: int
    block_cols: int
    dot_rows: int
    dot_cols: int
    stream_rows: int
    stream_depth: int
    fwht_run: int
    fwht_tile: int


def _integers(*values: int) -> Fields:
    return ((_ISIZE, value) for value in values)


def _doubles(*values: float) -> Fields:
    return (("d", value) for value in values)


def _padded(values: Sequence[Any], length: int) -> list[Any]:
    return [*values, *[0] * (length - len(values))]


def _operands(views: Iterable[View | None]) -> Fields:
    for view in views:
        if view is None:
            yield from _integers(*_padded([-1], 5 + MAX_BATCH_AXES))
        else:
            yield from _integers(view.slot, _DTYPES.index(view.dtype), view.offset, *view.strides[-2:])
            yield from _integers(*_padded(view.strides[:-2], MAX_BATCH_AXES))


def _batch(shape: Shape) -> Fields:
    return _integers(math.prod(shape[:-2]), len(shape) - 2, *_padded(shape[:-2], MAX_BATCH_AXES))


def _product(spec: Gemm, wide: DType) -> Fields:
    series, shift, stretch = erfc_series(wide.itemsize) if spec.activation == "gelu" else ((), 0.0, 0.0)
    yield from _doubles(spec.alpha, spec.beta, *_padded(series, _MAX_SERIES), shift, stretch)
    yield from _integers(len(series), ACTIVATIONS.index(spec.activation), *spec.out.shape[-2:], spec.a.shape[-1])
    yield from _batch(spec.out.shape)
    yield from _operands([spec.a, spec.b, spec.c, spec.residual, spec.out])


def product(spec: Gemm, wide: DType) -> bytes:
    return pack(_product(spec, wide))


def _format(format: BlockFormat, group: int) -> Fields:
    yield from _integers(format.bits, format.low_bits, group, SHIFTS.index(format.shift), format.levels is not None)
    yield from (("b", level) for level in _padded(format.levels or (), 1 << MOST_TABLE_BITS))


def _dense_floats(view: View) -> View:
    """Kernels walk packed rows end to end, so an axis of length 1 needs its dense stride too."""
    return View.dense(float16 if view.dtype is float16 else float32, view.shape, view.slot)._replace(offset=view.offset)


def quantized_product(outline: Gemm, spec: QuantizedGemm) -> bytes:
    rows = (view and _dense_floats(view) for view in (spec.codes, spec.high_codes, spec.scales))
    return pack([*_product(outline, float32), *_format(spec.format, spec.group), *_operands([*rows, spec.x_scales])])


def prologue(spec: QuantizedLayer, out: View) -> bytes:
    first, x, block = spec.prologue, spec.product.x, spec.block or 1
    assert first is not None
    gate, out = (first.gate or x).insert_axis(0), out.insert_axis(0)
    gating = _product(Gemm(gate, gate, out, activation=first.activation if first.gate else None), float32)
    vectors = (view and view.insert_axis(0) for view in (first.norm, spec.factors))
    return pack(
        [*_doubles(apply(math.sqrt, first.eps), block**-0.5), *gating, *_integers(block), *_operands([x, *vectors])]
    )


def rounding(spec: Quantize) -> bytes:
    operands = _operands([spec.x, _dense_floats(spec.codes), spec.scales])
    return pack([*_integers(*spec.x.shape, spec.group, spec.largest), *operands])


def normalization(spec: RowOp) -> bytes:
    sizes = _integers(ROW_OPS.index(spec.op), *spec.x.shape[-2:])
    operands = _operands([spec.x, spec.weight, spec.bias, spec.out])
    return pack([*_doubles(apply(math.sqrt, spec.eps)), *sizes, *_batch(spec.x.shape), *operands])


def transform(spec: Hadamard, streamed: bool) -> bytes:
    operands = _operands([spec.x, spec.signs_before, spec.signs_after, spec.out])
    sizes = _integers(*spec.x.shape[-2:], _ORDERS.index(spec.order), int(streamed))
    return pack([*_doubles(spec.scale), *sizes, *_batch(spec.x.shape), *operands])


def attention(spec: Attention) -> bytes:
    *_, members, queries, value_width = spec.out.shape
    sizes = _integers(int(spec.causal), members, queries, *spec.k.shape[-2:], value_width)
    operands = _operands([spec.q, spec.k, spec.v, spec.mask, spec.length, spec.out])
    return pack([*_doubles(spec.scale), *sizes, *_batch(spec.out.shape), *operands])


def rope(spec: Rope) -> bytes:
    *_, heads, tokens, width = spec.x.shape
    kv_heads, capacity = (0, 0) if spec.keys is None else spec.keys.shape[-3:-1]
    sizes = _integers(int(spec.interleaved), heads, kv_heads, tokens, capacity, width // 2, spec.turns.slot)
    operands = _operands([spec.x, spec.positions, spec.keys, spec.values, spec.out])
    return pack([*sizes, *_batch(spec.x.shape), *operands])
