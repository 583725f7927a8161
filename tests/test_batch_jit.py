"""How `batch_jit` takes arguments, keeps state, spreads rows and reports bad use."""

import copy
import gc
import weakref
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
    copy_aligned,
    cpu_only,
    declared_jit,
    make_mesh,
)
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import nnreshape as nr
from nnreshape import BatchError
from nnreshape.dynamic_shapes.batch_jit import MAX_DISPATCHERS
from nnreshape.layers import Patchify


def center(x):
    return x * x.shape[0] - x.sum(0)


def rows(size):
    return arange((size, 3))


class Total(nnx.Module):
    def __init__(self):
        self.sum, self.scale = nnx.Variable(jnp.zeros(3)), 1

    def add(self, x):
        self.sum[...] += self.scale * x.sum(0)


@cpu_only
@pytest.mark.parametrize("convert", [np.asarray, jax.device_put], ids=["host", "device"])
def test_sizes_1_to_256_take_four_compilations_with_the_unpadding(compilations, convert):
    step = declared_jit(center)
    results = {size: step(convert(rows(size))) for size in range(1, 257)}
    assert len(compilations) == 4
    for size, result in results.items():
        assert_same(result, center(rows(size)))


def test_step_is_traced_once_for_all_buckets():
    sizes = []
    step = declared_jit(lambda x: sizes.append(x.shape[0]))
    for size in (2, 20, 200, 1, 0):
        step(rows(size))
    assert sizes == [2, 1, 0]


def test_dict_scalars_keywords_and_static_arguments():
    def step(batch, rate, mode, key, *, bias, power=1):
        y = getattr(batch["x"], mode)(0) * rate + bias + jax.random.normal(key)
        return {"y": y**power, "ids": batch["ids"][::-1], "none": batch["none"]}

    batch = {"x": rows(5), "ids": np.arange(5), "none": None}
    marks = {"static_argnums": 2, "static_argnames": "power"}
    for mode in ("max", "mean"):
        args, kwargs = (batch, 0.5, mode, jax.random.key(0)), {"bias": np.ones(3), "power": 2}
        expected = jax.jit(step, **marks)(*args, **kwargs)
        assert_close(declared_jit(**marks)(step)(*args, **kwargs), expected)


def test_static_values_that_compare_equal_are_distinguished():
    step = declared_jit(lambda x, value: jnp.copysign(x, value), static_argnums=1)
    assert [step(np.ones(2), value)[0] for value in (0.0, -0.0)] == [1, -1]


def test_donated_state_is_deleted():
    step = declared_jit(lambda w, x: w + x.sum(0), in_axes=(None, 0), donate_argnums=0)
    before = jnp.ones(3)
    assert_same(step(before, rows(5)), 1 + rows(5).sum(0))
    assert before.is_deleted()
    total = Total()
    total.spare, before = nnx.Variable(jnp.ones(2)), total.sum.get_value()
    declared_jit(Total.add, donate_argnums=0)(total, rows(5))
    assert before.is_deleted()
    assert_close(nnx.to_pure_dict(nnx.state(total)), {"spare": jnp.ones(2), "sum": rows(5).sum(0)})


def test_method_and_a_model_that_changes_between_calls():
    class Model(Total):
        add = declared_jit(Total.add)

    model, x = Model(), np.ones((5, 3), np.float32)
    model.add(x)
    model.scale = 10
    model.add(x)
    assert model.sum[0] == 55
    model.sum = nnx.Variable(jnp.full(3, 100.0))
    model.add(x)
    model.sum[...] += 1000
    model.add(x)
    assert model.sum[0] == 1200


def test_step_may_change_the_structure_share_variables_and_return_objects():
    def step(first, second, x):
        first.add(x)
        second.add(x)
        first.mean = nnx.Intermediate(x.mean())
        first.scale += 1
        return first, Total()

    def run(jit):
        first, second = Total(), Total()
        second.sum = first.sum
        for size in (5, 7):
            same, new = jit(step)(first, second, rows(size))
        assert (same, first.scale) == (first, 3)
        assert second.sum is first.sum
        return nnx.state((first, new))

    assert_close(run(declared_jit), run(nnx.jit))


def test_split_state_is_plain_data_with_no_batch_axis():
    graph, state = nnx.split(Total())

    @declared_jit
    def step(state, x):
        (total := nnx.merge(graph, state)).add(x)
        return nnx.state(total)

    assert_same(step(state, rows(5))["sum"][...], rows(5).sum(0))


