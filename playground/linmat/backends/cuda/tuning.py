"""Kernel variants, and the work that each is used for. The choices were measured on Hopper GPUs."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from ...core.dtypes import DType
from ...core.formats import BlockFormat
from ...core.view import ceil_div


class Matvec(NamedTuple):
    """A variant of matvec.cu, which explains the fields. `blocks` of it should fit on a multiprocessor."""

    warps: int
    lanes: int
    width: int
    unroll: int
    blocks: int = 2

    @property
    def name(self) -> str:
        return "matvec"

    @property
    def cols(self) -> int:
        return 32 // self.lanes * self.width


class TensorMatvec(NamedTuple):
    """A variant of matvec_tensor.cu."""

    warps: int
    width: int
    unroll: int
    blocks: int = 2

    @property
    def name(self) -> str:
        return "matvec_tensor"

    @property
    def cols(self) -> int:
        return 16 * self.width


class Rows(NamedTuple):
    """A variant of fwht_rounds.cuh: tiles of at least 2**tile_bits elements, 2**register_bits vectors to a thread."""

    tile_bits: int
    register_bits: int
    max_shuffles: int
    prefetch: int = 0
    """How far ahead a block prefetches, in tiles for each multiprocessor."""
    cluster_bits: int = 0

    @property
    def name(self) -> str:
        return "fwht_rows"


class Mixed(NamedTuple):
    """A variant of fwht_base.cu."""

    threads: int
    blocks: int
    prefetch: int = 0

    @property
    def name(self) -> str:
        return "fwht_base"


class TensorMixed(NamedTuple):
    """A variant of fwht_tensor.cu, whose blocks take `columns` columns."""

    down: int
    across: int
    columns: int
    warps: int
    prefetch: int = 0

    @property
    def name(self) -> str:
        return "fwht_tensor"


class Packed(NamedTuple):
    """A variant of gemm_quantized.cu."""

    rows: int
    warps: int
    width: int
    unroll: int
    blocks: int

    @property
    def name(self) -> str:
        return "gemm_quantized"


class PackedTile(NamedTuple):
    """A variant of gemm_quantized_tensor.cu, which explains the fields."""

    width: int
    height: int
    across: int
    down: int
    deep: int
    span: int
    stages: int
    blocks: int = 1
    """With 1, a block keeps its multiprocessor to itself. The next kernel starts early, and would otherwise put two of
    its blocks on each idle one."""
    warpgroups: bool = False
    pairs: bool = False
    """Whether a table of 4-bit levels goes to shared memory, as fragments.cuh describes."""
    splits: int = 1
    resident: bool = True
    """Whether the kernel itself scales, rotates and splits an input that is small enough."""

    @property
    def name(self) -> str:
        return "gemm_quantized_tensor"

    @property
    def cols(self) -> int:
        return 16 * self.width * self.across

    @property
    def lines(self) -> int:
        return 8 * self.height * self.down

    @property
    def depth(self) -> int:
        return self.span * self.deep

    @property
    def threads(self) -> int:
        return 32 * self.across * self.down * self.deep


class HopperTile(NamedTuple):
    """A variant of gemm_quantized_hopper.cu, which explains the fields."""

    groups: int
    lines: int

    @property
    def name(self) -> str:
        return "gemm_quantized_hopper"

    @property
    def cols(self) -> int:
        return 64 * self.groups


class Slabs(NamedTuple):
    """A packed weight is decoded for cuBLASLt, at most `nbytes` at a time."""

    nbytes: int = 96 << 20


Variant: TypeAlias = Matvec | TensorMatvec | Rows | Mixed | TensorMixed | Packed | PackedTile | HopperTile | Slabs | str
"""Kernels with nothing to tune go by name: "gemm_small", "cublaslt" and "fwht_strided"."""


class Target(NamedTuple):
    """What lowering needs to know about a card."""

    capability: int
    """90 for sm_90."""
    multiprocessors: int
    shared_bytes: int
    forced: Variant | None = None
    """A variant to use wherever it can do the work, whatever the sizes."""


MATVEC_ROWS = (1, 2, 4, 8, 16)


def matvec(rows: int, dtype: DType, tensor_cores: bool, wide: bool) -> Matvec | TensorMatvec:
    """For a number of rows in `MATVEC_ROWS`, and weights of `dtype`.

    A `wide` weight has enough columns to fill the card with small blocks, which all start at once.
    """
    if tensor_cores and (rows > 1 or not wide):
        return TensorMatvec(4, 1, 4, 7) if wide else TensorMatvec(8, 1, 4)
    if rows == 1:
        return Matvec(8, 32, 1, 4, 4) if dtype.itemsize == 4 else Matvec(4, 32, 4, 2, 4)
    if rows <= 4:
        return Matvec(4, 32, 4, 2, 4) if wide else Matvec(8, 8, 4, 2)
    return Matvec(4, 8, 4, 1, 4) if wide else Matvec(8, 8, 4, 1)


def shallow_matvec(tensor_cores: bool) -> Matvec | TensorMatvec:
    """For depths that two warps cover in a few turns."""
    return TensorMatvec(2, 4, 2, 6) if tensor_cores else Matvec(2, 8, 4, 2, 8)


FWHT_PIECE = 5 << 20
"""Elements that stay in the L2 cache from one pass of a transform to the next."""
FWHT_LINE_BYTES = 64
"""A tile across columns takes at least this much from each line of memory."""


def fwht(bits: int, dtype: DType, clusters: bool = False) -> Rows:
    """For rows of 2**bits elements."""
    if bits <= 13:
        return Rows(11, 3, 5) if bits <= 9 else Rows(12, 4, 1)
    if clusters and bits >= 15:
        return Rows(12, 4, 1, cluster_bits=min(bits - 13, 3))
    return Rows(12, 4, 1, prefetch=1) if bits == 14 and dtype.itemsize == 4 else Rows(12, 5, 0, prefetch=1)


def fwht_columns(bits: int, clusters: bool) -> Rows:
    """For points and columns that take this many bits together."""
    return Rows(12, 4, 0, cluster_bits=min(max(bits - 13, 0), 3) * clusters)


def tensor_mixed(order: int, run: int, alone: bool = False) -> TensorMixed:
    """For a base of this order on runs of at most 128. A block is `alone` if a multiprocessor holds no second one."""
    steps = ceil_div(order, 16)
    # A deep base takes two strips at a time, so that its signs are unpacked half as often.
    across = max(run // 16, 1 if steps <= 8 else 2)
    # Tall shares read the strips less often, but may pad the base with more rows.
    down = min(range(1, min(8 // across, 3) + 1), key=lambda down: ceil_div(steps, down) * (down + 0.8))
    bands = ceil_div(steps, down)
    # Small bases take several shares side by side, so that a block has three or four warps.
    wide = max(4 // bands, 1)
    shares = bands * wide
    return TensorMixed(
        down, across, 16 * across * wide, ceil_div(shares, ceil_div(shares, 16 if alone else 8)), 1 if alone else 2
    )


def mixed(order: int, dtype: DType, resident: int) -> Mixed:
    """For a base of this order, where the shared memory of a multiprocessor holds `resident` blocks."""
    if resident < 3:
        return Mixed(512 if resident < 2 else 256, resident, prefetch=1)
    if order > 32:
        return Mixed(128, 4)
    if dtype.itemsize == 4:
        return Mixed(128, 4)
    return Mixed(128, 4, prefetch=2) if order <= 20 else Mixed(128, 5)


def packed(rows: int, format: BlockFormat, pieces: int) -> Packed:
    """A lone row takes two units at a time where their words and numbers fit in the registers."""
    light = format.bits <= 4 and format.shift is None and pieces == 1
    return Packed(1, 4, 4, 2 if light else 1, 5) if rows == 1 else Packed(4, 4, 4, 1, 3)


SLAB_ROWS = 257
"""From this many rows on, decoding a weight once for cuBLASLt beats decoding it in every `PackedTile`."""
