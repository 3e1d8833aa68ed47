"""The dispatches of one product, once its variant is chosen."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from ...core.dtypes import float32
from ...core.view import View, ceil_div
from ...plan.products import views_of
from ...plan.specs import Gemm, Scratch
from .expressions import activation
from .kernel import Kernel
from .variants import SHADERS, Direct, Matrices, Matvec, Product, Small, Tile, needs

MATVEC_ROWS = 16

_COMBINE_THREADS = 64
_AXES = ("row", "col")


def along_k(view: View, k_axis: int, line_axis: int) -> bool:
    """Whether the depths of an operand lie closer in memory than its lines."""
    if view.shape[line_axis] == 1 or view.strides[line_axis] == 0:
        return True
    return view.shape[k_axis] > 1 and abs(view.strides[k_axis]) <= abs(view.strides[line_axis])


def reach(variant: Product, m: int) -> tuple[int, int, int]:
    """The rows, depths and columns that one workgroup, or one thread that works alone, covers in a turn at most."""
    match variant:
        case Tile() | Matrices():
            return variant.bm, variant.bk, variant.bn
        case Matvec():
            rows = min(1 << (m - 1).bit_length(), MATVEC_ROWS)
            return rows, 8 * variant.lanes * variant.unroll, 4 * variant.groups * variant.width
        case Direct():
            return 4, 4, 4
        case Small():
            return 1, 1, 4


def tile_count(variant: Product, shape: tuple[int, ...]) -> int:
    *batch, m, n = shape
    height, _, width = reach(variant, m)
    return math.prod(batch) * ceil_div(m, height) * ceil_div(n, width)


def kernels(spec: Gemm, variant: Product, splits: int, scratch: Scratch) -> Iterator[Kernel]:
    """With several `splits`, stretches of the depths are multiplied side by side, and a second kernel adds them up."""
    *batch, m, n = spec.out.shape
    k, step = spec.a.shape[-1], reach(variant, m)[1]
    stretch = k if splits == 1 else ceil_div(k, splits * step) * step
    if stretch >= k or isinstance(variant, Small | Direct):
        yield _multiply(spec, variant, k)
        return
    splits, padded = ceil_div(k, stretch), 4 * ceil_div(n, 4)
    with scratch.borrow(float32, (*batch, m, splits * padded)) as parts:
        out = parts.split_last(padded).permute([*range(len(batch)), -2, -3, -1]).narrow(-1, 0, n)
        a, b = (view.insert_axis(len(batch)).broadcast((*batch, splits, *view.shape[-2:])) for view in (spec.a, spec.b))
        yield _multiply(Gemm(a, b, out), variant, stretch)
        yield _combine(spec, parts, splits)


def _multiply(spec: Gemm, variant: Product, stretch: int) -> Kernel:
    m, n = spec.out.shape[-2:]
    k, views = spec.a.shape[-1], views_of(spec)
    height, step, width = reach(variant, m)
    along = {"a": along_k(spec.a, -1, -2), "b": along_k(spec.b, -2, -1)}
    run_axes = {**dict.fromkeys(views, -1), "a": -1 if along["a"] else -2, "b": -2 if along["b"] else -1}
    constants: dict[str, Any] = {**activation(spec.activation), "ALONG_K": along}
    constants.update((field.upper(), value) for field, value in variant._asdict().items())
    splits, groups = ceil_div(k, stretch) if stretch < k else 1, tile_count(variant, spec.out.shape)
    params: dict[str, int | float] = {"m": m, "n": n, "k": k, "alpha": spec.alpha, "beta": spec.beta}
    params.update(tiles_down=ceil_div(m, height), tiles_across=ceil_div(n, width))
    wide: list[str] = []

    if isinstance(variant, Small | Direct):
        params["blocks"] = groups
        groups = ceil_div(groups, variant.threads)
    else:
        params.update(splits=splits, stretch=stretch)
    match variant:
        case Matrices():
            wide = [x for x in "ab" if _has_eights(views[x], run_axes[x])]
        case Matvec():
            run_axes["a"] = -1
            del along["a"]
            if along["b"] and _has_eights(spec.b, -2):
                wide = [x for x in "ab" if _has_eights(views[x], run_axes[x])]
            constants.update(ROWS=height, RAGGED=k % (step if wide else step // 2) != 0)
        case Small():
            run_axes["b"] = -1
            del run_axes["a"], constants["ALONG_K"]
    vectors = [name for name, axis in run_axes.items() if views[name].has_runs(axis, 4)]
    flops, streamed = cost(spec, variant, stretch)
    shader, features = SHADERS[type(variant)], needs(variant)
    return Kernel(
        variant.name, shader, constants, views, _AXES, vectors, params, groups, flops, wide, features, streamed=streamed
    )


def cost(spec: Gemm, variant: Product, depth: int) -> tuple[int, int]:
    """The operations of all tiles, their unused parts included, and the bytes that they read past any cache."""
    height, _, width = reach(variant, spec.out.shape[-2])
    columns = tile_count(variant, spec.out.shape) * width * depth
    return 2 * height * columns, 0 if isinstance(variant, Tile | Matrices | Direct) else columns * spec.b.dtype.itemsize


def _has_eights(view: View, axis: int) -> bool:
    return view.dtype.itemsize == 2 and view.has_runs(axis, 8)


def _combine(spec: Gemm, parts: View, splits: int) -> Kernel:
    m, n = spec.out.shape[-2:]
    views = {"parts": parts, **{name: view for name, view in views_of(spec).items() if name not in ("a", "b")}}
    runs, lanes = spec.out.size // n * ceil_div(n, 4), 1 if splits <= 8 else 8
    constants = {**activation(spec.activation), "THREADS": _COMBINE_THREADS, "LANES": lanes}
    params = {"m": m, "n": n, "alpha": spec.alpha, "beta": spec.beta}
    params.update(splits=splits, runs=runs, runs_per_row=ceil_div(n, 4))
    vectors = [name for name, view in views.items() if view.has_runs(-1, 4)]
    groups = ceil_div(runs * lanes, _COMBINE_THREADS)
    return Kernel("gemm_combine", "gemm_combine.wgsl", constants, views, _AXES, vectors, params, groups)
