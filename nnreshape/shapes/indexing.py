"""NumPy's basic indexing: integers, slices, None and `...`."""

from typing import Any, NamedTuple

from nnreshape.compat import InconclusiveDimensionOperation
from nnreshape.errors import AxisError, InvalidShapeError, format_value
from nnreshape.shapes.sizes import Shape, Size, has_unknown, make_term
from nnreshape.validation.arguments import MAX_AXES, as_index, check_limits, is_abstract_size


class Span(NamedTuple):
    """`size` indices along one axis, `step` apart from `start`."""

    start: Size
    size: Size
    step: int = 1

    def compose(self, inner: Span) -> Span:
        """The indices that `inner` selects from these."""
        step = 1 if inner.size == 1 else self.step * inner.step
        return Span(self.start + inner.start * self.step, inner.size, step)

    def get_ascending_bounds(self) -> Shape:
        """Start, limit and step for `lax.slice`, whose steps must be positive."""
        if self.size == 0:
            return 0, 0, 1
        last = self.start + (self.size - 1) * self.step
        low, high = (self.start, last) if self.step > 0 else (last, self.start)
        return low, high + 1, abs(self.step)


def as_slice(span: Span, size: Size) -> slice:
    """The slice that selects `span` from an axis of this size, with None for an end left open."""
    first, last = (0, size - 1) if span.step > 0 else (size - 1, 0)
    if span.size == 0:
        return slice(0, 0, 1)
    end = span.start + (span.size - 1) * span.step
    stop = None if end == last else end + (1 if span.step > 0 else -1)
    return slice(None if span.start == first else span.start, stop, span.step)


class Selection(NamedTuple):
    spans: tuple[Span, ...]  # one for each input axis
    sources: tuple[int | None, ...]  # for each output axis, its input axis, or None if it is new

    @property
    def shape(self) -> Shape:
        return tuple(1 if axis is None else self.spans[axis].size for axis in self.sources)


def resolve_index(shape: Shape, index: Any) -> Selection:
    """What `index` selects from an array of this shape."""
    items = index if isinstance(index, tuple) else (index,)
    if len(items) > 2 * MAX_AXES + 1:
        raise InvalidShapeError(f"the index has {len(items)} entries, past the limit on axes.")
    ellipses = [i for i, item in enumerate(items) if item is ...]
    used = sum(item is not None for item in items) - len(ellipses)
    if len(ellipses) > 1:
        raise InvalidShapeError("an index can hold only one `...`.")
    if used > len(shape):
        raise AxisError(f"the index names {used} axes, but there are {len(shape)}.")
    split = ellipses[0] if ellipses else len(items)
    spans: list[Span] = []
    sources: list[int | None] = []
    for item in (*items[:split], *[slice(None)] * (len(shape) - used), *items[split + 1 :]):
        axis = len(spans)
        if item is None:
            sources.append(None)
            continue
        try:
            if isinstance(item, slice):
                sources.append(axis)
                spans.append(_slice_to_span(item, shape[axis]))
            else:
                spans.append(_index_to_span(item, shape[axis], axis))
        except InconclusiveDimensionOperation:
            raise AxisError(
                f"{format_value(item)} cannot be shown to lie within axis {axis}, of size "
                f"{shape[axis]}. Give the symbolic size a lower bound as a constraint.",
                axis=axis,
            ) from None
    selection = Selection(tuple(spans), tuple(sources))
    check_limits(selection.shape)
    return selection


def _index_to_span(item: Any, size: Size, axis: int) -> Span:
    index = (
        item
        if is_abstract_size(item)
        else as_index(item, "an index that is no slice, None or `...`")
    )
    if has_unknown([index, size]):
        return Span(index % size, 1)
    if not -size <= index < size:
        raise AxisError(
            f"index {format_value(index)} is out of range for axis {axis}, of size {size}.",
            axis=axis,
        )
    return Span(index + size if index < 0 else index, 1)


def _slice_to_span(item: slice, size: Size) -> Span:
    start, stop = (
        end if end is None or is_abstract_size(end) else as_index(end, "each part of a slice")
        for end in (item.start, item.stop)
    )
    step = 1 if item.step is None else as_index(item.step, "each part of a slice")
    if step == 0:
        raise InvalidShapeError("the step of a slice cannot be 0.")
    if has_unknown([start, stop, size]):
        if start in (None, 0 if step > 0 else -1) and stop is None and abs(step) == 1:
            return Span(0 if step > 0 else size - 1, size, step)
        parts = start, stop, step
        return Span(make_term("start", size, parts), make_term("length", size, parts), step)
    # `slice.indices` does not accept symbolic sizes.
    low, high = (0, size) if step > 0 else (-1, size - 1)
    first, last = (
        default if end is None else min(max(end + size if end < 0 else end, low), high)
        for end, default in zip((start, stop), (low, high)[:: 1 if step > 0 else -1], strict=True)
    )
    count = max(0, (last - first if step > 0 else first - last) + abs(step) - 1) // abs(step)
    return Span(0, 0) if count == 0 else Span(first, count, 1 if count == 1 else step)
