"""Linear layers, matrix products and the Fast Walsh-Hadamard Transform, natively and in the browser."""

import importlib
from typing import TYPE_CHECKING, Any

from . import released, wiring
from .backends.cpu.threads import get_num_threads, set_num_threads
from .core import missing as _missing
from .core.errors import (
    ArgumentError,
    DeviceError,
    DeviceLostError,
    DTypeError,
    FormatError,
    LinmatError,
    OutOfMemoryError,
    ShapeError,
)
from .core.version import VERSION
from .engine.array import Array
from .engine.device import (
    Device,
    default_device,
    devices,
    empty_cache,
    init,
    memory_in_use,
    set_default_device,
    synchronize,
    synchronize_async,
)
from .engine.downloads import no_downloads
from .engine.gpu_tensors import cuda_stream
from .engine.profiling import profile
from .interop.dlpack import from_dlpack
from .ops.arranging import broadcast_to, expand_dims, flip, permute_dims, reshape, squeeze
from .ops.attention import attention, rope, rope_and_cache
from .ops.creation import array, asarray, empty, zeros
from .ops.elementwise import FUNCTIONS as _FUNCTIONS
from .ops.filling import arange, empty_like, eye, full, full_like, ones, ones_like, zeros_like
from .ops.fusion import fuse
from .ops.gather import take
from .ops.hadamard import fwht, hadamard, ifwht
from .ops.joining import concat, stack
from .ops.products import gemm, linear, matmul
from .ops.reductions import all, any, argmax, argmin, cumulative_sum, max, mean, min, std, sum, top_k, var
from .ops.rows import layer_norm, rms_norm, softmax

if TYPE_CHECKING:
    from . import bench as bench
    from . import display as display
    from . import torch as torch
    from .engine.capture import capture
    from .engine.saving import save_safetensors
    from .interop.magic import load_ipython_extension
    from .io.gguf import load_gguf
    from .io.layers import load
    from .io.safetensors import load_safetensors
    from .layers.dynamic import DynamicExecutor
    from .layers.embedding import Embedding
    from .layers.executor import Executor
    from .layers.linear import Linear
    from .layers.quantize import quantize
    from .layers.quantized import QuantizedLinear
    from .ops.custom import ShaderError, wgsl_kernel, wgsl_kernel_async
    from .ops.functions import *  # noqa: F403
    from .ops.tuner import tune, tune_async
    from .rounding.calibration import Calibration

__version__ = VERSION
wiring.connect()
released.keep_importable()

# Imported on first use, which keeps `import linmat` quick.
_SUBMODULES = ("bench", "display", "layers", "torch")
_MODULE_OF = {
    "Calibration": ".rounding.calibration",
    "DynamicExecutor": ".layers.dynamic",
    "Embedding": ".layers.embedding",
    "Executor": ".layers.executor",
    "Linear": ".layers.linear",
    "QuantizedLinear": ".layers.quantized",
    "ShaderError": ".ops.custom",
    "capture": ".engine.capture",
    "load": ".io.layers",
    "load_gguf": ".io.gguf",
    "load_ipython_extension": ".interop.magic",
    "load_safetensors": ".io.safetensors",
    "quantize": ".layers.quantize",
    "save_safetensors": ".engine.saving",
    "tune": ".ops.tuner",
    "tune_async": ".ops.tuner",
    "wgsl_kernel": ".ops.custom",
    "wgsl_kernel_async": ".ops.custom",
}

if not TYPE_CHECKING:  # A type checker would take any misspelt name for an attribute.

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return importlib.import_module(f".{name}", __name__)
        if name not in _MODULE_OF:
            raise _missing.of_module(name)
        value = globals()[name] = getattr(importlib.import_module(_MODULE_OF[name], __name__), name)
        return value

    def __dir__() -> list[str]:
        # Not torch: tools that look at every attribute would import PyTorch, or fail without it.
        return sorted({*globals(), *__all__, "bench", "display"})


__all__ = [
    "ArgumentError",
    "Array",
    "Calibration",
    "DTypeError",
    "Device",
    "DeviceError",
    "DeviceLostError",
    "DynamicExecutor",
    "Embedding",
    "Executor",
    "FormatError",
    "Linear",
    "LinmatError",
    "OutOfMemoryError",
    "QuantizedLinear",
    "ShaderError",
    "ShapeError",
    "all",
    "any",
    "arange",
    "argmax",
    "argmin",
    "array",
    "asarray",
    "attention",
    "broadcast_to",
    "capture",
    "concat",
    "cuda_stream",
    "cumulative_sum",
    "default_device",
    "devices",
    "empty",
    "empty_cache",
    "empty_like",
    "expand_dims",
    "eye",
    "flip",
    "from_dlpack",
    "full",
    "full_like",
    "fuse",
    "fwht",
    "gemm",
    "get_num_threads",
    "hadamard",
    "ifwht",
    "init",
    "layer_norm",
    "linear",
    "load",
    "load_gguf",
    "load_ipython_extension",
    "load_safetensors",
    "matmul",
    "max",
    "mean",
    "memory_in_use",
    "min",
    "no_downloads",
    "ones",
    "ones_like",
    "permute_dims",
    "profile",
    "quantize",
    "reshape",
    "rms_norm",
    "rope",
    "rope_and_cache",
    "save_safetensors",
    "set_default_device",
    "set_num_threads",
    "softmax",
    "squeeze",
    "stack",
    "std",
    "sum",
    "synchronize",
    "synchronize_async",
    "take",
    "top_k",
    "tune",
    "tune_async",
    "var",
    "wgsl_kernel",
    "wgsl_kernel_async",
    "zeros",
    "zeros_like",
]

# Each row of the table of scalar functions is public under its own name.
globals().update(_FUNCTIONS)
__all__ += _FUNCTIONS
