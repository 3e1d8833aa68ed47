"""Notebook 8 in a browser that cannot block: whole with a small model, and its answer with the real one."""

import contextlib
import shutil
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from lite.pages import FEATURED

import linmat as lm

from ..conformance.small_models import write_model
from . import browser, notebooks, servers

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHTS = "model.safetensors"


@contextlib.contextmanager
def breaking_hub(folders):
    """Serves each folder under its name. It hangs up halfway through the real weights, unless asked for a range."""
    asked = []

    class Handler(servers.QuietHandler):
        def end_headers(self):
            self.send_header("Access-Control-Allow-Origin", "*")
            self.send_header("Cache-Control", "no-store")
            super().end_headers()

        def do_GET(self):
            endpoint, _, name = self.path[1:].partition(f"/{REAL}/resolve/main/")
            path, wanted = folders[endpoint] / name, self.headers["Range"]
            asked.append((name, bool(wanted)))
            if not path.is_file():
                return self.send_error(404)
            size, start = path.stat().st_size, int(wanted.removeprefix("bytes=").rstrip("-")) if wanted else 0
            self.send_response(206 if wanted else 200)
            self.send_header("Content-Length", str(size - start))
            if wanted:
                self.send_header("Content-Range", f"bytes {start}-{size - 1}/{size}")
            self.end_headers()
            with path.open("rb") as file:
                file.seek(start)
                if name == WEIGHTS and endpoint == "real" and not wanted:
                    self.wfile.write(file.read(size // 2))
                else:
                    shutil.copyfileobj(file, self.wfile)

    with servers.running(Handler) as server:
        yield server.url, asked


@pytest.fixture(scope="module")
def tab(chromium, tmp_path_factory):
    small = tmp_path_factory.mktemp("small")
    write_model(small, max_position_embeddings=512)
    files = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", WEIGHTS)
    (real,) = {Path(hf_hub_download(REAL, name)).parent for name in files}
    with (
        breaking_hub({"small": small, "real": real}) as (url, asked),
        browser.visit(chromium, prelude=servers.NO_JSPI) as lab,
    ):
        yield notebooks.Tab(lab, "webgpu", False, small, f"{url}/small", asked)


def test_the_notebook_runs_and_a_second_visit_packs_nothing(tab):
    shown = tab.run(FEATURED)
    expected = lm.models.load(tab.model, bits=4, device="cpu")
    assert f"2 blocks in {expected.nbytes:,} bytes" in shown["model"]
    assert tab.value("len(messages)") == 2
    assert "a second" in shown["chat"]
    sizes, divergences = zip(*tab.value("[*results.values()]"), strict=True)
    assert list(sizes) == sorted(sizes)
    assert list(divergences) == sorted(divergences, reverse=True)
    assert len(tab.marks("bits", "symbol")) == 4

    tab.downloads.clear()
    tab.lab.run("""
import shutil, pathlib
from unittest import mock
shutil.rmtree(pathlib.Path.home() / ".cache/linmat")
with mock.patch("linmat.models.packing.quantize", None):
    again = await lm.models.load_async(name, bits=4, device="webgpu")
answers = [each.generate("Hello", max_new_tokens=3, stop_ids=[]) for each in (model, again)]
for answer in answers:
    async for piece in answer:
        pass
shutil.rmtree(pathlib.Path.home() / ".cache/linmat")
""")
    on_cpu, on_webgpu = tab.value("[answer.ids for answer in answers]")
    assert (len(on_cpu), on_cpu, tab.downloads) == (3, on_webgpu, [])
    assert tab.lab.outside_requests == []


def test_the_real_model_answers_after_a_broken_download(tab):
    tab.endpoint = tab.endpoint.replace("/small", "/real")
    tab.open(FEATURED)
    tab.rerun("device")
    # Packing it would take most of the time that all the notebooks have.
    assert "30 blocks in 269," in tab.edit("model", "bits=4", "bits=None")
    assert [resumed for name, resumed in tab.downloads if name == WEIGHTS][-2:] == [False, True]
    tab.lab.run(tab.lab.page.evaluate(f"{notebooks._model('ask')}.sharedModel.getSource()"))
    tab.lab.run(tab.lab.page.evaluate(f"{notebooks._model('question')}.sharedModel.getSource()"))
    assert "The capital of France is Paris." in tab.edit("chat", "64", "7")
