"""Primitives that treat the indices along a dynamic axis independently."""

from typing import Any

import jax

from nnreshape import compat
from nnreshape.dynamic_shapes.context import Rule, RuleContext

_ELEMENTWISE_NAMES = """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj convert_element_type cos cosh cospi
    digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma
    igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic
    lt lt_to max min mul mulhi ne neg nextafter not one_minus_square or polygamma polynomial
    population_count pow random_gamma_grad real reduce_precision regularized_incomplete_beta rem
    round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi
    sqrt square sub tan tanh tanpi threefry2x32 xor zeta
"""
ELEMENTWISE = frozenset(_ELEMENTWISE_NAMES.split())
# These keep each axis whole, though they may permute, add or drop axes.
AXIS_PRESERVING = """
    bitcast_convert_type copy device_put layout_constraint name optimization_barrier random_clone
    random_seed random_unwrap random_wrap reshard sharding_constraint squeeze stack stage
    stop_gradient transpose unstack
"""


def _bind_with_padded_shape(context: RuleContext, *args: jax.Array) -> Any:
    return context.bind(*args, shape=context.sizes.get_padded_shape(context.params["shape"]))


def _eval_symbolic_value(context: RuleContext) -> Any:
    scalar = context.eqn.params["scalar"]
    if scalar.scope is not context.sizes.scope:  # of an enclosing trace, or of an earlier one
        return scalar.stage()
    return context.sizes.get_value(scalar.expression, jax.typeof(scalar.value).dtype)


RULES: dict[str, Rule] = {
    **dict[str, Rule].fromkeys((_ELEMENTWISE_NAMES + AXIS_PRESERVING).split(), RuleContext.bind),
    **dict.fromkeys(("broadcast_in_dim", "empty", "iota"), _bind_with_padded_shape),
    compat.SYMBOLIC_VALUE: _eval_symbolic_value,
}
