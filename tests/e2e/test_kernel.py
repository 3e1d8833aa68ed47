"""linmat inside the site's kernel, in a browser that can block and in one that cannot.

The functions given to `lab.call` run in the kernel, and so do their assertions.
"""

import contextlib
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

import linmat as lm

from . import browser, servers

PROBE = Path(__file__).with_name("probe.js").read_text()
MEBIBYTE = 2**20


@pytest.fixture(scope="module")
def blocking(chromium):
    """A kernel with JSPI, which has used WebGPU with no call to `lm.init`."""
    with browser.visit(chromium, prelude=PROBE) as lab:
        lab.run("import linmat as lm; first_result = lm.fwht(lm.asarray([1, 2, 3, 4], 'float32'))")
        lab.run("first_result = first_result.device.kind, first_result.numpy()")
        yield lab


@pytest.fixture(scope="module")
def awaiting(chromium):
    """A kernel without JSPI."""
    with browser.visit(chromium, prelude=PROBE + servers.NO_JSPI) as lab:
        lab.run("import linmat as lm; await lm.init()")
        yield lab


@pytest.fixture(params=["blocking", "awaiting"])
def lab(request):
    return request.getfixturevalue(request.param)


def test_jspi_needs_neither_init_nor_await(blocking):
    assert blocking.value("first_result") == ["webgpu", [5, -1, -2, 0]]


def test_blocking_read_without_jspi_shows_the_await_way(awaiting):
    async def in_kernel():
        y = lm.fwht(lm.asarray([1, 2, 3, 4], device="webgpu"))
        for read in (y.numpy, lambda: np.asarray(y), lambda: y.to("cpu"), lambda: lm.fwht([1, 2], device="webgpu")):
            with pytest.raises(lm.DeviceError, match=r"(?s)asarray.*await .*numpy_async\(\)"):
                read()
        with pytest.raises(lm.DeviceError, match="await"):
            lm.synchronize("webgpu")
        await lm.synchronize_async("webgpu")
        return await y.numpy_async()

    assert awaiting.call(in_kernel) == [5, -1, -2, 0]


def test_repr_without_jspi_describes_the_array(awaiting):
    shown = awaiting.run("lm.fwht(lm.zeros((3, 8), device='webgpu'))")
    assert all(fact in shown for fact in ("(3, 8)", "float32", "webgpu"))


@pytest.mark.parametrize(("kernel", "expected"), [("blocking", "webgpu"), ("awaiting", "cpu")])
def test_host_operands_go_where_they_can_be_read_back(request, kernel, expected):
    def in_kernel():
        x = np.float32([[1, 2], [3, 4]])
        with lm.profile() as profile:
            y = lm.matmul(x, x)
        assert isinstance(y, np.ndarray)
        return lm.default_device().kind, sorted({str(call.device) for call in profile.calls}), y

    assert request.getfixturevalue(kernel).call(in_kernel) == ["webgpu", [expected], [[7, 10], [15, 22]]]


def test_layer_survives_a_file_on_the_notebook_drive(lab):
    async def in_kernel():
        results = {}
        for dtype in ("float32", "float16", "bfloat16"):
            layer = lm.Linear.from_weights(
                [[1, 2], [-3, -4]], [0.5, 1], activation="relu", dtype=dtype, device="webgpu"
            )
            lm.save_safetensors("layer.safetensors", layer.state_dict())
            state = lm.load_safetensors("layer.safetensors", device="webgpu")
            restored = lm.Linear.from_state_dict(state, device="webgpu")
            y = restored(lm.asarray([[10, 1]], dtype, device="webgpu"))
            results[str(y.dtype)] = await y.numpy_async()
        return results

    assert lab.call(in_kernel) == {dtype: [[12.5, 0]] for dtype in ("float32", "float16", "bfloat16")}


@pytest.mark.parametrize("start", ["", "await lm.init()"], ids=["plain-cell", "cell-that-awaits"])
def test_queued_work_is_submitted_when_a_cell_ends(lab, start):
    before = lab.in_worker("probe.dispatched")
    lab.run(f"{start}\nunread = lm.fwht(lm.zeros((4, 64), device='webgpu'))")
    # The worker runs timers in order, so this one comes after any that the cell left behind.
    dispatched, submitted = lab.in_worker(
        "new Promise((done) => setTimeout(() => done([probe.dispatched, probe.submitted]), 100))"
    )
    assert submitted == dispatched > before


