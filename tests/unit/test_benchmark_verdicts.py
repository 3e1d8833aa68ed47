"""What fails a run of the WebGPU benchmarks, and what counts as meeting a target."""

from argparse import Namespace

import numpy as np
import pytest

import linmat as lm

from ..benchmarks import cases, scoreboard
from ..benchmarks.scoreboard import OURS

CASES = [case.shrunk() for case in cases.NATIVE[:-3]]
PRODUCT, HALVES, TRANSFORM = CASES[0], CASES[7], CASES[20]
H100 = scoreboard.peaks_of("NVIDIA H100 80GB HBM3")


def sample(case):
    operands = [operand.astype(np.float64) for operand in cases.operands(case)]
    if case.kind == "fwht":
        result = lm.fwht(*operands, device="cpu")
    else:
        result = operands[0] @ (operands[1].T if case.function == "linear" else operands[1])
    return result.reshape(-1, case.n)[list(case.sampled_rows)].astype(case.dtype)


def failure(case, values, seconds=1.0, contender=OURS):
    cell = scoreboard.judge(case, contender, {"seconds": seconds, "sample": values}, H100)
    assert (cell.seconds is None) == bool(cell.failure)
    return cell.failure


def board(*chosen):
    return scoreboard.Scoreboard(chosen, Namespace(small=False, seconds=0.1, peak=H100, json=None))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_right_result_passes_and_one_without_its_last_row_does_not(case):
    values = sample(case)
    assert not failure(case, values)
    values[-1] = 0
    assert "wrong result" in failure(case, values)


def test_nan_and_missing_values_fail():
    values = sample(PRODUCT).ravel().tolist()
    assert "wrong result" in failure(PRODUCT, [None, *values[1:]])
    assert "values" in failure(PRODUCT, values[1:])


def test_only_peers_may_sum_in_half_precision():
    case = HALVES._replace(m=4, k=1024)
    a, b = cases.operands(case)
    sums = np.zeros((case.m, case.n), np.float16)
    for k in range(case.k):
        sums += a[:, k, None] * b[k]
    assert "wrong result" in failure(case, sums)
    assert not failure(case, sums, contender="a peer")


@pytest.mark.parametrize(
    ("case", "at_peak"),
    [(PRODUCT, PRODUCT.flops / 67e12), (HALVES, HALVES.flops / 990e12), (TRANSFORM, TRANSFORM.nbytes / 3350e9)],
)
def test_a_rate_above_the_peak_fails(case, at_peak):
    assert not failure(case, sample(case), at_peak * 1.01)
    assert "peak" in failure(case, sample(case), at_peak * 0.99)


def test_a_failure_costs_its_own_cell_and_the_exit_status(capsys):
    run, right = board(PRODUCT), sample(PRODUCT)
    run.record(PRODUCT, "broken", lambda: 1 / 0)
    for contender, seconds, values in [(OURS, 1, right), ("wrong", 0.1, -right), ("slow", 5, right), ("ok", 2, right)]:
        run.record(PRODUCT, contender, lambda: {"seconds": seconds, "sample": values})  # noqa: B023
    with pytest.raises(SystemExit, match="2 of 5"):
        run.finish()
    report = capsys.readouterr().out
    assert "| ok 0.00 TFLOP/s | 2.000 | ≥ 1.8 met |" in report
    assert "ZeroDivisionError" in report


@pytest.mark.parametrize(("seconds", "verdict"), [(3.3, "1.100 | ≤ 1.2 met"), (3.9, "1.300 | ≤ 1.2 MISSED")])
def test_transfers_are_judged_with_the_kernel_and_a_miss_is_no_failure(seconds, verdict, capsys):
    case = cases.IN_BROWSER[-1].shrunk()
    run = board(case)
    run.record(case, OURS, lambda: {"seconds": seconds, "kernel_seconds": 1, "sample": sample(case)})
    run.record(case, scoreboard.BARE, lambda: {"seconds": 2, "sample": cases.operands(case)[1]})
    with pytest.raises(SystemExit) as exit:
        run.finish()
    assert exit.value.code is None
    assert verdict in capsys.readouterr().out
