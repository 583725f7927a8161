"""Data, random shapes and comparisons that many tests share."""

import math
import os
import re
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pytest

from nnreshape import batch_jit

# `make sweep` runs the same tests on more sizes and seeds.
IS_SWEEP = "NNRESHAPE_SWEEP" in os.environ
# A bare `batch_jit` runs its first call at the exact shape. This one pads from the first call.
declared_jit = partial(batch_jit, in_axes=0)
sweep_only = pytest.mark.skipif(not IS_SWEEP, reason="only make sweep runs it")
cpu_only = pytest.mark.skipif(jax.default_backend() != "cpu", reason="specific to the CPU backend")


def arange(shape, dtype=np.float32):
    return np.arange(math.prod(shape)).reshape(shape).astype(dtype)


def assert_same(actual, expected):
    assert isinstance(actual, jax.Array)
    np.testing.assert_array_equal(np.asarray(actual), np.asarray(expected), strict=True)


def assert_close(actual, expected, tolerance=1e-5):
    """Two pytrees agree in structure and type, and in value to rounding."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype, jax.typeof(a).weak_type) == (
            b.shape,
            b.dtype,
            jax.typeof(b).weak_type,
        )
        if jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        a, b = (np.asarray(x).astype(np.complex128) for x in (a, b))
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def apply_with_vjp(function, x):
    y, pull_back = jax.vjp(function, x)
    return y, pull_back(y)


def sample_shape(rng, sizes=(1, 2, 2, 3, 4, 6), max_rank=4):
    return tuple(rng.choice(sizes) for _ in range(rng.randint(0, max_rank)))


def sample_reshape(rng, shape):
    """Another shape with as many elements."""
    count = math.prod(shape)
    sizes = [1] * rng.randint(1, 4)
    if count == 0:
        sizes = [rng.randint(0, 3) for _ in sizes] + [0]
    prime = 2
    while count > 1:
        if count % prime:
            prime += 1
        else:
            count //= prime
            sizes[rng.randrange(len(sizes))] *= prime
    return tuple(sizes)


def sample_axes(rng, ndim):
    return tuple(rng.sample(range(ndim), ndim))


def sample_index(rng, shape):
    def item(size):
        if size and rng.random() < 0.15:
            return rng.randrange(-size, size)
        ends = [None] * 3 * (size + 1) + list(range(-size - 1, size + 2))
        return slice(rng.choice(ends), rng.choice(ends), rng.choice([None, None, 2, -1, -2, 3]))

    items = [item(size) for size in shape]
    start = rng.randint(0, len(items))
    items[start : rng.randint(start, len(items))] = [...]
    if rng.random() < 0.3:
        items.insert(rng.randint(0, len(items)), None)
    return tuple(items)


def sample_view_op(rng, shape):
    """A function that does one random thing to a NumPy array, a view or a layout of this shape."""
    kind = rng.randrange(3)
    if kind == 0:
        index = sample_index(rng, shape)
        return lambda x: x[index]
    if kind == 1:
        axes = sample_axes(rng, len(shape))
        return lambda x: x.transpose(axes)
    target, order = sample_reshape(rng, shape), rng.choice("CCF")
    return lambda x: x.reshape(target, order=order)


def compute_offsets(layout):
    """The buffer position of each element, which for an arange buffer is also its value."""
    indices = np.indices(layout.shape)
    return layout.offset + sum((i * s for i, s in zip(indices, layout.strides, strict=True)), 0)


def copy_aligned(array):
    """A copy at an address that XLA's CPU backend would adopt without copying."""
    raw = np.empty(array.nbytes + 64, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, raw, -raw.ctypes.data % 64)
    copy[...] = array
    return copy


def make_mesh(kind, **sizes):
    devices = jax.devices("cpu")[: math.prod(sizes.values())]
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes), devices=devices)


def list_primitives(function, x):
    """The names of the primitives that `function` traces to."""
    return [equation.primitive.name for equation in jax.make_jaxpr(function)(x).eqns]


def start_python(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def read_output(process):
    try:
        out, err = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out


def count_compilations(step):
    return int(re.search(r": (\d+) compilation", step.explain_compilations())[1])


def is_padded(step):
    """Whether every compilation of `step` so far serves a range of sizes."""
    entries = re.findall(r"^ *\d+\. (.*)", step.explain_compilations(), re.MULTILINE)
    return bool(entries) and not any(re.search(r"exact|= \d+[ ,]", entry) for entry in entries)
