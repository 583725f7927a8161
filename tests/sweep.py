"""Compares `batch_jit` with `jit` on the public functions of JAX, Flax and optax.

Each function is called with the first few argument patterns that it accepts, with every axis
dynamic and NaN in the padding. `make sweep` runs all of them, or those with the prefixes in `ARGS`;
`test_sweep.py` runs a sample. With `--masked` it compares `mask_inputs` instead.
"""

import inspect
import sys
import warnings
from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
import jax.scipy.cluster.vq
import jax.scipy.fft
import jax.scipy.integrate
import jax.scipy.ndimage
import jax.scipy.signal
import jax.scipy.stats
import numpy as np
import optax
from flax import nnx
from helpers import assert_close, is_padded
from jax import lax
from poison import poison_cotangents, poison_padding

from nnreshape import BatchError, batch_jit, mask_inputs

SIZES = (7, 5)
PATTERNS_PER_FUNCTION = 2
MODULES = {
    "jnp": jnp,
    "jnp.linalg": jnp.linalg,
    "jnp.fft": jnp.fft,
    "lax": lax,
    "lax.linalg": lax.linalg,
    "jax.nn": jax.nn,
    "jax.ops": jax.ops,
    "jax.random": jax.random,
    "jax.image": jax.image,
    "optax.losses": optax.losses,
    **{
        f"jax.scipy.{name}": getattr(jax.scipy, name)
        for name in ("special", "linalg", "signal", "ndimage", "fft", "integrate", "stats")
    },
    **{
        f"jax.scipy.stats.{name}": module
        for name, module in vars(jax.scipy.stats).items()
        if inspect.ismodule(module)
    },
}
# These use files, print, return uninitialized memory, or take or return no array.
EXCLUDED = {
    *("empty", "empty_like", "fromfile", "load", "save", "savez", "set_printoptions"),
    *(
        "printoptions",
        "array_repr",
        "array_str",
        "DotDimensionNumbers",
        "axis_index",
        "create_token",
    ),
}
# These take a Python sequence of arrays, or a few coefficients or bins. JAX would accept the batch
# there too, and unroll a loop over it, so they get only the patterns listed.
LISTS, COEFFICIENTS = ("list", "list, 0"), ("coefficients, x",)
RESTRICTED_PATTERNS = {
    **dict.fromkeys(("jnp.concat", "jnp.stack", "jnp.lexsort", "lax.stack"), LISTS),
    **dict.fromkeys(("jnp.polyval",), COEFFICIENTS),
    **dict.fromkeys(("jnp.histogram", "jnp.roll"), ("x", "x, 2")),
    "jnp.linalg.multi_dot": ("chain",),
    "lax.polynomial": ("x, list",),
    "lax.shape_as_value": ("shape",),
    "jnp.select": ("masks, list",),
    "jnp.unravel_index": ("i, shape",),
}


def make_key():
    return jax.random.key(0)


def make_matrices(x):
    """Symmetric and positive definite."""
    factors = x.reshape(-1, 2, 2)
    return factors @ factors.mT + jnp.eye(2)


