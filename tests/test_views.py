import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    arange,
    assert_same,
    compute_offsets,
    declared_jit,
    list_primitives,
    sample_shape,
    sample_view_op,
)
from numpy.lib.stride_tricks import sliding_window_view

from nnreshape import (
    CopyRequiredError,
    InvalidShapeError,
    StridedLayout,
    TracedShapeError,
    view,
)
from nnreshape import layers as nl
from nnreshape.runtime import host_arrays, inputs


def test_reshape_after_a_transpose_reads_the_new_order():
    v = view(jnp.arange(12).reshape(1, 2, 2, 3)).transpose((0, 2, 1, 3)).reshape((1, 4, 3))
    assert v.materialize().ravel().tolist() == [0, 1, 2, 6, 7, 8, 3, 4, 5, 9, 10, 11]


@pytest.mark.parametrize(
    ("shape", "index", "target"), [((2, 4, 256), np.s_[1:], (4, 1, 256)), ((2, 6), 1, (2, 3))]
)
def test_reshaped_slice_can_grow_an_axis_and_be_used_further(shape, index, target):
    a = arange(shape)
    v, expected = view(jnp.asarray(a))[index].reshape(target), a[index].reshape(target)
    assert_same(v.materialize() + 1, expected + 1)
    assert_same(v[1:, ..., ::-1].transpose().materialize(), expected[1:, ..., ::-1].T)


def test_empty_result_keeps_its_dtype():
    result = view(jnp.ones((2, 3), jnp.int8))[2:].reshape((3, 0)).materialize()
    assert_same(result, np.zeros((3, 0), np.int8))


def sample_chain(rng):
    a = result = arange(sample_shape(rng, (1, 2, 3, 4, 4, 6, 6)))
    steps = []
    for _ in range(rng.randint(1, 7)):
        step = sample_view_op(rng, result.shape)
        if step(result).size or rng.random() < 0.1:
            steps.append(step)
            result = step(result)

    def chain(x):
        for step in steps:
            x = step(x)
        return x

    return a, chain


@pytest.mark.parametrize("seed", range(4))
def test_random_chains_agree_with_numpy(seed):
    rng = random.Random(seed)
    for _ in range(50):
        a, chain = sample_chain(rng)
        x = rng.choice([jnp.asarray, jnp.asarray, np.asarray, lambda a: a.copy("F")])(a)
        v = chain(view(x))
        assert v.shape == v.layout.shape == chain(a).shape
        assert_same(v.materialize(), chain(a))


def test_gradients_of_random_chains_go_to_the_elements_that_were_read():
    rng = random.Random(0)
    for _ in range(30):
        a, chain = sample_chain(rng)
        weights, expected = arange(chain(a).shape) + 1, np.zeros(a.size, np.float32)
        expected[chain(a).astype(int)] = weights

        def loss(x, chain=chain, weights=weights):
            return (chain(view(x)).materialize() * weights).sum()

        assert_same(jax.jit(jax.grad(loss))(a), expected.reshape(a.shape))


def test_view_serves_as_an_input():
    assert_same(view(view(arange((2, 3))).transpose())[0].materialize(), arange((2, 3))[:, 0])


def test_layout_describes_the_last_op():
    v = view(jnp.zeros((4, 6)))[1:, ::-2]
    assert v.layout == StridedLayout((3, 3), (6, -2), 11)
    assert v.reshape(9)[1:].layout == StridedLayout((8,), (1,), 1)


def test_repeat_is_a_stride_of_zero():
    a = arange((4, 6))
    v = view(a)[1:, ::-2].repeat("h w -> h 5 w")
    assert v.layout == StridedLayout((3, 5, 3), (6, 0, -2), 11)
    np.testing.assert_array_equal(compute_offsets(v.layout), v.materialize())


def test_transpose_and_its_inverse_leave_nothing():
    def apply_and_undo(x):
        v = view(x).transpose((2, 0, 1)).reshape((4, 6)).transpose()
        return v.reshape((2, 3, 4))[::-1][::-1].materialize()

    assert list_primitives(apply_and_undo, jnp.zeros((2, 3, 4))) == []


def test_transposes_merge_across_a_slice():
    x = jnp.zeros((4, 5, 6))
    assert list_primitives(lambda x: view(x).transpose()[1:].transpose().materialize(), x) == [
        "slice"
    ]


def test_long_chain_needs_no_deep_stack():
    v = view(jnp.asarray(arange((2, 3))))
    for _ in range(3001):
        v = v.transpose()
    assert v.layout.strides == (1, 3)
    assert_same(v.materialize(), arange((2, 3)).T)


@pytest.mark.parametrize("index", [[0, 1], np.array([0]), True, 1.0, (..., ...), np.s_[::0]])
def test_only_basic_indexing_is_accepted(index):
    with pytest.raises(InvalidShapeError):
        view(jnp.zeros((2, 3)))[index]


