"""Each rule of `batch_jit`, against plain `jit`, with all padding poisoned."""

import random
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CASES
from flax import nnx
from helpers import (
    IS_SWEEP,
    apply_with_vjp,
    arange,
    assert_close,
    assert_same,
    declared_jit,
    is_padded,
    sweep_only,
)
from jax import lax

import nnreshape as nr
from nnreshape import layers as nl

pytestmark = pytest.mark.usefixtures("poison")

TABLE = np.linspace(-1, 1, 28, dtype=np.float32).reshape(7, 4)
AXES = ("NWC", "WIO", "NWC")
KERNEL = np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 2, 2)


def key():
    return jax.random.key(0)


def data(size):
    """Floats, and integers from -2 to 9: with ties, and past the true size within the bucket."""
    rng = np.random.default_rng(size)
    return rng.normal(size=(size, 4)).astype(np.float32), rng.integers(-2, 10, size, np.int32)


def n(x):
    return x.shape[0]


def make_special_values(x):
    """Ties, both infinities and both signs of NaN, in columns of their own."""
    return jnp.stack(
        [
            x[:, 0].round(),
            jnp.full(n(x), -jnp.inf),
            jnp.where(x[:, 2] > 0, jnp.nan, jnp.inf),
            jnp.where(x[:, 3] > 0, -jnp.nan, -jnp.inf),
        ],
        axis=1,
    )


def matrices(x):
    m = x.reshape(-1, 2, 2)
    return m @ m.mT + jnp.eye(2)


def gram(x):
    return x @ x.T + jnp.eye(n(x))


def conv(x, kernel, **options):
    return lax.conv_general_dilated(x, kernel, (1,), "SAME", dimension_numbers=AXES, **options)


