"""The models of `dynamic_models`, on one example each, against a loop over the examples."""

import equinox as eqx
import jax
import numpy as np
import pytest
from dynamic_models import MASKED_NAMES, MODELS, Sampler
from helpers import IS_SWEEP, assert_close

from nnreshape import mask_inputs, pad_sequences

# For each input the names of its axes. A leading `_` is the batch, of which one example is kept.
AXES = {
    "position_table": ("_ t",),
    "rotary_sliding_window": ("_ t", "_ u"),
    "encoder_decoder": ({"source": "_ s", "target": "_ t"},),
    "mixture_of_experts": ("_ t",),
    "resnet": ("_ h w", "_"),
    **{name: ("_ h w",) for name in MODELS if name.startswith(("unet", "shifted"))},
    "causal_convolutions": ("_ t",),
    "bidirectional_rnn_with_ctc": ("_ t", "_ u"),
    "spectrogram": ("t",),
    "graph_network": ("n", "e", "e"),
    "growing_gaussian_process": ("n", "n"),
    "4_microbatches": ("n",),
    "microbatches_of_4": ("n",),
    "prompt_in_a_cache": ("_ t", None),
}


def test_every_model_with_a_length_is_listed():
    assert set(MODELS) - set(AXES) == {"nnx_cache"}


@pytest.mark.parametrize("name", [name for name in MASKED_NAMES if name in AXES])
def test_ragged_batch_equals_a_loop(name):
    model, axes = MODELS[name](Sampler(0)), AXES[name]
    params, rest = eqx.partition(model.state, eqx.is_inexact_array)

    def compute_loss(params, *inputs):
        loss_fn = model.loss or getattr(model.step, "__wrapped__", model.step)
        return jax.tree.leaves(loss_fn(eqx.combine(params, rest), *inputs))[0]

    def keep_first_example(x, names):
        return x[:1] if names and names.startswith("_") else x

    samples = [jax.tree.map(keep_first_example, model.sample(), axes) for _ in range(2)]
    batch, masks = pad_sequences(samples, axes=axes)

    compared = samples if IS_SWEEP else samples[:1]

    def compute_batch_loss(params):
        def apply(inputs, where):
            return mask_inputs(compute_loss)(params, *inputs, where=(None, *where))

        losses = jax.vmap(apply)(batch, masks)[: len(compared)]
        return losses.sum(), losses

    gradient, losses = jax.jit(jax.grad(compute_batch_loss, has_aux=True))(params)
    rows = [jax.jit(jax.value_and_grad(compute_loss))(params, *sample) for sample in compared]
    assert_close(losses, np.stack([loss for loss, _ in rows]), 2e-4)
    assert_close(gradient, jax.tree.map(lambda *parts: sum(parts), *(row[1] for row in rows)), 2e-4)
