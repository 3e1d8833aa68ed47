"""`QuantizedLinear` as a module, on the operator `linmat::quantized_linear`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.dtypes import float16, float32, int32
from ..core.errors import ArgumentError, DeviceError, LinmatError, ShapeError
from ..core.formats import BlockFormat
from ..core.packing import Packed
from ..core.view import View
from ..engine import gpu_tensors, memory, profiling, recording
from ..engine.array import Array
from ..engine.call import call
from ..layers import quantized as layers
from ..layers import quantized_state
from ..layers.codes import Contents
from ..plan.quantized import QuantizedAffine
from . import direct, operators
from .hadamard import ifwht
from .products import linear
from .weights import ReadOnly, refusal

# "shift" is the bias, and "signs" includes the gains. Pickles hold these names.
_BUFFERS = ("codes", "scales", "shift", "signs", "high_codes")

MARKER_SHAPE = (1,)
"""Of what `save_pretrained` writes in the place of a quantised weight. pretrained.py says why."""


class _Arguments(NamedTuple):
    """What the operator takes after its input. Programs that the first release exported leave out the last four."""

    codes: Tensor
    scales: Tensor
    bias: Tensor | None
    factors: Tensor | None
    in_features: int
    bits: int
    group_size: int | None
    activation_bits: int | None
    block: int | None
    high_codes: Tensor | None = None
    levels: list[int] | None = None
    shift: str | None = None
    fits_float16: bool = False

    def op(self) -> QuantizedAffine:
        dtype = float16 if self.scales.dtype == torch.float16 else float32
        format = BlockFormat(self.bits, self.group_size, dtype, tuple(self.levels) if self.levels else None, self.shift)
        shape = self.codes.shape[0], self.in_features
        return QuantizedAffine(
            "quantized_linear", shape, format, self.activation_bits, self.block, None, self.fits_float16
        )

    def tensors(self) -> tuple[Tensor | None, ...]:
        """In the order of the operation's operands."""
        return self.codes, self.scales, self.bias, self.factors, self.high_codes

    def form(self) -> str:
        """All that the kernels depend on."""
        tensors = [None if tensor is None else (tensor.dtype, *tensor.shape) for tensor in self.tensors()]
        return str((tensors, self[4:9], self[10:]))


