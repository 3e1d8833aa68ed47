"""Chooses the compiled kernel for a product with packed weights."""

from __future__ import annotations

import sys

from ...core.dtypes import float32
from ...core.errors import OutOfMemoryError
from ...core.view import View
from ...plan.specs import Gemm, Quantize, QuantizedGemm
from . import abi

# Up to this many rows of floats, decoding the weights in registers beats unpacking panels of them.
_DOT_ROWS, _DOT_ROWS_AVX2 = 10, 6
# The kernels count a row's bits in a signed word.
_LONGEST_ROW = sys.maxsize // 32


def kernel_for(spec: QuantizedGemm, forced: str | None, variant: str) -> str:
    if spec.x_scales is not None:
        return "quantized_dot"
    if forced in ("dot", "tiled"):
        return f"quantized_{forced}"
    most = _DOT_ROWS_AVX2 if variant == "avx2" else _DOT_ROWS
    return "quantized_dot" if spec.out.shape[0] <= most else "quantized_tiled"


def _require_short(width: int) -> None:
    if width > _LONGEST_ROW:
        raise OutOfMemoryError(
            f"cpu: a quantised row of {width:,} is past the limit of {_LONGEST_ROW:,} that 32-bit indexing sets."
        )


def rounding_of(spec: Quantize) -> bytes:
    _require_short(spec.x.shape[1])
    return abi.rounding(spec)


def plan_of(spec: QuantizedGemm) -> bytes:
    """The product's b has one address for a whole column, since the kernels find their own way along packed rows."""
    x, codes = spec.x, spec.codes
    if spec.x_scales is not None:
        x = x._replace(dtype=float32, shape=(x.shape[0], 4 * x.shape[1]))
    _require_short(x.shape[1])
    columns = View(float32, (x.shape[1], codes.shape[0]), (0, codes.shape[1]), codes.offset, codes.slot)
    bias, residual = (view and _batched(view) for view in (spec.bias, spec.residual))
    product = Gemm(_batched(x), _batched(columns), _batched(spec.out), bias, residual, activation=spec.activation)
    return abi.quantized_product(product, spec)


def _batched(view: View) -> View:
    return view._replace(shape=(1, *view.shape), strides=(0, *view.strides))
