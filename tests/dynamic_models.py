"""Models as their users write them, with no adaptation to `batch_jit`.

Each function of `MODELS` takes a random generator and returns a `Model`. Its `sample` draws the
inputs of one call at a random shape.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from helpers import IS_SWEEP
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular

from nnreshape import layers as nl

WIDTH, VOCABULARY = 8, 11
MODELS = {}
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


class Model(NamedTuple):
    step: Callable[..., Any]  # (state, *inputs) -> the loss, its gradient and any other results
    state: Any
    sample: Callable[[], tuple[Any, ...]]
    jit: Callable[..., Any] = jax.jit
    loss: Callable[..., Any] | None = None  # where `step` does not simply wrap it


class Sampler:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def draw_size(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def draw_floats(self, *shape):
        return self.rng.normal(size=shape).astype(np.float32)

    def draw_indices(self, *shape, count=VOCABULARY):
        return self.rng.integers(0, count, shape, np.int32)

    def draw_weights(self, **shapes):
        return {name: jnp.asarray(0.3 * self.draw_floats(*shape)) for name, shape in shapes.items()}

    def draw_images(self, low=9, high=40, multiple=1):
        sizes = (multiple * self.draw_size(low, high) for _ in range(2))
        return self.draw_floats(self.draw_size(2, 6), *sizes, 2)


def register_model(function):
    MODELS[function.__name__.removeprefix("make_")] = function
    return function


def make_nnx_model(loss, module, sample):
    return Model(nnx.value_and_grad(loss), module, sample, nnx.jit, loss)


class LanguageModel(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.positions = nnx.Param(rngs.normal((64, WIDTH)))
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens) + self.positions[: tokens.shape[-1]]
        x += self.dropout(self.attention(self.norm(x), mask=nnx.make_causal_mask(tokens)))
        return self.embed.attend(x)


@register_model
def make_position_table(rng):
    def loss(model, tokens):
        return cross_entropy(model(tokens[:, :-1]), tokens[:, 1:]).mean()

    def sample():
        return (rng.draw_indices(rng.draw_size(2, 12), rng.draw_size(4, 65)),)

    return make_nnx_model(loss, LanguageModel(nnx.Rngs(0)), sample)


def rotate(x):
    length, half = x.shape[-3], x.shape[-1] // 2
    angles = jnp.arange(length)[:, None, None] * 100.0 ** (-jnp.arange(half) / half)
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


@register_model
def make_rotary_sliding_window(rng):
    def loss(params, tokens, labels):
        x = params["embed"][tokens[:, :-1]]
        batch, length, _ = x.shape
        q, k, v = jnp.split((x @ params["qkv"]).reshape(batch, length, 2, -1), 3, -1)
        ones = jnp.ones((length, length), bool)
        mask = jnp.tril(ones) & ~jnp.tril(ones, -5)
        x += jax.nn.dot_product_attention(rotate(q), rotate(k), v, mask=mask).reshape(x.shape)
        logits = x @ params["embed"].T
        return cross_entropy(logits.reshape(-1, VOCABULARY), labels.reshape(-1)).mean()

    def sample():
        batch, length = rng.draw_size(2, 12), rng.draw_size(3, 60)
        return rng.draw_indices(batch, length + 1), rng.draw_indices(batch, length)

    params = rng.draw_weights(embed=(VOCABULARY, WIDTH), qkv=(WIDTH, 3 * WIDTH))
    return Model(jax.value_and_grad(loss), params, sample)


class Translator(nn.Module):
    @nn.compact
    def __call__(self, source, target):
        embed = nn.Embed(VOCABULARY, WIDTH)
        memory = nn.MultiHeadDotProductAttention(2)(embed(source))
        x = nn.MultiHeadDotProductAttention(2)(embed(target), mask=nn.make_causal_mask(target))
        mask = nn.make_attention_mask(target >= 0, source > 0)
        return embed.attend(x + nn.MultiHeadDotProductAttention(2)(x, memory, mask=mask))


@register_model
def make_encoder_decoder(rng):
    def loss(params, batch):
        logits = Translator().apply(params, batch["source"], batch["target"][:, :-1])
        return cross_entropy(logits, batch["target"][:, 1:]).mean()

    def sample():
        size = rng.draw_size(2, 8)
        return ({k: rng.draw_indices(size, rng.draw_size(4, 40)) for k in ("source", "target")},)

    params = jax.jit(Translator().init)(jax.random.key(0), **sample()[0])
    return Model(jax.value_and_grad(loss), params, sample)


@register_model
def make_mixture_of_experts(rng):
    def loss(params, x):
        tokens = x.reshape(-1, WIDTH)
        gates, experts = lax.top_k(jax.nn.softmax(tokens @ params["router"]), 2)
        order = jnp.argsort(experts.ravel())
        counts = jnp.bincount(experts.ravel(), length=4)
        y = lax.ragged_dot(jnp.repeat(tokens, 2, 0)[order], params["experts"], counts)
        y = jnp.tanh(y)[jnp.argsort(order)].reshape(-1, 2, WIDTH)
        return jnp.mean((jnp.einsum("nk,nkd->nd", gates, y).reshape(x.shape) - x) ** 2)

    def sample():
        return (rng.draw_floats(rng.draw_size(2, 8), rng.draw_size(2, 40), WIDTH),)

    params = rng.draw_weights(router=(WIDTH, 4), experts=(4, WIDTH, WIDTH))
    return Model(jax.value_and_grad(loss, (0, 1)), params, sample)


class ResNet(nnx.Module):
    def __init__(self, rngs):
        self.stem = nnx.Conv(2, 4, (5, 5), 2, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.conv = nnx.Conv(4, WIDTH, (3, 3), 2, rngs=rngs)
        self.shortcut = nnx.Conv(4, WIDTH, (1, 1), 2, rngs=rngs)
        self.head = nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)

    def __call__(self, x):
        x = nnx.max_pool(nnx.gelu(self.norm(self.stem(x))), (3, 3), (2, 2), "SAME")
        x = nnx.avg_pool(nnx.gelu(self.conv(x) + self.shortcut(x)), (2, 2), (1, 1), "SAME")
        return self.head(x.mean((-3, -2)))


@register_model
def make_resnet(rng):
    def sample():
        return (images := rng.draw_images(17, 64)), rng.draw_indices(len(images))

    def loss(model, images, labels):
        return cross_entropy(model(images), labels).mean()

    return make_nnx_model(loss, ResNet(nnx.Rngs(0)), sample)


class UNet(nnx.Module):
    def __init__(self, upsample, rngs):
        self.upsample = upsample
        self.down = nnx.List(nnx.Conv(2, 2, (3, 3), 2, rngs=rngs) for _ in range(2))
        self.up = nnx.List(nnx.ConvTranspose(2, 2, (2, 2), (2, 2), rngs=rngs) for _ in range(2))
        self.merge = nnx.List(nnx.Conv(4, 2, (3, 3), rngs=rngs) for _ in range(2))

    def __call__(self, x):
        skips = []
        for down in self.down:
            skips.append(x)
            x = jnp.tanh(down(x))
        for up, merge, skip in zip(self.up, self.merge, reversed(skips), strict=True):
            x = jnp.tanh(merge(jnp.concatenate([self.upsample(up, x, skip), skip], -1)))
        return x


def make_unet(upsample, sample):
    def loss(model, images):
        return jnp.mean((model(images) - images) ** 2)

    return make_nnx_model(loss, UNet(upsample, nnx.Rngs(0)), lambda: (sample(),))


@register_model
def make_unet_with_crop(rng):
    def upsample(up, x, skip):
        return up(x)[..., : skip.shape[-3], : skip.shape[-2], :]

    return make_unet(upsample, rng.draw_images)


@register_model
def make_unet_with_resize(rng):
    def upsample(_, x, skip):
        return sum(jax.image.resize(x, skip.shape, method) for method in ("bilinear", "nearest"))

    return make_unet(upsample, rng.draw_images)


@register_model
def make_unet_with_pad_or_crop(rng):
    return make_unet(lambda up, x, skip: nl.PadOrCrop(skip.shape[-3:-1])(up(x)), rng.draw_images)


@register_model
def make_unet_on_multiples_of_4(rng):
    return make_unet(lambda up, x, _: up(x), lambda: rng.draw_images(2, 12, multiple=4))


@register_model
def make_shifted_windows(rng):
    def loss(params, images):
        _, height, width, _ = images.shape
        x = jnp.pad(images @ params["embed"], ((0, 0), (0, -height % 4), (0, -width % 4), (0, 0)))
        batch, rows, columns = x.shape[0], math.ceil(height / 4), math.ceil(width / 4)
        x = jnp.roll(x, (-2, -2), (1, 2)).reshape(batch, rows, 4, columns, 4, WIDTH)
        x = x.swapaxes(2, 3).reshape(-1, 16, WIDTH)
        x = jax.nn.softmax(x @ params["query"] @ x.mT) @ x
        x = x.reshape(batch, rows, columns, 4, 4, WIDTH).swapaxes(2, 3)
        x = jnp.roll(x.reshape(batch, 4 * rows, 4 * columns, WIDTH), (2, 2), (1, 2))
        return jnp.mean(jnp.sin(x[:, :height, :width, :2]) * images)

    params = rng.draw_weights(embed=(2, WIDTH), query=(WIDTH, WIDTH))
    return Model(jax.value_and_grad(loss), params, lambda: (rng.draw_images(),))


@register_model
def make_causal_convolutions(rng):
    @hk.without_apply_rng
    @hk.transform
    def network(x):
        for rate in (1, 4):
            x = jnp.tanh(hk.Conv1D(4, 3, rate=rate, padding=hk.pad.causal)(x))
        x = hk.Conv1D(4, 5, stride=3, padding="VALID")(hk.Conv1D(4, 4, stride=2)(x))
        return jnp.mean(hk.Conv1DTranspose(2, 3, stride=2)(x) ** 2)

    def sample():
        return (rng.draw_floats(rng.draw_size(2, 8), rng.draw_size(20, 200), 2),)

    params = jax.jit(network.init)(jax.random.key(0), *sample())
    return Model(jax.value_and_grad(network.apply), params, sample)


@register_model
def make_bidirectional_rnn_with_ctc(rng):
    def loss(model, frames, labels):
        logits = model(frames)
        paddings = jnp.zeros(logits.shape[:2]), jnp.zeros(labels.shape)
        return optax.ctc_loss(logits, paddings[0], labels, paddings[1]).mean() / labels.shape[1]

    def sample():
        size = rng.draw_size(2, 8)
        labels = 1 + rng.draw_indices(size, rng.draw_size(3, 9), count=VOCABULARY - 1)
        return rng.draw_floats(size, rng.draw_size(20, 60), 2), labels

    rngs = nnx.Rngs(0)
    rnns = (nnx.RNN(cell(2, 4, rngs=rngs), rngs=rngs) for cell in (nnx.LSTMCell, nnx.GRUCell))
    layers = nnx.Bidirectional(*rnns, rngs=rngs), nnx.Linear(8, VOCABULARY, rngs=rngs)
    return make_nnx_model(loss, nnx.Sequential(*layers), sample)


@register_model
def make_spectrogram(rng):
    def loss(params, clip):
        clip = clip * params["gain"]
        _, _, spectrum = jax.scipy.signal.stft(clip, nperseg=32, noverlap=24)
        starts = jnp.arange(0, clip.shape[-1] - 31, 10)
        frames = clip[starts[:, None] + jnp.arange(32)] * jnp.hanning(32)
        power = jnp.concatenate([spectrum.T, jnp.fft.rfft(frames)])
        return jnp.log1p((power.real**2 + power.imag**2) @ params["filters"] ** 2).mean()

    params = rng.draw_weights(gain=(), filters=(17, 4))
    return Model(
        jax.value_and_grad(loss), params, lambda: (rng.draw_floats(rng.draw_size(100, 4000)),)
    )


class GraphNetwork(eqx.Module):
    message: eqx.nn.MLP

    def __call__(self, nodes, senders, receivers):
        count = nodes.shape[0]
        messages = jax.vmap(self.message)(jnp.concatenate([nodes[senders], nodes[receivers]], 1))
        scores = messages[:, 0] - jax.ops.segment_max(messages[:, 0], receivers, count)[receivers]
        degrees = jnp.zeros(count).at[receivers].add(1)
        total = jax.ops.segment_sum(jnp.exp(scores)[:, None] * messages, receivers, count)
        return nodes + total / jnp.maximum(degrees, 1)[:, None]


@register_model
def make_graph_network(rng):
    def sample():
        node_count, edge_count = rng.draw_size(3, 60), rng.draw_size(2, 200)
        return rng.draw_floats(node_count, 4), *rng.draw_indices(2, edge_count, count=node_count)

    step = eqx.filter_value_and_grad(lambda model, *graph: jnp.mean(model(*graph) ** 2))
    model = GraphNetwork(eqx.nn.MLP(8, 4, WIDTH, 1, jnp.tanh, key=jax.random.key(0)))
    return Model(step, model, sample, eqx.filter_jit)


@register_model
def make_growing_gaussian_process(rng):
    def loss(params, x, y):
        n = x.shape[0]
        kernel = jnp.exp(params["scale"] - jnp.sum(((x[:, None] - x) * params["rates"]) ** 2, -1))
        factor = jnp.linalg.cholesky(kernel + 0.5 * jnp.eye(n))
        variance = jnp.sum(solve_triangular(factor, kernel[:, 0], lower=True) ** 2)
        fit = y @ cho_solve((factor, True), y) + n * math.log(2 * math.pi)
        return (fit / 2 + jnp.log(jnp.diag(factor)).sum()) / n, variance

    def sample():
        sizes.append(sizes[-1] + rng.draw_size(1, 4))
        return rng.draw_floats(sizes[-1], 2), rng.draw_floats(sizes[-1])

    sizes, params = [1], rng.draw_weights(scale=(), rates=(2,))
    return Model(jax.value_and_grad(loss, has_aux=True), params, sample)


def make_accumulation(rng, shape):
    def step(weights, x):
        def accumulate(totals, rows):
            results = jax.value_and_grad(lambda w: jnp.mean(jnp.tanh(rows @ w) ** 2))(weights)
            return jax.tree.map(jnp.add, totals, results), None

        microbatches = x.reshape(*shape, WIDTH)
        totals, _ = lax.scan(accumulate, (0.0, jnp.zeros_like(weights)), microbatches)
        return jax.tree.map(lambda total: total / microbatches.shape[0], totals)

    weights = rng.draw_weights(w=(WIDTH, 3))["w"]
    return Model(step, weights, lambda: (rng.draw_floats(4 * rng.draw_size(1, 40), WIDTH),))


@register_model
def make_4_microbatches(rng):
    return make_accumulation(rng, (4, -1))


@register_model
def make_microbatches_of_4(rng):
    return make_accumulation(rng, (-1, 4))


@register_model
def make_prompt_in_a_cache(rng):
    def prefill(params, prompt, start):
        batch, length = prompt.shape
        x, cache = params["embed"][prompt], jnp.zeros((batch, 64, WIDTH))
        keys = lax.dynamic_update_slice(cache, x @ params["key"], (0, start, 0))
        values = cache.at[:, :length].set(x)
        is_visible = jnp.arange(64) <= start + jnp.arange(length)[:, None]
        x = jax.nn.softmax(x @ keys.mT, where=is_visible) @ values
        return jnp.mean(x[:, -1] ** 2), (keys, values)

    def sample():
        return rng.draw_indices(rng.draw_size(2, 8), rng.draw_size(2, 60)), rng.draw_size(0, 4)

    params = rng.draw_weights(embed=(VOCABULARY, WIDTH), key=(WIDTH, WIDTH))
    return Model(jax.value_and_grad(prefill, has_aux=True), params, sample)


@register_model
def make_nnx_cache(rng):
    """The module is an input too, since each call has a cache for its own batch size."""

    def decode(scale, attention, x):
        def loss(scale, attention):
            return jnp.mean(attention(scale * attention(x)) ** 2)

        return nnx.value_and_grad(loss)(scale, attention), nnx.state(attention, nnx.Cache)

    def sample():
        batch, attention = rng.draw_size(2, 40), nnx.clone(original)
        attention.init_cache((batch, 6, WIDTH))
        return attention, rng.draw_floats(batch, 1, WIDTH)

    original = nnx.MultiHeadAttention(2, WIDTH, decode=True, rngs=nnx.Rngs(0))
    return Model(decode, jnp.ones(WIDTH), sample, nnx.jit)


# The tests give half of the models to each transformation, and `make sweep` all of them to both.
NAMES = list(MODELS)
JIT_NAMES, MASKED_NAMES = (NAMES, NAMES) if IS_SWEEP else (NAMES[::2], NAMES[1::2])
JIT_NAMES = list(dict.fromkeys([*JIT_NAMES, "mixture_of_experts"]))  # no other has a ragged_dot
