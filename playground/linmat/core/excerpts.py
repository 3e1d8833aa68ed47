"""`Excerpt`: bytes of a file that can be read again, so that nobody needs to keep them in memory.

The file stays open, which keeps its contents when it is moved, deleted or replaced by another. A checksum tells when it
was written to in place.
"""

from __future__ import annotations

import os
import weakref
import zlib
from functools import partial
from typing import BinaryIO, NamedTuple, NoReturn

import numpy as np

from . import ram
from .dtypes import NDArray
from .weak import WeakSet

WORTHWHILE_BYTES = 64 << 10
"""A smaller tensor is not worth keeping its file open for."""

# A process may have as few as 256 files open, and most of those belong to the program.
_MAX_OPEN_FILES = 32
_READ_BYTES = 16 << 20


class OpenFile:
    """Closed when the last `Excerpt` of it is dropped."""

    __slots__ = ("__del__", "__weakref__", "descriptor", "identity", "name")

    def __init__(self, file: BinaryIO, identity: tuple[int, ...]) -> None:
        self.name, self.identity = file.name, identity
        self.descriptor = os.dup(file.fileno())
        # A finaliser that is written in Python would swallow a Ctrl-C that arrived in it.
        self.__del__ = partial(os.close, self.descriptor)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a copy of an open file would close its descriptor a second time")


_open_files: WeakSet[OpenFile] = WeakSet()


def keep_open(file: BinaryIO) -> OpenFile | None:
    """A handle that outlives `file`, or None if there can be none."""
    # Windows would refuse to replace or delete a file that is open.
    if os.name != "posix":
        return None
    try:
        status = os.fstat(file.fileno())
        identity = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
        kept = {each.identity: each for each in _open_files}.get(identity)
        if kept is None and len(_open_files) < _MAX_OPEN_FILES:
            kept = OpenFile(file, identity)
            _open_files.add(kept)
    except OSError:
        return None
    return kept


class Excerpt(NamedTuple):
    file: OpenFile
    start: int
    nbytes: int
    checksum: int

    @staticmethod
    def of(file: OpenFile, start: int, values: NDArray) -> Excerpt:
        """For contiguous `values` that were just read from byte `start` on."""
        return Excerpt(file, start, values.nbytes, zlib.crc32(values.reshape(-1).view(np.uint8).data))

    def read(self) -> NDArray | None:
        """The same bytes in a new array, or None if the file no longer has them."""
        data = ram.empty((self.nbytes,), np.uint8)
        filled = 0
        while filled < self.nbytes:
            wanted = min(_READ_BYTES, self.nbytes - filled)
            try:
                # Threads and forked children share the descriptor's position, which pread leaves alone.
                piece = os.pread(self.file.descriptor, wanted, self.start + filled)
            except OSError:
                return None
            if not piece:
                return None
            data[filled : filled + len(piece)] = np.frombuffer(piece, np.uint8)
            filled += len(piece)
        return data if zlib.crc32(data.data) == self.checksum else None


# By the `id` of a NumPy array, which has no room for a note of its own.
_origins: dict[int, tuple[weakref.ref[NDArray], Excerpt]] = {}


def note_origin(values: NDArray, origin: Excerpt) -> None:
    """For `origin_of`, for as long as `values` lives."""
    _origins[id(values)] = weakref.ref(values, partial(_origins.pop, id(values))), origin


def origin_of(values: NDArray) -> Excerpt | None:
    """Where this very array was read from, unless it has been changed since."""
    _, origin = _origins.get(id(values), (None, None))
    unchanged = origin is not None and Excerpt.of(origin.file, origin.start, np.ascontiguousarray(values)) == origin
    return origin if unchanged else None
