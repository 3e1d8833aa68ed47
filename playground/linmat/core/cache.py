"""The folder for what can be made again: kernels, tuning results and downloads. Losing it only costs time."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path

from .files import replacing


def folder() -> Path:
    """`LINMAT_CACHE_DIR`, or `linmat` in the user's cache folder. It need not exist yet."""
    if chosen := os.environ.get("LINMAT_CACHE_DIR"):
        return Path(chosen)
    if sys.platform == "emscripten":
        # A browser has no platformdirs. Its home folder is in memory, so nothing lands on the notebook drive.
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "linmat")
    import platformdirs.unix  # Slow to import.

    # Macs keep theirs in ~/.cache too. In ~/Library/Caches, platformdirs would not find the tuning results.
    layout = platformdirs.PlatformDirs if sys.platform == "win32" else platformdirs.unix.Unix
    return layout("linmat", appauthor=False, opinion=False).user_cache_path


def write_atomically(path: Path, data: bytes) -> bool:
    """Whether `path` now holds `data`. Its folder is made, and other processes see the old file or the new one."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(data)
        return True
    return False
