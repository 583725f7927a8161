"""Overlapping windows and their fold, against JAX's patch function and against a plain copy."""

import math
import random
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from statistics import geometric_mean
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from timing import SIZE_SCALE, make_input, print_header, print_row, run_benchmark

from nnreshape.layers import Patchify, Unpatchify

SEED = 1300  # the kernels were tuned on lower seeds
WAYS = ("windows", "their backward", "fold", "its backward")
GRIDS = {  # sizes and strides, by the number of spatial axes
    1: [(3, 1), (5, 2), (7, 1), (10, 5), (16, 8), (64, 16), (400, 160), (1024, 256)],
    2: [(2, 1), (3, 1), (3, 2), (4, 2), (5, 1), (5, 2), (7, 4), (8, 4), (11, 4), (16, 10)],
    3: [(2, 1), (3, 1), (3, 2), (4, 2), (8, 4)],
}


class Case(NamedTuple):
    batch: int
    image: tuple[int, ...]
    channels: int
    size: int
    stride: int
    channels_first: bool

    @property
    def shape(self) -> tuple[int, ...]:
        image, channels = self.image, self.channels
        return self.batch, *((channels, *image) if self.channels_first else (*image, channels))

    def __str__(self) -> str:
        first = ", channels first" * self.channels_first
        return f"{self.size} at stride {self.stride} of {self.shape}{first}"


def generate_cases(seed: int) -> Iterator[Case]:
    """Cases whose patches take 4 to 16 MB in float32."""
    rng = random.Random(seed)
    while True:
        rank, channels = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 2, 3, 4, 8, 16, 32, 64])
        size, stride = rng.choice(GRIDS[rank])
        counts = [
            rng.randint(*{1: (200, 4000), 2: (14, 64), 3: (6, 20)}[rank]) for _ in range(rank)
        ]
        image = tuple((n - 1) * stride + size + rng.randrange(stride) for n in counts)
        batch = int(rng.uniform(4e6, 16e6) / (4 * math.prod(counts) * size**rank * channels))
        if 1 <= batch <= 256:
            yield Case(batch * SIZE_SCALE, image, channels, size, stride, rng.random() < 0.25)


def extract_patches_with_jax(
    x: jax.Array, size: tuple[int, ...], stride: int, first: bool = False
) -> jax.Array:
    """In JAX's own order within a patch, `(c p q)`, so that it pays for no transpose."""
    space = "DHW"[-len(size) :]
    axes = (f"NC{space}" if first else f"N{space}C", f"OI{space}", f"N{space}C")
    y = jax.lax.conv_general_dilated_patches(
        x, size, [stride] * len(size), "VALID", None, None, axes
    )
    return y.reshape(len(x), -1, y.shape[-1])


def measure(case: Case, with_peer: bool = True) -> dict[str, tuple[float, float]]:
    """For each way, the time in plain copies of the patches, and the speed-up."""
    size = (case.size,) * len(case.image)
    options: dict[str, Any] = {"stride": case.stride, "channels_first": case.channels_first}
    patchify, fold = (
        Patchify(size, **options),
        Unpatchify(size, case.image, overlap="sum", **options),
    )
    x, y = make_input(case.shape), make_input(patchify.output_shape(case.shape))
    peer = partial(
        extract_patches_with_jax, size=size, stride=case.stride, first=case.channels_first
    )
    ways: list[tuple[Callable[..., Any], jax.Array]] = [
        (patchify, x),
        (jax.linear_transpose(patchify, x), y),
        (fold, y),
        (jax.linear_transpose(fold, y), x),
    ]
    implementations = {way: partial(jax.jit(f), a) for way, (f, a) in zip(WAYS, ways, strict=True)}
    times = run_benchmark(implementations | {"copy": partial(jax.jit(jnp.copy), y)}, round_count=11)
    peers = [math.nan] * 2
    if with_peer:  # a hundred times slower, so it gets a run of its own
        backward = partial(jax.jit(jax.linear_transpose(peer, x)), y)
        peers = [
            *run_benchmark(
                {"on": partial(jax.jit(peer), x), "back": backward}, round_count=3
            ).values()
        ]
    pairs = zip(WAYS, [*peers, *peers[::-1]], strict=True)
    return {way: (times[way] / times["copy"], seconds / times[way]) for way, seconds in pairs}


def run(seed: int = SEED, count: int = 30, with_peer: bool = True) -> None:
    cases = list(islice(generate_cases(seed), count))
    results = [measure(case, with_peer) for case in cases]
    for index, (title, find_worst) in enumerate([("time in plain copies", max), ("speed-up", min)]):
        print_header(f"Windows: {title}", "case", *WAYS)
        rows = [[result[way][index] for way in WAYS] for result in results]
        for case, row in zip(cases, rows, strict=True):
            print_row(case, *row)
        print_row("geometric mean", *map(geometric_mean, zip(*rows, strict=True)))
        print_row("worst", *map(find_worst, zip(*rows, strict=True)))
