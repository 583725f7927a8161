"""The op that repeats elements."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from nnreshape.backend import sharding
from nnreshape.backend.cpu_kernels import Kernel
from nnreshape.backend.primitive import SumOfCopies, apply_linear_op, with_float32_tangents
from nnreshape.errors import NotInvertibleError
from nnreshape.layout import StridedLayout, reshape_or_copy
from nnreshape.ops.base import LoweringContext, Op
from nnreshape.ops.slice import Slice
from nnreshape.shapes.indexing import Span
from nnreshape.shapes.sizes import Shape, Size, is_concrete

MAX_UNROLLED_AXIS = 8
MAX_UNROLLED_TERMS = 64


@dataclass(frozen=True)
class Broadcast(Op):
    input_shape: Shape
    output_shape: Shape

    has_sources = True

    @property
    def repeated_axes(self) -> list[int]:
        return [i for i, size in enumerate(self.input_shape) if size != self.output_shape[i]]

    @property
    def is_identity(self) -> bool:
        return 0 in self.input_shape or self.input_shape == self.output_shape

    @property
    def preserves_padding(self) -> bool:
        return is_concrete(self.output_shape[axis] for axis in self.repeated_axes)

    def __str__(self) -> str:
        return f"{self.input_shape} repeated to {self.output_shape}"

    def invert(self) -> Slice:
        if 0 in self.output_shape:
            raise NotInvertibleError("it repeats the elements 0 times.")
        return Slice(self.output_shape, tuple(Span(0, size) for size in self.input_shape))

    def compute_layout(self, layout: StridedLayout) -> StridedLayout:
        source, axes = reshape_or_copy(layout, self.input_shape), self.repeated_axes
        strides = [0 if axis in axes else stride for axis, stride in enumerate(source.strides)]
        return StridedLayout(self.output_shape, strides, source.offset)

    def lower(self, x: jax.Array, context: LoweringContext) -> jax.Array:
        shape = context.target_shape if context.is_last else self.output_shape
        return apply_linear_op(sharding.sum_unreduced(x), self, shape)

    def lower_portably(self, x: jax.Array, shape: Shape) -> jax.Array:
        # XLA sums the gradient of a tile several times faster than that of a broadcast.
        axes, x = self.repeated_axes, sharding.reshape(x, self.input_shape)
        repeats = [size if axis in axes else 1 for axis, size in enumerate(self.output_shape)]
        return sharding.reshape(with_float32_tangents(lambda x: jnp.tile(x, repeats), x), shape)

    def get_adjoint(self) -> SumOfCopies:
        return SumOfCopies(self)

    def add_batch_axis(self, size: Size) -> Broadcast:
        return Broadcast((size, *self.input_shape), (size, *self.output_shape))

    def map_sizes(self, function: Callable[[Shape], Shape]) -> Broadcast:
        return Broadcast(function(self.input_shape), function(self.output_shape))

    def select_cpu_kernel(self, dtype: Any, shape: Shape) -> None:
        """A tile already runs at the speed of a copy."""

    def sum_copies(self, y: jax.Array) -> jax.Array:
        y = sharding.reshape(y, self.output_shape)
        return jnp.sum(y, self.repeated_axes, promote_integers=False)

    def select_cpu_sum_kernel(self) -> Kernel | None:
        """Over short axes XLA's reduction takes up to 5 copies, and a sum of slices 0.5."""
        sizes = [self.output_shape[axis] for axis in self.repeated_axes]
        is_short = 0 < max(sizes, default=0) <= MAX_UNROLLED_AXIS
        return self._sum_slices if is_short and math.prod(sizes) <= MAX_UNROLLED_TERMS else None

    def _sum_slices(self, y: jax.Array) -> jax.Array:
        y = y.reshape(self.output_shape)
        for axis in reversed(self.repeated_axes):
            y = reduce(lax.add, (lax.index_in_dim(y, i, axis) for i in range(y.shape[axis])))
        return y
