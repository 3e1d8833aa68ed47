"""GPU buffers, reused by size class."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial

from ...core.errors import OutOfMemoryError
from ..sizes import size_class
from .driver import Driver, Handle

_MAX_IDLE_BYTES = 1 << 30
_MAX_IDLE_BUFFERS = 512


class PooledBuffer:
    __slots__ = ("__del__", "handle", "size")

    def __init__(self, handle: Handle, size: int, returned: deque[tuple[Handle, int]]) -> None:
        self.handle = handle
        self.size = size
        # A finaliser runs in any thread, at any point, so it only leaves a note. One written in Python would also
        # swallow a Ctrl-C that arrived in it.
        self.__del__ = partial(returned.append, (handle, size))

    @property
    def extent(self) -> tuple[int, int]:
        return id(self), id(self) + 1


class Pool:
    """A buffer may be handed out again while work on it is queued, because the queue keeps its order.

    Python delivers Ctrl-C at calls and at the turns of loops, so the books are changed with neither in between.
    """

    def __init__(self, driver: Driver, before_destroy: Callable[[Handle], None]) -> None:
        self._driver = driver
        self._before_destroy = before_destroy
        self._returned: deque[tuple[Handle, int]] = deque()
        # If only a dropped reference cycle held a handle, the collector would finalise it before it came back here.
        self._all: set[Handle] = set()
        self._by_size: dict[int, dict[Handle, None]] = {}
        self._oldest_first: dict[Handle, int] = {}
        self._budget = min(_MAX_IDLE_BYTES, 2 * driver.limits.buffer_bytes)
        self.idle_bytes = 0

    def take(self, nbytes: int) -> PooledBuffer:
        returned = self._returned
        # In a loop, the buffer that was dropped last usually fits. Other threads only append, so the first stays first.
        if len(returned) == 1 and returned[0][1] == size_class(nbytes):
            handle, size = returned.popleft()
            return PooledBuffer(handle, size, returned)
        size = min(size_class(nbytes), self.require_room(nbytes))
        self._collect()
        if size in self._by_size:
            handle = next(reversed(self._by_size[size]))
            self._remove(handle)
            self.trim()
        else:
            self.trim()
            handle = self._driver.create_buffer(size)
        self._all.add(handle)
        return PooledBuffer(handle, size, self._returned)

    def require_room(self, nbytes: int, what: str = "an array") -> int:
        """The size of the largest buffer, which must hold `nbytes`."""
        limit = self._driver.limits.buffer_bytes // 256 * 256
        if nbytes > limit:
            raise OutOfMemoryError(
                f"{what} of {nbytes:,} bytes is past this device's buffer limit of {limit:,} bytes. "
                'Work on parts of it, use a half dtype, or use device="cpu".'
            )
        return limit

    def trim(self, everything: bool = False) -> None:
        """Destroys the buffers that have been idle longest, until the rest are within the budget."""
        self._collect()
        while self._oldest_first and (
            everything or self.idle_bytes > self._budget or len(self._oldest_first) > _MAX_IDLE_BUFFERS
        ):
            handle = next(iter(self._oldest_first))
            self._before_destroy(handle)
            self._remove(handle)
            self._driver.destroy_buffer(handle)
            self._all.discard(handle)

    def _collect(self) -> None:
        while self._returned:
            handle, size = self._returned[0]
            del self._returned[0]
            if size not in self._by_size:
                self._by_size[size] = {}
            self._by_size[size][handle] = None
            self._oldest_first[handle] = size
            self.idle_bytes += size

    def _remove(self, handle: Handle) -> None:
        size = self._oldest_first[handle]
        del self._oldest_first[handle]
        self.idle_bytes -= size
        del self._by_size[size][handle]
        if not self._by_size[size]:
            del self._by_size[size]
