"""Every spec, in NumPy."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...core.dtypes import DType, NDArray, accumulator, decode, encode
from ...core.errors import IndexingError
from ...core.scalars import scalar
from ...core.view import broadcast_shapes
from ...plan import attention, exact, hadamard, products, quantized, rotary
from ...plan.row_formulas import in_passes
from ...plan.rows import views_of
from ...plan.specs import (
    Attention,
    Dequantize,
    Elementwise,
    Gather,
    Gemm,
    Hadamard,
    Quantize,
    QuantizedGemm,
    QuantizedLayer,
    Reduce,
    Require,
    Rope,
    RowFormula,
    RowOp,
    Scan,
    Scratch,
    Spec,
    TopK,
)
from ..protocol import Launch
from . import attention_numpy, formulas, quantized_numpy, reductions
from .blocks import BLOCK, Buffers, bits, load, numpy_launch, store, whole_rows
from .rows import normalize, softmax


def in_numpy(spec: Spec, scratch: Scratch) -> list[Launch]:
    name = f"numpy_{type(spec).__name__.lower()}"
    match spec:
        case Gemm():
            # NumPy would copy a matrix whose rows or columns repeat, so each is multiplied once.
            a, b = spec.a.once(keep=-1), spec.b.once(keep=-2)
            whole = broadcast_shapes((*a.shape[:-1], 1), (*b.shape[:-2], 1, b.shape[-1])) == spec.out.shape
            wide = accumulator(*(view.dtype for view in products.views_of(spec).values()))
            return [numpy_launch(name, _gemm, replace(spec, a=a, b=b), wide, whole)]
        case Hadamard() if spec.x.shape[-1] > BLOCK:
            if spec.order == "natural":
                passes: Iterator[Spec] = hadamard.two_passes(spec, BLOCK, scratch)
            else:
                passes = hadamard.ordered_passes(spec, min(BLOCK, spec.x.shape[-1] // 256), scratch)
            return [launch for part in passes for launch in in_numpy(part, scratch)]
        case Hadamard():
            return [numpy_launch(name, _hadamard, spec, accumulator(spec.x.dtype, spec.out.dtype))]
        case Require():
            return [numpy_launch(name, _require, spec)]
        case Attention():
            wide = accumulator(*(view.dtype for view in attention.views_of(spec).values()))
            return [numpy_launch(name, attention_numpy.attention, spec, wide)]
        case Rope() if spec.keys is not None:
            return [launch for part in rotary.unfused(spec, scratch) for launch in in_numpy(part, scratch)]
        case Rope():
            return [numpy_launch(name, attention_numpy.rope, spec, accumulator(spec.x.dtype, spec.out.dtype))]
        case Reduce() | Scan() | TopK():
            return list(reductions.launches(spec, scratch))
        case RowOp():
            return [numpy_launch(name, _row_op, spec, accumulator(*(view.dtype for view in views_of(spec).values())))]
        case Gather():
            return [numpy_launch(name, _gather, spec)]
        case QuantizedLayer():
            return [launch for part in quantized.unfused(spec, scratch) for launch in in_numpy(part, scratch)]
        case Quantize():
            return [numpy_launch(name, quantized_numpy.quantize, spec)]
        case Dequantize():
            return [numpy_launch(name, quantized_numpy.dequantize, spec)]
        case QuantizedGemm():
            return [numpy_launch(name, quantized_numpy.product, spec)]
        case Elementwise():
            return [formulas.elementwise(spec)]
        case RowFormula():
            parts = in_passes(spec, BLOCK, scratch)
            return [
                formulas.by_rows(part) if isinstance(part, RowFormula) else formulas.elementwise(part) for part in parts
            ]


def _gemm(spec: Gemm, wide: DType, whole: bool, buffers: Buffers) -> None:
    out = bits(spec.out, buffers)
    direct = spec.out.dtype is wide and out.flags.c_contiguous
    y = out if direct else np.empty(out.shape, wide.storage)
    a, b = load(spec.a, buffers, wide), load(spec.b, buffers, wide)
    if whole:
        np.matmul(a, b, out=y)
    else:
        y[...] = np.matmul(a, b)
    finish(spec, wide, y, buffers, stored=direct)


def finish(spec: Gemm, wide: DType, y: NDArray, buffers: Buffers, stored: bool = False) -> None:
    """The epilogue, on the sums in `y`. If `stored`, that is the output itself."""
    if spec.alpha != 1:
        y *= spec.alpha
    if spec.c is not None:
        c = load(spec.c, buffers, wide)
        y += c if spec.beta == 1 else spec.beta * c
    if spec.activation is not None:
        y[...] = scalar(spec.activation).numpy(y)
    if spec.residual is not None:
        y += load(spec.residual, buffers, wide)
    if not stored:
        store(bits(spec.out, buffers), spec.out.dtype, y)


def _hadamard(spec: Hadamard, wide: DType, buffers: Buffers) -> None:
    x, out = bits(spec.x, buffers), bits(spec.out, buffers)
    before, after = (view and load(view, buffers, wide) for view in (spec.signs_before, spec.signs_after))
    n = x.shape[-1]
    positions = slice(None) if spec.order == "natural" else hadamard.natural_positions(n, spec.order)
    odd = np.broadcast_to(np.arange(x.shape[-2]) % 2 == 1, x.shape[:-1]) if spec.order == "zigzag" else None
    for piece in whole_rows(x.shape):
        values = decode(x[piece], spec.x.dtype).astype(wide.storage, order="C")
        if before is not None:
            values *= before[piece]
        source, target = values.reshape(-1), np.empty(values.size, wide.storage)
        half = values.size // 2
        # Each stage combines neighbours and moves that index bit to the top, so every NumPy call is one long loop.
        for _ in range(n.bit_length() - 1):
            np.add(source[0::2], source[1::2], out=target[:half])
            np.subtract(source[0::2], source[1::2], out=target[half:])
            source, target = target, source
        if spec.scale != 1:
            source *= spec.scale
        values = source.reshape(n, -1)[positions].T.reshape(values.shape)
        if odd is not None:
            values = np.where(odd[..., None][piece], values[..., ::-1], values)
        store(out[piece], spec.out.dtype, values if after is None else values * after[piece])


def _require(spec: Require, buffers: Buffers) -> None:
    if bits(spec.wrong, buffers):
        raise exact.inexact()


def _row_op(spec: RowOp, wide: DType, buffers: Buffers) -> None:
    x, out = bits(spec.x, buffers), bits(spec.out, buffers)
    weight, bias = (view and load(view, buffers, wide) for view in (spec.weight, spec.bias))
    for piece in whole_rows(x.shape):
        values = decode(x[piece], spec.x.dtype).astype(wide.storage, order="C")
        if spec.op == "softmax":
            softmax(values)
        else:
            normalize(values, spec.eps, centre=spec.op == "layer_norm")
        if weight is not None:
            values *= weight[piece]
        if bias is not None:
            values += bias[piece]
        store(out[piece], spec.out.dtype, values)


def _gather(spec: Gather, buffers: Buffers) -> None:
    table = spec.out if spec.scatter else spec.x
    # Repeated for every id, the table could pass NumPy's limit on an array's size, which is 2 GiB in WebAssembly.
    leading = [n if step else 1 for n, step in zip(table.shape[:-2], table.strides, strict=False)]
    table = table._replace(shape=(*leading, *table.shape[-2:]))
    views = (spec.x, spec.ids, table) if spec.scatter else (table, spec.ids, spec.out)
    x, ids, out = (bits(view, buffers) for view in views)
    ids, length = ids[..., 0, 0], table.shape[-2]
    # Ids that a replay computed have not been checked.
    for wrong in (ids.min(), ids.max()):
        if not -length * spec.wraps <= int(wrong) < length:
            raise IndexingError(f"index {wrong} is out of range for an axis of length {length}.")
    rows = (*np.indices(leading, sparse=True), ids)
    values = x[..., 0, :] if spec.scatter else x[rows]
    if spec.x.dtype is not spec.out.dtype:
        values = encode(decode(values, spec.x.dtype), spec.out.dtype)
    out[rows if spec.scatter else (..., 0, slice(None))] = values
