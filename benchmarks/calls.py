"""What one call costs: eagerly, while tracing, without a copy, and through a view."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from typing import Any

import einops
import jax
import jax.numpy as jnp
import numpy as np
import psutil
from timing import make_input, print_header, print_row, run_benchmark

import nnreshape as nr
from nnreshape import layers as nl

IMAGE = (8, 16, 16, 12)
LAYERS: list[tuple[nl.Layer, tuple[int, ...], str, dict[str, int]]] = [
    (nl.Reshape((-1, 3072)), IMAGE, "b h w c -> b (h w c)", {}),
    (nl.Flatten(), IMAGE, "b h w c -> b (h w c)", {}),
    (nl.Unflatten(-1, (3, -1)), IMAGE, "b h w (g c) -> b h w g c", {"g": 3}),
    (nl.Squeeze(1), (8, 1, 256, 12), "b 1 t c -> b t c", {}),
    (nl.Unsqueeze(1), IMAGE, "b h w c -> b 1 h w c", {}),
    (nl.Permute((0, 3, 1, 2)), IMAGE, "b h w c -> b c h w", {}),
    (nl.PixelShuffle(2, mode="CRD"), IMAGE, "b h w (c p q) -> b (h p) (w q) c", {"p": 2, "q": 2}),
    (nl.PixelUnshuffle(2, mode="DCR"), IMAGE, "b (h p) (w q) c -> b h w (p q c)", {"p": 2, "q": 2}),
    (nl.Patchify(4), IMAGE, "b (h p) (w q) c -> b (h w) (p q c)", {"p": 4, "q": 4}),
    (
        nl.Unpatchify(4, 16),
        (8, 16, 192),
        "b (h w) (p q c) -> b (h p) (w q) c",
        {"h": 4, "p": 4, "q": 4},
    ),
    (nl.ChannelShuffle(3), IMAGE, "b h w (g c) -> b h w (c g)", {"g": 3}),
    (nl.Rearrange("b h w c -> b w (h c)"), IMAGE, "b h w c -> b w (h c)", {}),
    (nl.Custom(nr.View.transpose, (0, 2, 1, 3)), IMAGE, "b h w c -> b w h c", {}),
    (nl.Chain(nl.Permute((0, 3, 1, 2)), nl.Flatten()), IMAGE, "b h w c -> b (c h w)", {}),
]
MEMORY_CASES = [nl.Flatten(0), nl.Patchify(4), nl.Patchify(3, stride=2)]
VIEWS: list[tuple[str, tuple[int, ...], Callable[[Any], Any]]] = [
    (
        "crop to NCHW rows",
        (32, 224, 224, 3),
        lambda x: x[:, 16:-16, 16:-16].transpose((0, 3, 1, 2)).reshape((32, -1)),
    ),
    (
        "drop a token, merge heads",
        (32, 12, 197, 64),
        lambda x: x[:, :, 1:].transpose((0, 2, 1, 3)).reshape((32, 196, -1)),
    ),
    ("every second row, transposed", (4096, 4096), lambda x: x[::2].transpose((1, 0)).reshape(-1)),
    (
        "flip, channels first",
        (64, 28, 28, 96),
        lambda x: x[1:, :, ::-1].transpose((0, 3, 1, 2)).reshape((63, 96, -1)),
    ),
]


def run() -> None:
    run_small_calls()
    run_aliasing()
    run_views()
    run_offsets()
    run_tracing()
    run_many_shapes()


def run_small_calls() -> None:
    print_header(
        "Eager calls",
        "call",
        "µs at 12 kB",
        "speed-up at 12 kB",
        "µs at 98 kB",
        "speed-up at 98 kB",
    )
    calls: list[tuple[str, Callable[..., jax.Array], tuple[int, ...], str, dict[str, int]]] = [
        *[
            (type(layer).__name__, layer, shape, text, sizes)
            for layer, shape, text, sizes in LAYERS
        ],
        ("reshape", partial(nr.reshape, shape=(-1, 3072)), *LAYERS[0][1:]),
        ("rearrange", lambda x: nr.rearrange(x, "b h w c -> b (h w c)"), *LAYERS[0][1:]),
    ]
    for name, ours, shape, pattern, sizes in calls:
        cells: list[float] = []
        for x in (make_input((1, *shape[1:])), make_input(shape)):
            peers = {"einops": partial(einops.rearrange, pattern=pattern, **sizes)}
            if (ours(x).ravel() == x.ravel()).all():
                peers["jnp"] = partial(jnp.reshape, shape=ours(x).shape)
            times = run_benchmark({"ours": ours, **peers}, x)
            cells += times["ours"] * 1e6, min(times[peer] for peer in peers) / times["ours"]
        print_row(name, *cells)


def run_aliasing() -> None:
    print_header("Eager reshape of 256 MB", "option", "µs", "speed-up", "growth in memory, MB")
    x = make_input((64, 1024, 1024))
    peers = run_benchmark(
        {
            "jnp": partial(jnp.reshape, shape=(64, -1)),
            "einops": partial(einops.rearrange, pattern="a b c -> a (b c)"),
        },
        x,
        round_count=5,
    )
    options: list[dict[str, Any]] = [{"donate": True}]
    if jax.default_backend() == "cpu":
        options.append({"copy": False})
    for option in options:
        x = nr.reshape(nr.reshape(x, (64, -1), **option), (64, 1024, 1024), **option)  # compiles
        kept, times, before = [], [], get_resident_megabytes()
        for shape in [(64, -1), (64, 1024, 1024)] * 10:
            start = time.perf_counter()
            x = nr.reshape(x, shape, **option).block_until_ready()
            times.append(time.perf_counter() - start)
            kept.append(x)  # a copy would show as growth
        ours = statistics.median(times)
        print_row(option, ours * 1e6, min(peers.values()) / ours, get_resident_megabytes() - before)


def run_views() -> None:
    print_header("Eager slice, transpose and reshape", "steps", "MB", "speed-up over jnp")
    for name, shape, steps in VIEWS:
        x = make_input(shape)
        times = run_benchmark({"ours": partial(apply_to_view, steps), "jnp": steps}, x)
        print_row(name, x.nbytes / 1e6, times["jnp"] / times["ours"])


def apply_to_view(steps: Callable[[nr.View], nr.View], x: jax.Array) -> jax.Array:
    return steps(nr.view(x)).materialize()


def slice_and_transpose(offset: int, x: Any) -> Any:
    return x[offset : offset + 8].transpose((0, 3, 1, 2))


def run_offsets() -> None:
    print_header(
        "Batches cut from one array at 600 offsets, compilations included",
        "ms",
        "speed-up over jnp",
    )
    data, seconds = make_input((608, 32, 32, 3)), []
    for run_steps in (apply_to_view, lambda steps, x: steps(x)):
        start = time.perf_counter()
        for i in range(600):
            run_steps(partial(slice_and_transpose, i), data).block_until_ready()
        seconds.append(time.perf_counter() - start)
    print_row(seconds[0] * 1e3, seconds[1] / seconds[0])


def run_tracing() -> None:
    def measure_seconds(
        function: Callable[[jax.Array], jax.Array], batch: int, calls: int
    ) -> float:
        durations = []

        def traced(x: jax.Array) -> None:
            start = time.perf_counter()
            for _ in range(calls):
                function(x)
            durations.append((time.perf_counter() - start) / calls)

        jax.eval_shape(traced, jax.ShapeDtypeStruct((batch, 7, 7, 64), "float32"))
        return durations[0]

    print_header("While tracing", "Reshape on", "µs", "speed-up over jnp.reshape")
    layer, plain = nl.Reshape((-1, 3136)), partial(jnp.reshape, shape=(-1, 3136))
    for name, calls, first in (("a shape seen before", 50, 1000), ("a new shape", 1, 2000)):
        # Different sizes for the two, or the second would find JAX's own caches warm.
        pairs = [
            (measure_seconds(layer, n, calls), measure_seconds(plain, n + 1, calls))
            for n in range(first, first + 200, 2)
        ]
        ours, peer = map(statistics.median, zip(*pairs, strict=True))
        print_row(name, ours * 1e6, peer / ours)


def run_many_shapes() -> None:
    """Each in a new process, where no memory that was freed can be used again."""
    print_header("Growth in memory over 600 shapes of about 80 kB, called eagerly", "layer", "MB")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for layer, growth in zip(
            MEMORY_CASES, pool.map(measure_memory_growth, MEMORY_CASES), strict=True
        ):
            print_row(layer, growth)


def measure_memory_growth(layer: nl.Layer) -> float:
    layer(make_input((16, 16, 4)))
    start = get_resident_megabytes()
    for height, width in product(range(8, 108, 4), range(8, 104, 4)):
        shape = height, width, -(-18_000 // (height * width))
        layer(jax.device_put(np.zeros(shape, np.float32))).block_until_ready()
    return get_resident_megabytes() - start


def get_resident_megabytes() -> float:
    return float(psutil.Process().memory_info().rss / 1e6)
