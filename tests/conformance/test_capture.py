"""capture: a replay gives what the function would, or refuses."""

import numpy as np
import pytest

import linmat as lm

from .checks import assert_exact, integers, sylvester


@pytest.fixture
def put(device):
    return lambda values, dtype="float32": lm.asarray(values, dtype, device)


@pytest.mark.parametrize("rows", [1, 64])
def test_replays_match_and_keep_their_own_results(device, put, rng, rows):
    w, b, inputs = integers(rng, 256, 256, high=1), integers(rng, 256), integers(rng, 3, rows, 256)
    layer, calls = lm.Linear.from_weights(w, b, activation="relu", device=device), []

    def block(x):
        calls.append(x)
        hidden = layer(lm.fwht(x, block=4, order="dyadic"), residual=x)
        return {"hidden": hidden, "pair": (2 * hidden[:, ::2], x), "nothing": None}

    step = lm.capture(block, put(inputs[0]))
    given = [put(x) for x in inputs]
    with lm.profile() as p:
        results = [step(x) for x in given]
    assert (len(calls), p.bytes_uploaded, p.bytes_downloaded) == (1, 0, 0)
    assert [call.op for call in p.calls if call.op != "copy"] == ["capture"] * 3
    for x, result in zip(inputs, results, strict=True):
        hidden = np.maximum((x.reshape(-1, 4) @ sylvester(4)[:, [0, 2, 1, 3]] / 2).reshape(x.shape) @ w.T + b, 0) + x
        assert_exact(result["hidden"], hidden)
        assert_exact(result["pair"][0], 2 * hidden[:, ::2])
        assert_exact(result["pair"][1], x)


def test_ids_replay_and_are_checked_each_time(put, rng):
    table = integers(rng, 9, 8)
    resident = put(table)
    step = lm.capture(lambda ids: lm.take(resident, ids[1:]) + 1, put([0, 0, 0], "int32"))
    first = step(put([99, 8, 2], "int32"))
    with pytest.raises(lm.ArgumentError, match="row 9 is out of range"):
        step(put([0, 9, 0], "int32"))
    assert_exact(step(put([0, 1, 1], "int32")), table[[1, 1]] + 1)
    assert_exact(first, table[[8, 2]] + 1)


def test_writes_happen_on_each_replay_and_not_while_recording(put):
    total, x = put([0, 0]), put([1, 2])

    def accumulate(x):
        start = put([10, 10])
        start += x
        total[...] = total + start
        x *= 2

    step = lm.capture(accumulate, x)
    assert (total.tolist(), x.tolist()) == ([0, 0], [1, 2])
    step(x), step(x)
    assert (total.tolist(), x.tolist()) == ([23, 26], [4, 8])
    with pytest.raises(lm.ArgumentError, match="shares memory"):
        step(total)


def test_changed_weights_are_used_or_refused(device, put, rng):
    x, w = put(np.eye(4)), integers(rng, 4, 4)
    resident, dyn, host = put(w), lm.DynamicExecutor(device), w.copy()
    layer, ex = lm.Linear.from_weights(w, device=device), lm.Executor(device)
    dyn.prime(w.T)
    used = [lm.capture(f, x) for f in (lambda x: lm.linear(x, resident), dyn.linear)]
    on_host = [
        lambda x: lm.linear(x, host),
        lambda x: ex.linear(x, memoryview(host)),
        lambda x: lm.Linear.from_weights(host, device=device)(x),
    ]
    refused = [lm.capture(f, x) for f in (layer, *on_host)]
    for step in (*used, *refused):
        assert_exact(step(x), w.T)
    w[:, 0] = resident[:, 0] = host[:, 0] = 9
    dyn.update_rows([0], [[9] * 4])
    layer.weight = w
    for step in used:
        assert_exact(step(x), w.T)
    dyn.prime(w)
    for step in (*refused, used[1]):
        with pytest.raises(lm.ArgumentError, match="changed after it was recorded"):
            step(x)


def test_a_replay_can_be_recorded(put):
    x = put([1, 2])
    inner = lm.capture(lambda x: x * 2 + 1, x)
    assert lm.capture(lambda x: inner(inner(x)) - inner(x), x)(put([3, 4])).tolist() == [8, 10]


def test_arrays_that_the_function_makes_and_keeps_are_refused(device, put):
    state = {}

    def count(x):
        if not state:
            state["total"] = lm.zeros(2, device=device)
        state["total"] += x
        return state["total"]

    with pytest.raises(lm.ArgumentError, match="keeps an Array"):
        lm.capture(count, put([1, 1]))
    state.clear()
    count(put([1, 1]))
    step = lm.capture(count, put([0, 0]))
    assert [step(put([1, 2])).tolist() for _ in range(2)] == [[2, 3], [3, 5]]


def test_recorded_signs_are_checked(put):
    x, signs = put([1, 2]), put([1, 5])
    with pytest.raises(lm.ArgumentError, match="element 1 is 5"):
        lm.capture(lambda x: lm.fwht(x, signs=signs), x)(x)


def test_computed_signs_are_checked_before_each_replay(put):
    x, signs = put([1, 2]), -put([1, -1])
    step = lm.capture(lambda x: lm.fwht(x, norm="backward", signs=signs), x)
    double = lm.capture(lambda x: signs.__imul__(2), x)
    assert step(x).tolist() == [1, -3]
    double(x)
    for use in (step, lambda x: lm.fwht(x, signs=signs)):
        with pytest.raises(lm.ArgumentError, match="element 0 is -2"):
            use(x)


def test_signs_that_a_recording_computes_are_multiplied_as_they_are(put):
    x = put([1, 2])
    assert lm.capture(lambda x: lm.fwht(x, norm="backward", signs=x * 3), x)(x).tolist() == [15, -9]


def test_other_arguments_are_refused(put):
    step = lm.capture(lambda x: -x, put([1, 2]))
    for error, says, arguments in [
        (lm.ShapeError, r"\(3,\).*\(2,\)", [put([1, 2, 3])]),
        (lm.DTypeError, "float16.*float32", [put([1, 2], "float16")]),
        (lm.ArgumentError, "ndarray", [np.float32([1, 2])]),
        (lm.ArgumentError, "given 0", []),
    ]:
        with pytest.raises(error, match=says):
            step(*arguments)
    assert step(put([5, 0, 6])[::2]).tolist() == [-5, -6]


@pytest.mark.parametrize(
    "read",
    [np.asarray, lambda x: float(x[0]), lambda x: lm.fwht(x, out=np.ones(2, np.float32)), lambda x: x.__dlpack__()],
)
def test_a_read_back_while_recording_is_refused(put, read):
    x = put([1, 2])
    with pytest.raises(lm.DeviceError, match="read-back"):
        lm.capture(read, x)
    assert (x + 1).tolist() == [2, 3]


def test_a_replay_on_a_lost_device_is_an_error(webgpu):
    step = lm.capture(lambda x: x + 1, lm.zeros(4, device=webgpu))
    webgpu.backend.driver.destroy()
    with pytest.raises(lm.DeviceLostError):
        lm.synchronize(webgpu)
    with pytest.raises(lm.DeviceLostError):
        step(lm.zeros(4, device=webgpu))


def test_a_broadcast_argument_that_is_written_is_refused_before_any_work(put):
    steps = put([0])

    def step(x):
        x += 1
        steps[...] += 1

    replay = lm.capture(step, put([1, 2]))
    with pytest.raises(lm.ArgumentError, match="argument 0, whose elements share memory"):
        replay(lm.broadcast_to(put([1]), (2,)))
    assert steps.tolist() == [0]
