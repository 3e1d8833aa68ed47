"""`report`: what is quantised in a model, and what is left and why."""

from __future__ import annotations

import warnings
from collections.abc import Collection
from typing import NamedTuple

from torch import nn

from ..core.errors import ArgumentError
from . import kinds
from .embedding import QuantizedEmbedding
from .quantized import QuantizedLinear

EMBEDDING = "it is an embedding, or is tied to one; embedding_bits=8 packs it"
_LARGE_SHARE = 0.02
_NAMED = 4


class Report(NamedTuple):
    """What `report` returns. It prints as a summary."""

    quantized: list[str]
    """The names of the quantised modules."""
    left: dict[str, str]
    """For each float weight of two or more axes, by name, the reason."""
    bytes_before: int
    """Of all parameters, with the quantised ones in the dtype that they show."""
    bytes_after: int

    def __str__(self) -> str:
        head = f"{len(self.quantized)} modules quantised: {self.bytes_before:,} → {self.bytes_after:,} bytes"
        return "\n".join([head, *(f"left {name}: {reason}" for name, reason in self.left.items())])


def report(model: nn.Module) -> Report:
    """What `quantize` has replaced in `model`, what it has left and why, and the bytes before and after.

    >>> print(lm.torch.report(lm.torch.quantize(torch.nn.Sequential(torch.nn.Linear(64, 8, bias=False)))))
    1 modules quantised: 2,048 → 288 bytes
    """
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"report: model is a {type(model).__name__} but must be a torch.nn.Module.")
    before = after = sum(parameter.nbytes for parameter in model.parameters())
    for module in model.modules():
        if isinstance(module, QuantizedLinear):
            before += module.out_features * (module.in_features + (module.shift is not None)) * module._like.itemsize
            after += sum(buffer.nbytes for buffer in module.buffers())
    packed = [name for name, each in model.named_modules() if isinstance(each, QuantizedLinear | QuantizedEmbedding)]
    holders: dict[int, list[nn.Module]] = {}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            holders.setdefault(id(parameter), []).append(module)
    left = {name: _reason(name, holders[id(each)]) for name, each in model.named_parameters() if each.ndim > 1}
    return Report(packed, left, before, after)


def _reason(name: str, holders: list[nn.Module]) -> str:
    if kinds.is_adapter(name):
        return "it belongs to an adapter, which stays trainable"
    if name.endswith("bias"):
        return "it is a bias"
    if obstacle := next(filter(None, map(kinds.obstacle, holders)), None):
        return obstacle
    return EMBEDDING if any(isinstance(module, nn.Embedding) for module in holders) else "skip= leaves it"


def warn_of_large(model: nn.Module, skipped: Collection[nn.Module], keeps_embeddings: bool) -> None:
    """Weights that are left for one reason count together, since a deep model has no single large one."""
    found, sizes = report(model), dict(model.named_parameters())
    asked = {id(parameter) for module in skipped for parameter in module.parameters(recurse=False)}
    by_reason: dict[str, list[str]] = {}
    for name, reason in found.left.items():
        if id(sizes[name]) not in asked and not (keeps_embeddings and reason == EMBEDDING):
            by_reason.setdefault(reason, []).append(name)
    for reason, names in by_reason.items():
        share = sum(sizes[name].nbytes for name in names) / max(found.bytes_before, 1)
        if share >= _LARGE_SHARE:
            names.sort(key=lambda name: -sizes[name].nbytes)
            more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
            warnings.warn(
                f"quantize: {share:.0%} of the model's bytes stay as floats in {', '.join(names[:_NAMED])}{more}: "
                f"{reason}. linmat.torch.report(model) lists all that is left, and skip= silences this.",
                stacklevel=3,
            )
