"""How both kinds of GPU share out `Reduce` and `Scan` specs.

A *team* is the threads of one workgroup that work on the same row, or on the same run of neighbouring rows. A row that
is too long for one team is cut into *stretches*, and a further pass combines their results.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

from ..core.dtypes import int32
from ..core.view import View, ceil_div
from ..plan.reductions import computed_in, views_of
from ..plan.specs import Reduce, Scratch

THREADS = 256
SCANNED = 8
"""The consecutive elements that one thread scans."""

_WARP = 32


class Pace(NamedTuple):
    """The numbers to tune."""

    unroll: int = 4
    """The loads that a thread starts before it uses the first. They make one turn of its loop."""
    most_turns: int = 16
    """A thread adds its turns up one after another, so this bounds the rounding error too."""
    least_turns: int = 4
    """A stretch shorter than this would not repay the further pass."""
    waves: int = 2
    """How many times the teams should fill the GPU, where the work allows."""
    line_bytes: int = 128
    """Where rows lie side by side, neighbouring threads should read this much in one piece."""


PACE = Pace()


class Team(NamedTuple):
    lanes: int
    """Its threads."""
    spacing: int
    """How far apart they are in the workgroup. Both are powers of two."""


class Loads(NamedTuple):
    """What a thread of a backend's kernel loads at a time."""

    along: int
    """The elements, if they are neighbours in one row."""
    across: int
    """The elements, if each is from another row."""
    vector: bool
    """Whether those are neighbours in memory too."""


class Layout(NamedTuple):
    along: bool
    """Whether a load takes neighbours in one row. If not, it takes one element from each of several rows."""
    team: Team
    stretch: int
    stretches: int


def power_of_two(least: int, most: int) -> int:
    """The first that reaches `least`, or else `most`. It only compares, so a length that moves seldom changes it."""
    power = 1
    while power < most and power < least:
        power *= 2
    return power


def rows_are_closer(x: View) -> bool:
    """Whether the next row starts nearer in memory than the next element of a row."""
    return x.shape[-2] > 1 and abs(x.strides[-2]) < abs(x.strides[-1])


def layout(x: View, loads: Loads, resident: int, pace: Pace) -> Layout:
    """For a GPU that holds `resident` threads at once."""
    *batch, rows, length = x.shape
    along = x.strides[-1] == 1 and length >= 2 * loads.along
    width = loads.along if along else 1
    runs = rows if along else ceil_div(rows, loads.across)
    in_a_line = pace.line_bytes // (x.dtype.itemsize * (loads.across if loads.vector else 1))
    spacing = power_of_two(runs, min(in_a_line, THREADS)) if not along and rows_are_closer(x) else 1

    # The turns that one thread would need for a row, and the threads for each row that would fill the GPU.
    turns = ceil_div(length, width * pace.unroll)
    wanted = ceil_div(resident * pace.waves, math.prod(batch) * runs)
    enough = max(
        _WARP // spacing, power_of_two(wanted, THREADS), power_of_two(ceil_div(turns, pace.most_turns), THREADS)
    )
    lanes = power_of_two(turns, min(enough, THREADS // spacing))

    turns = ceil_div(turns, lanes)
    each = pace.most_turns
    while each > pace.least_turns and turns * lanes < wanted * each:
        each //= 2
    team = Team(lanes, spacing)
    if turns <= min(2 * each, pace.most_turns):
        return Layout(along, team, length, 1)
    return Layout(along, team, each * lanes * width * pace.unroll, ceil_div(turns, each))


def scan_team(x: View) -> Team:
    """It covers `SCANNED` elements a lane. A longer row is cut into such stretches."""
    spacing = power_of_two(x.shape[-2], _WARP) if rows_are_closer(x) else 1
    return Team(power_of_two(ceil_div(x.shape[-1], SCANNED), THREADS // spacing), spacing)


class Pass(NamedTuple):
    """A `Reduce`, or a part of one. Its views replace those of `spec`.

    "out" has a result for each stretch. Where an index is sought, "out_best" gets the element at that index too, and a
    later pass takes those as "x", with their indices as "places".
    """

    spec: Reduce
    views: dict[str, View]
    first: int = 0
    """The index that the first element of "x" has in the whole row."""

    @staticmethod
    def of(spec: Reduce) -> Pass:
        return Pass(spec, {"out": spec.out, **views_of(spec)})


@contextmanager
def in_two_passes(whole: Pass, count: int, by_rows: bool, scratch: Scratch) -> Iterator[tuple[Pass, Pass]]:
    """One that leaves `count` results for each row, and one that combines them. `by_rows` keeps a row's together."""
    spec, views = whole.spec, whole.views
    *batch, rows, _ = views["x"].shape
    with ExitStack() as stack:
        partials = []
        for dtype in [computed_in(spec.dtype), *[int32] * spec.finds_index]:
            view = stack.enter_context(
                scratch.borrow(dtype, (*batch, rows, count) if by_rows else (*batch, count, rows))
            )
            partials.append(view if by_rows else view.swap_last())
        written = dict(zip(("out_best", "out") if spec.finds_index else ("out",), partials, strict=True))
        read = dict(zip(("x", "places"), partials, strict=False))
        results = {name: view for name, view in views.items() if name.startswith("out")}
        yield (
            Pass(replace(spec, divisor=1.0, root=False), {**views, **written}, whole.first),
            Pass(spec, {**results, **read}),
        )