def test_read_survives_the_heap_growing_under_it(lab):
    async def in_kernel():
        import asyncio

        import js
        import pyodide_js

        data = np.arange(2**18, dtype="float32")
        doubled = lm.asarray(data, device="webgpu") * 2
        js.probe.holdNextMap()
        read = asyncio.ensure_future(doubled.numpy_async())
        await js.probe.mapStarted

        heap = pyodide_js._module.HEAPU8.length
        ballast = [np.ones(2**28, "uint8")]
        while pyodide_js._module.HEAPU8.length == heap:
            ballast.append(np.ones(2**28, "uint8"))
        assert not read.done()
        js.probe.releaseMap()
        np.testing.assert_array_equal(await read, 2 * data)
        return [block.min() for block in ballast]

    assert set(lab.call(in_kernel)) == {1}


@contextlib.contextmanager
def resident_memory(chromium):
    """Yields a list that fills with samples of the bytes that all of Chromium's processes hold."""
    found = chromium.new_browser_cdp_session().send("SystemInfo.getProcessInfo")["processInfo"]
    processes = [psutil.Process(process["id"]) for process in found]
    samples, done = [], threading.Event()

    def sample():
        total = 0
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        samples.append(total)

    def watch():
        while not done.wait(0.05):
            sample()

    sample()
    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()
        sample()


def test_uploading_and_dropping_keeps_memory_flat(chromium, lab):
    async def in_kernel():
        import js
        import pyodide_js

        def held():
            return np.array([lm.memory_in_use("webgpu"), pyodide_js._module.HEAPU8.length, js.probe.peakBytes])

        data = np.zeros(2**22, "float32")
        js.probe.peakBytes = js.probe.liveBytes
        before = held()
        for step in range(500):
            data[-1] = step
            x = lm.asarray(data, device="webgpu")
        last = await x[-1:].numpy_async()
        del x
        return last, held() - before

    with resident_memory(chromium) as samples:
        last, (arrays, heap, buffers) = lab.call(in_kernel)

    # A leak of every upload would come to 8,000 MiB.
    assert last == [499]
    assert arrays <= 0
    assert heap <= 128 * MEBIBYTE
    assert buffers <= 128 * MEBIBYTE
    assert max(samples) - samples[0] <= 1024 * MEBIBYTE


def test_lost_device_raises_and_a_new_one_opens(lab):
    async def in_kernel():
        import asyncio

        import js
        from pyodide.ffi import can_run_sync

        results = []
        for by_linmat in (True, False):
            y = lm.fwht(lm.asarray([4, 3, 2, 1], device="webgpu"))
            gpu = js.probe.device
            # When the browser takes the device away, linmat learns of it only during the read.
            (y.device.backend.driver if by_linmat else gpu).destroy()
            with pytest.raises(lm.DeviceLostError):
                y.numpy() if can_run_sync() else await y.numpy_async()
            with pytest.raises(lm.DeviceLostError):
                await y.numpy_async()
            assert (await asyncio.wait_for(gpu.lost, 60)).reason == "destroyed"

            if not can_run_sync():
                await lm.init()
            results.append(await lm.fwht(lm.asarray([1, 2, 3, 4], device="webgpu")).numpy_async())
            assert js.probe.device != gpu
        return results

    assert lab.call(in_kernel) == [[5, -1, -2, 0]] * 2


