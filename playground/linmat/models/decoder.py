"""The decoder of the Llama family: token ids in, a score for each possible next token out.

A token becomes a row of `x`. Each block adds two things to that row: what attention gathers from the earlier tokens,
and what a small network makes of the row alone. Activations are float32, whatever the weights are.

A layer that is given a `norm`, a `gate` or a `residual` applies it within its own kernel, where a GPU would otherwise
spend more time in starting kernels than in running them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..core.dtypes import NDArray
from ..engine.array import Array
from ..engine.device import Device
from ..layers.embedding import Embedding
from ..ops.attention import attention, rope_and_cache
from ..ops.creation import empty, zeros
from .config import Config
from .parts import Norm, Projection


class Batch:
    """Consecutive tokens on their way through the blocks. All blocks use the same few arrays for their work."""

    def __init__(self, config: Config, positions: Array, length: Array | int) -> None:
        self.config = config
        self.positions = positions
        self.length = length
        """How many rows of a cache count, once these tokens are in it."""
        self.frequencies: NDArray = np.array(config.frequencies)
        tokens, device = len(positions), positions.device
        self.qkv = empty((tokens, config.heads + 2 * config.kv_heads, config.head_width), "float32", device)
        self.gathered = empty((tokens, config.heads, config.head_width), "float32", device)
        self.midway = empty((tokens, config.width), "float32", device)
        """The rows between a block's two halves. Writing a product over its own residual would cost a copy."""
        self.gate_up = empty((tokens, 2 * config.mlp_width), "float32", device)


class Block(NamedTuple):
    attention_norm: Norm
    qkv: Projection
    """Gives the queries, the keys and the values side by side."""
    output: Projection
    mlp_norm: Norm
    gate_up: Projection
    down: Projection
    query_norm: Norm | None = None
    key_norm: Norm | None = None

    def __call__(self, x: Array, cache: Array, batch: Batch) -> None:
        """Updates `x`, which is [tokens, width], and adds the tokens' keys and values to `cache`."""
        self.attend(x, cache, batch, out=batch.midway)
        self.feed_forward(batch.midway, batch, out=x)

    def attend(self, x: Array, cache: Array, batch: Batch, out: Array) -> None:
        config, qkv, tokens = batch.config, batch.qkv, len(x)
        self.qkv(x, norm=self.attention_norm.on(x.device), eps=config.eps, out=qkv.reshape(tokens, -1))
        if self.query_norm and self.key_norm:
            queries, keys = qkv[:, : config.heads], qkv[:, config.heads : config.heads + config.kv_heads]
            self.query_norm(queries, out=queries)
            self.key_norm(keys, out=keys)
        # Attention wants the heads first. A transpose is only a view.
        queries = rope_and_cache(
            qkv.transpose(1, 0, 2),
            batch.positions,
            cache,
            frequencies=batch.frequencies,
            interleaved=config.interleaved,
        )
        attention(queries, cache[0], cache[1], causal=True, length=batch.length, out=batch.gathered.transpose(1, 0, 2))
        self.output(batch.gathered.reshape(tokens, -1), residual=x, out=out)

    def feed_forward(self, x: Array, batch: Batch, out: Array) -> None:
        both, half = batch.gate_up, batch.config.mlp_width
        self.gate_up(x, norm=self.mlp_norm.on(x.device), eps=batch.config.eps, out=both)
        self.down(both[:, half:], gate=both[:, :half], gate_activation="silu", residual=x, out=out)


class Decoder(NamedTuple):
    config: Config
    embedding: Embedding
    blocks: Sequence[Block]
    norm: Norm
    head: Projection | None
    """None if the embedding serves as the head."""

    @property
    def device(self) -> Device:
        return self.embedding.device

    def read(self, ids: Array, positions: Array, length: Array | int, caches: Sequence[Array]) -> Array:
        """The rows of these tokens after the last block. `caches` must hold all the tokens before them."""
        batch = Batch(self.config, positions, length)
        x: Array = self.embedding(ids, out_dtype="float32")
        for block, cache in zip(self.blocks, caches, strict=True):
            block(x, cache, batch)
        return x

    def logits(self, x: Array, out: Array | None = None) -> Array:
        """[tokens, vocabulary], from the rows that `read` gave."""
        head = self.embedding.as_linear if self.head is None else self.head
        scores: Array = head(x, norm=self.norm.on(x.device), eps=self.config.eps, out=out)
        return scores

    def __repr__(self) -> str:
        return f"Decoder({self.config})"


def new_cache(config: Config, capacity: int, device: Device) -> Array:
    """Room for one block's keys and values of `capacity` tokens."""
    return zeros((2, config.kv_heads, capacity, config.head_width), "float32", device)
