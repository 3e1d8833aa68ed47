"""What an error in the weights costs: the Hessian that the samples suggest, the balance, and their factors.

An error E in the weights costs trace(E H Eᵀ), where H is the inputs' matrix of second moments.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..core.dtypes import NDArray
from ..engine.array import Array
from ..engine.device import Device
from ..ops.creation import asarray
from ..ops.products import gemm
from . import floats
from .calibration import Moments

DAMPING = 0.4
"""What is added to each channel's variance, as a share of the median channel's. Later inputs will differ from the
samples, and errors must not be pushed into directions that merely happened to be quiet."""

_WIDEST_SPREAD = 1e7
"""No channel counts for more than this many median ones, so that float32 can factor the balanced Hessian."""

_ROWS = 1024
_PANEL = 64


def column_variances(weights: Sequence[NDArray]) -> NDArray:
    """Each column's mean square, relative to the median column's. Rows count alike, since each has its own scales."""
    total = np.zeros(weights[0].shape[1])
    count = 0
    for weight in weights:
        for start in range(0, len(weight), _ROWS):
            squares = np.square(floats.normalised_rows(weight[start : start + _ROWS])[0])
            means = squares.mean(1, keepdims=True)
            total += (squares / np.where(means > 0, means, 1)).sum(0)
            count += len(squares)
    # The two imagined rows of ones keep a layer with few outputs from being balanced by its noise.
    variances = total + 2 * floats.typical(total) / max(count, 1)
    return np.asarray(np.clip(variances / floats.typical(variances), 1e-2, 1e6))


def regularised(moments: Moments, damping: float) -> NDArray:
    """The Hessian that is expected of new inputs, in units of the median channel. Takes over `moments`."""
    matrix, _, rows = moments
    width = len(matrix)
    unit = floats.typical(matrix.diagonal())
    seen = matrix.diagonal().astype(np.float64) / unit
    live = seen > 0
    deviations = np.sqrt(np.where(live, matrix.diagonal(), 1))
    matrix /= deviations
    matrix /= deviations[:, None]
    np.fill_diagonal(matrix, 0)

    # Independent channels would show squared correlations of 1 / rows, and log variances that scatter by about
    # 2 / rows. Only what exceeds that is believed, as in the estimators of Ledoit and Wolf, and of James and Stein.
    pairs = int(live.sum()) * (int(live.sum()) - 1)
    squared_correlations = float(np.einsum("ij,ij->i", matrix, matrix).sum(dtype=np.float64))
    # The samples are likely inputs themselves, so a little is kept even of what looks like noise.
    kept = max(_believed(squared_correlations, pairs / rows), min(rows / width, 1) / 4)
    logs = np.log(seen[live]) if live.any() else np.zeros(1)
    spread = _believed(float(logs.var()), 2 / rows + 3 / rows**2)
    # The mean of the logs is robust, but a true outlier must keep its size, which no noise explains.
    noise = 4 * np.sqrt(2 / rows + 3 / rows**2)
    variances = np.zeros(width)
    variances[live] = np.exp(logs - (1 - spread) * np.clip(logs, -np.inf, noise))[: live.sum()]
    variances = np.minimum(variances, _WIDEST_SPREAD)

    factors = np.sqrt(variances * kept).astype(np.float32)
    matrix *= factors
    matrix *= factors[:, None]
    np.fill_diagonal(matrix, variances * (1 + damping / 4) + damping)
    return matrix


def _believed(observed: float, noise: float) -> float:
    return max(1 - noise / observed, 0.0) if observed > 0 else 0.0


def gains(columns: NDArray, hessian: NDArray | None) -> NDArray:
    """The float16 factor of each input channel. The weights' columns are divided by the same.

    A rotation spreads rounding errors evenly over the channels of a block, and the gains then shift them away from the
    channels that are large. Exponents of ¼ and ¼ are best without error feedback, and ½ and 0 with a perfect one.
    """
    # With no samples, small columns are taken to meet large inputs, as training tends to arrange.
    factors = np.sqrt(columns) if hessian is None else columns**0.3 / hessian.diagonal() ** 0.2
    return np.asarray(factors / floats.typical(factors), np.float16)


def cholesky(matrix: NDArray, device: Device) -> Array:
    """L with L Lᵀ = `matrix`, in the lower triangle of the result. LAPACK, slow in a browser, sees only small tiles."""
    held = asarray(matrix, "float32", device)
    for start in range(0, len(matrix), _PANEL):
        stop = min(start + _PANEL, len(matrix))
        panel = held[start:, start:stop]
        if start:
            panel = gemm(held[start:, :start], held[start:stop, :start], panel, alpha=-1, trans_b=True)
        corner = np.linalg.cholesky(panel[: stop - start].numpy().astype(np.float64))
        inverse = asarray(np.linalg.inv(corner), "float32", device)
        held[start:, start:stop] = gemm(panel, inverse, trans_b=True)
    return held
