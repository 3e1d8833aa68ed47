"""The work that is timed: for each kind, linmat's call, NumPy's ways to do the same, and the right answer."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..core.dtypes import NDArray
from ..engine.array import Array
from ..engine.device import Device
from ..ops.creation import asarray, empty, zeros
from ..ops.hadamard import fwht, hadamard
from ..ops.products import linear


class Workload(NamedTuple):
    operation: str
    label: str
    dtype: str
    shape: tuple[int, ...]
    """Rows first."""
    flops: int
    nbytes: int
    """The least traffic that it needs: each operand read once, and the result written once."""
    step: Callable[[int], object]
    numpy_steps: Sequence[Callable[[int, int], object]]
    """Each takes the count, and how many of the rows to do."""
    output: Array
    """What step 0 writes."""
    columns: slice
    expected: Callable[[int], NDArray]
    """These columns of one row of the output, in float64."""


def random(*shape: int) -> NDArray:
    values = np.random.default_rng(shape).random(shape, np.float32)
    values -= 0.5
    return values


class Data:
    """Equal blocks of random numbers, and as many to write to. Calls take them in turn, so none is found in a cache."""

    def __init__(self, device: Device, nbytes: int, blocks: int, host_blocks: int = 1) -> None:
        self.device = device
        self.size = nbytes // 4
        values = random(self.size)
        first = asarray(values, device=device)
        self.sources = [first, *(first.copy() for _ in range(blocks - 1))]
        # Filled, because memory is slow the first time that it is touched.
        self.outputs = [zeros(self.size, device=device) for _ in self.sources]
        # NumPy takes as little more memory as it can: in a browser, both may live in one small heap.
        self.host = [np.from_dlpack(block) for block in self.sources] if device.backend.host_memory else [values]
        self.host += [values.copy() for _ in range(host_blocks - len(self.host))]

    def rows_of(self, width: int) -> tuple[list[Array], list[Array], list[NDArray]]:
        return (
            [block.reshape(-1, width) for block in self.sources],
            [block.reshape(-1, width) for block in self.outputs],
            [block.reshape(-1, width) for block in self.host],
        )


def copy(data: Data) -> Workload:
    sources, outputs, host = data.rows_of(4096)

    def step(i: int) -> None:
        outputs[i % len(outputs)][...] = sources[i % len(sources)]

    def in_numpy(i: int, rows: int) -> None:
        source, target = host[i % len(host)], host[(i + len(host) // 2) % len(host)]
        np.copyto(target[:rows], source[:rows])

    return Workload(
        operation="copy",
        label="copy",
        dtype="float32",
        shape=host[0].shape,
        flops=0,
        nbytes=8 * data.size,
        step=step,
        numpy_steps=[in_numpy],
        output=outputs[0],
        columns=slice(None),
        expected=lambda row: host[0][row].astype(np.float64),
    )


def product(data: Data, label: str, m: int, k: int, n: int, dtype: str = "float32") -> Workload:
    """`m` rows through a [n, k] weight. NumPy always gets float32, because its float16 has no fast product."""
    values = random(m, k).astype(dtype)
    x, out = asarray(values, device=data.device), empty((m, n), dtype, data.device)
    weights = [asarray(block[: n * k].reshape(n, k), dtype) for block in data.sources]
    host = [block[: n * k].reshape(n, k) for block in data.host]
    host_x, host_out = values.astype(np.float32, copy=False), np.empty((m, n), np.float32)
    # About 60 columns are checked, from the last one back. An odd step meets every position within a tile.
    columns = slice(None, None, -(n // 61 | 1))
    sampled = host[0][columns].astype(dtype).astype(np.float64)
    return Workload(
        operation="linear",
        label=label,
        dtype=dtype,
        shape=(m, k, n),
        flops=2 * m * k * n,
        nbytes=(m * k + n * k + m * n) * values.itemsize,
        step=lambda i: linear(x, weights[i % len(weights)], out=out),
        numpy_steps=[lambda i, rows: np.matmul(host_x[:rows], host[i % len(host)].T, out=host_out[:rows])],
        output=out,
        columns=columns,
        expected=lambda row: sampled @ values[row].astype(np.float64),
    )


def transform(data: Data, n: int) -> Workload:
    """`n` is a power of four. NumPy has no FWHT: products are its faster way with a BLAS, and butterflies without."""
    sources, outputs, host = data.rows_of(n)
    side = math.isqrt(n)
    factor = hadamard(side) / np.float32(math.sqrt(side))

    def by_products(i: int, rows: int) -> object:
        runs = host[i % len(host)][:rows].reshape(-1, side)
        squares = (runs @ factor.T).reshape(rows, side, side)
        return factor @ squares

    return Workload(
        operation="fwht",
        label=f"fwht, n = {n}",
        dtype="float32",
        shape=host[0].shape,
        flops=data.size * int(math.log2(n)),
        nbytes=8 * data.size,
        step=lambda i: fwht(sources[i % len(sources)], out=outputs[i % len(outputs)]),
        numpy_steps=[by_products, lambda i, rows: _butterflies(host[i % len(host)][:rows])],
        output=outputs[0],
        columns=slice(None),
        expected=lambda row: _butterflies(host[0][row].astype(np.float64)),
    )


def _butterflies(x: NDArray) -> NDArray:
    n = x.shape[-1]
    x, y = x / math.sqrt(n), np.empty_like(x)
    for _ in range(n.bit_length() - 1):
        np.add(x[..., ::2], x[..., 1::2], out=y[..., : n // 2])
        np.subtract(x[..., ::2], x[..., 1::2], out=y[..., n // 2 :])
        x, y = y, x
    return x
