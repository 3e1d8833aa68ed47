"""One launch of gemm_quantized_tensor.cu, and the layout of its shared memory."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ...core.dtypes import DType, bfloat16, float16, int32
from ...core.view import View, ceil_div
from ...plan.specs import Prologue, QuantizedGemm
from . import prologue
from .expressions import activation
from .kernel import Kernel, Source
from .lower_quantized import decoder
from .tuning import PackedTile

_PIECE = 64
_PAIRS_BYTES = 32 << 10
# Products of two bytes can overflow int32 in a longer sum.
_LONGEST_INTEGER_SUM = (1 << 17) - 1
# The decoder's table and the rows' scales, which are not among the bytes that a launch asks for.
STATIC_BYTES = 2048


@dataclass(frozen=True)
class Tiled:
    """A product as the tensor cores take it. `spec.x` holds `terms` lines for each row, unless it is `resident`."""

    spec: QuantizedGemm
    depth: int
    operand: DType
    """A half type, or int32 for words of codes."""
    terms: int = 1
    resident: int = 0
    """If not 0, the most rows that `spec.x` has, which the kernel prepares as the next three say."""
    factors: View | None = None
    block: int | None = None
    prologue: Prologue | None = None

    @property
    def groups(self) -> int:
        return ceil_div(self.depth, self.spec.group)

    @property
    def suits_warpgroups(self) -> bool:
        """Zero points and the scales of grouped activations would each double a warpgroup's work."""
        return self.unbroken if self.operand is int32 else self.spec.format.shift is None and not self.resident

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


def _piece(work: Tiled, tile: PackedTile) -> int:
    longest = tile.span if tile.warpgroups and work.unbroken else min(tile.span, 128) if tile.warpgroups else _PIECE
    return longest if work.groups == 1 else math.gcd(work.spec.group, longest)


def _has_pairs(work: Tiled, tile: PackedTile) -> bool:
    format = work.spec.format
    suits = format.bits == 4 and format.levels is not None and work.operand is not int32 and _piece(work, tile) >= 32
    return suits and tile.pairs and not tile.warpgroups


def _stride(depth: int, bits: int, piece: int) -> int:
    """The bytes between lines. Four lanes read neighbouring parts of a piece, and the next line's must miss those."""
    lane_bytes = piece * bits // 32
    gap = 4 * lane_bytes if 4 < lane_bytes <= 16 else 16
    return ceil_div(depth * bits // 8 - gap, 2 * gap) * 2 * gap + gap if bits else 0


def _strides(work: Tiled, tile: PackedTile) -> tuple[int, int, int]:
    """Those of the two planes and of x. In a warpgroup, lanes read no parts, and x is swizzled and needs no gaps."""
    format, piece = work.spec.format, 0 if tile.warpgroups else _piece(work, tile)
    x_depth, x_bits = resident_depth(work.depth) if work.resident else tile.depth, 8 if work.operand is int32 else 16
    low, high = (_stride(tile.depth, bits, piece) for bits in (format.low_bits, format.high_bits))
    return low, high, x_depth * x_bits // 8 if tile.warpgroups else _stride(x_depth, x_bits, piece)


def _shared_bytes(work: Tiled, tile: PackedTile) -> int:
    low, high, x = _strides(work, tile)
    pieces, alignment = 2 * tile.depth // _piece(work, tile), 1024 if tile.warpgroups else 16
    stage = ceil_div(tile.cols * (low + high) + (0 if work.resident else tile.lines * x), alignment) * alignment
    resident = work.resident * work.terms * x + 16
    pairs = _PAIRS_BYTES * _has_pairs(work, tile) + 16
    numbers = (1 if work.unbroken else pieces) * (tile.cols + 4) * 2 * work.spec.scales.dtype.itemsize
    x_scales = (pieces if work.operand is int32 and not work.row_scales else 1) * (tile.lines + 4) * 4
    partial = tile.deep * tile.lines * (tile.cols + 4) * 4
    return max(tile.stages * stage + resident + pairs + numbers + x_scales, partial)


def _fitted(work: Tiled, tile: PackedTile, room: int) -> PackedTile:
    """`tile`, with a shorter pipeline if wide codes or a smaller card leave no room for it."""
    while _shared_bytes(work, tile) + STATIC_BYTES > room:
        if tile.stages > 3:
            tile = tile._replace(stages=tile.stages - 1)
        elif tile.pairs and _has_pairs(work, tile) and tile.span == _PIECE:
            tile = tile._replace(pairs=False)
        elif tile.span > (128 if tile.warpgroups else _PIECE):
            tile = tile._replace(span=tile.span // 2)
        elif tile.deep > 1:
            tile = tile._replace(deep=tile.deep // 2)
        elif tile.stages > 2:
            tile = tile._replace(stages=2)
        else:
            tile = tile._replace(across=ceil_div(tile.across, 2), width=min(tile.width, 2), height=min(tile.height, 8))
    return tile


def epilogue(spec: QuantizedGemm) -> dict[str, object]:
    defines: dict[str, object] = {"OUT_TYPE": spec.out.dtype, "OUT_IN_RUNS": int(spec.out.has_runs(-1, 4))}
    for name, view in (("BIAS", spec.bias), ("RESIDUAL", spec.residual)):
        defines |= {f"HAS_{name}": int(view is not None), f"{name}_TYPE": view.dtype if view else "float32"}
    return defines | activation(spec.activation)


def kernel(work: Tiled, tile: PackedTile, room: int) -> Kernel:
    """`room` is the shared memory of a multiprocessor."""
    tile = _fitted(work, tile, room)
    spec, (m, n), piece = work.spec, work.spec.out.shape, _piece(work, tile)
    shared = max(_shared_bytes(work, tile), room // 2 + 1024 if tile.blocks == 1 else 0)
    shape = tile._replace(pairs=_has_pairs(work, tile))._asdict()
    assert work.operand in (float16, bfloat16, int32)
    inputs = prologue.inputs(spec.x if work.resident else None, work.factors, work.block, work.prologue)
    source = Source.of(
        "gemm_quantized_tensor.cu",
        inputs.roles,
        **decoder(spec),
        **epilogue(spec),
        **inputs.defines,
        **{field.upper(): int(value) for field, value in shape.items() if field != "resident"},
        **dict(zip(("LOW_STRIDE", "HIGH_STRIDE", "X_STRIDE"), _strides(work, tile), strict=True)),
        SHARED_BYTES=shared,
        X_TYPE=spec.x.dtype,
        OPERAND="char" if work.operand is int32 else work.operand,
        INTEGERS=int(work.operand is int32),
        HALF_NAME='"bf16"' if work.operand is bfloat16 else '"f16"',
        TERMS=work.terms,
        RESIDENT=work.resident,
        PIECE=piece,
        GROUP_PIECES=1 << 30 if work.groups == 1 else spec.group // piece,
        UNBROKEN=int(work.unbroken),
        ROW_SCALES=int(work.row_scales),
    )
    roles = [
        spec.out,
        spec.x,
        spec.codes,
        spec.bias,
        spec.residual,
        spec.scales,
        spec.x_scales,
        spec.high_codes,
        *inputs.views,
    ]
    blocks = (1 if work.resident else ceil_div(m, tile.lines // work.terms)) * ceil_div(n, tile.cols) * tile.splits
    scalars = {"count": work.groups, "depth": work.depth, **inputs.scalars}
    return Kernel(tile.name, source, roles, blocks, tile.threads, scalars, 1, shared)