def conv_loss(kernel, x, groups=1):
    y = conv(x.reshape(-1, 2, 2), kernel[:, : 2 // groups], feature_group_count=groups)
    return jnp.tanh(y).sum()


def per_example(groups):
    gradient = jax.grad(lambda kernel, row: conv_loss(kernel, row[None], groups))
    return lambda x, y: jax.vmap(gradient, (None, 0))(KERNEL, x)


def update_carry(carry, row):
    return jnp.tanh(carry + row), carry * row


@jax.custom_vjp
def center_gradient(x):
    return x


center_gradient.defvjp(lambda x: (x, None), lambda _, g: (g - g.mean(0),))

DIFFERENTIABLE = {
    "statistics": lambda x, y: (x.mean(0), x.var(), x.std(0, ddof=1), jnp.cov(x.T)),
    "extremes": lambda x, y: (x.max(0), x.min(), jnp.median(x, 0), jnp.quantile(x, 0.3)),
    "softmax": lambda x, y: (jax.nn.softmax(x, 0), jax.nn.logsumexp(x), jnp.linalg.norm(x, axis=1)),
    "cumsum": lambda x, y: (x.cumsum(0), lax.cumsum(x, 0, reverse=True)),
    "sort": lambda x, y: (jnp.sort(x, 0), jnp.sort(x, 1), lax.top_k(x.T, 2)[0]),
    "gram": lambda x, y: (x @ x.T, x.T @ x, jnp.trace(x @ x.T), jnp.tril(x @ x.T) @ x),
    "diagonal": lambda x, y: (jnp.diag(x @ x.T), jnp.diag(x[:, 0]), jnp.eye(n(x)) @ x),
    "join": lambda x, y: (jnp.concatenate([x, TABLE, 2 * x]), jnp.concatenate([TABLE, x])),
    "halves": lambda x, y: jnp.split(jnp.concatenate([x, x**2]), 2),
    "stack": lambda x, y: (jnp.stack([x, -x]), jnp.unstack(x, axis=1), jnp.tile(x, (2, 2))),
    "mixup": lambda x, y: (x[::-1], jnp.roll(x, 1, 0), jnp.roll(x, -3, 0), jnp.roll(x, y[0], 0)),
    "slices": lambda x, y: (x[-1], x[0], x[1:], x[:-2], x[::2], x[: n(x) // 2], x[:4], x[-3:]),
    "strided": lambda x, y: (x[::-2], lax.slice(x, (1, 1), x.shape, (2, 2)), jnp.diff(x, axis=0)),
    "pad": lambda x, y: (jnp.pad(x, 2), lax.pad(x, 1.0, [(-1, 2, 1), (0, 1, 0)])),
    "pad by the size": lambda x, y: jnp.pad(TABLE, ((n(x), 1), (0, 0))) * x.sum(),
    "fold": lambda x, y: (x.ravel(), x.T.ravel(), (x @ x.T).ravel(), x.T.reshape(x.shape)),
    "fold and back": lambda x, y: jnp.tanh(x.T.reshape(-1, 1) * x.sum()).reshape(4, -1),
    "repeat": lambda x, y: (jnp.repeat(x, 3, 0), jnp.tile(x[0], n(x))),
    "labels": lambda x, y: (x[jnp.arange(n(x)), y], jnp.take_along_axis(x, y[:, None] % 4, 1)),
    "rows": lambda x, y: (x[y], x.at[y].get(mode="fill", fill_value=7), x.take(y, 0, mode="clip")),
    "unsigned rows": lambda x, y: (
        x[y.astype(jnp.uint8)],
        x.take(y.astype("uint32"), 0, mode="clip"),
    ),
    "embedding": lambda x, y: (x[:2][y], jnp.asarray(TABLE)[y] * x),
    "segments": lambda x, y: (jax.ops.segment_sum(x, y, 3), jax.ops.segment_sum(x, y, n(x))),
    "scatter": lambda x, y: (x.at[y].add(x), x.at[y].add(x, mode="clip"), x.at[y].max(-x)),
    "set": lambda x, y: (x.at[0].set(1), x.at[-1].set(x[0]), x.at[:, 1].set(x[:, 2])),
    "windows": lambda x, y: (x.at[1:].add(x[:-1]), x.at[: n(x) // 2, 1:].set(2), x.at[::2].add(1)),
    "one hot": lambda x, y: jax.vmap(lambda row, label: row.at[label].set(5))(x, y),
    "dynamic": lambda x, y: (
        lax.dynamic_slice_in_dim(x, y[0], 2),
        lax.dynamic_slice_in_dim(x, y[1], n(x) - 1),
        lax.dynamic_update_slice_in_dim(x, 2 * x[:1], y[0], 0),
        lax.dynamic_update_slice_in_dim(jnp.tile(x, (2, 1)), -x, y[1], 0),
    ),
    "a table as long as the batch": lambda x, y: (
        jnp.tile(TABLE, (2, 1)).at[jnp.arange(n(x))].add(x),
        jnp.tile(TABLE, (2, 1))[jnp.arange(n(x)) + y[0]] * x,
    ),
    "solve over rows": lambda x, y: jnp.linalg.solve(gram(x), x),
    "factor over rows": lambda x, y: (jnp.linalg.cholesky(gram(x)), jnp.linalg.slogdet(gram(x))[1]),
    "conv over rows": lambda x, y: [
        lax.conv_general_dilated(
            x[None, :, :2], x[:2].reshape(2, 2, 2), (stride,), padding, (spacing,), (2,), AXES
        )
        for stride, padding, spacing in [(2, "SAME", 1), (3, "SAME", 1), (2, [(3, -1)], 2)]
    ],
    "conv of two dynamic signals": lambda x, y: lax.conv_general_dilated(
        x.T[None], x.T[None, :, 1:], (1,), "SAME"
    ),
    "pool over rows": lambda x, y: [
        pool(x[None], (3,), (stride,), padding)
        for pool in (nnx.max_pool, nnx.min_pool, nnx.avg_pool)
        for stride, padding in [(2, "SAME"), (3, "SAME"), (1, [(2, 1)])]
    ],
    "fft over rows": lambda x, y: (
        abs(jnp.fft.fft2(x)),
        jnp.fft.ifft(x, axis=0).imag,
        jnp.fft.irfftn(jnp.fft.rfftn(x.T) ** 2, x.T.shape) / 9,
    ),
    "products": lambda x, y: (x.prod(0), x[:, :2].prod(), x.at[0].set(0).prod(0)),
    "running": lambda x, y: [
        f(x.round(), 0, reverse)
        for f in (lax.cummax, lax.cummin, lax.cumprod, lax.cumlogsumexp)
        for reverse in (False, True)
    ],
    "last row": lambda x, y: (x[n(x) - 1], x[n(x) // 2, 1], x[:, None].squeeze()),
    "density": lambda x, y: jax.scipy.stats.multivariate_normal.logpdf(x[:, 0], x[:, 1], gram(x)),
    "solve": lambda x, y: jnp.linalg.solve(matrices(x), x.reshape(-1, 2, 2)),
    "factor": lambda x, y: (jnp.linalg.cholesky(matrices(x)), jnp.linalg.slogdet(matrices(x))[1]),
    "spectra": lambda x, y: (jnp.linalg.eigvalsh(matrices(x)), jnp.linalg.svdvals(matrices(x))),
    "fft": lambda x, y: jnp.fft.irfft(jnp.fft.rfft(x) ** 2),
    "conv": lambda x, y: jax.grad(conv_loss)(KERNEL, x),
    "depthwise conv": lambda x, y: jax.grad(conv_loss)(KERNEL, x, 2),
    "per-example conv": per_example(1),
    "per-example depthwise conv": per_example(2),
    "a kernel for each row": lambda x, y: jax.vmap(partial(conv_loss, groups=2), (0, None))(
        x.reshape(-1, 2, 1, 2), x
    ),
    "pool": lambda x, y: (nnx.max_pool(x[..., None], (2,)), nnx.avg_pool(x[..., None], (3,))),
    "scan over rows": lambda x, y: (
        lax.scan(update_carry, x[0], x),
        lax.scan(update_carry, x[0], x, reverse=True),
    ),
    "scan over time": lambda x, y: lax.scan(lambda c, r: (c * r.mean() + r, c), x[:, 0], x.T),
    "cond": lambda x, y: lax.switch(y[0], [jnp.flip, jnp.sin, lambda x: x / n(x)], x),
    "named axis": lambda x, y: jax.vmap(
        lambda row: (row - lax.pmean(row, "b"), lax.psum(x[0], "b") / lax.axis_size("b")),
        axis_name="b",
    )(x),
    "remat": lambda x, y: jax.checkpoint(lambda x: jnp.sin(x - x.mean(0)))(x),
    "custom derivatives": lambda x, y: jax.nn.relu(center_gradient(x)),
    "the size within a call": lambda x, y: jax.jit(lambda: jnp.arange(n(x)).sum())() * x.sum(),
    "dropout": lambda x, y: jax.random.bernoulli(key(), 0.5, x.shape) * x,
}
OTHERS = {
    "awkward order": lambda x, y: (
        jnp.sort(make_special_values(x), 0),
        jnp.argsort(make_special_values(x), 0),
        jnp.argsort(make_special_values(x), 0, descending=True),
        lax.top_k(make_special_values(x).T, 2),
        lax.top_k(y, n(y) - 1),
    ),
    "awkward extremes": lambda x, y: [
        f(make_special_values(x), 0)
        for f in (jnp.argmax, jnp.argmin, jnp.max, jnp.min, jnp.nanmean, jnp.median)
    ],
    "cumulative": lambda x, y: [
        f(x, 0, reverse)
        for f in (lax.cummax, lax.cummin, lax.cumprod, lax.cumlogsumexp)
        for reverse in (False, True)
    ],
    "identities": lambda x, y: [
        f(v)
        for f in (jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.argmax, jnp.argmin, jnp.all, jnp.any)
        for v in (y, -abs(y) - 1, y.astype(jnp.uint8), y > 20, y < 20, y.astype(jnp.bfloat16))
    ],
    "named extremes": lambda x, y: jax.vmap(
        lambda row: lax.pmax(row, "b") - lax.pmin(row, "b"), axis_name="b"
    )(x),
    "bits": lambda x, y: [
        f(v, (0,)) for f in (lax.reduce_and, lax.reduce_or, lax.reduce_xor) for v in (y | 64, y > 0)
    ],
    "no infinity": lambda x, y: (-abs(x)).astype(jnp.float8_e4m3fn).argmax(0),
    "complex": lambda x, y: [f(x - 9j * x[::-1], 0) for f in (jnp.sum, jnp.max, jnp.min, jnp.sort)],
    "own reduction": lambda x, y: lax.reduce(
        (x[:, 0], y), (0.0, 1), lambda a, b: (a[0] + b[0], a[1] * b[1]), (0,)
    ),
    "confusion": lambda x, y: (
        jnp.zeros((4, 4)).at[y, x.argmax(1)].add(1),
        jnp.bincount(y, length=5),
    ),
    "last write wins": lambda x, y: (
        jnp.zeros(3).at[y % 3].set(x[:, 0]),
        x.at[y].mul(2).at[y].min(0),
    ),
    "unique": lambda x, y: (jnp.unique(y, size=3), jnp.nonzero(y > 3, size=2)),
    "bins": lambda x, y: jnp.histogram(x, jnp.linspace(-2, 2, 5)),
    "while": lambda x, y: lax.while_loop(lambda v: abs(v).mean() < 9, lambda v: 2 * v, x),
    "while for each row": lambda x, y: jax.vmap(
        lambda i, r: lax.while_loop(lambda c: c[0] < 9, lambda c: (c[0] + 1, c[1] + r), (i, r))
    )(y, x),
    "loop to the size": lambda x, y: lax.fori_loop(0, n(x), lambda i, c: c / 2 + x[i], x[0]),
    "map": lambda x, y: lax.map(jnp.sort, x),
    "decompositions": lambda x, y: [f(matrices(x)) for f in (jnp.linalg.qr, jnp.linalg.inv)],
    "pivots": lambda x, y: lax.linalg.lu_pivots_to_permutation(
        jnp.maximum(y % n(x), jnp.arange(n(x))), n(x)
    ),
    "approximate top k": lambda x, y: lax.approx_max_k(x, 2),
    "composite": lambda x, y: lax.composite(lambda x: x - x.mean(0), "test.center")(x),
    "complex reverse scans": lambda x, y: [
        f(x + 1j * x[::-1], 0, reverse=True) for f in (lax.cumlogsumexp, lax.cumprod, lax.cumsum)
    ],
    "searchsorted": lambda x, y: (
        jnp.searchsorted(jnp.sort(x[:, 0]), x[:, 1]),
        jnp.searchsorted(jnp.sort(y), jnp.arange(12), side="right"),
    ),
    "samples": lambda x, y: (
        jax.random.choice(key(), n(x), (3,)),
        jax.random.choice(key(), n(x), (2,), replace=False),
        jax.random.choice(key(), x, (3,), p=jax.nn.softmax(x[:, 0])),
        jax.random.permutation(key(), n(x)),
        jax.random.poisson(key(), 8 * abs(x)),
    ),
    "pooling tangents": lambda x, y: jax.jvp(
        lambda x: nnx.max_pool(x[None], (3,), (2,), "SAME"), (x,), (x**2,)
    ),
    "own pooling": lambda x, y: lax.reduce_window(x, 1.0, lax.mul, (2, 1), (2, 1), "SAME"),
    "tall matrices": lambda x, y: (
        jnp.linalg.qr(tall := jnp.concatenate([x, TABLE[:4] + jnp.eye(4)])),
        jnp.linalg.svdvals(tall),
        lax.linalg.lu(tall),
    ),
    "keys": lambda x, y: (
        keys := jax.random.split(key(), n(x)),
        jax.vmap(partial(jax.random.normal, shape=(2,)))(keys),
        jax.vmap(jax.random.fold_in)(keys[::-1], y),
    ),
    "draws": lambda x, y: (
        jax.random.normal(key(), (3, n(x), 2)),
        jax.random.beta(key(), 0.4, 0.4, (2, n(x))),
        jax.random.categorical(key(), x),
        jax.random.choice(key(), x, (3,)),
    ),
    "the size": lambda x, y: (n(x), x.size / 3, x * n(x) ** 2, jnp.full(n(x), 1.0)[::-1]),
    "nothing": lambda x, y: (x[:, :0], x[:0], x[:, :0].T.reshape(0, n(x)), x[2:].sum(0)),
}


def add_gradient(function):
    def loss(x, y):
        results = jax.tree.leaves(function(x, y))
        return sum(jnp.sin(result + index).sum() for index, result in enumerate(results))

    return lambda x, y: (function(x, y), jax.grad(loss)(x, y))


def check_against_jit(function, sizes=(5, 8, 2) if IS_SWEEP else (5, 2), tolerance=1e-4):
    """The first size must be padded, unless it is so small that a derived size may be 1."""
    step = declared_jit(function, buckets=8)
    for size in sizes:
        assert_close(step(*data(size)), jax.jit(function)(*data(size)), tolerance)
        assert size != sizes[0] or size < 5 or is_padded(step), step.explain_compilations()
    return step


@pytest.mark.parametrize("name", DIFFERENTIABLE | OTHERS)
def test_rule_gives_what_jit_gives(name):
    if name in OTHERS:
        check_against_jit(OTHERS[name])
    else:
        check_against_jit(add_gradient(DIFFERENTIABLE[name]), (5, 8, 2) if IS_SWEEP else (5,))


STEPS = [
    lambda v, y: jnp.tanh(v - v.mean(0)),
    lambda v, y: v[::-1],
    lambda v, y: jnp.roll(v, 2, 0),
    lambda v, y: jnp.concatenate([v, v[1:] ** 2]),
    lambda v, y: jnp.concatenate([TABLE[:2], v])[1:],
    lambda v, y: jnp.pad(v, ((1, 2), (0, 0)), constant_values=0.5)[::2],
    lambda v, y: v.T.reshape(v.shape),
    lambda v, y: jax.nn.softmax(v @ v.T) @ v,
    lambda v, y: jnp.sort(v, 0),
    lambda v, y: v.cumsum(0) / n(v),
    lambda v, y: v[y],
    lambda v, y: v.at[y].add(v[0]),
    lambda v, y: v.at[1:].set(v[:-1] / 2),
    lambda v, y: v - v.max(0) + v[-1],
    lambda v, y: jnp.repeat(v, 2, 0),
    lambda v, y: lax.scan(update_carry, v[0], v)[1],
    lambda v, y: nr.rearrange(jnp.stack([v, -v]), "k b (p q) -> (k b) (q p)", p=2),
    lambda v, y: v + jax.random.normal(key(), v.shape[::-1]).T,
]


@pytest.mark.parametrize("seed", range(20 if IS_SWEEP else 6))
def test_generated_programs_and_their_gradients(seed):
    rng = random.Random(seed)
    steps = rng.choices(STEPS, k=4)

    def program(x, y):
        for step in steps:
            x = step(x, y)
        return x

    check_against_jit(add_gradient(program), sizes=rng.sample(range(2, 9), 2), tolerance=1e-3)


@pytest.mark.filterwarnings("ignore:.* has compiled:nnreshape.RecompileWarning")
@pytest.mark.parametrize("seed", range(12 if IS_SWEEP else 4))
def test_generated_programs_with_every_axis_dynamic(seed):
    rng = random.Random(seed)
    steps = rng.choices([*STEPS[:4], *STEPS[5:-2], STEPS[-1]], k=4)  # two need 4 columns

    def program(x, y):
        for step in steps:
            x = step(x, y).T
        return x

    step = declared_jit(
        add_gradient(program), in_axes=("a b", "c"), buckets=dict.fromkeys("abc", 9)
    )
    for index in range(2):
        a, b, c = rng.sample(range(5 - 3 * index, 10), 3)
        args = np.sin(arange((a, b))), data(c)[1]
        assert_close(step(*args), jax.jit(add_gradient(program))(*args), 1e-3)
        assert index or is_padded(step), step.explain_compilations()


@sweep_only
@pytest.mark.parametrize("case", CASES, ids=lambda case: repr(case.layer))
def test_every_layer_and_its_gradient(case):
    step, x = partial(apply_with_vjp, case.layer), arange((3, *case.sample))
    results = declared_jit(step, buckets=4)(x)
    assert_same(results[0], case.reference(x))
    assert_close(results, jax.jit(step)(x))


@pytest.mark.parametrize(
    "layer",
    [
        nl.Patchify(8),
        nl.Patchify(3, stride=2),
        nl.Upsample(2),
        nl.Reduce("b (h 2) w c -> (b h) w c", "mean"),
        nl.Rearrange("b h w c -> h (w b c)"),
        nl.Chain(nl.Rearrange("b h w c -> (c b) (h w)"), nl.Permute((1, 0))),
        nl.Rearrange("b (h p) w c -> (w b h) (c p)", p=16),
    ],
    ids=repr,
)
def test_layers_large_enough_for_the_cpu_kernels(layer):
    step, x = partial(apply_with_vjp, layer), arange((5, 32, 32, 4)) % 17
    assert_close(declared_jit(step, buckets=8)(x), jax.jit(step)(x))


@pytest.mark.parametrize("pattern", ["(g b) h w -> b (w g h)", "(g b) h w -> (w b) (g h)"])
def test_kernel_may_split_and_merge_rows_that_are_not_contiguous(pattern):
    def step(x):
        return nr.rearrange(jnp.concatenate([x, -x]), pattern, g=2)

    x = arange((5, 64, 96))
    assert_same(declared_jit(step, buckets=8)(x), step(x))


def test_scatter_whose_window_covers_some_rows_and_has_no_index_for_them():
    numbers = lax.ScatterDimensionNumbers((1,), (1,), (1,))
    check_against_jit(lambda x, y: lax.scatter_add(x, jnp.array([[3], [0]]), x[1:, :2].T, numbers))


def test_empty_axis_may_be_padded_by_the_batch_size():
    check_against_jit(lambda x, y: jnp.pad(x[0, :0], (1, n(x)), constant_values=7))


def test_any_axis_may_vary():
    def step(x, lengths):
        return jnp.einsum("tbd,b->td", x, lengths), x.reshape(-1, 2), x.transpose(1, 0, 2)[::-1]

    x, lengths = arange((3, 5, 2)), arange((5,))
    assert_close(declared_jit(step, in_axes=(-2, 0))(x, lengths), jax.jit(step)(x, lengths))


def test_64_bits():
    with jax.enable_x64():
        for name in ("rows", "scatter", "statistics", "dynamic", "scan over rows", "fold"):
            x, y = data(5)
            args = x.astype(float), y.astype(int)
            function = add_gradient(DIFFERENTIABLE[name])
            assert_close(declared_jit(function)(*args), jax.jit(function)(*args), 1e-12)


def test_remat_keeps_its_barrier():
    gradient = jax.grad(lambda x: jax.checkpoint(jnp.sin)(x).sum())
    assert "optimization_barrier" in declared_jit(gradient).lower(data(5)[0]).as_text()


def test_scan_over_the_rows_skips_the_padding():
    seen = []
    declared_jit(lambda y: lax.map(lambda v: jax.debug.callback(seen.append, v), y))(np.arange(3))
    jax.effects_barrier()
    assert sorted(map(int, seen)) == [0, 1, 2]


UNSUPPORTED = {
    "eigh": lambda x: jnp.linalg.eigvalsh(x @ x.T),
    "pure_callback": lambda x: jax.pure_callback(np.sin, x, x),
    "scatter-add": lambda x: lax.scatter_add(
        x[0], x[:, :0].astype(int), x, lax.ScatterDimensionNumbers((1,), (), ())
    ),
    "random_bits": lambda x: jax.random.bits(jax.random.key(0, impl="rbg"), x.shape),
    "reduce": lambda x: lax.reduce(x[:, 0], 10.0, lax.add, (0,)),
}


@pytest.mark.parametrize("primitive", UNSUPPORTED)
def test_unsupported_primitive_compiles_exactly_and_reports_the_innermost_line(primitive):
    def function(x):
        return jax.jit(UNSUPPORTED[primitive])(2 * x)

    step, x = declared_jit(function), data(5)[0]
    assert_close(step(x), jax.jit(function)(x))
    report = step.explain_compilations()
    assert re.search(rf"batch = 5 .*\n.*`{primitive}`.* at {__file__}:\d+.*pad_batch", report)
    assert "2 * x" not in report


def test_primitive_without_a_rule_may_run_on_static_shapes():
    assert is_padded(
        check_against_jit(lambda x, y: jax.pure_callback(np.sin, x[0], x.mean(0)), sizes=[3])
    )


def test_dead_code_needs_no_rule():
    assert is_padded(
        check_against_jit(lambda x, y: (jnp.linalg.eigvalsh(x @ x.T), x.sum())[1], sizes=[3])
    )


def test_long_fft_keeps_its_precision():
    x = np.random.default_rng(0).normal(size=70_001).astype(np.float32)
    error = np.asarray(declared_jit(jnp.fft.rfft)(x)) - np.fft.rfft(x.astype(float))
    assert abs(error).max() < 1e-5 * len(x) ** 0.5
