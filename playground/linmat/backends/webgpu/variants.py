"""The shapes that a shader can take. Each field becomes a constant of the shader file, which explains it."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from .driver import F16, MATRICES, SUBGROUPS


class Tile(NamedTuple):
    """A variant of gemm_tiled.wgsl."""

    bm: int
    bn: int
    bk: int
    tm: int
    tn: int
    unroll: bool = True
    stages: int = 1

    @property
    def name(self) -> str:
        return f"gemm_{self.bm}x{self.bn}x{self.bk}_{self.tm}x{self.tn}{'u' * self.unroll}{'d' * (self.stages - 1)}"


class Matrices(NamedTuple):
    """A variant of gemm_matrices.wgsl."""

    bm: int
    bn: int
    bk: int
    sm: int
    sn: int

    @property
    def name(self) -> str:
        return f"matrices_{self.bm}x{self.bn}x{self.bk}_{self.sm}x{self.sn}"


class Matvec(NamedTuple):
    """A variant of gemm_matvec.wgsl."""

    lanes: int
    groups: int
    unroll: int = 1
    width: int = 1
    subgroups: bool = False

    @property
    def name(self) -> str:
        return f"matvec_{self.lanes}x{self.groups}x{self.unroll}{'w' * (self.width - 1)}{'s' * self.subgroups}"


class Direct(NamedTuple):
    """gemm_direct.wgsl."""

    threads: int = 64

    @property
    def name(self) -> str:
        return "gemm_direct"


class Small(NamedTuple):
    """gemm_small.wgsl."""

    threads: int = 64

    @property
    def name(self) -> str:
        return "gemm_small"


class Packed(NamedTuple):
    """A variant of gemm_quantized.wgsl, which explains the fields."""

    rows: int
    lanes: int
    near: int
    threads: int = 128

    @property
    def cols(self) -> int:
        return 4 * self.threads // self.lanes

    @property
    def workgroup_bytes(self) -> int:
        """With float input, and apart from the decoder's table."""
        return 16 * self.rows * max(8 * (self.lanes + 1), self.threads)


class Radix(NamedTuple):
    """A variant of fwht.wgsl: tiles of at least 2**tile_bits elements, 2**register_bits vec4s to a thread."""

    tile_bits: int
    register_bits: int
    whole_bits: int = 12
    """Larger tiles than this pass through workgroup memory in two or four parts, so that more of them are in flight."""

    @property
    def name(self) -> str:
        return f"fwht_{1 << self.tile_bits}x{4 << self.register_bits}{'p' * (self.whole_bits < 12)}"


Product: TypeAlias = Tile | Matrices | Matvec | Direct | Small
Variant: TypeAlias = Product | Radix

SHADERS: dict[type[Product], str] = {
    Tile: "gemm_tiled.wgsl",
    Matrices: "gemm_matrices.wgsl",
    Matvec: "gemm_matvec.wgsl",
    Direct: "gemm_direct.wgsl",
    Small: "gemm_small.wgsl",
}


def needs(variant: Variant) -> tuple[str, ...]:
    """The optional features that it cannot do without."""
    if isinstance(variant, Matrices):
        return F16, SUBGROUPS, MATRICES
    return (SUBGROUPS,) if isinstance(variant, Matvec) and variant.subgroups else ()


def workgroup_bytes(variant: Variant) -> int:
    """At least the workgroup memory that it takes in any layout, padding included."""
    match variant:
        case Tile(bm, bn, bk):
            return variant.stages * (4 * bk * (bm + bn) + 256)
        case Matrices(bm, bn, bk, sm, sn):
            return sum(2 * lines * bk + 16 * lines * bk // min(share, bk) for lines, share in ((bm, sm), (bn, sn)))
        case _:
            return 16 << 10
