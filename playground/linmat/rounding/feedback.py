"""`Feedback`: carries the errors of the inputs that are rounded over to those that are not yet."""

from __future__ import annotations

import numpy as np

from ..core.dtypes import NDArray
from ..engine.array import Array
from ..ops.creation import zeros
from ..ops.products import gemm
from . import search
from .grids import Grid
from .search import Choice

_TILE = 128
"""The longest run of inputs that the host rounds before the device passes their errors on."""


class Feedback:
    """With H = L Lᵀ, the cost of the errors E is ‖E L‖². Column j of E L holds only the errors from input j on, so the
    inputs are rounded from the last to the first, and each cancels what it can of its own column.
    """

    def __init__(self, factor: Array, values: NDArray) -> None:
        """`values` is [input, row]. The products run on the device of `factor`, which is L."""
        self._factor = factor
        self._values = values
        self._errors = zeros(values.shape, "float32", factor.device)

    def targets(self, run: slice) -> NDArray:
        """The values of this run, moved to make up for the errors of all later inputs."""
        self._tile = self._factor[run, run].numpy()
        if run.stop == len(self._values):
            return self._values[run]
        carried = gemm(self._factor[run.stop :, run], self._errors[run.stop :], trans_a=True).numpy()
        return np.asarray(self._values[run] + carried / self._tile.diagonal()[:, None])

    def round(self, grid: Grid, run: slice, targets: NDArray, scales: NDArray) -> Choice:
        """Rounds the group whose `targets` were last asked for, with the best of the `scales` [candidate, row]."""
        if len(targets) <= _TILE:
            return self._round_tile(grid, run, targets, scales)
        # So long a group has little to gain from a lucky scale, and all its candidates would cost much.
        levels, best = search.nearest(grid, targets, scales)
        for start in reversed(range(run.start, run.stop, _TILE)):
            tile = slice(start, min(start + _TILE, run.stop))
            choice = self._round_tile(grid, tile, self.targets(tile), best[None])
            levels[tile.start - run.start : tile.stop - run.start] = choice.levels
        return Choice(levels, best)

    def _round_tile(self, grid: Grid, run: slice, targets: NDArray, scales: NDArray) -> Choice:
        choice = search.with_feedback(grid, self._values[run], targets, scales, self._tile)
        self._errors[run] = self._values[run] - choice.levels * choice.scales
        return choice
