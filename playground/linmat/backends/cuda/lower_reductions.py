"""`Reduce`, `Scan` and `TopK` specs as kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ...core.dtypes import bool_
from ...core.scalars import scalar
from ...core.view import ceil_div
from ...plan import scans
from ...plan.reductions import computed_in, identity
from ...plan.specs import Reduce, Scan, Scratch, TopK
from .. import teams, tournament
from ..teams import THREADS, Layout, Pass, Team
from .expressions import type_name
from .kernel import AXES, Kernel, Source, peel
from .tuning import Target

_RESIDENT_PER_MULTIPROCESSOR = 2048
# The blocks of reduce.cu that should fit on a multiprocessor, which bounds its registers.
_REDUCE_BLOCKS = 4
# The shared memory of top_k.cu, and its threads.
_TILE_BYTES = 32 << 10
_TILE_THREADS = 1024
_INFINITY = "__int_as_float(0x7f800000)"


def _log2(power: int) -> int:
    return power.bit_length() - 1


def _code(team: Team, flag: bool) -> int:
    """As team.cuh reads it."""
    return _log2(team.lanes) | _log2(team.spacing) << 8 | flag << 16


def reduce(spec: Reduce, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    return _passes(Pass.of(spec), target, scratch)


def _passes(whole: Pass, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    x = whole.views["x"]
    along = 16 // x.dtype.itemsize
    # Each row of a run has a state in registers, so a run of booleans stops at eight.
    vector = x.has_runs(-2, min(along, 8))
    across = min(along, 8) if vector else 2 if x.shape[-2] <= 2 else 4
    resident = target.multiprocessors * _RESIDENT_PER_MULTIPROCESSOR
    layout = teams.layout(x, teams.Loads(along, across, vector), resident, teams.PACE)
    loads = (along, True) if layout.along else (across, vector)
    if layout.stretches == 1:
        yield from _reduce_kernels(whole, layout, *loads)
        return
    with teams.in_two_passes(whole, layout.stretches, not teams.rows_are_closer(x), scratch) as (first, second):
        yield from _reduce_kernels(first, layout, *loads)
        yield from _passes(second, target, scratch)


def _reduce_kernels(work: Pass, layout: Layout, width: int, vector: bool) -> Iterator[Kernel]:
    spec, held = work.spec, computed_in(work.spec.dtype)
    source = Source.of(
        "reduce.cu",
        THREADS=THREADS,
        BLOCKS=_REDUCE_BLOCKS,
        UNROLL=teams.PACE.unroll,
        ALONG=int(layout.along),
        VECTOR=int(vector),
        WIDTH=width,
        IN=type_name(work.views["x"].dtype),
        RESULT=type_name(work.views["out"].dtype),
        VALUE=held,
        TRUTHS=int(spec.dtype is bool_),
        COMBINE=scalar(spec.function).expression("cuda", integer=not held.is_float),
        IDENTITY=f"Value({identity(spec.function, spec.dtype)})".replace("inf", _INFINITY),
        FINDS=0 if not spec.finds_index else 1 if spec.function == "maximum" else -1,
        SHIFTS=("pivot" in work.views) + ("centre" in work.views),
        DIVIDES=int(spec.function == "add" and held.is_float),
    )
    roles = [work.views.get(name) for name in ("out", "x", "pivot", "centre", "out_best", "places")]
    for views in peel(roles, AXES):
        *batch, rows, length = views[1].shape
        count = math.prod(batch) * layout.stretches * (rows if layout.along else ceil_div(rows, width))
        scalars = {"count": count, "depth": length, "alpha": spec.divisor, "beta": layout.stretch}
        scalars["code"] = _code(layout.team, spec.root)
        yield Kernel("reduce", source, views, ceil_div(count * layout.team.lanes, THREADS), THREADS, scalars)


def scan(spec: Scan, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    team = teams.scan_team(spec.x)
    if spec.x.shape[-1] > teams.SCANNED * team.lanes:
        for part in scans.in_stretches(spec, teams.SCANNED * team.lanes, scratch):
            yield from reduce(part, target, scratch) if isinstance(part, Reduce) else scan(part, target, scratch)
        return
    source = Source.of(
        "scan.cu",
        THREADS=THREADS,
        RUNS=teams.SCANNED // 4,
        IN=type_name(spec.x.dtype),
        RESULT=type_name(spec.out.dtype),
        VALUE=spec.dtype,
        SUM=spec.dtype if spec.dtype.is_float else "u32",
    )
    for views in peel([spec.out, spec.x, spec.carry], AXES):
        count = math.prod(views[0].shape[:-1])
        scalars = {"count": count, "code": _code(team, spec.exclusive)}
        yield Kernel("scan", source, views, ceil_div(count * team.lanes, THREADS), THREADS, scalars)


def top_k(spec: TopK, scratch: Scratch) -> Iterator[Kernel]:
    # An entry is a rank and a position, each as wide as the values.
    tile = _TILE_BYTES // (2 * computed_in(spec.x.dtype).itemsize)
    for work in tournament.rounds(tournament.views_of(spec), tile, scratch):
        types = {"IN": type_name(work.views["x"].dtype), "RESULT": type_name(work.views["out"].dtype)}
        for views in peel([work.views.get(name) for name in ("out", "out_indices", "x", "places")], AXES):
            rows, length = math.prod(views[2].shape[:-1]), views[2].shape[-1]
            scalars = {"depth": length, "alpha": work.kept}
            if work.merges:
                source = Source.of("merge.cu", THREADS=THREADS, WAYS=tournament.WAYS, **types)
                scalars.update(count=rows * length, beta=work.taken // tournament.WAYS)
                yield Kernel("merge", source, views, ceil_div(rows * length, THREADS), THREADS, scalars)
            elif work.sifts:
                source = Source.of("sift.cu", **tournament.SIFT, **types)
                blocks = rows * ceil_div(length, work.taken)
                yield Kernel("sift", source, views, blocks, tournament.SIFT["THREADS"], scalars)
            else:
                source = Source.of("top_k.cu", THREADS=_TILE_THREADS, TILE=tile, **types)
                span, spans = teams.power_of_two(length, tile), rows * ceil_div(length, tile)
                scalars.update(count=spans, code=_log2(span) | _log2(teams.power_of_two(work.kept, span)) << 8)
                yield Kernel("top_k", source, views, ceil_div(spans, tile // span), _TILE_THREADS, scalars)
