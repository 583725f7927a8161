"""Whole models under a bare `batch_jit`, on random shapes, with NaN in the padding."""

import jax
import pytest
from dynamic_models import JIT_NAMES, MODELS, Sampler
from flax import nnx
from helpers import IS_SWEEP, assert_close, count_compilations, make_mesh
from jax.sharding import AxisType, NamedSharding

from nnreshape import batch_jit
from nnreshape.layers import PadToMultiple, Patchify


def clone_modules(arguments):
    return [nnx.clone(x) if isinstance(x, nnx.Module) else x for x in arguments]


def get_states(arguments):
    return [nnx.state(x) for x in arguments if isinstance(x, nnx.Module)]


def compare_with_jit(name, call_count, convert=lambda x: x):
    """It compares the last call, or in a sweep every call."""
    model = MODELS[name](Sampler(0))
    step, reference = batch_jit(model.step), model.jit(model.step)
    for index in range(call_count):
        arguments = model.state, *map(convert, model.sample())
        copies = clone_modules(arguments) if IS_SWEEP or index == call_count - 1 else None
        actual = step(*arguments)
        if copies:
            expected = reference(*copies)
            assert_close((actual, get_states(arguments)), (expected, get_states(copies)), 2e-4)
    assert count_compilations(step) <= 7, step.explain_compilations()
    assert " from " in step.explain_compilations()


@pytest.mark.parametrize("name", JIT_NAMES)
def test_model_shares_compilations_and_equals_jit(name, poison):
    compare_with_jit(name, 40 if IS_SWEEP else 3)


def test_inputs_on_the_device(poison):
    compare_with_jit("prompt_in_a_cache", 40, jax.device_put)


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_batch_sharded_over_4_devices(axis_type, poison):
    @jax.value_and_grad
    def function(weights, images):
        x = Patchify(4)(PadToMultiple(4)(images)) @ weights
        return (jax.nn.softmax(x @ x.mT) @ x).std()

    weights = (rng := Sampler(0)).draw_floats(32, 3) / 4
    sharding = NamedSharding(make_mesh(axis_type, data=4), jax.P("data"))
    step = batch_jit(function)
    for _ in range(12):
        shape = 4 * rng.draw_size(1, 3), rng.draw_size(9, 20), rng.draw_size(9, 20), 2
        with jax.set_mesh(sharding.mesh):
            actual = step(weights, jax.device_put(images := rng.draw_floats(*shape), sharding))
    assert_close(actual, jax.jit(function)(weights, images), 2e-4)
    assert count_compilations(step) <= 7, step.explain_compilations()
