"""Four classifiers that take flat rows of 784 pixels, in batches of any size."""

from functools import partial

import jax
from flax import nnx

from nnreshape.layers import Flatten, Patchify, Rearrange, Reshape

IMAGES = Reshape((-1, 28, 28, 1))


def linear(rngs: nnx.Rngs) -> nnx.Sequential:
    return nnx.Sequential(IMAGES, Flatten(), nnx.Linear(784, 10, rngs=rngs))


def mlp(rngs: nnx.Rngs) -> nnx.Sequential:
    hidden, head = nnx.Linear(784, 256, rngs=rngs), nnx.Linear(256, 10, rngs=rngs)
    return nnx.Sequential(IMAGES, Flatten(), hidden, nnx.relu, head)


def conv(rngs: nnx.Rngs) -> nnx.Sequential:
    pool = partial(nnx.max_pool, window_shape=(2, 2), strides=(2, 2))
    _, features = Flatten().output_shape((None, 4, 4, 32))
    return nnx.Sequential(
        IMAGES,
        nnx.Conv(1, 16, (5, 5), padding="VALID", rngs=rngs),
        pool,
        nnx.relu,
        nnx.Conv(16, 32, (5, 5), padding="VALID", rngs=rngs),
        pool,
        nnx.relu,
        Flatten(),
        nnx.Linear(features, 128, rngs=rngs),
        nnx.relu,
        nnx.Linear(128, 10, rngs=rngs),
    )


class Block(nnx.Module):
    """Attention and an MLP, each after a norm and with a residual connection."""

    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        norm, dense = partial(nnx.LayerNorm, width, rngs=rngs), partial(nnx.Linear, rngs=rngs)
        split_heads = Rearrange("b t (qkv h d) -> qkv b t h d", qkv=3, h=4)
        self.project = nnx.Sequential(norm(), dense(width, 3 * width), split_heads)
        self.merge = nnx.Sequential(Flatten(-2), dense(width, width))
        self.mlp = nnx.Sequential(
            norm(), dense(width, 2 * width), nnx.gelu, dense(2 * width, width)
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        attended: jax.Array = self.merge(nnx.dot_product_attention(*self.project(x)))
        mixed: jax.Array = self.mlp(x + attended)
        return x + attended + mixed


def vit(rngs: nnx.Rngs, width: int = 64) -> nnx.Sequential:
    patchify = Patchify(7)
    _, patches, pixels = patchify.output_shape((None, 28, 28, 1))
    return nnx.Sequential(
        IMAGES,
        patchify,
        nnx.Linear(pixels, width, rngs=rngs),
        Positions(patches, width, rngs),
        Block(width, rngs),
        Block(width, rngs),
        nnx.LayerNorm(width, rngs=rngs),
        lambda tokens: tokens.mean(axis=1),
        nnx.Linear(width, 10, rngs=rngs),
    )


class Positions(nnx.Module):
    def __init__(self, patches: int, width: int, rngs: nnx.Rngs) -> None:
        self.embedding = nnx.Param(0.2 * rngs.normal((1, patches, width)))

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.embedding[...]


MODELS = {"linear": linear, "mlp": mlp, "conv": conv, "vit": vit}
