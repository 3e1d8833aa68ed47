"""What a backend provides. It runs finished specs, and knows nothing of shapes that users give."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar, runtime_checkable

from ..core.dtypes import DType, NDArray
from ..plan.specs import Hadamard, Scratch, Spec

Buffer: TypeAlias = Any
"""A backend's own handle to memory, freed when dropped.

Where `host_memory` is true it is a contiguous NumPy array. Otherwise it has `distance(other)`: the bytes from the
other's start to its own if the two overlap, and None if not.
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


class Launch(NamedTuple):
    kernel: str
    run: Callable[[Sequence[Buffer]], None]
    """Runs or queues the work. Each view of the spec finds its buffer at `view.slot`."""


class Backend(Protocol):
    """One opened device. Work takes effect in the order of the calls, and any thread may make them."""

    host_memory: bool
    """Whether NumPy arrays serve as buffers as they are."""

    @property
    def lost(self) -> bool:
        """Once true, every method raises `DeviceLostError`."""

    def __hash__(self) -> int: ...

    def can_block(self) -> bool:
        """Whether `read` and `synchronize` would work at this moment."""

    def allocate(self, nbytes: int) -> Buffer:
        """Uninitialised memory, or `OutOfMemoryError`."""

    def write(self, buffer: Buffer, data: NDArray) -> None:
        """Copies contiguous `data` to the start of the buffer. The caller may change `data` on return."""

    def freeze(self, buffer: Buffer) -> Buffer:
        """Takes the promise that `buffer` never changes again, and returns the buffer to use from now on.

        That holds the same bytes, and may be `buffer` itself. The CPU keeps packed forms of a weight with it.
        """

    def read(self, buffer: Buffer, offset: int, into: NDArray) -> None:
        """Fills contiguous, non-empty `into` with the bytes from `offset` on."""

    async def read_async(self, buffer: Buffer, offset: int, into: NDArray) -> None: ...

    def prepare(self, spec: Spec, scratch: Scratch) -> Launch:
        """Does all the choosing and compiling. The launch may be run any number of times, on any buffers."""

    def fuses_base(self, spec: Hadamard) -> bool:
        """Whether `prepare` takes this transform with its base. If not, it gets a plain transform and a product."""

    def capture(self, steps: Sequence[tuple[Launch, Sequence[Buffer]]]) -> Launch:
        """One launch that does these, each on its own buffers, as cheaply as the device allows. None is run now.

        It is run with no buffers, and the caller keeps the recorded ones alive.
        """

    def timed(self) -> AbstractContextManager[Timer]:
        """Times the launches that are run inside the block."""

    def empty_cache(self) -> None:
        """Gives idle memory back to the system."""

    def synchronize(self) -> None: ...

    async def synchronize_async(self) -> None: ...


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


Steps: TypeAlias = Callable[[Sequence[Any]], Iterable[Any]]
"""Wraps the steps of a long job, to show their progress."""


@runtime_checkable
class Tunable(Protocol):
    """A backend whose kernels come in variants."""

    async def tune(self, steps: Steps, block: bool, forget: bool) -> Tuned:
        """Uses and remembers the fastest, or with `forget` the defaults. With `block`, it never suspends."""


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


class Provider(Protocol):
    def adapters(self) -> Sequence[Adapter]:
        """The same adapters on every call, best first. Raises `DeviceError` with the reason if there is none."""

    async def discover(self) -> None:
        """Does any waiting that `adapters` would need."""
