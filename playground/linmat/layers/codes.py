"""Rounding weights to codes, and packing the codes for a file or for the kernels."""

from __future__ import annotations

import numpy as np

from ..core.dtypes import NDArray
from ..plan.quantized import largest_code
from ..plan.specs import UNIT


def round_to_codes(weight: NDArray, bits: int, group_size: int) -> tuple[NDArray, NDArray]:
    """int8 codes in the shape of the float64 `weight`, and a float32 scale for each group."""
    groups, largest = weight.reshape(len(weight), weight.shape[1] // group_size, group_size), largest_code(bits)
    with np.errstate(over="ignore"):
        scales = (np.abs(groups).max(-1) / largest).astype(np.float32)
    codes = np.rint(groups / np.where(scales > 0, scales, np.inf)[..., None]).clip(-largest, largest)
    return codes.astype(np.int8).reshape(weight.shape), scales


def _padded(codes: NDArray, multiple: int) -> NDArray:
    return np.pad(codes, ((0, 0), (0, -codes.shape[1] % multiple))).view(np.uint8)


def _nibbles(packed: NDArray) -> tuple[NDArray, NDArray]:
    return (packed << 4).view(np.int8) >> 4, packed.view(np.int8) >> 4


def to_saved(codes: NDArray, bits: int) -> NDArray:
    """uint8, as docs/formats.md describes."""
    if bits == 8:
        return _padded(codes, 1)
    pairs = _padded(codes, 2)
    return np.asarray(pairs[:, 0::2] & 15 | pairs[:, 1::2] << 4)


def from_saved(saved: NDArray, bits: int, width: int) -> NDArray:
    if bits == 8:
        return saved.view(np.int8)
    return np.stack(_nibbles(saved), -1).reshape(len(saved), 2 * saved.shape[1])[:, :width]


def to_words(codes: NDArray, bits: int) -> NDArray:
    """int32, as `QuantizedGemm` describes."""
    packed = _padded(codes, UNIT)
    rows, width = packed.shape
    if bits == 4:
        eights = packed.reshape(rows, width // 8, 2, 4)
        packed = (eights[:, :, 0] & 15 | eights[:, :, 1] << 4).reshape(rows, width // 2)
    return np.ascontiguousarray(packed).view(np.int32).copy()


def from_words(words: NDArray, bits: int, width: int) -> NDArray:
    rows, count = words.shape
    if bits == 8:
        return words.view(np.int8)[:, :width]
    halves = _nibbles(words.view(np.uint8).reshape(rows, count, 4))
    return np.stack(halves, 2).reshape(rows, 8 * count)[:, :width]
