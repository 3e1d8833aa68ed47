"""A `Hadamard` spec with a base as one kernel: additions for a small base, and tensor cores for any other."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...core.dtypes import NDArray, accumulator, float32, int32
from ...core.view import ceil_div
from ...plan.bases import Encoded
from ...plan.hadamard import has_columns, in_pieces, mixes_columns, unfused
from ...plan.rounds import MAX_FUSED_ORDER, run_rounds
from ...plan.specs import Hadamard, Scratch, Spec
from . import tuning
from .kernel import AXES, Kernel, Source
from .lower_fwht import dense_operands, is_dense
from .tuning import Mixed, Target, TensorMixed

# A warp's sums hold runs of up to this length. The rest of a longer one becomes a factor of the base.
_MAX_TENSOR_RUN = 128
# Across columns, additions have two passes to beat and not one, so they take larger bases.
_MAX_COLUMNS_ORDER = 44
# A block across columns would like this much of each line of memory, and more until it has a tile of this size.
_LINE_BYTES, _TILE_BYTES = 64, 48 << 10
_LEAST_LINE_BYTES = 16


def fits(spec: Hadamard, target: Target) -> bool:
    if _adds(spec, target):
        return True
    columns = mixes_columns(spec) and _has_columns(spec)
    on_tensor_cores = target.capability >= 80 and (columns or is_dense(spec))
    return on_tensor_cores and _tensor_layout(spec, target).bytes <= target.shared_bytes


def in_steps(spec: Hadamard, target: Target, scratch: Scratch) -> Iterator[Spec]:
    """For what does not `fit`."""
    for piece in in_pieces(spec, tuning.FWHT_PIECE):
        yield from unfused(piece, scratch, lambda step: fits(step, target))


def hadamard(spec: Hadamard, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    yield _by_additions(spec, target) if _adds(spec, target) else _on_tensor_cores(spec, target, scratch)


def _adds(spec: Hadamard, target: Target) -> bool:
    assert spec.base is not None
    n, order = spec.out.shape[-1], spec.base.order
    if order % 4 or isinstance(target.forced, TensorMixed):
        return False
    if _columns(spec, target) > 1:
        return True
    return order <= MAX_FUSED_ORDER and n >= 16 * order and 4 * n <= target.shared_bytes and is_dense(spec)


def _columns(spec: Hadamard, target: Target) -> int:
    """How many a block of fwht_base.cu takes, or 1 if it cannot work across columns."""
    assert spec.base is not None
    if spec.base.order > _MAX_COLUMNS_ORDER or not _has_columns(spec):
        return 1
    n, itemsize = int(spec.out.shape[-1]), spec.x.dtype.itemsize
    covering = 1 << (spec.out.shape[-2] - 1).bit_length()
    wanted = max(_LINE_BYTES // itemsize, 1 << max(_TILE_BYTES // (4 * n), 1).bit_length() - 1)
    columns = min(wanted, covering, 1 << max(target.shared_bytes // (4 * n), 1).bit_length() - 1)
    return columns if columns >= min(max(_LEAST_LINE_BYTES // itemsize, 4), covering) else 1


def _has_columns(spec: Hadamard) -> bool:
    return has_columns(spec) and spec.out.ndim < AXES and accumulator(spec.x.dtype, spec.out.dtype) is float32


def _by_additions(spec: Hadamard, target: Target) -> Kernel:
    assert spec.base is not None
    order, columns = spec.base.order, _columns(spec, target)
    n = spec.out.shape[-1] * columns
    run_bits, column_bits = (n // order).bit_length() - 1, columns.bit_length() - 1
    variant = tuning.mixed(order, spec.x.dtype, target.shared_bytes // (4 * n))
    variant = target.forced if isinstance(target.forced, Mixed) else variant
    defines, views, scalars = dense_operands(spec)
    rows = 1 if column_bits else max(2 * variant.threads >> run_bits, 1)
    while 4 * rows * n > target.shared_bytes and rows > 1:
        rows, variant = rows // 2, variant._replace(threads=variant.threads // 2)
    blocks = ceil_div(spec.out.size, rows * n)
    if column_bits:
        views[:2] = spec.out.insert_axis(0), spec.x.insert_axis(0)
        blocks = math.prod(spec.out.shape[:-2]) * ceil_div(spec.out.shape[-2], columns)
    source = Source.of(
        "fwht_base.cu",
        **defines,
        BASE=",".join(f"{sum(1 << j for j, sign in enumerate(row) if sign < 0)}u" for row in spec.base.matrix),
        ORDER=order,
        RUN_BITS=run_bits,
        COLUMN_BITS=column_bits,
        ROWS=rows,
        ROUNDS=",".join(str(bits) for _, bits in run_rounds(run_bits, column_bits)),
        THREADS=variant.threads,
        BLOCKS=variant.blocks,
        PREFETCH=0 if column_bits else variant.prefetch * target.multiprocessors,
    )
    return Kernel(variant.name, source, views, blocks, variant.threads, scalars, 1, 4 * rows * n)


class _Layout(NamedTuple):
    """Of a block's matrix in fwht_tensor.cu."""

    variant: TensorMixed
    order: int
    run: int
    padding: int
    bytes: int


