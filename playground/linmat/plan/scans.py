"""The plan for `cumulative_sum`, and the steps by which a backend scans rows that are too long for its kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..core.dtypes import DType, accumulator
from ..core.errors import ShapeError
from ..core.promotion import Counted, Operand, Signature
from ..core.view import Shape, View, ceil_div, in_memory_order, normalize_axis
from .elementwise import apply
from .reductions import computed_in, converted, result_dtype, stored
from .specs import Reduce, Scan, Scratch, Spec


class CumulativeSum(NamedTuple):
    axis: int | None
    dtype: DType | None = None
    include_initial: bool = False

    @property
    def name(self) -> str:
        return "cumulative_sum"

    @property
    def signature(self) -> Signature:
        return Signature((Operand("x"),), self._result_dtype, exact=True)

    def _result_dtype(self, counted: Counted) -> DType:
        return self.dtype or result_dtype("sum", counted.promoted, counted.default_float)

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        shape = shapes[0] or (1,)
        if self.axis is None and len(shape) > 1:
            raise ShapeError(
                f"{self.name}: x has shape {shape}, so it needs an axis. Pass axis=, or reshape x to (-1,)."
            )
        along = normalize_axis(self.name, self.axis or 0, shape)
        return tuple(n + 1 if axis == along and self.include_initial else n for axis, n in enumerate(shape))

    def specs(self, operands: Sequence[View], out: View, scratch: Scratch) -> Iterator[Spec]:
        x = operands[0] if operands[0].ndim else operands[0].insert_axis(0)
        x, out = x.move_last(self.axis or 0), out.move_last(self.axis or 0)
        if self.include_initial:
            yield apply(None, [0], out.narrow(-1, 0, 1))
            out = out.narrow(-1, 1, x.shape[-1])
        if x.size == 0:
            return
        held = computed_in(self.dtype or x.dtype)
        held = accumulator(held, out.dtype) if held.is_float else held
        with (
            converted(x, self.dtype, scratch) as (first_steps, terms),
            stored(held, out, scratch) as (sums, last_steps),
        ):
            yield from (*first_steps, _merged(Scan(held, terms, sums)), *last_steps)


def views_of(spec: Scan) -> dict[str, View]:
    """The views that are present, by their field's name, `x` first."""
    return {"x": spec.x, "out": spec.out, **({"carry": spec.carry} if spec.carry else {})}


def _merged(spec: Scan) -> Scan:
    views = views_of(spec)
    merged: dict[str, Any] = dict(zip(views, in_memory_order(list(views.values()), keep=1), strict=True))
    return replace(spec, **merged)


def in_stretches(spec: Scan, stretch: int, scratch: Scratch) -> Iterator[Reduce | Scan]:
    """Sums each stretch, scans those sums, and then scans each stretch from the sum of those before it."""
    assert spec.carry is None
    length = spec.x.shape[-1]
    count = ceil_div(length, stretch)
    whole, rest = divmod(length, stretch)

    def stretches(view: View, first: int, number: int, cols: int) -> View:
        part = view.narrow(-1, first * stretch, number * cols)
        step = part.strides[-1]
        return part._replace(shape=(*part.shape[:-1], number, cols), strides=(*part.strides[:-1], step * cols, step))

    model = spec.x.narrow(-1, 0, count)
    with scratch.borrow_like(spec.dtype, model) as totals, scratch.borrow_like(spec.dtype, model) as carries:
        # No carry includes the last stretch, so its total may stay unwritten.
        views = [stretches(spec.x, 0, whole, stretch), totals.narrow(-1, 0, whole).insert_axis(totals.ndim)]
        terms, sums = in_memory_order(views, keep=1)
        yield Reduce("add", spec.dtype, terms, sums)
        yield _merged(Scan(spec.dtype, totals, carries, exclusive=True))
        for first, number, cols in [(0, whole, stretch), (whole, 1, rest)][: 1 + bool(rest)]:
            x, out = (stretches(view, first, number, cols) for view in (spec.x, spec.out))
            carry = carries.narrow(-1, first, number).insert_axis(carries.ndim)
            yield _merged(replace(spec, x=x, out=out, carry=carry))
