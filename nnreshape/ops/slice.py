"""The op that selects a range of indices along each axis."""

from dataclasses import dataclass
from itertools import chain

import jax
from jax import lax

from nnreshape.backend import sharding
from nnreshape.errors import NotInvertibleError
from nnreshape.layout import StridedLayout, reshape_or_copy
from nnreshape.ops.base import LoweringContext, Op, remap_axes
from nnreshape.shapes.indexing import Span, as_slice
from nnreshape.shapes.sizes import MAX_INDEX, Shape, has_unknown, is_concrete


@dataclass(frozen=True)
class Slice(Op):
    input_shape: Shape
    spans: tuple[Span, ...]

    shrinks = has_sources = True

    @classmethod
    def from_spans(cls, shape: Shape, spans: dict[int, Span]) -> Slice:
        """An axis that is not in `spans` is kept whole."""
        return cls(shape, tuple(spans.get(i, Span(0, size)) for i, size in enumerate(shape)))

    @property
    def output_shape(self) -> Shape:
        return tuple(span.size for span in self.spans)

    @property
    def partial_spans(self) -> dict[int, Span]:
        pairs = enumerate(zip(self.spans, self.input_shape, strict=True))
        return {axis: span for axis, (span, size) in pairs if span != Span(0, size)}

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(as_slice, self.spans, self.input_shape))

    @property
    def is_identity(self) -> bool:
        return 0 in self.input_shape or not self.partial_spans

    def __str__(self) -> str:
        parts = ((s.start, s.stop, s.step)[: 2 if s.step == 1 else 3] for s in self.slices)
        texts = (":".join("" if end is None else str(end) for end in part) for part in parts)
        return f"{self.input_shape} sliced by [{', '.join(texts)}]"

    def invert(self) -> Slice:
        for size, kept in zip(self.input_shape, self.output_shape, strict=True):
            if kept != size and has_unknown([size]):
                raise NotInvertibleError("it may keep only part of an axis whose size is None.")
            if kept != size:
                raise NotInvertibleError(f"it keeps only {kept} of the {size} indices of an axis.")
        return self  # it only reverses axes

    def merge(self, following: Slice) -> Slice | None:
        second = following.reshape(self.output_shape)
        return second and Slice(
            self.input_shape, tuple(map(Span.compose, self.spans, second.spans))
        )

    def reshape(self, shape: Shape) -> Slice | None:
        """The same selection from an input of `shape`, if that has the sliced axes."""
        spans = remap_axes(self.partial_spans, self.input_shape, shape)
        return None if spans is None else Slice.from_spans(shape, spans)

    def compute_layout(self, layout: StridedLayout) -> StridedLayout:
        return reshape_or_copy(layout, self.input_shape)[self.slices]

    def extract_offsets(self) -> tuple[Slice, list[int]]:
        if not is_concrete(chain(self.input_shape, *self.spans)):
            return self, []
        spans, offsets = list(self.spans), []
        for axis in self._get_offset_axes():
            offsets.append(spans[axis].get_ascending_bounds()[0])
            spans[axis] = spans[axis]._replace(start=spans[axis].start - offsets[-1])
        return Slice(self.input_shape, tuple(spans)), offsets

    def _get_offset_axes(self) -> list[int]:
        """The axes along which the span can move, by an int32 offset."""
        sizes = enumerate(zip(self.output_shape, self.input_shape, strict=True))
        return [axis for axis, (kept, size) in sizes if 0 < kept < size <= MAX_INDEX]

    def lower(self, x: jax.Array, context: LoweringContext) -> jax.Array:
        x = self.reshape_input(x)
        starts, limits, steps = zip(*map(Span.get_ascending_bounds, self.spans), strict=True)
        reversed_axes = [axis for axis, span in enumerate(self.spans) if span.step < 0]
        with sharding.catch_sharded_axes(x, self.partial_spans):
            if context.offsets:
                axes = self._get_offset_axes()
                offsets = [next(context.offsets) if i in axes else 0 for i in range(x.ndim)]
                x = lax.dynamic_slice(x, offsets, limits, allow_negative_indices=False)
            x = lax.slice(x, starts, limits, steps)
            return lax.rev(x, reversed_axes) if reversed_axes else x
