"""`capture`: record a function of `Array`s once, and replay it with new inputs."""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

from ..backends.protocol import Buffer
from ..core.errors import ArgumentError, DeviceError, DTypeError, ShapeError
from ..ops import elementwise
from . import array, profiling, recording
from .call import distance
from .device import Device
from .storage import Storage, require_alive

# A replay that was recorded into others shares its buffers with them, so those of a device take turns.
_locks: dict[Device, threading.RLock] = {}
if hasattr(os, "register_at_fork"):
    # A thread that holds one does not exist in the child.
    os.register_at_fork(after_in_child=_locks.clear)


def capture(fn: Callable[..., Any], *example_arrays: array.Array) -> Replay:
    """Records what `fn` does to arrays like these, and returns a function that does it again in one launch.

    `fn` is called once, and none of its work runs then. It returns an `Array`, None, or tuples, lists and dictionaries
    of them. Other `Array`s that it uses are read and written where they are, on every replay.
    """
    if not callable(fn) or not example_arrays:
        raise ArgumentError("capture takes a function, and at least one example Array to call it with.")
    return Replay(fn, example_arrays)


def _map_arrays(change: Callable[[array.Array], Any], result: Any) -> Any:
    if isinstance(result, array.Array):
        return change(result)
    if isinstance(result, dict):
        return {key: _map_arrays(change, value) for key, value in result.items()}
    if isinstance(result, list | tuple):
        items = [_map_arrays(change, value) for value in result]
        return type(result)(*items) if hasattr(result, "_fields") else type(result)(items)
    if result is None:
        return None
    raise ArgumentError(
        f"capture: the function must return Arrays, and a replay cannot renew a {type(result).__name__}."
    )


def _require_arrays(arguments: Sequence[Any]) -> None:
    for i, x in enumerate(arguments):
        if not isinstance(x, array.Array):
            raise ArgumentError(f"capture works on Arrays, and argument {i} is a {type(x).__name__}. Use lm.asarray.")


class Replay:
    """A recorded function. It keeps all of its intermediate arrays alive."""

    def __init__(self, fn: Callable[..., Any], examples: Sequence[array.Array]) -> None:
        _require_arrays(examples)
        self.device = examples[0].device
        if any(x.device is not self.device for x in examples):
            raise DeviceError(f"capture: the examples are on {[x.device.name for x in examples]}, not on one device.")
        self._inputs = [x.copy() for x in examples]
        self._backend = self._inputs[0]._storage.backend
        self._record = recording.Recording(self._backend)
        self._result = recording.run(self._record, lambda: _map_arrays(self._adopt, fn(*self._inputs)))
        if self._record.made:
            gc.collect()
        if self._record.made:
            raise ArgumentError(
                "capture: the function keeps an Array that it made, which has no values now and would be made anew by "
                "every replay. Make lasting arrays before capturing, for instance by calling the function once."
            )
        self._updated = [self._among(x._storage.buffer, self._record.written) for x in self._inputs]
        self._used = list({id(b): b for _, buffers in self._record.steps for b in buffers if b is not None}.values())
        self._launch = self._backend.capture(self._record.steps) if self._record.steps else None

    def _adopt(self, x: array.Array) -> array.Array:
        """The same memory under a storage of our own, so that one which outlives the function can be told."""
        old = x._storage
        return (
            array.Array(Storage(old.device, old.backend, old.buffer, old.nbytes), x._view)
            if old in self._record.made
            else x
        )

    def _among(self, buffer: Buffer, others: Sequence[Buffer]) -> bool:
        return any(distance(self._backend, buffer, other) is not None for other in others)

    def __call__(self, *arrays: array.Array) -> Any:
        """The function's result for these arrays, in new arrays that no later replay touches."""
        self._check(arrays)
        with _locks.setdefault(self.device, threading.RLock()):
            for given, own in zip(arrays, self._inputs, strict=True):
                elementwise.copy(given, out=own, dtype=own.dtype)
            for guard in self._record.guards:
                guard()
            self._run()
            for given, own, updated in zip(arrays, self._inputs, self._updated, strict=True):
                if updated:
                    elementwise.copy(own, out=given, dtype=own.dtype)
            return _map_arrays(array.Array.copy, self._result)

    def _run(self) -> None:
        if outer := recording.active and recording.current():
            outer.add(self._backend, self._record.steps, self._record.written)
            outer.guards += self._record.guards
        elif self._launch is None:
            return
        elif profiling.active:
            with self._backend.timed() as timer:
                self._launch.run(())
            profiling.record_call(profiling.Call("capture", self._launch.kernel, self.device, timer))
        else:
            self._launch.run(())

    def _check(self, arrays: Sequence[array.Array]) -> None:
        require_alive(self._inputs[0]._storage)
        if len(arrays) != len(self._inputs):
            raise ArgumentError(f"the function was captured with {len(self._inputs)} arrays, and given {len(arrays)}.")
        _require_arrays(arrays)
        for i, (given, own) in enumerate(zip(arrays, self._inputs, strict=True)):
            if given.shape != own.shape:
                raise ShapeError(f"argument {i} has shape {given.shape}, but was captured with shape {own.shape}.")
            if given.dtype is not own.dtype:
                raise DTypeError(f"argument {i} has dtype {given.dtype}, but was captured with dtype {own.dtype}.")
            if given.device is not self.device:
                raise DeviceError(f"argument {i} is on {given.device}, but was captured on {self.device}.")
            require_alive(given._storage)
            self._check_sharing(i, arrays)

    def _check_sharing(self, i: int, arrays: Sequence[array.Array]) -> None:
        """A replay works on copies of its arguments, so a write must not be meant to show through another name."""
        storage = arrays[i]._storage
        if self._updated[i]:
            if storage.readonly:
                raise ArgumentError(f"the captured function writes argument {i}, which is read-only.")
            others = [*self._used, *(x._storage.buffer for j, x in enumerate(arrays) if j != i)]
        else:
            others = self._record.written
        if self._among(storage.buffer, others):
            raise ArgumentError(
                f"argument {i} shares memory with another array of the captured function, and one of the two is "
                "written. Pass a copy."
            )
