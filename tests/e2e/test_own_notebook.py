"""What Jupyter's users do first: run cells at once, import other packages, press Stop, and expect work to last."""

import base64
import json
import re
from types import SimpleNamespace

import pytest
from lite import FIRST_NOTEBOOK
from lite.serve import notebook_url
from playwright.sync_api import expect

from . import browser, cells, indexes, servers

# The kernel starts only when the test lets it.
HOLD = "while (!(await caches.has('go'))) await new Promise((go) => setTimeout(go, 50));"
COUNT_REQUESTS_TO_PERSIST = "window.asked = 0; StorageManager.prototype.persist = async () => !++asked;"
FROM_PYODIDE = "could not be downloaded from cdn.jsdelivr.net. Check that you are online"


@pytest.fixture(scope="module")
def visit(chromium):
    """A visitor who runs one cell and then all of them, while the kernel is still starting."""
    host = servers.Host()
    with (
        indexes.serving(host) as stand_in,
        servers.site(HOLD + servers.NO_WEBGPU + stand_in.prelude, host) as site,
        browser.visitor(chromium) as lab,
    ):
        lab.page.add_init_script(COUNT_REQUESTS_TO_PERSIST)
        lab.page.goto(notebook_url(site, FIRST_NOTEBOOK))
        lab.wait_for_notebook()
        asked_unprompted = lab.page.evaluate("asked")
        # It fails, because the cell that imports has not run.
        lab.page.locator(".jp-CodeCell .cm-content").nth(1).press("Control+Enter")
        lab.run_all_cells()
        lab.page.evaluate("caches.open('go')")
        yield SimpleNamespace(lab=lab, site=site, indexes=stand_in, asked_unprompted=asked_unprompted)
        assert lab.outside_requests == []


@pytest.fixture
def lab(visit):
    visit.lab.wait_for_kernel()
    visit.indexes.state = "online"
    visit.indexes.asked.clear()
    return visit.lab


def failure(lab, code):
    with pytest.raises(browser.CellError) as raised:
        lab.run(code)
    return str(raised.value)


def test_cells_that_were_run_while_the_kernel_started_all_run(visit):
    assert "Pictures" in visit.lab.results(timeout=browser.HANG / 2)["picture"]
    assert visit.indexes.asked == []


def test_notebook_links_to_the_manual(visit, lab):
    lab.page.evaluate("jupyterapp.shell.currentWidget.content.scrollToItem(999, 'end').catch(() => {})")
    with lab.page.context.expect_page() as opened:
        lab.page.get_by_role("link", name="Report a problem").click()
    with opened.value as page:
        expect(page.locator(":target")).to_have_text("Reporting a problem")
        assert page.url == f"{visit.site}/docs/help.html#reporting-a-problem"


def test_cells_behind_one_that_fails_lose_their_star(lab):
    cells.start(lab, "print('started'); 1 / 0", "print('second')", "print('third')")
    failed, *dropped = cells.shown(lab)
    assert "ZeroDivisionError" in failed
    assert dropped == ["", ""]


def test_visitor_who_types_is_told_how_to_keep_it(visit, lab):
    cells.write(lab, "")
    lab.page.locator(".jp-CodeCell .cm-content").press_sequentially("mine")
    notice = lab.page.locator(".Toastify__toast", has_text="saved only in this browser")
    with lab.page.expect_download() as download:
        notice.get_by_role("button", name="Download").click()
    assert [cell["source"] for cell in json.loads(download.value.path().read_text())["cells"]] == ["mine"]
    assert (visit.asked_unprompted, lab.page.evaluate("asked")) == (0, 1)


def test_offline_import_says_what_to_do_and_works_when_online(visit, lab):
    visit.indexes.state = "offline"
    assert f"scipy {FROM_PYODIDE}" in failure(lab, "import scipy")
    assert f"PackageError: scipy {FROM_PYODIDE}" in failure(lab, "%pip install scipy")
    assert "Check its spelling and that you are online" in failure(lab, "%pip install loner")
    assert lab.run("try:\n    import scipy\nexcept ImportError:\n    print('without')").endswith("without\n")
    visit.indexes.state = "online"
    assert lab.run("import scipy; print(scipy.NAME)") == "Downloading scipy from cdn.jsdelivr.net\nscipy\n"


def test_import_brings_what_the_package_needs_and_keeps_our_numpy(visit, lab):
    lab.run("%time import pandas as pd")
    assert sorted(visit.indexes.asked) == ["pandas", "python_dateutil", "pytz", "six"]
    assert lab.value("pd.numpy.arange(3).sum()") == 3
    assert "matplotlib has now been downloaded. Run the cell again." in failure(lab, "pd.plot()")
    assert lab.value("pd.plot()") == "matplotlib"
    assert "matplotlib_inline" in lab.value("__import__('os').environ['MPLBACKEND']")


