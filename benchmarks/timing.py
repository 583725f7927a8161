"""Times implementations in shuffled rounds, so that machine drift affects all of them equally."""

import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# An accelerator needs larger inputs, or the dispatch would dominate the time.
SIZE_SCALE = 1 if jax.default_backend() == "cpu" else 16


def run_benchmark(
    implementations: Mapping[str, Callable[..., Any]], *arguments: Any, round_count: int = 21
) -> dict[str, float]:
    """Median seconds for one awaited call of each. A round repeats a fast call for about 2 ms."""

    def time_calls(function: Callable[..., Any], calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = function(*arguments)
            for leaf in result if isinstance(result, list | tuple) else [result]:
                leaf.block_until_ready()
        return (time.perf_counter() - start) / calls

    for function in implementations.values():
        time_calls(function, 1)  # compiles
    calls = max(
        1, round(2e-3 / min(time_calls(function, 2) for function in implementations.values()))
    )
    times: dict[str, list[float]] = {name: [] for name in implementations}
    for _ in range(round_count):
        for name in random.sample(list(implementations), len(implementations)):
            times[name].append(time_calls(implementations[name], calls))
    return {name: statistics.median(values) for name, values in times.items()}


def time_steps(step: Callable[..., Any], batches: list[Any]) -> list[float]:
    times = []
    for batch in batches:
        start = time.perf_counter()
        jax.block_until_ready(step(*batch))
        times.append(time.perf_counter() - start)
    return times


def make_input(shape: tuple[int, ...], dtype: Any = "float32") -> jax.Array:
    values = np.random.default_rng(0).integers(0, 100, shape, np.uint8)
    return jnp.asarray(values).astype(dtype).copy()


def print_header(title: str, *columns: str) -> None:
    print(f"\n## {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells: object) -> None:
    texts: Iterable[str] = (f"{c:.2f}" if isinstance(c, float) else str(c) for c in cells)
    print(f"| {' | '.join(texts)} |", flush=True)
