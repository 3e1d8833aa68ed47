"""One row through a small `QuantizedLayer`, as one launch of layer_row.cu."""

from __future__ import annotations

from ...core.view import ceil_div
from ...plan.specs import QuantizedLayer
from . import prologue
from .kernel import Kernel, Source
from .lower_packed import epilogue
from .lower_quantized import decoder
from .tuning import Target

_THREADS = 256
_PIECE = 16
_MOST_UNROLL = 6
_FIRST_UNROLL = 3
# The weights that a multiprocessor holds in registers, while it leaves room for the kernel before.
_HELD_WEIGHTS = 40 << 10


def suits(spec: QuantizedLayer, target: Target) -> bool:
    (m, k), n = spec.product.x.shape, spec.product.out.shape[1]
    small = k <= 32 * _MOST_UNROLL * _PIECE and n * max(k, 256) <= _HELD_WEIGHTS * target.multiprocessors
    return target.forced is None and spec.largest is None and m == 1 and small


def kernel(spec: QuantizedLayer) -> Kernel:
    product, k = spec.product, int(spec.product.x.shape[1])
    pieces = ceil_div(k, _PIECE)
    lanes = next((lanes for lanes in (4, 8, 16) if pieces <= _FIRST_UNROLL * lanes), 32)
    unroll = ceil_div(pieces, lanes)
    inputs = prologue.inputs(product.x, spec.factors, spec.block, spec.prologue)
    source = Source.of(
        "layer_row.cu",
        inputs.roles,
        **decoder(product),
        **epilogue(product),
        **inputs.defines,
        X_TYPE=product.x.dtype,
        THREADS=_THREADS,
        BLOCKS=2 if unroll <= 4 else 1,
        LANES=lanes,
        UNROLL=unroll,
    )
    roles = [product.out, product.x, product.codes, product.bias, product.residual, product.scales, None]
    scalars = {"count": ceil_div(k, product.group), "depth": k, "code": ceil_div(min(product.group, k), _PIECE)}
    blocks = ceil_div(product.out.shape[1], _THREADS // lanes)
    views = [*roles, product.high_codes, *inputs.views]
    return Kernel("layer_row", source, views, blocks, _THREADS, {**scalars, **inputs.scalars})
