"""Plans for copies, casts and arithmetic."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..core.errors import ShapeError
from ..core.view import Shape, View, broadcast_shapes, in_memory_order
from .specs import Elementwise, Scratch, Spec


def elementwise(op: str, inputs: Sequence[View | float], out: View) -> Elementwise:
    """The spec with its inputs broadcast to `out`, in as few axes as their strides allow."""
    views = iter(in_memory_order([out, *(x.broadcast(out.shape) for x in inputs if isinstance(x, View))]))
    merged_out = next(views)
    return Elementwise(op, tuple(next(views) if isinstance(x, View) else x for x in inputs), merged_out)


def copy(source: View, out: View) -> Elementwise:
    return elementwise("copy", [source], out)


class Arithmetic(NamedTuple):
    """One of the `Elementwise` operations. `constant` stands in for an operand that is None."""

    name: str
    constant: str | None = None
    """In `float.hex` form, which keeps -0.0 apart from 0.0 and makes NaN equal to itself in a cache key."""
    shape: Shape = ()
    """A shape that the result is at least broadcast to."""

    @property
    def operand_names(self) -> tuple[str, ...]:
        return "the operand", "the right operand"

    def result_shape(self, shapes: Sequence[Shape | None]) -> Shape:
        given = [shape for shape in shapes if shape is not None]
        result = broadcast_shapes(self.shape, *given)
        if result is None:
            raise ShapeError(f"{self.name}: shapes {' and '.join(map(str, given))} do not broadcast together.")
        return result

    def specs(self, operands: Sequence[View | None], out: View, scratch: Scratch) -> Iterator[Spec]:
        yield elementwise(self.name, [float.fromhex(self.constant or "0") if x is None else x for x in operands], out)
