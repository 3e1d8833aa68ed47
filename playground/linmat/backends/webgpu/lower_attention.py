"""`Attention` specs as kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ...core.dtypes import float16, float32
from ...core.errors import OutOfMemoryError
from ...core.view import View, ceil_div
from ...plan.attention import part_pitch, views_of
from ...plan.specs import Attention, Scratch
from . import splitting
from .kernel import Kernel
from .target import Target
from .tuning import MEDIUM_MATRICES
from .variants import Matrices, needs

_THREADS = 256
_AXES = ("member", "token", "col")
_KEY_CUT = {"k": -2, "v": -2, "mask": -1}
# Up to this many keys, a second dispatch to join splits costs more than they save.
_SHORT_CACHE = 1024
_MAX_SPLITS = 64
_LEAST_SPLIT = 256
# No workgroup goes through more keys, so that its turn stays short, and its loops within Mesa's limit.
_LONGEST_SPLIT = 1 << 14
# From this many rows on, tiles of them beat streaming.
_TILED_ROWS = 24
# Each head reads its keys and values by itself up to this many elements in all. Past that, sharing them gains more.
_LONE_READS = 1 << 24
# Two rows to a workgroup end sooner than four, but read twice as much.
_PAIRED_KEYS = 1 << 13


class Tile(NamedTuple):
    """A variant of attention_tiled.wgsl, or with no `unroll`, of attention_stream.wgsl."""

    rows: int
    threads: int = _THREADS
    unroll: int = 0
    packed: bool = False
    matrices: bool = False
    """Whether it is attention_matrices.wgsl instead."""

    @property
    def name(self) -> str:
        return "attention_matrices" if self.matrices else "attention_tiled" if self.unroll else "attention_stream"

    def workgroup_bytes(self, width: int, value_width: int) -> int:
        if self.matrices:
            return 16 * (33 * (9 * self.rows // 32 + (width + value_width) // 8 + 2) + 1)
        teams, own_runs = self.threads // 8, ceil_div(value_width, 32)
        runs = ceil_div(width, 4 * self.unroll * own_runs) * self.unroll * own_runs
        offers = teams * (8 * ceil_div(self.rows // teams, 4) + 1)
        return 16 * (self.rows * ((runs >> self.packed) + 8) + 2 * teams + 32 * max(runs, 8 * own_runs) + 8 + offers)


# For heads up to 64 wide and for wider ones, the fastest first.
_NARROW_TILES = (Tile(128, 128, 2, packed=True), Tile(32, 64, 4))
_WIDE_TILES = (Tile(64, 128, 2, packed=True), Tile(32, 128, 2))
# For rows too few to fill a GPU with those, and for little workgroup memory.
_SMALL_TILE = Tile(16, 64, 2)
_MATRIX_TILES = (Tile(128, 128, matrices=True), Tile(64, 64, matrices=True))
# The sums of wider heads would not fit in registers.
_WIDEST_MATRICES = 128


def _suits_matrices(spec: Attention, target: Target) -> bool:
    """They round the weights to float16, which only a result of that type can bear."""
    inputs = (spec.q, spec.k, spec.v)
    halves = all(view.dtype is float16 for view in (*inputs, spec.out))
    widths = all(view.shape[-1] % 16 == 0 and view.shape[-1] <= _WIDEST_MATRICES for view in inputs)
    offered = isinstance(target.forced, Matrices) or (target.forced is None and target.offers(MEDIUM_MATRICES))
    return offered and halves and widths and all(view.has_runs(-1, 8) for view in inputs)


def _choose(spec: Attention, target: Target) -> Tile:
    *batch, members, queries, _ = spec.out.shape
    rows, keys, widths = members * queries, spec.k.shape[-2], (int(spec.q.shape[-1]), int(spec.v.shape[-1]))
    heads = math.prod(batch) * rows
    if rows >= _TILED_ROWS:
        packs = target.tuning.packed_queries and spec.q.dtype.itemsize == 2 and spec.q.has_runs(-1, 4)
        large = [tile for tile in (_WIDE_TILES if max(widths) > 64 else _NARROW_TILES) if packs or not tile.packed]
        large = [*_MATRIX_TILES, *large] if _suits_matrices(spec, target) else large
        fills = isinstance(target.forced, Matrices) or heads >= 64 * target.tuning.busy
        filled = [tile for tile in large if rows >= tile.rows and fills]
        for tile in (*filled, _SMALL_TILE):
            if tile.workgroup_bytes(*widths) <= target.limits.workgroup_bytes:
                return tile
    few = queries == 1 and heads <= target.tuning.busy and heads * keys * sum(widths) <= _LONE_READS
    if rows == 1 or max(widths) > 256 or few:
        return Tile(1)
    return Tile(2 if rows <= 4 and keys <= _PAIRED_KEYS else 4)


def attention(spec: Attention, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    views = views_of(spec)
    *batch, members, queries, width = spec.out.shape
    keys = spec.k.shape[-2]
    tile = _choose(spec, target)
    splits = 1
    if keys > _SHORT_CACHE:
        groups = math.prod(batch) * ceil_div(members * queries, tile.rows)
        to_fill = min(target.tuning.busy // groups, _MAX_SPLITS, ceil_div(keys, _LEAST_SPLIT))
        splits = max(to_fill, ceil_div(keys, _LONGEST_SPLIT))
    stretches = _stretches(views, target)
    if splits == 1 and len(stretches) == 1:
        yield from _attend(spec, views, tile, 0, None, target)
        return
    span = splits * part_pitch(width)
    with scratch.borrow(float32, (*batch, members, queries, len(stretches) * span)) as parts:
        for i, (first, count) in enumerate(stretches):
            cut = {name: views[name].narrow(axis, first, count) for name, axis in _KEY_CUT.items() if name in views}
            yield from _attend(
                spec, {**views, **cut, "out": parts.narrow(-1, i * span, span)}, tile, first, splits, target
            )
        yield from _join(spec.out, parts, splits * len(stretches), target)


def _stretches(views: dict[str, View], target: Target) -> list[tuple[int, int]]:
    """The first key and the count of each stretch of the keys that bindings can hold, for one query."""
    lines = {name: views[name].permute([-2, -1]) for name in ("k", "v")}
    if "mask" in views:
        lines["mask"] = views["mask"].permute([-1])
    return [(part.starts[0], part.views["k"].shape[0]) for part in _parts(lines, [_KEY_CUT], target)]


def _parts(views: dict[str, View], cuts: list[Any], target: Target) -> Iterator[splitting.Part]:
    for part in splitting.parts(views, cuts, target):
        if part.too_wide:
            raise OutOfMemoryError(
                f"attention: one head of {part.too_wide} reaches past this device's limit of {target.binding_bytes:,} "
                "bytes for a binding. Make it contiguous."
            )
        yield part


def _attend(
    spec: Attention, whole: dict[str, View], tile: Tile, first_key: int, splits: int | None, target: Target
) -> Iterator[Kernel]:
    """With `splits`, "out" gets what `part_pitch` describes."""
    rank, by_query = spec.out.ndim, [name for name in ("out", "q", "mask") if name in whole]
    cuts = [dict.fromkeys(by_query, -2), dict.fromkeys(by_query, -3), *splitting.along(whole, range(rank - 3))]
    for views, (first_query, *_), _ in _parts(whole, cuts, target):
        *batch, members, queries, _ = views["out"].shape
        keys, widths = views["k"].shape[-2], (int(spec.q.shape[-1]), int(spec.v.shape[-1]))
        tiles = ceil_div(members * queries, tile.rows)
        params = {"members": members, "rows": members * queries, "tiles": tiles, "splits": splits or 1}
        params.update(first_key=first_key, keys=keys, capacity=spec.k.shape[-2], causal=int(spec.causal))
        params["later"] = spec.out.shape[-2] - 1 - first_query
        constants = {"THREADS": tile.threads, "ROWS": tile.rows, "WIDTH": widths[0], "VALUE_WIDTH": widths[1]}
        constants.update(UNROLL=tile.unroll, PACKED=tile.packed, SPLIT=splits is not None)
        vectors = [name for name in ("out", "q", "k", "v") if views[name].has_runs(-1, 4)]
        if spec.faults is not None:
            views["out_faults"] = spec.faults.broadcast((1,) * (rank - 1) + spec.faults.shape)
        groups = math.prod(batch) * tiles * (splits or 1)
        flops = 2 * math.prod(batch) * members * queries * keys * sum(widths)
        scalars = {**params, "scale": spec.scale}
        kernel = Kernel(tile.name, f"{tile.name}.wgsl", constants, views, _AXES, vectors, scalars, groups, flops)
        yield replace(kernel, wide=("q", "k", "v"), needs=needs(MEDIUM_MATRICES)) if tile.matrices else kernel


def _join(out: View, parts: View, splits: int, target: Target) -> Iterator[Kernel]:
    whole = {"out": out, "parts": parts}
    for views, _, _ in _parts(whole, splitting.leading(whole), target):
        constants = {"THREADS": _THREADS, "VALUE_WIDTH": int(out.shape[-1])}
        vectors = [name for name, view in views.items() if view.has_runs(-1, 4)]
        groups = math.prod(views["out"].shape[:-1])
        yield Kernel(
            "attention_join", "attention_join.wgsl", constants, views, ["col"], vectors, {"splits": splits}, groups
        )
