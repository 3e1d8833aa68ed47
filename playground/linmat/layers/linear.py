"""`Linear`: a weight and a bias that stay on the device between calls."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core import options
from ..core.dtypes import DType, NDArray, as_dtype, decode, float32
from ..core.errors import FormatError, LinmatError, OutOfMemoryError, ShapeError
from ..engine import gpu_tensors, hooks, memory, recording
from ..engine.array import Array
from ..engine.call import call
from ..engine.device import Device, DeviceLike
from ..plan.products import Affine
from . import state
from .base import Layer
from .parameter import Parameter, read

_KIND = "Linear"
_FORMAT_VERSION = 1


class Linear(Layer):
    """`activation(x @ weight.T + bias) + residual`, with the weights uploaded once.

    A new layer's weight and bias are uniform within ±1/√in_features. The same `seed` gives the same layer anywhere.

    >>> layer = lm.Linear(8, 3, activation="gelu", seed=0)
    >>> layer(np.ones((5, 8), np.float32)).shape, layer.parameter_count
    ((5, 3), 27)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        activation: str | None = None,
        dtype: Any = "float32",
        device: DeviceLike = None,
        seed: int | None = None,
    ) -> None:
        inputs = options.integer("Linear", "in_features", in_features, minimum=0)
        outputs = options.integer("Linear", "out_features", out_features, minimum=0)
        seed = None if seed is None else options.integer("Linear", "seed", seed, minimum=0)
        rng = np.random.default_rng(seed)
        has_bias = options.flag("Linear", "bias", bias)
        bound = 1 / math.sqrt(inputs) if inputs else 0.0
        try:
            weight = rng.uniform(-bound, bound, (outputs, inputs))
        except (MemoryError, ValueError):
            raise OutOfMemoryError(f"Linear: a weight of shape {(outputs, inputs)} does not fit in memory.") from None
        values = rng.uniform(-bound, bound, outputs) if has_bias else None
        self._set_up(weight, values, activation, float32 if dtype is None else as_dtype(dtype), device)

    @classmethod
    def from_weights(
        cls,
        weight: Any,
        bias: Any = None,
        *,
        layout: str = "oi",
        activation: str | None = None,
        dtype: Any = None,
        device: DeviceLike = None,
    ) -> Linear:
        """A layer with its own copy of `weight`, which is [out, in] for layout "oi" and [in, out] for "io".

        `dtype` defaults to the weight's. `device` defaults to the weight's if that is an `Array`.

        >>> lm.Linear.from_weights([[1, 2], [3, 4]], [10, 20], layout="io")([1, 1]).tolist()
        [14.0, 26.0]
        """
        options.required("Linear", weight=weight)
        transposed = options.one_of("Linear", "layout", layout, ("oi", "io")) == "io"
        weight = gpu_tensors.owned(weight)
        home = weight.device if isinstance(weight, Array) else None
        layer = cls.__new__(cls)
        dtype = None if dtype is None else as_dtype(dtype)
        layer._set_up(weight, bias, activation, dtype, device, home, transposed)
        return layer

    def _set_up(
        self,
        weight: Any,
        bias: Any,
        activation: Any,
        dtype: DType | None,
        device: DeviceLike,
        home: Device | None = None,
        transposed: bool = False,
    ) -> None:
        self._op = Affine("linear", False, options.activation("Linear", activation))
        values, source = read(weight, "Linear: weight")
        if values.ndim != 2:
            raise ShapeError(f"Linear: weight has shape {values.shape} but must have two axes.")
        self._dtype = as_dtype(dtype or source or float32)
        self._settle(device, home, self._dtype)
        self._shape = values.shape[::-1] if transposed else values.shape
        self.bias = bias
        if transposed:
            values = values.T
            weight = weight.T if isinstance(weight, Array) else values
        self._weight = self._own(values, source, weight)

    def _own(self, values: NDArray, source: DType | None, data: Any) -> Parameter:
        """`values` are those of `data`, on the host."""
        return Parameter.copy_of(values, source, self._dtype, self._device, memory.reloader(data))

    def _replacement(self, data: Any, name: str, shape: tuple[int, ...]) -> Parameter:
        values, source = read(data, f"Linear: {name}")
        if values.shape != shape:
            raise ShapeError(f"Linear: {name} has shape {values.shape} but {self._summary()} needs {shape}.")
        return self._own(values, source, data)

    def __call__(
        self,
        x: Any,
        *,
        norm: Any = None,
        eps: float = 1e-6,
        gate: Any = None,
        gate_activation: str = "silu",
        residual: Any = None,
        out: Any = None,
        out_dtype: Any = None,
    ) -> Any:
        """The result in the kind of `x`, with the promoted dtype of `x` and the weights.

        With `gate`, the layer's input is `x * gate_activation(gate)`. With `norm`, it is `rms_norm(x, norm, eps)`,
        after any gate.
        """
        weight, bias = self._weight, self._bias
        device = self._device if type(x) in self._direct else self._device_for(x, residual, out, norm, gate)
        if device is None:
            return self._lazily(self._op, (x, weight, bias, residual), out_dtype)
        if recording.active and (record := recording.current()):
            record.require(lambda: self._weight is weight and self._bias is bias, f"the weight or bias of {self!r}")
        op, operands = self._op, (x, weight.on(device), bias and bias.on(device), residual)
        if norm is not None or gate is not None:
            return call(self._with_prologue(op, eps, gate_activation), (*operands, norm, gate), out, out_dtype, None, 0)
        return call(op, operands, out, out_dtype, None, 0)

    @property
    def weight(self) -> NDArray:
        """The [out, in] weight, read-only. Assign an array of that shape to replace it."""
        return _frozen(self._weight)

    @weight.setter
    def weight(self, data: Any) -> None:
        options.required("Linear", weight=data)
        self._weight = self._replacement(data, "weight", self._shape)

    @property
    def bias(self) -> NDArray | None:
        """The bias, read-only. Assign an array to replace or add it, or None to remove it."""
        return None if self._bias is None else _frozen(self._bias)

    @bias.setter
    def bias(self, data: Any) -> None:
        self._bias = None if data is None else self._replacement(data, "bias", self._shape[:1])

    @property
    def in_features(self) -> int:
        return int(self._shape[1])

    @property
    def out_features(self) -> int:
        return int(self._shape[0])

    @property
    def activation(self) -> str | None:
        return self._op.activation

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def parameter_count(self) -> int:
        return self.out_features * (self.in_features + (self._bias is not None))

    def state_dict(self) -> dict[str, Any]:
        """All that makes the layer, as tensors that `save_safetensors` takes. docs/formats.md lists the keys."""
        parameters = {"weight": self._weight, "bias": self._bias}
        return {
            **state.header(_KIND, _FORMAT_VERSION),
            "dtype": state.text(self._dtype),
            "activation": state.text(self.activation or "none"),
            **{name: parameter.export() for name, parameter in parameters.items() if parameter},
        }

    def _restore(self, saved: Mapping[str, Any], device: DeviceLike) -> None:
        state.check(saved, _KIND, _FORMAT_VERSION, required=("dtype", "activation", "weight"), optional=("bias",))
        activation, weight = state.read_text(saved, "activation"), saved["weight"]
        try:
            dtype = as_dtype(state.read_text(saved, "dtype"))
            checked = options.activation("Linear", None if activation == "none" else activation)
        except LinmatError as error:
            raise FormatError(f"the saved Linear is damaged: {error}") from None
        for key in saved.keys() & {"weight", "bias"}:
            state.require_dtype(saved, key, dtype)
        self._set_up(weight, saved.get("bias"), checked, dtype, device, state.home_of(weight))

    def _summary(self) -> str:
        return f"a {self.in_features} → {self.out_features} layer"

    def _repr_html_(self) -> str:
        return hooks.html("linear", self)

    def __repr__(self) -> str:
        return (
            f"Linear({self.in_features}, {self.out_features}, bias={self._bias is not None}, "
            f"activation={self.activation!r}, dtype={self._dtype!r}, device={self._device.name!r})"
        )


def _frozen(parameter: Parameter) -> NDArray:
    values = decode(parameter.bits, parameter.dtype).view()
    values.flags.writeable = False
    return values
