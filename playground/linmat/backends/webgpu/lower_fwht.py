"""A `Hadamard` spec as kernels: factored into passes that fit a tile, and cut to the device's limits."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from ...core.dtypes import float32
from ...core.view import View, ceil_div
from ...plan.elementwise import apply, copy
from ...plan.hadamard import map_views, simplify, two_passes, views_of, with_views
from ...plan.specs import Hadamard, Scratch
from . import splitting
from .kernel import Kernel
from .lower_elementwise import elementwise
from .target import Target
from .variants import Radix

_MAX_TILE_BITS = 13
_MAX_THREAD_BITS = 8

# A pass along a strided axis takes this many bits of columns with it, to read memory in runs of 64 bytes.
_COLUMN_BITS = 4

# Memory is read and written by eight neighbouring threads at neighbouring vec4s.
_CONTIGUOUS_BITS = 3


class Round(NamedTuple):
    """fwht.wgsl explains the fields."""

    places: list[int]
    spread: list[tuple[int, int]]
    butterflies: list[int]


def hadamard(spec: Hadamard, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    views = views_of(spec)
    bits = spec.out.shape[-1].bit_length() - 1
    tile_bits = min((target.limits.workgroup_bytes // 2).bit_length() - 1, _MAX_TILE_BITS)
    room = tile_bits - min(_column_bits(spec), _COLUMN_BITS)
    if bits > room:
        # Contiguous rows give the first pass all that it can take. Strided passes share their bits evenly.
        first = room if room == tile_bits else ceil_div(bits, ceil_div(bits, room))
        for rows in [spec] if spec.out.dtype is float32 else _within_scratch(spec, target):
            for each in two_passes(rows, 1 << first, scratch):
                yield from hadamard(each, target, scratch)
    elif all(splitting.fits(view, target) for view in views.values()):
        yield _kernel(spec, target, tile_bits)
    else:
        for part in splitting.parts(views, splitting.leading(views), target):
            rows = with_views(spec, part.views)
            if part.too_wide:
                for each in _within_scratch(rows, target):
                    yield from _through_scratch(each, target, scratch)
            else:
                yield from hadamard(rows, target, scratch)


def _within_scratch(spec: Hadamard, target: Target) -> Iterator[Hadamard]:
    """The work in parts whose float32 copies each fit a binding, or are of one row."""
    out, views = spec.out, views_of(spec)
    widest = max(range(out.ndim - 1), key=lambda axis: out.shape[axis])
    if 4 * out.size <= target.binding_bytes or out.shape[widest] == 1:
        yield spec
        return
    for half in splitting.halves(views, dict.fromkeys(views, widest)):
        yield from _within_scratch(with_views(spec, half), target)


def _through_scratch(spec: Hadamard, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    """For rows whose own points lie too far apart for one binding. A copy can be cut anywhere."""

    def move(source: View, signs: View | None, to: View) -> Iterator[Kernel]:
        return elementwise(apply("multiply", [source, signs], to) if signs else copy(source, to), target, scratch)

    with scratch.borrow(float32, spec.out.shape) as dense:
        yield from move(spec.x, spec.signs_before, dense)
        yield from hadamard(simplify(Hadamard(dense, dense, spec.scale)), target, scratch)
        yield from move(dense, spec.signs_after, spec.out)


def _column_bits(spec: Hadamard) -> int:
    """The bits that would cover the last leading axis as columns, or 0 if vec4s should run along the points."""
    (cols, n), (col_step, step) = spec.out.shape[-2:], spec.out.strides[-2:]
    if n >= 4 and (cols == 1 or abs(step) < abs(col_step)):
        return 0
    return max((cols - 1).bit_length(), 2)


def _kernel(spec: Hadamard, target: Target, max_tile_bits: int) -> Kernel:
    radix = target.forced if isinstance(target.forced, Radix) else target.tuning.radix
    active = spec.out.shape[-1].bit_length() - 1
    spec = _pairs_as_fours(spec)
    point_bits = spec.out.shape[-1].bit_length() - 1
    wanted = _column_bits(spec)
    tile_bits = min(max(radix.tile_bits, point_bits + min(wanted, _COLUMN_BITS)), max_tile_bits)
    column_bits = min(wanted, tile_bits - point_bits)
    register_bits = max(radix.register_bits, tile_bits - 2 - _MAX_THREAD_BITS)
    butterflies = range(column_bits, column_bits + active)

    views = views_of(spec)
    # A buffer cannot be bound for reading and for writing at once.
    in_place = spec.x == spec.out
    if in_place:
        del views["x"]
    if column_bits and spec.out.ndim == 2:
        views = {name: view.insert_axis(0) for name, view in views.items()}
    axes = ["col", "point"] if column_bits else ["point"]
    rows = math.prod(views["out"].shape[: -len(axes)])
    cols = spec.out.shape[-2] if column_bits else 1
    across = ceil_div(cols, 1 << column_bits)
    constants = {
        "TILE_BITS": tile_bits,
        "POINT_BITS": point_bits,
        "COLUMN_BITS": column_bits,
        "IN_VECTOR": [bit for bit in butterflies if bit < 2],
        "ROUNDS": rounds([bit - 2 for bit in butterflies if bit >= 2], tile_bits - 2, register_bits),
        "PARTS": 1 if tile_bits <= radix.whole_bits and 4 << tile_bits <= target.limits.workgroup_bytes else 2,
        "SOURCE": "out" if in_place else "x",
    }
    vectors = [name for name, view in views.items() if view.has_runs(-len(axes), 4)]
    params = {"rows": rows, "cols": cols, "tiles_across": across, "scale": spec.scale}
    groups = ceil_div(rows, 1 << (tile_bits - point_bits - column_bits)) * across
    return Kernel(radix.name, "fwht.wgsl", constants, views, axes, vectors, params, groups)


def _pairs_as_fours(spec: Hadamard) -> Hadamard:
    """Rows of two, seen as half as many rows of four where they are packed, so that they move as vectors."""
    *leading, rows, n = spec.out.shape
    shape = (*leading, rows // 2, 4)
    if n != 2 or rows % 2 or any(view.reshape(shape) is None for view in views_of(spec).values()):
        return spec
    return simplify(map_views(spec, lambda view: view.reshape(shape) or view))


def rounds(butterflies: list[int], index_bits: int, register_bits: int) -> list[Round]:
    """Shares the rising bits of the vec4 index that take a butterfly among rounds.

    The first and last rounds touch memory, so they leave the lowest bits to neighbouring threads.
    """
    first = [bit for bit in butterflies if bit >= _CONTIGUOUS_BITS][-register_bits:]
    rest = [bit for bit in butterflies if bit not in first]
    turns = [first, *(rest[i : i + register_bits] for i in range(0, len(rest), register_bits))]
    if any(bit < _CONTIGUOUS_BITS for bit in turns[-1]):
        turns.append([])

    result = []
    for turn in turns:
        others = [bit for bit in range(index_bits) if bit not in turn]
        of_threads = others[: index_bits - register_bits]
        held = turn + others[index_bits - register_bits :]
        places = [sum((i >> j & 1) << bit for j, bit in enumerate(held)) for i in range(1 << register_bits)]
        masks: dict[int, int] = {}
        for j, bit in enumerate(of_threads):
            masks[bit - j] = masks.get(bit - j, 0) | 1 << j
        result.append(
            Round(places, [(mask, shift) for shift, mask in masks.items()], [1 << j for j in range(len(turn))])
        )
    return result
