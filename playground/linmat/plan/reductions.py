"""Plans for `sum`, `mean`, `max`, `min`, `var`, `std`, `argmax`, `argmin`, `any` and `all`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from ..core.dtypes import DType, accumulator, bool_, float32, float64, int32
from ..core.errors import ShapeError
from ..core.promotion import Counted, Operand, Signature
from ..core.view import Shape, View, in_memory_order, merge_axes, normalize_axis
from .elementwise import apply, copy
from .specs import Reduce, Scratch, Spec

FUNCTIONS = {
    **dict.fromkeys(("sum", "mean", "var", "std"), "add"),
    **dict.fromkeys(("max", "argmax", "any"), "maximum"),
    **dict.fromkeys(("min", "argmin", "all"), "minimum"),
}
"""For each reduction, the row of the table of scalar functions that combines its terms."""

MAX_INDEXED = (1 << 31) - 1
"""The most elements that int32 indices can tell apart."""

IDENTITIES: dict[str, tuple[float, int, int]] = {
    "add": (0.0, 0, 0),
    "maximum": (-math.inf, -(1 << 31), 0),
    "minimum": (math.inf, (1 << 31) - 1, 1),
}
"""The float, the int32 and the boolean that each function may be given without effect."""

_AVERAGES = ("mean", "var", "std")
_INDICES = ("argmax", "argmin")
_TRUTHS = ("any", "all")
_OF_NOTHING: dict[str, float] = {"sum": 0, "any": 0, "all": 1, **dict.fromkeys(_AVERAGES, math.nan)}


def identity(function: str, dtype: DType) -> float:
    return IDENTITIES[function][0 if dtype.is_float else 1 if dtype is int32 else 2]


def result_dtype(name: str, dtype: DType, default_float: DType) -> DType:
    """Of a reduction of `dtype`."""
    if name in _AVERAGES:
        return dtype if dtype.is_float else default_float
    if name in _INDICES or (name == "sum" and dtype is bool_):
        return int32
    return bool_ if name in _TRUTHS else dtype


def computed_in(*dtypes: DType) -> DType:
    """The dtype in which kernels hold values of these."""
    return accumulator(*dtypes) if any(dtype.is_float for dtype in dtypes) else int32


def require_indexable(name: str, length: int) -> None:
    if length > MAX_INDEXED:
        raise ShapeError(
            f"{name}: indices are int32, so it takes at most {MAX_INDEXED:,} elements at a time, not {length:,}. "
            "Work on parts of the data."
        )


class Reduction(NamedTuple):
    """One of `FUNCTIONS`, by `name`."""

    name: str
    axes: tuple[int, ...] | None
    """None for all of them."""
    keepdims: bool = False
    dtype: DType | None = None
    """What the elements are converted to first, and the result's dtype."""
    correction: float = 0.0

    @property
    def signature(self) -> Signature:
        return Signature((Operand("x"),), self._result_dtype, exact=True)

    def _result_dtype(self, counted: Counted) -> DType:
        return self.dtype or result_dtype(self.name, counted.promoted, counted.default_float)

    def axes_of(self, shape: Shape) -> list[int]:
        """The checked axes, counted from the first."""
        if self.axes is None:
            return list(range(len(shape)))
        axes = sorted({normalize_axis(self.name, axis, shape) for axis in self.axes})
        if len(axes) < len(self.axes):
            raise ShapeError(f"{self.name}: axis {self.axes} names an axis of shape {shape} twice.")
        return axes

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        shape, axes = shapes[0], self.axes_of(shapes[0])
        count = math.prod(shape[axis] for axis in axes)
        if self.name not in _OF_NOTHING and count == 0:
            raise ShapeError(f"{self.name} needs at least one element, but shape {shape} has none along axes {axes}.")
        if self.name in _INDICES:
            require_indexable(self.name, count)
        return tuple(1 if axis in axes else n for axis, n in enumerate(shape) if self.keepdims or axis not in axes)

    def specs(self, operands: Sequence[View], out: View, scratch: Scratch) -> Iterator[Spec]:
        x = operands[0]
        with converted(x, self.dtype, scratch) as (steps, terms):
            yield from steps
            yield from reduce(self.name, terms, self.axes_of(x.shape), out, scratch, self.correction, self.dtype)


@contextmanager
def converted(x: View, dtype: DType | None, scratch: Scratch) -> Iterator[tuple[list[Spec], View]]:
    """The steps that make `x` the terms of a sum in `dtype`, and those terms. Kernels widen by themselves."""
    as_loaded = dtype in (None, x.dtype, float64) or x.dtype is bool_ or (dtype is float32 and x.dtype is not float64)
    if as_loaded or dtype is None or x.size == 0:
        yield [], x
        return
    with scratch.borrow_like(dtype, x.once()) as rounded:
        yield [copy(x.once(), rounded)], rounded.broadcast(x.shape)


@contextmanager
def stored(dtype: DType, out: View, scratch: Scratch) -> Iterator[tuple[View, list[Spec]]]:
    """Where a kernel can put results in `dtype`, and the steps that then take them to `out`."""
    if dtype.is_float == out.dtype.is_float:
        yield out, []
        return
    with scratch.borrow_like(dtype, out) as result:
        yield result, [copy(result, out)]


