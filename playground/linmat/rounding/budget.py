"""Sharing out spare bits among layers."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from ..core.formats import PLANES


def shared_out(costs: Sequence[float], sizes: Sequence[int], least: int, spare: float) -> list[int]:
    """The bits of each layer: `least`, or more where that saves the most, until `spare` bits in all are spent.

    A layer has `size` weights, and with b bits does damage in proportion to `cost` / 4ᵇ.
    """
    steps = [(low, high) for low, high in pairwise(sorted(PLANES)) if low >= least]
    offers = [
        (cost * (4.0**-low - 4.0**-high) / (size * (high - low)), layer, low, high)
        for layer, (cost, size) in enumerate(zip(costs, sizes, strict=True))
        for low, high in steps
        if size and cost > 0
    ]
    bits = [least] * len(costs)
    for _, layer, low, high in sorted(offers, reverse=True):
        price = sizes[layer] * (high - low)
        if bits[layer] == low and price <= spare:
            bits[layer] = high
            spare -= price
    return bits
