"""Packages come when a cell imports them, or by `%pip install`. When one cannot, the error says what to do.

The lock file lists the site's own packages and those of Pyodide's distribution. Pyodide would load them itself, but it
reports a failed download only to the browser's console, and then never asks again for what a loaded package needs.
"""

import ast
import re
import shlex
import sys
from collections.abc import Awaitable, Iterable
from typing import Any
from urllib.parse import urlsplit

import js
import micropip
import piplite
import pyodide_js
import pyodide_kernel.kernel
from micropip._vendored.packaging.src.packaging.utils import canonicalize_name
from pyodide.code import find_imports
from pyodide.ffi import to_js

_LOCKED = micropip.compatibility_layer.lockfile_packages
_PROVIDERS = {module: name for name, entry in _LOCKED.items() for module in entry["imports"]}
_RETRY = "Check that you are online and that nothing blocks that address, and run the cell again."
_CELL_OF_OTHER_TEXT = re.compile(r"\s*%%(?!time|capture|prun)")
_PIP = re.compile(r"(\s*)(?:%|!|!(?:python3?|\{sys\.executable\}) -m )?pip3?( +[a-z-].*)")
_LONG_STRING = re.compile(r"(?s)('{3}|\"{3}).*?\1")
_NEEDLESS_OPTIONS = ("-U", "--upgrade", "--user", "--no-cache-dir", "-qq", "-qU", "-Uq")

_install = piplite.install
_unreachable: set[str] = set()
"""The packages whose last download failed."""
_tried: set[str] = set()
"""Those that the current cell has asked for."""


class PackageError(ImportError):
    """A package could not be installed."""

    def _render_traceback_(self) -> list[str]:
        return [f"PackageError: {self}"]


def install(shell: Any) -> None:
    shell.kernel.lite_transform_manager.line_transforms = [_pip_commands]
    pyodide_kernel.kernel._load_packages_from_imports = _load_imports
    micropip.compatibility_layer.loadPackage = staticmethod(_load_or_raise)
    piplite.install = _pip_install


async def _pip_commands(lines: list[str]) -> list[str]:
    """Turns each way in which Jupyter's users call pip into Python. The kernel knows only a plain `%pip install`."""
    cell = "".join(lines)
    if "pip" not in cell or _CELL_OF_OTHER_TEXT.match(cell) or _is_python(cell):
        return lines
    outside_strings = _LONG_STRING.sub(lambda text: re.sub(".", "_", text[0]), cell)
    result, start = [], 0
    for line in lines:
        call = _PIP.match(outside_strings, start, start + len(line))
        result.append(f"{call[1]}{await _as_python(call[2])}\n" if call else line)
        start += len(line)
    return result


async def _as_python(arguments: str) -> str:
    import piplite.cli  # argparse is slow to import.

    try:
        words = [word for word in shlex.split(re.sub(r"\s#.*", "", arguments)) if word not in _NEEDLESS_OPTIONS]
    except ValueError:  # A quotation mark is missing.
        words = []
    if words in (["list"], ["freeze"]):
        return "print(__import__('micropip').list())"
    refusal = "In a browser, pip can only `list`, and `install` packages by name, by address or with -r FILE."
    code: str = await piplite.cli.get_transformed_code(words)
    return code.strip() or f"raise __import__('linmat_startup').packages.PackageError({refusal!r})"


def _is_python(cell: str) -> bool:
    try:
        ast.parse(cell)
    except SyntaxError:
        return False
    return True


def _imports(cell: str) -> list[str]:
    """Pyodide finds nothing in a cell with a magic, which is not Python."""
    if _CELL_OF_OTHER_TEXT.match(cell):
        return []
    if _is_python(cell):
        return list(find_imports(cell))
    modules = re.findall(r"(?m)^\s*(?:from|%load_ext|%reload_ext) +(\w+)", cell)
    modules += re.findall(r"(?m)^\s*%(matplotlib|pylab)\b", cell)
    for names in re.findall(r"(?m)^\s*(?:%time +)?import +([\w., ]+)", cell):
        modules += find_imports(f"import {names}")
    return modules


async def _load_imports(cell: str) -> None:
    _tried.clear()
    # The cell runs even if this fails, since it may be ready for an ImportError.
    await _load(_PROVIDERS[module] for module in _imports(cell) if module in _PROVIDERS)


