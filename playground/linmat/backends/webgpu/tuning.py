"""Which variant each kind of work gets: a table for each family of GPU, and the candidates for tuning."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from .variants import Direct, Matrices, Matvec, Packed, Radix, Small, Tile, Variant

# Shader compilers for CPUs take seconds over a fully unrolled tile, and Apple's GPUs are reported to run it slower.
_LOOPED_128 = Tile(128, 128, 8, 8, 8, unroll=False)
_LOOPED_64_TALL = Tile(64, 64, 16, 8, 4, unroll=False)
_LOOPED_64 = Tile(64, 64, 16, 4, 4, unroll=False)
_LOOPED_32 = Tile(32, 32, 16, 4, 4, unroll=False)


class Tuning(NamedTuple):
    """The defaults suit any GPU. A variant that a device lacks the features or the memory for is passed over."""

    busy: int = 32
    """About how many large tiles the GPU works on at once."""
    large: Tile | Direct = _LOOPED_128
    medium: Tile | Direct = _LOOPED_64
    narrow: tuple[Tile, ...] = ()
    """Further tiles for the cost model to choose from, for products that would leave the others half empty."""
    flat: Tile | None = None
    """For 9 to 16 rows, in the place of the mat-vecs."""
    one_row: Matvec = Matvec(128, 1)
    few_rows: Matvec = Matvec(128, 1)
    many_rows: Matvec = Matvec(128, 1)
    """For 1, up to 4 and up to 16 rows, with long weights stored [out, in]."""
    across: Matvec = Matvec(32, 8, 2)
    """For up to 16 rows, with long weights stored [in, out]."""
    large_matrices: Matrices = Matrices(128, 128, 32, 32, 64)
    radix: Radix = Radix(11, 3)
    base_threads: int = 128
    base_bytes: int = 16 << 10
    """The least threads and the most workgroup memory of fwht_base.wgsl."""
    base_order: int = 32
    base_sums: int = 128
    """The largest base that is written out as additions, and the most sums that a thread holds."""
    table_shapes: tuple[tuple[int, int], ...] = ((256, 32),)
    """For fwht_table.wgsl: the threads, and the most vec4s of sums that each may hold. The first that fits is taken."""
    fwht_bits: int = 13
    """Of the largest tile that a workgroup's registers hold."""
    fwht_piece: int = 1 << 40
    """Elements that stay in the cache from one pass of a transform to the next."""
    row_runs: int = 4
    """The most runs of four that a thread of rows.wgsl holds in registers."""
    packed: tuple[Packed, ...] = (Packed(1, 32, 8), Packed(2, 16, 4), Packed(4, 16, 2))
    """For a quantised weight: the first that has enough rows, or else the last."""
    large_integers: Tile = _LOOPED_64
    medium_integers: Tile = _LOOPED_64
    """For gemm_integer.wgsl, whose depth is always a unit."""
    packed_queries: bool = False
    """Whether attention may use its largest tiles, which need many registers."""
    submit_work: int = 1 << 34
    """The most operations in one submit: well under a second's worth for the family's slow members."""

    def with_winners(self, winners: Mapping[str, object]) -> Tuning:
        """With the named candidates in their fields. Names that this version does not know are ignored."""
        known: dict[str, Any] = {
            field: each for field, choice in CANDIDATES.items() for each in choice if each.name == winners.get(field)
        }
        return self._replace(**known)


PORTABLE = Tuning()

# The same on every GPU.
SMALL = Small()
MANY_SMALL = Direct()
MEDIUM_MATRICES = Matrices(64, 64, 64, 32, 32)
FLAT_MATRICES = Matrices(16, 64, 128, 16, 32)
PACKED_MATRICES = (
    Matrices(16, 128, 64, 16, 32),
    Matrices(32, 128, 64, 32, 32),
    Matrices(64, 128, 64, 32, 32),
    Matrices(128, 128, 64, 32, 64),
    Matrices(192, 128, 64, 48, 64),
)
"""For a quantised weight. A slice has 256 units, so that every thread has some to decode."""
SHORTER_MATVECS = (Matvec(128, 1), Matvec(32, 8), Matvec(8, 16))
"""For weights whose rows would not give each lane of the table's variant two turns of work."""

