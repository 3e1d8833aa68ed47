"""Device memory: a pool of our own, ordered by stream, and memory that is borrowed from other libraries."""

from __future__ import annotations

import contextlib
from collections import deque
from functools import partial
from typing import Any

from cuda.bindings import driver

from ...core.errors import LinmatError, OutOfMemoryError
from ..sizes import size_class
from .context import Context, Event
from .streams import PER_THREAD, Stream

# A larger block goes straight back to the driver, so that other libraries can have it.
_MAX_POOLED_BYTES = 1 << 30
_MAX_IDLE_BYTES = 2 << 30
# Memory that another stream may still use is held back, and released after one wait for this much of it.
_MAX_HELD_BYTES = 256 << 20


class Block:
    """A range of device memory. `address` is aligned to 256 bytes, and the data lies from `start` to `nbytes`."""

    __slots__ = ("address", "nbytes", "start", "stream")

    def __init__(self, address: int, nbytes: int, stream: Stream | None = None, start: int = 0) -> None:
        self.address = address
        self.nbytes = nbytes
        self.stream = stream
        self.start = start


class Buffer:
    """A block in use. When this is dropped, `release` gets the block, in any thread and at any point."""

    __slots__ = ("__del__", "block")

    def __init__(self, block: Block, release: Any) -> None:
        self.block = block
        # A finaliser that is written in Python would swallow a Ctrl-C that arrived in it.
        self.__del__ = partial(release, block)

    @property
    def extent(self) -> tuple[int, int]:
        return self.block.address + self.block.start, self.block.address + self.block.nbytes


class Pool:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._idle: dict[int, list[Block]] = {}
        # If only a dropped reference cycle held a block, the collector would destroy its stream's event.
        self._all: set[Block] = set()
        self._held: list[Block] = []
        self._borrowed: deque[tuple[Block, object]] = deque()
        self._returning: deque[tuple[Event, object]] = deque()
        self._returning_now = False
        # Blocks wait here until the card is idle, so that Ctrl-C during that wait loses none.
        self._to_free: deque[Block] = deque()

    def take(self, nbytes: int) -> Buffer:
        # What is never pooled need not be rounded up, which could keep it from fitting.
        size = size_class(nbytes) if nbytes <= _MAX_POOLED_BYTES else nbytes + -nbytes % 256
        try:
            # A pop and an append are atomic, so the usual case takes no lock.
            idle = self._idle[size]
            return Buffer(idle.pop(), idle.append)
        except (KeyError, IndexError):
            pass
        with self._context:
            self.tidy()
            if self._idle.get(size):
                return self.take(nbytes)
            try:
                block = Block(self._allocate(size), size)
            except OutOfMemoryError:
                self.tidy(everything=True)
                block = Block(self._allocate(size), size)
        self._all.add(block)
        return Buffer(block, self._discard if size > _MAX_POOLED_BYTES else self._idle.setdefault(size, []).append)

    def hold_back(self, buffer: Buffer) -> None:
        """Notes that a stream which we do not follow may use the buffer, so that it is not reused without a wait."""
        idle = self._idle.get(buffer.block.nbytes)
        if idle is not None and buffer.__del__.func == idle.append:
            buffer.__del__ = partial(self._held.append, buffer.block)

    def _allocate(self, size: int) -> int:
        with contextlib.suppress(OutOfMemoryError):
            if size < 1 << 62:
                return int(self._context.call(driver.cuMemAlloc, size))
        free, total = self._context.call(driver.cuMemGetInfo)
        raise OutOfMemoryError(
            f"cuda:{self._context.ordinal}: cannot allocate {size:,} bytes, with {free:,} of {total:,} free. "
            "Drop arrays, or empty the cache of another library that shares the card."
        )

    def _discard(self, block: Block) -> None:
        # A context that is lost, or a process that is ending, takes its memory with it.
        self._to_free.append(block)
        try:
            with self._context:
                self._free()
        except (LinmatError, AttributeError, TypeError):
            return

    def _free(self) -> None:
        if count := len(self._to_free):
            self._context.call(driver.cuCtxSynchronize)
        # A finaliser may break in here, and free the rest.
        with contextlib.suppress(IndexError):
            for _ in range(count):
                block = self._to_free.popleft()
                self._all.discard(block)
                self._context.call(driver.cuMemFree, block.address)

    def borrow(self, block: Block, owner: object) -> Buffer:
        """Another library's memory. `owner` keeps it alive, until our last work on it is done."""

        def release(block: Block) -> None:
            self._borrowed.append((block, owner))
            # A finaliser must not wait for another thread, nor break into this one's own return.
            if not self._returning_now and self._context.lock.acquire(blocking=False):
                try:
                    with self._context:
                        self.return_borrowed()
                except (LinmatError, AttributeError, TypeError):
                    return
                finally:
                    self._context.lock.release()

        self._all.add(block)
        return Buffer(block, release)

    def return_borrowed(self) -> None:
        self._returning_now = True
        try:
            self._return_finished()
        finally:
            self._returning_now = False

    def _return_finished(self) -> None:
        while self._borrowed:
            block, owner = self._borrowed.popleft()
            self._all.discard(block)
            if block.stream is not None and not self._context.done(block.stream.mark()):
                # The stream's own mark moves on with later work, so a busy stream would never reach it.
                event, stream = Event(self._context), block.stream
                if stream.users and stream.address != PER_THREAD:
                    self._context.call(driver.cuEventRecord, event.handle, stream.handle)
                    self._returning.append((event, owner))
                else:
                    self._context.call(driver.cuEventSynchronize, stream.mark())
        while self._returning and self._context.done(self._returning[0][0].handle):
            self._returning.popleft()

    def tidy(self, everything: bool = False) -> None:
        """Takes back held blocks, and frees idle ones past the budget. Call it inside the context."""
        held = self._held.copy()
        if everything or sum(block.nbytes for block in held) > _MAX_HELD_BYTES:
            self._context.call(driver.cuCtxSynchronize)
            for _ in held:
                block = self._held.pop(0)
                self._idle[block.nbytes].append(block)
        self.return_borrowed()
        excess = self.idle_bytes - (0 if everything else _MAX_IDLE_BYTES)
        for size, blocks in sorted(self._idle.copy().items(), reverse=True):
            with contextlib.suppress(IndexError):
                while excess > 0:
                    self._to_free.append(blocks.pop())
                    excess -= size
        self._free()

    @property
    def idle_bytes(self) -> int:
        return sum(size * len(blocks) for size, blocks in self._idle.copy().items())
