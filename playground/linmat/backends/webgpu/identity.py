"""What a browser's adapter is. Firefox names none and Safari calls each "apple", so there its traits must tell."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_DESKTOP_TEXTURES = "texture-compression-bc"
_MOBILE_TEXTURES = "texture-compression-astc"
_OLDER_MOBILE_TEXTURES = "texture-compression-etc2"
_WORKGROUP_BYTES = "maxComputeWorkgroupStorageSize"

# Only what the hardware decides. Each release of a browser adds other features, and would lose the tuning with them.
_KEY_FEATURES = (_DESKTOP_TEXTURES, _MOBILE_TEXTURES, _OLDER_MOBILE_TEXTURES, "shader-f16")
_KEY_LIMITS = (
    _WORKGROUP_BYTES,
    "maxComputeInvocationsPerWorkgroup",
    "maxBufferSize",
    "maxStorageBufferBindingSize",
    "maxTextureDimension2D",
    "minStorageBufferOffsetAlignment",
)

# By the least and the most threads of a subgroup. A browser that does not tell says 4 and 128.
_BY_SUBGROUPS = {(32, 32): "nvidia", (32, 64): "amd", (64, 64): "amd", (8, 32): "intel", (16, 32): "intel"}


class Identity(NamedTuple):
    """What browser.js learns of an adapter without opening it."""

    name: str
    fallback: bool
    features: Sequence[str]
    limits: Mapping[str, int]
    subgroups: Sequence[int]
    user_agent: str

    @property
    def is_anonymous(self) -> bool:
        return set(self.name.lower().split()) <= {"apple"}

    @property
    def is_software(self) -> bool:
        return self.fallback or bool(re.search("swiftshader|llvmpipe", self.name, re.IGNORECASE))

    @property
    def description(self) -> str:
        return f"{self.name or 'GPU'} (browser)"

    @property
    def key(self) -> str:
        """What its tuning is kept under."""
        if not self.is_anonymous:
            return self.name
        features = [feature for feature in _KEY_FEATURES if feature in self.features]
        limits = [str(self.limits.get(limit)) for limit in _KEY_LIMITS]
        return " ".join([self.family or "", *features, *limits])

    @property
    def family(self) -> str | None:
        """The likeliest of `tuning.FAMILIES` for an anonymous adapter. None for one whose name tells."""
        if not self.is_anonymous:
            return None
        if self.is_software:
            return "software"
        on_desktop, on_mobile = _DESKTOP_TEXTURES in self.features, _MOBILE_TEXTURES in self.features
        if re.search("Android|iPhone", self.user_agent) or (on_mobile and not on_desktop):
            return "mobile"
        if self.name or "Macintosh" in self.user_agent:
            # A Mac without them has Intel's or AMD's GPU, and Metal gives those two the same limits.
            return "apple" if on_mobile else "portable"
        if _OLDER_MOBILE_TEXTURES in self.features and on_desktop:
            return "intel"
        # Vulkan tells the GPU's own workgroup memory. DX12 gives every GPU 32 KiB.
        by_memory = {48 << 10: "nvidia", 64 << 10: "amd"}.get(self.limits[_WORKGROUP_BYTES], "portable")
        least, most = self.subgroups
        return _BY_SUBGROUPS.get((least, most), by_memory)
