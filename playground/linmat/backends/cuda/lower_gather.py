"""`Gather` specs as kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ...core.view import ceil_div
from ...plan.specs import Gather
from .expressions import type_name
from .kernel import AXES, Kernel, Source, peel
from .lower_elementwise import THREADS


def gather(spec: Gather) -> Iterator[Kernel]:
    table, picked = (spec.out, spec.x) if spec.scatter else (spec.x, spec.out)
    types = {"X_TYPE": type_name(spec.x.dtype), "OUT_TYPE": type_name(spec.out.dtype)}
    source = Source.of("gather.cu", THREADS=THREADS, SCATTER=int(spec.scatter), WRAPS=int(spec.wraps), **types)
    scalars = {"depth": table.shape[-2]}
    if spec.claims is not None:
        count = spec.ids.bounds()[1]
        ids, rows = spec.ids._replace(shape=(count,), strides=(1,)), spec.claims
        for code in range(2):
            claim = Source.of("claim.cu", THREADS=THREADS, WRAPS=int(spec.wraps))
            yield Kernel("claim", claim, [rows, ids], ceil_div(count, THREADS), THREADS, {"count": count, "code": code})
    for out, x, ids in peel([spec.out, spec.x, spec.ids], AXES):
        runs = math.prod(picked.shape[-AXES:-1]) * ceil_div(picked.shape[-1], 4)
        views = [out, x, ids, spec.faults, spec.claims]
        yield Kernel("gather", source, views, ceil_div(runs, THREADS), THREADS, {"count": runs, **scalars})
