"""The driver on a browser's WebGPU, from Pyodide. browser.js is its other half."""

from __future__ import annotations

import array
import itertools
import json
from collections.abc import Awaitable, Sequence
from functools import cache, partial
from importlib import resources
from typing import Any

from pyodide.code import run_js
from pyodide.ffi import JsException, can_run_sync, create_once_callable, run_sync

from ...core.dtypes import NDArray
from ...core.errors import DeviceError, DeviceLostError, OutOfMemoryError
from ..protocol import CANNOT_BLOCK
from ..sizes import size_class
from .driver import LIMIT_NAMES, PARAMS_BYTES, Batch, CompileError, Driver, Found, Handle, Limits, Stamps, word_range
from .identity import Identity

# Allocations from this size on wait for the browser's answer, so that running out of memory spares the other arrays.
_CHECKED_ALLOCATION = 16 << 20

# Where a call can block, a large upload passes through a few mapped buffers of this size, which are used in turn.
_STAGE_BYTES = 8 << 20

# How browser.js starts the answer to a read that found no memory to go through. The device is unharmed.
_NO_ROOM = "no room: "

_MISSING = {
    "api": "this browser has no WebGPU here. It needs a recent Chrome, Edge, Firefox or Safari, on https or localhost.",
    "adapter": "this browser offers no WebGPU adapter. Turn on hardware acceleration, or update the GPU's driver.",
}

_found: Sequence[Found] | str | None = None


@cache
def _helper() -> Any:
    return run_js((resources.files(__package__) / "browser.js").read_text(encoding="utf-8"))


def find() -> Sequence[Found]:
    if _found is None and can_run_sync():
        run_sync(discover())
    if _found is None:
        raise DeviceError(f"WebGPU has not been opened. {CANNOT_BLOCK}")
    if isinstance(_found, str):
        raise DeviceError(_found)
    return _found


async def discover() -> None:
    global _found
    if _found is not None:
        return
    try:
        info = json.loads(await _helper().describe())
    except JsException as error:
        _found = f"this browser's WebGPU failed: {error}"
        return
    if "missing" in info:
        _found = _MISSING[info["missing"]]
        return
    adapter = Identity(**info)
    notes = _Stored(adapter.key, await _read_notes(adapter))
    if _found is None:
        _found = [Found("webgpu", adapter.description, adapter.is_software, notes, _open, _open_async, adapter.family)]


async def _read_notes(adapter: Identity) -> str:
    text: str = await _helper().readNotes(adapter.key)
    if not text and adapter.key != adapter.name:
        # Version 0.1.0 kept them by name alone. The first anonymous adapter to find them there takes them over.
        text = await _helper().readNotes(adapter.name)
        if text and await _helper().writeNotes(adapter.key, text):
            await _helper().writeNotes(adapter.name, "")
    return text


class _Stored:
    """`Notes` in the site's IndexedDB. They are read along with the adapter, so that opening need not wait for them."""

    def __init__(self, adapter: str, text: str) -> None:
        self._adapter, self._text = adapter, text

    def read(self) -> str:
        return self._text

    async def write(self, text: str, block: bool) -> bool:
        self._text = text
        saved = _helper().writeNotes(self._adapter, text)
        return bool(run_sync(saved) if block else await saved)


def _open(full: bool) -> Driver:
    if not can_run_sync():
        raise DeviceError(f"the WebGPU device is not open, or was lost. {CANNOT_BLOCK}")
    driver: Driver = run_sync(_open_async(full))
    return driver


async def _open_async(full: bool) -> Driver:
    driver = BrowserDriver()
    await driver.open(full)
    return driver


class _Object:
    """The id of a JavaScript object, which is released with the next batch after this is dropped."""

    __slots__ = ("__del__", "id")

    def __init__(self, id: int, dropped: list[int]) -> None:
        self.id = id
        # A finaliser written in Python would swallow a Ctrl-C that arrived in it.
        self.__del__ = partial(dropped.append, id)


