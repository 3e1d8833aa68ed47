"""`Elementwise`, `Reorder` and `Gather` specs, and a product's leftover epilogue, as kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from ...core.dtypes import DType, accumulator
from ...core.view import View, ceil_div, in_memory_order
from ...plan.specs import Elementwise, Gather, Gemm, Reorder
from .kernel import AXES, CODES, Kernel, Source, peel

THREADS = 256


def real(views: Sequence[View | None]) -> DType:
    return accumulator(*(view.dtype for view in views if view))


def elementwise(spec: Elementwise) -> Iterator[Kernel]:
    views = [x if isinstance(x, View) else None for x in spec.inputs]
    constants = {name: x for name, x in zip(("alpha", "beta"), spec.inputs, strict=False) if not isinstance(x, View)}
    return _kernels("elementwise", [spec.out, *views], {"code": CODES.index(spec.op), **constants})


def epilogue(spec: Gemm, sums: View) -> Iterator[Kernel]:
    """Finishes `spec` from `sums`, which holds a @ b and may be `spec.out` itself."""
    roles = [spec.out, sums, None, spec.c, spec.residual]
    merged = iter(in_memory_order([view for view in roles if view]))
    scalars = {"code": CODES.index(spec.activation), "alpha": spec.alpha, "beta": spec.beta if spec.c else 1.0}
    return _kernels("epilogue", [view and next(merged) for view in roles], scalars)


def _kernels(name: str, roles: Sequence[View | None], scalars: dict[str, float]) -> Iterator[Kernel]:
    source = Source.of("elementwise.cu", REAL=real(roles), THREADS=THREADS)
    for views in peel([view and (view.insert_axis(0) if view.ndim == 1 else view) for view in roles], AXES):
        assert views[0] is not None
        cols = views[0].shape[-1]
        runs = views[0].size // cols * ceil_div(cols, 4)
        yield Kernel(name, source, views, ceil_div(runs, THREADS), THREADS, {"count": runs, **scalars})


def reorder(spec: Reorder) -> Iterator[Kernel]:
    source = Source.of("reorder.cu", REAL=spec.x.dtype, THREADS=THREADS)
    scalars = {"count": spec.x.size, "code": int(spec.order == "sequency")}
    yield Kernel("reorder", source, [spec.out, spec.x], ceil_div(spec.x.size, THREADS), THREADS, scalars)


def gather(spec: Gather) -> Iterator[Kernel]:
    source = Source.of("gather.cu", REAL=real([spec.x, spec.out]), THREADS=THREADS)
    table, picked = (spec.out, spec.x) if spec.scatter else (spec.x, spec.out)
    scalars = {"count": math.prod(picked.shape[-AXES:]), "depth": table.shape[-2]}
    for views in peel([spec.out, spec.x, spec.ids], AXES):
        yield Kernel("gather", source, views, ceil_div(scalars["count"], THREADS), THREADS, scalars)
