"""A `Hadamard` spec as kernels: factored into passes that fit a tile, and cut to the device's limits."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ...core.dtypes import float32, int32
from ...core.view import View, ceil_div
from ...plan.elementwise import apply, copy
from ...plan.hadamard import (
    in_pieces,
    is_turned,
    map_views,
    natural_positions,
    ordered_passes,
    ordered_run,
    simplify,
    two_passes,
    views_of,
    with_views,
)
from ...plan.specs import Hadamard, Scratch
from . import splitting
from .kernel import Kernel
from .lower_elementwise import elementwise
from .target import Target
from .variants import Radix

_MAX_THREAD_BITS = 8
# A pass across columns is quickest with this many bits of points, and as many of columns.
_SQUARE_BITS = 6
# No first pass over contiguous rows gains by being shorter than this.
_LEAST_FIRST_BITS = 13

# A pass along a strided axis takes columns with it, to read memory in runs of 64 bytes, or of 32 to save a pass.
_COLUMN_BITS, _LEAST_COLUMN_BITS = 4, 3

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
    longest = min(target.limits.workgroup_bytes, target.binding_bytes // 4)
    tile_bits = min(longest.bit_length() - 1, target.tuning.fwht_bits)
    room = tile_bits - min(_column_bits(spec), _LEAST_COLUMN_BITS)
    if bits == room + 1 and _can_fold(spec, target):
        halves = map_views(spec, lambda view: view.split_last(1 << room))
        yield _kernel(halves, target, tile_bits, folds=True)
    elif bits > room:
        in_out = spec.out.dtype.itemsize == 4 and (spec.order == "natural" or spec.x != spec.out)
        for rows in [spec] if in_out else _within_scratch(spec, target):
            for piece in in_pieces(rows, target.tuning.fwht_piece):
                for each in _passes(piece, room, scratch):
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


def _can_fold(spec: Hadamard, target: Target) -> bool:
    """Whether two workgroups can each read all of a row, and do its highest butterfly as they load."""
    return (
        spec.order == "natural"
        and spec.x.slot != spec.out.slot
        and not (spec.signs_before or spec.checked)
        and not _column_bits(spec)
        and all(splitting.fits(view, target) for view in views_of(spec).values())
    )


def _passes(spec: Hadamard, room: int, scratch: Scratch) -> Iterator[Hadamard]:
    bits = spec.out.shape[-1].bit_length() - 1
    if spec.order != "natural":
        return ordered_passes(spec, ordered_run(spec), scratch)
    along = max(bits - _SQUARE_BITS, _LEAST_FIRST_BITS)
    # Strided passes share their bits evenly.
    first = ceil_div(bits, ceil_div(bits, room)) if _column_bits(spec) else min(room, along)
    return two_passes(spec, 1 << first, scratch)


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

    with scratch.borrow(int32 if spec.checked else float32, spec.out.shape) as dense:
        yield from move(spec.x, spec.signs_before, dense)
        in_place = Hadamard(dense, dense, spec.scale, order=spec.order, checked=spec.checked)
        yield from hadamard(simplify(in_place), target, scratch)
        yield from move(dense, spec.signs_after, spec.out)


def _column_bits(spec: Hadamard) -> int:
    """The bits that would cover the last leading axis as columns, or 0 if vec4s should run along the points."""
    (cols, n), (col_step, step) = spec.out.shape[-2:], spec.out.strides[-2:]
    if n >= 4 and (cols == 1 or abs(step) < abs(col_step)):
        return 0
    return max((cols - 1).bit_length(), 2)


def _kernel(spec: Hadamard, target: Target, max_tile_bits: int, folds: bool = False) -> Kernel:
    radix = target.forced if isinstance(target.forced, Radix) else target.tuning.radix
    active = spec.out.shape[-1].bit_length() - 1
    spec = _pairs_as_fours(spec)
    point_bits = spec.out.shape[-1].bit_length() - 1
    wanted = _column_bits(spec)
    turned = is_turned(spec)
    # The axis along which each operand's vec4s lie.
    stored_along = -2 if wanted else -1
    loaded_along = -1 if turned else stored_along
    along = {"out": stored_along, "signs_after": stored_along, "x": loaded_along, "signs_before": loaded_along}
    halves = {"x": spec.x, "out": spec.out} if spec.order == "natural" else {"x": spec.x} if spec.x != spec.out else {}
    wide = [name for name, view in halves.items() if view.dtype.itemsize == 2 and view.has_runs(along[name], 8)]
    line_bits = min(wanted, max(2 * _SQUARE_BITS - point_bits, _COLUMN_BITS), _SQUARE_BITS)
    tile_bits = min(max(radix.tile_bits, point_bits + line_bits), max_tile_bits)
    column_bits = min(wanted, tile_bits - point_bits)
    register_bits = max(radix.register_bits, tile_bits - 2 - _MAX_THREAD_BITS)
    butterflies = range(active) if turned else range(column_bits, column_bits + active)
    by_vector = [bit - 2 for bit in butterflies if bit >= 2]
    if turned:
        lowest = list(range(point_bits - 2, point_bits - 2 + column_bits))
    else:
        lowest = by_vector[::-1] if spec.order != "natural" and not column_bits else []
    plan = rounds(by_vector, tile_bits - 2, register_bits, "x" in wide, "out" in wide, lowest)
    # Halves need more workgroups in flight for the same bytes, so each takes less workgroup memory.
    whole_bits = min(radix.whole_bits - 2 * ("x" in wide), target.limits.workgroup_bytes.bit_length() - 3)
    parts = 1 << min(max(tile_bits - whole_bits, 0), 2)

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
        "ROUNDS": plan,
        "PARTS": parts,
        "FOLDS": folds,
        "ORDER": spec.order,
        "TURNED": turned,
        "CHECKS": spec.checked and ("halves" if spec.checked.halves else "sums"),
        "STORES": stores(plan[-1].places, column_bits, point_bits, spec.order, turned),
        "SOURCE": "out" if in_place else "x",
    }
    vectors = [name for name, view in views.items() if view.has_runs(along[name], 4)]
    if spec.checked:
        views["out_faults"] = spec.checked.faults.subscript(-1).broadcast(views["out"].shape)
    params = {"rows": rows, "cols": cols, "tiles_across": across, "scale": spec.scale}
    groups = ceil_div(rows, 1 << (tile_bits - point_bits - column_bits)) * across
    return Kernel(radix.name, "fwht.wgsl", constants, views, axes, vectors, params, groups, wide=wide)


def _pairs_as_fours(spec: Hadamard) -> Hadamard:
    """Rows of two, seen as half as many rows of four where they are packed, so that they move as vectors."""
    *leading, rows, n = spec.out.shape
    shape = (*leading, rows // 2, 4)
    if n != 2 or rows % 2 or any(view.reshape(shape) is None for view in views_of(spec).values()):
        return spec
    return simplify(map_views(spec, lambda view: view.reshape(shape) or view))


def rounds(
    butterflies: list[int], index_bits: int, register_bits: int, wide_in: bool, wide_out: bool, lowest: list[int]
) -> list[Round]:
    """Shares the rising bits of the vec4 index that take a butterfly among rounds.

    The first and last rounds touch memory, so they leave the lowest bits to neighbouring threads, except that a wide
    access has bit 0 in registers. Where the store moves the bits, `lowest` are those that become the lowest in memory.
    """
    kept = lowest[:2] or [0] * wide_out
    todo = [bit for bit in butterflies if bit not in lowest[:2]]
    paired = [0] * wide_in
    first = paired + [bit for bit in todo if bit >= _CONTIGUOUS_BITS + wide_in][len(paired) - register_bits :]
    rest = [bit for bit in todo if bit not in first]
    turns = [first, *(rest[i : i + register_bits] for i in range(0, len(rest), register_bits))]
    last = kept + [bit for bit in turns[-1] if bit not in kept]
    if lowest:
        serves = len(turns) > 1
    else:
        serves = len(turns) == 1 and wide_in >= wide_out
        serves = serves or (len(turns) > 1 and min(turns[-1]) >= _CONTIGUOUS_BITS + wide_out)
    if serves and len(last) <= register_bits:
        turns[-1] = last
    else:
        turns.append(kept)

    result, left = [], set(butterflies)
    for number, turn in enumerate(turns, 1):
        others = [bit for bit in range(index_bits) if bit not in turn]
        if number == len(turns):
            others.sort(key=lambda bit: lowest.index(bit) if bit in lowest else index_bits + bit)
        of_threads = others[: index_bits - register_bits]
        held = turn + others[index_bits - register_bits :]
        places = [sum((i >> j & 1) << bit for j, bit in enumerate(held)) for i in range(1 << register_bits)]
        masks: dict[int, int] = {}
        for j, bit in enumerate(of_threads):
            masks[bit - j] = masks.get(bit - j, 0) | 1 << j
        spread = [(mask, shift) for shift, mask in masks.items()]
        result.append(Round(places, spread, [1 << j for j, bit in enumerate(turn) if bit in left]))
        left -= set(turn)
    return result


def stores(
    places: list[int], column_bits: int, point_bits: int, order: str, turned: bool
) -> list[tuple[int, list[tuple[int, int]]]]:
    """The `STORES` of fwht.wgsl, for a thread whose vec4s lie at `places` in natural order."""
    if order == "natural":
        return []
    last, both = (1 << point_bits) - 1, (1 << point_bits + column_bits) - 1
    ranks = natural_positions(last + 1, order).argsort()
    found = {}
    for register, component in itertools.product(range(len(places)), range(4)):
        index = 4 * places[register] + component
        if turned:
            index = index & ~both | (index & last) << column_bits | (index & both) >> point_bits
        point = index >> column_bits & last
        rank = int(ranks[point]) ^ (last if order == "zigzag" and index >> point_bits & 1 else 0)
        found[index ^ (point ^ rank) << column_bits] = register, component
    return [(index // 4, [found[index + i] for i in range(4)]) for index in sorted(found)[::4]]