# `x` has floats from 0.1 to 0.9 in the shape (n, 4), and `i` has integers from 0 to 3 in (n,).
PATTERNS = {
    "matrices": lambda f, x, i: f(make_matrices(x)),
    "x": lambda f, x, i: f(x),
    "x, axis=0": lambda f, x, i: f(x, axis=0),
    "x, x": lambda f, x, i: f(x, x[::-1]),
    "x, labels": lambda f, x, i: f(x, i),
    "x, x, x": lambda f, x, i: f(x, x[::-1] + 1, x**2 + 1),
    "x, 2": lambda f, x, i: f(x, 2),
    "x, axes": lambda f, x, i: f(x, (0,)),
    "x, permutation": lambda f, x, i: f(x, (1, 0)),
    "x, 0, 1": lambda f, x, i: f(x, 0, 1),
    "x, 1, 2, 3": lambda f, x, i: f(x, 1.0, 2.0, 3.0),
    "x, x.T": lambda f, x, i: f(x, x.T),
    "x, table": lambda f, x, i: f(x, jnp.arange(16.0).reshape(4, 4) % 3 + 4 * jnp.eye(4)),
    "x, mean, covariance": lambda f, x, i: f(x, x.mean(0), jnp.eye(4) + 0.1),
    "x, i, 0": lambda f, x, i: f(x, i[:, None], 0),
    "x, i, size": lambda f, x, i: f(x, i, x.shape[0]),
    "x, shape, method": lambda f, x, i: f(x, (x.shape[0], 6), "linear"),
    "matrices, matrices": lambda f, x, i: f(make_matrices(x), x.reshape(-1, 2, 2)),
    "vector": lambda f, x, i: f(x[:, 0]),
    "vector, vector": lambda f, x, i: f(x[:, 0], x[:, 1]),
    "vector, 3": lambda f, x, i: f(x[:, 0], 3),
    "three columns": lambda f, x, i: f(x[:, :3], x[:, 1:]),
    "list": lambda f, x, i: f([x, x**2]),
    "list, 0": lambda f, x, i: f([x, x**2], 0),
    "x, list": lambda f, x, i: f(x, [x, x**2]),
    "chain": lambda f, x, i: f([x, x.T, x]),
    "masks, list": lambda f, x, i: f([x < 0.3, x > 0.6], [x, -x]),
    "coefficients, x": lambda f, x, i: f(jnp.arange(3.0), x),
    "i, shape": lambda f, x, i: f(i, (2, 2)),
    "mask, x, x": lambda f, x, i: f(x > 0.5, x, -x),
    "i": lambda f, x, i: f(i),
    "i, size=3": lambda f, x, i: f(i, size=3),
    "i, i": lambda f, x, i: f(i, i[::-1] + 1),
    "i, 4": lambda f, x, i: f(i, 4),
    "bytes": lambda f, x, i: f(i.astype(jnp.uint8)),
    "complex": lambda f, x, i: f(x + 1j * x[::-1]),
    "key, shape": lambda f, x, i: f(make_key(), x.shape),
    "key, x": lambda f, x, i: f(make_key(), x),
    "key, x, x": lambda f, x, i: f(make_key(), x, x + 1),
    "key, scalar, shape": lambda f, x, i: f(make_key(), 3.0, shape=x.shape),
    "key, shape, 0, 9": lambda f, x, i: f(make_key(), x.shape, 0, 9),
    "key, size": lambda f, x, i: f(make_key(), x.shape[0]),
    "size": lambda f, x, i: f(x.shape[0]),
    "shape": lambda f, x, i: f(x.shape),
    "0, 1, size": lambda f, x, i: f(0.0, 1.0, x.shape[0]),
}
LAYERS = {
    "BatchNorm": lambda r: nnx.BatchNorm(2, rngs=r),
    "Bidirectional": lambda r: nnx.Bidirectional(
        *(nnx.RNN(nnx.GRUCell(2, 3, rngs=r), rngs=r) for _ in range(2)), rngs=r
    ),
    "Conv": lambda r: nnx.Conv(2, 3, 3, strides=2, rngs=r),
    "ConvTranspose": lambda r: nnx.ConvTranspose(2, 3, (3,), (2,), rngs=r),
    "Dropout": lambda r: nnx.Dropout(0.5, rngs=r),
    "Einsum": lambda r: nnx.Einsum("btd,de->bte", (2, 3), (3,), rngs=r),
    "Embed": lambda r: nnx.Sequential(lambda x: x.argmax(-1), nnx.Embed(2, 3, rngs=r)),
    "GroupNorm": lambda r: nnx.GroupNorm(2, 1, rngs=r),
    "InstanceNorm": lambda r: nnx.InstanceNorm(2, rngs=r),
    "LayerNorm": lambda r: nnx.LayerNorm(2, rngs=r),
    "Linear": lambda r: nnx.Linear(2, 3, rngs=r),
    "LinearGeneral": lambda r: nnx.LinearGeneral(2, (2, 3), rngs=r),
    "LoRALinear": lambda r: nnx.LoRALinear(2, 3, lora_rank=1, rngs=r),
    "MultiHeadAttention": lambda r: nnx.MultiHeadAttention(2, 2, 4, decode=False, rngs=r),
    "PReLU": lambda r: nnx.PReLU(),
    "RMSNorm": lambda r: nnx.RMSNorm(2, rngs=r),
    "SpectralNorm": lambda r: nnx.SpectralNorm(nnx.Linear(2, 3, rngs=r), rngs=r),
    "WeightNorm": lambda r: nnx.WeightNorm(nnx.Linear(2, 3, rngs=r), rngs=r),
    "avg_pool": lambda r: partial(nnx.avg_pool, window_shape=(2,), strides=(2,), padding="SAME"),
    "max_pool": lambda r: partial(nnx.max_pool, window_shape=(3,), strides=(2,), padding="SAME"),
    **{
        cell.__name__: lambda r, cell=cell: nnx.RNN(cell(2, 3, rngs=r), rngs=r)
        for cell in (nnx.GRUCell, nnx.LSTMCell, nnx.OptimizedLSTMCell, nnx.SimpleCell)
    },
}
LAYER_PATTERNS = {
    "dynamic batch": lambda make, x, i: make(nnx.Rngs(0))(x.reshape(-1, 2, 2)),
    "dynamic length": lambda make, x, i: make(nnx.Rngs(0))(x.reshape(-1, 2, 2).swapaxes(0, 1)),
}


def make_inputs(size):
    rng = np.random.default_rng(size)
    return rng.uniform(0.1, 0.9, (size, 4)).astype(np.float32), rng.integers(0, 4, size, np.int32)


def list_functions():
    functions = {
        f"{prefix}.{name}": function
        for prefix, module in MODULES.items()
        for name, function in vars(module).items()
        if callable(function) and not isinstance(function, type)
        if not name.startswith("_") and name not in EXCLUDED
    }
    return dict(sorted(functions.items())) | {f"nnx.{name}": f for name, f in LAYERS.items()}


