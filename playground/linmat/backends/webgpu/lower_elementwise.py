"""`Elementwise` specs as kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from ...core.view import View, ceil_div
from ...plan.elementwise import in_stages, in_words
from ...plan.specs import Elementwise, Scratch
from ...plan.transposes import as_transpose
from . import expressions, splitting
from .kernel import Kernel
from .lower_transpose import transpose
from .target import Target

MAX_BINDINGS = 8
"""The storage buffers that every device lets a shader have."""

_THREADS = 128

# From this length on, a row's odd end gets a dispatch of its own, so that the rest can move as vectors.
_LONG_ROW = 1 << 16


def elementwise(spec: Elementwise, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    spec = in_words(spec)
    if tiled := as_transpose(spec):
        yield from transpose(tiled, target)
        return
    for stage in in_stages(spec, MAX_BINDINGS, scratch):
        constants, views, numbers = expressions.of_formula(stage.formula, stage.inputs, stage.outs)
        for part in splitting.parts(views, splitting.along(views, range(views["out"].ndim)), target):
            for rows in _as_rows(part.views):
                vectors = [name for name, view in rows.items() if view.has_runs(-1, 4)]
                yield by_runs("elementwise", constants, rows, vectors, numbers)


def _as_rows(views: dict[str, View]) -> Iterator[dict[str, View]]:
    """With a leading axis, and a single long row cut before its odd end."""
    if views["out"].ndim > 1:
        yield views
        return
    cols = views["out"].shape[0]
    stretches = [(0, cols - cols % 4), (cols - cols % 4, cols % 4)] if cols > _LONG_ROW and cols % 4 else [(0, cols)]
    for stretch in stretches:
        yield {name: view.narrow(0, *stretch).insert_axis(0) for name, view in views.items()}


def by_runs(
    name: str,
    constants: dict[str, object],
    views: dict[str, View],
    vectors: list[str],
    scalars: Mapping[str, float],
    axes: Sequence[str] = ("col",),
) -> Kernel:
    shape = views["out"].shape
    per_row = ceil_div(shape[-1], 4)
    runs = math.prod(shape[: -len(axes)]) * per_row
    params = {"runs": runs, "runs_per_row": per_row, "cols": shape[-1], **scalars}
    constants = {**constants, "THREADS": _THREADS}
    return Kernel(name, f"{name}.wgsl", constants, views, axes, vectors, params, ceil_div(runs, _THREADS))
