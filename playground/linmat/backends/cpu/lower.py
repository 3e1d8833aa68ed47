"""Chooses the compiled kernel for a spec. What has none is left to the NumPy path."""

from __future__ import annotations

import math
import sys
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, NoReturn

import numpy as np

from ...core import ram
from ...core.dtypes import DType, NDArray, accumulator, float32
from ...core.view import View, ceil_div
from ...plan import hadamard, products, prologue
from ...plan.bases import is_power_of_two
from ...plan.rows import views_of as row_views
from ...plan.specs import Attention, Gemm, Hadamard, Quantize, QuantizedGemm, QuantizedLayer, Rope, RowOp, Scratch, Spec
from ..protocol import Frozen, Launch
from . import abi, lower_attention, lower_quantized, threads
from .kernels import in_numpy
from .library import Kernels

_PRODUCT_KERNELS = ("dot", "sweep", "tiled")
_TRANSFORM_KERNELS = ("rows", "columns")

# Up to this many rows, reading b where it lies beats packing it for one use.
_STREAM_ROWS = 8
# A constant b is packed from this many rows on. Half types are widened at each use, which pays only for few rows.
_PACKED_ROWS, _PACKED_HALF_ROWS = 3, 64
# A smaller b stays in the first cache, where its layout does not matter.
_PACKED_BYTES = 16 << 10
# A larger b comes from memory, which serves the dot kernel's several streams faster than the one of packed panels.
_CACHED_BYTES = 16 << 20

# What prologue.h rotates in one pass on every instruction set, and the longest row that it copies to scratch memory.
_PROLOGUE_BLOCK, _PROLOGUE_ROW = 64, 1 << 24

_FIRST_ORDERED = 128
# A transform's results this large would not stay in the cache, and are written past it.
_STREAMED_BYTES = 32 << 20

_HAS_BLAS = sys.platform != "emscripten"
# The least M, N and K that go to NumPy's BLAS. Only the AVX2 kernels have been measured to keep up with it.
_BLAS_SIZE = {"sse2": 16, "avx512": 128, "neon": 32 if sys.platform == "darwin" else 128}
# From this many multiply-adds on, a product that leaves our vectors half empty repays the way through NumPy.
_BLAS_THIN_WORK = 1 << 16


class Target(NamedTuple):
    kernels: Kernels
    forced: str | None = None
    """A kernel, "packed" or "blas", to use wherever it can do the work. It is for tests and benchmarks."""


class _Panels(NamedTuple):
    address: int
    memory: NDArray


def lower(spec: Spec, target: Target, scratch: Scratch) -> list[Launch]:
    if getattr(spec, "activation", None) not in abi.ACTIVATIONS:
        return in_numpy(spec, scratch)
    if isinstance(spec, Gemm) and spec.a.shape[-1] and (wide := _precision(products.views_of(spec).values())):
        return [_product(spec, wide, target)]
    if isinstance(spec, Hadamard) and (wide := _precision(hadamard.views_of(spec).values())):
        return _transform(spec, wide, target, scratch)
    if isinstance(spec, RowOp) and _shares_vectors(spec) and (wide := _precision(row_views(spec).values())):
        return [_launch(target.kernels, "normalize", wide, abi.normalization(spec))]
    if isinstance(spec, QuantizedGemm) and spec.x.shape[-1]:
        kernel = lower_quantized.kernel_for(spec, target.forced, target.kernels.name)
        return [_launch(target.kernels, kernel, float32, lower_quantized.plan_of(spec))]
    if isinstance(spec, Quantize):
        return [_launch(target.kernels, "quantize", float32, lower_quantized.rounding_of(spec))]
    if isinstance(spec, Attention) and (wide := _precision(_floats(spec.out, spec.q, spec.k, spec.v, spec.mask))):
        return [lower_attention.attention(spec, wide, target.kernels)]
    if isinstance(spec, Rope) and (wide := _precision(_floats(spec.out, spec.x, spec.keys))):
        return [lower_attention.rope(spec, wide, target.kernels)]
    return in_numpy(spec, scratch)


