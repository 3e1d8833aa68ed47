"""The plan for `attention`, and what its lowerings share."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..core.dtypes import DType, float32
from ..core.errors import IndexingError, ShapeError
from ..core.promotion import Operand, Role, Signature
from ..core.view import Shape, View, broadcast_shapes, ceil_div, merge_axes
from . import symbols
from .elementwise import apply
from .specs import Attention, Scratch, Spec

MAX_WIDTH = 1024
"""A GPU holds a head's query and sums in one workgroup."""


class Attend(NamedTuple):
    name: str
    causal: bool = False
    scale: float | None = None
    length: int | None = None
    """The count of keys, if it was given as a number."""
    mask_dtype: DType = float32
    """What a mask becomes if it is host data."""
    checked: bool = True
    """False if the length is an operand, which only the device can check."""

    @property
    def signature(self) -> Signature:
        mask = Operand("mask", Role.MASK, self.mask_dtype)
        return Signature((Operand("q"), Operand("k"), Operand("v"), mask, Operand("length", Role.INDEX)))

    def result_shape(self, shapes: Sequence[Any]) -> Shape:
        q, k, v, mask, length = shapes
        if min(len(q), len(k), len(v)) < 2:
            raise _misfit(shapes, "each must be [..., heads, tokens, width], or [tokens, width] for one head")
        if q[-1] != k[-1]:
            raise _misfit(shapes, "q and k must have one width")
        if not (0 < q[-1] <= MAX_WIDTH and v[-1] <= MAX_WIDTH):
            raise _misfit(shapes, f"the width of a head must be from 1 to {MAX_WIDTH}")
        if k[-2] != v[-2] or _heads(k) != _heads(v):
            raise _misfit(shapes, "k and v must have the same heads and tokens, in the order [heads, tokens, width]")
        if _heads(q) % _heads(k) if _heads(k) else _heads(q):
            raise _misfit(shapes, f"q's {_heads(q)} heads must be a multiple of the {_heads(k)} of k and v")
        batch = broadcast_shapes(q[:-3], k[:-3], v[:-3])
        if batch is None:
            raise _misfit(shapes, "the axes before the heads must broadcast")
        rows = (*batch, _heads(q), q[-2]) if max(len(q), len(k), len(v)) > 2 else (q[-2],)
        if mask is not None and broadcast_shapes(mask, (*rows, k[-2])) != (*rows, k[-2]):
            raise ShapeError(f"attention: mask has shape {mask} but must broadcast to the scores' {(*rows, k[-2])}.")
        if length is not None and math.prod(length) != 1 and broadcast_shapes(length, batch) != batch:
            raise ShapeError(f"attention: length has shape {length} but must be one number, or have the shape {batch}.")
        if length is not None and not k[-2]:
            raise _misfit(shapes, "a length needs room for at least one key")
        if self.length is not None and not 0 <= self.length <= k[-2]:
            raise wrong_length(self.length, k[-2])
        return (*rows, v[-1])

    def specs(self, operands: Sequence[Any], out: View, scratch: Scratch) -> Iterator[Spec]:
        q, k, v, mask, length = operands
        capacity, shared_heads = k.shape[-2], _heads(k.shape)
        keys = capacity if self.length is None else self.length
        if not keys:
            yield apply(None, [0.0], out)
            return
        if out.ndim == 2:
            out = out.insert_axis(0)
        *batch, heads, queries, _ = out.shape
        views = {"out": out, "q": q.broadcast((*batch, heads, queries, q.shape[-1]))}
        for name, view in (("k", k), ("v", v)):
            views[name] = view.broadcast((*batch, shared_heads, *view.shape[-2:])).narrow(-2, 0, keys)
        if mask is not None:
            views["mask"] = mask.broadcast((*batch, heads, queries, capacity)).narrow(-1, 0, keys)
        if length is not None:
            each = (length.permute([]) if length.size == 1 else length).broadcast(tuple(batch))
            views["length"] = each._replace(shape=(*batch, shared_heads, 1, 1), strides=(*each.strides, 0, 0, 0))
        grouped = merge_axes([_in_groups(view, shared_heads) for view in views.values()], keep=3)
        scale = symbols.apply(_usual_scale, q.shape[-1]) if self.scale is None else self.scale
        faults = None if length is None else scratch.faults()
        yield Attention(scale=scale, causal=self.causal, faults=faults, **dict(zip(views, grouped, strict=True)))


def _usual_scale(width: int) -> float:
    return 1 / math.sqrt(width)


def _heads(shape: Shape) -> int:
    return shape[-3] if len(shape) > 2 else 1


def _misfit(shapes: Sequence[Shape], rule: str) -> ShapeError:
    return ShapeError(f"attention: q has shape {shapes[0]}, k {shapes[1]} and v {shapes[2]}, but {rule}.")


def _in_groups(view: View, groups: int) -> View:
    """(..., heads, tokens, width) as (..., groups, heads of a group, tokens, width)."""
    *batch, heads, tokens, width = view.shape
    *steps, head_step, token_step, col_step = view.strides
    members = heads // groups
    return view._replace(
        shape=(*batch, groups, members, tokens, width),
        strides=(*steps, members * head_step, head_step, token_step, col_step),
    )


def wrong_length(length: int, capacity: int) -> IndexingError:
    return IndexingError(f"attention: length is {length} but must be from 0 to {capacity}, the keys that k holds.")


def views_of(spec: Attention) -> dict[str, View]:
    """The views that share the batch axes and are present, by their field's name, the output first."""
    views = {"out": spec.out, "q": spec.q, "k": spec.k, "v": spec.v, "mask": spec.mask, "length": spec.length}
    return {name: view for name, view in views.items() if view is not None}


def part_pitch(width: int) -> int:
    """The numbers that one split of the keys leaves for a query.

    They are its weighted sums of values, padded to a run of four, then a run with its largest score and its sum of
    weights. A weight is exp(score - largest).
    """
    return 4 * ceil_div(width, 4) + 4
