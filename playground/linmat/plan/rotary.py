"""The plans for `rope` and `rope_and_cache`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..core.dtypes import NDArray, int32
from ..core.errors import ShapeError
from ..core.promotion import Counted, Operand, Role, Signature
from ..core.view import Shape, View, broadcast_shapes, in_memory_order, merge_axes
from .specs import Gather, Rope, Scratch, Spec

# What float64 drops from π is sin(π).
_TURN = 2 * (Fraction(math.pi) + Fraction(math.sin(math.pi)))


class Turns(NamedTuple):
    """The table that `Rope` describes, for these frequencies: the bytes of float64, in radians a position."""

    frequencies: bytes

    @property
    def matrix(self) -> NDArray:
        return _in_fixed_point(self.frequencies)


@lru_cache(maxsize=16)
def _in_fixed_point(frequencies: bytes) -> NDArray:
    fixed = [round(Fraction(radians) / _TURN * 2**64) % 2**64 for radians in np.frombuffer(frequencies).tolist()]
    return np.array(fixed, "<u8").view("<i4").reshape(-1, 2)


class Rotate(NamedTuple):
    name: str
    base: float
    frequencies: bytes | None
    """Those of `Turns`, in place of the powers of `base`."""
    interleaved: bool

    @property
    def signature(self) -> Signature:
        return Signature((Operand("x", in_place=True), Operand("positions", Role.INDEX)))

    def result_shape(self, shapes: Sequence[Any]) -> Shape:
        x: Shape = shapes[0]
        if len(x) < 2 or x[-1] % 2:
            raise ShapeError(f"{self.name}: the shape {x} must be [..., tokens, width], with an even width.")
        if self.frequencies is not None and len(self.frequencies) // 8 != x[-1] // 2:
            raise ShapeError(
                f"{self.name}: there are {len(self.frequencies) // 8} frequencies but a width of {x[-1]} needs "
                f"{x[-1] // 2}, one for each pair."
            )
        positions = shapes[1]
        # Plain broadcasting would take [batch, tokens] for [heads, tokens], and give many tokens one position.
        one_each = len(positions) <= 1 and math.prod(positions) == x[-2]
        if not one_each and (not 1 < len(positions) == len(x) - 1 or broadcast_shapes(positions, x[:-1]) != x[:-1]):
            raise ShapeError(
                f"{self.name}: positions has shape {positions} but must be ({x[-2]},), one for each token, or have "
                f"all the axes of {x[:-1]}, with 1 where they are shared."
            )
        return x

    def turns(self, width: int, scratch: Scratch) -> View:
        frequencies = self.frequencies or (float(self.base) ** (np.arange(0, int(width), 2) / -int(width))).tobytes()
        return scratch.constant(Turns(frequencies), int32)

    def specs(self, operands: Sequence[Any], out: View, scratch: Scratch) -> Iterator[Spec]:
        x, positions = operands
        yield _rope(x, _for_each_row(positions, x), self.turns(x.shape[-1], scratch), out, self.interleaved)


class RotateAndCache(NamedTuple):
    """Its `out` is the cache, and the queries are a further result."""

    name: str
    rotate: Rotate
    cache: Shape
    checked: bool

    @property
    def signature(self) -> Signature:
        return Signature((Operand("qkv"), Operand("positions", Role.INDEX)), keeps_out=True)

    def result_shape(self, shapes: Sequence[Any]) -> Shape:
        qkv, cache = self.rotate.result_shape(shapes), self.cache
        fits = len(cache) == len(qkv) + 1 > 3 and cache[:-3] == (2, *qkv[:-3]) and cache[-1] == qkv[-1]
        if not (fits and 0 not in cache[-3:] and qkv[-3] > 2 * cache[-3] and qkv[-3] % cache[-3] == 0):
            raise ShapeError(
                f"{self.name}: qkv has shape {qkv} and cache {cache}, but they must be [..., heads + 2 * kv_heads, "
                "tokens, width] and [2, ..., kv_heads, capacity, width], with heads a multiple of kv_heads."
            )
        if qkv[-2] > cache[-2]:
            raise ShapeError(f"{self.name}: qkv has {qkv[-2]} tokens but the cache has room for {cache[-2]}.")
        return cache

    def further_results(self, shapes: Sequence[Any], counted: Counted) -> Sequence[View]:
        *batch, heads, tokens, width = shapes[0]
        return [View.dense(counted.promoted, (*batch, heads - 2 * self.cache[-3], tokens, width))]

    def specs(self, operands: Sequence[Any], out: View, scratch: Scratch) -> Iterator[Spec]:
        qkv, positions = operands
        if not qkv.size:
            return
        views = [scratch.results[0], qkv, _for_each_row(positions, qkv), out.subscript(0), out.subscript(1)]
        queries, x, positions, keys, values = merge_axes(views, keep=3)
        turns = self.rotate.turns(x.shape[-1], scratch)
        yield Rope(x, positions, turns, queries, self.rotate.interleaved, keys, values, scratch.faults())


def _for_each_row(positions: View, x: View) -> View:
    return positions.insert_axis(positions.ndim).broadcast(x.shape)


def _rope(x: View, positions: View, turns: View, out: View, interleaved: bool) -> Rope:
    views = in_memory_order([out, x, positions], keep=1)
    out, x, positions = (view.broadcast((1,) * (4 - view.ndim) + view.shape) for view in views)
    return Rope(x, positions, turns, out, interleaved)


def unfused(spec: Rope, scratch: Scratch) -> Iterator[Rope | Gather]:
    """A `Rope` with a cache, as plain ones and scatters."""
    assert spec.keys and spec.values and spec.faults
    heads, kv_heads = spec.out.shape[-3], spec.keys.shape[-3]
    spans = ((0, heads), (heads, kv_heads), (heads + kv_heads, kv_heads))
    q, k, v = (spec.x.narrow(-3, *span) for span in spans)
    q_positions, k_positions, v_positions = (spec.positions.narrow(-3, *span) for span in spans)
    yield _rope(q, q_positions, spec.turns, spec.out, spec.interleaved)
    with scratch.borrow(spec.keys.dtype, k.shape) as rotated:
        yield _rope(k, k_positions, spec.turns, rotated, spec.interleaved)
        for rows, ids, cache in ((rotated, k_positions, spec.keys), (v, v_positions, spec.values)):
            row_axis = rows.ndim - 1
            table = cache.insert_axis(row_axis - 1).broadcast((*rows.shape[:-1], *cache.shape[-2:]))
            yield Gather(rows.insert_axis(row_axis), ids.insert_axis(row_axis), table, spec.faults, scatter=True)