def test_pip_installs_from_pypi_and_the_distribution(lab):
    assert "run `%pip install greeter` first" in failure(lab, "import greeter")
    shown = lab.run("%pip install -q -U greeter  # and what it needs\nimport greeter, polite")
    assert "Installed greeter, polite, toolz, until Python restarts." in shown
    for command in ("!pip", "pip", "!python -m pip", "%pip3"):
        assert "installed already" in lab.run(f"{command} install greeter")
    assert re.search(r"polite +\| 1\.0", lab.run("%pip list"))


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("%pip install desktop", "PyPI has no build of 'desktop' for browsers"),
        ("%pip install misspelt", "PyPI gave nothing for misspelt"),
        ("%pip uninstall numpy", "pip can only `list`, and `install`"),
        ("%pip install 'loner", "pip can only `list`, and `install`"),
        ("!ls", "A browser has no shell"),
        ("import tkinter", "Python has no tkinter in a browser"),
    ],
)
def test_what_cannot_be_installed_says_why(lab, code, words):
    assert words in failure(lab, code)


def test_text_that_looks_like_code_fetches_nothing(visit, lab):
    text = "import sympy\n%pip install loner"
    lab.run("import linmat_tour")
    lab.run(f"%%text words\n{text}")
    assert (lab.value("words"), visit.indexes.asked) == (text, [])


def test_text_cell_without_text_fails_so_that_the_old_text_is_not_used(lab):
    lab.run("import linmat_tour")
    assert "Write your text below it" in failure(lab, "%%text words Is this it?\nOr this?")
    cells.start(lab, "print('started')", "%%text words\n", "print(words)")
    _, refused, dropped = cells.shown(lab)
    assert ("the cell body is empty" in refused, dropped) == (True, "")


def test_pip_inside_a_string_stays_text(lab):
    assert "Installed loner" in lab.run("steps = '''\npip install greeter\n'''\n%pip install loner")
    assert lab.value("steps") == "\npip install greeter\n"


def test_stop_ends_a_download_that_hangs_and_the_next_one_works(visit, lab):
    visit.indexes.state = "silent"
    cells.start(lab, "import mpmath", until="Downloading mpmath")
    lab.press_stop()
    assert "KeyboardInterrupt" in cells.shown(lab)[0]
    visit.indexes.state = "online"
    assert lab.run("import mpmath; print(mpmath.NAME)").endswith("\nmpmath\n")


@pytest.mark.parametrize(
    "code",
    [
        "await asyncio.sleep(999)",
        "time.sleep(999)",
        "while True: __import__('pyodide.ffi').ffi.run_sync(asyncio.sleep(0.01))",
    ],
    ids=["awaits", "sleeps", "blocks"],
)
def test_stop_interrupts_a_cell_that_waits(lab, code):
    cells.check_that_stop_interrupts(lab, code)


def test_stop_with_nothing_running_harms_no_later_cell(lab):
    lab.press_stop()
    assert lab.run("import time; time.sleep(0.1); print('whole')") == "whole\n"


def test_upload_is_stored_once_and_whole(lab):
    data = bytes(range(251)) * 14_000
    lab.page.evaluate("""() => {
        const { put } = IDBObjectStore.prototype;
        window.stored = 0;
        IDBObjectStore.prototype.put = function (value, key) {
            if (key === "large.bin") stored += value.content.length;
            return put.call(this, value, key);
        };
    }""")
    lab.upload({"large.bin": data})
    assert base64.b64decode(lab.read("large.bin")) == data
    # Chunk by chunk, the cost was the square of the size: minutes for a model.
    assert lab.page.evaluate("stored") == len(base64.b64encode(data))


def test_imports_do_not_read_the_visitors_files(lab):
    lab.page.evaluate("""() => {
        const { openCursor } = IDBObjectStore.prototype;
        window.listings = 0;
        IDBObjectStore.prototype.openCursor = function (...args) {
            listings += this.name === "files";
            return openCursor.apply(this, args);
        };
    }""")
    lab.run("import importlib.util\nfor n in range(100): importlib.util.find_spec(f'absent{n}')")
    # The file list takes one now and then.
    assert lab.page.evaluate("listings") < 50


def test_stop_offers_a_restart_for_a_cell_that_computes(lab):
    written = ["kept = 7\nprint('started', flush=True)\nwhile True: pass", "print('kept' in globals())"]
    cells.start(lab, *written)
    lab.press_stop()
    notice = lab.page.locator(".Toastify__toast", has_text="cannot be interrupted")
    with lab.page.expect_worker():
        notice.get_by_role("button", name="Restart").click()
    assert [text.strip() for text in cells.shown(lab)] == ["started", ""]
    assert cells.sources(lab) == written
    notice.wait_for(state="detached")

    lab.page.locator(".jp-CodeCell .cm-content").nth(1).press("Control+Enter")
    lab.page.locator(".jp-OutputArea-output", has_text="False").wait_for()
    cells.check_that_stop_interrupts(lab, "await asyncio.sleep(999)")