@pytest.mark.parametrize(
    "test",
    [
        lambda n: n == 6,
        lambda n: n != 6,
        lambda n: n in (3, 6),
        lambda n: n % 2 == 0,
        lambda n: not n % 3,
        lambda n: (n, 3) == (6, 3),
        lambda n: n > 1,
        lambda n: n > 4,
        lambda n: n == 1,
    ],
)
def test_branch_on_the_size_is_evaluated_as_under_jit(test):
    step = declared_jit(lambda x: x.sum() if test(x.shape[0]) else -x.sum())
    for size in (6, 5, 1, 6, 3, 4, 9):
        assert step(rows(size)) == (1 if test(size) else -1) * rows(size).sum()


def test_size_that_jit_rejects_is_rejected():
    step = declared_jit(lambda x: jax.lax.top_k(x[:, 0], 4)[0])
    assert step(rows(4)).tolist() == [9, 6, 3, 0]
    assert "tensor<16x3" in step.lower(rows(4)).as_text()
    with pytest.raises(ValueError, match="top_k"):
        step(rows(3))


def test_under_another_trace_it_is_a_plain_jit():
    step, total = declared_jit(center), Total()
    assert "16" not in str(jax.make_jaxpr(step)(rows(5)))
    assert_same(jax.vmap(step)(arange((2, 5, 3)))[1], center(rows(5)))
    assert_close(jax.grad(lambda x: step(x)[0, 0])(rows(5))[0, 0], jnp.float32(4))
    assert_same(declared_jit(lambda x: step(2 * x))(rows(5)), center(2 * rows(5)))
    nnx.jit(declared_jit(Total.add))(total, rows(5))
    assert_same(total.sum[...], rows(5).sum(0))


def test_change_of_settings_takes_effect():
    step = declared_jit(lambda x: x.sum() * jnp.ones(()))
    assert step(rows(5)).dtype == np.float32
    with jax.enable_x64():
        assert step(rows(5)).dtype == np.float64


def test_threads_share_a_step():
    step = declared_jit(center)
    with ThreadPoolExecutor(4) as pool:
        for size, result in enumerate(pool.map(lambda size: step(rows(size)), range(1, 40)), 1):
            assert_same(result, center(rows(size)))


@cpu_only
def test_tuned_copies_apply_inside():
    x = arange((20, 32, 32, 3))
    assert "LayoutConstraint" in declared_jit(Patchify(8)).lower(x).as_text()
    assert_same(declared_jit(Patchify(8))(x), Patchify(8)(x))


def test_cache_is_bounded_and_keeps_no_model_alive():
    step, total = declared_jit(Total.add), Total()
    for total.scale in range(MAX_DISPATCHERS + 3):
        step.lower(total, rows(2))
    step(total, rows(2))
    assert len(step._dispatchers) == MAX_DISPATCHERS
    weights = weakref.ref(total.sum.get_value())
    del total
    gc.collect()
    assert weights() is None


def train(model, optimizer, x):
    value, grads = nnx.value_and_grad(lambda model: jnp.sin(model(x)).mean())(model)
    optimizer.update(model, grads)
    return value


def make_model_and_optimizer():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(12, 7, rngs=rngs), nnx.BatchNorm(7, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
    model = nnx.Sequential(Patchify(2), *layers)
    return model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_data_parallel_training_gathers_nothing(axis_type, poison):
    mesh = make_mesh(axis_type, data=4)
    batches = [np.sin(arange((size, 4, 4, 3))) for size in (5, 1, 19, 16)]
    plain = make_model_and_optimizer()
    expected = [nnx.jit(train)(*plain, x) for x in batches]
    with jax.set_mesh(mesh):
        step, sharded = declared_jit(train, sharding=P("data")), make_model_and_optimizer()
        assert_close([step(*sharded, x) for x in batches], expected, 1e-4)
        assert_close(nnx.state(sharded), nnx.state(plain), 1e-4)
        program = step.lower(*sharded, batches[0]).compile().as_text()
    assert "f32[5,4,4,3]" in program  # a quarter of the 20 padded rows
    assert "all-gather" not in program


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_sharded_rows_come_back_in_their_logical_number(axis_type, poison):
    mesh = make_mesh(axis_type, data=3)
    sharding = NamedSharding(mesh, P("data"))
    step = declared_jit(lambda x: center(x.T)[::-1], in_axes=1, sharding=sharding)
    for x in (rows(5).T, jnp.asarray(rows(7).T), jax.device_put(rows(1).T), rows(24).T):
        assert_same(step(x), center(np.asarray(x).T)[::-1])
    placed = jax.device_put(rows(6), sharding)
    assert_same(declared_jit(center, sharding=sharding)(placed), center(rows(6)))
    assert_same(declared_jit(center)(placed), center(rows(6)))


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("in_host_memory", [True, False])
def test_rows_that_are_sharded_already_stay_so(axis_type, in_host_memory, monkeypatch):
    monkeypatch.setattr(
        "nnreshape.dynamic_shapes.transfer._is_copied_on_host", lambda *_: in_host_memory
    )
    mesh = make_mesh(axis_type, data=4)
    x = jax.device_put(rows(12), NamedSharding(mesh, P("data")))
    assert_same(declared_jit(center)(x), center(rows(12)))


@pytest.mark.parametrize("axis_type", [None, AxisType.Auto, AxisType.Explicit])
def test_empty_batch_may_be_on_a_device_or_sharded(axis_type):
    placement = jax.devices("cpu")[1]
    if axis_type:
        mesh = make_mesh(axis_type, data=4)
        placement = NamedSharding(mesh, P("data"))
    assert_same(
        declared_jit(lambda x: x.sum(0))(jax.device_put(rows(0), placement)), rows(0).sum(0)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"static_argnames": "trian"}, "trian"),
        ({"static_argnames": 1}, "holds names"),
        ({"static_argnums": 2}, "static_argnums"),
        ({"donate_argnums": -3}, "donate_argnums"),
        ({"static_argnames": {"train"}, "donate_argnums": 1}, "intersect"),
        ({"sharding": P(P.UNCONSTRAINED)}, "one entry"),
        ({"sharding": P("data", None)}, "one entry"),
    ],
)
def test_options_that_do_not_fit_the_step_are_rejected_at_once(options, message):
    with pytest.raises(nr.InvalidShapeError, match=message):
        declared_jit(lambda x, train=False: x, **options)