def reduce(
    name: str,
    x: View,
    axes: Sequence[int],
    out: View,
    scratch: Scratch,
    correction: float = 0.0,
    dtype: DType | None = None,
) -> Iterator[Spec]:
    """The steps of the reduction `name` over distinct `axes`. `out` may keep them with length 1, or lack them.

    `dtype` is that of a sum, if it is not that of `x`.
    """
    reduced = sorted(axis % x.ndim for axis in axes)
    kept = [axis for axis in range(x.ndim) if axis not in reduced]
    count = math.prod(x.shape[axis] for axis in reduced)
    if count == 0:
        yield apply(None, [_OF_NOTHING[name]], out)
        return
    x = x.permute([*kept, *reduced])
    out = out if out.ndim == len(kept) else out.permute(kept)
    held = _held(name, x.dtype, out.dtype, dtype)
    with stored(int32 if name in _INDICES else held, out, scratch) as (result, last_steps):
        whole = Reduce(FUNCTIONS[name], held, x, result)
        if name in _INDICES:
            yield from _index(replace(whole, finds_index=True), count, scratch)
        elif name in ("var", "std"):
            yield from _spread(replace(whole, root=name == "std"), count, correction, scratch)
        else:
            yield from _axis_by_axis(replace(whole, divisor=1.0 * count) if name == "mean" else whole, scratch)
        yield from last_steps


def _held(name: str, x: DType, out: DType, asked: DType | None) -> DType:
    if name in _TRUTHS:
        return bool_
    if name in _AVERAGES:
        return accumulator(x, out)
    if name == "sum":
        wide = computed_in(asked or x)
        return accumulator(wide, out) if wide.is_float else wide
    return bool_ if x is bool_ and name not in _INDICES else computed_in(x)


# In the rest, `spec.out` has only the axes that are kept. Those come first in `spec.x`, and any number follow.


def _index(spec: Reduce, count: int, scratch: Scratch) -> Iterator[Spec]:
    """An index counts in row-major order, so the axes must make one in that order."""
    shape = (*spec.out.shape, count)
    rows = _with_last_axes(spec.x, merge_axes([_last_axes(spec)])[0], spec.out.ndim)
    if rows.ndim == len(shape):
        yield _finished(replace(spec, x=rows))
        return
    with scratch.borrow(spec.x.dtype, spec.x.shape) as dense:
        yield copy(spec.x, dense)
        yield _finished(replace(spec, x=View.dense(dense.dtype, shape, dense.slot)))


def _spread(spec: Reduce, count: int, correction: float, scratch: Scratch) -> Iterator[Spec]:
    """Two passes, both over distances from the first element: far from 0, the mean itself would be too coarse."""
    pivot = spec.x.permute(range(spec.out.ndim))
    freedom = 1.0 * count - correction
    with scratch.borrow_like(spec.dtype, pivot) as centre:
        yield from _axis_by_axis(Reduce("add", spec.dtype, spec.x, centre, pivot=pivot, divisor=1.0 * count), scratch)
        yield from _axis_by_axis(replace(spec, pivot=pivot, centre=centre, divisor=max(freedom, 0.0)), scratch)


def _axis_by_axis(spec: Reduce, scratch: Scratch) -> Iterator[Spec]:
    """Axes that do not make one are reduced in turn, the longest first, which leaves the least to go on with."""
    kept = spec.out.ndim
    x = _with_last_axes(spec.x, in_memory_order([_rising(_last_axes(spec))])[0], kept)
    if x.ndim == kept + 1:
        yield _finished(replace(spec, x=x))
        return
    x = x.move_last(max(range(kept, x.ndim), key=x.shape.__getitem__))
    with scratch.borrow_like(spec.dtype, x.permute(range(x.ndim - 1))) as partial:
        pivot, centre = (view and _repeated(view, partial.shape) for view in (spec.pivot, spec.centre))
        yield _finished(Reduce(spec.function, spec.dtype, x, partial, pivot=pivot, centre=centre))
        yield from _axis_by_axis(replace(spec, x=partial, pivot=None, centre=None), scratch)


def _last_axes(spec: Reduce) -> View:
    return spec.x.permute(range(spec.out.ndim, spec.x.ndim))


def _with_last_axes(x: View, last: View, kept: int) -> View:
    return last._replace(shape=(*x.shape[:kept], *last.shape), strides=(*x.strides[:kept], *last.strides))


def _rising(x: View) -> View:
    """The same elements, with no axis running backwards."""
    return x._replace(strides=tuple(map(abs, x.strides)), offset=x.bounds()[0])


def _repeated(view: View, shape: Shape) -> View:
    """Along further axes at the end."""
    return view._replace(shape=shape, strides=(*view.strides, *[0] * (len(shape) - view.ndim)))


def _finished(spec: Reduce) -> Reduce:
    """With one axis left to reduce, in the form that `Reduce` promises."""
    views = {name: view if name == "x" else view.insert_axis(view.ndim) for name, view in views_of(spec).items()}
    merged: dict[str, Any] = dict(zip(views, in_memory_order(list(views.values()), keep=1), strict=True))
    return replace(spec, **merged)


def views_of(spec: Reduce) -> dict[str, View]:
    """The views that are present, by their field's name, `x` first."""
    views = {"x": spec.x, "out": spec.out, "pivot": spec.pivot, "centre": spec.centre}
    return {name: view for name, view in views.items() if view is not None}
