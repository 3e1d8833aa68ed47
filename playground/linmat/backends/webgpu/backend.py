"""The backend protocol on WebGPU, over either driver: pooled buffers, cached pipelines, batched submits."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...dtypes import NDArray
from ...errors import DeviceError, DeviceLostError
from ...plan.specs import Elementwise, Gather, Gemm, Hadamard, Quantize, QuantizedGemm, Reorder, RowOp, Scratch, Spec
from ..protocol import Launch, Steps, Timer, Tuned
from . import lower_base, lower_elementwise, lower_fwht, lower_gemm, lower_quantized, lower_rows, winners
from .driver import Batch, CompileError, Driver, Handle, Notes
from .kernel import Kernel, window
from .pipelines import Pipelines
from .pool import Pool, PooledBuffer
from .target import Target
from .timing import Stopwatch
from .tuning import Tuning

# A batch is submitted once it holds this much, so that the GPU works while the host goes on.
_BATCH_DISPATCHES = 128
_BATCH_WORK = 1 << 35
# A GPU does about this many operations in the time that it moves a byte.
_WORK_PER_BYTE = 16

# Drivers keep a copy of written data until the GPU has taken it, so uploads wait after this many bytes.
_UPLOAD_BYTES_IN_FLIGHT = 128 << 20


def lower(spec: Spec, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    match spec:
        case Gemm():
            return lower_gemm.gemm(spec, target, scratch)
        case Quantize():
            return lower_quantized.quantize(spec, target, scratch)
        case QuantizedGemm():
            return lower_quantized.product(spec, target, scratch)
        case Hadamard() if spec.base is not None:
            return lower_base.hadamard(spec, target)
        case Hadamard():
            return lower_fwht.hadamard(spec, target, scratch)
        case Reorder():
            return lower_elementwise.reorder(spec, target)
        case RowOp():
            return lower_rows.rows(spec, target, scratch)
        case Gather():
            return lower_elementwise.gather(spec, target)
        case Elementwise():
            return lower_elementwise.elementwise(spec, target)


def _kernels(spec: Spec, target: Target, scratch: Scratch) -> list[Kernel]:
    return [replace(kernel, offered=target.features) for kernel in lower(spec, target, scratch)]


class WebGpuBackend:
    host_memory = False

    def __init__(self, driver: Driver, tuning: Tuning, notes: Notes | None) -> None:
        self.driver = driver
        self.untuned = tuning
        self.notes = notes
        self.target = Target(driver.limits, tuning.with_winners(winners.read(notes)), driver.features)
        self.pool = Pool(driver, self._flush_if_used)
        self._lock = threading.RLock()
        self._pipelines = Pipelines(driver)
        self._batch: Batch = []
        self._work = 0
        self._uploaded = 0
        # While this is set, the batch is being timed or recorded, and must stay in one piece.
        self._held = False
        self._flush_loop: asyncio.AbstractEventLoop | None = None
        self._marker = self.pool.take(4)

    @property
    def lost(self) -> bool:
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
            return self.pool.take(nbytes)

    def write(self, buffer: PooledBuffer, data: NDArray, offset: int = 0) -> None:
        flat = data.reshape(-1).view(np.uint8)
        whole = flat.size - flat.size % 4
        with self._lock:
            self._check()
            # writeBuffer runs ahead of dispatches that are encoded but not yet submitted.
            self._flush_if_used(buffer.handle)
            if whole:
                self.driver.write(buffer.handle, offset, flat[:whole])
            if whole < flat.size:
                self.driver.write(buffer.handle, offset + whole, np.resize(flat[whole:], 4))
            self._uploaded += flat.size
            if self._uploaded > _UPLOAD_BYTES_IN_FLIGHT and self.can_block():
                self.synchronize()

    def freeze(self, buffer: PooledBuffer) -> PooledBuffer:
        return buffer

    def read(self, buffer: PooledBuffer, offset: int, into: NDArray) -> None:
        with self._lock:
            self._before_read()
            self.driver.read(buffer.handle, offset, into.reshape(-1).view(np.uint8))

    async def read_async(self, buffer: PooledBuffer, offset: int, into: NDArray) -> None:
        with self._lock:
            self._before_read()
            finish = self.driver.start_read(buffer.handle, offset, into.reshape(-1).view(np.uint8))
        await finish

    def _before_read(self) -> None:
        self._check()
        self.flush()
        self.pool.trim()
        self._uploaded = 0

    def empty_cache(self) -> None:
        with self._lock:
            self._check()
            self.pool.trim(everything=True)

    def synchronize(self) -> None:
        self.read(self._marker, 0, np.empty(4, np.uint8))

    async def synchronize_async(self) -> None:
        await self.read_async(self._marker, 0, np.empty(4, np.uint8))

    def prepare(self, spec: Spec, scratch: Scratch) -> Launch:
        target = self.target
        try:
            return self._launch(_kernels(spec, target, scratch), target)
        except CompileError:
            if target.forced is not None or target == target.portable():
                raise
        return self._launch(_kernels(spec, target.portable(), scratch), target.portable())

    async def prepare_exactly(self, spec: Spec, target: Target, scratch: Scratch, block: bool) -> Launch:
        """`prepare` for another target, with no fallback. A shader that fails spares the device in any browser."""
        kernels = _kernels(spec, target, scratch)
        if not block:
            for kernel in kernels:
                await self._pipelines.check(kernel)
        return self._launch(kernels, target)

    async def tune(self, steps: Steps, block: bool, forget: bool) -> Tuned:
        from .tuner import tune

        return await tune(self, steps, block, forget)

    def _launch(self, kernels: list[Kernel], target: Target) -> Launch:
        with self._lock:
            self._check()
            steps = [(self._dispatch(each, target), [view.slot for view in each.views.values()]) for each in kernels]
        moved = sum(window(view)[1] for kernel in kernels for view in kernel.views.values())
        work = sum(kernel.flops for kernel in kernels) + _WORK_PER_BYTE * moved

        def run(buffers: Sequence[PooledBuffer]) -> None:
            self._queue([(each, tuple([buffers[slot].handle for slot in slots])) for each, slots in steps], work)

        return Launch("+".join(dict.fromkeys(kernel.name for kernel in kernels)), run)

    def _queue(self, batch: Batch, work: int) -> None:
        with self._lock:
            if self.driver.failure is not None:
                self._check()
            if not self._batch:
                self._flush_soon()
            self._batch += batch
            self._work += work
            if (self._work >= _BATCH_WORK or len(self._batch) >= _BATCH_DISPATCHES) and not self._held:
                self.flush()

    def fuses_base(self, spec: Hadamard) -> bool:
        return lower_base.fits(spec, self.target)

    def capture(self, steps: Sequence[tuple[Launch, Sequence[PooledBuffer]]]) -> Launch:
        with self._lock:
            self.flush()
            self._held = True
            try:
                for launch, buffers in steps:
                    launch.run(buffers)
                batch, work = self._batch.copy(), self._work
            finally:
                self._batch.clear()
                self._work, self._held = 0, False
        return Launch("batch", lambda _: self._queue(batch, work))

    def _dispatch(self, kernel: Kernel, target: Target) -> Any:
        pipeline = self._pipelines.get(kernel)
        grid = kernel.grid(target.limits.grid_width)
        windows = [window(view) for view in kernel.views.values()]
        return self.driver.create_dispatch(pipeline, kernel.packed_uniforms(grid[0]), windows, grid)

    def flush(self, timestamps: Handle | None = None) -> None:
        """Submits the open batch."""
        with self._lock:
            if self._batch:
                # The driver empties the batch as it submits: after Ctrl-C, work is neither lost nor run twice.
                self.driver.submit(self._batch, timestamps)
                self._work = 0

    def _flush_if_used(self, handle: Handle) -> None:
        if any(handle in handles for _, handles in self._batch):
            self.flush()

    def _flush_soon(self) -> None:
        """Submits when the event loop next has its turn, which in a notebook is when the cell ends or awaits."""
        loop = asyncio._get_running_loop()
        if loop is not None and loop is not self._flush_loop:
            self._flush_loop = loop
            loop.call_soon(self._flush_from_loop)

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
            stamps = self.allocate(16)
            self.flush()
            stopwatch = Stopwatch(self, stamps, self.driver.tick_ns)
            self._held = True
            try:
                yield stopwatch
            finally:
                self._held = False
            self.flush(stamps.handle)
            stopwatch.stop()
