"""Plans for scalar functions, copies and casts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..core.dtypes import DType, accumulator, bool_, float64, int32
from ..core.errors import ArgumentError, ShapeError
from ..core.promotion import Counted, Kind, Operand, Origin, Role, Signature
from ..core.scalars import scalar
from ..core.view import Shape, View, broadcast_shapes, in_memory_order
from . import symbols
from .formulas import Builder, Formula, part_of
from .specs import Elementwise, Scratch, Spec

_NAMES = {1: ("x",), 2: ("x1", "x2"), 3: ("condition", "x1", "x2")}

_LARGE_COPY = 1 << 20


def elementwise(formula: Formula, inputs: Sequence[View | float], outs: Sequence[View]) -> Elementwise:
    """The spec with its inputs broadcast to the outputs, in as few axes as their strides allow."""
    arrays = [x.broadcast(outs[0].shape) for x in inputs if isinstance(x, View)]
    merged = in_memory_order([*outs, *arrays])
    views = iter(merged[len(outs) :])
    return Elementwise(
        formula, tuple(next(views) if isinstance(x, View) else x for x in inputs), tuple(merged[: len(outs)])
    )


def apply(function: str | None, inputs: Sequence[View | float], out: View) -> Elementwise:
    """out = function(*inputs), or with None the one input, converted."""
    steps = () if function is None else ((function, tuple(range(len(inputs)))),)
    return Expression(function or "copy", len(inputs), steps).spec(inputs, out)


def copy(source: View, out: View) -> Elementwise:
    return apply(None, [source], out)


def in_words(spec: Elementwise) -> Elementwise:
    """A large copy of half-precision rows as one of int32, which halves a GPU's work on indices. Any other as it is."""
    if spec.formula.steps or len(spec.inputs) != 1 or len(spec.outs) != 1:
        return spec
    x, out = spec.inputs[0], spec.outs[0]
    if not isinstance(x, View) or x.dtype is not out.dtype or x.dtype.itemsize != 2 or x.ndim < 2:
        return spec
    if out.size < _LARGE_COPY or not (x.has_runs(-1, 2) and out.has_runs(-1, 2)):
        return spec

    def words(view: View) -> View:
        shape, strides = (*view.shape[:-1], view.shape[-1] // 2), (*(step // 2 for step in view.strides[:-1]), 1)
        return view._replace(dtype=int32, shape=shape, strides=strides, offset=view.offset // 2)

    return copy(words(x), words(out))


def kind_of(x: View | float) -> Kind:
    if isinstance(x, View):
        return Kind(x.dtype, Origin.ARRAY)
    return Kind(float64 if symbols.is_float(x) else bool_ if isinstance(x, bool) else int32, Origin.NUMBER)


def _as_float(number: float) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def passed_as(name: str, number: Any, kind: Kind) -> Any:
    """A Python number as the float or the int32 that its formula needs."""
    if kind.dtype.is_float:
        return number if symbols.is_float(number) else symbols.apply(_as_float, number)
    if not -(1 << 31) <= number < 1 << 31:
        raise ArgumentError(f"{name}: {_as_float(number):.0f} is out of range for int32. Compute in floats instead.")
    return number + 0


def signature_of(
    names: Sequence[str], steps: Iterable[tuple[str, tuple[int, ...]]], result: Callable[[Counted], DType]
) -> Signature:
    """An operand is a mask if it is only ever used as one."""
    rows = [(scalar(function), arguments) for function, arguments in steps]
    masks = {value for row, arguments in rows for value in arguments[: row.masks]}
    masks -= {value for row, arguments in rows for value in arguments[row.masks :]}
    roles = [Role.MASK if i in masks else Role.DATA for i in range(len(names))]
    operands = tuple(Operand(name, role, bool_, in_place=True) for name, role in zip(names, roles, strict=True))
    return Signature(operands, result, exact=True, needs_integers=any(row.wgsl is None for row, _ in rows))


class Expression(NamedTuple):
    """Scalar functions of operands that broadcast together. The result is the last value."""

    name: str
    arity: int
    """The number of operands, among which may be Python numbers."""
    steps: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """Each function with its arguments, numbered as in `Step`."""
    shape: Shape = ()
    """A shape that the result is at least broadcast to."""

    @property
    def takes_numbers(self) -> bool:
        """To other operations, a Python number is host data with no axes."""
        return True

    @property
    def signature(self) -> Signature:
        usual = ("x", "min", "max") if self.name == "clip" else _NAMES.get(self.arity)
        names = usual or [f"operand {i}" for i in range(self.arity)]
        return signature_of(names, self.steps, self._result_dtype)

    def _built(self, kinds: Sequence[Any], default_float: DType) -> tuple[Builder, list[int]]:
        """The builder with all the steps, and its number for each of our values."""
        builder, values = Builder(self.name, kinds, default_float), list(range(self.arity))
        for function, arguments in self.steps:
            values.append(builder.apply(function, [values[i] for i in arguments]))
        return builder, values

    def _result_dtype(self, counted: Counted) -> DType:
        builder, values = self._built(counted.operands, counted.default_float)
        return builder.kinds[values[-1]].dtype if self.steps else counted.promoted

    def result_shape(self, shapes: Sequence[Shape]) -> Shape:
        result = broadcast_shapes(self.shape, *shapes)
        if result is None:
            listed = " and ".join(str(shape) for shape in shapes if shape)
            raise ShapeError(f"{self.name}: shapes {listed} do not broadcast together.")
        return result

    def specs(self, operands: Sequence[View | float], out: View, scratch: Scratch) -> Iterator[Spec]:
        yield self.spec(operands, out)

    def spec(self, operands: Sequence[View | float], out: View) -> Elementwise:
        wide = accumulator(out.dtype, *(x.dtype for x in operands if isinstance(x, View)))
        builder, values = self._built([kind_of(x) for x in operands], wide)
        result = builder.converted(values[-1], out.dtype)
        pairs = zip(operands, builder.kinds, strict=False)
        inputs = [x if isinstance(x, View) else passed_as(self.name, x, kind) for x, kind in pairs]
        return elementwise(Formula(tuple(builder.steps), (result,)), inputs, [out])


def in_stages(spec: Elementwise, most: int, scratch: Scratch, numbers_count: bool = False) -> Iterator[Elementwise]:
    """The same work in kernels of at most `most` operands each. Values pass between them through scratch memory."""

    def counts(x: View | float) -> bool:
        return numbers_count or isinstance(x, View)

    def width(start: int, end: int) -> int:
        reads, writes = _crossing(spec, start, end)
        return sum(counts(known[value]) for value in reads) + len(writes)

    if sum(map(counts, spec.inputs)) + len(spec.outs) <= most:
        yield spec
        return
    steps, count = spec.formula.steps, len(spec.inputs)
    known: dict[int, View | float] = dict(enumerate(spec.inputs))
    wide = accumulator(*(view.dtype for view in spec.views))
    start = 0
    while start < len(steps):
        ends = range(len(steps), start, -1)
        end = next(end for end in ends if width(start, end) <= most)
        reads, writes = _crossing(spec, start, end)
        for value in writes:
            step = steps[value - count]
            dtype = int32 if scalar(step.function).gives_integer(step.integer) else wide
            known[value] = scratch.reserve(dtype, spec.outs[0].shape)
        outs: list[Any] = [known[value] for value in writes]
        if outs:
            formula, reads, _ = part_of(steps, count, writes, reads)
            yield elementwise(formula, [known[value] for value in reads], outs)
        start = end
    # An output may be an input too, so none is written before the last stage has read.
    for value, out in zip(spec.formula.results, spec.outs, strict=True):
        yield apply(None, [known[value]], out)


def _crossing(spec: Elementwise, start: int, end: int) -> tuple[list[int], list[int]]:
    """The earlier values that these steps read, and those of their own that are needed later."""
    steps, first = spec.formula.steps, len(spec.inputs) + start
    reads = {value for step in steps[start:end] for value in step.arguments if value < first}
    later = {*spec.formula.results, *(value for step in steps[end:] for value in step.arguments)}
    return sorted(reads), [value for value in range(first, first + end - start) if value in later]
