"""The saved form of a quantised layer, as docs/formats.md describes it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..core import excerpts, packing
from ..core.dtypes import float32
from ..core.errors import ArgumentError, DTypeError, FormatError, ShapeError
from ..core.packing import Packed
from . import codes as checks
from . import state
from .codes import KIND, Contents

_NEWEST = 2
_NUMBERS = ("in_features", "bits", "group_size", "activation_bits", "block")
_REQUIRED = (*_NUMBERS, "activation", "codes", "scales")
_MEANINGS = ("zeros", "offsets", "levels")
_OPTIONAL = {1: ("bias", "signs"), 2: ("bias", "signs", "gains", *_MEANINGS)}


def saved(contents: Contents) -> dict[str, Any]:
    """In the oldest format that holds the layer, so that as many releases as possible can open it."""
    op, packed, bias, factors = contents
    format, (rows, width) = op.format, op.weight_shape
    stream = np.empty((rows, packing.stream_bytes(format.bits, width)), np.uint8)
    for part in packing.row_chunks(rows, width):
        stream[part] = packing.to_stream(format, packing.unpack(format, packed.rows(part), width))
    tensors = {"codes": stream, "scales": packed.scales[:, :: format.numbers_per_group].copy()}
    if format.shift is not None:
        tensors[format.shift] = packed.scales[:, 1::2].copy()
    if format.levels is not None:
        tensors["levels"] = np.array(format.levels, np.int8)
    if bias is not None:
        tensors["bias"] = bias.copy()
    if factors is not None:
        if op.block is not None:
            tensors["signs"] = np.where(np.signbit(factors), -1, 1).astype(np.int8)
        if op.block is None or factors.dtype != np.float32 or (np.abs(factors) != 1).any():
            tensors["gains"] = np.abs(factors)

    group_size = format.group_size
    fits_first = (
        format.signed
        and format.bits in checks.NEAREST_BITS
        and format.scale_dtype is float32
        and (group_size is None or (group_size in checks.NEAREST_GROUP_SIZES and width % group_size == 0))
        and "gains" not in tensors
    )
    numbers = width, format.bits, group_size, op.activation_bits, op.block
    return {
        **state.header(KIND, 1 if fits_first else 2),
        **{name: np.array([value or 0], np.int32) for name, value in zip(_NUMBERS, numbers, strict=True)},
        "activation": state.text(op.activation or "none"),
        **tensors,
    }


def restored(saved: Mapping[str, Any]) -> Contents:
    version = state.check(saved, KIND, _NEWEST, _REQUIRED, _OPTIONAL[_NEWEST])
    state.check(saved, KIND, _NEWEST, _REQUIRED, _OPTIONAL[version])
    try:
        return _restored(saved, version)
    except (ArgumentError, DTypeError, ShapeError) as error:
        raise FormatError(f"the saved layer is damaged: {error}") from None


def reloader(saved: Mapping[str, Any], contents: Contents) -> Callable[[], Packed | None] | None:
    """The way back to the packed weight, if its codes came from a file. The scales are small, and are kept."""
    origin = excerpts.origin_of(saved["codes"])
    if origin is None:
        return None
    format, (rows, width), scales = contents.op.format, contents.op.weight_shape, contents.packed.scales

    def reload() -> Packed | None:
        if (data := origin.read()) is None:
            return None
        stream, packed = data.reshape(rows, -1), Packed.empty(format, rows, width)._replace(scales=scales)
        for part in packing.row_chunks(rows, width):
            packing.pack_codes(format, packing.from_stream(format, stream[part], width), packed.rows(part))
        return packed

    return reload


def _restored(saved: Mapping[str, Any], version: int) -> Contents:
    width, bits, *optional = (state.read_number(saved, name) for name in _NUMBERS)
    group_size, activation_bits, block = (number or None for number in optional)
    stream, activation = np.asarray(saved["codes"]), state.read_text(saved, "activation")
    shape = (len(stream) if stream.ndim else 0, width)
    checks.check_matrix("weight", shape)
    if version == 1:
        checks.nearest_format(width, bits, group_size)
    scales, meanings = checks.finite(saved["scales"], "scales"), {name: saved.get(name) for name in _MEANINGS}
    groups = checks.groups_of(shape, scales, bits, group_size, float32 if version == 1 else None, meanings)
    op = checks.describe(shape, groups.format, activation_bits, block, None if activation == "none" else activation)

    found, needed = (stream.dtype.name, stream.shape), ("uint8", (shape[0], packing.stream_bytes(bits, width)))
    if found != needed:
        raise FormatError(f"the saved {KIND} is damaged: its codes are {found}, and should be {needed}.")
    if block is not None and "signs" not in saved:
        raise FormatError(f"the saved {KIND} is damaged: it is rotated, and lacks its signs.")
    factors = checks.input_factors(op, saved.get("gains"), saved.get("signs"))
    packed = checks.packed_codes(groups, width, lambda rows: packing.from_stream(op.format, stream[rows], width))
    return checks.completed(op, packed, saved.get("bias"), factors)
