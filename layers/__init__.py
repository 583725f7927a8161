"""Shape layers for Flax NNX. They also work inside Linen, Haiku and Equinox models.

Every layer has `output_shape`, `inverse` and `explain`; see `Layer`.
"""

from .axes import Flatten, Flip, Permute, Roll, Squeeze, Unflatten, Unsqueeze
from .base import Layer
from .general import Chain, Custom, Reshape
from .images import ChannelShuffle, PixelShuffle, PixelUnshuffle, Upsample
from .migration import register_legacy_names
from .padding import CenterCrop, Crop, Pad, PadOrCrop, PadToMultiple
from .patches import Patchify, Unpatchify
from .patterns import Rearrange, Reduce, Repeat

__all__ = [
    "CenterCrop",
    "Chain",
    "ChannelShuffle",
    "Crop",
    "Custom",
    "Flatten",
    "Flip",
    "Layer",
    "Pad",
    "PadOrCrop",
    "PadToMultiple",
    "Patchify",
    "Permute",
    "PixelShuffle",
    "PixelUnshuffle",
    "Rearrange",
    "Reduce",
    "Repeat",
    "Reshape",
    "Roll",
    "Squeeze",
    "Unflatten",
    "Unpatchify",
    "Unsqueeze",
    "Upsample",
]

# Pickles and help() then hold the public name, whichever file a layer is defined in.
for _name in __all__:
    globals()[_name].__module__ = __name__
register_legacy_names(globals())
