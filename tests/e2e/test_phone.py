"""JupyterLab at 390 pixels, under a finger."""

import pytest
from lite import FIRST_NOTEBOOK
from lite.serve import notebook_url

from . import browser, cells, notebooks, servers

PHONE = {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True}
HAS_ROOM = "jupyterapp.shell.leftCollapsed && jupyterapp.shell.currentWidget.node.clientWidth > 330"
LONG = "A sentence that goes on for far more than forty characters, so that no phone could show it on one line"
NAMES = ["constructor", "__proto__", r"C:\Users\me", '<b>bold</b> & "datum.x"', LONG, LONG.upper(), "很长的句子" * 9]
CHARTS = {
    "bars": "tour.bars(names[4], dict(zip(names, range(-1, 9))), unit='score', note='A note')",
    "groups": "tour.bars('Groups', {'a': {'constructor': 1, names[2]: 2}}, unit='score')",
    "titles": "tour.bars('constructor', {'a': 0.004}, unit='score', note='__proto__')",
    "grid": "tour.grid('Grid', np.eye(len(names)), names)",
    "lines": "tour.lines('Lines', {'constructor': [1, 2], names[2]: [2, 1]}, x='x')",
    "points": "tour.points('Points', {'constructor': (1, 2), 'original': (269, 0)}, x='x', y='y')",
    "roofline": "charts.roofline('linmat', [charts.Point('a copy', 0.1, 1, 1)], 10, 100)",
}
# How far any part of a chart lies outside its cell's output, and by how much the chart was shrunk to that end.
MEASURE = """(chart) => {
    const room = chart.closest(".jp-OutputArea-child").getBoundingClientRect();
    const boxes = [chart, ...chart.querySelectorAll("text")].map((part) => part.getBoundingClientRect());
    const outside = boxes.filter((box) => box.width).flatMap((box) => [room.left - box.left, box.right - room.right]);
    const drawn = chart.viewBox?.baseVal.width ?? chart.width / devicePixelRatio;
    return [Math.max(...outside), boxes[0].width / drawn];
}"""


@pytest.fixture(scope="module")
def lab(chromium):
    with servers.site(servers.NO_WEBGPU) as site, browser.visitor(chromium, **PHONE) as lab:
        lab.page.goto(notebook_url(site, FIRST_NOTEBOOK))
        lab.wait_for_notebook()
        yield lab


def test_file_list_stays_off_the_notebook_until_it_is_asked_for(lab):
    lab.wait_until(HAS_ROOM)
    lab.wait_for_kernel()
    # What JupyterLab's start does, as late as it may come.
    lab.page.evaluate("async () => { await jupyterapp.commands.execute('filebrowser:activate'); }")
    lab.wait_until(HAS_ROOM, timeout=30)

    lab.page.locator('.jp-SideBar [data-id="filebrowser"]').tap()
    lab.page.locator(".jp-DirListing-item", has_text="03-walsh").tap()
    assert not lab.page.evaluate("jupyterapp.shell.leftCollapsed")
    lab.page.evaluate(notebooks.OPEN, "03-walsh-functions.ipynb")
    lab.wait_until(HAS_ROOM, timeout=30)


def test_tap_chooses_a_menu_item(lab):
    lab.wait_for_kernel()
    cells.write(lab, "print('tapped')")
    lab.page.get_by_role("menuitem", name="Run", exact=True).tap()
    lab.page.locator('.lm-Menu-item[data-command="runmenu:run-all"]').tap()
    lab.page.locator(".jp-OutputArea-output", has_text="tapped").wait_for(timeout=60_000)


@pytest.mark.parametrize("kind", CHARTS)
def test_chart_fits_and_shows_any_name_whole(lab, kind):
    lab.wait_for_kernel()
    lab.run(f"import numpy as np, linmat_tour as tour; from linmat.display import charts; names = {NAMES!r}")
    cells.write(lab, CHARTS[kind])
    lab.page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
    chart = lab.page.locator(".vega-embed :is(svg, canvas).marks:visible")
    outside, scale = chart.evaluate(MEASURE, timeout=60_000)
    assert outside <= 1
    assert scale > 0.9
    named = {"bars": NAMES, "titles": NAMES[:2], "grid": NAMES, "points": NAMES[:1], "roofline": []}
    expected = named.get(kind, NAMES[:3:2])
    text = notebooks.unspaced(chart.text_content())
    assert [name for name in expected if notebooks.unspaced(name) not in text] == []


def test_small_bar_keeps_its_digits(lab):
    lab.wait_for_kernel()
    lab.run("import linmat_tour as tour; chart = tour.bars('Rates', {'a': 0.0042, 'b': 0.5, 'c': 0}, unit='GFLOP/s')")
    assert lab.value("[row['label'] for row in chart.spec['data']['values']]") == ["0.0042", "0.50", "0.00"]


def test_value_that_is_not_finite_has_a_label_and_no_bar(lab):
    lab.wait_for_kernel()
    lab.run("import linmat_tour as tour; values = {word: float(word) for word in ['inf', '-inf', 'nan', '2']}")
    lab.run("rows = tour.bars('Errors', values, unit='error').spec['data']['values']")
    assert lab.value("[row['label'] for row in rows]") == ["inf", "-inf", "nan", "2.00"]
    assert lab.value("[row['value'] for row in rows]") == [0, 0, 0, 2]
