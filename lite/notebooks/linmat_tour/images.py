"""Matrices as pictures, side by side."""

import base64
import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from linmat.display.markup import Html, note, tag

# From the colour of the lowest value to that of the highest.
_DUSK = np.array([(12, 16, 48), (38, 70, 150), (150, 90, 160), (240, 140, 70), (255, 245, 215)])


@dataclass(frozen=True, repr=False)
class Pictures:
    captions: tuple[str, ...]
    markup: Html

    def __repr__(self) -> str:
        return f"<Pictures: {'; '.join(self.captions)}>"

    def _repr_html_(self) -> str:
        return str(self.markup)


def pictures(images: Mapping[str, ArrayLike], *, limits: tuple[float, float] | None = None) -> Pictures:
    """Each matrix above its caption. `limits` are the values of the darkest and the lightest colour."""
    # Three fit side by side on a laptop.
    figures, width = [], 256 if len(images) < 3 else 224
    for caption, image in images.items():
        values = np.nan_to_num(np.asarray(image, np.float32)).astype(np.float64)
        low, high = limits or (values.min(), values.max())
        levels = np.rint(255 * np.clip((values - low) / (high - low or 1), 0, 1))
        # Enlarged here, because a browser would blur the cells.
        zoom = -(-2 * width // levels.shape[1])
        encoded = base64.b64encode(_png(levels.repeat(zoom, 0).repeat(zoom, 1))).decode()
        picture = tag(
            "img", src=f"data:image/png;base64,{encoded}", alt=caption, style=f"width:{width}px;max-width:100%"
        )
        figures.append(tag("div", picture, note(caption), style="display:inline-block;margin:4px 12px 0 0"))
    return Pictures(tuple(images), tag("div", *figures, class_="linmat-pictures"))


def _png(levels: NDArray[np.float64]) -> bytes:
    stops = np.linspace(0, 255, len(_DUSK))
    palette = np.stack([np.interp(np.arange(256), stops, channel) for channel in _DUSK.T], axis=1)
    # A zero before each row says that it is not filtered.
    rows = np.insert(levels.astype(np.uint8), 0, 0, axis=1)
    parts = [
        b"IHDR" + struct.pack(">2I5B", *levels.shape[::-1], 8, 3, 0, 0, 0),
        b"PLTE" + palette.astype(np.uint8).tobytes(),
        b"IDAT" + zlib.compress(rows.tobytes()),
        b"IEND",
    ]
    framed = ((len(part) - 4).to_bytes(4) + part + zlib.crc32(part).to_bytes(4) for part in parts)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
