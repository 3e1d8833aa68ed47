"""A `Hadamard` spec with a base as one kernel: additions in registers for a small base, and tables for any other."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...core.dtypes import NDArray, int32
from ...core.view import View, ceil_div
from ...plan.bases import Base, Encoded
from ...plan.hadamard import in_pieces, mixes_columns, unfused, views_of
from ...plan.rounds import run_rounds
from ...plan.specs import Hadamard, Scratch, Spec
from . import splitting
from .kernel import Kernel
from .target import Target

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


def fits(spec: Hadamard, target: Target) -> bool:
    n = spec.out.shape[-1]
    return (
        (spec.out.strides[-1] == 1 or mixes_columns(spec))
        and all(8 * n * abs(view.strides[-1]) <= target.binding_bytes for view in views_of(spec).values())
        and (_adds(spec, target) or _table(spec, target) is not None)
    )


def hadamard(spec: Hadamard, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    assert spec.base is not None
    run, alone = _run(spec), mixes_columns(spec)
    if alone:
        views = {name: view.swap_last().split_last(run) for name, view in views_of(spec).items()}
        views = {name: view.permute([*range(view.ndim - 3), -2, -3, -1]) for name, view in views.items()}
    else:
        views = {name: view.split_last(run) for name, view in views_of(spec).items()}
    table = None if _adds(spec, target) else _table(spec, target)
    codes = table and scratch.constant(Encoded(spec.base, sign_codes, table), int32)
    for part in splitting.parts(views, splitting.along(views, range(spec.out.ndim - 1)), target):
        if table and codes:
            yield _by_tables(part.views, spec.scale, alone, table, codes)
        else:
            yield _by_additions(part.views, spec.scale, alone, spec.base, target)


def in_steps(spec: Hadamard, target: Target, scratch: Scratch) -> Iterator[Spec]:
    """For what does not `fit`."""
    for piece in in_pieces(spec, target.tuning.fwht_piece):
        yield from unfused(piece, scratch, lambda step: fits(step, target))


def _run(spec: Hadamard) -> int:
    """The points in a run, or the columns that stand in for them."""
    assert spec.base is not None
    if mixes_columns(spec):
        return next(run for run in (32, 16, 8, 4) if spec.out.shape[-2] % run == 0)
    return int(spec.out.shape[-1]) // spec.base.order


def _adds(spec: Hadamard, target: Target) -> bool:
    assert spec.base is not None
    order = spec.base.order
    return 2 <= order <= target.tuning.base_order and 4 <= _run(spec) <= 1024


def _by_additions(views: dict[str, View], scale: float, alone: bool, base: Base, target: Target) -> Kernel:
    order, threads = base.order, max(views["out"].shape[-1] // 4, target.tuning.base_threads)
    chunks = ceil_div(order, min(target.limits.workgroup_bytes, target.tuning.base_bytes) // (16 * threads))
    constants = {"BASE": base.matrix.tolist(), "THREADS": threads, "CHUNK": ceil_div(order, chunks)}
    return _kernel("fwht_base", views, scale, alone, threads, constants)


def _table(spec: Hadamard, target: Target) -> _Table | None:
    assert spec.base is not None
    shapes = (_best_table(spec.base.order, _run(spec), *shape) for shape in target.tuning.table_shapes)
    return next(filter(None, shapes), None)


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


def _by_tables(views: dict[str, View], scale: float, alone: bool, table: _Table, codes: View) -> Kernel:
    constants = {"THREADS": table.threads, "CHUNK": table.chunk, "EACH": table.each, "GROUP": table.group}
    in_rank = codes.broadcast((*[1] * (views["out"].ndim - 1), *codes.shape))
    return _kernel("fwht_table", {**views, "codes": in_rank}, scale, alone, table.lanes, constants)


def _kernel(
    name: str, views: dict[str, View], scale: float, alone: bool, lanes: int, constants: dict[str, Any]
) -> Kernel:
    """The views' last two axes hold the runs and their points."""
    *leading, order, run = views["out"].shape
    rows, order = math.prod(leading), int(order)
    bits = [0] if alone else run_rounds(run.bit_length() - 1)
    if views["x"] == views["out"]:
        del views["x"]
    constants = {
        **constants,
        "BASE_ALONE": alone,
        "ORDER": order,
        "RUN_BITS": run.bit_length() - 1,
        "LANES": lanes,
        "ROUNDS": list(zip(itertools.accumulate(bits, initial=0), bits, strict=False)),
        "SOURCE": "x" if "x" in views else "out",
    }
    vectors = [name for name, view in views.items() if view.has_runs(-1, 4)]
    params, groups = {"rows": rows, "scale": scale}, ceil_div(rows, 4 * lanes // run)
    return Kernel(
        name, f"{name}.wgsl", constants, views, ["run", "point"], vectors, params, groups, rows * run * order**2
    )
