"""The notebooks in a browser that has WebGPU but cannot block."""

import pytest

from . import browser, cells, notebooks, servers
from .every_notebook import EveryNotebook


@pytest.fixture(scope="module")
def tab(chromium, tmp_path_factory):
    model = notebooks.first_block(tmp_path_factory.mktemp("model"))
    with notebooks.visit(chromium, servers.NO_JSPI, "webgpu", False, model) as tab:
        yield tab


class TestWithoutJspi(EveryNotebook):
    pass


def test_blocking_compile_shows_the_way(tab):
    with pytest.raises(browser.CellError, match=r"await lm\.wgsl_kernel_async"):
        tab.lab.run("import linmat as lm; await lm.init(); lm.wgsl_kernel('@compute fn main() {}')")


def run_part(tab, within):
    return tab.lab.run(f"""
import os, linmat as lm
from unittest import mock
from linmat_notebooks import suite
await lm.init()
with {within}:
    report = suite.run("--ignore-glob=/*/test_[!h]*.py", "-k", "half_input")
""")


def test_required_target_that_cannot_run_fails(tab):
    summary = run_part(tab, within="mock.patch.dict(os.environ, LINMAT_REQUIRE_DEVICES='webgpu')")
    assert summary.startswith("**✗"), summary
    assert tab.value("report.counts['webgpu']['failed']") > 0


def test_wrong_result_is_reported(tab):
    wrong = "mock.patch.object(lm, 'fwht', lambda x, *args, **options: x)"
    summary = run_part(tab, within=wrong)
    assert summary.startswith("**✗"), summary
    assert "AssertionError" in summary
    assert tab.value("report.counts['cpu']['failed']") > 0

    pasted = tab.lab.run(f"""
from linmat_tour.checks import bug_report, quick_check
with {wrong}:
    print(bug_report(await quick_check(lm.devices()[0]), report.summary()))
""")
    assert "5 of 6 passed\n  FAILED fwht: " in pasted
    assert "FAILED test_hadamard.py::test_half_input_is_left_alone[cpu" in pasted


def test_stop_interrupts_a_loop_that_reads_from_the_gpu(tab):
    tab.open("mine.ipynb", {"cells": [], "metadata": {}, "nbformat": 4, "nbformat_minor": 5})
    tab.lab.run("import linmat as lm; await lm.init(); x = lm.asarray([1, 2], device='webgpu')")
    cells.check_that_stop_interrupts(tab.lab, "while True: await (x * 2).numpy_async()")
    assert tab.value("await (x + 1).numpy_async()") == [2, 3]
