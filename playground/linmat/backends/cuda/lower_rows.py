"""`RowOp` specs as kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ...plan import symbols
from ...plan.specs import ROW_OPS, RowOp
from .kernel import AXES, Kernel, Source, peel
from .lower_elementwise import real

# Up to this length, one warp does a row.
_SHORT_ROW = 256


def rows(spec: RowOp) -> Iterator[Kernel]:
    roles = [spec.out, spec.x, spec.weight, spec.bias]
    threads = 32 if spec.x.shape[-1] <= _SHORT_ROW else 256
    source = Source.of("rows.cu", REAL=real(roles), THREADS=threads)
    scalars = {"code": ROW_OPS.index(spec.op), "alpha": symbols.apply(math.sqrt, spec.eps)}
    for views in peel(roles, AXES):
        yield Kernel(spec.op, source, views, math.prod(spec.x.shape[-AXES:-1]), threads, scalars)
