"""The 8-bit floats of checkpoints. float16 holds each of their values exactly."""

from __future__ import annotations

import numpy as np

from ..core.dtypes import NDArray

CODES = ("F8_E4M3", "F8_E5M2")


def widened(code: str, bits: NDArray) -> NDArray:
    byte = np.arange(256, dtype=np.uint16)
    if code == "F8_E5M2":
        table = (byte << 8).view(np.float16)
    else:
        # Moved into float16's fields, the exponent's bias is 8 too large. There are no infinities, and one NaN a sign.
        table = ((byte & 0x80) << 8 | (byte & 0x7F) << 7).view(np.float16) * np.float16(256)
        table[byte & 0x7F == 0x7F] = np.nan
    return np.asarray(table[bits])
