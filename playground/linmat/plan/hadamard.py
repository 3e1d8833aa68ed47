"""Plans for `fwht` and `ifwht`, and the factoring of a long transform into passes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..core.dtypes import NDArray, accumulator
from ..core.errors import ShapeError
from ..core.promotion import Operand, Role, Signature
from ..core.view import Shape, View, in_memory_order, normalize_axis
from . import bases, products
from .bases import Base, is_power_of_two
from .elementwise import apply, copy
from .specs import Gemm, Hadamard, Reorder, Scratch, Spec


class Transform(NamedTuple):
    """`fwht` or `ifwht`, by `name`."""

    name: str
    axis: int
    norm: str
    scale: float | None
    order: str
    block: int | None
    base: Base | None
    """The caller's own matrix, if they gave one."""

    @property
    def signature(self) -> Signature:
        return Signature((Operand("x", in_place=True), Operand("signs", Role.MASK)))

    def result_shape(self, shapes: Sequence[Any]) -> Shape:
        x: Shape = shapes[0]
        length = x[normalize_axis(self.name, self.axis, x)]
        if problem := self._problem(length, shapes[1]):
            raise ShapeError(f"{self.name}: axis {self.axis} of shape {x} has length {length}{problem}.")
        return x

    def _problem(self, length: int, signs: Shape | None) -> str | None:
        """How the sentence about a length that does not work goes on."""
        if length == 0:
            return ", and no Hadamard matrix is empty"
        n = self.block or int(length)
        if length % n:
            return f", which block={n} does not divide{_largest_block(length)}"
        blocks = f" in blocks of {n}" if self.block else ""
        if self.base is not None and (n % self.base.order or not is_power_of_two(n // self.base.order)):
            return f"{blocks}, which is not a power of two times the base's order, {self.base.order}"
        if self.base is None and bases.base_order(n) is None:
            return f"{blocks}, for which linmat has no Hadamard matrix{_largest_block(length)}"
        if self.order != "natural" and (self.base is not None or not is_power_of_two(n)):
            return f'{blocks}, but order="{self.order}" is only for powers of two, with no base'
        return None if signs in (None, (length,)) else f"{blocks}, but signs has shape {signs}"

    def specs(self, operands: Sequence[Any], out: View, scratch: Scratch) -> Iterator[Spec]:
        x, out = operands[0].move_last(self.axis), out.move_last(self.axis)
        n = int(self.block or x.shape[-1])
        signs = operands[1] and operands[1].broadcast(x.shape).split_last(n)
        x, out = x.split_last(n), out.split_last(n)
        # Sylvester's H is symmetric in all three orders, so the inverse only has to transpose a base.
        inverse, base = self.name == "ifwht", self.base
        before, after = (None, signs) if inverse else (signs, None)
        if base is None and not is_power_of_two(n):
            base = bases.generate(bases.base_order(n) or 0)
        if self.order == "natural" or n <= 2:
            yield simplify(
                Hadamard(x, out, self._factor(n), before, after, base.transposed() if base and inverse else base)
            )
            return
        wide = accumulator(x.dtype, out.dtype)
        direct = out.is_dense and out.dtype is wide and after is None
        with (
            scratch.borrow(wide, x.shape) as natural,
            nullcontext(out) if direct else scratch.borrow(wide, x.shape) as ordered,
        ):
            yield simplify(Hadamard(x, natural, self._factor(n), before))
            source, target = (v._replace(shape=(x.size // n, n), strides=(n, 1)) for v in (natural, ordered))
            yield Reorder(source, target, self.order)
            if not direct:
                yield copy(ordered, out) if after is None else apply("multiply", [ordered, after], out)

    def _factor(self, n: int) -> float:
        inverse = self.name == "ifwht"
        if self.scale is not None:
            return 1 / (self.scale * n) if inverse else self.scale
        if self.norm == "ortho":
            return 1 / math.sqrt(n)
        return 1 / n if inverse == (self.norm == "backward") else 1.0


def _largest_block(length: int) -> str:
    return f"; block={bases.largest_block(int(length))} is the largest that works"


def views_of(spec: Hadamard) -> dict[str, View]:
    """The views that are present, by field name."""
    views = {"out": spec.out, "x": spec.x, "signs_before": spec.signs_before, "signs_after": spec.signs_after}
    return {name: view for name, view in views.items() if view is not None}


def map_views(spec: Hadamard, change: Callable[[View], View]) -> Hadamard:
    changed: dict[str, Any] = {name: change(view) for name, view in views_of(spec).items()}
    return replace(spec, **changed)


def with_views(spec: Hadamard, views: Mapping[str, Any]) -> Hadamard:
    """The same transform of a part of its rows."""
    return simplify(replace(spec, **views))


def simplify(spec: Hadamard) -> Hadamard:
    """The same work in as few leading axes as the strides allow, in the output's memory order."""
    views = views_of(spec)
    merged: dict[str, Any] = dict(zip(views, in_memory_order(list(views.values()), keep=1), strict=True))
    return replace(spec, **merged)


def two_passes(spec: Hadamard, run: int, scratch: Scratch) -> Iterator[Hadamard]:
    """Sylvester(n) = Sylvester(n / run) ⊗ Sylvester(run): first within each run, then across the runs."""
    wide = accumulator(spec.x.dtype, spec.out.dtype)
    # Partial sums must not be rounded to a half type.
    with nullcontext(spec.out) if spec.out.dtype is wide else scratch.borrow_like(wide, spec.out) as middle:
        within = Hadamard(spec.x, middle, signs_before=spec.signs_before)
        across = Hadamard(middle, spec.out, spec.scale, signs_after=spec.signs_after)
        yield simplify(map_views(within, lambda view: view.split_last(run)))
        yield simplify(map_views(across, lambda view: view.split_last(run).swap_last()))


def unfused(spec: Hadamard, scratch: Scratch) -> Iterator[Spec]:
    """A transform with a base as two steps: a power-of-two one within each run, and a product across the runs."""
    assert spec.base is not None and not (spec.signs_before and spec.signs_after)
    wide = accumulator(spec.x.dtype, spec.out.dtype)
    matrix = scratch.constant(spec.base, wide)
    runs = map_views(spec, lambda view: view.split_last(view.shape[-1] // matrix.shape[0]))

    def across(source: View, target: View) -> Gemm:
        if source.shape[-1] == 1:
            return products.simplify(Gemm(source.swap_last(), matrix.swap_last(), target.swap_last()))
        return products.simplify(Gemm(matrix, source, target))

    # The steps commute, and the one that can apply the signs goes on their side.
    with scratch.borrow(wide, runs.out.shape) as middle:
        if spec.signs_after is None:
            yield simplify(Hadamard(runs.x, middle, spec.scale, runs.signs_before))
            yield across(middle, runs.out)
        else:
            yield across(runs.x, middle)
            yield simplify(Hadamard(middle, runs.out, spec.scale, None, runs.signs_after))


def natural_positions(n: int, order: str) -> NDArray:
    """For each coefficient in "sequency" or "dyadic" order, its place in natural order."""
    reversal: NDArray = np.zeros(1, np.intp)
    while len(reversal) < n:
        reversal = np.concatenate([2 * reversal, 2 * reversal + 1])
    if order == "dyadic":
        return reversal
    rank = np.arange(n)
    return reversal.take(rank ^ (rank >> 1))
