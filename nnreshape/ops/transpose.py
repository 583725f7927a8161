"""The op that permutes axes."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import jax
from jax import lax

from nnreshape.backend import cpu_kernels, sharding
from nnreshape.backend.cpu_kernels import Kernel
from nnreshape.backend.primitive import apply_linear_op
from nnreshape.layout import StridedLayout, reshape_or_copy
from nnreshape.ops.base import LoweringContext, Op
from nnreshape.shapes.sizes import Shape, Size, divide_sizes, multiply_sizes, replace_axis


@dataclass(frozen=True)
class Transpose(Op):
    input_shape: Shape
    axes: tuple[int, ...]

    has_sources = True
    preserves_padding = True

    @property
    def output_shape(self) -> Shape:
        return tuple(self.input_shape[axis] for axis in self.axes)

    @property
    def is_identity(self) -> bool:
        return 0 in self.input_shape or list(self.axes) == sorted(self.axes)

    def __str__(self) -> str:
        return f"{self.input_shape} transposed by {self.axes}"

    def invert(self) -> Transpose:
        return Transpose(self.output_shape, tuple(map(self.axes.index, range(len(self.axes)))))

    def merge(self, following: Transpose) -> Transpose | None:
        first = self.align_output(following.input_shape)
        second = following.align_input(self.output_shape)
        if first.output_shape != second.input_shape:
            return None
        return Transpose(first.input_shape, tuple(first.axes[axis] for axis in second.axes))

    def compute_layout(self, layout: StridedLayout) -> StridedLayout:
        op = self.align_input(layout.collapse().shape)
        return reshape_or_copy(layout, op.input_shape).transpose(op.axes)

    def collapse(self) -> Transpose:
        """The same op on the fewest axes. The identity is left with at most one."""
        successors = dict(pairwise(i for i, size in enumerate(self.input_shape) if size != 1))
        groups: list[list[int]] = []
        for axis in self.axes:
            if groups and successors.get(groups[-1][-1]) == axis:
                groups[-1].append(axis)
            elif self.input_shape[axis] != 1:
                groups.append([axis])
        sources = sorted(groups)
        shape = tuple(multiply_sizes(self.input_shape[axis] for axis in group) for group in sources)
        return Transpose(shape, tuple(map(sources.index, groups)))

    def split_axis(self, axis: int, outer: Size, inner: Size) -> Transpose:
        axes: list[int] = []
        for other in self.axes:
            axes += (other, other + 1) if other == axis else (other + (other > axis),)
        return Transpose(replace_axis(self.input_shape, axis, outer, inner), tuple(axes))

    def align_input(self, shape: Shape) -> Transpose:
        """The same op, with an axis split wherever an axis boundary of `shape` divides it."""
        op = self
        for end in range(1, len(shape)):
            for axis, size in enumerate(op.input_shape):
                outer = divide_sizes(shape[:end], op.input_shape[:axis])
                inner = None if outer is None else divide_sizes([size], [outer])
                if inner is not None:
                    if outer != 1 and inner != 1:
                        op = op.split_axis(axis, outer, inner)
                    break
        return op

    def align_output(self, shape: Shape) -> Transpose:
        return self.invert().align_input(shape).invert()

    def lower(self, x: jax.Array, context: LoweringContext) -> jax.Array:
        if context.is_fused:
            return self._transpose(x, ())
        return apply_linear_op(x, self, context.target_shape)

    def lower_portably(self, x: jax.Array, shape: Shape) -> jax.Array:
        return sharding.reshape(self._transpose(x, shape), shape)

    def _transpose(self, x: jax.Array, target_shape: Shape) -> jax.Array:
        """No axis is merged before the transpose, since it may be sharded."""
        op = self.align_input(x.shape).align_output(target_shape)
        return lax.transpose(sharding.reshape(x, op.input_shape), op.axes)

    get_adjoint = invert

    def add_batch_axis(self, size: Size) -> Transpose:
        return Transpose((size, *self.input_shape), (0, *(i + 1 for i in self.axes))).collapse()

    def map_sizes(self, function: Callable[[Shape], Shape]) -> Transpose:
        return Transpose(function(self.input_shape), self.axes)

    def select_cpu_kernel(self, dtype: Any, shape: Shape) -> Kernel | None:
        return cpu_kernels.select_transpose_kernel(self.input_shape, self.axes, dtype, shape)
