"""When gemm_quantized_hopper.cu is used, its tile, and its launch."""

from __future__ import annotations

import math

from ...core.dtypes import int32
from ...core.formats import piece_of
from ...core.view import ceil_div
from ...plan import symbols
from ...plan.specs import QuantizedLayer
from . import packed_choice
from .kernel import Kernel, Source
from .lower_packed import STATIC_BYTES, Tiled, epilogue
from .lower_quantized import PACKED_ROLES, decoder
from .packed_choice import Problem
from .tuning import HopperTile, Target

SLICE_DEPTH = 128
PACES = {
    False: {
        HopperTile(2, 128): 870,
        HopperTile(3, 128): 1220,
        HopperTile(2, 192): 1170,
        HopperTile(2, 256): 1470,
        HopperTile(3, 192): 1660,
    },
    True: {HopperTile(2, 128): 750, HopperTile(2, 256): 1000, HopperTile(3, 256): 1330},
}
"""The nanoseconds that a slice takes on an H100, by whether it is of integers."""

_NS_PER_PASS, _NS_PER_INPUT = 2500, 1.2e-3
_LEAST_ROWS = 65
# With two stages, each load would have to wait for the products before it.
_LEAST_STAGES, _MOST_STAGES = 3, 8
_ROOM = (227 << 10) - STATIC_BYTES


def tile_for(spec: QuantizedLayer, target: Target, slabs: bool) -> HopperTile | None:
    """None if the kernel cannot do the layer, or is slower than what would be used: `slabs`, or else other tiles."""
    product, integers = spec.product, spec.largest is not None
    m, k, n = product.x.shape[0], int(product.x.shape[1]), int(product.out.shape[1])
    # Scales must wait for the end of a row of integer sums, or go into float16 weights.
    if integers:
        suits = Tiled(product, k, int32).unbroken
    else:
        suits = spec.fits_float16 and product.x.dtype.itemsize == 2 and product.out.dtype.itemsize == 2
    if not suits or target.capability != 90:
        return None
    if target.forced is not None:
        return target.forced if isinstance(target.forced, HopperTile) else None
    if m < _LEAST_ROWS:
        return None
    warpgroups = integers or product.format.shift is None
    problem = Problem(0, n, k, int(product.format.bits), integers, warpgroups, True, target.multiprocessors)
    return [*PACES[integers], None][symbols.apply(_quickest, m, problem, slabs)]


def _quickest(m: int, problem: Problem, slabs: bool) -> int:
    """An index into the tiles, or one past them."""
    rival = packed_choice.slab_nanoseconds if slabs else packed_choice.best_nanoseconds
    times = [_nanoseconds(problem._replace(lines=m), tile) for tile in PACES[problem.integers]]
    times.append(rival(problem._replace(lines=m)))
    return times.index(min(times))


def _nanoseconds(problem: Problem, tile: HopperTile) -> float:
    """Starting and finishing a tile take about as long as two slices. Float input takes a pass that others spare it."""
    if _stages(tile, problem.bits, problem.integers) < _LEAST_STAGES:
        return math.inf
    tiles = ceil_div(problem.lines, tile.lines) * ceil_div(problem.n, tile.cols)
    slices = ceil_div(tiles, problem.multiprocessors) * (ceil_div(problem.k, SLICE_DEPTH) + 2)
    extra_pass = 0 if problem.integers else _NS_PER_PASS + _NS_PER_INPUT * problem.lines * problem.k
    return slices * PACES[problem.integers][tile] + extra_pass


def _shared_bytes(tile: HopperTile, stages: int, bits: int, integers: bool) -> int:
    """Beside the stages lie barriers, padding, and one high plane even where there is none."""
    x, codes = tile.lines * SLICE_DEPTH * (1 if integers else 2), tile.cols * SLICE_DEPTH * bits // 8
    return stages * (x + codes + 80) + 16 * tile.cols


def _stages(tile: HopperTile, bits: int, integers: bool) -> int:
    return next(n for n in range(_MOST_STAGES, 1, -1) if _shared_bytes(tile, n, bits, integers) <= _ROOM)


def kernel(work: Tiled, tile: HopperTile, target: Target) -> Kernel:
    spec, (m, n), bits = work.spec, work.spec.out.shape, int(work.spec.format.bits)
    integers = work.operand is int32
    stages = _stages(tile, bits, integers)
    shared = _shared_bytes(tile, stages, bits, integers)
    source = Source.of(
        "gemm_quantized_hopper.cu",
        PACKED_ROLES,
        **decoder(spec),
        **epilogue(spec),
        WARPGROUPS=1,
        GROUPS=tile.groups,
        SLICE_LINES=tile.lines,
        STAGES=stages,
        SHARED_BYTES=shared,
        OPERAND="char" if integers else work.operand,
        INTEGERS=int(integers),
        UNBROKEN=int(integers),
        HALF_NAME='"f16"',
        PAIRS=0,
        GROUP=1 << 30 if work.groups == 1 else spec.group,
        PIECE=piece_of(spec.group),
    )
    roles = [spec.out, spec.x, spec.codes, spec.bias, spec.residual, spec.scales, spec.x_scales, spec.high_codes]
    tiles = ceil_div(m, tile.lines) * ceil_div(n, tile.cols)
    blocks, scalars = min(tiles, target.multiprocessors), {"count": tiles, "depth": work.depth}
    return Kernel(tile.name, source, roles, blocks, 128 * tile.groups, scalars, 1, shared)
