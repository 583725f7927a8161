"""`map_tiles` against a scan by hand, and against MONAI where it is installed."""

import importlib.util
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from timing import make_input, print_header, print_row, run_benchmark
lazy import torch
lazy from monai.inferers import sliding_window_inference

from nnreshape import map_tiles

IMAGE: Any = 1000, 1400, 3
VOLUME: Any = 240, 240, 192, 1


def make_unet(rank: int, channel_count: int) -> Callable[[Any], Any]:
    rngs, window = nnx.Rngs(0), (3,) * rank
    first = nnx.Conv(channel_count, 8, window, rngs=rngs)
    down = nnx.Conv(8, 16, window, 2, rngs=rngs)
    up = nnx.ConvTranspose(16, 8, (2,) * rank, (2,) * rank, rngs=rngs)
    last = nnx.Conv(16, 2, window, rngs=rngs)

    def apply(x: Any) -> Any:
        skip = nnx.relu(first(x))
        return last(jnp.concatenate([skip, up(nnx.relu(down(skip)))], -1))

    return apply


def scan_by_hand(function: Any, tile: tuple[int, ...], stride: int, x: Any) -> Any:
    axes = ([*range(0, n - k, stride), n - k] for n, k in zip(x.shape, tile, strict=False))

    def add_tile(sums: Any, start: Any) -> Any:
        y = function(lax.dynamic_slice(x, start, (*tile, x.shape[-1]))[None])[0]
        return [
            lax.dynamic_update_slice(a, lax.dynamic_slice(a, start, b.shape) + b, start)
            for a, b in zip(sums, (y, jnp.ones((*tile, 1))), strict=True)
        ], None

    initial = [jnp.zeros((*x.shape[:-1], count)) for count in (2, 1)]
    (total, weights), _ = lax.scan(add_tile, initial, np.array([*itertools.product(*axes, [0])]))
    return total / weights


def run_monai(x: Any, tile: tuple[int, ...], mode: str) -> Any:
    return sliding_window_inference(x, tile, 1, lambda t: 2 * t + t.mean(), overlap=0.5, mode=mode)


def compare_with_monai(shape: tuple[int, ...], size: int, mode: Any) -> tuple[float, ...]:
    x, tile = make_input(shape), (size,) * (len(shape) - 1)
    tensor = torch.from_numpy(np.moveaxis(np.array(x), -1, 0)[None]).contiguous()
    ours = partial(
        map_tiles, lambda t: 2 * t + t.mean(), tile_size=tile, stride=size // 2, weights=mode
    )
    error = np.abs(
        np.moveaxis(run_monai(tensor, tile, mode.replace("uniform", "constant"))[0].numpy(), 0, -1)
        - ours(x)
    ).max()
    implementations: dict[str, Any] = {
        "jit": partial(jax.jit(ours), x),
        "eager": partial(ours, x),
        "MONAI": lambda: [run_monai(tensor, tile, mode.replace("uniform", "constant"))][:0],
    }
    times = run_benchmark(implementations, round_count=7)
    return times["MONAI"] / times["jit"], times["MONAI"] / times["eager"], float(error) / 250 * 1e6


def run() -> None:
    print_header("Temporaries with a pointwise function", "stride of 96", "temporaries / result")
    for stride in (96, 48, 24):
        function = jax.jit(partial(map_tiles, jnp.tanh, tile_size=(96,) * 3, stride=stride))
        stats: Any = function.lower(make_input(VOLUME)).compile().memory_analysis()
        print_row(stride, stats.temp_size_in_bytes / stats.output_size_in_bytes)
    print_header("A small U-Net", "input", "time / scan by hand")
    for shape, size in ((500, 700, 3), 128), ((80, 80, 64, 1), 32):
        tile, stride = (size,) * (len(shape) - 1), 3 * size // 4
        model = make_unet(len(tile), shape[-1])
        functions = {
            "ours": jax.jit(partial(map_tiles, model, tile_size=tile, stride=stride)),
            "peer": jax.jit(partial(scan_by_hand, model, tile, stride)),
        }
        times = run_benchmark(functions, make_input(shape), round_count=11)
        print_row(shape, times["ours"] / times["peer"])
    if importlib.util.find_spec("monai"):
        columns = "speed-up under jit", "eager speed-up", "difference, in millionths"
        print_header("Against MONAI", "input", "weights", *columns)
        for (shape, size), mode in itertools.product(
            [(IMAGE, 256), (VOLUME, 96)], ["uniform", "gaussian"]
        ):
            print_row(shape, mode, *compare_with_monai(shape, size, mode))
