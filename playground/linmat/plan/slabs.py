"""Many rows times a packed weight, as float products with one decoded slab of the weight after another."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, TypeVar

from ..core.dtypes import bfloat16, float16
from ..core.view import ceil_div
from .elementwise import copy
from .specs import Dequantize, Gemm, QuantizedLayer, Scratch, Spec

T = TypeVar("T")

# A slab is a multiple of a product's widest tile, where there is room for one.
_TILE_COLS = 256


def allowed(spec: QuantizedLayer) -> bool:
    """Whether the weight may be rounded to the dtype of x, as the result will be."""
    x, out = spec.product.x, spec.product.out
    in_range = x.dtype is bfloat16 or (x.dtype is float16 and spec.fits_float16)
    return in_range and out.dtype is x.dtype and spec.largest is None


def steps(
    spec: QuantizedLayer, nbytes: int, decode: Callable[[Dequantize], Iterator[T]], scratch: Scratch
) -> Iterator[T | Spec]:
    """`decode` writes a slab of at most `nbytes`, or one line, in the original basis. So x needs no pass of its own."""
    product, x = spec.product, spec.product.x
    m, k, n = x.shape[0], int(x.shape[1]), int(product.out.shape[1])
    most = max(nbytes // (k * x.dtype.itemsize), 1)
    unit = _TILE_COLS if most >= _TILE_COLS else 1
    slabs = ceil_div(n, most // unit * unit)
    step = min(ceil_div(n, slabs * unit) * unit, n)
    with scratch.borrow(x.dtype, (step, k)) as room, ExitStack() as stack:
        bias = product.bias
        if bias is not None and product.activation in (None, "relu"):
            # cuBLASLt adds only a bias of the result's dtype.
            narrowed = stack.enter_context(scratch.borrow(x.dtype, (1, n)))
            yield copy(bias.narrow(0, 0, 1), narrowed)
            bias = narrowed.broadcast((m, n))
        packed: list[Any] = [product.codes, product.scales, product.high_codes]
        results: list[Any] = [product.out, bias, product.residual]
        for start in range(0, n, step):
            count = min(step, n - start)
            weight = room.narrow(0, 0, count)
            codes, scales, high_codes = (view and view.narrow(0, start, count) for view in packed)
            yield from decode(Dequantize(codes, scales, weight, product.format, product.group, high_codes))
            out, c, residual = (view and view.narrow(1, start, count).insert_axis(0) for view in results)
            b = weight.swap_last().insert_axis(0)
            yield Gemm(x.insert_axis(0), b, out, c, residual, activation=product.activation)
