"""Reading safetensors files. The official package has no WebAssembly wheel, and NumPy no bfloat16."""

from __future__ import annotations

import codecs
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ..core import excerpts, options, ram, shallow_json
from ..core.dtypes import NDArray, float16
from ..core.errors import ArgumentError, FormatError
from ..engine import memory
from ..engine.device import Device, DeviceLike, best, chosen, resolve
from ..engine.saving import FLOATS, INTEGERS, MAX_HEADER, METADATA
from . import float8, shards

_STORAGE = {**{code: dtype.storage for code, dtype in FLOATS.items()}, **INTEGERS}
_STORAGE |= dict.fromkeys(float8.CODES, np.dtype(np.uint8))
_MAX_AXES = 64

# What is often saved under a model's file name by mistake, by its first bytes.
_OTHER_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the real file with git lfs pull",
    b"<": "an HTML or XML page, such as a server's error; download the file again",
    b"{": "JSON text, such as a server's error or a model's index",
    b"gguf": "a GGUF file",
    b"\x93numpy": "a NumPy file; open it with np.load",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"pk\x03\x04": "a zip archive, such as a pickle checkpoint, which linmat never loads",
    b"\x80": "a pickle checkpoint, which linmat never loads",
}


class _Entry(NamedTuple):
    begin: int
    end: int
    code: str
    shape: tuple[int, ...]


def load_safetensors(
    path: str | os.PathLike[str], *, device: DeviceLike = None, names: Iterable[str] | None = None
) -> dict[str, Any]:
    """The file's tensors, or only those in `names`: floats as `Array`s, integers and booleans as NumPy arrays.

    `path` is a file, or a sharded checkpoint's folder or index. 8-bit floats become float16, which holds them exactly.
    If no device was chosen, float64 tensors that the default device lacks stay on the CPU.
    """
    source = _source("load_safetensors", path)
    wanted = options.names("load_safetensors", names)
    if not source.name.endswith(shards.INDEX_SUFFIX):
        return _load_file(source, device, wanted)
    places = shards.read_index(source)
    wanted = list(places) if wanted is None else wanted
    by_shard: dict[str, list[str]] = {}
    for name in wanted:
        if name not in places:
            raise ArgumentError(f"{source} has no tensor {name!r}; it starts with {list(places)[:5]}.")
        by_shard.setdefault(places[name], []).append(name)
    for file, listed in by_shard.items():
        held = tensor_shapes(shards.shard(source, file))
        if lacking := [name for name in listed if name not in held]:
            raise FormatError(f"{source} puts the tensor {lacking[0]!r} in {file}, which lacks it.")
        if names is None and (unlisted := [name for name in held if name not in places]):
            raise FormatError(f"{file} has the tensor {unlisted[0]!r}, which {source} does not list.")
    tensors: dict[str, Any] = {}
    for file, listed in by_shard.items():
        tensors |= _load_file(source.with_name(file), device, listed)
    return {name: tensors[name] for name in wanted}


def safetensors_metadata(path: str | os.PathLike[str]) -> dict[str, str]:
    """The text that was saved beside the tensors. For a sharded checkpoint, that of all its shards.

    >>> lm.save_safetensors("noted.safetensors", {}, metadata={"format": "pt"})
    >>> lm.safetensors_metadata("noted.safetensors")
    {'format': 'pt'}
    """
    source = _source("safetensors_metadata", path)
    if source.name.endswith(shards.INDEX_SUFFIX):
        files = [shards.shard(source, name) for name in shards.shard_names(source)]
    else:
        files = [source]
    metadata: dict[str, str] = {}
    for each in files:
        with open(each, "rb") as file:
            _entries_of(file, each)
            length = file.tell() - 8
            file.seek(8)
            found = shallow_json.loads(file.read(length).decode()).get(METADATA) or {}
        if not isinstance(found, dict) or not all(isinstance(text, str) for text in found.values()):
            raise FormatError(f"the metadata of {each} does not map strings to strings.")
        metadata |= found
    return metadata


def _source(function: str, path: Any) -> Path:
    source = options.path(function, path)
    return shards.entry_of(source) if source.is_dir() else source


def _load_file(path: Path, device: DeviceLike, names: list[str] | None) -> dict[str, Any]:
    asked = chosen(device)
    place = asked or best()
    with open(path, "rb") as file:
        entries = _entries_of(file, path)
        start = file.tell()
        wanted = list(entries if names is None else names)
        for name in wanted:
            if name not in entries:
                raise ArgumentError(f"{os.fspath(path)} has no tensor {name!r}; it starts with {list(entries)[:5]}.")
            code = entries[name].code
            if code not in _STORAGE:
                raise FormatError(f"tensor {name!r} has dtype {code}, which linmat does not read; skip it with names=.")
            if asked and code in FLOATS:
                asked._require(FLOATS[code], f"load_safetensors: tensor {name!r}")
        return {name: _load(file, start, name, entries[name], place) for name in wanted}


def tensor_shapes(path: str | os.PathLike[str]) -> dict[str, tuple[int, ...]]:
    """By name, from the header alone."""
    with open(path, "rb") as file:
        return {name: entry.shape for name, entry in _entries_of(file, path).items()}


