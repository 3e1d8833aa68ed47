"""What `Array`'s operators and methods call. `engine/array.py` imports this module, and nothing else above it."""

from __future__ import annotations

from .elementwise import assign, cast, operator
from .products import matmul

__all__ = ["assign", "cast", "matmul", "operator"]
