"""`Attention` and `Rope` in NumPy."""

from __future__ import annotations

import numpy as np

from ...core.dtypes import DType, NDArray, bool_
from ...plan.attention import wrong_length
from ...plan.specs import Attention, Rope
from .blocks import Buffers, bits, store, whole_rows, widened

# The scores of this many queries and keys exist at a time, for each head of a group.
_QUERIES, _KEYS = 64, 2048


def attention(spec: Attention, wide: DType, buffers: Buffers) -> None:
    out = bits(spec.out, buffers)
    queries, capacity = out.shape[-2], spec.k.shape[-2]
    for item in np.ndindex(out.shape[:-3]):
        length = capacity if spec.length is None else bits(spec.length, buffers)[item].item()
        if not 0 <= length <= capacity:
            raise wrong_length(length, capacity)
        for first in range(0, queries, _QUERIES):
            rows = np.arange(first, min(first + _QUERIES, queries))
            seen = length - (queries - 1 - rows) * spec.causal
            block = (*item, slice(None), slice(first, first + _QUERIES))
            store(out[block], spec.out.dtype, _attend(spec, wide, buffers, block, seen))


def _attend(spec: Attention, wide: DType, buffers: Buffers, block: tuple[int | slice, ...], seen: NDArray) -> NDArray:
    """The results of a block of queries, each of which sees the keys before its entry in `seen`."""
    q = widened(bits(spec.q, buffers)[block], spec.q.dtype, wide)
    largest = np.full((*q.shape[:-1], 1), np.finfo(wide.storage).min, wide.storage)
    total = np.zeros_like(largest)
    sums = np.zeros((*q.shape[:-1], spec.v.shape[-1]), wide.storage)
    for first in range(0, seen[-1], _KEYS):
        keys = slice(first, min(first + _KEYS, seen[-1]))
        k, v = (widened(bits(view, buffers)[(*block[:-2], 0, keys)], view.dtype, wide) for view in (spec.k, spec.v))
        scores = q @ k.T
        scores *= spec.scale
        hidden = np.arange(keys.start, keys.stop) >= seen[:, None]
        if spec.mask is not None:
            mask = widened(bits(spec.mask, buffers)[(*block, keys)], spec.mask.dtype, wide)
            hidden = hidden | (mask == (0 if spec.mask.dtype is bool_ else -np.inf))
            if spec.mask.dtype is not bool_:
                scores += mask
        np.copyto(scores, -np.inf, where=hidden)
        before, largest = largest, np.maximum(largest, scores.max(-1, keepdims=True))
        weights, shrink = np.exp(scores - largest), np.exp(before - largest)
        total = total * shrink + weights.sum(-1, keepdims=True)
        sums = sums * shrink + weights @ v
    # The largest weight is 1, so only a query that sees nothing has a smaller total.
    result: NDArray = sums / np.maximum(total, 1)
    return result


def rope(spec: Rope, wide: DType, buffers: Buffers) -> None:
    x, out, positions = (bits(view, buffers) for view in (spec.x, spec.out, spec.positions.once()))
    turns = bits(spec.turns, buffers).view(np.int64)[:, 0]
    pairs = len(turns)
    first, second = (slice(0, None, 2), slice(1, None, 2)) if spec.interleaved else (slice(pairs), slice(pairs, None))
    for piece in whole_rows(x.shape):
        shared = tuple(at if n > 1 else 0 for at, n in zip(piece, positions.shape, strict=False))
        # The product overflows by whole turns.
        angles = (positions[shared] * turns) * (2 * np.pi / 2**64)
        cos, sin = np.cos(angles).astype(wide.storage), np.sin(angles).astype(wide.storage)
        values = widened(x[piece], spec.x.dtype, wide)
        rotated = np.empty(values.shape, wide.storage)
        rotated[..., first] = values[..., first] * cos - values[..., second] * sin
        rotated[..., second] = values[..., second] * cos + values[..., first] * sin
        store(out[piece], spec.out.dtype, rotated)
