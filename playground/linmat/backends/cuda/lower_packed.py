"""One launch of gemm_quantized_tensor.cu, and the layout of its shared memory."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ...core.dtypes import DType, bfloat16, float16, int32
from ...core.view import View, ceil_div
from ...plan.specs import QuantizedGemm
from .expressions import activation
from .kernel import Kernel, Source
from .lower_quantized import PACKED_ROLES, decoder, turning
from .tuning import PackedTile

_LONGEST_PIECE = 64
# Products of two bytes can overflow int32 in a longer sum.
_LONGEST_INTEGER_SUM = (1 << 17) - 1
# The decoder's table, which is not among the bytes that a launch asks for.
_TABLE_BYTES = 256


@dataclass(frozen=True)
class Tiled:
    """A product as the tensor cores take it. `spec.x` holds `terms` lines for each row, unless it is `resident`."""

    spec: QuantizedGemm
    depth: int
    operand: DType
    """A half type, or int32 for words of codes."""
    terms: int = 1
    resident: int = 0
    """If not 0, the most rows that `spec.x` has, which the kernel turns by `factors` and `block`."""
    factors: View | None = None
    block: int | None = None

    @property
    def groups(self) -> int:
        return ceil_div(self.depth, self.spec.group)

    @property
    def piece(self) -> int:
        return _LONGEST_PIECE if self.groups == 1 else math.gcd(self.spec.group, _LONGEST_PIECE)

    @property
    def unbroken(self) -> bool:
        plain = self.groups == 1 and self.spec.format.shift is None
        return self.operand is int32 and plain and self.depth <= _LONGEST_INTEGER_SUM

    @property
    def row_scales(self) -> bool:
        return self.spec.x_scales is not None and (self.operand is not int32 or self.groups == 1)


def resident_depth(depth: int) -> int:
    """The room for a resident line. It comes in few sizes, since each is a variant."""
    return ceil_div(depth, 2048) * 2048


def _stride(depth: int, bits: int, piece: int) -> int:
    """The bytes between lines. Four lanes read neighbouring parts of a piece, and the next line's must miss those."""
    lane_bytes = piece * bits // 32
    gap = 4 * lane_bytes if 4 < lane_bytes <= 16 else 16
    return ceil_div(depth * bits // 8 - gap, 2 * gap) * 2 * gap + gap if bits else 0


def _strides(work: Tiled, tile: PackedTile) -> tuple[int, int, int]:
    """Those of the two planes and of x."""
    format, piece = work.spec.format, work.piece
    x_depth, x_bits = resident_depth(work.depth) if work.resident else tile.depth, 8 if work.operand is int32 else 16
    low, high = (_stride(tile.depth, bits, piece) for bits in (format.low_bits, format.high_bits))
    return low, high, _stride(x_depth, x_bits, piece)


def _shared_bytes(work: Tiled, tile: PackedTile) -> int:
    low, high, x = _strides(work, tile)
    pieces = 2 * tile.depth // work.piece
    stages = tile.stages * (tile.cols * (low + high) + (0 if work.resident else tile.lines * x))
    resident = work.resident * work.terms * x + 16
    numbers = (1 if work.unbroken else pieces) * (tile.cols + 4) * 2 * work.spec.scales.dtype.itemsize
    x_scales = (pieces if work.operand is int32 and not work.row_scales else 1) * (tile.lines + 4) * 4
    return max(stages + resident + numbers + x_scales, tile.deep * tile.lines * (tile.cols + 4) * 4)


def fitted(work: Tiled, tile: PackedTile, room: int) -> PackedTile:
    """`tile`, with a shorter pipeline if wide codes or a smaller card leave no room for it."""
    while _shared_bytes(work, tile) + _TABLE_BYTES > room:
        if tile.stages > 3:
            tile = tile._replace(stages=tile.stages - 1)
        elif tile.span > _LONGEST_PIECE:
            tile = tile._replace(span=tile.span // 2)
        elif tile.deep > 1:
            tile = tile._replace(deep=tile.deep // 2)
        elif tile.stages > 2:
            tile = tile._replace(stages=2)
        else:
            tile = tile._replace(across=ceil_div(tile.across, 2), width=min(tile.width, 2), height=min(tile.height, 8))
    return tile


def kernel(work: Tiled, tile: PackedTile) -> Kernel:
    spec, (m, n), shared = work.spec, work.spec.out.shape, _shared_bytes(work, tile)
    assert work.operand in (float16, bfloat16, int32)
    source = Source.of(
        "gemm_quantized_tensor.cu",
        PACKED_ROLES,
        **decoder(spec),
        **activation(spec.activation),
        **turning(spec.x if work.resident else None, work.factors, work.block),
        **{field.upper(): value for field, value in tile._asdict().items() if field != "resident"},
        **dict(zip(("LOW_STRIDE", "HIGH_STRIDE", "X_STRIDE"), _strides(work, tile), strict=True)),
        SHARED_BYTES=shared,
        X_TYPE=spec.x.dtype,
        OPERAND="char" if work.operand is int32 else work.operand,
        INTEGERS=int(work.operand is int32),
        HALF_NAME='"bf16"' if work.operand is bfloat16 else '"f16"',
        TERMS=work.terms,
        RESIDENT=work.resident,
        PIECE=work.piece,
        GROUP_PIECES=1 << 30 if work.groups == 1 else spec.group // work.piece,
        UNBROKEN=int(work.unbroken),
        ROW_SCALES=int(work.row_scales),
    )
    factors = work.factors and work.factors.insert_axis(0)
    roles = [
        spec.out,
        spec.x,
        spec.codes,
        spec.bias,
        spec.residual,
        spec.scales,
        spec.x_scales,
        spec.high_codes,
        factors,
    ]
    blocks = (1 if work.resident else ceil_div(m, tile.lines // work.terms)) * ceil_div(n, tile.cols)
    return Kernel(
        tile.name, source, roles, blocks, tile.threads, {"count": work.groups, "depth": work.depth}, 1, shared
    )
