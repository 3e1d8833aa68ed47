"""Indices that only a GPU knows. Its kernel notes one that is out of range, and the next wait for that GPU raises."""

from __future__ import annotations

import weakref

import numpy as np

from ..backends.protocol import Backend, Buffer
from ..core.dtypes import NDArray
from ..core.errors import IndexingError
from ..plan.attention import wrong_length
from ..plan.specs import FAULT_WORDS

# What `Attention` notes in the first word.
_WRONG_LENGTH = 2

_notes: weakref.WeakKeyDictionary[Backend, Buffer] = weakref.WeakKeyDictionary()

unchecked: set[Backend] = set()
"""Those that ran such a kernel since their note was last read. Add one after the launch, or a read may miss it."""


def note_of(backend: Backend) -> Buffer:
    """The buffer that kernels write, as `Gather` describes."""
    if backend not in _notes:
        note = backend.allocate(4 * FAULT_WORDS)
        backend.write(note, np.zeros(FAULT_WORDS, np.int32))
        _notes.setdefault(backend, note)
    return _notes[backend]


def check(backend: Backend) -> None:
    if backend in unchecked:
        words = np.empty(FAULT_WORDS, np.int32)
        try:
            unchecked.discard(backend)
            backend.read(note_of(backend), 0, words)
        except BaseException:
            _retry_later(backend)
            raise
        _raise_if_noted(backend, words)


async def check_async(backend: Backend) -> None:
    if backend in unchecked:
        words = np.empty(FAULT_WORDS, np.int32)
        try:
            unchecked.discard(backend)
            await backend.read_async(note_of(backend), 0, words)
        except BaseException:
            _retry_later(backend)
            raise
        _raise_if_noted(backend, words)


def _retry_later(backend: Backend) -> None:
    if not backend.lost:
        unchecked.add(backend)


def _raise_if_noted(backend: Backend, words: NDArray) -> None:
    noted, index, length, _ = words.tolist()
    if noted:
        backend.write(note_of(backend), np.zeros_like(words))
        if noted == _WRONG_LENGTH:
            raise IndexingError(
                f"{wrong_length(index, length)} It was on the device, in a call since the last read, so it shows only "
                "now. That call gave zeros."
            )
        raise IndexingError(
            f"index {index} is out of range for an axis of length {length}. It was computed on the device, in a call "
            "since the last read, so it shows only now. That call took zeros for it, or did not write it."
        )
