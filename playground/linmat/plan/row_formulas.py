"""How the backends share out a `RowFormula`, and what they do with one that is too much for a single kernel."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from ..core.dtypes import accumulator, int32
from ..core.view import View, ceil_div, in_memory_order
from .elementwise import elementwise
from .formulas import Formula, Step, needed, part_of
from .specs import Elementwise, RowFormula, Scratch

# With fewer rows than this, a GPU is kept busier by cutting them into short stretches.
_MANY_ROWS = 64
_LONGEST_ROW, _LONGEST_OF_FEW_ROWS = 1 << 15, 1 << 13
_ELEMENTS_PER_LANE = 16


def row_formula(
    formula: Formula, totals: Sequence[int], inputs: Sequence[View | float], outs: Sequence[View], length: int
) -> RowFormula:
    """The spec with all views broadcast to rows of this length, in as few leading axes as their strides allow."""
    shape = (*outs[0].shape[:-1], length)
    views = [view.broadcast(shape) for view in (*outs, *inputs) if isinstance(view, View)]
    merged = in_memory_order(views, keep=1)
    arrays = iter(merged[len(outs) :])
    placed = tuple(next(arrays) if isinstance(x, View) else x for x in inputs)
    return RowFormula(formula, tuple(totals), placed, tuple(merged[: len(outs)]))


def passes_of(spec: RowFormula) -> dict[int, int]:
    """For each total, the first pass over the row in which its terms can be computed."""
    passes: dict[int, int] = {}
    count, steps = len(spec.inputs), spec.formula.steps
    for total in spec.totals:
        before = needed(steps, count, steps[total - count].arguments, passes)
        passes[total] = max((passes[value] + 1 for value in before if value in passes), default=0)
    return passes


def longest_row(spec: RowFormula) -> int:
    """That one workgroup of a GPU should take."""
    return _LONGEST_ROW if math.prod(spec.outs[0].shape[:-1]) >= _MANY_ROWS else _LONGEST_OF_FEW_ROWS


def lanes_for(length: int, most: int) -> int:
    """How many threads share a row. It is a power of four, so that a growing row needs few kernels."""
    lanes = 1
    while lanes < most and lanes * _ELEMENTS_PER_LANE < length:
        lanes *= 4
    return lanes


def in_passes(
    spec: RowFormula, longest: int, scratch: Scratch, most: float = math.inf, numbers_count: bool = True
) -> Iterator[RowFormula | Elementwise]:
    """The same work, where no `RowFormula` has rows over `longest`, or more than `most` operands.

    If it is not so already, each total is found by itself, and the outputs come last.
    """

    def fits(inputs: Sequence[View | float], outs: int) -> bool:
        return sum(numbers_count or isinstance(x, View) for x in inputs) + outs <= most

    shape, steps, count = spec.outs[0].shape, spec.formula.steps, len(spec.inputs)
    if shape[-1] <= longest and fits(spec.inputs, len(spec.outs)):
        yield spec
        return
    wide = accumulator(*(view.dtype for view in spec.views))
    known: dict[int, Any] = dict(enumerate(spec.inputs))
    for total in spec.totals:
        step = steps[total - count]
        dtype = int32 if step.integer else wide
        out = scratch.reserve(dtype, (*shape[:-1], 1))
        formula, reads, _ = part_of(steps, count, [total], known)
        if fits([known[value] for value in reads], 1):
            yield from _total(formula, [known[value] for value in reads], out, shape[-1], longest, scratch)
        else:
            with scratch.borrow(dtype, shape) as terms:
                formula, reads, _ = part_of(steps, count, step.arguments, known)
                yield elementwise(formula, [known[value] for value in reads], [terms])
                yield from _total(_total_of_input(step), [terms], out, shape[-1], longest, scratch)
        known[total] = out.broadcast(shape)
    for per_row in (False, True):
        pairs = zip(spec.formula.results, spec.outs, strict=True)
        chosen = [(value, out) for value, out in pairs if (out.strides[-1] == 0) == per_row]
        if chosen:
            formula, reads, _ = part_of(steps, count, [value for value, _ in chosen], known)
            length = 1 if per_row else shape[-1]
            inputs, outs = _stretch([known[value] for value in reads], 0, length), [out for _, out in chosen]
            yield elementwise(formula, inputs, _stretch(outs, 0, length))


def _total_of_input(step: Step) -> Formula:
    return Formula((step._replace(arguments=(0,)),), (1,))


def _stretch(operands: Sequence[Any], start: int, length: int) -> list[Any]:
    return [x.narrow(-1, start, length) if isinstance(x, View) else x for x in operands]


def _total(
    formula: Formula, inputs: Sequence[Any], out: View, length: int, longest: int, scratch: Scratch
) -> Iterator[RowFormula]:
    """Of a formula whose one total is its result. A long row is totalled in stretches, and then those."""
    if length <= longest:
        yield row_formula(formula, formula.results, inputs, [out], length)
        return
    whole, count = length // longest, ceil_div(length, longest)
    with scratch.borrow(out.dtype, (*out.shape[:-1], count)) as partial:
        for first, number, cols in [(0, whole, longest), (whole, 1, length - whole * longest)]:
            if cols:
                stretches = _stretch(inputs, first * longest, number * cols)
                rows = [_as_rows(x, number, cols) if isinstance(x, View) else x for x in stretches]
                totals = partial.narrow(-1, first, number).insert_axis(partial.ndim)
                yield row_formula(formula, formula.results, rows, [totals], cols)
        yield from _total(_total_of_input(formula.steps[-1]), [partial], out, count, longest, scratch)


def _as_rows(view: View, number: int, cols: int) -> View:
    step = view.strides[-1]
    return view._replace(shape=(*view.shape[:-1], number, cols), strides=(*view.strides[:-1], step * cols, step))
