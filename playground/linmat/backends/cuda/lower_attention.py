"""`Attention` and `Rope` specs as kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from ...core.dtypes import accumulator, bool_
from ...core.view import View, ceil_div
from ...plan.attention import part_pitch, views_of
from ...plan.specs import Attention, Rope, Scratch
from .kernel import AXES, Kernel, Source, peel
from .lower_elementwise import real
from .tuning import Target

_THREADS = 256
# Up to this many keys, a second kernel to join splits costs more than they save.
_SHORT_CACHE = 1024
_MAX_SPLITS = 64


def attention(spec: Attention, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    *batch, members, queries, width = spec.out.shape
    items, keys = math.prod(batch), spec.k.shape[-2]
    rows = 1 if members * queries == 1 or width > 256 or (queries == 1 and keys <= _SHORT_CACHE) else 4
    blocks = items * ceil_div(members * queries, rows)
    splits = 1
    if keys > _SHORT_CACHE and blocks < target.multiprocessors:
        splits = min(2 * target.multiprocessors // blocks, _MAX_SPLITS, ceil_div(keys, 256))
    if splits == 1:
        yield from _streaming(spec, spec.out, rows, 1)
        return
    wide = accumulator(*(view.dtype for view in views_of(spec).values()))
    with scratch.borrow(wide, (*batch, members, queries, splits * part_pitch(width))) as parts:
        yield from _streaming(spec, parts, rows, splits)
        source = Source.of("attention_join.cu", REAL=wide.name, VALUE_WIDTH=width, THREADS=_THREADS)
        for views in peel([spec.out, parts], AXES):
            yield Kernel("attention_join", source, views, math.prod(views[0].shape[:-1]), _THREADS, {"code": splits})


def _streaming(spec: Attention, out: View, rows: int, splits: int) -> Iterator[Kernel]:
    source = Source.of(
        "attention_stream.cu",
        REAL=real(list(views_of(spec).values())),
        K_TYPE=spec.k.dtype.name,
        V_TYPE=spec.v.dtype.name,
        WIDTH=spec.q.shape[-1],
        VALUE_WIDTH=spec.v.shape[-1],
        VECTORS=int(spec.k.has_runs(-1, 8) and spec.v.has_runs(-1, 8)),
        MASK="NONE" if spec.mask is None else "BOOLEAN" if spec.mask.dtype is bool_ else "ADDITIVE",
        SPLIT=int(splits > 1),
        ROWS=rows,
        THREADS=_THREADS,
    )
    scalars = {"count": spec.k.shape[-2], "depth": int(spec.causal), "alpha": spec.scale, "code": splits}
    for views in peel([out, spec.q, spec.k, spec.v, spec.mask, spec.length], AXES):
        *batch, members, queries, _ = views[0].shape
        blocks = math.prod(batch) * ceil_div(members * queries, rows) * splits
        yield Kernel("attention_stream", source, [*views, spec.faults], blocks, _THREADS, scalars)


def rope(spec: Rope) -> Iterator[Kernel]:
    roles: list[Any] = [spec.out, spec.x, spec.positions, spec.keys, spec.values]
    cached = spec.keys is not None
    source = Source.of("rope.cu", REAL=real(roles), INTERLEAVED=int(spec.interleaved), CACHED=int(cached), THREADS=128)
    kv_heads, capacity = spec.keys.shape[-3:-1] if spec.keys else (0, 0)
    for views in peel(roles, AXES):
        pairs = math.prod(views[1].shape) // 2
        scalars = {"count": pairs, "depth": capacity, "code": kv_heads}
        yield Kernel("rope", source, [*views, spec.turns, spec.faults], ceil_div(pairs, 128), 128, scalars)