FAMILIES = {
    "nvidia": Tuning(
        busy=264,
        large=Tile(128, 128, 16, 16, 8),
        medium=Tile(64, 64, 16, 8, 4),
        narrow=(Tile(64, 64, 32, 8, 4), Tile(32, 128, 32, 8, 4), Tile(32, 32, 32, 4, 4)),
        flat=Tile(16, 64, 64, 4, 4),
        row_runs=16,
        one_row=Matvec(128, 1, subgroups=True),
        many_rows=Matvec(16, 8, width=2),
        packed=(*PORTABLE.packed, Packed(8, 16, 2)),
        large_integers=Tile(128, 128, 16, 8, 8),
        medium_integers=Tile(64, 64, 16, 8, 4),
        radix=Radix(11, 3, 11),
        base_order=160,
        base_sums=208,
        table_shapes=((128, 44), (256, 32)),
        fwht_bits=15,
        fwht_piece=3 << 21,
        packed_queries=True,
        submit_work=1 << 38,
    ),
    # 64-wide waves and many registers, but 16×8 sums would leave room for one wave only.
    "amd": Tuning(busy=96, large=Tile(128, 128, 16, 8, 8), medium=Tile(64, 64, 16, 8, 4), submit_work=1 << 36),
    "apple": Tuning(busy=96, large=_LOOPED_64_TALL, medium=_LOOPED_32, submit_work=1 << 36),
    # At 16 lanes a thread has 64 registers, so more than 4×4 sums would spill.
    "intel": Tuning(busy=48, large=_LOOPED_64, medium=_LOOPED_32),
    "mobile": Tuning(busy=16, large=_LOOPED_64, medium=_LOOPED_32, radix=Radix(10, 2)),
    # Barriers are slow on SwiftShader, and this shader compiles quickly.
    "software": Tuning(busy=8, large=MANY_SMALL, medium=MANY_SMALL, row_runs=0),
    "portable": PORTABLE,
}

_MAKERS = {
    "nvidia": "nvidia|geforce|quadro|tesla",
    "amd": "amd|radeon",
    "apple": "apple",
    "intel": "intel",
    "mobile": "qualcomm|adreno|arm|mali|immortalis|img-tec|imagination|powervr|samsung|xclipse|broadcom|v3d",
}

_TILES = (Tile(128, 128, 16, 16, 8), Tile(128, 128, 16, 8, 8), _LOOPED_128, _LOOPED_64_TALL, _LOOPED_64, MANY_SMALL)
_ALONG_K = (Matvec(128, 1), Matvec(128, 1, subgroups=True), Matvec(32, 8), Matvec(16, 8, width=2))

CANDIDATES: dict[str, tuple[Variant, ...]] = {
    "large": _TILES,
    "medium": (Tile(64, 64, 16, 8, 4), Tile(64, 64, 16, 8, 4, stages=2), _LOOPED_32, *_TILES[3:]),
    "one_row": _ALONG_K,
    "few_rows": _ALONG_K,
    "many_rows": _ALONG_K,
    "across": (Matvec(32, 8, 2), Matvec(32, 8), Matvec(8, 16)),
    "large_matrices": (Matrices(128, 128, 32, 32, 64), MEDIUM_MATRICES),
    "radix": (Radix(11, 3), Radix(11, 3, 11), Radix(10, 2)),
}
"""By field of `Tuning`."""


def family(description: str, is_software: bool) -> str:
    if is_software:
        return "software"
    return next(
        (name for name, words in _MAKERS.items() if re.search(rf"\b({words})\b", description, re.I)), "portable"
    )


def all_variants() -> list[Variant]:
    """Every variant that some GPU may be given."""
    found: list[Variant] = [SMALL, MANY_SMALL, MEDIUM_MATRICES, FLAT_MATRICES, *SHORTER_MATVECS]
    tables = [getattr(table, field) for table in FAMILIES.values() for field in CANDIDATES]
    tables += [tile for table in FAMILIES.values() for tile in (*table.narrow, table.flat) if tile]
    candidates = [each for choice in CANDIDATES.values() for each in choice]
    return list({each.name: each for each in (*found, *tables, *candidates)}.values())
