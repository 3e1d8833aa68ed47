"""`quantize`: a `QuantizedLinear` by the recipe of `rounding/`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..core import options
from ..core.dtypes import NDArray
from ..core.errors import ArgumentError, ShapeError
from ..core.formats import PLANES, SMALLEST_GROUP, BlockFormat
from ..core.progress import bar
from ..engine import gpu_tensors
from ..engine.array import Array
from ..engine.device import DeviceLike
from ..rounding import floats, hessian, recipe
from ..rounding.calibration import Calibration, batches_of, moments
from ..rounding.recipe import Basis, Plan
from . import codes as checks
from .quantized import QuantizedLinear

_QUIET_SECONDS = 2
"""A job that ends sooner shows no bar."""

_LEAST_DAMPING, _MOST_DAMPING = 0.01, 1_000_000
_LARGEST_GROUP = 1 << 30


class Settings(NamedTuple):
    """The checked options that do not depend on the layer."""

    bits: int
    group_size: int | None
    rotate: bool | int | None
    activation_bits: int | None
    damping: float
    seed: int

    @staticmethod
    def checked(bits: Any, group_size: Any, rotate: Any, activation_bits: Any, damping: Any, seed: Any) -> Settings:
        if options.integer("quantize", "bits", bits) not in PLANES:
            raise ArgumentError(f"quantize: bits is {bits} but must be one of {', '.join(map(str, PLANES))}.")
        if group_size is not None and options.integer("quantize", "group_size", group_size, 1) % SMALLEST_GROUP:
            raise ArgumentError(
                f"quantize: group_size is {group_size} but must be a multiple of {SMALLEST_GROUP}, or None."
            )
        if group_size is not None and group_size > _LARGEST_GROUP:
            raise ArgumentError(f"quantize: group_size is over {_LARGEST_GROUP:,}. Pass None for whole rows.")
        if not _LEAST_DAMPING <= options.finite("quantize", "damping", damping) <= _MOST_DAMPING:
            raise ArgumentError(
                f"quantize: damping is {damping} but must be at least {_LEAST_DAMPING}, and at most {_MOST_DAMPING:,}."
            )
        seed = options.integer("quantize", "seed", seed, minimum=0)
        return Settings(int(bits), group_size and int(group_size), rotate, activation_bits, float(damping), seed)

    def plan(self, shape: tuple[int, ...], activation: str | None = None) -> Plan:
        """For a weight of this shape. It also refuses, before any work is done, the options that do not fit."""
        checks.check_matrix("weight", shape)
        block = recipe.default_block(shape[1]) if self.rotate is None else checks.block_of(self.rotate, shape[1])
        format = BlockFormat(self.bits, self.group_size)
        op = checks.describe(shape, format, self.activation_bits, block, activation)
        # Rounded activations need the rotation whatever the weights are.
        may_stay_plain = not self.rotate and self.activation_bits is None
        return Plan(self.bits, self.group_size, op.block, self.seed, may_stay_plain, may_widen=self.rotate is None)


def quantize(
    weight: Any,
    bias: Any = None,
    *,
    bits: int = 4,
    calibration: Any = None,
    activation: str | None = None,
    device: DeviceLike = None,
    group_size: int | None = recipe.GROUP_SIZE,
    rotate: bool | int | None = None,
    activation_bits: int | None = None,
    damping: float = hessian.DAMPING,
    seed: int = 0,
    progress: bool = True,
) -> QuantizedLinear:
    """The `QuantizedLinear` of 2, 3, 4, 5, 6 or 8 `bits` that stays closest to the layer with this [out, in] weight.

    `calibration` is sample inputs [..., in], an iterable of such batches, or a `Calibration`. It tells which errors
    matter. Lower `damping` if the samples are many and just like the later inputs. `rotate=None` picks blocks that
    fit the width. The other options are as for `QuantizedLinear.from_codes`, and `seed` chooses the rotation's signs.

    >>> rng = np.random.default_rng(0)
    >>> weight, x = rng.standard_normal((32, 128)), rng.standard_normal((500, 128)) * np.geomspace(0.1, 10, 128)
    >>> layer = lm.quantize(weight, bits=4, calibration=x)
    >>> bool(np.linalg.norm(layer(x) - x @ weight.T) < 0.06 * np.linalg.norm(x @ weight.T))
    True
    """
    options.required("quantize", weight=weight)
    settings = Settings.checked(bits, group_size, rotate, activation_bits, damping, seed)
    show = options.flag("quantize", "progress", progress)
    weight = gpu_tensors.owned(weight)
    if device is None and isinstance(weight, Array):
        device = weight.device
    values = floats.read(weight, "quantize: weight")
    plan = settings.plan(values.shape, activation)
    if bias is not None and (bias := floats.read(bias, "quantize: bias")).shape != values.shape[:1]:
        raise ShapeError(f"quantize: bias has shape {bias.shape} but weight {values.shape} needs {values.shape[:1]}.")
    matrix = None
    if calibration is not None:
        matrix = hessian.regularised(moments(_gathered(calibration, values.shape, device, show)), settings.damping)
    with bar(values.size, "Quantising", show=show, unit="weight", unit_scale=True, delay=_QUIET_SECONDS) as shown:
        basis = recipe.basis_for([values], matrix, plan, floats.working_device(device))
        del matrix
        return layer_in(basis, values, bias, settings, shown.update, activation, device)


def _gathered(data: Any, shape: tuple[int, ...], device: DeviceLike, show: bool) -> Calibration:
    if isinstance(data, Calibration):
        if data.in_features != shape[1]:
            raise ShapeError(
                f"quantize: calibration has {data.in_features} features but weight {shape} expects {shape[1]}."
            )
        return data
    calibration = Calibration(shape[1], device=device)
    with bar(None, "Calibrating", show=show, unit="row", delay=_QUIET_SECONDS) as shown:
        for batch in batches_of(data):
            calibration._add(batch, shown.update)
    return calibration


def layer_in(
    basis: Basis,
    weight: NDArray,
    bias: Any,
    settings: Settings,
    advance: Callable[[int], object],
    activation: str | None,
    device: DeviceLike,
) -> QuantizedLinear:
    """The finite `weight`, rounded in a `basis` that other layers may share."""
    if weight.size and max(float(weight.max()), -float(weight.min())) > float(np.finfo(np.float32).max):
        raise ArgumentError("quantize: the weight is too large for float32.")
    codes, scales, levels = recipe.round_weight(weight, basis, settings.bits, settings.group_size, advance)
    return QuantizedLinear.from_codes(
        codes,
        scales,
        bits=settings.bits,
        bias=bias,
        levels=levels,
        group_size=settings.group_size,
        gains=basis.gains,
        rotate=basis.block or False,
        signs=basis.signs,
        activation_bits=settings.activation_bits,
        activation=activation,
        device=device,
    )
