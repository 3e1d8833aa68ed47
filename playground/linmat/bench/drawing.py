"""Draws the work of a sweep from a seed. A seed gives the same work on every machine that is fast enough for it."""

from __future__ import annotations

import math
from collections.abc import Callable
from random import Random
from typing import Any, NamedTuple

from ..core.dtypes import as_dtype
from ..core.view import Shape, View

DTYPES = ("float32", "float16", "bfloat16")

_MODEL_WIDTHS = (384, 576, 768, 896, 1024, 1536, 2048, 2560, 3072, 3584, 4096, 4608, 5120, 8192, 11008, 14336, 18944)
_HEAD_WIDTHS = (64, 80, 96, 128, 256)
_VOCABULARIES = (32000, 49152, 50257, 128256, 151936)


class Stored(NamedTuple):
    """An operand: a dense array of `shape`, seen with its axes in the order `axes`."""

    shape: Shape
    axes: Shape

    @staticmethod
    def of(*shape: int, transposed: bool = False) -> Stored:
        """One that is seen with this shape."""
        axes = list(range(len(shape)))
        if transposed:
            axes[-2:] = axes[:-3:-1]
        return Stored(tuple(shape[axis] for axis in axes), tuple(axes))


class Case(NamedTuple):
    group: str
    operation: str
    """A function of linmat, or "copy"."""
    dtype: str
    operands: tuple[Stored, ...]
    options: dict[str, Any]

    @property
    def views(self) -> list[View]:
        return [View.dense(as_dtype(self.dtype), tuple(shape)).permute(axes) for shape, axes in self.operands]

    @property
    def result_shape(self) -> Shape:
        shapes = [view.shape for view in self.views]
        if self.group != "products":
            return shapes[0]
        return *shapes[0][:-1], shapes[1][0 if self.operation == "linear" else -1]

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.result_shape) * self.views[0].shape[-1] if self.group == "products" else 0

    @property
    def sizes(self) -> list[int]:
        """The bytes of each operand and of the result."""
        return [*(view.nbytes for view in self.views), math.prod(self.result_shape) * as_dtype(self.dtype).itemsize]

    @property
    def label(self) -> str:
        shapes = ["x".join(map(str, shape)) + _order_label(tuple(axes)) for shape, axes in self.operands]
        options = [f"{name}={value}" for name, value in self.options.items()]
        return f"{self.operation}({', '.join([*shapes, *options])})"


def _order_label(axes: Shape) -> str:
    plain = tuple(range(len(axes)))
    return "" if axes == plain else ".mT" if axes[:-2] == plain[:-2] else f".transpose{axes}"


class Room(NamedTuple):
    """The most that one case may take."""

    nbytes: int
    """For each operand, and for the result."""
    flops: int


def draw(seed: int, count: int, room: Room) -> list[Case]:
    """Each case has a generator of its own, so a longer sweep starts with the cases of a shorter one."""
    cases = []
    for index in range(count):
        random, make = Random(f"{seed} {index}"), _MIX[index % len(_MIX)]
        dtype = random.choice((*DTYPES, "float32"))
        elements = room.nbytes // as_dtype(dtype).itemsize
        cases.append(make(random, dtype, elements, room.flops))
    return cases


def _spread(random: Random, low: int, high: int) -> int:
    """Every doubling is as likely as any other."""
    return round(low * math.pow(high / low, random.random()))


def _width(random: Random) -> int:
    return random.choice(_MODEL_WIDTHS) if random.random() < 0.75 else _spread(random, 100, 12000)


def _product(random: Random, dtype: str, elements: int, flops: int) -> Case:
    kind = random.random()
    if kind < 0.2:
        batch, m, head, length = (
            _spread(random, 2, 128),
            _spread(random, 1, 2048),
            random.choice(_HEAD_WIDTHS),
            _spread(random, 32, 4096),
        )
        k, n = (head, length) if random.random() < 0.5 else (length, head)
    else:
        batch, m, k, n = 1, _spread(random, 1, 8192), _width(random), _width(random)
    while batch * max(m * k, k * n, m * n) > elements or 2 * batch * m * k * n > flops:
        sizes = [batch, m, k, n]
        sizes[0 if batch > 1 else sizes.index(max(sizes))] //= 2
        batch, m, k, n = sizes
    if kind > 0.45:
        return Case("products", "linear", dtype, (Stored.of(m, k), Stored.of(n, k)), {})
    leading = (batch,) if kind < 0.2 else ()
    a = Stored.of(*leading, m, k, transposed=random.random() < 0.25)
    b = Stored.of(*leading, k, n, transposed=random.random() < 0.5)
    return Case("products", "matmul", dtype, (a, b), {})


def _lines(random: Random, n: int, elements: int) -> tuple[Stored, dict[str, Any]]:
    """As many lines of `n` as there is room for, mostly along the last axis, and the option that names their axis."""
    count = elements // n
    if random.random() < 0.8 or count == 1:
        return Stored.of(count, n), {}
    inner = min(1 << random.randint(4, 14), count)
    return Stored.of(count // inner, n, inner), {"axis": 1}


def _transform(random: Random, dtype: str, elements: int, flops: int) -> Case:
    kind = random.random()
    n = 1 << random.randint(1, 22) if kind < 0.55 else random.choice(_MODEL_WIDTHS)
    n = min(n, 1 << (elements.bit_length() - 1))
    x, options = _lines(random, n, elements)
    if kind < 0.15:
        options["order"] = random.choice(("sequency", "dyadic"))
    elif kind > 0.9:
        options["block"] = math.gcd(n, 1 << random.randint(4, 8))
    return Case("transforms", "fwht", dtype, (x,), options)


def _row_operation(random: Random, dtype: str, elements: int, flops: int) -> Case:
    operation = random.choice(("softmax", "layer_norm", "rms_norm"))
    widths = [_width(random), _width(random), random.choice(_HEAD_WIDTHS), _spread(random, 8, 4096)]
    n = min(random.choice(widths + [random.choice(_VOCABULARIES)] * (operation == "softmax")), elements)
    if random.random() < 0.3:
        elements = _spread(random, n, elements)
    if operation == "softmax":
        x, options = _lines(random, n, elements)
        return Case("row operations", operation, dtype, (x,), options)
    vectors = [Stored.of(n)] * (2 if operation == "layer_norm" else 1)
    return Case("row operations", operation, dtype, (Stored.of(elements // n, n), *vectors), {"eps": 1e-5})


def _copy(random: Random, dtype: str, elements: int, flops: int) -> Case:
    rank = random.randint(2, 4)
    shape: list[int] = []
    for left in range(rank, 1, -1):
        even = (elements // math.prod(shape)) ** (1 / left)
        n = max(round(even * 8 ** random.uniform(-1, 1)), 2)
        shape.append(n // 8 * 8 if n > 8 and random.random() < 0.7 else n)
    shape.append(max(elements // math.prod(shape) // 8 * 8, 1))
    axes = list(range(rank))
    while axes == sorted(axes):
        random.shuffle(axes)
    return Case("copies", "copy", dtype, (Stored(tuple(shape), tuple(axes)),), {})


_MIX: tuple[Callable[[Random, str, int, int], Case], ...] = (
    *(_product, _transform, _row_operation, _copy),
    *(_product, _product, _transform, _product, _row_operation, _product),
)
