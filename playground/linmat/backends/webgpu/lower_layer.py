"""A `QuantizedLayer` in few dispatches: one for a small layer and a single row, and otherwise two."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...core.dtypes import float32
from ...core.formats import UNIT, piece_of
from ...core.view import View, ceil_div
from ...plan import prologue
from ...plan.bases import is_power_of_two
from ...plan.specs import QuantizedLayer, Scratch, Spec
from . import decoder, lower_quantized, splitting
from .expressions import activation
from .kernel import Kernel
from .target import Target

_THREADS = 256
_MOST_LANES = 64
# Each workgroup of the one dispatch prepares the whole row. In a larger layer, that costs more than a second dispatch.
_MOST_WEIGHTS = 1 << 25
# Each workgroup of layer_input.wgsl prepares this many values, and for a norm reads all of the row.
_STRETCH = 4 * _THREADS
_LONGEST_NORM = 1 << 15
# The specification's default limit, which is all that devices are asked for.
_MOST_BINDINGS = 8
_TABLE_BYTES = 256
_NORM_SCALE = 2.0**80


def steps(spec: QuantizedLayer, target: Target, scratch: Scratch) -> Iterator[Kernel | Spec]:
    product, inputs = spec.product, _inputs(spec)
    if len(inputs) == 1 and spec.block is None:
        yield from lower_quantized.layer(spec, target, scratch)
    elif kernel := _in_one(spec, target):
        yield kernel
    elif spec.prologue is None:
        yield from lower_quantized.layer(spec, target, scratch)
    elif _suits_input(spec, target):
        with scratch.borrow(float32, product.x.shape) as prepared:
            yield _input(spec, prepared)
            yield prologue.rest(spec, prepared)
    else:
        yield from prologue.apart(spec, scratch)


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
    k = int(product.x.shape[1])
    units = ceil_div(k, UNIT)
    results = {"out": product.out, "c": product.bias, "residual": product.residual}
    views = {name: view for name, view in results.items() if view} | decoder.views(product) | _inputs(spec)
    if not (
        n * k <= _MOST_WEIGHTS
        and _rotates_within(spec.block, k)
        and 16 * (9 * units + _THREADS) + _TABLE_BYTES <= min(target.limits.workgroup_bytes, 32 << 10)
        and len(views) <= _MOST_BINDINGS
        and all(splitting.fits(view, target) for view in views.values())
    ):
        return None
    unroll = ceil_div(units, _MOST_LANES)
    lanes = ceil_div(units, unroll)
    constants = {
        **_constants(spec, product.activation, 8 * units),
        **decoder.constants(product.format),
        **{"LANES": lanes, "UNROLL": unroll, "PIECES": UNIT // piece_of(product.group)},
    }
    params = {"m": 1, "n": n, "alpha": 1.0, "beta": 1.0, **_params(spec), **decoder.params(product.format)}
    # These are read a word at a time, and so is a unit of fewer than four words.
    singly = {"scales", "high_codes", *["codes"] * (product.format.low_bits < 4)}
    vectors = [name for name, view in views.items() if name not in singly and view.has_runs(-1, 4)]
    groups = ceil_div(n, 4 * (_THREADS // lanes))
    return Kernel("layer_row", "layer_row.wgsl", constants, views, ["row", "col"], vectors, params, groups, 2 * n * k)


def _suits_input(spec: QuantizedLayer, target: Target) -> bool:
    """Many rows of a half type stay in it, since the product then has faster kernels."""
    x = spec.product.x
    return (
        (x.dtype is float32 or x.shape[0] == 1)
        and _rotates_within(spec.block, _STRETCH)
        and x.shape[1] <= _LONGEST_NORM
        and all(splitting.fits(view, target) for view in (*_inputs(spec).values(), View.dense(float32, x.shape)))
    )


def _input(spec: QuantizedLayer, out: View) -> Kernel:
    views, stretches = {"out": out, **_inputs(spec)}, ceil_div(int(out.shape[1]), _STRETCH)
    constants, params = _constants(spec, None, _STRETCH // 4), {**_params(spec), "stretches": stretches}
    vectors = [name for name, view in views.items() if view.has_runs(-1, 4)]
    groups = out.shape[0] * stretches
    return Kernel("layer_input", "layer_input.wgsl", constants, views, ["row", "col"], vectors, params, groups)


def _constants(spec: QuantizedLayer, last: str | None, runs: int) -> dict[str, Any]:
    """`last` is the epilogue's activation."""
    gate = spec.prologue.activation if spec.prologue and spec.prologue.gate else None
    whole = bool(4 * runs >= spec.product.x.shape[1])
    return {**activation(last, gate), "THREADS": _THREADS, "RUNS": runs, "WHOLE": whole, "BLOCK": spec.block or 1}


def _params(spec: QuantizedLayer) -> dict[str, int | float]:
    eps = spec.prologue.eps if spec.prologue else 0.0
    scaled = {"eps_shrunk": eps / _NORM_SCALE**2, "eps_grown": eps * _NORM_SCALE**2}
    return {"k": spec.product.x.shape[1], "eps": eps, **scaled, "shrink": 1 / _NORM_SCALE, "grow": _NORM_SCALE}
