"""The notebooks in a browser without WebGPU. What needs no GPU is tested here, where it costs least."""

import dataclasses
import json

import numpy as np
import pytest

from . import browser, notebooks, servers, test_downloads, test_minilm_example
from .every_notebook import ONE_FILE, EveryNotebook, run_and_check
from .minilm import Reference

# A test can ask, through storage, that the next kernel lack an adapter and JSPI instead.
PRELUDE = f"if (await caches.has('older')) {{ {servers.NO_ADAPTER}{servers.NO_JSPI} }} else {{ {servers.NO_WEBGPU} }}"
FILE = f"{servers.REPOSITORY}/resolve/main/{servers.MODEL_FILE}"
SEARCH = "05-semantic-search.ipynb"
FORGET = f"""
from linmat_tour import hub
for name in {notebooks.MODEL_FILES}:
    await hub.forget({servers.REPOSITORY!r}, name)
"""


@pytest.fixture(scope="module")
def tab(chromium):
    with notebooks.visit(chromium, PRELUDE, "cpu", True, notebooks.model_folder()) as tab:
        yield tab


class TestWithoutWebGpu(EveryNotebook):
    pass


def test_first_notebook_of_the_last_release_still_runs(tab, minilm):
    name = "01-first-steps.ipynb"
    shown = tab.run(name, json.loads((notebooks.RELEASED / name).read_text()))
    assert "Using the weights of all-MiniLM-L6-v2." in shown["model"]
    minilm.check(*tab.value("tokens, y, await x_rotated.numpy_async(), y_rotated"))


def test_second_notebook_of_the_last_release_still_runs(tab):
    name = "02-conformance.ipynb"
    with tab.pytest_options(ONE_FILE):
        shown = tab.run(name, json.loads((notebooks.RELEASED / name).read_text()))
    assert "passed and none failed" in shown["run"]
    assert tab.value("report.counts['cpu']['passed']") > 0


@pytest.mark.parametrize("path", sorted(notebooks.RELEASED.glob("stored-*.ipynb")), ids=lambda path: path.stem)
def test_notebook_that_a_visitor_stored_still_runs_and_draws(tab, path):
    shown = tab.run(path.name, json.loads(path.read_text(encoding="utf-8")))
    charts = [name for name, text in shown.items() if "<Chart" in text]
    assert charts
    assert all(tab.chart_text(name) for name in charts)


def test_sentences_are_text(tab):
    tab.run(SEARCH)
    lines = ["constructor", r"C:\Users\me", 'She said """no""" {twice}', ">>> 100% true?", "So long " * 12 + "now"]
    notebooks.type_in(tab.lab, "text", "The cat is asleep on the sofa.", "\n".join(lines))
    notebooks.type_in(tab.lab, "question", "Any delays", r"Is C:\Users\me")
    try:
        tab.run_again()
        assert tab.value("sentences[:5]") == lines
        for chart in ("sentences", "search"):
            drawn = notebooks.unspaced(tab.chart_text(chart))
            assert [line for line in lines if notebooks.unspaced(line) not in drawn] == []
        assert r"Is C:\Users\me" in tab.chart_text("search")
    finally:
        notebooks.type_in(tab.lab, "text", "\n".join(lines), "The cat is asleep on the sofa.")
        notebooks.type_in(tab.lab, "question", r"Is C:\Users\me", "Any delays")
        tab.lab.page.evaluate("jupyterapp.shell.currentWidget.context.save()")


def test_rate_of_numpy_counts_the_rows_that_there_are(tab):
    tab.run("01-start-here.ipynb")
    tab.lab.run("from unittest import mock; clock = mock.patch.object(tour, 'seconds', mock.AsyncMock(return_value=1))")
    tab.lab.run("clock.start()")
    try:
        tab.edit("speed", "otherwise=256", "otherwise=8")
        assert tab.value("ours, numpys") == [2 * 8**3] * 2
    finally:
        tab.lab.run("clock.stop()")


