"""Draws layers.png: what the image layers do to a small numbered grid."""

from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from nnreshape import layers as nl

GRID = np.arange(1, 17).reshape(4, 4, 1)
LAYERS = [
    nl.Patchify(2),
    nl.Patchify(2, stride=1),
    nl.PixelUnshuffle(2, mode="DCR"),
    nl.Upsample(2),
    nl.Flip(1),
    nl.Roll(1, (0, 1)),
    nl.Pad(1),
    nl.Pad(1, mode="reflect"),
    nl.PadToMultiple(3, mode="edge"),
    nl.Crop(((1, 0), 1)),
    nl.CenterCrop(2),
]
SIDE = 9  # cells, so that all panels have one scale


def draw(path):
    figure = Figure(figsize=(10, 8), layout="constrained")
    panels = [("the input", GRID), *((repr(layer), np.asarray(layer(GRID))) for layer in LAYERS)]
    colours = colormaps["YlGnBu"].with_extremes(under="0.9")
    for axes, (title, array) in zip(figure.subplots(3, 4).flat, panels, strict=True):
        cells = nl.Flatten()(array)  # the channels of a pixel stand side by side
        axes.imshow(cells, colours, vmin=0.5, vmax=26)
        for (y, x), value in np.ndenumerate(cells):
            axes.text(x, y, value, ha="center", va="center", fontsize=9)
        spare = (SIDE - cells.shape[1]) / 2
        axes.set(xlim=(-0.5 - spare, SIDE - 0.5 - spare), ylim=(SIDE - 0.5, -0.5))
        axes.set_title(f"{title}\n{array.shape}", fontsize=9, family="monospace")
        axes.set_axis_off()
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    draw(Path(__file__).with_name("layers.png"))
