"""Strides, which a `jax.Array` does not show, and NumPy's rule for reshaping without a copy."""

import math
from dataclasses import dataclass
from typing import Any

from nnreshape.errors import CopyRequiredError, InvalidShapeError, annotate_errors
from nnreshape.shapes.dialects import TargetShape, as_target_sizes
from nnreshape.shapes.indexing import resolve_index
from nnreshape.validation.arguments import (
    Order,
    ShapeLike,
    as_concrete,
    as_integer,
    as_integers,
    as_order,
    as_permutation,
    as_shape,
)


@dataclass(frozen=True, init=False)
class StridedLayout:
    """The position of each element in a flat buffer: index `i` is at `offset + dot(i, strides)`.

    Strides and offset count elements, not bytes. Strides may be negative or zero.

    Args:
        shape: The size of each axis.
        strides: For each axis, the distance between neighbours along it.
        offset: The position of the first element.

    Raises:
        InvalidShapeError: An argument is malformed, or the shape and strides differ in length.

    >>> StridedLayout.contiguous((4, 6))[1:, ::-2]
    StridedLayout(shape=(3, 3), strides=(6, -2), offset=11)
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def __init__(self, shape: ShapeLike, strides: ShapeLike, offset: int = 0) -> None:
        with annotate_errors("StridedLayout", shape=shape):
            vars(self).update(
                shape=as_concrete(as_shape(shape, "shape")),
                strides=as_integers(strides, "strides"),
                offset=as_integer(offset, "offset"),
            )
            if len(self.shape) != len(self.strides):
                raise InvalidShapeError(
                    f"the shape {self.shape} needs {len(self.shape)} strides, not {self.strides}."
                )

    @classmethod
    def contiguous(cls, shape: ShapeLike, order: Order = "C") -> StridedLayout:
        """The layout of a new array.

        Args:
            shape: The size of each axis.
            order: `"C"` for row-major, or `"F"` for column-major.

        Raises:
            InvalidShapeError: An argument is malformed.
        """
        with annotate_errors("StridedLayout.contiguous", shape=shape):
            sizes = as_concrete(as_shape(shape, "shape"))
            if as_order(order) == "F":
                return cls.contiguous(sizes[::-1]).transpose()
        return cls(sizes, [math.prod(n or 1 for n in sizes[i + 1 :]) for i in range(len(sizes))])

    def reshape(self, shape: ShapeLike, order: Order = "C") -> StridedLayout:
        """The same buffer in a new shape.

        Args:
            shape: As for `nnreshape.reshape`.
            order: `"C"` reads and writes the last axis fastest, `"F"` the first.

        Raises:
            CopyRequiredError: NumPy would copy.
            ReshapeError: The shape does not fit, as in `nnreshape.reshape`.
        """
        with annotate_errors("StridedLayout.reshape", self.shape, shape=shape):
            target = TargetShape.validate(as_target_sizes(shape, "shape", nones=True))
            sizes = as_concrete(target.evaluate(self.shape))
            if as_order(order) == "F":
                strides = self.transpose()._find_row_major_strides(sizes[::-1])
                strides = strides and strides[::-1]
            else:
                strides = self._find_row_major_strides(sizes)
            if strides is None:
                raise CopyRequiredError(
                    f"with strides {self.strides}, an axis of {sizes} in order {order!r} would "
                    "span elements that are not evenly spaced. Copy the array first.",
                    strides=self.strides,
                )
        return StridedLayout(sizes, strides, self.offset)

    def transpose(self, axes: ShapeLike | None = None) -> StridedLayout:
        """Reorders the axes, or reverses them if none are given.

        Args:
            axes: For each axis of the result, the axis that it is now.

        Raises:
            AxisError: `axes` is no permutation of all the axes.
        """
        with annotate_errors("StridedLayout.transpose", self.shape):
            order = as_permutation(axes, len(self.shape))
        return StridedLayout(
            [self.shape[axis] for axis in order],
            [self.strides[axis] for axis in order],
            self.offset,
        )

    def __getitem__(self, index: Any) -> StridedLayout:
        """Basic indexing: integers, slices, None and `...`."""
        with annotate_errors("StridedLayout[...]", self.shape):
            selection = resolve_index(self.shape, index)
        pairs = list(zip(selection.spans, self.strides, strict=True))
        steps = [span.step * stride for span, stride in pairs]
        return StridedLayout(
            selection.shape,
            [0 if axis is None else steps[axis] for axis in selection.sources],
            self.offset + sum(span.start * stride for span, stride in pairs),
        )

    def collapse(self) -> StridedLayout:
        """The same elements in the same row-major order, on the fewest axes."""
        if 0 in self.shape:
            return StridedLayout((0,), (1,), self.offset)
        sizes: list[int] = []
        strides: list[int] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size == 1:
                continue
            if sizes and strides[-1] == size * stride:
                sizes[-1], strides[-1] = sizes[-1] * size, stride
            else:
                sizes.append(size)
                strides.append(stride)
        return StridedLayout(sizes, strides, self.offset)

    def _find_row_major_strides(self, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        """Each collapsed axis is evenly spaced, so the new axes must partition them, in order."""
        if 0 in shape:
            return StridedLayout.contiguous(shape).strides
        collapsed = self.collapse()
        groups = zip(collapsed.shape, collapsed.strides, strict=True)
        remaining, stride = 1, 1
        strides = []
        for size in shape:
            if remaining == 1:
                remaining, stride = next(groups, (1, stride))
            remaining, remainder = divmod(remaining, size)
            if remainder:
                return None
            strides.append(stride * remaining if size > 1 else stride)
        return tuple(strides)


def reshape_or_copy(layout: StridedLayout, shape: tuple[int, ...]) -> StridedLayout:
    """`layout` in this shape, or the layout of the copy that this needs."""
    try:
        return layout.reshape(shape)
    except CopyRequiredError:
        return StridedLayout.contiguous(shape)
