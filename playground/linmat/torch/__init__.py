"""linmat inside PyTorch: operators with gradients that `torch.compile` keeps whole, and quantised modules.

Tensors stay where they are: those on the CPU use linmat's CPU kernels, and those on CUDA its CUDA kernels.
"""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError("linmat.torch needs PyTorch 2.8 or later: pip install torch", name="torch") from None

from .embedding import QuantizedEmbedding
from .hadamard import fwht, hadamard_transform, ifwht
from .products import linear
from .quantized import QuantizedLinear
from .swap import quantize

__all__ = ["QuantizedEmbedding", "QuantizedLinear", "fwht", "hadamard_transform", "ifwht", "linear", "quantize"]
