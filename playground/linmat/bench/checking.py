"""Samples of what a sweep's cases must give, from the definitions, in float64.

Every operand repeats one short list of values, so any element is known from its address.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..core.dtypes import NDArray
from ..core.view import Shape, View
from ..ops.hadamard import hadamard
from ..plan.bases import base_order
from .drawing import Case

_SAMPLES = 24
TOLERANCE = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}


class Sample(NamedTuple):
    """Some elements of one line of a result."""

    line: tuple[int | slice, ...]
    places: NDArray
    values: NDArray

    def error(self, line: NDArray, dtype: str) -> float:
        """Relative to the values' norm. What float16 loses below its normal range does not count."""
        distance = np.abs(line[self.places].astype(np.float64) - self.values)
        unavoidable = 2.0**-25 if dtype == "float16" else 0
        return float(np.linalg.norm(np.maximum(distance - unavoidable, 0)) / (np.linalg.norm(self.values) or 1))


def samples(case: Case, period: NDArray) -> list[Sample]:
    """Of the last line, and of one in the middle."""
    shape = case.result_shape
    axis = case.options.get("axis", len(shape) - 1)
    places = np.unique(np.linspace(0, shape[axis] - 1, _SAMPLES).astype(np.int64))
    lines = [_line(shape, axis, part) for part in (1.0, 0.4)]
    return [Sample(line, places, _expected(case, period, line, places)) for line in lines]


def _line(shape: Shape, axis: int, part: float) -> tuple[int | slice, ...]:
    return tuple(slice(None) if i == axis else int(part * (n - 1)) for i, n in enumerate(shape))


def _values(line: View, period: NDArray) -> NDArray:
    addresses = line.offset + np.arange(line.shape[0], dtype=np.int64) * line.strides[0]
    found: NDArray = period[addresses % period.size]
    return found


def _expected(case: Case, period: NDArray, line: tuple[int | slice, ...], places: NDArray) -> NDArray:
    first, *others = case.views
    x = _values(first.subscript(line), period)
    if case.group == "products":
        columns = others[0] if case.operation == "linear" else others[0].swap_last()
        return np.array([x @ _values(columns.subscript((*line[:-2], int(n))), period) for n in places])
    if case.operation == "fwht":
        block, order = case.options.get("block", x.size), case.options.get("order", "natural")
        blocks = x.reshape(-1, block)
        return np.array([_coefficient(blocks[place // block], int(place % block), order) for place in places])
    if case.operation == "softmax":
        x = np.exp(x) / np.exp(x).sum()
    elif case.operation != "copy":
        x = x - x.mean() if case.operation == "layer_norm" else x
        x = x / math.sqrt(np.mean(x * x) + case.options["eps"]) * _values(others[0], period)
        x = x + _values(others[1], period) if others[1:] else x
    found: NDArray = x[places]
    return found


def _coefficient(x: NDArray, index: int, order: str) -> float:
    """One element of the orthonormal transform."""
    base, scale = base_order(x.size) or 1, 1 / math.sqrt(x.size)
    run = x.size // base
    if order != "natural":
        gray = index ^ (index >> 1) if order == "sequency" else index
        index = int(f"{gray:0{run.bit_length() - 1}b}"[::-1], 2)
    # Each bit of the index, from the highest, says whether the halves of a run are added or subtracted.
    runs = x.reshape(base, run)
    while (half := runs.shape[1] // 2) > 0:
        runs = runs[:, :half] - runs[:, half:] if index & half else runs[:, :half] + runs[:, half:]
    return float(hadamard(base)[index // run] @ runs[:, 0]) * scale
