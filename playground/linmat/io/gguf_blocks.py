"""GGUF's tensor types, and each quantised one as codes and scales of a block format."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..core.dtypes import DType, NDArray, bfloat16, float16, float32
from ..core.formats import BlockFormat


class Parts(NamedTuple):
    """With one row for each block. Scales and offsets are float32, and exact."""

    codes: NDArray
    scales: NDArray
    offsets: NDArray | None = None


class TensorType(NamedTuple):
    block_weights: int
    block_bytes: int
    held_as: DType | BlockFormat
    split: Callable[[NDArray], Parts] | None = None
    """Takes uint8 blocks, one to a row."""


def _half(blocks: NDArray, start: int) -> NDArray:
    return blocks[:, start : start + 2].copy().view("<f2").astype(np.float32)


def _fields(data: NDArray, bits: int, run: int) -> NDArray:
    """GGUF fills the lowest field of `run` bytes with as many codes, and then their next field."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: NDArray = data.reshape(len(data), -1, 1, run) >> shifts
    fields &= (1 << bits) - 1
    return fields.reshape(len(data), -1)


def _five_bits(data: NDArray) -> NDArray:
    """From four bytes of top bits and sixteen of low halves."""
    codes: NDArray = _fields(data[:, 4:], 4, 16) | _fields(data[:, :4], 1, 1) << 4
    return codes


def _q8_0(blocks: NDArray) -> Parts:
    return Parts(blocks[:, 2:].view(np.int8), _half(blocks, 0))


def _q4_0(blocks: NDArray) -> Parts:
    return Parts(_fields(blocks[:, 2:], 4, 16).view(np.int8) - 8, _half(blocks, 0))


def _q4_1(blocks: NDArray) -> Parts:
    return Parts(_fields(blocks[:, 4:], 4, 16), _half(blocks, 0), _half(blocks, 2))


def _q5_0(blocks: NDArray) -> Parts:
    return Parts(_five_bits(blocks[:, 2:]).view(np.int8) - 16, _half(blocks, 0))


def _q5_1(blocks: NDArray) -> Parts:
    return Parts(_five_bits(blocks[:, 4:]), _half(blocks, 0), _half(blocks, 2))


def _iq4_nl(blocks: NDArray) -> Parts:
    return Parts(_fields(blocks[:, 2:], 4, 16), _half(blocks, 0))


def _k_numbers(blocks: NDArray) -> tuple[NDArray, NDArray]:
    """The scales and offsets of a block's eight groups: 6-bit multiples of two float16 values.

    Groups 0 to 3 have a byte for each number. The others share four bytes, and borrow the top bits of those eight.
    """
    first_scales, first_depths, shared = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = np.hstack([first_scales & 63, shared & 15 | first_scales >> 6 << 4])
    depths = np.hstack([first_depths & 63, shared >> 4 | first_depths >> 6 << 4])
    return scales * _half(blocks, 0), depths * -_half(blocks, 2)


def _q4_k(blocks: NDArray) -> Parts:
    return Parts(_fields(blocks[:, 16:], 4, 32), *_k_numbers(blocks))


def _q5_k(blocks: NDArray) -> Parts:
    return Parts(_fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) << 4, *_k_numbers(blocks))


def _q6_k(blocks: NDArray) -> Parts:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return Parts(codes.view(np.int8) - 32, blocks[:, 192:208].view(np.int8) * _half(blocks, 208))


_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

TYPES = {
    "F32": TensorType(1, 4, float32),
    "F16": TensorType(1, 2, float16),
    "BF16": TensorType(1, 2, bfloat16),
    "Q8_0": TensorType(32, 34, BlockFormat(8, 32, float16), _q8_0),
    "Q4_0": TensorType(32, 18, BlockFormat(4, 32, float16), _q4_0),
    "Q4_1": TensorType(32, 20, BlockFormat(4, 32, float16, shift="offsets"), _q4_1),
    "Q5_0": TensorType(32, 22, BlockFormat(5, 32, float16), _q5_0),
    "Q5_1": TensorType(32, 24, BlockFormat(5, 32, float16, shift="offsets"), _q5_1),
    "IQ4_NL": TensorType(32, 18, BlockFormat(4, 32, float16, _IQ4_LEVELS), _iq4_nl),
    "Q4_K": TensorType(256, 144, BlockFormat(4, 32, float16, shift="offsets"), _q4_k),
    "Q5_K": TensorType(256, 176, BlockFormat(5, 32, float16, shift="offsets"), _q5_k),
    "Q6_K": TensorType(256, 210, BlockFormat(6, 16, float16), _q6_k),
}
"""Those that linmat reads."""

_FIRST_NUMBERS = {
    0: "F32 F16 Q4_0 Q4_1",
    6: "Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS",
    24: "I8 I16 I32 I64 F64 IQ1_M BF16",
    34: "TQ1_0 TQ2_0",
    39: "MXFP4 NVFP4 Q1_0",
}
NAMES = {number: name for first, names in _FIRST_NUMBERS.items() for number, name in enumerate(names.split(), first)}
"""Of all types, by their numbers in a file."""
