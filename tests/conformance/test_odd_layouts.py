"""The WGSL products on operands that run backwards or stand still, in the variants that GPUs get."""

import numpy as np
import pytest

import linmat as lm
from linmat.backends.webgpu.variants import Matrices, Matvec, Tile

from .checks import assert_exact, integers, product
from .matrix_stand_in import matrices_on
from .targets import retargeted

VARIANTS = [Tile(32, 32, 16, 4, 4, unroll=False), Matvec(8, 16), Matrices(32, 32, 32, 16, 16)]


def backwards(values, device):
    return lm.asarray(values[::-1, ::-1, ::-1], "float16", device)[::-1, ::-1, ::-1]


def repeated(values, axis):
    """Host data, which reaches the GPU with its stride of zero."""
    return np.broadcast_to(values.take([0], axis).astype(np.float16), values.shape)


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: variant.name)
@pytest.mark.parametrize("still", [None, "depths", "lines", "batch"])
def test_negative_and_zero_strides(shader_gpu, rng, variant, still):
    for k, splits in ((1, None), (131, 3)):
        a, b = integers(rng, 2, 3, k), integers(rng, 2, k, 35)
        left, right = backwards(a, shader_gpu), backwards(b, shader_gpu)
        if still == "batch":
            a = left = repeated(a, 0)
        elif still:
            axes = (2, 1) if still == "depths" else (1, 2)
            a, b = left, right = repeated(a, axes[0]), repeated(b, axes[1])
        with matrices_on(shader_gpu), retargeted(shader_gpu, variant, splits):
            assert_exact(lm.matmul(left, right, out_dtype="float32", device=shader_gpu), product(a, b))
