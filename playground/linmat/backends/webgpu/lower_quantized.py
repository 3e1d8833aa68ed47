"""The specs of packed weights as kernels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...core.dtypes import float16
from ...core.errors import OutOfMemoryError
from ...core.formats import UNIT, piece_of
from ...core.view import View, ceil_div
from ...plan.elementwise import copy
from ...plan.specs import Dequantize, Quantize, QuantizedGemm, Scratch
from . import decoder, splitting, tiled_quantized
from .driver import INTEGER_DOT
from .expressions import activation
from .kernel import Kernel
from .lower_elementwise import elementwise
from .target import Target
from .variants import Packed

# For a target with `capped_loops`. A turn takes at least 128 or 1,024 inputs, or beside a table, 512.
_MAX_GROUP = 8_000_000
_MAX_INPUTS = 64_000_000
_DEQUANTIZE_THREADS = 128
_LONG_GROUP = 512


def _require_length(what: str, length: int, most: int, target: Target) -> None:
    if target.capped_loops and length > most:
        raise OutOfMemoryError(
            f"a quantised layer has {length:,} {what}, which is past the limit of {most:,} on a software adapter. "
            'Split the layer, or use device="cpu".'
        )


def _in_parts(
    spec: Any,
    views: dict[str, View],
    cuts: list[splitting.Cut],
    target: Target,
    scratch: Scratch,
) -> Iterator[Any]:
    """Specs of the same kind whose views fit their bindings, and between them any kernels that make x dense."""
    for part, _, too_wide in splitting.parts(views, cuts, target):
        if too_wide is None:
            yield replace(spec, **part)
        elif too_wide == "x" and not part["x"].is_dense:
            with scratch.borrow(part["x"].dtype, part["x"].shape) as dense:
                yield from elementwise(copy(part["x"], dense), target, scratch)
                yield from _in_parts(spec, {**part, "x": dense}, cuts, target, scratch)
        else:
            raise OutOfMemoryError(
                f"one row of a quantised layer is past the binding limit of {target.binding_bytes:,} bytes."
            )


def quantize(spec: Quantize, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    """Here `codes` may also be float16. A `largest` of 0 then scales them to that type's range, not to a grid."""
    _require_length("inputs to one scale", spec.group, _MAX_GROUP, target)
    views = {"x": spec.x, "codes": spec.codes, "scales": spec.scales}
    for part in _in_parts(spec, views, splitting.leading(views), target, scratch):
        yield part if isinstance(part, Kernel) else _quantize(part)


def _quantize(spec: Quantize) -> Kernel:
    views = {"out": spec.codes, "out_scales": spec.scales, "x": spec.x}
    params = {
        "k": spec.x.shape[1],
        "group_size": spec.group,
        "per_row": spec.scales.shape[1],
        "largest": float(spec.largest),
    }
    vectors = ["x"] * spec.x.has_runs(-1, 4) + ["out"] * (spec.codes.dtype is float16)
    threads, runs = (256, 4) if spec.group >= _LONG_GROUP else (32, 1)
    constants = {"THREADS": threads, "RUNS": runs, "CODES": spec.largest > 0}
    return Kernel("quantize", "quantize.wgsl", constants, views, ["col"], vectors, params, spec.scales.size)


