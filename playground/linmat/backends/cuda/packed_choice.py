"""Which tile suits a quantised product. Its time is mostly that of the bytes which each multiprocessor must take in,
so the best is the one that shares them out most evenly. The constants were measured on an H100."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from ...core.view import ceil_div
from .tuning import PackedTile

LINES = (8, 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 4096)
"""The choice is made for these counts alone, so that a loop over lengths meets few variants."""

_BYTES_PER_NS = 40
_NS_PER_PRODUCT = {(False, False): 4.5e-4, (False, True): 2.2e-4, (True, False): 2.2e-4, (True, True): 0.7e-4}
"""By whether they are of warpgroups, and of integers."""
_NS_PER_WAVE, _NS_PER_CLUSTER = 2000, 3500
_NS_PER_DECODED, _NS_PER_DENSE_PRODUCT = 1.15e-3, 3.64e-4
# Filling the table of pairs takes as long as it saves on this many weights.
_WEIGHTS_FOR_PAIRS = 1 << 16
# Clusters lie within one part of the chip, which leaves some multiprocessors idle.
_USABLE = {1: 1.0, 2: 1.0, 4: 0.91}
# For a model's head. Of two blocks on a multiprocessor, one streams while the other starts. Longer rows leave no room.
_PAIRED, _PAIRED_DEPTH, _WIDEST_TILE = PackedTile(1, 1, 8, 1, 1, 128, 4, blocks=2), 4096, 384


class Problem(NamedTuple):
    lines: int
    n: int
    k: int
    bits: int
    integers: bool
    warpgroups: bool
    """Whether the card has them, and the format suits them."""
    clusters: bool
    multiprocessors: int


def bucket(lines: int) -> int:
    return next((count for count in LINES if lines <= count), LINES[-1])


def _for_few_lines(problem: Problem, depth: int) -> Iterator[PackedTile]:
    """Each has 8 to 16 warps. A shallow weight is spread over as many as it can keep busy for one turn."""
    height = problem.lines // 8
    shapes = [
        (1, 1, 8),
        (2, 1, 8),
        (3, 1, 8),
        (2, 2, 4),
        (3, 2, 8 if height == 1 else 4),
        (2, 4, 2),
        (3, 3, 4),
        (3, 4, 2),
    ]
    for width, across, deep in [*shapes, *[(2, 7, 2)] * (height == 1), (2, 8, 1), (3, 8, 1)]:
        span = 64 if deep == 8 and height > 2 else 128
        if height == 1 and across == 1 and depth <= 12 * 64:
            deep, span = ceil_div(depth, 64), 64
        while deep > 1 and (deep - 1) * span >= depth:
            deep -= 1
        pairs = 16 * width * across * depth >= _WEIGHTS_FOR_PAIRS
        yield PackedTile(width, height, across, 1, deep, span, 4 if span == 64 or deep == 1 else 3, pairs=pairs)


def _for_warpgroups(problem: Problem) -> Iterator[PackedTile]:
    span, stages = (128, 4) if problem.integers else (256, 2)
    for height in (8, 16):
        yield PackedTile(1, height, 4, 1, 2, 128, 4, warpgroups=True)
        yield PackedTile(1, height, 8, 1, 2 if height == 8 else 1, span, stages, warpgroups=True)
        yield PackedTile(1, height, 12, 1, 1, span, stages, warpgroups=True)
    if problem.integers:
        yield PackedTile(1, 32, 8, 1, 1, 256, 2, warpgroups=True)


def _for_many_lines() -> Iterator[PackedTile]:
    yield from (PackedTile(2, 8, across, 1, 4, 64, 4) for across in (1, 2, 3))
    yield from (PackedTile(2, 8, 3, 2, 2, 64, 4), PackedTile(3, 8, 2, 4, 1, 128, 3))


def candidates(problem: Problem) -> Iterator[PackedTile]:
    for splits in _USABLE if problem.clusters else [1]:
        if problem.lines <= 32:
            tiles = _for_few_lines(problem, ceil_div(problem.k, splits))
        else:
            tiles = _for_warpgroups(problem) if problem.warpgroups else _for_many_lines()
        # With one warp along k, a block of few lines has too little work in a stage for a cluster to pay.
        yield from (tile._replace(splits=splits) for tile in tiles if splits == 1 or tile.deep > 1 or tile.lines > 32)


def nanoseconds(problem: Problem, tile: PackedTile) -> float:
    blocks = ceil_div(problem.lines, tile.lines) * ceil_div(problem.n, tile.cols) * tile.splits
    waves = ceil_div(blocks, int(problem.multiprocessors * _USABLE[tile.splits]))
    depth = ceil_div(problem.k, tile.depth * tile.splits) * tile.depth
    loads = (tile.cols * problem.bits / 8 + tile.lines * (1 if problem.integers else 2)) / _BYTES_PER_NS
    products = tile.cols * tile.lines * _NS_PER_PRODUCT[tile.warpgroups, problem.integers]
    return waves * (depth * (loads + products) + _NS_PER_WAVE + _NS_PER_CLUSTER * (tile.splits > 1))


@lru_cache(maxsize=1024)
def choose(problem: Problem) -> PackedTile:
    many_waves = problem.n > _WIDEST_TILE * problem.multiprocessors
    if many_waves and (problem.lines, problem.bits) == (LINES[0], 8) and problem.k <= _PAIRED_DEPTH:
        return _PAIRED
    return min(candidates(problem), key=lambda tile: nanoseconds(problem, tile))


def best_nanoseconds(problem: Problem) -> float:
    return nanoseconds(problem, choose(problem._replace(lines=bucket(problem.lines))))


def slab_nanoseconds(problem: Problem) -> float:
    """For decoding the whole weight, and then cuBLASLt."""
    per_weight = _NS_PER_DECODED + problem.lines * _NS_PER_DENSE_PRODUCT / problem.multiprocessors
    return 3 * _NS_PER_WAVE + problem.n * problem.k * per_weight
