import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import arange, assert_same, copy_aligned, cpu_only, make_mesh
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType

import nnreshape as nr
from nnreshape.layers import Reshape

A = arange((4, 6))
overwrite = jax.jit(lambda x: x * 0 - 1, donate_argnums=0)


def copy_to_device(array=A):
    return jnp.asarray(array).copy()


def get_address(x):
    return x.unsafe_buffer_pointer()


def test_default_writes_a_new_buffer_unless_nothing_changes():
    x = copy_to_device()
    assert get_address(nr.reshape(x, -1)) != get_address(x)
    assert nr.reshape(x, x.shape) is x
    assert get_address(nr.reshape(x, x.shape, copy=True)) != get_address(x)


@cpu_only
@pytest.mark.parametrize("dtype", [bool, jnp.uint8, jnp.bfloat16, jnp.float8_e5m2, jnp.complex64])
def test_copy_false_shares_the_buffer(dtype):
    x = copy_to_device(A.astype(dtype))
    with jax.transfer_guard("disallow"):
        results = nr.reshape(x, (3, 8), copy=False), Reshape((3, 8), copy=False)(x)
    for y in results:
        assert get_address(y) == get_address(x)
        assert_same(y, A.astype(dtype).reshape(3, 8))


@cpu_only
def test_sharing_keeps_the_device():
    x = jax.device_put(copy_to_device(), jax.devices()[3]) + 0
    y = nr.reshape(x, -1, copy=False)
    assert (y.device, y.committed, get_address(y)) == (x.device, True, get_address(x))
    assert not nr.reshape(copy_to_device(), -1, copy=False).committed


@cpu_only
@pytest.mark.parametrize("shape", [(3, 8), A.shape])
@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize(
    "destroy",
    [overwrite, lambda x: x.delete(), lambda x: overwrite(nr.reshape(x, -1, donate=True))],
)
def test_deleting_one_side_leaves_the_other(destroy, victim, shape):
    pair = [x := copy_to_device(), nr.reshape(x, shape, copy=False)]
    del x
    jax.block_until_ready(destroy(pair.pop(victim)))
    gc.collect(0)  # JAX releases deferred buffers at any collection
    jax.block_until_ready([jnp.full(A.shape, 9.0) for _ in range(8)])
    assert_same(pair[0].ravel(), A.ravel())


@cpu_only
def test_chain_of_shared_arrays_does_not_keep_its_ancestors():
    x, ancestors = copy_to_device(), []
    for step in range(50):
        x = nr.reshape(x, (step % 2 + 1, -1), copy=False)
        ancestors.append(weakref.ref(x))
    gc.collect()
    assert sum(ancestor() is not None for ancestor in ancestors) <= 2
    assert_same(x, A.reshape(2, 12))


def column_major():
    x = copy_to_device()
    return jax.device_put(x, Format(Layout((1, 0)), x.sharding))


def x64_array():
    with jax.enable_x64():
        return copy_to_device(A.astype(np.float64))


@cpu_only
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: jnp.full((4, 6), 1.0), "weakly typed"),
        (lambda: jnp.zeros((4, 6), jnp.int4), "less than a byte"),
        (lambda: jax.random.split(jax.random.key(0), (4, 6)), "PRNG keys"),
        (
            lambda: jax.device_put(A, jax.NamedSharding(jax.make_mesh((2,), "d"), jax.P("d"))),
            "mesh",
        ),
        (column_major, "layout is not row-major"),
        (x64_array, "converts float64 to float32"),
        (lambda: copy_aligned(A.astype(np.int64)), "converts int64 to int32"),
        (lambda: copy_aligned(A).T, "not row-major"),
        (lambda: copy_aligned(A)[1:], "not aligned"),
    ],
)
def test_copy_false_names_what_prevents_sharing(make, cause):
    with pytest.raises(nr.CopyRequiredError, match=cause):
        nr.reshape(make(), -1, copy=False)


@cpu_only
def test_copy_false_shares_a_numpy_buffer_and_never_writes_to_it():
    a = copy_aligned(A)
    y = nr.reshape(a, -1, copy=False)
    assert get_address(y) == a.ctypes.data
    overwrite(y).block_until_ready()
    np.testing.assert_array_equal(a, A)


def test_copy_false_does_not_ignore_out_sharding():
    sharding = jax.NamedSharding(make_mesh(AxisType.Explicit, d=2), jax.P("d"))
    with pytest.raises(nr.CopyRequiredError, match="out_sharding may move"):
        nr.reshape(copy_to_device(), -1, copy=False, out_sharding=sharding)


