"""`Elementwise`, `Reorder` and `Gather` specs as kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ...core.errors import OutOfMemoryError
from ...core.view import View, ceil_div
from ...plan.specs import Elementwise, Gather, Reorder
from .kernel import Kernel
from .target import Target, halves

_THREADS = 128

# From this length on, a row's odd end gets a dispatch of its own, so that the rest can move as vectors.
_LONG_ROW = 1 << 16


def elementwise(spec: Elementwise, target: Target) -> Iterator[Kernel]:
    inputs = {f"x{i}": x for i, x in enumerate(spec.inputs)}
    views = {"out": spec.out, **{name: x for name, x in inputs.items() if isinstance(x, View)}}
    cols = spec.out.shape[-1]
    if oversize := target.oversize(views.items()):
        axis = oversize[1]
        parts = halves(spec.out.shape[axis])
    elif spec.out.ndim == 1 and cols > _LONG_ROW and cols % 4:
        axis, parts = 0, ((0, cols - cols % 4), (cols - cols % 4, cols % 4))
    else:
        views = {name: view.insert_axis(0) if view.ndim == 1 else view for name, view in views.items()}
        scalars = {name: x for name, x in inputs.items() if not isinstance(x, View)}
        vectors = [name for name, view in views.items() if view.has_runs(-1, 4)]
        yield _by_runs("elementwise", {"OP": spec.op, "INPUTS": list(inputs)}, views, vectors, scalars)
        return
    for part in parts:
        narrowed = tuple(x.narrow(axis, *part) if isinstance(x, View) else x for x in spec.inputs)
        yield from elementwise(Elementwise(spec.op, narrowed, spec.out.narrow(axis, *part)), target)


def reorder(spec: Reorder, target: Target) -> Iterator[Kernel]:
    views = {"out": spec.out, "x": spec.x}
    rows, n = spec.x.shape
    if not target.oversize(views.items()):
        yield _by_runs("reorder", {"ORDER": spec.order}, views, ["out"] if spec.out.has_runs(-1, 4) else [], {})
    elif rows > 1:
        for part in halves(rows):
            yield from reorder(replace(spec, x=spec.x.narrow(0, *part), out=spec.out.narrow(0, *part)), target)
    else:
        raise OutOfMemoryError(
            f'order="{spec.order}" needs a row of {n:,} float32 values in one binding, and this device\'s limit is '
            f'{target.binding_bytes:,} bytes. Use order="natural" or device="cpu".'
        )


def gather(spec: Gather, target: Target, first_row: int = 0) -> Iterator[Kernel]:
    views = {"out": spec.out, "x": spec.x, "ids": spec.ids}
    table = "out" if spec.scatter else "x"
    oversize = target.oversize(views.items())
    if oversize is None:
        vectors = [name for name in ("out", "x") if views[name].has_runs(-1, 4)]
        scalars = {"first_row": first_row, "rows": views[table].shape[-2]}
        yield _by_runs("gather", {"TABLE": table}, views, vectors, scalars, ["row", "col"])
        return
    name, axis = oversize
    by_rows = axis == spec.out.ndim - 2
    for start, length in halves(views[name].shape[axis]):
        parts = {
            key: view.narrow(axis, start, length) if key == name or not by_rows else view for key, view in views.items()
        }
        yield from gather(
            Gather(parts["x"], parts["ids"], parts["out"], spec.scatter), target, first_row + by_rows * start
        )


def _by_runs(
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
