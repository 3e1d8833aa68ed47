"""A `QuantizedLayer` as tiles on tensor cores, decoded slabs for cuBLASLt, or the mat-vec of older cards."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from ...core.dtypes import DType, bfloat16, float16, float32, int32
from ...core.formats import padded
from ...core.view import View, ceil_div
from ...plan import quantized, slabs
from ...plan.bases import is_power_of_two
from ...plan.prologue import apart
from ...plan.specs import QuantizedGemm, QuantizedLayer, Scratch, Spec
from . import lower_hopper, lower_layer_row, lower_packed, lower_quantized, packed_choice, prologue, tuning
from .kernel import Kernel, Source
from .lower_packed import Tiled
from .packed_choice import Problem
from .tuning import HopperTile, Packed, PackedTile, Slabs, Target

Steps: TypeAlias = Iterator[Kernel | Spec]

# A warp's octets cover this many values, so longer rotations and groups take kernels of their own.
_WARP_DEPTH = 256
# Within a tile, scales are indexed with 32 bits.
_LONGEST_ROW = 1 << 24
_TERMS = 3
# The terms of two rows fit in the instruction's eight lines.
_RESIDENT_ROWS = 2
_RESIDENT_BYTES = 64 << 10
_SPREAD_ROWS, _SPREAD_WARPS = 8, 4


def steps(spec: QuantizedLayer, target: Target, scratch: Scratch) -> Steps:
    if _within_warp(spec.block) and lower_layer_row.suits(spec, target):
        return iter([lower_layer_row.kernel(spec)])
    tiled = target.capability >= 80 and not isinstance(target.forced, Packed)
    tiled = tiled and spec.product.x.shape[1] <= _LONGEST_ROW
    if spec.prologue and not (tiled and _joins_prologue(spec, target)):
        return apart(spec, scratch)
    if not tiled:
        return quantized.unfused(spec, scratch)
    variant = _slabs_for(spec, target)
    if _within_warp(spec.block) and (tile := lower_hopper.tile_for(spec, target, variant is not None)):
        return _in_slices(spec, tile, target, scratch)
    if variant:
        decode = partial(lower_quantized.dequantize, factors=spec.factors, block=spec.block)
        return slabs.steps(spec, variant.nbytes, decode, scratch)
    return _in_tiles(spec, target, scratch)


def _within_warp(length: int | None) -> bool:
    return length is None or (length <= _WARP_DEPTH and is_power_of_two(length))


def _joins_prologue(spec: QuantizedLayer, target: Target) -> bool:
    """Whether the first kernel is one that includes prologue.cuh."""
    return _within_warp(spec.block) and _rounds_within_warp(spec) and not _slabs_for(spec, target)


def _rounds_within_warp(spec: QuantizedLayer) -> bool:
    product = spec.product
    return spec.largest is None or int(product.x.shape[1]) <= product.group or _within_warp(product.group)


def _between_halves(product: QuantizedGemm) -> bool:
    return product.x.dtype.itemsize == 2 and product.out.dtype.itemsize == 2


def _slabs_for(spec: QuantizedLayer, target: Target) -> Slabs | None:
    x, out = spec.product.x, spec.product.out
    if not (slabs.allowed(spec) and _within_warp(spec.block)):
        return None
    if isinstance(target.forced, Slabs | PackedTile):
        return target.forced if isinstance(target.forced, Slabs) else None
    return Slabs() if x.shape[0] >= tuning.SLAB_ROWS and x.has_runs(-1, 8) and out.has_runs(-1, 8) else None


def _in_slices(spec: QuantizedLayer, tile: HopperTile, target: Target, scratch: Scratch) -> Steps:
    m, k = spec.product.x.shape[0], int(spec.product.x.shape[1])
    rows, depth = ceil_div(m, tile.lines) * tile.lines, ceil_div(k, lower_hopper.SLICE_DEPTH) * lower_hopper.SLICE_DEPTH
    operand, width = (float16, depth) if spec.largest is None else (int32, depth // 4)
    with scratch.borrow(operand, (rows, width)) as slices, scratch.borrow(float32, (rows, 1)) as scales:
        yield _input(spec, operand, slices, scales, tile.lines)
        yield lower_hopper.kernel(Tiled(replace(spec.product, x=slices, x_scales=scales), k, operand), tile, target)


def _in_tiles(spec: QuantizedLayer, target: Target, scratch: Scratch) -> Steps:
    product, k = spec.product, int(spec.product.x.shape[1])
    m = product.x.shape[0]
    may_narrow = spec.fast or _between_halves(product)
    if not _rounds_within_warp(spec):
        for step in quantized.unfused(spec, scratch):
            yield _product(Tiled(step, k, int32), target) if isinstance(step, QuantizedGemm) else step
        return
    with ExitStack() as stack:
        if not _within_warp(spec.block):
            product = replace(product, x=stack.enter_context(scratch.borrow(float32, (m, k))))
            yield from quantized.turn(spec, product.x, scratch)
            spec = replace(spec, product=product, factors=None, block=None)
        x = product.x
        if spec.largest is None:
            if not (spec.factors or spec.block or spec.prologue) and x.dtype.itemsize == 2 and x.has_runs(-1, 8):
                yield _product(Tiled(product, k, x.dtype), target)
                return
            if rows := _resident_rows(x, target):
                yield _product(
                    Tiled(product, k, bfloat16, _TERMS, rows, spec.factors, spec.block, spec.prologue), target
                )
                return
        operand = int32 if spec.largest is not None else float16 if may_narrow else bfloat16
        terms, groups = _TERMS if operand is bfloat16 else 1, ceil_div(k, product.group) if operand is int32 else 1
        lines = stack.enter_context(scratch.borrow(operand, (m * terms, padded(k) // (4 if operand is int32 else 1))))
        scales = None if operand is bfloat16 else stack.enter_context(scratch.borrow(float32, (m, groups)))
        yield _input(spec, operand, lines, scales)
        yield _product(Tiled(replace(product, x=lines, x_scales=scales), k, operand, terms), target)


def _resident_rows(x: View, target: Target) -> int:
    """How many rows the product's own kernel has room for, or 0 if the input needs a pass of its own."""
    m, k = x.shape
    if m > _RESIDENT_ROWS or (isinstance(target.forced, PackedTile) and not target.forced.resident):
        return 0
    rows = 1 if m == 1 else _RESIDENT_ROWS
    return rows if rows * _TERMS * 2 * lower_packed.resident_depth(k) <= _RESIDENT_BYTES else 0


