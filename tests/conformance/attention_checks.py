"""Attention and the rotary embedding in float64."""

import numpy as np

from .checks import assert_within


def attended(q, k, v, causal=False, mask=None, scale=None, length=None):
    """The result, and the size of the terms that were summed for it."""
    k, v = (np.repeat(x[..., :length, :], q.shape[-3] // x.shape[-3], axis=-3) for x in (k, v))
    queries, keys = q.shape[-2], k.shape[-2]
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        mask = np.asarray(mask)[..., :length]
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if causal:
        scores = np.where(np.tri(queries, keys, keys - queries, dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1)
    return weights @ v, weights @ np.abs(v)


def assert_attention(result, q, k, v, weights_in=None, **options):
    """Tensor cores take the weights rounded to the half type of the operands, which `weights_in` names."""
    roundings = 64 + {"float16": 2**13, "bfloat16": 2**16}.get(weights_in, 0)
    assert_within(result, *attended(q, k, v, **options), roundings)


def rotated(x, positions, base=10000.0, interleaved=False, frequencies=None):
    pairs = x.shape[-1] // 2
    frequencies = base ** (-np.arange(pairs) / pairs) if frequencies is None else frequencies
    first, second = (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(pairs), slice(pairs, None))
    turned = (x[..., first] + 1j * x[..., second]) * np.exp(1j * np.asarray(positions)[..., None] * frequencies)
    result = np.empty(x.shape)
    result[..., first], result[..., second] = turned.real, turned.imag
    return result


def assert_rotated(result, x, positions, **options):
    # The reference's own angles are rounded to float64.
    roundings = 8 + (4 * np.abs(positions).max() if result.dtype == "float64" else 0)
    assert_within(result, rotated(x, positions, **options), np.abs(x).max(-1, keepdims=True), roundings)
