"""The backend protocol on host memory. Work is done by the time a launch returns."""

from __future__ import annotations

import numpy as np

from ...core import ram
from ...core.dtypes import NDArray
from ...plan import hadamard, quantized
from ...plan.specs import Gemm, Hadamard, QuantizedLayer, Scratch, Spec
from ..protocol import Backend, Launch
from . import deep
from .kernels import in_numpy
from .lower import Target, lower


class CpuBackend(Backend):
    host_memory = True

    def __init__(self, target: Target | None) -> None:
        """Without a target, NumPy does all the work."""
        self.target = target

    def allocate(self, nbytes: int) -> NDArray:
        if nbytes > ram.UNCHECKED_BYTES:
            ram.require(nbytes)
        try:
            return np.empty(nbytes, np.uint8)
        except MemoryError:
            raise ram.exhausted(f"{nbytes:,} bytes") from None

    def write(self, buffer: NDArray, data: NDArray) -> None:
        np.ndarray(data.shape, data.dtype, buffer)[...] = data

    def read(self, buffer: NDArray, offset: int, into: NDArray) -> None:
        into[...] = np.ndarray(into.shape, into.dtype, buffer, offset)

    def prepare(self, spec: Spec, scratch: Scratch) -> list[Launch]:
        if isinstance(spec, Hadamard) and spec.base is not None:
            return [launch for part in hadamard.unfused(spec, scratch) for launch in self.prepare(part, scratch)]
        if isinstance(spec, QuantizedLayer):
            return [launch for part in quantized.unfused(spec, scratch) for launch in self.prepare(part, scratch)]
        if isinstance(spec, Gemm) and (piece := deep.piece_length(spec, compiled=self.target is not None)):
            return [deep.in_pieces(spec, piece, scratch, self.prepare)]
        return in_numpy(spec, scratch) if self.target is None else lower(spec, self.target, scratch)
