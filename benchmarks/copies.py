"""Permuting copies against einops and against a plain copy, alone and beside other work."""

from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import einops
import jax
import jax.numpy as jnp
from copy_cases import LARGE, SMALL, Case, generate_cases
from matplotlib.figure import Figure
from timing import SIZE_SCALE, make_input, print_header, print_row, run_benchmark

from nnreshape.layers import Rearrange

type Function = Callable[..., Any]
SEED = 2300  # the kernels were tuned on lower seeds
COUNT = 100


def pad_rows(x: jax.Array) -> jax.Array:
    return jnp.pad(x, [(0, int(axis == x.ndim - 2)) for axis in range(x.ndim)])


def compute_speedup(ours: Function, peer: Function, *arguments: jax.Array) -> float:
    times = run_benchmark({"ours": ours, "theirs": peer}, *arguments, round_count=9)
    return times["theirs"] / times["ours"]


def make_implementations(case: Case) -> tuple[Function, Function]:
    ours = Rearrange(case.pattern, **case.sizes)
    return ours, partial(einops.rearrange, pattern=case.pattern, **case.sizes)


def measure_alone(case: Case) -> dict[str, float]:
    """The time of each implementation under `jit`, in plain copies."""
    x, (ours, peer) = make_input(case.shape, case.dtype), make_implementations(case)
    assert (ours(x) == peer(x)).all()
    implementations = {"ours": ours, "einops": peer, "again": peer, "copy": jnp.copy}
    times = run_benchmark(
        {name: jax.jit(partial(f)) for name, f in implementations.items()}, x, round_count=11
    )
    return {name: time / times["copy"] for name, time in times.items()}


def measure_other_ways(case: Case) -> dict[str, float]:
    """The speed-up in each other way to call it."""
    x, (ours, peer) = make_input(case.shape, case.dtype), make_implementations(case)
    y = ours(x)
    ways: dict[str, tuple[Any, ...]] = {
        "after a cast and a scale": (lambda op, x: op(x.astype("float32") * 0.5), x),
        "after a pad": (lambda op, x: op(pad_rows(x)), x[..., 1:, :]),
        "after a roll": (lambda op, x: op(jnp.roll(x, 3, -2)), x),
        "before a cast and a scale": (lambda op, x: op(x).astype("float32") * 0.5, x),
        "before a residual add": (lambda op, x, y: op(x) + y, x, y),
    }
    if jnp.issubdtype(x.dtype, jnp.floating):
        ways["backward"] = (lambda op, y: jax.linear_transpose(op, x)(y), y)
    return {"eager": compute_speedup(ours, peer, x)} | {
        name: compute_speedup(jax.jit(partial(way, ours)), jax.jit(partial(way, peer)), *arguments)
        for name, (way, *arguments) in ways.items()
    }


def run(chart: Path | None = None, seed: int = SEED) -> None:
    cases = list(
        islice(generate_cases(seed, (LARGE[0] * SIZE_SCALE, LARGE[1] * SIZE_SCALE)), COUNT)
    )
    times = list(map(measure_alone, cases))
    results = [
        (
            case,
            {"jit": t["einops"] / t["ours"], "noise": t["einops"] / t["again"]}
            | measure_other_ways(case),
        )
        for case, t in zip(cases, times, strict=True)
    ]
    for case in islice(generate_cases(seed, SMALL), COUNT):
        small = measure_alone(case)
        results.append((case, {"jit, 10 kB to 1 MB": small["einops"] / small["ours"]}))
    print_header(
        "Copies: speed-up over einops", "way", "mean", "under 0.8", "under 0.6", "worst", "its case"
    )
    for way in dict.fromkeys(way for _, result in results for way in result):
        gains = {str(case): result[way] for case, result in results if way in result}
        slow = (sum(gain < limit for gain in gains.values()) for limit in (0.8, 0.6))
        worst = min(gains, key=gains.__getitem__)
        print_row(way, geometric_mean(gains.values()), *slow, gains[worst], worst)
    print_header("Copies: time under jit in plain copies", "family", "cases", "nnreshape", "einops")
    for family in [*sorted({case.family for case in cases}), "all"]:
        kept = [t for case, t in zip(cases, times, strict=True) if family in (case.family, "all")]
        print_row(
            family, len(kept), *(geometric_mean(t[n] for t in kept) for n in ("ours", "einops"))
        )
    if chart:
        draw_chart(times, chart)


def draw_chart(times: list[dict[str, float]], path: Path) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    ordered = sorted(times, key=lambda time: time["einops"])
    ours, peer = ([time[name] for time in ordered] for name in ("ours", "einops"))
    axes.vlines(range(len(times)), ours, peer, color="0.85", zorder=1)
    axes.scatter(range(len(times)), peer, 12, color="0.45", marker="s", label="einops")
    axes.scatter(range(len(times)), ours, 12, color="tab:blue", label="nnreshape")
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(yscale="log", ylabel="time in plain copies (less is better)", xlabel="case")
    axes.set_yticks([1, 2, 5, 10, 20, 50], ["1", "2", "5", "10", "20", "50"])
    axes.set_title(f"Generated copies under jit, JAX {jax.__version__}, {jax.default_backend()}")
    axes.legend(loc="upper left")
    figure.savefig(path, dpi=100)
