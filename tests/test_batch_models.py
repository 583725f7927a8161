"""Whole training steps under `batch_jit`, against the same steps under plain `jit`."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import IS_SWEEP, assert_close, declared_jit

from nnreshape.layers import Flatten

pytestmark = pytest.mark.usefixtures("poison")
SGD = optax.sgd(0.1, momentum=0.9)  # Adam would blow up the rounding in a gradient of zero


def draw_batches(sizes=(5, 3, 8)):
    for size in sizes:
        rng = np.random.default_rng(size)
        yield rng.normal(size=(size, 4, 6)).astype(np.float32), rng.integers(0, 3, size, np.int32)


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


class Stack(nnx.Module):
    def __init__(self, rngs):
        def block(key):
            return nnx.Sequential(*normed(nnx.Rngs(key)), nnx.Dropout(0.2, rngs=nnx.Rngs(key)))

        self.blocks = nnx.vmap(block)(jax.random.split(rngs(), 3))

    def __call__(self, x):
        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        @nnx.remat
        def apply_block(x, block):
            return block(x)

        return apply_block(x, self.blocks)


def normed(rngs):
    return nnx.Linear(6, 6, rngs=rngs), nnx.BatchNorm(6, rngs=rngs), nnx.gelu


def rnn(cell, rngs):
    return nnx.RNN(cell(6, 6, rngs=rngs), rngs=rngs)


BODIES = {
    "norms": lambda r: [
        *normed(r),
        nnx.LayerNorm(6, rngs=r),
        nnx.RMSNorm(6, rngs=r),
        nnx.GroupNorm(6, 2, rngs=r),
        nnx.InstanceNorm(6, rngs=r),
    ],
    "normed weights": lambda r: [
        nnx.SpectralNorm(nnx.Linear(6, 6, rngs=r), rngs=r),
        nnx.WeightNorm(nnx.Linear(6, 6, rngs=r), rngs=r),
    ],
    "dense": lambda r: [
        nnx.LinearGeneral((4, 6), (4, 6), axis=(1, 2), rngs=r),
        nnx.Einsum("btd,de->bte", (6, 6), (6,), rngs=r),
        nnx.LoRALinear(6, 6, lora_rank=2, rngs=r),
        nnx.PReLU(),
        nnx.Dropout(0.3, rngs=r),
        nnx.Dropout(0.3, broadcast_dims=(1,), rngs=r),
    ],
    "convolutions": lambda r: [
        nnx.ConvTranspose(6, 6, (3,), (4,), rngs=r),
        nnx.Conv(6, 6, 3, padding="CIRCULAR", feature_group_count=3, rngs=r),
        lambda x: nnx.max_pool(x, (2,), (2,)) + nnx.min_pool(x, (2,), (2,)),
        lambda x: nnx.avg_pool(x, (2,), (2,)),
    ],
    "attention": lambda r: [
        nnx.MultiHeadAttention(2, 6, dropout_rate=0.2, broadcast_dropout=False, rngs=r),
        nnx.MultiHeadAttention(3, 6, rngs=r),
    ],
    "embedding": lambda r: [lambda x: x.argmax(-1), nnx.Embed(6, 6, rngs=r)],
    "recurrent": lambda r: [
        nnx.Bidirectional(rnn(nnx.LSTMCell, r), rnn(nnx.GRUCell, r), merge_fn=jnp.add, rngs=r),
        rnn(nnx.OptimizedLSTMCell, r),
        rnn(nnx.SimpleCell, r),
    ],
    "scan and remat": lambda r: [Stack(r)],
}


def nnx_step(model, optimizer, metrics, x, labels):
    def loss(model):
        logits = model(x)
        return cross_entropy(logits, labels), logits

    (value, logits), grads = nnx.value_and_grad(loss, has_aux=True)(model)
    optimizer.update(model, grads)
    metrics.update(values=value, logits=logits, labels=labels, spread=logits[:, 0])
    return value, logits


def nnx_objects(name):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(*BODIES[name](rngs), Flatten(), nnx.Linear(24, 3, rngs=rngs))
    model.train(decode=False)
    kinds = nnx.metrics
    metrics = nnx.MultiMetric(a=kinds.Average(), b=kinds.Accuracy(), c=kinds.Welford("spread"))
    return model, nnx.Optimizer(model, SGD, wrt=nnx.Param), metrics


@pytest.mark.parametrize("name", BODIES)
def test_nnx_step_and_all_its_state(name):
    ours, theirs = nnx_objects(name), nnx_objects(name)
    padded, plain = declared_jit(nnx_step, buckets=8), nnx.jit(nnx_step)
    for batch in draw_batches((5, 3, 5) if IS_SWEEP else (5, 5)):
        assert_close(padded(*ours, *batch), plain(*theirs, *batch), 1e-4)
    assert_close(nnx.state(ours), nnx.state(theirs), 1e-4)
    assert "tensor<8x4x6" in padded.lower(*ours, *batch).as_text()


def test_eval_between_calls_takes_effect():
    forward, rngs = declared_jit(lambda model, x: model(x)), nnx.Rngs(0)
    model = nnx.Sequential(*normed(rngs), nnx.Dropout(0.5, rngs=rngs))
    x, _ = next(draw_batches())
    for switch in (model.train, model.eval, model.train, model.eval):
        switch()
        duplicate = nnx.clone(model)
        assert_close(forward(model, x), nnx.jit(lambda model: model(x))(duplicate))
        assert_close(nnx.state(model), nnx.state(duplicate))


def functional_step(loss):
    def step(state, x, labels):
        params, statistics, moments, key = state
        key, own = jax.random.split(key)
        grads, statistics = jax.grad(loss, has_aux=True)(params, statistics, own, x, labels)
        updates, moments = SGD.update(grads, moments)
        return optax.apply_updates(params, updates), statistics, moments, key

    return step


def linen():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.BatchNorm(use_running_average=False)(nn.Conv(5, (2,))(x))
            return nn.Dense(3)(Flatten()(nn.Dropout(0.2, deterministic=False)(x)))

    def loss(params, statistics, key, x, labels):
        variables = {"params": params, **statistics}
        logits, statistics = Model().apply(variables, x, rngs=key, mutable="batch_stats")
        return cross_entropy(logits, labels), statistics

    variables = Model().init(jax.random.key(0), jnp.ones((2, 4, 6)))
    return loss, variables.pop("params"), variables


def haiku():
    @hk.transform_with_state
    def model(x):
        x = hk.BatchNorm(True, True, 0.9)(hk.Conv1D(5, 2)(x), is_training=True)
        return hk.Linear(3)(hk.Flatten()(hk.dropout(hk.next_rng_key(), 0.2, x)))

    def loss(params, statistics, key, x, labels):
        logits, statistics = model.apply(params, statistics, key, x)
        return cross_entropy(logits, labels), statistics

    return loss, *model.init(jax.random.key(0), jnp.ones((2, 4, 6)))


@pytest.mark.parametrize("library", [linen, haiku])
def test_functional_step(library):
    loss, params, statistics = library()
    ours = theirs = params, statistics, SGD.init(params), jax.random.key(1)
    step = functional_step(loss)
    padded = declared_jit(step, in_axes=(None, 0, 0))
    for batch in draw_batches():
        ours, theirs = padded(ours, *batch), jax.jit(step)(theirs, *batch)
    assert_close(ours, theirs, 1e-4)


def test_equinox_step_with_functions_in_its_model():
    def make(key):
        norm = eqx.nn.BatchNorm(24, "batch", mode="batch")
        layers = [Flatten(0), norm, eqx.nn.Dropout(0.2), eqx.nn.MLP(24, 3, 8, 1, key=key)]
        return eqx.nn.Sequential(layers)

    def step(model, state, moments, key, x, labels):
        def loss(model):
            each = jax.vmap(lambda x, key: model(x, state, key=key), 0, (0, None), "batch")
            logits, after = each(x, jax.random.split(key, x.shape[0]))
            return cross_entropy(logits, labels), after

        grads, state = eqx.filter_grad(loss, has_aux=True)(model)
        updates, moments = SGD.update(grads, moments)
        return eqx.apply_updates(model, updates), state, moments

    model, state = eqx.nn.make_with_state(make)(jax.random.key(0))
    ours = theirs = model, state, SGD.init(eqx.filter(model, eqx.is_array))
    padded = declared_jit(step, in_axes=(None, None, None, None, 0, 0))
    for batch in draw_batches():
        ours = padded(*ours, jax.random.key(1), *batch)
        theirs = eqx.filter_jit(step)(*theirs, jax.random.key(1), *batch)
    assert_close(eqx.filter(ours, eqx.is_array), eqx.filter(theirs, eqx.is_array), 1e-4)


def test_contrastive_loss_on_two_views_with_mixup():
    def loss(weights, x):
        x = 0.7 * x + 0.3 * jnp.roll(x[::-1], 1, 0)
        z = Flatten()(jnp.concatenate([x, x**2])) @ weights
        z /= jnp.linalg.norm(z, axis=1, keepdims=True)
        scores = jnp.where(jnp.eye(z.shape[0], dtype=bool), -jnp.inf, z @ z.T)
        partner = jnp.roll(jnp.arange(z.shape[0]), x.shape[0])
        return -jax.nn.log_softmax(scores)[jnp.arange(z.shape[0]), partner].mean()

    step, weights = jax.value_and_grad(loss), jax.random.normal(jax.random.key(0), (24, 5))
    for x, _ in draw_batches():
        assert_close(declared_jit(step, in_axes=(None, 0))(weights, x), jax.jit(step)(weights, x))
