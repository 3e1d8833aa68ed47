"""Many rows times a packed weight: the float product's tiles, with the decoder in the place of their loads of b."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...core.dtypes import float32
from ...core.formats import UNIT, piece_of
from ...core.view import View, ceil_div
from ...plan.specs import Gemm, QuantizedGemm, QuantizedLayer, Scratch
from . import decoder, gemm_choice, gemm_kernels
from .kernel import Kernel
from .target import Target
from .tuning import PACKED_MATRICES
from .variants import Matrices, Tile

# Up to this many rows, tiles are so empty that several passes over the weight are quicker. Narrow ones fill sooner.
_FEW_ROWS, _FEW_ROWS_BESIDE_NARROW = 32, 24
# The same for subgroup matrices, by whether activations are rounded. A large weight repays them from half as many.
_FEW_MATRIX_ROWS = {False: 8, True: 32}
_LARGE_WEIGHT = 1 << 24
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
    table = target.tuning
    narrow = tuple(filter(target.offers, table.narrow))
    if spec.out.shape[0] <= (_FEW_ROWS_BESIDE_NARROW if narrow else _FEW_ROWS):
        return None
    if narrow and isinstance(table.large, Tile) and target.offers(table.large):
        # These are deeper than the medium tile, and so read more of a packed line at once.
        return gemm_choice.quickest(_outline(spec), target, (table.large, *narrow))
    variant = gemm_choice.for_many_rows(_outline(spec), target, halves=False)
    return variant if isinstance(variant, Tile) else None


def suits_matrices(spec: QuantizedLayer, target: Target) -> bool:
    """They take float16 alone, so x and the weight must be allowed to be rounded to it."""
    product, (m, k) = spec.product, spec.product.x.shape
    halves = product.x.dtype.itemsize == 2 and product.out.dtype.itemsize == 2 and spec.fits_float16
    if not halves or k > _MAX_DEPTH or (spec.largest is not None and k > product.group):
        return False
    if target.forced is not None:
        return isinstance(target.forced, Matrices)
    few = _FEW_MATRIX_ROWS[spec.largest is not None] // (2 if k * product.out.shape[1] >= _LARGE_WEIGHT else 1)
    return any(map(target.offers, PACKED_MATRICES)) and m > few


def matrices_for(spec: QuantizedGemm, target: Target) -> Matrices:
    if isinstance(target.forced, Matrices):
        return target.forced
    return gemm_choice.quickest(_outline(spec), target, tuple(filter(target.offers, PACKED_MATRICES)))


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


def kernels(spec: QuantizedGemm, tile: Tile | Matrices, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    outline, (m, n) = _outline(spec), spec.out.shape
    most_splits = target.binding_bytes // (16 * m * ceil_div(n, 4))
    splits = max(min(gemm_choice.splits(outline, tile, target), most_splits), 1)
    for kernel in gemm_kernels.kernels(outline, tile, splits, scratch):
        yield _with_decoder(kernel, spec, isinstance(tile, Matrices)) if "b" in kernel.views else kernel


def _with_decoder(kernel: Kernel, spec: QuantizedGemm, in_units: bool) -> Kernel:
    batch = kernel.views["out"].shape[:-2]
    views = decoder.views(spec) | ({"x_scales": spec.x_scales} if spec.x_scales else {})
    packed = {name: view.broadcast((*batch, *view.shape)) for name, view in views.items()}
    return replace(
        kernel,
        name=f"{kernel.name}_quantized",
        constants={
            **kernel.constants,
            **decoder.constants(spec.format),
            "PIECES": UNIT // piece_of(spec.group),
            "ALONG_K": {**kernel.constants["ALONG_K"], "b": True},
        },
        views={name: view for name, view in kernel.views.items() if name != "b"} | packed,
        vectors=[name for name in kernel.vectors if name != "b"] + ["codes"] * (in_units and spec.format.low_bits >= 4),
        params={**kernel.params, **decoder.params(spec.format)},
    )
