"""Calibration batches: what a model is called with, and which rows of a layer's input count."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core.errors import ArgumentError, LinmatError

_PIECE_TOKENS = 512

_FIRST_TOKEN_SHARE = 1 / 8
"""Later tokens attend to the first one, so its errors reach them all. It counts for this share of its sequence."""


class Batch(NamedTuple):
    number: int
    """Its place among the batches that the user gave."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def through(self, model: nn.Module) -> Any:
        try:
            return model(*self.args, **self.kwargs)
        except (LinmatError, MemoryError):
            raise
        except Exception as error:
            raise ArgumentError(
                f"quantize: the model fails on calibration batch {self.number} with {type(error).__name__}: {error}\n"
                "A batch is what the model is called with: a tensor, a tuple of arguments or a dictionary of them."
            ) from error

    def mask(self, x: Tensor) -> Tensor | None:
        """Which tokens of `x` [sequences, tokens, width] are no padding, if the batch says so."""
        mask = self.kwargs.get("attention_mask")
        fits = isinstance(mask, Tensor) and x.ndim == 3 and mask.shape == x.shape[:2]
        return mask.to(x.device) != 0 if fits and mask is not None else None

    def first_and_later(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The rows of `x` without padding: the first of each sequence, if it has sequences, and all the others."""
        x = x.detach().to(torch.promote_types(x.dtype, torch.float32))
        if x.ndim != 3 or x.shape[1] < 2:
            rows = x.reshape(-1, x.shape[-1])
            return rows[:0], rows
        mask = self.mask(x)
        if mask is None:
            return x[:, 0], x[:, 1:].flatten(0, 1)
        is_first = mask & (mask.cumsum(1) == 1)
        return x[is_first], x[mask & ~is_first]

    def samples(self, x: Tensor) -> Tensor:
        """The rows of a layer's input as they are to enter its calibration."""
        first, later = self.first_and_later(x)
        if not len(first) or not len(later):
            return torch.cat([first, later])
        wanted = later.norm(dim=1).median() * (_FIRST_TOKEN_SHARE * len(later) / len(first)) ** 0.5
        factors = (wanted / first.norm(dim=1, keepdim=True)).nan_to_num(1, 1).clamp(min=1)
        return torch.cat([first * factors, later])


def read(calibration: Any, model: nn.Module) -> list[Batch]:
    """A tensor or a dictionary is one batch, and any other iterable holds batches."""
    if isinstance(calibration, Tensor | Mapping):
        calibration = [calibration]
    if isinstance(calibration, str | bytes) or not isinstance(calibration, Iterable):
        raise ArgumentError(
            f"quantize: calibration is a {type(calibration).__name__} but must be an iterable of batches that the "
            "model can be called with. Tokenise a text first."
        )
    batches = []
    for number, given in enumerate(calibration):
        if isinstance(given, Mapping):
            batch = Batch(number, (), dict(given))
        else:
            batch = Batch(number, tuple(given) if isinstance(given, tuple | list) else (given,), {})
        tensors = [value for value in leaves((batch.args, batch.kwargs)) if isinstance(value, Tensor)]
        if any(tensor.isnan().any() for tensor in tensors):
            raise ArgumentError(f"quantize: calibration batch {number} holds NaN, and must be finite.")
        if not tensors or any(tensor.numel() for tensor in tensors):
            batches += _pieces(batch) if hasattr(model, "main_input_name") else [batch]
    if not batches:
        raise ArgumentError(
            'quantize: calibration has no rows. Give some batches, or pass recipe="best" to do without. '
            "A generator can be read only once."
        )
    return batches


def _pieces(batch: Batch) -> list[Batch]:
    """A transformers model's sequences, a few at a time, since the logits of many would dwarf its weights."""
    values = [*batch.args, *batch.kwargs.values()]
    is_tokens = all(isinstance(value, Tensor) and value.ndim == 2 and not value.is_floating_point() for value in values)
    if not is_tokens or len({len(value) for value in values}) != 1:
        return [batch]
    step = max(_PIECE_TOKENS // max(values[0].shape[1], 1), 1)
    return [
        Batch(
            batch.number,
            tuple(value[start : start + step] for value in batch.args),
            {name: value[start : start + step] for name, value in batch.kwargs.items()},
        )
        for start in range(0, len(values[0]), step)
    ]


def leaves(value: Any) -> Iterator[Any]:
    """All that is held in nested tuples, lists and mappings."""
    if isinstance(value, Mapping | tuple | list):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(inner)
    else:
        yield value


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout, no running statistics, no gradients and no cache of keys. Afterwards the model is as it was."""
    modes = {module: module.training for module in model.modules()}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    configs = [getattr(module, "config", None) for module in modes]
    caching = [config for config in configs if getattr(config, "use_cache", None) is True]
    fused = torch.backends.mha.get_fastpath_enabled()
    try:
        model.eval()
        for parameter in trained:
            parameter.requires_grad_(False)
        for config in caching:
            setattr(config, "use_cache", False)  # noqa: B010  It is of no known type.
        # PyTorch's fused encoder would go around the layers whose inputs are wanted.
        torch.backends.mha.set_fastpath_enabled(False)
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)
        for config in caching:
            setattr(config, "use_cache", True)  # noqa: B010
        with torch.inference_mode(any(parameter.is_inference() for parameter in trained)):
            for parameter in trained:
                parameter.requires_grad_(True)
        for module, mode in modes.items():
            module.training = mode
