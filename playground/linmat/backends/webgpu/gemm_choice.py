"""Which variant suits a product's shape, and into how many stretches its depths are split."""

from __future__ import annotations

import math
from typing import TypeVar

from ...core.dtypes import float16
from ...core.view import ceil_div
from ...plan import symbols
from ...plan.products import transposed
from ...plan.specs import Gemm
from . import gemm_cost, tuning
from .gemm_kernels import MATVEC_ROWS, along_k, reach, tile_count
from .target import Target
from .variants import Matrices, Matvec, Product, Radix, Tile

AnyTile = TypeVar("AnyTile", bound=Tile | Matrices)

# For the kernels that have no cost model: the turns that repay a second dispatch, and the fewest in a stretch.
_MATVEC_TURNS, _OTHER_TURNS = (12, 2), (32, 8)


def choose(spec: Gemm, target: Target) -> tuple[Gemm, Product]:
    """The variant, and the product the way round that it wants."""
    *batch, m, n = spec.out.shape
    k, forced = spec.a.shape[-1], target.forced
    halves = spec.a.dtype is float16 and spec.b.dtype is float16
    if k and forced is not None and not isinstance(forced, Radix) and (halves or not isinstance(forced, Matrices)):
        return spec, forced
    if min(m, n) >= 4 and max(m, n) <= 32 and 4 < k <= 256 and math.prod(batch) >= target.tuning.busy:
        return spec, tuning.MANY_SMALL
    if k <= 4 or (k <= 32 and m * n <= 1024):
        return transposed(spec) if n < min(m, 4) else spec, tuning.SMALL
    if min(m, n) <= MATVEC_ROWS:
        spec = transposed(spec) if n < m else spec
        return spec, _for_few_rows(spec, target, halves)
    if abs(spec.out.strides[-2]) < abs(spec.out.strides[-1]):
        spec = transposed(spec)
    return spec, for_many_rows(spec, target, halves, target.tuning.narrow)


def for_many_rows(spec: Gemm, target: Target, halves: bool, others: tuple[Tile, ...] = ()) -> Product:
    """The quickest of the table's large and medium tiles, and of any `others`."""
    table = target.tuning
    choices: tuple[Product, ...] = (table.large, table.medium, *others)
    if halves and target.offers(tuning.MEDIUM_MATRICES):
        choices = table.large_matrices, tuning.MEDIUM_MATRICES
    offered = [each for each in choices if target.offers(each)] or [tuning.PORTABLE.medium]
    tiles = tuple(each for each in offered if isinstance(each, Tile | Matrices))
    if len(tiles) < len(offered):
        # The model is of tiles alone. Large work gets the first choice, and the rest the second.
        first = offered[0]
        return first if tile_count(first, spec.out.shape) >= table.busy else offered[:2][-1]
    return quickest(spec, target, tiles)


def quickest(spec: Gemm, target: Target, tiles: tuple[AnyTile, ...]) -> AnyTile:
    return tiles[symbols.apply(gemm_cost.quickest, tiles, *_sizes(spec, target))]


def _sizes(spec: Gemm, target: Target) -> tuple[int, ...]:
    """What the cost model takes. A multiprocessor holds two large tiles."""
    *batch, m, n = spec.out.shape
    return ceil_div(target.tuning.busy, 2), math.prod(batch), m, max(spec.a.shape[-1], 1), n


def _for_few_rows(spec: Gemm, target: Target, halves: bool) -> Product:
    table, (m, k) = target.tuning, spec.a.shape[-2:]
    choices: list[Product]
    if along_k(spec.b, -2, -1):
        choices = [table.one_row if m == 1 else table.few_rows if m <= 4 else table.many_rows, *tuning.SHORTER_MATVECS]
    else:
        choices = [table.across, tuning.SHORTER_MATVECS[-1]]
    if table.flat and m > 8:
        choices.insert(0, table.flat)
    if halves and m > 4:
        choices.insert(0, tuning.FLAT_MATRICES)
    for variant in choices[:-1]:
        if target.offers(variant) and k >= reach(variant, m)[1] and _fills_enough(variant, spec, target):
            return variant
    return choices[-1]


def _fills_enough(variant: Product, spec: Gemm, target: Target) -> bool:
    """The widest workgroups read a less often, but few of them fit at once, so they need about a whole wave."""
    count, busy = tile_count(variant, spec.out.shape), target.tuning.busy
    if isinstance(variant, Matrices):
        return 2 * count >= busy
    return not (isinstance(variant, Matvec) and variant.width > 1) or count >= 0.8 * ceil_div(count, busy) * busy


def splits(spec: Gemm, variant: Product, target: Target) -> int:
    if target.splits is not None or target.forced is not None:
        return target.splits or 1
    if isinstance(variant, Tile | Matrices) and variant != tuning.FLAT_MATRICES:
        return symbols.apply(gemm_cost.best_splits, variant, *_sizes(spec, target))
    turns = spec.a.shape[-1] // reach(variant, spec.out.shape[-2])[1]
    worthwhile, least = _MATVEC_TURNS if isinstance(variant, Matvec) else _OTHER_TURNS
    if turns < worthwhile:
        return 1
    return max(min(target.tuning.busy // tile_count(variant, spec.out.shape), turns // least), 1)
