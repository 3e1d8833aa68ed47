"""A visitor keeps their work, and gets the new site, when it is built again."""

import base64
import contextlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from lite import CACHE, FIRST_NOTEBOOK, ROOT
from lite.serve import notebook_url

from . import browser, servers

# A browser's IndexedDB, through Playwright, after a visitor to version 0.1.0 edited a notebook and wrote a file.
OLD_STORAGE = Path(__file__).with_name("fixtures") / "storage-0.1.0.json"
SOURCES = "[...jupyterapp.shell.currentWidget.model.cells].map((cell) => cell.sharedModel.source)"


@pytest.fixture
def checkout(playwright, tmp_path):
    """A copy of this checkout, which shares its downloads."""
    folder = tmp_path / "checkout"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "_output", "build", "__pycache__"))
    cache = folder / CACHE.relative_to(ROOT)
    cache.mkdir()
    for entry in filter(Path.is_dir, CACHE.iterdir()):
        (cache / entry.name).symlink_to(entry)
    return folder


def test_edit_survives_a_new_build_that_a_caching_host_does_not_hide(chromium, checkout):
    def rebuild():
        return subprocess.check_output([sys.executable, "-m", "lite.build"], cwd=checkout, text=True)

    def has(module):
        lab.run("import importlib.util, linmat")
        return lab.value(f"bool(importlib.util.find_spec('linmat.{module}'))")

    def write_notebook(name, text):
        cell = {"cell_type": "markdown", "id": "only", "metadata": {}, "source": text}
        notebook = {"cells": [cell], "metadata": {}, "nbformat": 4, "nbformat_minor": 5}
        (checkout / "lite" / "notebooks" / name).write_text(json.dumps(notebook))

    module = checkout / "playground" / "linmat" / "passing.py"
    module.write_text("")
    leftover = checkout / "build" / "lib" / "linmat" / "leftover.py"
    leftover.parent.mkdir(parents=True)
    leftover.write_text("")
    write_notebook("revised.ipynb", "# Revised\n\nBefore.")
    assert "Preparing" not in rebuild()
    assert "Up to date" in rebuild()

    host = servers.Host(root=checkout / "lite" / "_output", headers={"Cache-Control": "max-age=86400"})
    with servers.site(host=host) as site, browser.visitor(chromium) as lab:
        page = lab.page
        page.goto(notebook_url(site, FIRST_NOTEBOOK))
        lab.wait_for_kernel()
        assert (has("passing"), has("leftover")) == (True, False)
        assert "Before" in json.dumps(lab.read("revised.ipynb"))

        # The visitor does not press Save.
        page.locator(".jp-CodeCell .cm-content").first.click()
        page.keyboard.insert_text("# my own words")
        edited = page.evaluate(SOURCES)
        assert "# my own words" in "".join(edited)
        lab.wait_until("!jupyterapp.shell.currentWidget.model.dirty", timeout=90)

        module.unlink()
        write_notebook("revised.ipynb", "# Revised\n\nAfter.")
        write_notebook("added.ipynb", "# Added\n\nNew.")
        rebuild()
        page.reload()
        assert lab.wait_for_notebook() == FIRST_NOTEBOOK
        assert page.evaluate(SOURCES) == edited
        assert "After" in json.dumps(lab.read("revised.ipynb"))
        assert "added.ipynb" in [file["name"] for file in lab.read("")]
        lab.wait_for_kernel()
        assert not has("passing")
        assert sum("/numpy-" in name for name in host.sent) == 1


@pytest.fixture
def old_storage():
    """That storage, and its list of files."""
    stored = json.loads(OLD_STORAGE.read_text(encoding="utf-8"))
    (files,) = (store["records"] for store in stored["indexedDB"][0]["stores"] if store["name"] == "files")
    return stored, files


@contextlib.contextmanager
def returning(chromium, notebook, stored):
    """Open a notebook's address in a browser that holds `stored`. Without its loader, the kernel costs nothing."""
    with servers.site(host=servers.Host(replaced={servers.LOADER: None})) as site:
        origins = [{"origin": site.removesuffix("/linmat"), **stored}] if stored else []
        with browser.visitor(chromium, storage_state={"cookies": [], "origins": origins}) as lab:
            lab.page.goto(notebook_url(site, notebook))
            yield lab


def test_what_version_0_1_0_stored_opens_whole(chromium, old_storage):
    stored, files = old_storage
    written = [cell["source"] for cell in files[0]["value"]["content"]["cells"]]
    assert any("# Größe: my own line" in source for source in written)
    with returning(chromium, "01-first-steps.ipynb", stored) as lab:
        assert lab.wait_for_notebook() == "01-first-steps.ipynb"
        assert lab.page.evaluate(SOURCES) == written
        assert base64.b64decode(lab.read("mine.bin")) == bytes(range(256))
        assert FIRST_NOTEBOOK in [file["name"] for file in lab.read("")]


def test_former_notebook_that_was_never_saved_gives_way_to_its_successor(chromium, old_storage):
    # The stored layout still has it open.
    stored, files = old_storage
    files.clear()
    with returning(chromium, "01-first-steps.ipynb", stored) as lab:
        assert lab.wait_for_notebook() == FIRST_NOTEBOOK
        assert lab.page.locator(".jp-Dialog").count() == 0


def test_former_address_leads_a_new_visitor_to_its_successor(chromium):
    with returning(chromium, "02-conformance.ipynb", None) as lab:
        assert lab.wait_for_notebook() == "07-check-this-device.ipynb"
