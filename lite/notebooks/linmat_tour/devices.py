"""Choose a notebook's device, and fit work to it."""

from collections.abc import Callable
from typing import TypeVar

from IPython.display import display

import linmat as lm
from linmat.bench.clock import Awaiting, Clock
from linmat.display.markup import BLUE, ORANGE, rgba, tag

T = TypeVar("T")


async def start() -> lm.Device:
    """Open WebGPU if there is an adapter, even a software one, and say what the notebook runs on."""
    await lm.init()
    # A software adapter ranks below the CPU, so the default device would pass it over.
    adapters = [device for device in lm.devices() if device.kind in ("webgpu", "metal")]
    device = adapters[0] if adapters else lm.default_device()
    if not adapters:
        headline = f"There is no WebGPU here, so this notebook runs on {'the CPU' if device.kind == 'cpu' else 'CUDA'}."
        detail = f"{device.description}. Shaders need a recent browser with hardware acceleration turned on."
    elif device.is_software:
        headline = "Running on a software WebGPU adapter."
        detail = f"{device.description}. It gives a GPU's results but not its speed, so the work is kept small."
    else:
        headline, detail = "Running on your GPU.", f"{device.description}."
    colour = BLUE if sized(device, True, False) else ORANGE
    style = f"padding:8px 12px;border-left:4px solid {rgba(colour, 1)};background-color:{rgba(colour, 0.1)}"
    shown = tag("div", tag("strong", headline), " ", detail, style=style)
    display({"text/html": str(shown), "text/plain": f"{headline} {detail}"}, raw=True)
    return device


def label(device: lm.Device) -> str:
    """A name for charts, which keeps a software adapter's timings from being taken for a GPU's."""
    return "software WebGPU" if device.is_software else "the CPU" if device.kind == "cpu" else "your GPU"


def sized(device: lm.Device, gpu: T, otherwise: T) -> T:
    """`gpu` on a real GPU, and `otherwise` on the CPU or a software adapter."""
    return otherwise if device.is_software or device.kind == "cpu" else gpu


async def seconds(work: Callable[[], object], device: lm.Device | None = None) -> float:
    """The median time of a call, once it is compiled. With a device, that includes finishing what it queued there."""
    return await (Clock() if device is None else Awaiting(device)).seconds(lambda _: work())
