"""A model's download that goes wrong is an OSError, and the next try works.

test_notebooks_no_webgpu.py tries the same in a browser.
"""

import re
import subprocess
import sys

import pytest
from lite import NOTEBOOKS

from . import servers

failures = pytest.mark.parametrize(
    ("endpoint", "patience", "reason"),
    [
        ("missing", "60", "404"),
        ("cut", "60", "could not download"),
        ("silent", "1", "nothing came for 1 s"),
        ("stalled", "1", "nothing came for 1 s"),
    ],
)


FILE = (200, {}, b"<s> the file")
LOGIN = "a web page came in place of the file. If this network has a login page, sign in"
BUSY = "too many requests from this network"
# What the server says to each request in turn, and what each try then shows.
RECOVERIES = {
    "hang": ([None, FILE], ["Refused: .*nothing came for 2 s", ""]),
    "login": ([(200, {"Content-Type": "text/html"}, b"Sign in"), FILE], [f"Refused: .*{LOGIN}", ""]),
    "untyped-login": ([(200, {}, b"\n<!DOCTYPE html>Sign in"), FILE], [f"Refused: .*{LOGIN}", ""]),
    "511": ([(511, {}, b""), FILE], [f"Refused: .*{LOGIN}", ""]),
    "429": ([(429, {"Retry-After": "1"}, b""), FILE], [f"{BUSY}. Trying again in 1 s"]),
    "429-date": ([(429, {"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}, b""), FILE], ["Trying again in 0 s"]),
    "429-hub": ([(429, {"RateLimit": '"resolvers";r=0;t=0'}, b""), FILE], ["Trying again in 1 s"]),
    "429-long": ([(429, {"Retry-After": "3600"}, b""), FILE], [f"Refused: .*{BUSY}.*Try again in 3600 s", ""]),
    "429-again": ([*[(429, {"Retry-After": "0"}, b"")] * 4, FILE], [f"Refused: .*{BUSY}", ""]),
}


def attempt(endpoint, patience, cache):
    return f"""
import os
from pathlib import Path
from unittest import mock
from linmat_notebooks.hub import download

async def attempt():
    settings = dict(HF_ENDPOINT={endpoint!r}, HF_HUB_DOWNLOAD_TIMEOUT={patience!r}, LINMAT_CACHE_DIR={str(cache)!r})
    try:
        with mock.patch.dict(os.environ, settings):
            await download({servers.REPOSITORY!r}, {servers.MODEL_FILE!r})
    except OSError as error:
        print("Refused:", error)
    print("Kept:", [path.name for path in Path({str(cache)!r}).rglob("*") if path.is_file()])
"""


def check(shown, reason):
    assert reason in shown.partition("Refused:")[2], shown
    assert "Kept: []" in shown, shown


def check_recovery(name, run, cache):
    """`run` runs the code of one `attempt`, and returns what it printed."""
    answers, tries = RECOVERIES[name]
    with servers.answering(answers) as (url, requests):
        for words in tries:
            # A port may come up again, and a browser keeps files by their address.
            shown = run(attempt(f"{url}/{name}", "2" if answers[len(requests)] is None else "60", cache))
            assert re.search(words, shown), shown
            assert ("Kept: []" if "Refused" in words else f"Kept: [{servers.MODEL_FILE!r}]") in shown, shown
    assert len(requests) == len(answers)
    assert not any("Referer" in headers for headers in requests)
    return requests


def natively(code):
    command = [sys.executable, "-c", f"{code}\nimport asyncio; asyncio.run(attempt())"]
    return subprocess.check_output(command, cwd=NOTEBOOKS, text=True)


@failures
def test_failed_download_raises_and_keeps_nothing(hub, tmp_path, endpoint, patience, reason):
    check(natively(attempt(f"{hub}/{endpoint}", patience, tmp_path)), reason)


@pytest.mark.parametrize("name", RECOVERIES)
def test_download_recovers(name, tmp_path):
    check_recovery(name, natively, tmp_path)


def test_login_page_that_an_earlier_version_kept_is_replaced(tmp_path):
    kept = tmp_path / servers.REPOSITORY / servers.MODEL_FILE
    kept.parent.mkdir(parents=True)
    kept.write_text("<html>Sign in</html>")
    with servers.answering([FILE]) as (url, _):
        natively(attempt(url, "60", tmp_path))
    assert kept.read_bytes() == FILE[2]
