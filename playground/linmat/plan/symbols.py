"""Numbers that stand for a range of numbers, so that one plan serves many calls.

Planning is ordinary Python on sizes, strides, offsets and scalars. Given a `Symbol` in place of one, it runs as usual,
and leaves a record of what it computed and of each comparison that it made. For other values that would make all those
comparisons come out the same, the plan is the same, and only the computed numbers differ. `templates.py` turns the
record into a function that computes them.

Any other use of a symbol, as an index, in a set, in text or by NumPy, *pins* it: the plan then holds for one value.
So code that knows nothing of symbols stays right, and only loses the reuse.
"""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

T = TypeVar("T")

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "<<": operator.lshift,
    ">>": operator.rshift,
    "&": operator.and_,
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}


class Trace:
    """The record of one planning."""

    def __init__(self) -> None:
        self.terms: dict[str, Term] = {}
        """By their source, in the order in which they were computed."""
        self.constants: dict[str, Any] = {}
        self.closed = False

    def variable(self, value: float) -> Symbol:
        return self.term(f"variable {len(self.terms)}", value, ())

    def term(self, source: str, value: Any, operands: Iterable[Any]) -> Symbol:
        if source not in self.terms:
            uses = [x.term for x in operands if isinstance(x, Symbol)]
            self.terms[source] = Term(self, f"t{len(self.terms)}", source, value, uses)
        return Symbol(self.terms[source])

    def source_of(self, x: Any) -> str:
        """A Python expression for a symbol or a constant."""
        if isinstance(x, Symbol):
            return x.source
        if x is None or type(x) is bool or (type(x) is int and abs(x) < 1 << 128):
            return f"({x})"
        name = f"c{id(x)}"
        self.constants[name] = x
        return name


class Term:
    """A variable or a computed value. The plan holds while it stays from `low` to `high`: that is its guard."""

    def __init__(self, trace: Trace, name: str, source: str, value: Any, uses: Sequence[Term]) -> None:
        self.trace = trace
        self.name = name
        self.source = source
        self.value = value
        self.uses = uses
        self.low: float = -math.inf
        self.high: float = math.inf
        self.pinned = False


