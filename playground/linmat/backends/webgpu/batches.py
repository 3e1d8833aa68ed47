"""The dispatches that wait to be submitted, and the one buffer that holds the parameters of them all."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

import numpy as np

from .driver import PARAMS_ALIGNMENT, PARAMS_BYTES, Driver

T = TypeVar("T")

_PADDING = [bytes(length) for length in range(PARAMS_ALIGNMENT)]


class Parameters:
    """Each distinct block of parameters is uploaded once, and found again by its bytes.

    A loop that repeats its calls writes nothing. One whose sizes move writes its new blocks together, once a submit.
    Each step leaves the books right if Ctrl-C stops the next.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self.offsets: dict[bytes, int] = {}
        """A new dictionary whenever the buffer starts over, so that its identity says whether offsets still hold."""
        self._unsent: list[bytes] = []
        self._sent = self._end = 0

    def has_room(self, nbytes: int) -> bool:
        return self._end + nbytes <= PARAMS_BYTES

    def add(self, block: bytes) -> int | None:
        """The block's offset, or None if the buffer is full."""
        offset, length = self._end, len(block)
        end = offset + length + -length % PARAMS_ALIGNMENT
        if end > PARAMS_BYTES:
            return None
        self._unsent += block, _PADDING[end - offset - length]
        self._end = end
        self.offsets[block] = offset
        return offset

    def send(self) -> None:
        if self._unsent:
            self._driver.write(self._driver.params, self._sent, np.frombuffer(b"".join(self._unsent), np.uint8))
            self._unsent, self._sent = [], self._end

    def start_over(self) -> None:
        """Call it with no dispatch waiting. The queue keeps later writes behind the work that is submitted."""
        self.offsets, self._unsent, self._sent, self._end = {}, [], 0, 0


def grouped(dispatches: Iterable[tuple[T, int, int]], budget: int) -> list[tuple[list[T], int]]:
    """Joins neighbours for as long as their work is within the budget, and their parameters fit the buffer twice.

    Each comes with its work and the bytes of its parameters.
    """
    groups: list[list[T]] = []
    works: list[int] = []
    held = 0
    for dispatch, work, nbytes in dispatches:
        room = nbytes + -nbytes % PARAMS_ALIGNMENT
        if not groups or works[-1] + work > budget or held + room > PARAMS_BYTES // 2:
            groups.append([])
            works.append(0)
            held = 0
        groups[-1].append(dispatch)
        works[-1] += work
        held += room
    return list(zip(groups, works, strict=True))
