"""CUDA beside PyTorch and CuPy: shared memory, streams, the pool and faults. These need a card and those libraries."""

import asyncio
import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import linmat as lm

from ..conformance.checks import sylvester
from ..conformance.targets import open_target


@pytest.fixture
def cuda():
    return open_target("cuda")


@pytest.fixture
def torch(cuda):
    return pytest.importorskip("torch")


@pytest.fixture
def cupy(cuda):
    return pytest.importorskip("cupy")


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    ("set_up", "says"),
    [
        ("sys.modules['cuda'] = None", "the CUDA packages are missing"),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = ''", "packages are missing|NVIDIA driver|CUDA_VISIBLE_DEVICES"),
    ],
)
def test_missing_cuda_is_quiet_until_asked_for(set_up, says):
    done = python(
        f"import os, sys; {set_up}\n"
        "import linmat as lm, pytest\n"
        "assert 'cuda' not in [device.kind for device in lm.devices()]\n"
        f"pytest.raises(lm.DeviceError, lm.zeros, 1, device='cuda').match({says!r})"
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_cuda_is_the_default(cuda):
    assert lm.devices()[0] is lm.default_device() is lm.zeros(1, device="cuda:0").device is cuda


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64"])
def test_torch_in_and_out_with_no_copy(torch, dtype):
    x = torch.arange(40, device="cuda").to(getattr(torch, dtype)).reshape(5, 8)[1:, 1:5]
    expected = x.double().cpu().numpy() @ sylvester(4)
    with lm.profile() as p:
        y = lm.fwht(x, norm="backward")
        assert lm.fwht(x, norm="backward", out=x) is x
    assert (p.bytes_uploaded, p.bytes_downloaded, len(p.calls)) == (0, 0, 2)
    assert (type(y), y.device, y.dtype) == (torch.Tensor, x.device, x.dtype)
    assert y.tolist() == x.tolist() == expected.tolist()
    shared = lm.from_dlpack(x)
    back = torch.from_dlpack(shared.T)
    assert (back.data_ptr(), back.stride(), back.dtype) == (x.data_ptr(), x.T.stride(), x.dtype)


@pytest.mark.parametrize("on_side_stream", [False, True])
def test_the_short_way_for_tensors_gives_what_arrays_give(torch, on_side_stream):
    with torch.cuda.stream(torch.cuda.Stream() if on_side_stream else None):
        whole = torch.randn(49, 99, device="cuda")
        for x in (whole[:48, :96].contiguous(), whole[1:, 3:], whole[:48, 1:97].half(), whole[:1, :96].expand(48, 96)):
            for function in (lm.fwht, lm.softmax, lm.argmax, lambda x: lm.linear(x, x, x[:, 0])):
                found, expected = function(x), function(lm.asarray(x))
                assert type(found) is torch.Tensor
                np.testing.assert_allclose(found.cpu().numpy(), expected.numpy(), rtol=2e-3, atol=1e-4)


def test_kinds_of_results(torch, cupy):
    x, w = torch.ones(2, 4, device="cuda"), np.ones((3, 4), np.float32)
    assert isinstance(lm.linear(x, lm.asarray(w)), lm.Array)
    assert isinstance(lm.linear(np.ones(4, np.float32), cupy.asarray(w)), cupy.ndarray)
    layer = lm.Linear.from_weights(torch.from_numpy(w).cuda())
    assert layer(x).is_cuda
    assert layer(x).tolist() == layer(cupy.asarray(x)).tolist() == [[4] * 3] * 2
    assert lm.fwht(x.int(), signs=-x[0].long()).dtype is torch.float64
    assert lm.fwht(x[:0]).shape == (0, 4)
    assert (lm.asarray(x, device="cpu") + 1).tolist() == (lm.asarray(x) + x).tolist()
    assert cupy.from_dlpack(lm.asarray(np.float32([1, 2, 3]))[::-1]).tolist() == [3, 2, 1]
    assert lm.fwht(cupy.arange(4.0)[::-1]).tolist() == [3, 1, 2, 0]
    with pytest.raises(lm.ArgumentError, match=r"linmat\.torch"):
        lm.fwht(x.clone().requires_grad_())
    with pytest.raises(lm.DTypeError, match="complex"):
        lm.fwht(x.to(torch.complex64))
    with pytest.raises(lm.DeviceError, match="two devices"):
        lm.fwht(x, device="cpu")


def test_two_tensors_over_one_memory_overlap(torch):
    x = torch.randint(-3, 4, (4097, 64), device="cuda").float()
    expected = x[:-1].cpu().numpy() @ sylvester(64)
    lm.fwht(x[:-1], norm="backward", out=x[1:])
    np.testing.assert_array_equal(x[1:].cpu().numpy(), expected)


@pytest.mark.parametrize("way", ["adopted", "same block", "other block", "dlpack"])
def test_producer_fwht_consumer_on_a_side_stream(torch, way):
    side, other = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        wrong = torch.zeros((), device="cuda")
        for i in range(1000):
            if i % 50 == 0:
                torch.cuda._sleep(20_000_000)
            x = torch.full((2048, 1024), float(i), device="cuda")
            if way == "adopted":
                y = lm.fwht(x)
            elif way == "dlpack":
                y = torch.from_dlpack(lm.fwht(lm.from_dlpack(x)))
            else:
                with lm.cuda_stream(side if way == "same block" else other):
                    y = lm.fwht(x)
            del x
            wrong += (y[:, 0] != 32 * i).sum() + y[:, 1:].abs().sum()
        assert wrong.item() == 0


def test_arrays_and_their_memory_move_between_streams(torch, cupy):
    x, eye = lm.zeros((512, 512)), lm.asarray(np.eye(512), "float32")
    for _ in range(40):
        stream = cupy.cuda.Stream(non_blocking=True)
        with lm.cuda_stream(stream), torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(2_000_000)
            x = (x + 1) @ eye
        del stream
    assert (x.numpy() == 40).all()
    with pytest.raises(lm.ArgumentError, match="stream"), lm.cuda_stream("side"):
        pass


def test_shared_memory_lives_as_long_as_either_side(torch):
    lm.synchronize()
    before = torch.cuda.memory_allocated()
    borrowed, lent = (
        lm.from_dlpack(torch.full((1 << 20,), 3.0, device="cuda")),
        torch.from_dlpack(lm.zeros(1 << 20) + 5),
    )
    gc.collect()
    torch.zeros(1 << 20, device="cuda"), lm.zeros(1 << 20), lm.zeros(1 << 20)
    assert (borrowed[-1].item(), lent[-1].item()) == (3, 5)
    del borrowed
    lm.synchronize()
    assert torch.cuda.memory_allocated() == before


def test_threads_share_a_card(cuda):
    layer = lm.Linear.from_weights(2 * np.eye(256, dtype=np.float32), np.ones(256, np.float32))
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda i: layer(np.full((1 + i % 40, 256), i, np.float32))[-1, -1], range(400)))
    assert results == list(range(1, 800, 2))


