"""The build and the server behind `make site` and `make playground`."""

import json
import re
import subprocess
import sys
import urllib.request
import zipfile

import pytest
from lite import FIRST_NOTEBOOK, NOTEBOOKS, ROOT, lockfile, precompile
from lite import build as builder
from lite.commands import BuildError
from lite.serve import Server, SiteHandler


@pytest.fixture
def no_python_314(tmp_path, monkeypatch):
    """A machine whose only python3.14 is a stub that fails, as pyenv leaves, and that has no micromamba."""
    (tmp_path / "python3.14").write_text("#!/bin/sh\nexit 127\n")
    (tmp_path / "python3.14").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv(precompile.REQUIRE, raising=False)
    for module in (builder, precompile):
        monkeypatch.setattr(module, "CACHE", tmp_path / "cache")
    monkeypatch.setattr(precompile, "CONDA", tmp_path / "cache" / "python")


def test_build_without_python_314_says_that_it_skipped_precompiling(no_python_314, monkeypatch, capsys):
    monkeypatch.setattr(builder, "build", lambda: True)
    builder.main()
    assert re.search(r"Skipped precompiling.*python3\.14.*make compiler", capsys.readouterr().out)


@pytest.mark.parametrize("command", [builder.main, precompile.main], ids=["site", "compiler"])
def test_required_precompiling_fails_without_python_314(no_python_314, monkeypatch, command):
    monkeypatch.setenv(precompile.REQUIRE, "1")
    with pytest.raises(SystemExit, match=r"LINMAT_REQUIRE_PRECOMPILE is set.*python3\.14"):
        command()


def test_build_names_a_dependency_that_is_not_pinned(tmp_path):
    archive = tmp_path / "lonely.zip"
    zipfile.ZipFile(archive, "w").close()
    package = lockfile.Package(archive, "lonely", "1", ["wgpu; sys_platform != 'emscripten'", "friend>=2"])
    with pytest.raises(BuildError, match=r"lonely needs friend>=2.*wheels\.txt"):
        lockfile.write(tmp_path, [package], {"info": {"python": "3.14.2"}, "packages": {}})


def test_server_leaves_a_taken_port_and_prints_the_first_notebook():
    builder.build()
    with Server(SiteHandler) as taken:
        command = [sys.executable, "-m", "lite.serve", f"--port={taken.server_port}"]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
            try:
                url = next(line.strip() for line in server.stdout if "path=" in line).split()[-1]
                site, notebook = re.fullmatch(r"(http://127\.0\.0\.1:\d+)/lab/index\.html\?path=(.+)", url).groups()
                assert site != taken.url
                assert notebook == FIRST_NOTEBOOK
                direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                with direct.open(url) as page:
                    assert b"jupyter-config-data" in page.read()
                with direct.open(f"{site}/files/{notebook}") as file:
                    assert file.read() == (NOTEBOOKS / notebook).read_bytes()
            finally:
                server.terminate()


@pytest.mark.parametrize("notebook", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook_holds_no_outputs(notebook):
    cells = [cell for cell in json.loads(notebook.read_text())["cells"] if cell["cell_type"] == "code"]
    assert cells
    assert all(cell["outputs"] == [] and cell["execution_count"] is None for cell in cells)
