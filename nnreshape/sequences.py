"""Stacks samples of different sizes into one padded batch."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np
from numpy.typing import NDArray

from nnreshape.buckets import Buckets
from nnreshape.errors import AxisError, BatchError, InvalidShapeError, annotate_errors, format_value
from nnreshape.padding import (
    allocate_array,
    as_fill,
    broadcast_prefix,
    check_fill,
    get_common_length,
)
from nnreshape.samples import Column, flatten_samples, promote_dtypes
from nnreshape.validation.arguments import (
    MAX_AXES,
    STATIC_AXIS,
    ShapeLike,
    as_axis_names,
    as_choice,
    as_integer,
)

type Side = Literal["left", "right"]
type AxisNames = dict[int, str]  # of the padded axes of a field


def pad_sequences(
    sequences: Sequence[Any],
    *,
    axes: Any = 1,
    fill: Any = 0,
    side: Side = "right",
    buckets: ShapeLike | Mapping[str, ShapeLike] | None = None,
    multiple_of: int = 1,
) -> tuple[Any, Any]:
    """Stacks samples of different sizes, padded to a bucket, on the host.

    Args:
        sequences: A list of samples. Each is an array or a list, whose first axis is the sequence,
            or a dict, tuple or other pytree of these. Scalars and strings in it are stacked.
        axes: The number of leading axes to pad, on which the arrays of a sample must agree. Or
            names for the leading axes of each field, as in `{"image": "h w", "boxes": "n"}`, with
            `_` for an axis that does not vary. Fields that it omits are stacked.
        fill: A number, `"repeat"` for the nearest valid element, or a pytree of these that matches
            the top of a sample. A key that it omits gets 0.
        side: Where the padding goes: `"right"`, or `"left"` as for generating text.
        buckets: The lengths to pad to, or a dict of them by name. By default `multiple_of` times a
            power of two, at least 16.
        multiple_of: Rounds each bucket up to a multiple of this.

    Returns:
        One sample's pytree with NumPy arrays of shape `(batch, length, ...)`, and a boolean mask of
        shape `(batch, length)` that is true for valid elements. For several axes it is a tuple of
        masks. With names it has the structure of a sample, with None for a field that is stacked.

    Raises:
        BatchError: There is no sample, the samples differ in structure or are traced, no bucket
            holds the longest, or `fill` or `axes` does not suit them.
        AxisError: An array has fewer axes than `axes` pads.
        InvalidShapeError: Another argument is malformed.
        TypeError: `sequences` is no list or tuple, or a leaf is no array, list, number or string.

    >>> pad_sequences([[5, 6, 7], [8]], buckets=4)[0]
    array([[5, 6, 7, 0],
           [8, 0, 0, 0]])
    """
    with annotate_errors("pad_sequences"):
        side = as_choice(side, "side", ("right", "left"))
        columns, structure = flatten_samples(sequences)
        sample = structure.unflatten(range(len(columns)))
        is_named = isinstance(axes, str) or not jax.tree_util.all_leaves([axes])
        names = (_read_axis_names if is_named else _name_leading_axes)(axes, sample, columns)
        lengths = _read_lengths(columns, names)
        sizes = _find_padded_sizes(lengths, buckets, multiple_of)
        fills = map(as_fill, broadcast_prefix(fill, sample, 0, "fill", "a sample"))
        stacked = [
            _stack_column(column, {axis: sizes[name] for axis, name in own.items()}, value, side)
            for column, own, value in zip(columns, names, fills, strict=True)
        ]
    direction = 1 if side == "right" else -1
    masks = {n: np.arange(sizes[n])[::direction] < np.array(lengths[n])[:, None] for n in sizes}

    def get_masks(own: AxisNames) -> Any:
        entries = tuple(masks.get(own.get(axis, "")) for axis in range(max(own, default=-1) + 1))
        return entries if len(entries) > 1 else next(iter(entries), None)

    where = (
        structure.unflatten(map(get_masks, names)) if is_named else get_masks(max(names, key=len))
    )
    return structure.unflatten(stacked), where


def _name_leading_axes(axes: Any, _: Any, columns: list[Column]) -> list[AxisNames]:
    count = min(as_integer(axes, "axes", minimum=1), MAX_AXES)
    names = {axis: f"axis {axis}" for axis in range(count)}
    return [
        names if not column.is_text and any(x is None or x.ndim for x in column.items) else {}
        for column in columns
    ]


def _read_axis_names(axes: Any, sample: Any, columns: list[Column]) -> list[AxisNames]:
    specs = broadcast_prefix(axes, sample, None, "axes", "a sample")
    names = [() if spec is None else as_axis_names(spec, "axes") for spec in specs]
    for column, own in zip(columns, names, strict=True):
        if column.is_text and own:
            raise BatchError(f"{column.names[0]} is text, which is not padded. Omit it from axes.")
    return [{axis: name for axis, name in enumerate(own) if name != STATIC_AXIS} for own in names]


def _read_lengths(columns: list[Column], names: list[AxisNames]) -> dict[str, list[int]]:
    """For each name, the length of each sample."""
    fields: dict[str, list[list[tuple[str, int]]]] = {}
    for column, own in zip(columns, names, strict=True):
        for axis, name in own.items():
            fields.setdefault(name, []).append(
                [
                    (x_name, _get_length(x, axis, x_name))
                    for x_name, x in zip(*column[:2], strict=True)
                ]
            )
    if not fields:
        raise BatchError("there is no array with an axis to pad.")
    hint = "Give each length a name of its own, as in axes={'source': 's', 'target': 't'}."
    return {
        name: [get_common_length(pairs, "", hint) for pairs in zip(*lists, strict=True)]
        for name, lists in fields.items()
    }


def _get_length(x: NDArray[Any] | None, axis: int, name: str) -> int:
    if x is None or x.shape == (0,):
        return 0
    if not x.ndim:
        raise BatchError(f"{name} is a scalar, but it is padded as a sequence.")
    if axis >= x.ndim:
        raise AxisError(
            f"{name} has the shape {x.shape}, with no axis {axis} to pad. Name the axes of each "
            "field, as in axes={'image': 'h w', 'boxes': 'n'}."
        )
    return int(x.shape[axis])


def _find_padded_sizes(
    lengths: dict[str, list[int]], buckets: Any, multiple: int
) -> dict[str, int]:
    by_name = buckets if isinstance(buckets, Mapping) else dict.fromkeys(lengths, buckets)
    if unknown := [name for name in by_name if name not in lengths]:
        raise InvalidShapeError(
            f"buckets has the name {format_value(unknown[0])}, and axes has not."
        )
    return {
        name: Buckets.validate(by_name.get(name), multiple).find_bucket(max(sizes))
        for name, sizes in lengths.items()
    }


def _stack_column(column: Column, sizes: dict[int, int], fill: Any, side: Side) -> NDArray[Any]:
    """`sizes` has the padded size of each axis that varies."""
    if column.is_text:
        return np.fromiter(column.items, object)
    shape, dtype = _find_common_type(column, sizes, fill)
    stacked = allocate_array((len(column.items), *shape), dtype)
    reversal: Any = [
        slice(None, None, -1 if side == "left" and i in sizes else 1) for i in range(len(shape))
    ]
    if sizes:
        check_fill(dtype, fill, column.names[0])
    for index, (name, x) in enumerate(zip(column.names, column.items, strict=True)):
        target = stacked[index, *reversal, ...]
        if x is None or not x.size:
            if fill == "repeat" and target.size:
                raise BatchError(f"{name} is empty, so there is no row to repeat. Skip it.", size=0)
            target[...] = 0 if fill == "repeat" else fill
            continue
        valid: Any = (*map(slice, x.shape), ...)
        target[valid] = x[*reversal, ...]
        for axis in sizes:
            rows, length = np.moveaxis(target, axis, 0) if axis else target, x.shape[axis]
            rows[length:] = rows[length - 1 : length] if fill == "repeat" else fill
    return stacked


def _find_common_type(column: Column, sizes: dict[int, int], fill: Any) -> tuple[Any, Any]:
    """The padded shape of a sample, and the dtype. `np.array([])` has neither that counts."""
    arrays = {name: x for name, x in zip(*column[:2], strict=True) if x is not None}
    informative = {name: x for name, x in arrays.items() if x.shape != (0,)} or arrays
    empty = np.zeros((0,) * (max(sizes, default=0) + 1), float if fill == "repeat" else type(fill))
    first, reference = next(iter(informative.items()), (column.names[0], empty))
    reference = empty if reference.shape == (0,) else reference

    def get_padded_shape(x: NDArray[Any] | None) -> tuple[int, ...]:
        return (0,) if x is None else tuple(sizes.get(i, size) for i, size in enumerate(x.shape))

    for name, x in zip(column.names, column.items, strict=True):
        is_empty_sequence = 0 in sizes and (x is None or x.shape == (0,))
        if not is_empty_sequence and get_padded_shape(x) != get_padded_shape(reference):
            shapes = reference.shape, (0,) if x is None else x.shape
            raise BatchError(
                f"{first} has the shape {shapes[0]} but {name} has {shapes[1]}, and only the axes "
                "that `axes` pads may vary.",
                sizes=shapes,
            )
    return get_padded_shape(reference), promote_dtypes(informative.values() or [empty])