def is_accepted(function):
    """Whether `jit` lowers `function` at every size, without a warning, to some array."""
    try:
        with warnings.catch_warnings(action="error"):
            results = [jax.eval_shape(function, *make_inputs(size)) for size in SIZES]
            jax.jit(function).lower(*make_inputs(SIZES[0]))
    except Exception:
        return False
    return bool(jax.tree.leaves(results[0]))


def add_gradient(function):
    def compute_loss(x, i):
        results = [y for y in jax.tree.leaves(function(x, i)) if jnp.iscomplexobj(y) or is_real(y)]
        return sum((jnp.cos(jnp.real(y)).sum() for y in results), 0.0)

    def is_real(y):
        return jnp.issubdtype(jnp.result_type(y), jnp.floating)

    return lambda x, i: (function(x, i), jax.grad(compute_loss)(x, i))


def generate_cases(name, function, has_gradient=True):
    """Steps of `(x, i)` that call `function`, with its gradient where JAX has one."""
    patterns = LAYER_PATTERNS if name.startswith("nnx.") else PATTERNS
    count = 0
    for label in RESTRICTED_PATTERNS.get(name, patterns):
        if label == "matrices" and "linalg" not in name:
            continue
        if is_accepted(step := partial(patterns[label], function)):
            is_differentiable = has_gradient and is_accepted(add_gradient(step))
            yield label, add_gradient(step) if is_differentiable else step
            if (count := count + 1) == PATTERNS_PER_FUNCTION:
                return


def compare_with_jit(function):
    """Raises unless the results agree. Returns the step."""
    step = batch_jit(function, in_axes=("rows columns", "rows"), buckets={"rows": 8, "columns": 6})
    inputs = make_inputs(SIZES[0])
    assert_close(step(*inputs), jax.jit(function)(*inputs), 1e-3)
    return step


def compare_with_loop(function):
    """`mask_inputs` and a gradient outside it, against `jit` at the counts 5, 1 and 0."""
    x, i = make_inputs(SIZES[0])

    def call_masked(x, i, mask):
        def apply(x, i):
            return mask_inputs(function)(x, i, where=mask)

        return add_gradient(apply)(x, i) if is_differentiable else (apply(x, i), x)

    is_differentiable = is_accepted(add_gradient(function))
    masked, reference = jax.jit(call_masked), jax.jit(function)
    for count in (5, 1, 0):
        mask = np.arange(len(x)) < count
        results, gradient = masked(np.where(mask[:, None], x, np.nan), i, mask)
        try:
            with warnings.catch_warnings(action="ignore"):
                expected = reference(x[:count], i[:count])
        except Exception:
            floats = [y for y in jax.tree.leaves(results) if jnp.issubdtype(y.dtype, jnp.inexact)]
            assert all((jnp.isnan(y) | (y == 0)).all() for y in floats), f"no NaN for {count}"
            continue
        valid = jax.tree.map(lambda y, e: y[*map(slice, jnp.shape(e))], results, expected)
        assert_close(*(jax.tree.map(np.asarray, as_data(y)) for y in (valid, expected)), 1e-3)
        if is_differentiable and count == 5:
            _, expected = jax.jit(add_gradient(function))(x[:count], i[:count])
            assert_close(gradient, jnp.pad(expected, ((0, len(x) - count), (0, 0))), 1e-3)


def as_data(tree):
    def convert(y):
        return jax.random.key_data(y) if jnp.issubdtype(y.dtype, jax.dtypes.prng_key) else y

    return jax.tree.map(convert, tree)


def run_case(case, is_masked):
    """The outcome, and its cause."""
    try:
        if is_masked:
            compare_with_loop(case)
            return "padded", ""
        step = compare_with_jit(case)
        return classify_padding(step), step.explain_compilations().partition("because")[2]
    except AssertionError as error:
        return "wrong", error
    except Exception as error:
        return "unpadded" if is_masked and isinstance(error, BatchError) else "raised", repr(error)


def classify_padding(step):
    if is_padded(step):
        return "padded"
    return "unpadded" if "rows =" in step.explain_compilations() else "columns specialized"


def main(arguments):
    prefixes = [argument for argument in arguments if argument != "--masked"]
    is_masked = prefixes != arguments
    (poison_cotangents if is_masked else poison_padding)(setattr)
    counts = Counter()
    for name, function in list_functions().items():
        if not name.startswith(tuple(prefixes or [""])):
            continue
        for label, case in generate_cases(name, function, not is_masked):
            outcome, detail = run_case(case, is_masked)
            counts[outcome] += 1
            if outcome not in ("padded", "columns specialized"):
                print(
                    f"{outcome}: {name}({label}): {' '.join(str(detail).split())[:300]}", flush=True
                )
        jax.clear_caches()
    print(dict(counts))
    return counts["wrong"] + counts["raised"] > 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
