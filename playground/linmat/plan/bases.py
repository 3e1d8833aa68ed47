"""The Hadamard matrices of orders that are no power of two.

Users store weights that were rotated with these, so nothing here may ever change what an order gives.
docs/formats.md states the rule, and the tests pin every matrix by checksum.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from ..core.dtypes import NDArray

MAX_ORDER = 2048


class Base:
    """A Hadamard matrix as a hashable value."""

    def __init__(self, matrix: NDArray) -> None:
        self.order = len(matrix)
        self._bytes = matrix.astype(np.int8).tobytes()

    @property
    def matrix(self) -> NDArray:
        return np.frombuffer(self._bytes, np.int8).reshape(self.order, self.order)

    def transposed(self) -> Base:
        return Base(self.matrix.T)

    def is_hadamard(self) -> bool:
        return _is_hadamard(self)

    def __hash__(self) -> int:
        return hash(self._bytes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Base) and self._bytes == other._bytes


class Encoded(NamedTuple):
    """A base in the form that one kernel reads: `encode(base.matrix, *arguments)`."""

    base: Base
    encode: Callable[..., NDArray]
    arguments: tuple[int, ...]

    @property
    def matrix(self) -> NDArray:
        return _encoded(self)


@lru_cache(maxsize=32)
def _encoded(form: Encoded) -> NDArray:
    return form.encode(form.base.matrix, *form.arguments)


@lru_cache(maxsize=32)
def _is_hadamard(base: Base) -> bool:
    values = base.matrix.astype(np.float32)
    return bool((values @ values.T == base.order * np.eye(base.order, dtype=np.float32)).all())


def is_power_of_two(n: int) -> bool:
    return n > 0 and n & (n - 1) == 0


def base_order(n: int) -> int | None:
    """The smallest m with a construction such that n = m·2ᵏ. It is 1 for a power of two."""
    if n < 1:
        return None
    m = n // (n & -n)
    while n % m == 0 and m <= MAX_ORDER:
        if m == 1 or construction(m):
            return m
        m *= 2
    return None


def blocks(n: int) -> list[int]:
    """The divisors of n that have a Hadamard matrix, in rising order."""
    odds = [odd for odd in range(1, MAX_ORDER, 2) if n % odd == 0]
    return sorted(odd << twos for odd in odds for twos in range((n & -n).bit_length()) if base_order(odd << twos))


def largest_block(n: int) -> int:
    """The last of `blocks(n)`."""
    return blocks(n)[-1]


def advice(option: str, sizes: list[int]) -> str:
    """The end of an error's sentence, which offers `sizes`, given in rising order, for `option`."""
    if not sizes:
        return ""
    others = [str(size) for size in sizes[-2::-1] if size > 1]
    also = f", and so {'do' if len(others) > 1 else 'does'} {', '.join(others)}" if others else ""
    return f"; {option}={sizes[-1]} is the largest that works{also}"


def _prime_power(q: int) -> tuple[int, int] | None:
    p = next(p for p in range(2, q + 1) if q % p == 0)
    exponent = round(math.log(q, p))
    return (p, exponent) if p**exponent == q else None


@cache
def construction(m: int) -> tuple[str, int] | None:
    """("paley1", q), ("paley2", q) or ("product", order of the left factor), whichever comes first."""
    if m % 4 or is_power_of_two(m):
        return None
    if _prime_power(m - 1):
        return "paley1", m - 1
    if (m // 2 - 1) % 4 == 1 and _prime_power(m // 2 - 1):
        return "paley2", m // 2 - 1
    factors = (a for a in range(12, math.isqrt(m) + 1, 4) if m % a == 0 and construction(a) and construction(m // a))
    return next((("product", a) for a in factors), None)


@lru_cache(maxsize=32)
def generate(m: int) -> Base:
    """The matrix of an order that has a `construction`."""
    recipe = construction(m)
    assert recipe is not None
    kind, q = recipe
    if kind == "product":
        return Base(np.kron(generate(q).matrix, generate(m // q).matrix))
    bordered = np.zeros((q + 1, q + 1), np.int8)
    bordered[0, 1:], bordered[1:, 0], bordered[1:, 1:] = 1, -1 if kind == "paley1" else 1, _jacobsthal(q)
    identity = np.eye(q + 1, dtype=np.int8)
    if kind == "paley1":
        return Base(bordered + identity)
    return Base(np.kron(bordered, [[1, 1], [1, -1]]) + np.kron(identity, [[1, -1], [-1, -1]]))


def _digits(number: int, p: int, count: int) -> list[int]:
    return [number // p**place % p for place in range(count)]


def _remainder(polynomial: list[int], modulus: list[int], p: int) -> list[int]:
    """Coefficients rise from the constant term, and `modulus` is monic."""
    rest, degree = list(polynomial), len(modulus) - 1
    while len(rest) > degree:
        top = rest.pop()
        for place in range(degree):
            rest[len(rest) - degree + place] -= top * modulus[place]
    return [coefficient % p for coefficient in rest]


def field_polynomial(p: int, degree: int) -> list[int]:
    """The monic irreducible polynomial whose coefficients, read as digits in base p, make the smallest number."""
    divisors = [[*_digits(i, p, d), 1] for d in range(1, degree // 2 + 1) for i in range(p**d)]
    candidates = ([*_digits(i, p, degree), 1] for i in itertools.count())
    return next(f for f in candidates if all(any(_remainder(f, divisor, p)) for divisor in divisors))


def _jacobsthal(q: int) -> NDArray:
    """χ(aᵢ - aⱼ), where χ is the quadratic character, and the digits of i in base p are the coefficients of aᵢ."""
    p, degree = _prime_power(q) or (q, 1)
    modulus, weights = field_polynomial(p, degree), p ** np.arange(degree)
    elements = np.array([_digits(i, p, degree) for i in range(q)])
    character = np.full(q, -1, np.int8)
    character[[np.dot(_remainder(np.convolve(a, a).tolist(), modulus, p), weights) for a in elements]] = 1
    character[0] = 0
    return np.asarray(character[(elements[:, None] - elements) % p @ weights])
