"""Checks of the options that several functions share. They run first, so that only plain values become cache keys."""

from __future__ import annotations

import math
import numbers
import operator
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from .errors import ArgumentError, ShapeError
from .scalars import ACTIVATIONS
from .view import MAX_AXES, Shape

# NumPy's limits.
_MAX_ELEMENTS = 1 << 60
_LEAST_FLOAT32, _MOST_FLOAT32 = 2.0**-126, float(np.finfo(np.float32).max)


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
    try:
        if isinstance(value, float | numbers.Real) and math.isfinite(value):
            return float(value)
    except OverflowError:
        raise ArgumentError(f"{function}: {name} is too large for a float, and must be a finite real number.") from None
    raise ArgumentError(f"{function}: {name} is {value!r} but must be a finite real number.")


def eps(function: str, value: Any) -> float:
    """What a norm adds to the mean square."""
    number = finite(function, "eps", value)
    if not 0 <= number <= _MOST_FLOAT32:
        raise ArgumentError(f"{function}: eps is {number} but must be 0 or more, and within the range of float32.")
    return number


def factor(function: str, name: str, value: Any, *operands: Any) -> float:
    """A number that kernels hold in the dtype of their sums, where it must not turn into 0 or infinity."""
    number = finite(function, name, value)
    if _LEAST_FLOAT32 <= abs(number) <= _MOST_FLOAT32 or not number:
        return number
    if not any(str(getattr(x, "dtype", "")).endswith("float64") for x in operands):
        raise ArgumentError(
            f"{function}: {name} is {number}, but this work is in float32, which holds sizes from "
            f"{_LEAST_FLOAT32:.1e} to {_MOST_FLOAT32:.1e}. Pass float64 arrays, or scale in two steps."
        )
    return number


def names(function: str, value: Any) -> list[str] | None:
    """None, one name or several, as None or a list."""
    if value is None:
        return None
    found = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(name, str) for name in found):
        raise ArgumentError(f"{function}: names is {value!r:.60} but must be a list of names.")
    return found


def path(function: str, value: Any) -> Path:
    try:
        name = os.fsdecode(value)
    except TypeError:
        raise ArgumentError(f"{function}: path is a {type(value).__name__} but must be a file's name.") from None
    if "\0" in name:
        raise ArgumentError(f"{function}: path {name!r:.200} has a NUL character, which no file's name can have.")
    return Path(name)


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
    _require_possible(function, sizes)
    return sizes


def _require_possible(function: str, sizes: Shape) -> None:
    """An array with elements is limited by memory. One without still needs strides that fit 64 bits."""
    if len(sizes) > MAX_AXES:
        raise ShapeError(f"{function}: the shape has {len(sizes)} axes, and the limit is {MAX_AXES}.")
    if 0 in sizes and math.prod(n for n in sizes if n) >= _MAX_ELEMENTS:
        raise ShapeError(f"{function}: the lengths other than 0 must multiply to less than 2**60.")


def reshaped(old: Shape, value: Any) -> Shape:
    """A shape of the size of `old`, with its one -1 worked out."""
    asked, size = integers("reshape", value), math.prod(old)
    known = math.prod(n for n in asked if n != -1)
    sizes = tuple(size // known if n == -1 and known else n for n in asked)
    if asked.count(-1) > 1 or any(n < 0 for n in sizes) or math.prod(sizes) != size:
        raise ShapeError(f"reshape: shape {old} has {size} elements, which do not make shape {asked}.")
    _require_possible("reshape", sizes)
    return sizes


def required(function: str, **operands: Any) -> None:
    for name, value in operands.items():
        if value is None:
            raise ArgumentError(f"{function}: {name} is None but must be an array.")
