"""The stream that work goes to, and the order between streams.

Every buffer remembers the stream that used it last. Another stream waits for that one before it takes the buffer over.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from cuda.bindings import driver

from ...core.errors import DeviceError
from .context import Context, Event

# CUDA's and DLPack's names for the two default streams.
LEGACY, PER_THREAD = 1, 2

_MAX_STREAMS = 16


class Stream:
    """A stream of the caller's. It may be destroyed once no block uses it, so its last work is marked by an event."""

    def __init__(self, context: Context, address: int) -> None:
        self.address = address
        self.handle = driver.CUstream(address)
        self.users = int(address == LEGACY)
        self.blas: Any = None
        self._context = context
        self._mark = Event(context)
        self._thread = threading.get_ident()

    def mark(self) -> Any:
        """An event that comes after all our work on this stream so far."""
        if self.address == PER_THREAD and self._thread != threading.get_ident():
            # This thread has no name for another's default stream.
            self._context.call(driver.cuCtxSynchronize)
        elif self.users:
            self._context.call(driver.cuEventRecord, self._mark.handle, self.handle)
        return self._mark.handle

    def precede(self, address: int) -> None:
        """Makes the stream at `address` wait for this one."""
        if address != self.address or not self.users or address == PER_THREAD:
            self._context.call(driver.cuStreamWaitEvent, driver.CUstream(address), self.mark(), 0)

    def take(self, block: Any) -> None:
        if block.stream is not None:
            block.stream.precede(self.address)
        block.stream = self


class Streams:
    """The streams of one card. Each thread and each asyncio task has its own current one."""

    def __init__(self, context: Context) -> None:
        self.legacy = Stream(context, LEGACY)
        self._context = context
        self._known: dict[int, Stream] = {}
        self._chosen: ContextVar[Stream | None] = ContextVar("linmat_cuda_stream", default=None)

    def current(self) -> Stream:
        # A task that was started inside a block can outlive it, and the stream too.
        stream = self._chosen.get()
        return stream if stream is not None and stream.users else self.legacy

    @property
    def chosen(self) -> bool:
        return self.current() is self._chosen.get()

    @contextmanager
    def use(self, address: int) -> Iterator[Stream]:
        # A stream that Ctrl-C left counted as in use would be touched after its owner destroyed it.
        stream = outer = None
        try:
            with self._context:
                self.refuse_capture(address)
                stream = self._find(address)
                stream.users += 1
            outer = self._chosen.set(stream)
            yield stream
        finally:
            if outer is not None:
                self._chosen.reset(outer)
            if stream is not None and self._context.failure is None:
                with self._context.lock:
                    try:
                        if stream.users == 1:
                            with self._context:
                                stream.mark()
                    finally:
                        stream.users -= 1

    def refuse_capture(self, address: int) -> None:
        """Another library's graph would keep addresses that our pool hands out again."""
        if address > LEGACY and self._context.call(driver.cuStreamIsCapturing, driver.CUstream(address)):
            raise DeviceError("this stream is being captured into another library's CUDA graph. Use lm.capture.")

    def _find(self, address: int) -> Stream:
        if address in (0, LEGACY):
            return self.legacy
        # A destroyed stream's address is given out again, but its id is not.
        identity = int(self._context.call(driver.cuStreamGetId, driver.CUstream(address)))
        stream = self._known.pop(identity, None) or Stream(self._context, address)
        idle = [key for key, other in self._known.items() if not other.users]
        if len(idle) >= _MAX_STREAMS:
            # Its cuBLASLt handle is destroyed here, and its workspace goes back to the pool.
            self._known.pop(idle[0]).blas = None
        self._known[identity] = stream
        return stream
