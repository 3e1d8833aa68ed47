"""`Quantize`, `QuantizedGemm` and `Dequantize` specs as kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ...core.errors import OutOfMemoryError
from ...core.formats import UNIT, piece_of
from ...core.view import View, ceil_div
from ...plan.elementwise import copy
from ...plan.specs import Dequantize, Quantize, QuantizedGemm, Scratch
from . import decoder, tiled_quantized
from .driver import INTEGER_DOT
from .kernel import Kernel
from .lower_elementwise import elementwise
from .target import Target, halves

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


def _cut(
    lower: Callable[[Any, Target, Scratch], Iterator[Kernel]],
    spec: Any,
    oversize: tuple[str, int],
    target: Target,
    scratch: Scratch,
) -> Iterator[Kernel]:
    """Lowers a spec in two parts, by rows of x or by columns of the result, or with its x made dense."""
    name, axis = oversize
    if name == "x" and axis == 1 and not spec.x.is_dense:
        with scratch.borrow(spec.x.dtype, spec.x.shape) as dense:
            yield from elementwise(copy(spec.x, dense), target)
            yield from lower(replace(spec, x=dense), target, scratch)
        return
    results = ("out", "bias", "residual")
    if isinstance(spec, Quantize):
        axes = dict.fromkeys(("x", "codes", "scales"), 0)
    elif isinstance(spec, Dequantize):
        axes = dict.fromkeys(("out", "codes", "high_codes", "scales"), 0)
    elif name in ("codes", "high_codes", "scales") or (name in results and axis == 1):
        axes = {"codes": 0, "high_codes": 0, "scales": 0, **dict.fromkeys(results, 1)}
    else:
        axes = dict.fromkeys(("x", "x_scales", *results), 0)
    length = getattr(spec, name).shape[axes[name]]
    if length == 1:
        raise OutOfMemoryError(
            f"one row of a quantised layer is past the binding limit of {target.binding_bytes:,} bytes."
        )
    for part in halves(length):
        views = {field: view.narrow(along, *part) for field, along in axes.items() if (view := getattr(spec, field))}
        yield from lower(replace(spec, **views), target, scratch)


def quantize(spec: Quantize, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    _require_length("inputs to one scale", spec.group, _MAX_GROUP, target)
    if oversize := target.oversize([("x", spec.x), ("codes", spec.codes), ("scales", spec.scales)]):
        yield from _cut(quantize, spec, oversize, target, scratch)
        return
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
    names = ("out", "x", "codes", "high_codes", "scales", "x_scales", "bias", "residual")
    present: dict[str, View] = {name: view for name in names if (view := getattr(spec, name))}
    if oversize := target.oversize(present.items()):
        yield from _cut(product, spec, oversize, target, scratch)
        return
    if tile := tiled_quantized.tile_for(spec, target):
        yield from tiled_quantized.kernels(spec, tile, target, scratch)
        return
    views = {"c" if name == "bias" else name: view.insert_axis(0) for name, view in present.items()}
    (m, n), units = spec.out.shape, spec.codes.shape[1] // spec.format.low_bits
    threads, piece = target.tuning.quantized_threads, piece_of(spec.group)
    rows, unroll = (1, target.tuning.quantized_unroll) if m == 1 else (4, 1)
    constants = {
        "ACTIVATION": spec.activation,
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
    yield Kernel(
        "gemm_quantized", "gemm_quantized.wgsl", constants, views, ["row", "col"], vectors, params, groups, flops
    )


def dequantize(spec: Dequantize, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    views = {"out": spec.out, **decoder.views(spec)}
    if oversize := target.oversize(views.items()):
        yield from _cut(dequantize, spec, oversize, target, scratch)
        return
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
    yield Kernel("dequantize", "dequantize.wgsl", constants, views, ["row", "col"], vectors, params, groups)
