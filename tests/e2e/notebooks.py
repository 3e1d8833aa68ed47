"""Run notebooks through JupyterLab's interface, and read back what they computed and drew."""

import contextlib
import json
import re
from dataclasses import dataclass
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from lite import NOTEBOOKS
from lite.pages import FEATURED
from safetensors import safe_open
from safetensors.numpy import save_file

from . import browser, servers

NAMES = sorted(path.name for path in NOTEBOOKS.glob("*.ipynb") if path.name != FEATURED)
"""The language model's notebook has tests of its own."""
RELEASED = Path(__file__).parent / "fixtures"
"""Holds notebooks of earlier releases, as visitors have them in their browsers."""
MODEL_FILES = ("model.safetensors", "config.json", "vocab.txt")

# Starting a kernel costs more than running a notebook, so the next notebook joins the running one.
OPEN = """async (path) => {
    const previous = jupyterapp.shell.currentWidget;
    const { id } = previous.sessionContext.session.kernel;
    // An autosave that is under way would fail, with a dialog.
    previous.context._handleError = async () => {};
    // A tab that is open already does not always take the focus. Closing one leaves its kernel running.
    previous.dispose();
    const panel = await jupyterapp.commands.execute("docmanager:open", { path, kernel: { id } });
    await panel.context.ready;
    await panel.sessionContext.ready;
    await panel.revealed;
    panel.content.node.focus();
    await jupyterapp.commands.execute("notebook:clear-all-cell-outputs");
}"""

SAVE = """([path, content]) =>
    jupyterapp.serviceManager.contents.save(path, { type: "notebook", format: "json", content })"""

SHOW_CELL = """async (id) => {
    const notebook = jupyterapp.shell.currentWidget.content;
    const cell = notebook.widgets.find((cell) => cell.model.id === id);
    await notebook.scrollToCell(cell, "end");
    return cell.node;
}"""

PIXELS = """async (image, side) => {
    await image.decode();
    const context = new OffscreenCanvas(image.naturalWidth, image.naturalHeight).getContext("2d");
    context.drawImage(image, 0, 0);
    const { data, width, height } = context.getImageData(0, 0, image.naturalWidth, image.naturalHeight);
    const light = (x, y) => data.subarray(4 * (y * width + x)).slice(0, 3).reduce((sum, part) => sum + part, 0);
    const along = (length, each) => Array.from({ length: side }, (_, i) => each(Math.floor((i * length) / side)));
    return JSON.stringify(along(height, (y) => along(width, (x) => light(x, y))));
}"""

COLOURS = """(canvas) => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const counts = { blue: 0, orange: 0 };
    for (let i = 0; i < data.length; i += 4) {
        const warmth = data[i] - data[i + 2];
        if (data[i + 3] > 128 && Math.abs(warmth) > 100) counts[warmth > 0 ? "orange" : "blue"]++;
    }
    return counts;
}"""

MARKS = """(chart, kind) => [...chart.querySelectorAll(`.role-mark.mark-${kind} > *`)].map((mark) => {
    const { width, height } = mark.getBBox();
    return { width, height, label: mark.getAttribute("aria-label"), path: mark.getAttribute("d") };
})"""


def model_folder():
    (folder,) = {Path(hf_hub_download(servers.REPOSITORY, name)).parent for name in MODEL_FILES}
    return folder


def first_block(folder):
    """The model cut to one block of its six. A software adapter runs that for a sixth of the cost."""
    whole = model_folder()
    for name in ("model.safetensors", "vocab.txt"):
        (folder / name).symlink_to(whole / name)
    config = json.loads((whole / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "num_hidden_layers": 1}))
    return folder


def small_model(folder):
    """A random BERT of a few kilobytes, with the tensors of the real one's first block."""
    whole, sizes = model_folder(), {384: 24, 1536: 48, 30522: 200}
    config = json.loads((whole / "config.json").read_text()) | {"num_hidden_layers": 1}
    (folder / "config.json").write_text(
        json.dumps({key: sizes.get(n, n) if type(n) is int else n for key, n in config.items()})
    )
    pieces = (whole / "vocab.txt").read_text(encoding="utf-8").split("\n")
    (folder / "vocab.txt").write_text("\n".join(pieces[:104] + pieces[1996:2092]), encoding="utf-8")
    with safe_open(whole / "model.safetensors", "numpy") as file:
        names = filter(re.compile(r"embeddings|encoder\.layer\.0").match, file.keys())
        shapes = {name: [sizes.get(n, n) for n in file.get_slice(name).get_shape()] for name in names}
    rng = np.random.default_rng(0)
    save_file(
        {name: rng.random(shape, np.float32) - 0.5 for name, shape in shapes.items()}, folder / "model.safetensors"
    )
    return folder