def _tensor_layout(spec: Hadamard, target: Target) -> _Layout:
    assert spec.base is not None
    n = spec.out.shape[-1]
    run = min(n // spec.base.order, _MAX_TENSOR_RUN)
    order, terms = n // run, 3 if spec.x.dtype.itemsize == 4 else 1
    across_columns = mixes_columns(spec)
    width = (64 if order <= 128 else 32) if across_columns else run
    variant = target.forced if isinstance(target.forced, TensorMixed) else tuning.tensor_mixed(order, width)
    run = variant.columns if across_columns else run
    padding = ceil_div(_MAX_TENSOR_RUN, run) % 8
    strip_bytes = 16 * terms * (32 * ceil_div(order, 16) + padding)
    if variant is not target.forced and 2 * (variant.columns // 16) * strip_bytes > target.shared_bytes:
        variant = tuning.tensor_mixed(order, width, alone=True)
    if variant.columns // 16 * strip_bytes > target.shared_bytes and run <= 16:
        variant = variant._replace(across=1, columns=16)
    return _Layout(variant, order, run, padding, variant.columns // 16 * strip_bytes)


def fragments(base: NDArray, order: int, down: int) -> NDArray:
    """kron(base, Sylvester) of this order as the first operands of mma.m16n8k16, with a bit set for each -1.

    There is a word for each 16 rows, each four steps of 16 in depth, and each lane. Shifted left by 4·step + register,
    it has the signs of that register's two halves in their places.
    """
    while len(base) < order:
        base = np.kron(base, np.array([[1, 1], [1, -1]], np.int8))
    negative = np.pad(base < 0, ((0, -order % (16 * down)), (0, -order % 64)))
    # Rows: square, register's low bit, lane / 4. Depths: word, step, register's high bit, lane % 4, half.
    bits = negative.reshape(-1, 2, 8, negative.shape[1] // 64, 4, 2, 4, 2).transpose(0, 3, 2, 6, 7, 4, 5, 1)
    halves = np.packbits(bits.reshape(-1, 16)).view(">u2")
    return halves.astype("<u2").view("<i4")


def _on_tensor_cores(spec: Hadamard, target: Target, scratch: Scratch) -> Kernel:
    assert spec.base is not None
    variant, order, run, padding, shared = _tensor_layout(spec, target)
    rows, threads = variant.columns // run, 32 * variant.warps
    defines, views, scalars = dense_operands(spec)
    blocks, across_columns = ceil_div(spec.out.size, rows * order * run), mixes_columns(spec)
    if across_columns:
        views[:2] = spec.out.insert_axis(0), spec.x.insert_axis(0)
        blocks = math.prod(spec.out.shape[:-2]) * ceil_div(spec.out.shape[-2], run)
    views[2] = scratch.constant(Encoded(spec.base, fragments, (order, variant.down)), int32)
    # As many blocks as shared memory holds, while a thread has room for its sums and 40 registers more.
    resident = min(
        target.shared_bytes // (shared + 1024), (1 << 16) // (threads * (8 * variant.down * variant.across + 40))
    )
    source = Source.of(
        "fwht_tensor.cu",
        **defines,
        ORDER=order,
        RUN_BITS=run.bit_length() - 1,
        ROWS=rows,
        DOWN=variant.down,
        ACROSS=variant.across,
        PADDING=padding,
        THREADS=threads,
        BLOCKS=max(min(resident, 1024 // threads), 1),
        BASE_ALONE=int(across_columns),
        PREFETCH=0 if across_columns else max(variant.prefetch, resident // 2) * target.multiprocessors,
    )
    return Kernel(variant.name, source, views, blocks, threads, scalars, 1, shared)
