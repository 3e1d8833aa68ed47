"""Download a file from the Hugging Face Hub, whose own client does not run in a browser."""

import asyncio
import contextlib
import http.client
import os
import sys
import tempfile
import urllib.request
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any

from linmat.core.progress import bar

_BROWSER_CACHE = "linmat-models"

Chunks = AsyncGenerator[tuple[bytes, int | None]]
"""Each piece of a file, with the whole file's size if that is known."""


def address(repository: str, name: str) -> str:
    return f"{os.environ.get('HF_ENDPOINT', 'https://huggingface.co').rstrip('/')}/{repository}/resolve/main/{name}"


def _path(repository: str, name: str) -> Path:
    # In a browser the home folder is in memory, so nothing lands on the notebook drive.
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "linmat", repository, name)


async def download(repository: str, name: str) -> Path:
    """Fetch a model's file, unless it was kept from an earlier time, and return its path.

    Raises OSError if the download fails or stalls. HF_ENDPOINT names a mirror and HF_HUB_DOWNLOAD_TIMEOUT the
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
                await _download_in_browser(url, partial, patience)
            else:
                await _save(_fetch_natively(url, patience), partial)
        except OSError as error:
            reason = f"nothing came for {patience:g} s" if isinstance(error, TimeoutError) else error
            raise OSError(f"could not download {url}: {reason}") from error
        partial.replace(path)
    return path


async def forget(repository: str, name: str) -> None:
    """Delete what `download` kept of a file."""
    _path(repository, name).unlink(missing_ok=True)
    if sys.platform == "emscripten" and (cache := await _browser_cache()):
        await cache.delete(address(repository, name))


async def _save(chunks: Chunks, path: Path, show: bool = True) -> None:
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


async def _download_in_browser(url: str, path: Path, patience: float) -> None:
    import js
    from pyodide.ffi import JsException

    cache = await _browser_cache()
    # A kept copy that cannot be read is fetched anew.
    with contextlib.suppress(JsException, OSError):
        if cache and (kept := await cache.match(url)):
            await _save(_read(kept, patience, js.Array.new()), path, show=False)
            print(f"{path.name}: kept in this browser from an earlier visit")
            return

    controller, pieces = js.AbortController.new(), js.Array.new()
    try:
        response = await asyncio.wait_for(js.fetch(url, signal=controller.signal), patience)
        if not response.ok:
            raise OSError(f"HTTP error {response.status}")
        await _save(_read(response, patience, pieces), path)
    except JsException as error:
        raise OSError(error.message) from error
    finally:
        controller.abort()
    with contextlib.suppress(JsException):
        if cache:
            await cache.put(url, js.Response.new(js.Blob.new(pieces)))
            return
    print(f"{path.name}: this browser would not store it, so the next visit downloads it again")


async def _read(response: Any, patience: float, pieces: Any) -> Chunks:
    total, reader = int(response.headers.get("Content-Length") or 0) or None, response.body.getReader()
    while not (piece := await asyncio.wait_for(reader.read(), patience)).done:
        pieces.push(piece.value)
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
