"""`Target`: what lowering a spec to kernels needs to know."""

from __future__ import annotations

from typing import NamedTuple

from .driver import Limits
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
