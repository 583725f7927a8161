"""`batch_jit` accepts what `jit` and `nnx.jit` accept, and keeps state as they do."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import (
    arange,
    assert_close,
    assert_same,
    count_compilations,
    declared_jit,
    is_padded,
    make_mesh,
)
from jax.experimental import checkify
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from nnreshape import batch_jit
from nnreshape.dynamic_shapes import transfer

pytestmark = pytest.mark.filterwarnings("ignore:.* has compiled:nnreshape.RecompileWarning")
AXIS_TYPES = [AxisType.Explicit, AxisType.Auto]


def make_rows(size):
    return arange((size, 3))


def make_linear():
    return nnx.Linear(3, 2, rngs=nnx.Rngs(0))


def center(x):
    return x * x.shape[0] - x.sum(0)


def test_optimizer_updates_a_state_argument_in_place():
    def train(jit):
        graphdef, params = nnx.split(make_linear())
        optimizer = nnx.Optimizer(params, optax.sgd(0.1), wrt=nnx.Param)

        @jit
        def step(params, optimizer, x):
            optimizer.update(params, jax.grad(lambda p: nnx.merge(graphdef, p)(x).mean())(params))

        for size in (5, 7):
            step(params, optimizer, make_rows(size))
        return params

    assert_close(params := train(declared_jit), train(nnx.jit))
    assert_close(params["bias"][...], jnp.full(2, -0.1, jnp.float32))


@pytest.mark.parametrize(
    "bind", [lambda m: m.__call__, lambda m: m, lambda m: partial(m.__call__, out_sharding=None)]
)
def test_bound_method_reads_the_current_weights(bind):
    model, x = make_linear(), make_rows(5)
    step = declared_jit(bind(model))
    step(x)
    model.bias[...] += 100
    assert_close(step(x), model(x))


def test_module_with_list_and_dict_attributes():
    class Model(nnx.Module):
        def __init__(self):
            self.axes, self.scales = [0, 1], {"output": 2}

    step = declared_jit(lambda model, x: model.scales["output"] * x.sum(tuple(model.axes)))
    model = Model()
    assert step(model, make_rows(2)) == 30
    model.scales = {"output": 3}
    assert step(model, make_rows(2)) == 45


def test_cached_partial():
    def add_mean(model, x):
        model.bias[...] += x.mean()

    model = make_linear()
    step = nnx.cached_partial(declared_jit(add_mean), model)
    for size in (3, 5):
        step(make_rows(size))
    assert model.bias[0] == 4 + 7


def test_optax_optimizer_is_a_static_argument():
    @declared_jit(in_axes=(None, None, 0))
    def step(optimizer, w, x):
        return w + optimizer.update(x.mean(0), optimizer.init(w))[0]

    for rate in (1.0, 2.0):
        optimizer = optax.sgd(rate)
        for size in (3, 5):
            expected = -rate * make_rows(size).mean(0)
            assert_same(step(optimizer, jnp.zeros(3), make_rows(size)), expected)
    assert count_compilations(step) == 2


@pytest.mark.parametrize("size", [1, 5])
def test_unused_field_may_need_64_bits(size):
    batch = {"x": make_rows(size), "id": np.full(size, 2**40)}
    assert declared_jit(lambda batch: batch["x"].sum())(batch) == make_rows(size).sum()


def test_step_may_store_rows_and_sizes_in_a_module():
    def store_rows(model, x):
        model.last, model.size = nnx.Intermediate(2 * x), x.shape[0]

    def sow(model, x):
        model.last = nnx.Intermediate(2 * x)

    for function in (store_rows, sow):
        declared_jit(function)(model := make_linear(), make_rows(5))
        assert_same(model.last[...], 2 * make_rows(5))
        assert type(size := getattr(model, "size", 5)) is int
        assert size == 5


def test_no_batch_or_a_batch_by_keyword_is_plain_jit():
    assert_same(declared_jit(center)(x=make_rows(5)), center(make_rows(5)))
    assert_same(declared_jit(jnp.add)(1, 2), np.int32(3))
    step = declared_jit(lambda x, y: x + y)
    for size in (5, 6):
        assert_same(step(make_rows(size), y=make_rows(size)), 2 * make_rows(size))


def add_and_predict(model, x):
    model.bias[...] += 1
    return model(x)


def test_interrupt_while_unpadding_keeps_the_donated_state(monkeypatch):
    model, step = make_linear(), declared_jit(add_and_predict, donate_argnums=0)
    monkeypatch.setattr(transfer, "unpad_array", lambda *_: signal.default_int_handler(2, None))
    with pytest.raises(KeyboardInterrupt):
        step(model, make_rows(5))
    assert model.bias[...].tolist() == [1, 1]
    assert_same(model.kernel[...], make_linear().kernel[...])


def test_interrupt_during_the_write_back_completes_it(monkeypatch):
    model, step = make_linear(), declared_jit(add_and_predict, donate_argnums=0)
    step(model, make_rows(5))

    def interrupt_once(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(nnx.Variable, "set_raw_value", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        step(model, make_rows(5))
    assert model.bias[...].tolist() == [2, 2]
    assert not model.kernel[...].is_deleted()


def test_threads_that_make_the_first_call_together_trace_once():
    barrier, traces = threading.Barrier(6), []

    def function(x):
        traces.append(None)
        return center(x) if x.shape[0] != 100 else x

    def call(step, size):
        barrier.wait()
        assert_same(step(make_rows(size)), center(make_rows(size)))

    steps = [declared_jit(function), declared_jit(lambda x: function(x))]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(call, steps * 3, range(4, 10)))
    assert len(traces) == 2


def call_shard_map(x):
    mesh = make_mesh(AxisType.Auto, data=2)
    return jax.shard_map(
        lambda v: v - v.sum(0), mesh=mesh, in_specs=P("data"), out_specs=P("data")
    )(x)


def call_checkify(x):
    def function(x):
        checkify.check(x.shape[0] * x.max() < 100, "too large")
        return x[jnp.arange(x.shape[0]) // 2]

    error, y = checkify.checkify(function, checkify.all_checks)(x)
    return jax.tree.leaves(error)[:1], y


def call_exported(x):
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), np.float32)
    return jax.export.export(jax.jit(center))(shape).call(x)


def move_to_host(x):
    return jax.device_put(2 * x, jax.memory.Space.Host)


@pytest.mark.parametrize("function", [call_shard_map, call_checkify, call_exported, move_to_host])
def test_step_that_cannot_be_padded_still_runs(function):
    step = declared_jit(function)
    for x in map(make_rows, (4, 6)):
        assert_close(actual := step(x), expected := jax.jit(function)(x))
        kinds = ([y.sharding.memory_kind for y in jax.tree.leaves(r)] for r in (actual, expected))
        assert next(kinds) == next(kinds)


def test_debug_print_shows_the_valid_rows_and_the_size(capsys):
    step = declared_jit(lambda x: jax.debug.print("{} {n}", x, n=x.shape[0]))
    for size in (3, 2):
        step(np.arange(size))
        jax.effects_barrier()
    assert capsys.readouterr().out == "[0 1 2] 3\n[0 1] 2\n"


def test_step_sees_the_sharded_batch_on_an_explicit_mesh(poison):
    specs = []

    def function(x):
        specs.append(jax.typeof(x).sharding.spec)
        y = jnp.ones(x.shape, out_sharding=P("data")) + jax.sharding.reshard(x, P("data"))
        y = jax.lax.with_sharding_constraint(y, P("data", None))
        return jnp.einsum("bi,ij->bj", y, jnp.eye(3), out_sharding=P("data")) - x.sum(0)

    with jax.set_mesh(make_mesh(AxisType.Explicit, data=4)):
        step = declared_jit(function, sharding=P("data"))
        for x in map(make_rows, (8, 5, 15)):
            assert_same(step(x), 1 + x - x.sum(0))
    assert specs == [P("data", None)]
    assert count_compilations(step) == 1
    assert is_padded(step)


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
def test_results_are_sharded_as_under_jit(axis_type):
    mesh = make_mesh(axis_type, data=4)
    by_row, by_column = NamedSharding(mesh, P("data")), NamedSharding(mesh, P(None, "data"))

    def function(x):
        return 2 * x, jax.jit(jnp.sin, out_shardings=by_column)(x)

    step, x = declared_jit(function), jax.device_put(arange((12, 8)), by_row)
    for actual, expected in zip(step(x), jax.jit(function)(x), strict=True):
        assert_close(actual, expected)
        assert actual.sharding.is_equivalent_to(expected.sharding, 2)
    assert is_padded(step)


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
@pytest.mark.parametrize("function", [lambda w, s, x: x * w * s, lambda w, s, x: x * len(x)])
def test_in_shardings_and_out_shardings(axis_type, function):
    mesh = make_mesh(axis_type, data=4)
    by_row, by_column = NamedSharding(mesh, P("data")), NamedSharding(mesh, P(None, "data"))
    options = {"in_shardings": (None, by_row), "out_shardings": by_column, "static_argnums": 1}
    args = np.ones(8), 3, arange((12, 8))
    actual = declared_jit(function, in_axes=(None, None, 0), **options)(*args)
    assert_close(actual, expected := jax.jit(function, **options)(*args))
    assert actual.sharding.is_equivalent_to(expected.sharding, 2)


def test_state_sharding_applies_to_the_updated_state():
    mesh = make_mesh(AxisType.Auto, data=2)
    sharded, replicated = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())
    layout = nnx.StateSharding({nnx.PathContains("bias"): sharded, ...: replicated})
    model, step = make_linear(), declared_jit(add_and_predict, in_shardings=(layout, None))
    for size in (5, 6):
        assert_close(step(model, make_rows(size)), model(make_rows(size)))
    assert model.bias[...].sharding == sharded


def test_device_arguments_pass_the_transfer_guard_and_host_ones_do_not():
    step, x = declared_jit(center), jnp.asarray(make_rows(5))
    with jax.transfer_guard("disallow"):
        result = step(x)
        with pytest.raises(jax.errors.JaxRuntimeError, match="Disallowed"):
            step(make_rows(5))
    assert_same(result, center(make_rows(5)))


def test_donate_argnames_and_compiler_options():
    options = {"compiler_options": {"xla_embed_ir_in_executable": True}, "keep_unused": True}
    step = declared_jit(lambda x, *, w: w + x.sum(0), donate_argnames="w", **options)
    assert_same(step(make_rows(5), w=(w := jnp.ones(3))), 1 + make_rows(5).sum(0))
    assert w.is_deleted()
    with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_option"):
        declared_jit(center, compiler_options={"no_such_option": 1})(make_rows(5))
    with pytest.raises(TypeError, match="static_argum"):
        declared_jit(center, static_argum=0)


def test_compiled_step_takes_the_users_arguments_at_any_size_in_its_bucket(compilations):
    model, step = make_linear(), declared_jit(add_and_predict)
    compiled = step.lower(model, make_rows(5)).compile()
    compilations.clear()
    results = [compiled(model, make_rows(size)) for size in (5, 9)]
    assert not compilations
    assert_close(results[1], model(make_rows(9)))
    assert model.bias[0] == 2
    with pytest.raises(TypeError, match="was compiled for"):
        compiled(model, make_rows(21))


def test_trace_eval_shape_and_export():
    model, step, x = make_linear(), declared_jit(add_and_predict), make_rows(5)
    assert step.eval_shape(model, x).shape == (5, 2)
    assert model.bias[0] == 0
    assert step.trace(model, x).jaxpr.out_avals[0].shape == (5, 2)
    assert_close(step.trace(model, x).lower().compile()(model, x), model(x))
    assert model.bias[0] == 1
    scaled = declared_jit(lambda x, scale: scale * center(x), static_argnums=1)
    assert_same(jax.export.export(scaled)(x, 2).call(x), 2 * center(x))


def test_clearing_caches_traces_again():
    scales = [1]
    step = declared_jit(lambda x: scales[0] * x.sum())
    for scale, clear in enumerate([lambda: None, step.clear_cache, jax.clear_caches], 1):
        scales[0] = scale
        clear()
        assert step(make_rows(2)) == 15 * scale


def test_explanation_names_a_new_static_argument_or_dtype():
    step = batch_jit(lambda x, scale: x * scale, static_argnums=1)
    for dtype, scale in (np.float32, 1), (np.float32, 2), (np.int32, 2):
        step(np.ones(3, dtype), scale)
    first, second, third = step.explain_compilations().split("exact shapes")[1:]
    assert "because" not in first
    assert "because a static argument" in second
    assert "because a dtype" in third
