"""The build and the server behind `make site` and `make playground`."""

import json
import re
import shutil
import subprocess
import sys
import urllib.request
import zipfile

import pytest
from lite import CACHE, FIRST_NOTEBOOK, NOTEBOOKS, ROOT, lockfile
from lite.build import build
from lite.commands import BuildError
from lite.serve import Server, SiteHandler


def packed_files(checkout, package):
    folder = checkout / "lite" / "_output" / "static" / "pyodide"
    entry = json.loads((folder / "pyodide-lock.json").read_text())["packages"][package]
    with zipfile.ZipFile(folder / entry["file_name"]) as archive:
        return archive.namelist()


def test_build_follows_its_sources(tmp_path):
    build()
    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(".*", "_output", "build", "__pycache__"))
    shutil.copytree(CACHE, checkout / CACHE.relative_to(ROOT))

    def rebuild():
        return subprocess.check_output([sys.executable, "-m", "lite.build"], cwd=checkout, text=True)

    module = checkout / "playground" / "linmat" / "passing.py"
    module.write_text("")
    leftover = checkout / "build" / "lib" / "linmat" / "leftover.py"
    leftover.parent.mkdir(parents=True)
    leftover.write_text("")
    assert "Downloading" not in rebuild()
    assert "linmat/passing.py" in packed_files(checkout, "linmat")
    assert "linmat/leftover.py" not in packed_files(checkout, "linmat")
    assert "Up to date" in rebuild()

    module.unlink()
    rebuild()
    assert "linmat/passing.py" not in packed_files(checkout, "linmat")


def test_build_names_a_dependency_that_is_not_pinned(tmp_path):
    archive = tmp_path / "lonely.zip"
    zipfile.ZipFile(archive, "w").close()
    package = lockfile.Package(archive, "lonely", "1", ["wgpu; sys_platform != 'emscripten'", "friend>=2"])
    with pytest.raises(BuildError, match=r"lonely needs friend>=2.*wheels\.txt"):
        lockfile.write(tmp_path, [package], {"python": "3.14.2"})


def test_server_leaves_a_taken_port_and_prints_the_first_notebook():
    build()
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
