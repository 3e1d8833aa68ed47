"""The plan of `concat` and `stack`: one copy for each part."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..core.errors import ShapeError
from ..core.promotion import Operand, Signature
from ..core.view import Shape, View, normalize_axis
from .elementwise import copy
from .specs import Scratch, Spec


class Join(NamedTuple):
    name: str
    parts: int
    axis: int | None
    """None lays all the elements end to end."""
    new_axis: bool

    @property
    def signature(self) -> Signature:
        return Signature(tuple(Operand(f"arrays[{i}]") for i in range(self.parts)), exact=True)

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        if self.axis is None:
            return (sum(math.prod(shape) for shape in shapes),)
        first = shapes[0]
        axis = self._axis(first)
        before = first[:axis]
        rest = axis if self.new_axis else axis + 1
        for i, shape in enumerate(shapes):
            if len(shape) != len(first) or shape[:axis] != before or shape[rest:] != first[rest:]:
                needed = "be the same" if self.new_axis else f"differ only along axis {axis}"
                raise ShapeError(
                    f"{self.name}: arrays[0] has shape {first} and arrays[{i}] {shape}, but they must {needed}."
                )
        length = self.parts if self.new_axis else sum(shape[axis] for shape in shapes)
        return (*before, length, *first[rest:])

    def _axis(self, shape: Shape) -> int:
        assert self.axis is not None
        if self.new_axis:
            return new_axes(self.name, [self.axis], shape)[0]
        return normalize_axis(self.name, self.axis, shape)

    def specs(self, operands: Sequence[View], out: View, scratch: Scratch) -> Iterator[Spec]:
        axis = 0 if self.axis is None else self._axis(operands[0].shape)
        start = 0
        for operand in operands:
            part = operand.insert_axis(axis) if self.new_axis else operand
            length = part.size if self.axis is None else part.shape[axis]
            if part.size:
                stretch = out.narrow(axis, start, length)
                target = stretch.reshape(part.shape) if self.axis is None else stretch
                assert target is not None
                yield copy(part, target)
            start += length


def new_axes(name: str, axes: Sequence[int], shape: Shape) -> list[int]:
    """The places of axes that are added to `shape`. They count in the result."""
    rank = len(shape) + len(axes)
    for axis in axes:
        if not -rank <= axis < rank:
            raise ShapeError(f"{name}: axis {axis} is out of range for a result of {rank} axes, from shape {shape}.")
    return [axis % rank for axis in axes]
