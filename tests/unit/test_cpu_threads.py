"""The CPU kernels' threads: how many there are, and that nothing about them changes a result."""

import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import linmat as lm
from linmat.backends.cpu import lower
from linmat.engine import plan_cache

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and sets the affinity")

PRELUDE = """
import os, numpy as np, linmat as lm
lm.set_default_device("cpu")
x = np.ones((64, 1 << 14), np.float32)
def threads_started():
    before = len(os.listdir("/proc/self/task"))
    y = lm.fwht(x, norm="backward")
    assert (y[:, 0] == 1 << 14).all() and not y[:, 1:].any()
    return len(os.listdir("/proc/self/task")) - before
"""


def output_of(code, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "LINMAT_NUM_THREADS"} | variables
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.fixture(autouse=True)
def usual_threads():
    yield
    lm.set_num_threads(None)


@pytest.fixture(scope="module")
def jobs():
    """Work for each kernel that is large enough to share."""
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((100, 700), np.float32), rng.standard_normal((1030, 700), np.float32)
    long, layer = rng.standard_normal(1 << 20, np.float32), lm.Linear.from_weights(w, device="cpu")
    return [
        lambda: lm.linear(x, w, activation="gelu", device="cpu"),
        lambda: lm.linear(w, x, device="cpu"),
        lambda: lm.linear(x[:3], w, device="cpu"),
        lambda: lm.matmul(w[:, :2].T, w, device="cpu"),
        lambda: lm.matmul(x.reshape(10, 10, 700), w.reshape(10, 700, 103), device="cpu"),
        lambda: layer(x[:16]),
        lambda: lm.linear(long.reshape(4, -1), long.reshape(4, -1), device="cpu"),
        lambda: lm.fwht(long.reshape(-1, 256), device="cpu"),
        lambda: lm.fwht(long, device="cpu"),
    ]


def test_the_count_does_not_change_a_bit(jobs):
    results = []
    for count in (1, 2, 3, 4, 7):
        lm.set_num_threads(count)
        assert lm.get_num_threads() == count
        results.append([job().tobytes() for job in jobs])
    assert all(each == results[0] for each in results)


def test_callers_on_many_threads_get_their_own_results(jobs):
    lm.set_num_threads(3)
    expected = [job().tobytes() for job in jobs]
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda i: jobs[i % len(jobs)]().tobytes() == expected[i % len(jobs)], range(400)))


def test_a_kernel_releases_the_gil():
    x, seen, go = np.ones((256, 1 << 14), np.float32), [], threading.Event()
    out = lm.fwht(x, device="cpu")
    lm.fwht(x, out=out, device="cpu")
    other = threading.Thread(target=lambda: go.wait() and seen.append(True))
    usual = sys.getswitchinterval()
    # From here on the other thread can run only if this one gives the GIL up.
    sys.setswitchinterval(1000)
    try:
        other.start()
        go.set()
        ran_meanwhile = any(lm.fwht(x, out=out, device="cpu") is out and seen for _ in range(1000))
    finally:
        sys.setswitchinterval(usual)
        other.join()
    assert ran_meanwhile


def test_a_limit_keeps_work_from_the_blas(monkeypatch):
    x, calls, matmul = np.ones((70, 70), np.float32), [], np.matmul
    backend = lm.asarray(x, device="cpu").device.backend
    monkeypatch.delenv("LINMAT_NUM_THREADS", raising=False)
    monkeypatch.setattr(backend, "target", lower.Target(backend.target.kernels, "blas"))
    monkeypatch.setattr(np, "matmul", lambda *args, **options: calls.append(matmul(*args, **options)))
    plan_cache.clear()
    for count, total in ((None, 1), (1, 1), (None, 2)):
        lm.set_num_threads(count)
        assert (lm.matmul(x, x, device="cpu") == 70).all()
        assert len(calls) == total
    plan_cache.clear()


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", True, 10**6])
def test_a_bad_count_is_refused_and_changes_nothing(count):
    lm.set_num_threads(np.int64(3))
    with pytest.raises(lm.ArgumentError, match="from 1 to 1024"):
        lm.set_num_threads(count)
    assert lm.get_num_threads() == 3


def test_a_bad_variable_is_named(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(lm.ArgumentError, match="LINMAT_NUM_THREADS is 'many'"):
        patch.setenv("LINMAT_NUM_THREADS", "many")
        lm.get_num_threads()


@linux
def test_the_variable_sets_the_count_and_the_function_overrides_it():
    code = """
        print(lm.get_num_threads(), threads_started())
        lm.set_num_threads(5)
        print(threads_started())
        lm.set_num_threads(None)
        print(lm.get_num_threads())
    """
    assert output_of(code, LINMAT_NUM_THREADS="3") == ["3", "2", "2", "3"]


@linux
def test_the_default_follows_the_affinity_as_it_changes():
    code = """
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, [min(cores)])
        print(lm.get_num_threads(), threads_started())
        os.sched_setaffinity(0, cores)
        print(lm.get_num_threads())
    """
    assert output_of(code) == ["1", "0", str(len(os.sched_getaffinity(0)))]


@linux
def test_a_child_forked_during_work_starts_its_own_threads():
    code = """
        import signal, threading
        lm.set_num_threads(3)
        threads_started()
        def work():
            while True:
                lm.fwht(x)
        threading.Thread(target=work, daemon=True).start()
        for _ in range(20):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                os._exit(threads_started())
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert output_of(code) == ["2"] * 20
