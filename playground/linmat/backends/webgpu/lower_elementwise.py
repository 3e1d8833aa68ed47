"""`Elementwise` and `Reorder` specs as kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from ...core.errors import OutOfMemoryError
from ...core.view import View, ceil_div
from ...plan.elementwise import in_stages
from ...plan.specs import Elementwise, Reorder, Scratch
from . import expressions, splitting
from .kernel import Kernel
from .target import Target

MAX_BINDINGS = 8
"""The storage buffers that every device lets a shader have."""

_THREADS = 128

# From this length on, a row's odd end gets a dispatch of its own, so that the rest can move as vectors.
_LONG_ROW = 1 << 16


def elementwise(spec: Elementwise, target: Target, scratch: Scratch) -> Iterator[Kernel]:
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


def reorder(spec: Reorder, target: Target) -> Iterator[Kernel]:
    whole = {"out": spec.out, "x": spec.x}
    for views, _, too_wide in splitting.parts(whole, splitting.leading(whole), target):
        if too_wide:
            raise OutOfMemoryError(
                f'order="{spec.order}" needs a row of {spec.x.shape[1]:,} float32 values in one binding, and this '
                f'device\'s limit is {target.binding_bytes:,} bytes. Use order="natural" or device="cpu".'
            )
        yield by_runs("reorder", {"ORDER": spec.order}, views, ["out"] if views["out"].has_runs(-1, 4) else [], {})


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
