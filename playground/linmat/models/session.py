"""`Session`: the caches on the device, and the replays that extend them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..core.dtypes import NDArray
from ..engine.array import Array
from ..engine.capture import capture
from ..ops.creation import asarray, zeros
from .decoder import Decoder, new_cache
from .sampling import Sampling, choose

LONGEST_BURST = 32
"""The most tokens that are queued between two reads."""

BATCH = 512
"""A prompt is read this many tokens at a time."""

_REPLAYED_BATCHES = (32, 128, BATCH)
_REPLAY_BYTES = 1 << 29
"""A replay keeps its intermediate arrays. A model that would need more is large enough to hide the calls' cost."""

_LEAST_CAPACITY = 1024
_KEPT_REPLAYS = 8


class Session:
    """It remembers whose keys and values its caches hold, so a text that begins alike skips that part.

    What it remembers shrinks before any work is queued and grows only after, so an interrupt leaves it true.
    """

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, device = decoder, decoder.device
        self.backend = device.backend
        self._known: list[int] = []
        self._latest: Array | None = None
        self._caches: list[Array] = []
        self._replays: dict[tuple[str, int | None], Callable[..., Any]] = {}
        self._state = zeros(4, "int32", device)
        """The latest token, its position, the length with it, and how many tokens of the burst are done."""
        self._chosen = zeros(LONGEST_BURST, "int32", device)
        config = decoder.config
        kept_a_batch = 4 * BATCH * config.blocks * (4 * config.width + 2 * config.mlp_width)
        self._replays_batches = device.kind != "cpu" and not device.is_software and kept_a_batch <= _REPLAY_BYTES

    def extend(self, ids: Sequence[int], sampling: Sampling, draws: NDArray) -> Array:
        """Queues one token after `ids` for each of the `draws`. Returns their ids, which nothing has waited for."""
        self._latest = None
        *earlier, last = ids
        if self._known != earlier:
            self._catch_up(earlier)
        self._reserve(len(earlier) + len(draws))
        numbers = np.zeros(2 + LONGEST_BURST, np.float32)
        numbers[: 2 + len(draws)] = sampling.temperature, sampling.top_p, *draws
        settings = asarray(numbers, "float32", self._decoder.device)
        step = self._replay(("step", sampling.candidates), partial(self._step, sampling.candidates), settings)
        self._state[...] = np.array([last, len(earlier), len(ids), 0], np.int32)
        for _ in draws:
            step(settings)
        self._latest = self._chosen[: len(draws)].copy()
        return self._latest

    def settle(self, burst: Array, ids: Sequence[int]) -> None:
        """Learns the text that `burst` completed, unless the caches have served another since."""
        if burst is self._latest:
            self._known = list(ids[:-1])

    def _step(self, candidates: int | None, settings: Array) -> None:
        decoder, state = self._decoder, self._state
        token, position, length, done = state[0:1], state[1:2], state[2], state[3:4]
        scores = decoder.logits(decoder.read(token, position, length, self._caches))[0]
        draw = settings[2:3] if candidates == 1 else settings[2:][done]
        chosen = choose(scores, candidates, settings[0:1], settings[1:2], draw)
        self._chosen[done] = chosen
        token[...] = chosen
        counters = state[1:]
        counters += 1

    def _catch_up(self, ids: list[int]) -> None:
        same = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(self._known, ids, strict=False))
        self._known = ids[: len(list(same))]
        if len(self._known) < len(ids):
            self._reserve(len(ids))
        for start in range(len(self._known), len(ids), BATCH):
            batch = ids[start : start + BATCH]
            # Filler after the tokens changes nothing before it, and later tokens overwrite its rows of the caches.
            size = next(size for size in _REPLAYED_BATCHES if size >= len(batch))
            replayed = self._replays_batches and start + size <= self._capacity
            filled = batch + batch[-1:] * (size - len(batch)) if replayed else batch
            stop = start + len(filled)
            numbers = asarray(np.array([*filled, *range(start, stop), stop], np.int32), "int32", self._decoder.device)
            read = self._replay(("batch", size), self._read, numbers) if replayed else self._read
            read(numbers)
            self._known = ids[: start + len(batch)]

    def _read(self, numbers: Array) -> None:
        """`numbers` is the ids, their positions and the length, which makes one upload."""
        count = len(numbers) // 2
        self._decoder.read(numbers[:count], numbers[count:-1], numbers[-1], self._caches)

    def _replay(self, key: tuple[str, int | None], function: Callable[[Array], None], example: Array) -> Any:
        replay = self._replays.pop(key, None) or capture(function, example)
        if len(self._replays) >= _KEPT_REPLAYS:
            del self._replays[next(iter(self._replays))]
        self._replays[key] = replay
        return replay

    @property
    def _capacity(self) -> int:
        return self._caches[0].shape[2] if self._caches else 0

    def _reserve(self, tokens: int) -> None:
        """The caches double as needed, since those of a whole context can outweigh the model."""
        if tokens <= self._capacity:
            return
        config, held = self._decoder.config, self._capacity
        capacity = min(max(1 << (tokens - 1).bit_length(), _LEAST_CAPACITY), config.context)
        self._replays.clear()
        caches = [new_cache(config, capacity, self._decoder.device) for _ in range(config.blocks)]
        for new, old in zip(caches, self._caches, strict=False):
            new[:, :, :held] = old
        self._caches = caches
