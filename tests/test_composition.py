"""Chains, inverses with unknown sizes, and batch axes."""

import random
from contextlib import suppress

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import arange, assert_same, list_primitives, sample_axes, sample_reshape, sample_shape

from nnreshape import (
    AmbiguousShapeError,
    AxisError,
    CopyRequiredError,
    NotInvertibleError,
    SizeMismatchError,
)
from nnreshape import layers as nl


def test_random_chains_and_their_inverses_agree_with_numpy():
    rng = random.Random(0)
    for _ in range(60):
        x = y = arange(sample_shape(rng))
        layers = []
        for _ in range(rng.randint(0, 3)):
            shape, order = sample_reshape(rng, y.shape), rng.choice("CCF")
            axes = sample_axes(rng, len(shape))
            layers += nl.Reshape(shape, order=order), nl.Permute(axes)
            y = y.reshape(shape, order=order).transpose(axes)
        chain = nl.Chain(*layers)
        assert_same(chain(x), y)
        assert_same(chain.inverse(x.shape)(y), x)
        assert list_primitives(nl.Chain(chain, chain.inverse(x.shape)), x) == []


def test_chain_is_one_dispatch_and_one_copy(compilations):
    chain = nl.Chain(nl.Permute((0, 2, 3, 1)), nl.PixelUnshuffle(2, mode="CRD"), nl.Patchify(2))
    chain(jax.device_put(arange((2, 3, 8, 12))))
    assert len(compilations) == 1
    assert "one copy" in chain.explain((None, 3, 8, 12))


@pytest.mark.parametrize(
    "pair",
    [
        (nl.Patchify(2), nl.Unpatchify(2, (4, 6))),
        (nl.PixelShuffle(2, mode="DCR"), nl.PixelUnshuffle(2, mode="DCR")),
        (nl.ChannelShuffle(3), nl.ChannelShuffle(4)),
    ],
)
def test_named_inverses_cancel(pair):
    assert list_primitives(nl.Chain(*pair), jnp.zeros((2, 4, 6, 12))) == []


def test_explain_gives_the_collapsed_copy():
    assert (
        nl.Patchify(16)
        .explain((16, 224, 224, 3))
        .endswith("one copy, (224, 16, 14, 48) transposed by (0, 2, 1, 3)")
    )


@pytest.mark.parametrize(
    ("layer", "general", "shapes"),
    [
        (nl.PixelShuffle(2, mode="CRD"), (None,) * 4, [(1, 2, 3, 4), (0, 1, 5, 8)]),
        (nl.PixelUnshuffle(2, mode="DCR"), (None, None, None, 3), [(1, 2, 4, 3), (2, 6, 2, 3)]),
        (nl.Patchify(2), (None, None, 4, 3), [(1, 2, 4, 3), (2, 6, 4, 3)]),
        (nl.Unpatchify(2, 4), (None, None, None), [(2, 4, 8), (0, 4, 4)]),
        (nl.Reshape((-1, 4)), (None, 6), [(2, 6), (4, 6), (0, 6)]),
        (nl.Reshape((4, 6)), (None, 3), [(8, 3)]),
        (nl.Flatten(0, 1), (None, 5, None), [(2, 5, 3), (1, 5, 0)]),
        (nl.Squeeze((1, 2)), (None, None, None), [(4, 1, 1), (0, 1, 1)]),
        (nl.Permute((2, 0, 1)), (None, None, None), [(2, 3, 4), (1, 2, 1)]),
    ],
)
def test_inverse_holds_whatever_the_unknown_sizes_are(layer, general, shapes):
    inverse = layer.inverse(general)
    again = inverse.inverse(layer.output_shape(general))
    for x in map(arange, shapes):
        assert_same(inverse(layer(x)), x)
        assert_same(again(x), layer(x))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nl.Patchify(2), (1, None, None, 3)),
        (nl.Flatten(0), (None, 0)),
        (nl.Reshape(6), (None, None)),
    ],
)
def test_inverse_that_is_ambiguous_is_rejected(layer, shape):
    with pytest.raises(AmbiguousShapeError):
        layer.inverse(shape)


def test_inverse_checks_its_input():
    inverse = nl.Permute((0, 2, 1)).inverse((None, 2, 3))
    with pytest.raises(SizeMismatchError, match=r"gives \(None, 3, 2\)"):
        inverse(jnp.zeros((5, 2, 3)))
    with pytest.raises(AxisError):
        inverse(jnp.zeros((3, 2)))


def test_check_on_an_unknown_size_waits_for_the_call():
    assert nl.Patchify(2).output_shape((None, None, 4, 3)) == (None, None, 12)
    layer = nl.Reshape(-1, order="F", copy=False)
    assert layer.output_shape((None, 3)) == (None,)
    with pytest.raises(CopyRequiredError):
        nl.Chain(layer)(jnp.zeros((2, 3)))


@pytest.mark.parametrize(
    "layer",
    [
        nl.Flatten(-3),
        nl.Patchify(2),
        nl.PixelShuffle(2, mode="CRD"),
        nl.PixelUnshuffle(2, mode="CRD", channels_first=True),
        nl.ChannelShuffle(2),
    ],
)
def test_image_layers_take_any_number_of_batch_axes(layer):
    x = arange((2, 3, 4, 6, 8))
    assert_same(layer(x), np.array([[layer(image) for image in row] for row in x]))


def sample_layer(rng, x):
    """A layer for `(H, W, C)`, and what NumPy makes of `x` with it."""
    pairs = [(rng.randint(0, 2), rng.randint(0, 2)) for _ in range(2)]
    mode, axis, axes = (
        rng.choice(["constant", "reflect", "wrap"]),
        rng.randrange(3),
        sample_axes(rng, 3),
    )
    index = tuple(
        slice(rng.choice([None, n // 2]), None, rng.choice([1, 1, 2, -1])) for n in x.shape
    )
    kept = tuple(rng.randint(max(1, n - 2), n) for n in x.shape[:2])
    top, left = ((n - k) // 2 for n, k in zip(x.shape, kept, strict=False))
    return rng.choice(
        [
            (nl.Pad(pairs, mode=mode), np.pad(x, [*pairs, (0, 0)], mode)),
            (nl.CenterCrop(kept), x[top : top + kept[0], left : left + kept[1]]),
            (nl.Custom(lambda v: v[index]), x[index]),
            (nl.Roll(pairs[0][0], axis), np.roll(x, pairs[0][0], axis)),
            (nl.Permute(axes), x.transpose(axes)),
            (nl.Repeat("h w c -> 2 (h w) c"), np.stack([x.reshape(-1, x.shape[2])] * 2)),
            (nl.Upsample((1, 2)), x.repeat(2, 1)),
        ]
    )


def test_random_chains_of_every_kind_of_op_agree_with_numpy():
    rng, inverted = random.Random(1), 0
    for _ in range(120):
        x = y = arange([rng.randint(1, 4) for _ in range(3)]) + 1
        layers = []
        for _ in range(rng.randint(2, 4)):
            layer, y = sample_layer(rng, y)
            layers.append(layer)
        chain = nl.Chain(*layers)
        assert_same(chain(x), y)
        with suppress(NotInvertibleError):
            assert_same(chain.inverse(x.shape)(y), x)
            inverted += 1
    assert inverted > 30
