"""What `Array`'s operators and methods call. `engine/array.py` imports this module, and nothing else above it."""

from __future__ import annotations

from .arranging import squeeze
from .dot import dot
from .elementwise import assign, cast, operator
from .indexing import holds_indices, put_at, take_at
from .products import matmul
from .reductions import cumulative_sum, reduction, spread

__all__ = [
    "assign",
    "cast",
    "cumulative_sum",
    "dot",
    "holds_indices",
    "matmul",
    "operator",
    "put_at",
    "reduction",
    "spread",
    "squeeze",
    "take_at",
]
