"""`Attention` and `Rope` specs as compiled kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...core import ram
from ...core.dtypes import DType, NDArray
from ...core.errors import IndexingError
from ...core.view import View
from ...plan.attention import wrong_length
from ...plan.specs import Attention, Rope
from ..protocol import Launch
from . import abi
from .blocks import bits
from .library import Kernels

# As in native/cpu/plan.h.
_OUT_OF_RANGE = 2


def attention(spec: Attention, wide: DType, kernels: Kernels) -> Launch:
    def error(lengths: NDArray, capacity: int) -> IndexingError:
        return wrong_length(lengths[(lengths < 0) | (lengths > capacity)][0], capacity)

    return _launch(kernels, "attention", wide, error, (abi.attention(spec), spec.length, spec.k.shape[-2]))


def rope(spec: Rope, wide: DType, kernels: Kernels) -> Launch:
    def error(positions: NDArray, capacity: int) -> IndexingError:
        wrong = positions[(positions < 0) | (positions >= capacity)][0]
        return IndexingError(f"rope_and_cache: position {wrong} is out of range for a cache of {capacity} tokens.")

    capacity = 0 if spec.keys is None else spec.keys.shape[-2]
    return _launch(kernels, "rope", wide, error, (abi.rope(spec), spec.positions, capacity))


def _launch(
    kernels: Kernels,
    kernel: str,
    wide: DType,
    error: Callable[[NDArray, int], IndexingError],
    arguments: tuple[bytes, View | None, int],
) -> Launch:
    """`arguments` are the plan, the integers that the kernel checks, and their limit."""
    function = kernels.function(kernel, wide)

    def run(buffers: Sequence[NDArray], arguments: tuple[bytes, View, int]) -> None:
        status = function(arguments[0], tuple(buffers))
        if status == _OUT_OF_RANGE:
            raise error(bits(arguments[1], buffers), arguments[2])
        if status:
            raise ram.exhausted("a kernel's working memory")

    return Launch(f"{kernels.name}_{kernel}", run, arguments)
