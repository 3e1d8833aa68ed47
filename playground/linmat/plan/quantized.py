"""The plans of packed weights: the product of a `QuantizedLinear`, and the rows of an `Embedding`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from ..core.dtypes import DType, float32, int32
from ..core.formats import BlockFormat, padded
from ..core.promotion import Counted, Operand, Role, Signature
from ..core.view import Shape, View, ceil_div
from .elementwise import apply, copy
from .gather import Take
from .hadamard import Transform
from .products import Affine
from .specs import Dequantize, Quantize, QuantizedGemm, QuantizedLayer, Scratch, Spec


def largest_code(bits: int) -> int:
    return (1 << (bits - 1)) - 1


def _dtype_of_x(counted: Counted) -> DType:
    return counted.data[0].dtype


def _always_float32(counted: Counted) -> DType:
    return float32


_CODES, _HIGH_CODES = Operand("codes", Role.INDEX), Operand("high codes", Role.INDEX)
_FACTORS = Operand("gains and signs", Role.PARAMETER)


@cache
def _affine_signature(scale_dtype: DType) -> Signature:
    scales, bias = Operand("scales", Role.PARAMETER, scale_dtype), Operand("bias", Role.PARAMETER)
    return Signature((Operand("x"), _CODES, scales, bias, _FACTORS, _HIGH_CODES, Operand("residual")), _dtype_of_x)


class QuantizedAffine(NamedTuple):
    name: str
    weight_shape: Shape
    format: BlockFormat
    activation_bits: int | None
    block: int | None
    """The length of the rotation's blocks, if there is one."""
    activation: str | None
    fits_float16: bool = False
    fast: bool = False
    """`QuantizedLayer` explains these two."""

    @property
    def signature(self) -> Signature:
        return _affine_signature(self.format.scale_dtype)

    def result_shape(self, shapes: Sequence[Any]) -> Shape:
        return Affine(self.name, False, None).result_shape([shapes[0], self.weight_shape, None, shapes[-1]])

    def specs(self, operands: Sequence[Any], out: View, scratch: Scratch) -> Iterator[Spec]:
        x, codes, scales, bias, factors, high_codes, residual = operands
        (n, k), m = self.weight_shape, math.prod(out.shape[:-1])
        with ExitStack() as stack:

            def borrow(shape: Shape) -> View:
                return stack.enter_context(scratch.borrow(float32, shape))

            def as_matrix(view: View) -> View | None:
                """Kernels take two axes and nothing wider than float32."""
                return view.reshape((m, view.shape[-1])) if view.dtype.itemsize <= 4 else None

            matrices: list[Any] = []
            for view in (x, residual and residual.broadcast(out.shape)):
                if view is not None and as_matrix(view) is None:
                    dense = borrow(view.shape)
                    yield copy(view, dense)
                    view = dense
                matrices.append(view and as_matrix(view))
            x, residual = matrices
            direct = as_matrix(out)
            target, group = direct or borrow((m, n)), self.format.group(k)
            bias = bias and bias.broadcast((m, n))
            product = QuantizedGemm(
                x, codes, scales, target, self.format, group, high_codes, None, bias, residual, self.activation
            )
            largest = self.activation_bits and largest_code(self.activation_bits)
            yield QuantizedLayer(product, factors, self.block, largest, self.fast, self.fits_float16)
            if direct is None:
                yield copy(View.dense(float32, out.shape, target.slot), out)


def turn(spec: QuantizedLayer, out: View, scratch: Scratch) -> Iterator[Spec]:
    """out = the layer's input, scaled and rotated."""
    operands: list[Any] = [spec.product.x, spec.factors]
    if spec.block is not None:
        yield from Transform("fwht", -1, "ortho", None, "natural", spec.block, None).specs(operands, out, scratch)
    else:
        yield apply("multiply", operands, out)


def turn_back(weights: View, factors: Any, block: int | None, out: View, scratch: Scratch) -> Iterator[Spec]:
    """out = decoded `weights` in the original basis."""
    if block is not None:
        yield from Transform("ifwht", -1, "ortho", None, "natural", block, None).specs([weights, factors], out, scratch)
    else:
        yield apply("multiply", [weights, factors], out)


def unfused(spec: QuantizedLayer, scratch: Scratch) -> Iterator[Spec]:
    product, (m, k) = spec.product, spec.product.x.shape
    with ExitStack() as stack:
        if spec.block is not None or spec.factors is not None:
            product = replace(product, x=stack.enter_context(scratch.borrow(float32, (m, k))))
            yield from turn(spec, product.x, scratch)
        if spec.largest is not None:
            groups = ceil_div(k, product.group)
            codes = stack.enter_context(scratch.borrow(int32, (m, groups * product.group // 4)))
            scales = stack.enter_context(scratch.borrow(float32, (m, groups)))
            yield Quantize(product.x, codes, scales, product.group, spec.largest)
            product = replace(product, x=codes.narrow(1, 0, padded(k) // 4), x_scales=scales)
        yield product


class QuantizedTake(NamedTuple):
    """weight[ids], in the original basis: gathers the packed rows, decodes them, and undoes the rotation."""

    name: str
    weight_shape: Shape
    format: BlockFormat
    block: int | None
    checked: bool
    """Whether the host has found the ids to be in range."""

    @property
    def signature(self) -> Signature:
        scales = Operand("scales", Role.PARAMETER, self.format.scale_dtype)
        return Signature((_CODES, Operand("ids", Role.INDEX), _HIGH_CODES, scales, _FACTORS), _always_float32)

    def result_shape(self, shapes: Sequence[Any]) -> Shape:
        return (*shapes[1], self.weight_shape[1])

    def specs(self, operands: Sequence[Any], out: View, scratch: Scratch) -> Iterator[Spec]:
        codes, ids, high_codes, scales, factors = operands
        count, width = math.prod(ids.shape), self.weight_shape[1]
        with ExitStack() as stack:
            picked: list[Any] = []
            for table in (codes, scales, high_codes):
                rows = table and stack.enter_context(scratch.borrow(table.dtype, (*ids.shape, table.shape[1])))
                if table is not None:
                    yield from Take(self.name).specs([table, ids], rows, scratch)
                picked.append(rows and rows.reshape((count, table.shape[1])))
            codes, scales, high_codes = picked
            direct = out.reshape((count, width)) if factors is None and out.dtype.itemsize <= 4 else None
            target = direct or stack.enter_context(scratch.borrow(float32, (count, width)))
            yield Dequantize(codes, scales, target, self.format, self.format.group(width), high_codes)
            decoded = View.dense(float32, out.shape, target.slot)
            if self.block is not None or factors is not None:
                yield from turn_back(decoded, factors, self.block, out, scratch)
            elif direct is None:
                yield copy(decoded, out)
