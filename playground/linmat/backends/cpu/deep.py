"""Products with a very long K. One running sum would lose digits, so pieces are summed apart and meet in float64."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence

import numpy as np

from ...dtypes import NDArray, accumulator, float64
from ...plan import products
from ...plan.specs import Gemm, Scratch
from ...plan.view import View
from ..protocol import Launch
from . import kernels

# The pieces of one launch share this many sums, unless one piece alone has more.
_SUMS = 1 << 20


def piece_length(spec: Gemm, compiled: bool) -> int | None:
    """None where K is short enough for one go. Pyodide's NumPy has no BLAS, and adds term by term."""
    longest, piece = (1 << 16, 4096) if compiled or sys.platform != "emscripten" else (2048, 512)
    return piece if spec.a.shape[-1] > longest else None


def in_pieces(spec: Gemm, piece: int, scratch: Scratch, prepare: Callable[[Gemm, Scratch], Launch]) -> Launch:
    """The cuts depend on the shapes alone, so the result does not depend on the number of threads."""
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

    def add_up(buffers: Sequence[NDArray]) -> None:
        y = kernels.bits(totals, buffers)
        y[...] = 0
        for launch, sums in parts:
            launch.run(buffers)
            y += kernels.bits(sums, buffers).sum(0, np.float64)
        kernels.finish(spec, wide, y, buffers)

    return kernels.launch_of(f"{parts[0][0].kernel}/pieces", [add_up])


def _stacked(view: View, start: int, count: int, length: int) -> View:
    """`count` pieces of the last axis, along a new first axis."""
    pieces = view.narrow(-1, start, count * length).split_last(length)
    return pieces.permute([-2, *range(view.ndim - 1), -1])
