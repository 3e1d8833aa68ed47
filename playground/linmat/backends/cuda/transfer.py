"""Copies between host and device through pinned staging, with the host's copy overlapping the card's."""

from __future__ import annotations

import ctypes
import itertools
from collections import deque
from typing import Any

import numpy as np
from cuda.bindings import driver

from ...core.dtypes import NDArray
from .context import Context, Event
from .streams import Stream

_CHUNK_BYTES = 4 << 20
_CHUNKS = 4


class _Chunk:
    def __init__(self, context: Context) -> None:
        self.address = int(context.call(driver.cuMemHostAlloc, _CHUNK_BYTES, 0))
        self.memory = np.ctypeslib.as_array((ctypes.c_uint8 * _CHUNK_BYTES).from_address(self.address))
        self.free = Event(context)


class Staging:
    """Use it inside the context. Host data is uint8. The pinned memory lasts as long as the process."""

    def __init__(self, context: Context) -> None:
        self._call = context.call
        self._chunks = itertools.cycle([_Chunk(context) for _ in range(_CHUNKS)])

    def _next(self) -> _Chunk:
        chunk = next(self._chunks)
        self._call(driver.cuEventSynchronize, chunk.free.handle)
        return chunk

    def _copy(self, function: Any, to: int, source: int, nbytes: int, chunk: _Chunk, stream: Stream) -> None:
        try:
            self._call(function, to, source, nbytes, stream.handle)
        finally:
            # After Ctrl-C too, the next transfer must not use the chunk while this one is under way.
            self._call(driver.cuEventRecord, chunk.free.handle, stream.handle)

    def upload(self, address: int, data: NDArray, stream: Stream) -> None:
        for start in range(0, data.size, _CHUNK_BYTES):
            part, chunk = data[start : start + _CHUNK_BYTES], self._next()
            chunk.memory[: part.size] = part
            self._copy(driver.cuMemcpyHtoDAsync, address + start, chunk.address, part.size, chunk, stream)

    def download(self, address: int, into: NDArray, stream: Stream) -> None:
        coming: deque[tuple[NDArray, _Chunk]] = deque()
        for start in range(0, into.size, _CHUNK_BYTES):
            if len(coming) == _CHUNKS:
                self._land(*coming.popleft())
            part, chunk = into[start : start + _CHUNK_BYTES], self._next()
            self._copy(driver.cuMemcpyDtoHAsync, chunk.address, address + start, part.size, chunk, stream)
            coming.append((part, chunk))
        while coming:
            self._land(*coming.popleft())

    def _land(self, part: NDArray, chunk: _Chunk) -> None:
        self._call(driver.cuEventSynchronize, chunk.free.handle)
        part[:] = chunk.memory[: part.size]
