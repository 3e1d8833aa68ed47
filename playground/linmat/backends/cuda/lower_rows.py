"""`RowOp` and `RowFormula` specs as kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ...core.view import ceil_div
from ...plan import symbols
from ...plan.row_formulas import in_passes, lanes_for, longest_row, passes_of
from ...plan.specs import ROW_OPS, RowFormula, RowOp, Scratch
from . import expressions
from .kernel import AXES, MAX_ROLES, ROLES, Kernel, Source, peel
from .lower_elementwise import THREADS, elementwise, real

# Up to this length, one warp does a row.
_SHORT_ROW = 256


def rows(spec: RowOp) -> Iterator[Kernel]:
    roles = [spec.out, spec.x, spec.weight, spec.bias]
    threads = 32 if spec.x.shape[-1] <= _SHORT_ROW else 256
    source = Source.of("rows.cu", REAL=real(roles), THREADS=threads)
    scalars = {"code": ROW_OPS.index(spec.op), "alpha": symbols.apply(math.sqrt, spec.eps)}
    for views in peel(roles, AXES):
        yield Kernel(spec.op, source, views, math.prod(spec.x.shape[-AXES:-1]), threads, scalars)


def formula(spec: RowFormula, scratch: Scratch) -> Iterator[Kernel]:
    for part in in_passes(spec, longest_row(spec), scratch, MAX_ROLES):
        if not isinstance(part, RowFormula):
            yield from elementwise(part, scratch)
            continue
        roles, passes = [*part.outs, *part.inputs], passes_of(part)
        lanes = lanes_for(part.outs[0].shape[-1], THREADS)
        source = Source.of(
            "row_formula.cu",
            max(ROLES, len(roles)),
            REAL=real(part.views),
            THREADS=THREADS,
            LANES=lanes,
            PASSES=max(passes.values()) + 1,
            WHOLE_ROWS=int(any(out.strides[-1] != 0 for out in part.outs)),
            **expressions.of_formula(part.formula, part.inputs, part.outs, passes),
        )
        for views in peel(roles, AXES):
            count = math.prod(views[0].shape[:-1])
            yield Kernel("row_formula", source, views, ceil_div(count, THREADS // lanes), THREADS, {"count": count})
