"""`Array.dot`, which is `matmul` up to matrices, and differs from it beyond."""

from __future__ import annotations

import math
from typing import Any

from ..core.errors import ShapeError
from ..engine import host
from ..engine.array import Array
from .arranging import permute_dims, reshape
from .elementwise import operator
from .products import matmul


def dot(a: Array, b: Any) -> Any:
    shape = tuple(b.shape if hasattr(b, "shape") else host.coerce(b, "dot: other")[1].shape)
    if not (a.shape and shape):
        return operator("multiply", a, b)
    if len(shape) <= 2:
        return matmul(a, b)
    *batch, depth, columns = shape
    if depth != a.shape[-1]:
        raise ShapeError(f"dot: the last axis of shape {a.shape} must be as long as the last but one of shape {shape}.")
    # Every row of `a` meets every matrix of `b`, so those matrices go side by side.
    depth_first = permute_dims(b, (len(batch), *range(len(batch)), -1))
    side_by_side = reshape(depth_first, (depth, math.prod(batch) * columns))
    return matmul(a, side_by_side).reshape(*a.shape[:-1], *batch, columns)
