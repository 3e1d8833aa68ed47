"""What `Linear` and `QuantizedLinear` share: where a call runs, and how a layer is moved and pickled."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Self

from ..array import Array
from ..device import Device, DeviceLike, chosen, resolve


def device_of_new(weight: Any, device: DeviceLike) -> Device | None:
    """The device chosen for a new layer. An `Array` as its weight chooses its own."""
    return weight.device if device is None and isinstance(weight, Array) else chosen(device)


class Layer(ABC):
    _device: Device
    _chosen: bool
    """Whether the user chose the device. If not, work may go to the CPU, and a pickle finds its own best device."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def _restore(self, saved: Mapping[str, Any], device: DeviceLike) -> None: ...

    @property
    def device(self) -> Device:
        return self._device

    def _device_for(self, x: Any, residual: Any, out: Any) -> Device:
        """The layer's own, unless nobody chose it and a result for the host could not be waited for there."""
        device = self._device
        if self._chosen or type(x) is Array or device.backend.can_block():
            return device
        return device if type(residual) is Array or type(out) is Array else resolve("cpu")

    def to(self, device: Device | str) -> Self:
        """A new layer with the same weights on `device`."""
        return self.from_state_dict(self.state_dict(), device=resolve(device))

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
        return {"state": self.state_dict(), "device": self._device.name if self._chosen else None}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        self._restore(pickled["state"], pickled["device"])
