"""`Model`: a decoder with its tokenizer, as `load` gives it."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

from ..core import options
from ..core.errors import ArgumentError
from ..engine.array import Array
from ..engine.device import Device
from ..layers.quantized import QuantizedLinear
from ..ops.creation import asarray, empty
from . import parts, saved, templates
from .config import Config
from .decoder import Decoder, new_cache
from .sampling import Sampling
from .session import BATCH, Session
from .stream import Stream
from .text import Text
from .tokenizer import Tokenizer, integers

_QUICKLY_ENCODED = 1 << 20


class Model:
    """A language model on one device. `lm.models.load` makes one."""

    tokenizer: Tokenizer
    decoder: Decoder

    def __init__(self, decoder: Decoder, text: Text) -> None:
        self.decoder, self.tokenizer, self._text = decoder, text.tokenizer, text
        self._held: Session | None = None
        self._lock = threading.RLock()

    @property
    def config(self) -> Config:
        return self.decoder.config

    @property
    def device(self) -> Device:
        return self.decoder.device

    @property
    def bits(self) -> int | None:
        """Of the first block's queries, which a GGUF file's other matrices may exceed. None for floats."""
        first = parts.matrices(self.decoder.blocks[0].qkv)[0]
        return first.bits if isinstance(first, QuantizedLinear) else None

    @property
    def nbytes(self) -> int:
        """What the weights take on the device."""
        decoder = self.decoder
        held = [decoder.norm, decoder.head, *(part for block in decoder.blocks for part in block)]
        return decoder.embedding.nbytes + sum(parts.nbytes(part) for part in held if part is not None)

    def logits(self, ids: Any) -> Array:
        """The float32 scores of each next token, [tokens, vocabulary], after each of these token ids."""
        ids = self._checked("logits", ids)
        config, device = self.config, self.device
        scores = empty((len(ids), config.vocabulary), "float32", device)
        caches = [new_cache(config, len(ids), device) for _ in range(config.blocks)]
        numbers = asarray(np.array([ids, range(len(ids))], np.int32), "int32", device)
        for start in range(0, len(ids), BATCH):
            stop = min(start + BATCH, len(ids))
            rows = self.decoder.read(numbers[0, start:stop], numbers[1, start:stop], stop, caches)
            self.decoder.logits(rows, out=scores[start:stop])
        return scores

    def generate(
        self,
        prompt: str | Sequence[int],
        *,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop_ids: Iterable[int] | None = None,
    ) -> Stream:
        """What follows `prompt`, which is text or token ids, in pieces as they come: for `for` and `async for`.

        At `temperature` 0 the likeliest token always wins. Above it, one is drawn from the `top_k` likeliest, cut to
        the fewest that hold `top_p` of their probability. `stop_ids` replaces the model's own ends of text.
        """
        what, config = "generate", self.config
        ids = self._checked(what, self._encoded(what, prompt, True) if isinstance(prompt, str) else prompt)
        limits = {
            "length": options.integer(what, "max_new_tokens", max_new_tokens, minimum=0),
            "context": config.context + 1 - len(ids),
        }
        sampling = Sampling.checked(what, temperature, top_k, top_p, config.vocabulary)
        seed = None if seed is None else options.integer(what, "seed", seed, minimum=0)
        stops = frozenset(self._text.stop_ids if stop_ids is None else integers(stop_ids, "generate: stop_ids"))
        return Stream(self._session, self.device, self.tokenizer, ids, limits, stops, sampling, seed)

    def chat(
        self, messages: Sequence[Mapping[str, Any]], *, variables: Mapping[str, Any] | None = None, **options: Any
    ) -> Stream:
        """The answer to `messages`, a list of {"role", "content"}, with the options of `generate`.

        The turns that the last call read are not read again. `variables` go to the chat template.
        """
        prompt = self.chat_prompt(messages, variables=variables)
        return self.generate(self._encoded("chat", prompt, False), **options)

    def chat_prompt(self, messages: Sequence[Mapping[str, Any]], *, variables: Mapping[str, Any] | None = None) -> str:
        """The text that the model's chat template makes of `messages`."""
        if not isinstance(variables, Mapping | None):
            raise ArgumentError(f"chat: variables is {variables!r:.60}, but must be a dict.")
        return templates.render(self._text.template, messages, {**self._text.special_tokens, **(variables or {})})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model as it is packed, with its tokenizer, as one safetensors file that `load` opens."""
        saved.write(path, self.decoder, self._text)

    def _encoded(self, what: str, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) > _QUICKLY_ENCODED and (fewest := self.tokenizer._fewest_tokens(text)) > self.config.context:
            raise ArgumentError(
                f"{what}: the prompt has {len(text)} characters, which make at least {fewest} tokens, and the model's "
                f"context holds {self.config.context}. Shorten it."
            )
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _checked(self, what: str, given: Any) -> list[int]:
        if isinstance(given, str | bytes):
            raise ArgumentError(f"{what} was given {type(given).__name__}. Pass model.tokenizer.encode(text).")
        if isinstance(given, list) and given and isinstance(given[0], Mapping):
            raise ArgumentError(f"{what} was given messages. Pass those to model.chat.")
        ids, config = integers(given, what), self.config
        if not ids:
            raise ArgumentError(f"{what}: the prompt is empty, and the model needs at least one token to go on from.")
        if len(ids) > config.context:
            raise ArgumentError(
                f"{what}: the prompt has {len(ids)} tokens, and the model's context holds {config.context}. Shorten it."
            )
        if max(ids) >= config.vocabulary:
            raise ArgumentError(f"{what}: token id {max(ids)} is past the model's vocabulary of {config.vocabulary}.")
        return ids

    @contextmanager
    def _session(self) -> Iterator[Session]:
        with self._lock:
            if self._held is None or self._held.backend.lost:
                self._held = Session(self.decoder)
            yield self._held

    def __reduce__(self) -> NoReturn:
        raise ArgumentError("A Model cannot be pickled or copied. Use model.save(path) and lm.models.load(path).")

    def __repr__(self) -> str:
        config = self.config
        return (
            f"<Model {config.family}: {config.blocks} blocks of width {config.width}, bits={self.bits}, "
            f"{self.nbytes / 1e6:.1f} MB on {self.device}>"
        )
