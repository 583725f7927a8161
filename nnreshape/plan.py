"""The ops that will be applied to an array, simplified before XLA sees any of them.

1. An identity is dropped, and so is an op that is followed by its inverse.
2. Two transposes, two slices or two rolls merge, if their axes align.
3. A slice moves as early as it can, so that fewer elements move and its neighbours become adjacent.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import jax

from nnreshape.compat import is_symbolic_dim
from nnreshape.errors import NotInvertibleError
from nnreshape.layout import StridedLayout, reshape_or_copy
from nnreshape.ops.base import Op
from nnreshape.ops.broadcast import Broadcast
from nnreshape.ops.pad import Pad
from nnreshape.ops.reshard import Reshard
from nnreshape.ops.roll import Roll
from nnreshape.ops.slice import Slice
from nnreshape.ops.transpose import Transpose
from nnreshape.ops.windows import Windows, plan_windows
from nnreshape.shapes.indexing import Span
from nnreshape.shapes.sizes import Shape, Size, is_concrete, multiply_sizes
from nnreshape.shapes.windows import WindowSpec


class Plan(NamedTuple):
    """It validates nothing. The methods of `View` do, and build it."""

    input_shape: Shape
    ops: tuple[Op, ...]
    output_shape: Shape

    @classmethod
    def create_identity(cls, shape: Shape) -> Plan:
        return cls(shape, (), shape)

    @property
    def reordering_ops(self) -> list[Op]:
        return [op for op in self.ops if not isinstance(op, Reshard)]

    @property
    def is_identity(self) -> bool:
        return not self.ops and self.input_shape == self.output_shape

    @property
    def input_count(self) -> Size:
        """The number of input elements, which a reshape may determine for an unknown input size."""
        shapes = (op.input_shape for op in self.reordering_ops if not isinstance(op, Transpose))
        return multiply_sizes(next(shapes, self.output_shape))

    @property
    def is_concrete(self) -> bool:
        """False if a size is symbolic, even one such as a shift, which no shape shows."""
        sizes = jax.tree.leaves([self.output_shape, *map(vars, self.ops)])
        return not any(map(is_symbolic_dim, sizes))

    def append(self, *ops: Op, shape: Shape) -> Plan:
        return Plan(self.input_shape, _fuse_ops(self.ops, ops) if ops else self.ops, shape)

    def invert(self) -> Plan:
        ops = [op.invert() for op in reversed(self.ops)]
        return Plan.create_identity(self.output_shape).append(*ops, shape=self.input_shape)

    def extract_offsets(self) -> tuple[Plan, list[int]]:
        """The plan without the offsets of its slices, so that one compilation serves them all."""
        pairs = [op.extract_offsets() for op in self.ops]
        offsets = [offset for _, values in pairs for offset in values]
        return self._replace(ops=tuple(op for op, _ in pairs)), offsets

    def compute_layout(self) -> StridedLayout:
        layout = StridedLayout.contiguous(self.input_shape)
        for op in self.ops:
            layout = op.compute_layout(layout)
        return reshape_or_copy(layout, self.output_shape)

    def explain(self) -> str:
        count = len(self.reordering_ops)
        if all(isinstance(op, Transpose) for op in self.reordering_ops):
            cost = "one copy" if count == 1 else f"{count} copies"
        else:
            cost = "one op" if count == 1 else f"{count} ops"
        summary = f"elements move in {cost}" if count else "no element moves"
        ops = ", then ".join(map(str, self.ops))
        return f"{self.input_shape} -> {self.output_shape}: {summary}{ops and ', '}{ops}"


def _fuse_ops(fused: tuple[Op, ...], new_ops: Iterable[Op]) -> tuple[Op, ...]:
    result, pending = list(fused), list(new_ops)[::-1]
    while pending:
        op = pending.pop()
        if isinstance(op, Transpose):
            op = op.collapse()
        if op.is_identity:
            continue
        rewritten = _rewrite_pair(result[-1], op) if result else None
        if rewritten is None:
            result.append(op)
        else:
            result.pop()
            pending += reversed(rewritten)
    return tuple(result)


def _rewrite_pair(first: Op, second: Op) -> Sequence[Op] | None:
    with suppress(NotInvertibleError):
        if first.invert() == second:
            return []
    match first, second:
        case (Transpose(), Transpose()) | (Slice(), Slice()) | (Roll(), Roll()):
            merged = first.merge(second)  # type: ignore[attr-defined]
            return None if merged is None else [merged]
        case Transpose() as transpose, Slice() as late:
            return _slice_before_transpose(transpose.align_output(late.input_shape), late)
        case Pad() as pad, Slice() as late:
            return _slice_before_pad(pad, late)
        case Pad() as pad, Windows() as windows:  # windows that omit only padding lose no data
            late, exact = windows.drop_remainder()
            early = None if late.is_identity else _slice_before_pad(pad, late)
            return early and [*early, exact]
        case Broadcast() as broadcast, Slice() as late:
            return _slice_before_broadcast(broadcast, late)
        case Windows() as windows, Slice() as late:
            return _slice_before_windows(windows, late)
    return None


def _slice_before_transpose(transpose: Transpose, op: Slice) -> Sequence[Op] | None:
    if not (late := op.reshape(transpose.output_shape)):
        return None
    early = Slice(transpose.input_shape, tuple(late.spans[i] for i in transpose.invert().axes))
    return [early, Transpose(early.output_shape, transpose.axes)]


def _slice_before_broadcast(broadcast: Broadcast, op: Slice) -> Sequence[Op] | None:
    if not (late := op.reshape(broadcast.output_shape)):
        return None
    spans = (Span(0, 1) if i in broadcast.repeated_axes else s for i, s in enumerate(late.spans))
    early = Slice(broadcast.input_shape, tuple(spans))
    return [early, Broadcast(early.output_shape, late.output_shape)]


def _slice_before_windows(windows: Windows, op: Slice) -> Sequence[Op] | None:
    """An ascending slice of windows, or within each window, is another set of windows."""
    if not (late := op.reshape(windows.output_shape)):
        return None
    spans, specs, rank = {}, list(windows.specs), len(windows.specs)
    for axis in {axis % rank for axis in late.partial_spans}:
        spec, outer, inner = specs[axis], late.spans[axis], late.spans[rank + axis]
        if not is_concrete((*spec, *outer, *inner)) or min(*outer[1:], *inner[1:]) < 1:
            return None
        stride = spec.stride * outer.step if outer.size > 1 else 1
        dilation = spec.dilation * inner.step if inner.size > 1 else 1
        specs[axis] = WindowSpec(outer.size, inner.size, stride, dilation)
        start = outer.start * spec.stride + inner.start * spec.dilation
        spans[axis] = Span(start, specs[axis].length)
    return [Slice.from_spans(windows.input_shape, spans), *plan_windows(tuple(specs))]


def _slice_before_pad(pad: Pad, op: Slice) -> Sequence[Op] | None:
    """Along each padded axis, the slice must keep none of the padding or all of the data."""
    if not (late := op.reshape(pad.output_shape)):
        return None
    spans, widths = list(late.spans), list(pad.widths)
    for axis in pad.padded_axes:
        size, (before, _), (start, count, step) = pad.input_shape[axis], widths[axis], spans[axis]
        if axis not in late.partial_spans:
            spans[axis] = Span(0, size)
            continue
        if not is_concrete((size, before, start, count)) or not count:
            return None
        first, last = start - before, start - before + (count - 1) * step
        if 0 <= first < size and 0 <= last < size:
            spans[axis], widths[axis] = Span(first, count, step), (0, 0)
        elif step == 1 and first <= 0 and last >= size - 1:
            spans[axis], widths[axis] = Span(0, size), (-first, last + 1 - size)
        else:
            return None
    early = Slice(pad.input_shape, tuple(spans))
    return [early, replace(pad, input_shape=early.output_shape, widths=tuple(widths))]