def test_out_of_memory_empties_the_pool_and_spares_live_arrays(cuda):
    live = lm.zeros(1000) + 7
    lm.empty(1 << 26)
    assert cuda.backend.pool.idle_bytes >= 1 << 28
    for elements in (1 << 42, 1 << 70):
        with pytest.raises(lm.OutOfMemoryError, match="cannot allocate"):
            lm.empty(elements)
    assert cuda.backend.pool.idle_bytes == 0
    assert (live + 1).tolist() == [8] * 1000


def test_sizes_are_checked_against_buffers(cuda):
    short = lm.Array(lm.zeros(4)._storage, lm.zeros((256, 256))._view)
    for use in (lambda: short @ short, lambda: short + 1, short.numpy):
        with pytest.raises(lm.DeviceError, match="of a buffer that has"):
            use()


def test_exit_with_work_queued_is_clean(torch):
    done = python(
        "import linmat as lm, torch\n"
        "x = lm.zeros((4096, 4096)); big = lm.empty(1 << 29)\n"
        "t = torch.from_dlpack(x @ x); y = lm.from_dlpack(t * 2) @ x"
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_each_task_has_its_own_stream(torch, cuda):
    async def task(stream):
        with lm.cuda_stream(stream):
            await asyncio.sleep(0)
            return cuda.backend.sharing.stream == stream.cuda_stream and (await (lm.zeros(4) + 1).numpy_async()).all()

    async def both():
        return await asyncio.gather(task(torch.cuda.Stream()), task(torch.cuda.Stream()))

    assert asyncio.run(both()) == [True, True]
    assert not cuda.backend.streams.chosen


def test_operands_from_two_current_streams(torch, cupy):
    for _ in range(32):
        w = cupy.eye(64, dtype="float32")
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.zeros(64, 64, device="cuda")
            torch.cuda._sleep(5_000_000)
            assert lm.linear(x.add_(3), w).eq(3).all()


def test_another_librarys_graph_is_refused(torch):
    x = torch.ones(8, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(lm.DeviceError, match=r"lm\.capture"):
        lm.fwht(x + 1)


def test_a_replay_is_ordered_on_any_stream(torch):
    layer = lm.Linear.from_weights(np.eye(512, dtype=np.float32), np.ones(512, np.float32))
    x = lm.zeros((512, 512))
    step = lm.capture(layer, x)
    for stream in [torch.cuda.Stream() for _ in range(4)] * 10:
        with lm.cuda_stream(stream), torch.cuda.stream(stream):
            torch.cuda._sleep(2_000_000)
            x = step(x)
    assert (x.numpy() == 40).all()
