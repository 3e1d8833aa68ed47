"""`QuantizedLinear`: weights as codes of 2 to 8 bits, optionally rotated, with optionally rounded activations."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

from ..core import options
from ..core.dtypes import NDArray, as_dtype, float32
from ..core.errors import ArgumentError
from ..core.packing import Packed
from ..engine import gpu_tensors, hooks
from ..engine.array import Array
from ..engine.call import call
from ..engine.device import Device, DeviceLike
from ..engine.memory import Reload
from ..plan.quantized import QuantizedAffine
from . import codes as checks
from . import quantized_state, state
from .base import Layer
from .codes import KIND, Contents
from .parameter import Parameter


def _home_of(data: Any) -> Device | None:
    return data.device if isinstance(data, Array) else None


def _part_of(reload: Callable[[], Packed | None], index: int) -> NDArray | None:
    packed = reload()
    return None if packed is None else packed[index]


class QuantizedLinear(Layer):
    """`activation(x @ weight.T + bias) + residual`, where the weight is held as packed codes and their scales.

    >>> layer = lm.QuantizedLinear.from_weights(np.ones((256, 512)), bits=4, group_size=128, rotate=True)
    >>> layer(np.ones((5, 512), np.float16)).shape, layer.nbytes
    ((5, 256), 71680)
    """

    _op: QuantizedAffine

    def __init__(self) -> None:
        raise ArgumentError(
            "make a QuantizedLinear with QuantizedLinear.from_weights, .from_codes or .from_state_dict."
        )

    @classmethod
    def from_weights(
        cls,
        weight: Any,
        bias: Any = None,
        *,
        bits: int = 4,
        group_size: int | None = 64,
        activation_bits: int | None = None,
        rotate: bool | int = False,
        seed: int = 0,
        activation: str | None = None,
        device: DeviceLike = None,
    ) -> QuantizedLinear:
        """Rounds an [out, in] weight to the nearest of ±7 or ±127 steps, with a scale for each group of inputs.

        `group_size=None` gives one scale to each row. `activation_bits` rounds each call's input in the same way.
        `rotate` is True or a block length: weight and input are then both turned by `fwht`, with signs from `seed`.

        >>> lm.QuantizedLinear.from_weights([[7.0, 2.4, -0.6]], group_size=None).dequantize().tolist()
        [[7.0, 2.0, -1.0]]
        """
        options.required(KIND, weight=weight)
        weight = gpu_tensors.owned(weight)
        layer = cls._on(device, _home_of(weight))
        values = checks.finite(weight, "weight")
        checks.check_matrix("weight", values.shape)
        width = values.shape[1]
        format = checks.nearest_format(width, bits, group_size)
        op = checks.describe(values.shape, format, activation_bits, checks.block_of(rotate, width), activation)
        return layer._holding(checks.from_weights(op, values, bias, seed))

    @classmethod
    def from_codes(
        cls,
        codes: Any,
        scales: Any,
        *,
        bits: int,
        zeros: Any = None,
        bias: Any = None,
        offsets: Any = None,
        levels: Any = None,
        group_size: int | None = None,
        scale_dtype: Any = None,
        gains: Any = None,
        rotate: bool | int = False,
        signs: Any = None,
        activation_bits: int | None = None,
        activation: str | None = None,
        device: DeviceLike = None,
    ) -> QuantizedLinear:
        """The layer whose weight is `(codes - zeros) * scales`, as GPTQ and AWQ give it. Nothing is rounded again.

        `codes` is [out, in] integers of 2, 3, 4, 5, 6 or 8 `bits`, and `scales` and `zeros` are [out, groups]. In place
        of `zeros`, `offsets` gives `codes * scales + offsets`, and `levels`, a table of whole numbers from -128 to 127,
        gives `levels[codes] * scales`. Codes are unsigned with one of the three, and signed with none.

        `group_size` is a multiple of 16. Pass it if the last group of a row is short. `scale_dtype` is float16 or
        float32, by default that of `scales`. That weight multiplies `fwht(x * gains, block=rotate, signs=signs)`, or
        without `rotate`, `x * gains`. float16 `gains` stay float16.

        >>> lm.QuantizedLinear.from_codes([[0, 5, 7]], [[0.5]], bits=3, zeros=[[4]]).dequantize().tolist()
        [[-2.0, 0.5, 1.5]]
        """
        options.required(KIND, codes=codes, scales=scales)
        scales = gpu_tensors.owned(scales)
        layer = cls._on(device, _home_of(scales))
        codes, scales = checks.integer_codes(codes), checks.finite(scales, "scales")
        width = codes.shape[1]
        if group_size is None:
            group_size = checks.group_size_of(width, scales)
        meanings = {"zeros": zeros, "offsets": offsets, "levels": levels}
        groups = checks.groups_of(codes.shape, scales, bits, group_size, scale_dtype, meanings)
        checks.check_range(groups.format, codes)
        op = checks.describe(codes.shape, groups.format, activation_bits, checks.block_of(rotate, width), activation)
        factors = checks.input_factors(op, gains, signs)
        packed = checks.packed_codes(groups, width, lambda rows: codes[rows])
        return layer._holding(checks.completed(op, packed, bias, factors))

    @classmethod
    def _on(cls, device: DeviceLike, home: Device | None = None) -> Self:
        """A layer that has its device, and is yet to be given its contents."""
        layer = cls.__new__(cls)
        layer._settle(device, home, float32)
        return layer

    def _holding(self, contents: Contents, reload: Callable[[], Packed | None] | None = None) -> Self:
        """Takes over the arrays of `contents`. If `reload` gives the packed ones again, a GPU's have no host copy."""

        def own(bits: NDArray | None, reload_bits: Reload | None = None) -> Parameter | None:
            return (
                None if bits is None else Parameter(bits, as_dtype(bits.dtype, exact=True), self._device, reload_bits)
            )

        op, packed, bias, factors = contents
        self._op = op._replace(fits_float16=contents.fits_float16())
        codes, high_codes, scales = (
            own(bits, reload and partial(_part_of, reload, index)) for index, bits in enumerate(packed)
        )
        self._parameters = [codes, scales, own(bias), own(factors), high_codes]
        return self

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
        precision: str = "full",
    ) -> Any:
        """The result in the kind and dtype of `x`. Sums are float32.

        With `gate`, the layer's input is `x * gate_activation(gate)`. With `norm`, it is `rms_norm(x, norm, eps)`,
        after any gate. Both join the layer's kernels. `precision="fast"` lets a device round float32 input to 11 bits,
        as TF32 does.
        """
        op = self._op
        if type(precision) is not str or precision != "full":
            op = op._replace(fast=options.allows_tf32(KIND, precision))
        device = self._device if type(x) in self._direct else self._device_for(x, residual, out, norm, gate)
        if device is None:
            return self._lazily(op, (x, *self._parameters, residual), out_dtype)
        operands = (x, *[parameter and parameter.on(device) for parameter in self._parameters], residual)
        if norm is not None or gate is not None:
            return call(self._with_prologue(op, eps, gate_activation), (*operands, norm, gate), out, out_dtype, None, 0)
        return call(op, operands, out, out_dtype, None, 0)

    def _contents(self) -> Contents:
        held: list[Any] = [parameter and parameter.bits for parameter in self._parameters]
        codes, scales, bias, factors, high_codes = held
        return Contents(self._op, Packed(codes, high_codes, scales), bias, factors)

    def dequantize(self) -> NDArray:
        """The float32 [out, in] weight that the layer stands for, in the original basis."""
        return self._dequantized(slice(None))

    def _dequantized(self, rows: slice) -> NDArray:
        return self._contents().weight(rows)

    @property
    def nbytes(self) -> int:
        """What the layer takes on its device: codes, scales, zero points, bias, gains and signs."""
        return sum(parameter.nbytes for parameter in self._parameters if parameter)

    @property
    def in_features(self) -> int:
        return self._op.weight_shape[1]

    @property
    def out_features(self) -> int:
        return self._op.weight_shape[0]

    @property
    def bits(self) -> int:
        return self._op.format.bits

    @property
    def group_size(self) -> int | None:
        return self._op.format.group_size

    @property
    def activation_bits(self) -> int | None:
        return self._op.activation_bits

    @property
    def activation(self) -> str | None:
        return self._op.activation

    def state_dict(self) -> dict[str, Any]:
        """All that makes the layer, as NumPy arrays that `save_safetensors` takes. docs/formats.md lists the keys."""
        return quantized_state.saved(self._contents())

    def _restore(self, saved: Mapping[str, Any], device: DeviceLike) -> None:
        contents = quantized_state.restored(saved)
        self._settle(device, state.home_of(saved["scales"]), float32)
        self._holding(contents, quantized_state.reloader(saved, contents))

    def _repr_html_(self) -> str:
        return hooks.html("quantized", self)

    def __repr__(self) -> str:
        return (
            f"QuantizedLinear({self.in_features}, {self.out_features}, bias={self._parameters[2] is not None}, "
            f"bits={self.bits}, group_size={self.group_size}, activation_bits={self.activation_bits}, "
            f"rotate={self._op.block or False}, activation={self.activation!r}, device={self._device.name!r})"
        )
