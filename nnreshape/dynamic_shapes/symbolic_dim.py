"""A dimension that has both a symbolic expression and a value, as PyTorch's `SymInt` does.

To user code it behaves as the `int` that `jit` would pass. Arithmetic extends the expression, a
comparison records a guard, and any use of the raw value specializes the dimension. After its scope
closes it is a constant.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from nnreshape import compat
from nnreshape.dynamic_shapes.call_sites import CallSite, find_call_site, is_preparing_message
from nnreshape.dynamic_shapes.diagnostics import PADDING_HINT
from nnreshape.dynamic_shapes.expressions import (
    Atom,
    Expression,
    as_expression,
    get_variables,
    make_call,
)
from nnreshape.dynamic_shapes.guards import SymbolicScope

MAX_EXPRESSION_LENGTH = 10_000  # a loop can double the length of an expression in each iteration
MAX_POLYNOMIAL_POWER = 8

_COMPARISONS: Any = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_UNARY_OPERATORS: Any = (operator.neg, abs, operator.invert)
_RING_OPERATORS = (operator.add, operator.sub, operator.mul, operator.neg)
_IDENTITIES: Any = (operator.pos, math.ceil, math.floor, math.trunc, round)
_UFUNC_OPERATORS: dict[np.ufunc, Any] = {
    **{np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul},
    **{np.negative: operator.neg, np.floor_divide: operator.floordiv, np.remainder: operator.mod},
    **{np.maximum: max, np.minimum: min, np.equal: operator.eq, np.not_equal: operator.ne},
    **{np.less: operator.lt, np.less_equal: operator.le},
    **{np.greater: operator.gt, np.greater_equal: operator.ge},
}
# These compare sizes only to select between equivalent plans, as they do under `jax.export`.
PLANNING_MODULES = ("nnreshape.backend", "nnreshape.ops", "nnreshape.plan", "nnreshape.runtime")

_INTEGER_HINT = (
    "Write x.shape[0] for len(x), math.floor(size) for int(size), and jnp.arange or lax.scan for "
    "range(size)."
)
_FORMATTING = "is formatted as a string", "Use jax.debug.print."
_FLOAT_HINT = "Use operators or jnp on the size, as in size ** 0.5 for math.sqrt(size)."
_CLOSURE_HINT = "Pass the array as an argument."
_NUMPY_HINT = "Use jnp on the size, and math.prod for np.prod."


def _define_operator(function: Callable[..., Any], reflected: bool = False) -> Any:
    def method(self: SymbolicScalar, *others: Any) -> Any:
        if not all(map(_is_scalar, others)):
            return _apply_to_other_type(function, self, others[0], reflected)
        return _apply(function, *((*others, self) if reflected else (self, *others)))

    return method


def _define_conversion(function: Callable[..., Any], description: str, hint: str) -> Any:
    def method(self: SymbolicScalar, *args: Any) -> Any:
        return function(self.specialize(description, hint), *args)

    return method


class SymbolicScalar:
    """A number computed from dynamic dimensions, such as `0.6 * n`. It is evaluated on the host."""

    __slots__ = ("expression", "scope", "value")

    def __init__(self, scope: SymbolicScope, expression: Any, value: Any) -> None:
        self.scope, self.expression, self.value = scope, expression, value

    def specialize(self, description: str, hint: str) -> Any:
        """The raw value. `description` completes a sentence whose subject is the expression."""
        self.scope.specialize(get_variables(self.expression), *self._describe(description, hint))
        return self.value

    def _describe(self, description: str, hint: str) -> tuple[str, str]:
        if (site := find_call_site()).is_library:  # the user cannot change that code
            return f"`{site.function}` needs the value of {self.expression}", PADDING_HINT
        return f"{self.expression} {description}", hint

    __add__, __radd__ = _define_operator(operator.add), _define_operator(operator.add, True)
    __sub__, __rsub__ = _define_operator(operator.sub), _define_operator(operator.sub, True)
    __mul__, __rmul__ = _define_operator(operator.mul), _define_operator(operator.mul, True)
    __mod__, __rmod__ = _define_operator(operator.mod), _define_operator(operator.mod, True)
    __and__, __rand__ = _define_operator(operator.and_), _define_operator(operator.and_, True)
    __xor__, __rxor__ = _define_operator(operator.xor), _define_operator(operator.xor, True)
    __or__, __ror__ = _define_operator(operator.or_), _define_operator(operator.or_, True)
    __rpow__ = _define_operator(operator.pow, True)
    __truediv__ = _define_operator(operator.truediv)
    __rtruediv__ = _define_operator(operator.truediv, True)
    __floordiv__ = _define_operator(operator.floordiv)
    __rfloordiv__ = _define_operator(operator.floordiv, True)
    __lshift__ = _define_operator(operator.lshift)
    __rlshift__ = _define_operator(operator.lshift, True)
    __rshift__ = _define_operator(operator.rshift)
    __rrshift__ = _define_operator(operator.rshift, True)
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_define_operator, _COMPARISONS)
    __pos__, __ceil__, __floor__, __trunc__, __round__ = map(_define_operator, _IDENTITIES)
    __neg__, __abs__, __invert__ = map(_define_operator, _UNARY_OPERATORS)

    __float__ = _define_conversion(float, "is converted to a float", _FLOAT_HINT)
    __complex__ = _define_conversion(complex, "is converted to a complex number", _FLOAT_HINT)

    def __format__(self, format_spec: str) -> str:
        return format(self._get_value_for_text(), format_spec)

    def __str__(self) -> str:
        return self.__format__("")

    def __repr__(self) -> str:
        return repr(self._get_value_for_text())

    def _get_value_for_text(self) -> Any:
        is_unobservable = is_preparing_message(find_call_site())
        return self.value if is_unobservable else self.specialize(*_FORMATTING)

    def __pow__(self, exponent: Any, modulus: Any = None) -> Any:
        if modulus is not None:
            return _apply(pow, self, exponent, modulus)
        return _define_operator(operator.pow)(self, exponent)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        # A sharded axis is padded to a multiple of its device count, so any logical size is valid.
        if self.scope.is_open and find_call_site().is_jax_function(compat.SHARD_SIZE_CHECKS):
            return -(-self // other), 0
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __int__(self) -> int:
        integer = _apply(int, self)
        if self.scope.is_open and find_call_site().is_jax_function(compat.ITERATION_BOUNDS):
            integer = _apply(max, integer + -integer % 3, 6)  # so that one trace serves many sizes
        return operator.index(integer)

    def __index__(self) -> int:
        operator.index(self.value)  # raises for a float, which needs no specialization
        return operator.index(self.specialize("is used as a Python integer", _NUMPY_HINT))

    def __hash__(self) -> int:
        # By value, the caches of JAX would confuse dimensions that coincide in this trace.
        if find_call_site().is_library:
            return hash((id(self.scope), self.expression))
        return hash(self.specialize("is a key of a dict, set or cache", "Compare it with ==."))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.pos, (self.specialize("is pickled", "Return it as a result."),)

    def __copy__(self) -> SymbolicScalar:
        return self

    def __deepcopy__(self, memo: object) -> SymbolicScalar:
        return self

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` falls back on this. A guard holds the type constant, so none is added."""
        site = find_call_site()
        is_exposed = site.is_symbolic_aware and not site.is_jax_function(compat.INTEGER_CHECKS)
        return type(self if is_exposed and self.scope.is_open else self.value)

    def __getattr__(self, name: str) -> Any:
        """The attributes of the value, and those that only JAX or NumPy may see."""
        site = find_call_site()
        if self.scope.is_open and name == "__jax_array__":
            return self.stage
        if self.scope.is_open and site.is_symbolic_aware:
            return self._get_symbolic_attribute(name)
        if name == "__array__":
            value = self.specialize("is converted to a NumPy array", _NUMPY_HINT)
            return lambda dtype=None, copy=None: np.asarray(value, dtype)
        attribute = getattr(self.value, name)
        if name not in ("dtype", "ndim", "shape", "size"):
            self.specialize(f"is asked for its attribute {name}", _INTEGER_HINT)
        return attribute

    def _get_symbolic_attribute(self, name: str) -> Any:
        if name == "aval":
            return jax.typeof(self.value)
        if name == "dtype":
            return jax.typeof(self.value).dtype
        raise AttributeError(name)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        is_scalar = method == "__call__" and not options and all(map(_is_scalar, inputs))
        is_symbolic_aware = self.scope.is_open and find_call_site().is_symbolic_aware
        if ufunc is np.divmod and method == "__call__" and not options:
            return np.floor_divide(*inputs), np.remainder(*inputs)
        if is_scalar and is_symbolic_aware and ufunc in _UFUNC_OPERATORS:
            return _apply(_UFUNC_OPERATORS[ufunc], *inputs)  # the result stays a dimension
        if is_scalar and ufunc.nout == 1:
            return _apply(ufunc, *inputs)
        if is_symbolic_aware and method == "__call__" and not options:
            arrays = [np.array([x], object) if is_symbolic(x) else x for x in inputs]
            return ufunc(*arrays)
        values = [_specialize_operand(x, "is combined with a NumPy array") for x in inputs]
        return getattr(ufunc, method)(*values, **options)

    def stage(self) -> Any:
        """A tracer for this number, with the type that `jit` gives its value."""
        if type(self.value) is int:
            limits = np.iinfo(jax.dtypes.canonicalize_dtype(int))
            if not limits.min <= self <= limits.max:
                self.specialize(f"does not fit {limits.dtype}", "Scale it by a float first.")
        if not self.scope.is_open or self.scope.specialization:
            return self.value
        return compat.bind_symbolic_value(self)


