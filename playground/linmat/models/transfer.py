"""One file over HTTP, with `fetch` in a browser and urllib elsewhere."""

from __future__ import annotations

import asyncio
import contextlib
import email.utils
import http.client
import re
import sys
import time
import urllib.error
import urllib.request
from collections.abc import AsyncGenerator
from typing import Any

from ..core.errors import DownloadError

Chunks = AsyncGenerator[tuple[bytes, int | None]]
"""Each piece of a file, with the whole file's size if that is known."""

_MOST_WAITS = 3
_LONGEST_WAIT = 300
"""The Hub counts requests over five minutes."""
_FIRST_WAIT = 10
"""If the server names no time, or hides it from other sites' pages. It doubles each time."""
_LOGIN_PAGE = "a web page came in place of the file. If this network has a login page, sign in there first"


class MissingFileError(DownloadError):
    """The Hub answered that it has no such file."""


class _TooManyRequestsError(OSError):
    def __init__(self, seconds: float | None) -> None:
        super().__init__("HTTP error 429")
        self.seconds = seconds


def is_web_page(start: bytes) -> bool:
    """Whether a file that starts so is HTML. A vocabulary or a chat template may start with `<s>` or the like."""
    return bool(re.match(rb"(\xef\xbb\xbf)?\s*<(!--|(!doctype|\?xml|html|head|body|meta|script)[\s>])", start, re.I))


async def fetch(url: str, patience: float) -> Chunks:
    """Raises an OSError if it fails, or is silent for `patience` seconds. It waits when the server asks it to.

    After a break, a browser asks for the rest, for as long as each try brings something.
    """
    in_browser = sys.platform == "emscripten"
    received, total, failure, waits = 0, None, None, 0
    while True:
        before = received
        attempt = _in_browser(url, received, total, patience) if in_browser else _natively(url, patience)
        try:
            async with contextlib.aclosing(attempt):
                async for chunk, size in attempt:
                    if not received and is_web_page(chunk):
                        raise OSError(_LOGIN_PAGE)
                    total = total or size
                    received += len(chunk)
                    yield chunk, total
            return
        except _TooManyRequestsError as refusal:
            await _wait(refusal.seconds, waits)
            waits += 1
        except OSError as error:
            if received == before or not in_browser:
                raise failure or error from None
            failure = error


async def _wait(asked: float | None, earlier_waits: int) -> None:
    seconds = _FIRST_WAIT * 2**earlier_waits if asked is None else asked
    if earlier_waits == _MOST_WAITS or seconds > _LONGEST_WAIT:
        when = "a few minutes" if asked is None else f"{asked:.0f} s"
        raise OSError(f"the server has had too many requests from this network (HTTP error 429). Try again in {when}")
    print(f"The server has had too many requests from this network. Trying again in {seconds:.0f} s.", flush=True)
    await asyncio.sleep(seconds)


def _check(status: int, headers: Any) -> None:
    if status == 429:
        raise _TooManyRequestsError(_time_asked_for(headers))
    if status == 511 or (status == 200 and (headers.get("Content-Type") or "").startswith("text/html")):
        raise OSError(_LOGIN_PAGE)
    if status >= 300:
        raise (MissingFileError if status == 404 else OSError)(f"HTTP error {status}")


def _time_asked_for(headers: Any) -> float | None:
    # The Hub's form is `"resolvers";r=0;t=55`: no requests remain, for 55 whole seconds and part of another.
    if found := re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit") or ""):
        return float(found[1]) + 1
    after = (headers.get("Retry-After") or "").strip()
    if after.isdecimal():
        return float(after)
    with contextlib.suppress(ValueError):
        return max(email.utils.parsedate_to_datetime(after).timestamp() - time.time(), 0)
    return None


async def _in_browser(url: str, start: int, total: int | None, patience: float) -> Chunks:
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
        _check(response.status, response.headers)
        if start and (response.status != 206 or start + (_length(response) or 0) != total):
            raise OSError("the server did not send the rest")
        async for piece in read(response, patience):
            yield piece
    except JsException as error:
        # A page is not told why. A redirection to a login page ends here too.
        raise OSError(f"{error.message}. Check that you are online, and signed in if this network asks") from error
    finally:
        controller.abort()


def _length(response: Any) -> int | None:
    return int(response.headers.get("Content-Length") or 0) or None


async def read(response: Any, patience: float | None) -> Chunks:
    """The body of a browser's `Response`."""
    total, reader = _length(response), response.body.getReader()
    while not (piece := await asyncio.wait_for(reader.read(), patience)).done:
        yield piece.value.to_bytes(), total


async def _natively(url: str, patience: float) -> Chunks:
    try:
        with urllib.request.urlopen(url, timeout=patience) as response:
            _check(response.status, response.headers)
            total = response.length
            while chunk := response.read(1 << 20):
                yield chunk, total
            # A read of a given size does not notice that the connection closed early.
            if response.length:
                raise OSError(f"the last {response.length} bytes never came")
    except urllib.error.HTTPError as error:
        with error:
            _check(error.code, error.headers)
        raise
    except http.client.HTTPException as error:
        raise OSError(repr(error)) from error
