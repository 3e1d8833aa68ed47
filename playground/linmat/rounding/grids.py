"""The levels that weights are rounded to, and the scales that are tried for each group."""

from __future__ import annotations

from functools import cache

import numpy as np

from ..core.dtypes import NDArray
from ..core.formats import MOST_TABLE_BITS

_CANDIDATES = 16
_SPAN = 1.3
"""Candidates reach from the scale that suits a Gaussian divided by this, to that scale times this."""


class Grid:
    """Rising int8 levels. They are lopsided, so that a scale of the other sign gives a second grid at no cost."""

    def __init__(self, levels: NDArray, deviation: float | None = None) -> None:
        """A table has a `deviation`: that of the Gaussian which it suits. Without one, the levels are an even grid."""
        self.levels = levels.astype(np.int8)
        self.is_table = deviation is not None
        self._deviation = deviation
        # Whole levels have their boundaries at multiples of a half, so a table of halves finds the nearest exactly.
        halves = np.arange(-256, 256) / 2 + 0.25
        nearest = np.searchsorted((levels[1:] + levels[:-1]) / 2, halves)
        self._nearest = levels[nearest].astype(np.float32)
        self._codes = nearest[::2].astype(np.uint8) if self.is_table else self.levels[nearest[::2]]

    def nearest(self, halves: NDArray) -> NDArray:
        """The nearest level to each float32 value, which is given in halves of the scale and is overwritten."""
        halves += 256
        return self._nearest.take(halves.astype(np.intp), mode="clip")

    def codes(self, levels: NDArray) -> NDArray:
        """As `from_codes` takes them: places in the table, or signed steps."""
        return self._codes.take(levels.astype(np.intp) + 128)

    def candidates(self, groups: NDArray) -> NDArray:
        """float32 scales [candidate, group] for the columns of `groups`, of alternating signs."""
        peaks, top = np.abs(groups).max(0), int(self.levels[-1])
        unclipped = peaks / top
        if self._deviation is None:
            first, last = unclipped, peaks / (top + 1.5)
        else:
            gaussian = np.sqrt(np.square(groups).mean(0)) / np.float32(self._deviation)
            # A group with an outlier is far from Gaussian, and may need a scale that reaches it.
            first, last = gaussian / _SPAN, np.maximum(gaussian * _SPAN, unclipped)
        # With 256 levels there is little error left for a search to remove.
        count = _CANDIDATES // 4 if len(self.levels) == 256 else _CANDIDATES
        scales = first + np.linspace(0, 1, count, dtype=np.float32)[:, None] * (last - first)
        scales[1::2] *= -1
        return np.asarray(scales)


@cache
def even_grid(bits: int) -> Grid:
    middle = 1 << (bits - 1)
    return Grid(np.arange(-middle, middle))


@cache
def gaussian_grid(bits: int) -> Grid:
    """For rotated weights. It is the even grid where the codes are too wide for a table."""
    if bits > MOST_TABLE_BITS:
        return even_grid(bits)
    centres = _lloyd_max(1 << bits)
    # A quarter of a step puts the mirrored grid's levels half-way between these.
    shifted = centres + np.diff(centres).min() / 4
    deviation = 127 / float(shifted[-1])
    return Grid(np.rint(shifted * deviation), deviation)


def _lloyd_max(count: int) -> NDArray:
    """The levels with the least squared error for a standard Gaussian, by Lloyd's iteration."""
    points = np.linspace(-6, 6, 12000)
    density = np.exp(-np.square(points) / 2)
    # The best spacing of many levels follows the density's cube root, so few iterations are left to do.
    share = np.cumsum(np.cbrt(density))
    levels = np.interp((np.arange(count) + 0.5) / count, share / share[-1], points)
    for _ in range(30):
        cells = np.searchsorted((levels[1:] + levels[:-1]) / 2, points)
        levels = np.bincount(cells, density * points) / np.bincount(cells, density)
    return np.asarray(levels)
