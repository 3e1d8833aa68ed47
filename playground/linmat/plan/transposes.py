"""Copies whose source and output are contiguous along different axes, which GPUs pass through tiles."""

from __future__ import annotations

from typing import NamedTuple

from ..core.view import View, ceil_div
from .specs import Elementwise

# (rows, columns). The narrow ones are for an axis of few elements, such as an image's channels.
_SQUARE, _FLAT, _TALL = (64, 64), (16, 256), (256, 16)
# A smaller copy is over before the way in which it reads could matter.
_LEAST_SIZE = 1 << 15
# A smaller matrix would leave most of a tile empty.
_LEAST_AREA = 512
# Up to this size, a matrix that is in one piece on both sides is read and written by neighbouring threads anyway.
_COMPACT_AREA = 1024
# With fewer rows or columns than this, the threads of a plain copy already share what they read.
_LEAST_SIDE = 5


class Transpose(NamedTuple):
    """out = x, both (*leading, rows, cols). In memory, x's neighbours run down the rows and out's along the columns."""

    x: View
    out: View
    tile: tuple[int, int]

    @property
    def tiles_down(self) -> int:
        return ceil_div(self.out.shape[-2], self.tile[0])

    @property
    def tiles_across(self) -> int:
        return ceil_div(self.out.shape[-1], self.tile[1])


def as_transpose(spec: Elementwise) -> Transpose | None:
    """The spec as a copy in tiles, if it is a copy that gains from them. Any permutation of axes comes down to one."""
    if spec.formula.steps or len(spec.inputs) != 1 or len(spec.outs) != 1:
        return None
    x, out = spec.inputs[0], spec.outs[0]
    if not isinstance(x, View) or x.ndim < 2 or abs(x.strides[-1]) <= 1 or out.size < _LEAST_SIZE:
        return None
    _, closest = min((abs(step), axis) for axis, step in enumerate(x.strides) if step)
    rows, cols = x.shape[closest], x.shape[-1]
    if closest == x.ndim - 1 or min(rows, cols) < _LEAST_SIDE or rows * cols < _LEAST_AREA:
        return None
    if closest == x.ndim - 2 and x.strides[-1] == rows and rows * cols <= _COMPACT_AREA:
        return None
    order = [*(axis for axis in range(x.ndim - 1) if axis != closest), closest, -1]
    tile = _FLAT if rows <= 16 else _TALL if cols <= 16 else _SQUARE
    x, out = (view.permute(order) if view.ndim > 2 else view.insert_axis(0) for view in (x, out))
    return Transpose(x, out, tile)
