"""`Reduce`, `Scan` and `TopK` specs as kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np

from ...core.errors import OutOfMemoryError
from ...core.view import View, ceil_div
from ...plan import scans
from ...plan.elementwise import copy
from ...plan.reductions import computed_in, identity
from ...plan.specs import Reduce, Scan, Scratch, TopK
from .. import teams, tournament
from ..teams import THREADS, Layout, Pass
from . import expressions, splitting
from .kernel import Kernel, is_written
from .lower_elementwise import elementwise
from .target import Target

# The threads that a GPU holds at once, for each of the large tiles that it works on.
_RESIDENT_PER_TILE = 1024
_MAX_TILE = 4096
_ENTRY_BYTES = 8
# About the operations that an element costs in a round of top_k.
_SORTING_WORK = 256


def _too_long(view: View, target: Target) -> bool:
    """Whether a row takes so much of a binding that few others could share it."""
    return not splitting.fits(view, target) and 2 * _reach(view) > target.binding_bytes


def _reach(view: View) -> int:
    return (view.shape[-1] - 1) * abs(view.strides[-1]) * view.dtype.itemsize


def _whole_rows(name: str, views: dict[str, View], target: Target) -> Iterator[dict[str, View]]:
    for part in splitting.parts(views, splitting.leading(views), target):
        if part.too_wide:
            raise OutOfMemoryError(
                f"{name} needs {views[part.too_wide].shape[-1]:,} values of a row in one binding, and this device's "
                f'limit is {target.binding_bytes:,} bytes. Work on parts of the row, or use device="cpu".'
            )
        yield part.views


def _halves(views: dict[str, View]) -> list[dict[str, View]]:
    """Of each row that is read."""
    return splitting.halves(views, {"x": -1, "places": -1})


def reduce(spec: Reduce, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    return _passes(Pass.of(spec), target, scratch)


def _passes(whole: Pass, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    x = whole.views["x"]
    if _too_long(x, target):
        with teams.in_two_passes(whole, 2, True, scratch) as (first, second):
            start = first.first
            for i, half in enumerate(_halves(first.views)):
                views = {name: view.narrow(-1, i, 1) if is_written(name) else view for name, view in half.items()}
                yield from _passes(Pass(first.spec, views, start), target, scratch)
                start += half["x"].shape[-1]
            yield from _passes(second, target, scratch)
        return
    loads = teams.Loads(8 if x.dtype.itemsize == 2 else 4, 4, x.has_runs(-2, 4))
    layout = teams.layout(x, loads, target.tuning.busy * _RESIDENT_PER_TILE, _pace(x))
    if layout.stretches == 1:
        yield from _reduce_kernels(whole, layout, target)
        return
    with teams.in_two_passes(whole, layout.stretches, not teams.rows_are_closer(x), scratch) as (first, second):
        yield from _reduce_kernels(first, layout, target)
        yield from _passes(second, target, scratch)


def _pace(x: View) -> teams.Pace:
    """Loads of fewer than 16 bytes come twice as many at a time."""
    narrow = x.dtype.itemsize == 1 or (x.dtype.itemsize == 2 and teams.rows_are_closer(x))
    return teams.PACE._replace(unroll=2 * teams.PACE.unroll) if narrow else teams.PACE


def _reduce_kernels(work: Pass, layout: Layout, target: Target) -> Iterator[Kernel]:
    spec, held = work.spec, computed_in(work.spec.dtype)
    constants = {
        **expressions.combining(spec.function, integer=not held.is_float),
        "THREADS": THREADS,
        "UNROLL": _pace(work.views["x"]).unroll,
        "ALONG": layout.along,
        "TERMS": spec.dtype.name,
        "FINDS": spec.function if spec.finds_index else None,
        "DIVIDES": spec.function == "add" and held.is_float,
    }
    for views in _whole_rows("a reduction", work.views, target):
        x = views["x"]
        *batch, rows, length = x.shape
        runs = rows if layout.along else ceil_div(rows, 4)
        count = math.prod(batch) * layout.stretches * runs
        params = {
            **layout.team._asdict(),
            "teams": count,
            "rows": rows,
            "runs": runs,
            "length": length,
            "stretch": layout.stretch,
            "stretches": layout.stretches,
            "first": work.first,
            "identity": np.array(identity(spec.function, spec.dtype), held.storage).view(np.uint32).item(),
            "divisor": spec.divisor,
            "root": int(spec.root),
        }
        vectors = ["x"] if layout.along or x.has_runs(-2, 4) else []
        wide = ["x"] if layout.along and x.dtype.itemsize == 2 else []
        groups = ceil_div(count * layout.team.lanes, THREADS)
        axes = ["row", "col"]
        yield Kernel(
            "reduce", "reduce.wgsl", constants, views, axes, vectors, params, groups, 0, wide, streamed=x.nbytes
        )


def _with_dense_rows(
    views: dict[str, View], target: Target, scratch: Scratch, stack: ExitStack
) -> tuple[list[Kernel], dict[str, View], list[Kernel]]:
    """Copies stand in for views whose gaps make a row too long: the kernels before, the new views, and those after."""
    dense = {
        name: stack.enter_context(scratch.borrow(view.dtype, view.shape))
        for name, view in views.items()
        if abs(view.strides[-1]) > 1 and _too_long(view, target)
    }
    before: list[Kernel] = []
    after: list[Kernel] = []
    for name, view in dense.items():
        if is_written(name):
            after += elementwise(copy(view, views[name]), target, scratch)
        else:
            before += elementwise(copy(views[name], view), target, scratch)
    return before, {**views, **dense}, after


def scan(spec: Scan, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    team = teams.scan_team(spec.x)
    if spec.x.shape[-1] > teams.SCANNED * team.lanes:
        for part in scans.in_stretches(spec, teams.SCANNED * team.lanes, scratch):
            yield from reduce(part, target, scratch) if isinstance(part, Reduce) else scan(part, target, scratch)
        return
    constants = {"THREADS": THREADS, "RUNS": teams.SCANNED // 4, "TERMS": spec.dtype.name}
    with ExitStack() as stack:
        before, whole, after = _with_dense_rows(scans.views_of(spec), target, scratch, stack)
        yield from before
        for views in _whole_rows("cumulative_sum", whole, target):
            *leading, length = views["x"].shape
            count = math.prod(leading)
            params = {**team._asdict(), "teams": count, "length": length, "exclusive": int(spec.exclusive)}
            vectors = [name for name in ("x", "out") if views[name].has_runs(-1, 4)]
            groups = ceil_div(count * team.lanes, THREADS)
            yield Kernel("scan", "scan.wgsl", constants, views, ["col"], vectors, params, groups)
        yield from after


def top_k(spec: TopK, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    with ExitStack() as stack:
        before, views, after = _with_dense_rows(tournament.views_of(spec), target, scratch, stack)
        yield from before
        yield from _rounds(views, 0, target, scratch)
        yield from after


def _rounds(whole: dict[str, View], first: int, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    """`first` is the index that the first element of "x" has in the whole row."""
    x, k = whole["x"], whole["out"].shape[-1]
    # Lists hold 32-bit values, and those of a whole row must fit a binding too.
    if 4 * x.shape[-1] > target.binding_bytes // 2 and x.shape[-1] >= 4 * k:
        with tournament.candidates(x, 2 * k, scratch) as (values, indices):
            for i, half in enumerate(_halves(whole)):
                lists = {"out": values.narrow(-1, i * k, k), "out_indices": indices.narrow(-1, i * k, k)}
                yield from _rounds({**half, **lists}, first, target, scratch)
                first += half["x"].shape[-1]
            yield from _rounds({**whole, "x": values, "places": indices}, 0, target, scratch)
        return
    tile = _MAX_TILE if target.limits.workgroup_bytes >= _MAX_TILE * _ENTRY_BYTES else _MAX_TILE // 2
    for each in tournament.rounds(whole, tile, scratch):
        for views in _whole_rows("top_k", each.views, target):
            yield _round_kernel(each._replace(views=views), tile, first)


def _round_kernel(work: tournament.Round, tile: int, first: int) -> Kernel:
    x = work.views["x"]
    rows, length = math.prod(x.shape[:-1]), x.shape[-1]
    params = {"length": length, "kept": work.kept}
    if work.merges:
        name, constants = "merge", {"THREADS": THREADS, "WAYS": tournament.WAYS}
        params.update(elements=x.size, list=work.taken // tournament.WAYS)
        groups = ceil_div(x.size, THREADS)
    elif work.sifts:
        name, constants, per_row = "sift", tournament.SIFT, ceil_div(length, work.taken)
        params.update(tiles_per_row=per_row, first=first)
        groups = rows * per_row
    else:
        name, constants = "top_k", {"THREADS": THREADS, "TILE": tile}
        span, per_row = teams.power_of_two(length, tile), ceil_div(length, tile)
        params.update(span=span, list=teams.power_of_two(work.kept, span), first=first)
        params.update(spans=rows * per_row, spans_per_row=per_row)
        groups = ceil_div(rows * per_row, tile // span)
    return Kernel(name, f"{name}.wgsl", constants, work.views, ["col"], [], params, groups, _SORTING_WORK * x.size)
