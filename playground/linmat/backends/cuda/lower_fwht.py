"""A `Hadamard` spec as kernels: one for dense rows, one for contiguous columns, and one for all else."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from ...core.dtypes import DType, float64
from ...core.view import View, ceil_div
from ...plan.hadamard import two_passes
from ...plan.specs import Hadamard, Scratch
from . import tuning
from .kernel import AXES, Kernel, Source, peel
from .lower_elementwise import THREADS, real
from .tuning import Rows, Target

MAX_ROW_BITS = 15
MAX_COLUMN_BITS = 5
STRIDED_TILE_BITS = 12

# A strided pass takes this many bits of columns with it, so that a warp reads whole cache lines.
_COLUMN_BITS = 5

# The lowest bits of a vector's index stay with neighbouring lanes, so that they touch whole cache lines.
_CONTIGUOUS_BITS = 3


def hadamard(spec: Hadamard, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    bits = spec.out.shape[-1].bit_length() - 1
    dense = target.forced != "fwht_strided" and is_dense(spec)
    column_bits = _column_bits(spec)
    columns = not dense and target.forced != "fwht_strided" and _has_columns(spec)
    if dense:
        room = min((target.shared_bytes // 4).bit_length() - 1, MAX_ROW_BITS)
        # Rows of 8192 are the longest that move at the speed of a copy, so longer ones are taken only to save a pass.
        first = min(max(13, bits - MAX_COLUMN_BITS * ceil_div(bits - room, MAX_COLUMN_BITS)), room)
    else:
        room = MAX_COLUMN_BITS if columns else STRIDED_TILE_BITS - min(column_bits, _COLUMN_BITS)
        first = ceil_div(bits, ceil_div(bits, room) or 1)
    if bits > room:
        for part in two_passes(spec, 1 << first, scratch):
            yield from hadamard(part, target, scratch)
    elif dense:
        yield _rows(spec, target)
    elif columns:
        yield _columns(spec, bits)
    else:
        yield from _strided(spec, min(column_bits, STRIDED_TILE_BITS - bits))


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


def dense_operands(spec: Hadamard) -> tuple[dict[str, str], list[View | None], dict[str, int | float]]:
    """The defines, views and scalars that tell a kernel about a spec that `is_dense`."""
    signs = spec.signs_before or spec.signs_after
    defines = {
        "X_TYPE": spec.x.dtype.name,
        "OUT_TYPE": spec.out.dtype.name,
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
    return defines, views, {"count": spec.out.size, "alpha": spec.scale, "depth": period}


class Schedule(NamedTuple):
    """fwht_rows.cu explains the fields."""

    layouts: list[list[int]]
    butterflies: list[int]
    shuffles: int


def schedule(bits: int, tile_bits: int, variant: Rows, x: DType, out: DType) -> Schedule:
    """Shares the butterflies of rows of 2**bits among rounds and shuffles, with the fewest trips to shared memory."""
    registers, index_bits = variant.register_bits, tile_bits - 2
    todo = list(range(max(bits - 2, 0)))
    # 16 bytes of a half type are two neighbouring vectors, so that bit starts out in registers.
    paired = [0] if x.itemsize == 2 else []
    low = len(paired) + _CONTIGUOUS_BITS
    first = paired + [bit for bit in todo if bit >= low][::-1][: registers - len(paired)]
    rest = [bit for bit in todo if bit not in first]
    shuffled = min(len(rest), variant.max_shuffles) if len(rest) <= variant.max_shuffles else len(rest) % registers
    shuffled = shuffled if shuffled <= variant.max_shuffles else 0
    turns = [first, *(rest[i : i + registers] for i in range(shuffled, len(rest), registers))]
    if len(turns) > 1 and min(turns[-1]) < _CONTIGUOUS_BITS:
        turns.append([])

    layouts = []
    for number, turn in enumerate(turns):
        last = number == len(turns) - 1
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


def _rows(spec: Hadamard, target: Target) -> Kernel:
    bits = spec.out.shape[-1].bit_length() - 1
    variant = target.forced if isinstance(target.forced, Rows) else tuning.fwht(bits, spec.x.dtype)
    tile_bits = max(variant.tile_bits, bits)
    plan = schedule(bits, tile_bits, variant, spec.x.dtype, spec.out.dtype)
    threads = 1 << (tile_bits - 2 - variant.register_bits)
    # This many blocks on a multiprocessor leave a thread twice the registers that its elements take.
    resident = max(min((1 << 15) >> tile_bits, 1024 // threads), 1)
    blocks = ceil_div(spec.out.size, 1 << tile_bits)
    defines, views, scalars = dense_operands(spec)
    source = Source.of(
        "fwht_rows.cu",
        **defines,
        TILE_BITS=tile_bits,
        REGISTER_BITS=variant.register_bits,
        IN_VECTOR=min(bits, 2),
        WHOLE_TILES=int(bits == tile_bits),
        LAYOUTS=",".join("0x" + "".join(f"{bit:x}" for bit in reversed(layout)) for layout in plan.layouts),
        BUTTERFLIES=",".join(map(str, plan.butterflies)),
        SHUFFLES=plan.shuffles,
        PREFETCH=variant.prefetch * target.multiprocessors,
        BLOCKS=resident,
    )
    shared = 4 << tile_bits if len(plan.layouts) > 1 else 0
    return Kernel(variant.name, source, views, blocks, threads, scalars, 1, shared)


def _has_columns(spec: Hadamard) -> bool:
    return (
        not (spec.signs_before or spec.signs_after)
        and real([spec.x, spec.out]) is not float64
        and spec.out.ndim < AXES
        and spec.x.has_runs(-2, 4)
        and spec.out.has_runs(-2, 4)
    )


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
    roles = [spec.out, spec.x, None, spec.signs_before, spec.signs_after]
    source = Source.of("fwht_strided.cu", REAL=real(roles), THREADS=THREADS, TILE_BITS=STRIDED_TILE_BITS)
    # The kernel wants rows, columns and points. Whichever of the first two is missing gets length 1.
    if not column_bits:
        roles = [view and view.insert_axis(view.ndim - 1) for view in roles]
    elif spec.out.ndim == 2:
        roles = [view and view.insert_axis(0) for view in roles]
    for views in peel(roles, AXES):
        assert views[0] is not None
        *leading, cols, n = views[0].shape
        rows = math.prod(leading)
        blocks = ceil_div(rows, (1 << STRIDED_TILE_BITS) // n >> column_bits) * ceil_div(cols, 1 << column_bits)
        yield Kernel(
            "fwht_strided", source, views, blocks, THREADS, {"count": rows, "alpha": spec.scale, "code": column_bits}
        )
