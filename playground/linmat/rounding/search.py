"""Rounding one group of inputs: each row tries several scales, and keeps the one that costs least.

Arrays here are transposed weights, [input, row], so that one input of all rows is contiguous.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..core.dtypes import NDArray
from ..ops.products import matmul
from .grids import Grid

_STRIP = 8
"""Errors reach this many inputs through one product, which reads them once for all."""


class Choice(NamedTuple):
    levels: NDArray
    """float32, [input, row]."""
    scales: NDArray
    """float32, [row]."""


def _to_halves(scales: NDArray) -> NDArray:
    """What turns a value into halves of the scale. A scale that is zero, or all but, turns it into zero."""
    return np.asarray(2 / np.where(np.abs(scales) > 1e-15, scales, np.inf), np.float32)


def nearest(grid: Grid, targets: NDArray, scales: NDArray) -> Choice:
    """The nearest levels, under the best of the `scales` [candidate, row] by squared error."""
    losses = np.empty(scales.shape, np.float32)
    for scale, loss in zip(scales, losses, strict=True):
        misses = grid.nearest(targets * _to_halves(scale))
        misses *= scale
        misses -= targets
        np.einsum("ij,ij->j", misses, misses, out=loss)
    best = scales[losses.argmin(0), np.arange(scales.shape[1])]
    return Choice(grid.nearest(targets * _to_halves(best)), best)


def with_feedback(grid: Grid, values: NDArray, targets: NDArray, scales: NDArray, factor: NDArray) -> Choice:
    """Rounds from the last input to the first, and lets each make up for the errors before it, as GPTQ does.

    `targets` are the `values`, moved by the errors of later runs. `factor` is this run's tile of the Hessian's
    Cholesky factor. Every candidate scale goes through the whole run, so the winner is judged by its true cost.
    """
    count, rows = targets.shape
    pivots = factor.diagonal()
    shares = np.ascontiguousarray((factor / pivots).T)
    to_halves = _to_halves(scales)
    errors = np.empty((count, *scales.shape), np.float32)
    flat = errors.reshape(count, -1)
    losses = np.zeros(scales.shape, np.float32)
    for start in reversed(range(0, count, _STRIP)):
        stop = min(start + _STRIP, count)
        carried = matmul(shares[start:stop, stop:], flat[stop:], device="cpu")
        for index in reversed(range(start, stop)):
            near = slice(index + 1, stop)
            wanted = np.einsum("i,ij->j", shares[index, near], flat[near])
            wanted += carried[index - start]
            wanted = wanted.reshape(scales.shape)
            wanted += targets[index]
            rounded = grid.nearest(wanted * to_halves)
            rounded *= scales
            np.subtract(values[index], rounded, out=errors[index])
            wanted -= rounded
            wanted *= pivots[index]
            losses += np.square(wanted, out=wanted)
    winners, each = losses.argmin(0), np.arange(rows)
    best = scales[winners, each]
    rounded = values - errors[:, winners, each]
    return Choice(grid.nearest(rounded * _to_halves(best)), best)
