"""The backend protocol on WebGPU, over either driver: pooled buffers, cached pipelines, batched submits."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ...core.dtypes import NDArray
from ...core.errors import DeviceError, DeviceLostError, OutOfMemoryError
from ...plan.specs import Scratch, Spec
from ..protocol import Backend, Launch, Step, Timer, run_steps
from . import splitting, winners
from .batches import Parameters, grouped
from .driver import PARAMS_ALIGNMENT, Batch, CompileError, Driver, Handle, Notes
from .kernel import Kernel, binding_start
from .lowering import lower
from .pipelines import Pipelines
from .pool import Pool, PooledBuffer
from .target import Target
from .timing import STAMP_BYTES, Stopwatch
from .tuning import Tuning

# A batch is submitted once it holds this much, so that the GPU works while the host goes on.
_BATCH_DISPATCHES = 128
_BATCH_WORK = 1 << 35

# Drivers keep a copy of written data until the GPU has taken it, so uploads wait after this many bytes.
_UPLOAD_BYTES_IN_FLIGHT = 128 << 20

T = TypeVar("T")


Arguments: TypeAlias = tuple[bytes, tuple[int, int], int]
"""What a dispatch is given with each launch: its parameters, its grid, and about how much work it is."""

Recorded: TypeAlias = tuple[Any, Arguments, tuple[Handle, ...]]


class WebGpuBackend(Backend):
    def __init__(self, driver: Driver, tuning: Tuning, notes: Notes | None) -> None:
        self.driver = driver
        self.untuned = tuning
        self.notes = notes
        self.target = Target(driver.limits, tuning.with_winners(winners.read(notes)), driver.features)
        self.pool = Pool(driver, self._flush_if_used)
        self._lock = threading.RLock()
        self._pipelines = Pipelines(driver)
        self._parameters = Parameters(driver)
        self._batch: Batch = []
        self._work = 0
        self._uploaded = 0
        # While a call is timed, its dispatches are submitted together, unless they would take too long.
        self._stopwatch: Stopwatch | None = None
        self._recorded: list[Recorded] | None = None
        self._flush_loop: asyncio.AbstractEventLoop | None = None
        self._marker = self.pool.take(4)

    @property
    def lost(self) -> bool:  # type: ignore[override]
        return self.driver.failure is not None

    def can_block(self) -> bool:
        return self.driver.can_block()

    def _check(self) -> None:
        if self.driver.failure is not None:
            raise DeviceLostError(f"the WebGPU device is lost, and its arrays with it: {self.driver.failure}")

    def allocate(self, nbytes: int) -> PooledBuffer:
        with self._lock:
            if self.driver.failure is not None:
                self._check()
            try:
                return self.pool.take(nbytes)
            except OutOfMemoryError:
                self.pool.require_room(nbytes)
            return self._with_more_room(lambda: self.pool.take(nbytes))

    def _with_more_room(self, retry: Callable[[], T]) -> T:
        self.pool.trim(everything=True)
        # A destroyed buffer keeps its memory until the work that uses it is done.
        if self.can_block():
            self.flush()
            self.driver.read(self._marker.handle, 0, np.empty(4, np.uint8))
        return retry()

    def write(self, buffer: PooledBuffer, data: NDArray, offset: int = 0) -> None:
        flat = data.reshape(-1).view(np.uint8)
        whole = flat.size - flat.size % 4
        with self._lock:
            self._check()
            # writeBuffer runs ahead of dispatches that are encoded but not yet submitted.
            self._flush_if_used(buffer.handle)
            # A driver that has no room for its copy of the data loses the device, so that copy is kept small.
            for start in range(0, whole, _UPLOAD_BYTES_IN_FLIGHT):
                piece = flat[start : min(start + _UPLOAD_BYTES_IN_FLIGHT, whole)]
                self.driver.write(buffer.handle, offset + start, piece)
                self._uploaded += piece.size
                if self._uploaded >= _UPLOAD_BYTES_IN_FLIGHT and self.can_block():
                    self.synchronize()
            if whole < flat.size:
                self.driver.write(buffer.handle, offset + whole, np.resize(flat[whole:], 4))

    def read(self, buffer: PooledBuffer, offset: int, into: NDArray) -> None:
        flat = into.reshape(-1).view(np.uint8)
        with self._lock:
            self._before_read()
            try:
                self.driver.read(buffer.handle, offset, flat)
            except OutOfMemoryError:
                self._with_more_room(lambda: self.driver.read(buffer.handle, offset, flat))

    async def read_async(self, buffer: PooledBuffer, offset: int, into: NDArray) -> None:
        with self._lock:
            self._before_read()
            finish = self.driver.start_read(buffer.handle, offset, into.reshape(-1).view(np.uint8))
        await finish

    def _before_read(self) -> None:
        self._check()
        # Nothing reads in a timed block, so this ends only one that Ctrl-C left open.
        self._stopwatch = None
        self.flush()
        self.pool.trim()
        self._uploaded = 0

    def empty_cache(self) -> None:
        with self._lock:
            self._check()
            self.pool.trim(everything=True)

    def synchronize(self) -> None:
        self.read(self._marker, 0, np.empty(4, np.uint8))

    def prepare(self, spec: Spec, scratch: Scratch) -> list[Launch]:
        target = self.target
        try:
            return self._launches(self.plan(spec, target, scratch), target)
        except CompileError:
            if target.forced is not None or target == target.portable():
                raise
        return self._launches(self.plan(spec, target.portable(), scratch), target.portable())

    def plan(self, spec: Spec, target: Target, scratch: Scratch) -> list[Kernel]:
        """The dispatches of a spec. What can never fit is refused before they are all made, or any is compiled."""
        kernels: list[Kernel] = []
        for kernel in lower(spec, target, scratch):
            for size in scratch.sizes:
                self.pool.require_room(size, "working memory")
            kernels += splitting.short_dispatches(replace(kernel, offered=target.features), target)
            splitting.require_dispatches(len(kernels))
        return kernels

    async def prepare_exactly(self, spec: Spec, target: Target, scratch: Scratch, block: bool) -> list[Launch]:
        """`prepare` for another target, with no fallback. A shader that fails spares the device in any browser."""
        kernels = self.plan(spec, target, scratch)
        if not block:
            for kernel in kernels:
                await self._pipelines.check(kernel)
        return self._launches(kernels, target)

    def _launches(self, kernels: list[Kernel], target: Target) -> list[Launch]:
        return [self._launch(kernel, target) for kernel in kernels]

    def _launch(self, kernel: Kernel, target: Target) -> Launch:
        grid, limit = kernel.grid(target.limits.grid_width), target.binding_bytes
        starts = [binding_start(view, limit) for view in kernel.views.values()]
        params, length = kernel.packed_uniforms(grid[0], starts)
        with self.alive():
            windows = [(start, limit) for start in starts]
            dispatch = self.driver.create_dispatch(self._pipelines.get(kernel), length, windows)
        slots = [view.slot for view in kernel.views.values()]
        return Launch(kernel.name, self.runner(dispatch, slots), (params, grid, kernel.work))

    @contextlib.contextmanager
    def alive(self) -> Iterator[None]:
        """The block has the driver to itself, and is not entered on a lost device."""
        with self._lock:
            self._check()
            yield

    def runner(self, dispatch: Any, slots: Sequence[int]) -> Callable[[Sequence[PooledBuffer], Arguments], None]:
        """The `run` of a launch that queues this dispatch, with its windows on the buffers at `slots`."""

        def run(buffers: Sequence[PooledBuffer], arguments: Arguments) -> None:
            handles = tuple([buffers[slot].handle for slot in slots])
            params, grid, work = arguments
            with self._lock:
                if self._recorded is not None:
                    return self._recorded.append((dispatch, arguments, handles))
                offset = self._parameters.offsets.get(params)
                while offset is None:
                    offset = self._parameters.add(params)
                    if offset is None:
                        self._make_room(len(params))
                self._queue([(dispatch, offset, grid, handles)], work)

        return run

    def _make_room(self, nbytes: int) -> None:
        if not self._parameters.has_room(nbytes):
            self.flush()
            self._parameters.start_over()

    def _queue(self, batch: Batch, work: int) -> None:
        if self.driver.failure is not None:
            self._check()
        if self._work + work > self.target.tuning.submit_work:
            self.flush()
        if not self._batch:
            self._flush_soon()
        self._batch += batch
        self._work += work
        if (self._work >= _BATCH_WORK or len(self._batch) >= _BATCH_DISPATCHES) and self._stopwatch is None:
            self.flush()

    def capture(self, steps: Sequence[Step]) -> Launch:
        recorded: list[Recorded] = []
        with self._lock:
            try:
                self._recorded = recorded
                run_steps(steps)
            finally:
                self._recorded = None
        sized = ((each, each[1][2], len(each[1][0])) for each in recorded)
        groups = grouped(sized, self.target.tuning.submit_work)
        # Each group as a batch, and the offsets that it was made with.
        placed: list[tuple[Batch, object]] = [([], None)] * len(groups)

        def run(*_: object) -> None:
            with self._lock:
                for i, (group, work) in enumerate(groups):
                    if placed[i][1] is not self._parameters.offsets:
                        placed[i] = self._placed(group), self._parameters.offsets
                    self._queue(placed[i][0], work)

        return Launch("batch", run)

    def _placed(self, group: Sequence[Recorded]) -> Batch:
        """Puts the parameters of all these dispatches in the buffer."""
        blocks = dict.fromkeys(params for _, (params, _, _), _ in group)
        self._make_room(sum(len(block) + -len(block) % PARAMS_ALIGNMENT for block in blocks))
        offsets = self._parameters.offsets
        for block in blocks:
            if block not in offsets:
                self._parameters.add(block)
        return [(dispatch, offsets[params], grid, handles) for dispatch, (params, grid, _), handles in group]

    def flush(self) -> None:
        """Submits the open batch."""
        with self._lock:
            if self._batch:
                self._parameters.send()
                self.driver.submit(self._batch, self._stopwatch.next_submit() if self._stopwatch else None)
                self._work = 0

    def _flush_if_used(self, handle: Handle) -> None:
        if any(handle in handles for *_, handles in self._batch):
            self.flush()

    def _flush_soon(self) -> None:
        """Submits when the event loop next has its turn, which in a notebook is when the cell ends or awaits."""
        loop = asyncio._get_running_loop()
        if loop is not None and loop is not self._flush_loop:
            loop.call_soon(self._flush_from_loop)
            self._flush_loop = loop

    def _flush_from_loop(self) -> None:
        self._flush_loop = None
        # A failure here marks the device as lost, and the next call that needs it says so.
        with contextlib.suppress(DeviceError):
            if not self.lost:
                self.flush()

    @contextlib.contextmanager
    def timed(self) -> Iterator[Timer]:
        if self.driver.tick_ns is None:
            yield lambda: None
            return
        with self._lock:
            stopwatch = Stopwatch(self, self.allocate(STAMP_BYTES), self.driver.tick_ns)
            self._stopwatch = None
            self.flush()
            try:
                self._stopwatch = stopwatch
                yield stopwatch
                self.flush()
            finally:
                self._stopwatch = None
            stopwatch.stop()
