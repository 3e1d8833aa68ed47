"""The plan for a layer that gates and normalises its input: the mirror of a product's epilogue."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from ..core.dtypes import accumulator
from ..core.errors import ShapeError
from ..core.promotion import Operand, Role, Signature
from ..core.view import Shape, View
from .elementwise import Expression
from .products import Affine
from .quantized import QuantizedAffine
from .rows import Normalize
from .specs import Prologue, QuantizedLayer, Scratch, Spec

# A layer's kernels rely on eps to keep a row of zeros from 0 / 0, and a GPU may take a smaller one for 0.
_LEAST_JOINED_EPS = 2.0**-126


class WithPrologue(NamedTuple):
    """`layer`, with the two further operands of a `Prologue`."""

    layer: Affine | QuantizedAffine
    eps: float
    activation: str

    @property
    def name(self) -> str:
        return self.layer.name

    @property
    def signature(self) -> Signature:
        own = self.layer.signature
        return own._replace(operands=(*own.operands, Operand("norm", Role.PARAMETER), Operand("gate")))

    def result_shape(self, shapes: Sequence[Any]) -> Shape:
        x, *_, norm, gate = shapes
        result = self.layer.result_shape(shapes[:-2])
        if norm not in (None, x[-1:]):
            raise ShapeError(f"{self.name}: norm has shape {norm} but x, which has shape {x}, needs {x[-1:]}.")
        if gate not in (None, x):
            raise ShapeError(f"{self.name}: gate has shape {gate} but must have that of x, {x}.")
        return result

    def specs(self, operands: Sequence[Any], out: View, scratch: Scratch) -> Iterator[Spec]:
        x, *others, norm, gate = operands
        prologue = Prologue(norm, self.eps, gate, self.activation)
        as_matrix = math.prod(x.shape[:-1]), x.shape[-1]
        joins = (norm is None or self.eps >= _LEAST_JOINED_EPS) and all(
            view.dtype.itemsize <= 4 and (view is norm or view.reshape(as_matrix)) for view in (x, norm, gate) if view
        )
        if joins and isinstance(self.layer, QuantizedAffine):
            prologue = replace(prologue, gate=gate and gate.reshape(as_matrix))
            for spec in self.layer.specs(operands[:-2], out, scratch):
                yield replace(spec, prologue=prologue) if isinstance(spec, QuantizedLayer) else spec
            return
        with scratch.borrow(x.dtype if x.dtype is out.dtype else accumulator(x.dtype, out.dtype), x.shape) as prepared:
            if x.size:
                yield from _steps(prologue, x, prepared, scratch)
            yield from self.layer.specs([prepared, *others], out, scratch)


def _steps(prologue: Prologue, x: View, out: View, scratch: Scratch) -> Iterator[Spec]:
    with ExitStack() as stack:
        if prologue.gate is not None:
            gated = stack.enter_context(scratch.borrow(accumulator(out.dtype), x.shape)) if prologue.norm else out
            gating = Expression("gate", 2, ((prologue.activation, (1,)), ("multiply", (0, 2))))
            yield gating.spec([x, prologue.gate], gated)
            x = gated
        if prologue.norm is not None:
            yield from Normalize("rms_norm", -1, prologue.eps).specs([x, prologue.norm, None], out, scratch)


def rest(spec: QuantizedLayer, prepared: View) -> QuantizedLayer:
    """What is left of the layer once a kernel has done its prologue, its factors and its rotation."""
    return replace(spec, product=replace(spec.product, x=prepared), prologue=None, factors=None, block=None)


def apart(spec: QuantizedLayer, scratch: Scratch) -> Iterator[Spec]:
    """The layer's prologue as steps of its own, and then the rest of the layer."""
    assert spec.prologue is not None
    x, out = spec.product.x, spec.product.out
    with scratch.borrow(x.dtype if x.dtype is out.dtype else accumulator(x.dtype), x.shape) as prepared:
        yield from _steps(spec.prologue, x, prepared, scratch)
        yield replace(spec, product=replace(spec.product, x=prepared), prologue=None)