def test_traced_index_is_rejected():
    with pytest.raises(TracedShapeError):
        jax.jit(lambda x, i: view(x)[i:].materialize())(jnp.zeros(3), 1)


def test_numpy_reads_the_values_of_a_view():
    a = arange((2, 3))
    v = view(jnp.asarray(a)).transpose()
    np.testing.assert_array_equal(np.asarray(v), a.T, strict=True)
    np.testing.assert_array_equal(np.array(v, np.int8), a.T.astype(np.int8), strict=True)
    assert np.array(v).flags.writeable
    with pytest.raises(CopyRequiredError):
        np.asarray(v, copy=False)


def test_view_that_moves_nothing_has_the_layout_of_its_base():
    v = view(jnp.zeros((2, 3))).transpose().reshape(6).reshape((3, 2)).transpose()
    assert v.layout == StridedLayout.contiguous((2, 3))


def test_layout_addresses_the_base_whenever_numpy_needs_no_copy():
    rng, views = random.Random(0), 0
    for _ in range(1500):
        a, chain = sample_chain(rng)
        if np.shares_memory(expected := chain(a), a):
            views += 1
            np.testing.assert_array_equal(compute_offsets(chain(view(a)).layout), expected)
    assert views > 500


@pytest.mark.parametrize("convert", [jax.device_put, np.asarray])
def test_one_compile_serves_every_offset(convert, compilations):
    a = arange((30, 4, 5, 3))
    x = convert(a)

    def steps(v, i):
        return v[i + 7 : i - 1 : -1, i % 2 :][:, :3].transpose((0, 3, 1, 2)).reshape(-1)[i : i + 90]

    for i in range(1, 20):
        assert_same(steps(view(x), i).materialize(), steps(a, i))
    assert len(compilations) == 1


def test_ops_that_do_not_fuse_are_separated_for_the_compiler():
    """XLA's time to compile one fusion of them all would be exponential."""
    x = y = arange((2, 60))
    groups = [4, 6, 10] * 10
    for count in groups:
        y = y.reshape(2, count, -1).mT.reshape(2, 60)
    chain = nl.Chain(*map(nl.ChannelShuffle, groups))
    runs = " ".join(list_primitives(chain, x)).split("optimization_barrier")
    assert max(run.count("transpose") for run in runs) <= 3
    assert_same(chain(x), y)
    assert_same(declared_jit(chain)(x), y)
    assert_same(jax.vmap(jax.grad(lambda x: (chain(x) ** 2).sum() / 2))(x), x)


def sample_op(rng, shape):
    """A step for a view, and the same for a NumPy array."""
    if not shape or 0 in shape or rng.random() < 0.6:
        return (sample_view_op(rng, shape),) * 2
    axis, by = rng.randrange(len(shape)), rng.randint(1, 3)
    mode, size = rng.choice(["edge", "reflect", "wrap"]), min(by, shape[axis])
    return rng.choice(
        [
            (lambda v: v.roll(by, axis), lambda a: np.roll(a, by, axis)),
            (lambda v: v.pad((by, 0), mode), lambda a: np.pad(a, (by, 0), mode)),
            (lambda v: v.pad(1, constant_values=-by), lambda a: np.pad(a, 1, constant_values=-by)),
            (lambda v: v.windows(size, axis), lambda a: sliding_window_view(a, size, axis)),
            (lambda v: v.repeat("... -> 2 ..."), lambda a: np.stack([a, a])),
        ]
    )


@pytest.mark.parametrize("order", "CF")
def test_only_the_kept_part_of_a_file_is_read(order, tmp_path, monkeypatch):
    read, convert = [], inputs.copy_checked
    for module in (inputs, host_arrays):
        monkeypatch.setattr(
            module, "copy_checked", lambda a, b: (read.append(a.size), convert(a, b))
        )
    np.save(tmp_path / "data.npy", np.asarray(arange((6, 8, 5, 3)), order=order))
    data, rng = np.load(tmp_path / "data.npy", mmap_mode="r"), random.Random(order)
    named = [lambda v: v[..., 0][5], lambda v: v[:, 1:7].reshape((6, -1))[5]]
    for index in range(100):
        v, a = view(data), np.array(data)
        for _ in range(rng.randint(1, 4) if index >= len(named) else 1):
            ours, theirs = [named[index]] * 2 if index < len(named) else sample_op(rng, a.shape)
            v, a = ours(v), np.asarray(theirs(a))
        read.clear()
        assert_same(v.materialize(), a)
        assert sum(read) <= a.size


def test_outer_of_two_pads_fills_its_own_padding():
    a = arange((40, 40))
    corner = view(a).pad(1, constant_values=-1).pad(1, constant_values=-2)[:3, :3]
    assert_same(corner.materialize(), np.float32([[-2, -2, -2], [-2, -1, -1], [-2, -1, 0]]))
