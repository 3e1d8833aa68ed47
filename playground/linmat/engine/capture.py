"""`capture`: record a function of `Array`s once, and replay it with new inputs."""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

from ..backends.protocol import Buffer, Step
from ..core.errors import ArgumentError, DeviceError, DTypeError, ShapeError
from . import profiling, recording
from .array import Array
from .copying import copy
from .device import Device
from .extents import Extents, first_overlap
from .storage import Extent, Storage, extent_of, require_alive

# A replay that was recorded into others shares its buffers with them, so those of a device take turns.
_locks: dict[Device, threading.RLock] = {}
if hasattr(os, "register_at_fork"):
    # A thread that holds one does not exist in the child.
    os.register_at_fork(after_in_child=_locks.clear)

# A copy is a whole call, which takes the host about as long as this many launches that are ready.
_LAUNCHES_PER_COPY = 2


def capture(fn: Callable[..., Any], *example_arrays: Array) -> Replay:
    """Records what `fn` does to arrays like these, and returns a function that does it again in one launch.

    `fn` is called once, and none of its work runs then. It returns an `Array`, None, or tuples, lists and dictionaries
    of them. Other `Array`s that it uses are read and written where they are, on every replay.
    """
    if not callable(fn) or not example_arrays:
        raise ArgumentError("capture takes a function, and at least one example Array to call it with.")
    return Replay(fn, example_arrays)


def _map_arrays(change: Callable[[Array], Any], result: Any) -> Any:
    if isinstance(result, Array):
        return change(result)
    if isinstance(result, dict):
        return {key: _map_arrays(change, value) for key, value in result.items()}
    if isinstance(result, list | tuple):
        items = [change(value) if type(value) is Array else _map_arrays(change, value) for value in result]
        return type(result)(*items) if hasattr(result, "_fields") else type(result)(items)
    if result is None:
        return None
    raise ArgumentError(
        f"capture: the function must return Arrays, and a replay cannot renew a {type(result).__name__}."
    )


def _require_array(i: int, x: Any) -> None:
    if not isinstance(x, Array):
        raise ArgumentError(f"capture works on Arrays, and argument {i} is a {type(x).__name__}. Use lm.asarray.")


