"""The tests that each kind of browser gets. A test file supplies the `tab`, so that one page serves all its tests."""

import re

import numpy as np
import pytest

from ..conformance.checks import sylvester, walsh
from . import notebook_values, notebooks

# Collecting the whole suite in the browser is slow, and test_conformance_notebook.py runs all of it.
ONE_FILE = "--ignore-glob=/*/test_[!a]*.py"


def run_and_check(tab, name):
    shown = tab.run(name)
    assert tab.value("device.kind") == tab.kind
    banner = tab.text("device")
    assert ("no WebGPU here, so this notebook runs on the CPU" in banner) == (tab.kind == "cpu")
    assert ("software WebGPU adapter" in banner) == tab.value("device.is_software")
    check = notebook_values.CHECKS[name]
    tab.lab.run(notebook_values.FETCH)
    check(tab.model, *tab.value(notebook_values.wanted(check)))
    return shown


def assert_bars(tab, cell, values):
    widths = np.array([bar["width"] for bar in tab.marks(cell, "rect")])
    assert widths.max() > 200
    np.testing.assert_allclose(widths / widths.max(), np.abs(values) / np.abs(values).max(), atol=1e-3)


def assert_lines(tab, cell, series):
    drawn = tab.marks(cell, "line")
    for line, values in zip(drawn, series, strict=True):
        assert line["width"] > 400
        assert np.corrcoef(notebooks.heights(line), values)[0, 1] > 0.999


def assert_pictures(tab, cell, images):
    for drawn, image in zip(tab.pictures(cell, len(images[0])), images, strict=True):
        assert np.corrcoef(np.ravel(drawn), np.ravel(image))[0, 1] > 0.98


def break_and_change_the_shader(tab):
    report = tab.edit("shader", "id.x & id.y", "id.x & idd.y").splitlines()
    # The editor shows %%wgsl as line 1.
    assert report[0].startswith("ShaderError: paint, line 6: ")
    assert report[1][report[2].index("^") :].startswith("idd.y")
    assert tab.rerun("picture").startswith("ShaderError: paint did not compile. Mend the cell that starts with")

    tab.edit("shader", "1 - 2 * f32(countOneBits(id.x & idd.y) % 2)", "f32(id.x ^ id.y)")
    tab.rerun("picture")
    assert_pictures(tab, "picture", [np.arange(128)[:, None] ^ np.arange(128)])
    assert tab.value("await y.numpy_async()") == [[0, 4, 3, 0], [0, 13, 9, 5]]


class EveryNotebook:
    @pytest.fixture(autouse=True)
    def stays_on_this_machine(self, tab):
        tab.lab.outside_requests.clear()
        yield
        assert tab.lab.outside_requests == []

    def test_start_here(self, tab):
        run_and_check(tab, "01-start-here.ipynb")
        assert tab.text("arrays").split()[-8:] == ["0", "4", "3", "0", "0", "13", "9", "5"]
        assert_bars(tab, "speed", tab.value("[*speeds.values()]"))
        assert ("your GPU" in tab.text("speed")) == tab.value("device.kind != 'cpu' and not device.is_software")
        assert_lines(tab, "rotation", tab.value("token, rotated"))
        assert_pictures(tab, "picture", [sylvester(128)])
        assert ("no WebGPU" in tab.text("picture")) == (tab.kind == "cpu")
        if tab.kind != "cpu":
            break_and_change_the_shader(tab)

    def test_how_fast(self, tab):
        run_and_check(tab, "02-how-fast.ipynb")
        assert all(label in tab.text("bench") for label in tab.value("[row.label for row in results.measurements]"))
        # The legend's dot alone would be under 120 pixels.
        assert min(tab.canvas_colours("bench").values()) > 150
        assert_lines(tab, "rows", [np.log(tab.value("rates"))])

    def test_walsh_functions(self, tab):
        run_and_check(tab, "03-walsh-functions.ipynb")
        assert "in sequency order: 0 1 2 3 4 5 6 7" in tab.text("orders")
        assert_pictures(tab, "orders", [walsh(32, order) for order in ("natural", "sequency", "dyadic")])
        assert_lines(tab, "signal", tab.value("signal, rebuilt"))
        assert_pictures(tab, "image", tab.value("[*versions.values()]"))

    def test_why_rotate(self, tab):
        assert "Using the weights of all-MiniLM-L6-v2" in run_and_check(tab, "04-why-rotate.ipynb")["model"]
        assert_lines(tab, "outliers", tab.value("[*peaks.values()]"))
        assert_bars(tab, "errors", tab.value("[error for pair in errors.values() for error in pair.values()]"))
        assert_bars(tab, "weights", tab.value("[*weight_errors.values()]"))

    def test_semantic_search(self, tab):
        run_and_check(tab, "05-semantic-search.ipynb")
        assert len(tab.marks("sentences", "rect")) == 36
        assert f"{tab.value('similarities[0, 1]'):.2f}" in tab.text("sentences")
        assert_bars(tab, "search", tab.value("[score for _, score in ranked]"))
        assert "layer_norm" in tab.text("profile")
        assert tab.value("[name for name in __import__('os').listdir() if not name.endswith('.ipynb')]") == []

    def test_write_a_shader(self, tab):
        shown = run_and_check(tab, "06-write-a-shader.ipynb")
        assert_bars(tab, "race", tab.value("[*speeds.values()]"))
        if tab.kind == "cpu":
            assert "julia was not compiled: this browser has no WebGPU" in shown["fractal"]
            assert "the library runs alone" in shown["race"]
        else:
            assert_pictures(tab, "picture", tab.value("[*images.values()]"))
            assert shown["mistake"].startswith("typo, line 14: ")

    def test_check_this_device(self, tab):
        with tab.pytest_options(ONE_FILE):
            run_and_check(tab, "07-check-this-device.ipynb")
        assert f"6 of 6 passed on {tab.kind}" in tab.text("quick")
        summary = tab.text("summary")
        assert tab.lab.page.evaluate("navigator.userAgent") in summary
        assert tab.value("device.description") in summary
        assert f"JSPI: {tab.can_block}" in summary
        ran_on_webgpu = tab.kind == "webgpu" and tab.can_block
        assert bool(re.search(r"webgpu: [1-9]\d* passed, 0 failed", summary)) == ran_on_webgpu
        if not ran_on_webgpu:
            assert "none failed, but nothing ran on webgpu or webgpu-default-limits" in summary
            assert ("no WebGPU" if tab.kind == "cpu" else "block") in summary.partition("Skipped on webgpu")[2]
