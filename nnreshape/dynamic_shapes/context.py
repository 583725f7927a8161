"""What a rule works with: one equation, the logical sizes and the padded sizes.

The invariant of every padded array: along each dynamic axis the valid elements come first, and the
padding may hold any value, NaN too.
"""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnreshape import compat
from nnreshape.compat import JaxprEqn
from nnreshape.dynamic_shapes.bounds import Interval, compute_bounds
from nnreshape.dynamic_shapes.expressions import Atom, Expression, get_variables, is_dynamic
from nnreshape.dynamic_shapes.guards import MAX_SIZE, SymbolicScope
from nnreshape.dynamic_shapes.references import find_symbolic_values
from nnreshape.dynamic_shapes.symbolic_dim import SymbolicScalar, canonicalize
from nnreshape.shapes.sizes import Shape, Size, replace_axis

type Rule = Callable[..., Any]  # (context, *padded inputs) -> a padded output, or a list of them

_DEVICE_FUNCTIONS: dict[Any, Callable[..., jax.Array]] = {
    operator.floordiv: jnp.floor_divide,
    max: jnp.maximum,
    min: jnp.minimum,
}


class UnsupportedPrimitiveError(Exception):
    """No rule makes an equation correct on padded data. The message follows the primitive name."""

    def __init__(self, message: str, sizes: Iterable[Size] = ()) -> None:
        """`sizes` are those that must be static. By default all sizes in the equation must be."""
        super().__init__(message)
        self.variables = get_variables(*sizes)
        self.eqns: list[JaxprEqn] = []  # the equation, then those that enclose it


def is_device_evaluable(atom: Atom) -> bool:
    """The other atoms need Python's arbitrary precision or doubles, so the host evaluates them."""
    has_integer_arguments = all(type(x) in (int, Expression) for x in atom.arguments)
    return atom.function in _DEVICE_FUNCTIONS and has_integer_arguments


class Sizes:
    """The sizes in one executable. Each variable is in its interval of `ranges`.

    `host_values` has a traced scalar for each expression that the host evaluates.
    """

    is_active: Any = None  # see `masking.counts`

    def __init__(
        self,
        scope: SymbolicScope,
        ranges: Mapping[str, Interval],
        host_values: Mapping[tuple[Any, Any], jax.Array],
    ) -> None:
        self.scope, self.ranges, self._host_values = scope, ranges, host_values
        self._bounds: dict[Any, Interval] = {}
        self._staged: dict[Any, jax.Array] = {}

    def canonicalize(self, value: Any) -> Any:
        return canonicalize(self.scope, value)

    def get_bounds(self, size: Size) -> Interval:
        if size not in self._bounds:
            low, high = compute_bounds(size, self.ranges)
            if max(-low, high) > MAX_SIZE:
                raise UnsupportedPrimitiveError(f"needs {size}, which may not fit int32", [size])
            self._bounds[size] = low, high
        return self._bounds[size]

    def get_padded_size(self, size: Size) -> int:
        """For a dynamic size it is at least 1, so that the axis can be indexed."""
        return max(1, int(self.get_bounds(size)[1])) if is_dynamic(size) else int(size)

    def get_padded_shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple(map(self.get_padded_size, shape))

    def get_logical_size(self, size: Size) -> Any:
        """An int32 scalar for a dynamic size."""
        if not is_dynamic(size):
            return size
        return self._stage_once(size, lambda: self._evaluate_expression(size))

    def compute_mask(self, padded_shape: Sequence[int], shape: Shape, axes: Iterable[int]) -> Any:
        """True at the valid elements along `axes`, or None if none of them is dynamic."""

        def compute_axis_mask(axis: int) -> jax.Array:
            key = shape[axis], padded_shape[axis]
            is_valid = self._stage_once(key, lambda: self.compute_valid_indices(*key))
            return lax.broadcast_in_dim(is_valid, padded_shape, [axis])

        masks = [compute_axis_mask(axis) for axis in axes if is_dynamic(shape[axis])]
        return reduce(lax.bitwise_and, masks) if masks else None

    def compute_valid_indices(self, size: Size, length: int) -> jax.Array:
        return lax.lt(lax.iota("int32", length), self.get_logical_size(size))

    def get_value(self, expression: Any, dtype: Any) -> jax.Array:
        """A traced scalar for a variable, or for an expression with Python's semantics."""
        return self._host_values[expression, dtype]

    def fill_padding(self, x: jax.Array, shape: Shape, axes: Iterable[int], value: Any) -> Any:
        """`x` with `value` in the padding of `axes`. Multiplying by 0 would keep a NaN."""
        mask = self.compute_mask(np.shape(x), shape, axes)
        if mask is None:
            return x
        return lax.select(mask, x, jnp.broadcast_to(jnp.asarray(value, x.dtype), x.shape))

    def _stage_once(self, key: Any, compute: Callable[[], jax.Array]) -> jax.Array:
        key = compat.get_current_trace(), key  # a tracer must not leave a loop body or a branch
        if key not in self._staged:
            self._staged[key] = compute()
        return self._staged[key]

    def _evaluate_expression(self, size: Expression) -> jax.Array:
        self.get_bounds(size)  # if the result fits int32, partial sums may wrap around
        terms = []
        for monomial, coefficient in size.terms.items():
            factors: list[Any] = list(map(self._evaluate_atom, monomial))
            if coefficient != 1 or not factors:
                factors.append(np.int32(coefficient))
            terms.append(reduce(lax.mul, factors))
        total: jax.Array = reduce(lax.add, terms)
        return total

    def _evaluate_atom(self, atom: Atom) -> jax.Array:
        if not is_device_evaluable(atom):
            return self.get_value(atom, np.dtype("int32"))
        function = _DEVICE_FUNCTIONS[atom.function]
        return self._stage_once(atom, lambda: function(*map(self.get_logical_size, atom.arguments)))


