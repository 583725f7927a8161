"""The op that changes no value, only the devices that hold it."""

from dataclasses import dataclass
from typing import NoReturn

import jax

from nnreshape.backend.sharding import Sharding
from nnreshape.ops.base import LoweringContext, Op
from nnreshape.ops.transpose import Transpose
from nnreshape.shapes.sizes import Shape, multiply_sizes


@dataclass(frozen=True)
class Reshard(Op):
    output_shape: Shape
    sharding: Sharding

    is_identity = False

    @property
    def input_shape(self) -> Shape:
        return self.output_shape

    def __str__(self) -> str:
        return f"{self.output_shape} resharded to {self.sharding}"

    def invert(self) -> Transpose:
        """The values are unchanged, so the inverse is the identity."""
        return Transpose((multiply_sizes(self.output_shape),), (0,))

    def lower(self, x: jax.Array, context: LoweringContext) -> NoReturn:
        raise AssertionError("`lower_plan` applies the sharding to the ops that precede this one")
