"""`load_gguf`: the tensors of a llama.cpp model, with its quantised matrices kept packed."""

from __future__ import annotations

import io
import math
import os
import zlib
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..core import excerpts, options, packing, ram
from ..core.dtypes import DType, NDArray, float32
from ..core.errors import ArgumentError, FormatError
from ..core.excerpts import Excerpt
from ..core.formats import BlockFormat
from ..core.packing import Packed
from ..engine import memory
from ..engine.array import Array
from ..engine.device import Device, DeviceLike, best, chosen, resolve
from ..layers import codes as checks
from ..layers.quantized import QuantizedLinear
from .gguf_blocks import TYPES
from .gguf_header import Entry, Header, read_header


class Tensors(dict[str, Any]):
    """A file's tensors by their names."""

    metadata: dict[str, Any]
    """Its numbers, strings and lists, by their keys."""


def load_gguf(
    path: str | os.PathLike[str], *, device: DeviceLike = None, names: Iterable[str] | None = None
) -> Tensors:
    """A dictionary of the file's tensors, or only of those in `names`, with the file's keys in `.metadata`.

    A quantised matrix comes as a `QuantizedLinear`, and any other tensor as an `Array`. Shapes are in NumPy's order.
    The types are F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL, Q4_K, Q5_K and Q6_K.
    """
    path, wanted = options.path("load_gguf", path), options.names("load_gguf", names)
    if path.is_dir():
        found = sorted(each.name for each in path.glob("*.gguf"))
        raise FormatError(f"{path} is a folder. Pass a GGUF file{f', such as {found[0]} in it' if found else ''}.")
    place = chosen(device) or best()
    tensors = Tensors()
    tensors.metadata, entries = header_of(path)
    wanted = list(entries) if wanted is None else wanted
    require_known(path, entries, wanted, ", or skip the tensor with names=")
    with open(path, "rb") as file:
        for name in wanted:
            tensors[name] = _tensor(file, name, entries[name], device, place)
    return tensors


def header_of(path: str | os.PathLike[str]) -> Header:
    with open(path, "rb") as file:
        try:
            return read_header(file)
        except FormatError as error:
            raise FormatError(f"{os.fspath(path)} is not a usable GGUF file: {error}") from None


def require_known(path: str | os.PathLike[str], entries: dict[str, Entry], names: list[str], advice: str = "") -> None:
    for name in names:
        if name not in entries:
            raise ArgumentError(f"{os.fspath(path)} has no tensor {name!r}; it starts with {list(entries)[:5]}.")
        if entries[name].type not in TYPES:
            raise FormatError(
                f"tensor {name!r} has type {entries[name].type}, and linmat reads {', '.join(TYPES)}. "
                f"Use a file of those types{advice}."
            )


def load_floats(path: str | os.PathLike[str], name: str, entry: Entry) -> Array:
    """One tensor on the CPU, dequantised if need be."""
    cpu = resolve("cpu")
    with open(path, "rb") as file:
        tensor = _tensor(file, name, entry, cpu, cpu)
    return tensor if isinstance(tensor, Array) else memory.loaded(tensor.dequantize(), float32, cpu, None)


def load_stacked(
    path: str | os.PathLike[str], entries: dict[str, Entry], bias: NDArray | None, device: Device
) -> QuantizedLinear:
    """One layer of the rows of several matrices, which have the same quantised type and the same width."""
    name, first = " + ".join(entries), next(iter(entries.values()))
    stacked = first._replace(shape=(sum(entry.shape[0] for entry in entries.values()), first.shape[1]))
    held_as = TYPES[first.type].held_as
    assert isinstance(held_as, BlockFormat)
    memory.require_room(device, stacked.nbytes)
    blocks, origins = io.BytesIO(), []
    with open(path, "rb") as file:
        kept = None if device.backend.host_memory else excerpts.keep_open(file)
        for each, entry in entries.items():
            file.seek(entry.start)
            data = _read(file, each, (entry.nbytes,), np.uint8)
            blocks.write(data.data)
            origins += [] if kept is None else [Excerpt.of(kept, entry.start, data)]
    format, packed, _ = _converted(blocks, 0, name, stacked, held_as)
    contents = checks.completed(checks.describe(stacked.shape, format, None, None, None), packed, bias, None)
    reload = partial(_reloaded, origins, name, stacked, format) if origins else None
    return QuantizedLinear._on(device)._holding(contents, reload)


