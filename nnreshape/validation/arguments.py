"""Converts sizes, shapes and axes to hashable values, or raises.

This precedes any cache lookup, because `3.0` and `True` hash like `3` and `1`.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Literal, SupportsIndex, cast

import jax
import jax.numpy as jnp
import numpy as np

from nnreshape.compat import Tracer, is_symbolic_dim
from nnreshape.errors import AxisError, InvalidShapeError, TracedShapeError, format_value
from nnreshape.shapes.sizes import Shape, Size, Unknown, is_concrete, is_provably_less

MAX_AXES = 64
STATIC_AXIS = "_"  # among the names of axes
MAX_PARTS = 2**16
MAX_ELEMENTS = 2**63 - 1

type ShapeLike = SupportsIndex | Sequence[SupportsIndex | None] | np.ndarray[Any, Any] | jax.Array
type Axes = int | tuple[int, ...]
type Order = Literal["C", "F"]


def as_index(value: Any, name: str) -> int:
    """An integer of any magnitude."""
    if type(value) is int:
        return value
    reject_tracer(value, name)
    if isinstance(value, Unknown):
        return int(value)  # raises AmbiguousShapeError
    if not isinstance(value, bool | np.bool_) and not jax.export.is_symbolic_dim(value):
        try:
            return int(operator.index(value))
        except TypeError:
            pass
    raise InvalidShapeError(f"{name} must be an integer, not {format_value(value)}.", value=value)


def as_integer(value: Any, name: str, *, minimum: int = -MAX_ELEMENTS) -> int:
    number = as_index(value, name)
    if abs(number) > MAX_ELEMENTS:
        raise InvalidShapeError(f"{name} is {format_value(number)}, past the limit of 2**63 - 1.")
    if number < minimum:
        raise InvalidShapeError(f"{name} must be at least {minimum}, not {number}.", value=number)
    return number


def as_size(value: Any, name: str, *, minimum: int = -MAX_ELEMENTS) -> Size:
    """An integer, a symbolic size, or an unknown one taken from the shape of a view."""
    if (type(value) is int and minimum <= value <= MAX_ELEMENTS) or isinstance(value, Unknown):
        return value
    if is_symbolic_dim(value):
        if not is_provably_less(max(minimum, 0) - 1, value):
            raise InvalidShapeError(
                f"{name} is {value}, which cannot be shown to be at least {max(minimum, 0)}. "
                "Give the symbolic size a lower bound as a constraint.",
                value=value,
            )
        return value
    return as_integer(value, name, minimum=minimum)


def is_abstract_size(value: Any) -> bool:
    """Whether this is a size with no value yet."""
    return isinstance(value, Unknown) or is_symbolic_dim(value)


def as_items(values: Any, name: str, *, max_length: int = MAX_AXES) -> Sequence[Any]:
    """The entries, still unchecked, of a tuple, a list, a 1-D array or a scalar."""
    listed = isinstance(values, (tuple, list))
    if not listed:
        reject_tracer(values, name)
        if not isinstance(values, np.ndarray | jax.Array) or values.ndim == 0:
            if hasattr(values, "__index__") or is_abstract_size(values):
                return (values,)
            raise InvalidShapeError(
                f"{name} must be an integer, or a tuple, list or 1-D array of integers, "
                f"not {format_value(values)}."
            )
        if values.ndim > 1 or (values.size and not jnp.issubdtype(values.dtype, np.integer)):
            raise InvalidShapeError(
                f"{name} must be a 1-D integer array, not a {values.ndim}-D {values.dtype} one."
            )
    if len(values) > max_length:
        raise InvalidShapeError(f"{name} has {len(values)} entries; the limit is {max_length}.")
    return values if listed else values.tolist()  # type: ignore[no-any-return]


def check_list(values: object, name: str) -> None:
    """For arrays to be packed, and for the shapes to unpack them to."""
    if not isinstance(values, list | tuple) or not 0 < len(values) <= MAX_PARTS:
        raise InvalidShapeError(
            f"{name} must be a list or tuple with 1 to {MAX_PARTS} entries, "
            f"not {format_value(values)}."
        )


def as_integers(values: Any, name: str, *, minimum: int = -MAX_ELEMENTS) -> tuple[int, ...]:
    entry = f"each entry of {name}"
    return tuple(as_integer(value, entry, minimum=minimum) for value in as_items(values, name))


def as_sizes(values: Any, name: str, *, minimum: int) -> Shape:
    entry = f"each entry of {name}"
    return tuple(as_size(value, entry, minimum=minimum) for value in as_items(values, name))


def as_axis_names(value: Any, option: str) -> list[str]:
    names = value.split() if isinstance(value, str) else []
    if not names or not all(name.isidentifier() for name in names):
        raise InvalidShapeError(
            f"a string in {option} names the leading axes, as in 'b _ t', "
            f"not {format_value(value)}."
        )
    return names


def as_shape(values: Any, name: str, *, unknowns: bool = False) -> Shape:
    """The shape of an array, in which None may stand for a size if `unknowns` is set."""
    shape = tuple(
        None if unknowns and size is None else as_size(size, f"each size in {name}", minimum=0)
        for size in as_items(values, name)
    )
    return check_limits(shape)


def multiply_nonzero_sizes(shape: Shape) -> int:
    """The product of the concrete sizes other than zero."""
    return math.prod([size for size in shape if type(size) is int and size > 0])


def check_limits(shape: Shape) -> Shape:
    if len(shape) > MAX_AXES:
        raise InvalidShapeError(f"that makes {len(shape)} axes; the limit is {MAX_AXES}.")
    # XLA multiplies the nonzero sizes of an empty array too, and would overflow.
    if multiply_nonzero_sizes(shape) > MAX_ELEMENTS:
        raise InvalidShapeError(
            f"the sizes {format_value(shape)} multiply to 2**63 or more, the limit."
        )
    return shape


def as_concrete(shape: Shape) -> tuple[int, ...]:
    if not is_concrete(shape):
        raise InvalidShapeError(f"strides need concrete sizes, and {shape} has one that is not.")
    return shape


def as_choice[T](value: T, name: str, choices: tuple[T, ...]) -> T:
    if value is choices[0]:  # the default, on the hot path
        return value
    for choice in choices:
        if value is choice or (isinstance(value, str) and value == choice):
            return choice
    if isinstance(value, np.bool_):
        return as_choice(value.item(), name, choices)
    listed = " or ".join(map(repr, choices))
    raise InvalidShapeError(f"{name} must be {listed}, not {format_value(value)}.", value=value)


def as_flag(value: bool, name: str) -> bool:
    return as_choice(value, name, (False, True))


def as_order(value: Order) -> Order:
    return as_choice(value, "order", ("C", "F"))


def as_permutation(axes: ShapeLike | None, ndim: int) -> tuple[int, ...]:
    """As for `jnp.transpose`, None reverses the axes."""
    if axes is None:
        return tuple(reversed(range(ndim)))
    return resolve_permutation(as_integers(axes, "axes"), ndim)


def resolve_axis(axis: int, ndim: int, of: str = "an input") -> int:
    """`axis` as a nonnegative index. One that is out of range is never clamped."""
    if not -ndim <= axis < ndim:
        fix = f"Use one from {-ndim} to {ndim - 1}." if ndim else "Give it an axis first."
        raise AxisError(f"axis {axis} is out of range for {of} of rank {ndim}. {fix}", axis=axis)
    return axis % ndim


def as_axes(value: ShapeLike) -> Axes:
    """One axis or several different ones, in their shortest form."""
    axes = check_distinct(as_integers(value, "axis"))
    return axes[0] if len(axes) == 1 else axes


def resolve_axes(axes: Axes, ndim: int, of: str = "an input") -> tuple[int, ...]:
    listed = axes if isinstance(axes, tuple) else (axes,)
    return check_distinct(tuple(resolve_axis(axis, ndim, of) for axis in listed))


def resolve_permutation(axes: tuple[int, ...], ndim: int) -> tuple[int, ...]:
    if len(axes) != ndim:
        raise AxisError(
            f"{axes} orders {len(axes)} axes, but there are {ndim}. "
            "Name every axis once, the batch axis too."
        )
    return resolve_axes(axes, ndim)


def check_distinct(axes: tuple[int, ...]) -> tuple[int, ...]:
    for axis in axes:
        if axes.count(axis) > 1:
            raise AxisError(f"axis {axis} is named more than once. Name it once.", axis=axis)
    return axes


def accept_keywords[F: Callable[..., Any]](*names: str) -> Callable[[F], F]:
    """Lets the leading arguments be passed by einops's `names`, unless they are positional."""

    def decorate(function: F) -> F:
        @wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            while len(args) < len(names) and names[len(args)] in kwargs:
                args += (kwargs.pop(names[len(args)]),)
            return function(*args, **kwargs)

        return cast(F, wrapper)

    return decorate


def reject_tracer(value: object, name: str) -> None:
    if isinstance(value, Tracer):
        raise TracedShapeError(
            f"{name} is a traced value, but XLA needs shapes before the program runs. Compute it "
            "from x.shape with Python or NumPy, use -1, or list it in jit's static_argnames.",
            value=value,
        )
