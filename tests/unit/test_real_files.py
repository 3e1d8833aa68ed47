"""Checkpoints and text files as they really come, and input at the limits."""

import json
import os
import runpy
import signal
import sys
import threading
import tracemalloc
from collections import deque
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import linmat as lm
from linmat.backends.webgpu.pool import PooledBuffer
from linmat.core.files import replacing

minilm = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "minilm.py"))
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="the system has no fork")
X = np.ones((4, 4), np.float32)


def test_shards(tmp_path):
    index, places = tmp_path / "model.safetensors.index.json", {"a": "1.safetensors", "b": "2.safetensors"}
    for value, (name, file) in enumerate(places.items()):
        lm.save_safetensors(tmp_path / file, {name: np.array([value])}, metadata={name: file})
    index.write_text(json.dumps({"weight_map": places}), encoding="utf-8-sig")
    for path in (tmp_path, index):
        assert {name: x.tolist() for name, x in lm.load_safetensors(path, device="cpu").items()} == {"a": [0], "b": [1]}
    assert lm.safetensors_metadata(tmp_path) == places
    for file, cause in [("3.safetensors", "lacks the shard 3"), ("../1", "beside"), ("2.safetensors", "lacks it")]:
        index.write_text(json.dumps({"weight_map": {"a": file}}))
        with pytest.raises(lm.FormatError, match=cause):
            lm.load_safetensors(tmp_path, device="cpu")


@pytest.mark.parametrize(("code", "kind"), [("F8_E4M3", ml_dtypes.float8_e4m3fn), ("F8_E5M2", ml_dtypes.float8_e5m2)])
def test_every_8_bit_float(tmp_path, code, kind):
    header = json.dumps({"a": {"dtype": code, "shape": [256], "data_offsets": [0, 256]}}).encode()
    (tmp_path / "f").write_bytes(len(header).to_bytes(8, "little") + header + bytes(range(256)))
    found = lm.load_safetensors(tmp_path / "f", device="cpu")["a"].numpy()
    np.testing.assert_array_equal(found, np.arange(256, dtype=np.uint8).view(kind).astype(np.float32))


def test_a_vocabulary_as_editors_save_it(tmp_path):
    pieces, path = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "café"], tmp_path / "vocab.txt"
    path.write_bytes((" \r\n".join(pieces) + "\r\n\r\n").encode("utf-8-sig"))
    assert minilm["Tokenizer"](path).pieces == pieces
    path.write_bytes("\n".join(pieces).encode("cp1252"))
    with pytest.raises(lm.FormatError, match="not UTF-8"):
        minilm["Tokenizer"](path)


def test_a_configuration_as_editors_save_it(tmp_path):
    def read(heads):
        config = {**dict.fromkeys(minilm["_SETTINGS"], 6.0), "model_type": "bert", "hidden_act": "gelu"}
        text = json.dumps({**config, "num_attention_heads": heads}, indent=1).replace("\n", " \r\n")
        (tmp_path / "config.json").write_bytes(text.encode("utf-8-sig"))
        return minilm["_read_config"](tmp_path / "config.json")

    assert repr(read(3.0)["num_attention_heads"]) == "3"
    for heads in (0, 4, 1.5):
        with pytest.raises(lm.FormatError, match="num_attention_heads"):
            read(heads)


def test_a_weight_of_another_dtype_than_its_state_says():
    state = lm.Linear(4, 4, dtype="float16", device="cpu").state_dict()
    with pytest.raises(lm.FormatError, match="weight is float32"):
        lm.Linear.from_state_dict({**state, "weight": X}, device="cpu")


def holding_itself():
    items = []
    items += [items, items]
    return items


