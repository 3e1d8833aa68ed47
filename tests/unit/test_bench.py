"""`linmat.bench` and `linmat bench`. The figures are checked against each other and against a made-up clock."""

import asyncio
import json
import math

import numpy as np
import pytest

import linmat as lm
from linmat import cli
from linmat.backends.protocol import without_suspending
from linmat.bench import clock, suite, workloads

from ..conformance.targets import open_target


@pytest.fixture
def brief(monkeypatch):
    """The real benchmark, with no room to grow."""
    monkeypatch.setattr(clock, "RUN_SECONDS", 0)
    monkeypatch.setattr(suite, "LARGEST_BLOCK", 1 << 18)
    monkeypatch.setattr(suite, "ROTATED_BYTES", 1 << 20)


def test_json_is_alone_on_stdout_and_consistent(brief, capsys):
    assert cli.main(["bench", "--device", "cpu", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["device"]["name"], found["device"]["is_software"]) == ("cpu", False)
    assert [row["operation"] for row in found["measurements"]] == ["copy", *["fwht"] * 2, *["linear"] * 5]
    for row in found["measurements"]:
        if row["operation"] == "linear":
            m, k, n = row["shape"]
            flops, nbytes = 2 * m * k * n, (m * k + k * n + m * n) * np.dtype(row["dtype"]).itemsize
        else:
            m, n = row["shape"]
            flops, nbytes = m * n * math.log2(n) * (row["operation"] == "fwht"), 8 * m * n
        assert row["gflop_per_s"] == pytest.approx(flops / row["seconds"] / 1e9)
        assert row["gb_per_s"] == pytest.approx(nbytes / row["seconds"] / 1e9)
        assert row["vs_copy"] == pytest.approx(row["gb_per_s"] / found["copy_gb_per_s"])
        assert row["vs_numpy"] == pytest.approx(row["numpy_seconds"] / row["seconds"])


def test_the_table_and_its_progress(brief, capsys):
    assert cli.main(["bench", "--device", "cpu"]) == 0
    out, err = capsys.readouterr()
    assert "9/9" in err
    assert out.isascii() and "vs NumPy" in out and "software" not in out
    assert len({len(line) for line in out.splitlines()[2:11]}) == 1
    assert cli.main(["bench", "--device", "cpu", "--quiet"]) == 0
    assert capsys.readouterr().err == ""


def test_a_missing_device_is_one_line(capsys):
    assert cli.main(["bench", "--device", "webgpu:99"]) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert "'webgpu:99' is not available" in err


def test_awaits_a_gpu_that_cannot_block(brief, monkeypatch):
    gpu = open_target("webgpu")
    monkeypatch.setattr(gpu.backend.driver, "can_block", lambda: False)
    for blocking in ("read", "synchronize"):
        monkeypatch.setattr(gpu.backend, blocking, lambda *_: pytest.fail("blocked"))
    with pytest.raises(lm.DeviceError, match="run_async"):
        lm.bench.run(gpu)
    results = asyncio.run(lm.bench.run_async(gpu, progress=False))
    assert len(results.measurements) == 8
    for shown in (repr(results), results._repr_html_(), repr(results.roofline())):
        assert ("software" in shown) == gpu.is_software


@pytest.mark.parametrize("name", ["linear", "fwht"])
def test_work_that_skips_its_last_row_ends_the_benchmark(brief, monkeypatch, name):
    right = getattr(workloads, name)

    def wrong(*operands, out):
        right(*operands, out=out)
        out[-1] = 0

    monkeypatch.setattr(workloads, name, wrong)
    with pytest.raises(lm.DeviceError, match=f"{name}.* is wrong by"):
        lm.bench.run("cpu", progress=False)


def test_numpy_does_the_same_work():
    data = workloads.Data(open_target("cpu"), 1 << 16, 1)
    for work in (workloads.transform(data, 256), workloads.product(data, "", 4, 32, 16)):
        for step in work.numpy_steps:
            np.testing.assert_allclose(step(0, 2).reshape(2, -1)[1, work.columns], work.expected(1), atol=1e-5)


def test_the_clock_counts_queued_work_but_not_compiling(monkeypatch):
    now, queued, counts = [0.0], [], []

    class Queue(clock.Clock):
        async def wait(self):
            now[0] += sum(queued) + 3e-4
            queued.clear()

    def step(i):
        queued.append(1e-4 if counts else 2.0)
        counts.append(i)

    monkeypatch.setattr(clock, "perf_counter", lambda: now[0])
    assert without_suspending(Queue().seconds(step)) == pytest.approx(1e-4, rel=0.01)
    assert counts == list(range(len(counts)))


@pytest.mark.parametrize(
    ("bytes_per_s", "mebibytes", "blocks"), [(3e12, 128, 2), (2e10, 32, 6), (1e9, 1, 47), (1e6, 0.25, 2)]
)
def test_data_grows_with_the_device_and_outgrows_caches(monkeypatch, bytes_per_s, mebibytes, blocks):
    class Paced:
        async def seconds(self, nbytes, runs):
            return 2 * nbytes / bytes_per_s

    monkeypatch.setattr(suite, "Data", lambda device, *sizes: sizes)
    monkeypatch.setattr(workloads, "copy", lambda sizes: workloads.Workload(*[sizes[0]] * 11))
    assert without_suspending(suite._sized_data(open_target("cpu"), Paced()))[:2] == (mebibytes * 2**20, blocks)


def test_a_notebook_gets_the_table_and_the_roofline(brief, monkeypatch):
    results, shown = lm.bench.run("cpu", progress=False), []
    monkeypatch.setattr("IPython.display.display", lambda value, **_: shown.append(value))
    results._ipython_display_()
    assert shown[0]["text/html"].count("<tr") == 9
    roof, dots = (layer["data"]["values"] for layer in shown[1].spec["layer"])
    assert roof[0]["y"] / roof[0]["x"] == pytest.approx(results.copy_gb_per_s)
    assert roof[1]["y"] == pytest.approx(roof[2]["y"]) == results.peak_gflop_per_s
    for row, ours, numpy in zip(results.measurements[1:], dots[::2], dots[1::2], strict=True):
        assert (ours["x"], ours["y"], numpy["library"]) == (row.flop_per_byte, row.gflop_per_s, "NumPy")
        assert ours["y"] / numpy["y"] == pytest.approx(row.vs_numpy)
