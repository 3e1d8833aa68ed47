"""Which modules compute a plain product with their weight, and why the others must be left."""

from __future__ import annotations

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

_AFFINE = {"t", "transpose", "permute", "view", "_unsafe_view", "expand", "detach", "_to_copy"}
_AFFINE |= {"mm", "addmm", "bmm", "matmul", "linear", "add", "add_", "numpy_T", "to"}
_EXPERT_MATRICES = ("gate_up_proj", "up_proj", "down_proj")


def is_conv1d(module: nn.Module) -> bool:
    """transformers' linear layer with an [in, out] weight."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def expert_matrices(module: nn.Module) -> list[str]:
    """The names of the stacked weights, if `module` follows transformers' interface for fused experts."""
    if not hasattr(module, "is_transposed") or not hasattr(getattr(module, "config", None), "_experts_implementation"):
        return []
    return [name for name in _EXPERT_MATRICES if module._parameters.get(name) is not None]


def placement_hook(module: nn.Module) -> Any:
    """accelerate's hook that moves a module's inputs and weights, if it has that and no other."""
    hook = vars(module).get("_hf_hook")
    return hook if type(hook).__name__ == "AlignDevicesHook" else None


def obstacle(module: nn.Module) -> str | None:
    """Why `module` cannot be replaced, or None if it can."""
    if not (isinstance(module, nn.Linear | nn.Embedding) or is_conv1d(module) or expert_matrices(module)):
        return f"a {type(module).__name__} is no linear layer"
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    if expert_matrices(module):
        is_offloaded = getattr(placement_hook(module), "offload", False)
        return "its experts are offloaded" if is_offloaded else None
    if any(hooks) or ("forward" in vars(module) and not _has_own_forward(module)):
        return "it has hooks or a replaced forward, which may compute something else"
    if isinstance(module, nn.Embedding):
        is_plain = type(module) is nn.Embedding and module.max_norm is None
        return None if is_plain else "it is an embedding that may do more than look up rows"
    if type(module) is nn.modules.linear.NonDynamicallyQuantizableLinear:
        return "nn.MultiheadAttention reads its weight and never calls it"
    if type(module) is nn.Linear or is_conv1d(module) or _is_affine(module):
        return None
    return f"a {type(module).__name__} computes something other than x @ weight.T + bias"


def _has_own_forward(module: nn.Module) -> bool:
    """accelerate wraps `forward`, and when it removes its hook, leaves the bound method on the instance."""
    forward = module._old_forward if placement_hook(module) else module.forward
    return getattr(forward, "__func__", None) is type(module).forward


class _Operations(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


def _is_affine(module: nn.Module) -> bool:
    """Runs a subclass on a small weight. Its operations are watched too, since a clamp need not show in the values."""
    extras = module._parameters.keys() - {"weight", "bias"} or module._buffers or module._modules
    if extras or len(inspect.signature(type(module).forward).parameters) != 2:
        return False
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(shape, generator=generator, device="cpu") for shape in ((2, 4, 5), (3, 5), (3,)))
    bias = None if module.bias is None else bias
    probe = copy.copy(module)
    vars(probe).update(_parameters={"weight": weight, "bias": bias}, in_features=5, out_features=3)
    for probe.training in (False, True):
        try:
            with _Operations() as seen:
                found = type(module).forward(probe, x)
        except Exception:  # Whatever it needs beyond an input, a quantised layer would not have it.
            return False
        expected = nn.functional.linear(x, weight, bias)
        is_alike = isinstance(found, Tensor) and (found.shape, found.dtype) == (expected.shape, expected.dtype)
        if not (is_alike and seen.names <= _AFFINE and torch.allclose(found, expected, atol=1e-4)):
            return False
    return True


def is_adapter(name: str) -> bool:
    """Whether a module or parameter of this name is part of one of PEFT's LoRA adapters."""
    return any(part in ("lora_A", "lora_B") for part in name.split("."))
