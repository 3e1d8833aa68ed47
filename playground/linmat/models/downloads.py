"""Single files from the Hugging Face Hub, whose own client does not run in a browser."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from ..core.cache import folder as cache_folder
from ..core.errors import DownloadError
from ..core.progress import bar
from . import transfer
from .transfer import Chunks, MissingFileError

_BROWSER_CACHE = "linmat-models"
_PIECE_BYTES = 1 << 24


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
    if path.exists() and not _holds_web_page(path):
        return path
    patience = float(os.environ.get("HF_HUB_DOWNLOAD_TIMEOUT", 10))
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        partial = Path(scratch, path.name)
        try:
            if sys.platform == "emscripten":
                await _download_in_browser(url, partial, patience, progress)
            else:
                await _save(transfer.fetch(url, patience), partial, progress)
        except OSError as error:
            reason = f"nothing came for {patience:g} s" if isinstance(error, TimeoutError) else error
            kind = MissingFileError if isinstance(error, MissingFileError) else DownloadError
            raise kind(f"could not download {url}: {reason}") from error
        partial.replace(path)
    return path


def _holds_web_page(path: Path) -> bool:
    """Earlier versions kept a network's login page as if it were the file."""
    with path.open("rb") as file:
        return transfer.is_web_page(file.read(1024))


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
            await _save(transfer.read(kept, None), path, show=False)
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
    if await restore(url, path) and not _holds_web_page(path):
        note = "kept in this browser from an earlier visit"
    else:
        await _save(transfer.fetch(url, patience), path, show)
        if await keep(url, path):
            return
        note = "this browser would not store it, so the next visit downloads it again"
    if show:
        print(f"{path.name}: {note}")
