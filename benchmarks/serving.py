"""Costs of `batch_jit` that one awaited training step hides."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from rules import compute_triplet_loss
from timing import SIZE_SCALE, print_header, print_row, run_benchmark

from nnreshape import batch_jit

type Jit = Callable[..., Any]

JITS: dict[str, Jit] = {
    "jit": jax.jit,
    "inferred": batch_jit,
    "declared": partial(batch_jit, in_axes=0),
    "buckets": partial(batch_jit, buckets=(16, 128, 1024)),
}


def decode_token(cache: Any, x: Any, index: Any) -> Any:
    return jax.lax.dynamic_update_slice(cache, x[:, None], (0, index, 0)), 2 * x


def measure_decoding(batch_size: int) -> dict[str, float]:
    """Microseconds for a token, after a first call at another batch size."""

    def make_decoder(jit: Jit) -> Callable[[], Any]:
        step = jit(decode_token, donate_argnums=0)
        step(jnp.zeros((5, 2048, 256)), jnp.ones((5, 256)), 0)
        caches, x = [jnp.zeros((batch_size, 2048, 256))], jnp.ones((batch_size, 256))

        def decode() -> Any:
            caches[0], y = step(caches[0], x, 7)
            return y

        for _ in range(32):
            decode()
        return decode

    times = run_benchmark({name: make_decoder(jit) for name, jit in JITS.items()}, round_count=101)
    return {name: seconds * 1e6 for name, seconds in times.items()}


def measure_dispatch(jit: Jit) -> float:
    """Milliseconds until a slow step with a result for each row returns, at a recurring shape."""
    step, times = jit(lambda x: jnp.tanh(x.T @ x)[:, :8].sum() + x[:, 0]), []
    step(jnp.ones((90, 4096 * SIZE_SCALE)))
    x = jnp.ones((100, 4096 * SIZE_SCALE))
    for _ in range(15):
        start = time.perf_counter()
        result = step(x)
        times.append(time.perf_counter() - start)
        result.block_until_ready()
    return float(statistics.median(times[5:])) * 1e3


def measure_retained_megabytes(name: str) -> float:
    """For 50 results of 2 to 4 rows, whose own size is 155 MB."""
    step, process = JITS[name](lambda x: jnp.outer(x, jnp.arange(2.0**18))), psutil.Process()
    for size in (16, 15, 2, 3, 4):
        step(np.ones(size, np.float32))
    before = process.memory_info().rss
    results = [step(np.ones(2 + index % 3, np.float32)) for index in range(50)]
    jax.block_until_ready(results)
    return float(process.memory_info().rss - before) / 1e6


def measure_triplet_megabytes(jit: Jit) -> float:
    lowered = jit(compute_triplet_loss).lower(jax.ShapeDtypeStruct((1024, 16), np.float32))
    return float(lowered.compile().memory_analysis().temp_size_in_bytes) / 1e6


def run() -> None:
    columns = {
        f"µs for a token, batch {size}": list(measure_decoding(size).values()) for size in (16, 13)
    }
    columns["ms to dispatch"] = list(map(measure_dispatch, JITS.values()))
    columns["MB of temporaries"] = list(map(measure_triplet_megabytes, JITS.values()))
    # Each in a new process, where no memory that was freed can be used again.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        columns["MB of growth"] = list(pool.map(measure_retained_megabytes, JITS))
    print_header("Serving", "step under", *columns)
    for row in zip(JITS, *columns.values(), strict=True):
        print_row(*row)