class Symbol:
    """`scale * term + shift`. Most sizes have that form, so most comparisons only narrow one term's range."""

    __slots__ = ("scale", "shift", "term")
    # NumPy would otherwise wrap it in an array of objects.
    __array_ufunc__ = None

    def __init__(self, term: Term, scale: int = 1, shift: int = 0) -> None:
        self.term = term
        self.scale = scale
        self.shift = shift

    @property
    def value(self) -> Any:
        term = self.term
        if term.trace.closed and not term.pinned:
            raise AssertionError("a launch kept a number that varies between calls. It must be one of its arguments.")
        return term.value if self.scale == 1 and not self.shift else self.scale * term.value + self.shift

    @property
    def source(self) -> str:
        scaled = self.term.name if self.scale == 1 else f"{self.scale} * {self.term.name}"
        return f"({scaled} + {self.shift})" if self.shift else f"({scaled})"

    def pin(self) -> Any:
        value = self.value
        self.term.pinned = True
        return value

    def _scaled(self, scale: int, shift: int) -> Any:
        return Symbol(self.term, scale, shift) if scale else shift

    def _arithmetic(self, sign: str, other: Any) -> Any:
        """Of this symbol and an integer or another of the same term, if that keeps the form. Otherwise None."""
        if type(self.term.value) is not int:
            return None
        if isinstance(other, Symbol) and other.term is self.term and sign in ("+", "-"):
            combine = _OPERATORS[sign]
            return self._scaled(combine(self.scale, other.scale), combine(self.shift, other.shift))
        if not isinstance(other, int):
            return None
        if sign in ("+", "-"):
            return self._scaled(self.scale, _OPERATORS[sign](self.shift, other))
        if sign == "*":
            return self._scaled(self.scale * other, self.shift * other)
        if sign in ("//", "%") and other and self.scale % other == 0:
            return self._scaled(self.scale // other, self.shift // other) if sign == "//" else self.shift % other
        return None

    def _keep_sign(self) -> int:
        """-1, 0 or 1, after narrowing the term's range to the values that give this sign."""
        value, term = self.value, self.term
        sign = (value > 0) - (value < 0)
        if sign >= 0:
            self._keep_at_least(sign)
        if sign <= 0:
            Symbol(term, -self.scale, -self.shift)._keep_at_least(-sign)
        return int(sign)

    def _keep_at_least(self, least: int) -> None:
        term = self.term
        if self.scale > 0:
            term.low = max(term.low, -((self.shift - least) // self.scale))
        else:
            term.high = min(term.high, (least - self.shift) // self.scale)

    def bit_length(self) -> int:
        return int(apply(int.bit_length, self))

    def __neg__(self) -> Any:
        return _compute("*", self, -1)

    def __abs__(self) -> Any:
        if is_float(self):
            return apply(abs, self)
        return -self if self < 0 else self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return _compute("//", self, other), _compute("%", self, other)

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return _compute("//", other, self), _compute("%", other, self)

    def __lt__(self, other: Any) -> Any:
        return _compare("<", self, other)

    def __le__(self, other: Any) -> Any:
        return _compare("<=", self, other)

    def __eq__(self, other: object) -> Any:
        return _compare("==", self, other)

    def __ne__(self, other: object) -> Any:
        return _compare("!=", self, other)

    def __ge__(self, other: Any) -> Any:
        return _compare(">=", self, other)

    def __gt__(self, other: Any) -> Any:
        return _compare(">", self, other)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        return operator.index(self.pin())

    def __float__(self) -> float:
        return float(self.pin())

    def __hash__(self) -> int:
        return hash(self.pin())

    def __repr__(self) -> str:
        return repr(self.pin())

    def __format__(self, spec: str) -> str:
        return format(self.pin(), spec)


def _define(name: str, sign: str) -> None:
    setattr(Symbol, f"__{name}__", lambda self, other: _compute(sign, self, other))
    setattr(Symbol, f"__r{name}__", lambda self, other: _compute(sign, other, self))


for _sign, _function in _OPERATORS.items():
    if _sign not in ("<", "<=", "==", "!=", ">=", ">"):
        _define(_function.__name__.rstrip("_"), _sign)


def _current(x: Any) -> Any:
    """A pinned symbol is as good as its value."""
    return x.value if isinstance(x, Symbol) and x.term.pinned else x


def _value(x: Any) -> Any:
    return x.value if isinstance(x, Symbol) else x


def _compute(sign: str, left: Any, right: Any) -> Any:
    if not isinstance(left, Symbol | int | float) or not isinstance(right, Symbol | int | float):
        return _OPERATORS[sign](pinned(left), pinned(right))
    left, right = _current(left), _current(right)
    value = _OPERATORS[sign](_value(left), _value(right))
    if isinstance(left, Symbol):
        trace, simple = left.term.trace, left._arithmetic(sign, right)
    elif isinstance(right, Symbol):
        trace, simple = right.term.trace, None
        if sign in ("+", "*"):
            simple = right._arithmetic(sign, left)
        elif sign == "-" and not is_float(right):
            simple = (-right)._arithmetic("+", left)
    else:
        return value
    if simple is not None:
        return simple
    return trace.term(f"{trace.source_of(left)} {sign} {trace.source_of(right)}", value, (left, right))


def _compare(sign: str, left: Symbol, right: Any) -> Any:
    if not isinstance(right, Symbol | int | float):
        return NotImplemented if right is None or isinstance(right, str | tuple) else _compute(sign, left, right)
    if is_float(left) or is_float(right):
        return pinned(_compute(sign, left, right))
    difference = _compute("-", left, right)
    if not isinstance(difference, Symbol):
        return _OPERATORS[sign](difference, 0)
    if sign in ("==", "!="):
        # A range cannot leave out one value, so an unequal term is kept to the side that it is on.
        return _OPERATORS[sign](difference._keep_sign(), 0)
    least = 0 if sign in ("<", ">=") else 1
    reaches = difference.value >= least
    (difference if reaches else -difference)._keep_at_least(least if reaches else 1 - least)
    return reaches == (sign in (">=", ">"))


def is_float(x: Any) -> bool:
    return isinstance(_value(x), float)


def apply(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`, for a pure function that symbols cannot pass through. Each call runs it again."""
    given = [_current(x) for x in arguments]
    result = function(*map(_value, given))
    trace = next((x.term.trace for x in given if isinstance(x, Symbol)), None)
    if trace is None:
        return result
    source = f"{trace.source_of(function)}({', '.join(map(trace.source_of, given))})"
    symbol: Any = trace.term(source, result, given)
    return symbol  # type: ignore[no-any-return]


def pack(fields: Iterable[tuple[str, Any]]) -> bytes:
    """(format, value) pairs as `struct` packs them, with no padding. Only those that vary are packed for each call."""
    listed = list(fields)
    if not any(isinstance(value, Symbol) for _, value in listed):
        return struct.pack("=" + "".join([code for code, _ in listed]), *[value for _, value in listed])
    codes, values = "=", []
    fixed = b""
    for code, value in listed:
        if isinstance(value, Symbol):
            codes += f"{len(fixed)}s{code}"
            values += [fixed, value]
            fixed = b""
        else:
            fixed += struct.pack(f"={code}", value)
    return apply(struct.Struct(f"{codes}{len(fixed)}s").pack, *values, fixed)


def pinned(x: T) -> T:
    """`x` with plain numbers for all the symbols in it, for work whose very steps depend on them."""
    return _replaced(x, Symbol.pin)


def now(x: T) -> T:
    """`x` with the values that its symbols have in this call. They are only good as a first guess for later ones."""
    return _replaced(x, _value)


def _replaced(x: T, change: Callable[[Symbol], Any]) -> T:
    result: Any = x
    if isinstance(x, Symbol):
        result = change(x)
    elif isinstance(x, tuple):
        result = tuple.__new__(type(x), [_replaced(part, change) for part in x])
    elif is_dataclass(x) and not isinstance(x, type):
        result = replace(x, **{field.name: _replaced(getattr(x, field.name), change) for field in fields(x)})
    return result  # type: ignore[no-any-return]