class Replay:
    """A recorded function. It keeps all of its intermediate arrays alive.

    The device's own recording is tied to its buffers, so arguments are copied in, and results out. Where those copies
    would outweigh the work, the launches are instead run one by one on the caller's buffers.
    """

    def __init__(self, fn: Callable[..., Any], examples: Sequence[Array]) -> None:
        for i, x in enumerate(examples):
            _require_array(i, x)
        self.device = examples[0].device
        if any(x.device is not self.device for x in examples):
            raise DeviceError(f"capture: the examples are on {[x.device.name for x in examples]}, not on one device.")
        self._inputs = [x.copy() for x in examples]
        self._backend = self._inputs[0]._storage.backend
        self._record = record = recording.Recording(self._backend)
        self._results: list[Array] = []
        self._adopted: list[Buffer] = []
        self._result = recording.run(record, lambda: _map_arrays(self._adopt, fn(*self._inputs)))
        self._require_nothing_kept()

        self._written = Extents(storage.extent for storage in record.written)
        self._writes = [self._written.overlaps(x._storage.extent) for x in self._inputs]
        used = {id(buffer): buffer for _, buffers in record.steps for buffer in buffers if buffer is not None}
        self._used = Extents(map(extent_of, used.values()))
        # The arguments' memory when it last passed `_check_sharing`. A loop gives the same each time.
        self._cleared: list[tuple[Extent, bool]] = []
        self._launch = self._backend.capture(record.steps) if record.steps else None
        self._renewed = self._results_to_renew()
        copies = len(self._inputs) + sum(self._writes) + len(self._renewed)
        self._rebinds = len(record.steps) < _LAUNCHES_PER_COPY * copies

    def _adopt(self, x: Array) -> Array:
        """The same memory under a storage of our own, so that one which outlives the function can be told."""
        old = x._storage
        if old in self._record.made:
            x = Array(Storage(old.device, old.backend, old.buffer, old.nbytes), x._view)
            self._adopted.append(old.buffer)
        self._results.append(x)
        return x

    def _require_nothing_kept(self) -> None:
        if self._record.made:
            gc.collect()
        if self._record.made:
            raise ArgumentError(
                "capture: the function keeps an Array that it made, which has no values now and would be made anew by "
                "every replay. To update an array, write into it: `w -= lr * g` or `w[...] = new`, not "
                "`w = w - lr * g`. Make caches and other lasting arrays before capturing."
            )

    def _results_to_renew(self) -> list[Array]:
        """Those that the function made and that fill a buffer of their own. A replay can write them anywhere."""
        counts = dict.fromkeys(map(id, self._adopted), 0)
        for buffer in self._adopted:
            counts[id(buffer)] += 1
        alone = [x for x in self._results if counts.get(id(x._storage.buffer)) == 1]
        return [x for x in alone if x._view.is_dense and x.nbytes == x._storage.nbytes]

    def __call__(self, *arrays: Array) -> Any:
        """The function's result for these arrays, in new arrays that no later replay touches."""
        self._check(arrays)
        with _locks.get(self.device) or _locks.setdefault(self.device, threading.RLock()):
            outer = recording.current() if recording.active else None
            if self._rebinds and not outer:
                return self._run_rebound(arrays)
            for given, own in zip(arrays, self._inputs, strict=True):
                copy(given, own, own.dtype)
            if outer:
                self._run([])
                outer.add(self._backend, self._record.steps, self._record.written)
            else:
                self._run([(self._launch, ())] if self._launch else [])
            for given, own, writes in zip(arrays, self._inputs, self._writes, strict=True):
                if writes:
                    copy(own, given, own.dtype)
            return _map_arrays(Array.copy, self._result)

    def _run(self, steps: Sequence[Step]) -> None:
        may_fault = False in [guard() for guard in self._record.guards] or self._record.may_fault
        profiling.run("capture", self.device, self._backend, steps)
        if may_fault:
            recording.expect_faults(self._backend)

    def _run_rebound(self, arrays: Sequence[Array]) -> Any:
        backend, inspected = self._backend, self._record.inspected
        substitutes: dict[int, Buffer] = {}
        stand_ins: dict[int, Storage] = {}
        copied_back = []
        for given, own, writes in zip(arrays, self._inputs, self._writes, strict=True):
            storage = given._storage
            # Frozen memory would take other kernels than those that were recorded.
            if given._view == own._view and not storage.readonly and own._storage not in inspected:
                substitutes[id(own._storage.buffer)] = storage.buffer
                stand_ins[id(own._storage)] = storage
                if writes:
                    storage.forget()
            else:
                copy(given, own, own.dtype)
                if writes:
                    copied_back.append((own, given))
        renewed: dict[int, Array] = {}
        for x in self._renewed:
            old = x._storage
            substitutes[id(old.buffer)] = buffer = backend.allocate(old.nbytes)
            renewed[id(x)] = Array(Storage(self.device, backend, buffer, old.nbytes), x._view)
        find = substitutes.get
        self._run([(launch, [find(id(b), b) for b in buffers]) for launch, buffers in self._record.steps])
        for own, given in copied_back:
            copy(own, given, own.dtype)

        def result(x: Array) -> Array:
            if id(x) in renewed:
                return renewed[id(x)]
            return Array(stand_ins.get(id(x._storage), x._storage), x._view).copy()

        return _map_arrays(result, self._result)

    def _check(self, arrays: Sequence[Array]) -> None:
        require_alive(self._inputs[0]._storage)
        if len(arrays) != len(self._inputs):
            raise ArgumentError(f"the function was captured with {len(self._inputs)} arrays, and given {len(arrays)}.")
        for i, (given, own) in enumerate(zip(arrays, self._inputs, strict=True)):
            if type(given) is not Array or given._view != own._view or given._storage.backend is not self._backend:
                self._require_like(i, given, own)
        if self._written:
            self._check_sharing(arrays)

    def _require_like(self, i: int, given: Array, own: Array) -> None:
        _require_array(i, given)
        if given.shape != own.shape:
            raise ShapeError(f"argument {i} has shape {given.shape}, but was captured with shape {own.shape}.")
        if given.dtype is not own.dtype:
            raise DTypeError(f"argument {i} has dtype {given.dtype}, but was captured with dtype {own.dtype}.")
        if given.device is not self.device:
            raise DeviceError(f"argument {i} is on {given.device}, but was captured on {self.device}.")
        if self._writes[i] and given._view.repeats:
            raise ArgumentError(f"the captured function writes argument {i}, whose elements share memory. Pass a copy.")
        require_alive(given._storage)

    def _check_sharing(self, arrays: Sequence[Array]) -> None:
        """A replay may work on copies of its arguments, so a write must not be meant to show through another name."""
        memory = [(x._storage.extent, x._storage.readonly) for x in arrays]
        if memory == self._cleared:
            return
        clash = first_overlap([extent for extent, _ in memory], self._writes)
        for i, ((extent, readonly), writes) in enumerate(zip(memory, self._writes, strict=True)):
            if writes and readonly:
                raise ArgumentError(f"the captured function writes argument {i}, which is read-only.")
            if i == clash or (self._used if writes else self._written).overlaps(extent):
                raise ArgumentError(
                    f"argument {i} shares memory with another array of the captured function, and one of the two is "
                    "written. Pass a copy."
                )
        self._cleared = memory
