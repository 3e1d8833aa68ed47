"""From a row-major `Gemm` to the column-major call that cuBLASLt takes. Pure: no library is loaded.

A row-major matrix is its own transpose in column-major terms, so out = a @ b is asked for as outᵀ = bᵀ @ aᵀ:
cuBLAS's A is our b, and its B is our a. That also puts a bias along its rows, where its epilogue wants one.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...core.dtypes import DType, float32, promote
from ...core.view import View, ceil_div
from ...plan import symbols
from ...plan.elementwise import apply, copy
from ...plan.products import map_views, transposed, views_of
from ...plan.specs import Gemm, Scratch
from .kernel import Kernel
from .lower_elementwise import elementwise, epilogue, real

_MAX_EXTENT = (1 << 31) - 1
_SMALLEST_FACTOR = 2.0**-126
# The fast kernels for half types need lines of whole, aligned runs of this length. The others are several times slower.
_RUN = 8
# From these sides and multiply-adds on, that repays padded copies of the matrices.
_PADDED_SIDE, _PADDED_WORK = 192, 1 << 31
# Lines of whole pairs have kernels that are less slow.
_PADDED_SIDE_OF_PAIRS = 384


class Matrix(NamedTuple):
    """A column-major matrix as it is stored."""

    rows: int
    cols: int
    ld: int
    transposed: bool
    """Whether the product uses its transpose."""


def as_matrix(view: View) -> Matrix | None:
    """How cuBLAS finds the transpose of the view's last two axes, or None if it cannot."""
    if any(step < 0 for step in view.strides[:-2]):
        return None
    for flipped, stored in ((False, view), (True, view.swap_last())):
        (lines, length), (line_step, step) = stored.shape[-2:], stored.strides[-2:]
        ld = line_step if lines > 1 else length
        if (step == 1 or length == 1) and length <= ld <= _MAX_EXTENT:
            return Matrix(length, lines, ld, flipped)
    return None


def _is_row_major(view: View) -> bool:
    matrix = as_matrix(view)
    return matrix is not None and not matrix.transposed


@dataclass(frozen=True)
class BlasCall:
    """A `Gemm` that cuBLASLt can do whole. Its last batch axis is cuBLAS's, and the others are looped over."""

    spec: Gemm
    """Without `residual`. `out` and any `c` are row-major and of one dtype."""
    bias: View | None
    compute: DType

    name = "cublaslt"

    @property
    def views(self) -> list[View | None]:
        """cuBLAS's A, B, C and D, then the bias. With no `c`, C is D and is not read."""
        return [self.spec.b, self.spec.a, self.spec.c or self.spec.out, self.spec.out, self.bias]

    def as_gemm(self) -> Gemm:
        """The same work, for our own kernels."""
        if self.bias is None:
            return self.spec
        return replace(self.spec, c=self.bias, beta=1.0, residual=self.spec.c)


def alignment(view: View) -> int:
    """The bytes, up to 256, that every matrix and every line of the view is aligned to. Buffers are to 256."""
    matrix = as_matrix(view)
    assert matrix is not None
    return symbols.apply(
        math.gcd, 256, *(n * view.dtype.itemsize for n in (view.offset, matrix.ld, *view.strides[:-2]))
    )


def can_express(spec: Gemm) -> bool:
    depth = spec.a.shape[-1]
    return depth > 0 and max(depth, *spec.out.shape) <= _MAX_EXTENT


