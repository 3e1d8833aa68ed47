"""The host side of the WebGPU backend: templates, the pool, batching, threads."""

import asyncio
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import linmat as lm
from linmat.backends.webgpu import template
from linmat.backends.webgpu.driver import Limits
from linmat.backends.webgpu.pool import Pool

from ..conformance.targets import open_target


def test_template_directives():
    text = "#let n = N + 1\n#for i in range(n)\n#if i == 0\nfirst\n#elif i < N\n{ ${f'v{i}'} }\n#else\nlast\n#end\n#end"
    lines = []
    exec(template.translate(text, "t"), {"N": 3, "_emit": lines.append})
    assert lines == ["first", "{ v1 }", "{ v2 }", "last"]
    with pytest.raises(SyntaxError, match="#end"):
        template.translate("#if True\nx", "t")


class Memory:
    """A driver with room for three buffers."""

    limits = Limits(buffer_bytes=4096)

    def __init__(self):
        self.live = set()

    def create_buffer(self, nbytes):
        if len(self.live) == 3:
            raise lm.OutOfMemoryError
        handle = object()
        self.live.add(handle)
        return handle

    def destroy_buffer(self, handle):
        self.live.remove(handle)


def test_pool_reuses_and_gives_way():
    memory = Memory()
    pool = Pool(memory, lambda handle: None)
    first = pool.take(1000).handle
    kept = pool.take(1001)
    assert kept.handle is first
    pool.take(256), pool.take(512)
    pool.trim(everything=True)
    others = [pool.take(4096), pool.take(4096)]
    assert memory.live == {first, *(buffer.handle for buffer in others)}
    with pytest.raises(lm.OutOfMemoryError):
        pool.take(1)
    del kept, others
    pool.trim()
    assert 0 < pool.idle_bytes <= 2 * 4096


def test_calls_share_a_submit_until_the_event_loop_turns(monkeypatch):
    gpu = open_target("webgpu")
    x = lm.asarray(np.ones(8, np.float32), device=gpu)
    lm.synchronize(gpu)
    sizes, submit = [], gpu.backend.driver.submit
    monkeypatch.setattr(gpu.backend.driver, "submit", lambda batch, t: (sizes.append(len(batch)), submit(batch, t)))

    async def cell():
        y = x
        for _ in range(20):
            y = y + x
        assert sizes == []
        await asyncio.sleep(0)
        assert sizes == [20]
        return y

    assert asyncio.run(cell()).tolist() == [21] * 8


def test_threads_share_a_device():
    gpu = open_target("webgpu")
    layer = lm.Linear.from_weights(2 * np.eye(8, dtype=np.float32), device=gpu)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda i: layer(np.full(8, i, np.float32))[0], range(400)))
    assert results == list(range(0, 800, 2))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_a_forked_child_gets_an_error_and_does_not_hang():
    open_target("webgpu")
    code = """
import os, linmat as lm
lm.fwht([1, 2], device="webgpu")
if os.fork() == 0:
    try:
        lm.fwht([1, 2], device="webgpu")
    except lm.DeviceError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
print(lm.fwht([1, 2], norm="backward", device="webgpu"))
"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120).stdout
    assert "spawn" in printed
    assert "[ 3. -1.]" in printed


def test_empty_cache_frees_idle_buffers_only():
    gpu = open_target("webgpu")
    kept = lm.zeros(1000, device=gpu) + 1
    lm.empty_cache(gpu)
    assert gpu.backend.pool.idle_bytes == 0
    assert kept.tolist() == [1] * 1000
