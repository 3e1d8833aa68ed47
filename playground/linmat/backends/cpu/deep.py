"""Products with a very long K. One running sum would lose digits, so pieces are summed apart and meet in float64."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence

import numpy as np

from ...core.dtypes import DType, accumulator, float64
from ...core.view import View
from ...plan import products
from ...plan.specs import Gemm, Scratch
from ...plan.symbols import pinned
from ..protocol import Launch, run_steps
from . import kernels
from .blocks import Buffers, bits, numpy_launch

# The pieces of one launch share this many sums, unless one piece alone has more.
_SUMS = 1 << 20


def piece_length(spec: Gemm, compiled: bool) -> int | None:
    """None where K is short enough for one go. Pyodide's NumPy has no BLAS, and adds term by term."""
    depth = spec.a.shape[-1]
    if not compiled and sys.platform == "emscripten":
        return 512 if depth > 2048 else None
    if depth <= 1 << 16:
        return None
    # Kernels for thin products may also add term by term. The others sum in blocks, and are slowed by short pieces.
    return 1024 if min(spec.out.shape[-2:]) <= 8 else 4096


def in_pieces(spec: Gemm, piece: int, scratch: Scratch, prepare: Callable[[Gemm, Scratch], list[Launch]]) -> Launch:
    """The cuts depend on the shapes alone, so the result does not depend on the number of threads."""
    spec = pinned(spec)
    wide = accumulator(*(view.dtype for view in products.views_of(spec).values()))
    whole, rest = divmod(spec.a.shape[-1], piece)
    most = max(min(whole, _SUMS // spec.out.size), 1)
    cuts = [(first * piece, min(most, whole - first), piece) for first in range(0, whole, most)]
    cuts += [(whole * piece, 1, rest)] if rest else []
    parts = []
    with scratch.borrow(wide, (most, *spec.out.shape)) as room, scratch.borrow(float64, spec.out.shape) as totals:
        for start, count, length in cuts:
            a, b = (_stacked(view, start, count, length) for view in (spec.a, spec.b.swap_last()))
            sums = room.narrow(0, 0, count)
            parts.append((prepare(products.simplify(Gemm(a, b.swap_last(), sums)), scratch), sums))
    return numpy_launch(f"{parts[0][0][0].kernel}/pieces", _add_up, spec, wide, totals, tuple(parts))


def _add_up(
    spec: Gemm, wide: DType, totals: View, parts: Sequence[tuple[list[Launch], View]], buffers: Buffers
) -> None:
    y = bits(totals, buffers)
    y[...] = 0
    for launches, sums in parts:
        run_steps((launch, buffers) for launch in launches)
        y += bits(sums, buffers).sum(0, np.float64)
    kernels.finish(spec, wide, y, buffers)


def _stacked(view: View, start: int, count: int, length: int) -> View:
    """`count` pieces of the last axis, along a new first axis."""
    pieces = view.narrow(-1, start, count * length).split_last(length)
    return pieces.permute([-2, *range(view.ndim - 1), -1])
