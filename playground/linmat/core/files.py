"""Replacing a file so that a failure, or another process, never sees half of it."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_ABANDONED_SECONDS = 24 * 3600
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY)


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
    _clear_abandoned(target.parent)
    partial = target.with_name(f"linmat-{secrets.token_hex(8)}.partial")
    claim = ExitStack()
    try:
        with _claimed(partial, claim) as file:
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
    finally:
        claim.close()


def _lock(descriptor: int, wait: bool) -> bool:
    """Whether it got the file's lock, which the system releases when its holder dies. Not every system has them."""
    if sys.platform in ("emscripten", "win32"):
        return False
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError:
        return False
    return True


def _claimed(partial: Path, claim: ExitStack) -> BinaryIO:
    """The new file, locked until `claim` closes."""
    while True:
        file = open(partial, "xb")  # noqa: SIM115
        if not _lock(file.fileno(), wait=True):
            return file
        claim.callback(os.close, os.dup(file.fileno()))
        if partial.exists():
            return file
        # Another save took it for abandoned before it was locked.
        file.close()


def _clear_abandoned(folder: Path) -> None:
    """Removes what killed processes left. Without locks, only its age shows that a file is abandoned."""
    for partial in folder.glob(f"linmat-{'[0-9a-f]' * 16}.partial"):
        with suppress(OSError):
            with open(partial, "r+b") as file:
                if _lock(file.fileno(), wait=False):
                    partial.unlink()
            if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                partial.unlink()


def _reach_the_disk(file: BinaryIO) -> None:
    file.flush()
    if sys.platform == "darwin":
        import fcntl

        # There fsync stops at the drive's cache. Some file systems have only that.
        try:
            fcntl.fcntl(file.fileno(), fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
