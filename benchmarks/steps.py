"""Whole training steps around a permuting layer, against the same step written by hand."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import einops
import jax
import jax.numpy as jnp
from timing import SIZE_SCALE, make_input, print_header, print_row, run_benchmark
from windows import extract_patches_with_jax

from nnreshape import rearrange
from nnreshape.layers import Patchify

type Weights = list[jax.Array]
type Move = Callable[..., jax.Array]


def conv(x: jax.Array, kernel: jax.Array) -> jax.Array:
    axes = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=axes)


def vit_stem(move: Move, w: Weights, x: jax.Array) -> jax.Array:
    return jax.nn.gelu(move(x / 255, "b (h p) (w q) c -> b (h w) (p q c)", p=16, q=16) @ w[0])


def shufflenet_block(move: Move, w: Weights, x: jax.Array) -> jax.Array:
    shuffled = move(jax.nn.relu(x @ w[0]), "b h w (g c) -> b h w (c g)", g=3)
    return jax.nn.relu(x + shuffled @ w[1])


def pixel_shuffle_head(move: Move, w: Weights, x: jax.Array) -> jax.Array:
    image = move(conv(x, w[0]), "b h w (c p q) -> b (h p) (w q) c", p=3, q=3)
    return jnp.tanh(image)


def pixel_shuffle_block(move: Move, w: Weights, x: jax.Array) -> jax.Array:
    features = move(conv(x, w[0]), "b h w (c p q) -> b (h p) (w q) c", p=2, q=2)
    return conv(jax.nn.relu(features), w[1])


def attention(move: Move, w: Weights, x: jax.Array) -> jax.Array:
    q, k, v = (move(x @ kernel, "b t (h d) -> b h t d", h=6) for kernel in w[:3])
    return move(jax.nn.softmax(q @ k.mT / 8) @ v, "b h t d -> b t (h d)") @ w[3]


def flatten_head(move: Move, w: Weights, x: jax.Array) -> jax.Array:
    return move(jax.nn.relu(x @ w[0]), "b h w c -> b (c h w)") @ w[1]


def t2t_stem(cut: Move, w: Weights, x: jax.Array) -> jax.Array:
    tokens = jax.nn.gelu(cut(x, (7, 7), 4) @ w[0]).reshape(len(x), 55, 55, -1)
    return cut(tokens, (3, 3), 2) @ w[1]


def spectrogram_front_end(cut: Move, w: Weights, x: jax.Array) -> jax.Array:
    bands = jnp.log1p(jnp.square(cut(x, (400,), 160) @ w[0]))
    return cut(bands[..., None], (16, 16), 10) @ w[1]


def patches(x: jax.Array, size: tuple[int, ...], stride: int) -> jax.Array:
    return Patchify(size, stride=stride)(x)


PATTERNS: dict[str, Move] = {"ours": rearrange, "theirs": einops.rearrange}
WINDOWS: dict[str, Move] = {"ours": patches, "theirs": extract_patches_with_jax}
MODELS: list[tuple[Callable[..., jax.Array], tuple[int, ...], list[tuple[int, ...]]]] = [
    (vit_stem, (16, 224, 224, 3), [(768, 192)]),
    (shufflenet_block, (32, 28, 28, 96), [(96, 96)] * 2),
    (pixel_shuffle_head, (8, 64, 64, 32), [(3, 3, 32, 27)]),
    (pixel_shuffle_block, (8, 32, 32, 32), [(3, 3, 32, 128), (3, 3, 32, 3)]),
    (attention, (8, 197, 384), [(384, 384)] * 4),
    (flatten_head, (128, 7, 7, 64), [(64, 256), (12544, 10)]),
    (t2t_stem, (8, 224, 224, 3), [(147, 64), (576, 64)]),
    (spectrogram_front_end, (8, 64000, 1), [(400, 128), (256, 192)]),
]


def compile_step(model: Callable[..., jax.Array], w: Weights, x: jax.Array) -> tuple[Any, float]:
    def step(w: Weights, x: jax.Array) -> Weights:
        grads = jax.grad(lambda w: jnp.square(model(w, x)).mean())(w)
        return [weight - 1e-3 * grad for weight, grad in zip(w, grads, strict=True)]

    start = time.perf_counter()
    return jax.jit(step).lower(w, x).compile(), time.perf_counter() - start


def run() -> None:
    print_header(
        "Training steps",
        "step",
        "speed-up",
        "peak memory / theirs",
        "compile time / theirs",
        "noise",
    )
    for model, shape, weight_shapes in MODELS:
        w = [make_input(shape) / 1e4 for shape in weight_shapes]
        x = make_input((shape[0] * SIZE_SCALE, *shape[1:])) / 100
        make_implementations = WINDOWS if model in (t2t_stem, spectrogram_front_end) else PATTERNS
        builds = [
            {n: compile_step(partial(model, m), w, x) for n, m in make_implementations.items()}
            for _ in range(7)
        ]
        steps = {name: builds[0][name][0] for name in make_implementations} | {
            "again": builds[1]["theirs"][0]
        }
        compiling = {name: min(build[name][1] for build in builds) for name in make_implementations}
        memory = {
            name: get_peak_bytes(steps[name].memory_analysis()) for name in make_implementations
        }
        times = run_benchmark(steps, w, x, round_count=41)
        print_row(
            model.__name__.replace("_", " "),
            times["theirs"] / times["ours"],
            memory["ours"] / memory["theirs"],
            compiling["ours"] / compiling["theirs"],
            times["theirs"] / times["again"],
        )


def get_peak_bytes(stats: Any) -> int:
    return int(stats.argument_size_in_bytes + stats.output_size_in_bytes + stats.temp_size_in_bytes)
