"""A `QuantizedLayer` in few dispatches: one for a small layer and a single row, and otherwise two."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ...core.dtypes import DType, float16, float32, int32
from ...core.formats import UNIT, padded, piece_of
from ...core.view import View, ceil_div
from ...plan import prologue, quantized
from ...plan.bases import is_power_of_two
from ...plan.specs import Quantize, QuantizedGemm, QuantizedLayer, Scratch, Spec
from . import decoder, lower_quantized, splitting, tiled_quantized
from .expressions import activation
from .kernel import Kernel
from .target import Target

_THREADS = 256
# A thread has registers for this many units of input.
_MOST_UNROLL = 3
# So that a workgroup's time stays short.
_MOST_TURNS = 64
# Each workgroup of the one dispatch prepares the whole row. In a larger layer, that costs more than a second dispatch.
_MOST_FUSED = 3 << 24
# Each workgroup of layer_input.wgsl prepares this many values, and for a norm reads all of the row.
_STRETCH = 4 * _THREADS
# With more rows than this, the kernels of `fwht` rotate them faster.
_INPUT_ROWS = 32
_LONGEST_NORM = 1 << 15
# The specification's default limit, which is all that devices are asked for.
_MOST_BINDINGS = 8
_TABLE_BYTES = 256
_NORM_SCALE = 2.0**80


def steps(spec: QuantizedLayer, target: Target, scratch: Scratch) -> Iterator[Kernel | Spec]:
    product = spec.product
    if tiled_quantized.suits_matrices(spec, target):
        yield from _on_matrices(spec, target, scratch)
    elif _is_plain(spec):
        yield from quantized.unfused(spec, scratch)
    elif kernel := _in_one(spec, target):
        yield kernel
    elif spec.largest is not None and product.x.shape[1] <= product.group and _rounds_in_one(spec, target):
        with _scaled_rows(product, int32, scratch) as (codes, scales):
            yield _rounded(spec, codes, scales)
            yield replace(product, x=codes, x_scales=scales)
    elif spec.prologue is None and product.x.shape[0] > _INPUT_ROWS:
        yield from quantized.unfused(spec, scratch)
    elif _suits_input(spec, target):
        with scratch.borrow(float32, product.x.shape) as prepared:
            yield _input(spec, prepared)
            rest = prologue.rest(spec, prepared)
            yield _in_one(rest, target) or rest
    else:
        yield from prologue.apart(spec, scratch) if spec.prologue else quantized.unfused(spec, scratch)


def _is_plain(spec: QuantizedLayer) -> bool:
    return len(_inputs(spec)) == 1 and spec.block is None


@contextmanager
def _scaled_rows(product: QuantizedGemm, dtype: DType, scratch: Scratch) -> Iterator[tuple[View, View]]:
    """Room for x, padded, as float16 or as words of four codes, and for a scale for each row."""
    m, k = product.x.shape
    width = padded(k) // (4 if dtype is int32 else 1)
    with scratch.borrow(dtype, (m, width)) as rows, scratch.borrow(float32, (m, 1)) as scales:
        yield rows, scales


def _on_matrices(spec: QuantizedLayer, target: Target, scratch: Scratch) -> Iterator[Kernel | Spec]:
    product, (m, k), plain = spec.product, spec.product.x.shape, _is_plain(spec)
    if plain and spec.largest is None and product.x.dtype is float16:
        yield from lower_quantized.product(product, target, scratch, matrices=True)
        return
    in_one = not plain and _rounds_in_one(spec, target)
    if spec.prologue and not in_one:
        yield from prologue.apart(spec, scratch)
        return
    with _scaled_rows(product, float16, scratch) as (halves, scales):
        rounding = Quantize(product.x, halves, scales, padded(k), spec.largest or 0)
        if in_one:
            yield _rounded(spec, halves, scales)
        elif plain:
            yield rounding
        else:
            with scratch.borrow(float32, (m, k)) as turned:
                yield from quantized.turn(spec, turned, scratch)
                yield replace(rounding, x=turned)
        scaled = replace(product, x=halves.narrow(1, 0, k), x_scales=scales)
        yield from lower_quantized.product(scaled, target, scratch, matrices=True)


def _inputs(spec: QuantizedLayer) -> dict[str, View]:
    """The operands of prologue.wgsl."""
    x, first = spec.product.x, spec.prologue
    norm, gate = (first.norm, first.gate) if first else (None, None)
    views = {"x": x, "factors": spec.factors, "norm": norm, "gate": gate}
    return {name: view.broadcast(x.shape) for name, view in views.items() if view}


def _rotates_within(block: int | None, length: int) -> bool:
    return block is None or (4 <= block <= length and is_power_of_two(block))


def _in_one(spec: QuantizedLayer, target: Target) -> Kernel | None:
    product, (m, n) = spec.product, spec.product.out.shape
    if m != 1 or spec.largest is not None or target.forced is not None:
        return None
    n, k, prepares = int(n), int(product.x.shape[1]), not _is_plain(spec)
    units = ceil_div(k, UNIT)
    unroll = ceil_div(units, _THREADS)
    results = {"out": product.out, "c": product.bias, "residual": product.residual}
    views = {name: view for name, view in results.items() if view} | decoder.views(product) | _inputs(spec)
    if not (
        (n * k <= _MOST_FUSED or not prepares)
        and unroll <= _MOST_UNROLL
        and 16 * (9 * units * prepares + 2 * _THREADS) + _TABLE_BYTES <= target.limits.workgroup_bytes
        and _rotates_within(spec.block, k)
        and len(views) <= _MOST_BINDINGS
        and all(splitting.fits(view, target) for view in views.values())
    ):
        return None
    lanes = ceil_div(units, unroll)
    all_turns = ceil_div(n, 4 * (_THREADS // lanes))
    # Fewer workgroups repeat less of the preparing.
    turns = min(ceil_div(all_turns, ceil_div(target.tuning.busy, 2 if prepares else 1)), _MOST_TURNS)
    constants = {
        **_constants(spec, product.activation, 8 * units),
        **decoder.constants(product.format),
        **{"LANES": lanes, "UNROLL": unroll, "PIECES": UNIT // piece_of(product.group), "PREPARE": prepares},
    }
    params = {"m": 1, "n": n, "turns": turns, "alpha": 1.0, "beta": 1.0, **_params(spec)}
    params |= decoder.params(product.format)
    # These are read a word at a time, and so is a unit of fewer than four words.
    singly = {"scales", "high_codes", *["codes"] * (product.format.low_bits < 4)}
    vectors = [name for name, view in views.items() if name not in singly and view.has_runs(-1, 4)]
    groups = ceil_div(all_turns, turns)
    return Kernel("layer_row", "layer_row.wgsl", constants, views, ["row", "col"], vectors, params, groups, 2 * n * k)


def _suits_input(spec: QuantizedLayer, target: Target) -> bool:
    x = spec.product.x
    return (
        _rotates_within(spec.block, _STRETCH)
        and x.shape[1] <= _LONGEST_NORM
        and all(splitting.fits(view, target) for view in (*_inputs(spec).values(), View.dense(float32, x.shape)))
    )


def _input(spec: QuantizedLayer, out: View) -> Kernel:
    views, stretches = {"out": out, **_inputs(spec)}, ceil_div(int(out.shape[1]), _STRETCH)
    constants, params = _constants(spec, None, _STRETCH // 4), {**_params(spec), "stretches": stretches}
    vectors = [name for name, view in views.items() if view.has_runs(-1, 4)]
    groups = out.shape[0] * stretches
    return Kernel("layer_input", "layer_input.wgsl", constants, views, ["row", "col"], vectors, params, groups)


def _whole_runs(k: int) -> int:
    return ceil_div(k, _STRETCH) * _THREADS


def _rounds_in_one(spec: QuantizedLayer, target: Target) -> bool:
    """Whether a row fits in workgroup memory."""
    m, k = spec.product.x.shape[0], int(spec.product.x.shape[1])
    return (
        _rotates_within(spec.block, _STRETCH)
        and 18 * _whole_runs(k) + 16 * _THREADS + _TABLE_BYTES <= target.limits.workgroup_bytes
        and all(splitting.fits(view, target) for view in (*_inputs(spec).values(), View.dense(float32, (m, padded(k)))))
    )


def _rounded(spec: QuantizedLayer, out: View, scales: View) -> Kernel:
    inputs, k = _inputs(spec), int(spec.product.x.shape[1])
    constants = {**_constants(spec, None, _whole_runs(k)), "CODES": spec.largest is not None}
    params = {**_params(spec), "width": padded(k), "largest": float(spec.largest or 0)}
    vectors = [name for name, view in inputs.items() if view.has_runs(-1, 4)] + ["out"] * (out.dtype is float16)
    views = {"out": out, "out_scales": scales, **inputs}
    return Kernel(
        "layer_rounded", "layer_rounded.wgsl", constants, views, ["row", "col"], vectors, params, out.shape[0]
    )


def _constants(spec: QuantizedLayer, last: str | None, runs: int) -> dict[str, Any]:
    """`last` is the epilogue's activation."""
    gate = spec.prologue.activation if spec.prologue and spec.prologue.gate else None
    whole = bool(4 * runs >= spec.product.x.shape[1])
    return {**activation(last, gate), "THREADS": _THREADS, "RUNS": runs, "WHOLE": whole, "BLOCK": spec.block or 1}


def _params(spec: QuantizedLayer) -> dict[str, int | float]:
    eps = spec.prologue.eps if spec.prologue else 0.0
    scaled = {"eps_shrunk": eps / _NORM_SCALE**2, "eps_grown": eps * _NORM_SCALE**2}
    return {"k": spec.product.x.shape[1], "eps": eps, **scaled, "shrink": 1 / _NORM_SCALE, "grow": _NORM_SCALE}
