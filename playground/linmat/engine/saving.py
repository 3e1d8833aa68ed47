"""Writing safetensors files. It lies below both the layers, which save themselves, and the readers in io/."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core import dtypes, ram
from ..core.dtypes import NDArray
from ..core.errors import ArgumentError, DTypeError
from ..core.files import replacing
from . import gpu_tensors, host
from .array import Array

FLOATS = {"F64": dtypes.float64, "F32": dtypes.float32, "F16": dtypes.float16, "BF16": dtypes.bfloat16}
INTEGERS = {
    "BOOL": np.dtype(bool),
    **{f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
}
METADATA = "__metadata__"
MAX_HEADER = 100_000_000


def save_safetensors(
    path: str | os.PathLike[str], tensors: Mapping[str, Any], *, metadata: Mapping[str, str] | None = None
) -> None:
    """Writes `Array`s and host data under their names. If it fails, a file already at `path` is left whole."""
    if not isinstance(tensors, Mapping) or not all(isinstance(name, str) and name != METADATA for name in tensors):
        raise ArgumentError(f"save_safetensors: tensors must map string names other than {METADATA!r} to arrays.")
    if metadata and not (
        isinstance(metadata, Mapping) and all(isinstance(text, str) for pair in metadata.items() for text in pair)
    ):
        raise ArgumentError("save_safetensors: metadata must map strings to strings.")
    header: dict[str, Any] = {METADATA: dict(metadata)} if metadata else {}
    coded = {name: _encode(name, tensor) for name, tensor in tensors.items()}
    # Wide elements go first, so that every tensor is aligned for readers that map the file.
    layout = sorted(coded, key=lambda name: -coded[name][1].itemsize)
    header.update(dict.fromkeys(coded))
    offset = 0
    for name in layout:
        code, bits = coded[name]
        header[name] = {"dtype": code, "shape": bits.shape, "data_offsets": [offset, offset + bits.nbytes]}
        offset += bits.nbytes
    try:
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(f"save_safetensors: a name or the metadata is not valid Unicode: {error}") from None
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER:
        raise ArgumentError(f"save_safetensors: names and metadata take {len(text):,} bytes; the format allows 100 MB.")
    with replacing(path, durable=True) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in layout:
            _, bits = coded[name]
            file.write(bits.reshape(-1).view(np.uint8).data)


def _encode(name: str, tensor: Any) -> tuple[str, NDArray]:
    what = f"save_safetensors: tensor {name!r}"
    tensor = gpu_tensors.owned(tensor)
    if isinstance(tensor, Array) and not tensor.dtype.is_float:
        return "I32" if tensor.dtype is dtypes.int32 else "BOOL", tensor._host_bits()
    if isinstance(tensor, Array):
        dtype, bits = tensor.dtype, tensor._host_bits()
    else:
        values, form = host.coerce(tensor, what)
        ram.require(values.nbytes)
        source = form.dtype(what) or dtypes.of_host(values.dtype, what)
        if source is None:
            for code, element in INTEGERS.items():
                if element.name == values.dtype.name:
                    return code, np.asarray(values, element, order="C")
            raise DTypeError(f"{what} has dtype {values.dtype}, which the format lacks.")
        dtype, bits = source, host.convert(values, source, source)
    return next(code for code, known in FLOATS.items() if known is dtype), bits
