"""`RowOp` specs as kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from ...core.dtypes import float32
from ...core.view import View, ceil_div
from ...plan import symbols
from ...plan.elementwise import copy
from ...plan.rows import views_of
from ...plan.specs import RowOp, Scratch
from . import splitting
from .kernel import Kernel, window
from .lower_elementwise import elementwise
from .target import Target

_THREADS = 256
# The threads that share a row, and the runs of four that each holds, from short rows to long.
_TEAMS = ((1, 4), (4, 2), (8, 4), (16, 4), (32, 4), (32, 8), (128, 4), (128, 8), (256, 4), (256, 8), (256, 16))
# Short contiguous rows take more threads, so that neighbours read and write whole sectors of the cache between them.
_SHORT_TEAMS = ((1, 1), (2, 1), (4, 1), (8, 1), (8, 2))
# For rows that are not held: the longest row for each number of threads.
_LANES = ((32, 1), (2048, 32))
# Such a row is read this many runs at a time.
_CHUNK_RUNS = 4
# Rows that lie side by side take no more threads each, so that a workgroup reads whole sectors of the cache.
_MOST_LANES_APART = 32
# A longer row is cut into stretches of this length. That keeps a workgroup's turn short, and a GPU busy.
_STRETCH = 1 << 18
_PASSES = {
    "softmax": ("range", "sum", "write"),
    "layer_norm": ("range", "sum", "squares", "write"),
    "rms_norm": ("range", "squares", "write"),
}
_QUIET_NAN = 0x7FC00000


def rows(spec: RowOp, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    views = views_of(spec)
    for name, view in views.items():
        if abs(view.strides[-1]) > 1 and _row_bytes(view) > target.binding_bytes:
            return _through_dense_copy(spec, name, target, scratch)
    # A binding starts up to 256 bytes early.
    stretch = min(_STRETCH, (target.binding_bytes - 256) // 16 * 4)
    if spec.x.shape[-1] > stretch:
        return _in_stretches(spec, stretch, target, scratch)
    return _kernels(spec, _PASSES[spec.op], views, 1, target)


def _row_bytes(view: View) -> int:
    """The most that a binding of one row takes, wherever that row starts."""
    return 256 + window(view.permute([-1])._replace(offset=max(-view.strides[-1], 0) * (view.shape[-1] - 1)))[1]


def _in_stretches(spec: RowOp, stretch: int, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    *leading, length = spec.x.shape
    (whole, rest), count, passes = divmod(length, stretch), ceil_div(length, stretch), _PASSES[spec.op]
    parts = [(0, whole, stretch), (whole, 1, rest)][: 1 + bool(rest)]
    found: dict[str, View] = {}
    with ExitStack() as borrowed:
        for done, stage in enumerate(passes, start=1):
            finds = None if stage == "write" else borrowed.enter_context(scratch.borrow(float32, (*leading, 4 * count)))
            for first, number, cols in parts:
                views = {
                    name: view.narrow(-1, first * stretch, number * cols).split_last(cols)
                    for name, view in ({"x": spec.x} if finds else views_of(spec)).items()
                }
                if finds:
                    views["out"] = finds.split_last(4).narrow(-2, first, number)
                for name, view in found.items():
                    views[name] = view.insert_axis(len(leading)).broadcast((*leading, number, 4 * count))
                yield from _kernels(spec, passes[:done], views, count, target)
            if finds:
                found[f"found_{stage}"] = finds


def _through_dense_copy(spec: RowOp, name: str, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    """For a view whose gaps make even one row reach past a binding, as a column of a large matrix does."""
    view: View = getattr(spec, name)
    source = view if name in ("x", "out") else view.permute([-1])
    with scratch.borrow(view.dtype, source.shape) as dense:
        if name != "out":
            yield from elementwise(copy(source, dense), target, scratch)
        change: dict[str, Any] = {name: dense.broadcast(view.shape)}
        yield from rows(replace(spec, **change), target, scratch)
        if name == "out":
            yield from elementwise(copy(dense, view), target, scratch)


def _kernels(
    spec: RowOp, passes: tuple[str, ...], views: dict[str, View], stretches: int, target: Target
) -> Iterator[Kernel]:
    for part in splitting.parts(views, splitting.leading(views), target):
        yield _kernel(spec, passes, part.views, stretches, target)


def _team(x: View, target: Target) -> tuple[int, int, int]:
    """LANES, HELD and APART for whole rows."""
    cols = x.shape[-1]
    side_by_side = x.shape[-2] > 1 and 0 < abs(x.strides[-2]) < abs(x.strides[-1])
    most = _MOST_LANES_APART if side_by_side else _THREADS
    teams = _TEAMS if side_by_side else _SHORT_TEAMS + _TEAMS
    holding = (team for team in teams if team[0] <= most and team[1] <= target.tuning.row_runs)
    lanes, held = next((team for team in holding if cols <= 4 * math.prod(team)), (0, 0))
    lanes = lanes or next((count for longest, count in _LANES if cols <= longest), most)
    return lanes, held, _THREADS // lanes if side_by_side else 1


def _kernel(spec: RowOp, passes: tuple[str, ...], views: dict[str, View], stretches: int, target: Target) -> Kernel:
    cols = views["x"].shape[-1]
    count = math.prod(views["x"].shape[:-1])
    lanes, held, apart = _team(views["x"], target) if stretches == 1 else (_THREADS, 0, 1)
    constants = {
        "OP": spec.op,
        "THREADS": _THREADS,
        "LANES": lanes,
        "HELD": bool(held),
        "APART": apart,
        "PASSES": passes,
    }
    constants["RUNS"] = held or max(min(target.tuning.row_runs, _CHUNK_RUNS), 1)
    params = {"rows": count, "cols": cols, "length": 1.0 * spec.x.shape[-1], "stretches": stretches}
    params.update(root_eps=symbols.apply(math.sqrt, spec.eps), nan=_QUIET_NAN)
    vectors = [name for name, view in views.items() if view.has_runs(-1, 4)]
    return Kernel(spec.op, "rows.wgsl", constants, views, ["col"], vectors, params, ceil_div(count * lanes, _THREADS))
