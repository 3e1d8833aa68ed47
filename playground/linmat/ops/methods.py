"""What `Array`'s operators and methods call. `engine/array.py` imports this module, and nothing else above it."""

from __future__ import annotations

from .elementwise import assign, cast, operator
from .indexing import holds_indices, put_at, take_at
from .products import matmul

__all__ = ["assign", "cast", "holds_indices", "matmul", "operator", "put_at", "take_at"]
