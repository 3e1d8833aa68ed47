"""The plan for `top_k`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..core.dtypes import int32
from ..core.errors import ShapeError
from ..core.promotion import Counted, Operand, Signature
from ..core.view import Shape, View, in_memory_order, normalize_axis
from .reductions import require_indexable
from .specs import Scratch, Spec, TopK


class Largest(NamedTuple):
    k: int
    axis: int

    @property
    def name(self) -> str:
        return "top_k"

    @property
    def signature(self) -> Signature:
        return Signature((Operand("x"),), exact=True)

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        shape = shapes[0]
        along = normalize_axis(self.name, self.axis, shape)
        if self.k > shape[along]:
            raise ShapeError(
                f"top_k: k is {self.k} but must be at most {shape[along]}, the length of axis {self.axis} of x, "
                f"which has shape {shape}."
            )
        require_indexable(self.name, shape[along])
        return tuple(self.k if axis == along else n for axis, n in enumerate(shape))

    def further_results(self, shapes: Sequence[Shape], counted: Counted) -> Sequence[View]:
        return [View.dense(int32, self.result_shape(shapes))]

    def specs(self, operands: Sequence[View], out: View, scratch: Scratch) -> Iterator[Spec]:
        views = [view.move_last(self.axis) for view in (operands[0], out, scratch.results[0])]
        yield TopK(*in_memory_order(views, keep=1))
