"""The arithmetic of `RowOp`, in NumPy. Each function overwrites `x`, and works along its last axis."""

from __future__ import annotations

import math

import numpy as np

from ...core.dtypes import NDArray


def softmax(x: NDArray) -> None:
    # The lower bound keeps a row of -inf from becoming NaN. Any other row's sum is at least 1.
    x -= np.maximum(x.max(-1, keepdims=True), np.finfo(x.dtype).min)
    np.exp(x, out=x)
    x /= np.maximum(x.sum(-1, keepdims=True), 1)


def normalize(x: NDArray, eps: float, centre: bool) -> None:
    low, high, root_eps = x.min(-1, keepdims=True), x.max(-1, keepdims=True), math.sqrt(eps)
    peak = np.maximum(np.maximum(-low, high), max(root_eps, float(np.finfo(x.dtype).tiny)))
    scale = np.where(np.isfinite(peak), np.ldexp(np.ones_like(peak), -np.frexp(peak)[1]), np.nan)
    x *= scale
    if centre:
        x -= np.clip(x.mean(-1, keepdims=True), low * scale, high * scale)
    spread = np.square(x).mean(-1, keepdims=True) + np.square(root_eps * scale)
    x /= np.sqrt(np.maximum(spread, np.finfo(x.dtype).tiny))
