"""Single files from the Hugging Face Hub, whose own client does not run in a browser."""

from __future__ import annotations

import asyncio
import contextlib
import http.client
import os
import sys
import tempfile
import urllib.error
import urllib.request
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any

from ..core.cache import folder as cache_folder
from ..core.errors import DownloadError
from ..core.progress import bar

_BROWSER_CACHE = "linmat-models"
_PIECE_BYTES = 1 << 24

Chunks = AsyncGenerator[tuple[bytes, int | None]]
"""Each piece of a file, with the whole file's size if that is known."""


class MissingFileError(DownloadError):
    """The Hub answered that it has no such file."""


def address(repository: str, name: str) -> str:
    return f"{os.environ.get('HF_ENDPOINT', 'https://huggingface.co').rstrip('/')}/{repository}/resolve/main/{name}"


def _path(repository: str, name: str) -> Path:
    return cache_folder() / repository / name


async def download(repository: str, name: str, *, progress: bool = True) -> Path:
    """Fetch a model's file, unless it was kept from an earlier time, and return its path.

    Raises an OSError if the download fails or stalls. HF_ENDPOINT names a mirror and HF_HUB_DOWNLOAD_TIMEOUT the
    seconds of silence that count as a stall, as they do for the Hub's client.
    """
    path, url = _path(repository, name), address(repository, name)
    if path.exists():
        return path
    patience = float(os.environ.get("HF_HUB_DOWNLOAD_TIMEOUT", 10))
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        partial = Path(scratch, path.name)
        try:
            if sys.platform == "emscripten":
                await _download_in_browser(url, partial, patience, progress)
            else:
                await _save(_fetch_natively(url, patience), partial, progress)
        except OSError as error:
            reason = f"nothing came for {patience:g} s" if isinstance(error, TimeoutError) else error
            missing = isinstance(error, MissingFileError) or (
                isinstance(error, urllib.error.HTTPError) and error.code == 404
            )
            raise (MissingFileError if missing else DownloadError)(f"could not download {url}: {reason}") from error
        partial.replace(path)
    return path


async def forget(repository: str, name: str) -> None:
    """Delete what `download` kept of a file."""
    _path(repository, name).unlink(missing_ok=True)
    if sys.platform == "emscripten" and (cache := await _browser_cache()):
        await cache.delete(address(repository, name))


async def _save(chunks: Chunks, path: Path, show: bool) -> None:
    with path.open("wb") as file, contextlib.ExitStack() as stack:
        progress = None
        async for chunk, total in chunks:
            if progress is None:
                progress = stack.enter_context(bar(total, f"{path.name:17}", show=show, unit="B", unit_scale=True))
            progress.update(file.write(chunk))


async def _browser_cache() -> Any:
    """Cache Storage outlives the tab. A page on plain http has none, and a private window may refuse it."""
    import js
    from pyodide.ffi import JsException

    with contextlib.suppress(AttributeError, JsException):
        return await js.caches.open(_BROWSER_CACHE)
    return None


async def restore(url: str, path: Path) -> bool:
    """Writes what the browser keeps under `url` to `path`. False if there is nothing, or it cannot be read."""
    from pyodide.ffi import JsException

    with contextlib.suppress(JsException, OSError):
        if (cache := await _browser_cache()) and (kept := await cache.match(url)):
            await _save(_read(kept, None), path, show=False)
            return True
    return False


async def keep(url: str, path: Path) -> bool:
    """Whether the browser agreed to keep the file under `url`."""
    import js
    from pyodide.ffi import JsException, to_js

    with contextlib.suppress(JsException), path.open("rb") as file:
        if cache := await _browser_cache():
            pieces = js.Array.new()
            while piece := file.read(_PIECE_BYTES):
                pieces.push(to_js(piece))
            await cache.put(url, js.Response.new(js.Blob.new(pieces)))
            return True
    return False


async def _download_in_browser(url: str, path: Path, patience: float, show: bool) -> None:
    if await restore(url, path):
        note = "kept in this browser from an earlier visit"
    else:
        await _save(_resuming(url, patience), path, show)
        if await keep(url, path):
            return
        note = "this browser would not store it, so the next visit downloads it again"
    if show:
        print(f"{path.name}: {note}")


async def _resuming(url: str, patience: float) -> Chunks:
    """After a break it asks for the rest, for as long as each try brings something."""
    received, total, failure = 0, None, None
    while True:
        before = received
        try:
            async for chunk, size in _fetch_in_browser(url, received, total, patience):
                total = total or size
                received += len(chunk)
                yield chunk, total
            return
        except OSError as error:
            if received == before:
                raise failure or error from None
            failure = error


async def _fetch_in_browser(url: str, start: int, total: int | None, patience: float) -> Chunks:
    import js
    from pyodide.ffi import JsException

    controller, headers = js.AbortController.new(), js.Headers.new()
    if start:
        headers.set("Range", f"bytes={start}-")
    try:
        # With the HTTP cache, a retry would wait behind a request that hangs. The Hub refuses some hosts' Referer.
        request = js.fetch(
            url, signal=controller.signal, headers=headers, cache="no-store", referrerPolicy="no-referrer"
        )
        response = await asyncio.wait_for(request, patience)
        if not response.ok:
            raise (MissingFileError if response.status == 404 else OSError)(f"HTTP error {response.status}")
        if start and (response.status != 206 or start + (_length(response) or 0) != total):
            raise OSError("the server did not send the rest")
        async for piece in _read(response, patience):
            yield piece
    except JsException as error:
        raise OSError(error.message) from error
    finally:
        controller.abort()


def _length(response: Any) -> int | None:
    return int(response.headers.get("Content-Length") or 0) or None


async def _read(response: Any, patience: float | None) -> Chunks:
    total, reader = _length(response), response.body.getReader()
    while not (piece := await asyncio.wait_for(reader.read(), patience)).done:
        yield piece.value.to_bytes(), total


async def _fetch_natively(url: str, patience: float) -> Chunks:
    try:
        with urllib.request.urlopen(url, timeout=patience) as response:
            total = response.length
            while chunk := response.read(1 << 20):
                yield chunk, total
            # A read of a given size does not notice that the connection closed early.
            if response.length:
                raise OSError(f"the last {response.length} bytes never came")
    except http.client.HTTPException as error:
        raise OSError(repr(error)) from error
