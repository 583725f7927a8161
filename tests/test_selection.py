"""Which dimensions `batch_jit` infers, and which executables it compiles for them."""

import gc
import re
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import arange, assert_close, assert_same, count_compilations, read_output, start_python

from nnreshape import batch_jit
from nnreshape.dynamic_shapes import dispatcher, selection


def add_sums(x, y):
    return x.sum() + y.sum()


def list_executables(step):
    return re.findall(r"^ *\d+\. (.*) \(", step.explain_compilations(), re.MULTILINE)


def get_padded_shape(step, *args):
    return jax.tree.leaves(step.lower(*args).args_info)[0].shape


def test_constant_shapes_cost_one_compilation_and_are_bitwise_equal_to_jit(compilations):
    def function(w, x):
        return jax.value_and_grad(lambda w: jax.nn.softmax(x @ w).std())(w)

    w, x = np.sin(arange((7, 5))), np.cos(arange((72, 7)))
    step, expected = batch_jit(function), jax.jit(function)(w, x)
    compilations.clear()
    for convert in (np.asarray, jax.device_put) * 3:
        jax.tree.map(assert_same, step(w, convert(x)), expected)
    assert len(compilations) == 1
    assert list_executables(step) == ["exact shapes"]


def test_axes_of_keywords_and_variables_are_inferred(poison):
    @batch_jit
    def step(memory, *, batch):
        memory[...] += batch["x"].sum(1)
        return memory[...].mean()

    for size in (5, 9, 7, 3):
        memory, x = nnx.Variable(jnp.ones(size)), arange((size, 2))
        assert_close(step(memory, batch={"x": x}), np.float32(1 + x.sum(1).mean()))
        assert_same(memory[...], 1 + x.sum(1))
    assert list_executables(step) == ["exact shapes", "batch['x'].shape[0] from 2 to 32"]


def test_axes_that_were_equal_separate_when_they_differ(poison):
    step = batch_jit(lambda x: x.sum(0) * x.shape[0])
    for shape in [(4, 4), (6, 6), (5, 5), (3, 6), (6, 4), (5, 5)]:
        assert_same(step(x := arange(shape)), x.sum(0) * shape[0])
    assert [entry.count("from") for entry in list_executables(step)] == [0, 1, 2]


def test_each_rank_has_its_own_dimensions():
    step = batch_jit(jnp.sum)
    for size in range(9, 2, -1):
        assert [step(np.ones(size)), step(np.ones((size, 2)))] == [size, 2 * size]
    assert count_compilations(step) == 4


def test_underscore_is_static_and_other_axes_are_inferred():
    step = batch_jit(add_sums, in_axes=("b _", None))
    for b, c, n in [(5, 2, 9), (4, 2, 8), (3, 2, 7), (3, 3, 6), (2, 3, 5)]:
        assert step(np.ones((b, c)), np.ones(n)) == b * c + n
    assert [entry.count("from") for entry in list_executables(step)] == [1, 2, 2]


def test_undeclared_axis_that_follows_a_declared_one_takes_its_buckets():
    step = batch_jit(add_sums, buckets=8)
    for size in (3, 4, 5):
        assert step(np.ones(size), y=np.ones(size)) == 2 * size
    assert list_executables(step) == ["batch from 2 to 8"] * 2


def test_lowering_changes_no_later_selection():
    step = batch_jit(jnp.sum)
    for size in (3, 4, 5):
        assert get_padded_shape(step, np.ones(size)) == (size,)
    step(np.ones(6))
    assert list_executables(step) == ["exact shapes"]


def test_donated_dynamic_array(poison):
    step = batch_jit(lambda x: x + x.shape[0], donate_argnums=0)
    for size in (4, 7, 5, 28):
        assert_same(step(x := jnp.asarray(arange((size, 2))).copy()), arange((size, 2)) + size)
        assert x.is_deleted() or size not in (4, 28)  # any other size is padded into a copy


