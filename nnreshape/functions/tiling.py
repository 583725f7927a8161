"""`map_tiles`: applies a function to overlapping tiles, and blends the results."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnreshape.compat import is_under_transformation
from nnreshape.errors import InvalidShapeError, annotate_errors, format_value
from nnreshape.runtime.closures import compile_closure
from nnreshape.runtime.inputs import ArrayLike, as_input, copy_if_mutable
from nnreshape.shapes.sizes import is_concrete
from nnreshape.shapes.spatial import find_spatial_axes
from nnreshape.shapes.tiles import TileGrid, make_weights
from nnreshape.validation.arguments import ShapeLike, as_flag, as_integer
from nnreshape.validation.spatial import as_positive_sizes, as_spacing, expand_per_axis


def map_tiles(
    fun: Callable[[jax.Array], Any],
    x: ArrayLike,
    tile_size: ShapeLike,
    *,
    stride: ShapeLike | None = None,
    weights: Literal["uniform", "gaussian"] | ArrayLike = "uniform",
    batch_size: int = 1,
    channels_first: bool = False,
) -> Any:
    """Runs `fun` on tiles of a large image or volume, and returns their weighted mean.

    Only `batch_size` tiles exist at a time, also in a gradient. The last tile on an axis is shifted
    to end at the edge. An input smaller than a tile is padded with zeros, and the result cropped.

    Args:
        fun: Maps `(batch_size, *tile_size, channels)` to an array or a pytree of arrays, with any
            channel count, and spatial sizes multiplied or divided by an integer. It may be an NNX
            module that writes no state.
        x: An array `(..., *spatial, channels)`, with any number of batch axes.
        tile_size: The size of a tile on each spatial axis. An integer means two axes.
        stride: The distance between tiles, at most `tile_size`, which is the default.
        weights: `"uniform"`; `"gaussian"`, whose sigma is 1/8 of the tile and whose floor is
            0.001; or an array with the spatial shape of an output tile.
        batch_size: The number of tiles in each call of `fun`.
        channels_first: The arrays are `(..., channels, *spatial)`.

    Returns:
        The structure that `fun` returns, for all of `x`. The mean of integers is a float.

    Raises:
        InvalidShapeError: An argument is malformed, `stride` is above `tile_size`, or `weights`
            leave an element with a total weight of 0.
        SizeMismatchError: A result is no integer scaling of the tile, or `weights` does not fit.
        IndivisibleError: `fun` divides sizes by a factor that does not divide `stride`.
        AxisError: `x` has too few axes.
        TracedShapeError: `weights` or a size is traced.

    >>> map_tiles(lambda tiles: 2 * tiles, jnp.arange(5.0)[:, None], (3,), stride=2).ravel()
    Array([0., 2., 4., 6., 8.], dtype=float32)
    """
    array = jnp.asarray(copy_if_mutable(as_input(x)))
    with annotate_errors("map_tiles", array.shape):
        if not callable(fun):
            raise InvalidShapeError(f"fun must be a function, not {format_value(fun)}.")
        tile = expand_per_axis(as_positive_sizes(tile_size, "tile_size"))
        strides = tile if stride is None else as_spacing(stride, tile, "stride")
        axes = find_spatial_axes(array.shape, len(tile), as_flag(channels_first, "channels_first"))
        batch_size = as_integer(batch_size, "batch_size", minimum=1)
        grid = TileGrid.create(array.shape, list(axes), tile, expand_per_axis(strides, len(tile)))
        tile_type = jax.ShapeDtypeStruct(
            (batch_size, *grid.tile_shape[-len(tile) - 1 :]), array.dtype
        )
        jitted = jax.jit(lambda tiles: fun(tiles))  # a new trace sees the current closure
        traced = jitted.trace(tile_type)
        results, treedef = jax.tree.flatten(traced.out_info)
        grid, result_grids = grid.scale_to_results(tile_type.shape, [y.shape for y in results])
        tile_weights = [make_weights(weights, result_grid) for result_grid in result_grids]
    dtypes = [y.dtype if jnp.issubdtype(y.dtype, jnp.inexact) else np.float32 for y in results]
    array, step_count = _pad_input(array, grid), -(-grid.tile_count // batch_size)
    if is_under_transformation():

        def add_batch(means: list[jax.Array], step: jax.Array) -> tuple[list[jax.Array], None]:
            apply = jax.checkpoint(lambda x: jitted(_extract_tiles(x, step, grid, batch_size)))
            return _add_tiles(
                means, jax.tree.leaves(apply(array)), blends, step, result_grids
            ), None

        means, blends = _start_means(tile_weights, result_grids, tuple(dtypes))
        means, _ = lax.scan(add_batch, means, lax.iota("int32", step_count))
    else:  # a loop in Python, so that `fun` is compiled on its own and serves every size
        extract = partial(_jitted_extract_tiles, array, grid=grid, batch_size=batch_size)
        compiled = compile_closure(traced, extract(0))
        means, blends = _jitted_start_means(tile_weights, result_grids, tuple(dtypes))
        for step in range(step_count):
            means = _jitted_add_tiles(means, compiled(extract(step)), blends, step, result_grids)
    return jax.tree.unflatten(treedef, map(_crop_result, means, result_grids, dtypes))


class Blend(NamedTuple):
    """A factor of the weights. A tile adds its weight over the total, so no last pass divides."""

    tile_weights: jax.Array
    total_weights: jax.Array  # both have size 1 on the axes that the factor does not depend on

    def compute_share(self, start: list[Any]) -> jax.Array:
        shape = self.tile_weights.shape
        start = [x if size > 1 else 0 * x for x, size in zip(start, shape, strict=True)]
        total = lax.dynamic_slice(self.total_weights, start, shape, allow_negative_indices=False)
        return self.tile_weights / jnp.maximum(total, jnp.finfo(total.dtype).tiny)  # 0 is outside


def _pad_input(x: jax.Array, grid: TileGrid) -> jax.Array:
    if is_concrete(x.shape) and x.shape == grid.padded_shape:
        return x
    config = [
        (0, padded - size, 0) for size, padded in zip(x.shape, grid.padded_shape, strict=True)
    ]
    return lax.pad(x, jnp.zeros((), x.dtype), config)


def _extract_tiles(x: jax.Array, step: Any, grid: TileGrid, batch_size: int) -> jax.Array:
    def extract_tile(index: jax.Array) -> jax.Array:
        return _slice_tile(x, index, grid).reshape(grid.tile_shape[-len(grid.spatial_axes) - 1 :])

    if batch_size == 1:
        return extract_tile(step)[None]
    tiles: jax.Array = lax.map(extract_tile, step * batch_size + lax.iota("int32", batch_size))
    return tiles


def _slice_tile(x: jax.Array, index: Any, grid: TileGrid) -> jax.Array:
    return lax.dynamic_slice(
        x, grid.find_start(index), grid.tile_shape, allow_negative_indices=False
    )


def _add_tile(total: jax.Array, tile: jax.Array, index: Any, grid: TileGrid) -> jax.Array:
    window = _slice_tile(total, index, grid) + tile.reshape(grid.tile_shape)
    start = grid.find_start(index)
    return lax.dynamic_update_slice(total, window, start, allow_negative_indices=False)


def _start_means(
    weights: list[list[Any]], grids: tuple[TileGrid, ...], dtypes: tuple[Any, ...]
) -> tuple[list[jax.Array], list[list[Blend]]]:
    def sum_weights(grid: TileGrid, dtype: Any, factor: Any) -> Blend:
        weight, part = jnp.asarray(factor, jnp.finfo(dtype).dtype), grid.select_axes(factor.shape)

        def add(index: jax.Array, total: jax.Array) -> jax.Array:
            return _add_tile(total, weight, index, part)

        initial = jnp.zeros(part.padded_shape, weight.dtype)
        return Blend(weight, lax.fori_loop(0, part.tile_count, add, initial))

    wide = [np.dtype("float32") if np.dtype(dtype).itemsize < 4 else dtype for dtype in dtypes]
    means = list(map(jnp.zeros, (grid.padded_shape for grid in grids), wide))
    columns = zip(grids, wide, weights, strict=True)
    return means, [
        [sum_weights(grid, dtype, x) for x in factors] for grid, dtype, factors in columns
    ]


def _add_tiles(
    means: list[jax.Array], batches: list[jax.Array], blends: Any, step: Any, grids: Any
) -> list[jax.Array]:
    """One tile after another, so that the order of the sums is fixed."""

    def add_batch(mean: jax.Array, batch: jax.Array, blend: list[Blend], grid: TileGrid) -> Any:
        def add(offset: Any, mean: jax.Array) -> jax.Array:
            index = step * batch.shape[0] + offset
            share = reduce(jnp.multiply, (x.compute_share(grid.find_start(index)) for x in blend))
            tile = batch[offset].reshape(grid.tile_shape).astype(mean.dtype) * share.astype(
                mean.dtype
            )
            if batch.shape[0] > 1:  # the last batch is filled with tiles that do not count
                tile = jnp.where(index < grid.tile_count, tile, 0)
            return _add_tile(mean, tile, index, grid)

        return add(0, mean) if batch.shape[0] == 1 else lax.fori_loop(0, batch.shape[0], add, mean)

    return list(map(add_batch, means, batches, blends, grids))


def _crop_result(mean: jax.Array, grid: TileGrid, dtype: Any) -> jax.Array:
    if not is_concrete(grid.shape) or grid.shape != mean.shape:
        mean = lax.slice(mean, (0,) * mean.ndim, grid.shape)
    return mean.astype(dtype)


_jitted_extract_tiles = jax.jit(_extract_tiles, static_argnums=(2, 3))
_jitted_start_means = jax.jit(_start_means, static_argnums=(1, 2))
_jitted_add_tiles = jax.jit(_add_tiles, static_argnums=4, donate_argnums=0)
