"""What all layers share: where a call runs, and how a layer is moved, saved and pickled."""

from __future__ import annotations

import os
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from ..core import options
from ..core.dtypes import DType
from ..core.errors import ArgumentError
from ..core.scalars import ACTIVATIONS
from ..engine import hooks, host
from ..engine.array import Array
from ..engine.device import Device, DeviceLike, automatic, chosen, resolve
from ..engine.saving import save_safetensors
from ..plan.operation import Operation
from ..plan.prologue import WithPrologue


class Layer:
    """Not an `ABC`, whose metaclass would clash with that of a user's subclass."""

    def _settle(self, asked: DeviceLike, home: Device | None, dtype: DType) -> None:
        """Picks the device: the one that was `asked` for, else the `home` of the weights, else the default."""
        device = home if asked is None and home is not None else chosen(asked)
        self._device = device or automatic(dtype)
        self._device._require(dtype, type(self).__name__)
        self._asked = asked is not None
        """If so, Dask's workers use that device too, and not their own defaults."""
        self._chosen = device is not None
        """Whether the user chose in any way. If not, work may go to the CPU, and a pickle finds its own device."""
        self._direct = (Array, np.ndarray) if self._chosen or self._device.kind == "cpu" else (Array,)
        """The types of `x` that need no look at `_device_for`."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def _restore(self, saved: Mapping[str, Any], device: DeviceLike) -> None: ...

    @property
    def device(self) -> Device:
        return self._device

    def _device_for(self, x: Any, residual: Any, out: Any, norm: Any = None, gate: Any = None) -> Device | None:
        """The layer's own, unless nobody chose it and it could not be waited for. None if the call is to be lazy."""
        options.required(type(self).__name__, x=x)
        if out is None and host.is_dask(x):
            if norm is not None or gate is not None:
                raise ArgumentError(
                    f"{type(self).__name__}: x is a Dask array, which takes no norm or gate. Apply those to x first."
                )
            return None
        has_array = Array in (type(residual), type(out), type(norm), type(gate))
        stays = self._chosen or has_array or self._device.backend.can_block()
        return self._device if stays else resolve("cpu")

    def _with_prologue(self, op: Any, eps: Any, activation: Any) -> WithPrologue:
        kind = type(self).__name__
        return WithPrologue(
            op, options.eps(kind, eps), options.one_of(kind, "gate_activation", activation, ACTIVATIONS)
        )

    def _lazily(self, op: Operation, operands: Sequence[Any], out_dtype: Any) -> Any:
        return hooks.dask_call(op, operands, out_dtype, self._device if self._asked else None)

    def to(self, device: Device | str) -> Self:
        """A new layer with the same weights on `device`."""
        return self.from_state_dict(self.state_dict(), device=resolve(device))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes `state_dict()` as a safetensors file, which `lm.load` opens. A failure leaves an older file whole."""
        save_safetensors(path, self.state_dict())

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any], *, device: DeviceLike = None) -> Self:
        """The layer that `state_dict` described: on `device`, else on its tensors' GPU, else on the default device.

        >>> layer = lm.Linear.from_state_dict(lm.Linear(4, 2, activation="relu").state_dict())
        >>> layer.in_features, layer.activation
        (4, 'relu')
        """
        layer = cls.__new__(cls)
        layer._restore(state, device)
        return layer

    def __getstate__(self) -> dict[str, Any]:
        return {"state": self.state_dict(), "device": self._device.name if self._chosen else None, "asked": self._asked}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        self._restore(pickled["state"], pickled["device"])
        self._asked = pickled.get("asked", self._asked)
