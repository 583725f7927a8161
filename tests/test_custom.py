"""Layers that users make: with Custom, or as presets."""

import math
import pickle
import pickletools
import random
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CASES, split_heads
from flax import nnx
from helpers import arange, assert_same, list_primitives, sample_shape, sample_view_op

import nnreshape as nr
from nnreshape import layers as nl


def test_function_of_views_is_a_whole_layer():
    layer, x = nl.Custom(split_heads, heads=4), arange((2, 5, 32))
    assert repr(layer) == "Custom(split_heads, heads=4)"
    assert layer.output_shape((None, None, 32)) == (None, 4, None, 8)
    assert_same(layer.inverse((None, None, 32))(layer(x)), x)
    assert list_primitives(nl.Chain(layer, nl.Rearrange("b h t d -> b t (h d)")), x) == []
    with pytest.raises(nr.IndivisibleError, match=r"^Custom\(split_heads, heads=4\) got an input"):
        layer(arange((2, 5, 30)))


def test_random_functions_are_inverted_exactly_when_they_are_lossless():
    rng, undone = random.Random(0), 0
    for _ in range(150):
        x = y = arange(sample_shape(rng, (1, 1, 2, 3, 4)))
        steps = []
        for _ in range(rng.randint(1, 3)):
            steps.append(sample_view_op(rng, y.shape))
            y = np.asarray(steps[-1](y))
        layer = nl.Chain(*map(nl.Custom, steps))
        moved = y.size != x.size or (y.ravel() != x.ravel()).any()
        assert moved <= ("elements move" in layer.explain(x.shape))
        if y.size == x.size:
            undone += 1
            assert_same(layer.inverse(x.shape)(y), x)
        else:
            with pytest.raises(nr.NotInvertibleError):
                layer.inverse(x.shape)
    assert 50 < undone < 140


def test_flip_is_explained_and_inverted_whatever_its_length():
    flip = nl.Custom(lambda x: x[:, ::-1])
    assert flip.explain((2, 3)).endswith("elements move in one op, (2, 3) sliced by [:, ::-1]")
    assert nl.Chain(flip, flip).explain((None, None)).endswith("no element moves")
    assert_same(flip.inverse((None, None))(arange((2, 3))), arange((2, 3))[:, ::-1])


