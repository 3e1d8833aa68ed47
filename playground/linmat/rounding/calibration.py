"""`Calibration`: the second moments of a layer's inputs, gathered in bounded memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ..core import options, ram
from ..core.dtypes import NDArray
from ..core.errors import ArgumentError, ShapeError
from ..engine.device import DeviceLike
from ..ops.creation import asarray, zeros
from ..ops.products import gemm
from . import floats

_CHUNK = 512
"""Rows go to the device this many at a time, so the result does not depend on how they were cut into batches."""

_PANEL = 192
"""The sum is symmetric, so only its lower triangle is computed, in panels of this many rows."""

_HEAVIEST_ROW = 64.0
"""How many typical rows one may count for. A transformer's first token can be 10⁵ times as heavy as the others."""


class Moments(NamedTuple):
    matrix: NDArray
    """XᵀX as float32, of the samples X divided by two to the power `exponent`."""
    exponent: int
    rows: int


class Calibration:
    """What `quantize` needs to know of a layer's inputs. Layers that read the same input can share one.

    Its memory depends on `in_features` alone, however many samples are added. The sums are made on `device`.

    >>> calibration = lm.Calibration(64)
    >>> calibration.add(np.ones((2, 10, 64)))
    >>> calibration.rows, lm.quantize(np.eye(64), calibration=calibration).bits
    (20, 4)
    """

    def __init__(self, in_features: int, *, device: DeviceLike = None) -> None:
        self._width = options.integer("Calibration", "in_features", in_features, minimum=1)
        # Each panel could fit by itself, and all of them together exhaust the machine.
        ram.require(2 * self._width**2)
        self._device = floats.working_device(device)
        self._rows = 0
        self._pending: list[NDArray] = []
        self._exponent: int | None = None
        """Rows are divided by two to this power, which keeps the sums of their squares within float32."""
        edges = [*range(0, self._width, _PANEL), self._width]
        self._panels = [zeros((stop - start, stop), "float32", self._device) for start, stop in pairwise(edges)]

    @property
    def in_features(self) -> int:
        return self._width

    @property
    def rows(self) -> int:
        """How many samples have been added."""
        return self._rows

    def add(self, batch: Any) -> None:
        """Adds the samples in `batch`, which is [..., in_features]. A batch that is refused adds nothing."""
        self._add(batch, lambda rows: None)

    def _add(self, batch: Any, advance: Callable[[int], object]) -> None:
        options.required("calibration", batch=batch)
        values = floats.read(batch, "calibration: a batch")
        if values.shape[-1:] != (self._width,):
            raise ShapeError(
                f"calibration: a batch has shape {values.shape}, but its last axis must be the layer's "
                f"{self._width} input features."
            )
        rest = values.reshape(-1, self._width)
        while len(rest):
            room = _CHUNK - self._rows % _CHUNK
            taken, rest = rest[:room], rest[room:]
            # A copy, since the caller may fill the same memory with the next batch.
            self._pending.append(taken.astype(np.result_type(taken, np.float32)))
            self._rows += len(taken)
            if len(taken) == room:
                self._sum(self._prepared())
                self._pending = []
            advance(len(taken))

    def _prepared(self) -> NDArray:
        """The pending rows as they enter the sums. If they are much the largest yet, the sums shrink to match."""
        rows: NDArray = np.concatenate(self._pending)
        peak = max(rows.max(), -rows.min())
        exponent = int(np.frexp(peak)[1])
        if peak and self._exponent is None:
            self._exponent = exponent
        elif peak and self._exponent is not None and exponent > self._exponent + 16:
            self._panels = [panel * 4.0 ** (self._exponent - exponent) for panel in self._panels]
            self._exponent = exponent
        rows = np.ldexp(rows, -(self._exponent or 0), out=rows).astype(np.float32, copy=False)
        rows *= _row_factors(rows)[:, None]
        return rows

    def _sum(self, rows: NDArray) -> None:
        held = asarray(rows, "float32", self._device)
        for panel in self._panels:
            height, stop = panel.shape
            gemm(held[:, stop - height : stop], held[:, :stop], panel, trans_a=True, out=panel)


def _row_factors(rows: NDArray) -> NDArray:
    """What each row is multiplied by, so that a few huge ones do not hide the others."""
    weights = np.einsum("ij,ij->i", rows, rows)
    limit = np.float32(_HEAVIEST_ROW * floats.typical(weights))
    return np.asarray(np.sqrt(limit / np.maximum(weights, limit)))


def moments(calibration: Calibration) -> Moments:
    """The sums so far. More samples can still be added."""
    if not calibration.rows:
        raise ArgumentError(
            "calibration has no rows. Give sample inputs, or None to do without. A generator can be read only once."
        )
    pending = calibration._prepared() if calibration._pending else None
    held = None if pending is None else asarray(pending, "float32", calibration._device)
    matrix = np.empty((calibration.in_features,) * 2, np.float32)
    for panel in calibration._panels:
        height, stop = panel.shape
        run = slice(stop - height, stop)
        total = panel if held is None else gemm(held[:, run], held[:, :stop], panel, trans_a=True)
        matrix[run, :stop] = values = total.numpy()
        matrix[:stop, run] = values.T
    return Moments(matrix, calibration._exponent or 0, calibration.rows)


def batches_of(data: Any) -> Iterator[Any]:
    """An array is one batch, and so is a list of numbers. Any other iterable holds batches."""
    if isinstance(data, str | bytes | Mapping):
        raise ArgumentError(
            f"calibration is a {type(data).__name__}, but must be the layer's sample inputs: an array "
            "[..., in_features], or an iterable of such batches."
        )
    is_numbers = isinstance(data, list | tuple) and len(data) > 0 and np.isscalar(data[0])
    if hasattr(data, "shape") or hasattr(data, "__array__") or is_numbers or not isinstance(data, Iterable):
        return iter([data])
    return iter(data)
