"""How an executor's products reach their device: directly, or as float16 host data for the Neural Engine."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

from ..core.dtypes import DType, float16
from ..core.errors import DeviceError, ShapeError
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


def shape_of(x: Any, what: str) -> Shape | None:
    if x is None:
        return None
    return tuple(x.shape) if hasattr(x, "shape") else host.coerce(x, what)[0].shape


def is_resident(x: Any) -> bool:
    return isinstance(x, Array) or gpu_tensors.is_gpu_tensor(x)


def route_to(device: DeviceLike) -> Route:
    return NeuralEngineRoute() if isinstance(device, str) and device == "ane" else Route(chosen(device))


class Route:
    """Operands go to `call` as they are.

    `held` is the cache entry's set. What was compiled for the entry alone goes into it, and is freed with it.
    """

    def __init__(self, device: Device | None) -> None:
        self.chosen = device
        """Where the executor's arrays live. None if nobody chose."""
        self.name = device and device.name

    def uses_in_place(self, weight: Any) -> bool:
        return is_resident(weight)

    def weight_dtype(self, dtype: DType) -> DType:
        """What to keep a weight as, that would otherwise count as `dtype`."""
        return dtype

    def place(self, operands: Sequence[Any], dtype: DType | None, *, reads_back: bool = True) -> Device:
        """Where a function would run, given these operands and host data of this dtype."""
        if self.chosen is not None:
            return self.chosen
        for x in operands:
            if isinstance(x, Array):
                return x.device
            if gpu_tensors.is_gpu_tensor(x):
                return resolve(f"cuda:{gpu_tensors.ordinal_of(x)}")
        return automatic(dtype, reads_back=reads_back)

    def place_constant(self, operands: Sequence[Any], dtype: DType, *, reads_back: bool = True) -> Device:
        """`place`, for a weight that never changes."""
        return self.place(operands, dtype, reads_back=reads_back)

    def at_home(self, x: Array) -> Array:
        if self.chosen not in (None, x.device):
            raise DeviceError(f"this executor runs on {self.chosen}, and the array is on {x.device}. Use .to(device).")
        return x

    def linear(self, op: Affine, x: Any, weight: Any, bias: Any, out: Any, held: set[Any], report: Report) -> Any:
        return call(op, (x, weight, bias, None), out, None, self.chosen, 0, report)

    def warm(self, op: Affine, weight: Array, batch: int, x_dtype: DType | None, held: set[Any]) -> None:
        """Compiles the product for `weight`, with and without a bias, by running it on unset memory."""
        outputs, inputs = _features(op, weight.shape)
        x = empty((batch, inputs), x_dtype or weight.dtype, weight.device)
        bias = empty(outputs, weight.dtype, weight.device)
        for addend in (None, bias):
            call(op, (x, weight, addend, None))


class NeuralEngineRoute(Route):
    """No user's array lives on this device, and it has only float16, so operands are converted on the host."""

    def __init__(self) -> None:
        # Only this device's users pay for importing its backend.
        from ..backends.coreml import backend, neural_engine

        neural_engine.require()
        super().__init__(resolve("cpu"))
        self.name = "ane"
        self._device = _neural_engine()
        self._using = backend.using
        self._require_sizes = neural_engine.require_sizes

    def uses_in_place(self, weight: Any) -> bool:
        return False

    def weight_dtype(self, dtype: DType) -> DType:
        return float16

    def place_constant(self, operands: Sequence[Any], dtype: DType, *, reads_back: bool = True) -> Device:
        return self._device

    def linear(self, op: Affine, x: Any, weight: Any, bias: Any, out: Any, held: set[Any], report: Report) -> Any:
        operands = self._half(x, "x"), self._half(weight, "weight"), self._half(bias, "bias"), None
        shape = op.result_shape([shape_of(each, "linear") for each in operands])
        out_shape = shape_of(out, "linear: out")
        if out is not None and out_shape != shape:
            raise ShapeError(f"linear: out has shape {out_shape} but the result has shape {shape}.")
        result = self._product(op, operands, held, report, predict=True)
        if out is not None:
            return call(Expression("copy", 1), (result,), out, device=None if isinstance(out, Array) else "cpu")
        if isinstance(x, Array):
            return asarray(result, device=x.device)
        return host.to_torch(result, float16) if host.is_torch(x) else result

    def warm(self, op: Affine, weight: Array, batch: int, x_dtype: DType | None, held: set[Any]) -> None:
        _, inputs = _features(op, weight.shape)
        x = empty((batch, inputs), float16, self._device)
        self._product(op, (x, self._half(weight, "weight"), None, None), held, Report(), predict=False)

    def _half(self, data: Any, name: str) -> Any:
        if data is None or (isinstance(data, Array) and data.device is self._device):
            return data
        values, source = read(data, f"linear: {name}")
        return host.convert(values, source, float16)

    def _product(self, op: Affine, operands: Sequence[Any], held: set[Any], report: Report, *, predict: bool) -> Any:
        x, weight = operands[:2]
        outputs, inputs = _features(op, weight.shape)
        self._require_sizes(math.prod(x.shape[:-1]), inputs, outputs)
        with self._using(predict=predict) as use:
            result = call(op, operands, None, None, self._device, 0, report)
        assert use.program is not None
        held.add(use.program)
        report.placement = use.program.placement
        return result


def _features(op: Affine, weight: Shape) -> Shape:
    """The outputs and the inputs."""
    return weight[::-1] if op.weight_is_io else weight


@cache
def _neural_engine() -> Device:
    """It is in no list of devices: only the executors know its name."""
    from ..backends.coreml.backend import ADAPTER

    return Device(ADAPTER, "ane")
