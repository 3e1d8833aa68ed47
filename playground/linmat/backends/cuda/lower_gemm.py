"""A `Gemm` spec as work for our small kernel, our mat-vecs, or cuBLASLt."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ...core.dtypes import bfloat16, float32
from ...core.view import View, ceil_div
from ...plan.products import transposed
from ...plan.specs import Gemm, Scratch
from . import blas_plan, tuning
from .expressions import activation
from .kernel import AXES, Kernel, Source, peel
from .lower_elementwise import THREADS, real
from .tuning import MATVEC_ROWS, Matvec, Target, TensorMatvec

_MAX_MATVEC_BATCHES = 65535
# By the size of a's elements. With more rows than these, cuBLASLt is quicker over a short k.
_SHALLOW_ROWS = {2: 4, 4: 8}


def gemm(spec: Gemm, target: Target, scratch: Scratch) -> Iterator[Kernel | blas_plan.BlasCall]:
    *_, m, n = spec.out.shape
    k, forced = spec.a.shape[-1], target.forced
    if not blas_plan.can_express(spec) or forced == "gemm_small":
        return small(spec)
    if isinstance(forced, Matvec | TensorMatvec) and _fits_matvec(spec):
        return _matvec(spec, target)
    if forced != "cublaslt":
        if (k <= 32 and m * n <= 1024) or (k <= 64 and spec.out.size * k <= 1 << 18):
            return small(spec)
        narrow = transposed(spec) if n < m else spec
        if _fits_matvec(narrow) and (k >= 256 or _suits_shallow(narrow)) and k <= _deepest_matvec(narrow):
            return _matvec(narrow, target)
    return blas_plan.steps(spec, scratch)


def _deepest_matvec(spec: Gemm) -> int:
    """With few columns and a long k, too few blocks would have work. cuBLAS can split k."""
    m, n = spec.out.shape[-2:]
    # Many rows without tensor cores need the arithmetic of every multiprocessor, and not only the memory's speed.
    return (4 if m > 8 and spec.a.dtype is float32 else 32) * max(n, 256)


def _suits_shallow(spec: Gemm) -> bool:
    """Queries against a cache of keys. cuBLASLt would search for an algorithm each time that the cache grows."""
    return spec.out.shape[-2] <= _SHALLOW_ROWS[spec.a.dtype.itemsize] and spec.a.shape[-1] >= 32


def _roles(spec: Gemm) -> list[View | None]:
    return [spec.out, spec.a, spec.b, spec.c, spec.residual]


def _scalars(spec: Gemm) -> dict[str, int | float]:
    return {"depth": spec.a.shape[-1], "alpha": spec.alpha, "beta": spec.beta}


def small(spec: Gemm) -> Iterator[Kernel]:
    """Right for every product, and quick for small ones."""
    source = Source.of("gemm_small.cu", REAL=real(_roles(spec)), THREADS=THREADS, **activation(spec.activation))
    for views in peel(_roles(spec), AXES):
        count = math.prod(spec.out.shape[-AXES:])
        yield Kernel("gemm_small", source, views, ceil_div(count, THREADS), THREADS, {"count": count, **_scalars(spec)})


def _fits_matvec(spec: Gemm) -> bool:
    a, b = spec.a, spec.b
    return (
        a.shape[-2] <= MATVEC_ROWS[-1]
        and real(_roles(spec)) is float32
        and a.dtype in (b.dtype, float32)
        and a.has_runs(-1, 16 // a.dtype.itemsize)
        and b.has_runs(-2, 16 // b.dtype.itemsize)
        and math.prod(a.shape[:-2]) <= _MAX_MATVEC_BATCHES
        and a.ndim <= AXES
        # Within one batch, a is indexed with 32 bits.
        and abs(a.strides[-2]) * a.shape[-2] + a.shape[-1] < 1 << 31
    )


def _matvec(spec: Gemm, target: Target) -> Iterator[Kernel]:
    *batch, m, n = spec.out.shape
    dtype = spec.b.dtype
    rows = next(count for count in MATVEC_ROWS if count >= m)
    tensor_cores = spec.a.dtype.itemsize == 2 and (dtype is not bfloat16 or target.capability >= 80)
    variant = tuning.matvec(rows, dtype, tensor_cores, wide=n * math.prod(batch) >= 64 * target.multiprocessors)
    if spec.a.shape[-1] < 256:
        variant = tuning.shallow_matvec(tensor_cores)
    if isinstance(target.forced, Matvec) or (isinstance(target.forced, TensorMatvec) and tensor_cores):
        variant = target.forced
    shape = {field.upper(): value for field, value in variant._asdict().items()} | activation(spec.activation)
    if isinstance(variant, TensorMatvec):
        source = Source.of("matvec_tensor.cu", B_TYPE=dtype, ROWS=max(rows, 8), **shape)
    else:
        source = Source.of("matvec.cu", A_TYPE=spec.a.dtype, B_TYPE=dtype, ROWS=rows, **shape)
    blocks, threads = ceil_div(n, variant.cols), 32 * variant.warps
    yield Kernel(variant.name, source, _roles(spec), blocks, threads, _scalars(spec), math.prod(batch))
