"""Fetch Pyodide from npm and the kernel's wheels from PyPI, once."""

import hashlib
import json
import sys
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jupyterlite_pyodide_kernel.constants import PYODIDE_LOCK, PYODIDE_VERSION

from . import CACHE, LITE, archives
from .commands import run

RUNTIME_FILES = ("pyodide.mjs", "pyodide.asm.mjs", "pyodide.asm.wasm", "python_stdlib.zip", PYODIDE_LOCK)
PINS = LITE / "wheels.txt"
MARKUPSAFE = "3.0.4"


def runtime() -> Path:
    """The folder with the Pyodide release that the kernel was made for."""

    def fetch(folder: Path) -> None:
        run("npm", "pack", f"pyodide@{PYODIDE_VERSION}", cwd=folder)
        (tarball,) = folder.iterdir()
        with tarfile.open(tarball) as archive:
            for name in RUNTIME_FILES:
                member = archive.extractfile(f"package/{name}")
                assert member is not None
                (folder / name).write_bytes(member.read())
        tarball.unlink()

    return cached(f"pyodide-{PYODIDE_VERSION}", fetch)


def runtime_lock() -> dict[str, Any]:
    """That release's own lock file, which lists the packages of its distribution."""
    lock: dict[str, Any] = json.loads((runtime() / PYODIDE_LOCK).read_text())
    return lock


def runtime_info() -> dict[str, str]:
    """The Python version and ABI of that release."""
    info: dict[str, str] = runtime_lock()["info"]
    return info


def platform_tag() -> str:
    info = runtime_info()
    return f"pyemscripten_{info['abi_version']}_{info['arch']}"


def wheels() -> list[Path]:
    """The pinned wheels, built for that release."""
    info = runtime_info()

    def fetch(folder: Path) -> None:
        target = [f"--python-version={info['python']}", f"--platform={platform_tag()}"]
        run(
            sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", *target, "-r", PINS, cwd=folder
        )

    pins = hashlib.sha256(PINS.read_bytes()).hexdigest()[:12]
    folders = cached(f"wheels-{PYODIDE_VERSION}-{pins}", fetch), cached(f"markupsafe-{MARKUPSAFE}", _fetch_markupsafe)
    return [wheel for folder in folders for wheel in sorted(folder.glob("*.whl"))]


def _fetch_markupsafe(folder: Path) -> None:
    """This machine's wheel without its compiled module, for which MarkupSafe has a stand-in in Python."""
    wanted = f"markupsafe=={MARKUPSAFE}"
    run(sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", wanted, cwd=folder)
    (wheel,) = folder.iterdir()
    files = {name: data for name, data in archives.read(wheel).items() if "_speedups" not in name}
    wheel.unlink()
    archives.write(folder / f"markupsafe-{MARKUPSAFE}-py3-none-any.whl", files)


def cached(name: str, fetch: Callable[[Path], None]) -> Path:
    """The cache's folder of that name, which `fetch` fills the first time."""
    folder = CACHE / name
    if not folder.exists():
        print(f"Preparing {name}", flush=True)
        # Renamed only when whole, so that an interrupted download is never taken for a finished one.
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            partial = Path(scratch, name)
            partial.mkdir()
            fetch(partial)
            partial.rename(folder)
    return folder
