"""The backend protocol on host memory. Work is done by the time a launch returns."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ...core import ram
from ...core.dtypes import NDArray
from ...plan.specs import Gemm, Hadamard, Scratch, Spec
from ..protocol import Launch, Timer
from . import deep
from .frozen import Frozen
from .kernels import in_numpy
from .lower import Target, lower


class CpuBackend:
    host_memory = True
    lost = False

    def __init__(self, target: Target | None) -> None:
        """Without a target, NumPy does all the work."""
        self.target = target

    def can_block(self) -> bool:
        return True

    def allocate(self, nbytes: int) -> NDArray:
        if nbytes > ram.UNCHECKED_BYTES:
            ram.require(nbytes)
        try:
            return np.empty(nbytes, np.uint8)
        except MemoryError:
            raise ram.exhausted(f"{nbytes:,} bytes") from None

    def write(self, buffer: NDArray, data: NDArray) -> None:
        np.ndarray(data.shape, data.dtype, buffer)[...] = data

    def freeze(self, buffer: NDArray) -> NDArray:
        return Frozen.over(buffer)

    def read(self, buffer: NDArray, offset: int, into: NDArray) -> None:
        into[...] = np.ndarray(into.shape, into.dtype, buffer, offset)

    async def read_async(self, buffer: NDArray, offset: int, into: NDArray) -> None:
        self.read(buffer, offset, into)

    def prepare(self, spec: Spec, scratch: Scratch) -> Launch:
        if isinstance(spec, Gemm) and (piece := deep.piece_length(spec, compiled=self.target is not None)):
            return deep.in_pieces(spec, piece, scratch, self.prepare)
        return in_numpy(spec, scratch) if self.target is None else lower(spec, self.target, scratch)

    def fuses_base(self, spec: Hadamard) -> bool:
        return False

    def capture(self, steps: Sequence[tuple[Launch, Sequence[NDArray]]]) -> Launch:
        def run(_: Sequence[NDArray]) -> None:
            for launch, buffers in steps:
                launch.run(buffers)

        return Launch("launch_list", run)

    @contextmanager
    def timed(self) -> Iterator[Timer]:
        clock = [time.perf_counter_ns()]
        yield lambda: clock[1] - clock[0] if len(clock) > 1 else None
        clock.append(time.perf_counter_ns())

    def empty_cache(self) -> None:
        """No memory is kept idle."""

    def synchronize(self) -> None:
        """Nothing is ever queued."""

    async def synchronize_async(self) -> None:
        """Nothing is ever queued."""
