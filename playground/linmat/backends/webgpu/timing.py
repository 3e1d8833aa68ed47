"""Reads the timestamps of one call, no sooner than they are asked for."""

from __future__ import annotations

import asyncio
import contextlib

import numpy as np

from ...core.errors import DeviceError
from ..protocol import Backend, Buffer
from .driver import Stamps

# A call may take several submits. The first has its times at the start of the buffer, and the latest at this offset.
_LATER = 256
STAMP_BYTES = _LATER + 16


class Stopwatch:
    def __init__(self, backend: Backend, stamps: Buffer, tick_ns: float) -> None:
        self._backend = backend
        self._stamps = stamps
        self._tick_ns = tick_ns
        self._ticks = np.zeros(STAMP_BYTES // 8, np.uint64)
        self._submits = 0
        self._task: asyncio.Future[None] | None = None

    def next_submit(self) -> Stamps:
        self._submits += 1
        return self._stamps.handle, _LATER if self._submits > 1 else 0

    def stop(self) -> None:
        """Called once the batch is submitted. Where a read could not wait later, it starts now."""
        if not self._backend.can_block() and asyncio._get_running_loop():
            self._task = asyncio.ensure_future(self._read_async())

    async def _read_async(self) -> None:
        with contextlib.suppress(DeviceError):
            await self._backend.read_async(self._stamps, 0, self._ticks)
        self._stamps = None

    def __call__(self) -> int | None:
        if self._stamps is not None and self._task is None and self._backend.can_block():
            with contextlib.suppress(DeviceError):
                self._backend.read(self._stamps, 0, self._ticks)
            self._stamps = None
        start, end = int(self._ticks[0]), int(self._ticks[-1 if self._submits > 1 else 1])
        return round((end - start) * self._tick_ns) if self._submits and 0 < start <= end else None