async def _load_or_raise(names: Iterable[str]) -> None:
    if failed := await _load(names):
        raise PackageError(_failure(failed))


def _loaded() -> set[str]:
    return set(map(canonicalize_name, js.Object.keys(pyodide_js.loadedPackages)))


def _with_dependencies(names: Iterable[str]) -> set[str]:
    found: set[str] = set()
    waiting = list(names)
    while waiting:
        if (name := canonicalize_name(waiting.pop())) not in found:
            found.add(name)
            waiting += _LOCKED[name]["depends"]
    return found


def _host(name: str) -> str:
    """Empty for a package that the site holds."""
    return str(urlsplit(_LOCKED[name]["file_name"]).netloc)


async def _load(names: Iterable[str]) -> list[str]:
    """Load packages of the lock file, and return those that did not come."""
    wanted = _with_dependencies(names) - _loaded()
    if not wanted:
        return []
    _tried.update(wanted)
    if foreign := sorted(filter(_host, wanted)):
        print(f"Downloading {', '.join(foreign)} from {_host(foreign[0])}")

    # Pyodide loads one batch at a time, so a download that Stop left hanging would hold up all later ones. So would
    # the HTTP cache, for a retry.
    fetch, controller = js.fetch, js.AbortController.new()
    settings = js.Object.new()
    settings.signal, settings.cache = controller.signal, "reload" if wanted & _unreachable else "default"
    js.fetch = js.Function("fetch, ours", "return (url, theirs) => fetch(url, { ...ours, ...theirs })")(fetch, settings)
    try:
        await pyodide_js.loadPackage(to_js(sorted(wanted)))
    finally:
        js.fetch = fetch
        failed = wanted - _loaded()
        if failed:
            controller.abort()
        _unreachable.difference_update(wanted)
        _unreachable.update(failed)
    return sorted(failed)


def _failure(names: list[str]) -> str:
    hosts = sorted({_host(name) or js.location.host for name in names})
    return f"{', '.join(names)} could not be downloaded from {' and '.join(hosts)}. {_RETRY}"


async def _pip_install(*args: Any, **options: Any) -> None:
    before = _loaded()
    try:
        await _install(*args, **options)
    except (ValueError, OSError) as error:
        raise PackageError(_pip_advice(error)) from None
    added = sorted(_loaded() - before)
    print(f"Installed {', '.join(added)}, until Python restarts." if added else "That is installed already.")


def _pip_advice(error: Exception) -> str:
    if isinstance(error, OSError):
        return f"a download failed: {error}. {_RETRY}"
    # micropip says the same of a name that PyPI lacks and of a PyPI that it cannot reach.
    if found := re.match(r"Can't fetch metadata for '(.*?)'", str(error)):
        return f"PyPI gave nothing for {found[1]}. Check its spelling and that you are online, and run the cell again."
    if found := re.match(r"Can't find a pure Python 3 wheel for:? (.*?)\.?\n", str(error)):
        return (
            f"PyPI has no build of {found[1]} for browsers, which need pure Python or WebAssembly. "
            "To use it, install linmat on your own computer."
        )
    return str(error)


async def explained(running: Awaitable[dict[str, Any]]) -> dict[str, Any]:
    """A cell's reply, with advice under the traceback of a missing module."""
    reply = await running
    error = getattr(sys, "last_value", None) if re.search("Import|ModuleNotFound", reply.get("ename", "")) else None
    # A library may raise an error of its own for an optional package.
    while error and not isinstance(error, ModuleNotFoundError):
        error = error.__cause__ or error.__context__
    if error and error.name and "." not in error.name:
        reply["traceback"] = [*reply["traceback"], await _remedy(error.name)]
    return reply


async def _remedy(module: str) -> str:
    if module in sys.stdlib_module_names:
        return f"Python has no {module} in a browser."
    if module not in _PROVIDERS:
        return f"If it is a package on PyPI, run `%pip install {module}` first. Its name there may differ."
    # The cell's own text may not name it: pandas imports matplotlib only when it is asked for a plot.
    needed = _with_dependencies([_PROVIDERS[module]])
    if failed := sorted(needed & _tried & _unreachable) or await _load(needed):
        return _failure(failed)
    return f"{module} has now been downloaded. Run the cell again."
