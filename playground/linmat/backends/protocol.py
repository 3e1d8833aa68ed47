"""What a backend provides. It runs finished specs, and knows nothing of shapes that users give."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from ..core.dtypes import DType, NDArray
from ..plan.specs import Scratch, Spec

Buffer: TypeAlias = Any
"""A backend's own handle to memory, freed when dropped.

Where `host_memory` is true it is a contiguous NumPy array. Otherwise it has `extent`: the start and end of its bytes,
in any numbering in which two buffers overlap only if their memory does.
"""

Timer: TypeAlias = Callable[[], int | None]
"""Gives the nanoseconds that the device took, or None if it cannot say, or cannot say yet."""

CANNOT_BLOCK = (
    "This browser cannot block here, so keep data in Arrays and await the results:\n"
    "    await lm.init()\n"
    '    y = lm.fwht(lm.asarray(x, device="webgpu"))\n'
    "    result = await y.numpy_async()"
)


Result = TypeVar("Result")


def without_suspending(work: Coroutine[Any, Any, Result]) -> Result:
    """The result of a coroutine that was told to wait by blocking. One body then serves both kinds of browser."""
    try:
        work.send(None)
    except StopIteration as done:
        result: Result = done.value
        return result
    raise AssertionError("blocking work does not suspend")


class Frozen(np.ndarray[Any, np.dtype[Any]]):
    """Host memory that never changes again, such as a layer's weight."""

    derived: dict[Hashable, Any]
    """What backends have made of it and want to keep, such as packed panels."""

    @staticmethod
    def over(buffer: NDArray) -> Frozen:
        frozen = buffer.view(Frozen)
        frozen.derived = {}
        return frozen


class Launch(NamedTuple):
    kernel: str
    run: Callable[[Sequence[Buffer], Any], None]
    """Runs or queues the work, given the buffers and `arguments`. Each view finds its buffer at `view.slot`."""
    arguments: Any = None
    """Every size, offset and scalar of the spec that `run` needs, in tuples or dataclasses.

    The engine computes them anew when those numbers move, and keeps the rest of the launch.
    """


Step: TypeAlias = tuple[Launch, Sequence[Buffer]]


def run_steps(steps: Iterable[Step]) -> None:
    for (_, run, arguments), buffers in steps:
        run(buffers, arguments)


class Backend(ABC):
    """One opened device. Work takes effect in the order of the calls, and any thread may make them.

    Four methods are required. The others suit a device whose work is done by the time that a launch returns.
    """

    host_memory = False
    """Whether NumPy arrays serve as buffers as they are."""
    lost = False
    """Once true, every method raises `DeviceLostError`."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer:
        """Uninitialised memory, or `OutOfMemoryError`."""

    @abstractmethod
    def write(self, buffer: Buffer, data: NDArray) -> None:
        """Copies contiguous `data` to the start of the buffer. The caller may change `data` on return."""

    @abstractmethod
    def read(self, buffer: Buffer, offset: int, into: NDArray) -> None:
        """Fills contiguous, non-empty `into` with the bytes from `offset` on."""

    @abstractmethod
    def prepare(self, spec: Spec, scratch: Scratch) -> list[Launch]:
        """Does all the choosing and compiling. The launches may be run any number of times, on any buffers."""

    def can_block(self) -> bool:
        """Whether `read` and `synchronize` would work at this moment."""
        return True

    async def read_async(self, buffer: Buffer, offset: int, into: NDArray) -> None:
        """`read`, of the bytes as they are before any later work."""
        self.read(buffer, offset, into)

    def synchronize(self) -> None:  # noqa: B027
        """Waits for all queued work."""

    def empty_cache(self) -> None:  # noqa: B027
        """Gives idle memory back to the system."""

    def capture(self, steps: Sequence[Step]) -> Launch:
        """One launch that does these, as cheaply as the device allows. None is run now.

        It is run with no buffers, and the caller keeps the recorded ones alive.
        """
        return Launch("launch_list", lambda *_: run_steps(steps))

    @contextmanager
    def timed(self) -> Iterator[Timer]:
        """Times the launches that are run inside the block."""
        clock = [time.perf_counter_ns()]
        yield lambda: clock[1] - clock[0] if len(clock) > 1 else None
        clock.append(time.perf_counter_ns())


class Choice(NamedTuple):
    """The kernel that tuning chose for one kind of work."""

    work: str
    kernel: str
    speedup: float
    """Over the default, on the sample problem."""


class Tuned(NamedTuple):
    choices: tuple[Choice, ...]
    remembered: bool
    """Whether later runs will use them too."""


Progress: TypeAlias = Callable[[Sequence[Any]], Iterable[Any]]
"""Wraps the steps of a long job, to show their progress."""


@dataclass(frozen=True, eq=False)
class Adapter:
    """A device that can be opened, and opened again after it was lost."""

    kind: str
    description: str
    dtypes: tuple[DType, ...]
    is_software: bool
    open: Callable[[], Backend]
    open_async: Callable[[], Awaitable[Backend]] | None = None
    """Set where opening has to wait for the event loop."""
    tune: Callable[[Any, Progress, bool, bool], Awaitable[Tuned]] | None = None
    """Set where kernels come in variants. It takes the opened backend, the progress, `block` and `forget`.

    It uses and remembers the fastest, or with `forget` the defaults. With `block`, it never suspends.
    """


class Provider(Protocol):
    def adapters(self) -> Sequence[Adapter]:
        """The same adapters on every call, best first. Raises `DeviceError` with the reason if there is none."""

    async def discover(self) -> None:
        """Does any waiting that `adapters` would need."""
