"""Write pyodide-lock.json, through which a package loads when a cell imports it.

The pyodide-lock library would do this, but it rejects the `pyemscripten` platform tag of NumPy's wheel.
"""

import hashlib
import json
import re
import shutil
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jupyterlite_pyodide_kernel.constants import PYODIDE_CDN_URL, PYODIDE_LOCK
from packaging.metadata import parse_email
from packaging.requirements import Requirement
from packaging.utils import NormalizedName, canonicalize_name

from .commands import BuildError


@dataclass(frozen=True)
class Package:
    file: Path
    name: str
    version: str
    requires: list[str]

    @classmethod
    def from_wheel(cls, wheel: Path) -> "Package":
        with zipfile.ZipFile(wheel) as archive:
            (name,) = (name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
            metadata, _ = parse_email(archive.read(name))
        return cls(wheel, metadata["name"], metadata["version"], metadata.get("requires_dist", []))

    def imports(self) -> list[str]:
        with zipfile.ZipFile(self.file) as archive:
            names = {name.partition("/")[0].removesuffix(".py") for name in archive.namelist()}
        return sorted(filter(str.isidentifier, names))


def write(folder: Path, packages: list[Package], upstream: dict[str, Any]) -> None:
    """Copy the packages into Pyodide's folder, and list them there with the rest of Pyodide's own lock file."""
    info = upstream["info"]
    versions = {canonicalize_name(package.name): package.version for package in packages}
    entries: dict[str, Any] = {}
    for package in packages:
        digest = hashlib.sha256(package.file.read_bytes()).hexdigest()
        # A rebuilt wheel keeps its name, and a browser's cached copy of the old one would fail the checksum.
        file_name = f"{digest[:12]}/{package.file.name}"
        (folder / file_name).parent.mkdir()
        shutil.copyfile(package.file, folder / file_name)
        name = canonicalize_name(package.name)
        entries[name] = {
            "name": name,
            "version": package.version,
            "file_name": file_name,
            "sha256": digest,
            "imports": package.imports(),
            "depends": _dependencies(package, versions, info["python"]),
            "install_dir": "site",
            "package_type": "package",
            "unvendored_tests": False,
        }
    entries |= _elsewhere(upstream["packages"], entries)
    (folder / PYODIDE_LOCK).write_text(json.dumps({"info": info, "packages": entries}))


def _elsewhere(distribution: dict[str, Any], held: dict[str, Any]) -> dict[str, Any]:
    """The distribution's packages that the site does not hold, at the address where Pyodide publishes them."""
    ours = {module for entry in held.values() for module in entry["imports"]}
    return {
        name: {
            **entry,
            "file_name": f"{PYODIDE_CDN_URL}/{entry['file_name']}",
            "imports": [module for module in entry["imports"] if module not in ours],
        }
        for name, entry in distribution.items()
        if name not in held
    }


def _dependencies(package: Package, versions: dict[NormalizedName, str], python: str) -> list[str]:
    browser = {
        "sys_platform": "emscripten",
        "platform_system": "Emscripten",
        "platform_machine": "wasm32",
        "os_name": "posix",
        "python_full_version": python,
        "python_version": python.rpartition(".")[0],
        "extra": "",
    }
    names = []
    for requirement in map(Requirement, package.requires):
        if requirement.marker and not requirement.marker.evaluate(browser):
            continue
        name = canonicalize_name(requirement.name)
        if name not in versions or not requirement.specifier.contains(versions[name], prereleases=True):
            raise BuildError(f"{package.name} needs {name}{requirement.specifier}. Pin it in lite/wheels.txt.")
        names.append(str(name))
    return names
