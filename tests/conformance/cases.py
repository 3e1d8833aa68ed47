"""Random cases for the property tests: sizes, dtypes, and operands at any strides, drawn by Hypothesis.

Runs are seeded. LINMAT_TEST_EXAMPLES sets the examples of each test for a long run, and LINMAT_TEST_SEED the seed.
"""

import math
import os
import random
import sys
import tempfile
import zlib
from typing import Any, NamedTuple

import numpy as np
import pytest

import linmat as lm
from linmat.core.dtypes import as_dtype
from linmat.core.view import View

from .checks import GUARD, dtypes_of, rounded
from .targets import CPUS, SELECTED

hypothesis = pytest.importorskip("hypothesis", reason="the property tests need Hypothesis")
st = hypothesis.strategies

# Hypothesis would leave its folder among a visitor's notebooks.
if sys.platform == "emscripten":
    hypothesis.configuration.set_hypothesis_home_dir(tempfile.gettempdir())

# Each target compiles its own shaders, which a browser does slowly.
_LEFT_OUT = "webgpu-default-limits" if sys.platform == "emscripten" else "webgpu-apple-limits"
each_target = pytest.mark.parametrize("device", [name for name in SELECTED if name != _LEFT_OUT], indirect=True)

RAGGED = (3, 1, 2, 4, 5, 7, 8, 9, 13, 16, 17, 31, 33, 65, 129, 261, 0)
ALIGNED = (16, 1, 4, 8, 32, 64, 128, 256, 320, 512)


def for_random_cases(device, check, examples, software):
    """Calls `check` with that many `Case`s, or with `software` of them where each new shader takes a second."""
    if device.is_software:
        examples = software
    elif device.name in CPUS[1:] or sys.platform == "emscripten":
        examples //= 3
    salt = f"{check.__qualname__} {device} {os.environ.get('LINMAT_TEST_SEED', '')}"

    @hypothesis.seed(zlib.crc32(salt.encode()))
    @hypothesis.settings(
        max_examples=int(os.environ.get("LINMAT_TEST_EXAMPLES") or examples),
        deadline=None,
        database=None,
        derandomize=False,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.generate] + [hypothesis.Phase.shrink] * (not device.is_software),
    )
    @hypothesis.given(st.integers(0, 2**32), st.data())
    def run(seed, data):
        def draw(choices):
            return choices[data.draw(st.integers(0, len(choices) - 1))]

        # Hypothesis begins with the simplest cases, and a software adapter has time for no others.
        pick = random.Random(f"{salt} {seed}").choice if device.is_software else draw
        case = Case(device, pick, np.random.default_rng(seed))
        try:
            with np.errstate(all="ignore"):
                check(case)
        except Exception as error:
            error.add_note("\n".join(case.story))
            raise

    run()


class Operand(NamedTuple):
    given: Any
    values: np.ndarray
    dtype: str
    memory: Any
    """All of the buffer, as an Array or a NumPy array."""
    model: np.ndarray
    """What the buffer should hold. `values` is a view of it."""

    def assert_as_modelled(self):
        np.testing.assert_array_equal(np.asarray(self.memory), self.model, "memory outside the result changed")


