"""A layer whose weight came from a file keeps no copy on the host, and never takes other values for its own."""

import gc
import os
import pickle
import tracemalloc

import numpy as np
import pytest

import linmat as lm
from linmat.core import excerpts

from .checks import assert_exact
from .test_recovery import lose

# Elsewhere an open file cannot be replaced, so layers keep a copy.
posix = pytest.mark.skipif(os.name != "posix", reason="files are not kept open here")


@pytest.fixture
def weight(rng):
    return rng.integers(-7, 8, (384, 512)).astype(np.float32)


@pytest.fixture
def x(rng):
    return rng.integers(-2, 3, (2, 512)).astype(np.float32)


@pytest.fixture
def path(tmp_path, weight):
    lm.save_safetensors(tmp_path / "model.safetensors", {"other": weight + 1, "w": weight})
    return tmp_path / "model.safetensors"


def loaded(path, device):
    return lm.load_safetensors(path, device=device)["w"]


def change_last_value(path):
    with open(path, "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(np.float32(100).tobytes())


def assert_holds(layer, weight):
    assert_exact(layer.weight, weight)
    assert_exact(layer.state_dict()["weight"], weight)
    assert_exact(pickle.loads(pickle.dumps(layer)).weight, weight)


def array_bytes_kept_by(make):
    gc.collect()
    tracemalloc.start()
    try:
        made = make()
        gc.collect()
        of_numpy = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        return made, sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces([of_numpy]).traces)
    finally:
        tracemalloc.stop()


@posix
def test_no_copy_stays_on_the_host(gpu, path, weight):
    state = path.with_name("layer.safetensors")
    lm.save_safetensors(state, lm.Linear.from_weights(weight, device="cpu").state_dict())

    def from_files():
        layers = [
            lm.Linear.from_weights(loaded(path, gpu)),
            lm.Linear.from_weights(loaded(path, "cpu"), device=gpu),
            lm.Linear.from_state_dict(lm.load_safetensors(state, device=gpu)),
        ]
        for layer in layers:
            assert_holds(layer, weight)
        return layers

    assert array_bytes_kept_by(from_files)[1] < weight.nbytes / 8
    assert array_bytes_kept_by(lambda: lm.Linear.from_weights(weight, device=gpu))[1] >= weight.nbytes


@pytest.mark.parametrize(
    "disturb",
    [
        lambda path: None,
        os.remove,
        lambda path: path.rename(path.with_name("moved")),
        lambda path: lm.save_safetensors(path, {"w": np.zeros((384, 512), np.float32)}),
    ],
    ids=["untouched", "deleted", "moved", "replaced"],
)
def test_layers_outlive_their_device_and_their_file(webgpu, path, weight, x, disturb):
    w = loaded(path, webgpu)
    layers = {
        lm.Linear.from_weights(w): weight,
        lm.Linear.from_weights(w[::-3], dtype="bfloat16"): weight[::-3],
        lm.Linear.from_weights(w.reshape(512, 384), layout="io"): weight.reshape(512, 384).T,
    }
    disturb(path)
    lose(webgpu)
    for layer, expected in layers.items():
        assert_exact(layer(x), x @ expected.T)
        assert_exact(layer.weight, expected)
        assert not layer.weight.flags.writeable


@posix
@pytest.mark.parametrize("bits", [3, 4, 8])
def test_saved_codes_are_read_again_and_not_kept(webgpu, tmp_path, rng, x, bits):
    codes = rng.integers(0, 1 << bits, (768, 512))
    made = lm.QuantizedLinear.from_codes(codes, np.ones((768, 2)), bits=bits, zeros=np.ones((768, 2)), device="cpu")
    made.save(tmp_path / "layer")
    layer, kept = array_bytes_kept_by(lambda: lm.load(tmp_path / "layer", device=webgpu))
    assert kept < made.nbytes / 8
    os.remove(tmp_path / "layer")
    lose(webgpu)
    assert_exact(layer(x), x @ (codes - 1).T)
    assert_exact(layer.state_dict()["codes"], made.state_dict()["codes"])


def test_codes_that_were_edited_no_longer_stand_for_their_file(webgpu, tmp_path, weight):
    lm.QuantizedLinear.from_weights(weight, device="cpu").save(tmp_path / "layer")
    state = lm.load_safetensors(tmp_path / "layer")
    state["codes"][5] = state["codes"][6]
    layer = lm.QuantizedLinear.from_state_dict(state, device=webgpu)
    lose(webgpu)
    assert_exact(layer.state_dict()["codes"], state["codes"])


