"""Layers that pad or crop the spatial axes. Any number of batch axes may lead, or none."""

from collections.abc import Sequence
from typing import Any

from nnreshape.ops.slice import Slice
from nnreshape.shapes.indexing import Span
from nnreshape.shapes.inference import require_minimum_size
from nnreshape.shapes.sizes import are_identical, max_size
from nnreshape.shapes.spatial import find_spatial_axes
from nnreshape.validation.arguments import ShapeLike, as_flag
from nnreshape.validation.spatial import (
    PadMode,
    SpatialSizes,
    SpatialWidths,
    as_pad_mode,
    as_positive_sizes,
    as_spatial_sizes,
    as_spatial_widths,
    expand_per_axis,
)
from nnreshape.validation.values import ExactValue, as_number
from nnreshape.views import View

from .base import Layer
from .hints import add_layout_hints

type SpatialWidthsLike = ShapeLike | Sequence[ShapeLike]


@add_layout_hints("padding")
def pad(
    x: View, padding: SpatialWidths, mode: PadMode, value: complex, channels_first: bool
) -> View:
    axes = find_spatial_axes(x.shape, len(expand_per_axis(padding)), channels_first)
    return x.pad(
        dict(zip(axes, expand_per_axis(padding), strict=True)), mode, constant_values=value
    )


class Pad(Layer):
    """Extends the spatial axes, as `np.pad` does.

    Args:
        padding: An integer means two spatial axes, and a tuple gives an entry for each. An entry
            is one width for both sides, or `(before, after)`.
        mode: `"constant"`, `"edge"`, `"reflect"`, `"symmetric"` or `"wrap"`.
        value: The fill value in mode `"constant"`.
        channels_first: The input is `(..., C, H, W)`, not `(..., H, W, C)`.

    Raises:
        InvalidShapeError: An argument is malformed; or, at the call, the dtype cannot hold `value`.
        AxisError: At the call, the input has too few axes.
        SizeMismatchError: At the call, an axis is empty and `mode` needs its elements.

    >>> Pad((1, (0, 3))).output_shape((None, 8, 8, 3))
    (None, 10, 11, 3)
    """

    padding: SpatialWidths
    mode: PadMode
    value: complex
    channels_first: bool
    _view_fn = staticmethod(pad)

    def __init__(
        self,
        padding: SpatialWidthsLike,
        *,
        mode: PadMode = "constant",
        value: complex = 0,
        channels_first: bool = False,
    ) -> None:
        with self._annotate_errors():
            options = _as_pad_options(mode, value, channels_first)
            self._set_arguments(padding=as_spatial_widths(padding, "padding"), **options)


@add_layout_hints("multiple")
def pad_to_multiple(
    x: View, multiple: SpatialSizes, mode: PadMode, value: complex, channels_first: bool
) -> View:
    axes = find_spatial_axes(x.shape, len(expand_per_axis(multiple)), channels_first)
    widths = {}
    for axis, unit in zip(axes, expand_per_axis(multiple), strict=True):
        size = x.shape[axis]
        # Written so that JAX can see that a symbolic size becomes a multiple.
        after = 0 if are_identical(size % unit, 0) else (size + unit - 1) // unit * unit - size
        widths[axis] = 0, after
    return x.pad(widths, mode, constant_values=value)


class PadToMultiple(Layer):
    """Pads each spatial axis at its end, as little as makes its size a multiple.

    Args:
        multiple: An integer means two spatial axes, and a tuple gives one for each.
        mode: `"constant"`, `"edge"`, `"reflect"`, `"symmetric"` or `"wrap"`, as in `np.pad`.
        value: The fill value in mode `"constant"`.
        channels_first: The input is `(..., C, H, W)`, not `(..., H, W, C)`.

    Raises:
        InvalidShapeError: An argument is malformed; or, at the call, the dtype cannot hold `value`.
        AxisError: At the call, the input has too few axes.

    >>> PadToMultiple(7).output_shape((None, 30, 42, 3))
    (None, 35, 42, 3)
    """

    multiple: SpatialSizes
    mode: PadMode
    value: complex
    channels_first: bool
    _view_fn = staticmethod(pad_to_multiple)

    def __init__(
        self,
        multiple: ShapeLike,
        *,
        mode: PadMode = "constant",
        value: complex = 0,
        channels_first: bool = False,
    ) -> None:
        with self._annotate_errors():
            options = _as_pad_options(mode, value, channels_first)
            self._set_arguments(multiple=as_positive_sizes(multiple, "multiple"), **options)


@add_layout_hints("cropping")
def crop(x: View, cropping: SpatialWidths, channels_first: bool) -> View:
    axes = find_spatial_axes(x.shape, len(expand_per_axis(cropping)), channels_first)
    spans = {}
    for (axis, name), widths in zip(axes.items(), expand_per_axis(cropping), strict=True):
        before, after = expand_per_axis(widths)
        if (before, after) != (0, 0):
            need = f"to keep anything after dropping {before} and {after} it must be at least"
            require_minimum_size(x.shape[axis], before + after + 1, name, need, "Crop less.")
            spans[axis] = Span(before, x.shape[axis] - before - after)
    return _slice_spans(x, spans)


