"""`rearrange`, `repeat` and `reduce`, which take a pattern in einops's notation."""

from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np

from nnreshape.backend import sharding
from nnreshape.call_spec import Arguments, CallSpec
from nnreshape.errors import ReshapeError, SizeMismatchError, annotate_errors
from nnreshape.runtime.dispatch import MAX_COMPILED_ARRAYS, execute_call, execute_variadic
from nnreshape.runtime.inputs import ArrayLike
from nnreshape.shapes.patterns import Pattern, PatternKind, Reduction, as_reduction
from nnreshape.shapes.sizes import Size
from nnreshape.validation.arguments import accept_keywords, check_list
from nnreshape.views import View

type Stackable = ArrayLike | Sequence[ArrayLike]


@accept_keywords("tensor", "pattern")
def rearrange(x: Stackable, pattern: str, /, **sizes: SupportsIndex) -> jax.Array:
    """Splits, reorders and merges axes by name, in einops's notation.

    Args:
        x: A JAX or NumPy array, a scalar, an `nnx.Param`, or a list or tuple of them to stack on a
            new first axis.
        pattern: The input's axes, `->`, and the output's. Parentheses group axes into one, `...`
            stands for any number of axes, and `1` or `()` for an axis of size one.
        **sizes: The sizes of named axes. Each group on the left may leave one out.

    Raises:
        InvalidShapeError: The pattern is malformed, or has an axis on one side only.
        MultipleInferredError: A group on the left leaves out more than one size.
        AxisError, IndivisibleError, SizeMismatchError: The input does not fit the pattern.

    >>> rearrange(jnp.zeros((2, 10, 64)), "b t (h d) -> b h t d", h=4).shape
    (2, 4, 10, 16)
    """
    return _execute_pattern(rearrange, "rearrange", x, pattern, sizes)


@accept_keywords("tensor", "pattern")
def repeat(x: Stackable, pattern: str, /, **sizes: SupportsIndex) -> jax.Array:
    """As `rearrange`, and repeats `x` along the axes that are on the right only.

    Args:
        x: A JAX or NumPy array, a scalar, an `nnx.Param`, or a list or tuple of them to stack on a
            new first axis.
        pattern: The input's axes, `->`, and the output's, with parentheses to group axes and `...`
            for any number of them. A new axis has a name, or is written as its size.
        **sizes: The sizes of named axes, and of every new one.

    Raises:
        InvalidShapeError: The pattern is malformed, drops an axis, or lacks the size of a new one.
        MultipleInferredError: A group on the left leaves out more than one size.
        AxisError, IndivisibleError, SizeMismatchError: The input does not fit the pattern.

    >>> repeat(jnp.arange(3), "n -> (n 2)")
    Array([0, 0, 1, 1, 2, 2], dtype=int32)
    """
    return _execute_pattern(repeat, "repeat", x, pattern, sizes)


@accept_keywords("tensor", "pattern", "reduction")
def reduce(
    x: Stackable, pattern: str, reduction: Reduction, /, **sizes: SupportsIndex
) -> jax.Array:
    """As `rearrange`, and reduces the axes that are on the left only.

    Args:
        x: A JAX or NumPy array, a scalar, an `nnx.Param`, or a list or tuple of them to stack on a
            new first axis.
        pattern: The input's axes, `->`, and the output's, with parentheses to group axes and `...`
            for any number of them. An axis to reduce has a name, or is written as its size.
        reduction: `"sum"`, `"mean"`, `"max"`, `"min"`, `"prod"`, `"any"` or `"all"`, with the
            dtypes of `jnp`; or a function of an array and the tuple of axes to reduce.
        **sizes: The sizes of named axes. Each group on the left may leave one out.

    Raises:
        InvalidShapeError: The pattern is malformed or adds an axis, or the reduction is unknown.
        MultipleInferredError: A group on the left leaves out more than one size.
        AxisError, IndivisibleError, SizeMismatchError: The input does not fit the pattern.

    >>> reduce(jnp.arange(6), "(n 2) -> n", "sum")
    Array([1, 5, 9], dtype=int32)
    """
    return _execute_pattern(reduce, "reduce", x, pattern, sizes, reduction)


def validate_pattern_arguments(
    kind: PatternKind, pattern: str, sizes: dict[str, Size], *reduction: Reduction
) -> Arguments:
    text, given = Pattern.validate(kind, pattern, sizes)
    common: Arguments = frozendict(pattern=text, sizes=given)
    return common | {"reduction": as_reduction(*reduction)} if reduction else common


def apply_pattern(
    x: View, pattern: str, sizes: tuple[tuple[str, Size], ...], reduction: Reduction = "sum"
) -> View:
    return x._apply_pattern(Pattern(pattern, sizes), reduction)


def _execute_pattern(
    caller: Callable[..., jax.Array],
    kind: PatternKind,
    x: Any,
    pattern: str,
    sizes: dict[str, Size],
    *reduction: Reduction,
) -> jax.Array:
    try:
        arguments = validate_pattern_arguments(kind, pattern, sizes, *reduction)
        if is_list := isinstance(x, (list, tuple)):
            check_list(x, "a list of arrays")
    except ReshapeError as error:
        error.set_request(kind)
        raise
    call = CallSpec(caller, apply_pattern, arguments)
    if not is_list:
        return execute_call(call, x)
    if len(x) > MAX_COMPILED_ARRAYS or any(map(callable, reduction)):
        return execute_call(call, execute_variadic(_stack_arrays, call, x))
    return execute_variadic(_stack_and_execute, call, x)


def _stack_and_execute(call: CallSpec, arrays: Sequence[jax.Array]) -> jax.Array:
    return execute_call(call, _stack_arrays(call, arrays))


def _stack_arrays(call: CallSpec, arrays: Sequence[Any]) -> Any:
    with annotate_errors(call):
        for index, x in enumerate(arrays):
            if x.shape != arrays[0].shape:
                raise SizeMismatchError(
                    f"array {index} has the shape {x.shape}, and array 0 {arrays[0].shape}. "
                    "Stack arrays of one shape, or join them with pack.",
                    actual=x.shape,
                    expected=arrays[0].shape,
                )
        if isinstance(arrays[0], np.ndarray):
            return np.stack(arrays)
        return jnp.stack(sharding.unify_shardings(arrays))
