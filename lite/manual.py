"""Publish the README and docs/ with the site, and say where the source is and where to report a problem."""

import os
import re
import shutil
from pathlib import Path
from typing import Any

import mistune
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from . import ROOT, WEB, archives, packages

DOCS = ROOT / "docs"
README = ROOT / "README.md"
SOURCE_ARCHIVE = "linmat-source.zip"


def sources() -> list[Path]:
    return [README, *sorted(DOCS.glob("*.*")), *sorted((ROOT / "examples").glob("*.py"))]


def repository() -> str | None:
    """The address of the project's repository. GitHub Actions names the one that it builds."""
    server, name = os.environ.get("GITHUB_SERVER_URL"), os.environ.get("GITHUB_REPOSITORY")
    return os.environ.get("LINMAT_REPOSITORY", "").rstrip("/") or (f"{server}/{name}" if server and name else None)


def links(root: str = ".") -> dict[str, str]:
    """What every page links to, from a page for which the site is at `root`."""
    home = repository()
    return {
        "Documentation": f"{root}/docs/index.html",
        "Source": home or f"{root}/{SOURCE_ARCHIVE}",
        "Report a problem": f"{home}/issues" if home else f"{root}/docs/help.html#reporting-a-problem",
    }


def render(template: str, root: str, **values: Any) -> str:
    templates = Environment(loader=FileSystemLoader(WEB), autoescape=True, undefined=StrictUndefined)
    back = {} if root == "." else {"Playground": f"{root}/index.html"}
    return templates.get_template(template).render(links=back | links(root), **values)


def write(site: Path) -> None:
    folder = site / "docs"
    folder.mkdir()
    for source in sources():
        if source.suffix == ".md":
            (folder / _published(source)).write_text(_page(source), encoding="utf-8")
        else:
            shutil.copyfile(source, folder / _published(source))
    files = {*packages.library_sources().values(), *sources()}
    contents = {f"linmat/{file.relative_to(ROOT).as_posix()}": file.read_bytes() for file in sorted(files)}
    archives.write(site / SOURCE_ARCHIVE, contents)


def _published(source: Path) -> str:
    """A file's name in the site's docs folder. A browser would download a script, but shows text."""
    if source == README:
        return "index.html"
    return {".md": f"{source.stem}.html", ".py": f"{source.name}.txt"}.get(source.suffix, source.name)


class _Renderer(mistune.HTMLRenderer):
    def __init__(self, source: Path) -> None:
        super().__init__(escape=True)
        self._folder = source.parent

    def heading(self, text: str, level: int, **attrs: Any) -> str:
        # GitHub's anchors, which the pages use in their links.
        anchor = re.sub(r"[^\w\- ]", "", Markup(text).striptags().lower()).replace(" ", "-")
        return super().heading(text, level, id=anchor)

    def link(self, text: str, url: str, title: str | None = None) -> str:
        return super().link(text, self._on_site(url), title)

    def image(self, text: str, url: str, title: str | None = None) -> str:
        return super().image(text, self._on_site(url), title)

    def _on_site(self, url: str) -> str:
        path, mark, anchor = url.partition("#")
        if not path or ":" in path:
            return url
        target = Path(os.path.normpath(self._folder / path))
        return _published(target) + mark + anchor if target in sources() else links("..")["Source"]


def _page(source: Path) -> str:
    text = source.read_text(encoding="utf-8")
    content = mistune.create_markdown(renderer=_Renderer(source), plugins=["table"])(text)
    return render("manual.html", "..", title=text.partition("\n")[0].lstrip("# "), content=Markup(content))
