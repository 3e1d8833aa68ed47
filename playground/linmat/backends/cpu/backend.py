"""The backend protocol on host memory. Work is done by the time a launch returns."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...core import ram
from ...core.dtypes import NDArray
from ...plan import hadamard, prologue, quantized
from ...plan.specs import Gemm, Hadamard, QuantizedLayer, Scratch, Spec
from ..protocol import Backend, Launch
from . import deep
from .kernels import in_numpy
from .lower import Target, lower, with_prologue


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
            steps = self._layer(spec, scratch)
            return [
                one for step in steps for one in ([step] if isinstance(step, Launch) else self.prepare(step, scratch))
            ]
        if isinstance(spec, Gemm) and (piece := deep.piece_length(spec, compiled=self.target is not None)):
            return [deep.in_pieces(spec, piece, scratch, self.prepare)]
        return in_numpy(spec, scratch) if self.target is None else lower(spec, self.target, scratch)

    def _layer(self, spec: QuantizedLayer, scratch: Scratch) -> Iterator[Launch | Spec]:
        if spec.prologue is None:
            return quantized.unfused(spec, scratch)
        return prologue.apart(spec, scratch) if self.target is None else with_prologue(spec, self.target, scratch)
