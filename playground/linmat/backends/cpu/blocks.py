"""What the NumPy kernels share: views as arrays, and cutting them into blocks that stay in the cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from ...core import ram
from ...core.dtypes import DType, NDArray, bfloat16, decode, encode
from ...core.errors import OutOfMemoryError
from ...core.view import View
from ..protocol import Launch

Buffers: TypeAlias = Sequence[NDArray]
Block: TypeAlias = tuple[int | slice, ...]

BLOCK = 1 << 15
"""Elements at a time. Temporaries of this size stay in cache, and no second full-size array is ever needed."""


def numpy_launch(name: str, kernel: Callable[..., None], *arguments: Any) -> Launch:
    """A launch of `kernel(*arguments, buffers)`."""
    return Launch(name, _quiet(name, kernel), arguments)


@cache
def _quiet(name: str, kernel: Callable[..., None]) -> Callable[[Buffers, Any], None]:
    # GPUs give infinities and NaNs without a warning, and so does this.
    without_warnings = np.errstate(all="ignore")(kernel)

    def run(buffers: Buffers, arguments: tuple[Any, ...]) -> None:
        try:
            without_warnings(*arguments, buffers)
        except OutOfMemoryError:
            raise
        except MemoryError:
            raise ram.exhausted(f"the working memory of {name}") from None

    return run


def bits(view: View, buffers: Buffers) -> NDArray:
    return view.over(buffers[view.slot])


def widened(values: NDArray, dtype: DType, wide: DType) -> NDArray:
    """Storage bits as numbers to compute with. What is broadcast is converted once, and integers not at all."""
    if dtype is wide or not dtype.is_float:
        return values
    once = values[tuple(slice(None) if step else slice(1) for step in values.strides)]
    converted = decode(once, dtype).astype(wide.storage, copy=False)
    return converted if converted.shape == values.shape else np.broadcast_to(converted, values.shape)


def load(view: View, buffers: Buffers, wide: DType) -> NDArray:
    return widened(bits(view, buffers), view.dtype, wide)


def store(target: NDArray, dtype: DType, values: NDArray) -> None:
    target[...] = encode(np.asarray(values), dtype) if dtype is bfloat16 else values


def whole_rows(shape: Sequence[int]) -> Iterator[Block]:
    """Indices into the leading axes that cover `shape` in blocks of at most `BLOCK` elements, or of one row."""
    axis, inner = len(shape) - 2, shape[-1]
    while axis > 0 and inner * shape[axis] <= BLOCK:
        inner *= shape[axis]
        axis -= 1
    count = max(BLOCK // inner, 1)
    for outer in np.ndindex(*shape[:axis]) if axis else [()]:
        for start in range(0, shape[axis], count):
            yield (*outer, slice(start, start + count))


def any_blocks(shape: Sequence[int]) -> Iterator[Block]:
    """`whole_rows`, but a long row is cut too."""
    return whole_rows((*shape, 1))
