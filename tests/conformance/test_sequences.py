"""Random sequences of allocate, view, write, compute, overlap, capture, drop and read, against a NumPy model.

Reads are rare, so work piles up in queues while its buffers are dropped and handed out again.
"""

import gc
from typing import NamedTuple

import numpy as np

import linmat as lm

from .cases import each_target, for_random_cases
from .checks import rounded, sylvester

pytestmark = each_target

SIDE = 4
IDS = [2, 0, 3, 3]
# Each takes two SIDE × SIDE operands: what the library does, then what NumPy does.
OPERATIONS = {
    "matmul": (lm.matmul, np.matmul),
    "fwht": (lambda a, b, **out: lm.fwht(a, norm="backward", **out), lambda a, b: a @ sylvester(SIDE)),
    "linear": (
        lambda a, b, **out: lm.linear(a, b, b[0], activation="relu", residual=a, **out),
        lambda a, b: np.maximum(a @ b.T + b[0], 0) + a,
    ),
    "take": (lambda a, b, **out: lm.take(a, IDS, **out), lambda a, b: a[IDS]),
}


class Twin(NamedTuple):
    array: lm.Array
    model: np.ndarray
    memory: np.ndarray
    """The model of the whole buffer."""

    def view(self, change):
        return Twin(change(self.array), change(self.model), self.memory)


class Machine:
    def __init__(self, case):
        self.case, self.pick, self.device = case, case.pick, case.device
        # Each dtype and each layout is another shader.
        self.dtype = "float32" if self.device.is_software else case.dtype()
        self.twins, self.replays, self.reads = [], [], []

    def keep(self, array, values):
        model = np.array(values, np.float64)
        self.twins.append(Twin(array, model, model))

    def window(self):
        """A SIDE × SIDE view of some array, at any place in it."""
        twin = self.pick(self.twins[::-1])
        row, col = (self.pick(range(0, n - SIDE + 1, 3 if self.device.is_software else 1)) for n in twin.model.shape)
        return twin.view(lambda x: x[row : row + SIDE, col : col + SIDE])

    def exact(self, values):
        """`values` as they would be stored, or None if sums of their products might no longer be exact."""
        return rounded(values, self.dtype) if np.abs(values).max() < 1000 else None

    def allocate(self):
        shape = self.pick(((SIDE, SIDE), (SIDE + 1, 2 * SIDE)))
        if self.pick((True, True, False)):
            values = self.case.rng.integers(-2, 3, shape)
            self.keep(lm.asarray(values, self.dtype, self.device), values)
        else:
            self.keep(lm.zeros(shape, self.dtype, self.device), np.zeros(shape))

    def view(self):
        changes = (lambda x: x.T, lambda x: x[::-1], lambda x: x[:, ::-2] if x.shape[1] >= 2 * SIDE else x[:, ::-1])
        self.twins.append(self.pick(self.twins).view(self.pick(changes)))

    def write(self):
        target, values = self.window(), self.case.rng.integers(-2, 3, (SIDE, SIDE))
        target.array[...] = target.model[...] = values
        values[...] = 99

    def copy(self):
        target, source = self.window(), self.window()
        target.array[...], target.model[...] = source.array, source.model.copy()

    def add_in_place(self):
        (array, model, _), other = self.window(), self.window()
        if (values := self.exact(model + other.model)) is not None:
            array += other.array
            model[...] = values

    def compute(self):
        (ours, theirs), a, b = self.pick(list(OPERATIONS.values())), self.window(), self.window()
        if (values := self.exact(theirs(a.model, b.model))) is None:
            return
        out = self.pick((None, self.window(), a, b))
        if out is None:
            self.keep(ours(a.array, b.array), values)
        else:
            ours(a.array, b.array, out=out.array)
            out.model[...] = values

    def capture(self):
        (ours, theirs), fixed = self.pick(list(OPERATIONS.values())), self.window()
        writes = self.pick((None, "argument", "fixed"))

        def function(x):
            y = ours(x, fixed.array)
            if writes:
                (x if writes == "argument" else fixed.array)[...] = y
            return -y

        self.replays.append((lm.capture(function, self.window().array), theirs, fixed, writes))

    def replay(self):
        if not self.replays:
            self.capture()
        (step, theirs, fixed, writes), x = self.pick(self.replays), self.window()
        if (values := self.exact(theirs(x.model, fixed.model))) is None:
            return
        try:
            self.keep(step(x.array), -values)
        except lm.ArgumentError:
            assert writes and x.memory is fixed.memory
            return
        if writes:
            (x if writes == "argument" else fixed).model[...] = values

    def drop(self):
        held = self.pick((self.twins, self.twins, self.replays))
        if held:
            del held[self.pick(range(len(held)))]

    def empty_cache(self):
        gc.collect(0)
        lm.empty_cache(self.device)

    def read(self):
        twin = self.pick(self.twins)
        self.reads.append((twin.array.numpy(), twin.model.copy()))

    def run(self, steps):
        moves = "compute allocate view write copy add_in_place compute compute capture replay replay drop drop read"
        for _ in range(steps):
            move = self.pick([*moves.split(), "empty_cache"]) if self.twins else "allocate"
            self.case.story.append(move)
            getattr(self, move)()
        # What was read earlier must not have changed since.
        for found, expected in (*self.reads, *((twin.array.numpy(), twin.model) for twin in self.twins)):
            np.testing.assert_array_equal(found, expected)


def test_any_sequence_matches_the_model(device):
    def check(case):
        Machine(case).run(40 if device.is_software else case.pick(range(2, 61)))

    for_random_cases(device, check, 45, software=1)
