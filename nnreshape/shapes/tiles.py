"""The arithmetic of tiles: windows whose last one on each axis is shifted to end at the edge."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from nnreshape.errors import IndivisibleError, InvalidShapeError, SizeMismatchError, format_value
from nnreshape.shapes.sizes import MAX_INDEX, Shape, Size, is_concrete, max_size
from nnreshape.shapes.windows import WindowSpec
from nnreshape.validation.arguments import as_choice, reject_tracer

MIN_GAUSSIAN_WEIGHT = 1e-3  # so that a corner, which one tile covers, keeps its precision


class TileAxis(NamedTuple):
    size: Size
    tile: Size
    stride: Size
    multiple: int = 1  # of the padded size

    @property
    def padded_size(self) -> Size:
        return max_size(-(-self.size // self.multiple) * self.multiple, self.tile)

    @property
    def tile_count(self) -> Size:
        length = self.padded_size + self.stride - 1  # so that a remainder gets a window too
        return WindowSpec.fit(length, self.tile, self.stride, 1, "a tiled axis").count


class TileGrid(NamedTuple):
    """A tile has size 1 on each batch axis, and spans the channels."""

    axes: tuple[TileAxis, ...]
    spatial_axes: tuple[int, ...]
    channel_axis: int

    @classmethod
    def create(cls, shape: Shape, spatial: Sequence[int], tile: Shape, strides: Shape) -> TileGrid:
        if any(stride > size for stride, size in zip(strides, tile, strict=True)):
            raise InvalidShapeError(
                f"stride {strides} is above tile_size {tile}, so some elements lie in no tile."
            )
        spatial = tuple(axis % len(shape) for axis in spatial)
        channel_axis = spatial[0] - 1 if spatial[-1] == len(shape) - 1 else len(shape) - 1
        tiling = dict(zip(spatial, zip(tile, strides, strict=True), strict=True))
        tiling[channel_axis] = shape[channel_axis], 1
        axes = (TileAxis(size, *tiling.get(axis, (1, 1))) for axis, size in enumerate(shape))
        grid = cls(tuple(axes), spatial, channel_axis)
        if is_concrete(shape) and 2 * grid.tile_count > MAX_INDEX:
            raise InvalidShapeError(f"{grid.tile_count} tiles are past the limit of 2**30.")
        return grid

    @property
    def shape(self) -> Shape:
        return tuple(axis.size for axis in self.axes)

    @property
    def padded_shape(self) -> Shape:
        return tuple(axis.padded_size for axis in self.axes)

    @property
    def tile_shape(self) -> Shape:
        return tuple(axis.tile for axis in self.axes)

    @property
    def tile_count(self) -> Size:
        return math.prod(axis.tile_count for axis in self.axes)

    def find_start(self, index: Any) -> list[Any]:
        """Of the tile with this traced flat `index`. One past the last wraps around."""
        starts = []
        for axis in reversed(self.axes):
            index, digit = jnp.divmod(index, jnp.asarray(axis.tile_count, "int32"))
            starts.append(jnp.minimum(digit * axis.stride, axis.padded_size - axis.tile))
        return starts[::-1]

    def select_axes(self, shape: Shape) -> TileGrid:
        """The grid along the axes on which `shape` is not 1. On any other, tiles do not overlap."""
        axes = (x if n > 1 else TileAxis(1, 1, 1) for x, n in zip(self.axes, shape, strict=True))
        return self._replace(axes=tuple(axes))

    def scale_to_results(
        self, batch_shape: Shape, result_shapes: Sequence[Shape]
    ) -> tuple[TileGrid, tuple[TileGrid, ...]]:
        """This grid, padded so that each result has whole elements, and the grid of each result."""
        scales = [self._find_scales(batch_shape, shape) for shape in result_shapes]
        axes = list(self.axes)
        for index in self.spatial_axes:
            multiple = math.lcm(*(scale[index].denominator for scale in scales))
            if axes[index].stride % multiple:
                raise IndivisibleError(
                    f"fun divides sizes by {multiple}, so the stride must be a multiple of that, "
                    f"not {axes[index].stride}.",
                    size=axes[index].stride,
                    divisor=multiple,
                )
            axes[index] = axes[index]._replace(multiple=multiple)
        grids = []
        for shape, scale in zip(result_shapes, scales, strict=True):
            scaled = [_scale_axis(x, scale[i]) if i in scale else x for i, x in enumerate(axes)]
            channel_count = shape[self.channel_axis - len(axes)]
            scaled[self.channel_axis] = TileAxis(channel_count, channel_count, 1)
            grids.append(self._replace(axes=tuple(scaled)))
        return self._replace(axes=tuple(axes)), tuple(grids)

    def _find_scales(self, batch_shape: Shape, shape: Shape) -> dict[int, Fraction]:
        if len(shape) == len(batch_shape) and shape[0] == batch_shape[0]:
            sizes = {index: shape[index - len(self.axes)] for index in self.spatial_axes}
            scales = {i: Fraction(int(n), int(self.axes[i].tile)) for i, n in sizes.items()}
            if all(x and 1 in (x.numerator, x.denominator) for x in scales.values()):
                return scales
        raise SizeMismatchError(
            f"fun maps tiles of shape {batch_shape} to {shape}. It must keep the batch axis and a "
            "channel axis, and multiply or divide each spatial size by an integer.",
            actual=shape,
            expected=batch_shape,
        )


def _scale_axis(axis: TileAxis, scale: Fraction) -> TileAxis:
    return TileAxis(*(-(-size * scale.numerator // scale.denominator) for size in axis))


def make_weights(weights: Any, grid: TileGrid) -> list[NDArray[np.float32]]:
    """Factors of the weights of one tile, which broadcast against `grid.tile_shape`."""
    shape = tuple(grid.axes[index].tile for index in grid.spatial_axes)
    reject_tracer(weights, "weights")
    indices = np.indices(shape, sparse=True)
    if not isinstance(weights, str):
        factors = [_check_weights(np.asarray(weights), shape, grid)]
    elif as_choice(weights, "weights", ("uniform", "gaussian")) == "uniform":
        # One factor for each axis, so that the totals need no array of the image's size.
        factors = [np.ones(x.shape) for x in indices]
    else:
        distances = sum(((x - (x.size - 1) / 2) / (x.size / 8)) ** 2 for x in indices)
        factors = [np.maximum(np.exp(-distances / 2), MIN_GAUSSIAN_WEIGHT)]
    other_axes = [index for index in range(len(grid.axes)) if index not in grid.spatial_axes]
    return [np.expand_dims(factor.astype(np.float32), other_axes) for factor in factors]


def _check_weights(array: Any, shape: Shape, grid: TileGrid) -> Any:
    if array.shape != shape:
        raise SizeMismatchError(
            f"weights has the shape {array.shape}, but an output tile has the size {shape}.",
            actual=array.shape,
            expected=shape,
        )
    is_real = array.dtype == bool or jnp.isdtype(array.dtype, ("integral", "real floating"))
    if not is_real or not (np.isfinite(array) & (array >= 0)).all():
        raise InvalidShapeError(
            f"weights must be finite and at least 0, not {format_value(array)}."
        )
    array = (array.astype(float) / (float(array.max()) or 1)).astype(np.float32)
    if not (is_covered := array >= np.finfo(np.float32).tiny).all():
        for index, axis in enumerate(grid.axes[index] for index in grid.spatial_axes):
            rows, last = np.moveaxis(is_covered, index, 0), int(axis.padded_size - axis.tile)
            covered_rows = np.zeros((last + len(rows), *rows.shape[1:]), bool)
            for start in (*range(0, last, axis.stride), last):
                covered_rows[start : start + len(rows)] |= rows
            is_covered = np.moveaxis(covered_rows[: int(axis.size)], 0, index)
        if not is_covered.all():
            first = tuple(map(int, np.unravel_index(is_covered.argmin(), is_covered.shape)))
            raise InvalidShapeError(
                f"weights leave the element at {first} with a total weight of 0. "
                "Give them a floor, as in np.maximum(weights, 1e-3)."
            )
    return array
