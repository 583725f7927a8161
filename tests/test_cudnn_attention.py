"""The rule for cuDNN attention. Without a GPU, a reference implementation stands in for cuDNN."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, is_padded
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.interpreters import mlir

from nnreshape import batch_jit

HAS_GPU = jax.default_backend() == "gpu"


def compute_scores(q, k, bias, q_lengths, k_lengths, *, scale, mask_type, variadic_args, **_):
    assert not (variadic_args[0] and q.shape[1] % 2 + k.shape[1] % 2), "cuDNN needs even lengths"
    scores = scale * jnp.einsum("btnh,bsnh->bnts", q, k) + (bias if variadic_args[0] else 0)
    rows, columns = jnp.indices(scores.shape)[2:]
    is_visible = (columns <= rows) | ("CAUSAL" not in mask_type.name)
    if cudnn.has_padding(mask_type):
        is_visible &= (k_lengths > columns.T).T & (q_lengths > rows.T).T
    return scores + jnp.where(is_visible, 0, -1e9)  # a NaN is not masked


def emulate_forward(*args, is_training, **params):
    q, k, v, bias = (x.astype("float32") for x in args[:4])
    scores = compute_scores(q, k, bias, *args[4:6], **params)
    output = jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(scores), v).astype(args[0].dtype)
    return [output, jax.nn.logsumexp(scores, -1)][: 1 + is_training]


def emulate_backward(*args, **params):
    def attend(*operands):
        return emulate_forward(*operands, *args[4:], is_training=False, **params)[0]

    return jax.vjp(attend, *args[:4])[1](args[12])[: 3 + params["variadic_args"][1]]


@pytest.fixture(autouse=True)
def emulate_cudnn(monkeypatch):
    if not HAS_GPU:
        monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91300)
        monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: True)
        monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda _: False)
        for name, function in (("fwd", emulate_forward), ("bwd", emulate_backward)):
            primitive = getattr(cudnn, f"_dot_product_attention_{name}_p_wrapper")
            mlir.register_lowering(primitive, mlir.lower_fun(function), platform="cpu")


def attend(implementation, variant, q, kv):
    options = {
        "plain": {},
        "causal": {"is_causal": True},
        "lengths": {"key_value_seq_lengths": 1 + jnp.arange(q.shape[0]) % 2},
        "bias": {"bias": jnp.einsum("btnh,bsnh->nts", q, kv)[None] / 16},
    }[variant]
    return jax.nn.dot_product_attention(q, kv, -kv, implementation=implementation, **options)


def add_vjp(function):
    def compute(q, kv):
        y, pull_back = jax.vjp(function, q, kv)
        return y, pull_back(q)

    return compute


def make_step(variant):
    function, buckets = add_vjp(partial(attend, "cudnn", variant)), {"b": 4, "t": 11, "s": 13}
    return batch_jit(function, in_axes=("b t", "b s"), buckets=buckets)


def make_inputs(b, t, s):
    rng = np.random.default_rng(0)
    return [(rng.normal(size=(b, n, 2, 8)) / 2).astype(np.float16) for n in (t, s)]


@pytest.mark.parametrize("variant", ["plain", "causal", "lengths", "bias"])
def test_value_and_gradient_equal_those_of_xla_attention(variant, poison):
    step, reference = make_step(variant), jax.jit(add_vjp(partial(attend, "xla", variant)))
    for shape in [(3, 6, 8), (2, 10, 12)]:
        expected = reference(*(x.astype("float32") for x in make_inputs(*shape)))
        actual = jax.tree.map(lambda x: x.astype("float32"), step(*make_inputs(*shape)))
        assert_close(actual, expected, 1e-2)
    assert is_padded(step), step.explain_compilations()


def test_cuda_lowering_has_a_padding_mask():
    step, inputs = make_step("causal"), make_inputs(3, 6, 8)
    dispatcher, _, values = step._flatten(tuple(inputs), {})
    launch = dispatcher.get_launch(values, will_run=False)
    traced = launch.jitted.trace(*launch.pad_inputs(values))
    names = [(e.primitive.name, e.params.get("mask_type")) for e in traced.jaxpr.eqns]
    for direction in ("fwd", "bwd"):
        assert (
            f"dot_product_attention_{direction}_wrapper",
            cudnn.MaskType.PADDING_CAUSAL,
        ) in names
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @__cudnn$fmhaSoftmax") == 2
    assert "4x10x2x8xf16" in text
