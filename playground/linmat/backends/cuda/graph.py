"""Recorded launches as a CUDA graph."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver

from ..protocol import Step, run_steps
from .blas_plan import BlasCall
from .context import Context, Event
from .launcher import Launcher
from .streams import Stream, Streams

# Driver 580 can crash in a graph launch that waits for room in the queue while an earlier kernel faults. So the host
# stays at most twice this many replays ahead, and waits on an event instead, which reports the fault.
_REPLAYS_PER_MARK = 16


def _destroy(context: Context, executable: Any) -> None:
    if context.failure is None:
        driver.cuGraphExecDestroy(executable)


class Graph:
    def __init__(self, context: Context, streams: Streams, launcher: Launcher, steps: Sequence[Step]) -> None:
        self._context = context
        self._streams = streams
        self._blocks = list({buffer.block: None for _, buffers in steps for buffer in buffers if buffer is not None})
        self._replays = 0
        with context:
            self._mark = Event(context)
            # The legacy default stream cannot be captured, so the graph is recorded on a stream of its own.
            handle = context.call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
            try:
                with streams.use(int(handle)) as stream:
                    try:
                        # Ordering and allocating cannot be part of a graph, so both come first.
                        if any(BlasCall.name in launch.kernel for launch, _ in steps):
                            self._session = launcher.session(stream)
                            self._blocks.append(self._session.workspace.block)
                        for block in self._blocks:
                            stream.take(block)
                        self._executable = self._record(stream, steps)
                    finally:
                        # The graph has the workspace's address, so it keeps the workspace to itself.
                        stream.blas = None
            finally:
                context.call(driver.cuStreamDestroy, handle)
        weakref.finalize(self, _destroy, context, self._executable).atexit = False

    def _record(self, stream: Stream, steps: Sequence[Step]) -> Any:
        call = self._context.call
        # Freeing a block or a cuBLASLt handle waits for the context, and such a wait ends a capture in an error.
        collecting = gc.isenabled()
        gc.disable()
        try:
            call(driver.cuStreamBeginCapture, stream.handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            run_steps(steps)
            graph = call(driver.cuStreamEndCapture, stream.handle)
        except BaseException:
            status, unfinished = driver.cuStreamEndCapture(stream.handle)
            if not status:
                driver.cuGraphDestroy(unfinished)
            raise
        finally:
            if collecting:
                gc.enable()
        try:
            return call(driver.cuGraphInstantiate, graph, 0)
        finally:
            call(driver.cuGraphDestroy, graph)

    def run(self, *_: object) -> None:
        with self._context:
            stream = self._streams.current()
            for block in self._blocks:
                if block.stream is not stream:
                    stream.take(block)
            self._replays += 1
            if self._replays % _REPLAYS_PER_MARK == 0:
                self._context.call(driver.cuEventSynchronize, self._mark.handle)
                self._context.call(driver.cuEventRecord, self._mark.handle, stream.handle)
            self._context.call(driver.cuGraphLaunch, self._executable, stream.handle)
