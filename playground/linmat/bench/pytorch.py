"""The same cases in PyTorch, where that is installed and runs on the same hardware."""

from __future__ import annotations

import importlib
import importlib.util
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ..backends.cpu.threads import get_num_threads
from ..backends.protocol import without_suspending
from ..core.progress import bar
from ..engine.device import Device
from . import sweeping
from .clock import Clock
from .drawing import DTYPES, Case
from .sweep_results import Shot, Sweep


def counterpart(device: Device) -> str | None:
    """PyTorch's name for the device's hardware, if it has one."""
    if device.is_software or importlib.util.find_spec("torch") is None:
        return None
    torch = importlib.import_module("torch")
    if device.kind == "cpu":
        return "cpu"
    cards = [i for i in range(torch.cuda.device_count()) if torch.cuda.get_device_name(i) in device.description]
    if not cards:
        return None
    # Under Vulkan alone the clock of some cards sinks. This context keeps it the same for both contenders.
    torch.zeros(1, device=f"cuda:{cards[0]}")
    return f"cuda:{cards[0]}"


class _CudaClock(Clock):
    def __init__(self, torch: Any, place: str) -> None:
        self._torch, self._place = torch, place

    async def wait(self) -> None:
        self._torch.cuda.synchronize(self._place)


def compared(sweep: Sweep, place: str, progress: bool) -> Sweep:
    """The sweep with PyTorch's time for every case but the transforms, which it lacks."""
    torch = importlib.import_module("torch")
    wanted = [i for i, shot in enumerate(sweep.shots) if shot.case.operation != "fwht"]
    clock = Clock() if place == "cpu" else _CudaClock(torch, place)
    shots, threads = list(sweep.shots), torch.get_num_threads()
    try:
        torch.set_num_threads(get_num_threads())
        with bar(len(wanted), "Timing PyTorch", show=progress, unit="shape") as shown:
            for dtype in DTYPES:
                chosen = [i for i in wanted if shots[i].case.dtype == dtype]
                blocks = _blocks(torch, place, dtype, [shots[i] for i in chosen])
                for i in chosen:
                    timing = clock.seconds(_step(torch, shots[i].case, blocks), length=sweeping.RUN_SECONDS)
                    shots[i] = replace(shots[i], pytorch_seconds=without_suspending(timing))
                    shown.update()
    finally:
        torch.set_num_threads(threads)
    return replace(sweep, shots=tuple(shots), pytorch=str(torch.__version__))


def _blocks(torch: Any, place: str, dtype: str, shots: Sequence[Shot]) -> list[Any]:
    size = max((view.size for shot in shots for view in shot.case.views), default=0)
    generator = torch.Generator(place).manual_seed(0)
    first = torch.randn(size, dtype=getattr(torch, dtype), device=place, generator=generator)
    return [first, first.clone()]


def _step(torch: Any, case: Case, blocks: Sequence[Any]) -> Callable[[int], object]:
    functional, axis, eps = torch.nn.functional, case.options.get("axis", -1), case.options.get("eps")
    functions: dict[str, Callable[..., object]] = {
        "linear": functional.linear,
        "matmul": torch.matmul,
        "softmax": lambda x: torch.softmax(x, axis),
        "layer_norm": lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias, eps),
        "rms_norm": lambda x, weight: functional.rms_norm(x, weight.shape, weight, eps),
        "copy": lambda x: x.clone(memory_format=torch.contiguous_format),
    }
    function = functions[case.operation]
    turns = [[block[: math.prod(shape)].view(shape).permute(axes) for shape, axes in case.operands] for block in blocks]
    return lambda i: function(*turns[i % 2])
