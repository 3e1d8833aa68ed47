"""`linmat bench --sweep`: what it draws, that it finds wrong results, and what it prints."""

import asyncio
import json
import statistics

import pytest

import linmat as lm
from linmat import cli
from linmat.bench import drawing, sweeping
from linmat.bench.drawing import Case, Room, Stored


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(sweeping, "RUN_SECONDS", 0)
    monkeypatch.setattr(sweeping, "LARGEST_ROOM", Room(1 << 18, 1 << 22))


@pytest.mark.parametrize("room", [sweeping.LARGEST_ROOM, Room(1 << 18, 1 << 16)])
def test_cases_follow_from_the_seed_and_fit_their_room(room):
    cases = drawing.draw(3, 1000, room)
    assert drawing.draw(3, 50, room) == cases[:50] != drawing.draw(4, 50, room)
    assert all(min(case.sizes) > 0 and max(case.sizes) <= room.nbytes and case.flops <= room.flops for case in cases)
    assert {case.operation for case in cases} == set(sweeping._FUNCTIONS)
    assert {name for case in cases for name in case.options} == {"axis", "order", "block", "eps"}


def test_the_floor_is_the_slowest_of_a_call_a_copy_and_a_product():
    def floor(group, operation, *shapes):
        case = Case(group, operation, "float32", tuple(Stored.of(*shape) for shape in shapes), {})
        return sweeping.Rates(call_seconds=100, bytes_per_s=1, flop_per_s=4).floor(case)

    assert floor("copies", "copy", (2,)) == 100
    assert floor("products", "linear", (1, 100), (50, 100)) == 4 * (100 + 5000 + 50)
    assert floor("products", "matmul", (100, 100), (100, 100)) == 2 * 100**3 / 4
    assert floor("transforms", "fwht", (1, 1 << 17)) == 2 * 8 << 17
    assert floor("transforms", "fwht", (1, 576)) == 2 * 36 * 576 / 4


def test_json_has_every_case_and_their_mean(brief, capsys):
    assert cli.main(["bench", "--device", "cpu", "--sweep", "--seed", "5", "--no-pytorch", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    ratios = [shot["floor_seconds"] / shot["seconds"] for shot in found["shots"]]
    assert (found["seed"], found["pytorch"], len(ratios)) == (5, None, 200)
    assert found["geometric_mean"] == {"vs_floor": pytest.approx(statistics.geometric_mean(ratios))}


def test_the_tables_name_the_worst_cases(brief):
    sweep = asyncio.run(lm.bench.sweep_async("cpu", count=20, pytorch=False, progress=False))
    text, ranked = repr(sweep), sorted(sweep.shots, key=lambda shot: shot.vs_floor)
    assert text.isascii() and "PyTorch" not in text
    assert [shot.case.label in text for shot in ranked] == [True] * 10 + [False] * 10
    assert ranked[0].case.label in sweep._repr_html_()


def test_pytorch_does_all_but_the_transforms(brief):
    pytest.importorskip("torch")
    sweep = lm.bench.sweep("cpu", count=40, progress=False)
    assert all((shot.vs_pytorch is None) == (shot.case.operation == "fwht") for shot in sweep.shots)
    assert "Worst against PyTorch" in repr(sweep)


@pytest.mark.parametrize("operation", ["linear", "matmul", "fwht", "softmax", "layer_norm", "rms_norm", "copy"])
@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_a_wrong_result_ends_the_sweep(brief, monkeypatch, operation, factor):
    right = sweeping._FUNCTIONS[operation]
    monkeypatch.setitem(sweeping._FUNCTIONS, operation, lambda *args, **options: right(*args, **options) * factor)
    with pytest.raises(lm.DeviceError, match=rf"{operation}\(.* is wrong"):
        lm.bench.sweep("cpu", pytorch=False, progress=False)


def test_bad_options_are_refused(capsys):
    for options in ({"count": 0}, {"count": 10**9}, {"count": 2.5}, {"seed": "one"}):
        with pytest.raises(lm.ArgumentError, match=next(iter(options))):
            lm.bench.sweep("cpu", **options)
    assert cli.main(["bench", "--seed", "1"]) == 1
    assert "--sweep" in capsys.readouterr().err
