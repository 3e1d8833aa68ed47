"""Faults under wgpu. Those that could end the process, or hang it, are injected in a child."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import wgpu

import linmat as lm
from linmat.backends import webgpu
from linmat.backends.protocol import without_suspending
from linmat.backends.webgpu import native, tuning, winners

from ..conformance.checks import assert_exact
from ..conformance.targets import open_target
from .children import command, output_of

START = """
import asyncio, faulthandler, gc, logging, os, sys, numpy as np, linmat as lm
faulthandler.dump_traceback_later(200, exit=True)
gpu = lm.zeros(1, device="webgpu").device
logging.getLogger("wgpu").disabled = True
"""


@pytest.fixture
def gpu():
    return open_target("webgpu")


def test_a_device_lost_at_any_step_is_a_typed_error(gpu):
    code = """
    from linmat.backends.webgpu import trials, tuner

    def lose():
        gpu.backend.driver.destroy()

    async def during_a_read():
        read = asyncio.ensure_future(y.numpy_async())
        await asyncio.sleep(0)
        lose()
        await read

    def during_tune():
        tuner.CONTESTS = {"one_row": tuner.Contest("", [trials.Problem(1, 8, 8)])}
        check = trials.Trial.check
        trials.Trial.check = lambda *args: (lose(), check(*args))[1]
        lm.tune(gpu, progress=False)

    def timed():
        with lm.profile():
            (x + x).numpy()

    steps = [
        lambda: lm.empty(77777, device=gpu),
        lambda: lm.asarray(np.ones(8, "float32"), device=gpu),
        lambda: x / x,
        lambda: y.numpy(),
        lambda: replay(x).numpy(),
        lambda: lm.empty_cache(gpu),
        timed,
    ]
    for step in (*steps, lambda: asyncio.run(during_a_read()), during_tune):
        x = lm.asarray(np.ones(8, "float32"), device=gpu)
        replay = lm.capture(lambda x: x + x, x)
        assert replay(x).tolist() == [2] * 8
        lm.empty(999, device=gpu)
        y = x + x
        if step in steps:
            gpu.backend.flush()
            lose()
        try:
            step()
        except lm.DeviceLostError:
            print(x._storage.backend.lost)
    """
    assert output_of(START, code) == ["True"] * 9


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_a_forked_child_may_drop_its_arrays_and_exit(gpu):
    code = """
    import signal, warnings
    from linmat.engine import plan_cache
    warnings.simplefilter("ignore", DeprecationWarning)
    faulthandler.cancel_dump_traceback_later()
    y = lm.asarray([1.0], device=gpu) + 1
    if os.fork() == 0:
        signal.alarm(100)
        for use in (y.numpy, lambda: y + 1, lambda: lm.zeros(1, device=gpu)):
            try:
                use()
            except lm.DeviceError:
                print("refused")
        del y, use
        gpu._backend = None
        plan_cache.clear()
        gc.collect()
        sys.exit(7)
    print(os.waitstatus_to_exitcode(os.wait()[1]), y.item())
    """
    assert output_of(START, code) == ["refused"] * 3 + ["7", "2.0"]


def test_exit_with_work_queued_submitted_and_being_read(gpu):
    code = """
    x = lm.zeros((512, 512), device=gpu)

    async def start_reading():
        asyncio.ensure_future((x @ x).numpy_async())
        await asyncio.sleep(0)

    asyncio.run(start_reading())
    submitted = x @ x
    gpu.backend.flush()
    queued = x @ x
    print("done")
    """
    assert output_of(START, code) == ["done"]


@contextlib.contextmanager
def no_memory(gpu, times):
    """The next `times` buffers of a mebibyte or more are refused."""
    device, refusals = gpu.backend.driver._device, iter(range(times))
    create = device.create_buffer

    def refusing(*, size, usage):
        if size >= 1 << 20 and next(refusals, None) is not None:
            raise wgpu.GPUOutOfMemoryError("Not enough memory left.")
        return create(size=size, usage=usage)

    lm.empty_cache(gpu)
    gpu.backend.driver._staging.clear()
    with mock.patch.object(device, "create_buffer", refusing):
        yield


@pytest.mark.parametrize("step", ["array", "read"])
def test_a_failed_allocation_is_tried_again_and_harms_nothing(gpu, step):
    kept = lm.zeros(1 << 18, device=gpu) + 1
    attempt = kept.numpy if step == "read" else lambda: kept + 0
    with no_memory(gpu, 2), pytest.raises(lm.OutOfMemoryError, match="1,048,576 bytes"):
        attempt()
    with no_memory(gpu, 1):
        lm.empty(999, device=gpu)
        result = attempt()
    assert gpu.backend.pool.idle_bytes == 0
    assert_exact(result, np.ones(1 << 18))


def interrupted(function, at):
    """Whether `function` reached the `at`-th place, in the backend or in wgpu, where Python delivers Ctrl-C."""
    places, folders = itertools.count(), (*webgpu.__path__, *wgpu.__path__)

    def deliver(frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(folders) and next(places) == at:
            raise KeyboardInterrupt

    sys.setprofile(deliver)
    try:
        function()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return next(places) > at


def test_a_signal_in_any_finaliser_or_callback_stops_the_call(gpu, tmp_path):
    code = f"""
    import signal
    from tests.benchmarks.interrupts import work

    def send(frame, event, _):
        if event == "call" and frame.f_code.co_qualname.endswith(swallowing):
            passed.append(frame.f_code)
            if len(passed) == at + 1:
                signal.raise_signal(signal.SIGINT)

    swallowing = ("__del__", ".remove", "._remove", "finalize.__call__", "buffer_map_callback")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    step, arrived = work(gpu, {str(tmp_path)!r}), 0
    for at in range(60):
        passed = []
        try:
            sys.setprofile(send)
            while len(passed) <= at:
                step()
        except KeyboardInterrupt:
            arrived += 1
        sys.setprofile(None)
    print(arrived)
    """
    assert output_of(START, code) == ["60"]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("kind", ["transfers", "pool", "profile", "capture"])
def test_ctrl_c_neither_loses_nor_repeats_earlier_work(gpu, kind):
    values = np.arange(8, dtype=np.float32)
    x, count = lm.asarray(values, device=gpu), lm.zeros(8, device=gpu)

    def pool():
        for size in (100, 200, 100):
            lm.empty(size, device=gpu)
        lm.empty_cache(gpu)
        return x + x

    def profile():
        with lm.profile():
            return x + x

    function = {
        "transfers": lambda: lm.asarray(2 * values, device=gpu).numpy(),
        "pool": pool,
        "profile": profile,
        "capture": lambda: lm.capture(lambda x: x + x, x)(x),
    }[kind]
    function()
    for at in itertools.count():
        count += 1
        if not interrupted(function, at):
            break
        count += 1
        first, second = function(), function()
        assert np.asarray(first).tolist() == np.asarray(second).tolist() == (2 * values).tolist()
        assert count.tolist() == [2 * at + 2] * 8
    assert at > 30
    lm.empty_cache(gpu)
    assert gpu.backend.pool.idle_bytes == 0


@pytest.fixture
def notes(tmp_path, monkeypatch):
    monkeypatch.setenv("LINMAT_CACHE_DIR", str(tmp_path / "cache"))
    return native._File("some GPU")


WINNERS = {"one_row": tuning.SHORTER_MATVECS[1].name}


@pytest.mark.parametrize("damage", [b"", b"\xff\xfe\x00", b'{"format": 1, "winn'])
def test_a_damaged_tuning_file_is_ignored_and_replaced(notes, tmp_path, damage):
    assert without_suspending(winners.write(notes, WINNERS, True))
    (file,) = tmp_path.glob("cache/webgpu/*")
    file.write_bytes(damage)
    assert winners.read(notes) == {}
    assert without_suspending(winners.write(notes, WINNERS, True))
    assert winners.read(native._File("some GPU")) == WINNERS


def test_results_last_for_the_process_where_the_cache_cannot_be_written(notes, tmp_path):
    # Permissions would not stop root.
    (tmp_path / "cache").write_text("a file in the folder's place")
    assert winners.read(notes) == {}
    assert not without_suspending(winners.write(notes, WINNERS, True))
    assert winners.read(notes) == WINNERS


def test_two_processes_never_see_half_a_tuning_file(notes, tmp_path):
    code = """
    import json, sys
    from linmat.backends.protocol import without_suspending
    from linmat.backends.webgpu import native, winners
    notes, mine = native._File("some GPU"), sys.argv[1]
    print(flush=True)
    input()
    for _ in range(200):
        without_suspending(winners.write(notes, {"large": mine * 20000}, True))
        assert winners.read(notes)["large"] in ("a" * 20000, "b" * 20000)
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as stack:
        children = [stack.enter_context(subprocess.Popen([*command(code), name], **pipes)) for name in "ab"]
        for child in children:
            child.stdout.readline()
        for child in children:
            child.stdin.write(b"\n")
            child.stdin.flush()
        assert [child.wait(240) for child in children] == [0, 0]
    (file,) = tmp_path.glob("cache/webgpu/*")
    assert json.loads(file.read_text())["format"] == 1
