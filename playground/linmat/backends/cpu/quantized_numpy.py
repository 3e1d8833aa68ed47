"""The quantised specs, in NumPy."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...core import packing
from ...core.dtypes import NDArray, decode, encode
from ...core.packing import Packed
from ...core.scalars import scalar
from ...core.view import View
from ...plan.specs import Dequantize, Quantize, QuantizedGemm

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


def _packed(spec: QuantizedGemm | Dequantize, buffers: Sequence[NDArray]) -> Packed:
    codes, scales = (view.over(buffers[view.slot]) for view in (spec.codes, spec.scales))
    return Packed(codes, spec.high_codes and spec.high_codes.over(buffers[spec.high_codes.slot]), scales)


def dequantize(spec: Dequantize, buffers: Sequence[NDArray]) -> None:
    packed, out = _packed(spec, buffers), spec.out.over(buffers[spec.out.slot])
    for part in packing.row_chunks(*out.shape):
        out[part] = encode(packing.weights(spec.format, packed.rows(part), out.shape[1]), spec.out.dtype)


def product(spec: QuantizedGemm, buffers: Sequence[NDArray]) -> None:
    packed, out = _packed(spec, buffers), spec.out.over(buffers[spec.out.slot])
    if spec.x_scales is None:
        x = _floats(spec.x.once(keep=1), buffers)
    else:
        x_codes = spec.x.over(buffers[spec.x.slot]).view(np.int8)
        x = x_codes * _floats(spec.x_scales, buffers).repeat(spec.group, 1)[:, : x_codes.shape[1]]
    width = x.shape[1]
    y, step = np.empty(out.shape, np.float32), max(_PANEL // width, 1)
    for part in (slice(start, start + step) for start in range(0, out.shape[1], step)):
        y[:, part] = x @ packing.weights(spec.format, packed.rows(part), width).T
    if spec.bias is not None:
        y += _floats(spec.bias, buffers)
    if spec.activation is not None:
        y = scalar(spec.activation).numpy(y)
    if spec.residual is not None:
        y += _floats(spec.residual, buffers)
    out[...] = encode(y, spec.out.dtype)
