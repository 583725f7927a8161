"""Primitives that reduce, accumulate or sort along a dynamic axis."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnreshape.compat import JaxprEqn, Tracer, compute_dense_ragged_dot
from nnreshape.dynamic_shapes.context import (
    Rule,
    RuleContext,
    UnsupportedPrimitiveError,
    get_zero,
    require_static,
)
from nnreshape.dynamic_shapes.expressions import is_dynamic
from nnreshape.dynamic_shapes.rules.shape import reverse_axis
from nnreshape.validation.values import can_represent


def get_summed_axes(eqn: JaxprEqn) -> Sequence[Sequence[int]]:
    """For each input of a contraction, the axes whose padding must be zero.

    The interpreter zeroes them where the input is defined, and XLA fuses that into the producer.
    A masked copy for the contraction alone would cost a pass and a buffer.
    """
    match eqn.primitive.name, eqn.params:
        case "dot_general", {"dimension_numbers": (contracting, _)}:
            return list(contracting)
        case "ragged_dot_general", {"ragged_dot_dimension_numbers": numbers}:
            return list(numbers.dot_dimension_numbers[0])
        case "conv_general_dilated", {"dimension_numbers": (lhs_spec, rhs_spec, _)}:
            return [lhs_spec[1:], rhs_spec[1:]]
        case "reduce_sum" | "psum", {"axes": axes}:
            return [axes] * len(eqn.invars)
    return []


def get_identity(kind: str, dtype: Any) -> Any:
    if kind in ("sum", "or", "xor"):
        return get_zero(dtype)
    if kind == "prod":
        return np.ones((), dtype)
    if kind == "and":
        return ~get_zero(dtype)
    sign = -1 if kind in ("max", "logsumexp") else 1
    if dtype == np.bool_:
        return np.array(sign > 0)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.array(complex(sign * math.inf, sign * math.inf), dtype)
    if can_represent(dtype, math.inf):
        return np.array(sign * math.inf, dtype)
    limits = jnp.iinfo(dtype) if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo(dtype)
    return np.array(limits.max if sign > 0 else limits.min, dtype)


def _eval_monoid(kind: str, context: RuleContext, x: jax.Array) -> Any:
    """In a tie the lowest index wins, so argmax and argmin never select the padding."""
    axes = context.params["axes"] if "axes" in context.params else [context.params["axis"]]
    identity = get_identity(kind, x.dtype)
    return context.bind(context.sizes.fill_padding(x, context.in_shapes[0], axes, identity))


def _eval_fusible_reduction(kind: str, context: RuleContext, x: jax.Array) -> Any:
    identity = get_identity(kind, x.dtype)
    filled = context.fill_expansion(x, context.in_shapes[0], context.params["axes"], identity)
    if filled is not None:
        return context.bind(filled)
    return context.bind(x) if kind == "sum" else _eval_monoid(kind, context, x)


def _eval_cumulative(kind: str, context: RuleContext, x: jax.Array) -> Any:
    """A forward scan meets the padding last, so only a reverse one needs an identity."""
    axis = context.params["axis"]
    # Complex logaddexp has no identity, and a complex product with 1 turns infinity into NaN.
    if context.params["reverse"] and jnp.issubdtype(x.dtype, jnp.complexfloating):
        reverse = partial(reverse_axis, context.sizes, axis=axis, size=context.out_shape[axis])
        return reverse(context.bind(reverse(x), reverse=False))
    return _eval_monoid(kind, context, x) if context.params["reverse"] else context.bind(x)


def _eval_reduce(context: RuleContext, *args: jax.Array) -> Any:
    """The padding gets the initial values, which is valid only if they are idempotent."""
    operands, initial_values = args[: len(args) // 2], args[len(args) // 2 :]
    shape, axes = context.in_shapes[0], context.params["dimensions"]
    if any(is_dynamic(shape[axis]) for axis in axes):
        with jax.ensure_compile_time_eval():
            doubled = context.eval_jaxpr(context.params["jaxpr"], *initial_values, *initial_values)
        for actual, expected in zip(doubled, initial_values, strict=True):
            is_constant = not isinstance(actual, Tracer) and not isinstance(expected, Tracer)
            if not is_constant or not np.array_equal(actual, expected, equal_nan=True):
                raise UnsupportedPrimitiveError("has initial values that are no constant identity")
    pairs = zip(operands, initial_values, strict=True)
    filled = (context.sizes.fill_padding(x, shape, axes, value) for x, value in pairs)
    return context.bind(*filled, *initial_values)


def _eval_sort(context: RuleContext, *operands: jax.Array) -> Any:
    """No value sorts after NaN, so the padding gets a leading key of its own."""
    axes = [context.params["dimension"]]
    is_valid = context.sizes.compute_mask(operands[0].shape, context.out_shape, axes)
    if is_valid is None:
        return context.bind(*operands)
    return context.bind(~is_valid, *operands, num_keys=context.params["num_keys"] + 1)[1:]


def _eval_top_k(context: RuleContext, x: jax.Array) -> Any:
    """The padding gets the least value in the total order, and loses each tie by its index."""
    sizes, axis = context.sizes, context.params["axis"]
    least = get_identity("max", x.dtype)
    if jnp.issubdtype(x.dtype, jnp.floating):
        if not can_represent(x.dtype, math.inf):
            require_static([context.in_shapes[0][axis]], f"ranks {x.dtype} along")
        least = np.full(x.dtype.itemsize, 255, np.uint8).view(x.dtype)[0]  # a negative NaN
    x = sizes.fill_padding(x, context.in_shapes[0], [axis], least)
    return context.bind(x, k=min(sizes.get_padded_size(context.params["k"]), x.shape[axis]))


def _eval_approx_top_k(context: RuleContext, x: jax.Array) -> Any:
    require_static([context.in_shapes[0][context.params["reduction_dimension"]]], "reduces")
    return context.bind(x)


def eval_ragged_dot(context: RuleContext, *args: jax.Array, is_dense: bool = False) -> Any:
    """A group that extends into the padding computes only padding, or adds only zeros."""
    require_static(context.in_shapes[2][-1:], "has groups along")
    return compute_dense_ragged_dot(*args, **context.params) if is_dense else context.bind(*args)


RULES: dict[str, Rule] = {
    **{f"reduce_{k}": partial(_eval_monoid, k) for k in ("prod", "and", "or", "xor")},
    **{f"reduce_{k}": partial(_eval_fusible_reduction, k) for k in ("sum", "max", "min")},
    **{f"cum{k}": partial(_eval_cumulative, k) for k in ("sum", "prod", "max", "min", "logsumexp")},
    **{f"{prefix}{k}": partial(_eval_monoid, k) for prefix in ("arg", "p") for k in ("max", "min")},
    **dict.fromkeys(("dot_general", "psum"), RuleContext.bind),
    "approx_top_k": _eval_approx_top_k,
    "ragged_dot_general": eval_ragged_dot,
    "reduce": _eval_reduce,
    "sort": _eval_sort,
    "top_k": _eval_top_k,
}
