"""How long a tiled product takes, so that its tile and the split of its depths can be chosen for any shape.

Workgroups are dealt out to the multiprocessors, and the one that gets the most ends last. It runs them in waves of as
many as it holds. A wave of few waits on memory, and a full one on arithmetic. Times are nanoseconds of an H100, on
which the figures were fitted; other GPUs are taken to differ by one factor, and in their number of multiprocessors.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

from ...core.view import ceil_div
from .variants import Matrices, Tile

_SPLITS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32, 48, 64, 96, 128, 256)
_LEAST_STRETCH = 64
# With more waves than this the last one hardly matters. It also bounds the memory of the partial sums.
_MOST_SPLIT_WAVES = 4
# The dispatch that adds up partial sums, and its time for each of them.
_COMBINE, _PARTIAL_SUM = 2500, 0.0017
# The host needs about this long to queue a split product, however quick the GPU is.
_TWO_DISPATCHES = 14000


class Pace(NamedTuple):
    resident: int
    """The workgroups that a multiprocessor holds."""
    arithmetic: float
    """What each of them adds to the time of one depth."""
    latency: float
    """The time that one depth takes however few there are."""

    def wave(self, groups: int) -> float:
        return math.hypot(groups * self.arithmetic, self.latency) if groups else 0


_PACES: dict[str, Pace] = {
    "gemm_128x128x16_16x8u": Pace(2, 65.5, 127),
    "gemm_64x64x16_8x4u": Pace(5, 22.9, 43),
    "gemm_64x64x32_8x4u": Pace(2, 23.5, 23),
    "gemm_32x128x32_8x4u": Pace(2, 22.9, 46),
    "gemm_32x32x32_4x4u": Pace(5, 7.0, 22),
    "gemm_16x64x64_4x4u": Pace(2, 5.0, 16),
    # With a quantised weight.
    "matrices_16x128x64_16x32": Pace(2, 8.5, 11),
    "matrices_32x128x64_32x32": Pace(2, 10, 13),
    "matrices_64x128x64_32x32": Pace(2, 15, 16),
    "matrices_128x128x64_32x64": Pace(2, 19.6, 12),
    "matrices_192x128x64_48x64": Pace(2, 24, 14),
}


def _pace(tile: Tile | Matrices) -> Pace:
    """One that was not measured is estimated from its shape."""
    if tile.name in _PACES:
        return _PACES[tile.name]
    area = tile.bm * tile.bn
    resident = 2 if area > 64 * 64 else 4
    if isinstance(tile, Matrices):
        # Tensor cores wait for their operands, which grow with a tile's sides, and a turn takes about a microsecond.
        return Pace(resident, (tile.bm + tile.bn) / 22, 800 / tile.bk)
    # A thread with few sums spends more of its time reading operands, and so does a small workgroup.
    overhead = 1 + 1 / tile.tm + 1 / tile.tn + 8 / tile.bm + 8 / tile.bn
    return Pace(resident, area * overhead / 280, 600 / tile.bk)


class Estimate(NamedTuple):
    """The better of two is the lesser."""

    nanoseconds: float
    on_gpu: float
    splits: int


@lru_cache(maxsize=1024)
def estimate(tile: Tile | Matrices, multiprocessors: int, batch: int, m: int, k: int, n: int) -> Estimate:
    """With the best split."""
    pace, tiles = _pace(tile), batch * ceil_div(m, tile.bm) * ceil_div(n, tile.bn)

    def with_splits(splits: int) -> Estimate:
        turns = ceil_div(k, splits * tile.bk)
        stretches = ceil_div(k, turns * tile.bk)
        waves, rest = divmod(ceil_div(tiles * stretches, multiprocessors), pace.resident)
        # Starting and finishing a tile take about as long as one more turn.
        multiply = (waves * pace.wave(pace.resident) + pace.wave(rest)) * (turns + 1) * tile.bk
        if stretches == 1:
            return Estimate(multiply, multiply, 1)
        both = multiply + _COMBINE + _PARTIAL_SUM * stretches * batch * m * n
        return Estimate(max(both, _TWO_DISPATCHES), both, splits)

    most = max(min(k // _LEAST_STRETCH, _MOST_SPLIT_WAVES * pace.resident * multiprocessors // tiles), 1)
    return min(with_splits(splits) for splits in _SPLITS if splits <= most)


def best_splits(tile: Tile | Matrices, *sizes: int) -> int:
    """`sizes` are the other arguments of `estimate`."""
    return estimate(tile, *sizes).splits


def quickest(tiles: tuple[Tile | Matrices, ...], *sizes: int) -> int:
    """An index into `tiles`."""
    return min(range(len(tiles)), key=lambda i: estimate(tiles[i], *sizes))
