"""Kernels for XLA's CPU backend: the same results, in a form for which it emits vector code.

XLA has two emitters for a fused copy, and by default it selects badly between them:

- The loop emitter iterates over the shape of the last operation in the fusion. If that is a merging
  reshape, each element pays for the divisions that undo the merge, and nothing is vectorized.
- The tile emitter moves square tiles through registers. Only it uses the cache well in a true
  transpose, but it accepts no fusion with a reshape, and it masks every tile of a short axis.

A kernel selects the emitter, and may exclude the reshapes from the fusion by layout constraints.
Those make the next operation a separate pass, which costs about one copy, so they are used only
where the portable form is slower than that.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from nnreshape.compat import constrain_row_major
from nnreshape.layout import StridedLayout
from nnreshape.shapes.sizes import Shape
from nnreshape.shapes.windows import WindowSpec

type Kernel = Callable[[jax.Array], jax.Array]  # its input and its output may have any shape

THREADED_BYTES = 2**20  # below this, an extra operation may cost a dispatch to other threads
TILE_SIZE = 8
MIN_UNMASKED_AXIS = 32  # tiles over a shorter axis that is no power of two are mostly masked
MAX_UNROLLED_LOOP = 64  # LLVM unrolls an innermost loop this short, and its divisions vanish
MAX_SCALARIZED_ROW = 128  # LLVM may unroll a row this short into scalar moves
MAX_MERGED_AXIS, MAX_MERGED_BLOCK = 6, 48
MIN_SCATTER_ROW, MIN_SCATTER_ROW_IN_3D = 24, 12
MAX_SHIFTED_TERMS = 32  # bounds the size of the program


def is_narrow_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4)


def select_transpose_kernel(
    shape: Shape, axes: tuple[int, ...], dtype: Any, target: Shape
) -> Kernel | None:
    """For a collapsed transpose whose result is read in the shape `target`."""
    read, written, itemsize = shape[-1], shape[axes[-1]], dtype.itemsize  # the contiguous axes
    moves_rows = axes[-1] == len(axes) - 1
    fills_tiles = not moves_rows and min(read, written) >= TILE_SIZE
    last = next(size for size in reversed(target) if size != 1)
    is_large = math.prod(target) * itemsize >= THREADED_BYTES
    if is_narrow_float(dtype) and not is_large:
        return None
    # The tile emitter moves axes of 2 and 4 as whole vectors.
    if read in (2, 4) and (itemsize <= 4 <= written * itemsize if moves_rows else written == 4):
        return None
    # Loops over narrow rows of one tile are slower than the portable form as often as faster.
    is_one_tile = moves_rows and itemsize < 4 and written == TILE_SIZE
    needs_divisions = last > max(written, MAX_UNROLLED_LOOP) and not is_one_tile
    # Bytes are vectorized only in a long innermost loop with no index arithmetic.
    is_scalarized = itemsize == 1 and moves_rows and written > TILE_SIZE
    is_scalarized &= min(last, written) < MAX_UNROLLED_LOOP
    if not (needs_divisions or is_scalarized):
        if fills_tiles or written in (TILE_SIZE, 2 * TILE_SIZE):
            return None
        is_masked = itemsize == 1 or (written < MIN_UNMASKED_AXIS and written.bit_count() > 1)
        if is_large or is_masked:
            return partial(transpose_by_loops, shape=shape, axes=axes)
        return None
    if fills_tiles:
        return partial(transpose_by_tiles, shape=shape, axes=axes, target=target)
    if moves_rows:
        shape, axes = _split_row(shape, axes)
    *outer, second, inner = loop_shape = tuple(shape[axis] for axis in axes)
    # Only the innermost loop is unrolled, so short axes must share it for the next to vectorize.
    if outer and second <= MAX_MERGED_AXIS and second * inner <= MAX_MERGED_BLOCK:
        loop_shape = *outer, second * inner
    return partial(transpose_by_loops, shape=shape, axes=axes, loop_shape=loop_shape, target=target)


def transpose_by_tiles(x: jax.Array, shape: Shape, axes: Sequence[int], target: Shape) -> jax.Array:
    return reshape_unfused(lax.transpose(constrain_row_major(x.reshape(shape)), axes), target)


def transpose_by_loops(
    x: jax.Array,
    shape: Shape,
    axes: Sequence[int],
    loop_shape: Shape | None = None,
    target: Shape | None = None,
) -> jax.Array:
    """With no `target`, the result can still fuse with its consumer."""
    # Narrow floats move as integers, or XLA alters their NaNs and LLVM aborts on some shuffles.
    dtype = x.dtype
    if is_narrow_float(dtype):
        x = lax.bitcast_convert_type(x, f"uint{8 * dtype.itemsize}")
    # The tile emitter accepts no fusion with a reversal. These two cancel in the index arithmetic.
    x = lax.transpose(lax.rev(x.reshape(shape), axes[:1]), axes)
    x = lax.rev(x.reshape(loop_shape or x.shape), (0,))
    if is_narrow_float(dtype):
        opaque_zero = constrain_row_major(jnp.zeros(1, x.dtype))[0]  # or LLVM would fold the casts
        x = lax.bitcast_convert_type(x ^ opaque_zero, dtype)
    return x if target is None else reshape_unfused(x, target)


def reshape_unfused(y: jax.Array, target: Shape) -> jax.Array:
    """A reshape that fuses with neither its producer nor its consumer, and so is free.

    Fused with the consumer, it would keep that from running in place, and with an axis of size one
    XLA may copy twice. Narrow dtypes stay flat, which XLA handles more reliably.
    """
    shape = -1 if y.dtype.itemsize < 4 else target
    return constrain_row_major(constrain_row_major(y).reshape(shape))


def fold_windows(y: jax.Array, specs: Sequence[WindowSpec], layout: StridedLayout) -> jax.Array:
    """Sums windows into the buffer in which they have `layout`.

    A scatter is serial on a CPU, so it is deterministic. It has a fixed cost for each contiguous
    row, so short rows are summed as shifted slices instead.
    """
    row = layout.shape[-1] if layout.strides[-1] == 1 else 1
    sliding_axes = [axis for axis, spec in enumerate(specs) if not spec.is_trivial]
    min_row = MIN_SCATTER_ROW if len(sliding_axes) < 3 else MIN_SCATTER_ROW_IN_3D
    term_count = sum(len(_get_term_starts(spec)) for spec in specs)
    if row >= min_row or row % TILE_SIZE == 0 or term_count > MAX_SHIFTED_TERMS:
        return _scatter_rows(y, layout, row, math.prod(spec.length for spec in specs))
    rank, shape = len(specs), [*(spec.count for spec in specs), *(spec.size for spec in specs)]
    y = lax.transpose(y.reshape(shape), [i + end for i in range(rank) for end in (0, rank)])
    for axis, spec in reversed(list(enumerate(specs))):
        if not spec.is_tiling:
            y = _sum_shifted_slices(y, 2 * axis, spec)
            # After a last constraint, the slice below would be a separate pass.
            if axis != sliding_axes[0] or not spec.length % spec.stride:
                y = constrain_row_major(y)
        y = lax.slice_in_dim(lax.collapse(y, 2 * axis, 2 * axis + 2), 0, spec.length, 1, 2 * axis)
    return y


def _split_row(shape: Shape, axes: tuple[int, ...]) -> tuple[Shape, tuple[int, ...]]:
    """Splits a small factor off the last axis for LLVM to unroll. It then vectorizes the rest."""
    row = shape[-1]
    inner = next((factor for factor in (2, 3, 5, 7) if row % factor == 0), row)
    fills_vectors = row // inner >= 2 * TILE_SIZE or row in (2 * TILE_SIZE - 2, 2 * TILE_SIZE)
    if row > MAX_SCALARIZED_ROW or not fills_vectors:
        return shape, axes
    return (*shape[:-1], row // inner, inner), (*axes, len(axes))


def _scatter_rows(y: jax.Array, layout: StridedLayout, row: int, size: int) -> jax.Array:
    """Into a flat result, since with an index for each axis XLA takes twice as long."""
    grid = layout.shape[: -1 if row > 1 else None]
    digits = (lax.broadcasted_iota("int32", (*grid, 1), axis) for axis in range(len(grid)))
    starts = sum(map(jnp.multiply, digits, layout.strides), jnp.zeros((*grid, 1), "int32"))
    numbers = lax.ScatterDimensionNumbers((len(grid),), (), (0,))
    zeros = jnp.zeros(size, y.dtype)
    return lax.scatter_add(zeros, starts, y.reshape(*grid, row), numbers, mode="promise_in_bounds")


def _get_term_starts(spec: WindowSpec) -> range:
    """Splits a window into slices that cannot overlap the same slice of another window."""
    return range(0, 0 if spec.is_tiling else spec.size, spec.stride if spec.dilation == 1 else 1)


def _sum_shifted_slices(y: jax.Array, axis: int, spec: WindowSpec) -> jax.Array:
    """Turns the axes `(count, size)` into `(row_count, stride)`, which merge to the folded axis."""
    starts, row_count = _get_term_starts(spec), -(-spec.length // spec.stride)
    terms = []
    for start in starts:
        term = lax.slice_in_dim(y, start, min(start + starts.step, spec.size), axis=axis + 1)
        row, column = divmod(start * spec.dilation, spec.stride)
        config = [(0, 0, 0)] * y.ndim
        config[axis] = row, row_count - row - spec.count, 0
        config[axis + 1] = column, spec.stride - column - term.shape[axis + 1], 0
        terms.append(lax.pad(term, jnp.zeros((), y.dtype), config))
    return sum(terms[1:], terms[0])