def _input(spec: QuantizedLayer, operand: DType, lines: View, scales: View | None, slice_lines: int = 0) -> Kernel:
    x = spec.product.x
    m, k = x.shape[0], int(x.shape[1])
    inputs = prologue.inputs(x, spec.factors, spec.block, spec.prologue)
    source = Source.of(
        "quantized_input.cu",
        inputs.roles,
        **inputs.defines,
        X_TYPE=x.dtype,
        SLICE_LINES=slice_lines,
        FORM={int32: "CODES", float16: "HALF", bfloat16: "TERMS"}[operand],
        GROUP=spec.product.group if operand is int32 and k > spec.product.group else 0,
    )
    roles = [lines, x, scales, *[None] * 5, *inputs.views]
    width = lines.shape[1] * (4 if operand is int32 else 1)
    scalars = {"count": width, "depth": k, "alpha": spec.largest or 0, **inputs.scalars}
    warps, sharers = min(ceil_div(k, _WARP_DEPTH), 32), 1
    if operand is bfloat16 and m <= _SPREAD_ROWS and not (spec.prologue and spec.prologue.norm):
        # Nothing then depends on the whole row, and one multiprocessor would take long over it.
        warps, sharers = _SPREAD_WARPS, min(ceil_div(k, _SPREAD_WARPS * _WARP_DEPTH), 64)
    return Kernel("quantized_input", source, roles, m, 32 * warps, scalars, sharers)


def _product(work: Tiled, target: Target) -> Kernel:
    (m, n), tile, hopper = work.spec.out.shape, target.forced, target.capability == 90
    warpgroups, clusters = hopper and work.suits_warpgroups, hopper and not work.resident
    if not isinstance(tile, PackedTile) or (tile.warpgroups and not warpgroups):
        shape = packed_choice.bucket(m * work.terms), int(n), work.depth, int(work.spec.format.bits)
        problem = Problem(*shape, work.operand is int32, warpgroups, clusters, target.multiprocessors)
        tile = packed_choice.choose(problem)
    if work.resident:
        tile = tile._replace(height=1, down=1)
    return lower_packed.kernel(work, tile if clusters else tile._replace(splits=1), target.shared_bytes)
