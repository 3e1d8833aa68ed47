"""Drive the real JupyterLite site in Chromium."""

import contextlib
import inspect
import json
import re
import textwrap
from dataclasses import dataclass

from lite import FIRST_NOTEBOOK
from lite.serve import notebook_url
from playwright.sync_api import Page
from tools.system import SetupError, find_chromium

from . import servers
from .outputs import as_text

# Seconds after which a cell counts as hung. Nothing is judged by its speed.
HANG = 300

EXECUTE = """async ([code, seconds]) => {
    const future = jupyterapp.shell.currentWidget.sessionContext.session.kernel.requestExecute({ code });
    const outputs = [];
    future.onIOPub = ({ header, content }) => {
        const output = { output_type: header.msg_type, ...content };
        if (header.msg_type === "update_display_data") {
            const shown = outputs.find((old) => old.transient?.display_id === content.transient.display_id);
            if (shown) shown.data = content.data;
        } else if (["stream", "display_data", "execute_result", "error"].includes(header.msg_type)) {
            outputs.push(output);
        }
    };
    const hung = new Promise((resolve) => setTimeout(resolve, seconds * 1000, null));
    const reply = await Promise.race([future.done, hung]);
    return { outputs, status: reply?.content.status ?? `still running after ${seconds} s` };
}"""

LAST_CELL_DONE = """() => {
    const cells = [...jupyterapp.shell.currentWidget.model.cells].filter((cell) => cell.type === "code");
    const failed = cells.some((cell) => cell.outputs.toJSON().some((output) => output.output_type === "error"));
    return failed || cells.every((cell) => cell.executionCount !== null && cell.executionState === "idle");
}"""


class CellError(Exception):
    """A cell raised or hung. The message is all that it printed."""


@dataclass
class Lab:
    """A JupyterLab tab with a notebook open, and that notebook's kernel."""

    page: Page
    outside_requests: list

    def wait_until(self, script, timeout=HANG):
        # Playwright's default, a look at every frame, keeps a browser with no GPU busy drawing.
        self.page.wait_for_function(script, timeout=timeout * 1000, polling=100)

    def wait_for_notebook(self):
        """Wait until a notebook is open, and return its path."""
        self.wait_until("window.jupyterapp?.shell.currentWidget?.context?.isReady")
        return self.page.evaluate("jupyterapp.shell.currentWidget.context.path")

    def wait_for_kernel(self):
        self.wait_until("window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel")
        self.run("pass")

    def run(self, code, timeout=HANG):
        """Run code as one cell and return what it showed."""
        result = self.page.evaluate(EXECUTE, [code, timeout])
        text = as_text(result["outputs"])
        if result["status"] != "ok":
            raise CellError(f"{text}\n[{result['status']}]")
        return text

    def value(self, expression):
        """The value of an expression in the kernel, through JSON. NumPy's values come as lists and numbers."""
        shown = self.run(f"import json; print(json.dumps(({expression}), default=lambda value: value.tolist()))")
        return json.loads(shown.splitlines()[-1])

    def define(self, function):
        """Run a function's definition in the kernel."""
        self.run(textwrap.dedent(inspect.getsource(function)))

    def call(self, function):
        """Run a function's source in the kernel, where `np`, `lm` and `pytest` are imported, and return its value."""
        self.run("import numpy as np, linmat as lm, pytest")
        self.define(function)
        return self.value(f"{'await ' * inspect.iscoroutinefunction(function)}{function.__name__}()")

    def run_all_cells(self):
        """Choose Run All Cells from the menu."""
        self.page.get_by_role("menuitem", name="Run", exact=True).click()
        self.page.get_by_role("menuitem", name=re.compile("^Run All Cells")).click()

    def press_stop(self):
        self.page.locator('.jp-NotebookPanel-toolbar [data-jp-item-name="interrupt"]').click()

    def results(self, timeout=HANG):
        """Wait for the notebook's cells, and return what each code cell shows, by the cell's id."""
        self.wait_until(LAST_CELL_DONE, timeout)
        cells = self.page.evaluate("jupyterapp.shell.currentWidget.model.toJSON().cells")
        outputs = {cell["id"]: cell["outputs"] for cell in cells if cell["cell_type"] == "code"}
        for shown in outputs.values():
            if any(output["output_type"] == "error" for output in shown):
                raise CellError(as_text(shown))
        return {name: as_text(shown) for name, shown in outputs.items()}

    def read(self, path):
        """The content of a file or folder on the notebook drive, as JupyterLab gets it."""
        get = "async (path) => (await jupyterapp.serviceManager.contents.get(path, { content: true })).content"
        return self.page.evaluate(get, path)

    def upload(self, files):
        """Upload through the file browser's button."""
        with self.page.expect_file_chooser() as chooser:
            self.page.locator('[data-jp-item-name="uploader"]').click()
        chooser.value.set_files([{"name": name, "mimeType": "", "buffer": data} for name, data in files.items()])
        for name in files:
            self.page.locator(".jp-DirListing-item", has_text=name).wait_for()

    def in_worker(self, script):
        """Evaluate JavaScript in the kernel's worker, without running a cell."""
        (worker,) = self.page.workers
        return worker.evaluate(script)


@contextlib.contextmanager
def chromium(playwright):
    """Start the system's Chromium, cut off from all but loopback. It has WebGPU even with no GPU."""
    path = find_chromium()
    if path is None:
        raise SetupError("Chromium is not on PATH. Run `make test` to install it, or name it in LINMAT_CHROMIUM.")
    with servers.dead_end() as (proxy, _):
        # Playwright turns off the sandbox and background networking, but not autofill's questions to Google.
        flags = ["--disable-quic", f"--autofill-server-url={proxy}", "--enable-unsafe-webgpu"]
        # SwiftShader zeroes workgroup memory with one store for each word. Dawn's loop compiles 3 times faster.
        flags += ["--disable-dawn-features=use_vulkan_zero_initialize_workgroup_memory_extension"]
        browser = playwright.chromium.launch(executable_path=path, args=flags, proxy=_proxy_settings(proxy))
        with contextlib.closing(browser):
            yield browser


@contextlib.contextmanager
def visitor(browser, **options):
    """An empty tab of a new visitor, with empty caches and storage. `options` go to Playwright's context."""
    # A proxy sees the requests of workers and service workers too, which a page's own events can miss.
    with servers.dead_end() as (proxy, asked):
        options = {"proxy": _proxy_settings(proxy), "viewport": {"width": 1280, "height": 900}, **options}
        with contextlib.closing(browser.new_context(**options)) as context:
            context.set_default_timeout(HANG * 1000)
            yield Lab(context.new_page(), asked)


@contextlib.contextmanager
def visit(browser, notebook=FIRST_NOTEBOOK, *, prelude="", host=None):
    """Open a notebook as a new visitor, and wait for its kernel."""
    with servers.site(prelude, host) as site, visitor(browser) as lab:
        lab.page.goto(notebook_url(site, notebook))
        lab.wait_for_kernel()
        yield lab


def _proxy_settings(url):
    return {"server": url, "bypass": "127.0.0.1"}
