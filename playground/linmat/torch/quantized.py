"""`QuantizedLinear` as a module, on the operator `linmat::quantized_linear`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.dtypes import int32
from ..core.errors import ArgumentError, LinmatError, ShapeError
from ..core.view import View
from ..engine import gpu_tensors, memory
from ..engine.array import Array
from ..engine.call import call
from ..layers import codes as packing
from ..layers import quantized as layers
from ..plan.quantized import QuantizedAffine
from . import operators
from .hadamard import ifwht
from .products import linear

_BUFFERS = ("codes", "scales", "shift", "signs")


class QuantizedLinear(torch.nn.Module):  # type: ignore[misc]
    """A `linmat.QuantizedLinear` in the place of an `nn.Linear`. Its weights are frozen; gradients reach its input.

    >>> plain = lm.QuantizedLinear.from_weights(7 * np.eye(2, 64), device="cpu")
    >>> lm.torch.QuantizedLinear(plain)(torch.ones(64)).tolist()
    [7.0, 7.0]
    """

    def __init__(self, layer: layers.QuantizedLinear, *, device: Any = "cpu", dtype: Any = torch.float32) -> None:
        """`dtype` is that of `weight` and `bias`, for code that reads them. A result has the dtype of its input."""
        super().__init__()
        if not isinstance(layer, layers.QuantizedLinear):
            raise ArgumentError(
                f"QuantizedLinear takes a linmat.QuantizedLinear, not {type(layer).__name__}. "
                "linmat.torch.quantize converts PyTorch's modules."
            )
        self.register_buffer("_like", torch.empty(0, device=device, dtype=dtype), persistent=False)
        self._adopt(layer)

    def _adopt(self, layer: layers.QuantizedLinear) -> None:
        if layer.activation is not None:
            raise ArgumentError(f"the layer has the activation {layer.activation!r}, and this module applies none.")
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.bits, self.group_size, self.activation_bits = layer.bits, layer.group_size, layer.activation_bits
        self.block = layer._op.block
        # Not persistent: they are in the kernels' layout, and a state is in the stable one of docs/formats.md.
        for name, parameter in zip(_BUFFERS, layer._parameters, strict=True):
            values = None if parameter is None else torch.tensor(parameter.bits, device=self._like.device)
            self.register_buffer(name, values, persistent=False)

    def _settings(self) -> tuple[Any, ...]:
        return self.in_features, self.bits, self.group_size, self.activation_bits, self.block

    def forward(self, input: Tensor) -> Tensor:
        operators.check("QuantizedLinear", x=input, scales=self.scales)
        return _operator(operators.autocast(input), self.codes, self.scales, self.shift, self.signs, *self._settings())

    @property
    def weight(self) -> Tensor:
        """The [out, in] weight that the codes stand for, for modules that read it. It is computed at each read."""
        return _dequantized(self.codes, self.scales, self.signs, *self._settings()).to(self._like.dtype)

    @property
    def bias(self) -> Tensor | None:
        return None if self.shift is None else self.shift.to(self._like.dtype)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.shift is not None}, "
            f"bits={self.bits}, group_size={self.group_size}, activation_bits={self.activation_bits}, "
            f"rotate={self.block or False}"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Codes and scales follow the module to another device, but not into another dtype."""

        def move(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if tensor is self._like or moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(move, recurse)

    def _saved(self) -> dict[str, Any]:
        held: list[Any] = [
            None if (tensor := getattr(self, name)) is None else tensor.cpu().numpy() for name in _BUFFERS
        ]
        codes = packing.from_words(held[0], self.bits, self.in_features)
        return layers.saved_state(_describe(len(codes), *self._settings()), codes, *held[1:])

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for key, values in self._saved().items():
            destination[prefix + key] = torch.from_numpy(np.ascontiguousarray(values))

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: object,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        """The saved layer's options replace this one's. Its shape must be the same, and it keeps a bias or none."""
        saved = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        if "codes" not in saved:
            missing += [prefix + key for key in self._saved() if key not in saved]
            unexpected += [prefix + key for key in saved]
            return
        if self.shift is None and "bias" in saved:
            unexpected.append(prefix + "bias")
            del saved["bias"]
        elif self.shift is not None and "bias" not in saved and saved["codes"].shape[:1] == self.shift.shape:
            missing.append(prefix + "bias")
            saved["bias"] = self.shift
        try:
            layer = layers.QuantizedLinear.from_state_dict({key: saved[key].cpu() for key in saved}, device="cpu")
            if (layer.in_features, layer.out_features) != (self.in_features, self.out_features):
                raise ShapeError(
                    f"the saved layer is {layer!r}, and this one {self.in_features} → {self.out_features}."
                )
            self._adopt(layer)
        except LinmatError as error:
            errors.append(f"{prefix.rstrip('.')}: {error}")


def _describe(rows: int, width: int, bits: int, group: int | None, rounded: int | None, block: int | None) -> Any:
    return QuantizedAffine("quantized_linear", (rows, width), bits, group, rounded, block, None)


def _dequantized(codes: Tensor, scales: Tensor, signs: Tensor | None, *settings: Any) -> Tensor:
    width, bits, group, _, block = settings
    steps = codes.view(torch.int8)
    if bits == 4:  # A word holds four codes in the low halves of its bytes, and the next four in the high halves.
        words = steps.unflatten(1, (-1, 4))
        steps = torch.stack([((words & 15) ^ 8) - 8, words >> 4], 2).flatten(1)
    weight = (steps[:, :width].unflatten(1, (-1, group or width)) * scales.unsqueeze(2)).flatten(1)
    return weight if signs is None else ifwht(weight, block=block, signs=signs)


def _empty(x: Tensor, codes: Tensor, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], codes.shape[0]))


def _run(
    x: Tensor, codes: Tensor, scales: Tensor, shift: Tensor | None, signs: Tensor | None, *settings: Any
) -> Tensor:
    result = _empty(x, codes)
    given, *floats, out = map(operators.operand, (x, scales, shift, signs, result))
    with gpu_tensors.beside([x]) if x.is_cuda else nullcontext():
        call(_describe(len(codes), *settings), (given, _shared_codes(codes), *floats, None), out)
    return result


def _shared_codes(codes: Tensor) -> Array:
    """An int32 `Array` over the tensor. As a plain operand, its integers would be converted to floats."""
    if codes.is_cuda:
        return gpu_tensors.shared(codes)
    words = codes.contiguous().numpy()
    return memory.borrowed(words, words.nbytes, View.dense(int32, words.shape))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, codes, scales, _, signs, *ctx.settings = inputs
    ctx.save_for_backward(codes, scales, signs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Rounding the input has no useful slope, so the gradient passes straight through it."""
    codes, scales, signs = ctx.saved_tensors
    return linear(grad, _dequantized(codes, scales, signs, *ctx.settings).T), *[None] * 9


_operator = operators.define(
    "quantized_linear",
    "(Tensor x, Tensor codes, Tensor scales, Tensor? bias, Tensor? signs, int in_features, int bits, "
    "int? group_size, int? activation_bits, int? block) -> Tensor",
    _run,
    _empty,
)
_operator.register_autograd(_backward, setup_context=_remember)