def test_negative_number_counts_parameters_and_donates_no_other_argument():
    def step(x, kept, spare=None):
        return kept + x.sum(0)

    kept = jnp.ones(3)
    total = declared_jit(step, in_axes=(0, None), donate_argnums=-1)(rows(5), kept)
    assert_same(total, np.asarray(kept) + rows(5).sum(0))
    assert (
        declared_jit(lambda x, *rest: x.sum() * len(rest[-1]), static_argnums=-1)(rows(2), "ab")
        == 30
    )


def test_text_in_a_batch_is_rejected_by_its_name():
    with pytest.raises(TypeError, match=r"batch\['files'\]\[0\] is 'a.png'.*Leave it out"):
        declared_jit(lambda batch: batch["x"])({"x": rows(2), "files": ["a.png", "b.png"]})


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray], ids=["host", "device"])
@pytest.mark.parametrize("in_host_memory", [True, False])
def test_dtype_with_no_zero_is_summed_right(convert, in_host_memory, monkeypatch):
    monkeypatch.setattr(
        "nnreshape.dynamic_shapes.transfer._is_copied_on_host", lambda *_: in_host_memory
    )
    scales = convert(np.array([1, 2, 4]).astype(jnp.float8_e8m0fnu))
    dot = partial(jnp.dot, preferred_element_type=np.float32)
    assert declared_jit(lambda x: (dot(x, x), dot(x, x[::-1])))(scales) == (21, 12)


def test_copy_of_a_step_keeps_its_options():
    def step(w, x, times, /, *, name):
        return x.sum(0) * w * len(times) * len(name)

    options = {"static_argnums": 2, "static_argnames": "name", "donate_argnums": 0}
    duplicate = copy.deepcopy(declared_jit(step, in_axes=(None, 0, None), buckets=8, **options))
    w = jnp.ones(3)
    assert_same(duplicate(w, rows(5), "ab", name="abc"), rows(5).sum(0) * 6)
    assert w.is_deleted()
    with pytest.raises(BatchError, match="largest bucket holds 8"):
        duplicate(jnp.ones(3), rows(9), "ab", name="abc")


@pytest.mark.parametrize("size", [1, 5])
def test_step_is_lowered_for_a_shape_alone(size):
    text = declared_jit(center).lower(jax.ShapeDtypeStruct((size, 3), np.float32)).as_text()
    assert text == declared_jit(center).lower(rows(size)).as_text()


def test_step_may_make_an_object_with_none_among_its_arguments():
    def make(x):
        total = Total()
        total.add(x)
        return total

    assert_same(declared_jit(make)(rows(5)).sum[...], rows(5).sum(0))


def test_branch_on_two_sizes_is_evaluated_as_under_jit():
    step = declared_jit(lambda x: jnp.array(x[::2].shape[0] == x[2:].shape[0]))
    assert [bool(step(rows(size))) for size in range(3, 8)] == [False, True, True, False, False]


def with_len(x):
    return x.sum() / len(x)


