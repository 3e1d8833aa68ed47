"""What a notebook is given to show: the HTML is parsed, and its pictures are decoded."""

import base64
import dataclasses
import pickle
import struct
import zlib
from html.parser import HTMLParser

import numpy as np
import pytest

import linmat as lm
from linmat.engine import profiling

from ..conformance.targets import open_target

HOSTILE = """<script>alert("x")</script> & 'q' $a$"""


class Shown(HTMLParser):
    def __init__(self, thing):
        super().__init__()
        self.tags, self.cells, self.pictures, self.text, self._in_cell = set(), [], [], "", False
        self.feed(thing._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "td":
            self.cells.append("")
            self._in_cell = True
        if tag == "img":
            png = base64.b64decode(dict(attributes)["src"].removeprefix("data:image/png;base64,"), validate=True)
            width, height = struct.unpack(">II", png[16:24])
            lines = np.frombuffer(zlib.decompressobj().decompress(png.partition(b"IDAT")[2]), np.uint8)
            self.pictures.append(lines.reshape(height, width + 1)[:, 1:].astype(int) - 127)

    def handle_endtag(self, tag):
        self._in_cell &= tag != "td"

    def handle_data(self, data):
        self.text += data
        if self._in_cell:
            self.cells[-1] += data


def test_devices_are_a_list_that_shows_as_a_table():
    listed = lm.devices()
    assert isinstance(listed, list) and repr(listed) == repr(list(listed))
    assert pickle.loads(pickle.dumps(listed)) == listed
    assert Shown(listed).cells[::3] == [device.name for device in listed]
    assert ("software" in Shown(listed).text) == any(device.is_software for device in listed)
    listed.append("no device")
    assert listed._repr_html_() is None


def test_names_from_outside_are_text():
    device = lm.Device(dataclasses.replace(open_target("cpu")._adapter, description=HOSTILE), HOSTILE)
    record = profiling.Profile([profiling.Call(HOSTILE, HOSTILE, device, lambda: 1)])
    row = lm.bench.Measurement("copy", HOSTILE, "float32", (1, 1), *[1] * 9)
    things = [device, lm.zeros(1, device=device), lm.Linear(2, 2, device=device), record]
    for thing in [*things, lm.bench.Results(device, (row,)), lm.display.heat_map([1], HOSTILE)]:
        shown = Shown(thing)
        assert HOSTILE in shown.text
        assert "script" not in shown.tags
        assert "$a$" not in thing._repr_html_()


@pytest.mark.parametrize(
    ("values", "dtype", "cells"),
    [
        ([[1.5, -2], [np.nan, np.inf]], "bfloat16", ["1.5", "-2", "nan", "inf"]),
        ([1e308, -1e308], "float64", ["1e+308", "-1e+308"]),
        ([123456, 0], "int32", ["123456", "0"]),
        (0, "float16", ["0"]),
        (np.arange(8).reshape(2, 1, 4), "float32", ["0", "1", "2", "3"]),
        (np.zeros((0, 3, 2)), "float32", []),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_small_array_shows_its_numbers(values, dtype, cells):
    shown = Shown(lm.asarray(values, dtype, "cpu"))
    assert shown.cells == cells
    assert f"shape {np.shape(values)}, {dtype}" in shown.text
    assert ("Showing [0, :, :]" in shown.text) == (np.shape(values) == (2, 1, 4))


def test_a_heat_map_shows_sign_size_and_what_is_not_finite():
    values = np.linspace(-3, 1, 32 * 64).reshape(32, 64)
    expected = np.rint(values / 3 * 127)
    values[5, 7], expected[5, 7] = np.nan, 128
    shown = Shown(lm.display.heat_map(values))
    np.testing.assert_array_equal(shown.pictures[0], np.kron(expected, np.ones((8, 8))))
    assert "1 NaN or infinite" in shown.text
    with pytest.raises(lm.DTypeError, match="complex"):
        lm.display.heat_map([1j])


def test_only_a_sample_of_a_large_array_is_downloaded():
    values = np.add.outer(np.arange(1024), np.arange(2048)).astype(np.float32)
    array = lm.asarray(values, device=open_target("webgpu"))
    with lm.profile() as p:
        shown = Shown(array)
    assert p.bytes_downloaded == 128 * 512 * 4
    assert "Showing [::8, ::4]" in shown.text
    sampled = values[::8, ::4].astype(float)
    np.testing.assert_array_equal(shown.pictures[0], np.rint(127 * (sampled / sampled.max())))


def test_nothing_is_read_where_it_cannot_be(monkeypatch):
    gpu = open_target("webgpu")
    array, layer = lm.asarray(np.ones(4, np.float32), device=gpu), lm.Linear(4, 2, device=gpu)
    packed = lm.QuantizedLinear.from_weights(np.ones((2, 64)), rotate=True, device=gpu)
    monkeypatch.setattr(gpu.backend.driver, "can_block", lambda: False)
    monkeypatch.setattr(gpu.backend, "read", lambda *_: pytest.fail("blocked"))
    assert "numpy_async" in Shown(array).text
    assert len(Shown(layer).cells) == 5 + 8
    assert Shown(packed).pictures
    texts = []
    lm.capture(lambda x: texts.extend([Shown(x).text, Shown(packed).text]), lm.zeros(2, device="cpu"))
    assert "being captured" in texts[0]


def test_layers_show_their_settings_and_weights():
    weight = np.random.default_rng(0).standard_normal((256, 512))
    plain = lm.Linear.from_weights(weight, dtype="bfloat16", activation="relu", device="cpu")
    packed = lm.QuantizedLinear.from_weights(weight, weight[:, 0], rotate=128, device="cpu")
    assert Shown(plain).cells == ["bfloat16", "no", "relu", "131,072", "256 KiB"]
    assert Shown(packed).cells == ["4 bits", "one per 64", "not rounded", "blocks of 128", "yes", "none", "75.0 KiB"]
    for layer, values in ((plain, plain.weight), (packed, packed.dequantize())):
        np.testing.assert_array_equal(Shown(layer).pictures[0], Shown(lm.display.heat_map(values)).pictures[0])
    for empty in (lm.Linear(0, 3), lm.QuantizedLinear.from_weights(np.ones((0, 64)))):
        assert not Shown(empty).pictures


def test_a_profile_sums_its_calls_by_kernel():
    cpu = open_target("cpu")
    timings = [("fwht", "rows", 1000), ("linear", "dot", 4000), ("linear", "dot", 5000), ("take", "gather", None)]
    calls = [profiling.Call(op, kernel, cpu, lambda ns=ns: ns) for op, kernel, ns in timings]
    shown = Shown(profiling.Profile(calls, bytes_uploaded=3 << 20))
    assert np.reshape(shown.cells, (3, 6)).tolist() == [
        ["linear", "dot", "cpu", "2", "9.00 µs", "90%"],
        ["fwht", "rows", "cpu", "1", "1.00 µs", "10%"],
        ["take", "gather", "cpu", "1", "unknown", ""],
    ]
    assert "4 calls, 3.00 MiB uploaded, 0 bytes downloaded" in shown.text
    assert "0 calls" in Shown(profiling.Profile()).text
