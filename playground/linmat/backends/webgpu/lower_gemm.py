"""A `Gemm` spec as kernels: cut to the device's limits, then given to the variant that suits its shape."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...core.dtypes import float32
from ...core.view import ceil_div
from ...plan.products import map_views, views_of
from ...plan.specs import Gemm, Scratch
from .gemm_choice import choose, splits
from .gemm_kernels import cost, kernels, tile_count
from .kernel import Kernel
from .pacing import require_dispatches
from .target import Target, halves

# Mesa's software adapter silently leaves a shader's loops after 65,535 turns. This bounds one thread's time, too.
_MAX_DEPTH = 1 << 17
# A cut along K costs a pass over the output, so shorter depths than this stay whole.
_LEAST_CUT_DEPTH = 256


def gemm(spec: Gemm, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    k, budget = spec.a.shape[-1], target.tuning.submit_work
    # Broadcast operands take no memory, so nothing else bounds the work.
    require_dispatches(max(k // _MAX_DEPTH, 2 * spec.out.size * k // budget))
    # The output goes first, so that the partial sums of a cut along K are no larger than they must be.
    oversize = target.oversize([("out", spec.out), *views_of(spec).items()])
    if oversize is None and k <= _MAX_DEPTH:
        turned, variant = choose(spec, target)
        padded_bytes = 16 * turned.out.size // turned.out.shape[-1] * ceil_div(turned.out.shape[-1], 4)
        stretches = max(min(splits(turned, variant, target), target.binding_bytes // padded_bytes), 1)
        # A dispatch can be cut down to one wave of tiles. Any fewer would idle the GPU, and end no sooner.
        waves = ceil_div(tile_count(variant, turned.out.shape) * stretches, target.tuning.busy)
        if k < _LEAST_CUT_DEPTH or cost(turned, variant, k)[0] // waves <= budget:
            yield from kernels(turned, variant, stretches, scratch)
            return
    name, axis = oversize or ("a", spec.a.ndim - 1)
    axis -= spec.out.ndim
    if (name, axis) in (("a", -1), ("b", -2)):
        if 4 * spec.out.size <= target.binding_bytes:
            yield from _by_depths(spec, target, scratch)
            return
        axis = max(range(-spec.out.ndim, 0), key=spec.out.shape.__getitem__)
    for part in halves(spec.out.shape[axis]):
        yield from gemm(_narrow(spec, axis, part), target, scratch)


def _by_depths(spec: Gemm, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    (a1, b1), (a2, b2) = ((spec.a.narrow(-1, *k), spec.b.narrow(-2, *k)) for k in halves(spec.a.shape[-1]))
    with scratch.borrow(float32, spec.out.shape) as partial:
        yield from gemm(replace(spec, a=a1, b=b1, out=partial, activation=None, residual=None), target, scratch)
        yield from gemm(replace(spec, a=a2, b=b2, c=partial, beta=1.0), target, scratch)


def _narrow(spec: Gemm, axis: int, part: tuple[int, int]) -> Gemm:
    """The work for a part of the output along `axis`, which counts from the end."""
    whole = {-1: "a", -2: "b"}.get(axis)
    return map_views(spec, lambda name, view: view if name == whole else view.narrow(axis, *part))
