"""`RowOp` specs as kernels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...errors import OutOfMemoryError
from ...plan.elementwise import copy
from ...plan.rows import views_of
from ...plan.specs import RowOp, Scratch
from ...plan.view import View, ceil_div
from .kernel import WORK_PER_BYTE, Kernel, window
from .lower_elementwise import elementwise
from .target import Target, halves

_THREADS = 256
# The threads that share a row, for rows up to each length. Longer rows get the whole workgroup.
_LANES = ((32, 1), (2048, 32))
# Mesa's software adapter leaves a shader's loops after 65,535 turns in all, and a row takes up to four passes.
_MAX_TURNS = 8192
_PASSES = 4
_QUIET_NAN = 0x7FC00000


def rows(spec: RowOp, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    views = views_of(spec)
    # One workgroup does a whole row, so that is the least that a dispatch can be cut to.
    longest = target.tuning.submit_work // (WORK_PER_BYTE * _PASSES * 4)
    if spec.x.shape[-1] > longest:
        raise OutOfMemoryError(
            f"{spec.op} was given a row of {spec.x.shape[-1]:,} values, which is past this device's limit of "
            f'{longest:,}: the system might reset the GPU before it is done. Use device="cpu".'
        )
    oversize = target.oversize(views.items())
    if oversize is None:
        yield _kernel(spec)
        return
    name = oversize[0]
    view = views[name]
    axis = max(range(view.ndim - 1), key=lambda axis: (view.shape[axis] - 1) * abs(view.strides[axis]))
    if abs(view.strides[-1]) > 1 and window(view.permute([-1]))[1] > target.binding_bytes:
        yield from _through_dense_copy(spec, name, target, scratch)
    elif view.shape[axis] > 1 and view.strides[axis]:
        for part in halves(view.shape[axis]):
            parts: dict[str, Any] = {key: each.narrow(axis, *part) for key, each in views.items()}
            yield from rows(replace(spec, **parts), target, scratch)
    else:
        raise OutOfMemoryError(
            f"{spec.op} needs a row of {view.shape[-1]:,} {view.dtype} values in one binding, and this device's limit "
            f'is {target.binding_bytes:,} bytes. Use device="cpu".'
        )


def _through_dense_copy(spec: RowOp, name: str, target: Target, scratch: Scratch) -> Iterator[Kernel]:
    """For a view whose gaps make even one row reach past a binding, as a column of a large matrix does."""
    view: View = getattr(spec, name)
    source = view if name in ("x", "out") else view.permute([-1])
    with scratch.borrow(view.dtype, source.shape) as dense:
        if name != "out":
            yield from elementwise(copy(source, dense), target)
        change: dict[str, Any] = {name: dense.broadcast(view.shape)}
        yield from rows(replace(spec, **change), target, scratch)
        if name == "out":
            yield from elementwise(copy(dense, view), target)


def _kernel(spec: RowOp) -> Kernel:
    views = views_of(spec)
    cols = spec.x.shape[-1]
    count = spec.x.size // cols
    lanes = next((lanes for longest, lanes in _LANES if cols <= longest), _THREADS)
    unroll = 1 << (ceil_div(cols, 4 * lanes * _MAX_TURNS) - 1).bit_length()
    constants = {"OP": spec.op, "THREADS": _THREADS, "LANES": lanes, "UNROLL": unroll}
    params = {"rows": count, "cols": cols, "root_eps": math.sqrt(spec.eps), "nan": _QUIET_NAN}
    vectors = [name for name, view in views.items() if view.has_runs(-1, 4)]
    return Kernel(spec.op, "rows.wgsl", constants, views, ["col"], vectors, params, ceil_div(count * lanes, _THREADS))
