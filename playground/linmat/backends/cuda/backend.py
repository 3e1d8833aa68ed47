"""The backend protocol on one CUDA card."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np
from cuda.bindings import driver

from ...core.dtypes import NDArray
from ...core.errors import DeviceError
from ...plan.specs import Scratch, Spec
from ..protocol import Backend, Launch, Step, Timer
from .context import Context, Event
from .graph import Graph
from .kernel import Kernel
from .launcher import Launcher
from .lowering import lower
from .memory import Buffer, Pool
from .sharing import Sharing
from .streams import Stream, Streams
from .transfer import Staging
from .tuning import Target


class CudaBackend(Backend):
    def __init__(self, ordinal: int, target: Target) -> None:
        self.target = target
        self.context = Context(ordinal, on_loss=lambda: setattr(self, "lost", True))
        self.pool = Pool(self.context)
        with self.context:
            self.streams = Streams(self.context)
        self.sharing = Sharing(self.context, self.streams, self.pool)
        self._launcher = Launcher(self.context, self.streams, self.pool, target.capability)
        # Every call allocates, so it is spared this method's own frame.
        vars(self)["allocate"] = self.pool.take

    def allocate(self, nbytes: int) -> Buffer:
        return self.pool.take(nbytes)

    @cached_property
    def _staging(self) -> Staging:
        return Staging(self.context)

    def _claim(self, buffer: Buffer, end: int) -> Stream:
        if end > buffer.block.nbytes:
            raise DeviceError(f"a transfer needs {end:,} bytes of a buffer that has {buffer.block.nbytes:,}.")
        stream = self.streams.current()
        if buffer.block.stream is not stream:
            stream.take(buffer.block)
        return stream

    def write(self, buffer: Buffer, data: NDArray) -> None:
        with self.context:
            stream = self._claim(buffer, data.nbytes)
            self._staging.upload(buffer.block.address, data.reshape(-1).view(np.uint8), stream)

    def read(self, buffer: Buffer, offset: int, into: NDArray) -> None:
        with self.context:
            stream = self._claim(buffer, offset + into.nbytes)
            self._staging.download(buffer.block.address + offset, into.reshape(-1).view(np.uint8), stream)
            self.pool.tidy()

    async def read_async(self, buffer: Buffer, offset: int, into: NDArray) -> None:
        # Later writes must not reach the result, so the data is set aside before the event loop has its turn.
        aside = self.allocate(into.nbytes)
        with self.context:
            stream = self._claim(buffer, offset + into.nbytes)
            self._claim(aside, into.nbytes)
            source = buffer.block.address + offset
            self.context.call(driver.cuMemcpyDtoDAsync, aside.block.address, source, into.nbytes, stream.handle)
        await asyncio.get_running_loop().run_in_executor(None, self.read, aside, 0, into)

    def synchronize(self) -> None:
        with self.context:
            self.context.call(driver.cuCtxSynchronize)
            self.pool.tidy()

    def empty_cache(self) -> None:
        with self.context:
            self.pool.tidy(everything=True)

    def prepare(self, spec: Spec, scratch: Scratch) -> list[Launch]:
        launches: list[Launch] = []
        with self.context:
            for work in lower(spec, self.target, scratch):
                launches += [self._launcher.kernel(work)] if isinstance(work, Kernel) else self._launcher.blas(work)
        return launches

    def capture(self, steps: Sequence[Step]) -> Launch:
        return Launch("cuda_graph", Graph(self.context, self.streams, self._launcher, steps).run)

    @contextmanager
    def timed(self) -> Iterator[Timer]:
        context = self.context

        def elapsed() -> int | None:
            try:
                with context:
                    context.call(driver.cuEventSynchronize, end.handle)
                    return round(1e6 * float(context.call(driver.cuEventElapsedTime, start.handle, end.handle)))
            except DeviceError:
                return None

        with context:
            start, end = Event(context, timing=True), Event(context, timing=True)
            context.call(driver.cuEventRecord, start.handle, self.streams.current().handle)
            yield elapsed
            context.call(driver.cuEventRecord, end.handle, self.streams.current().handle)
