"""A `Gemm` spec as kernels: cut to the device's limits, then given to the variant that suits its shape."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...dtypes import float32
from ...plan.products import map_views, views_of
from ...plan.specs import Gemm, Scratch
from .gemm_choice import choose, splits
from .gemm_kernels import kernels
from .kernel import Kernel
from .target import Target, halves

# Mesa's software adapter silently leaves a shader's loops after 65,535 turns.
_MAX_DEPTH = 1 << 17


def gemm(spec: Gemm, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    # The output goes first, so that the partial sums of a cut along K are no larger than they must be.
    oversize = target.oversize([("out", spec.out), *views_of(spec).items()])
    if oversize is None and spec.a.shape[-1] <= _MAX_DEPTH:
        spec, variant = choose(spec, target)
        yield from kernels(spec, variant, splits(spec, variant, target), scratch)
        return
    name, axis = oversize or ("a", spec.a.ndim - 1)
    axis -= spec.out.ndim
    if (name, axis) in (("a", -1), ("b", -2)):
        (a1, b1), (a2, b2) = ((spec.a.narrow(-1, *k), spec.b.narrow(-2, *k)) for k in halves(spec.a.shape[-1]))
        with scratch.borrow(float32, spec.out.shape) as partial:
            yield from gemm(replace(spec, a=a1, b=b1, out=partial, activation=None, residual=None), target, scratch)
            yield from gemm(replace(spec, a=a2, b=b2, c=partial, beta=1.0), target, scratch)
    else:
        for part in halves(spec.out.shape[axis]):
            yield from gemm(_narrow(spec, axis, part), target, scratch)


def _narrow(spec: Gemm, axis: int, part: tuple[int, int]) -> Gemm:
    """The work for a part of the output along `axis`, which counts from the end."""
    whole = {-1: "a", -2: "b"}.get(axis)
    return map_views(spec, lambda name, view: view if name == whole else view.narrow(axis, *part))
