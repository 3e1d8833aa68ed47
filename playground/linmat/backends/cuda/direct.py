"""A plan's launches on another library's memory and stream, with no bookkeeping of ours in between.

The library allocates the result and the scratch space, so its CUDA graphs can record the work.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver

from .blas_plan import BlasCall
from .context import Context
from .launcher import Launcher
from .memory import Block, Buffer
from .streams import LEGACY, Stream, Streams

_MAX_STREAMS = 256


class _Lent:
    """A buffer whose block is pointed at other memory for each call."""

    __slots__ = ("block",)

    def __init__(self, block: Block) -> None:
        self.block = block


class Lanes:
    """The library's streams on one card. No buffer of ours is ordered by them, so they need no events."""

    def __init__(self, context: Context, streams: Streams, launcher: Launcher) -> None:
        self.context, self.streams, self.launcher = context, streams, launcher
        self.known = {0: streams.legacy, LEGACY: streams.legacy}
        self.for_graphs: Any = None
        """The cuBLASLt session of recorded work. Making one allocates, which a capture forbids."""

    def wait(self) -> None:
        with self.context:
            self.context.call(driver.cuCtxSynchronize)

    def add(self, address: int) -> Stream:
        if len(self.known) > _MAX_STREAMS:
            self.known = {key: self.known[key] for key in (0, LEGACY)}
        with self.context:
            stream = self.known[address] = Stream(self.context, address)
        stream.users, stream.blas = 1, self.for_graphs
        return stream


class Direct:
    """`sizes` has the bytes of each slot that the caller supplies, and None or a constant's buffer for the others."""

    def __init__(self, lanes: Lanes, launches: Sequence[Any], sizes: Sequence[int | Buffer | None]) -> None:
        self._lanes, self._launches, self._keep_alive = lanes, launches, sizes
        self._lock, self._chosen = lanes.context.lock, lanes.streams._chosen
        self._uses_blas = any(BlasCall.name in launch[0] for launch in launches)
        self._buffers = [None if size is None else _Lent(_block_for(size)) for size in sizes]
        self._blocks = [lent.block for lent in self._buffers if lent is not None]
        self._supplied = [
            lent.block for lent, size in zip(self._buffers, sizes, strict=True) if lent and type(size) is int
        ]
        self._stream: Stream | None = None
        if self._uses_blas and lanes.for_graphs is None:
            with lanes.context:
                lanes.for_graphs = lanes.launcher.session(Stream(lanes.context, LEGACY))
            lanes.wait()
        elif len(self._supplied) < len(self._blocks):
            # Constants are uploaded once, and from then on any stream may read them.
            lanes.wait()

    def run(self, stream_address: int, addresses: Sequence[int]) -> None:
        """Each address is aligned to 256 bytes."""
        lanes = self._lanes
        if self._uses_blas and stream_address > LEGACY:
            with lanes.context:
                is_recorded = lanes.context.call(driver.cuStreamIsCapturing, driver.CUstream(stream_address))
            if not is_recorded:
                # Streams run side by side, so each needs a workspace of its own.
                with lanes.streams.use(stream_address) as own:
                    return self._queue(own, addresses)
            lanes.add(stream_address)
        return self._queue(lanes.known.get(stream_address) or lanes.add(stream_address), addresses)

    def _queue(self, stream: Stream, addresses: Sequence[int]) -> None:
        with self._lock:
            for block, address in zip(self._supplied, addresses):  # noqa: B905
                block.address = address
            if stream is not self._stream:
                self._stream = None
                for block in self._blocks:
                    block.stream = stream
                self._stream = stream
            outer = self._chosen.set(stream)
            try:
                for _, run, arguments in self._launches:
                    run(self._buffers, arguments)
            finally:
                self._chosen.reset(outer)


def _block_for(size: int | Buffer) -> Block:
    return Block(0, size) if isinstance(size, int) else Block(size.block.address, size.block.nbytes)
