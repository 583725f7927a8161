"""The op that extracts windows which may overlap, and its inverse, which folds them.

Extraction is one gather with computed indices. Its transpose would be a scatter with duplicate
indices, which a GPU sums in a nondeterministic order, so derivatives and sums use `_skew` instead.
No value is multiplied, so an `inf` stays in its own window.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from nnreshape.backend import cpu_kernels, sharding
from nnreshape.backend.cpu_kernels import Kernel
from nnreshape.backend.primitive import SumOfCopies, apply_linear_op, with_float32_tangents
from nnreshape.errors import NotInvertibleError
from nnreshape.layout import StridedLayout, reshape_or_copy
from nnreshape.ops.base import LoweringContext, Op
from nnreshape.ops.pad import Pad, resize_axis
from nnreshape.ops.reduce import sum_copies
from nnreshape.ops.slice import Slice
from nnreshape.ops.transpose import Transpose
from nnreshape.shapes.indexing import Span
from nnreshape.shapes.sizes import MAX_INDEX, Shape, Size, is_concrete, replace_axis
from nnreshape.shapes.windows import Overlap, WindowSpec
from nnreshape.validation.values import make_fill_value

MAX_UNROLLED_WINDOW = 6  # LLVM unrolls it whole, and then the reshape after it costs nothing


@dataclass(frozen=True)
class Windows(Op):
    """The output has the window count of every axis, and then the window size of every axis."""

    specs: tuple[WindowSpec, ...]

    has_sources = True

    @property
    def input_shape(self) -> Shape:
        return tuple(spec.length for spec in self.specs)

    @property
    def output_shape(self) -> Shape:
        return (*(spec.count for spec in self.specs), *(spec.size for spec in self.specs))

    @property
    def is_identity(self) -> bool:
        return 0 in self.output_shape

    @property
    def sliding_axes(self) -> list[int]:
        return [axis for axis, spec in enumerate(self.specs) if not spec.is_trivial]

    @property
    def has_overlap(self) -> bool:
        return any(spec.has_overlap for spec in self.specs)

    @property
    def is_tiling(self) -> bool:
        """Whether the windows tile the input, except for a remainder at its end."""
        return all(spec._replace(remainder=0).is_tiling for spec in self.specs)

    @property
    def deinterleaving(self) -> Transpose:
        """From `(count, size)` for each axis in turn to the order of the output."""
        shape = tuple(size for spec in self.specs for size in (spec.count, spec.size))
        return Transpose(shape, (*range(0, len(shape), 2), *range(1, len(shape), 2)))

    @property
    def preserves_padding(self) -> bool:
        return all(is_concrete(self.specs[axis]) for axis in self.sliding_axes)

    def __str__(self) -> str:
        _, sizes, strides, dilations, _ = zip(*self.specs, strict=True)
        dilated = f" dilated by {dilations}" if set(dilations) != {1} else ""
        return f"{self.input_shape} in windows of {sizes}{dilated} at strides of {strides}"

    def invert(self) -> Fold:
        if not all(spec.covers_axis for spec in self.specs):
            raise NotInvertibleError("some elements lie in none of its windows.")
        return Fold(self, None)

    def drop_remainder(self) -> tuple[Slice, Windows]:
        """The same, as a slice that ends at the last window and windows with no remainder."""
        exact = Windows(tuple(spec._replace(remainder=0) for spec in self.specs))
        return Slice(self.input_shape, tuple(Span(0, size) for size in exact.input_shape)), exact

    def collapse(self) -> Windows:
        """The same windows on fewer axes: whole trailing axes merge into the one before them."""
        specs = [spec for spec in self.specs if spec.length != 1]
        while (
            len(specs) > 1 and specs[-1] == (1, specs[-1].size, 1, 1, 0) and specs[-2].dilation == 1
        ):
            (count, size, stride, _, remainder), width = specs[-2], specs.pop().size
            stride = stride * width if count > 1 else 1
            specs[-1] = WindowSpec(count, size * width, stride, 1, remainder * width)
        return Windows(tuple(specs))

    def compute_layout(self, layout: StridedLayout) -> StridedLayout:
        source, shape = reshape_or_copy(layout, self.input_shape), self.output_shape
        steps = [spec.stride for spec in self.specs] + [spec.dilation for spec in self.specs]
        axes = [axis for axis, size in enumerate(shape) if size != 1]
        strides = [steps[axis] * (source.strides * 2)[axis] for axis in axes]
        return StridedLayout([shape[axis] for axis in axes], strides, source.offset)

    def lower(self, x: jax.Array, context: LoweringContext) -> jax.Array:
        x = sharding.sum_unreduced(x)
        if context.is_fused:
            return self.lower_portably(x, self.output_shape)
        return apply_linear_op(
            x, self, context.target_shape if context.is_last else self.output_shape
        )

    def lower_portably(self, x: jax.Array, shape: Shape) -> jax.Array:
        x = sharding.reshape(x, self.input_shape)
        entries = list(zip(sharding.get_partitions(x, self.sliding_axes), self.specs, strict=True))
        outer = [entry if spec.size == 1 else None for entry, spec in entries]
        inner = [entry if spec.size != 1 else None for entry, spec in entries]
        extract = partial(with_float32_tangents, self._gather, tangent_fn=self._extract_by_skewing)
        return sharding.reshape(sharding.apply_locally(extract, x, (*outer, *inner)), shape)

    def get_adjoint(self) -> SumOfCopies:
        return SumOfCopies(self)

    def add_batch_axis(self, size: Size) -> Windows:
        return Windows((WindowSpec(size, 1), *self.specs))

    def map_sizes(self, function: Callable[[Shape], Shape]) -> Windows:
        return Windows(tuple(WindowSpec(*function(tuple(spec))) for spec in self.specs))

    def select_cpu_kernel(self, dtype: Any, shape: Shape) -> Kernel | None:
        """A gather is as fast as a copy, unless the reshape after it is fused into it."""

        def extract_windows(x: jax.Array) -> jax.Array:
            op = self.collapse()
            y = op._gather(x.reshape(op.input_shape))
            is_unrolled = math.prod(spec.size for spec in op.specs) <= MAX_UNROLLED_WINDOW
            return y if is_unrolled else cpu_kernels.reshape_unfused(y, shape)

        return extract_windows if self._fits_int32() else None

    def sum_copies(self, y: jax.Array) -> jax.Array:
        y, rank, axes = sharding.reshape(y, self.output_shape), len(self.specs), self.sliding_axes
        entries = sharding.get_partitions(y, [*axes, *(rank + axis for axis in axes)])

        def fold_windows(y: jax.Array) -> Any:
            x = jnp.zeros_like(y, shape=self.input_shape)
            return jax.linear_transpose(self._extract_by_skewing, x)(y)[0]

        partitions = [entries[axis] or entries[rank + axis] for axis in range(rank)]
        return sharding.apply_locally(fold_windows, y, partitions)

    def select_cpu_sum_kernel(self) -> Kernel | None:
        if not self._fits_int32():
            return None
        op = self.collapse()
        layout = op.compute_layout(StridedLayout.contiguous(op.input_shape)).collapse()
        return partial(cpu_kernels.fold_windows, specs=op.specs, layout=layout)

    def _fits_int32(self) -> bool:
        return bool(max(map(math.prod, (self.input_shape, self.output_shape))) <= MAX_INDEX)

    def _gather(self, x: jax.Array) -> jax.Array:
        """A window is one slice, except along a dilated axis, where each element has an index."""
        specs, rank = self.specs, len(self.specs)
        batch = [axis for axis, spec in enumerate(specs) if spec.is_trivial and spec.size == 1]
        dilated = [axis for axis, spec in enumerate(specs) if spec.dilation > 1]
        indexed = sorted(batch + dilated)
        grid = (*(spec.count for spec in specs), *(specs[axis].size for axis in indexed), 1)
        iota = partial(lax.broadcasted_iota, "int32", grid)
        starts = {axis: iota(axis) * specs[axis].stride for axis in self.sliding_axes}
        for axis in dilated:
            starts[axis] += iota(rank + indexed.index(axis)) * specs[axis].dilation
        sliced = [rank + axis for axis in range(rank) if axis not in indexed]
        numbers = lax.GatherDimensionNumbers(*map(tuple, (sliced, dilated, starts, batch, batch)))
        indices = lax.concatenate(list(starts.values()), len(grid) - 1)
        sizes = [spec.size if spec.dilation == 1 else 1 for spec in specs]
        return lax.gather(x, indices, numbers, sizes, mode="promise_in_bounds")

    def _extract_by_skewing(self, x: jax.Array) -> jax.Array:
        for axis, spec in reversed(list(enumerate(self.specs))):
            x = _extract_along_axis(x, axis, spec)
        return lax.transpose(x, self.deinterleaving.axes)


@dataclass(frozen=True)
class Fold(Op):
    """An element in no window is zero. With no `overlap`, one occurrence of each is selected."""

    windows: Windows
    overlap: Overlap | None

    @property
    def input_shape(self) -> Shape:
        return self.windows.output_shape

    @property
    def output_shape(self) -> Shape:
        return self.windows.input_shape

    @property
    def is_identity(self) -> bool:
        return self.overlap is None and 0 in self.input_shape  # a sum may change the dtype

    def __str__(self) -> str:
        return f"{self.windows} folded by {self.overlap or 'selection'}"

    def invert(self) -> Windows:
        if self.windows.has_overlap:
            raise NotInvertibleError("it merges overlapping elements into one.")
        return self.windows

    def lower(self, x: jax.Array, context: LoweringContext) -> jax.Array:
        x, windows = sharding.sum_unreduced(x), self.windows
        if self.overlap is not None:
            return sum_copies(
                x, windows, self._count_overlaps() if self.overlap == "mean" else None
            )
        merged_shape = tuple(spec.count * spec.size for spec in windows.specs)
        x = windows.deinterleaving.invert().lower_portably(x, merged_shape)
        for axis, spec in enumerate(windows.specs):
            if not spec.is_tiling:
                x = _select_first_occurrence(x, axis, spec)
        return x

    def _count_overlaps(self) -> jax.Array:
        """The number of windows that contain each element, in a shape that broadcasts."""
        ones = (1,) * len(self.output_shape)
        counts = jnp.ones(ones, "int32")
        for axis in self.windows.sliding_axes:
            _, axis_counts = _find_occurrences(self.windows.specs[axis])
            counts *= axis_counts.reshape(replace_axis(ones, axis, self.output_shape[axis]))
        return counts


def plan_fold(specs: tuple[WindowSpec, ...], overlap: Overlap | None) -> Sequence[Op]:
    """Windows that tile need only a transpose and a pad."""
    windows = Windows(specs)
    if windows.is_tiling:
        tiled_shape = tuple(spec.count * spec.size for spec in specs)
        widths = tuple((0, spec.remainder) for spec in specs)
        return windows.deinterleaving.invert(), Pad(tiled_shape, widths)
    return [Fold(windows, overlap if windows.has_overlap else None)]


def plan_windows(specs: tuple[WindowSpec, ...]) -> Sequence[Op]:
    """Windows that tile need only a slice and a transpose."""
    op = Windows(specs)
    return (op.drop_remainder()[0], op.deinterleaving) if op.is_tiling else [op]


def _extract_along_axis(x: jax.Array, axis: int, spec: WindowSpec) -> jax.Array:
    """Replaces `axis` by `(count, size)`, through an intermediate of about the same size."""
    count, size, stride, dilation, _ = spec
    if spec.is_tiling:
        return lax.reshape(x, replace_axis(x.shape, axis, count, size))
    block_count = -(-size // stride) if dilation == 1 else size
    if is_concrete([count, size]) and count <= block_count:
        return _take_strided(_skew(x, axis, count, stride), axis + 1, size, dilation)
    if dilation > 1:
        y = _take_strided(_skew(x, axis, size, dilation), axis + 1, count, stride)
        return y.swapaxes(axis, axis + 1)
    # In blocks of `stride` elements, window `i` consists of the blocks from `i` on.
    length = count + block_count - 1
    blocks = resize_axis(x, axis, length * stride)
    blocks = lax.reshape(blocks, replace_axis(x.shape, axis, length, stride))
    y = resize_axis(_skew(blocks, axis, block_count, 1), axis + 1, count).swapaxes(axis, axis + 1)
    y = lax.reshape(y, replace_axis(x.shape, axis, count, block_count * stride))
    return resize_axis(y, axis + 1, size)


def _skew(x: jax.Array, axis: int, row_count: int, shift: int) -> jax.Array:
    """Replaces `axis` by two, with `y[row, i] == x[i + row * shift]` wherever that is in range."""
    length = x.shape[axis]
    tiled = lax.tile(x, replace_axis((1,) * x.ndim, axis, row_count))
    tiled = resize_axis(tiled, axis, row_count * (length + shift))
    return lax.reshape(tiled, replace_axis(x.shape, axis, row_count, length + shift))


def _take_strided(x: jax.Array, axis: int, count: Size, stride: int) -> jax.Array:
    x = resize_axis(x, axis, count * stride)
    x = lax.reshape(x, replace_axis(x.shape, axis, count, stride))
    return lax.index_in_dim(x, 0, axis + 1, keepdims=False)


def _select_first_occurrence(x: jax.Array, axis: int, spec: WindowSpec) -> jax.Array:
    """`axis` of `x` has `count * size` elements. Indices in no window are zero in the result."""
    indices, counts = _find_occurrences(spec)
    x = sharding.take(x, jnp.where(counts > 0, indices, 0), axis)
    if spec.covers_axis:
        return x
    is_covered = (counts > 0).reshape(replace_axis((1,) * x.ndim, axis, spec.length))
    return jnp.where(is_covered, x, make_fill_value(0, x))


def _find_occurrences(spec: WindowSpec) -> tuple[jax.Array, jax.Array]:
    """For each index of the axis, `window * size + offset` of one occurrence, and their number.

    Occurrences solve `window * stride + offset * dilation == index`. From one solution to the next,
    `window` decreases by `window_step` and `offset` increases by `offset_step`.
    """
    common = math.gcd(spec.stride, spec.dilation)
    window_step, offset_step = spec.dilation // common, spec.stride // common
    index, remainder = jnp.divmod(lax.iota("int32", spec.length), common)
    offset = index % offset_step * pow(window_step, -1, offset_step) % offset_step
    window = (index - offset * window_step) // offset_step
    first = jnp.maximum((window - spec.count) // window_step + 1, 0)
    last = jnp.minimum((spec.size - 1 - offset) // offset_step, window // window_step)
    occurrence = (window - first * window_step) * spec.size + offset + first * offset_step
    return occurrence, jnp.where(remainder == 0, last - first + 1, 0)
