"""Many rows times a packed weight: the float product's tiles, with the decoder in the place of their loads of b."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...core.dtypes import float32
from ...core.view import View, ceil_div
from ...plan.specs import Gemm, QuantizedGemm, Scratch
from . import decoder, gemm_choice, gemm_kernels
from .kernel import Kernel
from .target import Target
from .variants import Tile

# Up to this many rows, tiles would be so empty that passes of four rows over the weight are quicker.
_FEW_ROWS = 32
# A tile cannot be cut short, so deeper products go to the kernel whose workgroups do less.
_MAX_DEPTH = 1 << 16


def _outline(spec: QuantizedGemm) -> Gemm:
    """The product as if its weight were floats."""
    weight = View.dense(float32, (1, spec.out.shape[1], spec.x.shape[1])).swap_last()
    bias, residual = (view and view.insert_axis(0) for view in (spec.bias, spec.residual))
    return Gemm(spec.x.insert_axis(0), weight, spec.out.insert_axis(0), bias, residual, activation=spec.activation)


def tile_for(spec: QuantizedGemm, target: Target) -> Tile | None:
    if spec.x_scales is not None or spec.x.shape[1] > _MAX_DEPTH:
        return None
    if isinstance(target.forced, Tile):
        return target.forced
    variant = gemm_choice.for_many_rows(_outline(spec), target, halves=False)
    return variant if isinstance(variant, Tile) and spec.out.shape[0] > _FEW_ROWS else None


def integer_tile_for(spec: QuantizedGemm, target: Target) -> Tile | None:
    if spec.x_scales is None or 4 * spec.x.shape[1] > _MAX_DEPTH:
        return None
    if isinstance(target.forced, Tile):
        return target.forced
    (m, n), table = spec.out.shape, target.tuning
    if m <= _FEW_ROWS:
        return None
    large = table.large_integers
    # With several groups, a thread holds float sums beside its integer ones.
    fills = spec.x_scales.shape[1] == 1 and ceil_div(m, large.bm) * ceil_div(n, large.bn) >= 2 * table.busy
    return large if fills else table.medium_integers


def kernels(spec: QuantizedGemm, tile: Tile, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    outline, (m, n) = _outline(spec), spec.out.shape
    most_splits = target.binding_bytes // (16 * m * ceil_div(n, 4))
    splits = max(min(gemm_choice.splits(outline, tile, target), most_splits), 1)
    for kernel in gemm_kernels.kernels(outline, tile, splits, scratch):
        yield _with_decoder(kernel, spec) if "b" in kernel.views else kernel


def _with_decoder(kernel: Kernel, spec: QuantizedGemm) -> Kernel:
    batch = kernel.views["out"].shape[:-2]
    packed = {name: view.broadcast((*batch, *view.shape)) for name, view in decoder.views(spec).items()}
    return replace(
        kernel,
        name=f"{kernel.name}_quantized",
        constants={
            **kernel.constants,
            **decoder.constants(spec.format),
            "ALONG_K": {**kernel.constants["ALONG_K"], "b": True},
        },
        views={name: view for name, view in kernel.views.items() if name != "b"} | packed,
        vectors=[name for name in kernel.vectors if name != "b"],
        params={**kernel.params, **decoder.params(spec.format)},
    )
