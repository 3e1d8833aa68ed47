"""Plans for `softmax`, `layer_norm` and `rms_norm`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..core.errors import ShapeError
from ..core.promotion import Operand, Signature
from ..core.view import Shape, View, in_memory_order, normalize_axis
from .specs import RowOp, Scratch, Spec


class Normalize(NamedTuple):
    """One of the `RowOp` operations, by `name`, along `axis`."""

    name: str
    axis: int
    eps: float = 0.0

    @property
    def signature(self) -> Signature:
        return Signature((Operand("x"), Operand("weight"), Operand("bias")))

    def result_shape(self, shapes: Sequence[Any]) -> Shape:
        x: Shape = shapes[0]
        length = x[normalize_axis(self.name, self.axis, x)]
        for name, shape in zip(("weight", "bias"), shapes[1:], strict=True):
            if shape not in (None, (length,)):
                raise ShapeError(
                    f"{self.name}: {name} has shape {shape} but must be ({length},), to match axis {self.axis} of x, "
                    f"which has shape {x}."
                )
        return x

    def specs(self, operands: Sequence[Any], out: View, scratch: Scratch) -> Iterator[Spec]:
        out, x = in_memory_order([out.move_last(self.axis), operands[0].move_last(self.axis)], keep=1)
        weight, bias = (vector and vector.broadcast(x.shape) for vector in operands[1:])
        yield RowOp(self.name, x, out, weight, bias, self.eps)


def views_of(spec: RowOp) -> dict[str, View]:
    """The views that are present, by their field's name, the output first."""
    views = {"out": spec.out, "x": spec.x, "weight": spec.weight, "bias": spec.bias}
    return {name: view for name, view in views.items() if view is not None}
