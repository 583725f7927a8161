"""The order of the axes in images, and in images that are divided into blocks.

"g0" is the index of a block along spatial axis 0, "b0" the index within it, and "c" the channel.
"""

from typing import Any, NamedTuple

from nnreshape.errors import AxisError
from nnreshape.shapes.regrouping import Group
from nnreshape.shapes.sizes import Shape


def get_spatial_names(rank: int) -> list[str]:
    names = {1: ["length"], 2: ["height", "width"], 3: ["depth", "height", "width"]}
    return names.get(rank, [f"spatial axis {axis}" for axis in range(rank)])


def make_factor_names(letter: str, rank: int) -> tuple[str, ...]:
    return tuple(f"{letter}{axis}" for axis in range(rank))


def name_sizes(letter: str, sizes: Shape) -> dict[str, Any]:
    return dict(zip(make_factor_names(letter, len(sizes)), sizes, strict=True))


class AxisOrder(NamedTuple):
    """The trailing axes of an array: the factors in each, and what users call it."""

    groups: tuple[Group, ...]
    labels: tuple[str, ...]

    @classmethod
    def for_image(cls, space: list[Group], channels: Group, channels_first: bool) -> AxisOrder:
        names = get_spatial_names(len(space))
        if channels_first:
            return cls((channels, *space), ("channel count", *names))
        return cls((*space, channels), (*names, "channel count"))

    @classmethod
    def for_pixels(cls, rank: int, channels_first: bool) -> AxisOrder:
        return cls.for_image(list(zip(make_factor_names("g", rank))), ("c",), channels_first)

    @classmethod
    def for_blocks(cls, rank: int, channels_first: bool) -> AxisOrder:
        """An image that is divided into blocks."""
        space: list[Group] = list(
            zip(make_factor_names("g", rank), make_factor_names("b", rank), strict=True)
        )
        return cls.for_image(space, ("c",), channels_first)

    @classmethod
    def for_channel_blocks(cls, rank: int, channels_first: bool, mode: str) -> AxisOrder:
        """An image with a block in the channels of each pixel."""
        space: list[Group] = list(zip(make_factor_names("g", rank)))
        return cls.for_image(space, _make_block_group(rank, mode == "CRD"), channels_first)


def count_batch_axes(shape: Shape, labels: tuple[str, ...]) -> int:
    """The number of axes before the trailing ones, which users know by these labels."""
    if len(shape) < len(labels):
        raise AxisError(
            f"it needs at least {len(labels)} axes, (..., {', '.join(labels)}), but "
            f"there are {len(shape)}. Add a missing one with Unsqueeze."
        )
    return len(shape) - len(labels)


def find_spatial_axes(shape: Shape, rank: int, channels_first: bool) -> dict[int, str]:
    """The indices of an image's spatial axes, and what users call them."""
    first = (
        count_batch_axes(shape, AxisOrder.for_pixels(rank, channels_first).labels) + channels_first
    )
    return {first + axis: f"the {name}" for axis, name in enumerate(get_spatial_names(rank))}


def _make_block_group(rank: int, channels_first: bool) -> Group:
    return (
        ("c", *make_factor_names("b", rank))
        if channels_first
        else (*make_factor_names("b", rank), "c")
    )
