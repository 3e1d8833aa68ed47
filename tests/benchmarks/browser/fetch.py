"""Gets the peers from npm, and keeps the few files that the browser benchmark loads.

python -m tests.benchmarks.browser.fetch [FOLDER]
"""

import argparse
import fnmatch
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

from ..in_browser import ROOT

FOLDER = ROOT / "lite/.cache/peers"

# A package's version, its folder here, and the files to keep from its dist folder.
PACKAGES = {
    "onnxruntime-web": (
        "1.31.1",
        "ort",
        ["ort.bundle.min.mjs", "ort.jspi.bundle.min.mjs", "*.jsep.wasm", "*.jspi.wasm"],
    ),
    "@tensorflow/tfjs-core": ("4.22.0", "tfjs", ["tf-core.es2017.min.js"]),
    "@tensorflow/tfjs-backend-webgpu": ("4.22.0", "tfjs", ["tf-backend-webgpu.es2017.min.js"]),
    "@jax-js/jax": ("0.1.25", "jax", ["*.js"]),
}


def fetch(folder):
    npm = shutil.which("npm")
    if npm is None:
        raise SystemExit("fetching the peers needs npm on PATH")
    for package, (version, name, patterns) in PACKAGES.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            subprocess.run([npm, "pack", "--silent", f"{package}@{version}"], cwd=scratch, check=True)
            with tarfile.open(next(Path(scratch).glob("*.tgz"))) as tar:
                for member in tar:
                    parent, _, file = member.name.rpartition("/")
                    if parent == "package/dist" and any(fnmatch.fnmatch(file, pattern) for pattern in patterns):
                        (folder / name / file).write_bytes(tar.extractfile(member).read())
        (folder / name / "version").write_text(version)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=FOLDER)
    fetch(parser.parse_args().folder)
