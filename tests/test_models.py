"""Blocks of real models with no other library for shapes, against loops in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, declared_jit

import nnreshape as nr
from nnreshape import layers as nl


def draw_normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def attend(q, k, v):
    scores = np.exp(q @ k.T / q.shape[-1] ** 0.5)
    return scores / scores.sum(1, keepdims=True) @ v


def shifted_window_block(x):
    to_windows = nl.Chain(
        nl.PadToMultiple(4),
        nl.Roll(-2, (1, 2)),
        nl.Rearrange("b (h p) (w q) c -> (b h w) (p q) 1 c", p=4, q=4),
    )
    windows = to_windows(x)
    return x + to_windows.inverse(x.shape)(jax.nn.dot_product_attention(windows, windows, windows))


@pytest.mark.parametrize("jit", [jax.jit, declared_jit])
def test_shifted_windows_on_an_image_that_does_not_divide(jit):
    x = draw_normal(3, 7, 10, 4)
    y = np.roll(np.pad(x, [(0, 0), (0, 1), (0, 2), (0, 0)]), -2, (1, 2))
    for b, i, j in np.ndindex(3, 2, 3):
        window = y[b, 4 * i : 4 * i + 4, 4 * j : 4 * j + 4]
        window[...] = attend(*[window.reshape(16, 4)] * 3).reshape(4, 4, 4)
    assert_close(jit(shifted_window_block)(x), jnp.asarray(x + np.roll(y, 2, (1, 2))[:, :7, :10]))


class UNet(nnx.Module):
    def __init__(self, depth, rngs):
        self.down = nl.Chain(
            nl.PadToMultiple(2, mode="edge"), nl.Reduce("b (h 2) (w 2) c -> b h w c", "max")
        )
        self.inner = UNet(depth - 1, rngs) if depth > 1 else nnx.Linear(2, 2, rngs=rngs)
        self.up, self.mix = nl.Upsample(2), nnx.Linear(4, 2, rngs=rngs)

    def __call__(self, x):
        coarse = nl.CenterCrop(x.shape[1:3])(self.up(self.inner(self.down(x))))
        return self.mix(nr.pack([x, coarse], "b h w *")[0])


def apply_reference_unet(model, x):
    if isinstance(model, nnx.Linear):
        return model(x)
    _, height, width, _ = x.shape
    even = jnp.pad(x, [(0, 0), (0, height % 2), (0, width % 2), (0, 0)], "edge")
    coarse = apply_reference_unet(model.inner, nnx.max_pool(even, (2, 2), (2, 2)))
    return model.mix(jnp.concatenate([x, coarse.repeat(2, 1).repeat(2, 2)[:, :height, :width]], -1))


def test_unet_with_odd_sizes():
    model, x = UNet(3, nnx.Rngs(0)), draw_normal(3, 13, 21, 2)
    ours = declared_jit(nnx.value_and_grad(lambda model, x: (model(x) ** 2).mean()))
    theirs = nnx.jit(
        nnx.value_and_grad(lambda model, x: (apply_reference_unet(model, x) ** 2).mean())
    )
    assert_close(ours(model, x), theirs(model, x))


def grouped_query_attention(x, token, kernel):
    """Four heads of three for the queries, which share two for the keys and the values."""
    tokens, shapes = nr.pack([nr.repeat(token, "d -> b d", b=x.shape[0]), x], "b * d")
    q, k, v = nr.unpack(tokens @ kernel, [(4, 3), (2, 3), (2, 3)], "b t *")
    k, v = nr.repeat([k, v], "n b t g d -> n b (g 2) t d")
    weights = jax.nn.softmax(jnp.einsum("bthd,bhsd->bhts", q, k) / 3**0.5)
    return nr.unpack(nr.rearrange(weights @ v, "b h t d -> b t (h d)"), shapes, "b * d")


@pytest.mark.parametrize("jit", [lambda f: f, declared_jit(in_axes=(0, None, None))])
def test_grouped_query_attention_with_a_class_token(jit):
    x, token, kernel = draw_normal(3, 2, 3, 5), draw_normal(5), draw_normal(5, 24) / 3
    summary, image = jit(grouped_query_attention)(x, token, kernel)
    for b in range(3):
        heads = np.split(np.vstack([token, *x[b]]) @ kernel, 8, 1)
        y = np.hstack([attend(heads[h], heads[4 + h // 2], heads[6 + h // 2]) for h in range(4)])
        assert_close(
            (summary[b], image[b]), (jnp.asarray(y[0]), jnp.asarray(y[1:].reshape(2, 3, 12)))
        )
