"""Every row of the table of scalar functions, against its NumPy form in float64. A new row is tested unasked."""

import numpy as np
import pytest

import linmat as lm
from linmat.core.scalars import SCALARS
from linmat.engine.call import call
from linmat.plan.elementwise import Expression

from .checks import ROUNDOFF, assert_exact, dtypes_of, guarded, integers, placed, rounded

PUBLIC = [row for row in SCALARS.values() if row.summary]
EDGES = [0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, -2.5, 2, 3, -3, 1e-20, -1e-20, 88, -80, 1e30, -1e30, np.inf, -np.inf, np.nan]
WHOLE_EDGES = [0, 1, -1, 2, -2, 3, 7, -7, 31, 32, 33, 65536, 2**31 - 1, -(2**31)]
# A GPU may flush what is below 2⁻¹²⁶ to zero, in a factor of the result too.
TINY = 2.0**-119


def each(rows):
    return pytest.mark.parametrize("row", rows, ids=lambda row: row.name)


def arguments(row, edges, draw):
    """Every combination of the edges, then random values. Masks are booleans."""
    grids = np.meshgrid(*[edges] * (row.arity - row.masks)) if row.arity > row.masks else []
    data = [np.concatenate([grid.ravel(), draw()]) for grid in grids]
    length = len(data[0]) if data else 8
    return [*(np.arange(length) >> bit & 1 == 1 for bit in range(row.masks)), *data]


def assert_close(result, expected, ulps):
    dtype, values = str(result.dtype), np.asarray(result)
    if dtype in ("int32", "bool"):
        return np.testing.assert_array_equal(values, expected)
    wide = 2 * ROUNDOFF["float64" if dtype == "float64" else "float32"]
    half = ROUNDOFF[dtype] if dtype.endswith("16") else 0
    finite = np.isfinite(rounded(expected, dtype if dtype != "bfloat16" else "float32"))
    np.testing.assert_array_equal(values[~finite], (expected * np.inf)[~finite])
    floor = 2.0**-25 if dtype == "float16" else TINY
    np.testing.assert_allclose(values[finite].astype(np.float64), expected[finite], rtol=ulps * wide + half, atol=floor)


@each([row for row in PUBLIC if row.wgsl])
@np.errstate(all="ignore")
def test_floats(device, rng, row):
    # Half types only differ in their loads and stores, so one of them is enough here.
    for dtype in [name for name in dtypes_of(device) if name != "bfloat16"]:
        given = arguments(row, EDGES, lambda: rng.standard_normal(1001) * 10.0 ** rng.uniform(-3, 1, 1001))
        given = [x if x.dtype == bool else rounded(x, dtype) for x in given]
        result = getattr(lm, row.name)(*(lm.asarray(x, "bool" if x.dtype == bool else dtype, device) for x in given))
        assert result.dtype == (row.result or (dtype if row.arity > row.masks else "bool"))
        assert_close(result, row.numpy(*given), row.ulps)


@each([row for row in PUBLIC if row.arity > row.masks])
@np.errstate(all="ignore")
def test_integers(device, rng, row):
    edges = WHOLE_EDGES if row.integers else WHOLE_EDGES[:8]
    given = arguments(row, edges, lambda: rng.integers(-9, 10, 201))
    given = [x if x.dtype == bool else x.astype(np.int32) for x in given]
    result = getattr(lm, row.name)(*(lm.asarray(x, x.dtype, device) for x in given))
    assert result.dtype == (row.result or ("int32" if row.integers else "float32"))
    expected = row.numpy(*(x if row.integers or x.dtype == bool else x.astype(np.float64) for x in given))
    assert_close(result, expected, row.ulps)


def test_an_unknown_name_is_an_error(device):
    x = lm.zeros(4, device=device)
    with pytest.raises(lm.ArgumentError, match="no scalar function 'tan_squared'"):
        call(Expression("any", 1, (("tan_squared", (0,)),)), [x])


@pytest.mark.parametrize("count", [3, 9, 40])
def test_a_formula_takes_any_number_of_operands(device, rng, count):
    """More than a WebGPU shader binds, and than a CUDA kernel's parameters hold."""
    given = [integers(rng, *[(5, 7), (7,), (5, 1)][i % 3]) for i in range(count)]
    steps = [("subtract", (0, 1)), *(("subtract", (i, count + i - 2)) for i in range(2, count))]
    expected = given[0] - given[1]
    for x in given[2:]:
        expected = x - expected
    arrays = [lm.asarray(x, device=device) for x in given]
    op = Expression("chain", count, tuple(steps))
    with guarded((5, 7), "float32", device, gap=1) as out:
        assert_exact(call(op, arrays, out), expected)
    assert_exact(call(op, arrays, arrays[0]), expected)


def test_an_augmented_assignment_is_one_kernel_with_no_second_buffer(device, monkeypatch):
    x = lm.asarray(np.arange(64), "float32", device)
    y = x.copy()
    monkeypatch.setattr(device.backend, "allocate", None)
    x *= x
    x -= y
    monkeypatch.undo()
    assert_exact(x, np.arange(64) * (np.arange(64) - 1))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("lead", [0, 1])
def test_long_arrays_with_an_odd_end(device, rng, dtype, lead):
    """The GPUs give the aligned bulk of these to other kernels than the rest."""
    x = integers(rng, (1 << 20) + 4099)
    a, gain = placed(x, dtype, device, lead=lead), lm.asarray([2], dtype, device)
    with guarded(x.shape, dtype, device, lead=8) as out:
        assert_exact(lm.multiply(a, gain, out=out), 2 * x)
    np.testing.assert_array_equal(a < 1, x < 1)