def multiply(x):
    return (x @ jnp.full((x.shape[1], 1024), x[0, 0])).sum()


def test_recurring_shape_gets_an_exact_executable_and_others_stay_padded():
    step = batch_jit(multiply, in_axes=0)
    for size in [72] * 200 + [40]:
        assert step(np.ones((size, 256), np.float32)) == size * 256 * 1024
    padded, exact = list_executables(step)
    assert (exact, "from 2 to" in padded) == ("batch = 72", True)
    assert get_padded_shape(step, np.ones((72, 256), np.float32)) == (72, 256)


def run_stream(sizes):
    step = batch_jit(multiply)
    return step, [step(np.sin(arange((size, 256)))) for size in sizes]


def test_tighter_executable_is_compiled_once_it_pays_and_a_rerun_is_identical():
    sizes = [500, 480, *np.random.default_rng(0).integers(20, 64, 60)]
    (step, results), (rerun, expected) = run_stream(sizes), run_stream(sizes)
    assert get_padded_shape(step, np.ones((33, 256), np.float32))[0] <= 64
    assert count_compilations(step) == 3
    assert "because padding has cost as much as a compilation" in step.explain_compilations()
    assert step.explain_compilations() == rerun.explain_compilations()
    jax.tree.map(assert_same, results, expected)


@pytest.mark.parametrize("width", [1, 512])
def test_long_and_wide_shapes_are_not_merged(width):
    step = batch_jit(lambda x: jnp.sin(x).max(), in_axes="b t")
    shapes = [(64, 128, width), (8, 1024, width)]
    for shape in shapes:
        step(np.ones(shape, np.float32))
    for shape in shapes:
        b, t, _ = get_padded_shape(step, np.ones(shape, np.float32))
        assert b * t <= 64 * 128 * (4 if width == 1 else 1.3)


def test_headroom_stops_at_the_limit_of_a_guard():
    step = batch_jit(lambda x: (x * jnp.arange(50)[: x.shape[0]]).sum(), in_axes="t")
    assert step(np.ones(40)) == 780
    assert list_executables(step) == ["t from 2 to 50"]


def test_large_decreasing_size_is_padded_for_a_narrow_range():
    step = batch_jit(lambda x: jnp.ones((1200 - x.shape[0], 2**14)).cumsum(1)[0, -1], in_axes="t")
    assert step(np.ones(1000)) == 2**14
    assert list_executables(step)[0].startswith("t from 1000 to")


def test_memory_levels_off_over_many_distinct_shapes(monkeypatch):
    monkeypatch.setattr(dispatcher, "MAX_LAUNCHES", 100)
    monkeypatch.setattr(selection, "MAX_COUNTED_SHAPES", 100)
    step, shapes = batch_jit(jnp.sum), [(51 - i, 51 - j) for i, j in np.ndindex(50, 50)]
    usage = []
    tracemalloc.start()
    for part in (shapes[:1000], shapes[1000:]):
        assert all(step(np.ones(shape, np.float32)) == np.prod(shape) for shape in part)
        gc.collect()
        usage.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert usage[1] - usage[0] < 200_000


def test_second_run_with_the_persistent_cache_compiles_nothing(tmp_path):
    code = f"""
import jax, jax.numpy as jnp, numpy as np, nnreshape
jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))

@nnreshape.batch_jit
def step(x, y):
    return jax.grad(lambda x: jax.nn.softmax(x[:, ::2] @ y.T).std() / x.size**0.5)(x)

for b, t, n in np.random.default_rng(0).integers(2, 40, (20, 3)):
    step(np.ones((b, 2 * t)), np.ones((n, t)))
print(events.count("cache_misses"), events.count("cache_hits"))
"""
    first, second = (read_output(start_python("-c", code, PYTHONHASHSEED=s)) for s in "12")
    misses, hits = map(int, first.split())
    assert misses > 1
    assert second.split() == ["0", str(misses + hits)]
