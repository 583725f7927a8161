"""Each rule of `batch_jit` against `jit` at a full bucket, where no padding hides its own cost."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular
from timing import SIZE_SCALE, print_header, print_row, run_benchmark

from nnreshape import batch_jit
from nnreshape.layers import Patchify

type Function = Callable[[Any], Any]

MATRIX = 2048 * SIZE_SCALE, 1024
SQUARE = (768 * SIZE_SCALE,) * 2
VECTOR = (2**20 * SIZE_SCALE,)
IMAGES = 8 * SIZE_SCALE, 96, 96, 16
KERNEL = np.linspace(-1, 1, 9 * 16 * 16, dtype=np.float32).reshape(3, 3, 16, 16)
CONV_AXES = "NHWC", "HWIO", "NHWC"


def make_indices(x: Any) -> Any:
    return jnp.arange(x.shape[0]) * 7919 % x.shape[0]


def make_definite(x: Any) -> Any:
    return x + x.T + 200 * jnp.eye(x.shape[0])


def compute_triplet_loss(x: Any) -> Any:
    distances = x @ x.T
    return jax.nn.relu(distances[:, :, None] - distances[:, None, :] + 1).mean()


def convolve(x: Any, stride: int) -> Any:
    kernel = KERNEL * x[0, 0, 0, 0]  # so that the gradient has both convolutions
    return lax.conv_general_dilated(x, kernel, (stride,) * 2, "SAME", dimension_numbers=CONV_AXES)


def pool(x: Any, initial: float, function: Any, size: int, padding: str) -> Any:
    return lax.reduce_window(x, initial, function, (1, size, size, 1), (1, 2, 2, 1), padding)


def accumulate_rows(carry: Any, row: Any) -> Any:
    return jnp.tanh(carry + row), carry


# Every axis is dynamic, except for a last one of 16.
CASES: dict[str, tuple[tuple[int, ...], Function]] = {
    "elementwise": (MATRIX, lambda x: jnp.tanh(x) * x),
    "transpose": (MATRIX, lambda x: x.T),
    "sum": (MATRIX, lambda x: (x * x).sum(0)),
    "max": (MATRIX, lambda x: x.max(1)),
    "prod": (MATRIX, lambda x: (1 + x / 1000).prod(1)),
    "argmax": (MATRIX, lambda x: x.argmax(1)),
    "softmax": (MATRIX, jax.nn.softmax),
    "triplet loss": ((512, 16), compute_triplet_loss),
    "dot": (SQUARE, lambda x: x @ x.T),
    "cumsum": (MATRIX, lambda x: x.cumsum(1)),
    "cummax, reversed": (MATRIX, lambda x: lax.cummax(x, 1, reverse=True)),
    "sort": ((2**17 * SIZE_SCALE,), jnp.sort),
    "top_k": (VECTOR, lambda x: lax.top_k(x, 8)[0]),
    "reshape, merging": (IMAGES, lambda x: x.reshape(-1, 16)),
    "reshape, flattening": (MATRIX, jnp.ravel),
    "reshape, splitting": (MATRIX, lambda x: x.ravel().reshape(x.shape[::-1])),
    "slice": (MATRIX, lambda x: x[1:, :-1]),
    "slice, strided": (MATRIX, lambda x: x[::2, 1::2]),
    "slice, last rows": (MATRIX, lambda x: x[-100:]),
    "split": (MATRIX, lambda x: jnp.multiply(*jnp.split(x, 2, 1))),
    "concatenate": (MATRIX, lambda x: jnp.concatenate([x, 2 * x], 1)),
    "pad": (MATRIX, lambda x: jnp.pad(x, 3)),
    "reverse": (MATRIX, lambda x: x[::-1, ::-1]),
    "roll": (MATRIX, lambda x: jnp.roll(x, 5, 1)),
    "tile": (MATRIX, lambda x: jnp.tile(x, (1, 2))),
    "Patchify": (IMAGES, Patchify(4)),
    "gather": (MATRIX, lambda x: x[make_indices(x)]),
    "scatter": (MATRIX, lambda x: x.at[make_indices(x)].set(2 * x, unique_indices=True)),
    "scatter-add": (MATRIX, lambda x: jax.ops.segment_sum(x, make_indices(x), x.shape[0])),
    "update of a slice": (MATRIX, lambda x: x.at[1:, 2:].set(x[:-1, :-2])),
    "dynamic_slice": (MATRIX, lambda x: lax.dynamic_slice_in_dim(x, x[0].argmax(), 500)),
    "dynamic_update_slice": (
        MATRIX,
        lambda x: lax.dynamic_update_slice_in_dim(x, x[1000:], x[0].argmax(), 0),
    ),
    "convolution": (IMAGES, lambda x: convolve(x, 1)),
    "convolution, strided": (IMAGES, lambda x: convolve(x, 2)),
    "max pool": (IMAGES, lambda x: pool(x, -np.inf, lax.max, 3, "SAME")),
    "average pool": (IMAGES, lambda x: pool(x, 0.0, lax.add, 2, "VALID") / 4),
    "resize": (IMAGES, lambda x: jax.image.resize(x, (x.shape[0], 64, 64, 16), "bilinear")),
    "scan": (MATRIX, lambda x: lax.scan(accumulate_rows, x[0], x)[1]),
    "cond": (MATRIX, lambda x: lax.cond(x[0, 0] > 0, jnp.tanh, jnp.sin, x)),
    "random": (MATRIX, lambda x: x * jax.random.bernoulli(jax.random.key(0), 0.9, x.shape)),
    "cholesky": (SQUARE, lambda x: jnp.linalg.cholesky(make_definite(x))),
    "triangular solve": (SQUARE, lambda x: solve_triangular(make_definite(x), x)),
    "lu": (SQUARE, lambda x: jnp.linalg.solve(make_definite(x), x[0])),
    "qr": ((2**15 * SIZE_SCALE, 16), lambda x: jnp.linalg.qr(x)[0]),
    "batched eigh": ((2**11, 16), lambda x: jnp.linalg.eigvalsh(x[:, None] * x[..., None])),
    "fft": (MATRIX, lambda x: jnp.fft.rfft(x).real),
}


def add_gradient(function: Function) -> Function:
    return jax.grad(lambda x: jnp.square(function(x)).sum())


def measure(shape: tuple[int, ...], function: Function) -> tuple[float, float]:
    """Our time over `jit`'s, and our temporaries over the limit: twice its own, plus the input."""
    x = jax.random.normal(jax.random.key(0), shape)
    names = ["_" if size == 16 else f"n{size}_{axis}" for axis, size in enumerate(shape)]
    names = [names[0]] * 2 if shape == SQUARE else names
    buckets = {name: size for name, size in zip(names, shape, strict=True) if name != "_"}
    ours = batch_jit(function, in_axes=" ".join(names), buckets=buckets)
    steps: dict[str, Any] = {"ours": ours, "peer": jax.jit(function)}
    times = run_benchmark(steps, x, round_count=7)
    assert " = " not in ours.explain_compilations(), ours.explain_compilations()
    sizes = [
        step.lower(x).compile().memory_analysis().temp_size_in_bytes for step in steps.values()
    ]
    return times["ours"] / times["peer"], sizes[0] / (2 * sizes[1] + x.nbytes)


def run() -> None:
    results = {}
    for name, (shape, function) in CASES.items():
        results[name] = measure(shape, function)
        if name != "argmax":
            results[f"{name}, gradient"] = measure(shape, add_gradient(function))
    print_header("Rules, the slowest first", "rule", "time / jit", "temporaries / limit")
    for name in sorted(results, key=results.__getitem__, reverse=True):
        print_row(name, *results[name])
