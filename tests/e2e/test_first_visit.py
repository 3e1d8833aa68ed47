"""From the landing page to a first result, deep in a host's folders, and what the kernel is like after that."""

import gzip
import os
from types import SimpleNamespace

import pytest
from lite import FIRST_NOTEBOOK, OUTPUT, precompile

from . import browser, servers

COMPLETE = """async (code) => {
    const { kernel } = jupyterapp.shell.currentWidget.sessionContext.session;
    return (await kernel.requestComplete({ code, cursor_pos: code.length })).content.matches.join(" ");
}"""
TRANSFORM = "await lm.fwht(lm.asarray([1, 2, 3, 4], 'float32', device='webgpu')).numpy_async()"


@pytest.fixture(scope="module")
def visit(chromium):
    """The tab, what the first cell showed, and the files that were sent until it did."""
    host = servers.Host(prefix="/~someone/demos/linmat")
    with servers.site(host=host) as site, browser.visitor(chromium) as lab:
        lab.page.goto(f"{site}/")
        lab.page.get_by_role("link", name="Open the first notebook").click()
        assert lab.wait_for_notebook() == FIRST_NOTEBOOK
        lab.wait_for_kernel()
        cell = lab.page.locator(".jp-CodeCell").first
        cell.locator(".cm-content").click()
        lab.page.keyboard.press("Control+Enter")
        cell.locator(".jp-InputPrompt", has_text="[2]").wait_for()
        shown = cell.locator(".jp-OutputArea").inner_text()
        yield SimpleNamespace(lab=lab, shown=shown, sent=list(host.sent))


def test_first_result_takes_at_most_25_megabytes(visit):
    assert "WebAssembly SIMD kernels" in visit.shown
    assert visit.lab.outside_requests == []
    files = [OUTPUT / (name or "index.html") for name in visit.sent]
    assert {"pyodide.asm.wasm", "python_stdlib.zip"} <= {file.name for file in files}
    size = sum(len(gzip.compress(file.read_bytes(), 6)) for file in files)
    print(f"{size / 1e6:.1f} MB, gzipped, in {len(files)} files")
    assert size <= 25e6


def test_first_cell_loads_only_what_it_needs(visit):
    loaded = {name.rpartition("/")[2].partition("-")[0] for name in visit.sent}
    assert {"numpy", "linmat"} <= loaded
    assert not {"jedi", "parso", "pytest", "hypothesis", "linmat_notebooks.zip"} & loaded


def test_modules_come_precompiled(visit):
    if not os.environ.get(precompile.REQUIRE) and precompile.compiler() is None:
        pytest.skip(precompile.MISSING)

    def in_kernel():
        import sys

        def refuse(*args, **options):
            raise AssertionError("compiled in the browser")

        for name in ("numpy.linalg._linalg", "linmat.ops.products", "IPython.core.magic"):
            loader = sys.modules[name].__loader__
            loader.source_to_code = refuse
            assert loader.get_code(name).co_filename
        return sys.modules["json"].__file__

    # Not through `call`, whose pytest would take seconds to load.
    visit.lab.define(in_kernel)
    assert visit.lab.value("in_kernel()").endswith(".pyc")


def test_tracebacks_help_and_completion_work(visit):
    lab = visit.lab
    lab.run("import json, numpy as np, linmat as lm")
    for code, line in [("lm.matmul([1, 2], [1])", "raise ShapeError("), ("np.stack([[1], []])", "raise ValueError(")]:
        with pytest.raises(browser.CellError) as raised:
            lab.run(code)
        assert line in str(raised.value)
        assert "hidden" not in str(raised.value)
    with pytest.raises(browser.CellError, match=r"json/decoder\.py:\d+, in JSONDecoder\.decode"):
        lab.run("json.loads('{')")

    for name, words in [("lm.fwht", "Hadamard"), ("np.stack", "Join a sequence"), ("json.dumps", "Serialize")]:
        assert words in lab.run(f"help({name})")
    assert "fwht" in lab.page.evaluate(COMPLETE, "lm.fw")
    assert "norm=" in lab.page.evaluate(COMPLETE, "lm.fwht(x, no")


def test_webgpu_works_again_after_a_restart(visit):
    lab = visit.lab
    lab.run(f"import linmat as lm; kept = lm.zeros(4, device='webgpu'); {TRANSFORM}")
    with lab.page.expect_worker():
        lab.page.get_by_role("menuitem", name="Kernel", exact=True).click()
        lab.page.get_by_role("menuitem", name="Restart Kernel…").click()
        lab.page.locator(".jp-Dialog .jp-mod-accept").click()
    lab.wait_until("""() => {
        const { kernel } = jupyterapp.shell.currentWidget.sessionContext.session;
        return kernel.connectionStatus === "connected" && kernel.status === "idle";
    }""")
    assert lab.value("'kept' in globals()") is False
    # In a new kernel, this also shows that a cell with a magic gets the packages that it names.
    lab.run("%load_ext linmat\nimport json, sortedcontainers as unrelated\nimport linmat as lm")
    assert lab.value(TRANSFORM) == [5, -1, -2, 0]
