"""The devices under test.

LINMAT_TEST_DEVICES selects some of them. LINMAT_REQUIRE_DEVICES names those whose absence is a failure, not a skip.
"cpu" brings with it the other kernels that this processor can run, as "cpu-sse2", "cpu-numpy" and so on.
"""

import os
import sys
from contextlib import contextmanager
from functools import cache

import pytest

import linmat as lm
from linmat.backends import webgpu
from linmat.backends.cpu import adapter as cpu_adapter
from linmat.backends.webgpu.driver import Limits
from linmat.engine import device as registry
from linmat.engine import plan_cache

RESTRICTED = {"webgpu-apple-limits": Limits(workgroup_bytes=32 << 10), "webgpu-default-limits": Limits()}
NAMES = ("cpu", "webgpu", *RESTRICTED, "cuda")
if sys.platform == "emscripten":
    NAMES = ("cpu", "webgpu", "webgpu-default-limits")
CPUS = ("cpu", *(f"cpu-{name}" for name in cpu_adapter.choices()[:-1]))


def listed(variable, default):
    names = [name.strip() for name in os.environ.get(variable, "").split(",") if name.strip()]
    if unknown := set(names) - set(NAMES):
        raise pytest.UsageError(f"{variable} names {sorted(unknown)}; the choice is {NAMES}")
    return [each for name in names or default for each in (CPUS if name == "cpu" else [name])]


SELECTED = listed("LINMAT_TEST_DEVICES", NAMES)
REQUIRED = listed("LINMAT_REQUIRE_DEVICES", ())


@cache
def _find(name):
    if name in CPUS[1:]:
        registry._by_name[name] = lm.Device(cpu_adapter.with_kernels(name.removeprefix("cpu-")), name)
    if name not in RESTRICTED:
        return registry.resolve(name)
    registry.resolve("webgpu")
    # Registered by name, so that pickles find it again.
    registry._by_name[name] = lm.Device(webgpu.restricted(0, RESTRICTED[name]), name)
    return registry._by_name[name]


def open_target(name):
    try:
        device = _find(name)
        if not device.backend.can_block():
            raise lm.DeviceError("the suite needs blocking reads, and this browser has no JSPI")
    except lm.DeviceError as error:
        absent = name not in REQUIRED and not isinstance(error, lm.DeviceLostError)
        (pytest.skip if absent else pytest.fail)(f"{name}: {error}")
    return device


@contextmanager
def retargeted(device, forced=None, splits=None, table=None, **limits):
    """Makes a GPU use one variant, or WebGPU use another table, or cut its work as if its limits were lower."""
    backend = device.backend
    usual = backend.target
    changes = {"splits": splits, "tuning": table, "limits": limits and usual.limits._replace(**limits)}
    backend.target = usual._replace(forced=forced, **{name: value for name, value in changes.items() if value})
    plan_cache.clear()
    try:
        yield
    finally:
        backend.target = usual
        plan_cache.clear()
