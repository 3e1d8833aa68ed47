"""A language model on every device. tests/integration/test_models.py compares with transformers."""

import json
import pickle
from unittest import mock

import numpy as np
import pytest

import linmat as lm
from linmat.models import sampling, session

from .small_models import finished, reference_logits, relative_error, write_model
from .test_recovery import lose

PROMPT = list(b"Once upon a time")


def assert_greedy(config, tensors, prompt, answer):
    scores = reference_logits(config, tensors, prompt + answer[:-1])[len(prompt) - 1 :]
    assert answer == scores.argmax(1).tolist()


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_logits_and_greedy_tokens(shader_device, tmp_path, family):
    config, tensors = write_model(tmp_path, family, tie_word_embeddings=family == "qwen3")
    model = lm.models.load(tmp_path, device=shader_device)
    with lm.no_downloads():
        logits = model.logits(PROMPT)
    assert relative_error(logits, reference_logits(config, tensors, PROMPT)) < 1e-5
    assert_greedy(config, tensors, PROMPT, finished(model.generate(PROMPT, max_new_tokens=12, stop_ids=[])))


def test_bursts_replayed_batches_and_growing_caches(shader_device, tmp_path, monkeypatch):
    """A real GPU's way of working, with limits so small that one answer crosses them all."""
    for name, value in {"BATCH": 16, "_REPLAYED_BATCHES": (16,), "_LEAST_CAPACITY": 32}.items():
        monkeypatch.setattr(session, name, value)
    config, tensors = write_model(tmp_path, "qwen2")
    model = lm.models.load(tmp_path, device=shader_device)
    with model._session() as held:
        held._replays_batches = True
    prompt = [*PROMPT, *PROMPT[:9]]
    answer = model.generate(prompt, max_new_tokens=20, stop_ids=[])
    answer._runs_ahead = True
    assert_greedy(config, tensors, prompt, finished(answer))
    assert (len(answer.ids), held._capacity) == (20, 64)


def test_a_packed_model_is_near_its_original_and_saves_exactly(shader_device, tmp_path):
    config, tensors = write_model(tmp_path, "qwen2")
    model = lm.models.load(tmp_path, bits=8, device=shader_device)
    logits = model.logits(PROMPT).numpy()
    assert 1e-4 < relative_error(logits, reference_logits(config, tensors, PROMPT)) < 0.05
    model.save(tmp_path / "packed")
    again = lm.models.load(tmp_path / "packed", device=shader_device)
    assert (again.nbytes, again.bits) == (model.nbytes, 8)
    assert np.array_equal(again.logits(PROMPT).numpy(), logits)
    assert finished(again.generate(PROMPT, max_new_tokens=1, stop_ids=[])) == [logits[-1].argmax()]
    with pytest.raises(lm.ArgumentError, match=r"model\.save"):
        pickle.dumps(model)


@pytest.mark.parametrize(("candidates", "top_p"), [(None, 1.0), (5, 1.0), (5, 0.6), (260, 0.3)])
def test_a_draw_picks_the_token_whose_share_it_falls_in(shader_device, rng, candidates, top_p):
    scores = (2 * rng.standard_normal(260)).astype(np.float32)
    scores[0] = -np.inf
    order = np.arange(260) if candidates is None else np.argsort(-scores)[:candidates]
    shares = np.exp(np.float64(scores[order]) / 0.7)
    shares /= shares.sum()
    sums = shares[shares.cumsum() - shares < top_p].cumsum()
    for draw in (0.0, 0.2, 0.55, 0.9, 0.999):
        given = [lm.asarray(values, "float32", shader_device) for values in (scores, [0.7], [top_p], [draw])]
        chosen = sampling.choose(given[0], candidates, *given[1:])
        assert chosen.tolist() == [order[np.searchsorted(sums, draw * sums[-1], "right")]]


def test_an_embedding_past_a_buffer_is_refused_from_the_configuration(shader_gpu, tmp_path):
    config, _ = write_model(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": 1 << 22, "tie_word_embeddings": True}))
    full = mock.patch.object(shader_gpu.backend, "allocate", side_effect=lm.OutOfMemoryError("no room"))
    with full, pytest.raises(lm.OutOfMemoryError, match="bits="):
        lm.models.load(tmp_path, device=shader_gpu)


def test_a_lost_device_ends_one_answer_at_most(shader_gpu, tmp_path):
    config, tensors = write_model(tmp_path, "qwen2")
    model = lm.models.load(tmp_path, device=shader_gpu)
    answer = model.generate(PROMPT, max_new_tokens=8, stop_ids=[])
    answer._runs_ahead = True
    answer._receive(burst := answer._queued(), burst.tolist())
    lose(shader_gpu)
    with pytest.raises(lm.DeviceLostError, match="ask again"):
        finished(answer)
    assert_greedy(config, tensors, PROMPT, finished(model.generate(PROMPT, max_new_tokens=4, stop_ids=[])))
