"""Write the landing page, and add our script to JupyterLite's own pages."""

import hashlib
import json
import re
from pathlib import Path
from urllib.parse import quote

import mistune
from markupsafe import Markup

from . import WEB, manual
from .commands import BuildError

FEATURED = "08-language-model.ipynb"
"""The landing page links to it before all others."""
# Where each of JupyterLite's pages starts its application.
_START = re.compile(r"await import\(\s*'((?:\.\./)+)config-utils\.js")


def write(site: Path, notebooks: list[Path]) -> None:
    _add_boot_script(site)
    (site / "index.html").write_text(landing_page(notebooks), encoding="utf-8")


def landing_page(notebooks: list[Path]) -> str:
    return manual.render(
        "index.html",
        root=".",
        notebooks=[_entry(notebook) for notebook in notebooks],
        featured=next((_entry(notebook) for notebook in notebooks if notebook.name == FEATURED), None),
        hadamard_sign=lambda row, column: (-1) ** (row & column).bit_count(),
    )


def _entry(notebook: Path) -> dict[str, str]:
    """A notebook's address, first heading and first paragraph, as plain text."""
    cells = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
    text = "\n\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    html = str(mistune.create_markdown(escape=True)(text))
    title, blurb = (re.search(rf"<({tag})>.*?</\1>", html, re.DOTALL) for tag in (r"h\d", "p"))
    if not (title and blurb):
        raise BuildError(f"{notebook.name} needs a heading and a paragraph, which the landing page shows.")
    return {
        "address": f"lab/index.html?path={quote(notebook.name)}",
        "title": Markup(title[0]).striptags(),
        "blurb": Markup(blurb[0]).striptags(),
    }


def boot_script() -> bytes:
    """One file, so that a browser's cache cannot hold parts of different builds."""
    parts = [b"{\n%b}\n" % part.read_bytes() for part in sorted((WEB / "boot").glob("*.js"))]
    return b"\n".join([(WEB / "boot.js").read_bytes(), *parts])


def _add_boot_script(site: Path) -> None:
    script = boot_script()
    (site / "boot.js").write_bytes(script)
    digest = hashlib.sha256(script).hexdigest()[:12]
    started = set()
    for page in site.glob("*/**/index.html"):
        html, count = _START.subn(rf"await import('\1boot.js?{digest}');\n\g<0>", page.read_text(encoding="utf-8"))
        if count:
            page.write_text(html, encoding="utf-8")
            started.add(page.parent.name)
    if "lab" not in started:
        raise BuildError("JupyterLite's pages have changed, and lite/pages.py cannot add boot.js to them.")