MISUSE = {
    r"x has length 5 but y has 4": lambda: declared_jit(lambda x, y: x)(rows(5), rows(4)),
    r"params\['w'\] has length 3 but x has 5.*None in in_axes": lambda: declared_jit(
        lambda params, x: x @ params["w"]
    )({"w": rows(3)}, rows(5)),
    r"along t, x has length 3 but y has 2": lambda: declared_jit(lambda x, y: x, in_axes="b t")(
        rows(5), rows(5)[:, :2]
    ),
    r"does not match the 1 positional": lambda: declared_jit(center, in_axes=(None, 0))(rows(5)),
    r"largest bucket holds 4": lambda: declared_jit(center, buckets=4)(rows(5)),
    r"largest bucket holds 3": lambda: declared_jit(with_len, buckets=3)(rows(5)),
    r"Call jax.set_mesh first": lambda: declared_jit(center, sharding=P("data"))(rows(5)),
}


@pytest.mark.parametrize("message", MISUSE)
def test_misuse_raises_with_a_hint(message):
    with pytest.raises(BatchError, match=rf"^batch_jit\(.*{message}"):
        MISUSE[message]()


def test_fault_of_the_step_itself_is_raised_as_under_jit():
    with pytest.raises(nr.IndivisibleError, match=r"\(5, 3\)"):
        declared_jit(lambda x: nr.reshape(x, (None, 2, -1)))(rows(5))
    with pytest.raises(ZeroDivisionError):
        declared_jit(lambda x: 1 / 0)(rows(5))


def test_integer_that_needs_64_bits_is_not_wrapped_around():
    for size in (1, 5, 16):
        with pytest.raises(TypeError, match="x64"):
            declared_jit(jnp.max)(np.full(size, 2**40))


def test_batch_may_be_reused_as_soon_as_the_call_returns():
    step = declared_jit(lambda x: jax.lax.fori_loop(0, 2000, lambda _, y: y + x, 0 * x))
    step(x := copy_aligned(np.ones((16, 4096), np.float32)))
    result = step(x)
    x[...] = 0
    assert (np.asarray(result) == 2000).all()


@pytest.mark.parametrize("fault", [lambda x: x.reshape(2, -1), lambda x: 1 / 0])
def test_failed_call_leaves_the_model_as_it_was(fault):
    def step(total, x):
        total.add(x)
        total.scale = 7
        return fault(x)

    total = Total()
    with pytest.raises((TypeError, ZeroDivisionError)):
        declared_jit(step, donate_argnums=0)(total, rows(5))
    assert (total.sum[...].tolist(), total.scale) == ([0, 0, 0], 1)
    declared_jit(Total.add)(total, rows(5))
    assert_same(total.sum[...], rows(5).sum(0))


def test_padding_of_an_input_needs_no_mask_and_that_of_a_result_holds_no_nan():
    step = declared_jit(lambda x: Patchify(2)(x.reshape(-1, 4, 4, 2)).sum(0))
    for x in (arange((5, 32)), jnp.asarray(arange((5, 32)))):
        assert_same(step(x), Patchify(2)(np.asarray(x).reshape(-1, 4, 4, 2)).sum(0))
    assert "select" not in step.lower(x).as_text()
    turned = declared_jit(lambda x: nr.rearrange(x, "b c -> (c b)").reshape(x.shape).sum(0))
    assert_same(turned(rows(5)), rows(5).T.reshape(5, 3).sum(0))
    assert_same(declared_jit(lambda x: x[: x.shape[0] // 2 * 2].sum(0))(rows(5)), rows(4).sum(0))
    with jax.debug_nans():
        assert_same(declared_jit(lambda x: x / x)(1 + rows(5)), np.ones((5, 3), np.float32))


def test_weak_types_and_keys_may_be_a_batch():
    def step(x, keys):
        return x * jax.vmap(jax.random.normal)(keys).astype(jnp.bfloat16)

    args = jnp.full(5, 2.0), jax.random.split(jax.random.key(0), 5)
    assert_close(declared_jit(step)(*args), jax.jit(step)(*args))


def test_sharing_metadata_and_bare_arrays_are_read_at_each_call():
    @declared_jit
    def step(first, second, x):
        first.add(x)
        first.scale += 1
        return second.sum[0] * second.sum.get_metadata("gain", 1) + second.scale + second.offset

    first, second, x = Total(), Total(), np.ones((5, 3), np.float32)
    first.offset = second.offset = 0
    results = []
    for change in (
        lambda: None,
        lambda: setattr(second, "sum", first.sum),
        lambda: first.sum.set_metadata(gain=2),
        lambda: setattr(second, "offset", nnx.data(jnp.float32(100))),
        lambda: setattr(second, "offset", jnp.float32(200)),
    ):
        change()
        first.scale = 1
        results.append(step(first, second, x))
    assert results == [1, 11, 31, 141, 251]
