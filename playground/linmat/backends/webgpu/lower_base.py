"""A `Hadamard` spec with a base as one kernel: additions in registers for a small base, and tables for any other."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...core.dtypes import NDArray, int32
from ...core.view import View, ceil_div
from ...plan.bases import Base, Encoded
from ...plan.hadamard import in_pieces, unfused, views_of
from ...plan.rounds import column_counts, run_rounds
from ...plan.specs import Hadamard, Scratch, Spec
from . import splitting
from .kernel import Kernel
from .target import Target

_MOST_THREADS = 256
# The registers that a thread of fwht_base.wgsl would like to fill with sums, and those for the loads on their way.
_FEW_REGISTERS, _AHEAD = 80, 64
# With less of each line of memory than this, two passes are quicker than one.
_LEAST_COLUMN_BYTES = 32
# Larger tables save reads, and lose more by leaving room for fewer workgroups.
_TABLE_BYTES = 16 << 10
# Rows are put side by side only while a thread has no more vec4s of sums than this.
_FEW_SUMS = 12
# Eight neighbouring threads read one entry of a table, which then lies in all the banks.
_LEAST_LANES = 8
# What a stage's two barriers cost, in reads of a table.
_BARRIER_COST = 6


class _Table(NamedTuple):
    """fwht_table.wgsl explains the fields."""

    threads: int
    lanes: int
    each: int
    group: int
    chunk: int

    @property
    def slices(self) -> int:
        return self.threads // self.lanes

    @property
    def together(self) -> int:
        return self.slices * self.chunk >> self.group

    def stages(self, order: int) -> int:
        return ceil_div(order, self.group * self.together)


class _Layout(NamedTuple):
    """A run is `points` × `columns`. `mixing` is a table, or the WIDTH of fwht_base.wgsl."""

    base: Base
    points: int
    columns: int
    mixing: _Table | int


def fits(spec: Hadamard, target: Target) -> bool:
    n = spec.out.shape[-1]
    spans = (n * abs(view.strides[-1]) * view.dtype.itemsize for view in views_of(spec).values())
    return max(spans) <= target.binding_bytes // 2 and _layout(spec, target) is not None


def hadamard(spec: Hadamard, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    layout = _layout(spec, target)
    assert layout is not None
    views = {name: _in_runs(view, layout) for name, view in views_of(spec).items()}
    for part in splitting.parts(views, splitting.along(views, range(spec.out.ndim - 1)), target):
        if isinstance(layout.mixing, _Table):
            yield _by_tables(part.views, spec.scale, layout.base, layout.mixing, scratch)
        else:
            yield _by_additions(part.views, spec.scale, layout.base, layout.mixing, target)


def in_steps(spec: Hadamard, target: Target, scratch: Scratch) -> Iterator[Spec]:
    """For what does not `fit`."""
    for piece in in_pieces(spec, target.tuning.fwht_piece):
        yield from unfused(piece, scratch, lambda step: fits(step, target))


def _layout(spec: Hadamard, target: Target) -> _Layout | None:
    assert spec.base is not None
    base, points = spec.base, int(spec.out.shape[-1]) // spec.base.order
    for columns in column_counts(spec, _LEAST_COLUMN_BYTES):
        if width := _width(base.order, points * columns, target):
            return _Layout(base, points, columns, width)
        if table := _table(base.order, points * columns, target):
            return _Layout(base, points, columns, table)
    return None


def _in_runs(view: View, layout: _Layout) -> View:
    """With last axes for the runs, their points and their columns."""
    if layout.columns == 1:
        return view.split_last(layout.points).insert_axis(view.ndim + 1)
    view = view.swap_last().split_last(layout.columns)
    return view.move_last(view.ndim - 3).split_last(layout.points).move_last(view.ndim - 2)


def _width(order: int, run: int, target: Target) -> int | None:
    """The widest that leaves room for many threads, or else the narrowest that the registers hold."""
    tuning = target.tuning
    if order % 4 or order > tuning.base_order or run < 4:
        return None
    held = [width for width in (4, 2, 1) if run <= width * _MOST_THREADS and order * width <= tuning.base_sums]
    return next((width for width in held if order * width <= _FEW_REGISTERS), min(held, default=None))


def _by_additions(views: dict[str, View], scale: float, base: Base, width: int, target: Target) -> Kernel:
    order, threads = base.order, max(math.prod(views["out"].shape[-2:]) // width, target.tuning.base_threads)
    chunks = ceil_div(order, min(target.limits.workgroup_bytes, target.tuning.base_bytes) // (4 * width * threads))
    constants = {"BASE": base.matrix.tolist(), "THREADS": threads, "CHUNK": ceil_div(order, chunks)}
    return _kernel("fwht_base", views, scale, width, threads * width // 4, {**constants, "AHEAD": _AHEAD // width})


def _table(order: int, run: int, target: Target) -> _Table | None:
    return next(filter(None, (_best_table(order, run, *shape) for shape in target.tuning.table_shapes)), None)


def _best_table(order: int, run: int, threads: int, most_sums: int) -> _Table | None:
    """The one that moves the least through workgroup memory, if a row's sums fit the registers."""
    chunk, tables = _TABLE_BYTES // (16 * threads), []
    for lanes in (1 << bits for bits in range(threads.bit_length()) if 4 <= run <= 4 << bits):
        each = ceil_div(order * lanes, threads)
        if each <= (most_sums if lanes <= max(run // 4, _LEAST_LANES) else _FEW_SUMS):
            tables += [_Table(threads, lanes, each, group, min(1 << group, chunk)) for group in range(2, 9)]

    def cost(table: _Table) -> float:
        reads = table.together * table.each * max(_LEAST_LANES // table.lanes, 1)
        return table.stages(order) * (reads + table.chunk + table.group + _BARRIER_COST) / table.lanes

    return min((table for table in tables if table.together), key=cost, default=None)


def sign_codes(base: NDArray, *fields: int) -> NDArray:
    """The `codes` of fwht_table.wgsl, as words."""
    table, order = _Table(*fields), len(base)
    each, groups = 16 * ceil_div(table.each, 16), table.stages(order) * table.together
    negative = np.pad(base < 0, ((0, each * table.slices - order), (0, groups * table.group - order)))
    codes = np.packbits(negative.reshape(each, table.slices, groups, table.group), axis=-1, bitorder="little")
    return codes.transpose(2, 1, 0, 3).ravel().view("<i4")


def _by_tables(views: dict[str, View], scale: float, base: Base, table: _Table, scratch: Scratch) -> Kernel:
    constants = {"THREADS": table.threads, "CHUNK": table.chunk, "EACH": table.each, "GROUP": table.group}
    codes = scratch.constant(Encoded(base, sign_codes, table), int32)
    in_rank = codes.broadcast((*[1] * (views["out"].ndim - 1), *codes.shape))
    return _kernel("fwht_table", {**views, "codes": in_rank}, scale, 4, table.lanes, constants)


def _kernel(
    name: str, views: dict[str, View], scale: float, width: int, lanes: int, constants: dict[str, Any]
) -> Kernel:
    """The views are `_in_runs`."""
    *leading, order, points, columns = views["out"].shape
    rows, order, run = math.prod(leading), int(order), int(points * columns)
    run_bits, column_bits = run.bit_length() - 1, columns.bit_length() - 1
    if views["x"] == views["out"]:
        del views["x"]
    constants = {
        **constants,
        "ORDER": order,
        "RUN_BITS": run_bits,
        "COLUMN_BITS": column_bits,
        "WIDTH": width,
        "LANES": lanes,
        "ROUNDS": run_rounds(run_bits, column_bits),
        "SOURCE": "x" if "x" in views else "out",
    }
    whole = [name for name in views if name != "signs_before" or width == 4]
    vectors = [name for name in whole if name == "codes" or views[name].has_runs(-1 if column_bits else -2, 4)]
    params, groups = {"rows": rows, "scale": scale}, ceil_div(rows, 4 * lanes // run)
    axes = ["run", "point", "col"]
    return Kernel(name, f"{name}.wgsl", constants, views, axes, vectors, params, groups, rows * run * order**2)
