"""How the GPU kernels for a transform with a base share out the butterflies within a run."""

from __future__ import annotations

import itertools

from ..core.view import ceil_div
from .specs import Hadamard

MAX_FUSED_ORDER = 32
_ROUND_BITS = 4


def run_rounds(run_bits: int, column_bits: int = 0) -> list[tuple[int, int]]:
    """For each round, the lowest bit of the index of a four-element vector that it takes, and how many.

    The lowest `column_bits` of a run count columns, and take no butterflies. The last round stores, so it leaves the
    lowest bits to neighbouring threads, even if it then has none to take.
    """
    bits = run_bits - max(column_bits, 2)
    if column_bits:
        count = max(ceil_div(bits, _ROUND_BITS), 1)
        sizes = [(bits + i) // count for i in range(count)]
    else:
        first = min(bits, _ROUND_BITS, max(3, bits - _ROUND_BITS))
        whole, rest = divmod(bits - first, _ROUND_BITS)
        sizes = [first, *[_ROUND_BITS] * whole, *([rest] if rest or not whole else [])]
    return list(zip(itertools.accumulate(sizes, initial=max(column_bits - 2, 0)), sizes, strict=False))


def column_counts(spec: Hadamard, least_bytes: int) -> list[int]:
    """How many columns a run may take with it, from the most to the fewest. It is [1] for rows that are contiguous."""
    assert spec.base is not None
    if spec.out.strides[-1] == 1:
        return [1]
    if not (spec.x.has_runs(-2, 4) and spec.out.has_runs(-2, 4)):
        return []
    cols, alone = spec.out.shape[-2], spec.out.shape[-1] == spec.base.order
    counts = [count for count in (32, 16, 8, 4) if cols % count == 0]
    return [count for count in counts if alone or count == cols or count * spec.x.dtype.itemsize >= least_bytes]
