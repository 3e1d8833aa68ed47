"""Plain `nn.Linear`s that stand for other kinds of layer while they are rounded, and putting the results in place."""

from __future__ import annotations

import copy
from typing import Any

from torch import Tensor, nn

from . import kinds
from .quantized import QuantizedLinear


class Experts(nn.ModuleList):  # type: ignore[misc]
    """In the place of a stack of matrices. An index gives one expert's weight, whose products use its codes."""

    def __getitem__(self, index: Any) -> Tensor:
        layer = super().__getitem__(int(index))
        return layer._weight(layer.activation_bits)


def _plain(weight: Tensor, bias: Tensor | None, training: bool) -> nn.Linear:
    linear = nn.Linear(1, 1, bias=False, device="meta")
    linear.out_features, linear.in_features = weight.shape
    linear.weight = nn.Parameter(weight.detach(), requires_grad=False)
    linear.bias = None if bias is None else nn.Parameter(bias.detach(), requires_grad=False)
    return linear.train(training)


def for_layer(module: nn.Module) -> nn.Module:
    """The module itself, unless its weight is transposed or offloaded."""
    weight, bias, hook = module.weight, getattr(module, "bias", None), kinds.placement_hook(module)
    is_offloaded = hook is not None and hook.offload
    if is_offloaded:
        weight, bias = hook.weights_map["weight"], None if bias is None else hook.weights_map["bias"]
    if kinds.is_conv1d(module):
        return _plain(weight.T, bias, module.training)
    return _plain(weight, bias, module.training) if is_offloaded else module


def for_experts(module: nn.Module, name: str) -> list[nn.Linear]:
    stack = getattr(module, name).detach()
    return [_plain(weight.T if module.is_transposed else weight, None, module.training) for weight in stack]


def put(model: nn.Module, name: str, module: nn.Module) -> None:
    parent, _, child = name.rpartition(".")
    setattr(model.get_submodule(parent), child, module)


def inherit(new: nn.Module, old: nn.Module) -> nn.Module:
    """Gives `new` what parents and accelerate expect of `old`. Packed weights stay on the device that runs them."""
    if kinds.is_conv1d(old):
        new._is_transposed, new.nf, new.nx = True, old.nf, old.nx
    # Otherwise transformers would draw the weights again in init_weights.
    new._is_hf_initialized = True
    if hook := kinds.placement_hook(old):
        from accelerate.hooks import AlignDevicesHook, add_hook_to_module

        add_hook_to_module(new, AlignDevicesHook(hook.execution_device, io_same_device=hook.io_same_device))
    return new.train(old.training)


def put_experts(module: nn.Module, name: str, layers: list[QuantizedLinear]) -> None:
    for layer in layers:
        layer._is_transposed = module.is_transposed
    delattr(module, name)
    setattr(module, name, Experts(layers).train(module.training))
    # The other implementations take the whole stack at once. With its own config, the module is never switched back.
    module.config = copy.copy(module.config)
    module.config._experts_implementation_internal = "eager"
    module._is_hf_initialized = True
