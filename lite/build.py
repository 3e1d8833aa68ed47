"""Build the site into lite/_output: `python -m lite.build`."""

import hashlib
import shutil
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from . import CACHE, LITE, NOTEBOOKS, OUTPUT, ROOT, downloads, lockfile, packages
from .commands import BuildError, run

CONFIG = LITE / "jupyter-lite.json"
STAMP = CACHE / "output.sha256"


def build() -> bool:
    """Bring the site up to date with its sources. Returns whether there was anything to do."""
    CACHE.mkdir(exist_ok=True)
    with FileLock(CACHE / "lock"):
        wanted = _fingerprint()
        if OUTPUT.exists() and STAMP.exists() and STAMP.read_text() == wanted:
            return False
        # Every build starts from nothing, so no file outlives its source.
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            site = _assemble(Path(scratch))
            STAMP.unlink(missing_ok=True)
            shutil.rmtree(OUTPUT, ignore_errors=True)
            site.rename(OUTPUT)
        STAMP.write_text(wanted)
        return True


def _notebooks() -> list[Path]:
    return sorted(NOTEBOOKS.glob("*.ipynb"))


def _fingerprint() -> str:
    """A digest of all that goes into the site. Unlike dates, it notices a file that was deleted."""
    sources = [*packages.library_sources().values(), *_notebooks()]
    sources += [file for name in packages.HELPERS for file in packages.helper_sources(name).values()]
    sources += [CONFIG, downloads.PINS, *sorted(LITE.glob("*.py"))]
    lines = [f"{path.relative_to(ROOT)} {hashlib.sha256(path.read_bytes()).hexdigest()}" for path in sources]
    lines += [version("jupyterlite-core"), version("jupyterlite-pyodide-kernel")]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def _assemble(scratch: Path) -> Path:
    wheels = downloads.wheels()
    print("Building the site", flush=True)
    library = lockfile.Package.from_wheel(packages.library_wheel(scratch))
    helpers = [
        lockfile.Package(packages.helper_archive(name, scratch), name, library.version, requires)
        for name, requires in packages.HELPERS.items()
    ]

    # JupyterLite looks for Pyodide in static/pyodide and for the notebook drive in files.
    lite = scratch / "lite"
    pyodide = shutil.copytree(downloads.runtime(), lite / "static" / "pyodide")
    lockfile.write(pyodide, [library, *helpers, *map(lockfile.Package.from_wheel, wheels)], downloads.runtime_info())
    (lite / "files").mkdir()
    for notebook in _notebooks():
        shutil.copy(notebook, lite / "files")
    shutil.copy(CONFIG, lite)

    run(sys.executable, "-m", "jupyterlite_core", "build", "--no-sourcemaps", "--output-dir=site", cwd=lite)
    return lite / "site"


def main() -> None:
    try:
        changed = build()
    except BuildError as error:
        sys.exit(str(error))
    print(f"{'Built' if changed else 'Up to date'}: {OUTPUT.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
