import random

import numpy as np
import pytest
from helpers import arange, compute_offsets, sample_reshape, sample_shape, sample_view_op

from nnreshape import CopyRequiredError, InvalidShapeError, StridedLayout


def sample_layouts(seed):
    """Layouts, each with the NumPy view of an arange buffer that it describes."""
    rng = random.Random(seed)
    for _ in range(1500):
        array = arange(sample_shape(rng, (0, 1, 1, 2, 2, 3, 4, 6, 6)), np.int64)
        layout = StridedLayout.contiguous(array.shape)
        if rng.random() < 0.3:
            array = np.broadcast_to(array, (2, 3, *array.shape))
            layout = StridedLayout(array.shape, (0, 0, *layout.strides))
        for _ in range(rng.randint(0, 3)):
            step = sample_view_op(rng, array.shape)
            try:
                layout, array = step(layout), step(array)
            except CopyRequiredError:
                break
        yield rng, layout, array


def test_chains_of_ops_address_the_elements_that_numpy_does():
    for _, layout, array in sample_layouts(0):
        assert layout.shape == array.shape
        np.testing.assert_array_equal(compute_offsets(layout), array)


@pytest.mark.parametrize("order", "CF")
def test_reshape_copies_exactly_when_numpy_does(order):
    error_count = 0
    for rng, layout, array in sample_layouts(order):
        shape = sample_reshape(rng, array.shape)
        try:
            expected = np.reshape(array, shape, order=order, copy=False)
        except ValueError:
            error_count += 1
            with pytest.raises(CopyRequiredError):
                layout.reshape(shape, order)
        else:
            np.testing.assert_array_equal(compute_offsets(layout.reshape(shape, order)), expected)
    assert error_count > 100


def test_collapse_keeps_the_order_on_the_fewest_axes():
    for _, layout, array in sample_layouts(1):
        collapsed = layout.collapse()
        np.testing.assert_array_equal(np.ravel(compute_offsets(collapsed)), array.ravel())
        assert collapsed.collapse() == collapsed
    assert StridedLayout.contiguous((2, 1, 3, 4))[..., :2].collapse() == StridedLayout(
        (6, 2), (4, 1)
    )


def test_sizes_past_two_to_the_31_are_exact():
    layout = StridedLayout.contiguous((2**31 + 1, 2**31))[::-1, 1:]
    assert layout == StridedLayout((2**31 + 1, 2**31 - 1), (-(2**31), 1), 2**62 + 1)
    assert layout.reshape((3, -1, 2**31 - 1)).strides == (-(2**31) * 715827883, -(2**31), 1)


def test_layout_is_a_frozen_value():
    layout = StridedLayout([2, 3], np.array([1, 2]))
    assert {layout} == {StridedLayout.contiguous((2, 3), order="F")}
    with pytest.raises(AttributeError):
        layout.offset = 1
    with pytest.raises(InvalidShapeError, match="needs 2 strides"):
        StridedLayout((2, 3), (1,))
