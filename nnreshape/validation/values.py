"""Converts the other arguments of layers to immutable values, and fill values to a dtype."""

import cmath
import enum
import functools
import math
import types
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from numpy.typing import NDArray

from nnreshape.compat import is_symbolic_dim, set_weak_type
from nnreshape.errors import InvalidShapeError, format_value
from nnreshape.validation.arguments import as_items, reject_tracer

MAX_VALUES = 4096
MAX_DEPTH = 8
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, functools.partial)
_SCALARS = (types.NoneType, types.EllipsisType, bool, int, float, complex, str, enum.Enum)
_IMMUTABLE = (*_FUNCTIONS, *_SCALARS, NamedSharding, PartitionSpec)


class ExactValue:
    """Holds a value, and equals another only if no function could distinguish their values.

    In Python `1 == 1.0 == True` and `0.0 == -0.0`, while NaN does not even equal itself.
    """

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key = _make_key(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ExactValue) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return repr(self.value)


class IdenticalValue(ExactValue):
    """For an object whose own `==` may ignore a difference, as a dataclass does for 1 and 1.0."""

    def __init__(self, value: Any) -> None:
        is_method = isinstance(value, types.MethodType)  # a new object at each attribute access
        self.value = value
        self._key = (id(value.__self__), value.__func__) if is_method else (id(value),)


def _make_key(value: Any) -> tuple[Any, ...]:
    if isinstance(value, tuple):
        return type(value), *map(_make_key, value)
    return type(value), repr(value) if isinstance(value, float | complex) else value


def as_immutable(value: Any, name: str) -> Any:
    """`value` with lists as tuples and NumPy scalars as Python's, so that it cannot change."""
    budget = iter(range(MAX_VALUES))

    def convert(item: Any, depth: int) -> Any:
        reject_tracer(item, name)
        if next(budget, None) is None or depth > MAX_DEPTH:
            raise InvalidShapeError(
                f"{name} may hold {MAX_VALUES} values, nested {MAX_DEPTH} deep; that is the limit."
            )
        if isinstance(item, np.number | np.bool_):
            item = item.item()
        if isinstance(item, tuple | list):
            items = [
                convert(part, depth + 1) for part in as_items(item, name, max_length=MAX_VALUES)
            ]
            return item._make(items) if hasattr(item, "_make") else tuple(items)  # a named tuple
        if not isinstance(item, _IMMUTABLE) and not is_symbolic_dim(item):
            raise InvalidShapeError(
                f"{name} must be a number, a string, None, a function, or a tuple of these, not "
                f"{format_value(item)}. A shape layer has no state: keep arrays in a "
                "module beside it.",
                value=item,
            )
        if isinstance(item, int) and item.bit_length() > 64:
            raise InvalidShapeError(f"{name} is {format_value(item)}, past the limit of 64 bits.")
        # Tuples compare their items by identity first, so there this one NaN equals itself.
        return math.nan if isinstance(item, float) and math.isnan(item) else item

    return convert(value, 0)


def as_function(value: Any, name: str) -> Any:
    """Not an arbitrary callable: a mutable object would leave its cached results stale."""
    if not isinstance(value, _FUNCTIONS):
        raise InvalidShapeError(
            f"{name} must be a plain function, not {format_value(value)}. "
            "Pass what it needs as arguments.",
            value=value,
        )
    return value


def as_number(value: Any, name: str) -> Any:
    """A Python number, from one of those or from a scalar of NumPy or JAX."""
    reject_tracer(value, name)
    if isinstance(value, np.generic | np.ndarray | jax.Array) and value.shape == ():
        with suppress(NotImplementedError, TypeError):  # a PRNG key has no item
            value = value.item()
    if not isinstance(value, int | float | complex):
        raise InvalidShapeError(f"{name} must be a number, not {format_value(value)}.", value=value)
    return as_immutable(value, name)


def can_represent(dtype: Any, number: complex) -> bool:
    """Whether an array of `dtype` can store `number`, exactly or else rounded as floats are."""
    if number.imag and not jnp.issubdtype(dtype, jnp.complexfloating):
        return False
    if jnp.issubdtype(dtype, jnp.inexact):
        info = jnp.finfo(dtype)
        if isinstance(number, int) or cmath.isfinite(number):  # it must not round to infinity
            half_spacing = math.ldexp(float(info.eps), info.maxexp - 2)
            return max(abs(number.real), abs(number.imag)) - float(info.max) < half_spacing
        # Some narrow floats have no infinity, or no NaN.
        stored = complex(np.array(number if number.imag else number.real).astype(dtype).item())
        return stored == number or (cmath.isnan(stored) and cmath.isnan(number))
    if dtype == np.bool_:
        return number in (0, 1)
    if not jnp.issubdtype(dtype, jnp.integer):
        return False
    limits = jnp.iinfo(dtype)
    return bool(limits.min <= number.real <= limits.max and number.real % 1 == 0)


def convert_fill_value(value: complex, dtype: Any) -> NDArray[Any]:
    if not can_represent(dtype, value):
        raise InvalidShapeError(
            f"the padding needs the value {value}, which {dtype} cannot hold. "
            "Change the value, or convert the input.",
            value=value,
        )
    return np.array(value if value.imag else value.real).astype(dtype)


def make_fill_value(value: complex, x: jax.Array) -> Any:
    """A scalar that does not change the dtype or the weak type of `x`."""
    scalar = convert_fill_value(value, x.dtype)
    return set_weak_type(jnp.asarray(scalar), True) if jax.typeof(x).weak_type else scalar
