"""wav2vec 2.0 in Flax NNX, written for one clip. It has no mask and no batch axis."""

import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from numpy.typing import NDArray
from safetensors.numpy import load_file

from nnreshape import rearrange

type Config = dict[str, Any]
type Weights = dict[str, NDArray[Any]]  # under PyTorch's names, in PyTorch's layouts

SAMPLE_RATE = 16_000
# The other variants of the architecture have other layers.
REQUIRED_CONFIG = frozendict(
    model_type="wav2vec2",
    feat_extract_norm="group",
    feat_extract_activation="gelu",
    hidden_act="gelu",
    do_stable_layer_norm=False,
    add_adapter=False,
    adapter_attn_dim=None,
    sampling_rate=SAMPLE_RATE,
)
# For each module here, its name in PyTorch. `{}` is the index of a layer.
TORCH_NAMES = frozendict(
    convs="wav2vec2.feature_extractor.conv_layers.{}.conv",
    clip_norm="wav2vec2.feature_extractor.conv_layers.0.layer_norm",
    feature_norm="wav2vec2.feature_projection.layer_norm",
    projection="wav2vec2.feature_projection.projection",
    positions="wav2vec2.encoder.pos_conv_embed.conv",
    input_norm="wav2vec2.encoder.layer_norm",
    query="wav2vec2.encoder.layers.{}.attention.q_proj",
    key="wav2vec2.encoder.layers.{}.attention.k_proj",
    value="wav2vec2.encoder.layers.{}.attention.v_proj",
    merge="wav2vec2.encoder.layers.{}.attention.out_proj",
    attention_norm="wav2vec2.encoder.layers.{}.layer_norm",
    up="wav2vec2.encoder.layers.{}.feed_forward.intermediate_dense",
    down="wav2vec2.encoder.layers.{}.feed_forward.output_dense",
    output_norm="wav2vec2.encoder.layers.{}.final_layer_norm",
    head="lm_head",
)
PARAMETRIZATION_NAMES = "parametrizations.weight.original0", "parametrizations.weight.original1"


def apply_gelu(x: jax.Array) -> jax.Array:
    """`nnx.gelu` computes this with `erfc`, which takes twice as long on a CPU."""
    return x / 2 * (1 + jax.lax.erf(x / 2**0.5))


def make_linear(input_size: int, output_size: int, rngs: nnx.Rngs) -> nnx.Einsum:
    """With the kernel in PyTorch's layout, which XLA multiplies faster on a CPU."""
    return nnx.Einsum("ti,oi->to", (output_size, input_size), (output_size,), rngs=rngs)


class Block(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        width, epsilon = config["hidden_size"], config["layer_norm_eps"]
        self.head_count = config["num_attention_heads"]
        self.query, self.key, self.value, self.merge = (
            make_linear(width, width, rngs) for _ in range(4)
        )
        self.attention_norm = nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs)
        self.up = make_linear(width, config["intermediate_size"], rngs)
        self.down = make_linear(config["intermediate_size"], width, rngs)
        self.output_norm = nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        q, k, v = (
            rearrange(linear(x), "t (h d) -> h t d", h=self.head_count)
            for linear in (self.query, self.key, self.value)
        )
        heads = nnx.softmax(q / q.shape[-1] ** 0.5 @ k.mT) @ v
        x = self.attention_norm(x + self.merge(rearrange(heads, "h t d -> t (h d)")))
        x = self.output_norm(x + self.down(apply_gelu(self.up(x))))
        return x


