"""A transposed copy as kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ...plan.transposes import Transpose
from . import splitting
from .kernel import Kernel
from .target import Target

_THREADS = 256


def transpose(work: Transpose, target: Target) -> Iterator[Kernel]:
    whole = {"out": work.out, "x": work.x}
    constants = {"ROWS": work.tile[0], "COLS": work.tile[1], "THREADS": _THREADS}
    for views, *_ in splitting.parts(whole, splitting.along(whole, range(work.out.ndim)), target):
        part = work._replace(x=views["x"], out=views["out"])
        *batch, rows, cols = part.out.shape
        params = {"rows": rows, "cols": cols, "tiles_down": part.tiles_down, "tiles_across": part.tiles_across}
        vectors = [name for name, axis in (("out", -1), ("x", -2)) if views[name].has_runs(axis, 4)]
        groups = math.prod(batch) * part.tiles_down * part.tiles_across
        yield Kernel("transpose", "transpose.wgsl", constants, views, ("row", "col"), vectors, params, groups)
