"""The variables of one trace, and the conditions on them under which that trace is valid."""

import builtins
import math
import operator
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

from nnreshape.buckets import Buckets
from nnreshape.dynamic_shapes.bounds import Interval, UnboundedError, compute_bounds
from nnreshape.dynamic_shapes.diagnostics import Cause, find_user_line
from nnreshape.dynamic_shapes.expressions import (
    Atom,
    Expression,
    Monomial,
    Size,
    as_expression,
    divide_monomial,
    evaluate,
    get_terms,
    get_variables,
    iterate_atoms,
    make_call,
    substitute,
    sum_terms,
)

# Sizes 0 and 1 change how arrays broadcast, so they are never dynamic. Logical sizes are int32.
MIN_SIZE, MAX_SIZE = 2, 2**31 - 1
MAX_PERIOD = 2**10
_OPERATOR_SYMBOLS: dict[Any, str] = {
    **{operator.eq: "==", operator.ne: "!=", operator.lt: "<"},
    **{operator.le: "<=", operator.gt: ">", operator.ge: ">="},
}
_BRANCH_HINT = "Select with jnp.where or lax.cond on jnp.asarray(size) to share one trace."


class Guard(NamedTuple):
    """`expression` had the value `expected` when the function was traced."""

    expression: Atom | Expression
    expected: Any
    cause: Cause | str  # a string is no fault of the function

    def is_satisfied(self, values: Mapping[str, int]) -> bool:
        try:
            return bool(evaluate(self.expression, values) == self.expected)
        except ArithmeticError, TypeError, ValueError, Warning:  # the next trace raises it again
            return False

    def is_implied_by(self, ranges: Mapping[str, Interval]) -> bool:
        """Whether interval arithmetic proves it for all sizes within `ranges`."""
        with suppress(UnboundedError):
            match self.expression:
                case Atom(function=test, arguments=(x, 0)) if test and test in _OPERATOR_SYMBOLS:
                    return _is_decided(test, compute_bounds(x, ranges), self.expected)
                case Atom(function=builtins.type, arguments=(x,)):
                    return bool(compute_bounds(x, ranges))  # no function with bounds changes type
        return False


class Specialization(NamedTuple):
    """For all sizes that satisfy `guards`, the function needs the values of `variables`."""

    guards: tuple[Guard, ...]
    variables: frozenset[str]
    cause: Cause


class Equalities(Enum):
    """How a scope answers when one of JAX's shape rules tests two sizes for equality."""

    GUARD = "with a guard"
    GUARD_IF_EQUAL = "with a guard, which a successful trace needs only if they are equal"
    ASSUME_UNEQUAL = "that they differ, unless they are identical"


