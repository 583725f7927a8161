"""Pads, crops, rolls and upsampling."""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import arange, assert_same, list_primitives, sample_shape
from onnx import helper
from onnx.reference import ReferenceEvaluator

import nnreshape as nr
from nnreshape import layers as nl

MODES = ["constant", "edge", "reflect", "symmetric", "wrap"]


@pytest.mark.parametrize("mode", MODES)
def test_pads_of_any_width_agree_with_numpy_and_are_inverted(mode):
    rng = random.Random(mode)
    for _ in range(15):
        x = arange((rng.randint(1, 4), rng.randint(1, 4), 2))
        widths = [(rng.choice([0, 1, 2, 9]), rng.choice([0, 1, 3, 7])) for _ in range(2)]
        layer = nl.Pad(widths, mode=mode)
        assert_same(layer(x), np.pad(x, [*widths, (0, 0)], mode))
        assert list_primitives(nl.Chain(layer, layer.inverse((None, None, 2))), x) == []


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pads_agree_with_onnx(mode):
    x, pads = arange((1, 2, 3, 4)), np.array([0, 0, 1, 2, 0, 0, 2, 0])
    operator = ReferenceEvaluator(helper.make_node("Pad", ["x", "pads"], ["y"], mode=mode))
    layer = nl.Pad(((1, 2), (2, 0)), mode=mode, channels_first=True)
    assert_same(layer(x), operator.run(None, {"x": x, "pads": pads})[0])


@pytest.mark.parametrize("mode", MODES)
def test_wide_pad_is_a_small_program(mode):
    assert len(jax.jit(nl.Pad((10**5,), mode=mode)).lower(arange((2, 1))).as_text()) < 8000


@pytest.mark.parametrize(
    "width", [1, (2,), (1, 2), ((1, 2),), ((1,), (2,)), np.array([[0, 1], [2, 3]])]
)
@pytest.mark.parametrize("values", [0, 7, (7, 8), ((5, 6), (7, 8))])
def test_view_takes_the_argument_forms_of_numpy(width, values):
    x = arange((2, 3))
    padded = nr.view(x).pad(width, constant_values=values)
    assert_same(padded.materialize(), np.pad(x, width, constant_values=values))


def test_pad_values_that_compare_equal_are_distinguished():
    x = jnp.ones((1, 1))
    assert [np.signbit(nl.Pad((1,), value=v)(x)[0, 0]) for v in (0.0, -0.0)] == [False, True]
    assert nl.Pad(1, value=math.nan) == nl.Pad(1, value=np.float32("nan"))
    assert nl.Pad((1,), value=2**24 + 1)(x.astype(int))[0, 0] == 2**24 + 1


@pytest.mark.parametrize(
    ("value", "dtype"), [(0.5, int), (-math.inf, int), (256, "uint8"), (1e6, "float16")]
)
def test_pad_value_is_never_altered_silently(value, dtype):
    with pytest.raises(nr.InvalidShapeError, match=r"Pad\(.*cannot hold"):
        nl.Pad(1, value=value)(jnp.zeros((2, 2, 1), dtype))


def test_rolls_agree_with_numpy_and_merge():
    rng = random.Random(0)
    for _ in range(30):
        x = arange((3, *sample_shape(rng, (0, 1, 2, 3, 5), 2)))
        axes = [rng.randrange(-x.ndim, x.ndim) for _ in range(rng.randint(1, 3))]
        shifts = rng.choice([rng.randint(-9, 9), [rng.randint(-9, 9) for _ in axes]])
        assert_same(nl.Roll(shifts, axes)(x), np.roll(x, shifts, axes))
        assert_same(nr.view(x).roll(4).materialize(), np.roll(x, 4))
    assert list_primitives(
        nl.Chain(nl.Roll(2, 0), nl.Flatten(), nl.Roll(1, 0)), arange((3, 2, 2))
    ) == ["reshape"]


def test_shifted_window_chain_gives_an_odd_image_back():
    chain = nl.Chain(nl.PadToMultiple(7), nl.Roll((-3, -3), (1, 2)), nl.Patchify(7))
    x = arange((2, 30, 45, 3))
    rolled = np.roll(np.pad(x, [(0, 0), (0, 5), (0, 4), (0, 0)]), (-3, -3), (1, 2))
    assert_same(chain(x), nl.Patchify(7)(rolled))
    assert_same(chain.inverse((None, 30, 45, 3))(chain(x)), x)


def test_skip_connection_matches_an_upsampled_map():
    skip, up = arange((2, 13, 13, 3)), nl.Upsample(2)(arange((2, 6, 6, 3)))
    assert_same(nl.CenterCrop(up.shape[1:3])(skip), skip[:, :12, :12])


def test_crop_of_only_padding_loses_no_data():
    x = arange((2, 4, 5, 3))
    chain = nl.Chain(
        nl.Pad(3, mode="reflect"), nl.Permute((0, 3, 1, 2)), nl.Crop(2, channels_first=True)
    )
    assert "sliced" not in chain.explain(x.shape)
    assert_same(chain.inverse(x.shape)(chain(x)), x)
    with pytest.raises(nr.NotInvertibleError, match=r"^Crop\(2\).*keeps only"):
        nl.Chain(nl.Pad(1), nl.Crop(2), nl.Flatten()).inverse(x.shape)


def test_inverse_counts_the_input_and_not_its_repeats():
    chain, x = nl.Chain(nl.Reshape((4, 6)), nl.Upsample((2,))), arange((8, 3))
    assert_same(chain.inverse((None, 3))(chain(x)), x)


@pytest.mark.parametrize(
    ("layer", "kind", "message"),
    [
        (lambda: nl.Crop(2), nr.SizeMismatchError, "the height is 4.*Crop less"),
        (
            lambda: nl.CenterCrop((4, 6)),
            nr.SizeMismatchError,
            "the width is 5, but the crop takes 6",
        ),
        (lambda: nl.Pad(-1), nr.InvalidShapeError, "at least 0"),
        (lambda: nl.Pad(((1, 2, 3),)), nr.InvalidShapeError, "1 to 2 entries"),
        (lambda: nl.Pad(1, mode="edge", value=1), nr.InvalidShapeError, "no effect"),
        (lambda: nl.Pad(1, mode="replicate"), nr.InvalidShapeError, "'edge'"),
        (lambda: nl.Pad((1, 1, 1)), nr.AxisError, "would fit one spatial axis"),
        (lambda: nl.Roll((1, 2), (0, 1, 2)), nr.InvalidShapeError, "do not pair up"),
        (lambda: nl.Flip(3), nr.AxisError, "out of range"),
    ],
)
def test_errors_are_typed(layer, kind, message):
    with pytest.raises(kind, match=message):
        layer()(arange((4, 5, 3)))


def test_empty_axis_takes_only_a_constant():
    assert_same(nl.Pad((1,), value=7)(arange((0, 1))), np.float32([[7], [7]]))
    with pytest.raises(nr.SizeMismatchError, match="with a constant"):
        nl.Pad((1,), mode="edge")(arange((0, 1)))
