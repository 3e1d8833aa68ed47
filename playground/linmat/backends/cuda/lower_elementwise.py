"""`Elementwise` specs, and a product's leftover epilogue, as kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from ...core.dtypes import DType, accumulator
from ...core.view import View, ceil_div
from ...plan.elementwise import in_stages, in_words
from ...plan.products import epilogue as describe_epilogue
from ...plan.specs import Elementwise, Gemm, Scratch
from ...plan.transposes import as_transpose
from . import expressions
from .kernel import AXES, MAX_ROLES, ROLES, Kernel, Source, peel
from .lower_transpose import transpose

THREADS = 256

# A thread has about this many bytes of loads in flight, which keeps the memory system busy.
_BYTES_IN_FLIGHT = 32
# Below this many runs, a card is kept busier by more threads than by more work for each.
_MANY_RUNS = 1 << 18


def real(views: Sequence[View | None]) -> DType:
    return accumulator(*(view.dtype for view in views if view))


def elementwise(spec: Elementwise, scratch: Scratch, name: str = "elementwise") -> Iterator[Kernel]:
    spec = in_words(spec)
    if tiled := as_transpose(spec):
        yield from transpose(tiled)
        return
    # A number takes a role too.
    for stage in in_stages(spec, MAX_ROLES, scratch, numbers_count=True):
        roles: list[Any] = [*stage.outs, *stage.inputs]
        if dense := _dense(stage, name):
            kernel, done = dense
            yield kernel
            rest = stage.outs[0].shape[0] - done
            if not rest:
                continue
            roles = [x.narrow(0, done, rest) if isinstance(x, View) else x for x in roles]
        for views in peel(roles, AXES):
            cols = views[0].shape[-1]
            runs = math.prod(views[0].shape[:-1]) * ceil_div(cols, 4)
            run_bytes = 4 * sum(x.dtype.itemsize for x in stage.inputs if isinstance(x, View))
            each = 1 if runs < _MANY_RUNS else min(ceil_div(_BYTES_IN_FLIGHT, run_bytes or 8), 4)
            source = Source.of(
                "elementwise.cu",
                max(ROLES, len(roles)),
                REAL=real(stage.views),
                THREADS=THREADS,
                RUNS=each,
                **expressions.of_formula(stage.formula, stage.inputs, stage.outs),
            )
            yield Kernel(name, source, views, ceil_div(runs, THREADS * each), THREADS, {"count": runs})


def _dense(spec: Elementwise, name: str) -> tuple[Kernel, int] | None:
    """For large operands with no gaps: a kernel for all their whole blocks, and how many elements those hold."""
    out = spec.outs[0]
    if out.ndim > 1 or out.shape[0] < 4 * _MANY_RUNS:
        return None
    width = max(16 // max(view.dtype.itemsize for view in spec.views), 4)
    if not all(view.strides[0] == 0 or view.aligns_runs(0, width) for view in spec.views):
        return None
    run_bytes = width * sum(x.dtype.itemsize for x in spec.inputs if isinstance(x, View))
    runs = min(ceil_div(_BYTES_IN_FLIGHT, run_bytes or 16), 4)
    roles = [*spec.outs, *spec.inputs]
    source = Source.of(
        "elementwise_dense.cu",
        max(ROLES, len(roles)),
        REAL=real(spec.views),
        THREADS=THREADS,
        WIDTH=width,
        RUNS=runs,
        **expressions.of_formula(spec.formula, spec.inputs, spec.outs),
    )
    blocks = out.shape[0] // (THREADS * width * runs)
    return Kernel(name, source, roles, blocks, THREADS), blocks * THREADS * width * runs


def epilogue(spec: Gemm, sums: View, scratch: Scratch) -> Iterator[Kernel]:
    """Finishes `spec` from `sums`, which holds a @ b and may be `spec.out` itself."""
    return elementwise(describe_epilogue(spec, sums), scratch, "epilogue")