def test_device_lost_during_a_read_or_tuning_raises(lab):
    async def in_kernel():
        import asyncio
        from unittest import mock

        import js

        from linmat.backends.webgpu import trials, tuner

        y = lm.fwht(lm.asarray([4, 3, 2, 1], device="webgpu"))
        js.probe.holdNextMap()
        read = asyncio.ensure_future(y.numpy_async())
        await js.probe.mapStarted
        js.probe.device.destroy()
        js.probe.releaseMap()
        with pytest.raises(lm.DeviceLostError):
            await read

        await lm.init()
        check = trials.Trial.check
        with (
            mock.patch.object(tuner, "CONTESTS", {"one_row": tuner.Contest("", [trials.Problem(1, 8, 8)])}),
            mock.patch.object(trials.Trial, "check", lambda *args: (js.probe.device.destroy(), check(*args))[1]),
            pytest.raises(lm.DeviceLostError),
        ):
            await lm.tune_async("webgpu", progress=False)
        await lm.init()
        return await lm.asarray([1, 2], device="webgpu").numpy_async()

    assert lab.call(in_kernel) == [1, 2]


@contextlib.contextmanager
def replaced(lab, owner, name, wrapper):
    """Changes a method in the kernel's worker. `wrapper` is JavaScript, from the usual method to the new one."""
    lab.in_worker(f"globalThis.usual = {owner}.prototype.{name}; {owner}.prototype.{name} = ({wrapper})(usual); 0")
    try:
        yield
    finally:
        lab.in_worker(f"{owner}.prototype.{name} = usual; 0")


# A buffer with no usage is as invalid as one that found no memory, and WebGPU reports both in the same late way.
REFUSING = """(create) => function (asked) {
    return create.call(this, asked.size >= probe.refusedFrom ? { size: asked.size, usage: 0 } : asked);
}"""


def test_failed_allocations_are_typed_errors(lab):
    async def in_kernel():
        import js
        from pyodide.ffi import can_run_sync

        data = np.arange(2**23 + 2**18, dtype="float32")
        kept = lm.asarray(data, device="webgpu")
        lm.empty_cache("webgpu")
        js.probe.refusedFrom = 2**24
        with pytest.raises(lm.OutOfMemoryError, match="to read through"):
            await kept.numpy_async()
        assert await kept[-1:].numpy_async() == data[-1]
        # WebAssembly's heap could never hold this, so it is refused before the GPU is asked.
        with pytest.raises(lm.OutOfMemoryError, match="limit"):
            await lm.empty(2**30, device="webgpu").numpy_async()

        with pytest.raises(lm.OutOfMemoryError if can_run_sync() else lm.DeviceLostError):
            await lm.asarray(data, device="webgpu")[:1].numpy_async()
        js.probe.refusedFrom = np.inf
        if can_run_sync():
            np.testing.assert_array_equal(kept.numpy(), data)
        await lm.init()
        return await lm.asarray([1, 2], device="webgpu").numpy_async()

    with replaced(lab, "GPUDevice", "createBuffer", REFUSING):
        assert lab.call(in_kernel) == [1, 2]


def test_a_shader_that_does_not_compile(lab):
    async def in_kernel():
        from unittest import mock

        from pyodide.ffi import can_run_sync

        from linmat.backends.webgpu import kernel, tuning

        x = lm.asarray([2, 4], device="webgpu")
        before = x.device.backend
        assert before.target.features
        variant = kernel.Kernel.variant
        with (
            mock.patch.object(kernel.Kernel, "variant", lambda self: {**variant(self), "THREADS": "nonsense"}),
            pytest.raises(lm.DeviceError, match="compiling a shader"),
        ):
            await (x / 2).numpy_async()
        assert before.lost != can_run_sync()
        if before.lost:
            with mock.patch.dict(tuning.FAMILIES, portable=tuning.FAMILIES["nvidia"]):
                await lm.init()
            assert x.device.backend.target[1:3] == (tuning.PORTABLE, frozenset())
            x = lm.asarray([2, 4], device="webgpu")
        return await (x / 2).numpy_async()

    assert lab.call(in_kernel) == [1, 2]