def test_a_layer_is_saved_over_its_own_file(webgpu, path, weight, x):
    layer = lm.Linear.from_weights(loaded(path, webgpu))
    lm.save_safetensors(path, layer.state_dict())
    lose(webgpu)
    assert_exact(layer(x), x @ weight.T)
    assert_holds(lm.Linear.from_state_dict(lm.load_safetensors(path, device=webgpu)), weight)


@posix
@pytest.mark.parametrize("damage", [change_last_value, lambda path: path.write_bytes(b"")], ids=["changed", "emptied"])
def test_a_file_that_was_written_to_is_not_believed(webgpu, path, weight, x, damage):
    read, unread = (lm.Linear.from_weights(loaded(path, webgpu)) for _ in range(2))
    primed = lm.DynamicExecutor(webgpu)
    primed.prime(loaded(path, webgpu).T)
    damage(path)
    assert_holds(read, weight)
    lose(webgpu)

    assert_exact(read(x), x @ weight.T)
    for use in (lambda: unread(x), lambda: unread.weight, unread.state_dict, lambda: primed.linear(x)):
        with pytest.raises(lm.DeviceLostError):
            use()


@pytest.mark.parametrize("home", ["cpu", None])
def test_a_written_array_no_longer_stands_for_its_file(webgpu, path, weight, x, home):
    def double(w):
        w *= 2

    def by_halves(w):
        double(w[:192])
        double(w[192:])

    def by_indices(w):
        w[lm.asarray(np.arange(384), "int32", w.device)] = w * 2

    writes = [double, by_halves, by_indices, lambda w: lm.capture(double, w)(w)]
    layers = []
    for write in writes:
        w = loaded(path, home or webgpu)
        layers.append((lm.Linear.from_weights(w, device=webgpu), weight))
        write(w)
        layers.append((lm.Linear.from_weights(w, device=webgpu), 2 * weight))
    lose(webgpu)
    for layer, expected in layers:
        assert_exact(layer(x), x @ expected.T)


def test_memory_that_was_lent_no_longer_stands_for_its_file(gpu, path, weight):
    w = loaded(path, "cpu")
    lent = lm.from_dlpack(w)
    lent *= 2
    assert_holds(lm.Linear.from_weights(w, device=gpu), 2 * weight)


@posix
def test_a_primed_weight_is_restored_until_its_rows_change(webgpu, path, weight, x):
    kept, updated = lm.DynamicExecutor(webgpu), lm.DynamicExecutor(webgpu)
    for executor in (kept, updated):
        executor.prime(loaded(path, webgpu).T)
    updated.update_rows([0], np.zeros((1, 384)))
    lose(webgpu)
    assert_exact(kept.linear(x), x @ weight.T)
    with pytest.raises(lm.DeviceLostError):
        updated.linear(x)


@posix
def test_where_nothing_can_block_the_file_serves_instead_of_a_read(webgpu, path, weight, monkeypatch):
    monkeypatch.setattr(type(webgpu.backend), "can_block", lambda self: False)
    w, kept = array_bytes_kept_by(lambda: loaded(path, webgpu))
    assert kept < weight.nbytes / 8
    layer = lm.Linear.from_weights(w[1:])
    assert_holds(layer, weight[1:])
    change_last_value(path)
    for use in (lambda: lm.Linear.from_weights(w), layer.state_dict):
        with pytest.raises(lm.DeviceError, match="blocking read"):
            use()


@posix
def test_few_files_stay_open_and_only_while_they_are_needed(webgpu, tmp_path, weight, monkeypatch):
    gc.collect()
    before = set(excerpts._open_files)
    monkeypatch.setattr(excerpts, "_MAX_OPEN_FILES", len(before) + 2)
    layers = []
    for i in range(4):
        lm.save_safetensors(tmp_path / str(i), {"w": weight + i})
        layers.append(lm.Linear.from_weights(loaded(tmp_path / str(i), webgpu)))
    descriptors = [file.descriptor for file in excerpts._open_files if file not in before]
    assert len(descriptors) == 2
    for i in range(4):
        assert_exact(layers[i].weight, weight + i)
    layers.clear()
    gc.collect()
    for descriptor in descriptors:
        with pytest.raises(OSError, match=r"(?i)bad file"):
            os.fstat(descriptor)
