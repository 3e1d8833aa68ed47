"""Fill Pyodide's folder with the runtime and the packages that the site holds."""

import hashlib
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from jupyterlite_pyodide_kernel.constants import PYODIDE_KERNEL_NPM_NAME, PYODIDE_LOCK, PYODIDE_PYTHON_VERSION
from native import cpu

from . import LITE, archives, downloads, lockfile, packages, precompile
from .lockfile import Package

FOLDER = "static/pyodide"
STDLIB = "python_stdlib.zip"
# What the kernel insists on. It installs those that Pyodide has not loaded for it one by one, which is slower.
AT_START = ["micropip", "piplite", "comm", "ipython", "ipykernel", "pyodide-kernel", "jedi"]
# These come without their sources, which would add 4 MB to every start. IPython needs its own to tidy tracebacks.
BYTECODE_ONLY = (STDLIB, "micropip-", "prompt_toolkit-", "pygments-", "traitlets-", "wcwidth-")
# NumPy's own tests, and what only a compiler or a type checker reads: 2 MB of its 5.
UNUSED = re.compile(r"numpy/(.*/)?(tests|include)/.*|numpy/.*\.(a|c|pxd|pyi)")

# IPython runs this file in the visitor's namespace, so it binds no name.
STARTUP = "linmat-startup.py"
STARTUP_CODE = b"__import__('linmat_startup').adjust()\n"
STARTUP_SOURCES = sorted((LITE / "startup").glob("*.py"))


def write(site: Path, scratch: Path, compiler: Path | None) -> dict[str, Any]:
    """Make the folder under `site`, and return the kernel's settings for it."""
    folder = shutil.copytree(downloads.runtime(), site / FOLDER)
    others = _others(compiler)
    shutil.copyfile(others / STDLIB, folder / STDLIB)
    listed = [*_ours(scratch, compiler), *map(Package.from_wheel, sorted(others.glob("*.whl")))]
    lockfile.write(folder, _without_jedi_at_start(listed, scratch), downloads.runtime_lock())

    def address(name: str) -> str:
        # The digest keeps a browser from pairing a new build with its copy of an old one.
        return f"{FOLDER}/{name}?{_digest(folder / name)}"

    startup = f"/lib/python{PYODIDE_PYTHON_VERSION}/site-packages/{STARTUP}"
    return {
        "loadPyodideOptions": {
            "packages": AT_START,
            "lockFileURL": address(PYODIDE_LOCK),
            "stdLibURL": address(STDLIB),
            "env": {"PYTHONSTARTUP": startup},
        },
    }


def _ours(scratch: Path, compiler: Path | None) -> list[Package]:
    wheel = packages.library_wheel(scratch, cpu.WASM, downloads.platform_tag())
    library = Package.from_wheel(archives.write(wheel, archives.read(wheel)))
    helpers = [
        Package(packages.helper_archive(name, scratch), name, library.version, requires)
        for name, requires in packages.HELPERS.items()
    ]
    if compiler:
        precompile.compile_archives(compiler, [package.file for package in (library, *helpers)], keep_sources=True)
    return [library, *helpers]


def _others(compiler: Path | None) -> Path:
    """A folder with the standard library and others' wheels, trimmed and compiled."""
    originals = [downloads.runtime() / STDLIB, *downloads.wheels(), *_kernel_wheels()]

    def prepare(folder: Path) -> None:
        for original in originals:
            kept = {name: data for name, data in archives.read(original).items() if not UNUSED.fullmatch(name)}
            archives.write(folder / original.name, kept)
        if compiler:
            for keep in (False, True):
                files = [file for file in folder.iterdir() if file.name.startswith(BYTECODE_ONLY) != keep]
                precompile.compile_archives(compiler, files, keep_sources=keep)

    recipe = [LITE / name for name in ("archives.py", "kernel.py", "precompile.py")]
    return downloads.cached(f"{'compiled' if compiler else 'trimmed'}-{_digest(*originals, *recipe)}", prepare)


def _kernel_wheels() -> list[Path]:
    folder = Path(sys.prefix, "share/jupyter/labextensions", PYODIDE_KERNEL_NPM_NAME, "static/pypi")
    return [wheel for name in ("ipykernel", "piplite", "pyodide_kernel") for wheel in folder.glob(f"{name}-*.whl")]


def _without_jedi_at_start(listed: list[Package], scratch: Path) -> list[Package]:
    """IPython completes names without Jedi, which is 2,000 files. So the name that the kernel asks for holds
    lite/startup, which turns Jedi off, and the library itself loads only when a cell imports it."""
    (jedi,) = (package for package in listed if package.name == "jedi")
    files = {f"linmat_startup/{file.name}": file.read_bytes() for file in STARTUP_SOURCES}
    files[STARTUP] = STARTUP_CODE
    switch = replace(jedi, file=archives.write(scratch / "startup.zip", files), requires=[])
    return [switch, *(replace(jedi, name="jedi-library") if package is jedi else package for package in listed)]


def _digest(*files: Path) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]
