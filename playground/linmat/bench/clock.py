"""Timing queued work. The benchmark is written once, as coroutines, which either block or await."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Callable
from time import perf_counter

from ..core.dtypes import NDArray
from ..engine.array import Array
from ..engine.device import Device, synchronize, synchronize_async

# A run lasts at least this long, so that one wait and the browser's coarse clock hardly count.
RUN_SECONDS = 0.05
_MAX_CALLS = 4096


class Clock:
    """Times work on the host, which is done when its call returns."""

    async def wait(self) -> None:
        """Nothing is queued."""

    async def read(self, array: Array) -> NDArray:
        return array.numpy()

    async def seconds(self, step: Callable[[int], object], runs: int = 3) -> float:
        """The median time of a call. `step` gets a count that never repeats, with which to rotate its data."""
        count = itertools.count()

        async def timed(calls: int) -> float:
            start = perf_counter()
            for _ in range(calls):
                step(next(count))
            await self.wait()
            return perf_counter() - start

        await timed(1)  # Compiles, and waits for whatever came before.
        calls = 1
        elapsed = await timed(calls)
        while elapsed < RUN_SECONDS and calls < _MAX_CALLS:
            # It aims past the mark, so that the next run is likely to be long enough.
            growth = 1.3 * RUN_SECONDS / max(elapsed, 1e-4)
            calls = min(math.ceil(calls * growth), _MAX_CALLS)
            elapsed = await timed(calls)
        further = [await timed(calls) for _ in range(runs - 1)]
        return statistics.median([elapsed, *further]) / calls


class Blocking(Clock):
    def __init__(self, device: Device) -> None:
        self._device = device

    async def wait(self) -> None:
        synchronize(self._device)


class Awaiting(Blocking):
    async def wait(self) -> None:
        await synchronize_async(self._device)

    async def read(self, array: Array) -> NDArray:
        return await array.numpy_async()