class Wav2Vec2(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        width, epsilon = config["hidden_size"], config["layer_norm_eps"]
        channels = [1, *config["conv_dim"]]
        windows = list(zip(config["conv_kernel"], config["conv_stride"], strict=True))
        self.normalizes_input, self.blank_index = config["do_normalize"], config["pad_token_id"]
        self.min_length = 1  # the number of samples in one frame
        for size, stride in reversed(windows):
            self.min_length = (self.min_length - 1) * stride + size
        options = {"padding": "VALID", "use_bias": config["conv_bias"], "rngs": rngs}
        self.convs = nnx.List(
            nnx.Conv(channels[index], channels[index + 1], size, stride, **options)
            for index, (size, stride) in enumerate(windows)
        )
        # Its statistics span the whole clip, so zero padding would change every frame.
        self.clip_norm = nnx.LayerNorm(channels[1], epsilon=1e-5, reduction_axes=0, rngs=rngs)
        self.feature_norm = nnx.LayerNorm(channels[-1], epsilon=epsilon, rngs=rngs)
        self.projection = make_linear(channels[-1], width, rngs)
        size, groups = config["num_conv_pos_embeddings"], config["num_conv_pos_embedding_groups"]
        padding = [(size // 2, (size - 1) // 2)]
        self.positions = nnx.Conv(
            width, width, size, padding=padding, feature_group_count=groups, rngs=rngs
        )
        self.input_norm = nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs)
        # Stacked for a scan, so that XLA compiles one block.
        keys = jax.random.split(rngs(), config["num_hidden_layers"])
        self.blocks = jax.vmap(lambda key: Block(config, nnx.Rngs(key)))(keys)
        self.head = make_linear(width, config["vocab_size"], rngs)

    def __call__(self, clip: jax.Array) -> jax.Array:
        """From `(samples,)` to the logits, `(frames, tokens)`."""
        if clip.shape[0] < self.min_length:
            raise ValueError(f"a clip needs at least {self.min_length} samples")
        if self.normalizes_input:
            clip = (clip - clip.mean()) / jnp.sqrt(clip.var() + 1e-7)
        first, *others = self.convs
        x = apply_gelu(self.clip_norm(first(clip[:, None])))
        for conv in others:
            x = apply_gelu(conv(x))
        x = self.projection(self.feature_norm(x))
        x = self.input_norm(x + apply_gelu(self.positions(x)))
        x, _ = jax.lax.scan(lambda x, block: (block(x), None), x, self.blocks)
        return self.head(x)


def read_config(directory: Path) -> Config:
    config: Config = json.loads((directory / "config.json").read_bytes())
    # Transformers saves the preprocessing under either name, and nests it under the shorter one.
    for path in directory.glob("*processor_config.json"):
        settings = json.loads(path.read_bytes())
        config |= settings.get("feature_extractor", settings)
    for name, value in REQUIRED_CONFIG.items():
        if config.get(name, value) != value:
            raise ValueError(f"its {name} is {config[name]!r}, and only {value!r} is supported")
    return config


def read_weights(directory: Path) -> Weights:
    """The kernel for positions is stored as lengths and directions, which have two names each."""
    weights, prefix = load_file(directory / "model.safetensors"), TORCH_NAMES["positions"]
    has_old_names = f"{prefix}.weight_g" in weights
    suffixes = ("weight_g", "weight_v") if has_old_names else PARAMETRIZATION_NAMES
    lengths, directions = (weights[f"{prefix}.{name}"].astype(np.float32) for name in suffixes)
    directions /= np.linalg.vector_norm(directions, axis=(0, 1), keepdims=True)
    return weights | {f"{prefix}.weight": lengths * directions}


def load_model(directory: Path) -> Wav2Vec2:
    config, weights = read_config(directory), read_weights(directory)

    def load_parameter(path: tuple[Any, ...], parameter: Any) -> Any:
        is_stacked = path[0] == "blocks"
        name = f"{TORCH_NAMES[path[is_stacked]]}.{'bias' if path[-1] == 'bias' else 'weight'}"
        if is_stacked:
            value = np.stack([weights[name.format(i)] for i in range(parameter.shape[0])])
        else:
            value = weights[name.format(path[1])]
            value = value.T if value.ndim == 3 else value  # a convolution has the reverse order
        if value.shape != parameter.shape:
            raise ValueError(f"{name.format('N')} does not have the sizes in config.json")
        return jax.device_put(value.astype(np.float32, copy=False))

    model = nnx.eval_shape(lambda: Wav2Vec2(config, nnx.Rngs(0)))
    nnx.update(model, nnx.map_state(load_parameter, nnx.state(model)))
    return model
