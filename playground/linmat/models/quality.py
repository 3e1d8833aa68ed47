"""How far a packed model's predictions are from those of its float original."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..core.errors import ArgumentError
from ..engine.array import Array
from ..ops.elementwise import FUNCTIONS
from ..ops.fusion import fuse
from .model import Model
from .packing import chunks_of

exp, log = FUNCTIONS["exp"], FUNCTIONS["log"]
_CHUNKS = 8


@fuse
def _log_softmax(x: Any) -> Any:
    shifted = x - x.max(-1, keepdims=True)
    return shifted - log(exp(shifted).sum(-1, keepdims=True))


@fuse
def _divergences(p: Any, q: Any) -> Any:
    return (exp(p) * (p - q)).sum(-1)


def _by_position(reference: Model, model: Model, text: str) -> Iterator[Array]:
    if reference.config.vocabulary != model.config.vocabulary or reference.device is not model.device:
        raise ArgumentError(f"divergence compares models of one vocabulary on one device, not {reference} and {model}.")
    chunks = chunks_of(reference.tokenizer, [text], min(reference.config.context, model.config.context))
    if not chunks:
        raise ArgumentError("divergence: the text is empty.")
    for ids in chunks[:_CHUNKS]:
        yield _divergences(*(_log_softmax(each.logits(ids)[len(ids) // 2 :]) for each in (reference, model)))


def divergence(reference: Model, model: Model, text: str) -> float:
    """The mean KL divergence, in nats, of the next-token probabilities of `model` from those of `reference`.

    The text is cut into chunks of 512 tokens. The second halves of the first eight count, as in llama-perplexity.
    """
    values = [value for chunk in _by_position(reference, model, text) for value in chunk.tolist()]
    return float(sum(values) / len(values))


async def divergence_async(reference: Model, model: Model, text: str) -> float:
    """`divergence`, also in browsers that cannot block."""
    values = [value for chunk in _by_position(reference, model, text) for value in await chunk.numpy_async()]
    return float(sum(values) / len(values))
