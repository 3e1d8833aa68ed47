"""Build the site into lite/_output: `python -m lite.build`."""

import hashlib
import json
import shutil
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock
from jupyterlite_pyodide_kernel.constants import PYODIDE_KERNEL_PLUGIN_ID

from . import CACHE, LITE, NOTEBOOKS, OUTPUT, ROOT, WEB, downloads, kernel, manual, packages, pages, precompile
from .commands import BuildError, run

CONFIG = LITE / "jupyter-lite.json"
STAMP = CACHE / "output.sha256"


def build() -> bool:
    """Bring the site up to date with its sources. Returns whether there was anything to do."""
    CACHE.mkdir(exist_ok=True)
    with FileLock(CACHE / "lock"):
        compiler = precompile.compiler()
        wanted = _fingerprint(compiler)
        if OUTPUT.exists() and STAMP.exists() and STAMP.read_text() == wanted:
            return False
        # Every build starts from nothing, so no file outlives its source.
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            site = _assemble(Path(scratch), compiler)
            STAMP.unlink(missing_ok=True)
            shutil.rmtree(OUTPUT, ignore_errors=True)
            site.rename(OUTPUT)
        STAMP.write_text(wanted)
        return True


def _notebooks() -> list[Path]:
    return sorted(NOTEBOOKS.glob("*.ipynb"))


def _fingerprint(compiler: Path | None) -> str:
    """A digest of all that goes into the site. Unlike dates, it notices a file that was deleted."""
    sources = [*packages.library_sources().values(), *_notebooks()]
    sources += [file for name in packages.HELPERS for file in packages.helper_sources(name).values()]
    sources += [CONFIG, downloads.PINS, *sorted(LITE.glob("*.py")), *kernel.STARTUP_SOURCES, *manual.sources()]
    sources += sorted(filter(Path.is_file, WEB.rglob("*")))
    lines = [f"{path.relative_to(ROOT)} {hashlib.sha256(path.read_bytes()).hexdigest()}" for path in sources]
    lines += [version("jupyterlite-core"), version("jupyterlite-pyodide-kernel"), f"precompiled: {bool(compiler)}"]
    lines += manual.links().values()
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def _assemble(scratch: Path, compiler: Path | None) -> Path:
    print("Building the site", flush=True)
    # JupyterLite looks for Pyodide in static/pyodide and for the notebook drive in files.
    lite = scratch / "lite"
    config = json.loads(CONFIG.read_text())
    settings = kernel.write(lite, scratch, compiler)
    config["jupyter-config-data"]["litePluginSettings"] = {PYODIDE_KERNEL_PLUGIN_ID: settings}
    (lite / CONFIG.name).write_text(json.dumps(config))
    (lite / "files").mkdir()
    for notebook in _notebooks():
        shutil.copy(notebook, lite / "files")

    run(sys.executable, "-m", "jupyterlite_core", "build", "--no-sourcemaps", "--output-dir=site", cwd=lite)
    pages.write(lite / "site", _notebooks())
    manual.write(lite / "site")
    return lite / "site"


def main() -> None:
    try:
        changed = build()
    except BuildError as error:
        sys.exit(str(error))
    if precompile.compiler() is None:
        print(f"Skipped precompiling, so the site starts more slowly: {precompile.MISSING}")
    print(f"{'Built' if changed else 'Up to date'}: {OUTPUT.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
