"""`Attention` and `Rope` specs as kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...core.dtypes import DType, bool_, float32
from ...core.view import View, ceil_div
from ...plan.attention import part_pitch, views_of
from ...plan.specs import Attention, Rope, Scratch
from .kernel import AXES, Kernel, Source, peel
from .lower_elementwise import real
from .tuning import Target

_THREADS = 256
# Up to this many keys, joining splits costs more than they save.
_SHORT_CACHE = 1024
_MAX_SPLITS = 64
_LEAST_SPLIT = 256
# A block reads this many elements of keys and values before it pays to spread them further: over a cluster, and then
# over the whole card.
_BLOCK_READS = 1 << 17
# From this many rows on, tiles of them beat streaming.
_TENSOR_ROWS, _TILED_ROWS = 8, 24


class Choice(NamedTuple):
    """A variant of one of the attention kernels."""

    name: str
    rows: int
    threads: int
    blocks: int
    """How many should fit on a multiprocessor."""
    defines: dict[str, object]
    shared_bytes: int = 0
    cluster: int = 1


def attention(spec: Attention, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    *batch, members, queries, width = spec.out.shape
    keys, wide = spec.k.shape[-2], real(list(views_of(spec).values()))
    choice = _choose(spec, wide, target)
    blocks = math.prod(batch) * ceil_div(members * queries, choice.rows)
    if choice.cluster > 1 or keys <= _SHORT_CACHE or blocks >= target.multiprocessors:
        yield from _attend(spec, choice, wide, None, choice.cluster)
        return
    splits = min(2 * target.multiprocessors // blocks, _MAX_SPLITS, ceil_div(keys, _LEAST_SPLIT))
    with scratch.borrow(wide, (*batch, members, queries, splits * part_pitch(width))) as parts:
        yield from _attend(spec, choice, wide, parts, splits)
        source = Source.of("attention_join.cu", REAL=wide.name, VALUE_WIDTH=width, THREADS=_THREADS)
        for views in peel([spec.out, parts], AXES):
            yield Kernel("attention_join", source, views, math.prod(views[0].shape[:-1]), _THREADS, {"code": splits})


def _choose(spec: Attention, wide: DType, target: Target) -> Choice:
    *batch, members, queries, _ = spec.out.shape
    rows, keys, widths = members * queries, spec.k.shape[-2], (int(spec.q.shape[-1]), int(spec.v.shape[-1]))
    heads = math.prod(batch) * rows
    if max(widths) > 256:
        return _streaming(spec, 1)
    if wide is float32 and rows >= _TENSOR_ROWS:
        # Small tiles fill the card where large ones would be too few.
        plenty = rows > 64 and heads >= 128 * target.multiprocessors
        choices = [_tensor(spec, *widths, plenty)] if _suits_tensor_cores(spec, target) else []
        choices += [_tiled(spec, *widths, plenty)] if rows >= _TILED_ROWS else []
        for choice in choices:
            if choice.shared_bytes <= target.shared_bytes:
                return choice
    few = queries == 1 and heads <= 2 * target.multiprocessors
    if few and keys * sum(widths) <= _BLOCK_READS:
        return _streaming(spec, 1)
    if target.capability >= 90 and few:
        cluster = next((size for size in (8, 4, 2) if heads * size <= target.multiprocessors), 1)
        if cluster > 1 and keys * sum(widths) <= cluster * _BLOCK_READS:
            return _streaming(spec, 1, cluster)
    if rows == 1 or (few and keys <= _SHORT_CACHE):
        return _streaming(spec, 1)
    return _streaming(spec, 2 if rows <= 4 else 4)


def _suits_tensor_cores(spec: Attention, target: Target) -> bool:
    halves = all(view.dtype is spec.q.dtype and view.has_runs(-1, 8) for view in (spec.q, spec.k, spec.v))
    # The kernel counts keys in 32 bits.
    return halves and spec.q.dtype.itemsize == 2 and target.capability >= 80 and spec.k.shape[-2] < 1 << 30


def _tensor(spec: Attention, width: int, value_width: int, plenty: bool) -> Choice:
    widest = max(width, value_width)
    rows = 128 if plenty and widest <= 128 else 64
    keys = 32 if widest > (96 if rows == 128 else 128) else 64
    return _tensor_tile(spec, rows, keys, warps=4, blocks=2)


def _tensor_tile(spec: Attention, rows: int, keys: int, warps: int, blocks: int) -> Choice:
    pitch, value_pitch = (2 * ceil_div(int(view.shape[-1]), 16) + 1 for view in (spec.q, spec.v))
    shared_bytes = 16 * (rows * pitch + 2 * keys * (pitch + value_pitch))
    defines = {"T": spec.q.dtype.name, "KEYS": keys, "WARPS": warps}
    return Choice("attention_tensor", rows, 32 * warps, blocks, defines, shared_bytes)


def _tiled(spec: Attention, width: int, value_width: int, plenty: bool) -> Choice:
    if not plenty:
        return _tiled_tile(spec, 16 if max(width, value_width) <= 64 else 32, threads=128, blocks=2)
    rows = 32 if value_width > 128 else 128 if max(width, value_width) <= 64 else 64
    return _tiled_tile(spec, rows, threads=128, blocks=2)


def _tiled_tile(spec: Attention, rows: int, threads: int, blocks: int) -> Choice:
    pitch, value_pitch = ceil_div(int(spec.q.shape[-1]), 4) | 1, 8 * ceil_div(int(spec.v.shape[-1]), 32)
    shared_bytes = 16 * (rows * (pitch + 9) + 32 * (pitch + value_pitch))
    return Choice("attention_tiled", rows, threads, blocks, {**_loads(spec, 4), "THREADS": threads}, shared_bytes)


def _streaming(spec: Attention, rows: int, cluster: int = 1) -> Choice:
    defines = {**_loads(spec, 8), "THREADS": _THREADS, "CLUSTER": cluster}
    return Choice("attention_stream", rows, _THREADS, 2 if rows <= 2 else 1, defines, cluster=cluster)


def _loads(spec: Attention, run: int) -> dict[str, object]:
    vectors = spec.k.has_runs(-1, run) and spec.v.has_runs(-1, run)
    return {"K_TYPE": spec.k.dtype.name, "V_TYPE": spec.v.dtype.name, "VECTORS": int(vectors)}


def _attend(spec: Attention, choice: Choice, wide: DType, parts: View | None, splits: int) -> Iterator[Kernel]:
    out = parts or spec.out
    source = Source.of(
        f"{choice.name}.cu",
        REAL=wide.name,
        OUT_TYPE=out.dtype.name,
        WIDTH=spec.q.shape[-1],
        VALUE_WIDTH=spec.v.shape[-1],
        MASK="NONE" if spec.mask is None else "BOOLEAN" if spec.mask.dtype is bool_ else "ADDITIVE",
        SPLIT=int(parts is not None),
        ROWS=choice.rows,
        BLOCKS=choice.blocks,
        **choice.defines,
    )
    scalars = {"count": spec.k.shape[-2], "depth": int(spec.causal), "alpha": spec.scale, "code": splits}
    for views in peel([out, spec.q, spec.k, spec.v, spec.mask, spec.length], AXES):
        *batch, members, queries, _ = views[0].shape
        blocks = math.prod(batch) * ceil_div(members * queries, choice.rows) * splits
        roles = [*views, spec.faults]
        yield Kernel(choice.name, source, roles, blocks, choice.threads, scalars, shared_bytes=choice.shared_bytes)


def rope(spec: Rope) -> Iterator[Kernel]:
    roles: list[Any] = [spec.out, spec.x, spec.positions, spec.keys, spec.values]
    cached = spec.keys is not None
    source = Source.of("rope.cu", REAL=real(roles), INTERLEAVED=int(spec.interleaved), CACHED=int(cached), THREADS=128)
    kv_heads, capacity = spec.keys.shape[-3:-1] if spec.keys else (0, 0)
    for views in peel(roles, AXES):
        pairs = math.prod(views[1].shape) // 2
        scalars = {"count": pairs, "depth": capacity, "code": kv_heads}
        yield Kernel("rope", source, [*views, spec.turns, spec.faults], ceil_div(pairs, 128), 128, scalars)
