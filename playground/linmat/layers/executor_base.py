"""What the executors share: a bounded cache, true statistics, and closing."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Hashable
from typing import Any, NamedTuple, Self

from ..core import options
from ..core.errors import ArgumentError
from ..core.view import Shape
from ..core.weak import WeakSet
from ..engine.device import DeviceLike
from ..engine.profiling import Report
from ..plan.products import Affine
from .routes import route_to, shape_of

LINEAR = Affine("linear", False, None)


class Stats(NamedTuple):
    compiles: int
    """Cache entries made."""
    cache_hits: int
    """Cache entries found."""
    kernels: int
    """Cache entries held now."""


class CallStats(NamedTuple):
    compiled: bool
    """Whether the call made a cache entry."""
    device_ns: int | None
    """The device's own timing, or None where it offers none or has not finished."""
    placement: str
    """Where the work really ran."""


def batch_of(x: Any, weight: Shape | None, bias: Any) -> int:
    """The rows of `x`, once its shape and the bias's are known to fit an [out, in] weight."""
    shapes = [shape_of(x, "linear: x"), weight, shape_of(bias, "linear: bias"), None]
    return math.prod(LINEAR.result_shape(shapes)[:-1])


_executors: WeakSet[ExecutorBase] = WeakSet()


def _renew_locks() -> None:
    for executor in _executors:
        executor._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    # A thread that held a lock does not exist in the child, and would never release it.
    os.register_at_fork(after_in_child=_renew_locks)


class ExecutorBase:
    def __init__(self, device: DeviceLike = None, *, max_entries: int = 64) -> None:
        self.max_entries = options.integer(type(self).__name__, "max_entries", max_entries, minimum=1)
        self._route = route_to(device)
        self._lock = threading.RLock()
        self._entries: dict[Any, set[Any]] = {}
        """The least recently used first. Each holds what was compiled for it alone."""
        self._compiles = self._hits = 0
        self._last: tuple[bool, Report] | None = None
        self._closed = False
        _executors.add(self)

    @property
    def stats(self) -> Stats:
        with self._lock:
            return Stats(self._compiles, self._hits, len(self._entries))

    @property
    def last_call(self) -> CallStats | None:
        """The latest call by any thread, or None before the first. Reading it waits for that call where it can."""
        if self._last is None:
            return None
        compiled, report = self._last
        device_ns = report.timer() if report.timer else None
        return CallStats(compiled, device_ns, report.placement)

    def close(self) -> None:
        """Frees all that the executor holds. It cannot be used again."""
        with self._lock:
            self._closed = True
            self._entries.clear()

    def __enter__(self) -> Self:
        self._require_open()
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._closed else self.stats
        return f"{type(self).__name__}({self._route.name!r}, {state})"

    def _require_open(self) -> None:
        if self._closed:
            raise ArgumentError(f"this {type(self).__name__} is closed. Make a new one.")

    def _held(self, key: Hashable) -> set[Any]:
        """The entry, or a new one that counts only once it is kept."""
        return self._entries.get(key, set())

    def _keep(self, key: Hashable, held: set[Any]) -> bool:
        """Counts a use of an entry, and says whether it is new. Called once the work has succeeded, under the lock."""
        self._require_open()
        new = self._entries.pop(key, None) is None
        self._entries[key] = held
        self._compiles += new
        self._hits += not new
        if len(self._entries) > self.max_entries:
            del self._entries[next(iter(self._entries))]
        return new

    def _finish(self, key: Hashable, held: set[Any], report: Report) -> None:
        with self._lock:
            self._last = self._keep(key, held), report
