"""Read and write wheels and other zip files whole."""

import zipfile
from pathlib import Path


def read(archive: Path) -> dict[str, bytes]:
    with zipfile.ZipFile(archive) as opened:
        return {name: opened.read(name) for name in opened.namelist() if not name.endswith("/")}


def write(archive: Path, files: dict[str, bytes]) -> Path:
    with zipfile.ZipFile(archive, "w") as opened:
        for name, data in files.items():
            # A ZipInfo has a fixed date, so the same files get the same address, and stay in visitors' caches.
            opened.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return archive
