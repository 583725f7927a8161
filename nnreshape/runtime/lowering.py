"""Lowers a plan to JAX primitives, op by op."""

from collections.abc import Iterator, Sequence
from functools import partial

import jax

from nnreshape.backend import sharding
from nnreshape.errors import InvalidShapeError
from nnreshape.ops.base import LoweringContext, Op
from nnreshape.ops.reshard import Reshard
from nnreshape.plan import Plan
from nnreshape.shapes.sizes import Shape
from nnreshape.validation.arguments import multiply_nonzero_sizes

MAX_XLA_ELEMENTS = 2**56 - 1
MAX_FUSED_OPS = 3  # the compile time of an XLA fusion can grow exponentially with its ops


def lower_plan(plan: Plan, x: jax.Array, offsets: Sequence[jax.Array] = ()) -> jax.Array:
    """`offsets` are those of `Plan.extract_offsets`."""
    for shape in (plan.input_shape, *(op.output_shape for op in plan.ops), plan.output_shape):
        check_element_count(shape)
    remaining_offsets = iter(offsets) if offsets else None
    pending: list[Op] = []
    with sharding.translate_errors(x):
        for op in plan.ops:
            if isinstance(op, Reshard):  # XLA selects the communication for the ops before it
                compute = partial(_lower_ops, pending, op.output_shape, remaining_offsets)
                x = sharding.compute_with_sharding(compute, x, op.output_shape, op.sharding)
                pending = []
            else:
                pending.append(op)
        return _lower_ops(pending, plan.output_shape, remaining_offsets, x)


def check_element_count(shape: Shape) -> None:
    """XLA limits the product of the nonzero sizes, so an empty array can exceed the limit too."""
    if multiply_nonzero_sizes(shape) > MAX_XLA_ELEMENTS:
        raise InvalidShapeError(
            f"the nonzero sizes of {shape} multiply to 2**56 or more, the limit of XLA."
        )


def _lower_ops(
    ops: list[Op], shape: Shape, offsets: Iterator[jax.Array] | None, x: jax.Array
) -> jax.Array:
    for index, op in enumerate(ops):
        if index and not index % MAX_FUSED_OPS:
            x = jax.lax.optimization_barrier(x)
        following = ops[index + 1 : index + MAX_FUSED_OPS]
        target_shape = following[0].input_shape if following else shape
        is_fused = any(other.shrinks for other in following)
        x = op.lower(x, LoweringContext(target_shape, not following, is_fused, offsets))
    return sharding.reshape(x, shape)
