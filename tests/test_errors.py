import ast
import pickle
import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import sample_shape

import nnreshape as nr
from nnreshape import layers as nl


def call_on_zeros(layer, *shape):
    return layer(jnp.zeros(shape))


def traced_entry():
    jax.jit(lambda x, n: nr.reshape(x, (n, -1)))(jnp.zeros(6), 2)


FAILURES = [
    (
        lambda: call_on_zeros(nl.Reshape((4, 4)), 3, 16),
        nr.SizeMismatchError,
        "batch axis: use (-1, 4, 4)",
        {},
    ),
    (lambda: call_on_zeros(nl.Reshape((2**56, 0)), 0), nr.InvalidShapeError, "2**56", {}),
    (lambda: nr.reshape(np.zeros((2**56, 0), "i1"), 0), nr.InvalidShapeError, "2**56", {}),
    (lambda: nr.pack([np.zeros((0, 2**55), "i1")] * 2, "b *"), nr.InvalidShapeError, "2**56", {}),
    (lambda: call_on_zeros(nl.Repeat("a -> a b", b=2**55), 2), nr.InvalidShapeError, "2**56", {}),
    (
        lambda: call_on_zeros(nl.Reshape((None, 400)), 25, 16, 2, 2),
        nr.SizeMismatchError,
        "Reshape((None, 400)) got an input of shape (25, 16, 2, 2): each sample has "
        "16 * 2 * 2 = 64 elements, not 400. Use (None, 64), or (None, -1) to infer it.",
        {"input_shape": (25, 16, 2, 2), "shape": (None, 400), "actual": 64, "expected": 400},
    ),
    (
        lambda: nr.reshape(jnp.zeros((16, 784)), (32, 28, 28)),
        nr.SizeMismatchError,
        "reshape(x, (32, 28, 28)) got an input of shape (16, 784): it has 16 * 784 = 12544 "
        "elements, not 25088. Use (16, 28, 28), or (-1, 28, 28) to infer it.",
        {"shape": (32, 28, 28)},
    ),
    (
        lambda: nr.evaluate_shape((2, 3, 4), (4, None, 2)),
        nr.SizeMismatchError,
        "the axes before the kept axis 1 hold 2 elements, not 4",
        {"input_shape": (2, 3, 4), "shape": (4, None, 2)},
    ),
    (
        lambda: call_on_zeros(nl.Reshape((-1, 300)), 25, 16, 2, 2),
        nr.IndivisibleError,
        "not a multiple of 300. One sample has 16 * 2 * 2 = 64 elements",
        {"size": 1600, "divisor": 300, "shape": (-1, 300)},
    ),
    (
        lambda: nl.Reshape((None, 5, -1)).output_shape((None, 12)),
        nr.IndivisibleError,
        "(None, 12): each sample has 12 elements, which is not a multiple of 5",
        {"input_shape": (None, 12)},
    ),
    (
        lambda: call_on_zeros(nl.Patchify(2), 1, 15, 15, 3),
        nr.IndivisibleError,
        "Patchify(2) got an input of shape (1, 15, 15, 3): "
        "the height is 15, which is not a multiple of 2. The nearest sizes that work are 14 and 16",
        {"size": 15, "divisor": 2, "input_shape": (1, 15, 15, 3)},
    ),
    (
        lambda: call_on_zeros(nl.PixelUnshuffle(4, mode="DCR"), 4, 3, 1),
        nr.IndivisibleError,
        "width is 3",
        {},
    ),
    (
        lambda: call_on_zeros(nl.PixelShuffle(2, mode="CRD"), 2, 2, 6),
        nr.IndivisibleError,
        "channel count",
        {},
    ),
    (
        lambda: call_on_zeros(nl.ChannelShuffle(4), 2, 6),
        nr.IndivisibleError,
        "work are 4 and 8",
        {},
    ),
    (lambda: nl.Unpatchify(2, (4, 5)), nr.IndivisibleError, "Unpatchify: the width is 5", {}),
    (
        lambda: call_on_zeros(nl.Unpatchify(2, 4), 5, 4),
        nr.SizeMismatchError,
        "patch count has size 5",
        {},
    ),
    (
        lambda: call_on_zeros(nl.Squeeze(1), 1, 3),
        nr.SizeMismatchError,
        "axis 1 has size 3",
        {"axis": 1},
    ),
    (
        lambda: call_on_zeros(nl.Unflatten(1, (2, 2)), 3, 5),
        nr.SizeMismatchError,
        "axis 1 has size 5, not 2 * 2 = 4",
        {"shape": (2, 2)},
    ),
    (
        lambda: call_on_zeros(nl.Chain(nl.Flatten(), nl.Unflatten(1, (5, -1))), 2, 3, 4),
        nr.IndivisibleError,
        "Unflatten(1, (5, -1)) got an input of shape (2, 12)",
        {"input_shape": (2, 12)},
    ),
    (
        lambda: nl.Reshape((-1, -1)),
        nr.MultipleInferredError,
        "Reshape: (-1, -1) has 2 entries of -1",
        {"shape": (-1, -1), "input_shape": None},
    ),
    (lambda: nl.Reshape((-4, -1, -1), dialect="mxnet"), nr.MultipleInferredError, "-4 can", {}),
    (lambda: nl.Rearrange("(a b) -> a b"), nr.MultipleInferredError, "as in b=2", {}),
    (lambda: nl.Reshape((0, -1)), nr.AmbiguousShapeError, "To keep an input axis use None", {}),
    (
        lambda: call_on_zeros(nl.Reshape((0, -1), dialect="onnx"), 0, 3),
        nr.AmbiguousShapeError,
        "any size",
        {},
    ),
    (
        lambda: nl.Flatten().inverse((None, None, None)),
        nr.AmbiguousShapeError,
        "unknown sizes of input axes (1, 2)",
        {"axes": (1, 2)},
    ),
    (
        lambda: nl.Custom(lambda x: x[1:]).inverse((3, 2)),
        nr.NotInvertibleError,
        "it keeps only 2 of the 3 indices",
        {"input_shape": (3, 2)},
    ),
    (
        lambda: call_on_zeros(nl.Patchify(4), 2, 3, 8, 8),
        nr.IndivisibleError,
        "fit channels_first=True",
        {},
    ),
    (
        lambda: call_on_zeros(nl.PixelShuffle(2, mode="CRD", channels_first=True), 2, 5, 5, 8),
        nr.IndivisibleError,
        "would fit channels_first=False",
        {},
    ),
    (
        lambda: call_on_zeros(nl.ChannelShuffle(2), 1, 4, 3),
        nr.IndivisibleError,
        "channels_first=True",
        {},
    ),
    (
        lambda: call_on_zeros(nl.Patchify(4), 3, 8, 2),
        nr.IndivisibleError,
        "axis, as in patch_size=(4,).",
        {},
    ),
    (
        lambda: call_on_zeros(nl.PixelUnshuffle(4, mode="CRD"), 3, 2, 8),
        nr.IndivisibleError,
        "as in factor=(4,) with channels_first=True",
        {},
    ),
    (traced_entry, nr.TracedShapeError, "static_argnames", {}),
    (lambda: nl.Reshape((2.0, 3)), nr.InvalidShapeError, "an integer, not 2.0", {"value": 2.0}),
    (lambda: nl.Reshape((True, 3)), nr.InvalidShapeError, "an integer, not True", {}),
    (lambda: nl.Reshape("2"), nr.InvalidShapeError, "not '2'", {"shape": "2"}),
    (lambda: nl.Reshape((2, -2)), nr.InvalidShapeError, "dialect='mxnet'", {}),
    (lambda: nl.Reshape((None,), dialect="onnx"), nr.InvalidShapeError, "Use 0", {}),
    (lambda: nl.Reshape((-4, 2), dialect="mxnet"), nr.InvalidShapeError, "two sizes", {}),
    (lambda: nl.Reshape(-1, reverse=True), nr.InvalidShapeError, "dialect='mxnet'", {}),
    (lambda: nl.Reshape(-1, order="A"), nr.InvalidShapeError, "'C' or 'F', not 'A'", {}),
    (lambda: nl.Reshape((1,) * 65), nr.InvalidShapeError, "65 entries; the limit is 64", {}),
    (lambda: nl.Reshape((2**32, 2**31)), nr.InvalidShapeError, "2**63", {}),
    (lambda: call_on_zeros(nl.Unsqueeze(0), *[1] * 64), nr.InvalidShapeError, "65 axes", {}),
    (lambda: nl.Chain(nl.Flatten(), jnp.tanh), nr.InvalidShapeError, "nnx.Sequential", {}),
    (lambda: call_on_zeros(nl.Flatten(), 3), nr.AxisError, "axis 1 is out of range", {"axis": 1}),
    (
        lambda: call_on_zeros(nl.Flatten(0, 5), 2, 3),
        nr.AxisError,
        "Use one from -2 to 1",
        {"axis": 5},
    ),
    (lambda: nl.Flatten(2, 1), nr.AxisError, "comes after", {}),
    (lambda: call_on_zeros(nl.Flatten(-1, 0), 2, 3), nr.AxisError, "comes after", {}),
    (lambda: call_on_zeros(nl.Squeeze((0, -2)), 1, 3), nr.AxisError, "more than once", {}),
    (lambda: nl.Permute((2, 1)), nr.AxisError, "batch axis. Use (0, 2, 1)", {}),
    (
        lambda: call_on_zeros(nl.Permute((1, 0)), 2, 3, 4),
        nr.AxisError,
        "orders 2 axes, but there are 3",
        {},
    ),
    (
        lambda: call_on_zeros(nl.Patchify(2), 4, 4),
        nr.AxisError,
        "(..., height, width, channel count)",
        {},
    ),
    (lambda: call_on_zeros(nl.Reshape((None, None)), 3), nr.AxisError, "needs input axis 1", {}),
    (lambda: nr.view(jnp.zeros(3))[3], nr.AxisError, "index 3 is out of range", {}),
    (
        lambda: nr.reshape(jnp.zeros((2, 3)), -1, order="F", copy=False),
        nr.CopyRequiredError,
        "order='F' moves elements",
        {"shape": (-1,), "input_shape": (2, 3)},
    ),
    (lambda: nr.reshape(1.0, 1, out_sharding=jax.P()), nr.ShardingError, "names no mesh", {}),
    (
        lambda: nr.pad_batch({"x": np.ones(2), "y": np.ones(3)}),
        nr.BatchError,
        "batch['x'] has length 2 but batch['y'] has 3",
        {"sizes": (2, 3)},
    ),
]


