import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import arange
from jax.experimental import sparse

from nnreshape import (
    AxisError,
    BatchError,
    InvalidShapeError,
    mask_inputs,
    pad_batch,
    pad_sequences,
)
from nnreshape.layers import Flatten


def find_bucket(size, **options):
    return len(pad_batch(np.zeros(size, bool), **options)[1])


def test_default_buckets_are_few_tight_and_unbounded():
    padded = [find_bucket(size) for size in range(1, 257)]
    assert len(set(padded)) <= 8
    assert sum(padded) <= 1.35 * sum(range(1, 257))
    assert find_bucket(10**6) == 2**20


def test_buckets_and_multiples():
    assert [find_bucket(size, multiple_of=6) for size in (1, 24, 25, 49)] == [24, 24, 48, 96]
    assert [find_bucket(size, buckets=[10, 3]) for size in (1, 3, 4)] == [3, 3, 10]
    assert find_bucket(4, buckets=(3, 10), multiple_of=4) == 4


@pytest.mark.parametrize("axis", [1, -1])
def test_pytree_is_padded_with_a_valid_row_and_nothing_compiles(axis, compilations):
    a = arange((2, 3))
    batch = {"host": a, "device": [jax.device_put(a.astype(jnp.bfloat16))], "nothing": None}
    padded, mask = pad_batch(batch, axis=axis, buckets=4, fill="repeat")
    assert mask.tolist() == [True, True, True, False]
    np.testing.assert_array_equal(padded["host"], a[:, [0, 1, 2, 2]], strict=True)
    np.testing.assert_array_equal(
        padded["device"][0], padded["host"].astype(jnp.bfloat16), strict=True
    )
    assert not compilations


def test_each_array_of_a_sequence_gets_its_own_fill():
    ids = np.array([[5, 6, 7]])
    batch = {"ids": ids, "attention_mask": ids * 0 + 1, "more": (ids, None, -ids), "none": None}
    fill = {"ids": "repeat", "attention_mask": 0, "more": np.int32(-100), "none": None}
    padded, mask = pad_batch(batch, axis=1, buckets=5, fill=fill)
    assert padded["ids"].tolist() == [[5, 6, 7, 7, 7]]
    assert padded["attention_mask"].tolist() == [mask.tolist()] == [[1, 1, 1, 0, 0]]
    assert padded["more"][2].tolist() == [[-5, -6, -7, -100, -100]]


def test_sequences_are_stacked_with_their_labels():
    samples = [
        {"ids": [5, 6, 7], "frames": arange((3, 2)), "label": 1},
        {"ids": [8], "frames": jnp.ones((1, 2)), "label": np.int64(0)},
        {"ids": [], "frames": np.ones((0, 2), np.float32), "label": 2},
    ]
    fill = {"ids": -1, "frames": -np.inf, "label": 0}
    padded, mask = pad_sequences(samples, fill=fill, buckets=(2, 4))
    ids = np.array([[5, 6, 7, -1], [8, -1, -1, -1], [-1] * 4])
    np.testing.assert_array_equal(padded["ids"], ids, strict=True)
    np.testing.assert_array_equal(mask, ids > 0, strict=True)
    np.testing.assert_array_equal(padded["frames"][mask], [[0, 1], [2, 3], [4, 5], [1, 1]])
    assert (padded["frames"].dtype, padded["frames"][~mask].max()) == (np.float32, -np.inf)
    assert padded["label"].tolist() == [1, 0, 2]


def test_sequences_can_be_padded_on_the_left():
    padded, mask = pad_sequences([[5, 6, 7], [8]], side="left", buckets=3, multiple_of=2)
    assert padded.tolist() == [[0, 5, 6, 7], [0, 0, 0, 8]]
    np.testing.assert_array_equal(mask, padded > 0)
    assert pad_sequences([[5, 6]], side="left", buckets=4, fill="repeat")[0].tolist() == [
        [5, 5, 5, 6]
    ]


def test_64_bit_hashes_are_not_rounded_to_floats():
    big = 2**63 + 1
    samples = [([big, 1], big), ([3], 3), (np.array([big], np.uint64), True)]
    (ids, labels), _ = pad_sequences(samples, buckets=2)
    assert ids.tolist() == [[big, 1], [3, 0], [big, 0]]
    assert labels.tolist() == [big, 3, 1]
    signed, _ = pad_sequences([np.array([2**60 + 1], np.uint64), [-1]], buckets=1)
    assert signed.tolist() == [[2**60 + 1], [-1]]
    assert pad_sequences([[1, 2], [0.5]], buckets=2)[0].tolist() == [[1, 2], [0.5, 0]]


@pytest.mark.parametrize("convert", [np.array, jnp.array, tuple, list])
def test_list_of_rows_is_one_sequence(convert):
    padded, mask = pad_sequences([[convert([0, 1, 2]), convert([1, 3, 4])], []], buckets=4)
    assert padded.tolist() == [[[0, 1, 2], [1, 3, 4], *[[0] * 3] * 2], [[0] * 3] * 4]
    assert mask.sum(1).tolist() == [2, 0]


