"""Times kernel variants on sample problems, and checks their answers."""

from __future__ import annotations

import math
import time
from typing import NamedTuple

import numpy as np

from ...core.dtypes import DType, NDArray, as_dtype
from ...core.errors import DeviceError, DeviceLostError
from ...core.view import View
from ...plan.specs import Gemm, Hadamard, Scratch, Spec
from ..protocol import Step, run_steps
from .backend import WebGpuBackend
from .driver import MATRICES
from .pool import PooledBuffer
from .target import Target
from .tuning import FLAT_MATRICES

# Inputs repeat with this prime period, so that no two rows are alike, and yet they are quick to make.
_PERIOD = 65521
_CHECKED = 24
_REPLAYED = 16
_MAX_CALLS = 4096


class Problem(NamedTuple):
    """A product of (batch, m, k) and (batch, k, n), or with a `k` of 0 the transform of m rows of n."""

    m: int
    k: int
    n: int
    dtype: str = "float32"
    transposed: bool = False
    """Whether b is stored [n, k], as the weight of `linear` is."""
    batch: int = 1

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.k * self.n

    @property
    def nbytes(self) -> int:
        sizes = self.m * self.k + self.k * self.n + self.m * self.n if self.k else 2 * self.m * self.n
        return self.batch * sizes * as_dtype(self.dtype).itemsize


class Trial:
    """A problem's data on a device. With `block`, its coroutines wait by blocking and never suspend."""

    def __init__(self, backend: WebGpuBackend, problem: Problem, block: bool) -> None:
        self._backend, self._block = backend, block
        m, k, n, name, transposed, batch = problem
        dtype = as_dtype(name)
        self._values = np.random.default_rng(0).standard_normal(_PERIOD).astype(dtype.storage)
        self._spec: Spec
        if k:
            b = View.dense(dtype, (batch, n, k), 1).swap_last() if transposed else View.dense(dtype, (batch, k, n), 1)
            views = [View.dense(dtype, (batch, m, k), 0), b, View.dense(dtype, (batch, m, n), 2)]
            self._spec = Gemm(views[0], views[1], views[2])
        else:
            views = [View.dense(dtype, (m, n), 0), View.dense(dtype, (m, n), 1)]
            self._spec = Hadamard(views[0], views[1])
        self._out = views[-1]
        self._buffers = [*map(self._filled, views[:-1]), backend.allocate(self._out.nbytes)]
        self._columns = np.unique(np.linspace(0, n - 1, _CHECKED).astype(np.int64))
        self._expected = self._last_row(views)

    def _filled(self, view: View) -> PooledBuffer:
        buffer = self._backend.allocate(view.nbytes)
        self._backend.write(buffer, np.resize(self._values, view.size))
        return buffer

    def _last_row(self, views: list[View]) -> NDArray:
        def at(index: NDArray) -> NDArray:
            return np.asarray(self._values[index % _PERIOD], np.float64)

        length = views[0].shape[-1]
        steps = np.arange(length, dtype=np.int64)[:, None]
        row = at(views[0].size - length + steps)
        if len(views) == 2:
            right = 1.0 - 2.0 * (np.bitwise_count(steps & self._columns) % 2)
        else:
            b = views[1]
            right = at((b.shape[0] - 1) * b.strides[0] + steps * b.strides[1] + self._columns * b.strides[2])
        expected: NDArray = (row * right).sum(0)
        return expected

    async def _read(self, buffer: PooledBuffer, offset: int, into: NDArray) -> NDArray:
        if self._block:
            self._backend.read(buffer, offset, into)
        else:
            await self._backend.read_async(buffer, offset, into)
        return into

    async def check(self, target: Target) -> list[Step]:
        """The launches with their buffers. One that does not compile, or answers wrongly, raises `DeviceError`."""
        backend, out = self._backend, self._out
        scratch = Scratch(len(self._buffers))
        launches = await backend.prepare_exactly(self._spec, target, scratch, self._block)
        buffers = [*self._buffers, *map(backend.allocate, scratch.sizes)]
        steps: list[Step] = [(launch, buffers) for launch in launches]
        # The row is spoilt first, so that a variant cannot pass on the answer of the one before.
        row = np.full(out.shape[-1], np.nan, out.dtype.storage)
        backend.write(buffers[out.slot], row, out.nbytes - row.nbytes)
        run_steps(steps)
        await self._read(buffers[out.slot], out.nbytes - row.nbytes, row)
        error = np.linalg.norm(row[self._columns] - self._expected) / np.linalg.norm(self._expected)
        if not error <= _tolerance(out.dtype):
            raise DeviceError(f"{launches[0].kernel} gave a wrong answer on this device, off by {error:.1e}.")
        return steps

    async def seconds(self, target: Target, duration: float) -> float:
        """The time of one checked call, from runs of about `duration`."""
        steps = await self.check(target)
        # Replays keep Python's own time out of it.
        replay = self._backend.capture(steps * _REPLAYED)

        async def run(calls: int) -> float:
            start = time.perf_counter()
            for _ in range(calls // _REPLAYED):
                replay.run((), None)
            run_steps(steps * (calls % _REPLAYED))
            await self._read(self._buffers[self._out.slot], 0, np.empty(4, np.uint8))
            return time.perf_counter() - start

        # The wait itself takes up to a millisecond, or far longer in Firefox, so it is measured and taken off.
        idle = min([await run(0) for _ in range(2)])
        calls = 1
        while (spent := await run(calls) - idle) < duration / 2 and calls < _MAX_CALLS:
            calls = min(math.ceil(calls * duration / max(spent, duration / 16)), _MAX_CALLS)
        return max(min(spent, await run(calls) - idle), 1e-9) / calls


async def vet_matrices(backend: WebGpuBackend, block: bool) -> None:
    """Gives up subgroup matrices unless they answer rightly. Their WGSL is experimental, and has changed before."""
    target = backend.target
    try:
        await Trial(backend, Problem(24, 136, 72, "float16"), block).check(target._replace(forced=FLAT_MATRICES))
    except DeviceLostError:
        raise
    except DeviceError:
        backend.target = target._replace(features=target.features - {MATRICES})


def _tolerance(dtype: DType) -> float:
    return 1e-5 if dtype.itemsize == 4 else 1e-3