def test_ctrl_c_neither_loses_nor_repeats_earlier_work(lab):
    async def in_kernel():
        import itertools
        import sys
        from unittest import mock

        from linmat.backends import webgpu

        x, count = lm.asarray([1, 2, 3, 4], device="webgpu"), lm.zeros(4, device="webgpu")
        backend = x.device.backend

        def work():
            y = lm.asarray([4, 3, 2, 1], device="webgpu") + x
            backend.flush()
            lm.empty_cache("webgpu")
            return y.numpy() if backend.can_block() else y

        def interrupted(at):
            places = itertools.count()

            def deliver(frame, event, _):
                ours = frame.f_globals.get("__package__") == webgpu.__name__
                if event in ("call", "c_return") and ours and frame.f_code.co_name != "__del__" and next(places) == at:
                    raise KeyboardInterrupt

            sys.setprofile(deliver)
            try:
                work()
            except KeyboardInterrupt:
                pass
            finally:
                sys.setprofile(None)
            return next(places) > at

        # An interrupt in one of the event loop's own callbacks would end this cell.
        with mock.patch.object(backend, "_flush_soon", lambda: None):
            await lm.asarray(work(), device="webgpu").numpy_async()
            for at in itertools.count():
                count += x
                if not interrupted(at):
                    break
                assert (await (lm.asarray(work(), device="webgpu") + count).numpy_async())[0] == 5 + at + 1
        return at

    assert lab.call(in_kernel) > 30


def test_firefox_is_kept_looking_for_a_finished_read(blocking):
    async def in_kernel():
        import asyncio

        import js

        js.probe.holdNextMap()
        read = asyncio.ensure_future(lm.asarray([1, 2], device="webgpu").numpy_async())
        await js.probe.mapStarted
        js.probe.nudges = 0
        while js.probe.nudges < 3:
            await asyncio.sleep(0.01)
        js.probe.releaseMap()
        values, nudges = await read, js.probe.nudges
        await asyncio.sleep(0.05)
        return values, js.probe.nudges - nudges

    counting = "(submit) => function (commands) { probe.nudges++; submit.call(this, commands); }"
    blocking.in_worker("Object.defineProperty(navigator, 'userAgent', { value: 'Firefox', configurable: true }); 0")
    try:
        with replaced(blocking, "GPUQueue", "submit", counting):
            assert blocking.call(in_kernel) == [[1, 2], 0]
    finally:
        blocking.in_worker("delete navigator.userAgent")


async def tune_one_row():
    """One small race, whose times are made up once the kernels have passed their check."""
    from unittest import mock

    from linmat.backends.webgpu import trials, tuner, tuning

    winner, real = tuning.SHORTER_MATVECS[1], trials.Trial.seconds

    async def seconds(self, target, duration):
        assert await real(self, target, 1e-3) > 0
        return 1.0 if target.forced == winner else 2.0

    with (
        mock.patch.object(tuner, "CONTESTS", {"one_row": tuner.Contest("one row", [trials.Problem(1, 64, 8)])}),
        mock.patch.dict(tuning.CANDIDATES, one_row=(winner,)),
        mock.patch.object(trials.Trial, "seconds", seconds),
    ):
        result = await lm.tune_async("webgpu", progress=False)
    return result.choices[0].kernel, result.remembered


async def kernel_for_one_row():
    await lm.init()
    x = lm.asarray(np.ones((8, 2048), "float32"), device="webgpu")
    with lm.profile() as profile:
        assert (await lm.linear(x[:1], x).numpy_async() == 2048).all()
    return profile.calls[0].kernel


FORGET = "await lm.tune_async('webgpu', forget=True)"


def test_tuning_serves_this_visit_where_storage_is_refused(blocking):
    refusing = "() => () => { throw new DOMException('refused', 'SecurityError'); }"
    with replaced(blocking, "IDBFactory", "open", refusing):
        assert blocking.call(tune_one_row) == ["matvec_32x8x1", False]
        assert blocking.call(kernel_for_one_row) == "matvec_32x8x1"
        blocking.run("from linmat.backends.webgpu import browser as driver")
        assert blocking.value("await driver._helper().readNotes('any')") == ""
        blocking.run(FORGET)


def test_tuning_without_jspi_outlasts_a_reload(awaiting):
    assert awaiting.call(tune_one_row) == ["matvec_32x8x1", True]
    awaiting.page.reload()
    awaiting.wait_for_kernel()
    assert awaiting.value("'tune_one_row' in globals()") is False
    assert awaiting.call(kernel_for_one_row) == "matvec_32x8x1"
    awaiting.run(FORGET)
    assert awaiting.call(kernel_for_one_row) == "matvec_128x1x1"
