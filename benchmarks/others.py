"""Pads, crops, rolls, repeats, reductions and packs, against the best of einops and `jnp`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import einops
import jax
import jax.numpy as jnp
from timing import SIZE_SCALE, make_input, print_header, print_row, run_benchmark

import nnreshape as nr
from nnreshape import layers as nl

type Function = Callable[[Any], Any]
WINDOWS = "b (h p) (w q) c -> b (h w) (p q c)"
SIZES = {"small": (2, 12, 12, 8), "large": (12 * SIZE_SCALE, 60, 60, 48)}


def pad_spatial_axes(x: jax.Array, *widths: tuple[int, int]) -> Any:
    return jnp.pad(x, [(0, 0), *widths, (0, 0)])


def shifted_windows(x: jax.Array) -> Any:
    padded = pad_spatial_axes(x, (0, -x.shape[1] % 7), (0, -x.shape[2] % 7))
    return einops.rearrange(jnp.roll(padded, (-3, -3), (1, 2)), WINDOWS, p=7, q=7)


def resize(x: jax.Array) -> Any:
    batch, height, width, channels = x.shape
    return jax.image.resize(x, (batch, 2 * height, 2 * width, channels), "nearest")


def make_reduce_case(pattern: str, reduction: Any) -> tuple[Function, list[Function]]:
    peer = partial(einops.reduce, pattern=pattern, reduction=reduction)
    return nl.Reduce(pattern, reduction), [peer]


def make_repeat_case(pattern: str) -> tuple[Function, list[Function]]:
    return nl.Repeat(pattern), [partial(einops.repeat, pattern=pattern)]


def make_function_case(work: Callable[[Any, jax.Array], Any]) -> tuple[Function, list[Function]]:
    return partial(work, nr), [partial(work, einops)]


BENCHMARKS: dict[str, tuple[Function, list[Function]]] = {
    "Upsample": (
        nl.Upsample(2),
        [
            partial(einops.repeat, pattern="b h w c -> b (h 2) (w 2) c"),
            lambda x: x.repeat(2, 1).repeat(2, 2),
            resize,
        ],
    ),
    "Repeat, heads": make_repeat_case("b t h d -> b t (h 4) d"),
    "Repeat, last axis": make_repeat_case("b h w c -> b h w (c 2)"),
    "Reduce, max pool": make_reduce_case("b (h 2) (w 2) c -> b h w c", "max"),
    "Reduce, mean pool": make_reduce_case("b (h 2) (w 2) c -> b h w c", "mean"),
    "Reduce, global mean": make_reduce_case("b h w c -> b c", "mean"),
    "Pad": (nl.Pad(2), [lambda x: pad_spatial_axes(x, (2, 2), (2, 2))]),
    **{
        f"Pad, {mode}": (
            nl.Pad(2, mode=mode),
            [partial(jnp.pad, pad_width=((0, 0), (2, 2), (2, 2), (0, 0)), mode=mode)],
        )
        for mode in ("edge", "reflect", "wrap")
    },
    "PadToMultiple": (
        nl.PadToMultiple(8),
        [lambda x: pad_spatial_axes(x, (0, -x.shape[1] % 8), (0, -x.shape[2] % 8))],
    ),
    "PadOrCrop": (
        nl.PadOrCrop((10, 64)),
        [
            lambda x: pad_spatial_axes(
                x[:, (x.shape[1] - 10) // 2 :][:, :10], (0, 0), ((64 - x.shape[2]) // 2,) * 2
            )
        ],
    ),
    "Crop": (nl.Crop(2), [lambda x: x[:, 2:-2, 2:-2]]),
    "CenterCrop": (
        nl.CenterCrop((10,)),
        [lambda x: x[:, :, x.shape[2] // 2 - 5 : x.shape[2] // 2 + 5]],
    ),
    "Roll": (nl.Roll(-3, (1, 2)), [partial(jnp.roll, shift=(-3, -3), axis=(1, 2))]),
    "Flip": (nl.Flip(2), [partial(jnp.flip, axis=2)]),
    "pad, roll, patches": (
        nl.Chain(nl.PadToMultiple(7), nl.Roll(-3, (1, 2)), nl.Patchify(7)),
        [shifted_windows],
    ),
    "pack": make_function_case(lambda library, x: library.pack([x, x], "b * c")[0]),
    "unpack": make_function_case(lambda library, x: library.unpack(x, [(), (-1,)], "b * w c")),
    "stack": make_function_case(
        lambda library, x: library.rearrange([x, x, x], "n b h w c -> b h w (n c)")
    ),
}


def compute_speedup(ours: Function, peers: list[Function], x: Any) -> float:
    times = run_benchmark(
        {str(index): f for index, f in enumerate([ours, *peers])}, x, round_count=15
    )
    return min(list(times.values())[1:]) / times["0"]


def backward(function: Function, x: jax.Array) -> Function:
    pull_back = jax.jit(lambda x, y: jax.vjp(function, x)[1](y))
    return partial(pull_back, x)


def run() -> None:
    ways = [f"{way}, {size}" for size in SIZES for way in ("eager", "jit", "backward")]
    print_header("Other moves: speed-up over the best peer", "work", *ways)
    for name, (ours, peers) in BENCHMARKS.items():
        cells = []
        for x in map(make_input, SIZES.values()):
            cells += [
                compute_speedup(ours, peers, x),
                compute_speedup(jax.jit(ours), list(map(jax.jit, peers)), x),
                compute_speedup(backward(ours, x), [backward(peer, x) for peer in peers], ours(x)),
            ]
        print_row(name, *cells)
    print_header("Upsample by 2, backward", "input", "speed-up over jax.image.resize")
    for shape in [(12, 60, 60, 48), (8, 128, 128, 3), (32, 16, 16, 256), (16, 200, 200, 1)]:
        x, layer = make_input(shape), nl.Upsample(2)
        print_row(shape, compute_speedup(backward(layer, x), [backward(resize, x)], layer(x)))
