"""A `Hadamard` spec as kernels: for dense rows, for a few points across columns, for tiles, and for all else."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...core.dtypes import DType, float32, float64
from ...core.view import View, ceil_div
from ...plan.hadamard import has_columns, in_pieces, is_turned, ordered_passes, ordered_run, two_passes, views_of
from ...plan.specs import Hadamard, Scratch
from . import tuning
from .kernel import AXES, Kernel, Source, peel
from .lower_elementwise import THREADS, real
from .tuning import Rows, Target

MAX_ROW_BITS = 15
MAX_CLUSTER_BITS = 3
MAX_COLUMN_BITS = 5
STRIDED_TILE_BITS = 12

# A strided pass takes this many bits of columns with it, so that a warp reads whole cache lines.
_COLUMN_BITS = 5

# The lowest bits of a vector's index stay with neighbouring lanes, so that they touch whole cache lines.
_CONTIGUOUS_BITS = 3


def hadamard(spec: Hadamard, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    bits, column_bits = spec.out.shape[-1].bit_length() - 1, _column_bits(spec)
    usual = target.forced != "fwht_strided" and real(list(views_of(spec).values())) is not float64
    usual = usual or spec.checked is not None
    dense = usual and is_dense(spec)
    if not usual:
        room = STRIDED_TILE_BITS - min(column_bits, _COLUMN_BITS)
    else:
        room = _tile_room(spec, target) - (0 if dense else _least_column_bits(spec))
    if bits > room:
        yield from _in_passes(spec, room, target, scratch)
    elif dense:
        yield _rows(spec, target)
    elif usual and bits <= MAX_COLUMN_BITS and _suits_columns(spec):
        yield _columns(spec, bits)
    elif usual and bits + column_bits >= 3:
        yield from _tiles(spec, target)
    else:
        yield from _strided(spec, min(column_bits, STRIDED_TILE_BITS - bits))


def _has_clusters(spec: Hadamard, target: Target) -> bool:
    return target.capability >= 90 and spec.order == "natural"


def _tile_room(spec: Hadamard, target: Target) -> int:
    """The most bits of points and columns that one pass takes."""
    block = min((target.shared_bytes // 4).bit_length() - 1, MAX_ROW_BITS)
    return min(block, MAX_ROW_BITS - 1) + MAX_CLUSTER_BITS if _has_clusters(spec, target) else block


def _in_passes(spec: Hadamard, room: int, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    bits = spec.out.shape[-1].bit_length() - 1
    # Rows of 8192 are the longest that move at the speed of a copy. Passes across columns share their bits evenly.
    first = ceil_div(bits, ceil_div(bits, room)) if _column_bits(spec) else min(room, 13)
    for piece in in_pieces(spec, tuning.FWHT_PIECE):
        if spec.order == "natural":
            parts = two_passes(piece, 1 << first, scratch)
        else:
            parts = ordered_passes(piece, ordered_run(piece), scratch)
        for part in parts:
            yield from hadamard(part, target, scratch)


def is_dense(spec: Hadamard) -> bool:
    """Whether all is one aligned run of memory, and any signs a shorter one that repeats."""
    signs = [view for view in (spec.signs_before, spec.signs_after) if view]
    return (
        real([spec.x, spec.out, *signs]) is not float64
        and spec.out.size % 8 == 0
        and all(view.is_dense and view.offset * view.dtype.itemsize % 16 == 0 for view in (spec.x, spec.out))
        and len(signs) <= 1
        and all(_period(view) for view in signs)
    )


def _period(signs: View) -> int | None:
    while signs.ndim > 1 and (signs.strides[0] == 0 or signs.shape[0] == 1):
        signs = signs._replace(shape=signs.shape[1:], strides=signs.strides[1:])
    usable = signs.is_dense and signs.size % 4 == 0 and signs.offset % 4 == 0 and signs.size < 1 << 31
    return signs.size if usable else None


def _types(spec: Hadamard) -> dict[str, str]:
    """int32 moves as the bits of float32."""
    x, out = (float32, float32) if spec.checked else (spec.x.dtype, spec.out.dtype)
    return {"X_TYPE": x.name, "OUT_TYPE": out.name}


def _fault_word(spec: Hadamard) -> View | None:
    return spec.checked.faults.subscript(slice(-1, None)) if spec.checked else None


def dense_operands(spec: Hadamard) -> tuple[dict[str, str], list[View | None], dict[str, int | float]]:
    """The defines, views and scalars that tell a kernel about a spec that `is_dense`."""
    signs = spec.signs_before or spec.signs_after
    defines = {
        **_types(spec),
        "SIGNS": "SIGNS_BEFORE" if spec.signs_before else "SIGNS_AFTER" if signs else "OUT",
        "SIGNS_TYPE": signs.dtype.name if signs else "float32",
    }
    # As one axis each, since the leading axes could be more than the parameters hold.
    period = (signs and _period(signs)) or 0
    lengths = [
        (spec.out, spec.out.size),
        (spec.x, spec.out.size),
        (None, 0),
        (spec.signs_before, period),
        (spec.signs_after, period),
    ]
    views = [view and view._replace(shape=(length,), strides=(1,)) for view, length in lengths]
    views[2] = _fault_word(spec)
    return defines, views, {"count": spec.out.size, "alpha": spec.scale, "depth": period}


class Schedule(NamedTuple):
    """fwht_rounds.cuh explains the fields."""

    layouts: list[list[int]]
    butterflies: list[int]
    shuffles: int


def schedule(points: range, tile_bits: int, variant: Rows, x: DType, out: DType, stores: bool = True) -> Schedule:
    """Shares the butterflies of these bits of the index among rounds and shuffles, with few trips to shared memory.

    `stores` says whether memory is written straight from the last round.
    """
    registers, index_bits = variant.register_bits, tile_bits - 2
    todo = [bit - 2 for bit in points if 2 <= bit < tile_bits]
    # 16 bytes of a half type are two neighbouring vectors, so that bit starts out in registers.
    paired = [0] if x.itemsize == 2 else []
    low = len(paired) + _CONTIGUOUS_BITS
    first = paired + [bit for bit in todo if bit >= low][::-1][: registers - len(paired)]
    rest = [bit for bit in todo if bit not in first]
    shuffled = min(len(rest), variant.max_shuffles) if len(rest) <= variant.max_shuffles else len(rest) % registers
    shuffled = shuffled if shuffled <= variant.max_shuffles else 0
    turns = [first, *(rest[i : i + registers] for i in range(shuffled, len(rest), registers))]
    if stores and len(turns) > 1 and min(turns[-1]) < _CONTIGUOUS_BITS:
        turns.append([])

    layouts = []
    for number, turn in enumerate(turns):
        last = stores and number == len(turns) - 1
        held = [0, *turn] if last and number and out.itemsize == 2 and len(turn) < registers else list(turn)
        others = [bit for bit in range(index_bits) if bit not in held]
        of_threads = others[: index_bits - registers]
        if number and not last:
            # Between the ends, any bits may go to the first eight lanes: take three that `slot` keeps apart.
            apart = list({bit % 3: bit for bit in reversed(of_threads)}.values())
            of_threads = apart + [bit for bit in of_threads if bit not in apart]
        layouts.append(held + others[index_bits - registers :] + of_threads)
    butterflies = [
        sum(1 << layout.index(bit) for bit in turn if bit in todo) for layout, turn in zip(layouts, turns, strict=True)
    ]
    return Schedule(layouts, butterflies, (1 << shuffled) - 1)


class _Tiling(NamedTuple):
    defines: dict[str, object]
    threads: int
    shared_bytes: int


def _tiling(spec: Hadamard, variant: Rows, tile_bits: int, column_bits: int) -> _Tiling:
    """What fwht_rounds.cuh is told."""
    bits = spec.out.shape[-1].bit_length() - 1
    stores = spec.order == "natural" and not variant.cluster_bits
    variant = variant._replace(max_shuffles=0) if spec.checked else variant
    turned = bool(column_bits) and is_turned(spec)
    lowest = 0 if turned else column_bits
    plan = schedule(range(lowest, lowest + bits), tile_bits, variant, spec.x.dtype, spec.out.dtype, stores)
    threads = 1 << (tile_bits - 2 - variant.register_bits)
    defines: dict[str, object] = {
        "TILE_BITS": tile_bits,
        "POINT_BITS": bits,
        "COLUMN_BITS": column_bits,
        "CLUSTER_BITS": variant.cluster_bits,
        "REGISTER_BITS": variant.register_bits,
        "CHECKING": "FLOATS" if not spec.checked else "HALVED_SUMS" if spec.checked.halves else "WHOLE_SUMS",
        "TURNED": int(turned),
        "IN_VECTOR": 0 if lowest else min(bits, 2),
        "LAYOUTS": ",".join("0x" + "".join(f"{bit:x}" for bit in reversed(layout)) for layout in plan.layouts),
        "BUTTERFLIES": ",".join(map(str, plan.butterflies)),
        "SHUFFLES": plan.shuffles,
        "ORDERING": spec.order.upper(),
        # This many blocks on a multiprocessor leave a thread twice the registers that its elements take.
        "BLOCKS": max(min((1 << 15) >> tile_bits, 1024 // threads), 1),
    }
    return _Tiling(defines, threads, 0 if stores and len(plan.layouts) == 1 else 4 << tile_bits)


def _rows(spec: Hadamard, target: Target) -> Kernel:
    bits, forced = spec.out.shape[-1].bit_length() - 1, target.forced
    variant = forced if isinstance(forced, Rows) else tuning.fwht(bits, spec.x.dtype, _has_clusters(spec, target))
    tile_bits = max(variant.tile_bits, bits - variant.cluster_bits)
    tiling = _tiling(spec, variant, tile_bits, 0)
    defines, views, scalars = dense_operands(spec)
    source = Source.of("fwht_rows.cu", **defines, **tiling.defines, PREFETCH=variant.prefetch * target.multiprocessors)
    blocks = ceil_div(spec.out.size, 1 << tile_bits)
    return Kernel(variant.name, source, views, blocks, tiling.threads, scalars, 1, tiling.shared_bytes)


def _least_column_bits(spec: Hadamard) -> int:
    line_bits = (tuning.FWHT_LINE_BYTES // spec.x.dtype.itemsize).bit_length() - 1
    wanted = _column_bits(spec)
    # A vector lies along the columns, however few they are.
    return wanted and max(min(wanted, line_bits), 2)


def _tiles(spec: Hadamard, target: Target) -> Iterator[Kernel]:
    bits, least = spec.out.shape[-1].bit_length() - 1, _least_column_bits(spec)
    clusters = _has_clusters(spec, target)
    variant = tuning.fwht_columns(bits + least, clusters) if least else tuning.fwht(bits, spec.x.dtype, clusters)
    tile_bits = max(variant.tile_bits, bits + least - variant.cluster_bits)
    spare = tile_bits + variant.cluster_bits - bits
    column_bits = max(min(_column_bits(spec), spare), least)
    tiling = _tiling(spec, variant, tile_bits, column_bits)
    closest, before, after = -2 if column_bits else -1, spec.signs_before, spec.signs_after
    source = Source.of(
        "fwht_tiles.cu",
        **tiling.defines,
        **_types(spec),
        X_RUNS=int(spec.x.has_runs(-1 if tiling.defines["TURNED"] else closest, 16 // spec.x.dtype.itemsize)),
        OUT_RUNS=int(spec.out.has_runs(closest, 16 // spec.out.dtype.itemsize)),
        BEFORE=before.dtype.name if before else "void",
        AFTER=after.dtype.name if after else "void",
    )
    for views in _with_columns(spec, bool(column_bits), 4):
        *leading, rows, cols, _ = views[0].shape
        tiles = math.prod(leading) * ceil_div(rows, 1 << (spare - column_bits)) * ceil_div(cols, 1 << column_bits)
        blocks, views[2] = tiles * (1 << variant.cluster_bits), _fault_word(spec)
        yield Kernel("fwht_tiles", source, views, blocks, tiling.threads, {"alpha": spec.scale}, 1, tiling.shared_bytes)


def _with_columns(spec: Hadamard, across: bool, rank: int) -> Iterator[list[Any]]:
    """The views by role, with at least `rank` axes that end in columns and points. Missing ones get length 1."""
    roles = [spec.out, spec.x, None, spec.signs_before, spec.signs_after]
    if not across:
        roles = [view and view.insert_axis(view.ndim - 1) for view in roles]
    for _ in range(rank - spec.out.ndim - (not across)):
        roles = [view and view.insert_axis(0) for view in roles]
    return peel(roles, AXES)


def _suits_columns(spec: Hadamard) -> bool:
    return spec.order == "natural" and not spec.checked and spec.out.ndim < AXES and has_columns(spec)


def _columns(spec: Hadamard, bits: int) -> Kernel:
    views = [view.swap_last().insert_axis(0) for view in (spec.out, spec.x)]
    count, threads = spec.out.size >> (bits + 2), 128
    source = Source.of("fwht_columns.cu", BITS=bits, THREADS=threads)
    return Kernel(
        "fwht_columns", source, views, ceil_div(count, threads), threads, {"count": count, "alpha": spec.scale}
    )


def _column_bits(spec: Hadamard) -> int:
    """The bits that would cover the last leading axis, or 0 if the points lie closer in memory than it does."""
    closer = abs(spec.out.strides[-2]) < abs(spec.out.strides[-1])
    return (spec.out.shape[-2] - 1).bit_length() if closer else 0


def _strided(spec: Hadamard, column_bits: int) -> Iterator[Kernel]:
    source = Source.of(
        "fwht_strided.cu",
        REAL=real(list(views_of(spec).values())),
        THREADS=THREADS,
        TILE_BITS=STRIDED_TILE_BITS,
        ORDERING=spec.order.upper(),
    )
    for views in _with_columns(spec, bool(column_bits), 3):
        *leading, cols, n = views[0].shape
        rows = math.prod(leading)
        blocks = ceil_div(rows, (1 << STRIDED_TILE_BITS) // n >> column_bits) * ceil_div(cols, 1 << column_bits)
        yield Kernel(
            "fwht_strided", source, views, blocks, THREADS, {"count": rows, "alpha": spec.scale, "code": column_bits}
        )
