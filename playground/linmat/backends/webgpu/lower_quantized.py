"""`Quantize`, `QuantizedGemm` and `Dequantize` specs as kernels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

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

# For a target with `capped_loops`. A turn takes 128 or 1,024 inputs.
_MAX_GROUP = 8_000_000
_MAX_INPUTS = 64_000_000
_DEQUANTIZE_THREADS = 128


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
    _require_length("inputs to one scale", spec.group, _MAX_GROUP, target)
    views = {"x": spec.x, "codes": spec.codes, "scales": spec.scales}
    for part in _in_parts(spec, views, splitting.leading(views), target, scratch):
        yield from [part] if isinstance(part, Kernel) else _quantize(part)


def _quantize(spec: Quantize) -> Iterator[Kernel]:
    params = {
        "k": spec.x.shape[1],
        "group_size": spec.group,
        "per_row": spec.scales.shape[1],
        "largest": float(spec.largest),
    }
    vectors = ["x"] if spec.x.has_runs(-1, 4) else []
    for views in ({"out": spec.scales, "x": spec.x}, {"out": spec.codes, "x": spec.x, "scales": spec.scales}):
        yield Kernel("quantize", "quantize.wgsl", {}, views, ["col"], vectors, params, spec.scales.size)


def product(spec: QuantizedGemm, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    _require_length("inputs", spec.codes.shape[1] // spec.format.low_bits * UNIT, _MAX_INPUTS, target)
    results = ("out", "bias", "residual")
    rows = dict.fromkeys(("x", "x_scales", *results), 0)
    cols = dict.fromkeys(decoder.views(spec), 0) | dict.fromkeys(results, 1)
    for part in _in_parts(spec, _views_of(spec), [rows, cols], target, scratch):
        if isinstance(part, Kernel):
            yield part
        elif tile := tiled_quantized.tile_for(part, target):
            yield from tiled_quantized.kernels(part, tile, target, scratch)
        else:
            yield _product(part, target)


def _views_of(spec: QuantizedGemm) -> dict[str, View]:
    names = ("out", "x", "codes", "high_codes", "scales", "x_scales", "bias", "residual")
    return {name: view for name in names if (view := getattr(spec, name))}


def _product(spec: QuantizedGemm, target: Target) -> Kernel:
    views = {"c" if name == "bias" else name: view.insert_axis(0) for name, view in _views_of(spec).items()}
    (m, n), units = spec.out.shape, spec.codes.shape[1] // spec.format.low_bits
    threads, piece = target.tuning.quantized_threads, piece_of(spec.group)
    rows, unroll = (1, target.tuning.quantized_unroll) if m == 1 else (4, 1)
    constants = {
        **activation(spec.activation),
        **decoder.constants(spec.format, level_bytes=spec.x_scales is not None),
        "PIECES": UNIT // piece,
        "THREADS": threads,
        "ROWS": rows,
        "UNROLL": unroll,
        "INTEGER_DOT": INTEGER_DOT in target.features,
    }
    params = {
        **{"m": m, "n": n, "k": spec.x.shape[1], "alpha": 1.0, "beta": 1.0},
        **decoder.params(spec.format),
        **{"units": units, "pieces_per_group": spec.group // piece, "tiles_down": ceil_div(m, rows)},
    }
    # These are read a word at a time, and so is a unit of fewer than four words.
    singly = {"scales", "x_scales", "high_codes", *["codes"] * (spec.format.low_bits < 4)}
    vectors = [name for name, view in views.items() if name not in singly and view.has_runs(-1, 4)]
    groups, flops = ceil_div(m, rows) * ceil_div(n, threads // 8), 2 * m * n * units * UNIT
    return Kernel(
        "gemm_quantized", "gemm_quantized.wgsl", constants, views, ["row", "col"], vectors, params, groups, flops
    )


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
        "group_size": spec.group,
        **decoder.params(spec.format),
    }
    groups = ceil_div(n * quads, _DEQUANTIZE_THREADS)
    return Kernel("dequantize", "dequantize.wgsl", constants, views, ["row", "col"], vectors, params, groups)
