"""Draws tiles.png: the seams of a blur that sees one tile at a time, with and without blending."""

from pathlib import Path

import numpy as np
from flax import nnx
from matplotlib.figure import Figure

from nnreshape import map_tiles


def blur(tiles):
    """Like a convolutional network, it pads each tile with zeros, and so darkens its border."""
    return nnx.avg_pool(tiles, (9, 9), padding="SAME")


def draw(path):
    y, x = np.indices((192, 192), np.float32)
    image = (2 + np.sin(np.hypot(x - 70, y - 80) / 7))[..., None]
    panels = {
        "the whole image": blur(image),
        "tiles of 64": map_tiles(blur, image, 64),
        "stride=32": map_tiles(blur, image, 64, stride=32),
        'stride=32, weights="gaussian"': map_tiles(blur, image, 64, stride=32, weights="gaussian"),
    }
    figure = Figure(figsize=(10, 2.8), layout="constrained")
    for axes, (title, result) in zip(figure.subplots(1, 4), panels.items(), strict=True):
        axes.imshow(result[..., 0], "magma", vmin=0.3, vmax=3)
        axes.set_title(title, fontsize=9, family="monospace")
        axes.set_axis_off()
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    draw(Path(__file__).with_name("tiles.png"))