def _tensor(file: Any, name: str, entry: Entry, device: DeviceLike, place: Device) -> Array | QuantizedLinear:
    held_as = TYPES[entry.type].held_as
    memory.require_room(place, entry.nbytes)
    is_weight = len(entry.shape) > 1 and entry.nbytes >= excerpts.WORTHWHILE_BYTES and not place.backend.host_memory
    kept = excerpts.keep_open(file) if is_weight else None
    if isinstance(held_as, DType):
        file.seek(entry.start)
        bits = _read(file, name, entry.shape, held_as.storage)
        return memory.loaded(bits, held_as, place, None if kept is None else Excerpt.of(kept, entry.start, bits))
    if not entry.nbytes:
        return memory.loaded(np.empty(entry.shape, np.float32), float32, place, None)

    format, packed, checksum = _converted(file, entry.start, name, entry, held_as)
    op = checks.describe((len(packed.codes), entry.shape[-1]), format, None, None, None)
    contents = checks.Contents(op, packed)
    if len(entry.shape) != 2:
        memory.require_room(place, float32.itemsize * math.prod(entry.shape))
        return memory.loaded(contents.weight().reshape(entry.shape), float32, place, None)
    if kept is None:
        return QuantizedLinear._on(device)._holding(contents)
    origin = Excerpt(kept, entry.start, entry.nbytes, checksum)
    return QuantizedLinear._on(device)._holding(contents, partial(_reloaded, [origin], name, entry, format))


def _reloaded(origins: list[Excerpt], name: str, entry: Entry, format: BlockFormat) -> Packed | None:
    blocks = io.BytesIO()
    for origin in origins:
        if (data := origin.read()) is None:
            return None
        blocks.write(data.data)
    return _converted(blocks, 0, name, entry, format).packed


def _read(file: Any, name: str, shape: tuple[int, ...], dtype: Any) -> NDArray:
    bits = ram.empty(shape, dtype)
    if file.readinto(bits.reshape(-1).view(np.uint8)) != bits.nbytes:
        raise FormatError(f"the file ended inside tensor {name!r}.")
    return bits


class _Converted(NamedTuple):
    format: BlockFormat
    packed: Packed
    checksum: int
    """Of the file's blocks, as an `Excerpt` has it."""


def _converted(file: Any, start: int, name: str, entry: Entry, format: BlockFormat) -> _Converted:
    """Takes some rows at a time, so that the file's own blocks are never all in memory."""
    kind, rows, width = TYPES[entry.type], math.prod(entry.shape[:-1]), entry.shape[-1]
    assert kind.split is not None
    packed, checksum = Packed.empty(format, rows, width), 0
    file.seek(start)
    for part in packing.row_chunks(rows, width):
        count = part.stop - part.start
        blocks = _read(file, name, (count * width // kind.block_weights, kind.block_bytes), np.uint8)
        checksum = zlib.crc32(blocks.data, checksum)
        with np.errstate(invalid="ignore"):
            codes, scales, offsets = kind.split(blocks)
        largest = np.max([np.abs(numbers).max() for numbers in (scales, offsets) if numbers is not None])
        if not np.isfinite(largest):
            raise FormatError(f"tensor {name!r} is damaged: one of its scales is {largest}.")
        # In the K types a scale is a product, which may pass the range of its float16 factor.
        if largest > np.finfo(format.scale_dtype.storage).max:
            return _converted(file, start, name, entry, format._replace(scale_dtype=float32))
        if offsets is not None:
            offsets = _recentred(format, scales, offsets).reshape(count, -1)
        packing.pack(format, codes.reshape(count, width), scales.reshape(count, -1), offsets, packed.rows(part))
    return _Converted(format, packed, checksum)


def _recentred(format: BlockFormat, scales: NDArray, offsets: NDArray) -> NDArray:
    """Offsets that make up for the rounding of the scales at the middle code, which halves its worst effect."""
    storage = format.scale_dtype.storage
    lost, limit = scales - scales.astype(storage), np.finfo(storage).max
    moved: NDArray = np.clip(offsets + lost * (((1 << format.bits) - 1) / 2), -limit, limit)
    return moved
