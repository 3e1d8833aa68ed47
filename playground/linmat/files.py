"""Replacing a file so that a failure, or another process, never sees half of it."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path`, with its permissions, if the block ends without an error."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f"linmat-{secrets.token_hex(8)}.partial")
    try:
        with open(partial, "xb") as file:
            yield file
        if target.exists():
            shutil.copymode(target, partial)
        os.replace(partial, target)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
