"""`Target`: what lowering a spec to kernels needs to know, and the cutting that its limits call for."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from ...core.view import View
from .driver import Limits
from .kernel import window
from .tuning import PORTABLE, Tuning
from .variants import Variant, needs, workgroup_bytes

# Element indices are 32 bits wide, and some drivers take byte offsets as signed.
_MAX_BINDING = (1 << 31) - 256


class Target(NamedTuple):
    limits: Limits
    tuning: Tuning
    features: frozenset[str]
    forced: Variant | None = None
    """A variant to use wherever it can do the work, whatever the sizes."""
    splits: int | None = None
    """Into how many stretches to split the depths of every product, whatever the sizes."""
    capped_loops: bool = False
    """Mesa's software adapter silently leaves a shader's loops after 65,535 turns."""

    @property
    def binding_bytes(self) -> int:
        return min(self.limits.binding_bytes, _MAX_BINDING)

    def offers(self, variant: Variant) -> bool:
        return self.features.issuperset(needs(variant)) and workgroup_bytes(variant) <= self.limits.workgroup_bytes

    def portable(self) -> Target:
        """The same limits, with the kernels that every device should compile."""
        return self._replace(tuning=PORTABLE, features=frozenset())

    def oversize(self, views: Iterable[tuple[str, View]]) -> tuple[str, int] | None:
        """The name of the first view that no binding can hold, and the axis along which it reaches furthest."""
        for name, view in views:
            if window(view)[1] > self.binding_bytes:
                return name, max(range(view.ndim), key=lambda axis: (view.shape[axis] - 1) * abs(view.strides[axis]))
        return None


def halves(length: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """Two (start, length) parts of an axis. The cut falls on a tile or vector boundary where there is room."""
    unit = 128 if length >= 1024 else 4 if length >= 8 else 1
    cut = length // 2 // unit * unit
    return (0, cut), (cut, length - cut)
