"""`map_tiles` against a NumPy loop."""

import itertools
import random
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import arange, assert_close, assert_same, count_compilations, cpu_only

import nnreshape as nr
from nnreshape import batch_jit, map_tiles


def blend_in_a_loop(function, x, tile, stride, weights, up, down):
    """For `x` of shape `(*spatial, channels)`. `function` scales sizes by `up / down`."""
    sizes = [max(n + -n % down, k) for n, k in zip(x.shape, tile, strict=False)]
    padded = np.zeros((*sizes, x.shape[-1]), x.dtype)
    padded[*map(slice, x.shape)] = x
    total = weight = 0
    starts = ([*range(0, n - k, s), n - k] for n, k, s in zip(sizes, tile, stride, strict=True))
    for start in itertools.product(*starts):
        y = function(padded[None, *map(slice, start, np.add(start, tile))])[0]
        before = np.array([*start, 0]) * up // down
        widths = np.c_[before, [*np.array(sizes) * up // down, y.shape[-1]] - before - y.shape]
        total += np.pad(y * weights[..., None], widths)
        weight += np.pad(np.ones_like(y) * weights[..., None], widths)
    return (total / weight)[*(slice(-(-n * up // down)) for n in x.shape[:-1])]


def mix_and_scale(tiles, up=1, down=1):
    """Each result depends on its position in the tile, so a wrong start changes it."""
    y = tiles - tiles.mean(tuple(range(1, tiles.ndim)), keepdims=True) + tiles.cumsum(1)
    for axis in range(1, y.ndim - 1):
        y = y.repeat(up, axis)[*[slice(None)] * axis, ::down]
    return y[..., :1] * np.float32([1, 2, 3]).reshape(*[1] * (y.ndim - 1), 3)


@pytest.mark.parametrize("seed", range(24))
def test_generated_geometries_equal_a_loop(seed):
    rng = random.Random(seed)
    rank, (up, down) = rng.randint(1, 3), rng.choice([(1, 1), (1, 1), (2, 1), (1, 2)])
    tile = tuple(down * rng.randint(1, 4) for _ in range(rank))
    stride = tuple(down * rng.randint(1, size // down) for size in tile)
    batch, is_first = rng.choice([(), (2,), (2, 1)]), rng.random() < 0.5
    x = np.sin(arange((*batch, *(rng.randint(1, 9) for _ in range(rank)), 2)))
    weights = 1.1 + np.cos(arange(tuple(size * up // down for size in tile)))
    function = partial(mix_and_scale, up=up, down=down)
    images = x.reshape(-1, *x.shape[len(batch) :])
    expected = np.array(
        [blend_in_a_loop(function, i, tile, stride, weights, up, down) for i in images]
    )

    def call(x):
        def apply_channels_first(tiles):
            return jnp.moveaxis(function(jnp.moveaxis(tiles, 1, -1)), -1, 1)

        options = {"stride": stride, "weights": weights, "batch_size": 1 + seed % 3}
        if not is_first:
            return map_tiles(function, x, tile, **options)
        x = jnp.moveaxis(x, -1, len(batch))
        y = map_tiles(apply_channels_first, x, tile, channels_first=True, **options)
        return jnp.moveaxis(y, len(batch), -1)

    actual = (jax.jit(call) if seed % 2 else call)(x)
    assert_close(actual, expected.reshape(*batch, *expected.shape[1:]).astype(np.float32), 1e-4)


@pytest.mark.parametrize("weights", ["uniform", "gaussian"])
@pytest.mark.parametrize("shape", [(13, 7, 2), (2, 3, 1), (0, 5, 5, 1), (0, 4, 1)])
def test_identity_returns_the_input(weights, shape):
    assert_close(map_tiles(lambda t: t, x := arange(shape), 4, stride=3, weights=weights), x)


def test_gaussian_weights():
    y = map_tiles(lambda t: 0 * t + t[:, :1], arange((12, 1)), (8,), stride=4, weights="gaussian")
    weights = np.maximum(np.exp(-0.5 * (np.arange(8) - 3.5) ** 2), 1e-3)
    assert_close(y[4:8, 0], np.float32(4 * weights[:4] / (weights[:4] + weights[4:])))


def test_pytree_results_and_their_dtypes():
    def function(tiles):
        return {"half": tiles.astype("bfloat16"), "coarse": (tiles[:, ::2, ::2] > 0,)}

    x = np.ones((40, 40, 1), np.float32)
    result = map_tiles(function, x, 36, stride=2)
    assert_same(result["half"], x.astype(jnp.bfloat16))
    assert_same(result["coarse"][0], x[::2, ::2])
    many = map_tiles(lambda t: t, np.ones((700, 1), jnp.bfloat16), (300,), stride=1)
    assert (many == 1).all()  # a sum in bfloat16 would stop at 256


def test_gradient_with_a_module_equals_that_of_the_whole_image():
    model, x = nnx.Conv(2, 3, (1, 1), rngs=nnx.Rngs(0)), np.sin(arange((1, 9, 11, 2)))

    def compute_gradients(apply):
        return nnx.grad(lambda model, x: jnp.sin(apply(model, x)).sum(), argnums=(0, 1))(model, x)

    tiled = partial(map_tiles, tile_size=4, stride=3, weights="gaussian", batch_size=5)
    assert_close(compute_gradients(tiled), compute_gradients(nnx.Conv.__call__), 1e-4)


def test_sizes_share_compilations_under_batch_jit(poison):
    def function(x):
        return map_tiles(mix_and_scale, x, 4, stride=3, weights="gaussian", batch_size=2)

    step = batch_jit(lambda x: jax.vjp(function, x)[1](function(x)), in_axes="b h w")
    for shape in [(3, 13, 12, 2), (2, 9, 7, 2), (2, 6, 11, 2)]:
        actual = step(x := np.sin(arange(shape)))
    assert_close(actual, jax.vjp(function, x)[1](function(x)), 1e-4)
    assert count_compilations(step) == 1, step.explain_compilations()


def test_eager_calls_compile_the_function_once_and_read_its_current_weights():
    model, names = nnx.Linear(1, 1, rngs=nnx.Rngs(0)), []

    def record_event(event, _, fun_name=None, **__):
        names.extend([fun_name] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(record_event)
    for size in range(5, 9):
        model.bias[...] += 1
        result = map_tiles(lambda tiles: model(tiles), np.zeros((size, 1), np.float32), (4,))
        assert (result == size - 4).all()
    jax.monitoring.unregister_event_duration_listener(record_event)
    assert sum("call_closure" in name for name in names) == 1


@cpu_only
@pytest.mark.parametrize("stride", [32, 8])
def test_temporaries_do_not_grow_with_the_overlap(stride):
    function = jax.jit(partial(map_tiles, jnp.tanh, tile_size=32, stride=stride))
    stats = function.lower(np.ones((500, 400, 1), np.float32)).compile().memory_analysis()
    assert stats.temp_size_in_bytes <= 1.2 * stats.output_size_in_bytes


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"stride": 5}, nr.InvalidShapeError, r"stride \(5, 5\) is above tile_size \(4, 4\)"),
        ({"weights": np.ones((4, 3))}, nr.SizeMismatchError, r"\(4, 3\).*\(4, 4\)"),
        ({"weights": np.tri(4)}, nr.InvalidShapeError, r"at \(0, 1\) with a total weight of 0"),
        ({"weights": -np.ones((4, 4))}, nr.InvalidShapeError, "at least 0"),
        ({"weights": "hann"}, nr.InvalidShapeError, "'uniform' or 'gaussian'"),
        ({"fun": lambda t: t[:, 1:]}, nr.SizeMismatchError, r"\(1, 4, 4, 1\) to \(1, 3, 4, 1\)"),
        ({"fun": lambda t: t[..., 0]}, nr.SizeMismatchError, "channel axis"),
        ({"fun": lambda t: t[:, ::2], "stride": 3}, nr.IndivisibleError, "multiple of that, not 3"),
        ({"fun": 3}, nr.InvalidShapeError, "must be a function"),
        ({"batch_size": 0}, nr.InvalidShapeError, "at least 1"),
        ({"tile_size": (4, 4, 4)}, nr.AxisError, "axes"),
    ],
)
def test_errors(options, kind, message):
    with pytest.raises(kind, match=f"^map_tiles.*{message}"):
        map_tiles(**{"fun": jnp.tanh, "x": arange((9, 9, 1)), "tile_size": 4} | options)


def test_zero_weights_are_accepted_where_another_tile_covers_them():
    x = arange((7, 1))
    assert_close(map_tiles(jnp.negative, x, (4,), stride=1, weights=np.array([1, 0, 1, 1])), -x)
    with pytest.raises(nr.TracedShapeError):
        jax.jit(lambda w: map_tiles(jnp.negative, x, (4,), weights=w))(np.ones(4))
