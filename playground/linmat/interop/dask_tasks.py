"""What runs on a Dask worker: one block's call, with weights that the worker uploads once."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import Any

from ..core.dtypes import DType, NDArray, to_numpy
from ..core.promotion import Outcome
from ..engine import gpu_tensors
from ..engine.array import Array
from ..engine.call import call
from ..engine.device import Device, automatic, chosen
from ..layers.parameter import Parameter
from ..plan.operation import Operation

# Weights that no computation holds any more stay on a worker's device, up to these limits, for the next one.
KEPT_BYTES = 1 << 30
KEPT_COUNT = 1024

_kept: dict[str, Parameter] = {}
_lock = threading.Lock()


class Constant:
    """An operand that all blocks share. A pickle holds its values and their digest, but no device."""

    def __init__(self, parameter: Parameter) -> None:
        self._parameter = parameter
        self._digest = parameter.digest
        self._from_pickle = False

    def on(self, device: Device) -> Array:
        # A worker's threads would otherwise each upload it.
        with _lock:
            if self._from_pickle:
                self._parameter = _remembered(self._digest, self._parameter)
                self._from_pickle = False
            return self._parameter.on(device)

    def __sizeof__(self) -> int:
        """What Dask's scheduler weighs when it places tasks."""
        return int(self._parameter.nbytes)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._parameter.bits, self._parameter.dtype, self._digest)


def _unpickle(bits: NDArray, dtype: DType, digest: str) -> Constant:
    constant = Constant.__new__(Constant)
    # The copy is aligned, and lets go of the message that the values came in.
    constant._parameter = Parameter(bits.copy(), dtype)
    constant._digest = digest
    constant._from_pickle = True
    return constant


def _remembered(digest: str, parameter: Parameter) -> Parameter:
    """The one with these values that this process has used before, if there is one."""
    parameter = _kept[digest] = _kept.pop(digest, parameter)
    total = sum(each.nbytes for each in _kept.values())
    while len(_kept) > 1 and (total > KEPT_BYTES or len(_kept) > KEPT_COUNT):
        total -= _kept.pop(next(iter(_kept))).nbytes
    return parameter


@dataclass(frozen=True)
class Task:
    op: Operation
    dtypes: Outcome
    device: str | None
    """The name that the user gave. Without one, each worker takes its own default device."""

    def __call__(self, *operands: Any) -> Any:
        device = chosen(self.device) or automatic(self.dtypes.sums)
        ready = [_ready(x, dtype, device) for x, dtype in zip(operands, self.dtypes.operands, strict=True)]
        return call(self.op, ready, None, self.dtypes.result, device, 0)


def _ready(operand: Any, dtype: DType | None, device: Device) -> Any:
    if operand is None or dtype is None:
        return None
    if isinstance(operand, Constant):
        return operand.on(device)
    return gpu_tensors.to_host(operand).astype(to_numpy(dtype), copy=False)
