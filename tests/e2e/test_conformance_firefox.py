"""The site in Firefox, whose WebGPU is wgpu's and whose adapters have no names."""

import json
import os

import pytest

from . import cells, webdriver

TUNING = json.dumps({"format": 1, "winners": {"one_row": "matvec_32x8x1"}})

# These files force hundreds of shader variants, and take most of the time. Native wgpu runs them with the same
# compiler and adapter, except for the sweeps that .ci/run leaves to Chromium.
# A pattern needs its first slash, or pytest looks only under the notebook's folder.
SWEEPS = ("any_width", "attention", "block_formats", "large_work", "prologue", "rows", "shader_variants")
OPTIONS = [] if os.environ.get("LINMAT_FIREFOX_SWEEPS") else [f"--ignore-glob=/*/test_{name}.py" for name in SWEEPS]

ONE_ROW = """
import linmat as lm
x = lm.ones((8, 2048), device="webgpu")
with lm.profile() as profile:
    assert lm.linear(x[:1], x).tolist() == [[2048] * 8]
"""


@pytest.fixture(scope="module")
def lab(built_site):
    with webdriver.visit(webdriver.firefox) as lab:
        yield lab
        assert lab.outside_requests == []


def test_tuning_that_was_kept_with_no_name_is_taken_over(lab):
    lab.run(f"from linmat.backends.webgpu.browser import _helper\nassert await _helper().writeNotes('', {TUNING!r})")
    lab.run(ONE_ROW)
    assert lab.value("profile.calls[0].kernel") == "matvec_32x8x1"
    assert lab.value("await _helper().readNotes('')") == ""
    lab.run(f"lm.tune('webgpu', forget=True)\n{ONE_ROW}")
    assert lab.value("profile.calls[0].kernel") != "matvec_32x8x1"


def test_first_notebook_runs_on_webgpu(lab):
    lab.run_all_cells()
    assert "software WebGPU adapter" in lab.results()["device"]
    assert lab.value("y.device.kind, y.tolist()") == ["webgpu", [[0, 4, 3, 0], [0, 13, 9, 5]]]


@pytest.mark.parametrize("code", ["time.sleep(999)", "while True: (y + 1).numpy()"], ids=["sleeps", "reads"])
def test_stop_interrupts_a_cell_that_waits(lab, code):
    lab.run("import linmat as lm; y = lm.ones(4, device='webgpu')")
    cells.check_that_stop_interrupts(lab, code)


def test_suite_passes_on_webgpu(lab):
    lab.run("import os; os.environ['LINMAT_REQUIRE_DEVICES'] = 'webgpu'")
    lab.run("from linmat_notebooks import suite")
    lab.run(f"report = suite.run(*{OPTIONS}, targets=['webgpu'])", webdriver.LONGEST_CELL)
    assert lab.value("report.exit_code") == 0, lab.run("report")
    assert lab.value("report.counts['webgpu']['passed']") > 0
