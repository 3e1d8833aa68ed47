"""Which layers deserve more bits: how far the model's output moves for a given relative error in each."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..core.errors import ArgumentError
from ..rounding import hessian
from .batches import Batch, leaves
from .blocks import forwards

_ROWS = 2000
"""Batches are probed until some layer has seen this many rows. Layers differ tenfold, so a rough figure will do."""

_MOST_BATCHES = 16
_PROBE_ELEMENTS = 1 << 20


class _Energies:
    """Sums of squares for one layer: of each input channel, and of the gradient at each output."""

    def __init__(self, linear: nn.Linear) -> None:
        self.inputs = torch.zeros(linear.in_features, dtype=torch.float64)
        self.gradients = torch.zeros(linear.out_features, dtype=torch.float64)
        self.rows = 0

    def add(self, batch: Batch, inputs: Tensor, gradient: Tensor) -> None:
        rows = batch.first_and_later(gradient)[1]
        self.inputs += inputs
        self.gradients += rows.square().sum(0).cpu()
        self.rows += len(rows)

    def cost(self, weight: Tensor) -> float:
        """The output's mean squared change if the balanced, rotated weight had errors as large as itself."""
        if not self.rows or not self.inputs.any():
            return 0.0
        values = weight.detach().float().cpu()
        variances = self.inputs / self.rows
        columns = torch.from_numpy(hessian.column_variances([values.numpy()]))
        balance = (variances.clamp(min=float(variances.mean()) / 100) / columns).sqrt()
        row_variances = (values.square() @ balance.float()).double() / len(balance)
        return float(self.gradients @ row_variances * (variances / balance).sum())


def costs(
    model: nn.Module, linears: Sequence[nn.Linear], blocks: Sequence[nn.Module], batches: Sequence[Batch], seed: int
) -> dict[nn.Linear, float]:
    """Each layer's cost, from the gradients of a random probe of the output. Zeros if the model has no gradients."""
    with torch.inference_mode(False):
        energies = {linear: _Energies(linear) for linear in linears}
        anchor = torch.zeros((), requires_grad=True)
    generator = torch.Generator().manual_seed(seed % 2**63)
    try:
        for index in np.random.default_rng(seed).permutation(len(batches))[:_MOST_BATCHES]:
            _probe(model, energies, blocks, batches[index], anchor, generator)
            if max(each.rows for each in energies.values()) >= _ROWS:
                break
    except (RuntimeError, ArgumentError) as error:
        warnings.warn(
            f"quantize: all layers get the same bits, since the model's gradients could not be taken: {error} "
            "Pass extra_bits=0 to ask for that.",
            stacklevel=2,
        )
        return dict.fromkeys(linears, 0.0)
    return {linear: each.cost(linear.weight) for linear, each in energies.items()}


def _probe(
    model: nn.Module,
    energies: dict[nn.Linear, _Energies],
    blocks: Sequence[nn.Module],
    batch: Batch,
    anchor: Tensor,
    generator: Any,
) -> None:
    def hook(linear: nn.Linear, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return output
        # First tokens are left out: they are huge, but alike, so error feedback all but cancels their errors.
        inputs = batch.first_and_later(args[0] if args else kwargs["input"])[1].square().sum(0).cpu()
        # The weights are frozen, so this is what makes autograd pass through every layer.
        output = output + anchor
        output.register_hook(partial(energies[linear].add, batch, inputs))
        return output

    # With checkpoints, the activations of only one block are held at a time.
    recomputed = {block: partial(_checkpointed, block.forward, anchor) for block in blocks}
    with torch.inference_mode(False), torch.enable_grad(), forwards(recomputed), ExitStack() as stack:
        for linear in energies:
            stack.enter_context(linear.register_forward_hook(hook, with_kwargs=True))
        output = _outside_inference(batch).through(model)
        logits: Any = getattr(output, "logits", None)
        found: list[Any] = [
            leaf for leaf in (logits, *leaves(output)) if isinstance(leaf, Tensor) and leaf.requires_grad
        ]
        if not found:
            raise RuntimeError("its output holds no tensor that depends smoothly on the layers.")
        if found[0] is logits and found[0].shape[-1] > 1:
            probe = _softmax_probe(found[0].detach(), generator)
        else:
            probe = torch.randn(found[0].shape, generator=generator).to(found[0])
        if (mask := batch.mask(probe)) is not None:
            probe *= mask.unsqueeze(2)
        found[0].backward(probe)


def _checkpointed(forward: Any, anchor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The reentrant kind, since the other leaves small nodes among the activations, which fragments the heap."""

    def flat(_: Tensor, *values: Any) -> Any:
        return forward(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    return checkpoint(flat, anchor, *args, *kwargs.values(), use_reentrant=True)


def _outside_inference(batch: Batch) -> Batch:
    """Autograd cannot save tensors that were made in inference mode."""

    def plain(value: Any) -> Any:
        return value.detach().clone() if isinstance(value, Tensor) else value

    return Batch(
        batch.number, tuple(map(plain, batch.args)), {key: plain(value) for key, value in batch.kwargs.items()}
    )


def _softmax_probe(logits: Tensor, generator: Any) -> Tensor:
    """Random vectors whose covariance is the softmax's Fisher matrix, so that the costs estimate KL divergence.

    They take the place of the logits, which can be the largest tensor of all.
    """
    rows = logits.reshape(-1, logits.shape[-1])
    for part in rows.split(max(_PROBE_ELEMENTS // rows.shape[1], 1)):
        probabilities = part.float().softmax(1)
        noise = torch.randn(part.shape, generator=generator).to(part.device) * probabilities.sqrt()
        part.copy_(noise - probabilities * noise.sum(1, keepdim=True))
    return rows.view(logits.shape)
