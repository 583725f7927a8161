"""`batch_jit` on the example's models: an epoch with sizes from 1 to 256, and warm steps."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from mnist import draw_batches, record_compilations
from mnist_data import load_dataset
from mnist_models import MODELS
from steps import get_peak_bytes
from timing import print_header, print_row, run_benchmark, time_steps

from nnreshape import batch_jit, pad_batch


def step(model: Any, optimizer: Any, images: Any, labels: Any, mask: Any = None) -> Any:
    def loss(model: Any) -> Any:
        losses = optax.softmax_cross_entropy_with_integer_labels(model(images), labels)
        return losses.mean(where=mask)

    value, grads = nnx.value_and_grad(loss)(model)
    optimizer.update(model, grads)
    return value


def make_tiny_model(rngs: nnx.Rngs) -> nnx.Sequential:
    first, last = nnx.Linear(4, 8, rngs=rngs), nnx.Linear(8, 10, rngs=rngs)
    return nnx.Sequential(lambda x: x[:, :4], first, nnx.relu, last)


def make_model_and_optimizer(make: Callable[[nnx.Rngs], nnx.Sequential]) -> tuple[Any, Any]:
    model = make(nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)


def measure_epoch(name: str, batches: list[Any], jit: Callable[..., Any]) -> tuple[float, int]:
    train = partial(jit(step), *make_model_and_optimizer(MODELS[name]))
    jax.clear_caches()
    start = time.perf_counter()
    with record_compilations() as compilations:
        jax.block_until_ready([train(*batch) for batch in batches])
    return time.perf_counter() - start, len(compilations)


def estimate_jit_epoch(name: str, batches: list[Any]) -> float:
    """From 8 evenly spaced batch sizes, since compiling all of them takes up to 8 minutes."""
    train = partial(nnx.jit(step), *make_model_and_optimizer(MODELS[name]))
    sample = sorted(batches, key=lambda batch: len(batch[1]))[
        len(batches) // 16 :: len(batches) // 8
    ]
    cold, warm = (statistics.mean(time_steps(train, sample)) for _ in range(2))
    return (cold - warm) * len({len(labels) for _, labels in batches}) + warm * len(batches)


def measure_warm_step(
    make: Callable[[nnx.Rngs], nnx.Sequential], batch: Any
) -> tuple[float, float, float]:
    """Time and peak memory, against those of `pad_batch` and a mask; and the noise."""
    ours = batch_jit(step)
    peer: Any = nnx.jit(step)

    def run_masked(*objects: Any) -> Any:
        padded, mask = pad_batch(batch)
        return peer(*objects, *padded, mask)

    times = run_benchmark(
        {
            "ours": partial(ours, *make_model_and_optimizer(make), *batch),
            "theirs": partial(run_masked, *make_model_and_optimizer(make)),
            "again": partial(run_masked, *make_model_and_optimizer(make)),
        },
        round_count=101,
    )
    padded, mask = pad_batch(batch)
    programs = (
        ours.lower(*make_model_and_optimizer(make), *batch),
        peer.lower(*make_model_and_optimizer(make), *padded, mask),
    )
    memory = [get_peak_bytes(program.compile().memory_analysis()) for program in programs]
    return times["ours"] / times["theirs"], memory[0] / memory[1], times["again"] / times["theirs"]


def run_warm() -> None:
    (images, labels), _ = load_dataset("sample")
    print_header("A warm step", "model", "rows", "time / theirs", "peak memory / theirs", "noise")
    for name, make in (MODELS | {"tiny": make_tiny_model}).items():
        for size in (23, 200):
            print_row(name, size, *measure_warm_step(make, (images[:size], labels[:size])))


def run() -> None:
    print_header("One epoch", "model", "seconds", "compilations", "nnx.jit seconds", "speed-up")
    # The sample, repeated to the 60,000 rows of MNIST: the time does not depend on the pixels.
    (images, labels), _ = load_dataset("sample")
    draws = draw_batches(60_000, range(1, 257), np.random.default_rng(0))
    batches = [(images[rows % len(labels)], labels[rows % len(labels)]) for rows in draws]
    for name in ("mlp", "conv", "vit"):
        seconds, compilation_count = measure_epoch(name, batches, batch_jit)
        peer_seconds = estimate_jit_epoch(name, batches)
        print_row(name, seconds, compilation_count, peer_seconds, peer_seconds / seconds)
