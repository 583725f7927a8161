import copy
import pickle
from functools import partial

import cases
import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CASES
from flax import nnx
from helpers import IS_SWEEP, arange, assert_same

from nnreshape import InvalidShapeError, NotInvertibleError
from nnreshape import layers as nl


@pytest.fixture(params=CASES, ids=lambda case: repr(case.layer))
def case(request):
    return request.param


def data(case, *batch):
    return arange((*batch, *case.sample))


def list_transforms(case):
    """An eager call compiles each primitive, so outside a sweep only every fourth case has one."""
    is_eager = IS_SWEEP or any(case is other for other in CASES[::4])
    return [jax.jit, partial][: 1 + is_eager]


def test_every_layer_is_in_the_list():
    def leaves(kind):
        children = [c for c in kind.__subclasses__() if c.__module__.startswith("nnreshape")]
        return set().union(*map(leaves, children)) or {kind}

    assert {type(case.layer) for case in CASES} == leaves(nl.Layer)


@pytest.mark.parametrize("batch", [3, 1])
def test_values_eagerly_and_under_jit(case, batch):
    x = data(case, batch)
    assert_same(case.layer(jnp.asarray(x)), case.reference(x))
    assert_same(case.layer(x), case.reference(x))
    assert_same(jax.jit(case.layer)(x), case.reference(x))


def test_output_shape_and_an_empty_batch(case):
    _, *sample = case.reference(data(case, 1)).shape
    assert case.layer.output_shape((None, *case.sample)) == (None, *sample)
    assert_same(case.layer(jnp.zeros((0, *case.sample))), np.zeros((0, *sample), np.float32))


@pytest.mark.parametrize(
    "dtype", [bool, jnp.int4, jnp.uint8, jnp.bfloat16, jnp.complex64], ids=repr
)
def test_every_dtype(case, dtype):
    x = (data(case, 2) % 3).astype(dtype)
    if getattr(case.layer, "value", 0) < 0 and dtype in (bool, jnp.uint8):
        with pytest.raises(InvalidShapeError, match="cannot hold"):
            case.layer(x)
        return
    adds = getattr(case.layer, "overlap", None) or getattr(case.layer, "reduction", None)
    expected = case.reference(x.astype(np.complex64).real)
    if adds:
        dtype = getattr(jnp, adds)(x.astype(jnp.int8) if dtype == jnp.int4 else x).dtype
    assert_same(case.layer(x), expected.astype(dtype))


def test_derivatives(case):
    x = data(case, 2)
    y = case.reference(x)
    gradient = jax.grad(lambda x: (jax.checkpoint(case.layer)(x) * y).sum())

    def differentiate(x):
        return gradient(x), jax.jvp(case.layer, (x * 0,), (x,))[1]

    for transform in list_transforms(case):
        actual, tangent = transform(differentiate)(x)
        assert_same(actual, case.compute_gradient(x, y))
        assert_same(tangent, y - case.reference(x * 0))


def test_vmap_and_scan(case):
    xs = data(case, 3, 2)
    expected = np.stack([case.reference(x) for x in xs])

    def map_rows(xs, moved):
        scanned = jax.lax.scan(lambda _, x: (None, case.layer(x)), None, xs)[1]
        mapped = jax.vmap(case.layer)
        return mapped(xs[:0]), mapped(xs), jax.vmap(case.layer, in_axes=-1)(moved), scanned

    for transform in list_transforms(case):
        empty, *results = transform(map_rows)(xs, np.moveaxis(xs, 0, -1))
        assert_same(empty, expected[:0])
        for actual in results:
            assert_same(actual, expected)


def test_one_inverse_serves_every_batch_size(case):
    if case.loses_data:
        with pytest.raises(NotInvertibleError, match=type(case.layer).__name__ + "|inverse"):
            case.layer.inverse((None, *case.sample))
        return
    inverse = case.layer.inverse((None, *case.sample))
    for x in (data(case, 3), data(case, 1), data(case, 0)):
        assert_same(inverse(case.layer(x)), x)
    assert not jax.make_jaxpr(nl.Chain(case.layer, inverse))(data(case, 3)).eqns


def test_explain_says_whether_elements_move(case):
    x = data(case, 2)
    moves = not np.array_equal(case.reference(x).ravel(), x.ravel())
    assert ("elements move" if moves else "no element moves") in case.layer.explain(x.shape)


def test_layer_is_a_frozen_value(case):
    layer, x = case.layer, data(case, 1)
    for duplicate in (
        pickle.loads(pickle.dumps(layer)),
        copy.deepcopy(layer),
        eval(repr(layer), vars(nl) | vars(cases)),
        nnx.clone(layer),
        jax.tree.map(id, layer),
    ):
        assert duplicate == layer
        assert hash(duplicate) == hash(layer)
        assert_same(duplicate(x), case.reference(x))
        for name in [name for name in vars(duplicate) if not name.startswith("_")]:
            with pytest.raises(AttributeError, match="is fixed"):
                setattr(duplicate, name, 1)
            with pytest.raises(AttributeError, match="is fixed"):
                delattr(duplicate, name)
    assert [other.layer for other in CASES].count(layer) == 1


def test_in_an_nnx_model(case):
    x, model = data(case, 2), nnx.Sequential(case.layer, jnp.negative)
    model.eval()
    assert_same(nnx.jit(lambda model, x: model(x))(model, x), -case.reference(x))
    assert not nnx.state(model)
    assert not jax.tree.leaves(model)
    assert type(case.layer).__name__ in nnx.tabulate(model, x, console_kwargs={"width": 200})


def test_in_linen_haiku_and_equinox_models(case):
    x, key = data(case, 2), jax.random.key(0)
    expected = case.reference(x)
    y, variables = nn.Sequential([case.layer]).init_with_output(key, x)
    assert_same(y, expected)
    assert not variables
    assert_same(hk.transform(lambda x: hk.Sequential([case.layer])(x)).apply({}, key, x), expected)
    assert_same(eqx.filter_jit(eqx.nn.Sequential([case.layer]))(x, key=key), expected)
