"""Four kinds of model, each with a stream of inputs at random shapes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

VOCABULARY, WIDTH, HEAD_COUNT, MAX_LENGTH = 256, 64, 4, 128
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.norms = nnx.List(nnx.LayerNorm(WIDTH, rngs=rngs) for _ in range(2))
        self.attention = nnx.MultiHeadAttention(HEAD_COUNT, WIDTH, decode=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        x += self.attention(self.norms[0](x), mask=mask)
        return x + self.down(nnx.gelu(self.up(self.norms[1](x))))


class Transformer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.positions = nnx.Param(0.02 * rngs.normal((MAX_LENGTH, WIDTH)))
        self.blocks = nnx.List(Block(rngs) for _ in range(2))
        self.head = nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)

    def __call__(self, tokens: Any) -> Any:
        inputs = tokens[:, :-1]
        x = self.embed(inputs) + self.positions[: inputs.shape[1]]
        for block in self.blocks:
            x = block(x, nnx.make_causal_mask(inputs))
        return cross_entropy(self.head(x), tokens[:, 1:]).mean()


class ResNet(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        shapes = [(3, 16, 2), (16, 16, 1), (16, 32, 2), (32, 32, 1)]
        self.convs = nnx.List(
            nnx.Conv(source, target, (3, 3), stride, use_bias=False, rngs=rngs)
            for source, target, stride in shapes
        )
        self.norms = nnx.List(nnx.BatchNorm(target, rngs=rngs) for _, target, _ in shapes)
        self.head = nnx.Linear(32, 10, rngs=rngs)

    def __call__(self, x: Any, labels: Any) -> Any:
        for conv, norm in zip(self.convs, self.norms, strict=True):
            y = norm(conv(x))
            x = nnx.relu(y if conv.strides == 2 else x + y)
        return cross_entropy(self.head(x.mean((1, 2))), labels).mean()


class RecurrentNetwork(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        rnns = [nnx.RNN(nnx.GRUCell(32, WIDTH, rngs=rngs), rngs=rngs) for _ in range(2)]
        self.rnn = nnx.Bidirectional(rnns[0], rnns[1], rngs=rngs)
        self.head = nnx.Linear(2 * WIDTH, 10, rngs=rngs)

    def __call__(self, frames: Any, labels: Any) -> Any:
        states: Any = self.rnn(frames)
        return cross_entropy(self.head(states.mean(1)), labels).mean()


class GraphNetwork(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.messages = nnx.List(nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs) for _ in range(3))
        self.norms = nnx.List(nnx.LayerNorm(WIDTH, rngs=rngs) for _ in range(3))
        self.head = nnx.Linear(WIDTH, 10, rngs=rngs)

    def __call__(self, x: Any, senders: Any, receivers: Any, labels: Any) -> Any:
        for message, norm in zip(self.messages, self.norms, strict=True):
            edges = nnx.relu(message(jnp.concatenate([x[senders], x[receivers]], 1)))
            x = norm(x + jax.ops.segment_sum(edges, receivers, x.shape[0]))
        return cross_entropy(self.head(x), labels).mean()


def draw_tokens(rng: np.random.Generator) -> tuple[Any, ...]:
    shape = rng.integers(2, 17), rng.integers(16, MAX_LENGTH + 1)
    return (rng.integers(0, VOCABULARY, shape, np.int32),)


def draw_images(rng: np.random.Generator) -> tuple[Any, ...]:
    images = rng.random((rng.integers(2, 17), *rng.integers(24, 65, 2), 3), np.float32)
    return images, rng.integers(0, 10, len(images), np.int32)


def draw_frames(rng: np.random.Generator) -> tuple[Any, ...]:
    frames = rng.random((rng.integers(4, 33), rng.integers(16, 129), 32), np.float32)
    return frames, rng.integers(0, 10, len(frames), np.int32)


def draw_graph(rng: np.random.Generator) -> tuple[Any, ...]:
    node_count = int(rng.integers(100, 1001))
    edges = rng.integers(0, node_count, (2, rng.integers(2 * node_count, 6 * node_count)), np.int32)
    nodes = rng.random((node_count, WIDTH), np.float32)
    return nodes, *edges, rng.integers(0, 10, node_count, np.int32)


class Workload(NamedTuple):
    make_model: Callable[[nnx.Rngs], Any]  # the model returns its loss
    draw_inputs: Callable[[np.random.Generator], tuple[Any, ...]]


WORKLOADS = {
    "transformer": Workload(Transformer, draw_tokens),
    "ResNet": Workload(ResNet, draw_images),
    "RNN": Workload(RecurrentNetwork, draw_frames),
    "graph network": Workload(GraphNetwork, draw_graph),
}


def train_step(model: Any, optimizer: Any, *inputs: Any) -> Any:
    loss, grads = nnx.value_and_grad(lambda model: model(*inputs))(model)
    optimizer.update(model, grads)
    return loss
