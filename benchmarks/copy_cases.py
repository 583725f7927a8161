"""Generates permuting copies from the patterns of real models, in both directions."""

import math
import random
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp

from nnreshape.layers import Rearrange

LARGE, SMALL = (2e6, 8e6), (1e4, 1e6)  # bytes
DTYPES = ("float32", "float32", "bfloat16", "uint8")
WIDTHS = (16, 24, 32, 48, 64, 96, 116, 128, 192, 256, 384, 512)


class Case(NamedTuple):
    family: str
    pattern: str
    shape: tuple[int, ...]
    dtype: str
    sizes: dict[str, int]

    def __str__(self) -> str:
        return f"`{self.pattern}`, {self.shape}, {self.dtype}"


def sample_families(rng: random.Random) -> dict[str, tuple[list[str], dict[str, int]]]:
    """For each family, its patterns and sizes drawn for all axes but the batch `b`."""

    def grid(most: int, blocks: tuple[int, ...]) -> dict[str, int]:
        block = rng.choice(blocks)
        return {"h": rng.randint(4, most), "w": rng.randint(4, most), "p": block, "q": block}

    width, colours = rng.choice(WIDTHS), rng.choice([1, 3, 3, 4])
    image = {"h": rng.randint(7, 128), "w": rng.randint(7, 128)}
    return {
        "patches": (
            ["b (h p) (w q) c -> b (h w) (p q c)", "b c (h p) (w q) -> b (h w) (c p q)"],
            grid(40, (2, 4, 6, 7, 8, 14, 16, 32)) | {"c": colours},
        ),
        "tubelets": (
            ["b (t s) (h p) (w q) c -> b (t h w) (s p q c)"],
            grid(14, (4, 8, 16)) | {"t": rng.randint(2, 8), "s": 2, "c": 3},
        ),
        "windows": (
            ["b (h p) (w q) c -> (b h w) (p q) c", "b (p h) (q w) c -> (b h w) (p q) c"],
            grid(8, (4, 7, 8, 12)) | {"c": width},
        ),
        "pixel shuffle": (
            [
                "b h w (c p q) -> b (h p) (w q) c",
                "b h w (p q c) -> b (h p) (w q) c",
                "b (c p q) h w -> b c (h p) (w q)",
            ],
            grid(96, (2, 2, 3, 4)) | {"c": rng.choice([colours, width // 4])},
        ),
        "channel shuffle": (
            ["b h w (g c) -> b h w (c g)", "b (g c) h w -> b (c g) h w"],
            {"h": rng.randint(7, 56), "w": rng.randint(7, 56), "g": rng.choice([2, 3, 4, 8])}
            | {"c": rng.choice(WIDTHS[:8])},
        ),
        "heads": (
            ["b t (n d) -> b n t d", "b t (n d) -> (b n) t d", "b t (k n d) -> k b n t d"],
            {"t": rng.randint(16, 600), "n": rng.choice([2, 4, 6, 8, 12, 16]), "k": 3}
            | {"d": rng.choice([8, 16, 32, 64, 80, 128])},
        ),
        "channels first": (
            ["b h w c -> b c h w", "b h w c -> b (c h w)", "b c h w -> b (h w) c"],
            image | {"c": rng.choice([3, 3, 4, width, width])},
        ),
        "transpose": (["b t d -> b d t"], {"t": rng.randint(16, 1024), "d": width}),
    }


def generate_cases(seed: int, sizes_in_bytes: tuple[float, float] = LARGE) -> Iterator[Case]:
    rng = random.Random(seed)
    while True:
        family, (patterns, sizes) = rng.choice(list(sample_families(rng).items()))
        left, right = rng.choice(patterns).split(" -> ")[:: rng.choice([1, -1])]
        names = left.replace("(", " ").replace(")", " ").split()
        sizes, dtype = {name: sizes[name] for name in names if name != "b"}, rng.choice(DTYPES)
        low, high = sizes_in_bytes
        each = math.prod(sizes.values()) * jnp.dtype(dtype).itemsize
        sizes["b"] = round(low * (high / low) ** rng.random() / each)
        if low <= sizes["b"] * each <= high and sizes["b"] <= 512:
            grouping = Rearrange(f"{' '.join(names)} -> {left}")
            shape = grouping.output_shape([sizes[name] for name in names])
            yield Case(family, f"{left} -> {right}", shape, dtype, sizes)
