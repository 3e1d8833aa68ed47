"""`Reduce`, `Scan` and `TopK` specs, in NumPy. They work through blocks, so no temporary is as large as the input."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...core.dtypes import DType, NDArray, float64, int32
from ...core.scalars import scalar
from ...plan import scans
from ...plan.reductions import computed_in
from ...plan.specs import Reduce, Scan, Scratch, TopK
from ..protocol import Launch
from .blocks import BLOCK, Buffers, any_blocks, bits, numpy_launch, store, whole_rows, widened

# A reduction makes few temporaries, so its blocks can be larger.
_REDUCED_AT_ONCE = 4 * BLOCK
# This many terms may be added one after another, as in the leaves of NumPy's own pairwise sum.
_IN_SEQUENCE = 16
# NumPy's inner loop should be this long, or its overhead shows.
_LONG_LOOP = 256
# The stretch of a scan that has no wider type to add in, or whose rows lie across the cache lines.
_SHORT_STRETCH = 64


def launches(spec: Reduce | Scan | TopK, scratch: Scratch) -> Iterator[Launch]:
    if isinstance(spec, Reduce):
        yield numpy_launch("numpy_reduce", _reduce, spec)
    elif isinstance(spec, TopK):
        yield numpy_launch("numpy_top_k", _top_k, spec)
    elif spec.carry is None and spec.x.shape[-1] > (stretch := _stretch(spec)):
        for part in scans.in_stretches(spec, stretch, scratch):
            yield from launches(part, scratch)
    else:
        yield numpy_launch("numpy_scan", _scan, spec)


def _numbers(x: NDArray, dtype: DType, held: DType) -> NDArray:
    """Storage bits of `dtype` as `held`."""
    return widened(x, dtype, held if held.is_float else computed_in(dtype)).astype(held.storage, copy=False)


def _reduce(spec: Reduce, buffers: Buffers) -> None:
    out = bits(spec.out, buffers)
    operands = [bits(view, buffers) for view in (spec.x, spec.pivot, spec.centre) if view]
    for block in [...] if out.size <= BLOCK else any_blocks(out.shape[:-1]):
        result = _by_halves(spec, [operand[block] for operand in operands])[-1]
        if spec.divisor != 1:
            result = np.divide(result, spec.divisor, dtype=np.float64)
        store(out[block], spec.out.dtype, np.sqrt(result) if spec.root else result)


def _by_halves(spec: Reduce, operands: list[NDArray]) -> list[NDArray]:
    """The result of each row, and its index if that is sought."""
    x = operands[0]
    if x.size <= _REDUCED_AT_ONCE or _needs_no_temporary(spec, x):
        return _at_once(spec, _terms(spec, *operands))
    axis = max(range(x.ndim), key=lambda axis: abs(x.strides[axis]) if x.shape[axis] > 1 else -1)
    middle, before = x.shape[axis] // 2, (slice(None),) * axis
    first, second = (
        _by_halves(spec, [operand[(*before, half)] if operand.shape[axis] > 1 else operand for operand in operands])
        for half in (slice(middle), slice(middle, None))
    )
    if axis < x.ndim - 1:
        return [np.concatenate(halves, axis) for halves in zip(first, second, strict=True)]
    best = scalar(spec.function).numpy(first[0], second[0])
    if not spec.finds_index:
        return [best]
    return [best, np.where((best == first[0]) | np.isnan(first[0]), first[1], second[1] + middle)]


def _needs_no_temporary(spec: Reduce, x: NDArray) -> bool:
    if spec.x.dtype is not spec.dtype or spec.pivot:
        return False
    if _rows_are_innermost(x):
        return x.shape[-1] > _IN_SEQUENCE and (x.flags.c_contiguous or not spec.finds_index)
    rounds = spec.function == "add" and spec.dtype.is_float
    return x.shape[-2] >= _LONG_LOOP and not (rounds or spec.finds_index)


def _rows_are_innermost(x: NDArray) -> bool:
    """NumPy adds pairwise only along the axis that it walks fastest."""
    others = (abs(step) for n, step in zip(x.shape[:-1], x.strides, strict=False) if n > 1)
    return x.strides[-1] == x.itemsize and all(step > x.itemsize for step in others)


def _terms(spec: Reduce, x: NDArray, pivot: NDArray | None = None, centre: NDArray | None = None) -> NDArray:
    if pivot is None:
        return _numbers(x, spec.x.dtype, spec.dtype)
    # float32 would round large integers before they are subtracted.
    exact = float64 if spec.x.dtype is int32 else spec.dtype
    distances = _numbers(x, spec.x.dtype, exact) - _numbers(pivot, spec.x.dtype, exact)
    if centre is not None:
        distances -= centre
        distances *= distances
    return distances.astype(spec.dtype.storage, copy=False)


def _at_once(spec: Reduce, terms: NDArray) -> list[NDArray]:
    function = scalar(spec.function).numpy
    if not spec.finds_index:
        return [_combined(function, terms)]
    if _rows_are_innermost(terms) or terms.size < _LONG_LOOP * _IN_SEQUENCE:
        index = (terms.argmax if spec.function == "maximum" else terms.argmin)(-1, keepdims=True)
        return [np.take_along_axis(terms, index, -1), index]
    # NumPy's argmax would transpose the terms. The first match is the one with the most terms from it to the end.
    best, length = _combined(function, terms), terms.shape[-1]
    matches = (terms == best) | np.isnan(terms)
    return [best, length - _combined(np.maximum, matches * np.arange(length, 0, -1, dtype=np.int32))]


def _combined(function: Any, terms: NDArray) -> NDArray:
    if not _rows_are_innermost(terms):
        while terms.shape[-1] > _IN_SEQUENCE:
            terms = _folded(function, terms)
    elif terms.shape[-1] <= _IN_SEQUENCE and terms.size >= _LONG_LOOP * terms.shape[-1]:
        return np.expand_dims(functools.reduce(function, np.moveaxis(terms, -1, 0)), -1)
    result: NDArray = function.reduce(terms, -1, terms.dtype, keepdims=True)
    return result


def _folded(function: Any, terms: NDArray) -> NDArray:
    """The second half of each row combined with the first."""
    half, odd = divmod(terms.shape[-1], 2)
    folded: NDArray = function(terms[..., :half], terms[..., half : 2 * half])
    if odd:
        folded[..., -1] = function(folded[..., -1], terms[..., -1])
    return folded


def _stretch(spec: Scan) -> int:
    across = spec.x.shape[-2] > 1 and abs(spec.x.strides[-2]) < abs(spec.x.strides[-1])
    return _SHORT_STRETCH if across or spec.dtype is float64 else BLOCK


def _scan(spec: Scan, buffers: Buffers) -> None:
    x, out = bits(spec.x, buffers), bits(spec.out, buffers)
    carry = spec.carry and bits(spec.carry, buffers)
    wide = np.float64 if spec.dtype.is_float else np.int32
    for block in whole_rows(x.shape):
        sums: NDArray = _numbers(x[block], spec.x.dtype, spec.dtype).astype(wide)
        if spec.exclusive:
            sums[..., 1:] = sums[..., :-1]
            sums[..., 0] = 0
        np.add.accumulate(sums, -1, sums.dtype, sums)
        if carry is not None:
            sums += carry[block]
        store(out[block], spec.out.dtype, sums)


def _top_k(spec: TopK, buffers: Buffers) -> None:
    x, out, indices = (bits(view, buffers) for view in (spec.x, spec.out, spec.indices))
    for block in whole_rows(x.shape):
        rows = x[block].reshape(-1, x.shape[-1])
        chosen = _first(_falling(rows, spec.x.dtype), out.shape[-1])
        out[block] = np.take_along_axis(rows, chosen, -1).reshape(out[block].shape)
        indices[block] = chosen.reshape(out[block].shape)


def _falling(x: NDArray, dtype: DType) -> NDArray:
    """Integers that are least for NaN, and then fall as the elements rise."""
    if not dtype.is_float:
        return ~x.astype(np.int32)
    numbers = widened(x, dtype, computed_in(dtype))
    # Adding zero makes the two zeros one.
    signed = (numbers + 0).view(f"i{numbers.itemsize}")
    limits = np.iinfo(signed.dtype)
    keys: NDArray = ~(signed ^ ((signed >> (limits.bits - 1)) & limits.max))
    keys[np.isnan(numbers)] = limits.min
    return keys


def _first(keys: NDArray, k: int) -> NDArray:
    """The first k columns of a stable argsort of a matrix."""
    if 2 * k > keys.shape[-1]:
        return np.argsort(keys, kind="stable")[:, :k]
    last = np.partition(keys, k - 1)[:, k - 1 : k]
    chosen = keys <= last
    if np.count_nonzero(chosen) > k * len(keys):
        tied = keys == last
        room = k - np.count_nonzero(keys < last, axis=-1, keepdims=True)
        chosen &= ~tied | (tied.cumsum(-1) <= room)
    columns = np.flatnonzero(chosen).reshape(-1, k) % keys.shape[-1]
    return np.take_along_axis(columns, np.argsort(np.take_along_axis(keys, columns, -1), kind="stable"), -1)