class Case:
    def __init__(self, device, pick, rng):
        self.device, self.pick, self.rng = device, pick, rng
        self.story = []
        self.operands = []
        # The quickest kernels need all of their operands aligned and alike, which chance alone would seldom give.
        self.aligned = self.maybe()
        self._one_dtype = pick([*dtypes_of(device), None, None])
        self._non_finite = device.kind in ("cpu", "cuda") and pick((False, False, True))

    def maybe(self):
        return self.pick((False, True))

    def options(self, **choices):
        picked = {name: self.pick(values) for name, values in choices.items()}
        self.story.append(str(picked))
        return picked

    def size(self, most=512):
        return self.pick([n for n in (ALIGNED if self.aligned else RAGGED) if n <= most])

    def batch(self, most_axes=3):
        return tuple(self.pick((2, 1, 3, 2, 3, 2, 0)) for _ in range(self.pick([0, *range(most_axes + 1)])))

    def shrunk(self, shape):
        """A shape that broadcasts to `shape`."""
        return tuple(self.pick((n, n, 1)) for n in shape[self.pick([0, *range(len(shape) + 1)]) :])

    def dtype(self):
        return self._one_dtype or self.pick(dtypes_of(self.device))

    def _layout(self, shape, repeats):
        style = self.pick(("dense", "dense", "permuted", "padded") if self.aligned else ("dense", "permuted", "any"))
        left, strides, reach = list(range(len(shape))), [0] * len(shape), 1
        while left:
            axis = left.pop(-1 if style in ("dense", "padded") else self.pick(range(len(left))))
            step = self.pick((1, -1, 2, -3, 0 if repeats else 1)) if style == "any" else 1
            strides[axis] = step * reach
            gap = self.pick((0, 1)) if style == "any" else 8 * (style == "padded" and reach == 1)
            reach *= max(shape[axis] * abs(step), 1) + gap
        view = View(as_dtype("float64"), shape, tuple(strides))
        low, high = view.bounds()
        lead = self.pick((0, 8) if self.aligned else (0, 1, 2, 3))
        return view._replace(offset=lead - low), lead + high - low + 8

    def _place(self, name, shape, dtype, fill, around, repeats):
        view, length = self._layout(shape, repeats)
        model = np.full(length, around)
        values = view.over(model)
        values[...] = fill
        view = view._replace(dtype=as_dtype(dtype))
        if dtype != "bfloat16" and self.pick((False, False, True)):
            memory = model.astype(dtype)
            given = view.over(memory)
        else:
            memory = lm.asarray(model, dtype, self.device)
            # Slices give no zero strides, though DLPack does.
            given = lm.Array(memory._storage, view)
        self.story.append(f"{name}: {type(given).__name__} {view}")
        return Operand(given, values, dtype, memory, model)

    def operand(self, name, shape, values=None):
        """Small integers, with NaN around them. Where NumPy's behaviour is promised, some may not be finite."""
        shape = tuple(shape)
        if values is None:
            values = self.rng.integers(-3, 4, shape).astype(np.float64)
            if self._non_finite and values.size and self.maybe():
                values.flat[self.rng.integers(values.size, size=2)] = self.rng.choice([np.inf, -np.inf, np.nan], 2)
        self.operands.append(self._place(name, shape, self.dtype(), values, np.nan, repeats=True))
        return self.operands[-1]

    def optional(self, name, shape):
        """What to pass, and its values. Both are None if it is left out."""
        return self.operand(name, shape)[:2] if self.maybe() else (None, None)

    def promoted(self, voters=None):
        """The dtype that the operands give, by the documented rule."""
        resident = {x.dtype for x in voters or self.operands if isinstance(x.given, lm.Array)}
        dtypes = {x.dtype for x in voters or self.operands}
        if resident and "float64" not in resident:
            dtypes = {"float32" if dtype == "float64" else dtype for dtype in dtypes}
        return dtypes.pop() if len(dtypes) == 1 else "float64" if "float64" in dtypes else "float32"

    def result_of(self, function, shape, dtype=None):
        """Calls `function` with any `out` and `out_dtype`, checks what they promise, and returns the result."""
        dtype, asked = dtype or self.promoted(), None
        has_array = any(isinstance(x.given, lm.Array) for x in self.operands)
        if self.pick((False, False, True)):
            # NumPy may have no bfloat16 to answer in.
            dtype = asked = self.pick([name for name in dtypes_of(self.device) if name != "bfloat16"] + [dtype])
        self.story.append(f"out_dtype={asked}")
        if self.maybe():
            out = self._place("out", shape, dtype, np.nan, GUARD, repeats=False)
            result = function(out=out.given, out_dtype=asked)
            assert result is out.given
            out.values[...] = np.asarray(result)
            out.assert_as_modelled()
        else:
            result = function(out_dtype=asked)
            assert isinstance(result, lm.Array if has_array else np.ndarray if shape else np.generic)
        assert (result.shape, result.dtype) == (shape, dtype)
        for operand in self.operands:
            operand.assert_as_modelled()
        return result


def assert_close(result, expected, slack=0.0):
    """`expected` rounded to the result's dtype, give or take `slack`. NaN and infinity must agree."""
    values, dtype = np.asarray(result, np.float64), str(result.dtype)
    assert values.shape == np.shape(expected)
    slack = np.where(np.isfinite(expected) & np.isfinite(slack), slack, 0)
    low, high = rounded(expected - slack, dtype), rounded(expected + slack, dtype)
    wrong = ~np.where(np.isnan(expected), np.isnan(values), (low <= values) & (values <= high))
    assert not wrong.any(), (
        f"{wrong.sum()} of {math.prod(values.shape)} are off: {values[wrong][0]} at {np.argwhere(wrong)[0]} "
        f"should be {np.asarray(expected)[wrong][0]}"
    )
