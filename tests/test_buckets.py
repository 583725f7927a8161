"""`buckets` by name, and `compile_buckets`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import arange, assert_close, assert_same, count_compilations, cpu_only, make_mesh
from jax.sharding import AxisType

from nnreshape import BatchError, InvalidShapeError, batch_jit

UNION = [{"b": 64, "t": 8}, {"b": 4, "t": (16, 128)}]


def center(x):
    return x * x.shape[1] - x.sum(1, keepdims=True)


@pytest.mark.parametrize(
    ("buckets", "shape", "expected"),
    [
        ({"b": (4, 8), "t": (16, 32)}, (5, 9), (8, 16)),
        ({"t": 20}, (17, 9), (32, 20)),
        ((6, 12), (7, 9), (12, 16)),
        (UNION, (5, 8), (64, 8)),
        (UNION, (3, 5), (4, 16)),
        (UNION, (4, 17), (4, 128)),
        (UNION, (1, 5), (1, 8)),
    ],
)
def test_smallest_covering_bucket_is_selected(buckets, shape, expected, poison):
    step, x = batch_jit(center, in_axes="b t", buckets=buckets), arange(shape)
    assert_same(step(x), center(x))
    assert step.lower(x).args_info[0][1][0].shape == expected


def test_recurring_shape_keeps_its_bucket():
    step = batch_jit(lambda x: (x @ x.T).sum(), buckets=512)
    for _ in range(60):
        step(np.ones((9, 512), np.float32))
    assert count_compilations(step) == 1


@pytest.mark.parametrize(
    ("buckets", "message"),
    [(UNION, "no entry of .* covers b = 5, t = 9"), ({"t": 8}, "t is 9, and the largest .* 8")],
)
def test_shape_above_the_buckets_raises(buckets, message):
    with pytest.raises(BatchError, match=message):
        batch_jit(center, in_axes="b t", buckets=buckets)(np.ones((5, 9)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"buckets": {"t": 8}}, "has the name 't', but in_axes declares only batch"),
        ({"in_axes": "b t", "buckets": [{"b": 8}, {"t": 8}]}, "the same names"),
        ({"in_axes": "b t", "buckets": [{"b": 8}, 8]}, "must be a dict"),
        ({"in_axes": "b t", "buckets": {}}, "must be a dict"),
        ({"in_axes": "b t", "buckets": {"b": None}}, "None for 'b'"),
        ({"in_axes": "b t", "buckets": {"b": 0}}, "at least 1"),
        ({"in_axes": "b t", "buckets": dict.fromkeys("bt", (*range(1, 100),))}, "limit is 4096"),
        ({"in_axes": ("_",), "buckets": 8}, "need a dynamic axis"),
    ],
)
def test_malformed_buckets_raise_at_once(options, message):
    with pytest.raises(InvalidShapeError, match=message):
        batch_jit(center, **options)


def branch(x):
    b, t = x.shape
    return center(x) * (2 if t % 2 else 3) + (b > t)


@cpu_only
@pytest.mark.parametrize("function", [center, branch])
@pytest.mark.parametrize("buckets", [{"b": (2, 4), "t": 6}, [{"b": 4, "t": 3}, {"b": 2, "t": 6}]])
def test_no_call_compiles_after_compile_buckets(function, buckets, compilations):
    step = batch_jit(function, in_axes="b t", buckets=buckets)
    step.compile_buckets(jax.ShapeDtypeStruct((1, 2), np.float32))
    compilations.clear()
    converters = np.asarray, jax.device_put, lambda x: jax.device_put(x, jax.devices()[0])
    for b, t, convert in itertools.product(range(1, 5), range(1, 7), converters):
        if isinstance(buckets, dict) or b <= 2 or t <= 3:
            assert_same(step(convert(x := arange((b, t)))), function(x))
    assert not compilations


@cpu_only
def test_compile_buckets_runs_nothing_and_skips_sizes_that_raise(compilations):
    def add_pairs(total, x, labels):
        total[...] += (x[1:].reshape(-1, 2) * labels.reshape(-1, 2)).sum()

    total, buckets = nnx.Variable(jnp.zeros((), "float32")), {"t": (5, 9), "u": 8}
    step = batch_jit(add_pairs, in_axes=(None, "t", "u"), buckets=buckets, donate_argnums=0)
    step.compile_buckets(total, np.ones(3), np.ones(2))
    assert total[...].item() == 0
    compilations.clear()
    for size in (2, 4, 6, 8):
        step(total, np.ones(size + 1), np.ones(size))
    assert (total.get_value().item(), compilations) == (20, [])
    with pytest.raises(TypeError, match="reshape"):
        step(total, np.ones(4), np.ones(3))


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_compile_buckets_with_sharding(axis_type, compilations):
    with jax.set_mesh(make_mesh(axis_type, data=4)):
        step = batch_jit(lambda x: center(x).std(), buckets=(3, 7), sharding=jax.P("data"))
        step.compile_buckets(arange((2, 3)))
        compilations.clear()
        for x in (arange((size, 3)) for size in range(1, 9)):
            assert_close(step(x), center(x).std())
    assert not compilations


def test_weights_on_another_device_compile_again_and_stay_there():
    step = batch_jit(jnp.multiply, in_axes=(None, 0), buckets=4)
    step.compile_buckets(np.float32(2), arange((2,)))
    result = step(jax.device_put(np.float32(2), device := jax.devices("cpu")[1]), arange((3,)))
    assert (result.tolist(), result.devices()) == ([0, 2, 4], {device})


IMPOSSIBLE = {
    "cannot cover every size, because .*- 8": (lambda x: 1 / (len(x) - 8) * x, {"buckets": 8}),
    r"cannot cover every size, because .*len\(x\)": (lambda x: x / len(x), {"buckets": 8}),
    "cannot cover every size, because `eigh`": (
        lambda x: jnp.linalg.eigvalsh(x @ x.T),
        {"buckets": 8},
    ),
    "too many cases to cover, because": (lambda x: int(x.shape[0] // 2), {"buckets": 1000}),
    "needs buckets, as in": (center, {}),
    "needs buckets for t": (center, {"in_axes": "b t", "buckets": 8}),
}


@pytest.mark.parametrize("message", IMPOSSIBLE)
def test_compile_buckets_raises_if_a_later_call_would_compile(message):
    function, options = IMPOSSIBLE[message]
    with pytest.raises(BatchError, match=message):
        batch_jit(function, **options).compile_buckets(np.ones((1, 2)))
