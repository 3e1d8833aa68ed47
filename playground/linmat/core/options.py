"""Checks of the options that several functions share. They run first, so that only plain values become cache keys."""

from __future__ import annotations

import math
import numbers
import operator
from typing import Any

import numpy as np

from .errors import ArgumentError, ShapeError
from .scalars import ACTIVATIONS
from .view import Shape


def one_of(function: str, name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{function}: {name} is {value!r} but must be one of {', '.join(map(repr, choices))}.")
    return value


def activation(function: str, value: Any) -> str | None:
    return None if value is None else one_of(function, "activation", value, ACTIVATIONS)


def allows_tf32(function: str, precision: Any) -> bool:
    return one_of(function, "precision", precision, ("full", "fast")) == "fast"


def flag(function: str, name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise ArgumentError(f"{function}: {name} is {value!r} but must be True or False.")
    return bool(value)


def integer(function: str, name: str, value: Any, minimum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise ArgumentError(f"{function}: {name} is {value!r} but must be an integer.")
    if minimum is not None and value < minimum:
        raise ArgumentError(f"{function}: {name} is {value} but must be at least {minimum}.")
    return int(value)


def finite(function: str, name: str, value: Any) -> float:
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, float | numbers.Real) or not math.isfinite(value):
        raise ArgumentError(f"{function}: {name} is {value!r} but must be a finite real number.")
    return float(value)


def integers(function: str, value: Any) -> tuple[int, ...]:
    """One integer or a sequence of them, as a tuple."""
    try:
        return tuple(map(operator.index, value if np.iterable(value) else (value,)))
    except TypeError:
        raise ArgumentError(f"{function} takes an integer or a sequence of integers, not {value!r}.") from None


def shape(function: str, value: Any) -> Shape:
    sizes = integers(function, value)
    if any(n < 0 for n in sizes):
        raise ShapeError(f"{function}: shape {sizes} has a negative length.")
    return sizes


def reshaped(old: Shape, value: Any) -> Shape:
    """A shape of the size of `old`, with its one -1 worked out."""
    asked, size = integers("reshape", value), math.prod(old)
    known = math.prod(n for n in asked if n != -1)
    sizes = tuple(size // known if n == -1 and known else n for n in asked)
    if asked.count(-1) > 1 or any(n < 0 for n in sizes) or math.prod(sizes) != size:
        raise ShapeError(f"reshape: shape {old} has {size} elements, which do not make shape {asked}.")
    return sizes


def required(function: str, **operands: Any) -> None:
    for name, value in operands.items():
        if value is None:
            raise ArgumentError(f"{function}: {name} is None but must be an array.")
