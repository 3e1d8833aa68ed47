"""Adjusts the site's kernel as it starts. It runs in the browser, and nothing in the build imports it."""

import re

import pyodide_js  # type: ignore[import-not-found]
from IPython import get_ipython


def adjust() -> None:
    shell = get_ipython()
    shell.Completer.use_jedi = False
    shell.kernel.lite_transform_manager.cleanup_transforms.append(fetch_packages)


async def fetch_packages(lines: list[str]) -> list[str]:
    """Pyodide fetches what a cell imports, but finds nothing in one with a magic, which is not Python."""
    if any(line.lstrip().startswith("%") for line in lines):
        cell = "".join(lines)
        imports = re.findall(r"(?m)^\s*(?:%time +)?import +([\w., ]+)", cell)
        imports += re.findall(r"(?m)^\s*(?:from|%load_ext|%reload_ext) +(\w+)", cell)
        for names in imports:
            await pyodide_js.loadPackagesFromImports(f"import {names}")
    return lines
