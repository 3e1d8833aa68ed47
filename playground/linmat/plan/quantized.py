"""The plan of a `QuantizedLinear`'s call: rotate, round the activations, and multiply by packed codes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from ..core.dtypes import DType, float32, int32
from ..core.promotion import Counted, Operand, Role, Signature
from ..core.view import Shape, View, ceil_div
from .elementwise import copy
from .hadamard import Transform
from .products import Affine
from .specs import UNIT, Quantize, QuantizedGemm, Scratch, Spec


def largest_code(bits: int) -> int:
    return (1 << (bits - 1)) - 1


def _dtype_of_x(counted: Counted) -> DType:
    return counted.data[0].dtype


_SIGNATURE = Signature(
    (
        Operand("x"),
        Operand("codes", Role.INDEX),
        Operand("scales", Role.PARAMETER),
        Operand("bias", Role.PARAMETER),
        Operand("signs", Role.MASK),
        Operand("residual"),
    ),
    _dtype_of_x,
)


class QuantizedAffine(NamedTuple):
    name: str
    weight_shape: Shape
    bits: int
    group_size: int | None
    activation_bits: int | None
    block: int | None
    """The length of the rotation's blocks, if there is one."""
    activation: str | None

    @property
    def signature(self) -> Signature:
        return _SIGNATURE

    def result_shape(self, shapes: Sequence[Any]) -> Shape:
        return Affine(self.name, False, None).result_shape([shapes[0], self.weight_shape, None, shapes[-1]])

    def specs(self, operands: Sequence[Any], out: View, scratch: Scratch) -> Iterator[Spec]:
        x, codes, scales, bias, signs, residual = operands
        (n, k), m = self.weight_shape, math.prod(out.shape[:-1])
        padded = ceil_div(k, UNIT) * UNIT
        group = self.group_size or padded
        with ExitStack() as stack:

            def borrow(shape: Shape, ids: bool = False) -> View:
                return stack.enter_context(scratch.borrow(int32 if ids else float32, shape))

            def as_matrix(view: View) -> View | None:
                """Kernels take two axes and nothing wider than float32."""
                return view.reshape((m, view.shape[-1])) if view.dtype.itemsize <= 4 else None

            if self.block is not None:
                rotated = borrow(x.shape)
                rotation = Transform("fwht", -1, "ortho", None, "natural", self.block, None)
                yield from rotation.specs([x, signs], rotated, scratch)
                x = rotated
            matrices: list[Any] = []
            for view in (x, residual and residual.broadcast(out.shape)):
                if view is not None and as_matrix(view) is None:
                    dense = borrow(view.shape)
                    yield copy(view, dense)
                    view = dense
                matrices.append(view and as_matrix(view))
            (x, residual), x_scales = matrices, None

            if self.activation_bits is not None:
                x_codes, x_scales = borrow((m, padded // 4), ids=True), borrow((m, ceil_div(k, group)))
                yield Quantize(x, x_codes, x_scales, group, largest_code(self.activation_bits))
                x = x_codes
            direct = as_matrix(out)
            target = direct or borrow((m, n))
            bias = bias and bias.broadcast((m, n))
            yield QuantizedGemm(x, codes, scales, target, self.bits, group, x_scales, bias, residual, self.activation)
            if direct is None:
                yield copy(View.dense(float32, out.shape, target.slot), out)
