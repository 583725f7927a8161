import json
import random
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import arange, sample_reshape, sample_shape
from onnx import helper
from onnx.reference import ReferenceEvaluator

from nnreshape import ReshapeError, evaluate_shape


def try_evaluate_shape(*arguments, **options):
    try:
        return evaluate_shape(*arguments, **options)
    except ReshapeError:
        return None


@pytest.mark.parametrize(
    ("input_shape", "shape", "expected"),
    [
        ((32, 784), (-1, 28, 28, 1), (32, 28, 28, 1)),
        ((0, 6), (None, 2, -1), (0, 2, 3)),
        ((25, 64), (-1, 400), (4, 400)),
        ((25, 64), (None, 400), None),
        ((0, 64), (None, 400), None),
        ((2, 3, 4), (4, None, 2), None),
        ((2, 3, 4), (2, None, 2, 2), (2, 3, 2, 2)),
        ((2, 6, 5, 7), (-1, 4, None, None), (3, 4, 5, 7)),
        ((0, 2, 6), (0, None, -1), (0, 2, 6)),
        ((1, 1), (), ()),
        ((2**31, 2**31), -1, (2**62,)),
        ((2**53 + 1, 3), (3, -1), (3, 2**53 + 1)),
        ((None, 784), (-1, 28, 28), (None, 28, 28)),
        ((None, None, 6), (None, -1, 4), (None, None, 4)),
        ((None, 6), (4, 6), (4, 6)),
        ((None, 6), (0, 6), (0, 6)),
        ((None, 6), (None, 5), None),
    ],
)
def test_default_dialect(input_shape, shape, expected):
    assert try_evaluate_shape(input_shape, shape) == expected


@pytest.mark.parametrize("dialect", ["onnx", "mxnet"])
def test_copied_unknown_cancels(dialect):
    assert evaluate_shape((None, 3, 4), (0, -1), dialect=dialect) == (None, 12)


@pytest.mark.parametrize(
    "shape", [[3, -1], np.array([3, -1]), jnp.array([3, 2]), (np.int8(3), jnp.array(2))]
)
def test_every_form_of_shape_gives_plain_integers(shape):
    result = evaluate_shape(np.array([2, 3]), shape)
    assert result == (3, 2)
    assert [type(size) for size in result] == [int, int]


def test_narrow_numpy_integers_do_not_overflow():
    assert evaluate_shape(np.array([200, 200], np.uint8), -1) == (40000,)


def sample_requests(seed, entries):
    rng = random.Random(seed)
    for _ in range(1000):
        input_shape = sample_shape(rng, (0, 1, 2, 2, 3, 4, 6))
        shape = sample_reshape(rng, input_shape)
        yield input_shape, [rng.choice(entries) if rng.random() < 0.3 else n for n in shape]


def test_integers_agree_with_numpy():
    for input_shape, shape in sample_requests(0, [-1, -1, 0, 2]):
        try:
            expected = np.empty(input_shape).reshape(shape).shape
        except ValueError:
            expected = None
        assert try_evaluate_shape(input_shape, shape) == expected


def test_onnx_dialect_agrees_with_the_reference_operator():
    reference = ReferenceEvaluator(helper.make_node("Reshape", ["x", "shape"], ["y"]))
    for input_shape, shape in sample_requests(1, [-1, 0, 0]):
        try:
            inputs = {"x": arange(input_shape), "shape": np.array(shape)}
            expected = reference.run(None, inputs)[0].shape
        except ValueError, IndexError:
            expected = None
        assert try_evaluate_shape(input_shape, shape, dialect="onnx") == expected


def test_mxnet_dialect_agrees_with_recorded_answers():
    """The rows hold generated requests and what MXNet 1.9.1 answered; null is a refusal."""
    lines = (Path(__file__).parent / "data/mxnet_shapes.jsonl").read_text().splitlines()
    assert len(lines) == 200
    for row in map(json.loads, lines):
        result = try_evaluate_shape(
            row["input"], row["shape"], dialect="mxnet", reverse=row["reverse"]
        )
        assert (None if result is None else list(result)) == row["output"], row


def test_mxnet_infers_the_axis_where_the_minus_one_occurs():
    assert evaluate_shape((6, 5, 4), (-4, 2, 3, -1, 2), dialect="mxnet") == (2, 3, 10, 2)
    assert evaluate_shape((2, 3), (-2, -1), dialect="mxnet") == (2, 3, 1)
    assert evaluate_shape((5, 6), (0, 2, -1, -4), dialect="mxnet", reverse=True) == (5, 2, 3)
