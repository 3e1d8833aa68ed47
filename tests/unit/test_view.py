"""View's arithmetic against NumPy's, on random layouts."""

import math

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

from linmat.core.dtypes import float32
from linmat.core.view import View, broadcast_shapes, in_memory_order

seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)


@st.composite
def layouts(draw):
    """Memory, a view of it, and NumPy's equal view."""
    shape = draw(array_shapes(min_dims=1, max_dims=4, max_side=6))
    memory = np.arange(math.prod(shape), dtype=np.float32)
    key = draw(basic_indices(shape, allow_newaxis=True))
    expected = np.asarray(memory.reshape(shape)[key])
    order = draw(st.permutations(range(expected.ndim)))
    return memory, View.dense(float32, shape).subscript(key).permute(order), expected.transpose(order)


@seeded
@given(layouts())
def test_indexing_and_bounds(layout):
    memory, view, expected = layout
    assert view.shape == expected.shape
    if expected.size:
        np.testing.assert_array_equal(view.over(memory), expected)
        assert view.bounds() == (expected.min(), expected.max() + 1)
        assert view.is_dense == expected.flags.c_contiguous
        merged = in_memory_order([view])[0].over(memory)
        assert sorted(merged.ravel()) == sorted(expected.ravel())


@seeded
@given(layouts(), st.data())
def test_reshape_copies_only_when_numpy_does(layout, data):
    memory, view, expected = layout
    if expected.size < 2:
        return
    first = data.draw(st.sampled_from([n for n in range(1, expected.size + 1) if expected.size % n == 0]))
    shape = (first, 1, expected.size // first)
    reshaped = view.reshape(shape)
    assert (reshaped is not None) == np.shares_memory(expected.reshape(shape), memory)
    if reshaped:
        np.testing.assert_array_equal(reshaped.over(memory), expected.reshape(shape))


@seeded
@given(st.lists(array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=2), min_size=1, max_size=3))
def test_broadcast_shapes(shapes):
    try:
        expected = np.broadcast_shapes(*shapes)
    except ValueError:
        expected = None
    assert broadcast_shapes(*shapes) == expected
