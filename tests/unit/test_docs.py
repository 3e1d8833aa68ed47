"""The Python examples in the README, the reference and the docstrings run as they stand."""

import doctest
import importlib
import re
from pathlib import Path

import numpy as np
import pytest

import linmat as lm

from .test_bench import brief  # noqa: F401

pytestmark = pytest.mark.usefixtures("brief")

ROOT = Path(__file__).parents[2]


PAGES = ["api", "arrays", "bench", "dask", "formats", "layers", "quantized", "rotation", "shaders", "torch"]


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert examples
    scope = {}
    for example in examples:
        if "import torch" in example:
            from ..integration import pytorch  # noqa: F401  Skips if there is none.
        exec(example, scope)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text("utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


PACKAGE = Path(lm.__file__).parent
WITH_EXAMPLES = sorted(
    ".".join(("linmat", *path.relative_to(PACKAGE).with_suffix("").parts)).removesuffix(".__init__")
    for path in PACKAGE.rglob("*.py")
    if ">>> " in path.read_text("utf-8")
)


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_docstring_examples(name, tmp_path, monkeypatch):
    """They may use `np` and `lm`, and in linmat.torch also `torch`, but none of their module's own names."""
    monkeypatch.chdir(tmp_path)
    scope = {"np": np, "lm": lm}
    if name.startswith("linmat.torch"):
        from ..integration.pytorch import torch

        scope["torch"] = torch
    failed, attempted = doctest.testmod(importlib.import_module(name), globs=scope, report=False, verbose=False)
    assert attempted
    assert not failed


@pytest.mark.parametrize("name", lm.__all__)
def test_every_public_name_has_a_docstring(name):
    assert getattr(lm, name).__doc__