def with_prologue(spec: QuantizedLayer, target: Target, scratch: Scratch) -> Iterator[Launch | Spec]:
    """One kernel for all that comes before the product."""
    x, block = spec.product.x, spec.block or 1
    assert spec.prologue is not None
    fits = block <= _PROLOGUE_BLOCK and is_power_of_two(block) and x.shape[1] <= _PROLOGUE_ROW
    if not fits or spec.prologue.activation not in abi.ACTIVATIONS:
        yield from prologue.apart(spec, scratch)
        return
    with scratch.borrow(float32, x.shape) as prepared:
        yield _launch(target.kernels, "prologue", float32, abi.prologue(spec, prepared))
        yield prologue.rest(spec, prepared)


def _floats(*views: View | None) -> list[View]:
    return [view for view in views if view is not None and view.dtype.is_float]


def _shares_vectors(spec: RowOp) -> bool:
    """Whether all rows have the same weight and bias."""
    return not any(any(view.strides[:-1]) for view in (spec.weight, spec.bias) if view)


def _precision(views: Iterable[View]) -> DType | None:
    """The dtype of the kernels that take these views, if any do."""
    views = list(views)
    wide = accumulator(*(view.dtype for view in views))
    fits = all(2 * view.dtype.itemsize >= wide.itemsize and view.ndim - 2 <= abi.MAX_BATCH_AXES for view in views)
    return wide if fits else None


def _out_of_memory() -> NoReturn:
    raise ram.exhausted("a kernel's working memory")


def _launch(kernels: Kernels, kernel: str, wide: DType, plan: bytes) -> Launch:
    function = kernels.function(kernel, wide)

    def run(buffers: Sequence[NDArray], plan: bytes) -> None:
        if function(plan, tuple(buffers)):
            _out_of_memory()

    return Launch(f"{kernels.name}_{kernel}", run, plan)


def _product(given: Gemm, wide: DType, target: Target) -> Launch:
    kernels, forced = target
    spec = products.transposed(given) if forced is None and _better_transposed(given) else given
    kernel = _product_kernel(spec, forced)
    launch = _launch(kernels, kernel, wide, abi.product(spec, wide))
    if not any(spec.b.strides[:-2]) and (forced == "packed" if forced else _worth_packing(spec, wide, kernel)):
        launch = _packed_if_frozen(launch, kernels, spec.b, wide)
    suits_blas = all(view.dtype is wide and _is_blas_matrix(view) for view in (spec.a, spec.b))
    if suits_blas and (forced == "blas" if forced else _blas_is_faster(spec, wide, kernels, kernel)):
        launch = _blas_unless_limited(launch, kernels, given, wide)
    return launch


def _is_blas_matrix(view: View) -> bool:
    """NumPy would expand one whose lines share memory."""
    return 1 in view.strides[-2:] and not view.permute([-2, -1]).repeats


def _better_transposed(spec: Gemm) -> bool:
    m, n = spec.out.shape[-2:]
    # The streaming kernels read b once, so the large operand must be b.
    if min(m, n) <= _STREAM_ROWS // 2:
        return m > _STREAM_ROWS
    return spec.out.strides[-2] == 1 and spec.out.strides[-1] != 1


def _product_kernel(spec: Gemm, forced: str | None) -> str:
    (k, n), (k_step, n_step) = spec.b.shape[-2:], spec.b.strides[-2:]
    able = {"dot": k_step == 1 or k == 1, "sweep": n_step == 1 or n == 1}
    if forced in _PRODUCT_KERNELS:
        return forced if able.get(forced) else "tiled"
    if spec.out.shape[-2] > _STREAM_ROWS:
        return "tiled"
    return "dot" if able["dot"] and k > 1 else "sweep" if able["sweep"] else "tiled"


def _worth_packing(spec: Gemm, wide: DType, kernel: str) -> bool:
    m, nbytes = spec.out.shape[-2], math.prod(spec.b.shape[-2:]) * spec.b.dtype.itemsize
    if kernel == "dot" and m <= _STREAM_ROWS // 2 and nbytes > _CACHED_BYTES:
        return False
    return m >= _PACKED_ROWS and nbytes >= _PACKED_BYTES and (spec.b.dtype is wide or m <= _PACKED_HALF_ROWS)


def _blas_is_faster(spec: Gemm, wide: DType, kernels: Kernels, kernel: str) -> bool:
    m, (k, n), sizes = spec.out.shape[-2], spec.b.shape[-2:], kernels.sizes(wide)
    thin = (k < 4 * sizes.lanes or m * n == 1) if kernel == "dot" else n < sizes.tile_cols
    large = min(m, n, k) >= _BLAS_SIZE.get(kernels.name, sys.maxsize)
    return _HAS_BLAS and (large or (thin and m * n * k >= _BLAS_THIN_WORK))