@pytest.mark.parametrize(("call", "kind", "message", "facts"), FAILURES)
def test_type_message_and_attributes_survive_pickling(call, kind, message, facts):
    with pytest.raises(kind) as caught:
        call()
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert type(error) is kind
        assert message in str(error)
        assert {name: getattr(error, name) for name in facts} == facts


def test_every_error_is_covered_and_catchable_as_a_builtin():
    assert {kind for _, kind, _, _ in FAILURES} == set(nr.ReshapeError.__subclasses__())
    assert issubclass(nr.ReshapeError, ValueError)
    assert issubclass(nr.AxisError, IndexError)


def test_every_suggested_shape_works():
    rng, suggestions = random.Random(0), 0
    for _ in range(2000):
        input_shape, shape = sample_shape(rng), sample_shape(rng, (None, 1, 2, 3, 4, -1))
        try:
            nr.evaluate_shape(input_shape, shape)
            continue
        except nr.ReshapeError as error:
            reason = error.reason
        for text in re.findall(r"(?:[Uu]se|or|as in) (\(.*?\))", reason):
            nr.evaluate_shape(input_shape, ast.literal_eval(text))
            suggestions += 1
    assert suggestions > 500


@pytest.mark.parametrize("impostor", [3.0, np.float32(3), True])
def test_number_that_hashes_equally_does_not_reach_the_cache(impostor):
    x = jnp.arange(3)
    for call in (lambda n: nr.reshape(x, (n, -1)), lambda n: nr.rearrange(x, "(a b) -> a b", a=n)):
        assert call(int(impostor)).shape[0] == impostor
        with pytest.raises(nr.InvalidShapeError):
            call(impostor)


