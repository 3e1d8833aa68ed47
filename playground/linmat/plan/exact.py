"""Plans for the transform of int32, which is exact or noted as a fault.

A GPU's kernels for powers of two check each butterfly. Otherwise the float kernels do the sums, on limbs so short that
none is rounded, and a long transform goes in stages with int32 between them. Neither loses anything: where a butterfly
or a stage overflows or leaves a fraction, so would the whole.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from ..core.dtypes import DType, bool_, float32, float64, int32
from ..core.errors import DTypeError
from ..core.promotion import Operand, Role, Signature
from ..core.view import Shape, View
from .elementwise import apply, copy, elementwise, kind_of
from .formulas import Builder, Formula
from .hadamard import MAX_ZIGZAG, Transform, ordered_passes, simplify, two_passes
from .reductions import reduce
from .specs import Checked, Elementwise, Hadamard, Require, Scratch, Spec

_LEAST_CHECKED = 8
_LIMB_BITS = 11
_LIMB = 1 << _LIMB_BITS
# The most points whose sum is exact: of a limb in float32, and of a whole int32 in float64.
_MAX_POINTS = {float32: 1 << (24 - _LIMB_BITS), float64: 1 << (53 - 31)}


class ExactTransform(NamedTuple):
    """A `Transform` whose factor is 1 or 1/n, with its sums in `real`."""

    transform: Transform
    real: DType
    on_gpu: bool

    @property
    def name(self) -> str:
        return self.transform.name

    @property
    def checked(self) -> bool:
        return False

    @property
    def signature(self) -> Signature:
        return Signature((Operand("x", in_place=True), Operand("signs", Role.MASK)), exact=True, needs_integers=True)

    def result_shape(self, shapes: Sequence[Any]) -> Shape:
        return self.transform.result_shape(shapes)

    def specs(self, operands: Sequence[Any], out: View, scratch: Scratch) -> Iterator[Spec]:
        x, signs = operands
        if signs and not signs.dtype.is_float:
            given, signs = signs, scratch.reserve(float32, signs.shape)
            yield copy(given, signs)
        with nullcontext(out) if out.dtype is int32 else scratch.borrow(int32, out.shape) as whole:
            for spec in self.transform.specs((x, signs), whole, scratch):
                yield from self._in_stages(spec, scratch)
            if whole is not out:
                yield copy(whole, out)

    def _in_stages(self, spec: Spec, scratch: Scratch) -> Iterator[Spec]:
        most = _MAX_POINTS[self.real]
        if not isinstance(spec, Hadamard):
            yield spec
            return
        n, order = int(spec.out.shape[-1]), 1 if spec.base is None else spec.base.order
        if self.on_gpu and n >= _LEAST_CHECKED and not (spec.base or spec.signs_before or spec.signs_after):
            yield replace(spec, scale=1.0, checked=Checked(scratch.faults(), self.transform.divides))
            return
        if n <= most or n == order:
            yield from self._stage(spec, n if self.transform.divides else 1, scratch)
            return
        if spec.order == "natural":
            parts: Iterator[Spec] = two_passes(spec, min(most, n // order), scratch)
        else:
            parts = ordered_passes(spec, MAX_ZIGZAG, scratch)
        for part in parts:
            yield from self._in_stages(part, scratch)

    def _stage(self, spec: Hadamard, divisor: int, scratch: Scratch) -> Iterator[Spec]:
        count = 3 if self.real is float32 else 1
        with ExitStack() as stack:
            limbs = [stack.enter_context(scratch.borrow_like(self.real, spec.out)) for _ in range(count)]
            wrong = stack.enter_context(scratch.borrow_like(bool_, spec.out))
            any_wrong = stack.enter_context(scratch.borrow(bool_, ()))
            yield _split(spec.x, limbs) if count > 1 else copy(spec.x, limbs[0])
            for limb in limbs:
                yield simplify(replace(spec, x=limb, out=limb, scale=1.0))
            yield (_joined if count > 1 else _rounded)(limbs, divisor, [spec.out, wrong])
            yield from reduce("any", wrong, range(wrong.ndim), any_wrong, scratch)
            yield Require(any_wrong, scratch.faults())


def noted(spec: Require) -> Elementwise:
    """How a GPU does it."""
    word = spec.faults.subscript(-1)
    return apply("maximum", [word, spec.wrong], word)


def inexact(when: str = "") -> DTypeError:
    return DTypeError(
        "a transform of int32 has a result that int32 cannot hold: it is out of range, or not a whole number after "
        f"the division by n.{when} Convert the input to floats, or transform NumPy's int64 on the CPU."
    )


class _Writer:
    """Writes a formula whose inputs are these views and numbers. `inputs` are their values."""

    def __init__(self, *operands: View | float) -> None:
        self._operands = operands
        self._builder = Builder("fwht", [kind_of(x) for x in operands], float64)
        self.inputs = range(len(operands))

    def __call__(self, function: str, *arguments: int) -> int:
        return self._builder.apply(function, arguments)

    def whole(self, value: int) -> int:
        return self._builder.converted(value, int32)

    def spec(self, results: Sequence[int], outs: Sequence[View]) -> Elementwise:
        stored = tuple(self._builder.converted(value, out.dtype) for value, out in zip(results, outs, strict=True))
        return elementwise(Formula(tuple(self._builder.steps), stored), self._operands, outs)


def _split(x: View, limbs: Sequence[View]) -> Elementwise:
    """From the lowest on. Only the highest has a sign."""
    step = _Writer(x, _LIMB_BITS, _LIMB - 1)
    value, bits, mask = step.inputs
    upper = step("bitwise_right_shift", value, bits)
    low, middle = step("bitwise_and", value, mask), step("bitwise_and", upper, mask)
    return step.spec([low, middle, step("bitwise_right_shift", upper, bits)], limbs)


def _joined(limbs: Sequence[View], divisor: int, outs: Sequence[View]) -> Elementwise:
    """The sums of the limbs as one int32, after long division, and whether that is not their exact quotient."""
    step = _Writer(*limbs, _LIMB_BITS, _LIMB - 1, divisor)
    *sums, bits, mask, by = step.inputs
    low, middle, high = map(step.whole, sums)
    middle = step("add", middle, step("bitwise_right_shift", low, bits))
    high = step("add", high, step("bitwise_right_shift", middle, bits))
    result, left = high, None
    if divisor > 1:
        high, left = step("floor_divide", high, by), step("remainder", high, by)
        result = high
    for limb in (middle, low):
        digit = step("bitwise_and", limb, mask)
        if left is not None:
            digit = step("add", step("bitwise_left_shift", left, bits), digit)
            digit, left = step("floor_divide", digit, by), step("remainder", digit, by)
        result = step("add", step("bitwise_left_shift", result, bits), digit)
    kept = step("bitwise_right_shift", step("bitwise_right_shift", result, bits), bits)
    overflowed = step("not_equal", kept, high)
    return step.spec([result, overflowed if left is None else step("logical_or", overflowed, left)], outs)


def _rounded(sums: Sequence[View], divisor: int, outs: Sequence[View]) -> Elementwise:
    """`_joined`, for the one limb of float64."""
    step = _Writer(*sums, float(divisor))
    total, by = step.inputs
    quotient = step("divide", total, by) if divisor > 1 else total
    result = step.whole(quotient)
    return step.spec([result, step("not_equal", result, quotient)], outs)
