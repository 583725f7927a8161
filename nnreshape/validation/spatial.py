"""Converts the arguments that have an entry for each axis. An integer means two spatial axes."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, SupportsFloat, get_args

import jax
import numpy as np

from nnreshape.errors import InvalidShapeError, format_value
from nnreshape.shapes.sizes import Shape, Size, are_identical, check_scopes
from nnreshape.validation.arguments import (
    MAX_AXES,
    ShapeLike,
    as_choice,
    as_integer,
    as_integers,
    as_items,
    as_shape,
    as_size,
    as_sizes,
    check_limits,
    is_abstract_size,
    reject_tracer,
    resolve_axis,
)

type PadMode = Literal["constant", "edge", "reflect", "symmetric", "wrap"]
type Widths = tuple[tuple[Size, Size], ...]
type WidthsLike = ShapeLike | Sequence[ShapeLike] | Mapping[int, ShapeLike]
type FillLike = SupportsFloat | complex | Sequence[complex | Sequence[complex]]
type SpatialSizes = int | tuple[int, ...]
type SpatialWidths = int | tuple[int | tuple[int, int], ...]

as_width = partial(as_size, minimum=0)


def as_pad_mode(mode: PadMode, *values: complex) -> PadMode:
    checked: PadMode = as_choice(mode, "mode", get_args(PadMode.__value__))
    if checked != "constant" and any(values):
        raise InvalidShapeError(f"a value has no effect in mode {mode!r}. Drop one of the two.")
    return checked


def is_scalar_argument(value: object) -> bool:
    is_array = isinstance(value, np.ndarray | jax.Array) and value.ndim
    return not (is_array or isinstance(value, tuple | list))


def as_entries(value: Any, name: str, max_length: int = MAX_AXES) -> list[Any] | None:
    """The entries of a tuple, a list or an array, or None for a scalar."""
    reject_tracer(value, name)
    if is_scalar_argument(value):
        return None
    if not 0 < len(value) <= max_length:
        raise InvalidShapeError(
            f"{name} needs 1 to {max_length} entries, not {format_value(value)}."
        )
    return list(value)


def as_pair(value: Any, name: str, check: Callable[[Any, str], Any]) -> tuple[Any, Any]:
    """One value for both sides of an axis, or `(before, after)`."""
    sides = as_entries(value, name, 2) or [value]
    return check(sides[0], name), check(sides[-1], name)


def as_pairs(value: Any, ndim: int, name: str, check: Callable[[Any, str], Any]) -> Widths:
    """A pair for each axis, from any form that `np.pad` takes."""
    if isinstance(value, Mapping):
        given = {resolve_axis(as_integer(axis, "axis"), ndim): value[axis] for axis in value}
        return tuple(as_pair(given.get(axis, 0), name, check) for axis in range(ndim))
    rows = as_entries(value, name)
    if rows is None or as_entries(rows[0], name) is None:
        rows = [value]
    if len(rows) not in (1, ndim):
        raise InvalidShapeError(f"{name} has {len(rows)} pairs, but there are {ndim} axes.")
    return tuple(as_pair(row, name, check) for row in (rows * ndim)[:ndim])


def zip_arguments(**arguments: Any) -> list[tuple[Any, ...]]:
    """The first entry of each argument, then the second, and so on. A scalar is repeated."""
    columns = {name: as_items(value, name) for name, value in arguments.items()}
    lengths = {len(column) for column in columns.values()} - {1}
    if len(lengths) > 1:
        counts = " and ".join(f"{name} has {len(column)}" for name, column in columns.items())
        raise InvalidShapeError(f"the entries do not pair up: {counts}. Give each one, or as many.")
    count = max(lengths, default=1)
    return list(zip(*((tuple(column) * count)[:count] for column in columns.values()), strict=True))


def as_shift(value: Any) -> Size:
    return value if is_abstract_size(value) else as_integer(value, "shift")


def as_shifts(shift: Any, axis: Any, shape: Shape) -> Shape:
    """The shift of each axis. Those of an axis that is named twice are summed."""
    shifts: list[Size] = [0] * len(shape)
    for amount, index in zip_arguments(shift=shift, axis=axis):
        amount = as_shift(amount)
        check_scopes([amount, *shifts, *shape])
        shifts[resolve_axis(as_integer(index, "axis"), len(shape))] += amount
    return tuple(shifts)


def as_positive_sizes(value: ShapeLike, name: str) -> SpatialSizes:
    """Positive sizes, in their shortest form."""
    block: SpatialSizes = _shorten(as_sizes(value, name, minimum=1), value, name)
    check_limits(expand_per_axis(block))
    return block


def as_spatial_sizes(value: ShapeLike, name: str) -> SpatialSizes:
    """As `as_positive_sizes`, but the sizes may be zero."""
    sizes: SpatialSizes = _shorten(as_shape(value, name), value, name)
    return sizes


def as_spatial_widths(value: Any, name: str) -> SpatialWidths:
    """For each spatial axis one width, or `(before, after)` if they differ."""
    pairs = (as_pair(entry, name, as_width) for entry in as_entries(value, name) or [value])
    widths = tuple(
        before if are_identical(before, after) else (before, after) for before, after in pairs
    )
    return widths if isinstance(widths[0], tuple) else _shorten(widths, value, name)


def _shorten(entries: tuple[Any, ...], value: object, name: str) -> Any:
    if not entries:
        raise InvalidShapeError(f"{name} is empty. Give a size for each spatial axis.")
    is_square = len(entries) == 2 and are_identical(*entries)
    return entries[0] if is_scalar_argument(value) or is_square else entries


def as_image_size(value: ShapeLike, block: Shape) -> Shape:
    return _expand_to_patch_rank(block, as_shape(value, "image_size"), value, "image_size")


def as_spacing(value: ShapeLike, block: Shape, name: str) -> SpatialSizes:
    """A stride or a dilation for patches of size `block`, as one integer if all are equal."""
    spacings = _expand_to_patch_rank(block, as_integers(value, name, minimum=1), value, name)
    return spacings[0] if len(set(spacings)) == 1 else spacings


def _expand_to_patch_rank(block: Shape, entries: Shape, value: object, name: str) -> Shape:
    """A scalar is repeated for each axis of the patch."""
    entries *= len(block) if is_scalar_argument(value) else 1
    if len(entries) != len(block):
        raise InvalidShapeError(
            f"{name} {entries} needs one size for each of patch_size {block}. "
            "Leave out the batch and the channels."
        )
    return entries


def expand_per_axis(value: Any, rank: int = 2) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,) * rank
