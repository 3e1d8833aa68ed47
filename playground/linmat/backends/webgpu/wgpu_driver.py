"""The driver on wgpu. wgpu raises its errors in the call that caused them."""

from __future__ import annotations

import itertools
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import wgpu
from wgpu.backends.wgpu_native._ffi import ffi, lib

from ...core.dtypes import NDArray
from ...core.errors import DeviceError, DeviceLostError, OutOfMemoryError
from ..sizes import size_class
from .driver import (
    COMPILING,
    F16,
    INTEGER_DOT,
    LIMIT_NAMES,
    PARAMS_BYTES,
    SUBGROUPS,
    Batch,
    CompileError,
    Limits,
    Stamps,
    word_range,
)
from .interrupts import uninterrupted

_USAGE = wgpu.BufferUsage
_FEATURES = {"shader-f16": F16, "subgroup": SUBGROUPS}
_MAX_BIND_GROUPS = 4096
_MAX_KEPT_STAGING = 64 << 20
# A read waits this long at a time, and Ctrl-C arrives in between.
_WAIT_SECONDS = 0.05


class _Dispatch(NamedTuple):
    serial: int
    pipeline: Any
    layout: Any
    params_bytes: int
    windows: Sequence[tuple[int, int]]


@dataclass
class _Read:
    """Its fields are cleared when it is done, so that wgpu's finalisers run where Ctrl-C cannot reach them."""

    staging: Any
    mapping: Any


