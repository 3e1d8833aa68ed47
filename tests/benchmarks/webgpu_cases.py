"""Times a case through linmat's public API on WebGPU, natively or in Pyodide."""

import math
import statistics
from contextlib import contextmanager
from functools import lru_cache, partial

import numpy as np

import linmat as lm
from linmat.backends.webgpu.driver import MATRICES
from linmat.engine import plan_cache

from . import cases
from .timing import copies_for, seconds_within


def open_device():
    return lm.empty(1, device="webgpu").device


def describe():
    device = open_device()
    return {
        "version": lm.__version__,
        "adapter": device.description,
        "software": device.is_software,
        "features": sorted(device.backend.target.features),
    }


@contextmanager
def without_matrices(backend):
    usual = backend.target
    backend.target = usual._replace(features=usual.features - {MATRICES})
    plan_cache.clear()
    try:
        yield
    finally:
        backend.target = usual
        plan_cache.clear()


@lru_cache(maxsize=2)
def _uploaded(size, dtype, start, device, backend):
    """Neighbouring cases share their large operand. `backend` is in the key because a lost device gets a new one."""
    return lm.asarray(cases.flat(size, dtype, start), device=device)


def _measure(case, device, budget):
    function, wait = getattr(lm, case.function), partial(lm.synchronize, device)
    *first, last = (
        _uploaded(math.prod(shape), case.dtype, start, device, device.backend).reshape(shape)
        for shape, start in cases.layout(case)
    )
    copies = min(copies_for(last.nbytes), 8) if case.kind in ("matvec", "fwht") else 1
    arguments = [(*first, last), *((*first, last.copy()) for _ in range(copies - 1))]

    def call(i):
        return function(*arguments[i % copies])

    outcome = {"seconds": seconds_within(budget, call, wait)}
    with lm.profile() as profile:
        for i in range(5):
            call(i)
    times = [each.device_ns for each in profile.calls]
    each = len(times) // 5
    outcome["way"] = "+".join(dict.fromkeys(each.kernel for each in profile.calls))
    if all(times):
        outcome["device_seconds"] = statistics.median(sum(times[i : i + each]) for i in range(0, 5 * each, each)) / 1e9
    if case.kind == "transfer":
        call = partial(lambda operands, _: function(*operands, device=device), cases.operands(case))
        outcome |= {"kernel_seconds": outcome["seconds"], "seconds": seconds_within(3 * budget, call, lambda: None)}
    rows = case.sampled_rows
    sample = call(1).reshape(-1, case.n)[rows.start :: rows.step]
    return outcome | {"sample": np.asarray(sample).astype(np.float32).ravel()}


def measure(case, budget):
    device = open_device()
    # An earlier case's result must not lie in the buffer that this one's is given.
    lm.empty_cache(device)
    if case.subgroup_matrices is False:
        with without_matrices(device.backend):
            return _measure(case, device, budget)
    return _measure(case, device, budget)
