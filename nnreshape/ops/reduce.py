"""The op that reduces axes, with the dtypes that `jnp` gives."""

from dataclasses import dataclass
from typing import NoReturn

import jax
import jax.numpy as jnp

from nnreshape.backend.primitive import DuplicatingOp, SumOfCopies, apply_linear_op, widen_floats
from nnreshape.errors import NotInvertibleError, SizeMismatchError
from nnreshape.ops.base import LoweringContext, Op
from nnreshape.ops.broadcast import Broadcast
from nnreshape.shapes.sizes import Shape, is_symbolic, multiply_sizes
from nnreshape.validation.values import ExactValue


@dataclass(frozen=True)
class Reduce(Op):
    input_shape: Shape
    axes: tuple[int, ...]
    reduction: ExactValue  # a name or a function

    shrinks = True

    @property
    def output_shape(self) -> Shape:
        return tuple(size for axis, size in enumerate(self.input_shape) if axis not in self.axes)

    @property
    def is_identity(self) -> bool:
        return not self.axes

    @property
    def is_cacheable(self) -> bool:
        """A compiled function would keep stale values from the closure of a user's reduction."""
        return not callable(self.reduction.value)

    def __str__(self) -> str:
        name = getattr(self.reduction.value, "__name__", self.reduction.value)
        return f"{self.input_shape} reduced by {name} over {self.axes}"

    def invert(self) -> NoReturn:
        raise NotInvertibleError("it reduces many elements to one.")

    def lower(self, x: jax.Array, context: LoweringContext) -> jax.Array:
        x, shape = self.reshape_input(x), self.input_shape
        broadcast = Broadcast(tuple(1 if i in self.axes else n for i, n in enumerate(shape)), shape)
        match self.reduction.value:
            case "sum":
                return sum_copies(x, broadcast)
            case "mean":
                count = multiply_sizes(shape[axis] for axis in self.axes)
                count = count if is_symbolic(count) else float(count)  # it may not fit 32 bits
                return sum_copies(x, broadcast, jnp.asarray(count))
            case "prod":
                y = jnp.prod(x.astype(int) if _is_subbyte_integer(x) else x, self.axes)
            case str(name):
                y = getattr(jnp, name)(x, self.axes)
            case function:
                y = jnp.asarray(function(x, self.axes))
        if y.shape != self.output_shape:
            raise SizeMismatchError(
                f"the reduction gave the shape {y.shape} for axes {self.axes} of {x.shape}. "
                "It must drop exactly those axes.",
                actual=y.shape,
                expected=self.output_shape,
            )
        return y


def sum_copies(x: jax.Array, op: DuplicatingOp, count: jax.Array | None = None) -> jax.Array:
    """Sums the elements of `x` that `op` would copy from one source. With `count`, averages."""
    operand = jax.ShapeDtypeStruct((), jnp.result_type(int) if _is_subbyte_integer(x) else x.dtype)
    dtype = jax.eval_shape(jnp.sum if count is None else jnp.mean, operand).dtype
    total = apply_linear_op(widen_floats(x.astype(dtype)), SumOfCopies(op), op.input_shape)
    return (total if count is None else _divide_by_count(total, count)).astype(dtype)


def _divide_by_count(total: jax.Array, count: jax.Array) -> jax.Array:
    """A GPU's division is not correctly rounded, so the mean of sixes could be 6.0000005.

    One step of iterative refinement makes it exact whenever the quotient is a short number.
    """
    count = count.astype(total.dtype)
    quotient = total / count
    correction = jax.lax.stop_gradient((total - quotient * count) / count)
    return jnp.where(jnp.isfinite(correction), quotient + correction, quotient)


def _is_subbyte_integer(x: jax.Array) -> bool:
    """`jnp.sum` and `jnp.prod` fail on these."""
    return bool(jnp.issubdtype(x.dtype, jnp.integer)) and jax.dtypes.itemsize_bits(x.dtype) < 8
