import random
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import arange, assert_same, list_primitives, sample_reshape, sample_shape

import nnreshape as nr
from nnreshape.layers import Flatten, Reshape
from nnreshape.runtime import dispatch

DTYPES = [bool, jnp.int4, jnp.uint4, jnp.uint8, jnp.int32, jnp.float16, jnp.bfloat16, jnp.complex64]
DTYPES += [jnp.float8_e4m3fn, jnp.float8_e5m2]


def flip_and_slice(x):
    return x[:, ::-2].transpose((1, 0)).reshape(-1)


@pytest.mark.parametrize("order", "CF")
def test_values_agree_with_numpy(order):
    rng = random.Random(order)
    for _ in range(60):
        x = arange(sample_shape(rng, (0, 1, 2, 2, 3, 3, 4, 6)))
        shape = sample_reshape(rng, x.shape)
        assert_same(nr.reshape(jnp.asarray(x), shape, order=order), x.reshape(shape, order=order))


@pytest.mark.parametrize("rows", [4, 0])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_keeps_its_type_and_values(dtype, rows):
    a = (arange((rows, 6), int) % 7).astype(dtype)
    for x in (a, jnp.asarray(a)):
        for order in "CF":
            assert_same(nr.reshape(x, (3, -1), order=order), a.reshape((3, -1), order=order))
        assert_same(flip_and_slice(nr.view(x)).materialize(), flip_and_slice(a))


@pytest.mark.parametrize("rows", [4, 0])
def test_prng_keys_keep_their_type_and_order(rows):
    keys = jax.random.split(jax.random.key(0), (rows, 6))
    data, index = np.asarray(jax.random.key_data(keys)).reshape(-1, 2), arange((rows, 6), int)
    for result, expected in [
        (nr.reshape(keys, -1, order="F"), index.ravel("F")),
        (flip_and_slice(nr.view(keys)).materialize(), flip_and_slice(index)),
    ]:
        assert result.dtype == keys.dtype
        assert_same(jax.random.key_data(result), data[expected])


@pytest.mark.parametrize("shape", [(2, 3), (0, 3)])
def test_weak_types_stay_weak(shape):
    x = jnp.full(shape, 1.0)
    assert nr.reshape(x, -1).weak_type
    assert nr.reshape(x, -1, order="F").weak_type
    assert nr.reshape(x, shape, copy=True).weak_type
    assert flip_and_slice(nr.view(x)).materialize().weak_type
    assert nr.reshape(2.0, (1, 1)).weak_type


def test_numpy_dtypes_follow_the_x64_setting():
    a = arange((2, 3), np.float64) / 3
    assert_same(nr.reshape(a, -1), a.ravel().astype(np.float32))
    assert nr.view(a).dtype == np.float32
    with jax.enable_x64():
        assert_same(nr.reshape(a, -1, order="F"), a.ravel("F"))


def test_param_is_accepted():
    x = arange((2, 3))
    param = nnx.Param(jnp.asarray(x))
    assert_same(Flatten(0)(param), x.ravel())
    assert_same(nnx.jit(lambda p: nr.reshape(p, -1, order="F"))(param), x.ravel("F"))
    assert_same(nr.view(param).transpose().materialize(), x.T)


def test_eager_call_compiles_once(compilations):
    x = jax.device_put(arange((7, 11, 3)))
    for _ in range(3):
        nr.reshape(x, (None, -1), order="F")
        Reshape((11, -1))(x)
        nr.view(x)[1:].transpose().materialize()
    assert len(compilations) == 3


def test_jitted_layer_is_the_program_of_jnp_reshape():
    x = jnp.zeros((8, 4, 4))

    def lower_to_text(function):
        return jax.jit(lambda x: function(x)).lower(x).as_text()

    expected = lower_to_text(lambda x: jnp.reshape(x, (8, 16)))
    assert lower_to_text(Flatten()) == lower_to_text(Reshape((-1, 16))) == expected
    assert list_primitives(Reshape((None, 4, 4)), x) == []


def test_jit_can_be_disabled():
    with jax.disable_jit():
        assert_same(
            nr.reshape(jnp.asarray(arange((5, 3))), -1, order="F"), arange((5, 3)).ravel("F")
        )


def test_caches_are_bounded_and_free_what_they_drop():
    x = jnp.arange(6)
    nr.reshape(x, (2, 3))
    client = x.device.client
    before = len(client.live_executables())
    for size in range(dispatch.MAX_CACHED_PLANS):
        dispatch.get_executable(Flatten(0)._call_spec, (size, 2)).get_compiled()
    assert dispatch.get_executable.cache_info().currsize == dispatch.MAX_CACHED_PLANS
    assert len(client.live_executables()) < before


def test_threads_get_their_own_results():
    def run_worker(seed):
        x = arange((seed % 7 + 1, 6)) + seed
        assert_same(nr.reshape(jnp.asarray(x), (3, -1), order="F"), x.reshape((3, -1), order="F"))
        return seed

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run_worker, range(300))) == list(range(300))


@pytest.mark.parametrize(
    "value", [1700000000000, -(2**31) - 1, 2**31, np.uint64(2**32), 1e300, -1e300, 1e300j]
)
def test_number_that_does_not_fit_is_an_error_that_names_x64(value):
    a = np.array([[value, 0], [0, 0]], np.asarray(value).dtype)
    calls = [
        lambda: nr.reshape(value, -1),
        lambda: nr.reshape(a, -1),
        lambda: nr.rearrange(a.astype(a.dtype.newbyteorder()).T, "a b -> (b a)"),
        lambda: jax.jit(lambda: Flatten(0)(a))(),
        lambda: nr.view(a)[0].materialize(),
    ]
    for call in calls:
        with pytest.raises(TypeError, match=r"does not fit.*x64"):
            call()
    assert not nr.view(a)[1].materialize().any()
    with jax.enable_x64():
        assert [call()[0].item() for call in calls] == [value] * len(calls)


def test_extremes_that_fit_are_kept():
    for a in (np.array([2**31 - 1, -(2**31)]), np.array([np.inf, -np.inf, np.nan, 2.0**127])):
        np.testing.assert_array_equal(nr.reshape(a, (1, -1))[0], a)


def test_tangent_of_an_integer_array_is_accepted():
    tangent = jax.grad(lambda x: 0.0, allow_int=True)(np.ones((2, 3), np.int32))
    for a in (tangent, np.zeros((2, 3), jax.dtypes.float0)):
        for result in (nr.reshape(a, 6, order="F"), flip_and_slice(nr.view(a)).materialize()):
            assert (result.dtype, result.ndim) == (jax.dtypes.float0, 1)
