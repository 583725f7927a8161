"""For JAX arrays, changing the import is the whole port from einops."""

import random

import einops
import jax.numpy as jnp
import pytest
from helpers import arange, assert_same

import nnreshape as nr
from nnreshape import layers as nl

X = jnp.asarray(arange((2, 3, 4)))
SIZES = {"batch": 2, "time": 3, "d_in": 4, "h1": 5, "k": 1}


@pytest.mark.parametrize(
    "call",
    [
        lambda m: m.rearrange(tensor=X, pattern="a b (c d) -> d a b c", d=2),
        lambda m: m.repeat(X, pattern="a b c -> a b c d", d=2),
        lambda m: m.reduce(X, "a b c -> a", reduction="mean"),
        lambda m: m.reduce(reduction="max", pattern="a b c -> c", tensor=X),
        lambda m: m.pack(tensors=[X, X[:, 0]], pattern="a * c")[0],
        lambda m: m.unpack(tensor=X, packed_shapes=[(), (2,)], pattern="a * c")[1],
        lambda m: m.unpack(X, packed_shapes=[(), (2,)], pattern="a * c")[0],
    ],
)
def test_keyword_arguments(call):
    assert_same(call(nr), call(einops))


def test_layers_take_keywords_and_axes_may_still_have_those_names():
    assert nl.Reduce(pattern="a b -> a", reduction="sum") == nl.Reduce("a b -> a", "sum")
    assert nl.Rearrange(pattern="a b -> b a") == nl.Rearrange("a b -> b a")
    assert nr.repeat(X, "... -> pattern ...", pattern=5).shape == (5, 2, 3, 4)
    assert nr.unpack(x=X, shapes=[(3,)], pattern="a * c")[0].shape == X.shape


def compare_calls(name, *args):
    """Returns whether einops accepts the call. If it does not, ours must raise a typed error."""
    try:
        expected = getattr(einops, name)(*args)
    except Exception:
        with pytest.raises(nr.ReshapeError):
            getattr(nr, name)(*args)
        return False
    actual = getattr(nr, name)(*args)
    assert actual == expected if name == "parse_shape" else assert_same(actual, expected) is None
    return True


def test_generated_einsums():
    rng, accepted_count = random.Random(0), 0
    for _ in range(80):
        inputs = [rng.choices([*SIZES], k=rng.randint(0, 3)) for _ in range(rng.randint(1, 3))]
        names = sorted({name for axes in inputs for name in axes})
        output = rng.sample(names, rng.randint(0, len(names)))
        shapes = [[SIZES[name] for name in axes] for axes in inputs]
        if rng.random() < 0.3:
            inputs[0], shapes[0], output = ["...", *inputs[0]], [2, 3, *shapes[0]], [*output, "..."]
        if rng.random() < 0.25:
            if rng.random() < 0.5:
                rng.choice([shapes[0], shapes[-1]]).append(2)
            else:
                output.append("k")
        pattern = f"{', '.join(map(' '.join, inputs))} -> {' '.join(output)}"
        arrays = [jnp.asarray(arange(shape) % 5) for shape in shapes]
        accepted_count += compare_calls("einsum", *arrays, pattern)
    assert 50 < accepted_count < 80


def test_generated_shape_patterns():
    rng, entries = (
        random.Random(0),
        ["a", "b", "long_name", "_", "_", "...", "2", "3", "4", "(a b)"],
    )
    patterns = [" ".join(rng.choices(entries, k=rng.randint(1, 4))) for _ in range(1000)]
    assert sum(compare_calls("parse_shape", X, pattern) for pattern in patterns) > 50


@pytest.mark.parametrize(
    ("pattern", "error", "message"),
    [
        ("i j, j k", nr.InvalidShapeError, "exactly one '->'"),
        ("i j -> i", nr.InvalidShapeError, "describe the 2 given"),
        ("... i ..., j k -> i", nr.InvalidShapeError, "only one '...'"),
        ("i j, j k -> i k", nr.SizeMismatchError, "'j' has the sizes 3 and 2"),
    ],
)
def test_einsum_errors_name_the_cause(pattern, error, message):
    with pytest.raises(error, match=message):
        nr.einsum(arange((2, 3)), arange((2, 3)), pattern)
