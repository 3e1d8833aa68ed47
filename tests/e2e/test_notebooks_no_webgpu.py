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