@dataclass(frozen=True)
class RuleContext:
    sizes: Sizes
    eqn: JaxprEqn
    params: dict[str, Any]  # canonicalized, as the shapes are
    in_shapes: list[Shape]
    out_shapes: list[Shape]
    eval_jaxpr: Callable[..., list[Any]]
    fill_expansion: Callable[..., Any]  # see `expansions`

    @property
    def out_shape(self) -> Shape:
        return self.out_shapes[0]

    def bind(self, *args: Any, **overrides: Any) -> Any:
        """The equation on padded `args`. A rule must override each parameter that is symbolic."""
        params = self.params | overrides
        for name, value in params.items():
            if find_symbolic_values(value, (SymbolicScalar, Expression)):
                raise UnsupportedPrimitiveError(f"has a dynamic size in its parameter {name}")
        return compat.bind_eqn(self.eqn, args, params)


def get_zero(dtype: Any) -> Any:
    """No bit set. `float8_e8m0fnu` has no 0: that would become NaN, and this is its least value."""
    return np.zeros((), dtype)


def take_clipped(x: jax.Array, axis: int, indices: Any) -> jax.Array:
    """Indices out of range belong to the padding of the result, where any element will do."""
    if not x.shape[axis]:
        x = resize_axes(x, {axis: 1})
    return jnp.take(x, indices, axis, mode="clip")


def resize_axes(x: jax.Array, sizes: Mapping[int, int]) -> jax.Array:
    """`x` with each axis in `sizes` truncated or extended with zeros at its end."""
    for axis, size in sizes.items():
        if size < x.shape[axis]:
            x = lax.slice_in_dim(x, 0, size, axis=axis)
        elif size > x.shape[axis]:
            padding_shape = replace_axis(x.shape, axis, size - x.shape[axis])
            x = lax.concatenate([x, jnp.zeros_like(x, shape=padding_shape)], axis)
    return x


def require_static(sizes: Iterable[Size], action: str) -> None:
    if dynamic_sizes := list(filter(is_dynamic, sizes)):
        raise UnsupportedPrimitiveError(f"{action} a dynamic axis", dynamic_sizes)
