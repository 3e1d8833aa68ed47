"""The header of a GGUF file. The gguf package maps the file and trusts its counts, which a browser cannot afford."""

from __future__ import annotations

import math
import os
import struct
from typing import Any, BinaryIO, NamedTuple

from ..core.errors import FormatError
from ..core.view import Shape, ceil_div
from .gguf_blocks import NAMES, TYPES

_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT = 32
_MAX_AXES = 4
# Several times what the largest vocabularies and models need. They bound the time and memory that damage can cost.
_MAX_HEADER = 100_000_000
_MAX_VALUES = 1 << 22
_MAX_ENTRIES = 1 << 16
_MAX_NAME = (1 << 16) - 1
_MAX_NESTING = 8

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
"""`struct`'s codes for the types of metadata."""
_STRING, _ARRAY = 8, 9


class Entry(NamedTuple):
    type: str
    shape: Shape
    """In NumPy's order, which is the reverse of the file's."""
    start: int

    @property
    def nbytes(self) -> int:
        """0 for a type that linmat does not know."""
        known = TYPES.get(self.type)
        return math.prod(self.shape) // known.block_weights * known.block_bytes if known else 0


class Header(NamedTuple):
    metadata: dict[str, Any]
    entries: dict[str, Entry]


class _Reader:
    """Checks every length against what is left before it reads or allocates."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.size = file.seek(0, os.SEEK_END)
        self.position = file.seek(0)
        self.within = "its first bytes"
        self._values = 0

    def require(self, nbytes: int) -> None:
        if self.position + nbytes > self.size:
            raise FormatError(f"it is truncated or damaged: its {self.size:,} bytes end inside {self.within}.")
        if self.position + nbytes > _MAX_HEADER:
            raise FormatError(f"its header passes the limit of {_MAX_HEADER:,} bytes in {self.within}.")

    def take(self, nbytes: int) -> bytes:
        self.require(nbytes)
        self.position += nbytes
        return self._file.read(nbytes)

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(code)))

    def integer(self, nbytes: int) -> int:
        return int.from_bytes(self.take(nbytes), "little")

    def text(self) -> str:
        # Some vocabularies hold pieces of characters, which this keeps as they are.
        return self.take(self.integer(8)).decode(errors="surrogateescape")

    def name(self, what: str, taken: dict[str, Any]) -> str:
        self.within = f"the name of {what} {len(taken)}"
        length = self.integer(8)
        if length > _MAX_NAME:
            raise FormatError(f"{self.within} claims {length:,} bytes, and the format allows {_MAX_NAME:,}.")
        name = self.take(length).decode(errors="surrogateescape")
        self.within = f"{what} {name[:200]!r}"
        if name in taken:
            raise FormatError(f"{self.within} occurs twice.")
        return name

    def values(self, kind: int, count: int, depth: int = 0) -> list[Any]:
        if kind not in (*_NUMBERS, _STRING, _ARRAY):
            raise FormatError(f"{self.within} has type {kind}, which GGUF does not define.")
        self.require(count * struct.calcsize(_NUMBERS.get(kind, "Q")))
        self._values += count
        if self._values > _MAX_VALUES or depth > _MAX_NESTING:
            raise FormatError(f"{self.within} passes the limit of {_MAX_VALUES:,} values, nested {_MAX_NESTING} deep.")
        if kind == _STRING:
            return [self.text() for _ in range(count)]
        if kind == _ARRAY:
            return [self.values(self.integer(4), self.integer(8), depth + 1) for _ in range(count)]
        return list(self.numbers(_NUMBERS[kind], count))


def read_header(file: BinaryIO) -> Header:
    """Every entry of a known type lies whole within the file, apart from the others."""
    reader = _Reader(file)
    _check_version(reader)
    tensors, keys = reader.numbers("Q", 2)
    if max(tensors, keys) > _MAX_ENTRIES:
        raise FormatError(
            f"it claims {tensors:,} tensors and {keys:,} keys, and the limit is {_MAX_ENTRIES:,} of each."
        )
    metadata: dict[str, Any] = {}
    for _ in range(keys):
        key = reader.name("key", metadata)
        [metadata[key]] = reader.values(reader.integer(4), 1)
    entries: dict[str, Entry] = {}
    for _ in range(tensors):
        name = reader.name("tensor", entries)
        entries[name] = _entry(reader)

    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise FormatError(f"its general.alignment is {alignment!r:.40}, and must be a power of two.")
    reached = data_start = ceil_div(reader.position, alignment) * alignment
    entries = {name: entry._replace(start=data_start + entry.start) for name, entry in entries.items()}
    for name, entry in sorted(entries.items(), key=lambda item: (item[1].start, item[1].nbytes)):
        if entry.start % alignment:
            raise FormatError(f"tensor {name!r} starts at byte {entry.start:,}, which is no multiple of {alignment}.")
        if entry.start < reached:
            raise FormatError(f"tensor {name!r} overlaps another.")
        reached = entry.start + entry.nbytes
        if reached > reader.size:
            raise FormatError(f"it is truncated: tensor {name!r} ends at byte {reached:,} of {reader.size:,}.")
    return Header(metadata, entries)


def _check_version(reader: _Reader) -> None:
    magic = reader.take(4)
    if magic != b"GGUF":
        raise FormatError(f"it starts with {magic!r}, not with b'GGUF'. If it was downloaded, download it again.")
    field = reader.take(4)
    version = int.from_bytes(field, "little")
    if int.from_bytes(field, "big") in _VERSIONS:
        raise FormatError("it is big-endian. Convert it with the gguf package's gguf-convert-endian.")
    if version not in _VERSIONS:
        remedy = "Upgrade linmat." if version > max(_VERSIONS) else "Convert the model again."
        raise FormatError(f"it has version {version}, and this linmat reads 2 and 3. {remedy}")


def _entry(reader: _Reader) -> Entry:
    axes = reader.integer(4)
    if axes > _MAX_AXES:
        raise FormatError(f"{reader.within} claims {axes:,} axes, and the format allows {_MAX_AXES}.")
    shape, number = reader.numbers("Q", axes)[::-1], reader.integer(4)
    entry = Entry(NAMES.get(number, f"number {number}"), shape, reader.integer(8))
    # The size of the file bounds the lengths of any other tensor.
    if 0 in shape and math.prod(filter(None, shape)) >= 1 << 28:
        raise FormatError(f"{reader.within} has shape {shape}, which no array can have.")
    block = TYPES[entry.type].block_weights if entry.type in TYPES else 1
    if (shape or (1,))[-1] % block:
        raise FormatError(f"{reader.within} has shape {shape}, but rows of {entry.type} are in blocks of {block}.")
    return entry
