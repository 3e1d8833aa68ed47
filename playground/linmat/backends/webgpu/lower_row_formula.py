"""`RowFormula` specs as kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from ...core.view import ceil_div
from ...plan.formulas import needed
from ...plan.row_formulas import in_passes, lanes_for, longest_row, passes_of
from ...plan.specs import TOTALS, RowFormula, Scratch
from . import expressions, splitting
from .kernel import Kernel
from .lower_elementwise import MAX_BINDINGS, elementwise
from .target import Target

_THREADS = 256
# The bits of what a total starts from, by that number and by whether it is an int32.
_STARTS = {
    (0.0, False): 0,
    (0.0, True): 0,
    (math.inf, False): 0x7F800000,
    (math.inf, True): 0x7FFFFFFF,
    (-math.inf, False): 0xFF800000,
    (-math.inf, True): 0x80000000,
}


class Total(NamedTuple):
    """What row_formula.wgsl is told."""

    value: str
    function: str
    term: str
    kind: str


def formula(spec: RowFormula, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    # A binding starts up to 256 bytes early.
    longest = min(longest_row(spec), (target.binding_bytes - 256) // 16 * 4)
    length = min(spec.outs[0].shape[-1], longest)
    spread_out = any(4 * length * abs(view.strides[-1]) > target.binding_bytes - 256 for view in spec.views)
    for part in in_passes(spec, longest, scratch, 0 if spread_out else MAX_BINDINGS, numbers_count=False):
        yield from _kernels(part, target) if isinstance(part, RowFormula) else elementwise(part, target, scratch)


def _kernels(spec: RowFormula, target: Target) -> Iterator[Kernel]:
    constants, whole, params = expressions.of_formula(spec.formula, spec.inputs, spec.outs)
    steps, count, passes = spec.formula.steps, len(spec.inputs), passes_of(spec)
    inputs, named_steps = constants.pop("INPUTS"), constants.pop("STEPS")

    def work(wanted: list[int]) -> tuple[list[object], list[object]]:
        values = needed(steps, count, wanted, {*range(count), *spec.totals})
        computed = [named_steps[value - count] for value in values if value >= count and value not in passes]
        return [inputs[value] for value in values if value < count], computed

    constants["PASSES"] = []
    for number in range(max(passes.values()) + 1):
        found = [value for value in spec.totals if passes[value] == number]
        totals = []
        for value in found:
            (name, function, (term,)), step = named_steps[value - count], steps[value - count]
            totals.append(Total(name, function, term, "i32" if step.integer else "f32"))
            # As parameters, because WGSL refuses an infinite constant.
            params[f"start_{name}"] = _STARTS[TOTALS[step.function], step.integer]
        constants["PASSES"].append((*work([steps[value - count].arguments[0] for value in found]), totals))
    constants["LAST_PASS"] = work(list(spec.formula.results))
    constants["PER_ROW"] = [name for name, _ in constants["OUTPUTS"] if whole[name].strides[-1] == 0]

    cols = spec.outs[0].shape[-1]
    lanes = lanes_for(cols, _THREADS)
    constants.update(THREADS=_THREADS, LANES=lanes)
    for views, _, _ in splitting.parts(whole, splitting.leading(whole), target):
        rows = math.prod(views["out"].shape[:-1])
        vectors = [name for name, view in views.items() if view.has_runs(-1, 4)]
        sizes, groups = {"rows": rows, "cols": cols, **params}, ceil_div(rows, _THREADS // lanes)
        yield Kernel("row_formula", "row_formula.wgsl", constants, views, ["col"], vectors, sizes, groups)
