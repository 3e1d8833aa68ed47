"""What `Array`'s operators and methods call. `engine/array.py` imports this module, and nothing else above it."""

from __future__ import annotations

from .elementwise import assign, cast, operator
from .products import matmul
from .reductions import cumulative_sum, reduction, spread

__all__ = ["assign", "cast", "cumulative_sum", "matmul", "operator", "reduction", "spread"]
