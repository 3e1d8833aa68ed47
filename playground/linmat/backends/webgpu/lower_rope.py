"""`Rope` specs as kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ...core.errors import OutOfMemoryError
from ...core.view import View, ceil_div
from ...plan.rotary import unfused
from ...plan.specs import Rope, Scratch
from . import splitting
from .kernel import Kernel
from .lower_gather import gather
from .target import Target

_THREADS = 64


def rope(spec: Rope, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    whole = {"out": spec.out, "positions": spec.positions}
    # A buffer cannot be bound both to be read and to be written.
    if spec.x != spec.out:
        whole["x"] = spec.x
    if spec.keys is None or spec.values is None or spec.faults is None:
        for views, _, too_wide in splitting.parts(whole, splitting.leading(whole), target):
            if too_wide:
                raise OutOfMemoryError(f"rope: one row of {too_wide} reaches past a binding. Make it contiguous.")
            yield _kernel(spec, views, {})
        return
    # Nor can one be bound twice to be written, so the keys' view is widened to reach the values.
    apart = spec.values.offset - spec.keys.offset
    cache = spec.keys._replace(shape=(2, *spec.keys.shape), strides=(apart, *spec.keys.strides))
    if all(splitting.fits(view, target) for view in (*whole.values(), cache)):
        views = {name: view.insert_axis(0) for name, view in whole.items()}
        views.update(out_cache=cache, out_faults=spec.faults)
        yield _kernel(spec, views, {"kv_heads": cache.shape[-3], "capacity": cache.shape[-2], "to_values": apart})
        return
    for part in unfused(spec, scratch):
        yield from rope(part, target, scratch) if isinstance(part, Rope) else gather(part, target)


def _kernel(spec: Rope, views: dict[str, View], sizes: dict[str, int]) -> Kernel:
    out = views["out"]
    *batch, heads, tokens, width = views["positions"].shape
    per_row = ceil_div(width, 8)
    runs = math.prod(batch) * heads * tokens * per_row
    params = {"runs": runs, "runs_per_row": per_row, "pairs": width // 2, "heads": heads, "tokens": tokens, **sizes}
    vectors = [name for name, view in views.items() if width % 8 == 0 and view.has_runs(-1, 4) and "faults" not in name]
    views = {**views, "turns": spec.turns}
    views = {name: view.broadcast((1,) * (out.ndim - view.ndim) + view.shape) for name, view in views.items()}
    constants = {"THREADS": _THREADS, "INTERLEAVED": spec.interleaved}
    axes = ["head", "token", "col"]
    return Kernel("rope", "rope.wgsl", constants, views, axes, vectors, params, ceil_div(runs, _THREADS))
