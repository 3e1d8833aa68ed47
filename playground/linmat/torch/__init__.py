"""linmat inside PyTorch: operators with gradients that `torch.compile` keeps whole, and quantised modules.

Tensors stay where they are: those on the CPU use linmat's CPU kernels, and those on CUDA its CUDA kernels.
"""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError("linmat.torch needs PyTorch 2.8 or later: pip install torch", name="torch") from None

from typing import Any as _Any

from . import registration as _registration
from .embedding import QuantizedEmbedding
from .hadamard import (
    fwht,
    hadamard_transform,
    hadamard_transform_12N,
    hadamard_transform_20N,
    hadamard_transform_28N,
    hadamard_transform_40N,
    ifwht,
)
from .products import linear
from .quantized import QuantizedLinear
from .reports import report
from .swap import quantize

__all__ = [
    "QuantizedEmbedding",
    "QuantizedLinear",
    "fwht",
    "hadamard_transform",
    "hadamard_transform_12N",
    "hadamard_transform_20N",
    "hadamard_transform_28N",
    "hadamard_transform_40N",
    "ifwht",
    "linear",
    "quantize",
    "report",
]

_registration.register()


def __getattr__(name: str) -> _Any:
    """`LinmatConfig` needs transformers, so it is imported when it is asked for."""
    if name == "LinmatConfig":
        return _registration.pretrained().LinmatConfig
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
