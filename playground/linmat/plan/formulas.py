"""`Formula`: scalar functions applied one after another, as a kernel computes them for one element."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from ..core.dtypes import DType, bool_, int32
from ..core.errors import DTypeError
from ..core.promotion import Kind, Origin, common
from ..core.scalars import Scalar, scalar


class Step(NamedTuple):
    function: str
    """A row of the table of scalar functions."""
    arguments: tuple[int, ...]
    """Values are numbered in order: first the inputs, then the result of each step."""
    integer: bool = False
    """Whether it is the function's form for int32. Booleans are 0 and 1."""


class Formula(NamedTuple):
    """Every argument already is of the sort that its step needs, and every result of the sort that stores it."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]

    @property
    def functions(self) -> list[tuple[str, bool]]:
        """The forms that it uses, each once."""
        return list(dict.fromkeys((step.function, step.integer) for step in self.steps))


def needed(steps: Sequence[Step], inputs: int, wanted: Iterable[int], known: Container[int]) -> list[int]:
    """In order, the values that those `wanted` depend on, themselves included. What is `known` depends on nothing."""
    found = set(wanted)
    for value in range(inputs + len(steps) - 1, inputs - 1, -1):
        if value in found and value not in known:
            found.update(steps[value - inputs].arguments)
    return sorted(found)


def part_of(
    steps: Sequence[Step], inputs: int, wanted: Sequence[int], known: Container[int]
) -> tuple[Formula, list[int], dict[int, int]]:
    """A formula for the `wanted` values alone, the `known` values that are its inputs, and each value's new number."""
    values = needed(steps, inputs, wanted, known)
    reads = [value for value in values if value in known]
    computed = [value for value in values if value not in known]
    numbers = {value: i for i, value in enumerate([*reads, *computed])}
    kept = [steps[value - inputs] for value in computed]
    renumbered = [step._replace(arguments=tuple(numbers[i] for i in step.arguments)) for step in kept]
    return Formula(tuple(renumbered), tuple(numbers[value] for value in wanted)), reads, numbers


class Builder:
    """Works out the dtype of each step, and puts conversions between steps that need them."""

    def __init__(self, name: str, inputs: Sequence[Kind], default_float: DType) -> None:
        self._name = name
        self._default_float = default_float
        self.kinds = list(inputs)
        """Of every value. A Python number gets a float dtype here once a step needs it as a float."""
        self.steps: list[Step] = []

    def apply(self, function: str, arguments: Sequence[int]) -> int:
        row = scalar(function)
        masks = [self.converted(mask, bool_) for mask in arguments[: row.masks]]
        data = arguments[row.masks :]
        dtype = self._computed_in(row, [self.kinds[value] for value in data])
        if dtype is bool_ and row.on_booleans:
            return self.apply(row.on_booleans, arguments)
        operands = [self._as_float(value) if dtype.is_float else value for value in data]
        if row.result is bool_ and dtype.itemsize == 2:
            # As in NumPy, float16(0.1) equals 0.1.
            operands = [self._rounded_number(value, dtype) for value in operands]
        value = self._add(function, [*masks, *operands], not dtype.is_float, row.result or dtype)
        # The sum of two booleans may be 2.
        return self._add("as_bool", [value], True, bool_) if dtype is bool_ and row.result is None else value

    def total(self, function: str, value: int) -> int:
        """A step that combines the value over a row."""
        dtype = self.kinds[value].dtype
        return self._add(function, [value], not dtype.is_float, int32 if (function, dtype) == ("add", bool_) else dtype)

    def _computed_in(self, row: Scalar, kinds: Sequence[Kind]) -> DType:
        if not kinds:
            return bool_
        dtype = common(kinds, self._default_float)
        if dtype.is_float:
            if row.wgsl is None:
                raise DTypeError(f'{self._name}: {row.name} takes int32 and bool, not {dtype}. Use astype("int32").')
            return dtype
        if row.integers is None:
            return self._default_float
        if dtype is not bool_:
            return dtype
        if row.booleans is None:
            raise DTypeError(f'{self._name}: {row.name} does not take booleans. Use astype("int32"), or a logical one.')
        return row.booleans

    def converted(self, value: int, dtype: DType) -> int:
        """The value in the sort of `dtype`. Storing it does the rest."""
        held = self.kinds[value].dtype
        if dtype.is_float:
            return self._as_float(value)
        if held is dtype or held is bool_:
            return value
        return self._add(f"as_{dtype}", [value], not held.is_float, dtype)

    def _as_float(self, value: int) -> int:
        kind = self.kinds[value]
        if kind.dtype.is_float:
            return value
        if kind.origin is Origin.NUMBER:
            self.kinds[value] = Kind(self._default_float, Origin.NUMBER)
            return value
        return self._add("as_float", [value], True, self._default_float)

    def _rounded_number(self, value: int, dtype: DType) -> int:
        return self._add(f"as_{dtype}", [value], False, dtype) if self.kinds[value].origin is Origin.NUMBER else value

    def _add(self, function: str, arguments: Sequence[int], integer: bool, result: DType) -> int:
        self.steps.append(Step(function, tuple(arguments), integer))
        self.kinds.append(Kind(result, Origin.ARRAY))
        return len(self.kinds) - 1
