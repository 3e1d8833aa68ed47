"""A `Hadamard` spec with a small base as one kernel."""

from __future__ import annotations

from collections.abc import Iterator

from ...core.view import ceil_div
from ...plan.rounds import MAX_FUSED_ORDER, run_rounds
from ...plan.specs import Hadamard
from . import tuning
from .kernel import Kernel, Source
from .lower_fwht import dense_operands, is_dense
from .tuning import Mixed, Target


def fits(spec: Hadamard, target: Target) -> bool:
    assert spec.base is not None
    n, order = spec.out.shape[-1], spec.base.order
    return (
        order % 4 == 0
        and order <= MAX_FUSED_ORDER
        and n >= 16 * order
        and 4 * n <= target.shared_bytes
        and is_dense(spec)
    )


def hadamard(spec: Hadamard, target: Target) -> Iterator[Kernel]:
    assert spec.base is not None
    n, order = spec.out.shape[-1], spec.base.order
    run = n // order
    variant = target.forced if isinstance(target.forced, Mixed) else tuning.mixed(order, spec.x.dtype)
    rows = max(2 * variant.threads // run, 1)
    defines, views, scalars = dense_operands(spec)
    source = Source.of(
        "fwht_base.cu",
        **defines,
        BASE=",".join(f"{sum(1 << j for j, sign in enumerate(row) if sign < 0)}u" for row in spec.base.matrix),
        ORDER=order,
        RUN_BITS=run.bit_length() - 1,
        ROWS=rows,
        ROUNDS=",".join(map(str, run_rounds(run.bit_length() - 1))),
        THREADS=variant.threads,
        BLOCKS=variant.blocks,
        PREFETCH=variant.prefetch * target.multiprocessors,
    )
    yield Kernel(
        variant.name, source, views, ceil_div(spec.out.size, rows * n), variant.threads, scalars, 1, 4 * rows * n
    )
