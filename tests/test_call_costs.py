"""What a call of `batch_jit` copies, keeps, waits for and compiles. Nothing here judges a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import arange, assert_close, assert_same, count_compilations, cpu_only, declared_jit
from orbax import checkpoint
from rules import compute_triplet_loss

from nnreshape import BatchError, batch_jit
from nnreshape.dynamic_shapes import transfer


def write_token(cache, x, index):
    return jax.lax.dynamic_update_slice(cache, x[:, None], (0, index, 0))


@pytest.mark.parametrize("jit", [batch_jit, declared_jit])
def test_donated_cache_is_updated_in_place_at_a_recurring_shape(jit):
    step = jit(write_token, donate_argnums=0)
    step(jnp.zeros((16, 2048, 64)), jnp.ones((16, 64)), 0)
    cache, addresses = jnp.zeros((13, 2048, 64)), []
    for index in range(40):
        cache = step(cache, jnp.full((13, 64), index, "float32"), index)
        addresses.append(cache.unsafe_buffer_pointer())
    assert len(set(addresses[-5:])) == 1
    assert_same(cache[:, :41, 0], np.tile(np.float32([*range(40), 0]), (13, 1)))


def test_recurring_shape_in_a_bucket_stops_passing_through_the_host(monkeypatch):
    step, x = batch_jit(lambda x: x - x.sum(0), buckets=8), jnp.asarray(arange((5, 7)))
    step(x), step(x)
    monkeypatch.setattr(transfer, "np", None)
    assert_same(step(x), arange((5, 7)) - arange((5, 7)).sum(0))
    assert count_compilations(step) == 1


def test_new_sizes_on_the_device_compile_nothing(compilations):
    step = batch_jit(lambda x: 2 * x, buckets=64)
    inputs = [jax.device_put(arange((size, 3))) for size in range(2, 30)]
    compilations.clear()
    for x in inputs:
        assert_same(step(x), 2 * np.asarray(x))
    assert len(compilations) == 1


@cpu_only
def test_small_result_does_not_keep_its_padded_buffer():
    padded = jnp.asarray(arange((16, 1024))).copy()
    result = transfer.unpad_array(padded, (2, 1024), None, np.inf)
    assert result.unsafe_buffer_pointer() != padded.unsafe_buffer_pointer()
    assert_same(result, arange((2, 1024)))


@cpu_only
def test_sum_over_all_triples_stores_no_triple():
    lowered = batch_jit(compute_triplet_loss, buckets=256).lower(np.ones((200, 4), np.float32))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 4 * 256**3 / 50


@pytest.mark.parametrize("special", [0.5, np.inf, -np.inf, np.nan])
@pytest.mark.parametrize(
    ("reduce", "index"), [(jnp.sum, 0), (jnp.sum, 3), (jnp.max, 0), (jnp.min, 3)]
)
def test_reduction_over_all_pairs_keeps_special_values(special, reduce, index):
    def reduce_pairs(x, y):
        pairs = x[:, None] / y * y  # NaN in the padding, which holds zeros
        return [reduce(pairs, axis) for axis in (0, 1, None)]

    x, y = np.sin(1 + arange((9,))), np.cos(arange((12,)))
    x[index] = special
    step = batch_jit(reduce_pairs, in_axes=("m", "n"), buckets={"m": 16, "n": 16})
    assert_close(step(x, y), jax.jit(reduce_pairs)(x, y))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int32", "uint8"])
def test_top_k_needs_no_sort_and_ranks_the_least_values_above_the_padding(dtype, poison):
    is_float = jnp.issubdtype(dtype, jnp.floating)
    x = np.array([-np.nan, 1, -np.inf, np.nan, -np.nan] if is_float else [0, 1, 0, 5, 0]).astype(
        dtype
    )
    step = batch_jit(lambda x: jax.lax.top_k(x, 5), buckets=16)
    assert_close(step(x), jax.jit(lambda x: jax.lax.top_k(x, 5))(x))
    assert "sort" not in step.lower(x).as_text()


def test_scatter_keeps_its_promises_and_drops_the_padding(poison):
    def scatter(x, indices):
        return x.at[indices].add(1 + indices, unique_indices=True, indices_are_sorted=True)

    step = batch_jit(scatter, in_axes=("m", "n"), buckets={"m": 8, "n": 8})
    args = np.zeros(5, np.int32), np.array([1, 4, 5, 6], np.int32)
    assert step(*args).tolist() == [0, 2, 0, 0, 5]
    assert "indices_are_sorted = true" in (text := step.lower(*args).as_text())
    assert "unique_indices = true" in text


def test_gradient_of_a_slice_needs_no_scatter(poison):
    gradient = jax.grad(lambda x: (x[None, 1:, ::-2] * x[:-1, ..., ::2]).sum() + x[-1, 2:].sum())
    step, x = batch_jit(gradient, in_axes="m n"), arange((6, 7))
    assert_close(step(x), jax.jit(gradient)(x))
    sliced = batch_jit(jax.grad(lambda x: jnp.sin(x[1:, ::-2]).sum()), in_axes="m n")
    assert "scatter" not in sliced.lower(x).as_text()


@pytest.mark.filterwarnings("ignore:.*is deprecated:DeprecationWarning")  # within Orbax
def test_weights_restored_by_orbax_compile_nothing_after_compile_buckets(tmp_path, compilations):
    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    step = batch_jit(lambda model, x: model(x), buckets=(4, 8))
    step.compile_buckets(model, arange((2, 3)))
    expected = [model(arange((size, 3))) for size in range(1, 9)]
    with checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "weights", nnx.state(model))
        checkpointer.wait_until_finished()
        nnx.update(model, checkpointer.restore(tmp_path / "weights", nnx.state(model)))
    assert model.kernel.get_value().committed
    compilations.clear()
    results = [step(model, arange((size, 3))) for size in range(1, 9) for _ in range(4)]
    assert not compilations
    assert_close(results[::4], expected)


def test_recurring_exact_shape_does_not_hide_another_call():
    step = batch_jit(lambda w, x, scale=1: (scale * w + x.sum(), jnp.tanh), donate_argnums=0)
    x = jnp.ones(4)
    for args, kwargs, expected in [
        ((jnp.ones(5),), {}, 6),
        ((jnp.ones(6),), {}, 7),
        ((x,), {"scale": 3.0}, 7),
        ((x, 3), {}, 7),
    ]:
        for _ in range(12):
            assert step(jnp.ones(2), x)[1] is jnp.tanh
        assert step._shortcut
        assert step(w := jnp.ones(2), *args, **kwargs)[0].tolist() == [expected] * 2
        assert w.is_deleted()
    assert "exact shapes (48 calls)" in step.explain_compilations()
    assert "x.shape[0] from 2 to 20 (2 calls" in step.explain_compilations()


def test_recurring_exact_shape_still_checks_declared_sizes():
    step, x = declared_jit(jnp.add), jnp.ones(1)
    for _ in range(12):
        step(x, x)
    with pytest.raises(BatchError, match="has length 1 but"):
        step(x, jnp.ones(3))
