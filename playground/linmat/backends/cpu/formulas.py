"""`Elementwise` and `RowFormula` specs, by the NumPy forms in the table of scalar functions."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...core.dtypes import DType, accumulator, bool_, int32
from ...core.scalars import scalar
from ...core.view import View
from ...plan.formulas import Formula, Step
from ...plan.specs import Elementwise, RowFormula
from ..protocol import Launch
from .blocks import Buffers, any_blocks, bits, numpy_launch, store, whole_rows, widened

_NAME = "numpy_elementwise"


def elementwise(spec: Elementwise) -> Launch:
    (steps, results), out = spec.formula, spec.outs[0]
    rows = [scalar(step.function) for step in steps]
    wide = accumulator(*(view.dtype for view in spec.views))
    first = spec.inputs[0]
    if len(results) == 1 and not steps and isinstance(first, View) and first.dtype is out.dtype and results == (0,):
        return numpy_launch(_NAME, _copy, first, out)
    if len(steps) == 1 and results == (len(spec.inputs),) and isinstance(rows[0].numpy, np.ufunc):
        computed = int32 if steps[0].integer else wide
        arguments = tuple(spec.inputs[i] for i in steps[0].arguments)
        as_they_are = all(x.dtype is computed for x in arguments if isinstance(x, View))
        if as_they_are and out.dtype is (rows[0].result or computed):
            return numpy_launch(_NAME, _ufunc, rows[0].numpy, computed, arguments, out)
    return numpy_launch(_NAME, _in_blocks, spec.formula, (), wide, spec.inputs, spec.outs)


def by_rows(spec: RowFormula) -> Launch:
    wide = accumulator(*(view.dtype for view in spec.views))
    return numpy_launch("numpy_rowformula", _in_blocks, spec.formula, spec.totals, wide, spec.inputs, spec.outs)


def _copy(source: View, out: View, buffers: Buffers) -> None:
    out.over(buffers[out.slot])[...] = source.over(buffers[source.slot])


def _ufunc(function: np.ufunc, dtype: DType, inputs: tuple[View | float, ...], out: View, buffers: Buffers) -> None:
    number = dtype.storage.type
    function(
        *[x.over(buffers[x.slot]) if isinstance(x, View) else number(x) for x in inputs],
        out=out.over(buffers[out.slot]),
    )


def _in_blocks(
    formula: Formula,
    totals: tuple[int, ...],
    wide: DType,
    inputs: tuple[View | float, ...],
    outs: tuple[View, ...],
    buffers: Buffers,
) -> None:
    sources = [bits(x, buffers) if isinstance(x, View) else number_in(x, wide) for x in inputs]
    targets = [bits(out, buffers) for out in outs]
    for block in (whole_rows if totals else any_blocks)(outs[0].shape):
        pairs = zip(inputs, sources, strict=True)
        values = [widened(source[block], x.dtype, wide) if isinstance(x, View) else source for x, source in pairs]
        for step in formula.steps:
            values.append(_total(step, values) if len(values) in totals else apply(step, values, wide))
        for out, target, result in zip(outs, targets, formula.results, strict=True):
            if totals and not out.strides[-1]:
                store(target[block][..., :1], out.dtype, values[result][..., :1])
            else:
                store(target[block], out.dtype, values[result])


def _total(step: Step, values: list[Any]) -> Any:
    terms = values[step.arguments[0]]
    combine: Any = scalar(step.function).numpy
    # NumPy sums pairwise only along contiguous memory.
    return combine.reduce(np.ascontiguousarray(terms), -1, np.int32 if step.integer else None, keepdims=True)


def number_in(number: float, wide: DType) -> Any:
    return np.array(number, wide.storage if isinstance(number, float) else int32.storage)


def apply(step: Step, values: list[Any], wide: DType) -> Any:
    row = scalar(step.function)
    arguments = [values[i] for i in step.arguments]
    if step.integer:
        # NumPy would add booleans with a logical or, and refuse to subtract them.
        data = arguments[row.masks :]
        arguments[row.masks :] = [x.astype(np.int32) if x.dtype == bool_.storage else x for x in data]
    result = np.asarray(row.numpy(*arguments))
    return result if row.gives_integer(step.integer) else result.astype(wide.storage, copy=False)
