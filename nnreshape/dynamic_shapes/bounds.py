"""Interval arithmetic on symbolic expressions. Bounds always hold, and may be loose."""

import itertools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from nnreshape.dynamic_shapes.expressions import (
    Atom,
    Expression,
    as_expression,
    get_constant_divisor,
)

type Interval = tuple[Any, Any]  # inclusive
type Ranges = dict[str, Interval]  # of the variables

# Each is monotonic in each argument, so its extremes are at the corners of the argument intervals.
_DIVISIONS = (operator.floordiv, operator.truediv)
_ROUNDINGS = (math.ceil, math.floor, math.trunc, round)
_MONOTONIC = (operator.add, operator.sub, operator.mul, operator.neg, max, min)


class UnboundedError(ArithmeticError):
    """The expression calls a function for which no interval is known."""


def compute_bounds(node: Any, ranges: Mapping[str, Interval]) -> Interval:
    """An interval that contains `node` whenever each variable is within its entry of `ranges`."""
    if isinstance(node, Atom):
        return ranges[node.text] if node.function is None else _bound_call(node, ranges)
    if not isinstance(node, Expression):
        return node, node
    low = high = 0
    for monomial, coefficient in node.terms.items():
        term = coefficient, coefficient
        for atom in monomial:
            term = _evaluate_corners(operator.mul, term, compute_bounds(atom, ranges))
        low, high = low + term[0], high + term[1]
    if len(node.terms) > 1 and any(map(get_constant_divisor, node.terms)):
        relaxed_low, relaxed_high = _bound_by_remainders(node, ranges)
        return max(low, relaxed_low), min(high, relaxed_high)
    return low, high


def _bound_by_remainders(expression: Expression, ranges: Mapping[str, Interval]) -> Interval:
    """Rewrites `a // c` as `(a - r) / c` for `0 <= r < c`, so that `a` cancels in `a % c`."""
    divisors = {m: divisor for m in expression.terms if (divisor := get_constant_divisor(m))}
    scale = math.lcm(*divisors.values())
    relaxed, slack = expression * scale, []
    for monomial, divisor in divisors.items():
        (atom,), weight = monomial, expression.terms[monomial] * scale // divisor
        relaxed += weight * (atom.arguments[0] - divisor * as_expression(atom))
        slack.append(-weight * (divisor - 1))
    low, high = compute_bounds(relaxed, ranges)
    low, high = low + sum(min(x, 0) for x in slack), high + sum(max(x, 0) for x in slack)
    return -(-low // scale), high // scale


def _bound_call(atom: Atom, ranges: Mapping[str, Interval]) -> Interval:
    function, intervals = atom.function, [compute_bounds(x, ranges) for x in atom.arguments]
    if function in _DIVISIONS:
        is_monotonic = intervals[1][0] > 0 or intervals[1][1] < 0
    elif function is operator.pow:  # a symbolic exponent would make a padded size enormous
        is_monotonic = intervals[0][0] > 0 and intervals[1][0] == intervals[1][1]
    else:
        is_monotonic = function in _MONOTONIC or (function in _ROUNDINGS and len(intervals) == 1)
    if function is None or not is_monotonic:
        raise UnboundedError(f"no upper bound is known for the size {atom}")
    try:
        return _evaluate_corners(function, *intervals)
    except ArithmeticError, TypeError, ValueError:  # infinite, complex or NaN at a corner
        raise UnboundedError(f"the size {atom} has no finite bound") from None


def _evaluate_corners(function: Callable[..., Any], *intervals: Interval) -> Interval:
    values = [function(*corner) for corner in itertools.product(*intervals)]
    return min(values), max(values)
