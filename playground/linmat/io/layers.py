"""`load`: a layer from the file that its `save` wrote."""

from __future__ import annotations

import os

from ..core import options
from ..core.errors import ArgumentError, FormatError
from ..engine.device import DeviceLike
from ..layers import state
from ..layers.embedding import Embedding
from ..layers.linear import Linear
from ..layers.quantized import QuantizedLinear
from .safetensors import load_safetensors

_KINDS: dict[str, type[Linear | QuantizedLinear | Embedding]] = {
    "Linear": Linear,
    "QuantizedLinear": QuantizedLinear,
    "Embedding": Embedding,
}


def load(path: str | os.PathLike[str], *, device: DeviceLike = None) -> Linear | QuantizedLinear | Embedding:
    """The layer that `layer.save(path)` wrote, on `device` or else on the default device.

    >>> lm.Linear(4, 2, activation="relu").save("layer.safetensors")
    >>> lm.load("layer.safetensors").activation
    'relu'
    """
    options.path("load", path)
    try:
        # One tensor first, so that a checkpoint given by mistake is not read whole.
        kind = state.read_text(load_safetensors(path, device="cpu", names=["layer"]), "layer")
    except ArgumentError:
        raise FormatError(
            f"{os.fspath(path)} holds tensors but no saved layer. Open it with lm.load_safetensors."
        ) from None
    if kind not in _KINDS:
        raise FormatError(f"{os.fspath(path)} holds a {kind[:40]!r}, and this linmat loads {', '.join(_KINDS)}.")
    return _KINDS[kind].from_state_dict(load_safetensors(path, device="cpu"), device=device)