def test_embeddings_match_sentence_transformers(tab):
    tab.reset()
    tab.lab.run("from linmat_tour.model import load_minilm; model = await load_minilm('cpu')")
    test_minilm_example.check(tab.value(f"model.embed({test_minilm_example.SENTENCES!r}).numpy()"), "cpu in Chromium")


def test_download_shows_progress_and_is_kept_for_the_next_visit(tab):
    tab.reset()
    tab.lab.run(FORGET)
    tab.downloads.clear()
    tab.run(SEARCH)
    assert "model.safetensors: 100%" in tab.text("model")
    assert "90.9M/90.9M" in tab.text("model")
    assert tab.downloads == list(notebooks.MODEL_FILES)

    tab.lab.page.evaluate("caches.open('older')")
    with tab.lab.page.context.new_page() as page:
        page.goto(f"{tab.lab.page.url.partition('?')[0]}?workspace=later&path={SEARCH}")
        later = dataclasses.replace(tab, lab=browser.Lab(page, tab.lab.outside_requests))
        later.lab.wait_for_kernel()
        assert "model.safetensors: kept in this browser" in run_and_check(later, SEARCH)["model"]
        assert not later.value("__import__('pyodide.ffi').ffi.can_run_sync()")
    tab.lab.page.evaluate("caches.delete('older')")
    assert tab.downloads == list(notebooks.MODEL_FILES)


def test_offline_visitor_is_told_what_to_do(tab):
    offline = dataclasses.replace(tab, endpoint=f"{tab.endpoint}/missing")
    offline.reset()
    tab.lab.run(FORGET)
    with pytest.raises(browser.CellError, match=r"^ModelError: could not download .*404\n.*Upload button"):
        offline.run(SEARCH)

    assert "RANDOM WEIGHTS" in offline.run("04-why-rotate.ipynb")["model"]
    reference = Reference(*map(np.array, tab.value("weight, bias")))
    reference.check(*tab.value("tokens, y, turned, y_rotated"))
    for chart in ("outliers", "errors", "weights"):
        assert "RANDOM WEIGHTS" in tab.chart_text(chart)


def test_uploaded_files_replace_the_download(tab, tmp_path):
    small = notebooks.small_model(tmp_path)
    whole = (small / "model.safetensors").read_bytes()
    tab.open(SEARCH)
    tab.downloads.clear()
    try:
        tab.upload(
            {name: (small / name).read_bytes() for name in notebooks.MODEL_FILES} | {"model.safetensors": whole[:-9]}
        )
        with pytest.raises(browser.CellError, match=r"ModelError: model.safetensors is not a usable .*\nReplace your"):
            tab.run(SEARCH)

        tab.upload({"model.safetensors": whole})
        assert "its checksum differs" in tab.rerun("model")
        assert "model.safetensors: using your file" in tab.edit("model", "(device)", "(device, verify=False)")
        tab.lab.run("text = 'One.\\nAnother.'")
        tab.rerun("sentences")
        expected = test_minilm_example.example.MiniLM(small, "cpu").embed(tab.value("sentences")).numpy()
        np.testing.assert_allclose(tab.value("embeddings.numpy()"), expected, atol=1e-5)
        assert tab.downloads == []
        tab.edit("model", "(device, verify=False)", "(device)")
    finally:
        tab.delete(notebooks.MODEL_FILES)


@test_downloads.failures
def test_failed_download_raises_and_keeps_nothing(tab, hub, tmp_path, endpoint, patience, reason):
    code = test_downloads.attempt(f"{hub}/{endpoint}", patience, tmp_path)
    test_downloads.check(tab.lab.run(f"{code}\nawait attempt()"), reason)
    assert tab.lab.page.evaluate("(url) => caches.match(url).then(Boolean)", f"{hub}/{endpoint}/{FILE}") is False


@pytest.mark.parametrize("name", test_downloads.RECOVERIES)
def test_download_recovers(tab, tmp_path, name):
    requests = test_downloads.check_recovery(name, lambda code: tab.lab.run(f"{code}\nawait attempt()"), tmp_path)
    # A browser says this when it passes by its HTTP cache, where a retry would wait behind the first try.
    assert {headers["Cache-Control"] for headers in requests} == {"no-cache"}
