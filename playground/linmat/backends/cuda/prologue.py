"""What prologue.cuh is told about a layer's input."""

from __future__ import annotations

from typing import NamedTuple

from ...core.view import View
from ...plan.specs import Prologue
from .expressions import activation
from .lower_quantized import PACKED_ROLES, turning


class Inputs(NamedTuple):
    defines: dict[str, object]
    views: list[View | None]
    """The kernel's last operands, from the factors on."""
    scalars: dict[str, float]

    @property
    def roles(self) -> int:
        return PACKED_ROLES - 1 + len(self.views)


def inputs(x: View | None, factors: View | None, block: int | None, prologue: Prologue | None) -> Inputs:
    norm, gate = (prologue.norm, prologue.gate) if prologue else (None, None)
    defines = turning(x, factors, block)
    defines["IN_RUNS"] = int(all(view.has_runs(-1, 4) for view in (x, factors, norm, gate) if view))
    for name, view in (("NORM", norm), ("GATE", gate)):
        defines |= {f"HAS_{name}": int(view is not None), f"{name}_TYPE": view.dtype if view else "float32"}
    defines["GATE_ACTIVATION"] = activation(prologue.activation if prologue and gate else None)["ACTIVATION"]
    views = [factors and factors.insert_axis(0)]
    if prologue is None:
        return Inputs(defines, views, {})
    return Inputs(defines, [*views, norm and norm.insert_axis(0), gate], {"beta": prologue.eps})