class Crop(Layer):
    """Drops elements at both ends of the spatial axes.

    Args:
        cropping: An integer means two spatial axes, and a tuple gives an entry for each. An entry
            is one width for both sides, or `(before, after)`.
        channels_first: The input is `(..., C, H, W)`, not `(..., H, W, C)`.

    Raises:
        InvalidShapeError: An argument is malformed.
        AxisError: At the call, the input has too few axes.
        SizeMismatchError: At the call, nothing would be left of an axis.

    >>> Crop((1, (0, 3))).output_shape((None, 10, 11, 3))
    (None, 8, 8, 3)
    """

    cropping: SpatialWidths
    channels_first: bool
    _view_fn = staticmethod(crop)

    def __init__(self, cropping: SpatialWidthsLike, *, channels_first: bool = False) -> None:
        with self._annotate_errors():
            first = as_flag(channels_first, "channels_first")
            self._set_arguments(
                cropping=as_spatial_widths(cropping, "cropping"), channels_first=first
            )


@add_layout_hints("size")
def center_crop(x: View, size: SpatialSizes, channels_first: bool) -> View:
    axes = find_spatial_axes(x.shape, len(expand_per_axis(size)), channels_first)
    spans = {}
    for (axis, name), kept in zip(axes.items(), expand_per_axis(size), strict=True):
        require_minimum_size(x.shape[axis], kept, name, "the crop takes", "Pad the input first.")
        spans[axis] = Span((x.shape[axis] - kept) // 2, kept)
    return _slice_spans(x, spans)


class CenterCrop(Layer):
    """Keeps the middle of the spatial axes. An odd excess loses its extra row at the end.

    Args:
        size: What is kept. An integer means two spatial axes, and a tuple gives one for each.
        channels_first: The input is `(..., C, H, W)`, not `(..., H, W, C)`.

    Raises:
        InvalidShapeError: An argument is malformed.
        AxisError: At the call, the input has too few axes.
        SizeMismatchError: At the call, the input is smaller than `size`.

    >>> CenterCrop(12).output_shape((None, 13, 15, 3))
    (None, 12, 12, 3)
    """

    size: SpatialSizes
    channels_first: bool
    _view_fn = staticmethod(center_crop)

    def __init__(self, size: ShapeLike, *, channels_first: bool = False) -> None:
        with self._annotate_errors():
            first = as_flag(channels_first, "channels_first")
            self._set_arguments(size=as_spatial_sizes(size, "size"), channels_first=first)


@add_layout_hints("size")
def pad_or_crop(
    x: View, size: SpatialSizes, mode: PadMode, value: complex, channels_first: bool
) -> View:
    axes = find_spatial_axes(x.shape, len(expand_per_axis(size)), channels_first)
    widths, spans = {}, {}
    for axis, target in zip(axes, expand_per_axis(size), strict=True):
        shortfall = max_size(target - x.shape[axis], 0)
        widths[axis] = shortfall // 2, (shortfall + 1) // 2
        spans[axis] = Span(max_size(x.shape[axis] - target, 0) // 2, target)
    return _slice_spans(x.pad(widths, mode, constant_values=value), spans)


class PadOrCrop(Layer):
    """Centres the input in `size`, axis by axis. An odd difference has its extra row at the end.

    Args:
        size: The spatial sizes of the result. An integer means two spatial axes.
        mode: `"constant"`, `"edge"`, `"reflect"`, `"symmetric"` or `"wrap"`, as in `np.pad`.
        value: The fill value in mode `"constant"`.
        channels_first: The input is `(..., C, H, W)`, not `(..., H, W, C)`.

    Raises:
        InvalidShapeError: An argument is malformed; or, at the call, the dtype cannot hold `value`.
        AxisError: At the call, the input has too few axes.

    >>> PadOrCrop((12, 12)).output_shape((None, 13, 9, 3))
    (None, 12, 12, 3)
    """

    size: SpatialSizes
    mode: PadMode
    value: complex
    channels_first: bool
    _view_fn = staticmethod(pad_or_crop)

    def __init__(
        self,
        size: ShapeLike,
        *,
        mode: PadMode = "constant",
        value: complex = 0,
        channels_first: bool = False,
    ) -> None:
        with self._annotate_errors():
            options = _as_pad_options(mode, value, channels_first)
            self._set_arguments(size=as_spatial_sizes(size, "size"), **options)


def _as_pad_options(mode: PadMode, value: complex, channels_first: bool) -> dict[str, Any]:
    number = as_number(value, "value")
    first = as_flag(channels_first, "channels_first")
    return {"mode": as_pad_mode(mode, number), "value": ExactValue(number), "channels_first": first}


def _slice_spans(x: View, spans: dict[int, Span]) -> View:
    op = Slice.from_spans(x.shape, spans)
    return x._append(op, shape=op.output_shape)
