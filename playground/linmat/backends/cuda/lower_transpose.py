"""A transposed copy as kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ...plan.transposes import Transpose
from .expressions import type_name
from .kernel import AXES, Kernel, Source, peel

_THREADS = 256
_BLOCKS = 6


def transpose(work: Transpose) -> Iterator[Kernel]:
    for out, x in peel([work.out, work.x], AXES):
        source = Source.of(
            "transpose.cu",
            X_TYPE=type_name(x.dtype),
            OUT_TYPE=type_name(out.dtype),
            X_WIDTH=4 if x.has_runs(-2, 4) else 1,
            OUT_WIDTH=4 if out.has_runs(-1, 4) else 1,
            ROWS=work.tile[0],
            COLS=work.tile[1],
            THREADS=_THREADS,
            BLOCKS=_BLOCKS if x.dtype.itemsize < 8 else _BLOCKS // 2,
        )
        blocks = math.prod(out.shape[:-2]) * work.tiles_down * work.tiles_across
        yield Kernel("transpose", source, [out, x], blocks, _THREADS)
