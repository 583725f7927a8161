"""Layers that extract patches from images, which may overlap, and that merge them again."""

from typing import Any

from nnreshape.errors import InvalidShapeError, SizeMismatchError
from nnreshape.ops.windows import plan_fold, plan_windows
from nnreshape.shapes.inference import split_axis
from nnreshape.shapes.sizes import Shape, Size, multiply_sizes
from nnreshape.shapes.spatial import count_batch_axes, find_spatial_axes, get_spatial_names
from nnreshape.shapes.windows import Overlap, WindowSpec
from nnreshape.validation.arguments import ShapeLike, as_choice, as_flag
from nnreshape.validation.spatial import (
    SpatialSizes,
    as_image_size,
    as_positive_sizes,
    as_spacing,
    expand_per_axis,
)
from nnreshape.views import View

from .base import Layer
from .hints import add_layout_hints


@add_layout_hints("patch_size", "stride", "dilation")
def patchify(
    x: View,
    patch_size: SpatialSizes,
    stride: SpatialSizes | None,
    dilation: SpatialSizes,
    channels_first: bool,
) -> View:
    axes = find_spatial_axes(x.shape, len(expand_per_axis(patch_size)), channels_first)
    space = build_window_specs(tuple(x.shape[axis] for axis in axes), patch_size, stride, dilation)
    batch, channels = x.shape[: -len(space) - 1], x.shape[min(axes) - 1 if channels_first else -1]
    specs = _add_batch_and_channels(space, batch, channels, channels_first)
    counts, sizes, *_ = zip(*space, strict=True)
    shape = (*batch, multiply_sizes(counts), multiply_sizes([*sizes, channels]))
    return x._append(*plan_windows(specs), shape=shape)


class Patchify(Layer):
    """Extracts patches: `(..., H, W, C)` to `(..., patches, p*q*C)`, both row-major.

    Args:
        patch_size: `(p, q)`. An integer means two spatial axes, and a tuple gives one size for
            each, so `(400,)` extracts frames from `(..., time, C)`.
        stride: The distance between patches, for all axes or for each. Patches that do not fit
            are then left out, as in a convolution. Without it, they must tile the image.
        dilation: The distance between the pixels of one patch. It needs a `stride`.
        channels_first: Take `(..., C, H, W)` to `(..., patches, C*p*q)`, as PyTorch orders it.

    Raises:
        InvalidShapeError: An argument is malformed.
        AxisError: At the call, the input has too few axes.
        IndivisibleError: At the call, there is no `stride` and the patches do not tile the image.
        SizeMismatchError: At the call, the image is smaller than one patch.

    >>> Patchify(16).output_shape((None, 224, 224, 3))
    (None, 196, 768)
    >>> Patchify((4,), stride=2)(jnp.arange(8)[:, None]).tolist()
    [[0, 1, 2, 3], [2, 3, 4, 5], [4, 5, 6, 7]]
    """

    patch_size: SpatialSizes
    stride: SpatialSizes | None
    dilation: SpatialSizes
    channels_first: bool
    _view_fn = staticmethod(patchify)

    def __init__(
        self,
        patch_size: ShapeLike,
        *,
        stride: ShapeLike | None = None,
        dilation: ShapeLike = 1,
        channels_first: bool = False,
    ) -> None:
        with self._annotate_errors():
            first = as_flag(channels_first, "channels_first")
            self._set_arguments(
                **_as_window_arguments(patch_size, stride, dilation), channels_first=first
            )


def unpatchify(
    x: View,
    patch_size: SpatialSizes,
    image_size: Shape,
    stride: SpatialSizes | None,
    dilation: SpatialSizes,
    channels_first: bool,
    overlap: Overlap | None,
) -> View:
    space = build_window_specs(image_size, patch_size, stride, dilation)
    _check_mean_is_defined(space, stride, overlap)
    counts, sizes, *_ = zip(*space, strict=True)
    batch = x.shape[: count_batch_axes(x.shape, ("patch count", "patch length"))]
    split_axis(x.shape[-2], counts, "the patch count")
    channels, *_ = split_axis(x.shape[-1], (-1, *sizes), "the patch length")
    image = (channels, *image_size) if channels_first else (*image_size, channels)
    specs = _add_batch_and_channels(space, batch, channels, channels_first)
    return x._append(*plan_fold(specs, overlap), shape=(*batch, *image))