def product(spec: QuantizedGemm, target: Target, scratch: Scratch, matrices: bool = False) -> Iterator[Kernel]:
    """With `matrices`, x is float16 even if it has scales, and the weight is decoded to that type."""
    most = _MAX_INPUTS // 2 if spec.format.levels else _MAX_INPUTS
    _require_length("inputs", spec.codes.shape[1] // spec.format.low_bits * UNIT, most, target)
    results = ("out", "bias", "residual")
    rows = dict.fromkeys(("x", "x_scales", *results), 0)
    cols = dict.fromkeys(decoder.views(spec), 0) | dict.fromkeys(results, 1)
    for part in _in_parts(spec, _views_of(spec), [rows, cols], target, scratch):
        if isinstance(part, Kernel):
            yield part
        elif tile := (tiled_quantized.matrices_for if matrices else tiled_quantized.tile_for)(part, target):
            yield from tiled_quantized.kernels(part, tile, target, scratch)
        else:
            yield _product(part, target)


def _views_of(spec: QuantizedGemm) -> dict[str, View]:
    names = ("out", "x", "codes", "high_codes", "scales", "x_scales", "bias", "residual")
    return {name: view for name in names if (view := getattr(spec, name))}


def _for_few_rows(spec: QuantizedGemm, target: Target) -> Packed:
    room = target.limits.workgroup_bytes - 4 * len(spec.format.levels or ())
    *smaller, largest = (variant for variant in target.tuning.packed if variant.workgroup_bytes <= room)
    return next((variant for variant in smaller if spec.out.shape[0] <= variant.rows), largest)


def _product(spec: QuantizedGemm, target: Target) -> Kernel:
    views = {"c" if name == "bias" else name: view.insert_axis(0) for name, view in _views_of(spec).items()}
    (m, n), units = spec.out.shape, spec.codes.shape[1] // spec.format.low_bits
    piece, tile = piece_of(spec.group), tiled_quantized.integer_tile_for(spec, target)
    constants = {
        **activation(spec.activation),
        **decoder.constants(spec.format, level_bytes=spec.x_scales is not None),
        "INTEGER_DOT": INTEGER_DOT in target.features,
    }
    params = {
        **{"m": m, "n": n, "k": spec.x.shape[1], "alpha": 1.0, "beta": 1.0},
        **decoder.params(spec.format),
        "units": units,
    }
    if tile is not None:
        name, rows, cols = "gemm_integer", tile.bm, tile.bn
        constants.update(BM=rows, BN=cols, TM=tile.tm, TN=tile.tn, UNROLL=tile.unroll)
        constants["UNBROKEN"] = bool(spec.group >= units * UNIT)
        params["units_per_group"] = spec.group // UNIT
    else:
        variant = _for_few_rows(spec, target)
        name, rows, cols = "gemm_quantized", variant.rows, variant.cols
        constants.update({field.upper(): value for field, value in variant._asdict().items()}, PIECES=UNIT // piece)
        constants["RAGGED"] = bool(spec.x.shape[1] % UNIT != 0)
    wide = ["x"] if name == "gemm_quantized" and spec.x.dtype.itemsize == 2 and spec.x.has_runs(-1, 8) else []
    params["tiles_down"] = ceil_div(m, rows)
    # These are read a word at a time, and so is a unit of fewer than four words.
    singly = {"scales", "x_scales", "high_codes", *["codes"] * (spec.format.low_bits < 4)}
    vectors = [name for name, view in views.items() if name not in singly and view.has_runs(-1, 4)]
    groups, flops = ceil_div(m, rows) * ceil_div(n, cols), 2 * m * n * units * UNIT
    return Kernel(name, f"{name}.wgsl", constants, views, ["row", "col"], vectors, params, groups, flops, wide)


def dequantize(spec: Dequantize, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    views = {"out": spec.out, **decoder.views(spec)}
    return map(_dequantize, _in_parts(spec, views, splitting.leading(views), target, scratch))


def _dequantize(spec: Dequantize) -> Kernel:
    views = {"out": spec.out, **decoder.views(spec)}
    (n, k), vectors = spec.out.shape, ["out"] if spec.out.has_runs(-1, 4) else []
    quads = ceil_div(k, 4)
    constants = {**decoder.constants(spec.format), "THREADS": _DEQUANTIZE_THREADS}
    params = {
        "k": k,
        "quads": n * quads,
        "quads_per_line": quads,
        **decoder.params(spec.format),
    }
    groups = ceil_div(n * quads, _DEQUANTIZE_THREADS)
    return Kernel("dequantize", "dequantize.wgsl", constants, views, ["row", "col"], vectors, params, groups)
