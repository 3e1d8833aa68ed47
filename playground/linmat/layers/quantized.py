"""`QuantizedLinear`: weights as 4- or 8-bit codes, optionally rotated, with optionally rounded activations."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core import options
from ..core.dtypes import NDArray, decode, float32, float64, int32
from ..core.errors import ArgumentError, FormatError, ShapeError
from ..engine import gpu_tensors, hooks
from ..engine.array import Array
from ..engine.call import call
from ..engine.device import DeviceLike
from ..ops.hadamard import fwht, ifwht
from ..plan import bases
from ..plan.quantized import QuantizedAffine, largest_code
from . import codes as packing
from . import state
from .base import Layer
from .parameter import Parameter, read

_KIND = "QuantizedLinear"
_FORMAT_VERSION = 1
_GROUP_SIZES = (32, 64, 128)
_NUMBERS = ("in_features", "bits", "group_size", "activation_bits", "block")

# Weights are rotated and rounded in float64, this many at a time.
_CHUNK = 1 << 22


def _describe(
    shape: tuple[int, ...], bits: Any, group_size: Any, activation_bits: Any, block: Any, activation: Any
) -> QuantizedAffine:
    """The checked options."""
    if len(shape) != 2 or not shape[1]:
        raise ShapeError(
            f"{_KIND}: weight has shape {shape} but must be (out_features, in_features), with some inputs."
        )
    width = shape[1]
    for name, value in (("bits", bits), ("activation_bits", 8 if activation_bits is None else activation_bits)):
        if options.integer(_KIND, name, value) not in (4, 8):
            raise ArgumentError(f"{_KIND}: {name} is {value} but must be 4 or 8.")
    if group_size is not None and (
        options.integer(_KIND, "group_size", group_size) not in _GROUP_SIZES or width % group_size
    ):
        fitting = ", ".join(map(str, [*(size for size in _GROUP_SIZES if width % size == 0), None]))
        error = ShapeError if group_size in _GROUP_SIZES else ArgumentError
        raise error(f"{_KIND}: group_size is {group_size}, and for {width} inputs the choice is {fitting}.")
    if block is not None and (
        width % options.integer(_KIND, "rotate", block, minimum=1) or not bases.base_order(block)
    ):
        raise ShapeError(
            f"{_KIND}: {width} inputs cannot be rotated in blocks of {block}; "
            f"rotate={bases.largest_block(width)} is the largest that works."
        )
    group, rounded, run = (None if n is None else int(n) for n in (group_size, activation_bits, block))
    return QuantizedAffine(
        "quantized_linear", shape, int(bits), group, rounded, run, options.activation(_KIND, activation)
    )


def _finite(data: Any, name: str) -> NDArray:
    values, dtype = read(data, f"{_KIND}: {name}")
    values = decode(values, dtype or float64)
    if not np.isfinite(values).all():
        place = tuple(map(int, np.argwhere(~np.isfinite(values))[0]))
        raise ArgumentError(f"{_KIND}: {name} is {values[place]} at {place}, and must be finite.")
    return values


def saved_state(
    op: QuantizedAffine, codes: NDArray, scales: NDArray, bias: NDArray | None, signs: NDArray | None
) -> dict[str, Any]:
    """The state of the layer that has these int8 codes."""
    numbers = op.weight_shape[1], op.bits, op.group_size, op.activation_bits, op.block
    return {
        **state.header(_KIND, _FORMAT_VERSION),
        **{name: np.array([value or 0], np.int32) for name, value in zip(_NUMBERS, numbers, strict=True)},
        "activation": state.text(op.activation or "none"),
        "codes": packing.to_saved(codes, op.bits),
        "scales": scales.copy(),
        **({} if bias is None else {"bias": bias.copy()}),
        **({} if signs is None else {"signs": signs.astype(np.int8)}),
    }


class QuantizedLinear(Layer):
    """`activation(x @ weight.T + bias) + residual`, where the weight is held as packed codes and their scales.

    >>> layer = lm.QuantizedLinear.from_weights(np.ones((256, 512)), bits=4, group_size=128, rotate=True)
    >>> layer(np.ones((5, 512), np.float16)).shape, layer.nbytes
    ((5, 256), 71680)
    """

    _op: QuantizedAffine

    def __init__(self) -> None:
        raise ArgumentError("make a QuantizedLinear with QuantizedLinear.from_weights or .from_state_dict.")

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
        options.required(_KIND, weight=weight)
        weight = gpu_tensors.owned(weight)
        layer = cls.__new__(cls)
        layer._settle(device, weight.device if isinstance(weight, Array) else None, float32)
        values = _finite(weight, "weight")
        block = (
            (values.shape[-1] if rotate and values.ndim else None) if isinstance(rotate, bool | np.bool_) else rotate
        )
        op = _describe(values.shape, bits, group_size, activation_bits, block, activation)
        rows, width = values.shape
        rng = np.random.default_rng(options.integer(_KIND, "seed", seed, minimum=0))
        signs = None if op.block is None else np.array(1 - 2 * rng.integers(0, 2, width), np.int8)

        group = op.group_size or width
        codes, scales = np.empty((rows, width), np.int8), np.empty((rows, width // group), np.float32)
        step = max(_CHUNK // width, 1)
        for part in (slice(start, start + step) for start in range(0, rows, step)):
            wide = values[part].astype(np.float64)
            if signs is not None:
                wide = fwht(wide, block=op.block, signs=signs, device="cpu")
            codes[part], scales[part] = packing.round_to_codes(wide, op.bits, group)
        layer._set_up(op, codes, scales, bias, signs)
        return layer

    def _set_up(
        self,
        op: QuantizedAffine,
        codes: NDArray,
        scales: NDArray,
        bias: Any,
        signs: NDArray | None,
    ) -> None:
        if not (scales * np.float64(largest_code(op.bits)) <= 2.0**128).all():
            raise ArgumentError(f"{_KIND}: the weight is too large for float32.")
        if bias is not None and (bias := _finite(bias, "bias")).shape != op.weight_shape[:1]:
            raise ShapeError(
                f"{_KIND}: bias has shape {bias.shape} but weight {op.weight_shape} needs {op.weight_shape[:1]}."
            )
        self._op = op
        self._codes = Parameter(packing.to_words(codes, op.bits), int32, self._device)
        floats = [
            None if x is None else Parameter.copy_of(x, None, float32, self._device) for x in (scales, bias, signs)
        ]
        self._parameters = [self._codes, *floats]

    def __call__(self, x: Any, *, residual: Any = None, out: Any = None, out_dtype: Any = None) -> Any:
        """The result in the kind and dtype of `x`. Sums are float32."""
        device = self._device if type(x) in self._direct else self._device_for(x, residual, out)
        if device is None:
            return self._lazily(self._op, (x, *self._parameters, residual), out_dtype)
        operands = (x, *[parameter and parameter.on(device) for parameter in self._parameters], residual)
        return call(self._op, operands, out, out_dtype, None, 0)

    def _host(self, rows: slice = slice(None)) -> tuple[Any, ...]:
        """The codes as int8 and the scales, both of these rows, then the bias and signs."""
        held: list[Any] = [parameter and parameter.bits for parameter in self._parameters]
        codes = packing.from_words(np.ascontiguousarray(held[0][rows]), self.bits, self.in_features)
        return codes, held[1][rows], *held[2:]

    def dequantize(self) -> NDArray:
        """The float32 [out, in] weight that the layer stands for, in the original basis."""
        return self._dequantized(slice(None))

    def _dequantized(self, rows: slice) -> NDArray:
        codes, scales, _, signs = self._host(rows)
        weight = codes * scales.astype(np.float64).repeat(self.group_size or self.in_features, 1)
        if signs is not None:
            weight = ifwht(weight, block=self._op.block, signs=signs, device="cpu")
        return np.asarray(weight, np.float32)

    @property
    def nbytes(self) -> int:
        """What the layer takes on its device: codes, scales, bias and signs."""
        return sum(parameter.bits.nbytes for parameter in self._parameters if parameter)

    @property
    def in_features(self) -> int:
        return self._op.weight_shape[1]

    @property
    def out_features(self) -> int:
        return self._op.weight_shape[0]

    @property
    def bits(self) -> int:
        return self._op.bits

    @property
    def group_size(self) -> int | None:
        return self._op.group_size

    @property
    def activation_bits(self) -> int | None:
        return self._op.activation_bits

    @property
    def activation(self) -> str | None:
        return self._op.activation

    def state_dict(self) -> dict[str, Any]:
        """All that makes the layer, as NumPy arrays that `save_safetensors` takes. docs/formats.md lists the keys."""
        return saved_state(self._op, *self._host())

    def _restore(self, saved: Mapping[str, Any], device: DeviceLike) -> None:
        state.check(saved, _KIND, _FORMAT_VERSION, (*_NUMBERS, "activation", "codes", "scales"), ("bias", "signs"))
        width, bits, group_size, activation_bits, block = (state.read_number(saved, name) for name in _NUMBERS)
        packed, activation = np.asarray(saved["codes"]), state.read_text(saved, "activation")
        rows, signs = len(packed) if packed.ndim else 0, np.asarray(saved["signs"]) if "signs" in saved else None
        try:
            optional = (n or None for n in (group_size, activation_bits, block, activation != "none" and activation))
            op = _describe((rows, width), bits, *optional)
            scales = _finite(saved["scales"], "scales")
        except (ArgumentError, ShapeError) as error:
            raise FormatError(f"the saved layer is damaged: {error}") from None
        for name, found, needed in [
            ("codes", (packed.dtype.name, packed.shape), ("uint8", (rows, -(-width * bits // 8)))),
            ("scales", scales.shape, (rows, width // (group_size or width))),
            ("signs", signs if signs is None else signs.shape, (width,) if block else None),
        ]:
            if found != needed:
                raise FormatError(f"the saved {_KIND} is damaged: its {name} are {found}, and should be {needed}.")
        if signs is not None and (np.abs(signs) != 1).any():
            raise FormatError(f"the saved {_KIND} is damaged: its signs must all be +1 or -1.")
        codes = packing.from_saved(np.ascontiguousarray(packed), bits, width)
        self._settle(device, state.home_of(saved["scales"]), float32)
        self._set_up(op, codes, scales, saved.get("bias"), signs)

    def _repr_html_(self) -> str:
        return hooks.html("quantized", self)

    def __repr__(self) -> str:
        return (
            f"QuantizedLinear({self.in_features}, {self.out_features}, bias={self._parameters[2] is not None}, "
            f"bits={self.bits}, group_size={self.group_size}, activation_bits={self.activation_bits}, "
            f"rotate={self._op.block or False}, activation={self.activation!r}, device={self._device.name!r})"
        )
