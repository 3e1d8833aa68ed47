"""The layers of a decoder besides `Linear` and `QuantizedLinear`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core.dtypes import NDArray, float32
from ..engine.array import Array
from ..engine.device import Device
from ..layers.linear import Linear
from ..layers.parameter import Parameter
from ..layers.quantized import QuantizedLinear
from ..ops.rows import rms_norm

Matrix = Linear | QuantizedLinear


Projection = Callable[..., Any]
"""Called as a `Linear` is."""


class Norm:
    """`rms_norm` with a weight that, like a layer's, outlives a lost device."""

    def __init__(self, weight: NDArray, eps: float) -> None:
        self.weight = Parameter(np.array(weight, np.float32), float32)
        self.eps = eps

    def on(self, device: Device) -> Array:
        """The weight, for a layer's `norm`."""
        return self.weight.on(device)

    def __call__(self, x: Array, *, out: Array | None = None) -> Array:
        normed: Array = rms_norm(x, self.on(x.device), self.eps, out=out)
        return normed


class SideBySide:
    """Layers that read the same input, but whose formats keep them from being one. Each fills its columns of `out`."""

    def __init__(self, layers: Sequence[Matrix]) -> None:
        self.layers = layers

    def __call__(self, x: Any, *, out: Any = None, **options: Any) -> Any:
        assert options.get("residual") is None
        start = 0
        for layer in self.layers:
            layer(x, out=out[:, start : start + layer.out_features], **options)
            start += layer.out_features
        return out


def joined(layers: Sequence[Matrix]) -> Projection:
    return layers[0] if len(layers) == 1 else SideBySide(layers)


def matrices(projection: Any) -> Sequence[Matrix]:
    """The inverse of `joined`."""
    return projection.layers if isinstance(projection, SideBySide) else [projection]


def nbytes(part: Norm | Projection) -> int:
    if isinstance(part, Norm):
        return part.weight.nbytes
    layers = matrices(part)
    return sum(
        each.parameter_count * each.dtype.itemsize if isinstance(each, Linear) else each.nbytes for each in layers
    )
