"""Our reader and writer against the official library, and against damaged files."""

import errno
import gzip
import json
import os
import pickle
import stat
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import linmat as lm

TENSORS = {
    "matrix": np.arange(6, dtype=np.float32).reshape(2, 3),
    "grüße/重み": np.float16([1.5, -2, 3]),
    "brain": np.array([0.5, 3e38], ml_dtypes.bfloat16),
    "scalar": np.array(0.1),
    "empty": np.ones((0, 3), np.float32),
    "ids": np.int64([2**40, -1]),
    "mask": np.array([True, False]),
    **{f"{kind}{size}": np.arange(3, dtype=f"{kind}{size}") - 1 for kind in "iu" for size in (1, 2, 4, 8)},
}
FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_reads_what_the_official_library_writes(path):
    safetensors.numpy.save_file(TENSORS, path, metadata={"format": "np"})
    loaded = lm.load_safetensors(path, device="cpu")
    assert loaded.keys() == TENSORS.keys()
    for name, expected in TENSORS.items():
        assert isinstance(loaded[name], np.ndarray if expected.dtype.kind in "biu" else lm.Array)
        assert (loaded[name].dtype, loaded[name].shape) == (expected.dtype, expected.shape)
        assert np.asarray(loaded[name]).tolist() == expected.tolist()
    assert list(lm.load_safetensors(path, device="cpu", names=["ids"])) == ["ids"]
    with pytest.raises(lm.ArgumentError, match="no tensor 'bias'"):
        lm.load_safetensors(path, device="cpu", names=["bias"])


def test_the_official_library_reads_what_we_write(path):
    matrix = TENSORS["matrix"]
    extra = {"view": lm.asarray(matrix, device="cpu").T, "big-endian": matrix.astype(">f4")[:, ::2]}
    lm.save_safetensors(path, {**TENSORS, **extra}, metadata={"note": "é"})
    with safetensors.safe_open(path, "np") as file:
        assert file.metadata() == {"note": "é"}
        for name, expected in {**TENSORS, "view": matrix.T, "big-endian": matrix[:, ::2]}.items():
            tensor = file.get_tensor(name)
            assert (tensor.dtype, tensor.shape, tensor.tolist()) == (expected.dtype, expected.shape, expected.tolist())


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    lm.save_safetensors(path, TENSORS)
    before = path.read_bytes()
    with pytest.raises(lm.DTypeError, match="complex"):
        lm.save_safetensors(path, {"a": np.ones(2), "b": np.ones(2, complex)})
    monkeypatch.setattr("os.replace", None)
    with pytest.raises(TypeError):
        lm.save_safetensors(path, {"a": np.ones(2)})
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_full_disk_or_ctrl_c_leaves_the_old_file(path, monkeypatch):
    lm.save_safetensors(path, TENSORS)
    before = path.read_bytes()
    for fault in (OSError(errno.ENOSPC, "full"), KeyboardInterrupt()):

        def fail(*_, fault=fault):
            raise fault

        monkeypatch.setattr("fcntl.fcntl" if sys.platform == "darwin" else "os.fsync", fail)
        with pytest.raises(type(fault)):
            lm.save_safetensors(path, {"a": np.ones(2)})
        assert [file.read_bytes() for file in path.parent.iterdir()] == [before]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs links, pipes and permissions")
def test_saving_keeps_links_permissions_and_pipes(path, tmp_path):
    path.touch(0o600), (tmp_path / "link").symlink_to(path), os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        for name in ("link", "pipe"):
            lm.save_safetensors(tmp_path / name, TENSORS)
        assert reader.read() == path.read_bytes() != b""
    assert ((tmp_path / "link").is_symlink(), (tmp_path / "pipe").is_fifo()) == (True, True)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    with pytest.raises(FileNotFoundError, match="absent/model"):
        lm.save_safetensors(tmp_path / "absent" / "model", TENSORS)


def test_what_no_reader_could_open_is_not_written(path, monkeypatch):
    with pytest.raises(lm.ArgumentError, match="Unicode"):
        lm.save_safetensors(path, {"\udc80": [1.0]})
    monkeypatch.setattr("linmat.engine.saving.MAX_HEADER", 999)
    with pytest.raises(lm.ArgumentError, match="100 MB"):
        lm.save_safetensors(path, {}, metadata={"note": "x" * 999})
    assert not path.exists()


