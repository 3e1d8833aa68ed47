"""`RowOp` and `RowFormula` specs as kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from ...core.dtypes import DType
from ...core.view import View, ceil_div
from ...plan import symbols
from ...plan.row_formulas import in_passes, lanes_for, longest_row, passes_of
from ...plan.specs import RowFormula, RowOp, Scratch
from . import expressions
from .kernel import AXES, MAX_ROLES, ROLES, Kernel, Source, peel
from .lower_elementwise import THREADS, elementwise, real

_WARP, _MAX_THREADS = 32, 1024
# Teams within a warp share a block of this size.
_BLOCK = 128
# The threads of a team, or of the teams that lie side by side: part of a warp, or whole warps.
_SPANS = (1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)
# The registers that a thread fills with values: at first few, so that many threads fit on a multiprocessor.
_FEW_REGISTERS, _MANY_REGISTERS = 16, 32
# Teams side by side should read at least one whole sector of the cache.
_SECTOR_BYTES = 32


class _Team(NamedTuple):
    """How the threads of rows.cu share a row."""

    lanes: int
    spacing: int
    held: int
    """The values that each lane holds."""


def _team(x: View, wide: DType, width: int, ragged: bool) -> _Team:
    n, words = x.shape[-1], wide.itemsize // 4
    few, many = _FEW_REGISTERS // words, _MANY_REGISTERS // words
    spacing = 1
    if x.shape[-2] > 1 and 0 < abs(x.strides[-2]) < abs(x.strides[-1]):
        # As many rows side by side as the registers hold.
        least = _SECTOR_BYTES // x.dtype.itemsize
        spacing = next((count for count in (32, 16) if count >= least and n <= many * _MAX_THREADS // count), least)
    # Each element of a ragged row's edges needs a lane.
    least_span = 2 * width if ragged else spacing
    # Half types need more values for the same bytes in flight.
    held = few if n * spacing <= few * _MAX_THREADS // 2 and (width <= 4 or n <= few * least_span) else many
    span = next((span for span in _SPANS if span >= least_span and n <= span // spacing * held), _MAX_THREADS)
    return _Team(span // spacing, spacing, held)


def _shares_edges(spec: RowOp, width: int) -> bool:
    """Whether each row of x and the same row of out start equally far from a run, and have several runs."""
    x, out = spec.x, spec.out
    contiguous = all(view.strides[-1] == 1 for view in (x, out, spec.weight, spec.bias) if view)
    shifts = (a - b for a, b in zip((x.offset, *x.strides), (out.offset, *out.strides), strict=True))
    return contiguous and x.shape[-1] >= 8 * width and not any(shift % width for shift in shifts)


def rows(spec: RowOp) -> Iterator[Kernel]:
    roles = [spec.out, spec.x, spec.weight, spec.bias]
    wide, width = real(roles), 16 // spec.x.dtype.itemsize
    whole = all(view.has_runs(-1, width) for view in roles if view)
    ragged = not whole and _shares_edges(spec, width)
    width = width if whole or ragged else 1
    lanes, spacing, held = _team(spec.x, wide, width, ragged)
    threads = lanes * spacing if lanes * spacing > _WARP else _BLOCK
    source = Source.of(
        "rows.cu",
        OP=spec.op.upper(),
        REAL=wide,
        X_TYPE=spec.x.dtype,
        OUT_TYPE=spec.out.dtype,
        WEIGHT_TYPE=(spec.weight or spec.x).dtype,
        BIAS_TYPE=(spec.bias or spec.x).dtype,
        HAS_WEIGHT=int(spec.weight is not None),
        HAS_BIAS=int(spec.bias is not None),
        WIDTH=width,
        RAGGED=int(ragged),
        RUNS=held // width,
        LONG=int(spec.x.shape[-1] > lanes * held),
        MAX_THREADS=_MAX_THREADS,
    )
    count = math.prod(spec.x.shape[-AXES:-1])
    scalars = {"count": count, "depth": lanes, "code": spacing, "alpha": symbols.apply(math.sqrt, spec.eps)}
    for views in peel(roles, AXES):
        yield Kernel(spec.op, source, views, ceil_div(count, threads // lanes), threads, scalars)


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
