"""The quantised specs, in NumPy."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...core.dtypes import NDArray, decode, encode
from ...core.scalars import scalar
from ...core.view import View
from ...plan.specs import Quantize, QuantizedGemm

# Weights are widened, and activations rounded, this many at a time, so that no full-size float copy ever exists.
_PANEL = 1 << 18


def _floats(view: View, buffers: Sequence[NDArray]) -> NDArray:
    return decode(view.over(buffers[view.slot]), view.dtype).astype(np.float32, copy=False)


def quantize(spec: Quantize, buffers: Sequence[NDArray]) -> None:
    rows, step = spec.x.shape[0], max(_PANEL // spec.x.shape[1], 1)
    if rows > step:
        for start in range(0, rows, step):
            x, codes, scales = (v.narrow(0, start, min(step, rows - start)) for v in (spec.x, spec.codes, spec.scales))
            _quantize(Quantize(x, codes, scales, spec.group, spec.largest), buffers)
    else:
        _quantize(spec, buffers)


def _quantize(spec: Quantize, buffers: Sequence[NDArray]) -> None:
    x, (rows, count) = _floats(spec.x, buffers), spec.scales.shape
    groups = np.pad(x, ((0, 0), (0, count * spec.group - x.shape[1]))).reshape(rows, count, spec.group)
    scales = np.abs(groups).max(-1) / np.float32(spec.largest)
    scales[np.isinf(scales)] = np.nan
    codes = np.where(scales[..., None] > 0, np.rint(groups / scales[..., None]), 0).clip(-spec.largest, spec.largest)
    spec.codes.over(buffers[spec.codes.slot]).view(np.int8)[...] = codes.reshape(rows, -1)
    spec.scales.over(buffers[spec.scales.slot])[...] = scales


def _widened(words: NDArray, scales: NDArray, bits: int) -> NDArray:
    codes = words.view(np.int8)
    if bits == 4:
        quads = codes.reshape(len(codes), -1, 4)
        codes = np.stack([(quads << 4) >> 4, quads >> 4], 2)
    return np.asarray(codes.reshape(*scales.shape, -1) * scales[..., None]).reshape(len(codes), -1)


def product(spec: QuantizedGemm, buffers: Sequence[NDArray]) -> None:
    codes, scales, out = (view.over(buffers[view.slot]) for view in (spec.codes, spec.scales, spec.out))
    if spec.x_scales is None:
        x = _floats(spec.x.once(keep=1), buffers)
    else:
        x = _widened(spec.x.over(buffers[spec.x.slot]), _floats(spec.x_scales, buffers), 8)
    y, step = np.empty(out.shape, np.float32), max(_PANEL // x.shape[1], 1)
    for part in (slice(start, start + step) for start in range(0, len(codes), step)):
        y[:, part] = x @ _widened(codes[part], scales[part], spec.bits)[:, : x.shape[1]].T
    if spec.bias is not None:
        y += _floats(spec.bias, buffers)
    if spec.activation is not None:
        y = scalar(spec.activation).numpy(y)
    if spec.residual is not None:
        y += _floats(spec.residual, buffers)
    out[...] = encode(y, spec.out.dtype)