def file_of(header, size=8):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(size)


def entry(begin, end, shape=(1,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


DAMAGED = {
    "truncated: 0 bytes": b"",
    "truncated: its tensors": file_of({"a": entry(0, 4)}, 3),
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n",
    "HTML": b"\n<!DOCTYPE html><title>404</title>",
    "XML": b'\xef\xbb\xbf<?xml version="1.0"?><Error>AccessDenied</Error>',
    "JSON text": b'{"error": "Invalid username or password."}',
    "text that starts 'Entry not found'": b"Entry not found",
    "GGUF": b"GGUF\x03\0\0\0\x10\x01",
    "gzip": gzip.compress(file_of({}, 0), mtime=1),
    "zip archive": b"PK\x03\x04\0\0\x08\x08\0\0",
    "truncated: 20 bytes": file_of(b"{" + b" " * 59)[:20],
    "out of range": file_of({"a": entry(2**40, 2**40 + 4)}),
    "pickle": pickle.dumps({"weight": list(range(99))}),
    "100 MB": (200_000_000).to_bytes(8, "little") + b"{}",
    "not valid JSON": file_of(b"{\xff"),
    "occurs twice": file_of(b'{"a": 1, "a": 2}'),
    "not a JSON object": file_of([]),
    "overlaps": file_of({"a": entry(0, 8, (2,)), "b": entry(4, 8)}),
    "gap": file_of({"a": entry(4, 8)}),
    "stray bytes": file_of({"a": entry(0, 4)}),
    "takes 8 bytes": file_of({"a": entry(0, 8)}),
    "lacks a valid": file_of({"a": entry(0, 8, (-1, -2))}),
    "no array can have": file_of({"a": entry(0, 0, (0, 2**70))}, 0),
    "F8_E8M0": file_of({"a": entry(0, 8, (8,), "F8_E8M0")}),
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_damage_is_named(path, cause):
    path.write_bytes(DAMAGED[cause])
    with pytest.raises(lm.FormatError, match=cause):
        lm.load_safetensors(path, device="cpu")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_nothing_is_unpickled(path, protocol):
    path.write_bytes(pickle.dumps(Trap(path.with_name("sprung")), protocol))
    with pytest.raises(lm.FormatError):
        lm.load_safetensors(path, device="cpu")
    assert list(path.parent.iterdir()) == [path]


fuzz = settings(
    max_examples=int(os.environ.get("LINMAT_TEST_EXAMPLES") or 150), derandomize=True, deadline=None, database=None
)


def without_examples(path):
    """The state alone. A layer refuses the example input and output that this fixture holds beside it."""
    tensors = safetensors.numpy.load_file(path)
    return safetensors.numpy.save({key: value for key, value in tensors.items() if not key.startswith("example_")})


SAVED_LAYERS = {
    lm.Linear: (FIXTURES / "linear-format-1.safetensors").read_bytes(),
    lm.QuantizedLinear: without_examples(FIXTURES / "quantized-format-1.safetensors"),
}
SAMPLES = [safetensors.numpy.save(TENSORS, {"format": "np"}), *SAVED_LAYERS.values()]
ODD = st.recursive(
    st.none() | st.booleans() | st.floats() | st.sampled_from([0, 1, 2, -1, 8, 2**63, 2**64, "F32", "BF16", "U8", ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=4,
)


def check_against_the_official_reader(content, folder):
    """Either both readers give the same tensors, or ours raises a typed error, as does a layer made from them."""
    path = folder.getbasetemp() / "fuzzed"
    path.write_bytes(content)
    try:
        theirs = dict(safetensors.deserialize(content))
    except safetensors.SafetensorError:
        theirs = None
    try:
        ours = lm.load_safetensors(path, device="cpu")
    except lm.FormatError as error:
        assert theirs is None or any(cause in str(error) for cause in ("twice", "no array can have", "does not read"))
        return
    if theirs is None:
        # Ours does not look at metadata or at unknown fields, so it forgives damage there, and only there.
        end = 8 + int.from_bytes(content[:8], "little")
        entries = json.loads(content[8:end])
        header = {name: {key: entries[name][key] for key in ("dtype", "shape", "data_offsets")} for name in ours}
        theirs = dict(safetensors.deserialize(file_of(header, 0) + content[end:]))
    lm.save_safetensors(path, ours)
    assert dict(safetensors.deserialize(path.read_bytes())) == theirs
    for kind, sample in SAVED_LAYERS.items():
        check_layer(kind, ours, is_intact=theirs == dict(safetensors.deserialize(sample)))


def check_layer(kind, tensors, is_intact):
    """An intact state opens. Any other is refused, or gives a layer that holds what it says and can be called."""
    with np.errstate(all="ignore"):
        try:
            layer = kind.from_state_dict(tensors, device="cpu")
        except lm.LinmatError:
            assert not is_intact
            return
        state = layer.state_dict()
        assert state.keys() == tensors.keys()
        for name, tensor in state.items():
            held = np.asarray(tensor)
            np.testing.assert_array_equal(held.ravel(), np.asarray(tensors[name]).astype(held.dtype).ravel(), name)
        assert layer(np.ones(layer.in_features, np.float32)).shape == (layer.out_features,)


@pytest.mark.parametrize("sample", SAMPLES, ids=["tensors", "linear", "quantized"])
def test_the_fuzzed_samples_start_out_whole(tmp_path_factory, sample):
    assert safetensors.deserialize(sample)
    check_against_the_official_reader(sample, tmp_path_factory)


@fuzz
@given(st.sampled_from(SAMPLES), st.data())
def test_fuzzed_bytes(tmp_path_factory, sample, data):
    content = bytearray(sample)
    for _ in range(data.draw(st.integers(1, 3))):
        at, new = data.draw(st.integers(0, len(sample))), data.draw(st.binary(max_size=3) | st.from_regex(rb"\A\d\Z"))
        content[at : at + data.draw(st.sampled_from([len(new)] * 4 + [0, len(sample)]))] = new
    check_against_the_official_reader(bytes(content), tmp_path_factory)


@fuzz
@given(st.sampled_from(SAMPLES), st.data())
def test_fuzzed_headers(tmp_path_factory, sample, data):
    end = 8 + int.from_bytes(sample[:8], "little")
    header = json.loads(sample[8:end])
    name, other = (data.draw(st.sampled_from(sorted(header))) for _ in range(2))
    field = data.draw(st.sampled_from(["dtype", "shape", "data_offsets", "other", "swap", "whole"]))
    if field == "swap":
        header[name], header[other] = header[other], header[name]
    elif field == "whole":
        header[data.draw(st.sampled_from([name, "__metadata__"]))] = data.draw(ODD)
    else:
        header[name][field] = data.draw(ODD | st.just(header[other].get(field)))
    check_against_the_official_reader(file_of(header, 0) + sample[end:], tmp_path_factory)


def test_a_linear_saved_in_format_1_still_loads():
    state = lm.load_safetensors(FIXTURES / "linear-format-1.safetensors", device="cpu")
    layer = lm.Linear.from_state_dict(state, device="cpu")
    assert (layer.dtype, layer.activation) == ("bfloat16", "relu")
    assert layer(np.float32([1, 1, 2])).tolist() == [9.5, 0]


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"format_version": np.int32([2])}, "format 2"),
        ({"format_version": np.float32([1])}, "positive integer"),
        ({"layer": np.frombuffer(b"Conv", np.uint8)}, "is a Conv"),
        ({"activation": np.frombuffer(b"mish", np.uint8)}, "mish"),
        ({"weight": None}, "lacks"),
        ({"layer": None}, "from_weights"),
        ({"bais": np.ones(2)}, "bais"),
    ],
)
def test_a_foreign_state_is_refused(change, says):
    state = {**lm.Linear(3, 2, device="cpu").state_dict(), **change}
    with pytest.raises(lm.FormatError, match=says):
        lm.Linear.from_state_dict({key: value for key, value in state.items() if value is not None}, device="cpu")
