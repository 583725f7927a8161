"""The op that shifts axes cyclically."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from nnreshape.backend import sharding
from nnreshape.ops.base import LoweringContext, Op, Sources, remap_axes
from nnreshape.shapes.sizes import Shape, Size, is_concrete


@dataclass(frozen=True)
class Roll(Op):
    input_shape: Shape
    shifts: Shape

    has_sources = True

    @property
    def output_shape(self) -> Shape:
        return self.input_shape

    @property
    def nonzero_shifts(self) -> dict[int, Size]:
        """By axis, and reduced modulo its size, so that index arithmetic cannot overflow."""
        pairs = zip(self.shifts, self.input_shape, strict=True)
        shifts = (shift % size if is_concrete((shift, size)) else shift for shift, size in pairs)
        return {axis: shift for axis, shift in enumerate(shifts) if shift != 0}

    @property
    def is_identity(self) -> bool:
        return 0 in self.input_shape or not self.nonzero_shifts

    def __str__(self) -> str:
        return f"{self.input_shape} rolled by {self.shifts}"

    def invert(self) -> Roll:
        return Roll(self.input_shape, tuple(-shift for shift in self.shifts))

    def merge(self, following: Roll) -> Roll | None:
        shifts = remap_axes(following.nonzero_shifts, following.input_shape, self.input_shape)
        if shifts is None:
            return None
        totals = (shift + shifts.get(axis, 0) for axis, shift in enumerate(self.shifts))
        return Roll(self.input_shape, tuple(totals))

    def find_sources(self, indices: NDArray[Any]) -> Sources:
        shifts, digits = self.nonzero_shifts, np.unravel_index(indices, self.input_shape)
        sources = [digit - shifts.get(axis, 0) for axis, digit in enumerate(digits)]
        return Sources(np.ravel_multi_index(sources, self.input_shape, mode="wrap"))

    def lower(self, x: jax.Array, context: LoweringContext) -> jax.Array:
        x, shifts = self.reshape_input(x), self.nonzero_shifts
        with sharding.catch_sharded_axes(x, shifts):
            return jnp.roll(x, tuple(shifts.values()), tuple(shifts))
