"""Templates: plans with their varying numbers left open.

A key is nested tuples. A `Pattern` says which of its numbers vary, and a template is a function from those numbers to
a plan. Both are compiled to straight-line Python, because they run on every call of a loop whose position moves.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, TypeAlias

from .symbols import Symbol, Term, Trace

Template: TypeAlias = Callable[..., Any]
"""Takes the values of a pattern's variables. Gives None for those that need another plan."""


def split(key: Any, numbers: list[float]) -> Any:
    """The key's skeleton, which has a type in the place of each number. Those are appended to `numbers`."""
    if type(key) in (int, float):
        numbers.append(key)
        return type(key)
    return (type(key), *[split(part, numbers) for part in key]) if isinstance(key, tuple) else key


def _filled(key: Any, numbers: Iterator[Any]) -> Any:
    if type(key) in (int, float):
        return next(numbers)
    return tuple.__new__(type(key), [_filled(part, numbers) for part in key]) if isinstance(key, tuple) else key


def _compiled(parameters: str, lines: Sequence[str], constants: dict[str, Any]) -> Any:
    scope = {**constants, "new": tuple.__new__}
    exec("\n    ".join([f"def function({parameters}):", *lines]), scope)
    return scope["function"]


class Pattern:
    """The keys that differ from an example only in some numbers."""

    def __init__(self, example: tuple[Any, ...], variables: Sequence[int | None]) -> None:
        """`variables` has an entry for each number of the key: that of its variable, or None where it is fixed."""
        self.variables = variables
        self.match: Callable[[tuple[Any, ...]], tuple[float, ...] | None] = self._matcher(example)
        """Gives the values of the variables, or None for a key of another pattern."""

    def with_values(self, key: tuple[Any, ...], values: Sequence[Any]) -> Any:
        numbers: list[float] = []
        split(key, numbers)
        pairs = zip(numbers, self.variables, strict=True)
        return _filled(key, (number if variable is None else values[variable] for number, variable in pairs))

    def _matcher(self, example: tuple[Any, ...]) -> Any:
        trace = Trace()
        symbols = [trace.variable(0) for _ in {*self.variables} - {None}]
        lines: list[str] = []
        seen: set[str] = set()

        def take_apart(name: str, part: Any, given: Any) -> None:
            if isinstance(part, Symbol):
                variable = part.term.name
                lines.append(f"if type({name}) is not {type(given).__name__}: return")
                lines.append(f"if {name} != {variable}: return" if variable in seen else f"{variable} = {name}")
                seen.add(variable)
            elif _varies(part):
                names = [f"{name}_{i}" for i in range(len(part))]
                lines.append(f"{', '.join(names)}, = {name}")
                for each in zip(names, part, given, strict=True):
                    take_apart(*each)
            else:
                constant = trace.source_of(part)
                unequal = f"{name} != {constant}"
                identity = f"{name} is not {constant}"
                by_value = isinstance(part, tuple | float) or type(part) is int
                lines.append(f"if {unequal if by_value else f'{identity} and {unequal}'}: return")

        take_apart("key", self.with_values(example, symbols), example)
        values = "".join(f"{symbol.term.name}, " for symbol in symbols)
        # A key of another build fails to unpack.
        body = [
            "try:",
            *(f"    {line}" for line in lines),
            "except (TypeError, ValueError): return",
            f"return {values}",
        ]
        return _compiled("key", body, trace.constants)


def _parts(x: Any) -> Sequence[Any]:
    if isinstance(x, tuple):
        return x
    return [getattr(x, field.name) for field in fields(x)] if is_dataclass(x) and not isinstance(x, type) else ()


def _varies(x: Any) -> bool:
    return isinstance(x, Symbol) or any(map(_varies, _parts(x)))


def make_template(plan: Callable[[list[Symbol]], Any], values: Sequence[float]) -> tuple[Template, set[int]]:
    """Traces `plan` at these values. Also says which of the variables it pinned.

    Symbols may be anywhere in the tuples and dataclasses of its result, and nowhere else.
    """
    trace = Trace()
    variables = [trace.variable(value) for value in values]
    needed: set[Term] = set()

    def rebuilt(x: Any) -> str:
        if isinstance(x, Symbol):
            needed.add(x.term)
        if isinstance(x, Symbol) or not _varies(x):
            return trace.source_of(x)
        parts = "".join(f"{rebuilt(part)}, " for part in _parts(x))
        if type(x) is tuple:
            return f"({parts})"
        cls = trace.source_of(type(x))
        return f"new({cls}, ({parts}))" if isinstance(x, tuple) else f"{cls}({parts})"

    result = rebuilt(plan(variables))
    trace.closed = True
    guards = {term: _guard(term) for term in trace.terms.values()}
    for term in reversed(guards):
        if guards[term] or term in needed:
            needed.update((term, *term.uses))
    lines = []
    for term, guard in guards.items():
        if term in needed and term.uses:
            lines.append(f"{term.name} = {term.source}")
        if guard:
            lines.append(f"if not {guard}: return")
    parameters = ", ".join(variable.term.name for variable in variables)
    template = _compiled(parameters, [*lines, f"return {result}"], trace.constants)
    return template, {i for i, variable in enumerate(variables) if variable.term.pinned}


def _guard(term: Term) -> str:
    if term.pinned:
        return f"{term.name} == {term.trace.source_of(term.value)}"
    if term.low == term.high:
        return f"{term.name} == {term.low}"
    above = f"{term.low} <= " if term.low > -math.inf else ""
    below = f" <= {term.high}" if term.high < math.inf else ""
    return f"{above}{term.name}{below}" if above or below else ""
