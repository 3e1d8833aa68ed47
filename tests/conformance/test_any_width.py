"""The transform at widths that are no power of two."""

import numpy as np
import pytest

import linmat as lm
from linmat.plan import bases

from .checks import assert_exact, assert_within, dtypes_of, guarded, integers, normal, placed, sylvester, transform


def reference(x, base=None):
    """kron(base, Sylvester) @ x, without the whole matrix."""
    base = lm.hadamard(bases.base_order(x.shape[-1]), "float64") if base is None else base
    return (base @ transform(x.reshape(*x.shape[:-1], len(base), -1))).reshape(x.shape)


@pytest.mark.parametrize("n", [12, 20, 28, 80, 192])
def test_identity_gives_the_matrix(device, n):
    matrix, order = lm.hadamard(n), bases.base_order(n)
    assert_exact(matrix @ matrix.T, n * np.eye(n))
    assert_exact(matrix, np.kron(lm.hadamard(order), sylvester(n // order)))
    assert_exact(lm.fwht(np.eye(n, dtype=np.float32), norm="backward", device=device), matrix.T)


@pytest.mark.parametrize("n", [576, 768, 3584, 5120, 10944, 11008, 14336, 18944, 29568])
def test_real_widths_forward_and_back(device, rng, n):
    x, signs = integers(rng, 3, n), rng.choice([-1, 1], n)
    with guarded(x.shape, "float32", device, lead=8) as out:
        lm.fwht(x, norm="backward", signs=signs, out=out)
        assert_exact(out, reference(x * signs))
        lm.ifwht(out, norm="forward", signs=signs, out=out)
        assert_exact(out, n * x)


def test_the_default_factor_keeps_lengths_and_is_undone(device, rng):
    for x in (np.eye(80, dtype=np.float32)[0], normal(rng, 768).astype(np.float32)):
        y = lm.fwht(x, device=device)
        np.testing.assert_allclose(np.linalg.norm(y), np.linalg.norm(x), rtol=1e-6)
        assert_within(lm.ifwht(y, device=device), x.astype(np.float64), 1, 24)


def test_every_dtype_rounds_once(device, rng):
    for dtype in dtypes_of(device):
        x = normal(rng, 37, 768, dtype=dtype)
        with guarded(x.shape, dtype, device, lead=8) as out:
            lm.fwht(placed(x, dtype, device), out=out)
            assert_within(out, reference(x) / np.sqrt(768), 1, 24)


def test_blocks_along_a_strided_axis(device, rng):
    x = integers(rng, 96, 5)
    y = lm.fwht(x, 0, block=48, norm="backward", device=device)
    assert_exact(y, np.kron(np.eye(2), lm.hadamard(48)) @ x)


@pytest.mark.parametrize("order", [2, 12])
def test_the_callers_own_base(device, rng, order):
    base = rng.permutation(lm.hadamard(order, "float64")) * rng.choice([-1, 1], order)
    x = integers(rng, 3, order * 64)
    y = lm.fwht(x, base=base, norm="backward", device=device)
    assert_exact(y, reference(x, base))
    assert_exact(lm.ifwht(y, base=base.tolist(), norm="forward", device=device), x * order * 64)


def test_refusals(device):
    x = np.ones(24, np.float32)
    for error, says, options in [
        (lm.ArgumentError, "not orthogonal", {"base": np.ones((12, 12))}),
        (lm.ArgumentError, r"\+1 or -1", {"base": lm.hadamard(12) / 2}),
        (lm.ShapeError, "square", {"base": np.ones((2, 3))}),
        (lm.ShapeError, "order, 20", {"base": lm.hadamard(20)}),
        (lm.ShapeError, "powers of two", {"order": "sequency"}),
    ]:
        with pytest.raises(error, match=says):
            lm.fwht(x, device=device, **options)
    with pytest.raises(lm.ShapeError, match="block=128"):
        lm.fwht(np.ones(13696, np.float32), device=device)


@pytest.mark.parametrize(("shape", "axis"), [((96, 68), 0), ((2, 176, 12), 1), ((2, 12 << 13), 1)], ids=str)
def test_a_base_along_another_axis_and_on_long_rows(device, rng, shape, axis):
    x, signs = integers(rng, *shape), rng.choice([-1, 1], shape[axis])
    expected = np.moveaxis(reference(np.moveaxis(x, axis, -1) * signs), -1, axis)
    with guarded(shape, "float32", device, gap=4) as out:
        assert_exact(
            lm.fwht(placed(x, "float16", device), axis, signs=signs, scale=1, out=out, out_dtype="float32"), expected
        )
        assert_exact(lm.ifwht(out, axis, signs=signs, norm="forward", out=out), x * shape[axis])


@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, 576, 24), "float16"), ((1, 1536, 44), "float32"), ((3, 20, 68), "float32")], ids=str
)
def test_a_base_and_its_runs_take_one_pass_across_columns(device, rng, shape, dtype):
    x = integers(rng, *shape) // 2
    with guarded(shape, dtype, device, lead=8, gap=4) as out:
        lm.fwht(placed(x, dtype, device), 1, norm="backward", out=out)
        assert_exact(out, reference(x.swapaxes(1, 2)).swapaxes(1, 2))
