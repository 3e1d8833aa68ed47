"""Type into a notebook of the visitor's own, and run it."""

from . import browser
from .outputs import as_text

_CELLS = "[...jupyterapp.shell.currentWidget.model.cells]"
_WRITE = """(sources) => {
    const { content, model } = jupyterapp.shell.currentWidget;
    const before = model.cells.length;
    model.sharedModel.insertCells(0, sources.map((source) => ({ cell_type: "code", source })));
    model.sharedModel.deleteCellRange(sources.length, sources.length + before);
    content.activeCellIndex = 0;
}"""


def write(lab, *sources):
    """Replace the open notebook's cells."""
    lab.page.evaluate(_WRITE, sources)


def sources(lab):
    return lab.page.evaluate(f"{_CELLS}.map((cell) => cell.sharedModel.source)")


def start(lab, *sources, until="started"):
    """Run these cells, and return when one has printed `until`."""
    write(lab, *sources)
    lab.page.evaluate("() => { jupyterapp.commands.execute('notebook:run-all-cells'); }")
    lab.wait_until(f"{_CELLS}.some((cell) => cell.outputs.toJSON().some(({{ text }}) => text?.includes({until!r})))")


def shown(lab):
    """What each cell shows, once none has a [*]."""
    lab.wait_until(f"{_CELLS}.every((cell) => cell.executionState !== 'running')", timeout=browser.HANG / 3)
    return list(map(as_text, lab.page.evaluate(f"{_CELLS}.map((cell) => cell.outputs.toJSON())")))


def check_that_stop_interrupts(lab, code):
    start(lab, f"import asyncio, time\nkept = 7\nprint('started', flush=True)\n{code}\nkept = 8", "kept = 9")
    lab.press_stop()
    stopped, waiting = shown(lab)
    assert stopped.strip().splitlines()[-1].startswith("KeyboardInterrupt"), stopped
    assert waiting.strip() == ""
    assert lab.value("kept") == 7