@contextlib.contextmanager
def hub(folder):
    """A stand-in for the Hub with the model in `folder`. Yields its address and the list of files asked for."""
    asked = []

    class Handler(SimpleHTTPRequestHandler, servers.QuietHandler):
        def translate_path(self, path):
            asked.append(path.removeprefix(f"/{servers.REPOSITORY}/resolve/main/"))
            return str(folder / (asked[-1] if asked[-1] in MODEL_FILES else "missing"))

        def end_headers(self):
            self.send_header("Access-Control-Allow-Origin", "*")
            # Or the browser's own cache could pass for ours.
            self.send_header("Cache-Control", "no-store")
            super().end_headers()

    with servers.running(Handler) as server:
        yield server.url, asked


@dataclass
class Tab:
    """One page, whose notebooks share a kernel."""

    lab: browser.Lab
    kind: str
    can_block: bool
    model: Path
    endpoint: str
    downloads: list

    def reset(self):
        self.lab.run(f"%reset -f\n__import__('os').environ['HF_ENDPOINT'] = {self.endpoint!r}")

    def open(self, name, content=None):
        self.reset()
        if content:
            self.lab.page.evaluate(SAVE, [name, content])
        self.lab.page.evaluate(OPEN, name)
        self.lab.wait_until(f"jupyterapp.shell.currentWidget?.context?.path === {name!r}")

    def run(self, name, content=None):
        """Choose Run All Cells with no names defined, and return what each code cell shows, by its id."""
        self.open(name, content)
        return self.run_again()

    def run_again(self):
        self.lab.page.evaluate("jupyterapp.commands.execute('notebook:clear-all-cell-outputs')")
        self.lab.run_all_cells()
        return self.lab.results()

    def value(self, expression):
        return self.lab.value(expression)

    @contextlib.contextmanager
    def pytest_options(self, options):
        self.lab.run(f"import os; os.environ['PYTEST_ADDOPTS'] = {options!r}")
        try:
            yield
        finally:
            self.lab.run("import os; del os.environ['PYTEST_ADDOPTS']")

    def upload(self, files):
        self.delete(files)
        self.lab.upload(files)

    def delete(self, names):
        for name in names:
            self.lab.page.evaluate("(name) => jupyterapp.serviceManager.contents.delete(name).catch(() => {})", name)
            self.lab.page.locator(".jp-DirListing-item", has_text=name).wait_for(state="detached")

    def cell(self, name):
        return self.lab.page.evaluate_handle(SHOW_CELL, name).as_element()

    def edit(self, name, old, new):
        type_in(self.lab, name, old, new)
        return self.rerun(name)

    def rerun(self, name):
        """Run a cell with Shift+Enter, and return the text of its output."""
        page, cell = self.lab.page, _model(name)
        before = page.evaluate(f"{cell}.executionCount")
        self.cell(name).wait_for_selector(".cm-content").press("Shift+Enter")
        done = f"(before) => {cell}.executionState === 'idle' && ![null, before].includes({cell}.executionCount)"
        page.wait_for_function(done, arg=before, timeout=browser.HANG * 1000, polling=100)
        return self.text(name)

    def text(self, name):
        return self.cell(name).wait_for_selector(".jp-OutputArea:has(.jp-OutputArea-output)").inner_text()

    def marks(self, name, kind):
        """The "line", "rect" or "symbol" marks of the chart that a cell drew, each with its size on the page."""
        chart = self.cell(name).wait_for_selector(f".vega-embed svg.marks:has(.role-mark.mark-{kind} > *)")
        return chart.evaluate(MARKS, kind)

    def chart_text(self, name):
        return self.cell(name).wait_for_selector(".vega-embed svg.marks:has(.role-mark > *)").text_content()

    def canvas_colours(self, name):
        """How many blue and orange pixels are on the canvas of a cell's chart."""
        return self.cell(name).wait_for_selector(".vega-embed canvas.marks").evaluate(COLOURS)

    def pictures(self, name, side):
        """The brightness of `side` × `side` points of each picture that a cell shows."""
        cell = self.cell(name)
        cell.wait_for_selector(".linmat-pictures img")
        return [json.loads(image.evaluate(PIXELS, side)) for image in cell.query_selector_all(".linmat-pictures img")]


@contextlib.contextmanager
def visit(chromium, prelude, kind, can_block, model):
    with hub(model) as (endpoint, downloads), browser.visit(chromium, prelude=prelude) as lab:
        assert lab.value("__import__('pyodide.ffi').ffi.can_run_sync()") == can_block
        yield Tab(lab, kind, can_block, model, endpoint, downloads)


def type_in(lab, name, old, new):
    """Change a cell in its editor."""
    source = lab.page.evaluate(f"{_model(name)}.sharedModel.getSource()")
    assert old in source
    cell = lab.page.evaluate_handle(SHOW_CELL, name).as_element()
    cell.wait_for_selector(".cm-content").fill(source.replace(old, new))


def _model(name):
    return f"[...jupyterapp.shell.currentWidget.model.cells].find((cell) => cell.id === {name!r})"


def heights(line):
    """How high each point of a drawn line is."""
    return [-float(y) for y in re.findall(r"[ML][^,]+,([-\d.e]+)", line["path"])]


def unspaced(text):
    """A chart breaks its lines where it must."""
    return "".join(text.split())