def test_layer_that_loses_data_is_named():
    def drop_first(x):
        return x[:, 1:]

    with pytest.raises(nr.NotInvertibleError, match=r"^Custom\(drop_first\) got .*\(None, 6\)"):
        nl.Chain(nl.Flatten(), nl.Custom(drop_first), nl.Unsqueeze(0)).inverse((None, 2, 3))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x.reshape((x.shape[0] * x.shape[1], 4)), (None, 4)),
        (lambda x: x.reshape((x.shape[0], 2 * x.shape[1], -1)), (None, None, 2)),
        (lambda x: x.reshape((x.shape[0], x.shape[1] // 2, -1)), (None, None, None)),
        (lambda x: x[:, : x.shape[1] - 1, ::2], (None, None, 2)),
        (lambda x: x[-1, x.shape[1] // 2], (4,)),
        (lambda x: x.rearrange("b t (h d) -> (b h) t d", h=2, b=x.shape[0]), (None, None, 2)),
    ],
)
def test_unknown_sizes_take_part_in_arithmetic(function, expected):
    layer = nl.Custom(function)
    assert layer.output_shape((None, None, 4)) == expected
    actual = layer(arange((3, 6, 4))).shape
    assert all(e in (None, a) for e, a in zip(expected, actual, strict=True))


def test_branch_on_an_unknown_size_is_rejected():
    layer = nl.Custom(lambda x: x[:1] if x.shape[0] > 1 else x)
    with pytest.raises(nr.AmbiguousShapeError, match="Give that size"):
        layer.output_shape((None, 3))


def test_arguments_that_a_function_can_distinguish_are_different_layers():
    def slice_by_repr(x, value):
        return x[: len(repr(value))]

    values = [1, 1.0, True, 0.0, -0.0, float("nan"), (1,), (True,), "1", None]
    layers = [nl.Custom(slice_by_repr, value) for value in values]
    assert len(set(layers)) == len(values)
    for layer, value in zip(layers, values, strict=True):
        assert_same(jax.jit(layer)(arange((9,))), arange((9,))[: len(repr(value))])
    assert nl.Custom(slice_by_repr, [np.int8(1), math.inf - math.inf]) == nl.Custom(
        slice_by_repr, (1, math.nan)
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nl.Custom(nl.Flatten()), "must be a plain function"),
        (lambda: nl.Custom(split_heads, np.ones(2)), "keep arrays in a module"),
        (lambda: nl.Custom(split_heads, {"heads": 2}), "must be a number, a string"),
        (lambda: nl.Custom(lambda x: None)(1), "must give a view of its input, not None"),
        (lambda: nl.Custom(lambda x: nr.view(1))(1), "must give a view of its input"),
        (lambda: nl.Custom(lambda x: x.materialize())(1), "a view with no array"),
        (lambda: nl.Custom(lambda x: nl.Flatten(0)(x))(1), "Join layers with Chain"),
    ],
)
def test_what_is_no_function_of_views_is_rejected(call, message):
    with pytest.raises(nr.InvalidShapeError, match=message):
        call()


@pytest.mark.parametrize("name", ["__call__", "output_shape", "inverse", "explain", "__eq__"])
def test_subclass_that_plans_would_ignore_is_rejected(name):
    with pytest.raises(TypeError, match=f"Scaled overrides {name}.*Custom.*nnx.Module"):
        type("Scaled", (nl.Flatten,), {name: lambda self, x: x})
    with pytest.raises(TypeError, match="overrides"):
        type("Mixed", (type("Mixin", (), {name: lambda self, x: x}), nl.Flatten), {})


def test_subclass_of_layer_itself_points_to_custom():
    with pytest.raises(TypeError, match="Custom"):
        type("SplitHeads", (nl.Layer,), {})


class Images(nl.Reshape):
    def __init__(self, side, tag=None):
        super().__init__((-1, side, side))
        self.side, self._tag = side, tag


class Stem(nl.Chain):
    def __init__(self, side):
        super().__init__(Images(side), nl.Permute((0, 2, 1)))


def test_preset_is_a_whole_layer():
    x = arange((3, 4))
    for layer in (Stem(2), pickle.loads(pickle.dumps(Stem(2))), nnx.clone(Stem(2))):
        assert (type(layer), layer, layer.layers[0].side) == (Stem, Stem(2), 2)
        assert_same(jax.jit(layer)(x), x.reshape(3, 2, 2).mT)
        assert_same(layer.inverse((None, 4))(layer(x)), x)
    with pytest.raises(nr.IndivisibleError, match=r"^<Images: Reshape\(\(-1, 5, 5\)\)> got"):
        Stem(5)(x)


def test_what_a_preset_adds_is_part_of_its_value():
    scale = jax.jit(lambda layer, x: layer(x) * layer._tag, static_argnums=0)
    for tag in (2, 3):
        assert_same(scale(Images(2, tag), arange((4,))), arange((1, 2, 2)) * tag)
    assert pickle.loads(pickle.dumps(Images(2, 3))) == Images(2, 3) != Images(2, 3.0)
    with pytest.raises(AttributeError, match="is fixed"):
        Images(2).side = 3
    with pytest.raises(AttributeError, match="has no state"):
        Images(2, nnx.Linear(1, 1, rngs=nnx.Rngs(0)))


def test_replaced_child_takes_effect():
    old, new, x = nl.ChannelShuffle(2), nl.ChannelShuffle(3), arange((2, 6))

    def replaced(layer, by):
        jax.jit(layer)(x), layer(x)
        return jax.tree.map(lambda _: by, layer, is_leaf=lambda node: node is old)

    for build in (nl.Chain, lambda layer: layer.inverse((None, 6))):
        layer = replaced(build(old), new)
        assert layer == build(new)
        assert_same(layer(x), build(new)(x))
        assert_same(jax.jit(layer)(x), build(new)(x))
        with pytest.raises(nr.InvalidShapeError, match="is no shape layer"):
            replaced(build(old), jnp.tanh)(x)


@pytest.mark.parametrize("layer", [nl.Flatten(), nl.Chain(nl.Flatten()), Images(2)], ids=repr)
@pytest.mark.parametrize("form", [lambda state: state, nnx.to_pure_dict])
def test_layer_rejects_the_state_of_another_model(layer, form):
    rngs = nnx.Rngs(0)
    for first in (nnx.Linear(4, 4, rngs=rngs), nnx.MultiHeadAttention(1, 4, rngs=rngs)):
        with pytest.raises(AttributeError, match=r"has no state.*renumbers"):
            nnx.update(nnx.Sequential(layer), form(nnx.state(nnx.Sequential(first))))
    assert not nnx.state(layer)


def test_flax_can_capture_intermediates_around_a_layer():
    model, x = nnx.Sequential(nl.Chain(nl.Flatten())), arange((2, 3, 4))
    result, _ = nnx.capture(model, nnx.Intermediate)(x)
    assert_same(result, x.reshape(2, 12))


@pytest.mark.parametrize("case", CASES, ids=lambda case: repr(case.layer))
def test_pickle_holds_only_public_names(case):
    words = [
        word for _, word, _ in pickletools.genops(pickle.dumps(case.layer)) if type(word) is str
    ]
    assert {word for word in words if "." in word and " " not in word} == {"nnreshape.layers"}
    assert not [word for word in words if word.startswith("_")]


@pytest.mark.parametrize(("version", "layer_count"), [("0.1.0", 25), ("0.2.0", 48)])
def test_layers_pickled_by_earlier_releases_load(version, layer_count):
    stored = pickle.loads((Path(__file__).parent / f"data/layers-{version}.pickle").read_bytes())
    cases = {repr(case.layer): case for case in CASES}
    assert len(stored) == layer_count
    for text, layer in stored.items():
        x = arange((2, *cases[text].sample))
        assert layer == cases[text].layer
        assert_same(nnx.jit(lambda layer, x: layer(x))(layer, x), cases[text].reference(x))


@pytest.mark.parametrize(
    "size",
    [lambda n: 9 - n, lambda n: 12 // n, lambda n: 14 % n, lambda n: n * n, lambda n: -n + 7],
)
def test_arithmetic_on_an_unknown_size_waits_for_the_call(size):
    layer = nl.Custom(lambda x: x.pad((0, size(x.shape[0]))))
    assert layer.output_shape((None,)) == (None,)
    assert_same(layer(arange((4,))), np.pad(arange((4,)), (0, size(4))))
