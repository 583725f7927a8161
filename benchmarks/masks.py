"""`mask_inputs` against masks by hand, and against a loop over the examples."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from steps import get_peak_bytes
from timing import SIZE_SCALE, print_header, print_row, run_benchmark, time_steps

from nnreshape import batch_jit, mask_inputs, pad_sequences

WIDTH, HEAD_COUNT, MAX_LENGTH, BATCH_SIZE = 64, 4, 128, 16 * SIZE_SCALE
type Model = Callable[..., Any]  # (weights, one example, a mask or None) -> the loss


def normalize(x: Any, axis: int, mask: Any = None) -> Any:
    centered = x - x.mean(axis, keepdims=True, where=mask)
    return centered * jax.lax.rsqrt((centered**2).mean(axis, keepdims=True, where=mask) + 1e-5)


def apply_transformer(weights: Any, x: Any, mask: Any = None) -> Any:
    for layer in weights:
        q, k, v = (normalize(x, 1) @ layer["qkv"]).reshape(-1, 3, HEAD_COUNT, 16).swapaxes(0, 1)
        scores = jnp.einsum("tnh,snh->nts", q, k) / 4
        scores = scores if mask is None else jnp.where(mask, scores, -1e9)
        x += jnp.einsum("nts,snh->tnh", jax.nn.softmax(scores), v).reshape(x.shape) @ layer["out"]
        x += jax.nn.gelu(normalize(x, 1) @ layer["up"] + layer["bias"]) @ layer["up"].T
    return (x**2).mean(1).mean(where=mask)


def apply_convolutions(weights: Any, x: Any, mask: Any = None) -> Any:
    rows = None if mask is None else mask[:, None]
    for layer in 2 * weights:
        x = x if rows is None else jnp.where(rows, x, 0)
        axes = "NWC", "WIO", "NWC"
        (y,) = jax.lax.conv_general_dilated(
            x[None], layer["kernel"], (1,), "SAME", None, None, axes
        )
        x = jax.nn.gelu(normalize(y, 0, rows) + layer["bias"][:WIDTH])
    return (x**2).mean(1).mean(where=mask)


def apply_rnn(weights: Any, x: Any, mask: Any = None) -> Any:
    def update(layer: Any, state: Any, inputs: Any) -> Any:
        gates, is_valid = inputs
        reset, keep, new = jnp.split(state @ layer["kernel"].reshape(WIDTH, -1), 3)
        new = jnp.tanh(gates[2] + jax.nn.sigmoid(gates[0] + reset) * new)
        updated = new + jax.nn.sigmoid(gates[1] + keep) * (state - new)
        return updated if is_valid is None else jnp.where(is_valid, updated, state), updated

    for layer, is_reversed in zip(weights, (False, True), strict=True):
        inputs = (x @ layer["qkv"]).reshape(-1, 3, WIDTH), mask
        _, x = jax.lax.scan(partial(update, layer), jnp.zeros(WIDTH), inputs, reverse=is_reversed)
    return (x**2).mean(1).mean(where=mask)


MODELS = {"transformer": apply_transformer, "convolutional": apply_convolutions, "RNN": apply_rnn}


def make_weights(rng: np.random.Generator) -> Any:
    shapes = {"qkv": (WIDTH, 3 * WIDTH), "out": (WIDTH, WIDTH), "up": (WIDTH, 4 * WIDTH)}
    layer: Any = shapes | {"bias": (4 * WIDTH,), "kernel": (3, WIDTH, WIDTH)}
    return [{k: jnp.asarray(rng.normal(0, 0.1, n)) for k, n in layer.items()} for _ in range(2)]


def draw_samples(rng: np.random.Generator, count: int) -> list[Any]:
    return [rng.random((n, WIDTH), np.float32) for n in rng.integers(8, MAX_LENGTH + 1, count)]


def make_steps(model: Model) -> dict[str, Callable[..., Any]]:
    def apply_masked(weights: Any, x: Any, mask: Any) -> Any:
        return mask_inputs(model)(weights, x, where=(None, mask))

    def compute_loss(apply: Model, *args: Any) -> Any:
        return jax.vmap(apply, (None, 0, 0))(*args).mean()

    functions = {"ours": apply_masked, "peer": model}
    return {name: jax.value_and_grad(partial(compute_loss, f)) for name, f in functions.items()}


def measure_step(model: Model) -> tuple[float, float]:
    rng = np.random.default_rng(0)
    args = make_weights(rng), *jax.device_put(pad_sequences(draw_samples(rng, BATCH_SIZE)))
    programs = {k: jax.jit(f).lower(*args).compile() for k, f in make_steps(model).items()}
    calls = {k: partial(lambda f, *xs: jax.tree.leaves(f(*xs)), f) for k, f in programs.items()}
    for ours, peer in zip(*(call(*args) for call in calls.values()), strict=True):
        np.testing.assert_allclose(ours, peer, rtol=1e-2, atol=1e-3)
    times = run_benchmark(calls, *args, round_count=41)
    sizes = [get_peak_bytes(program.memory_analysis()) for program in programs.values()]
    return times["ours"] / times["peer"], sizes[0] / sizes[1]


def measure_epoch(model: Model) -> tuple[float, float, float]:
    """1,000 examples. The loop runs on 8 lengths, since each new one costs a compilation."""
    rng = np.random.default_rng(1)
    weights, samples = make_weights(rng), draw_samples(rng, 1000)
    step, start = batch_jit(make_steps(model)["ours"]), time.perf_counter()
    for index in range(0, len(samples), BATCH_SIZE):
        jax.block_until_ready(step(weights, *pad_sequences(samples[index : index + BATCH_SIZE])))
    seconds, loop = time.perf_counter() - start, jax.jit(jax.value_and_grad(model))

    by_length = {len(x): (weights, x) for x in samples}
    cold, warm = (statistics.mean(time_steps(loop, [*by_length.values()][:8])) for _ in range(2))
    loop_seconds = (cold - warm) * len(by_length) + warm * len(samples)
    return seconds, loop_seconds, loop_seconds / seconds


def measure_collation() -> float:
    rng = np.random.default_rng(0)
    samples = [rng.integers(0, 50_000, n).tolist() for n in rng.integers(1900, 2049, 512)]

    def collate_in_a_loop() -> Any:
        ids, mask = np.zeros((512, 2048), np.int64), np.zeros((512, 2048), bool)
        for index, sample in enumerate(samples):
            ids[index, : len(sample)], mask[index, : len(sample)] = sample, True
        return []

    functions = {"ours": lambda: pad_sequences(samples)[:0], "peer": collate_in_a_loop}
    times = run_benchmark(functions)
    return times["ours"] / times["peer"]


def run() -> None:
    print_header("Value and gradient, against masks by hand", "model", "time", "peak memory")
    for name, model in MODELS.items():
        print_row(name, *measure_step(model))
    print_header("An epoch of ragged batches", "model", "seconds", "loop seconds", "speed-up")
    for name, model in MODELS.items():
        print_row(name, *measure_epoch(model))
    print(f"\npad_sequences takes {measure_collation():.2f} times as long as a NumPy loop.")
