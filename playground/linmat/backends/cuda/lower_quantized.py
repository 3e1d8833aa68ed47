"""`Quantize`, `QuantizedGemm` and `Dequantize` specs as kernels."""

from __future__ import annotations

from collections.abc import Iterator

from ...core.errors import OutOfMemoryError
from ...core.formats import UNIT, piece_of
from ...core.view import View, ceil_div
from ...plan.specs import Dequantize, Quantize, QuantizedGemm
from . import tuning
from .expressions import activation
from .kernel import ROLES, Kernel, Source
from .lower_elementwise import THREADS
from .tuning import Packed, Target

# The kernels count along a row in 32 bits, and look ahead of where they are.
_LONGEST_ROW = 1 << 30
_DECODED_LINES = 8
PACKED_ROLES = ROLES + 2
"""The high plane and the factors are two more operands than other kernels have."""


def _require_short(depth: int) -> None:
    if depth > _LONGEST_ROW:
        raise OutOfMemoryError(
            f"cuda: a quantised row of {depth:,} is past the limit of {_LONGEST_ROW:,} that 32-bit indexing sets."
        )


def quantize(spec: Quantize) -> Iterator[Kernel]:
    _require_short(spec.x.shape[1])
    scalars = {"count": spec.scales.size, "depth": spec.x.shape[1], "code": spec.group, "alpha": spec.largest}
    source, blocks = Source.of("quantize.cu", THREADS=THREADS), ceil_div(32 * spec.scales.size, THREADS)
    yield Kernel("quantize", source, [spec.codes, spec.x, spec.scales], blocks, THREADS, scalars)


def decoder(spec: QuantizedGemm | Dequantize) -> dict[str, object]:
    """What decoder.cuh is told."""
    format = spec.format
    return {
        "LOW_BITS": format.low_bits,
        "HIGH_BITS": format.high_bits,
        "HAS_TABLE": int(format.levels is not None),
        "LEVELS": ", ".join(f"{word % (1 << 32):#x}u" for word in format.level_words or (0,)),
        "SHIFT": (format.shift or "no_shift").upper(),
        "SCALE_TYPE": spec.scales.dtype,
    }


def turning(x: View | None, factors: View | None, block: int | None) -> dict[str, object]:
    """What octets.cuh is told."""
    return {
        "HAS_FACTORS": int(factors is not None),
        "FACTOR_TYPE": factors.dtype if factors else "float32",
        "ROTATION": block or 1,
        "ROTATION_NORM": (block or 1) ** -0.5,
        "IN_RUNS": int(all(view.has_runs(-1, 4) for view in (x, factors) if view)),
    }


def dequantize(spec: Dequantize, factors: View | None = None, block: int | None = None) -> Iterator[Kernel]:
    """With a layer's `factors` and `block`, the weight comes out in the original basis."""
    out, (rows, width) = spec.out, spec.out.shape
    _require_short(width)
    source = Source.of(
        "dequantize.cu",
        PACKED_ROLES,
        **decoder(spec),
        **turning(None, factors, block),
        OUT_TYPE=out.dtype,
        ALIGNED=int(out.dtype.itemsize == 2 and out.has_runs(-1, 8)),
        LINES=_DECODED_LINES,
        THREADS=THREADS,
    )
    roles = [out, None, spec.codes, None, None, spec.scales, None, spec.high_codes, factors and factors.insert_axis(0)]
    blocks = ceil_div(32 * ceil_div(rows, _DECODED_LINES) * ceil_div(width, 256), THREADS)
    yield Kernel("dequantize", source, roles, blocks, THREADS, {"count": spec.group, "depth": width})


def product(spec: QuantizedGemm, target: Target) -> Iterator[Kernel]:
    (m, n), piece = spec.out.shape, piece_of(spec.group)
    variant = target.forced if isinstance(target.forced, Packed) else tuning.packed(m, spec.format, UNIT // piece)
    source = Source.of(
        "gemm_quantized.cu",
        PACKED_ROLES,
        **decoder(spec),
        **activation(spec.activation),
        PIECES=UNIT // piece,
        INTEGERS=int(spec.x_scales is not None),
        X_TYPE="u32" if spec.x_scales else spec.x.dtype,
        **{field.upper(): value for field, value in variant._asdict().items()},
    )
    roles = [spec.out, spec.x, spec.codes, spec.bias, spec.residual, spec.scales, spec.x_scales, spec.high_codes]
    depth = spec.x.shape[1] * (4 if spec.x_scales else 1)
    _require_short(depth)
    scalars = {
        "count": spec.group // piece,
        "depth": depth,
        "alpha": 1.0,
        "beta": 1.0,
    }
    blocks = ceil_div(m, variant.rows) * ceil_div(n, variant.warps * variant.width)
    yield Kernel(
        variant.name, source, [view and view.insert_axis(0) for view in roles], blocks, 32 * variant.warps, scalars
    )
