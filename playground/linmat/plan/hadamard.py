"""Plans for `fwht` and `ifwht`, and the factoring of a long transform into passes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..core.dtypes import DType, NDArray, accumulator, int32
from ..core.errors import ArgumentError, ShapeError
from ..core.promotion import Operand, Role, Signature
from ..core.view import Shape, View, in_memory_order, normalize_axis
from . import bases, products
from .bases import Base, is_power_of_two
from .specs import Gemm, Hadamard, Scratch, Spec

MAX_ZIGZAG = 1 << 12
"""Every backend takes rows of this length in one pass, as "zigzag" order needs."""

_COLUMNS_TOGETHER = 64
_TURNED_BITS = 7


class Transform(NamedTuple):
    """`fwht` or `ifwht`, by `name`."""

    name: str
    axis: int | tuple[int, ...]
    norm: str
    scale: float | None
    order: str
    block: int | None
    base: Base | None
    """The caller's own matrix, if they gave one."""

    @property
    def signature(self) -> Signature:
        return Signature((Operand("x", in_place=True), Operand("signs", Role.MASK)))

    def axes(self, shape: Shape) -> list[int]:
        """From the last to the first."""
        given = self.axis if isinstance(self.axis, tuple) else (self.axis,)
        axes = sorted((normalize_axis(self.name, axis, shape) for axis in given), reverse=True)
        if any(a == b for a, b in itertools.pairwise(axes)):
            raise ArgumentError(f"{self.name}: axis is {self.axis}, which names an axis of shape {shape} twice.")
        return axes

    def points(self, shape: Shape) -> int:
        """How many elements each result is a sum of."""
        return math.prod(self.block or int(shape[axis]) for axis in self.axes(shape))

    def result_shape(self, shapes: Sequence[Any]) -> Shape:
        x: Shape = shapes[0]
        for axis in self.axes(x):
            if problem := self._problem(x[axis], shapes[1]):
                named = axis if isinstance(self.axis, tuple) else self.axis
                raise ShapeError(f"{self.name}: axis {named} of shape {x} has length {x[axis]}{problem}.")
        return x

    def _problem(self, length: int, signs: Shape | None) -> str | None:
        """How the sentence about a length that does not work goes on."""
        if length == 0:
            return ", and no Hadamard matrix is empty"
        n = self.block or int(length)
        if length % n:
            return f", which block={n} does not divide{self._blocks_that_work(length)}"
        blocks = f" in blocks of {n}" if self.block else ""
        if self.base is not None and (n % self.base.order or not is_power_of_two(n // self.base.order)):
            advice = self._blocks_that_work(length)
            return f"{blocks}, which is not a power of two times the base's order, {self.base.order}{advice}"
        if self.base is None and bases.base_order(n) is None:
            return f"{blocks}, for which linmat has no Hadamard matrix{self._blocks_that_work(length)}"
        if self.order != "natural" and (self.base is not None or not is_power_of_two(n)):
            advice = self._blocks_that_work(length)
            return f'{blocks}, but order="{self.order}" is only for powers of two, with no base{advice}'
        return None if signs in (None, (length,)) else f"{blocks}, but signs has shape {signs}"

    def _blocks_that_work(self, length: int) -> str:
        """Those that suit the call's base and order too."""
        n = int(length)
        if self.base is None and self.order == "natural":
            return bases.advice("block", bases.blocks(n))
        if self.base is not None and self.order != "natural":
            return ""
        least = self.base.order if self.base is not None else 1
        return bases.advice("block", [least << twos for twos in range(n.bit_length()) if n % (least << twos) == 0])

    def specs(self, operands: Sequence[Any], out: View, scratch: Scratch) -> Iterator[Spec]:
        """One transform for each axis. The last of them applies the whole factor."""
        x, signs = operands
        factor = self.factor(self.points(x.shape))
        x, out, axes = self._joined(x, out)
        with _partial_sums(x, out, scratch) if len(axes) > 1 else nullcontext(out) as middle:
            for axis in axes[:-1]:
                yield self._along(axis, x, middle, signs, 1.0)
                x = middle
            yield self._along(axes[-1], x, out, signs, factor)

    def _joined(self, x: View, out: View) -> tuple[View, View, list[int]]:
        """H ⊗ Sylvester is the H of the whole length, so neighbouring axes are one where the strides allow."""
        axes = self.axes(x.shape)
        if self.order != "natural" or self.block or self.base is not None:
            return x, out, axes
        for outer, inner in itertools.pairwise(axes[::-1]):
            if inner == outer + 1 and is_power_of_two(int(x.shape[inner])):
                shape = (*x.shape[:outer], 1, x.shape[outer] * x.shape[inner], *x.shape[inner + 1 :])
                if (flat_x := x.reshape(shape)) and (flat_out := out.reshape(shape)):
                    x, out = flat_x, flat_out
                    axes.remove(outer)
        return x, out, axes

    def _along(self, axis: int, x: View, out: View, signs: View | None, factor: float) -> Hadamard:
        x, out = x.move_last(axis), out.move_last(axis)
        n = int(self.block or x.shape[-1])
        signs = signs and signs.broadcast(x.shape).split_last(n)
        # Sylvester's H is symmetric in all three orders, so the inverse only has to transpose a base.
        inverse, base = self.name == "ifwht", self.base
        before, after = (None, signs) if inverse else (signs, None)
        if base is None and not is_power_of_two(n):
            base = bases.generate(bases.base_order(n) or 0)
        base = base.transposed() if base and inverse else base
        order = self.order if n > 2 else "natural"
        return simplify(Hadamard(x.split_last(n), out.split_last(n), factor, before, after, base, order))

    @property
    def divides(self) -> bool:
        """Whether the norm makes the factor 1/n."""
        return self.scale is None and self.norm == ("backward" if self.name == "ifwht" else "forward")

    def factor(self, n: int) -> float:
        inverse = self.name == "ifwht"
        if self.scale is not None:
            return 1 / (self.scale * n) if inverse else self.scale
        if self.norm == "ortho":
            return 1 / math.sqrt(n)
        return 1 / n if self.divides else 1.0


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


def _sums_dtype(x: View, out: View) -> DType:
    """Partial sums must not be rounded to a half type."""
    return int32 if out.dtype is int32 else accumulator(x.dtype, out.dtype)


def _partial_sums(x: View, out: View, scratch: Scratch) -> AbstractContextManager[View]:
    wide = _sums_dtype(x, out)
    return nullcontext(out) if out.dtype is wide else scratch.borrow_like(wide, out)


def two_passes(spec: Hadamard, run: int, scratch: Scratch) -> Iterator[Hadamard]:
    """H(n) = H(n / run) ⊗ Sylvester(run), in natural order: first within each run, then across the runs."""
    with _partial_sums(spec.x, spec.out, scratch) as middle:
        within = replace(spec, out=middle, scale=1.0, signs_after=None, base=None)
        across = replace(spec, x=middle, signs_before=None)
        yield simplify(map_views(within, lambda view: view.split_last(run)))
        yield simplify(map_views(across, lambda view: view.split_last(run).swap_last()))


def ordered_passes(spec: Hadamard, run: int, scratch: Scratch) -> Iterator[Hadamard]:
    """A long transform in dyadic or sequency order as two short ones, of which the second is over `run` points.

    Both orders reverse the bits of the index. So a row is a matrix, whose rows are transformed into the columns of the
    result, and then the rows of that. In sequency order, the Gray code's carry between the two turns every odd row
    round: either as the second pass writes it, or, which comes to the same, as the first one reads it.
    """
    assert spec.order != "zigzag"
    x, out, first = spec.x, spec.out, spec.out.shape[-1] // run
    wide, before = _sums_dtype(x, out), spec.signs_before and spec.signs_before.split_last(first)
    # Only in dense memory are the matrix's rows sure to remain the last leading axis, which "zigzag" counts.
    zigzags = spec.order == "sequency" and out.is_dense
    with nullcontext(out) if out.dtype is wide and x != out else scratch.borrow_like(wide, out) as middle:
        turned = middle.split_last(run).swap_last()
        order = spec.order if first > 2 else "natural"
        across = Hadamard(x.split_last(first), turned, 1.0, before, order=order, checked=spec.checked)
        yield from map(simplify, _odd_rows_reversed(across) if spec.order == "sequency" and not zigzags else [across])
        order = "zigzag" if zigzags else spec.order if run > 2 else "natural"
        within = replace(spec, x=middle, signs_before=None, order=order)
        yield simplify(map_views(within, lambda view: view.split_last(run)))


def _odd_rows_reversed(spec: Hadamard) -> list[Hadamard]:
    """The even rows as they are, and the odd ones read from their ends."""
    leading = (slice(None),) * (spec.out.ndim - 2)
    even = map_views(spec, lambda view: view.subscript((*leading, slice(0, None, 2))))
    odd = map_views(spec, lambda view: view.subscript((*leading, slice(1, None, 2), slice(None, None, -1))))
    return [even, replace(odd, out=spec.out.subscript((*leading, slice(1, None, 2))))]


def ordered_run(spec: Hadamard) -> int:
    """The `run` that suits a GPU. Contiguous rows start with few points, which leaves room in a tile for many rows."""
    bits = spec.out.shape[-1].bit_length() - 1
    return min(1 << max(bits // 2, bits - _TURNED_BITS if spec.out.is_dense else 0), MAX_ZIGZAG)


def is_turned(spec: Hadamard) -> bool:
    """Whether it reads contiguous rows and writes them as columns, as the first of `ordered_passes` does."""
    return spec.order != "natural" and spec.x.has_runs(-1, 8) and spec.out.has_runs(-2, 4)


def in_pieces(spec: Hadamard, elements: int) -> Iterator[Hadamard]:
    """The work in pieces of at most `elements`, so that a second pass finds the first one's results in the cache."""
    out = spec.out
    n, length = out.shape[-1], out.shape[0]
    # Neighbouring columns share cache lines, and stay together.
    unit = 1 if abs(out.strides[-1]) < abs(out.strides[-2]) else _COLUMNS_TOGETHER
    # Whole, an odd number of columns joins the points of a run to make aligned lines for the base.
    ragged = spec.base is not None and unit > 1 and not out.has_runs(-2, 4)
    if out.size <= 2 * elements or n * unit > elements or ragged:
        yield spec
        return
    step = max(elements // (out.size // length), 1)
    if out.ndim == 2:
        step = step // unit * unit
    start = 0
    while start < length:
        count = min(step, length - start)
        piece = with_views(spec, {name: view.narrow(0, start, count) for name, view in views_of(spec).items()})
        yield from in_pieces(piece, elements)
        start += step


def has_columns(spec: Hadamard) -> bool:
    """Whether it has no signs, and goes across columns that are contiguous in runs of four."""
    return not (spec.signs_before or spec.signs_after) and spec.x.has_runs(-2, 4) and spec.out.has_runs(-2, 4)


def mixes_columns(spec: Hadamard) -> bool:
    """Whether it `has_columns`, and is a base alone."""
    return spec.base is not None and spec.out.shape[-1] == spec.base.order and has_columns(spec)


def unfused(spec: Hadamard, scratch: Scratch, fits: Callable[[Hadamard], bool] = lambda _: False) -> Iterator[Spec]:
    """A transform with a base as two steps: a power-of-two one within each run, and the base across the runs.

    The second is a product, unless it `fits` a kernel of the backend's.
    """
    assert spec.base is not None and not (spec.signs_before and spec.signs_after)
    base, wide = spec.base, accumulator(spec.x.dtype, spec.out.dtype)
    runs = map_views(spec, lambda view: view.split_last(view.shape[-1] // base.order))

    def as_transform(source: View, target: View) -> Hadamard:
        return simplify(Hadamard(source.swap_last(), target.swap_last(), base=base))

    def across(source: View, target: View) -> Hadamard | Gemm:
        if fits(as_transform(source, target)):
            return as_transform(source, target)
        matrix = scratch.constant(base, wide)
        if source.shape[-1] == 1:
            return products.simplify(Gemm(source.swap_last(), matrix.swap_last(), target.swap_last()))
        # Along another axis, the columns join the points of a run, which spares a batch of narrow products.
        joined = as_transform(source, target)
        return products.simplify(Gemm(matrix, joined.x.swap_last(), joined.out.swap_last()))

    # Tensor cores take a half type in a third of the steps of a float32, so the base goes before the sums widen.
    halves = spec.x.dtype.itemsize == 2 and fits(as_transform(runs.x, runs.out))
    # The steps commute, and the one that can apply the signs goes on their side. A product cannot work in place.
    in_out = runs.out.dtype is wide and all(fits(as_transform(view, runs.out)) for view in (runs.x, runs.out))
    with nullcontext(runs.out) if in_out else scratch.borrow_like(wide, runs.out) as middle:
        if spec.signs_before or not (spec.signs_after or halves):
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
