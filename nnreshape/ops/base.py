"""The protocol of an op.

An op reads the row-major sequence of elements that the previous op wrote, in whatever shape suits
it. A reshape therefore needs no op.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from nnreshape.backend import sharding
from nnreshape.layout import StridedLayout
from nnreshape.shapes.sizes import Shape, Size, multiply_sizes


class LoweringContext(NamedTuple):
    target_shape: Shape  # the shape in which the result is read next
    is_last: bool
    is_fused: bool  # a later op discards or reduces the result, so it should not be materialized
    offsets: Iterator[jax.Array] | None  # the values for `Op.extract_offsets`


class Sources(NamedTuple):
    """For some elements of an output, the flat index of the input element that each copies."""

    indices: NDArray[Any]
    is_constant: Any = None  # a mask of the elements that are `constant` instead
    constant: Any = None


class Op(ABC):
    """A frozen dataclass. It defines the three properties below and `__str__`, for `explain`."""

    if TYPE_CHECKING:  # at run time these would become the defaults of dataclass fields

        @property
        def input_shape(self) -> Shape: ...
        @property
        def output_shape(self) -> Shape: ...
        @property
        def is_identity(self) -> bool: ...

    shrinks = False  # it reads or writes far fewer elements than its input may have
    has_sources = False  # it implements `find_sources`, or `compute_layout` with no copy

    @property
    def is_cacheable(self) -> bool:
        return True

    @abstractmethod
    def invert(self) -> Op:
        """The op that restores the input. Raises `NotInvertibleError` with the reason."""

    @abstractmethod
    def lower(self, x: jax.Array, context: LoweringContext) -> jax.Array:
        """The elements of the output for those of `x`. Both may have any shape."""

    def compute_layout(self, layout: StridedLayout) -> StridedLayout:
        """The layout of the output, given that of the input. By default it is a new buffer."""
        return StridedLayout.contiguous(self.output_shape)

    def find_sources(self, indices: NDArray[Any]) -> Sources:
        """For flat output `indices`. It lets a memory-mapped file be read in part."""
        layout = self.compute_layout(StridedLayout.contiguous(self.input_shape)).collapse()
        digits = np.unravel_index(indices, layout.shape or (1,))
        return Sources(sum(map(np.multiply, digits, layout.strides), indices * 0 + layout.offset))

    def extract_offsets(self) -> tuple[Op, list[int]]:
        """The op without those integers that can be run-time arguments, and their values."""
        return self, []

    def reshape_input(self, x: jax.Array) -> jax.Array:
        return sharding.reshape(sharding.sum_unreduced(x), self.input_shape)


def remap_axes[T](entries: dict[int, T], source: Shape, target: Shape) -> dict[int, T] | None:
    """`entries` for axes of `source`, keyed by axes of `target`. None if one is split or merged."""

    def identify_axis(shape: Shape, axis: int) -> tuple[Size, Size]:
        return multiply_sizes(shape[:axis]), shape[axis]

    candidates, remapped = iter(range(len(target))), {}
    for axis, entry in entries.items():
        expected = identify_axis(source, axis)
        match = next((i for i in candidates if identify_axis(target, i) == expected), None)
        if match is None:
            return None
        remapped[match] = entry
    return remapped
