"""The op that extends axes, as `np.pad` does."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

import jax
import numpy as np
from jax import lax
from numpy.typing import NDArray

from nnreshape.backend import sharding
from nnreshape.backend.primitive import with_float32_tangents
from nnreshape.compat import max_dim
from nnreshape.ops.base import LoweringContext, Op, Sources
from nnreshape.ops.slice import Slice
from nnreshape.shapes.indexing import Span
from nnreshape.shapes.inference import require_minimum_size
from nnreshape.shapes.sizes import Shape, Size, check_scopes, is_provably_less, replace_axis
from nnreshape.validation.spatial import PadMode, Widths
from nnreshape.validation.values import ExactValue, make_fill_value

ZERO = ExactValue(0)


@dataclass(frozen=True)
class Pad(Op):
    input_shape: Shape
    widths: Widths
    mode: PadMode = "constant"
    value: ExactValue = ZERO

    has_sources = True

    @property
    def output_shape(self) -> Shape:
        pairs = zip(self.input_shape, self.widths, strict=True)
        return tuple(size + sum(widths) for size, widths in pairs)

    @property
    def padded_axes(self) -> list[int]:
        return [axis for axis, widths in enumerate(self.widths) if widths != (0, 0)]

    @property
    def is_identity(self) -> bool:
        return 0 in self.output_shape or not self.padded_axes

    def __str__(self) -> str:
        fill = f"with {self.value}" if self.mode == "constant" else f"in mode {self.mode!r}"
        return f"{self.input_shape} padded by {self.widths} {fill}"

    def invert(self) -> Slice:
        starts = (before for before, _ in self.widths)
        return Slice(self.output_shape, tuple(map(Span, starts, self.input_shape)))

    def find_sources(self, indices: NDArray[Any]) -> Sources:
        starts = (before for before, _ in self.widths)
        digits = list(map(np.subtract, np.unravel_index(indices, self.output_shape), starts))
        sources = list(map(self._map_into_range, digits, self.input_shape))
        flat = np.ravel_multi_index(sources, self.input_shape)
        if self.mode != "constant":
            return Sources(flat)
        return Sources(flat, np.not_equal(digits, sources).any(0), self.value.value)

    def _map_into_range(self, indices: NDArray[Any], size: int) -> Any:
        if self.mode in ("constant", "edge"):
            return indices.clip(0, size - 1)
        period = _get_period(size, self.mode)
        indices = indices % period
        return np.where(indices < size, indices, period - indices - (self.mode == "symmetric"))

    def lower(self, x: jax.Array, context: LoweringContext) -> jax.Array:
        x = self.reshape_input(x)
        with sharding.catch_sharded_axes(x, self.padded_axes):
            if self.mode != "constant":
                return with_float32_tangents(self._pad_with_copies, x)
            config = [(*widths, 0) for widths in self.widths]
            return lax.pad(x, make_fill_value(self.value.value, x), config)

    def _pad_with_copies(self, x: jax.Array) -> jax.Array:
        """No gather is used, since its gradient would be a nondeterministic scatter."""
        for axis in self.padded_axes:
            size, widths = self.input_shape[axis], self.widths[axis]
            if self.mode == "edge" or all(is_provably_less(width, size) for width in widths):
                before, after = (self._copy_padding(x, axis, is_after) for is_after in (0, 1))
                x = lax.concatenate([before, x, after], axis)
            else:
                x = self._tile_periods(x, axis)
        return x

    def _copy_padding(self, x: jax.Array, axis: int, is_after: int) -> jax.Array:
        width, skipped = self.widths[axis][is_after], int(self.mode == "reflect")
        count = 1 if self.mode == "edge" else width
        start = x.shape[axis] - skipped - count if is_after != (self.mode == "wrap") else skipped
        source = lax.slice_in_dim(x, start, start + count, axis=axis)
        if self.mode == "edge":
            return jax.numpy.broadcast_to(source, replace_axis(x.shape, axis, width))
        return source if self.mode == "wrap" else lax.rev(source, [axis])

    def _tile_periods(self, x: jax.Array, axis: int) -> jax.Array:
        size, length = self.input_shape[axis], self.output_shape[axis]
        period = _get_period(size, self.mode)
        if self.mode != "wrap":
            skipped = int(self.mode == "reflect")
            mirrored = _slice_axis(lax.rev(x, [axis]), axis, skipped, size - skipped)
            x = _slice_axis(lax.concatenate([x, mirrored], axis), axis, 0, period)
        repeats = replace_axis((1,) * x.ndim, axis, (length - 1) // period + 2)
        return _slice_axis(lax.tile(x, repeats), axis, -self.widths[axis][0] % period, length)


def plan_padding(shape: Shape, widths: Widths, mode: PadMode, values: Widths) -> list[Pad]:
    """One op, or one for each side if the values differ. Later axes then fill the corners."""
    check_scopes(chain(shape, *widths))
    fills = [ExactValue(value) for pair in values for value in pair]
    if mode != "constant":
        for axis in Pad(shape, widths).padded_axes:
            name, hint = f"the size of axis {axis}", "Pad it with a constant."
            require_minimum_size(shape[axis], 1, name, f"mode {mode!r} needs", hint)
        return [Pad(shape, widths, mode)]
    if len(set(fills)) <= 1:
        return [Pad(shape, widths, mode, *fills[:1])]
    ops = []
    for index, fill in enumerate(fills):
        axis, is_after = divmod(index, 2)
        side = (0, widths[axis][1]) if is_after else (widths[axis][0], 0)
        ops.append(Pad(shape, replace_axis(((0, 0),) * len(shape), axis, side), mode, fill))
        shape = ops[-1].output_shape
    return ops


def resize_axis(x: jax.Array, axis: int, size: Size) -> jax.Array:
    """Truncates `axis`, or extends it with zeros. It compares no sizes, which may be symbolic."""
    config = replace_axis(((0, 0, 0),) * x.ndim, axis, (0, size - x.shape[axis], 0))
    return lax.pad(x, jax.numpy.zeros_like(x, shape=()), config)


def _get_period(size: Size, mode: PadMode) -> Size:
    return {"wrap": size, "symmetric": 2 * size}.get(mode) or max_dim(2 * size - 2, 1)


def _slice_axis(x: jax.Array, axis: int, start: Size, length: Size) -> jax.Array:
    """Unlike `lax.slice_in_dim`, it does not compare symbolic indices with zero."""
    starts = replace_axis((0,) * x.ndim, axis, start)
    return lax.slice(x, starts, replace_axis(x.shape, axis, start + length))
