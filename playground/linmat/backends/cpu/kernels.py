"""Every spec, in NumPy."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np

from ...core import ram
from ...core.dtypes import DType, NDArray, accumulator, bfloat16, decode, encode
from ...core.errors import OutOfMemoryError
from ...core.view import View, broadcast_shapes
from ...plan import hadamard, products
from ...plan.rows import views_of
from ...plan.specs import (
    Dequantize,
    Elementwise,
    Gather,
    Gemm,
    Hadamard,
    Quantize,
    QuantizedGemm,
    Reorder,
    RowOp,
    Scratch,
    Spec,
)
from ..protocol import Launch
from . import quantized_numpy
from .activations import ACTIVATIONS
from .rows import normalize, softmax

Step: TypeAlias = Callable[[Sequence[NDArray]], None]

# Elements transformed at a time: they stay in cache, and an in-place transform needs no second full-size array.
_CHUNK = 1 << 15


def in_numpy(spec: Spec, scratch: Scratch) -> Launch:
    return launch_of(f"numpy_{type(spec).__name__.lower()}", list(_steps(spec, scratch)))


def launch_of(name: str, steps: Sequence[Step]) -> Launch:
    def run(buffers: Sequence[NDArray]) -> None:
        try:
            # GPUs give infinities and NaNs without a warning, and so does this.
            with np.errstate(all="ignore"):
                for step in steps:
                    step(buffers)
        except OutOfMemoryError:
            raise
        except MemoryError:
            raise ram.exhausted(f"the working memory of {name}") from None

    return Launch(name, run)


def _steps(spec: Spec, scratch: Scratch) -> Iterator[Step]:
    match spec:
        case Gemm():
            # NumPy would copy a matrix whose rows or columns repeat, so each is multiplied once.
            a, b = spec.a.once(keep=-1), spec.b.once(keep=-2)
            whole = broadcast_shapes((*a.shape[:-1], 1), (*b.shape[:-2], 1, b.shape[-1])) == spec.out.shape
            wide = accumulator(*(view.dtype for view in products.views_of(spec).values()))
            yield partial(_gemm, replace(spec, a=a, b=b), wide, whole)
        case Hadamard() if spec.x.shape[-1] > _CHUNK:
            for part in hadamard.two_passes(spec, _CHUNK, scratch):
                yield from _steps(part, scratch)
        case Hadamard():
            yield partial(_hadamard, spec, accumulator(spec.x.dtype, spec.out.dtype))
        case Reorder():
            yield partial(_reorder, spec)
        case RowOp():
            yield partial(_row_op, spec, accumulator(*(view.dtype for view in views_of(spec).values())))
        case Gather():
            yield partial(_gather, spec)
        case Quantize():
            yield partial(quantized_numpy.quantize, spec)
        case Dequantize():
            yield partial(quantized_numpy.dequantize, spec)
        case QuantizedGemm():
            yield partial(quantized_numpy.product, spec)
        case Elementwise():
            dtypes = [x.dtype for x in (spec.out, *spec.inputs) if isinstance(x, View)]
            yield partial(_elementwise, spec, accumulator(*dtypes))


def bits(view: View, buffers: Sequence[NDArray]) -> NDArray:
    return view.over(buffers[view.slot])


def _load(view: View, buffers: Sequence[NDArray], wide: DType) -> NDArray:
    values = bits(view, buffers)
    if view.dtype is wide:
        return values
    once = values[tuple(slice(None) if step else slice(1) for step in view.strides)]
    return np.broadcast_to(decode(once, view.dtype).astype(wide.storage, copy=False), view.shape)


def _store(target: NDArray, dtype: DType, values: NDArray) -> None:
    target[...] = encode(values, dtype) if dtype is bfloat16 else values


def _gemm(spec: Gemm, wide: DType, whole: bool, buffers: Sequence[NDArray]) -> None:
    out = bits(spec.out, buffers)
    direct = spec.out.dtype is wide and out.flags.c_contiguous
    y = out if direct else np.empty(out.shape, wide.storage)
    a, b = _load(spec.a, buffers, wide), _load(spec.b, buffers, wide)
    if whole:
        np.matmul(a, b, out=y)
    else:
        y[...] = np.matmul(a, b)
    finish(spec, wide, y, buffers, stored=direct)


def finish(spec: Gemm, wide: DType, y: NDArray, buffers: Sequence[NDArray], stored: bool = False) -> None:
    """The epilogue, on the sums in `y`. If `stored`, that is the output itself."""
    if spec.alpha != 1:
        y *= spec.alpha
    if spec.c is not None:
        c = _load(spec.c, buffers, wide)
        y += c if spec.beta == 1 else spec.beta * c
    if spec.activation is not None:
        y[...] = ACTIVATIONS[spec.activation](y)
    if spec.residual is not None:
        y += _load(spec.residual, buffers, wide)
    if not stored:
        _store(bits(spec.out, buffers), spec.out.dtype, y)


def _chunks(shape: Sequence[int]) -> Iterator[tuple[int | slice, ...]]:
    """Indices into the leading axes that cover `shape` in pieces of at most `_CHUNK` elements, or of one row."""
    axis, inner = len(shape) - 2, shape[-1]
    while axis > 0 and inner * shape[axis] <= _CHUNK:
        inner *= shape[axis]
        axis -= 1
    count = max(_CHUNK // inner, 1)
    for outer in np.ndindex(*shape[:axis]):
        for start in range(0, shape[axis], count):
            yield (*outer, slice(start, start + count))


def _hadamard(spec: Hadamard, wide: DType, buffers: Sequence[NDArray]) -> None:
    x, out = bits(spec.x, buffers), bits(spec.out, buffers)
    before, after = (view and _load(view, buffers, wide) for view in (spec.signs_before, spec.signs_after))
    n = x.shape[-1]
    for piece in _chunks(x.shape):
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
        values = source.reshape(n, -1).T.reshape(values.shape)
        _store(out[piece], spec.out.dtype, values if after is None else values * after[piece])


def _reorder(spec: Reorder, buffers: Sequence[NDArray]) -> None:
    positions = hadamard.natural_positions(spec.x.shape[-1], spec.order)
    np.take(bits(spec.x, buffers), positions, axis=-1, out=bits(spec.out, buffers), mode="clip")


def _row_op(spec: RowOp, wide: DType, buffers: Sequence[NDArray]) -> None:
    x, out = bits(spec.x, buffers), bits(spec.out, buffers)
    weight, bias = (view and _load(view, buffers, wide) for view in (spec.weight, spec.bias))
    for piece in _chunks(x.shape):
        values = decode(x[piece], spec.x.dtype).astype(wide.storage, order="C")
        if spec.op == "softmax":
            softmax(values)
        else:
            normalize(values, spec.eps, centre=spec.op == "layer_norm")
        if weight is not None:
            values *= weight[piece]
        if bias is not None:
            values += bias[piece]
        _store(out[piece], spec.out.dtype, values)


def _gather(spec: Gather, buffers: Sequence[NDArray]) -> None:
    table = spec.out if spec.scatter else spec.x
    # Repeated for every id, the table could pass NumPy's limit on an array's size, which is 2 GiB in WebAssembly.
    leading = [n if step else 1 for n, step in zip(table.shape[:-2], table.strides, strict=False)]
    table = table._replace(shape=(*leading, *table.shape[-2:]))
    views = (spec.x, spec.ids, table) if spec.scatter else (table, spec.ids, spec.out)
    x, ids, out = (bits(view, buffers) for view in views)
    rows = (*np.indices(leading, sparse=True), ids[..., 0, 0])
    values = x[..., 0, :] if spec.scatter else x[rows]
    if spec.x.dtype is not spec.out.dtype:
        values = encode(decode(values, spec.x.dtype), spec.out.dtype)
    out[rows if spec.scatter else (..., 0, slice(None))] = values


def _elementwise(spec: Elementwise, wide: DType, buffers: Sequence[NDArray]) -> None:
    out, first = bits(spec.out, buffers), spec.inputs[0]
    if spec.op == "copy" and isinstance(first, View) and first.dtype is spec.out.dtype:
        out[...] = bits(first, buffers)
        return
    inputs = [_load(x, buffers, wide) if isinstance(x, View) else np.array(x, wide.storage) for x in spec.inputs]
    if spec.op == "copy":
        _store(out, spec.out.dtype, inputs[0])
    elif spec.out.dtype is wide:
        getattr(np, spec.op)(*inputs, out=out)
    else:
        _store(out, spec.out.dtype, getattr(np, spec.op)(*inputs))
