import random

import einops
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import arange, assert_same, declared_jit, sample_shape

import nnreshape as nr


def test_generated_packs_give_the_values_of_einops():
    rng = random.Random(0)
    for _ in range(40):
        before, after = sample_shape(rng, max_rank=2), sample_shape(rng, max_rank=2)
        pattern = " ".join([*"ab"[: len(before)], "*", *"yz"[: len(after)]])
        stars = [sample_shape(rng, (0, 1, 2, 3), 2) for _ in range(rng.randint(1, 4))]
        arrays = [arange((*before, *star, *after)) + 100 * n for n, star in enumerate(stars)]
        packed, shapes = nr.pack(arrays, pattern)
        assert shapes == stars
        assert_same(packed, einops.pack(arrays, pattern)[0])
        for part, array in zip(nr.unpack(packed, shapes, pattern), arrays, strict=True):
            assert_same(part, array)


def with_class_token(token, patches):
    tokens, shapes = nr.pack([nr.repeat(token, "d -> b d", b=patches.shape[0]), patches], "b * d")
    return tokens, *nr.unpack(2 * tokens, shapes, "b * d")


def export_function(function):
    token, patches = jax.export.symbolic_args_specs(
        (arange((4,)), arange((1, 1, 3, 4))), (None, "b, h, ...")
    )
    return jax.export.export(jax.jit(function))(token, patches).call


@pytest.mark.parametrize(
    "transform",
    [lambda f: f, jax.jit, lambda f: declared_jit(f, in_axes=(None, 0)), export_function],
)
def test_class_token_goes_in_front_and_comes_back(transform):
    token, patches = -arange((4,)), arange((5, 2, 3, 4))
    tokens, first, rest = transform(with_class_token)(token, patches)
    assert_same(tokens, np.concatenate([np.tile(token, (5, 1, 1)), patches.reshape(5, 6, 4)], 1))
    assert_same(first, np.tile(2 * token, (5, 1)))
    assert_same(rest, 2 * patches)


def test_numpy_constant_repeats_over_a_symbolic_size():
    def tiled(x):
        return nr.repeat(arange((2,)), "d -> n d", n=x.shape[0] - 1)

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b"), "float32")
    assert_same(
        jax.export.export(jax.jit(tiled))(spec).call(arange((4,))), np.tile(arange((2,)), (3, 1))
    )


def test_gradients_reach_each_part():
    def loss(*arrays):
        return sum(part.sum() for part in with_class_token(*arrays))

    token, patches = jax.grad(loss, (0, 1))(arange((4,)), arange((5, 2, 4)))
    assert_same(token, np.full(4, 15, np.float32))
    assert_same(patches, np.full((5, 2, 4), 3, np.float32))


def test_one_size_may_be_inferred():
    x = arange((2, 9))
    parts = nr.unpack(x, [[], [2, -1], 2], "b *")
    for part, expected in zip(parts, [x[:, 0], x[:, 1:7].reshape(2, 2, 3), x[:, 7:]], strict=True):
        assert_same(part, expected)


def test_numpy_input_is_copied_and_never_wrapped_around():
    a = np.zeros(2**18, np.float32)
    packed, _ = nr.pack([a, jnp.zeros(())], "*")
    a[...] = 1
    assert not packed.any()
    with pytest.raises(TypeError, match="x64"):
        nr.pack([np.array([2**40])], "*")


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda x: nr.pack([x], "b d"), nr.InvalidShapeError, r"exactly one \*"),
        (lambda x: nr.pack([x], "b * b"), nr.InvalidShapeError, "more than once"),
        (lambda x: nr.pack(x, "b *"), nr.InvalidShapeError, "must be a list"),
        (lambda x: nr.pack([x, x[0]], "b * d"), nr.AxisError, "array 1 has fewer"),
        (lambda x: nr.pack([x, x[:1]], "b * d"), nr.SizeMismatchError, "Use repeat"),
        (lambda x: nr.unpack(x, [2, 3], "b *"), nr.SizeMismatchError, "has size 6, not 5"),
        (lambda x: nr.unpack(x, [7, -1], "b *"), nr.SizeMismatchError, "take 7"),
        (lambda x: nr.unpack(x, [1, (2, -1)], "b *"), nr.IndivisibleError, "the rest"),
        (lambda x: nr.unpack(x, [-1, -1], "b *"), nr.MultipleInferredError, "only one"),
        (lambda x: nr.unpack(x, [6], "b * d"), nr.AxisError, "describes 3 axes"),
    ],
)
def test_errors_are_typed(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call(arange((2, 6)))
    assert "pack" in caught.value.request
