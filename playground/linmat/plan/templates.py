"""Templates: plans with their varying numbers left open.

A key is nested tuples. A `Pattern` says which of its numbers vary, and a `Template` how to get a plan from those. They
are compiled to one function of straight-line Python, because that runs on every call of a loop whose position moves.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

from .symbols import Symbol, Term, Trace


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


def _parts(x: Any) -> Sequence[Any]:
    if isinstance(x, tuple):
        return x
    return [getattr(x, field.name) for field in fields(x)] if is_dataclass(x) and not isinstance(x, type) else ()


def _varies(x: Any) -> bool:
    return isinstance(x, Symbol) or any(map(_varies, _parts(x)))


class Template(NamedTuple):
    lines: list[str]
    """They return the plan, or `break` where the variables need another."""
    constants: dict[str, Any]
    pinned: set[int]
    """The variables that planning turned out to depend on."""


class Pattern:
    """The keys that differ from an example only in some numbers."""

    def __init__(self, example: tuple[Any, ...], variables: Sequence[int | None]) -> None:
        """`variables` has an entry for each number of the key: that of its variable, or None where it is fixed."""
        self.variables = variables
        self._trace = Trace()
        symbols = [self._trace.variable(0) for _ in {*variables} - {None}]
        self._lines = self._matching(self.with_values(example, symbols), example)
        values = "".join(f"{symbol.term.name}, " for symbol in symbols)
        self.match = self._compiled([f"return {values}"], {})
        """Gives a key's values for the variables, or None if it is of another pattern."""

    def with_values(self, key: tuple[Any, ...], values: Sequence[Any]) -> Any:
        numbers: list[float] = []
        split(key, numbers)
        pairs = zip(numbers, self.variables, strict=True)
        return _filled(key, (number if variable is None else values[variable] for number, variable in pairs))

    def planner(self, templates: Sequence[Template]) -> Callable[[Any], Any]:
        """A function from a key to the plan of the first template that holds for it, or to None."""
        lines = [line for template in templates for line in ("while True:", *(f"    {x}" for x in template.lines))]
        return self._compiled(lines, {name: x for template in templates for name, x in template.constants.items()})

    def _matching(self, pattern: Any, example: Any) -> list[str]:
        """Lines that pick the variables out of a key, and compare the key with the one that they would make."""
        picks: dict[str, str] = {}
        checks = []

        def expected(path: str, part: Any, given: Any) -> str:
            if isinstance(part, Symbol) and part.term.name not in picks:
                picks[part.term.name] = path
                checks.append(f"type({part.term.name}) is {type(given).__name__}")
            if isinstance(part, Symbol) or not _varies(part):
                return self._trace.source_of(part)
            items = [expected(f"{path}[{i}]", part[i], given[i]) for i in range(len(part))]
            return f"({', '.join(items)},)"

        checks.append(f"key == {expected('key', pattern, example)}")
        return [
            "try:",
            *(f"    {name} = {path}" for name, path in picks.items()),
            "except (TypeError, LookupError): return",
            f"if not ({' and '.join(checks)}): return",
        ]

    def _compiled(self, lines: Sequence[str], constants: dict[str, Any]) -> Callable[[Any], Any]:
        scope = {**self._trace.constants, **constants, "new": tuple.__new__}
        exec("\n    ".join(["def function(key):", *self._lines, *lines]), scope)
        function: Callable[[Any], Any] = scope["function"]
        return function


def make_template(plan: Callable[[list[Symbol]], Any], values: Sequence[float]) -> Template:
    """Traces `plan` at these values. Symbols may be in the tuples and dataclasses of its result, and nowhere else."""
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
            lines.append(f"if not {guard}: break")
    pinned = {i for i, variable in enumerate(variables) if variable.term.pinned}
    return Template([*lines, f"return {result}"], trace.constants, pinned)


def _guard(term: Term) -> str:
    if term.pinned:
        return f"{term.name} == {term.trace.source_of(term.value)}"
    if term.low == term.high:
        return f"{term.name} == {term.low}"
    above = f"{term.low} <= " if term.low > -math.inf else ""
    below = f" <= {term.high}" if term.high < math.inf else ""
    return f"{above}{term.name}{below}" if above or below else ""
