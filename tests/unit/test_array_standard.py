"""Values, dtypes and shapes against array-api-strict, the reference for the Python array API standard."""

import array_api_strict as xp
import numpy as np
import pytest

import linmat as lm
from linmat.core.scalars import SCALARS

STANDARD = [row for row in SCALARS.values() if row.summary and row.arity < 3 and hasattr(xp, row.name)]
VALUES = [0.0, -0.0, 1, -1, 0.5, -2.5, 3, 7, 40, np.inf, -np.inf, np.nan]
DRAWN = {"float32": np.float32(VALUES), "int32": np.int32([0, 1, 2, 7, 31, 40]), "bool": np.array([False, True])}


def assert_agrees(ours, theirs):
    expected = np.from_dlpack(theirs)
    assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(ours.numpy(), expected, rtol=4 * 2.0**-23 if expected.dtype.kind == "f" else 0)


@pytest.mark.parametrize("row", STANDARD, ids=lambda row: row.name)
@np.errstate(all="ignore")
def test_scalar_functions(row):
    compared = 0
    for dtype, values in DRAWN.items():
        if "shift" in row.name and dtype == "float32":
            values = np.abs(values)  # The reference looks for negative counts before it looks at the dtype.
        given = np.meshgrid(*[values] * row.arity)
        try:
            theirs = getattr(xp, row.name)(*map(xp.asarray, given))
        except TypeError:  # The standard leaves this dtype open.
            continue
        assert_agrees(getattr(lm, row.name)(*(lm.asarray(x, dtype, "cpu") for x in given)), theirs)
        compared += 1
    assert compared


@pytest.mark.parametrize(
    "program",
    [
        lambda on, x: on.clip(x, min=2.0, max=4.5),
        lambda on, x: on.where(x > 2, x, 0.0),
        lambda on, x: on.concat([x, x], axis=None),
        lambda on, x: on.stack((x, x), axis=-1),
        lambda on, x: on.broadcast_to(x, shape=(2, 4, 3)),
        lambda on, x: on.expand_dims(x, axis=-2),
        lambda on, x: on.squeeze(x, axis=1),
        lambda on, x: on.permute_dims(x, axes=(2, 0, 1)),
        lambda on, x: on.flip(x, axis=(0, -1)),
        lambda on, x: on.reshape(x, shape=(3, -1), copy=True),
        lambda on, x: on.full_like(x, fill_value=2.5),
        lambda on, x: on.ones_like(x > 0),
        lambda on, x: on.zeros_like(x, dtype=(x > 0).dtype),
        lambda on, x: on.full(shape=(2,), fill_value=True),
        lambda on, x: on.ones(shape=2, dtype=x.dtype),
        lambda on, x: on.eye(2, 3, k=-1, dtype=x.dtype),
        lambda on, x: on.arange(1, stop=3, step=0.5, dtype=x.dtype),
    ],
)
def test_the_same_program_runs_on_both(program):
    x = np.arange(6, dtype=np.float32).reshape(2, 1, 3)
    assert_agrees(program(lm, lm.asarray(x, device="cpu")), program(xp, xp.asarray(x)))
