"""Heat maps: a table of numbers for a few values, and a picture for many."""

from __future__ import annotations

import base64
import struct
import zlib
from typing import Any

import numpy as np

from ..core.dtypes import NDArray
from ..core.errors import DTypeError
from ..core.view import Shape, ceil_div
from .markup import BLUE, ORANGE, RULE, Html, card, grid, note, rgba, tag

MOST_ROWS, MOST_COLUMNS = 128, 512
_TABLE_ROWS, _TABLE_COLUMNS = 16, 12
_WIDTH, _HEIGHT = 512, 256
_NOT_FINITE = (200, 40, 200)


def heat_map(values: Any, title: str = "") -> Html:
    """Host data, shown as an `Array` would be. A browser that cannot block passes `await a.numpy_async()`.

    >>> "<img" in lm.display.heat_map(lm.hadamard(64), "Sylvester")
    True
    """
    values = np.asarray(values)
    if not np.can_cast(values.dtype, np.float64, "same_kind"):
        raise DTypeError(f"heat_map: values have dtype {values.dtype}, but must be real numbers.")
    facts = f"shape {values.shape}, {values.dtype}"
    return card("array", title, facts, *drawn(values[sample(values.shape)], values.shape))


def sample(shape: Shape) -> tuple[Any, ...]:
    """The index of what is shown: the first matrix, thinned to the size of a picture."""
    if not all(shape):
        return (...,)
    index: list[Any] = [0] * len(shape[:-2])
    limits = (MOST_ROWS, MOST_COLUMNS) if len(shape) > 1 else (MOST_COLUMNS,)
    for length, limit in zip(shape[-2:], limits, strict=False):
        index.append(slice(None, None, ceil_div(length, limit)))
    return (*index, ...)


def drawn(sampled: NDArray, shape: Shape) -> list[Html]:
    """The map and its legend, for the `sample` of an array of `shape`."""
    if not sampled.size:
        return []
    exact = np.atleast_2d(sampled)
    values = exact.astype(np.float64)
    finite = np.isfinite(values)
    largest = float(np.abs(values[finite]).max(initial=0))
    levels = np.where(finite, values, 0) / (largest or 1)
    small = len(values) <= _TABLE_ROWS and values.shape[1] <= _TABLE_COLUMNS
    parts = [_numbers(exact, levels, finite)] if small else [_picture(levels, finite), _legend(largest, finite)]
    if sampled.shape != shape:
        index = ", ".join(map(_as_typed, sample(shape)[:-1]))
        parts.append(note("Showing ", tag("code", f"[{index}]"), "."))
    return parts


def _as_typed(item: int | slice) -> str:
    if not isinstance(item, slice):
        return str(item)
    return ":" if item.step == 1 else f"::{item.step}"


def _numbers(values: NDArray, levels: NDArray, finite: NDArray) -> Html:
    def cell(value: Any, level: float, is_finite: bool) -> Html:
        colour = rgba(ORANGE if level > 0 else BLUE, 0.55 * abs(level)) if is_finite else rgba(_NOT_FINITE, 0.55)
        text = str(value) if values.dtype.kind in "biu" else f"{float(value):.4g}"
        return tag("td", text, style=f"padding:3px 8px;text-align:right;border:{RULE};background-color:{colour}")

    rows = zip(values, levels, finite, strict=True)
    return grid(tag("tr", *map(cell, *row), style="background-color:transparent") for row in rows)


def _picture(levels: NDArray, finite: NDArray) -> Html:
    rows, columns = levels.shape
    zoom = max(min(_WIDTH // columns, _HEIGHT // rows, 24), 1)
    width = columns * (zoom if columns * zoom >= 96 else 96 // columns)
    height = rows * (zoom if rows * zoom >= 24 else 24 // rows)
    indices = np.where(finite, np.rint(127 * levels) + 127, 255)
    # Enlarged here, as browsers would blur the cells. Repeats cost next to nothing once compressed.
    return _image(indices.repeat(height // rows, 0).repeat(width // columns, 1), "Heat map", f"border:{RULE}")


def _legend(largest: float, finite: NDArray) -> Html:
    scale = _image(np.tile(np.arange(0, 255, 2), (10, 1)), "Colour scale", "margin:0 6px;display:inline")
    not_finite = finite.size - np.count_nonzero(finite)
    remark = f" · {not_finite:,} NaN or infinite, in magenta" if not_finite else ""
    # Unlike negation, the subtraction never shows -0.
    return note(f"{0 - largest:.4g}", scale, f"{largest:.4g}", remark)


def _image(indices: NDArray, description: str, style: str) -> Html:
    """A PNG whose palette runs from blue through clear at 127 to orange. 255 marks what is not finite."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    height, width = indices.shape
    lines = np.pad(indices.astype(np.uint8), ((0, 0), (1, 0)))  # Each starts with its filter, which is none.
    opacities = [round(255 * abs(level / 127 - 1) ** 0.75) for level in range(255)]
    chunks = (
        chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 3, 0, 0, 0)),
        chunk(b"PLTE", bytes(BLUE * 127 + ORANGE * 128 + _NOT_FINITE)),
        chunk(b"tRNS", bytes([*opacities, 255])),
        chunk(b"IDAT", zlib.compress(lines.tobytes())),
        chunk(b"IEND", b""),
    )
    encoded = base64.b64encode(b"".join([b"\x89PNG\r\n\x1a\n", *chunks])).decode()
    return tag("img", src=f"data:image/png;base64,{encoded}", alt=description, style=f"max-width:100%;{style}")
