"""A `Gemm` spec as kernels: cut to the device's limits, then given to the variant that suits its shape."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ...core.dtypes import float32
from ...core.view import ceil_div
from ...plan.products import views_of
from ...plan.specs import Gemm, Scratch
from . import splitting
from .gemm_choice import choose, splits
from .gemm_kernels import cost, kernels, tile_count
from .kernel import Kernel
from .target import Target

# Mesa's software adapter silently leaves a shader's loops after 65,535 turns. This bounds one thread's time, too.
_MAX_DEPTH = 1 << 17
# A cut along K costs a pass over the output, so shorter depths than this stay whole.
_LEAST_CUT_DEPTH = 256


def gemm(spec: Gemm, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    k = spec.a.shape[-1]
    # Broadcast operands take no memory, so nothing else bounds the work.
    splitting.require_dispatches(k // _MAX_DEPTH)
    if 2 * spec.out.size * k > target.tuning.submit_work:
        splitting.require_dispatches(2 * spec.out.size * k // target.tuning.submit_work)
    # The output goes first, so that the partial sums of a cut along K are no larger than they must be.
    for views, _, too_wide in splitting.parts({"out": spec.out, **views_of(spec)}, _cuts(spec), target):
        part = _with_views(spec, views)
        whole = None if too_wide or k > _MAX_DEPTH else _in_one_go(part, target, scratch)
        yield from whole or _by_depths(part, target, scratch)


def _cuts(spec: Gemm) -> list[splitting.Cut]:
    """One for each axis of the output."""
    views = views_of(spec)
    rows, cols = ({name: axis for name in views if name != other} for axis, other in ((-2, "b"), (-1, "a")))
    return [*splitting.along(views, range(spec.out.ndim - 2)), rows, cols]


def _with_views(spec: Gemm, views: Mapping[str, Any]) -> Gemm:
    return replace(spec, **views)


def _in_one_go(spec: Gemm, target: Target, scratch: Scratch) -> Iterator[Kernel] | None:
    """None if even one wave of tiles would take too long. Any fewer would idle the GPU, and end no sooner."""
    k = spec.a.shape[-1]
    turned, variant = choose(spec, target)
    stretches = splits(turned, variant, target)
    if stretches > 1:
        padded_bytes = 16 * math.prod(turned.out.shape[:-1]) * ceil_div(turned.out.shape[-1], 4)
        stretches = max(min(stretches, target.binding_bytes // padded_bytes), 1)
    if k >= _LEAST_CUT_DEPTH and (work := cost(turned, variant, k)[0]) > target.tuning.submit_work:
        waves = ceil_div(tile_count(variant, turned.out.shape) * stretches, target.tuning.busy)
        if work // waves > target.tuning.submit_work:
            return None
    return kernels(turned, variant, stretches, scratch)


def _by_depths(spec: Gemm, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    if 4 * spec.out.size > target.binding_bytes:
        longest = max(range(spec.out.ndim), key=spec.out.shape.__getitem__)
        for views in splitting.halves(views_of(spec), _cuts(spec)[longest]):
            yield from gemm(_with_views(spec, views), target, scratch)
        return
    first, second = (_with_views(spec, views) for views in splitting.halves(views_of(spec), {"a": -1, "b": -2}))
    with scratch.borrow(float32, spec.out.shape) as partial:
        yield from gemm(replace(first, out=partial, activation=None, residual=None), target, scratch)
        yield from gemm(replace(second, c=partial, beta=1.0), target, scratch)