def test_under_a_trace_copy_false_only_checks_and_donate_does_nothing():
    x, weak = copy_to_device(), jnp.full((4, 6), 1.0)
    assert_same(jax.jit(lambda x: nr.reshape(x, -1, copy=False, donate=True))(x), A.ravel())
    assert_same(jax.jit(lambda: nr.reshape(x, -1, donate=True))(), A.ravel())
    assert_same(jax.jit(lambda: nr.reshape(x, -1, copy=False))(), A.ravel())
    assert jax.jit(lambda: nr.reshape(weak, -1, copy=False))().shape == (24,)
    assert not x.is_deleted()
    with pytest.raises(nr.CopyRequiredError):
        jax.jit(lambda x: nr.reshape(x, -1, order="F", copy=False))(x)


@pytest.mark.parametrize("shape", [(3, 8), A.shape])
def test_donate_reuses_the_buffer_and_deletes_the_input(shape):
    x = copy_to_device()
    before = get_address(x)
    y = nr.reshape(x, shape, donate=True)
    assert x.is_deleted()
    assert get_address(y) == before
    assert_same(y, A.reshape(shape))


@pytest.mark.parametrize("a", [A, arange((4, 4)), arange((256, 96)), arange((0, 3))])
def test_donate_with_moving_elements_is_still_right(a):
    x = copy_to_device(a)
    assert_same(
        nr.reshape(x, a.shape[::-1], order="F", donate=True), a.reshape(a.shape[::-1], order="F")
    )
    assert x.is_deleted()


def test_rejected_request_loses_no_data():
    x = copy_to_device()
    for options in (
        {"shape": 5},
        {"shape": -1, "copy": True},
        {"shape": -1, "copy": False, "order": "F"},
    ):
        with pytest.raises(nr.ReshapeError):
            nr.reshape(x, donate=True, **options)
    assert_same(x, A)


def make_read_only(a):
    view = a.view()
    view.flags.writeable = False
    return view


NUMPY_FORMS = {
    "plain": lambda a: a,
    "sliced": lambda a: a[1:, ::2],
    "flipped": lambda a: a[::-1, ::-1],
    "broadcast": lambda a: np.broadcast_to(a[0], a.shape),
    "F-ordered": lambda a: a.T,
    "read-only": make_read_only,
}
NUMPY_CALLS = {
    "unchanged": (lambda a: nr.reshape(a, a.shape), lambda a: a),
    "C": (lambda a: nr.reshape(a, -1, donate=True), np.ravel),
    "F": (lambda a: nr.reshape(a, -1, order="F"), lambda a: a.ravel("F")),
    "view": (lambda a: nr.view(a)[1:].materialize(), lambda a: a[1:]),
}
busy = jax.jit(lambda x: x @ x @ x)


@pytest.mark.parametrize("shape", [(4, 6), (1024, 1024)])
@pytest.mark.parametrize("call", NUMPY_CALLS)
@pytest.mark.parametrize("form", NUMPY_FORMS)
def test_later_write_to_numpy_input_changes_nothing(form, call, shape):
    ours, numpy = NUMPY_CALLS[call]
    base = copy_aligned(arange(shape))
    a = NUMPY_FORMS[form](base)
    expected = numpy(a).copy()
    ours(a)  # compiles, which would otherwise give the queue time to drain
    busy(jnp.ones((600, 600)))
    result = ours(a)
    base[...] = -1
    assert_same(result, expected)


def test_numpy_constant_under_jit_is_copied_too():
    a = copy_aligned(A)
    function = jax.jit(lambda: nr.reshape(a, -1))
    function()
    a[...] = -1
    assert_same(function(), A.ravel())


@pytest.mark.parametrize("order", "CF")
def test_big_endian_memory_map_is_read_and_closed(tmp_path, order):
    mapped = np.memmap(tmp_path / "data", ">f4", "w+", shape=A.shape, order=order)
    mapped[...] = A
    whole, part = nr.reshape(mapped, -1), nr.view(mapped)[::-2, 1].materialize()
    mapped[...] = -1
    assert_same(whole, A.ravel())
    assert_same(part, A[::-2, 1])


def test_view_reads_only_what_it_keeps_of_a_numpy_array():
    terabytes = np.broadcast_to(np.arange(10**6, dtype=np.float32), (10**6, 10**6))
    assert_same(nr.view(terabytes).transpose()[3:5, :2].materialize(), terabytes.T[3:5, :2])