class SymbolicScope:
    """Records what Python code learns about the variables, which have `values` in this trace."""

    def __init__(
        self,
        values: Mapping[str, int],
        ranges: Mapping[str, Interval] | None = None,
        equalities: Equalities = Equalities.GUARD,
        bucket_ranges: Mapping[str, Interval] = frozendict(),
    ) -> None:
        """`bucket_ranges` has the interval of each variable's bucket, where the user fixed them."""
        self.values, self.equalities, self._bucket_ranges = dict(values), equalities, bucket_ranges
        self.has_equal_sizes = False  # whether a shape rule has found two that are not identical
        self._optional_guards: set[Atom | Expression] = set()
        self.guards: dict[Atom | Expression, Guard] = {}
        self.specialization: Specialization | None = None
        self.is_open = True
        # The guards narrow them.
        self.ranges = {name: ranges[name] if ranges else (MIN_SIZE, MAX_SIZE) for name in values}
        self._substitutions: list[tuple[Monomial, Size]] = []
        self._simplified: dict[Size, Size] = {}
        self._bounds: dict[Size, Interval] = {}

    def simplify(self, size: Size) -> Size:
        """The form that `size` shares with the sizes that guards have made equal to it."""
        if not self._substitutions:
            return size
        if size not in self._simplified:
            result = size
            for pattern, replacement in self._substitutions:
                result = substitute(result, pattern, replacement)
            self._simplified[size] = result
        return self._simplified[size]

    def get_size(self, name: str) -> Size:
        """The variable `name`, or what guards have made it equal to."""
        return self.simplify(as_expression(Atom(name)))

    def compare(self, function: Callable[[Any, Any], bool], left: Size, right: Size) -> bool:
        """`function(left, right)` for this trace, with a guard unless it holds for all sizes."""
        difference = self.simplify(left - right)
        result = function(evaluate(difference, self.values), 0)
        if _is_decided(function, self._get_bounds(difference), result):
            return result
        symbol = _OPERATOR_SYMBOLS[function]
        description = f"the trace depends on whether {left} {symbol} {right}"
        self.add_guard(make_call(function, difference, 0), result, description, _BRANCH_HINT)
        if function is (operator.eq if result else operator.ne):
            self._add_equality(difference, description)
        elif function not in (operator.eq, operator.ne) and self.is_open:
            self._narrow_range(difference, lambda x: function(x, 0) == result)
        return result

    def compare_in_shape_rule(self, function: Any, left: Size, right: Size) -> bool:
        """As `compare`, for `==` or `!=`."""
        difference = self.simplify(left - right)
        if self.equalities is Equalities.ASSUME_UNEQUAL or not isinstance(difference, Expression):
            return bool(function(difference, 0))
        is_required = (key := make_call(function, difference, 0)) in self.guards
        is_required &= key not in self._optional_guards
        result = self.compare(function, left, right)
        if not evaluate(difference, self.values):
            self.has_equal_sizes = True
        elif self.equalities is Equalities.GUARD_IF_EQUAL and not is_required:
            self._optional_guards.add(key)
        return result

    def get_required_guards(self) -> tuple[Guard, ...]:
        return tuple(x for key, x in self.guards.items() if key not in self._optional_guards)

    def select_extremum(self, function: Callable[..., Any], left: Size, right: Size) -> Size:
        """`max` or `min`. A guard selects one operand, unless that would split sizes by residue."""
        low, high = self._get_bounds(self.simplify(left - right))
        if low < 0 < high and high - low < MAX_PERIOD:  # as in SAME padding
            return as_expression(make_call(function, self.simplify(left), self.simplify(right)))
        # On a tie, select the operand that large sizes select too. Either guard admits a tie.
        difference = evaluate(left - right, self.values)
        is_left_larger = difference > 0 or (difference == 0 and high > -low)
        self.compare(operator.ge if is_left_larger else operator.le, left, right)
        return left if is_left_larger == (function is max) else right

    def divide(self, dividend: Size, divisor: Size) -> Size:
        """`dividend // divisor`. If large sizes agree on it, as for `n // (n // 2)`, it is guarded.

        A constant keeps later sizes polynomial, and so keeps their bounds tight.
        """
        quotient = self.simplify(dividend) // (divisor := self.simplify(divisor))
        if isinstance(quotient, Expression) and isinstance(divisor, Expression):
            value = evaluate(quotient, self.values)
            is_constant = Guard(quotient, value, "").is_satisfied
            scaled = (self.values | {name: size * 1024} for name, size in self.values.items())
            if value > 0 and all(map(is_constant, scaled)):
                self.add_guard(quotient, value, f"the trace depends on {quotient}", _BRANCH_HINT)
                return int(value)
        return quotient

    def find_static_bound(self, size: Size) -> int:
        """The upper bound of a count. Guards confine any other size to its bucket."""
        if self.equalities is Equalities.GUARD:
            variables = sorted(get_variables(size := self.simplify(size)))
            if all(name in self._bucket_ranges for name in variables):
                for name in variables:
                    self._confine(as_expression(Atom(name)), *self._bucket_ranges[name])
            else:
                low, high = Buckets(None, 1).find_range(evaluate(size, self.values))
                self._confine(size, low, high)
                return high
        return int(compute_bounds(self.simplify(size), self.ranges)[1])

    def guard_value(self, expression: Expression, description: str, hint: str) -> None:
        """Restricts the trace to sizes at which `expression` has its present value."""
        if all(atom.function is None for monomial in expression.terms for atom in monomial):
            self.specialize(get_variables(expression), description, hint)
        else:  # `n // 8` is constant over several sizes, which can share a trace
            value = evaluate(expression, self.values)
            self.add_guard(expression, value, description, hint)
            self._add_equality(self.simplify(expression - value), description)

    def add_guard(
        self, expression: Atom | Expression, expected: Any, description: str, hint: str | None
    ) -> None:
        """With None for `hint`, the guard is no fault of the function."""
        self._optional_guards.discard(expression)
        if self.is_open and expression not in self.guards:
            cause = description if hint is None else Cause(description, find_user_line(), hint)
            self.guards[expression] = Guard(expression, expected, cause)

    def specialize(
        self, variables: Iterable[str], description: str, hint: str, line: str | None = None
    ) -> None:
        """Invalidates this trace. The function is traced again with integers for `variables`."""
        if self.is_open and self.values and self.specialization is None:
            cause = Cause(description, line or find_user_line(), hint)
            guards = tuple(self.guards.values())
            self.specialization = Specialization(guards, frozenset(variables), cause)

    def _get_bounds(self, size: Size) -> Interval:
        if size not in self._bounds:
            self._bounds[size] = -math.inf, math.inf
            with suppress(UnboundedError):
                self._bounds[size] = compute_bounds(size, self.ranges)
        return self._bounds[size]

    def _confine(self, size: Size, low: int, high: int) -> None:
        for function, limit in (operator.ge, low), (operator.le, high):
            guard = make_call(function, size - limit, 0)
            self.add_guard(guard, True, f"{size} needs a static bound", None)
            self._narrow_range(size - limit, partial(lambda test, x: test(x, 0), function))

    def _narrow_range(self, difference: Size, is_allowed: Callable[[int], bool]) -> None:
        """Applies an inequality that is linear in one variable, such as `t - 512 <= 0`."""
        atoms = [atom for monomial in get_terms(difference) for atom in monomial]
        if len(atoms) != 1 or atoms[0].function is not None:
            return
        name = atoms[0].text

        def is_size_allowed(size: int) -> bool:
            return is_allowed(evaluate(difference, {name: size}))

        (low, high), value = self.ranges[name], self.values[name]
        low += bisect_left(range(low, value), True, key=is_size_allowed)
        high -= bisect_left(range(high, value, -1), True, key=is_size_allowed)
        self.ranges[name] = low, high
        self._bounds.clear()

    def _add_equality(self, difference: Size, description: str) -> None:
        """Solves `difference == 0` for one monomial, so that equal sizes get one padded size."""
        if not isinstance(difference, Expression):
            return
        for name in self.values:  # if `b` is not 0, `b*t == b*u` means `t == u`
            quotient = difference // as_expression(Atom(name))
            is_factor = all(Atom(name) in monomial for monomial in difference.terms)
            if is_factor and isinstance(quotient, Expression) and self.ranges[name][0]:
                difference = quotient
        common = math.gcd(*difference.terms.values())
        terms = {monomial: k // common for monomial, k in difference.terms.items()}
        pivots = [
            monomial
            for monomial, coefficient in terms.items()
            if abs(coefficient) == 1
            and sum(divide_monomial(other, monomial) is not None for other in terms) == 1
        ]
        if not pivots:
            return
        # Eliminating a variable leaves one dimension less to pad. The earlier variables remain.
        atoms = list(iterate_atoms(difference))
        variables = [(atom,) for atom in map(Atom, self.values) if atoms.count(atom) == 1]
        pivots.sort(key=lambda monomial: (len(str(monomial)), monomial))
        pivot = [*pivots, *filter(pivots.__contains__, variables)][-1]
        sign = terms.pop(pivot)
        self._substitutions.append((pivot, sum_terms((m, -sign * k) for m, k in terms.items())))
        self._simplified.clear()
        constants = [n for n in self.values if type(self.get_size(n)) is int]
        if constants:
            self.specialize(constants, description, _BRANCH_HINT)


def _is_decided(function: Callable[[Any, Any], bool], interval: Interval, result: bool) -> bool:
    """Whether `function(x, 0)` is `result` for every `x` in `interval`."""
    low, high = interval
    return all(function(x, 0) == result for x in (low, high, min(max(0, low), high)))
