"""Compile the kernel's Python ahead of time, with pyodide-build's `pyodide py-compile`.

Bytecode suits one Python version, so this needs Pyodide's. `python -m lite.precompile` gets it through micromamba.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path, PurePosixPath

from filelock import FileLock
from jupyterlite_pyodide_kernel.constants import PYODIDE_PYTHON_VERSION as VERSION

from . import CACHE, archives, downloads
from .commands import BuildError, run

PYODIDE_BUILD = "0.39.2"
REQUIRE = "LINMAT_REQUIRE_PRECOMPILE"
CONDA = CACHE / f"python-{VERSION}"
MISSING = f"there is no python{VERSION} on PATH. Install it, or micromamba and then run `make compiler`."

# A pre-release may number its instructions differently.
_IS_SUITABLE = f"import sys; v = sys.version_info; sys.exit('%d.%d %s' % (v[0], v[1], v[3]) != '{VERSION} final')"


def compiler() -> Path | None:
    """A Python of Pyodide's version that has pyodide-build. None if there is no such Python, unless one is required."""
    folder = CACHE / f"pyodide-build-{PYODIDE_BUILD}-{VERSION}"
    python = folder / "bin" / "python"
    if python.exists():
        return python
    base = _find_python()
    if base is None:
        if os.environ.get(REQUIRE):
            raise BuildError(f"{REQUIRE} is set, but {MISSING}")
        return None

    def install(partial: Path) -> None:
        run(base, "-m", "venv", partial, cwd=partial)
        run(partial / "bin" / "python", "-m", "pip", "install", f"pyodide-build=={PYODIDE_BUILD}", cwd=partial)

    # An environment whose Python has moved or gone.
    shutil.rmtree(folder, ignore_errors=True)
    downloads.cached(folder.name, install)
    return python


def compile_archives(python: Path, files: list[Path], *, keep_sources: bool) -> None:
    """Compile wheels and zip files in place. Docstrings stay, and so do the files' names."""
    with tempfile.TemporaryDirectory() as scratch:
        for number, file in enumerate(files):
            # As a zip file, a wheel is not renamed for the Python that compiled it.
            shutil.copyfile(file, Path(scratch, f"{number}.zip"))
        # With a date set, bytecode is matched to its source by a hash and not by a time, which unpacking changes.
        run(python, "-m", "pyodide_cli", "py-compile", "--silent", scratch, cwd=CACHE, SOURCE_DATE_EPOCH=str(10**9))
        for number, file in enumerate(files):
            compiled = archives.read(Path(scratch, f"{number}.zip"))
            archives.write(file, _beside_sources(compiled, archives.read(file)) if keep_sources else compiled)


def _beside_sources(compiled: dict[str, bytes], original: dict[str, bytes]) -> dict[str, bytes]:
    """py-compile replaces each source with its bytecode. This has both, so that tracebacks can show their lines."""
    tag = f"cpython-{VERSION.replace('.', '')}"
    sources = [PurePosixPath(name) for name in original if name.endswith(".py")]
    return original | {str(py.parent / "__pycache__" / f"{py.stem}.{tag}.pyc"): compiled[f"{py}c"] for py in sources}


def _find_python() -> Path | None:
    for found in (shutil.which(f"python{VERSION}", path=path) for path in (CONDA / "bin", None)):
        # pyenv leaves a stub on PATH for a version that is not selected.
        if found and subprocess.run([found, "-c", _IS_SUITABLE], capture_output=True, check=False).returncode == 0:
            return Path(found)
    return None


def main() -> None:
    CACHE.mkdir(exist_ok=True)
    try:
        with FileLock(CACHE / "lock"):
            if _find_python() is None and shutil.which("micromamba"):
                print(f"Installing Python {VERSION} from conda-forge", flush=True)
                shutil.rmtree(CONDA, ignore_errors=True)
                channel = ["--override-channels", "--channel=conda-forge"]
                run("micromamba", "create", "--yes", "--prefix", CONDA, *channel, f"python={VERSION}", cwd=CACHE)
            if compiler() is None:
                print(f"The site will not be precompiled: there is no python{VERSION} or micromamba on PATH.")
    except BuildError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
