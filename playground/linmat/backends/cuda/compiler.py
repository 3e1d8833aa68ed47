"""Compiles the files in native/cuda with NVRTC, and keeps the results on disk."""

from __future__ import annotations

import contextlib
import hashlib
import os
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from ...core.cache import folder, write_atomically
from ...core.errors import DeviceError
from .kernel import Source

_MAX_CACHED_FILES = 2048
_DIGEST_BYTES = 32


def _call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise DeviceError(f"{function.__name__} failed: {status.name}")
    return results[0] if len(results) == 1 else results


@cache
def version() -> tuple[int, int]:
    major, minor = _call(nvrtc.nvrtcVersion)
    return major, minor


@cache
def architectures() -> list[int]:
    return list(_call(nvrtc.nvrtcGetSupportedArchs))


@cache
def _files() -> dict[str, bytes]:
    sources = resources.files("linmat.native") / "cuda"
    return {file.name: file.read_bytes() for file in sources.iterdir() if file.name.endswith((".cu", ".cuh"))}


def _headers() -> dict[str, bytes]:
    return {name: text for name, text in sorted(_files().items()) if name.endswith(".cuh")}


def image(source: Source, capability: int, *, rebuild: bool = False) -> bytes:
    """The loadable code for a card. A cache that is damaged, or cannot be written, only costs time."""
    identity = repr((source, capability, version(), _files()[source.filename], _headers()))
    path = folder() / "cuda" / hashlib.sha256(identity.encode()).hexdigest()
    with contextlib.suppress(OSError):
        stored = b"" if rebuild else path.read_bytes()
        if stored[:_DIGEST_BYTES] == hashlib.sha256(stored[_DIGEST_BYTES:]).digest():
            return stored[_DIGEST_BYTES:]
    code = build(source, capability)
    if write_atomically(path, hashlib.sha256(code).digest() + code):
        with contextlib.suppress(OSError):
            _trim(path.parent)
    return code


def _trim(place: Path) -> None:
    files = list(place.iterdir())
    if len(files) > _MAX_CACHED_FILES:
        for old in sorted(files, key=os.path.getmtime)[: _MAX_CACHED_FILES // 4]:
            old.unlink(missing_ok=True)


def build(source: Source, capability: int) -> bytes:
    """Machine code, or for a card newer than this NVRTC, PTX that the driver finishes."""
    known = max(arch for arch in architectures() if arch <= capability)
    exact = known == capability
    # Instructions that only one generation has need a target of their own.
    suffix = "a" if ("WARPGROUPS", "1") in source.defines else ""
    options = [f"--gpu-architecture={'sm' if exact else 'compute'}_{known}{suffix}", "--std=c++17", "-default-device"]
    # NVRTC splits an option at its commas, so the variant comes as a header.
    variant = "".join(f"#define {name} {value}\n" for name, value in source.defines).encode()
    headers = {**_headers(), "variant.cuh": variant}
    options.append("--pre-include=variant.cuh")
    names = [name.encode() for name in headers]
    text = _files()[source.filename]
    program = _call(nvrtc.nvrtcCreateProgram, text, source.filename.encode(), len(names), list(headers.values()), names)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = _fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program)
            raise DeviceError(f"compiling {source} failed ({status.name}):\n{log[:-1].decode(errors='replace')}")
        if exact:
            return _fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program)
        return _fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX, program)
    finally:
        _call(nvrtc.nvrtcDestroyProgram, program)


def _fetch(get_size: Any, get: Any, program: Any) -> bytes:
    content = bytearray(_call(get_size, program))
    _call(get, program, content)
    return bytes(content)
