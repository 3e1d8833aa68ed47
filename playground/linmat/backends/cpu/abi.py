"""The structures of native/cpu/plan.h, filled in from specs."""

from __future__ import annotations

import math
from ctypes import Structure, c_double, c_int8, c_ssize_t
from typing import Any, NamedTuple

from ...core.dtypes import DType, bfloat16, float16, float32, float64
from ...core.formats import MOST_TABLE_BITS, SHIFTS
from ...core.view import Shape, View
from ...plan.specs import ACTIVATIONS, Gemm, Hadamard, Quantize, QuantizedGemm
from .activations import erfc_series

MAX_BATCH_AXES = 6
_MAX_SERIES = 25
_DTYPES = (float32, float16, bfloat16, float64)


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


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Operand(Structure):
    _fields_ = (
        *_fields(c_ssize_t, "slot dtype offset row_step col_step"),
        ("batch_steps", c_ssize_t * MAX_BATCH_AXES),
    )


class _Batch(Structure):
    _fields_ = (*_fields(c_ssize_t, "count axes"), ("shape", c_ssize_t * MAX_BATCH_AXES))


class _Product(Structure):
    _fields_ = (
        *_fields(c_double, "alpha beta"),
        ("series", c_double * _MAX_SERIES),
        *_fields(c_double, "series_shift series_stretch"),
        *_fields(c_ssize_t, "series_terms activation m n k"),
        ("batch", _Batch),
        *_fields(_Operand, "a b c residual out"),
    )


class _Format(Structure):
    _fields_ = (*_fields(c_ssize_t, "bits low_bits group shift has_table"), ("levels", c_int8 * (1 << MOST_TABLE_BITS)))


class _QuantizedProduct(Structure):
    _fields_ = (("product", _Product), ("format", _Format), *_fields(_Operand, "codes high_codes scales a_scales"))


class _Rounding(Structure):
    _fields_ = (*_fields(c_ssize_t, "m k group largest"), *_fields(_Operand, "x codes scales"))


class _Transform(Structure):
    _fields_ = (
        ("scale", c_double),
        *_fields(c_ssize_t, "rows n"),
        ("batch", _Batch),
        *_fields(_Operand, "x before after out"),
    )


def _operand(view: View | None) -> _Operand:
    if view is None:
        return _Operand(-1)
    return _Operand(view.slot, _DTYPES.index(view.dtype), view.offset, *view.strides[-2:], view.strides[:-2])


def _batch(shape: Shape) -> _Batch:
    return _Batch(math.prod(shape[:-2]), len(shape) - 2, shape[:-2])


def product(spec: Gemm, wide: DType) -> Structure:
    series, shift, stretch = erfc_series(wide.itemsize) if spec.activation == "gelu" else ((), 0.0, 0.0)
    activation = (None, *ACTIVATIONS).index(spec.activation)
    sizes = *spec.out.shape[-2:], spec.a.shape[-1]
    operands = map(_operand, (spec.a, spec.b, spec.c, spec.residual, spec.out))
    batch = _batch(spec.out.shape)
    return _Product(spec.alpha, spec.beta, series, shift, stretch, len(series), activation, *sizes, batch, *operands)


def quantized_product(outline: Gemm, spec: QuantizedGemm) -> Structure:
    bits, _, _, levels, shift = spec.format
    format = _Format(bits, spec.format.low_bits, spec.group, SHIFTS.index(shift), levels is not None, levels or ())
    rows = (view and _dense_floats(view) for view in (spec.codes, spec.high_codes, spec.scales))
    return _QuantizedProduct(product(outline, float32), format, *map(_operand, (*rows, spec.x_scales)))


def rounding(spec: Quantize) -> Structure:
    operands = map(_operand, (spec.x, _dense_floats(spec.codes), spec.scales))
    return _Rounding(*spec.x.shape, spec.group, spec.largest, *operands)


def _dense_floats(view: View) -> View:
    """Kernels walk packed rows end to end, so an axis of length 1 needs its dense stride too."""
    return View.dense(float16 if view.dtype is float16 else float32, view.shape, view.slot)._replace(offset=view.offset)


def transform(spec: Hadamard) -> Structure:
    operands = map(_operand, (spec.x, spec.signs_before, spec.signs_after, spec.out))
    return _Transform(spec.scale, *spec.x.shape[-2:], _batch(spec.x.shape), *operands)