class SymbolicDim(SymbolicScalar):
    """A symbolic scalar whose value is an `int`. JAX accepts it as the size of an axis."""

    __slots__ = ()

    def __index__(self) -> int:
        if self.scope.is_open:
            site = find_call_site()
            if site.is_jax_function(compat.CONSTANT_PROBES):
                if find_call_site(site.frame.f_back).is_jax_function(compat.CONSTANT_CHECKS):
                    return int(self.value)  # the probe discards it, and later uses are observed
                raise TypeError("a symbolic dimension is not a constant")
            cause = self._describe("is used as a Python integer", _INTEGER_HINT)
            self.scope.guard_value(self.expression, *cause)
        return int(self.value)

    __int__ = __index__

    def _get_symbolic_attribute(self, name: str) -> Any:
        if name == "dimension_as_value":
            return self.stage
        if name in ("max", "rmax", "min", "rmin"):
            return lambda other: _apply(max if "max" in name else min, self, other)
        if name == "dtype":  # JAX looks up the type instead, and takes `dtype` to mean an array
            raise AttributeError(name)
        return super()._get_symbolic_attribute(name)


def create_dimension(scope: SymbolicScope, name: str) -> SymbolicDim:
    return SymbolicDim(scope, as_expression(Atom(name)), scope.values[name])


