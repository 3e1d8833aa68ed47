"""`View`: where the elements of an array lie in a buffer."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .dtypes import DType, NDArray
from .errors import IndexingError, ShapeError

MAX_AXES = 64
Shape: TypeAlias = tuple[int, ...]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class View(NamedTuple):
    """Strides and offset count elements. `slot` is the buffer's place in the list that a launch is given."""

    dtype: DType
    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0
    slot: int = 0

    @staticmethod
    def dense(dtype: DType, shape: Shape, slot: int = 0) -> View:
        """Row-major with no gaps."""
        return View(dtype, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), 0, slot)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        return self.size <= 1 or merge_axes([self])[0].strides == (1,)

    @property
    def repeats(self) -> bool:
        """Whether two elements may share an address, as they do after broadcasting."""
        reach = 0
        for step, n in sorted((abs(step), n) for n, step in zip(self.shape, self.strides, strict=True) if n > 1):
            if step <= reach:
                return self.size > 0
            reach += step * (n - 1)
        return False

    def has_runs(self, axis: int, length: int) -> bool:
        """Whether every run of `length` elements along `axis` is whole, contiguous and aligned to its size."""
        return self.aligns_runs(axis, length) and self.shape[axis] % length == 0

    def aligns_runs(self, axis: int, length: int) -> bool:
        """`has_runs`, except that the last run of each line may be short."""
        axis %= self.ndim
        others = (step for i, (n, step) in enumerate(zip(self.shape, self.strides, strict=True)) if i != axis and n > 1)
        return self.strides[axis] == 1 and not any(n % length for n in (self.offset, *others))

    def bounds(self) -> tuple[int, int]:
        """The lowest element touched, and one past the highest."""
        if self.size == 0:
            return 0, 0
        reach = [(n - 1) * step for n, step in zip(self.shape, self.strides, strict=True)]
        below = sum(distance for distance, step in zip(reach, self.strides, strict=True) if step < 0)
        return self.offset + below, self.offset + sum(reach) - below + 1

    def over(self, memory: NDArray) -> NDArray:
        """The view's storage bits within contiguous host memory, in place."""
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype.storage)
        size = self.dtype.itemsize
        return np.ndarray(self.shape, self.dtype.storage, memory, self.offset * size, [s * size for s in self.strides])

    def permute(self, axes: Sequence[int]) -> View:
        """The listed axes in that order. An axis left out is held at its first index."""
        return self._replace(shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))

    def move_last(self, axis: int) -> View:
        axis %= self.ndim
        return self.permute([*range(axis), *range(axis + 1, self.ndim), axis])

    def swap_last(self) -> View:
        dtype, shape, strides, offset, slot = self
        return View(dtype, (*shape[:-2], shape[-1], shape[-2]), (*strides[:-2], strides[-1], strides[-2]), offset, slot)

    def narrow(self, axis: int, start: int, length: int) -> View:
        shape = list(self.shape)
        shape[axis] = length
        return self._replace(shape=tuple(shape), offset=self.offset + start * self.strides[axis])

    def insert_axis(self, axis: int) -> View:
        """A new axis of length 1 before `axis`."""
        return self._replace(
            shape=(*self.shape[:axis], 1, *self.shape[axis:]), strides=(*self.strides[:axis], 0, *self.strides[axis:])
        )

    def split_last(self, inner: int) -> View:
        """The last axis as two, of which the second has length `inner`."""
        step = self.strides[-1]
        return self._replace(
            shape=(*self.shape[:-1], self.shape[-1] // inner, inner), strides=(*self.strides[:-1], step * inner, step)
        )

    def broadcast(self, shape: Shape) -> View:
        """Stretched to `shape`, which the caller has checked."""
        kept = tuple(0 if n == 1 else step for n, step in zip(self.shape, self.strides, strict=True))
        return self._replace(shape=shape, strides=(0,) * (len(shape) - self.ndim) + kept)

    def once(self, keep: int | None = None) -> View:
        """With every broadcast axis but `keep` cut to one element."""
        kept = None if keep is None else keep % self.ndim
        axes = enumerate(zip(self.shape, self.strides, strict=True))
        return self._replace(shape=tuple(n if step or axis == kept else min(n, 1) for axis, (n, step) in axes))

    def reshape(self, shape: Shape) -> View | None:
        """The same elements in row-major order under a shape of equal size, or None if that takes a copy."""
        if self.size <= 1:
            return self._replace(shape=shape, strides=View.dense(self.dtype, shape).strides)
        merged = merge_axes([self])[0]
        runs = list(zip(merged.shape, merged.strides, strict=True))
        strides: list[int] = []
        left, step = 1, 1
        for n in reversed(shape):
            if left == 1 and n > 1:
                left, step = runs.pop()
            if left % n:
                return None
            strides.append(step)
            left, step = left // n, step * n
        return self._replace(shape=shape, strides=tuple(reversed(strides)))

    def subscript(self, key: Any) -> View:
        """NumPy's basic indexing: integers, slices, None and one Ellipsis."""
        dtype, shape, strides, offset, slot = self
        items = key if isinstance(key, tuple) else (key,)
        used = len([item for item in items if item is not None and item is not Ellipsis])
        if used > len(shape) or (used < len(items) and sum(item is Ellipsis for item in items) > 1):
            raise IndexingError(f"index {key!r} has too many parts for shape {shape}.")
        lengths: list[int] = []
        steps: list[int] = []
        axis = 0
        for item in items:
            if item is None:
                lengths.append(1)
                steps.append(0)
            elif item is Ellipsis:
                end = axis + len(shape) - used
                lengths += shape[axis:end]
                steps += strides[axis:end]
                axis = end
            else:
                chosen, step = _select(item, shape[axis]), strides[axis]
                if isinstance(chosen, range):
                    lengths.append(len(chosen))
                    steps.append(step * chosen.step if len(chosen) > 1 else step)
                    chosen = chosen.start if chosen else 0
                offset += chosen * step
                axis += 1
        if (axes := len(lengths) + len(shape) - axis) > MAX_AXES:
            raise IndexingError(f"the index gives {axes} axes, and the limit is {MAX_AXES}.")
        return View(dtype, (*lengths, *shape[axis:]), (*steps, *strides[axis:]), offset, slot)


def _select(item: Any, n: int) -> int | range:
    try:
        if type(item) is slice or type(item) is int:
            return range(n)[item]
        if isinstance(item, bool) or getattr(item, "ndim", 0) > 0 or "bool" in str(getattr(item, "dtype", "")):
            raise TypeError
        return range(n)[operator.index(item)]
    except IndexError:
        raise IndexingError(f"index {item} is out of range for an axis of length {n}.") from None
    except (TypeError, ValueError):
        raise IndexingError(f"an Array takes integers, slices, None and ... as indices, not {item!r}.") from None


def merge_axes(views: Sequence[View], keep: int = 0) -> list[View]:
    """Drops leading axes of length 1 and joins neighbours wherever every view allows it.

    The last `keep` axes are left alone and may differ between views. At least one leading axis remains.
    """
    leading = views[0].ndim - keep
    axes: list[tuple[int, list[int]]] = []
    for axis in range(leading):
        n, steps = views[0].shape[axis], [view.strides[axis] for view in views]
        if n == 1:
            continue
        if axes and axes[-1][1] == [step * n for step in steps]:
            n *= axes.pop()[0]
        axes.append((n, steps))
    axes = axes or [(1, [0] * len(views))]
    return [
        view._replace(
            shape=(*(n for n, _ in axes), *view.shape[leading:]),
            strides=(*(steps[i] for _, steps in axes), *view.strides[leading:]),
        )
        for i, view in enumerate(views)
    ]


def in_memory_order(views: Sequence[View], keep: int = 0) -> list[View]:
    """`merge_axes`, after sorting the leading axes so that the first view is walked from large strides to small."""
    first = views[0]
    leading = first.ndim - keep
    order = sorted(range(leading), key=lambda axis: -abs(first.strides[axis]))
    return merge_axes([view.permute([*order, *range(leading, first.ndim)]) for view in views], keep)


def broadcast_shapes(*shapes: Shape) -> Shape | None:
    """NumPy's broadcast of the shapes, or None if they disagree."""
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        stretched = [n for n in sizes if n != 1] or [1]
        if any(n != stretched[0] for n in stretched[1:]):
            return None
        result.append(stretched[0])
    return tuple(result)


def require_broadcastable(what: str, shape: Shape, target: Shape) -> None:
    if broadcast_shapes(shape, target) != target:
        raise ShapeError(f"{what} has shape {shape}, which does not broadcast to the result's shape {target}.")


def normalize_axis(what: str, axis: int, shape: Shape) -> int:
    if not -len(shape) <= axis < len(shape):
        raise ShapeError(f"{what}: axis {axis} is out of range for shape {shape}.")
    return axis % len(shape)
