"""examples/minilm.py against sentence-transformers. The tests of notebook 5 cover the browser."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from examples import minilm as example

import linmat as lm

from ..conformance.targets import SELECTED, open_target
from . import notebooks

REFERENCE = json.loads((Path(__file__).parent / "fixtures" / "minilm.json").read_text())
SENTENCES, EMBEDDINGS = REFERENCE["sentences"], np.array(REFERENCE["embeddings"])
TOLERANCE = 1e-4


@pytest.fixture(scope="module")
def folder():
    return notebooks.model_folder()


def check(embeddings, where):
    assert np.shape(embeddings) == EMBEDDINGS.shape
    error = np.abs(embeddings - EMBEDDINGS).max()
    print(f"{where}: largest error {error:.1e}")
    assert error < TOLERANCE


def test_tokens_match_the_reference(folder):
    tokenizer = example.Tokenizer(folder / "vocab.txt")
    assert {text: tokenizer(text) for text in REFERENCE["tokens"]} == REFERENCE["tokens"]


@pytest.mark.parametrize("name", [name for name in SELECTED if name in ("cpu", "webgpu", "cuda")])
def test_embeddings_match_the_reference_with_one_read_back(folder, name):
    device = open_target(name)
    model = example.MiniLM(folder, device)
    with lm.profile() as profile:
        result = model.embed(SENTENCES)
        assert profile.bytes_downloaded == 0
        embeddings = result.numpy()
    assert {call.device for call in profile.calls} == {device}
    assert profile.bytes_downloaded == (0 if name == "cpu" else embeddings.nbytes)
    # Only ids, the mask and the pooling weights go up.
    assert profile.bytes_uploaded <= 3 * 4 * len(SENTENCES) * max(len(REFERENCE["tokens"][text]) for text in SENTENCES)
    check(embeddings, name)


def test_no_texts_and_a_bare_string(folder):
    model = example.MiniLM(folder, "cpu")
    assert model.embed([]).shape == (0, 384)
    with pytest.raises(TypeError, match="list"):
        model.embed("one text")


def test_input_of_a_layer(folder):
    model = example.MiniLM(folder, "cpu")
    assert model.input_of("encoder.layer.2.output.dense", "Two words").shape == (4, 1536)
    for name in ("encoder.layer.6.output.dense", "encoder.layer.0.output.LayerNorm", "pooler.dense"):
        with pytest.raises(lm.ArgumentError, match="not a linear layer"):
            model.input_of(name, "")


def test_the_command_prints_similarities(folder):
    command = [sys.executable, example.__file__, folder, *SENTENCES[::2], "--device", "cpu"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    shown = [[float(word) for word in line.split()[:2]] for line in lines]
    np.testing.assert_allclose(shown, EMBEDDINGS[::2] @ EMBEDDINGS[::2].T, atol=1e-3)
