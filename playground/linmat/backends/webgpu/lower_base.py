"""A `Hadamard` spec with a small base as one kernel."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from ...core.view import ceil_div
from ...plan.hadamard import views_of, with_views
from ...plan.rounds import MAX_FUSED_ORDER, run_rounds
from ...plan.specs import Hadamard
from . import splitting
from .kernel import Kernel
from .target import Target


def fits(spec: Hadamard, target: Target) -> bool:
    assert spec.base is not None
    n, order = spec.out.shape[-1], spec.base.order
    return (
        2 <= order <= MAX_FUSED_ORDER
        and 16 <= n // order <= 1024
        and spec.out.strides[-1] == 1
        and all(8 * n * abs(view.strides[-1]) <= target.binding_bytes for view in views_of(spec).values())
    )


def hadamard(spec: Hadamard, target: Target) -> Iterator[Kernel]:
    views = views_of(spec)
    for part in splitting.parts(views, splitting.leading(views), target):
        yield _kernel(with_views(spec, part.views), target)


def _kernel(spec: Hadamard, target: Target) -> Kernel:
    assert spec.base is not None
    views = views_of(spec)
    order, rows = spec.base.order, math.prod(spec.out.shape[:-1])
    run = spec.out.shape[-1] // order
    threads, bits = max(run // 4, target.tuning.base_threads), run_rounds(run.bit_length() - 1)
    chunks = ceil_div(order, min(target.limits.workgroup_bytes, target.tuning.base_bytes) // (16 * threads))
    if spec.x == spec.out:
        del views["x"]
    constants = {
        "BASE": spec.base.matrix.tolist(),
        "ORDER": order,
        "RUN_BITS": run.bit_length() - 1,
        "THREADS": threads,
        "CHUNK": ceil_div(order, chunks),
        "ROUNDS": list(zip(itertools.accumulate(bits, initial=0), bits, strict=False)),
        "SOURCE": "x" if "x" in views else "out",
    }
    vectors = [name for name, view in views.items() if view.has_runs(-1, 4)]
    params, groups = {"rows": rows, "scale": spec.scale}, ceil_div(rows, 4 * threads // run)
    return Kernel("fwht_base", "fwht_base.wgsl", constants, views, ["point"], vectors, params, groups)
