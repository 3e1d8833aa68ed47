"""From a checkpoint to a decoder, one block at a time, so that only one block is ever held in two forms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core.errors import ArgumentError
from ..engine.array import Array
from ..engine.device import Device
from ..layers.embedding import Embedding
from ..layers.quantize import quantize
from ..ops.creation import asarray
from ..ops.elementwise import FUNCTIONS
from ..ops.rows import rms_norm
from ..rounding import floats
from ..rounding.calibration import Calibration
from . import parts
from .checkpoints import Checkpoint
from .decoder import Batch, Block, Decoder, new_cache
from .parts import Norm, Projection
from .tokenizer import Tokenizer

TABLE_BITS = 8
"""Of the embedding and the head, whose errors reach the scores with nothing to average them."""

_CHUNK, _CHUNKS = 512, 32


def chunks_of(tokenizer: Tokenizer, texts: Sequence[str], context: int) -> list[list[int]]:
    """The texts' ids in runs that the model can read, each with the first token that it may expect."""
    frame = tokenizer.encode("")[:1]
    length = max(min(_CHUNK, context) - len(frame), 1)
    encoded = (tokenizer.encode(text, add_special_tokens=False) for text in texts)
    return [frame + ids[start : start + length] for ids in encoded for start in range(0, len(ids), length)]


class _Samples:
    """The calibration text's rows, as the float model has them at the entrance of the next block."""

    def __init__(self, source: Checkpoint, texts: Sequence[str], embedding: Embedding) -> None:
        self._source, self._device = source, floats.working_device(embedding.device)
        chunks = chunks_of(source.text.tokenizer, texts, source.config.context)
        if not chunks:
            raise ArgumentError("load: calibration is empty. Give some text, or None to do without.")
        count = min(len(chunks), _CHUNKS)
        spread = [chunks[index * len(chunks) // count] for index in range(count)]
        table = source.weight("embedding")
        self._rows: list[Array] = [table[ids].astype("float32").to(self._device) for ids in spread]

    def through(self, index: int, norms: dict[str, Any]) -> dict[str, Calibration]:
        """Passes the rows through a block, and returns what each of its layers saw."""
        config, device = self._source.config, self._device
        seen = {name: Calibration(shapes[0][1], device=device) for name, shapes in config.layer_shapes().items()}

        def watched(name: str) -> Projection:
            layer = parts.joined(self._source.layers(name, index, device))

            def run(x: Any, *, norm: Any = None, gate: Any = None, out: Any, residual: Any = None, **_: Any) -> Any:
                x = x if gate is None else x * FUNCTIONS["silu"](gate)
                x = x if norm is None else rms_norm(x, norm, config.eps)
                seen[name].add(x)
                return layer(x, residual=residual, out=out)

            return run

        held: dict[str, Any] = {name: watched(name) for name in seen}
        block = Block(**norms, **held)
        for x in self._rows:
            positions = asarray(np.arange(len(x), dtype=np.int32), "int32", device)
            block(x, new_cache(config, len(x), device), Batch(config, positions, len(x)))
        return seen


def decoder_of(
    source: Checkpoint, bits: int | None, texts: Sequence[str] | None, device: Device, advance: Callable[[], object]
) -> Decoder:
    """With the file's own weights, or with `bits` by the recipe of `quantize`. `advance` is called after each block."""
    config = source.config

    def projection(name: str, index: int | None, bits: int | None, seen: Calibration | None = None) -> Projection:
        if bits is None:
            return parts.joined(source.layers(name, index, device))
        weight, bias = source.weight(name, index), source.bias(name, index)
        return quantize(weight, bias, bits=bits, calibration=seen, device=device, progress=False)

    if bits is None:
        embedding = Embedding.from_linear(source.layers("embedding", None, device)[0])
    else:
        embedding = Embedding.from_weights(source.weight("embedding"), bits=TABLE_BITS, device=device)
    samples = None if texts is None else _Samples(source, texts, embedding)
    blocks = []
    for index in range(config.blocks):
        held: dict[str, Any] = {name: Norm(source.vector(name, index), config.eps) for name in config.norm_widths()}
        seen = {} if samples is None else samples.through(index, held)
        held |= {name: projection(name, index, bits, seen.pop(name, None)) for name in config.layer_shapes()}
        blocks.append(Block(**held))
        advance()
    head = None if config.tied else projection("head", None, bits and TABLE_BITS)
    return Decoder(config, embedding, blocks, Norm(source.vector("norm"), config.eps), head)