class BrowserDriver:
    def __init__(self) -> None:
        self.limits = Limits()
        self.tick_ns: float | None = None
        self.features: frozenset[str] = frozenset()
        self.failure: str | None = None
        self._js: Any = None
        self._ids = itertools.count(1)
        self._dropped: list[int] = []
        self.params: Handle = next(self._ids)

    async def open(self, full: bool) -> None:
        try:
            self._js = await _helper().open(full, ",".join(LIMIT_NAMES), create_once_callable(self._fail))
        except JsException as error:
            raise DeviceError(f"the browser could not open its GPU: {error}") from error
        self._js.createParams(self.params, PARAMS_BYTES)
        self.limits = Limits(*(int(getattr(self._js.device.limits, name)) for name in LIMIT_NAMES))
        self.features = frozenset(self._js.features().split() if full else [])
        self.tick_ns = 1.0 if self._js.device.features.has("timestamp-query") else None

    def _fail(self, message: str) -> None:
        self.failure = message

    def can_block(self) -> bool:
        return bool(can_run_sync())

    def create_buffer(self, nbytes: int) -> int:
        handle, wait = next(self._ids), nbytes >= _CHECKED_ALLOCATION and can_run_sync()
        verdict = self._js.createBuffer(handle, nbytes, wait)
        if wait and (message := run_sync(verdict)):
            self._js.release(handle)
            raise OutOfMemoryError(f"allocating {nbytes:,} bytes on the GPU failed: {message}")
        return handle

    def destroy_buffer(self, buffer: Any) -> None:
        self._js.release(buffer)

    def write(self, buffer: Any, offset: int, data: NDArray) -> None:
        staged = data.size - data.size % _STAGE_BYTES if data.size >= _STAGE_BYTES and can_run_sync() else 0
        for start in range(0, staged, _STAGE_BYTES):
            run_sync(self._js.awaitStage())
            self._js.writeStaged(buffer, offset + start, data[start : start + _STAGE_BYTES])
        if staged < data.size:
            self._js.write(buffer, offset + staged, data[staged:])

    def _compile(self, source: str, written: Sequence[bool], answer: bool) -> tuple[_Object, Any]:
        pipeline = _Object(next(self._ids), self._dropped)
        return pipeline, self._js.createPipeline(pipeline.id, source, "".join("rw"[flag] for flag in written), answer)

    def create_pipeline(self, source: str, written: Sequence[bool]) -> _Object:
        pipeline, verdict = self._compile(source, written, wait := can_run_sync())
        if wait and (message := run_sync(verdict)):
            raise CompileError(message)
        return pipeline

    async def check_shader(self, source: str, written: Sequence[bool]) -> str:
        return str(await self._compile(source, written, True)[1])

    def create_dispatch(self, pipeline: Any, params_bytes: int, windows: Sequence[tuple[int, int]]) -> _Object:
        dispatch = _Object(next(self._ids), self._dropped)
        self._js.createDispatch(dispatch.id, pipeline.id, params_bytes, json.dumps(windows))
        return dispatch

    def submit(self, batch: Batch, timestamps: Stamps | None) -> None:
        ids: list[Any] = []
        for dispatch, offset, grid, buffers in batch:
            ids += (offset, *grid, dispatch.id, *buffers)
        length = len(ids)
        while self._dropped:
            ids.append(self._dropped.pop())
        submit, words = self._js.submit, memoryview(array.array("I", ids)).cast("B")
        stamps, offset = timestamps or (0, 0)
        del batch[:]
        submit(words, length, stamps, offset)

    def _start(self, buffer: Any, offset: int, nbytes: int) -> tuple[_Object, Any]:
        start, size = word_range(offset, nbytes)
        staging = _Object(next(self._ids), self._dropped)
        return staging, self._js.startRead(staging.id, buffer, start, size, min(size_class(size), self.limits[0]))

    def _finish(self, staging: _Object, failure: str, offset: int, into: NDArray) -> None:
        if failure.startswith(_NO_ROOM) and self.failure is None:
            raise OutOfMemoryError(f"allocating {into.size:,} bytes to read through failed: {failure[len(_NO_ROOM) :]}")
        if not (failure := failure or self.failure or ""):
            try:
                self._js.finishRead(staging.id, word_range(offset, into.size)[1], offset % 4, into)
                return
            except JsException as error:
                self._js.fail(failure := f"a read failed: {error}")
        raise DeviceLostError(f"the WebGPU device is lost, and its arrays with it: {failure}")

    def read(self, buffer: Any, offset: int, into: NDArray) -> None:
        if not can_run_sync():
            raise DeviceError(f"waiting for the GPU needs a blocking read. {CANNOT_BLOCK}")
        staging, verdict = self._start(buffer, offset, into.size)
        self._finish(staging, run_sync(verdict), offset, into)

    def start_read(self, buffer: Any, offset: int, into: NDArray) -> Awaitable[None]:
        staging, verdict = self._start(buffer, offset, into.size)

        async def finish() -> None:
            self._finish(staging, await verdict, offset, into)

        return finish()

    def destroy(self) -> None:
        self._js.device.destroy()
