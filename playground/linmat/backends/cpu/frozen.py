"""`Frozen`: a buffer that never changes, and so can keep what was packed from it."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from ...core.dtypes import NDArray


class Panels(NamedTuple):
    address: int
    memory: NDArray


class Frozen(np.ndarray[Any, np.dtype[Any]]):
    panels: dict[Hashable, Panels]
    """By the kernels and the view that they were packed for."""

    @staticmethod
    def over(buffer: NDArray) -> Frozen:
        frozen = buffer.view(Frozen)
        frozen.panels = {}
        return frozen
