"""The recipe from end to end: balance, rotate, and round with error feedback."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..core.dtypes import NDArray
from ..core.view import ceil_div
from ..engine.array import Array
from ..engine.device import Device
from ..ops.creation import asarray
from ..ops.hadamard import fwht, ifwht
from ..ops.products import gemm
from ..plan import bases
from . import floats, hessian, search
from .feedback import Feedback
from .grids import Grid, even_grid, gaussian_grid

GROUP_SIZE = 64

_BLOCK = 64
"""Longer rotations measure hardly any better, and this one is cheap to fuse into a product."""

_SLAB = 768
"""Rows are independent, and are rounded this many at a time so that all candidates of a group stay in the cache."""

_SAMPLE_WEIGHTS = 1 << 13
_CLEAR_GAIN = 0.9
"""A rotation also guards against large inputs that no sample showed, so giving it up must cut the error to this."""


class Plan(NamedTuple):
    """What the choice of a basis depends on, besides the weights and their inputs."""

    bits: int
    group_size: int | None
    block: int | None
    seed: int
    may_stay_plain: bool
    """Whether the weights may be rounded as they are, to an even grid, if that measures better."""
    may_widen: bool
    """Whether the rotation may take the full width in place of blocks."""


class Basis(NamedTuple):
    """How an input is turned before the product. Layers that read the same input share one."""

    gains: NDArray
    block: int | None
    signs: NDArray | None
    grid: Callable[[int], Grid]
    """The levels for a number of bits."""
    factor: Array | None = None
    """The Cholesky factor of the Hessian in this basis, or None if there were no samples."""


class Rounded(NamedTuple):
    """The arguments of `from_codes`."""

    codes: NDArray
    scales: NDArray
    levels: NDArray | None


def default_block(width: int) -> int | None:
    """The length of the rotation for rows of `width`. An odd width has none."""
    if width % _BLOCK == 0:
        return _BLOCK
    fitting = [size for size in range(2, 4 * _BLOCK) if width % size == 0 and bases.base_order(size)]
    return min(fitting, key=lambda size: abs(np.log(size / _BLOCK)), default=None)


def basis_for(weights: Sequence[NDArray], matrix: NDArray | None, plan: Plan, device: Device) -> Basis:
    """The basis in which these weights lose least. `matrix` is the regularised Hessian, which may be overwritten."""
    width = weights[0].shape[1]
    columns = hessian.column_variances(weights)
    gains = hessian.gains(columns, matrix)
    if plan.may_widen and matrix is not None and _blocks_differ(columns, matrix.diagonal(), gains, plan.block):
        plan = plan._replace(block=width)
    signs = np.array(1 - 2 * np.random.default_rng(plan.seed).integers(0, 2, width), np.float32)
    rotated = Basis(gains, plan.block, None if plan.block is None else signs, gaussian_grid)
    if not plan.may_stay_plain:
        return _factored(rotated, matrix, device)
    # A rotation makes every weight Gaussian, which is a loss for those that were uniform or already on a grid.
    plain = Basis(np.ones(width, np.float16), None, None, even_grid)
    sample = _sample(weights)
    if _cost(sample, plain, plan, None) >= _CLEAR_GAIN * _cost(sample, rotated, plan, None):
        return _factored(rotated, matrix, device)
    if matrix is None:
        return plain
    choices = [plain, *(_factored(basis, matrix.copy(), device) for basis in (plain, rotated))]
    held = asarray(matrix, "float32", device)
    return min(choices, key=lambda basis: _cost(sample, basis, plan, held))


def _blocks_differ(columns: NDArray, variances: NDArray, gains: NDArray, block: int | None) -> bool:
    """Whether a rotation of the full width exists and should save a third, as when the channels are sorted by size.

    A balance shifts errors only among channels that are rotated together. Medians pass over lone outliers, which error
    feedback deals with.
    """
    if block is None or not bases.base_order(len(gains)):
        return False
    squares = np.square(gains.astype(np.float64))
    weights = np.median((columns / squares).reshape(-1, block), axis=1)
    inputs = np.median((variances * squares).reshape(-1, block), axis=1)
    return bool(weights.mean() * inputs.mean() < 2 / 3 * (weights * inputs).mean())


def _factored(basis: Basis, matrix: NDArray | None, device: Device) -> Basis:
    if matrix is None:
        return basis
    gains = basis.gains.astype(np.float32)
    matrix *= gains
    matrix *= gains[:, None]
    if basis.block is not None:
        for axis in (0, 1):
            fwht(matrix, axis, block=basis.block, signs=basis.signs, out=matrix, device="cpu")
    return basis._replace(factor=hessian.cholesky(matrix, device))


def _sample(weights: Sequence[NDArray]) -> NDArray:
    """Some rows of each weight, evenly spaced, with a peak of about one each."""
    count = max(_SAMPLE_WEIGHTS // weights[0].shape[1], 8)
    rows = [weight[:: max(len(weight) // count, 1)] for weight in weights]
    return np.concatenate([floats.normalised_rows(some)[0] for some in rows])


def _cost(sample: NDArray, basis: Basis, plan: Plan, matrix: Array | None) -> float:
    """trace(E H Eᵀ) for the errors E of rounding the `sample`. Without a `matrix`, H is the identity."""
    codes, scales, levels = round_weight(sample, basis, plan.bits, plan.group_size, lambda count: None)
    width = sample.shape[1]
    steps = scales.astype(np.float32).repeat(min(plan.group_size or width, width), 1)[:, :width]
    values = steps * (codes if levels is None else levels[codes])
    if basis.block is not None:
        values = ifwht(values, block=basis.block, signs=basis.signs, device="cpu")
    errors = values * basis.gains - sample
    weighted = errors if matrix is None else gemm(asarray(errors, "float32", matrix.device), matrix).numpy()
    return float((weighted * errors).sum())


def round_weight(
    weight: NDArray, basis: Basis, bits: int, group_size: int | None, advance: Callable[[int], object]
) -> Rounded:
    """`advance` is told how many more weights are done."""
    rows, width = weight.shape
    grid, group = basis.grid(bits), min(group_size or width, width)
    dtype = _scale_dtype(weight, basis, grid)
    codes = np.empty((rows, width), np.uint8 if grid.is_table else np.int8)
    scales = np.empty((rows, ceil_div(width, group)), dtype)
    for part, values, exponents in _slabs(weight, basis):
        feedback = None if basis.factor is None else Feedback(basis.factor, values)
        for start in reversed(range(0, width, group)):
            run = slice(start, min(start + group, width))
            targets = values[run] if feedback is None else feedback.targets(run)
            # Only scales that can be stored are tried, so storing them adds no error.
            stored = np.ldexp(grid.candidates(targets), exponents).astype(dtype)
            candidates = np.ldexp(stored.astype(np.float32), -exponents)
            if feedback is None:
                choice = search.nearest(grid, targets, candidates)
            else:
                choice = feedback.round(grid, run, targets, candidates)
            codes[part, run] = grid.codes(choice.levels).T
            scales[part, start // group] = np.ldexp(choice.scales, exponents)
            advance(targets.size)
    return Rounded(codes, scales, grid.levels if grid.is_table else None)


def _slabs(weight: NDArray, basis: Basis) -> Iterator[tuple[slice, NDArray, NDArray]]:
    """Runs of rows, balanced and rotated, as [input, row]. Each row is divided by two to the power of its exponent."""
    count = ceil_div(len(weight), _SLAB)
    for index in range(count):
        part = slice(len(weight) * index // count, len(weight) * (index + 1) // count)
        values, exponents = floats.normalised_rows(weight[part])
        values /= basis.gains.astype(np.float32)
        if basis.block is not None:
            values = fwht(values, block=basis.block, signs=basis.signs, device="cpu")
        yield part, np.ascontiguousarray(values.T), exponents[:, 0]


def _scale_dtype(weight: NDArray, basis: Basis, grid: Grid) -> type[np.floating[Any]]:
    """float16, unless some row's scales would overflow it or sink too deep among its subnormal numbers."""
    for _, values, exponents in _slabs(weight, basis):
        peaks = np.abs(values).max(0)
        steps = np.ldexp(peaks.astype(np.float64), exponents)[peaks > 0] / int(grid.levels[-1])
        # Error feedback can raise a group's peak, hence the room at the top.
        if steps.size and not 2.0**-19 <= steps.min() <= steps.max() <= 2.0**11:
            return np.float32
    return np.float16
