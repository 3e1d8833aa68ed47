"""Device memory and streams that are shared with other libraries."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

from cuda.bindings import driver

from .context import Context, checked
from .memory import Block, Buffer, Pool
from .streams import LEGACY, PER_THREAD, Streams


class Sharing:
    def __init__(self, context: Context, streams: Streams, pool: Pool) -> None:
        self.ordinal = context.ordinal
        self._context = context
        self._streams = streams
        self._pool = pool

    @property
    def stream(self) -> int:
        """The stream that this thread's work goes to."""
        return self._streams.current().address

    def use(self, stream: int) -> AbstractContextManager[object]:
        return self._streams.use(stream)

    def beside(self, stream: int) -> AbstractContextManager[object]:
        """For work on tensors of a library whose current stream this is: it comes in that stream's order."""
        stream = stream or LEGACY
        if stream == self.stream:
            if stream != LEGACY:
                with self._context:
                    self._streams.refuse_capture(stream)
            return nullcontext()
        return self._fork_and_join(stream) if self._streams.chosen else self._streams.use(stream)

    @contextmanager
    def _fork_and_join(self, stream: int) -> Iterator[None]:
        ours = self._streams.current()
        with self._streams.use(stream) as theirs, self._context:
            theirs.precede(ours.address)
        try:
            yield
        finally:
            with self._context:
                ours.precede(stream)

    def borrow(self, address: int, nbytes: int, owner: object, *, for_one_call: bool) -> Buffer:
        """A buffer over memory that is ready on the current stream. It starts at the 256-byte boundary before.

        The operands of a call made `beside` their library need no keeping: what it does next comes after our work.
        """
        start = address % 256
        block = Block(address - start, start + nbytes, self._streams.current(), start)
        # A release that only holds the owner, and runs no Python.
        return Buffer(block, partial(operator.is_, owner)) if for_one_call else self._pool.borrow(block, owner)

    def lend(self, buffer: Buffer, stream: int | None) -> int:
        """The buffer's address, with its data ready on the consumer's `stream`, which is as DLPack gives it."""
        block, consumer = buffer.block, stream or LEGACY
        with self._context:
            if consumer == LEGACY:
                self._streams.legacy.take(block)
            elif consumer != -1 and block.stream is not None:
                block.stream.precede(consumer)
        self._pool.hold_back(buffer)
        return block.address


def card_of(stream: int) -> int | None:
    """The ordinal of the card that a stream belongs to. None for a default stream, which every card has."""
    if stream in (0, LEGACY, PER_THREAD):
        return None
    checked(driver.cuCtxPushCurrent, checked(driver.cuStreamGetCtx, driver.CUstream(stream)))
    try:
        return int(checked(driver.cuCtxGetDevice))
    finally:
        checked(driver.cuCtxPopCurrent)