def canonicalize(scope: SymbolicScope, value: Any) -> Any:
    """A shape or a parameter, with an expression or an integer for each `SymbolicDim`."""
    if type(value) in (tuple, list):
        return type(value)([canonicalize(scope, item) for item in value])
    if type(value) is SymbolicDim:
        if value.scope is scope:
            return scope.simplify(value.expression)
        return value.specialize(
            "is the size of an array that mask_inputs closes over", _CLOSURE_HINT
        )
    return value


def find_static_bound(size: SymbolicDim) -> int:
    return size.scope.find_static_bound(size.expression) if size.scope.is_open else int(size.value)


def is_symbolic(value: object) -> bool:
    return type(value) in (SymbolicDim, SymbolicScalar)


def _is_scalar(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.ndim == 0 and value.dtype.kind in "biufc"
    return type(value) in (int, float, bool, complex, SymbolicDim, SymbolicScalar) or (
        isinstance(value, np.number | np.bool_)
    )


def _specialize_operand(value: Any, description: str) -> Any:
    return value.specialize(description, _NUMPY_HINT) if is_symbolic(value) else value


def _apply_to_other_type(
    function: Callable[..., Any], scalar: SymbolicScalar, other: Any, reflected: bool
) -> Any:
    """An operator whose other operand is an array, a sequence or an arbitrary object."""
    is_container = type(other) in (type(None), str, tuple, list)
    if isinstance(other, jax.Array | np.ndarray) or is_container or find_call_site().is_library:
        return NotImplemented
    # A Fraction or an IntEnum accepts an int, and may not accept this class.
    value = scalar.specialize(f"is combined with a {type(other).__name__}", _FLOAT_HINT)
    return function(other, value) if reflected else function(value, other)


def _apply(function: Callable[..., Any], *operands: Any) -> Any:
    """`function(*operands)` for scalars, of which at least one is symbolic."""
    site = find_call_site()
    operands = tuple(_normalize_operand(x, site) for x in operands)
    scopes = {x.scope for x in operands if is_symbolic(x)}
    if len(scopes) != 1:  # constants, or the dimensions of traces that run in different threads
        return function(*(_specialize_operand(x, "is used by another trace") for x in operands))
    (scope,) = scopes
    nodes = [x.expression if is_symbolic(x) else x for x in operands]
    is_integral = all(type(node) in (int, Expression) for node in nodes)
    if is_integral and function in _COMPARISONS:
        if function in (operator.eq, operator.ne) and _is_equality_shortcut(site):
            return function(scope.simplify(nodes[0] - nodes[1]), 0)
        if function in (operator.eq, operator.ne) and _is_shape_rule(site):
            return scope.compare_in_shape_rule(function, *nodes)
        return scope.compare(function, *nodes)
    value = function(*(x.value if is_symbolic(x) else x for x in operands))
    node = _apply_integer_rule(scope, function, nodes) if is_integral else None
    if node is None:
        node = make_call(function, *nodes)
        if type(value) in (bool, np.bool_):
            scope.add_guard(node, value, f"the trace depends on {node}", _FLOAT_HINT)
            return value
        # At another size the call may raise, or return another type, as `2 ** (n - 4)` does.
        scope.add_guard(make_call(type, node), type(value), f"the type of {node} varies", "")
        node = as_expression(node) if type(value) is int else node
    if type(node) is int:
        return node
    result = (SymbolicDim if type(value) is int else SymbolicScalar)(scope, node, value)
    if len(node.text) > MAX_EXPRESSION_LENGTH:
        description = f"an expression of the sizes exceeds {MAX_EXPRESSION_LENGTH} characters"
        scope.specialize(get_variables(node), description, "Compute it with jnp.")
        return value
    return result


def _normalize_operand(value: Any, site: CallSite) -> Any:
    if is_symbolic(value):
        return value if value.scope.is_open else value.value
    value = value[()] if type(value) is np.ndarray else value
    # For user code a NumPy integer gives a NumPy result, which is strongly typed in JAX.
    return int(value) if isinstance(value, np.integer) and site.is_symbolic_aware else value


def _is_equality_shortcut(site: CallSite) -> bool:
    """Whether the caller would do the same by a longer route if the sizes were unequal."""
    while site.module == "nnreshape.shapes.sizes":  # arithmetic on behalf of its caller
        site = find_call_site(site.frame.f_back)
    is_planning = site.module.startswith(PLANNING_MODULES)
    return is_planning or site.is_jax_function(compat.EQUALITY_SHORTCUTS)


def _is_shape_rule(site: CallSite) -> bool:
    is_listed = site.is_jax_function(compat.SHAPE_RULE_FUNCTIONS)
    return is_listed or site.module.startswith(compat.SHAPE_RULE_MODULES)


def _apply_integer_rule(
    scope: SymbolicScope, function: Callable[..., Any], operands: list[Any]
) -> Any:
    """The result as a polynomial, or None if `function` has no rule for these operands."""
    left, right = operands[0], operands[-1]
    if function in _RING_OPERATORS:
        return function(*operands)
    if function in _IDENTITIES and len(operands) == 1:
        return left
    if function in (max, min):
        return scope.select_extremum(function, left, right)
    if function is abs:
        return scope.select_extremum(max, left, -left)
    if function in (operator.floordiv, operator.mod):
        if type(left) is int and scope.compare(operator.lt, max(left, ~left), right):
            return -(left < 0) if function is operator.floordiv else left + right * (left < 0)
        scope.compare(operator.ne, right, 0)
        quotient = scope.divide(left, right)
        return (
            quotient if function is operator.floordiv else scope.simplify(left - right * quotient)
        )
    if function is operator.pow and type(right) is int and 0 <= right <= MAX_POLYNOMIAL_POWER:
        return math.prod([left] * right)
    return None
