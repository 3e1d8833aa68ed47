"""Replacing a file so that a failure, or another process, never sees half of it."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: str | os.PathLike[str], *, durable: bool = False) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path`, with its permissions, if the block ends without an error.

    A `durable` file is on the disk before that, so a power cut leaves the old one or the new one.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        # A device or a pipe is written to, and must stay what it is.
        with open(target, "wb") as file:
            yield file
        return
    partial = target.with_name(f"linmat-{secrets.token_hex(8)}.partial")
    try:
        with open(partial, "xb") as file:
            yield file
            if durable:
                _reach_the_disk(file)
        if target.exists():
            shutil.copymode(target, partial)
        os.replace(partial, target)
    except BaseException as error:
        with suppress(OSError):
            partial.unlink()
        if isinstance(error, OSError) and error.filename == os.fspath(partial):
            error.filename = os.fspath(path)
        raise


def _reach_the_disk(file: BinaryIO) -> None:
    file.flush()
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
            raise