@pytest.mark.parametrize(
    ("samples", "dtype"),
    [
        ([np.zeros(0, np.int32), []], np.int32),
        ([[], np.zeros((0, 2), np.float16)], np.float16),
        ([np.array([]), np.ones(1, np.uint8)], np.uint8),
        ([[], []], np.int64),
        ([[True], []], bool),
        ([[1, 0.5]], np.float64),
    ],
)
def test_empty_list_does_not_change_the_dtype(samples, dtype):
    assert pad_sequences(samples)[0].dtype == dtype


@pytest.mark.parametrize(("side", "fill"), [("right", -1), ("left", "repeat")])
def test_several_axes_equal_np_pad(side, fill):
    images = [np.arange(2 * h * w).reshape(h, w, 2) for h, w in ((2, 5), (3, 1))]
    padded, (rows, columns) = pad_sequences(images, axes=2, buckets=(4, 6), side=side, fill=fill)
    options = {"mode": "edge"} if fill == "repeat" else {"constant_values": fill}
    for index, x in enumerate(images):
        widths = [(0, 4 - x.shape[0]), (0, 6 - x.shape[1]), (0, 0)]
        expected = np.pad(x, np.flip(widths, 1) if side == "left" else widths, **options)
        np.testing.assert_array_equal(padded[index], expected)
        np.testing.assert_array_equal(padded[index][rows[index]][:, columns[index]], x)


def test_named_axes_strings_and_a_partial_fill():
    samples = [
        {
            "image": np.ones((3, n, 2)),
            "boxes": [(0, 1, 2, 3)] * (n - 1),
            "labels": [7] * (n - 1),
            "size": [n, 2],
            "file": f"{n}.png",
            "words": ["a"] * n,
        }
        for n in (1, 3)
    ]
    axes, buckets = {"image": "_ h w", "boxes": "n", "labels": "n"}, {"n": 2, "h": 4, "w": 2}
    batch, masks = pad_sequences(samples, axes=axes, fill={"labels": -100}, buckets=buckets)
    assert batch["labels"].tolist() == [[-100, -100], [7, 7]]
    assert batch["boxes"].tolist() == [[[0] * 4] * 2, [[0, 1, 2, 3]] * 2]
    assert (batch["image"].shape, batch["size"].tolist()) == ((2, 3, 4, 2), [[1, 2], [3, 2]])
    assert (batch["file"].tolist(), batch["words"][0]) == (["1.png", "3.png"], ["a"])
    assert masks["boxes"] is masks["labels"]
    assert masks["file"] is masks["size"] is masks["image"][0] is None

    def function(sample):
        return sample["image"].size + (sample["boxes"][:, 3] * sample["labels"]).sum()

    for text in ("file", "words"):
        del batch[text], masks[text]
    assert jax.vmap(mask_inputs(function))(batch, where=(masks,)).tolist() == [6, 18 + 42]


def test_key_that_the_fill_of_a_batch_omits_gets_the_default():
    padded, _ = pad_batch({"a": np.ones(1), "b": np.ones(1)}, buckets=2, fill={"a": 5})
    assert (padded["a"].tolist(), padded["b"].tolist()) == ([1, 5], [1, 1])


