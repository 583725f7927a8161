"""Classifies image files with a pretrained Vision Transformer, in Flax NNX."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from PIL import Image, ImageOps
from safetensors.numpy import load_file

from nnreshape import batch_jit, pack, rearrange, repeat, unpack
from nnreshape.layers import Patchify

type Config = dict[str, Any]
type Weights = dict[str, NDArray[Any]]  # under PyTorch's names, in PyTorch's layouts
BATCH_SIZE = 32


class Linear(nnx.Module):
    def __init__(self, weights: Weights, *names: str) -> None:
        """Several of PyTorch's layers become one, with their outputs side by side."""
        kernels, biases = ([weights[f"{n}.{part}"] for n in names] for part in ("weight", "bias"))
        self.kernel = nnx.Param(rearrange(kernels, "n out ... -> (...) (n out)"))
        self.bias = nnx.Param(rearrange(biases, "n out -> (n out)"))

    def __call__(self, x: jax.Array) -> jax.Array:
        return x @ self.kernel[...] + self.bias[...]


def load_layer_norm(config: Config, weights: Weights, name: str) -> nnx.LayerNorm:
    norm = nnx.LayerNorm(config["hidden_size"], epsilon=config["layer_norm_eps"], rngs=nnx.Rngs(0))
    nnx.update(norm, {"scale": weights[f"{name}.weight"], "bias": weights[f"{name}.bias"]})
    return norm


class Block(nnx.Module):
    def __init__(self, config: Config, weights: Weights, name: str) -> None:
        parts = (f"{name}.attention.attention.{part}" for part in ("query", "key", "value"))
        self.heads = config["num_attention_heads"]
        self.before = load_layer_norm(config, weights, f"{name}.layernorm_before")
        self.qkv = Linear(weights, *parts)
        self.mix = Linear(weights, f"{name}.attention.output.dense")
        self.after = load_layer_norm(config, weights, f"{name}.layernorm_after")
        self.up = Linear(weights, f"{name}.intermediate.dense")
        self.down = Linear(weights, f"{name}.output.dense")

    def __call__(self, x: jax.Array) -> jax.Array:
        qkv = rearrange(self.qkv(self.before(x)), "b t (n h d) -> n b t h d", n=3, h=self.heads)
        x += self.mix(rearrange(jax.nn.dot_product_attention(*qkv), "b t h d -> b t (h d)"))
        return x + self.down(nnx.gelu(self.up(self.after(x)), approximate=False))


class ViT(nnx.Module):
    def __init__(self, config: Config, weights: Weights) -> None:
        if config["hidden_act"] != "gelu":
            raise ValueError(f"its activation is {config['hidden_act']}, not gelu")
        # With channels first, a patch has the order of PyTorch's convolution weights.
        self.patchify = Patchify(config["patch_size"], channels_first=True)
        self.embed = Linear(weights, "vit.embeddings.patch_embeddings.projection")
        self.token = nnx.Param(rearrange(weights["vit.embeddings.cls_token"], "1 1 d -> d"))
        positions = weights["vit.embeddings.position_embeddings"]
        self.positions = nnx.Param(rearrange(positions, "1 t d -> t d"))
        names = (f"vit.encoder.layer.{n}" for n in range(config["num_hidden_layers"]))
        self.blocks = nnx.Sequential(*(Block(config, weights, name) for name in names))
        self.norm = load_layer_norm(config, weights, "vit.layernorm")
        self.head = Linear(weights, "classifier")

    def __call__(self, images: jax.Array) -> jax.Array:
        patches = self.embed(self.patchify(rearrange(images, "b h w c -> b c h w")))
        token = repeat(self.token, "d -> b d", b=images.shape[0])
        tokens, shapes = pack([token, patches], "b * d")
        token, _ = unpack(self.blocks(tokens + self.positions[...]), shapes, "b * d")
        return self.head(self.norm(token))


@batch_jit(in_axes=0)  # the last batch may have any size, and needs no compile of its own
def classify(model: ViT, images: Any) -> jax.Array:
    return nnx.softmax(model(images))


def load_model(source: str) -> tuple[ViT, Config]:
    directory = Path(source)
    if not directory.is_dir():
        directory = Path(
            snapshot_download(source, allow_patterns=["*config.json", "*.safetensors"])
        )
    config: Config = {}
    for name in ("preprocessor_config.json", "config.json"):
        config |= json.loads((directory / name).read_bytes())
    return ViT(config, load_file(directory / "model.safetensors")), config


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """`Image.convert` alone clips samples wider than 8 bits, and drops transparency."""
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        samples = np.asarray(image, np.float64)
        # These modes have no fixed range. Floats usually end at 1, and integers at 65535.
        full_scales = (1, 255) if image.mode == "F" else (65535,)
        full_scale = next((n for n in full_scales if 0 <= samples.min() <= samples.max() <= n), 0)
        if not full_scale:
            raise ValueError(f"its samples are not all between 0 and {full_scales[-1]}")
        image = Image.fromarray(np.rint(samples * 255 / full_scale).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def load_image(path: Path, config: Config) -> NDArray[np.float32]:
    with Image.open(path) as stored:
        image = convert_to_rgb(ImageOps.exif_transpose(stored))
    size, resample = config["image_size"], config.get("resample", Image.Resampling.BILINEAR)
    pixels = np.asarray(image.resize((size, size), resample), np.float64)
    if config.get("do_rescale", True):
        pixels *= config.get("rescale_factor", 1 / 255)
    if config.get("do_normalize", True):
        pixels = (pixels - config["image_mean"]) / config["image_std"]
    return pixels.astype(np.float32)


def print_error(subject: object, error: Exception) -> None:
    reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).strip()
    print(
        f"error: cannot load {subject}: {(reason or repr(error)).splitlines()[0]}", file=sys.stderr
    )


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+", type=Path, help="image files of any size")
    parser.add_argument(
        "--model", default="google/vit-base-patch16-224", help="a name or a directory"
    )
    parser.add_argument("--top", type=int, default=3, choices=range(1, 11), metavar="1..10")
    args = parser.parse_args(arguments)
    try:
        model, config = load_model(args.model)
    except Exception as error:  # the Hub's errors have no common base
        print_error(args.model, error)
        return 1
    success_count = 0
    for start in range(0, len(args.images), BATCH_SIZE):
        paths, images = [], []
        for path in args.images[start : start + BATCH_SIZE]:
            try:
                images.append(load_image(path, config))
                paths.append(path)
            except Exception as error:  # for a damaged file Pillow raises SyntaxError and others
                print_error(path, error)
        rows = np.asarray(classify(model, np.array(images)) if images else [])
        for path, probabilities in zip(paths, rows, strict=True):
            best = np.argsort(-probabilities)[: args.top]
            print(
                path,
                *(f"{probabilities[n]:6.1%} {config['id2label'][str(n)]}" for n in best),
                sep="\n  ",
            )
        success_count += len(paths)
    return int(success_count < len(args.images))


if __name__ == "__main__":
    sys.exit(main())
