"""Faults on the CPU: no memory, Ctrl-C, fork and exit. test_cpu_library.py has kernels that do not build or load."""

import ctypes
import struct
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import linmat as lm
from linmat.core import ram

from .children import output_of

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, signals and a limit on the address space")

PRELUDE = """
import os, signal, threading, time, warnings, numpy as np, pytest, linmat as lm
warnings.simplefilter("ignore", DeprecationWarning)  # Of fork beside threads, which is what is tested.
lm.set_default_device("cpu")
lm.set_num_threads(3)
"""


def pretend(monkeypatch, system):
    monkeypatch.setattr(ram, "sys", SimpleNamespace(platform=system, maxsize=sys.maxsize))


def test_a_mac_refuses_more_than_twice_its_memory(monkeypatch):
    pretend(monkeypatch, "darwin")
    monkeypatch.setattr(ram, "os", SimpleNamespace(sysconf={"SC_PHYS_PAGES": 1 << 16, "SC_PAGE_SIZE": 1 << 14}.get))
    assert lm.empty(3 << 27, device="cpu").nbytes == 3 << 29
    with pytest.raises(lm.OutOfMemoryError, match="limit of 2,147,483,648 set by this machine"):
        lm.empty(1 << 30, device="cpu")


def test_windows_refuses_more_than_its_commit_limit(monkeypatch):
    def report(status):
        # dwLength, dwMemoryLoad, and the total and free bytes of memory, of the page file and of the address space.
        assert struct.unpack_from("I", status) == (ctypes.sizeof(status),) == (struct.calcsize("2I7Q"),)
        struct.pack_into("2I7Q", status, 0, 64, 50, 2 << 30, 1 << 30, 3 << 30, 1 << 29, 1 << 47, 1 << 46, 0)
        return 1

    pretend(monkeypatch, "win32")
    windll = SimpleNamespace(kernel32=SimpleNamespace(GlobalMemoryStatusEx=report))
    monkeypatch.setattr(ctypes, "windll", windll, raising=False)
    with pytest.raises(lm.OutOfMemoryError, match="limit of 3,221,225,472 set by this machine"):
        lm.empty(1 << 30, device="cpu")


@pytest.mark.parametrize(
    ("container", "says"),
    [("max", "3,221,225,472 set by this machine"), ("1073741824", "2,147,483,648 set by this container")],
)
def test_more_than_the_machine_has_is_refused_though_linux_might_grant_it(tmp_path, monkeypatch, container, says):
    (tmp_path / "meminfo").write_text("MemTotal:  2097152 kB\nSwapTotal: 1048576 kB\n")
    (tmp_path / "limit").write_text(f"{container}\n")
    pretend(monkeypatch, "linux")
    monkeypatch.setattr(ram, "_MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(ram, "_CONTAINER_LIMITS", (tmp_path / "absent", tmp_path / "limit"))
    assert lm.empty(1 << 28, device="cpu").nbytes == 1 << 30
    with pytest.raises(lm.OutOfMemoryError, match=f"4,294,967,296 bytes, which is past the limit of {says}"):
        lm.empty(1 << 30, device="cpu")


@linux
def test_every_failed_allocation_is_typed_and_the_work_succeeds_later():
    code = """
        import resource
        x = np.ones((4096, 4096), np.float32)
        a, out, half = lm.from_dlpack(x), np.empty_like(x), lm.asarray(x, "bfloat16")
        layer, packed = lm.Linear.from_weights(x), lm.QuantizedLinear.from_weights(x[:8], activation_bits=8)
        wide = np.empty(x.size)
        work = [
            lambda: a + 1,                                    # The result
            lambda: lm.fwht(x[::-1], out=x[::-1].T),          # Scratch
            lambda: lm.asarray(x, "float64"),                 # A conversion
            lambda: half.numpy(),                             # A read
            lambda: layer(x[:16]),                            # Packed weights
            lambda: lm.softmax(half.reshape(-1), out=wide, out_dtype="float64"),  # NumPy's temporaries
            lambda: lm.softmax(x.ravel()[::-1], out=out.ravel()),                 # A row's tile
            lambda: packed(x),                                # A C kernel's own
        ]
        usual = resource.getrlimit(resource.RLIMIT_AS)
        for each in work:
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + (24 << 20), usual[1]))
            with pytest.raises(lm.OutOfMemoryError, match="host memory is used up"):
                each()
            resource.setrlimit(resource.RLIMIT_AS, usual)
            assert x.min() == x.max() == 1
        print(layer(x[:16]).min(), packed(x[:2]).round().min())
    """
    # Otherwise malloc would serve these from memory that it has kept.
    assert output_of(PRELUDE, code, MALLOC_MMAP_THRESHOLD_="65536", MALLOC_ARENA_MAX="1") == ["4096.0", "4096.0"]


@linux
def test_ctrl_c_reaches_a_caller_whose_workers_are_busy():
    code = """
        x = np.ones((256, 1024), np.float32)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for turn in range(20):
            try:
                threading.Timer(turn / 1000, os.kill, (os.getpid(), signal.SIGINT)).start()
                while True:
                    lm.linear(lm.fwht(x), x)
            except KeyboardInterrupt:
                print((lm.linear(x, x) == 1024).all())
    """
    assert output_of(PRELUDE, code) == ["True"] * 20


@linux
def test_a_child_forked_while_other_threads_record_and_replay_works():
    code = """
        x, inside, leave = lm.zeros(4), threading.Semaphore(0), threading.Event()
        step = lm.capture(lambda x: x + 1, x)
        def stay(*_):
            inside.release(), leave.wait()
        blocked = lm.capture(lambda x: lm.engine.recording.current().guards.append(stay), x)
        for target in (lambda: blocked(x), lambda: lm.capture(lambda x: stay(), x)):
            threading.Thread(target=target).start()
            inside.acquire()
        if (child := os.fork()) == 0:
            signal.alarm(60)
            # New threads take over the ids of those that the fork left behind.
            results, all_started = [], threading.Barrier(4)
            def work():
                all_started.wait()
                results.append((step(x) + 1).tolist())
            threads = [threading.Thread(target=work) for _ in range(4)]
            [thread.start() for thread in threads], [thread.join() for thread in threads]
            os._exit(results != [[2] * 4] * 4)
        print(os.waitpid(child, 0)[1])
        leave.set()
    """
    assert output_of(PRELUDE, code) == ["0"]


def test_exit_while_threads_compute_is_clean():
    code = """
        x, busy = np.ones((512, 1024), np.float32), threading.Semaphore(0)
        def work():
            while True:
                lm.linear(x, x), busy.release()
        for _ in range(2):
            threading.Thread(target=work, daemon=True).start()
        print(all(busy.acquire() for _ in range(6)))
    """
    assert output_of(PRELUDE, code) == ["True"]


def test_a_row_too_long_for_the_kernels_indices_is_refused(monkeypatch):
    monkeypatch.setattr("linmat.backends.cpu.lower_quantized._LONGEST_ROW", 1000)
    layer = lm.QuantizedLinear.from_weights(np.ones((1, 1088)), device="cpu")
    with pytest.raises(lm.OutOfMemoryError, match="1,088 is past the limit of 1,000 that 32-bit indexing"):
        layer(np.ones(1088, np.float32))
