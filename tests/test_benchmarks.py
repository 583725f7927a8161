"""The benchmark must stay runnable. Nothing here judges a time."""

import copies
import copy_cases
import einops
import jax
import jax.numpy as jnp
import numpy as np
import others
import pytest
import rules
import streams
import windows
from calls import LAYERS
from helpers import arange, assert_close, assert_same
from stream_models import WORKLOADS, train_step

from nnreshape import batch_jit
from nnreshape import layers as nl


@pytest.mark.parametrize(("layer", "shape", "pattern", "sizes"), LAYERS, ids=repr)
def test_each_layer_equals_its_benchmark_peer(layer, shape, pattern, sizes):
    assert_same(layer(arange(shape)), einops.rearrange(arange(shape), pattern, **sizes))


@pytest.mark.parametrize("name", others.BENCHMARKS)
def test_other_ops_equal_their_benchmark_peers(name):
    (ours, peers), x = others.BENCHMARKS[name], jnp.asarray(arange(others.SIZES["small"]))
    for peer in peers:
        assert_close(ours(x), peer(x))


def test_every_layer_is_benchmarked():
    layers = [layer for layer, *_ in (*LAYERS, *others.BENCHMARKS.values())]
    assert {type(layer).__name__ for layer in layers} >= set(nl.__all__) - {"Layer"}


def test_windows_equal_their_benchmark_peer():
    case = windows.Case(2, (7, 6), 3, 3, 2, True)
    layer, x = nl.Patchify(3, stride=2, channels_first=True), arange(case.shape)
    assert_same(windows.extract_patches_with_jax(x, (3, 3), 2, True), layer(x))
    assert tuple(windows.measure(case)) == windows.WAYS


def test_generated_copies_are_measured_in_every_way():
    case = next(c for c in copy_cases.generate_cases(0, (100, 20_000)) if c.dtype == "float32")
    assert copies.measure_alone(case)["copy"] == 1
    assert len(copies.measure_other_ways(case)) == 7


@pytest.mark.parametrize("name", WORKLOADS)
def test_stream_models_accept_their_inputs(name):
    inputs = WORKLOADS[name].draw_inputs(np.random.default_rng(0))
    step = streams.bind_new_model(batch_jit(train_step), WORKLOADS[name])
    assert step.func.eval_shape(*step.args, *inputs).shape == ()


def test_stream_chart_is_drawn(tmp_path):
    streams.draw_chart({"rnn": {"batch_jit": [2, 0.1], "nnx.jit": [2]}}, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", rules.CASES)
def test_rule_cases_trace(name):
    shape, function = rules.CASES[name]
    assert jax.eval_shape(function, jax.ShapeDtypeStruct(shape, np.float32)).size