class WgpuDriver:
    def __init__(self, adapter: Any, full: bool) -> None:
        names = ["".join(f"-{c.lower()}" if c.isupper() else c for c in name) for name in LIMIT_NAMES]
        # wgpu grants the adapter's own value for every limit that is not named.
        limits = {} if full else dict(zip(names, Limits(), strict=True))
        if not full:
            limits.update({"max-compute-invocations-per-workgroup": 256, "max-storage-buffers-per-shader-stage": 8})
        features = [name for name in ("timestamp-query", *_FEATURES) if full and name in adapter.features]
        try:
            self._device = adapter.request_device_sync(required_features=features, required_limits=limits)
        except (wgpu.GPUError, RuntimeError) as error:
            raise DeviceError(f"{adapter.info['device']} could not be opened: {error}") from error
        self._queue = self._device.queue
        self.limits = Limits(*(self._device.limits[name] for name in names))
        offered = [_FEATURES[name] for name in features if name in _FEATURES]
        self.features = frozenset([INTEGER_DOT, *offered] if full else [])
        self.failure: str | None = None
        self.tick_ns = self._timestamp_period() if "timestamp-query" in features else None
        self._queries: Any = None
        self._serials = itertools.count()
        self._bind_groups: dict[tuple[int, tuple[Any, ...]], Any] = {}
        self._staging: list[Any] = []
        self._blocking: list[_Read] = []
        self._destroyed: Any = None
        """Kept until the next is destroyed, so that its finaliser runs where Ctrl-C cannot reach it."""
        with self._errors("opening the device"):
            self.params = self._device.create_buffer(size=PARAMS_BYTES, usage=_USAGE.UNIFORM | _USAGE.COPY_DST)

    def _timestamp_period(self) -> float | None:
        # wgpu-py has no wrapper for this, and the ticks mean nothing without it.
        try:
            return float(lib.wgpuQueueGetTimestampPeriod(self._queue._internal))
        except AttributeError:
            return None

    @contextmanager
    def _errors(self, doing: str, *, drops_work: bool = False, kind: type[DeviceError] = DeviceError) -> Iterator[None]:
        """Turns wgpu's errors into ours. After dropped work some array is wrong, so the whole device is given up."""
        try:
            yield
        except (wgpu.GPUError, RuntimeError) as error:
            message = f"{doing} failed: {error}"
            text = str(error).lower()
            if drops_work or "device is lost" in text:
                self.failure = self.failure or message
                raise DeviceLostError(f"the WebGPU device is lost, and its arrays with it: {message}") from error
            if isinstance(error, wgpu.GPUOutOfMemoryError) or "not enough memory" in text or "out of memory" in text:
                raise OutOfMemoryError(message) from error
            raise kind(message) from error

    def _require_alive(self) -> None:
        """Raises on a lost device, where a submit or a look at mapped memory would abort the process instead."""
        self._device.create_bind_group_layout(entries=[])

    def can_block(self) -> bool:
        return True

    @uninterrupted
    def create_buffer(self, nbytes: int) -> Any:
        usage = _USAGE.STORAGE | _USAGE.COPY_SRC | _USAGE.COPY_DST | _USAGE.QUERY_RESOLVE
        with self._errors(f"allocating {nbytes:,} bytes on the GPU"):
            return self._device.create_buffer(size=nbytes, usage=usage)

    @uninterrupted
    def destroy_buffer(self, buffer: Any) -> None:
        with self._errors("freeing a buffer"):
            self._require_alive()
            # wgpu refuses a submit whose pending writes go to a destroyed buffer.
            self._queue.submit([])
            buffer.destroy()
        self._destroyed = buffer

    @uninterrupted
    def write(self, buffer: Any, offset: int, data: NDArray) -> None:
        with self._errors("an upload"):
            self._queue.write_buffer(buffer, offset, data)

    @uninterrupted
    def create_pipeline(self, source: str, written: Sequence[bool]) -> Any:
        kinds = ["uniform", *("storage" if flag else "read-only-storage" for flag in written)]
        entries = [
            {
                "binding": i,
                "visibility": wgpu.ShaderStage.COMPUTE,
                "buffer": {"type": kind, "has_dynamic_offset": i == 0},
            }
            for i, kind in enumerate(kinds)
        ]
        # Browsers require this directive, and wgpu refuses it.
        source = source.replace("enable subgroups;", "")
        with self._errors(COMPILING, kind=CompileError):
            layout = self._device.create_bind_group_layout(entries=entries)
            pipeline = self._device.create_compute_pipeline(
                layout=self._device.create_pipeline_layout(bind_group_layouts=[layout]),
                compute={"module": self._device.create_shader_module(code=source), "entry_point": "main"},
            )
        return pipeline, layout

    async def check_shader(self, source: str, written: Sequence[bool]) -> str:
        try:
            self.create_pipeline(source, written)
        except CompileError as error:
            return str(error)
        return ""

    def create_dispatch(self, pipeline: Any, params_bytes: int, windows: Sequence[tuple[int, int]]) -> _Dispatch:
        return _Dispatch(next(self._serials), pipeline[0], pipeline[1], params_bytes, windows)

    def _bind_group(self, dispatch: _Dispatch, buffers: tuple[Any, ...]) -> Any:
        key = (dispatch.serial, buffers)
        group = self._bind_groups.get(key)
        if group is None:
            bound = [(self.params, (0, dispatch.params_bytes)), *zip(buffers, dispatch.windows, strict=True)]
            entries = [
                {
                    "binding": i,
                    "resource": {"buffer": buffer, "offset": offset, "size": min(size, buffer.size - offset)},
                }
                for i, (buffer, (offset, size)) in enumerate(bound)
            ]
            if len(self._bind_groups) >= _MAX_BIND_GROUPS:
                self._bind_groups.clear()
            group = self._bind_groups[key] = self._device.create_bind_group(layout=dispatch.layout, entries=entries)
        return group

    @uninterrupted
    def submit(self, batch: Batch, timestamps: Stamps | None) -> None:
        with self._errors("running queued work", drops_work=True):
            writes = None
            if timestamps is not None:
                self._queries = self._queries or self._device.create_query_set(type="timestamp", count=2)
                writes = {"query_set": self._queries, "beginning_of_pass_write_index": 0, "end_of_pass_write_index": 1}
            encoder = self._device.create_command_encoder()
            compute = encoder.begin_compute_pass(timestamp_writes=writes)
            self._encode(compute._internal, batch)
            compute.end()
            if timestamps is not None:
                encoder.resolve_query_set(self._queries, 0, 2, *timestamps)
            commands = encoder.finish()
            handles = ffi.new("WGPUCommandBuffer[]", [commands._internal])
            # Ctrl-C can stop wgpu's own wrapper before or after it submits, and nothing would tell which.
            del batch[:]
            lib.wgpuQueueSubmit(self._queue._internal, 1, handles)

    def _encode(self, compute: Any, batch: Batch) -> None:
        """wgpu's wrappers take several times as long as these calls. Any error shows when the pass ends."""
        current, offsets = None, ffi.new("uint32_t[1]")
        groups = [self._bind_group(dispatch, buffers) for dispatch, _, _, buffers in batch]
        for (dispatch, offsets[0], (width, height), _), group in zip(batch, groups, strict=True):
            if dispatch.pipeline is not current:
                current = dispatch.pipeline
                lib.wgpuComputePassEncoderSetPipeline(compute, current._internal)
            lib.wgpuComputePassEncoderSetBindGroup(compute, 0, group._internal, 1, offsets)
            lib.wgpuComputePassEncoderDispatchWorkgroups(compute, width, height, 1)

    @uninterrupted
    def _start(self, buffer: Any, offset: int, nbytes: int) -> _Read:
        start, size = word_range(offset, nbytes)
        staging = self._staging.pop() if self._staging else None
        if staging is None or staging.size < size:
            with self._errors(f"allocating {size:,} bytes to read through"):
                room = min(size_class(size), self.limits.buffer_bytes)
                staging = self._device.create_buffer(size=room, usage=_USAGE.MAP_READ | _USAGE.COPY_DST)
        with self._errors("a read", drops_work=True):
            encoder = self._device.create_command_encoder()
            encoder.copy_buffer_to_buffer(buffer, start, staging, 0, size)
            self._queue.submit([encoder.finish()])
            # Plain READ would submit once more, to be sure of what has just been done.
            return _Read(staging, staging.map_async("READ_NOSYNC", 0, size))

    @uninterrupted
    def _finish(self, read: _Read, offset: int, into: NDArray) -> bool:
        """Whether the data has come."""
        if not read.mapping._thread_event.wait(_WAIT_SECONDS):
            return False
        staging, mapping = read.staging, read.mapping
        read.staging = read.mapping = None
        with self._errors("a read", drops_work=True):
            mapping.sync_wait()
            self._require_alive()
            into[:] = np.frombuffer(staging.read_mapped(copy=False), np.uint8, into.size, offset % 4)
            staging.unmap()
        if staging.size <= _MAX_KEPT_STAGING and not self._staging:
            self._staging.append(staging)
        return True

    def read(self, buffer: Any, offset: int, into: NDArray) -> None:
        self._start_blocking(buffer, offset, into.size)
        while not self._finish(self._blocking[-1], offset, into):
            pass

    @uninterrupted
    def _start_blocking(self, buffer: Any, offset: int, nbytes: int) -> None:
        """First ends the reads that Ctrl-C left. Each is a reference cycle, whose finalisers could run anywhere."""
        while self._blocking and ((left := self._blocking[0].mapping) is None or left._thread_event.is_set()):
            del self._blocking[0]
            if left is not None:
                with suppress(RuntimeError):
                    left.sync_wait()
        self._blocking.append(self._start(buffer, offset, nbytes))

    def start_read(self, buffer: Any, offset: int, into: NDArray) -> Awaitable[None]:
        read = self._start(buffer, offset, into.size)

        async def finish() -> None:
            try:
                with self._errors("a read", drops_work=True):
                    await read.mapping
            finally:
                # If the read was cancelled, its loop may be closed by the time that wgpu would call back into it.
                read.mapping._call_soon_threadsafe = None
            while not self._finish(read, offset, into):
                pass

        return finish()

    def destroy(self) -> None:
        # wgpu's own method also stops the thread that polls, and a read under way would wait for ever.
        lib.wgpuDeviceDestroy(self._device._internal)