def _packed_if_frozen(plain: Launch, kernels: Kernels, b: View, wide: DType) -> Launch:
    """Packs a frozen b on its first use, and runs `plain` on any other."""
    pack, packed, run_plain = kernels.function("pack", wide), kernels.function("packed", wide), plain.run
    (k, n), width, slot = b.shape[-2:], kernels.sizes(wide).tile_cols, b.slot
    nbytes = k * ceil_div(n, width) * width * b.dtype.itemsize
    key = (kernels.name, wide.name, b.dtype.name, b.offset, k, n, *b.strides[-2:])

    def run(buffers: Sequence[NDArray], arguments: tuple[bytes, int, Hashable]) -> None:
        plan, nbytes, key = arguments
        weight = buffers[slot]
        if type(weight) is not Frozen:
            return run_plain(buffers, plan)
        panels = weight.derived.get(key)
        if panels is None:
            memory = ram.empty((nbytes + 64,), np.uint8)
            panels = _Panels(memory.ctypes.data + -memory.ctypes.data % 64, memory)
            if pack(plan, tuple(buffers), panels.address):
                _out_of_memory()
            weight.derived[key] = panels
        if packed(plan, tuple(buffers), panels.address):
            _out_of_memory()

    return Launch(f"{plain.kernel}/packed", run, (plain.arguments, nbytes, key))


def _blas_unless_limited(own: Launch, kernels: Kernels, spec: Gemm, wide: DType) -> Launch:
    """NumPy's product, then the compiled epilogue."""
    in_place = spec.out.dtype is wide and spec.out.is_dense
    last = max(view.slot for view in products.views_of(spec).values())
    sums = spec.out if in_place else View.dense(wide, spec.out.shape, last + 1)
    bare = in_place and spec.alpha == 1 and not (spec.c or spec.residual or spec.activation)
    epilogue = None if bare else _launch(kernels, "epilogue", wide, abi.product(replace(spec, a=sums), wide))

    def run(buffers: Sequence[NDArray], arguments: tuple[Launch, Launch | None, tuple[View, ...]]) -> None:
        own, epilogue, views = arguments
        if threads.limit:
            return own.run(buffers, own.arguments)
        if not in_place:
            buffers = (*buffers[: last + 1], ram.empty(views[2].shape, wide.storage))
        a, b, out = (view.over(buffers[view.slot]) for view in views)
        with np.errstate(all="ignore"):
            np.matmul(a, b, out=out)
        if epilogue:
            epilogue.run(buffers, epilogue.arguments)

    return Launch(f"{own.kernel}/blas", run, (own, epilogue, (spec.a, spec.b, sums)))


def _transform(spec: Hadamard, wide: DType, target: Target, scratch: Scratch) -> list[Launch]:
    sizes = target.kernels.sizes(wide)
    rows, n = spec.x.shape[-2:]
    across = abs(spec.x.strides[-2]) < abs(spec.x.strides[-1]) and rows >= sizes.lanes // 2
    if target.forced in _TRANSFORM_KERNELS:
        across = target.forced == "columns"
    across = across and spec.order != "zigzag"
    # A tile of columns should take several cache lines from each row.
    longest = sizes.fwht_tile // (256 // wide.itemsize) if across else sizes.fwht_tile
    if n <= longest:
        can_stream = target.kernels.name in ("avx2", "avx512") and spec.x != spec.out
        plan = abi.transform(spec, streamed=can_stream and spec.out.nbytes >= _STREAMED_BYTES)
        return [_launch(target.kernels, "columns" if across and n > 1 else "rows", wide, plan)]
    if spec.order != "natural":
        # Short first rows come several to a tile, which then writes whole cache lines of the transposed matrix.
        parts = hadamard.ordered_passes(spec, min(longest, n // _FIRST_ORDERED), scratch)
        return [launch for part in parts for launch in lower(part, Target(target.kernels), scratch)]
    # The second pass is over columns, and does best on long stretches of few rows.
    run = min(longest, n // 8)
    passes = zip(hadamard.two_passes(spec, run, scratch), (target, Target(target.kernels)), strict=True)
    return [launch for part, part_target in passes for launch in lower(part, part_target, scratch)]
