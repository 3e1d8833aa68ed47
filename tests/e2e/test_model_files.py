"""A visitor's own files in place of the model's download: the right one works, and a wrong one says what is wrong."""

import asyncio
import importlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from lite import NOTEBOOKS
from safetensors.numpy import load, save

from . import notebooks, servers, test_minilm_example


@pytest.fixture
def loader(monkeypatch, tmp_path):
    """The notebooks' loader, working in an empty folder with an empty cache."""
    monkeypatch.syspath_prepend(NOTEBOOKS)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return importlib.import_module("linmat_tour.model")


def load_from(hub_folder, loader, monkeypatch):
    # A thread of its own, because Playwright may be running an event loop in this one.
    with notebooks.hub(hub_folder) as (endpoint, asked), ThreadPoolExecutor(1) as pool:
        monkeypatch.setenv("HF_ENDPOINT", endpoint)
        return pool.submit(asyncio.run, loader.load_minilm("cpu")).result(), asked


def test_published_file_replaces_its_download_and_one_changed_bit_is_noticed(loader, monkeypatch):
    shutil.copyfile(notebooks.model_folder() / servers.MODEL_FILE, servers.MODEL_FILE)
    model, asked = load_from(notebooks.model_folder(), loader, monkeypatch)
    assert asked == ["config.json", "vocab.txt"]
    test_minilm_example.check(model.embed(test_minilm_example.SENTENCES).numpy(), "own file")

    with open(servers.MODEL_FILE, "r+b") as file:
        file.seek(60_000_000)
        byte = file.read(1)[0]
        file.seek(60_000_000)
        file.write(bytes([byte ^ 1]))
    with pytest.raises(loader.ModelError, match="checksum differs"):
        load_from(notebooks.model_folder(), loader, monkeypatch)


def setting(**changes):
    return lambda data: json.dumps(json.loads(data) | changes).encode()


@pytest.mark.parametrize(
    ("name", "spoil", "reason"),
    [
        ("model.safetensors", lambda data: b"", "truncated"),
        ("model.safetensors", lambda data: b"<!doctype html><title>Sign in</title>", "HTML"),
        ("model.safetensors", lambda data: save({"other": np.ones(3, "float32")}), "has no embeddings.word"),
        ("model.safetensors", lambda data: save({name: x[1:] for name, x in load(data).items()}), "of shape"),
        ("config.json", lambda data: data[:-5], "not a JSON object"),
        ("config.json", lambda data: b"[1]", "not a JSON object"),
        ("config.json", lambda data: b"[" * 5000, "more brackets"),
        ("config.json", setting(model_type="gpt2"), "this is BERT"),
        ("config.json", setting(hidden_size=None), "no number for hidden_size"),
        ("vocab.txt", lambda data: b"\xff\xfe", "not UTF-8"),
        ("vocab.txt", lambda data: b"words", "not a BERT vocabulary"),
        ("vocab.txt", lambda data: data[:-20], "lines, but config.json needs"),
    ],
)
def test_wrong_file_is_named_with_the_reason(loader, monkeypatch, tmp_path, name, spoil, reason):
    notebooks.small_model(tmp_path)
    Path(name).write_bytes(spoil(Path(name).read_bytes()))
    with pytest.raises(loader.ModelError, match=rf"^{name} .*{reason}.*\nReplace your .*{name}"):
        load_from(tmp_path, loader, monkeypatch)


def test_wrong_download_is_not_kept(loader, monkeypatch, tmp_path_factory):
    served = notebooks.small_model(tmp_path_factory.mktemp("hub"))
    right = (served / "vocab.txt").read_bytes()
    (served / "vocab.txt").write_text("Something else")
    with pytest.raises(loader.ModelError, match="thrown away"):
        load_from(served, loader, monkeypatch)
    (served / "vocab.txt").write_bytes(right)
    assert load_from(served, loader, monkeypatch)[1] == ["vocab.txt"]


def test_login_page_takes_one_retry(loader, monkeypatch, tmp_path_factory):
    portal = tmp_path_factory.mktemp("portal")
    for name in notebooks.MODEL_FILES:
        (portal / name).write_text("<html>Sign in to this network</html>")
    with pytest.raises(loader.ModelError, match="login page"):
        load_from(portal, loader, monkeypatch)
    model, asked = load_from(notebooks.small_model(tmp_path_factory.mktemp("hub")), loader, monkeypatch)
    assert (model.depth, asked) == (1, list(notebooks.MODEL_FILES))