def steps(spec: Gemm, scratch: Scratch) -> Iterator[Kernel | BlasCall]:
    """Copies what cuBLASLt cannot read, multiplies, and then does what its epilogue cannot."""
    if not _is_row_major(spec.out) and as_matrix(spec.out):
        spec = transposed(spec)
    batch = sorted(range(spec.out.ndim - 2), key=lambda axis: spec.out.shape[axis])
    spec = map_views(spec, lambda _, view: view.permute([*batch, -2, -1]))
    wide = real(list(views_of(spec).values()))
    dtype = promote([spec.a.dtype, spec.b.dtype]) if wide is float32 else wide

    # Rows of a and columns of b that repeat are multiplied once, and the epilogue spreads their sums.
    m, n = spec.a.once().shape[-2], spec.b.once().shape[-1]
    whole = (m, n) == spec.out.shape[-2:]

    k = spec.a.shape[-1]
    pads = dtype.itemsize == 2 and spec.out.size * k >= _PADDED_WORK and min(m, n, k) >= _padded_side(spec)
    padded_k, padded_n = (ceil_div(size, _RUN) * _RUN if pads else size for size in (k, n))

    def is_slow(view: View) -> bool:
        matrix = as_matrix(view)
        return matrix is None or (pads and (alignment(view) < _RUN * dtype.itemsize or matrix.rows % _RUN != 0))

    with ExitStack() as borrowed:
        operands = []
        for view, depth_axis, sides in (
            (spec.a.narrow(-2, 0, m), -1, (m, padded_k)),
            (spec.b.narrow(-1, 0, n), -2, (padded_k, padded_n)),
        ):
            if view.dtype is not dtype or is_slow(view) or view.shape[-2:] != sides:
                once = view.once(keep=depth_axis)
                packed = borrowed.enter_context(scratch.borrow(dtype, (*once.shape[:-2], *sides)))
                yield from _pack(once, packed, depth_axis, scratch)
                view = packed.broadcast((*view.shape[:-2], *sides))
            operands.append(view)
        a, b = operands

        direct = whole and padded_n == n and _is_row_major(spec.out) and not is_slow(spec.out)
        direct = direct and spec.out.dtype in (dtype, wide)
        if direct and (call := _fused(replace(spec, a=a, b=b), wide)):
            yield call
            return
        # The epilogue must see the sums before they are rounded to a half type.
        in_place, shape = direct and spec.out.dtype is wide, (*spec.out.shape[:-2], m, padded_n)
        sums = spec.out if in_place else borrowed.enter_context(scratch.borrow(wide, shape))
        yield BlasCall(Gemm(a, b, sums, beta=0.0, allow_tf32=spec.allow_tf32), None, wide)
        sums = sums.narrow(-1, 0, n)
        yield from epilogue(spec, sums if whole else sums.broadcast(spec.out.shape), scratch)


def _padded_side(spec: Gemm) -> int:
    pairs = all(view.has_runs(-1, 2) or view.has_runs(-2, 2) for view in (spec.a, spec.b, spec.out))
    return _PADDED_SIDE_OF_PAIRS if pairs else _PADDED_SIDE


def _pack(view: View, packed: View, depth_axis: int, scratch: Scratch) -> Iterator[Kernel]:
    """Further depths become zeros. Further lines may hold anything, since they only reach sums that are not used."""
    rows, cols = view.shape[-2:]
    yield from elementwise(copy(view, packed.narrow(-2, 0, rows).narrow(-1, 0, cols)), scratch)
    depth = view.shape[depth_axis]
    if further := packed.shape[depth_axis] - depth:
        yield from elementwise(apply(None, [0.0], packed.narrow(depth_axis, depth, further)), scratch)


def _fused(spec: Gemm, wide: DType) -> BlasCall | None:
    """cuBLASLt computes activation(alpha · A·B + beta · C + bias), where the activation is ReLU or the tanh GELU."""
    # Its GELU takes a coarse tanh, so like TF32 it has to be asked for.
    fusable = (None, "relu", "gelu_tanh") if spec.allow_tf32 else (None, "relu")
    if spec.activation not in fusable or (spec.activation and spec.residual):
        return None
    # A BLAS does not read what it scales by 0, and so would drop a NaN there.
    if min(abs(spec.alpha), abs(spec.beta) if spec.c else 1) < _SMALLEST_FACTOR:
        return None
    if any(view and view.dtype is not spec.out.dtype for view in (spec.c, spec.residual)):
        return None
    c, beta, bias = spec.c, spec.beta, None
    if c and beta == 1 and _is_bias(c):
        c, bias = None, c
    if spec.residual:
        if c:
            return None
        c, beta = spec.residual, 1.0
    if (c and not _is_row_major(c)) or (wide is not float32 and (bias or spec.activation)):
        return None
    return BlasCall(replace(spec, c=c, beta=beta if c else 0.0, residual=None), bias, wide)


def _is_bias(c: View) -> bool:
    """One packed row for all. The heuristic cannot be told the bias's alignment, so it has to be good."""
    one_row = all(step == 0 or n == 1 for n, step in zip(c.shape[:-1], c.strides[:-1], strict=True))
    return one_row and c.strides[-1] == 1 and c.offset * c.dtype.itemsize % 16 == 0
