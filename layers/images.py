"""Layers that trade spatial axes for channels or that repeat them, and the channel shuffle.

An integer factor means two spatial axes, and a tuple gives one for each. Axes are
counted from the right, so any number of batch axes may lead, or none.
"""

from typing import Literal

from nnreshape.shapes.sizes import Size
from nnreshape.shapes.spatial import AxisOrder, count_batch_axes, name_sizes
from nnreshape.validation.arguments import ShapeLike, as_choice, as_flag, as_size, resolve_axis
from nnreshape.validation.spatial import SpatialSizes, as_positive_sizes, expand_per_axis
from nnreshape.views import View

from .base import Layer
from .hints import add_layout_hints

type Mode = Literal["CRD", "DCR"]


@add_layout_hints("factor")
def pixel_shuffle(x: View, factor: SpatialSizes, mode: str, channels_first: bool) -> View:
    block = expand_per_axis(factor)
    source = AxisOrder.for_channel_blocks(len(block), channels_first, mode)
    return _convert_layout(
        x, source, AxisOrder.for_blocks(len(block), channels_first), name_sizes("b", block)
    )


class PixelShuffle(Layer):
    """Moves channels into space: `(..., H, W, C*p*q)` to `(..., H*p, W*q, C)`.

    Args:
        factor: `(p, q)`. An integer means two spatial axes, and a tuple gives one for each.
        mode: The order within the channels: `"CRD"` as in PyTorch, or `"DCR"` as in TensorFlow. It
            is required, because a wrong guess keeps the shape.
        channels_first: The channels come before the spatial axes, not after them.

    Raises:
        InvalidShapeError: An argument is malformed.
        AxisError: At the call, the input has too few axes.
        IndivisibleError: At the call, the channels are no multiple of `p*q`.

    >>> PixelShuffle(2, mode="CRD").output_shape((None, 8, 8, 12))
    (None, 16, 16, 3)
    """

    factor: SpatialSizes
    mode: Mode
    channels_first: bool
    _view_fn = staticmethod(pixel_shuffle)

    def __init__(self, factor: ShapeLike, *, mode: Mode, channels_first: bool = False) -> None:
        _initialize_shuffle(self, factor, mode, channels_first)


@add_layout_hints("factor")
def pixel_unshuffle(x: View, factor: SpatialSizes, mode: str, channels_first: bool) -> View:
    block = expand_per_axis(factor)
    target = AxisOrder.for_channel_blocks(len(block), channels_first, mode)
    return _convert_layout(
        x, AxisOrder.for_blocks(len(block), channels_first), target, name_sizes("b", block)
    )


class PixelUnshuffle(Layer):
    """Moves space into channels, undoing the `PixelShuffle` with the same arguments.

    Args:
        factor: `(p, q)`. An integer means two spatial axes, and a tuple gives one for each.
        mode: The order within the channels: `"CRD"` as in PyTorch, or `"DCR"` as in TensorFlow. It
            is required, because a wrong guess keeps the shape.
        channels_first: The channels come before the spatial axes, not after them.

    Raises:
        InvalidShapeError: An argument is malformed.
        AxisError: At the call, the input has too few axes.
        IndivisibleError: At the call, a spatial axis is no multiple of its factor.

    >>> PixelUnshuffle(2, mode="DCR").output_shape((None, 16, 16, 3))
    (None, 8, 8, 12)
    """

    factor: SpatialSizes
    mode: Mode
    channels_first: bool
    _view_fn = staticmethod(pixel_unshuffle)

    def __init__(self, factor: ShapeLike, *, mode: Mode, channels_first: bool = False) -> None:
        _initialize_shuffle(self, factor, mode, channels_first)


@add_layout_hints("factor")
def upsample(x: View, factor: SpatialSizes, channels_first: bool) -> View:
    block = expand_per_axis(factor)
    source = AxisOrder.for_pixels(len(block), channels_first)
    return _convert_layout(
        x, source, AxisOrder.for_blocks(len(block), channels_first), name_sizes("b", block)
    )


class Upsample(Layer):
    """Repeats each pixel along the spatial axes: nearest-neighbour upsampling.

    Args:
        factor: The repeat count. An integer means two spatial axes, and a tuple gives one for each.
        channels_first: The input is `(..., C, H, W)`, not `(..., H, W, C)`.

    Raises:
        InvalidShapeError: An argument is malformed.
        AxisError: At the call, the input has too few axes.

    >>> Upsample(2).output_shape((None, 8, 8, 3))
    (None, 16, 16, 3)
    """

    factor: SpatialSizes
    channels_first: bool
    _view_fn = staticmethod(upsample)

    def __init__(self, factor: ShapeLike, *, channels_first: bool = False) -> None:
        with self._annotate_errors():
            first = as_flag(channels_first, "channels_first")
            self._set_arguments(factor=as_positive_sizes(factor, "factor"), channels_first=first)


@add_layout_hints()
def channel_shuffle(x: View, groups: int, channels_first: bool) -> View:
    resolve_axis(1 if channels_first else -1, x.ndim)
    if channels_first:
        labels = ["the batch", "the channel count"]
        return x._regroup(
            [("n",), ("g", "c"), ...], [("n",), ("c", "g"), ...], {"g": groups}, labels
        )
    return x._regroup([..., ("g", "c")], [..., ("c", "g")], {"g": groups}, ["the channel count"])


class ChannelShuffle(Layer):
    """Interleaves `groups` groups of channels, as in ShuffleNet.

    Args:
        groups: The number of groups.
        channels_first: The channels are axis 1, not the last axis.

    Raises:
        InvalidShapeError: An argument is malformed.
        AxisError: At the call, the input has too few axes.
        IndivisibleError: At the call, the channels are no multiple of `groups`.

    >>> ChannelShuffle(2)(jnp.arange(6))
    Array([0, 3, 1, 4, 2, 5], dtype=int32)
    """

    groups: int
    channels_first: bool
    _view_fn = staticmethod(channel_shuffle)

    def __init__(self, groups: int, *, channels_first: bool = False) -> None:
        with self._annotate_errors():
            self._set_arguments(
                groups=as_size(groups, "groups", minimum=1),
                channels_first=as_flag(channels_first, "channels_first"),
            )


def _initialize_shuffle(layer: Layer, factor: ShapeLike, mode: Mode, channels_first: bool) -> None:
    with layer._annotate_errors():
        layer._set_arguments(
            factor=as_positive_sizes(factor, "factor"),
            mode=as_choice(mode, "mode", ("CRD", "DCR")),
            channels_first=as_flag(channels_first, "channels_first"),
        )


def _convert_layout(x: View, source: AxisOrder, target: AxisOrder, given: dict[str, Size]) -> View:
    count_batch_axes(x.shape, source.labels)
    labels = [f"the {label}" for label in source.labels]
    return x._regroup([..., *source.groups], [..., *target.groups], given, labels)
