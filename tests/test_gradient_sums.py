"""Sums of copies, in gradients and folds, accumulate in float32 and in a fixed order."""

import random
import re
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import arange, assert_same

import nnreshape as nr
from nnreshape import layers as nl

# Each layer, its input shape, and the largest number of copies of one element.
DUPLICATING = [
    (nl.Upsample(32), (1, 2, 2, 1), 1024),
    (nl.Upsample(32), (4, 4, 4, 3), 1024),
    (nl.Repeat("a -> (a 1024)"), (3,), 1024),
    (nl.Pad(((1023, 0),), mode="edge"), (2, 1), 1024),
    (nl.Pad(((1023, 0),), mode="edge"), (2000, 1), 1024),
    (nl.Pad((1023,), mode="wrap"), (2, 1), 1024),
    (nl.Pad((1023,), mode="symmetric"), (2, 1), 1024),
    (nl.Pad((1023,), mode="reflect"), (2, 1), 1024),
    (nl.Patchify((512,), stride=1), (1100, 1), 512),
    (nl.Chain(nl.Patchify((512,), stride=1), nl.Reduce("n k -> n", "sum")), (1100, 1), 512),
]


@pytest.mark.parametrize("context", [nullcontext, nr.portable])
@pytest.mark.parametrize(("layer", "shape", "expected"), DUPLICATING, ids=repr)
def test_bfloat16_gradient_counts_every_copy(layer, shape, expected, context):
    gradient = jax.grad(lambda x: layer(x).astype(jnp.float32).sum())
    with context():
        for function in (gradient, jax.jit(gradient)):
            assert function(jnp.ones(shape, jnp.bfloat16)).max() == expected


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nl.Patchify(3, stride=2), (2, 33, 33, 64)),
        (nl.Patchify(3, stride=1, dilation=2), (2, 9, 9, 2)),
        (nl.Unpatchify(3, 9, stride=2, overlap="sum"), (2, 16, 18)),
        (nl.Unpatchify(3, 9, stride=2, overlap="mean"), (2, 16, 18)),
        *(
            (nl.Pad(7, mode=mode), (2, 3, 3, 1))
            for mode in ("edge", "wrap", "reflect", "symmetric")
        ),
    ],
    ids=repr,
)
def test_no_scatter_is_lowered_for_a_gpu(layer, shape):
    gradient = jax.grad(lambda x: jnp.sin(layer(x)).sum())
    for function in (layer, gradient, jax.grad(lambda x: gradient(x).var())):
        traced = jax.jit(function).trace(jax.ShapeDtypeStruct(shape, "float32"))
        assert not re.search(
            "stablehlo.scatter", traced.lower(lowering_platforms=("cuda",)).as_text()
        )


@pytest.mark.parametrize("seed", range(25))
def test_portable_window_sums_equal_bincount(seed):
    rng = random.Random(seed)
    size, stride, dilation = ([rng.randint(1, limit) for _ in range(2)] for limit in (5, 4, 3))
    image = tuple((k - 1) * d + rng.randint(1, 9) for k, d in zip(size, dilation, strict=True))
    layer, x = nl.Patchify(size, stride=stride, dilation=dilation), arange((2, *image, 2))
    weights = arange(layer.output_shape(x.shape)) % 11

    def differentiate(x, weights):
        return *jax.jvp(layer, (x,), (x,)), *jax.vjp(layer, x)[1](weights)

    with nr.portable():
        indices, tangent, gradient = (jax.jit(differentiate) if seed else differentiate)(x, weights)
    assert_same(tangent, indices)
    expected = np.bincount(np.ravel(indices).astype(int), weights.ravel(), x.size)
    assert_same(gradient, expected.reshape(x.shape).astype(np.float32))
