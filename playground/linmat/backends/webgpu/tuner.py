"""Races the candidates for each field of `Tuning` on the device itself."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...core.errors import DeviceError, DeviceLostError, OutOfMemoryError
from ..protocol import Choice, Progress, Tuned
from . import winners
from .backend import WebGpuBackend
from .target import Target
from .trials import Problem, Trial
from .tuning import CANDIDATES
from .variants import Variant

_RUN_SECONDS = 0.04
# A default gives way only to a candidate that is faster by more than the noise.
_MARGIN = 1.03


class Contest(NamedTuple):
    work: str
    problems: Sequence[Problem]
    """In rising size. The first that takes `long_enough` is used, so that a slow device is not held up."""
    long_enough: float = 2e-3


def _matvecs(m: int, transposed: bool = True) -> list[Problem]:
    return [Problem(m, 2048, n, transposed=transposed) for n in (128, 2048, 16384)]


def _squares(*sizes: int, dtype: str = "float32") -> list[Problem]:
    return [Problem(n, n, n, dtype, transposed=True) for n in sizes]


CONTESTS = {
    "large": Contest("large products", _squares(256, 512, 1024, 2048, 4096)),
    "medium": Contest("medium products", _squares(128, 256, 512, 1024), 3e-4),
    "one_row": Contest("one row", _matvecs(1)),
    "few_rows": Contest("2 to 4 rows", _matvecs(4)),
    "many_rows": Contest("5 to 16 rows", _matvecs(16)),
    "across": Contest("few rows, [in, out] weights", _matvecs(1, transposed=False)),
    "large_matrices": Contest("large float16 products", _squares(1024, 4096, dtype="float16")),
    "radix": Contest("fwht", [Problem(rows, 0, 4096) for rows in (32, 512, 8192)]),
}


async def tune(backend: WebGpuBackend, steps: Progress, block: bool, forget: bool) -> Tuned:
    target = backend.target._replace(tuning=backend.untuned)
    fields = [] if forget else [field for field in CONTESTS if any(map(target.offers, CANDIDATES[field]))]
    results = {field: await _race(backend, target, field, block) for field in steps(fields)}
    changed = {field: each.kernel for field, each in results.items() if each.speedup > 1}
    backend.target = target._replace(tuning=backend.untuned.with_winners(changed))
    backend.empty_cache()
    return Tuned(tuple(results.values()), await winners.write(backend.notes, changed, block))


async def _race(backend: WebGpuBackend, target: Target, field: str, block: bool) -> Choice:
    contest, default = CONTESTS[field], getattr(target.tuning, field)

    async def seconds(trial: Trial, variant: Variant) -> float:
        """Infinite for one that this device cannot compile, or gets wrong."""
        try:
            return await trial.seconds(target._replace(forced=variant), _RUN_SECONDS)
        except DeviceLostError:
            raise
        except DeviceError:
            return math.inf

    entrants = [each for each in dict.fromkeys((default, *CANDIDATES[field])) if target.offers(each)]
    trial = Trial(backend, contest.problems[0], block)
    for larger in contest.problems[1:]:
        if await seconds(trial, entrants[0]) >= contest.long_enough:
            break
        try:
            trial = Trial(backend, larger, block)
        except OutOfMemoryError:
            break
    times = {each: await seconds(trial, each) for each in entrants}
    # The clock of a GPU drifts, so the best and the default meet once more, one after the other.
    best = min(times, key=times.__getitem__)
    if best == default or math.isinf(times[best]):
        return Choice(contest.work, default.name, 1.0)
    usual = min(times[default], await seconds(trial, default)) if default in times else math.inf
    speedup = usual / max(times[best], await seconds(trial, best))
    return Choice(contest.work, best.name, speedup) if speedup > _MARGIN else Choice(contest.work, default.name, 1.0)