def _entries_of(file: BinaryIO, path: str | os.PathLike[str]) -> dict[str, _Entry]:
    try:
        return _read_header(file)
    except FormatError as error:
        raise FormatError(f"{os.fspath(path)} is not a usable safetensors file: {error}") from None


def _load(file: BinaryIO, data_start: int, name: str, entry: _Entry, place: Device) -> Any:
    is_float8 = entry.code in float8.CODES
    dtype = float16 if is_float8 else FLOATS.get(entry.code)
    home = place if dtype in place.dtypes else resolve("cpu")
    memory.require_room(home, (entry.end - entry.begin) * (2 if is_float8 else 1))
    start = data_start + entry.begin
    file.seek(start)
    bits = _read_bits(file, name, entry)
    if dtype is None and entry.code != "U8":
        return bits
    if is_float8:
        return memory.loaded(float8.widened(entry.code, bits), float16, home, None)
    # A vector may serve as `signs`, which are checked on the host at each call.
    is_weight = bits.ndim > 1 and bits.nbytes >= excerpts.WORTHWHILE_BYTES
    kept = excerpts.keep_open(file) if is_weight else None
    origin = None if kept is None else excerpts.Excerpt.of(kept, start, bits)
    if dtype is not None:
        return memory.loaded(bits, dtype, home, origin)
    # Bytes may be the codes of a saved layer.
    if origin is not None:
        excerpts.note_origin(bits, origin)
    return bits


def _read_bits(file: Any, name: str, entry: _Entry) -> NDArray:
    try:
        bits = ram.empty(entry.shape, _STORAGE[entry.code])
    except (ValueError, OverflowError):
        raise FormatError(f"tensor {name!r} has shape {entry.shape}, which no array can have.") from None
    if file.readinto(bits.reshape(-1).view(np.uint8)) != bits.nbytes:
        raise FormatError(f"the file ended inside tensor {name!r}.")
    return bits


def _read_header(file: BinaryIO) -> dict[str, _Entry]:
    """The checked entries. Leaves the file at the start of the data."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    start = file.read(64)
    length = int.from_bytes(start[:8], "little")
    if size < 8 or length > min(size - 8, MAX_HEADER):
        # The length of a header that is merely cut short can begin with any byte.
        if size >= 8 and length > MAX_HEADER:
            claim = f"its header claims {length:,} bytes, and the format allows 100 MB."
            raise FormatError(_other_format(start) or claim)
        raise FormatError(f"it is truncated: {size:,} bytes do not hold its header.")
    file.seek(8)
    try:
        header = shallow_json.loads(file.read(length).decode(), object_pairs_hook=_without_repeats)
    except ValueError as error:
        raise FormatError(f"its header is not valid JSON: {error}") from None
    if not isinstance(header, dict):
        raise FormatError("its header is not a JSON object.")
    entries = {name: _entry(name, fields) for name, fields in header.items() if name != METADATA}
    _require_tiling(entries, size - 8 - length)
    return entries


def _other_format(start: bytes) -> str | None:
    """What a file that starts with these bytes is instead, if that can be told."""
    text = start.removeprefix(codecs.BOM_UTF8).lstrip()
    has_header = start[4:9] == b"\0\0\0\0{"
    for mark, what in _OTHER_FORMATS.items():
        if text.lower().startswith(mark) and not has_header:
            return f"it is {what}."
    if text and text.isascii():
        line = text.decode().splitlines()[0]
        if line.isprintable():
            return f"it is text that starts {line!r}; download the file again."
    return None


def _require_tiling(entries: dict[str, _Entry], held: int) -> None:
    """The tensors must cover the `held` bytes of data, each byte once."""
    reached = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1]):
        if entry.begin > max(reached, held):
            raise FormatError(f"tensor {name!r} is out of range: it starts at byte {entry.begin:,} of {held:,}.")
        if entry.begin != reached:
            raise FormatError(f"tensor {name!r} {'overlaps another' if entry.begin < reached else 'follows a gap'}.")
        reached = entry.end
    if reached != held:
        cause = "it is truncated" if reached > held else "it has stray bytes at its end"
        raise FormatError(f"{cause}: its tensors take {reached:,} bytes and it holds {held:,}.")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) != len(pairs):
        raise ValueError("a name occurs twice")
    return fields


def _entry(name: str, fields: Any) -> _Entry:
    match fields:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [begin, end]} if _are_sizes(shape, begin, end):
            if code in _STORAGE and end - begin != math.prod(shape) * _STORAGE[code].itemsize:
                raise FormatError(f"tensor {name!r} is {code} of shape {shape}, but takes {end - begin:,} bytes.")
            return _Entry(begin, end, code, tuple(shape))
    raise FormatError(f"tensor {name!r} lacks a valid dtype, shape or data_offsets.")


def _are_sizes(shape: list[Any], begin: Any, end: Any) -> bool:
    natural = all(type(n) is int and n >= 0 for n in (*shape, begin, end))
    return natural and begin <= end and len(shape) <= _MAX_AXES