def test_prng_keys_are_padded_too():
    keys = jax.random.split(jax.random.key(0), 3)
    padded, _ = pad_batch(keys, buckets=4)
    assert (padded == keys[np.array([0, 1, 2, 2])]).all()


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: pad_batch(np.zeros((0, 2))), BatchError, "empty"),
        (lambda: pad_batch({}), BatchError, "no array"),
        (lambda: pad_batch(np.zeros(9), buckets=(4, 8)), BatchError, "largest bucket holds 8"),
        (lambda: jax.jit(pad_batch)(np.zeros(3)), BatchError, "before the jitted step"),
        (lambda: pad_batch(np.zeros(3), axis=1), AxisError, "out of range for batch"),
        (lambda: pad_batch(np.zeros(3), buckets=()), InvalidShapeError, "empty"),
        (lambda: pad_batch(np.zeros(3), multiple_of=0), InvalidShapeError, "at least 1"),
        (lambda: pad_batch([1, 2, 3]), TypeError, r"batch\[0\] is int"),
        (lambda: pad_batch([[1, 2], [3]]), TypeError, "pad_sequences"),
        (lambda: pad_batch({"a": [np.ones(2), np.ones(3)]}), BatchError, "pad_sequences"),
        (lambda: pad_batch(np.ones((1, 3)), axis=1), BatchError, "axis=1 needs a fill"),
        (lambda: pad_batch(np.ones(3), axis=-1), BatchError, "needs a fill"),
        (lambda: pad_batch(np.ones(3, np.uint8), fill=-100), BatchError, "uint8, which cannot"),
        (lambda: pad_batch(np.ones(3, int), fill=0.5), BatchError, "cannot hold the fill 0.5"),
        (lambda: pad_batch(np.ones(3, int), fill=np.nan), BatchError, "cannot hold"),
        (lambda: pad_batch(np.ones(3, bool), fill=2), BatchError, "cannot hold"),
        (lambda: pad_batch(np.ones(3, np.float16), fill=-1e9), BatchError, "cannot hold"),
        (lambda: pad_batch(np.ones(3, jnp.float8_e4m3fn), fill=np.inf), BatchError, "cannot hold"),
        (lambda: pad_batch(np.ones(3), fill="zeros"), InvalidShapeError, "'repeat' or a number"),
        (lambda: pad_batch({"a": np.ones(3)}, fill={"b": 0}), BatchError, "does not match"),
        (lambda: pad_batch({"a": np.ones(3)}, fill={"a": None}), InvalidShapeError, "a number"),
        (lambda: pad_sequences([]), BatchError, "no sample"),
        (lambda: pad_sequences({"ids": [[1]]}), TypeError, "one item for each sample"),
        (lambda: pad_sequences([1, 2]), BatchError, "no array with an axis"),
        (lambda: pad_sequences(["ab"]), BatchError, "no array with an axis"),
        (lambda: pad_sequences([[1], "ab"]), TypeError, r"sequences\[1\] is str"),
        (lambda: pad_sequences([[{"a": 1}]]), BatchError, "A list is one sequence"),
        (lambda: pad_sequences([[1, "a"]]), BatchError, "no array of numbers"),
        (lambda: pad_sequences([[np.ones(3), 1]]), BatchError, "uneven"),
        (lambda: pad_sequences([[1]], axes=2), AxisError, "no axis 1 to pad"),
        (lambda: pad_sequences([[1]], axes=0), InvalidShapeError, "at least 1"),
        (lambda: pad_sequences([{"a": [1]}], axes={"b": "n"}), BatchError, "does not match"),
        (lambda: pad_sequences([{"a": [1]}], axes={"a": 1}), InvalidShapeError, "names the"),
        (lambda: pad_sequences([("a", [1])], axes=("m", "n")), BatchError, "is text"),
        (lambda: pad_sequences([[1]], axes="n", buckets={"m": 4}), InvalidShapeError, "'m'"),
        (lambda: pad_batch(sparse.BCOO.fromdense(np.eye(2))), TypeError, "batch is BCOO"),
        (lambda: pad_sequences([sparse.BCSR.fromdense(np.eye(2))]), TypeError, "is BCSR"),
        (lambda: pad_sequences([[[1], [1, 2]]]), BatchError, "uneven"),
        (lambda: pad_sequences([{"a": [1]}, {"b": [1]}]), BatchError, r"sequences\[1\] is"),
        (lambda: pad_sequences([([1], [1, 2])]), BatchError, "a name of its own"),
        (lambda: pad_sequences([([1], 1), ([1], [1])]), BatchError, "is a scalar, but"),
        (lambda: pad_sequences([np.ones((2, 3)), np.ones((2, 1))]), BatchError, "only the axes"),
        (lambda: pad_sequences([[1, 2, 3]], buckets=2), BatchError, "largest bucket holds 2"),
        (lambda: pad_sequences([[1], []], fill="repeat"), BatchError, "empty"),
        (lambda: pad_sequences([[2**63, -1]]), BatchError, "no integer type holds both"),
        (lambda: pad_sequences([[2**63], [-1]]), BatchError, "no integer type holds both"),
        (lambda: pad_sequences([(1, 2), (3,)]), BatchError, "each sequence as a list"),
        (lambda: pad_sequences([([1], 1), ([], [])]), BatchError, "is a scalar, but"),
        (lambda: pad_batch(np.ones((1, 2**20, 2**4), bool), buckets=2**30), BatchError, "memory"),
        (lambda: pad_sequences([[1]], side="top"), InvalidShapeError, "'right' or 'left'"),
    ],
)
def test_errors(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


@pytest.mark.parametrize("size", [3, 5])
def test_masked_step_equals_the_unpadded_one_with_batch_norm(size):
    def step(x, mask):
        rngs = nnx.Rngs(0)
        # Eight features and eight padded rows: here a mask of the wrong rank would broadcast.
        model = nnx.Sequential(Flatten(), nnx.Linear(6, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs))

        def loss(model):
            flatten, linear, norm = model.layers
            y = norm(linear(flatten(x)), mask=None if mask is None else mask[:, None])
            return jnp.linalg.norm(y - jnp.arange(8.0)[None], axis=1).mean(where=mask)

        return nnx.value_and_grad(loss)(model), nnx.state(model, nnx.BatchStat)

    x = np.random.default_rng(0).normal(size=(size, 2, 3)).astype(np.float32)
    padded, plain = jax.tree.leaves(step(*pad_batch(x, buckets=8))), jax.tree.leaves(step(x, None))
    for actual, expected in zip(padded, plain, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4, equal_nan=False)
