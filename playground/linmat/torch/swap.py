"""`quantize`: swaps a model's `nn.Linear`s for quantised layers."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from ..core.errors import ArgumentError, DeviceError, LinmatError
from ..core.progress import bar
from ..layers import quantized as layers
from .quantized import QuantizedLinear


def quantize(
    model: nn.Module,
    *,
    bits: int = 4,
    group_size: int | None = 64,
    activation_bits: int | None = None,
    rotate: bool | int = False,
    seed: int = 0,
    skip: str | Iterable[str] = (),
    progress: bool = False,
) -> nn.Module:
    """Replaces each `nn.Linear` in `model` with a `QuantizedLinear`, and returns the model. On an error, none is.

    The options are those of `linmat.QuantizedLinear.from_weights`. `skip` holds names or glob patterns of modules to
    leave, with all that is in them. Also left are subclasses of `nn.Linear`, layers with hooks, and layers whose weight
    is tied to another kind of module. If `model` is itself an `nn.Linear`, the result is its replacement.

    >>> model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    >>> [type(module).__name__ for module in lm.torch.quantize(model, bits=8, skip="2")]
    ['QuantizedLinear', 'ReLU', 'Linear']
    """
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"quantize: model is a {type(model).__name__} but must be a torch.nn.Module.")
    settings: dict[str, Any] = dict(
        bits=bits, group_size=group_size, activation_bits=activation_bits, rotate=rotate, seed=seed
    )
    places = _places(model, [skip] if isinstance(skip, str) else list(skip))
    made = {}
    with bar(len(places), "Quantising", show=progress, unit="layer") as shown:
        for old, names in places.items():
            made[old] = _replacement(old, names[0], settings)
            shown.update()
    if model in made:
        return made[model]
    for old, names in places.items():
        for name in names:
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, made[old])
    _turn_off_fused_encoders(model)
    return model


def _places(model: nn.Module, skip: list[str]) -> dict[nn.Module, list[str]]:
    """The layers to replace, each with all the names under which the model holds it."""
    named = list(model.named_modules(remove_duplicate=False))
    left: set[nn.Module] = set()
    for pattern in skip:
        matches = [module for name, module in named if isinstance(pattern, str) and fnmatchcase(name, pattern)]
        if not matches:
            raise ArgumentError(f"quantize: skip has {pattern!r}, which matches no name of model.named_modules().")
        left.update(inner for module in matches for inner in module.modules())
    # A tied weight would stay in memory beside its codes, and no longer be the same matrix.
    tied = {id(held) for _, module in named if not _is_plain(module) for held in module.parameters(recurse=False)}
    places: dict[nn.Module, list[str]] = {}
    for name, module in named:
        if _is_plain(module) and module not in left and id(module.weight) not in tied:
            places.setdefault(module, []).append(name)
    return places


def _is_plain(module: nn.Module) -> bool:
    """Whether its call is known to be `F.linear` and nothing else. `MultiheadAttention.out_proj` is a subclass."""
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    return type(module) is nn.Linear and not any(hooks) and "forward" not in vars(module)


def _replacement(old: nn.Module, name: str, settings: dict[str, Any]) -> QuantizedLinear:
    weight = old.weight
    try:
        if not (weight.is_cpu or weight.is_cuda):
            raise DeviceError(f"its weight is on {weight.device}, and must be on the CPU or CUDA.")
        bias = None if old.bias is None else old.bias.detach().cpu()
        layer = layers.QuantizedLinear.from_weights(weight.detach().cpu(), bias, **settings, device="cpu")
    except LinmatError as error:
        raise type(error)(f"quantize: layer {name!r}: {error} To leave it, pass skip=[{name!r}].") from None
    new = QuantizedLinear(layer, device=weight.device, dtype=weight.dtype)
    new.train(old.training)
    return new


def _turn_off_fused_encoders(model: nn.Module) -> None:
    """In inference, PyTorch's encoders would read their layers' `weight` for a kernel of their own."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer) and any(
            isinstance(inner, QuantizedLinear) for inner in module.modules()
        ):
            is_stack = isinstance(module, nn.TransformerEncoder)
            setattr(module, "use_nested_tensor" if is_stack else "activation_relu_or_gelu", False)
