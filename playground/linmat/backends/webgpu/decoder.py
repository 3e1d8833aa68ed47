"""What decoder.wgsl is told about a packed weight."""

from __future__ import annotations

from typing import Any

from ...core.formats import BlockFormat
from ...core.view import View
from ...plan.bases import is_power_of_two
from ...plan.specs import Dequantize, QuantizedGemm

_WHOLE_ROW = 1 << 31


def constants(format: BlockFormat, level_bytes: bool = False) -> dict[str, Any]:
    """A table's values and the group's size are parameters, so formats that differ only in those share a shader."""
    return {
        "LOW_BITS": format.low_bits,
        "HIGH_BITS": format.high_bits,
        "TABLE": format.levels is not None,
        "SHIFT": format.shift,
        "BINARY_GROUPS": format.group_size is None or is_power_of_two(format.group_size),
        "LEVEL_BYTES": level_bytes,
    }


def params(format: BlockFormat) -> dict[str, int | float]:
    group = min(format.group_size or _WHOLE_ROW, _WHOLE_ROW)
    levels = {f"levels{index}": word for index, word in enumerate(format.level_words)}
    return {"two_to_23": 2.0**23, "group_size": group, "group_shift": group.bit_length() - 1, **levels}


def views(spec: QuantizedGemm | Dequantize) -> dict[str, View]:
    return {name: view for name in ("codes", "high_codes", "scales") if (view := getattr(spec, name))}
