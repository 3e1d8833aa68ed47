"""`Stream`: an answer as it comes."""

from __future__ import annotations

import asyncio
import codecs
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from ..core.errors import DeviceError, DeviceLostError
from ..engine.array import Array
from ..engine.device import Device
from .sampling import Sampling
from .session import LONGEST_BURST, Session
from .tokenizer import Tokenizer

_BURST_SECONDS = 0.03
"""Text that comes this often looks continuous, and a read's round trip is a small part of it."""

_SHORTEST_BURST = 4
"""Where it is the round trip that is slow, as in Firefox, single tokens would only make matters worse."""


class Stream:
    """Pieces of text, for `for` and for `async for`. Work begins with the first piece, and ends when nobody asks.

    A GPU computes a burst of tokens with no help from the host, and the next burst while this one is handed out.
    """

    prompt_ids: list[int]
    ids: list[int]
    """The tokens so far, without the one that ended the answer."""
    text: str
    """The pieces so far."""
    finish_reason: str | None
    """None until the end. Then "stop" if the model ended, or the limit that did: "length" or "context"."""

    def __init__(
        self,
        session: Callable[[], AbstractContextManager[Session]],
        device: Device,
        tokenizer: Tokenizer,
        prompt_ids: list[int],
        limits: dict[str, int],
        stop_ids: Collection[int],
        sampling: Sampling,
        seed: int | None,
    ) -> None:
        self.prompt_ids, self.ids, self.text, self.finish_reason = prompt_ids, [], "", None
        self._session, self._device, self._tokenizer = session, device, tokenizer
        self._limit_name, self._limit = min(limits.items(), key=lambda item: item[1])
        self._stop_ids, self._sampling = stop_ids, sampling
        self._rng, self._draws = np.random.default_rng(seed), np.empty(0, np.float32)
        self._characters = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._computed: list[int] = []
        """The tokens that have been read, which `ids` follows."""
        self._burst: Array | None = None
        self._burst_size, self._queued_at = 1, 0.0
        self._first_read_at = self._last_read_at = 0.0
        self._runs_ahead = device.kind != "cpu" and not device.is_software

    @property
    def tokens_per_second(self) -> float:
        """Since the first token, so without the reading of the prompt. 0 before the second."""
        seconds = self._last_read_at - self._first_read_at
        return (len(self._computed) - 1) / seconds if seconds else 0.0

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> str:
        while (piece := self._piece()) is None:
            if not self._device.backend.can_block():
                raise DeviceError("this browser cannot wait for the GPU here. Write `async for piece in ...`.")
            with self._surviving_loss():
                burst = self._queued()
                self._receive(burst, burst.tolist())
        if not piece:
            raise StopIteration
        return piece

    def __aiter__(self) -> Stream:
        return self

    async def __anext__(self) -> str:
        while (piece := self._piece()) is None:
            # On the CPU nothing else would give the event loop a turn.
            await asyncio.sleep(0)
            with self._surviving_loss():
                burst = self._queued()
                self._receive(burst, (await burst.numpy_async()).tolist())
        if not piece:
            raise StopAsyncIteration
        return piece

    @contextmanager
    def _surviving_loss(self) -> Iterator[None]:
        try:
            yield
        except DeviceLostError as error:
            self._burst = None
            raise DeviceLostError(
                f"{error}\nThe model uploads its weights again when it is next used, so ask again. "
                "In a browser, `await lm.init()` first."
            ) from None

    def _piece(self) -> str | None:
        """The next whole characters, "" at the end, or None if that takes more tokens."""
        while self.finish_reason is None:
            count = len(self.ids)
            if count == self._limit:
                self.finish_reason = self._limit_name
            elif count == len(self._computed):
                return None
            elif self._computed[count] in self._stop_ids:
                self.finish_reason = "stop"
            else:
                self.ids.append(self._computed[count])
            data = self._tokenizer.to_bytes(self.ids[count:], skip_special_tokens=True)
            if piece := self._characters.decode(data, final=self.finish_reason is not None):
                self.text += piece
                return piece
        return ""

    def _queued(self) -> Array:
        if self._burst is None:
            done = len(self._computed)
            stop = min(done + self._burst_size, self._limit)
            # Token n gets draw n however the bursts fall, so a seed gives one answer.
            if stop > len(self._draws):
                self._draws = np.append(self._draws, self._rng.random(8 * LONGEST_BURST, np.float32))
            self._queued_at = time.perf_counter()
            with self._session() as session:
                self._burst = session.extend(self.prompt_ids + self._computed, self._sampling, self._draws[done:stop])
        return self._burst

    def _receive(self, burst: Array, ids: list[int]) -> None:
        if burst is not self._burst:  # Another task was waiting for the same tokens.
            return
        self._burst = None
        self._computed += ids
        self._last_read_at = time.perf_counter()
        self._first_read_at = self._first_read_at or self._last_read_at
        with self._session() as session:
            session.settle(burst, self.prompt_ids + self._computed)
        if self._runs_ahead and len(self._computed) < self._limit and not any(id in self._stop_ids for id in ids):
            fitting = int(len(ids) * _BURST_SECONDS / max(self._last_read_at - self._queued_at, 1e-6))
            self._burst_size = min(max(fitting, _SHORTEST_BURST), LONGEST_BURST)
            self._queued()
