"""`Attention` specs as kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from ...core.dtypes import float32
from ...core.errors import OutOfMemoryError
from ...core.view import View, ceil_div
from ...plan.attention import part_pitch, views_of
from ...plan.specs import Attention, Scratch
from . import splitting
from .kernel import Kernel
from .target import Target

_THREADS = 256
_AXES = ("member", "token", "col")
_KEY_CUT = {"k": -2, "v": -2, "mask": -1}
# Up to this many keys, a second dispatch to join splits costs more than they save.
_SHORT_CACHE = 1024
_MAX_SPLITS = 64
# No workgroup goes through more keys, so that its turn stays short.
_LONGEST_SPLIT = 1 << 15


def attention(spec: Attention, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    views = views_of(spec)
    *batch, members, queries, width = spec.out.shape
    keys = spec.k.shape[-2]
    wide = max(width, spec.q.shape[-1]) > 256
    rows = 1 if members * queries == 1 or wide or (queries == 1 and keys <= _SHORT_CACHE) else 4
    groups = math.prod(batch) * ceil_div(members * queries, rows)
    splits = 1
    if keys > _SHORT_CACHE:
        splits = max(
            min(target.tuning.busy // groups, _MAX_SPLITS, ceil_div(keys, 256)), ceil_div(keys, _LONGEST_SPLIT)
        )
    stretches = _stretches(views, target)
    if splits == 1 and len(stretches) == 1:
        yield from _attend(spec, views, rows, 0, None, target)
        return
    span = splits * part_pitch(width)
    with scratch.borrow(float32, (*batch, members, queries, len(stretches) * span)) as parts:
        for i, (first, count) in enumerate(stretches):
            cut = {name: views[name].narrow(axis, first, count) for name, axis in _KEY_CUT.items() if name in views}
            yield from _attend(
                spec, {**views, **cut, "out": parts.narrow(-1, i * span, span)}, rows, first, splits, target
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
    spec: Attention, whole: dict[str, View], rows: int, first_key: int, splits: int | None, target: Target
) -> Iterator[Kernel]:
    """With `splits`, "out" gets what `part_pitch` describes."""
    rank, by_query = spec.out.ndim, [name for name in ("out", "q", "mask") if name in whole]
    cuts = [dict.fromkeys(by_query, -2), dict.fromkeys(by_query, -3), *splitting.along(whole, range(rank - 3))]
    for views, (first_query, *_), _ in _parts(whole, cuts, target):
        *batch, members, queries, _ = views["out"].shape
        keys, widths = views["k"].shape[-2], (int(spec.q.shape[-1]), int(spec.v.shape[-1]))
        tiles = ceil_div(members * queries, rows)
        params = {"members": members, "rows": members * queries, "tiles": tiles, "splits": splits or 1}
        params.update(first_key=first_key, keys=keys, capacity=spec.k.shape[-2], causal=int(spec.causal))
        params["later"] = spec.out.shape[-2] - 1 - first_query
        constants = {"THREADS": _THREADS, "ROWS": rows, "WIDTH": widths[0], "VALUE_WIDTH": widths[1]}
        constants["SPLIT"] = splits is not None
        vectors = [name for name in ("out", "q", "k", "v") if views[name].has_runs(-1, 4)]
        if spec.faults is not None:
            views["out_faults"] = spec.faults.broadcast((1,) * (rank - 1) + spec.faults.shape)
        groups = math.prod(batch) * tiles * (splits or 1)
        flops = 2 * math.prod(batch) * members * queries * keys * sum(widths)
        scalars = {**params, "scale": spec.scale}
        yield Kernel("attention", "attention_stream.wgsl", constants, views, _AXES, vectors, scalars, groups, flops)


def _join(out: View, parts: View, splits: int, target: Target) -> Iterator[Kernel]:
    whole = {"out": out, "parts": parts}
    for views, _, _ in _parts(whole, splitting.leading(whole), target):
        constants = {"THREADS": _THREADS, "VALUE_WIDTH": int(out.shape[-1])}
        vectors = [name for name, view in views.items() if view.has_runs(-1, 4)]
        groups = math.prod(views["out"].shape[:-1])
        yield Kernel(
            "attention_join", "attention_join.wgsl", constants, views, ["col"], vectors, {"splits": splits}, groups
        )
