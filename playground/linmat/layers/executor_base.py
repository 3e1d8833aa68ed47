"""What the executors share: a bounded cache, true statistics, the choice of device, and closing."""

from __future__ import annotations

import math
import threading
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Self

from ..backends.coreml import neural_engine
from ..core import options
from ..core.dtypes import DType, NDArray, float16
from ..core.errors import ArgumentError, DeviceError, ShapeError
from ..core.view import Shape
from ..engine import gpu_tensors, host
from ..engine.array import Array
from ..engine.call import call
from ..engine.device import Device, DeviceLike, automatic, chosen, resolve
from ..engine.profiling import Report
from ..ops.creation import asarray, empty
from ..plan.elementwise import Expression
from ..plan.products import Affine
from .parameter import read

LINEAR = Affine("linear", False, None)


class Stats(NamedTuple):
    compiles: int
    """Cache entries made."""
    cache_hits: int
    """Cache entries found."""
    kernels: int
    """Cache entries held now."""


class CallStats(NamedTuple):
    compiled: bool
    """Whether the call made a cache entry."""
    device_ns: int | None
    """The device's own timing, or None where it offers none or has not finished."""
    placement: str
    """Where the work really ran."""


def shape_of(x: Any, what: str) -> Shape | None:
    return None if x is None else tuple(x.shape) if hasattr(x, "shape") else host.coerce(x, what)[0].shape


def batch_of(x: Any, weight: Shape | None, bias: Any) -> int:
    """The rows of `x`, once its shape and the bias's are known to fit an [out, in] weight."""
    return math.prod(LINEAR.result_shape([shape_of(x, "linear: x"), weight, shape_of(bias, "linear: bias"), None])[:-1])


class ExecutorBase:
    def __init__(self, device: DeviceLike = None, *, max_entries: int = 64) -> None:
        self.max_entries = options.integer(type(self).__name__, "max_entries", max_entries, minimum=1)
        self._on_neural_engine = isinstance(device, str) and device == "ane"
        if self._on_neural_engine:
            neural_engine.require()
        self._chosen = resolve("cpu") if self._on_neural_engine else chosen(device)
        self._lock = threading.RLock()
        self._entries: dict[Any, Any] = {}
        self._compiles = self._hits = 0
        self._last: tuple[bool, Report] | None = None
        self._closed = False

    @property
    def stats(self) -> Stats:
        with self._lock:
            return Stats(self._compiles, self._hits, len(self._entries))

    @property
    def last_call(self) -> CallStats | None:
        """The latest call by any thread, or None before the first. Reading it waits for that call where it can."""
        if self._last is None:
            return None
        compiled, ran = self._last
        return CallStats(compiled, ran.timer() if ran.timer else None, ran.placement)

    def close(self) -> None:
        """Frees all that the executor holds. It cannot be used again."""
        with self._lock:
            self._closed = True
            self._entries.clear()

    def __enter__(self) -> Self:
        self._require_open()
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        place = "ane" if self._on_neural_engine else self._chosen and self._chosen.name
        return f"{type(self).__name__}({place!r}, {'closed' if self._closed else self.stats})"

    def _require_open(self) -> None:
        if self._closed:
            raise ArgumentError(f"this {type(self).__name__} is closed. Make a new one.")

    def _keep(self, key: Hashable, value: Any) -> bool:
        """Counts a use of an entry, and says whether it is new. Called once the work has succeeded, under the lock."""
        self._require_open()
        new = self._entries.pop(key, None) is None
        self._entries[key] = value
        self._compiles += new
        self._hits += not new
        if len(self._entries) > self.max_entries:
            del self._entries[next(iter(self._entries))]
        return new

    def _place(self, operands: Sequence[Any], dtype: DType | None, *, reads_back: bool = True) -> Device:
        """Where a function would run, given these operands and host data of this dtype."""
        if self._chosen is not None:
            return self._chosen
        for x in operands:
            if isinstance(x, Array):
                return x.device
            if gpu_tensors.is_gpu_tensor(x):
                return resolve(f"cuda:{gpu_tensors.ordinal_of(x)}")
        return automatic(dtype, reads_back=reads_back)

    def _finish(self, key: Hashable, value: Any, ran: Report) -> None:
        with self._lock:
            self._last = self._keep(key, value), ran

    def _at_home(self, x: Array) -> Array:
        if self._chosen not in (None, x.device):
            raise DeviceError(f"this executor runs on {self._chosen}, and the array is on {x.device}. Use .to(device).")
        return x

    def _warm(self, weight: Array, batch: int, x_dtype: DType | None = None) -> None:
        """Compiles the product for `weight`, with and without a bias, by running it on unset memory."""
        x = empty((batch, weight.shape[1]), x_dtype or weight.dtype, weight.device)
        bias = empty(weight.shape[0], weight.dtype, weight.device)
        for addend in (None, bias):
            call(LINEAR, (x, weight, addend, None))


def as_half(data: Any, what: str) -> NDArray:
    return host.convert(*read(data, what), float16)


def run_on_neural_engine(program: Any, x: Any, bias: Any, weight: Any, out: Any, features: int, ran: Report) -> Any:
    """The float16 result in the kind of `x`."""
    ran.placement = program.placement
    values = as_half(x, "linear: x")
    shape = (*values.shape[:-1], features)
    if out is not None and shape_of(out, "linear: out") != shape:
        raise ShapeError(f"linear: out has shape {shape_of(out, 'linear: out')} but the result has shape {shape}.")
    extra = [None if data is None else as_half(data, "linear: weight or bias") for data in (bias, weight)]
    result = program(values.reshape(-1, values.shape[-1]), *extra).reshape(shape)
    if out is not None:
        return call(Expression("copy", 1), (result,), out, device=None if isinstance(out, Array) else "cpu")
    if isinstance(x, Array):
        return asarray(result, device=x.device)
    return host.to_torch(result, float16) if host.is_torch(x) else result