HUGE = np.broadcast_to(np.float32(1), (2**20, 2**20))
PAST_A_LIMIT = {
    "large alpha": lambda: lm.gemm(X * 1e-30, X, alpha=1e40),
    "small alpha": lambda: lm.gemm(X, X, alpha=1e-50),
    "beta": lambda: lm.gemm(X, X, X, beta=1e40),
    "scale": lambda: lm.fwht(X * 1e-30, scale=1e40),
    "no float": lambda: lm.gemm(X, X, alpha=10**400),
    "empty": lambda: lm.zeros((0, 2**62)),
    "axes": lambda: lm.zeros((1,) * 100),
    "range": lambda: lm.asarray(range(10**12)),
    "layer": lambda: lm.Linear.from_weights(HUGE),
    "quantised layer": lambda: lm.QuantizedLinear.from_weights(HUGE),
    "recipe": lambda: lm.quantize(HUGE),
    "list": lambda: lm.asarray(holding_itself()),
    "list operand": lambda: lm.fwht(holding_itself()),
    "load": lambda: lm.load_safetensors(None),
    "GGUF path": lambda: lm.load_gguf(None),
    "GGUF folder": lambda: lm.load_gguf(Path(__file__).parent),
    "GGUF names": lambda: lm.load_gguf(__file__, names=5),
    "nested names": lambda: lm.load_safetensors(__file__, names=[["a"]]),
    "new axes": lambda: lm.zeros(4)[(None,) * 100],
    "statistics": lambda: lm.Calibration(2**24),
    "damping": lambda: lm.quantize(X, calibration=X, damping=1e300),
    "group": lambda: lm.quantize(X, group_size=2**70),
    "save": lambda: lm.save_safetensors(None, {}),
    "NUL in a path to save": lambda: lm.save_safetensors("a\0b", {}),
    "NUL in a path to load": lambda: lm.load_safetensors(b"a\0b"),
    "NUL in a GGUF path": lambda: lm.load_gguf(Path("a\0b")),
    "NUL in a layer path": lambda: lm.load("a\0b"),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_input_past_a_limit_is_refused(case):
    with pytest.raises(lm.LinmatError):
        PAST_A_LIMIT[case]()


def test_float64_takes_any_factor():
    np.testing.assert_allclose(lm.gemm(X.astype(float), X, alpha=1e-50, device="cpu"), 4e-50)


@forks
def test_a_child_can_use_an_executor_that_a_thread_was_in():
    executor, inside, leave = lm.Executor("cpu"), threading.Event(), threading.Event()

    def hold():
        with executor._lock:
            inside.set()
            leave.wait()

    threading.Thread(target=hold).start()
    inside.wait()
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(10)
        try:
            os._exit(int(executor.linear(X, X)[0, 0] != 4))
        finally:
            os._exit(2)
    leave.set()
    assert os.waitpid(child, 0)[1] == 0


@forks
def test_a_save_clears_up_after_the_dead_but_not_the_living(tmp_path):
    (tmp_path / "a").write_bytes(b"old")
    if not (child := os.fork()):
        with replacing(tmp_path / "a"):
            os._exit(0)
    os.waitpid(child, 0)
    assert len(list(tmp_path.glob("*.partial"))) == 1
    with replacing(tmp_path / "b") as file:
        lm.save_safetensors(tmp_path / "c", {})
        file.write(b"new")
    assert sorted(os.listdir(tmp_path)) == ["a", "b", "c"]
    assert (tmp_path / "a").read_bytes() + (tmp_path / "b").read_bytes() == b"oldnew"


def test_dropping_a_gpu_buffer_runs_no_python_that_could_swallow_an_interrupt():
    returned, events = deque(), []
    buffer = PooledBuffer("handle", 256, returned)
    sys.setprofile(lambda frame, event, _: events.append(event))
    del buffer
    sys.setprofile(None)
    assert list(returned) == [("handle", 256)]
    assert "call" not in events


def test_dequantising_a_rotated_layer_takes_little_more_than_its_result():
    layer = lm.QuantizedLinear.from_weights(np.ones((2048, 2048), np.float32), rotate=True, device="cpu")
    tracemalloc.start()
    weight = layer.dequantize()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 * weight.nbytes
