"""A model's download that goes wrong is an OSError. test_notebooks_no_webgpu.py tries the same in a browser."""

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


def attempt(endpoint, patience, cache):
    return f"""
import os
from pathlib import Path
from unittest import mock
from linmat_notebooks.hub import download

async def attempt():
    settings = dict(HF_ENDPOINT={endpoint!r}, HF_HUB_DOWNLOAD_TIMEOUT={patience!r}, XDG_CACHE_HOME={str(cache)!r})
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


@failures
def test_failed_download_raises_and_keeps_nothing(hub, tmp_path, endpoint, patience, reason):
    code = f"{attempt(f'{hub}/{endpoint}', patience, tmp_path)}\nimport asyncio; asyncio.run(attempt())"
    check(subprocess.check_output([sys.executable, "-c", code], cwd=NOTEBOOKS, text=True), reason)
