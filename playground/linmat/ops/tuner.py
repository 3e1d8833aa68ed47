"""`tune`: times the kernel variants on the user's own GPU, and keeps the winners."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..backends.protocol import Choice, Tuned, without_suspending
from ..core import options
from ..core import progress as bars
from ..core.errors import DeviceError
from ..engine import plan_cache, recording
from ..engine.device import Device, DeviceLike, best, chosen, init


class TuneResult(NamedTuple):
    """What `tune` chose. It prints as a table."""

    device: Device
    choices: tuple[Choice, ...]
    """Each with its `work`, its `kernel`, and its `speedup` over the default."""
    remembered: bool
    """Whether the choices were stored for later runs."""

    def __repr__(self) -> str:
        if not self.choices:
            return f"{self.device} uses its default kernels."
        kept = "remembered for later runs" if self.remembered else "for this run only: they could not be stored"
        lines = [f"Kernels for {self.device.description}, {kept}"]
        for work, kernel, speedup in self.choices:
            lines.append(f"  {work:<28} {kernel:<28} {f'{speedup:.2f} × the default' if speedup > 1 else 'default'}")
        return "\n".join(lines)


def tune(device: DeviceLike = None, *, progress: bool = True, forget: bool = False) -> TuneResult:
    """Times the candidate kernels on a WebGPU or Metal device, uses the fastest from now on, and remembers them.

    `forget=True` returns to the defaults instead. The CPU and CUDA have nothing to tune, and give an empty result.

    >>> lm.tune("cpu")
    cpu uses its default kernels.
    """
    place = chosen(device) or best()
    if not place.backend.can_block():
        raise DeviceError("tune has to wait for the GPU, and this browser cannot block. Use: await lm.tune_async()")
    return without_suspending(_tune(place, progress, forget, block=True))


async def tune_async(device: DeviceLike = None, *, progress: bool = True, forget: bool = False) -> TuneResult:
    """`tune` for browsers that cannot block."""
    await init()
    return await _tune(chosen(device) or best(), progress, forget, block=False)


async def _tune(device: Device, progress: bool, forget: bool, block: bool) -> TuneResult:
    progress, forget = options.flag("tune", "progress", progress), options.flag("tune", "forget", forget)
    if recording.active and recording.current():
        recording.refuse("tune")

    def steps(items: Sequence[Any]) -> Iterator[Any]:
        with bars.bar(len(items), "Tuning", show=progress and bool(items), unit="kind") as bar:
            for item in items:
                yield item
                bar.update()

    race = device._adapter.tune
    tuned = await race(device.backend, steps, block, forget) if race else Tuned((), False)
    plan_cache.clear()
    return TuneResult(device, *tuned)
