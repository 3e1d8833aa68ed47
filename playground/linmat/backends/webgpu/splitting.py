"""Cuts work that is past a device's limits: on a binding's size, and on how long one dispatch may take.

The third limit, 65,535 workgroups along an axis of the grid, needs no cut: `Kernel.grid` folds them into rows.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from ...core.errors import OutOfMemoryError
from ...core.view import View, ceil_div
from .kernel import Kernel, window
from .target import Target

MAX_DISPATCHES = 1 << 14
"""For one operation. Each takes a while to plan."""

Views: TypeAlias = Mapping[str, View]
Cut: TypeAlias = Mapping[str, int]
"""A direction in which work falls into independent parts: the axis that runs that way, in each view that has one."""


class Part(NamedTuple):
    views: dict[str, View]
    starts: tuple[int, ...]
    """Where it lies in the whole, along each cut."""
    too_wide: str | None = None
    """A view that no binding holds, and that no cut can help. The lowering must find another way, or refuse."""


def along(views: Views, axes: Iterable[int]) -> list[Cut]:
    """The cuts for axes that all the views share."""
    return [dict.fromkeys(views, axis) for axis in axes]


def leading(views: Views) -> list[Cut]:
    """The cuts for every axis but the last."""
    return along(views, range(next(iter(views.values())).ndim - 1))


def fits(view: View, target: Target) -> bool:
    return view.bounds()[1] * view.dtype.itemsize <= target.binding_bytes or window(view)[1] <= target.binding_bytes


def parts(views: Views, cuts: Sequence[Cut], target: Target) -> Iterator[Part]:
    """The work in parts whose views each fit a binding. One that does not is halved where it reaches furthest."""
    return _parts(Part(dict(views), (0,) * len(cuts)), cuts, target)


def _parts(whole: Part, cuts: Sequence[Cut], target: Target) -> Iterator[Part]:
    name = next((name for name, view in whole.views.items() if not fits(view, target)), None)
    if name is None:
        yield whole
        return
    view = whole.views[name]
    axes = {i: cut[name] for i, cut in enumerate(cuts) if name in cut}
    least = view
    for axis in axes.values():
        least = least.narrow(axis, 0, 1)
    if not fits(least, target):
        yield whole._replace(too_wide=name)
        return
    widest = max(axes, key=lambda i: (view.shape[axes[i]] - 1) * abs(view.strides[axes[i]]))
    for start, half in _halves(whole.views, cuts[widest]):
        starts = tuple(at + start * (i == widest) for i, at in enumerate(whole.starts))
        yield from _parts(Part(half, starts), cuts, target)


def halves(views: Views, cut: Cut) -> list[dict[str, View]]:
    """For work that is too large in some other way."""
    return [half for _, half in _halves(views, cut)]


def _halves(views: Views, cut: Cut) -> Iterator[tuple[int, dict[str, View]]]:
    # The number of parts depends on the length, so it is pinned.
    length = next(int(views[name].shape[axis]) for name, axis in cut.items() if name in views)
    # The cut falls on a tile or vector boundary where there is room.
    unit = 128 if length >= 1024 else 4 if length >= 8 else 1
    middle = length // 2 // unit * unit
    for start, size in ((0, middle), (middle, length - middle)):
        yield (
            start,
            {name: view.narrow(cut[name], start, size) if name in cut else view for name, view in views.items()},
        )


def require_dispatches(count: int) -> None:
    if count > MAX_DISPATCHES:
        raise OutOfMemoryError(
            f"this operation needs at least {count:,} dispatches, which is past the limit of {MAX_DISPATCHES:,} "
            "on WebGPU. Work on parts of it."
        )


def short_dispatches(kernel: Kernel, target: Target) -> Iterator[Kernel]:
    """The kernel as runs of its workgroups, with the same results. A system resets a GPU that is busy for seconds."""
    budget = target.tuning.submit_work
    if kernel.work <= budget or kernel.groups == 1:
        yield kernel
        return
    groups = int(kernel.groups)
    most = int(max(groups * budget // kernel.work, 1))
    # Whole waves keep the GPU full. Whole rows of the grid leave no spare workgroups to repeat the next piece's work.
    for unit in (target.tuning.busy, target.limits.grid_width):
        most = most // unit * unit or most
    require_dispatches(ceil_div(groups, most))
    for first in range(0, groups, most):
        yield replace(kernel, part=range(first, min(first + most, groups)))
