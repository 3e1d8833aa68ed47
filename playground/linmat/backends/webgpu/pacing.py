"""Keeps each dispatch and each submit short, because a system resets a GPU that is busy for seconds with one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

from ...core.errors import OutOfMemoryError
from ...core.view import ceil_div
from .kernel import Kernel
from .target import Target

Step = TypeVar("Step")

MAX_DISPATCHES = 1 << 14
"""For one operation. Each has a buffer of parameters, and takes a while to plan."""


def require_dispatches(count: int) -> None:
    if count > MAX_DISPATCHES:
        raise OutOfMemoryError(
            f"this operation needs at least {count:,} dispatches, which is past the limit of {MAX_DISPATCHES:,} "
            "on WebGPU. Work on parts of it."
        )


def pieces(kernel: Kernel, target: Target) -> Iterator[Kernel]:
    """The kernel as runs of its workgroups that each stay within the budget. The results are the same, bit for bit."""
    most = max(kernel.groups * target.tuning.submit_work // kernel.work, 1)
    if most >= kernel.groups:
        yield kernel
        return
    # Whole waves keep the GPU full. Whole rows of the grid leave no spare workgroups to repeat the next piece's work.
    for unit in (target.tuning.busy, target.limits.grid_width):
        most = most // unit * unit or most
    require_dispatches(ceil_div(kernel.groups, most))
    for first in range(0, kernel.groups, most):
        yield replace(kernel, part=range(first, min(first + most, kernel.groups)))


def submits(parts: Iterable[tuple[list[Step], int]], budget: int) -> list[tuple[list[Step], int]]:
    """Joins neighbouring batches for as long as their work together is within the budget."""
    batches: list[list[Step]] = []
    works: list[int] = []
    for batch, work in parts:
        if not works or works[-1] + work > budget:
            batches.append([])
            works.append(0)
        batches[-1] += batch
        works[-1] += work
    return list(zip(batches, works, strict=True))