@pytest.mark.parametrize(
    "value",
    [[1, 2], {"a": 1}, None, "ab", np.array(["a"]), np.ma.masked_all(2), np.zeros(2, "m8[s]")],
)
def test_what_is_no_array_is_a_type_error(value):
    for call in (nl.Flatten(0), nr.view, lambda x: nr.reshape(x, -1)):
        with pytest.raises(TypeError):
            call(value)


@pytest.mark.parametrize("sizes", [(2, -2), (0, -1), (-1, -1), (2, -5), (2, None), ()])
def test_hint_names_no_argument_that_the_caller_lacks(sizes):
    for call in (lambda: nl.Unflatten(1, sizes), lambda: nr.StridedLayout((3,), 1).reshape(sizes)):
        with pytest.raises(nr.ReshapeError) as caught:
            call()
        assert "dialect" not in str(caught.value)


@pytest.mark.parametrize("name", sorted(set(nl.__all__) - {"Layer"}))
def test_wrong_call_of_a_constructor_names_the_layer(name):
    with pytest.raises(TypeError, match=f"^{name}.__init__"):
        getattr(nl, name)(no_such_argument=1)


def test_image_that_fits_no_layout_gets_no_hint():
    with pytest.raises(nr.IndivisibleError, match=r"14 and 16\.$"):
        call_on_zeros(nl.Patchify(2), 1, 15, 16, 3)


def test_ref_gets_a_hint():
    for call in (nl.Flatten(0), jax.jit(nl.Flatten(0)), jax.jit(nr.view)):
        with pytest.raises(TypeError, match=r"ref\[\.\.\.\]"):
            call(jax.new_ref(jnp.ones(3)))
