"""Block formats: what the codes of a packed weight mean, and how the kernels find them.

A row is padded with zero bits to whole units of 32 codes. Its bits lie in one or two *planes*, arrays of int32 words
with one row for each of the weight's. A plane's fields are 1, 2, 4 or 8 bits wide, so none straddles a byte. Each
*quad* of four neighbouring codes takes the same field of a word's four bytes, from the lowest field up:

    quad q = word[q // fields] >> (q % fields * width) & mask,  where fields = 8 // width

So a shift and a mask give four codes in order, ready for an integer dot product or a lookup of bytes.

Every code decodes to a *level* that fits int8. It is the entry of the format's table, or else the bits read in two's
complement. Unsigned codes on an even grid are therefore held less `middle`, which the decoders add back for each group.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

from .dtypes import DType, float32
from .view import ceil_div

UNIT = 32
"""Rows are padded to a multiple of this many codes, which fill a whole number of words in every plane."""

SMALLEST_GROUP = 16
"""Groups are multiples of this, so the codes of one word share a scale."""

PLANES = {2: (2, 0), 3: (2, 1), 4: (4, 0), 5: (4, 1), 6: (4, 2), 8: (8, 0)}
"""For each width of code, its bits in the low plane and in the high one. A unit takes that many words in each."""

MOST_TABLE_BITS = 6
"""A table of 256 int8 levels could only be the even grid."""

SHIFTS = (None, "zeros", "offsets")
"""In the order of the kernels' own lists."""


class BlockFormat(NamedTuple):
    """Each `group_size` inputs of a row share a scale, and the weight is one of these:

    codes · scale             signed codes
    levels[codes] · scale     unsigned codes, with `levels`
    (codes - zero) · scale    unsigned codes, where `shift` is "zeros"
    codes · scale + offset    unsigned codes, where `shift` is "offsets"
    """

    bits: int
    group_size: int | None
    """None is a whole row. A row's last group may be short."""
    scale_dtype: DType = float32
    levels: tuple[int, ...] | None = None
    shift: str | None = None
    """The second number of each group, if there is one. It lies after the group's scale, in the same dtype."""

    @property
    def low_bits(self) -> int:
        return PLANES[self.bits][0]

    @property
    def high_bits(self) -> int:
        return PLANES[self.bits][1]

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def signed(self) -> bool:
        return self.levels is None and self.shift is None

    @property
    def code_range(self) -> tuple[int, int]:
        """The lowest code and the highest."""
        return (-self.middle, self.middle - 1) if self.signed else (0, 2 * self.middle - 1)

    @property
    def numbers_per_group(self) -> int:
        return 1 if self.shift is None else 2

    @property
    def level_words(self) -> tuple[int, ...]:
        """The table, if there is one, as int32 words of four bytes."""
        count = len(self.levels or ())
        return struct.unpack(f"<{count // 4}i", struct.pack(f"{count}b", *self.levels or ()))

    def group(self, width: int) -> int:
        """The codes to a scale in a row of `width`, padding included."""
        whole = padded(width)
        return min(self.group_size or whole, whole)

    def groups(self, width: int) -> int:
        return ceil_div(width, self.group(width))


def padded(width: int) -> int:
    return ceil_div(width, UNIT) * UNIT


def piece_of(group: int) -> int:
    """The most codes of a unit that are sure to share a scale."""
    return SMALLEST_GROUP if group % UNIT else UNIT