class QuantizedLinear(torch.nn.Module):  # type: ignore[misc]
    """A `linmat.QuantizedLinear` in the place of an `nn.Linear`. Its weights are frozen; gradients reach its input.

    >>> plain = lm.QuantizedLinear.from_weights(7 * np.eye(2, 64), device="cpu")
    >>> lm.torch.QuantizedLinear(plain)(torch.ones(64)).tolist()
    [7.0, 7.0]
    """

    _like: Tensor
    _is_transposed = False
    """Whether `weight` is [in, out], as it was in the module that this one replaced."""
    _form: str | None = None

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
        self.block, format = layer._op.block, layer._op.format
        self._levels, self._group_shift = list(format.levels) if format.levels else None, format.shift
        self._form = None
        self._fits_float16 = layer._op.fits_float16
        # Not persistent: they are in the kernels' layout, and a state is in the stable one of docs/formats.md.
        for name, parameter in zip(_BUFFERS, layer._parameters, strict=True):
            values = None if parameter is None else torch.tensor(parameter.bits, device=self._like.device)
            if values is not None and not values.numel():
                # NumPy gives an empty array strides of 0, with which PyTorch cannot view its bytes.
                values = values.new_empty(values.shape)
            # accelerate expects a tensor under each name that is not persistent.
            self.register_buffer(name, values, persistent=values is None)

    def _hollow(self, rows: int) -> None:
        """Gives a layer on the meta device, which has no values to lose, that many outputs."""
        self.out_features = rows
        for name in ("codes", "scales", "shift", "high_codes"):
            if (tensor := self._buffers[name]) is not None:
                self._buffers[name] = tensor.new_empty((rows, *tensor.shape[1:]))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "bias"):
            # `layer.bias += delta` has changed the float32 bias in place, and now assigns it to itself.
            if name == "bias" and value is self.shift:
                return
            raise refusal()
        super().__setattr__(name, value)

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        """The first release had no tables, zero points or second plane."""
        super().__setstate__({"_levels": None, "_group_shift": None, "_fits_float16": False, **pickled})
        if "high_codes" not in self._buffers:
            self.register_buffer("high_codes", None, persistent=False)

    def _arguments(self) -> _Arguments:
        held = self._buffers
        return _Arguments(
            held["codes"],
            held["scales"],
            held["shift"],
            held["signs"],
            self.in_features,
            self.bits,
            self.group_size,
            self.activation_bits,
            self.block,
            held["high_codes"],
            self._levels,
            self._group_shift,
            self._fits_float16,
        )

    def forward(self, input: Tensor) -> Tensor:
        if not torch.compiler.is_compiling() and type(input) is Tensor and input.is_cuda:
            codes = self._buffers["codes"]
            is_watched = profiling.active or recording.active
            if not is_watched and operators.is_unobserved(input) and codes.get_device() == input.get_device():
                x = operators.autocast(input) if torch._C._is_any_autocast_enabled() else input
                return _with_gradient(x, self) if x.requires_grad and torch.is_grad_enabled() else self._directly(x)
        return self._through_operator(input, self._arguments())

    def _directly(self, x: Tensor) -> Tensor:
        held = self._buffers
        tensors = held["codes"], held["scales"], held["shift"], held["signs"], held["high_codes"]
        return direct.product(self._form or self._learn_form(), self._operation, x, tensors)

    def _learn_form(self) -> str:
        self._form = form = self._arguments().form()
        return form

    def _operation(self) -> QuantizedAffine:
        return self._arguments().op()

    def _through_operator(self, x: Tensor, held: _Arguments) -> Tensor:
        if isinstance(x, Tensor) and x.layout is torch.jagged and x.is_contiguous() and x._ragged_idx == 1:
            rows = self._through_operator(x.values(), held)
            return torch.nested.nested_tensor_from_jagged(rows, x.offsets())
        operators.check("QuantizedLinear", x=x, scales=held.scales)
        return _operator(operators.autocast(x), *held)

    @property
    def weight(self) -> Tensor:
        """The [out, in] weight that the codes stand for, read-only. It is decoded when its values are first used."""
        return self._weight(None)

    def _weight(self, activation_bits: int | None) -> Tensor:
        """Products with it round their input to `activation_bits`."""
        held, dtype = self._arguments(), self._like.dtype
        if torch.compiler.is_compiling():
            weight = _dequantized(held).to(dtype)
        else:
            weight = ReadOnly.of(
                lambda: _dequantized(held).to(dtype),
                (self.out_features, self.in_features),
                self._like,
                lambda x: self._through_operator(x, held._replace(bias=None, activation_bits=activation_bits)),
            )
        return weight.T if self._is_transposed else weight

    @property
    def bias(self) -> Tensor | None:
        """In float32 it is the layer's own. In another dtype it is a copy, and so read-only."""
        shift, dtype = self.shift, self._like.dtype
        if shift is None or shift.dtype == dtype or torch.compiler.is_compiling():
            return None if shift is None else shift.to(dtype)
        return ReadOnly.of(lambda: shift.to(dtype), shift.shape, self._like)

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

    def _saved(self) -> dict[str, Tensor]:
        """On the meta device, one made-up row gives the keys, dtypes and widths."""
        is_meta = self.codes.is_meta
        held: list[Any] = [getattr(self, name) for name in _BUFFERS]
        op = self._operation()
        if is_meta:
            shapes = [
                None if each is None else each.shape if each is self.signs else (1, *each.shape[1:]) for each in held
            ]
            held = [
                shape and torch.ones(shape, dtype=each.dtype, device="cpu")
                for each, shape in zip(held, shapes, strict=True)
            ]
            op = self._arguments()._replace(codes=held[0]).op()
        codes, scales, bias, factors, high_codes = (
            None if each is None else each.detach().cpu().numpy() for each in held
        )
        packed: Any = codes, high_codes, scales
        state = quantized_state.saved(Contents(op, Packed(*packed), bias, factors))
        tensors = {key: torch.from_numpy(np.ascontiguousarray(values)) for key, values in state.items()}
        for key in tensors.keys() & {"codes", "scales", "zeros", "offsets", "bias"} if is_meta else ():
            tensors[key] = tensors[key].new_empty((self.out_features, *tensors[key].shape[1:]), device="meta")
        return tensors

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: values for key, values in self._saved().items()})

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        """The saved layer's options replace this one's. Its shape must be the same, and it keeps a bias or none."""
        saved = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        if "codes" in saved and "weight" in saved and saved["weight"].shape == MARKER_SHAPE:
            del saved["weight"]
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
            layer = restored(saved)
            if (layer.in_features, layer.out_features) != (self.in_features, self.out_features):
                raise ShapeError(
                    f"the saved layer is {layer!r}, and this one {self.in_features} → {self.out_features}."
                )
            if self._like.is_meta or self.codes.is_meta:
                if not metadata.get("assign_to_params_buffers"):
                    raise DeviceError("the layer is on the meta device. Pass assign=True to load_state_dict.")
                place = saved["codes"].device if isinstance(saved["codes"], Tensor) else "cpu"
                self._like = torch.empty(0, dtype=self._like.dtype, device=place)
            self._adopt(layer)
        except LinmatError as error:
            errors.append(f"{prefix.rstrip('.')}: {error}")


