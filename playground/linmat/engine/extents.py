"""Overlaps among many buffers, found without comparing every pair."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate

from .storage import Extent


class Extents:
    def __init__(self, extents: Iterable[Extent]) -> None:
        rising = sorted(extent for extent in extents if extent[0] < extent[1])
        self._starts = [start for start, _ in rising]
        self._furthest = list(accumulate((end for _, end in rising), max))

    def __bool__(self) -> bool:
        return bool(self._starts)

    def overlaps(self, extent: Extent) -> bool:
        start, end = extent
        earlier = bisect_left(self._starts, end)
        return earlier > 0 and start < end and self._furthest[earlier - 1] > start


def first_overlap(extents: Sequence[Extent], written: Sequence[bool]) -> int | None:
    """The index of one that overlaps another, where either of the two is written."""
    furthest = furthest_written = 0
    for i in sorted(range(len(extents)), key=extents.__getitem__):
        start, end = extents[i]
        if start < end:
            if start < (furthest if written[i] else furthest_written):
                return i
            if end > furthest:
                furthest = end
            if written[i]:
                furthest_written = end
    return None
