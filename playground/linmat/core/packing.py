"""Packing codes into the planes of `formats`, or into a file's stream of bits, and the decoder in NumPy."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from . import ram
from .dtypes import NDArray
from .formats import UNIT, BlockFormat
from .view import ceil_div

# Large weights are converted this many at a time, which bounds the temporaries.
_CHUNK = 1 << 18
_EACH_BYTE = 0x01010101


class Packed(NamedTuple):
    """A weight as the kernels read it."""

    codes: NDArray
    """The low plane: int32, [rows, units · low bits]."""
    high_codes: NDArray | None
    scales: NDArray
    """[rows, groups · numbers per group]."""

    @staticmethod
    def empty(format: BlockFormat, rows: int, width: int) -> Packed:
        units = ceil_div(width, UNIT)
        low = ram.empty((rows, units * format.low_bits), np.int32)
        high = ram.empty((rows, units * format.high_bits), np.int32) if format.high_bits else None
        numbers = format.groups(width) * format.numbers_per_group
        return Packed(low, high, ram.empty((rows, numbers), format.scale_dtype.storage))

    def rows(self, index: Any) -> Packed:
        high = None if self.high_codes is None else self.high_codes[index]
        return Packed(self.codes[index], high, self.scales[index])


def row_chunks(rows: int, width: int) -> Iterator[slice]:
    step = max(_CHUNK // width, 1)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def pack(format: BlockFormat, codes: NDArray, scales: NDArray, shifts: NDArray | None, into: Packed) -> None:
    """Fills `into` from [rows, width] codes that are in range, and their groups' numbers."""
    pack_codes(format, codes, into)
    into.scales[:, :: format.numbers_per_group] = scales
    if shifts is not None:
        into.scales[:, 1::2] = shifts


def pack_codes(format: BlockFormat, codes: NDArray, into: Packed) -> None:
    fields = _fields(codes, format.bits, UNIT)
    if format.shift is not None:
        fields[:, : codes.shape[1]] ^= format.middle
    quads = fields.view(np.uint32)
    into.codes[...] = _to_plane(quads, format.low_bits)
    if into.high_codes is not None:
        into.high_codes[...] = _to_plane(quads >> format.low_bits, format.high_bits)


def unpack(format: BlockFormat, packed: Packed, width: int) -> NDArray:
    """The [rows, width] codes: int8 if the format's are signed, else uint8."""
    quads = _from_plane(packed.codes, format.low_bits)
    if packed.high_codes is not None:
        quads |= _from_plane(packed.high_codes, format.high_bits) << format.low_bits
    fields = quads.view(np.uint8)[:, :width]
    return _as_codes(format, fields if format.shift is None else fields ^ format.middle)


def weights(format: BlockFormat, packed: Packed, width: int, dtype: Any = np.float32) -> NDArray:
    """The [rows, width] weights that the codes stand for, worked out in `dtype`."""
    codes, group = unpack(format, packed, width), format.group(width)
    rows, groups = len(codes), format.groups(width)
    values = np.zeros((rows, groups * group), dtype)
    values[:, :width] = codes if format.levels is None else np.array(format.levels, np.int8)[codes]
    grouped = values.reshape(rows, groups, group)
    numbers = packed.scales.astype(dtype).reshape(rows, groups, format.numbers_per_group)
    if format.shift == "zeros":
        grouped -= numbers[..., 1:]
    grouped *= numbers[..., :1]
    if format.shift == "offsets":
        grouped += numbers[..., 1:]
    return values[:, :width]


def _fields(codes: NDArray, bits: int, multiple: int) -> NDArray:
    """The low `bits` of each code in a byte, with rows padded to a `multiple`."""
    rows, width = codes.shape
    fields = np.zeros((rows, ceil_div(width, multiple) * multiple), np.uint8)
    np.copyto(fields[:, :width], codes, casting="unsafe")
    fields &= (1 << bits) - 1
    return fields


def _as_codes(format: BlockFormat, fields: NDArray) -> NDArray:
    spare = 8 - format.bits
    return (fields << spare).view(np.int8) >> spare if format.signed else fields


def _to_plane(quads: NDArray, bits: int) -> NDArray:
    per_word = 8 // bits
    masked = quads & np.uint32(((1 << bits) - 1) * _EACH_BYTE)
    words = masked[:, ::per_word].copy()
    for field in range(1, per_word):
        words |= masked[:, field::per_word] << (field * bits)
    return words.view(np.int32)


def _from_plane(words: NDArray, bits: int) -> NDArray:
    per_word = 8 // bits
    quads = np.empty((len(words), words.shape[1] * per_word), np.uint32)
    for field in range(per_word):
        quads[:, field::per_word] = words.view(np.uint32) >> (field * bits)
    quads &= np.uint32(((1 << bits) - 1) * _EACH_BYTE)
    return quads


def stream_bytes(bits: int, width: int) -> int:
    return ceil_div(width * bits, 8)


def to_stream(format: BlockFormat, codes: NDArray) -> NDArray:
    """uint8: each row's codes end to end, from the lowest bit of its first byte."""
    (rows, width), bits = codes.shape, format.bits
    eights: NDArray = _fields(codes, bits, 8).view(np.uint64)
    # Each round closes the gap within every pair of lanes, which then count as one lane.
    for lane in (8, 16, 32):
        held, mask = _lane_contents(bits, lane)
        eights = eights & mask | (eights >> lane & mask) << held
    count = eights.shape[1]
    stream = eights.view(np.uint8).reshape(rows, count, 8)[..., :bits].reshape(rows, count * bits)
    return stream[:, : stream_bytes(bits, width)]


def from_stream(format: BlockFormat, stream: NDArray, width: int) -> NDArray:
    rows, count, bits = len(stream), ceil_div(width, 8), format.bits
    spread = np.zeros((rows, count, 8), np.uint8)
    spread[..., :bits] = _fields(stream, 8, bits).reshape(rows, count, bits)
    eights: NDArray = spread.reshape(rows, 8 * count).view(np.uint64)
    for lane in (32, 16, 8):
        held, mask = _lane_contents(bits, lane)
        eights = eights & mask | (eights >> held & mask) << lane
    return _as_codes(format, eights.view(np.uint8)[:, :width])


def _lane_contents(bits: int, lane: int) -> tuple[int, np.uint64]:
    """How many of a lane's bits hold codes, and the mask of those in every other lane of a 64-bit word."""
    held = bits * lane // 8
    return held, np.uint64(sum(((1 << held) - 1) << start for start in range(0, 64, 2 * lane)))