class Unpatchify(Layer):
    """Merges the patches of the `Patchify` with the same arguments into an image.

    A pixel that no patch covers is zero, or an error with `overlap="mean"`.

    Args:
        patch_size: `(p, q)`. An integer means two spatial axes, and a tuple gives one for each.
        image_size: The spatial sizes of the result, or one integer for all of them.
        stride: The distance between patches, for all axes or for each. By default they tile.
        dilation: The distance between the pixels of one patch. It needs a `stride`.
        channels_first: Take `(..., patches, C*p*q)` to `(..., C, H, W)`.
        overlap: `"sum"` or `"mean"`, required if patches overlap. The result then has the dtype
            that `jnp.sum` or `jnp.mean` would give.

    Raises:
        InvalidShapeError: An argument is malformed, or patches overlap and `overlap` is missing.
        IndivisibleError: There is no `stride` and the patches do not tile the image; or, at the
            call, a patch holds no whole number of channels.
        SizeMismatchError: The image is smaller than one patch, or a mean has a pixel in no patch;
            or, at the call, the number of patches is wrong.
        AxisError: At the call, the input has too few axes.

    >>> Unpatchify(16, (224, 224)).output_shape((None, 196, 768))
    (None, 224, 224, 3)
    """

    patch_size: SpatialSizes
    image_size: Shape
    stride: SpatialSizes | None
    dilation: SpatialSizes
    channels_first: bool
    overlap: Overlap | None
    _view_fn = staticmethod(unpatchify)

    def __init__(
        self,
        patch_size: ShapeLike,
        image_size: ShapeLike,
        *,
        stride: ShapeLike | None = None,
        dilation: ShapeLike = 1,
        channels_first: bool = False,
        overlap: Overlap | None = None,
    ) -> None:
        with self._annotate_errors():
            grid = _as_window_arguments(patch_size, stride, dilation)
            image = as_image_size(image_size, expand_per_axis(grid["patch_size"]))
            overlap = as_choice(overlap, "overlap", (None, "sum", "mean"))
            specs = build_window_specs(image, **grid)
            _check_mean_is_defined(specs, grid["stride"], overlap)
            if any(spec.has_overlap for spec in specs) and overlap is None:
                raise InvalidShapeError(
                    "the patches overlap. Pass overlap='mean' to average them, or overlap='sum' "
                    "to sum them as PyTorch's Fold does."
                )
            first = as_flag(channels_first, "channels_first")
            self._set_arguments(**grid, image_size=image, channels_first=first, overlap=overlap)


def _as_window_arguments(
    patch_size: ShapeLike, stride: ShapeLike | None, dilation: ShapeLike
) -> dict[str, Any]:
    block = as_positive_sizes(patch_size, "patch_size")
    dilations = as_spacing(dilation, expand_per_axis(block), "dilation")
    if stride is None and dilations != 1:
        raise InvalidShapeError("dilated patches do not tile an image. Give a stride too.")
    strides = stride if stride is None else as_spacing(stride, expand_per_axis(block), "stride")
    return {"patch_size": block, "stride": strides, "dilation": dilations}


def build_window_specs(
    image: Shape, patch_size: SpatialSizes, stride: SpatialSizes | None, dilation: SpatialSizes
) -> list[WindowSpec]:
    """The windows along each spatial axis of an image."""
    block = expand_per_axis(patch_size)
    names = [f"the {name}" for name in get_spatial_names(len(image))]
    if stride is None:
        axes = zip(image, block, names, strict=True)
        return [
            WindowSpec(split_axis(n, (-1, size), name)[0], size, size) for n, size, name in axes
        ]
    strides, dilations = expand_per_axis(stride, len(block)), expand_per_axis(dilation, len(block))
    return list(map(WindowSpec.fit, image, block, strides, dilations, names))


def _add_batch_and_channels(
    space: list[WindowSpec], batch: Shape, channels: Size, channels_first: bool
) -> tuple[WindowSpec, ...]:
    image = (
        (WindowSpec(1, channels), *space) if channels_first else (*space, WindowSpec(1, channels))
    )
    return (*(WindowSpec(size, 1) for size in batch), *image)


def _check_mean_is_defined(
    specs: list[WindowSpec], stride: SpatialSizes | None, overlap: Overlap | None
) -> None:
    if overlap != "mean" or all(spec.covers_axis for spec in specs):
        return
    image_size = tuple(spec.length for spec in specs)
    strides = expand_per_axis(stride, len(specs))  # the spec of a single window has stride 1
    specs = [spec._replace(stride=step) for spec, step in zip(specs, strides, strict=True)]
    widths = tuple((0, -spec.remainder % spec.stride) for spec in specs)
    padded_size = tuple(size + after for size, (_, after) in zip(image_size, widths, strict=True))
    hint = f"Apply Pad({widths}) before Patchify, and use image_size={padded_size}."
    if not all(
        spec._replace(count=spec.count + (spec.remainder != 0), remainder=0).covers_axis
        for spec in specs
    ):
        hint = "Use a smaller stride or dilation, or overlap='sum' to leave zeros there."
    raise SizeMismatchError(
        f"some pixels of an image of size {image_size} lie in no patch, so they have no mean. "
        f"{hint}",
        actual=image_size,
    )
