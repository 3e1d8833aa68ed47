"""What the WebGPU backend needs from wgpu or from a browser."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from ...core.dtypes import NDArray
from ...core.errors import DeviceError

Handle: TypeAlias = Hashable
"""A driver's own name for a GPU buffer."""

Batch: TypeAlias = list[tuple[Any, int, tuple[int, int], tuple[Handle, ...]]]
"""Dispatches in order, each with the offset of its parameters, its grid, and a buffer for each of its windows."""

PARAMS_BYTES = 1 << 20
"""The size of `Driver.params`."""
PARAMS_ALIGNMENT = 256
"""The largest offset alignment that a device may ask for."""

Stamps: TypeAlias = tuple[Handle, int]
"""The buffer and offset that get the start and end of a submit, as two uint64."""


class Limits(NamedTuple):
    """The limits that matter here. The defaults are the specification's, which every device meets."""

    buffer_bytes: int = 256 << 20
    binding_bytes: int = 128 << 20
    workgroup_bytes: int = 16 << 10
    grid_width: int = 65535


LIMIT_NAMES = (
    "maxBufferSize",
    "maxStorageBufferBindingSize",
    "maxComputeWorkgroupStorageSize",
    "maxComputeWorkgroupsPerDimension",
)
"""The specification's names for the fields of `Limits`."""


COMPILING = "compiling a shader"
"""How the message of such a failure starts."""


class CompileError(DeviceError):
    """A shader did not compile. The device is unharmed."""


INTEGER_DOT = "integer-dot"
"""WGSL has dot4I8Packed."""
F16 = "shader-f16"
SUBGROUPS = "subgroups"
"""Subgroup operations, with the built-in `subgroup_id`."""
MATRICES = "subgroup-matrix"
"""16×16×16 subgroup matrices of float16 with float32 sums, on subgroups of 32."""


class Driver(Protocol):
    """One GPUDevice. Only one thread at a time calls it, and its errors are linmat's own."""

    limits: Limits
    params: Handle
    """The uniform buffer in which every dispatch finds its parameters."""
    tick_ns: float | None
    """The unit of its timestamps, or None if it has none."""
    features: frozenset[str]
    """Which of the optional features above it has."""
    failure: str | None
    """Why the device can no longer be trusted: it was lost, or it dropped work."""

    def can_block(self) -> bool: ...

    def create_buffer(self, nbytes: int) -> Handle: ...

    def destroy_buffer(self, buffer: Handle) -> None:
        """Work that was already submitted is not disturbed."""

    def write(self, buffer: Handle, offset: int, data: NDArray) -> None:
        """Takes effect before the next batch. `data` is uint8, and its length a multiple of 4."""

    def create_pipeline(self, source: str, written: Sequence[bool]) -> Any:
        """Binding 0 is the parameters. `written` has an entry for each storage binding after it."""

    async def check_shader(self, source: str, written: Sequence[bool]) -> str:
        """Why `create_pipeline` would fail, or "". It spares the device even in a browser that cannot block."""

    def create_dispatch(self, pipeline: Any, params_bytes: int, windows: Sequence[tuple[int, int]]) -> Any:
        """What a dispatch keeps from call to call. Freed when dropped.

        A window is a binding's offset and size. It ends sooner if its buffer does.
        """

    def submit(self, batch: Batch, timestamps: Stamps | None) -> None:
        """Empties `batch` in the same step as it hands the work over, so that Ctrl-C neither loses nor repeats any."""

    def read(self, buffer: Handle, offset: int, into: NDArray) -> None:
        """Fills uint8 `into` from any offset, once all submitted work is done. Or `OutOfMemoryError`."""

    def start_read(self, buffer: Handle, offset: int, into: NDArray) -> Awaitable[None]:
        """Queues the copy now. Awaiting the result finishes the `read`."""

    def destroy(self) -> None:
        """Ends the device, as a crash of the GPU would."""


class Notes(Protocol):
    """A text that is kept for one adapter, from one run or visit to the next."""

    def read(self) -> str:
        """What was last written, or ""."""

    async def write(self, text: str, block: bool) -> bool:
        """Whether it will outlast this process. With `block`, it never suspends."""


@dataclass(frozen=True, eq=False)
class Found:
    """A GPU adapter. It opens with all that it offers if given True, and with the specification's defaults if not."""

    kind: str
    description: str
    is_software: bool
    notes: Notes
    open: Callable[[bool], Driver]
    open_async: Callable[[bool], Awaitable[Driver]] | None = None
    family: str | None = None
    """Its table in `tuning.FAMILIES`, where the description does not tell."""


def word_range(offset: int, nbytes: int) -> tuple[int, int]:
    """The (offset, size) of the whole 32-bit words that hold these bytes, which is all that a GPU copies."""
    start = offset - offset % 4
    return start, -(-(offset + nbytes - start) // 4) * 4
