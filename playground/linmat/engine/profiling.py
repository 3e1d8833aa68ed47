"""`profile`: which kernels ran, for how long, and how many bytes moved."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..backends.protocol import Backend, Step, Timer, run_steps
from . import hooks
from .device import Device


@dataclass
class Call:
    """One operation, or one copy that the library made on the device."""

    op: str
    kernel: str
    device: Device
    _timer: Timer = field(repr=False)

    @property
    def device_ns(self) -> int | None:
        """The device's own timing. None where it offers none, or has not finished in a browser that cannot block."""
        return self._timer()


@dataclass
class Report:
    """Where one call ran and how to time it, filled in for a caller that asks."""

    placement: str = ""
    timer: Timer | None = None


@dataclass(eq=False)
class Profile:
    calls: list[Call] = field(default_factory=list)
    bytes_uploaded: int = 0
    """Array data sent to a GPU. The CPU works in host memory, so it moves none."""
    bytes_downloaded: int = 0

    def _repr_html_(self) -> str:
        return hooks.html("profile", self)


active: tuple[Profile, ...] = ()
_lock = threading.Lock()


@contextmanager
def profile() -> Iterator[Profile]:
    """Records the calls and transfers that any thread makes inside the block.

    >>> with lm.profile() as p:
    ...     y = lm.fwht([1.0, 2.0], device="cpu")
    >>> [(call.op, call.device.name) for call in p.calls]
    [('fwht', 'cpu')]
    """
    global active
    record = Profile()
    with _lock:
        active += (record,)
    try:
        yield record
    finally:
        with _lock:
            active = tuple(other for other in active if other is not record)


def run(op: str, device: Device, backend: Backend, steps: Sequence[Step], report: Report | None = None) -> None:
    """Runs the steps of one call, and times them if anybody asks."""
    if not steps or not (active or report):
        return run_steps(steps)
    with backend.timed() as timer:
        run_steps(steps)
    if report:
        report.timer = timer
    call = Call(op, "+".join(dict.fromkeys(launch.kernel for launch, _ in steps)), device, timer)
    for record in active:
        record.calls.append(call)


def record_transfer(*, uploaded: int = 0, downloaded: int = 0) -> None:
    for record in active:
        with _lock:
            record.bytes_uploaded += uploaded
            record.bytes_downloaded += downloaded
