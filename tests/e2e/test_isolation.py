"""The site at the root of a host that sends COOP and COEP, where the kernel talks to its page through shared memory."""

import base64

import pytest

from . import browser, cells, servers


@pytest.fixture(scope="module")
def lab(chromium):
    with browser.visit(chromium, host=servers.Host(prefix="", headers=servers.ISOLATION)) as lab:
        assert lab.page.evaluate("crossOriginIsolated")
        yield lab


def test_fifty_cells_run_without_a_hang(lab):
    lab.run("import linmat as lm; x = lm.asarray([1, 2, 3, 4], 'float32', device='webgpu')")
    for n in range(50):
        # Each line is a message of its own, and each message is a chance to hang.
        shown = lab.run(f"for value in await lm.fwht(x * {n} + 1).numpy_async(): print(int(value))", timeout=120)
        assert shown.split() == [str(value) for value in (5 * n + 2, -n, -2 * n, 0)]


def test_kernel_reads_and_writes_the_notebook_drive(lab):
    lab.run("from pathlib import Path; Path('note.bin').write_bytes(b'kept')")
    assert base64.b64decode(lab.read("note.bin")) == b"kept"
    assert lab.value("Path('note.bin').read_text()") == "kept"


def test_wait_that_is_over_already_gives_a_promise(lab):
    # What makes cells hang, without the race that brings it about.
    wait = "Atomics.waitAsync(new Int32Array(new SharedArrayBuffer(4)), 0, 1).value.then((outcome) => outcome)"
    assert lab.page.evaluate(wait) == "not-equal"


@pytest.mark.parametrize(
    "code",
    [
        "while True: pass",
        "time.sleep(999)",
        "await asyncio.sleep(999)",
        "while True: (lm.zeros(4, device='webgpu') + 1).numpy()",
    ],
    ids=["computes", "sleeps", "awaits", "reads"],
)
def test_stop_interrupts_any_python(lab, code):
    lab.run("import linmat as lm")
    cells.check_that_stop_interrupts(lab, code)
    assert lab.value("(lm.asarray([1, 2], device='webgpu') + 1).numpy()") == [2, 3]
