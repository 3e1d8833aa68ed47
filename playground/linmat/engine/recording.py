"""What `capture` collects while it runs a function: launches, and the conditions under which they stay right."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from ..backends.protocol import Backend, Step
from ..core.dtypes import NDArray
from ..core.errors import ArgumentError, DeviceError
from ..core.weak import WeakSet
from . import faults
from .storage import Storage

T = TypeVar("T")


class Recording:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.steps: list[Step] = []
        self.written: set[Storage] = set()
        """What was given as `out`, apart from what the function made."""
        self.made: WeakSet[Storage] = WeakSet()
        """What the function allocated. It holds no values until a replay."""
        self.guards: list[Callable[[], object]] = []
        """Each is called before a replay, and raises if the replay would be wrong. False means that it cannot tell."""
        self.may_fault = False
        """Whether a GPU is left to check indices."""
        self.inspected: set[Storage] = set()
        """Those whose values a guard reads."""

    def add(self, backend: Backend, steps: Sequence[Step], written: Iterable[Storage]) -> None:
        if backend is not self.backend:
            raise DeviceError("capture: all the recorded work must run on the device of the example arrays.")
        self.steps += steps
        for storage in written:
            # Each replay writes it again.
            storage.share()
            if storage not in self.made:
                self.written.add(storage)

    def computes(self, storage: Storage) -> bool:
        """Whether work that is recorded so far writes it, so that its values now are not those that will be read."""
        return storage in self.made or storage in self.written

    def require(self, unchanged: Callable[[], bool], what: str) -> None:
        def guard() -> None:
            if not unchanged():
                raise ArgumentError(f"capture: {what} changed after it was recorded. Capture the function again.")
            # A replay that is itself being recorded hands its conditions on.
            if outer := active and current():
                outer.guards.append(guard)

        self.guards.append(guard)

    def watch(self, values: NDArray, what: str) -> None:
        """Host data is recorded by value, so a replay first checks that it still has that value."""
        before = values.tobytes()
        self.require(lambda: values.tobytes() == before, f"{what}, host data of shape {np.shape(values)},")


active: dict[int, Recording] = {}
"""By thread. Calls test this first, because it is nearly always empty."""


def _forget_other_threads() -> None:
    for thread in active.keys() - {threading.get_ident()}:
        del active[thread]


if hasattr(os, "register_at_fork"):
    # A child's new threads get the ids of the parent's, and their work would be recorded instead of run.
    os.register_at_fork(after_in_child=_forget_other_threads)


def current() -> Recording | None:
    return active.get(threading.get_ident())


def run(record: Recording, function: Callable[[], T]) -> T:
    """Calls `function` with its work going to `record`. It is no context manager, which Ctrl-C could leave open."""
    if current():
        raise ArgumentError("capture cannot record inside a recording. Capture the inner function first, and call it.")
    thread = threading.get_ident()
    try:
        active[thread] = record
        return function()
    finally:
        active.pop(thread, None)


def expect_faults(backend: Backend) -> None:
    """Notes that the work that was just launched, or recorded, leaves it to a GPU to check indices."""
    if record := current():
        record.may_fault = True
    elif not backend.host_memory:
        faults.unchecked.add(backend)


def refuse(what: str) -> None:
    """For whatever needs an array's values on the host, which a recording does not have."""
    if active and current():
        raise DeviceError(
            f"{what} is a read-back, which capture cannot record: nothing has run yet, and a replay would skip it. "
            "Keep the data in Arrays, return them, and read them outside the function."
        )