def restored(saved: dict[str, Any]) -> layers.QuantizedLinear:
    if any(isinstance(value, Tensor) and value.is_meta for value in saved.values()):
        raise DeviceError("the saved layer is on the meta device, and has no values.")
    on_host = {key: value.detach().cpu() if isinstance(value, Tensor) else value for key, value in saved.items()}
    return layers.QuantizedLinear.from_state_dict(on_host, device="cpu")


def _fields(plane: Tensor, bits: int) -> Tensor:
    """One plane of core/formats.py, with a byte for each code."""
    words = plane.view(torch.uint8).unflatten(1, (-1, 4))
    return torch.stack([(words >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)], 2).flatten(1)


def _dequantized(held: _Arguments) -> Tensor:
    """The decoder in PyTorch's own operations, so that it runs where the tensors are, and can be traced."""
    format, width = held.op().format, held.in_features
    codes = _fields(held.codes, format.low_bits)
    if held.high_codes is not None:
        codes = codes | (_fields(held.high_codes, format.high_bits) << format.low_bits)
    codes = codes[:, :width]
    if format.levels is not None:
        weight = torch.tensor(format.levels, dtype=torch.float32, device=codes.device)[codes.int()]
    else:
        weight = (codes ^ format.middle).float() - (format.middle if format.signed else 0)

    def spread(first: int) -> Tensor:
        numbers = held.scales[:, first :: format.numbers_per_group].float()
        return numbers.repeat_interleave(format.group(width), 1)[:, :width]

    if format.shift == "zeros":
        weight = weight - spread(1)
    weight = weight * spread(0)
    if format.shift == "offsets":
        weight = weight + spread(1)
    if held.block is not None:
        weight = ifwht(weight, block=held.block)
    return weight if held.factors is None else weight * held.factors


def _empty(x: Tensor, codes: Tensor, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], codes.shape[0]))


def _run(x: Tensor, *arguments: Any) -> Tensor:
    held = _Arguments(*arguments)
    if x.is_cuda and x.layout is torch.strided and not (profiling.active or recording.active):
        if any(tensor is not None and tensor.device != x.device for tensor in held.tensors()):
            raise DeviceError(f"QuantizedLinear: x is on {x.device}, and not all of the layer is. Move it with .to().")
        return direct.product(held.form(), held.op, x, held.tensors())
    result = _empty(x, held.codes)
    given, *floats, out = map(operators.operand, (x, held.scales, held.bias, held.factors, result))
    with gpu_tensors.beside([x]) if x.is_cuda else nullcontext():
        high_codes = None if held.high_codes is None else _shared_codes(held.high_codes)
        call(held.op(), (given, _shared_codes(held.codes), *floats, high_codes, None), out)
    return result


def _shared_codes(codes: Tensor) -> Array:
    """An int32 `Array` over the tensor. As a plain operand, its integers would be converted to floats."""
    if codes.is_cuda:
        return gpu_tensors.shared(codes)
    words = codes.contiguous().numpy()
    return memory.borrowed(words, words.nbytes, View.dense(int32, words.shape))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    held = _Arguments(*inputs[1:])
    ctx.save_for_backward(held.codes, held.scales, held.factors, held.high_codes)
    ctx.settings = held._replace(codes=None, scales=None, bias=None, factors=None, high_codes=None)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    codes, scales, factors, high_codes = ctx.saved_tensors
    held = ctx.settings._replace(codes=codes, scales=scales, factors=factors, high_codes=high_codes)
    return _input_gradient(grad, held), *[None] * (len(ctx.needs_input_grad) - 1)


def _input_gradient(grad: Tensor, held: _Arguments) -> Tensor:
    """Rounding the input has no useful slope, so the gradient passes straight through it."""
    return linear(grad, _dequantized(held).T)


class _Direct(torch.autograd.Function):  # type: ignore[misc]
    """The operator's gradient for a call that goes around PyTorch's dispatcher."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: QuantizedLinear) -> Tensor:
        ctx.held = layer._arguments()
        return layer._directly(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _input_gradient(grad, ctx.held), None


# `Function.apply` only adds steps for torch.func's transforms, which never come this way.
_with_gradient = super(torch.autograd.Function, _Direct).apply


_operator = operators.define(
    "quantized_linear",
    "(Tensor x, Tensor codes, Tensor scales, Tensor? bias, Tensor? signs, int in_features, int bits, "
    "int? group_size, int? activation_bits, int? block, Tensor? high_codes=None, int[]? levels=None, "
    "str? shift=None, bool fits_float16=False) -> Tensor",
    _run,
    _empty,
    recordable=True,
)
_operator.register_autograd(_backward, setup_context=_remember)
