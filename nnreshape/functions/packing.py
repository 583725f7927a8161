"""`pack` and `unpack`, which join arrays of different ranks along one axis and split them again."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnreshape.backend import sharding
from nnreshape.errors import (
    AxisError,
    MultipleInferredError,
    ReshapeError,
    SizeMismatchError,
    annotate_errors,
    format_value,
)
from nnreshape.plan import Plan
from nnreshape.runtime.dispatch import execute_variadic
from nnreshape.runtime.inputs import ArrayLike, as_input
from nnreshape.runtime.lowering import check_element_count, lower_plan
from nnreshape.shapes.dialects import as_target_sizes
from nnreshape.shapes.inference import require_minimum_size, split_axis
from nnreshape.shapes.patterns import as_pattern_text, parse_star_pattern
from nnreshape.shapes.sizes import Shape, Size, check_scopes, multiply_sizes, replace_axis
from nnreshape.validation.arguments import ShapeLike, accept_keywords, check_limits, check_list


@accept_keywords("tensors", "pattern")
def pack(arrays: Sequence[ArrayLike], pattern: str) -> tuple[jax.Array, list[Shape]]:
    """Flattens the axes that `*` stands for in each array, and joins the arrays along that axis.

    Args:
        arrays: A list or tuple of JAX or NumPy arrays. Their dtypes are promoted as in `jnp`.
        pattern: Names for the axes that all arrays share, and one `*` for any number of others.

    Returns:
        The joined array, and for `unpack` the shape that `*` had in each array.

    Raises:
        InvalidShapeError: The pattern is malformed, or there is no array.
        AxisError: An array has fewer axes than the pattern names.
        SizeMismatchError: The arrays differ on a named axis.

    >>> tokens, shapes = pack([jnp.zeros((2, 8)), jnp.zeros((2, 3, 3, 8))], "b * d")
    >>> tokens.shape, shapes
    ((2, 10, 8), [(), (3, 3)])
    """
    try:
        before, after = parse_star_pattern(as_pattern_text(pattern))
        check_list(arrays, "arrays")
    except ReshapeError as error:
        error.set_request("pack")
        raise
    inputs = list(map(as_input, arrays))
    stars = [x.shape[before : x.ndim - after] for x in inputs]
    return execute_variadic(_pack_arrays, pattern, inputs), stars


@accept_keywords("tensor", "packed_shapes", "pattern")
def unpack(x: ArrayLike, shapes: Sequence[ShapeLike], pattern: str) -> list[jax.Array]:
    """Splits `x` along the `*` axis, and gives that axis a shape of its own in each part.

    Args:
        x: A JAX or NumPy array with one axis for each entry of the pattern.
        shapes: For each part, what `*` stands for, as `pack` returns it. One size may be -1.
        pattern: A name for each axis, and one `*` for the axis to split. The named axes need not
            have the sizes that they had in `pack`.

    Raises:
        InvalidShapeError: The pattern or a shape is malformed.
        MultipleInferredError: More than one size is -1.
        AxisError: `x` has another number of axes than the pattern.
        SizeMismatchError, IndivisibleError: The shapes do not add up to the size of the `*` axis.

    >>> [part.shape for part in unpack(jnp.zeros((2, 10, 8)), [(), (3, -1)], "b * d")]
    [(2, 8), (2, 3, 3, 8)]
    """
    try:
        parse_star_pattern(as_pattern_text(pattern))
        check_list(shapes, "shapes")
        stars = tuple([as_target_sizes(shape, "each shape") for shape in shapes])
    except ReshapeError as error:
        error.set_request("unpack")
        raise
    return execute_variadic(_unpack_array, (pattern, stars), [x], len(stars))


def _pack_arrays(pattern: str, arrays: Sequence[Any]) -> Any:
    before, after = parse_star_pattern(pattern)
    parts: list[jax.Array] = []
    for index, x in enumerate(arrays):
        with annotate_errors(f"pack(arrays, {pattern!r})", x.shape):
            if (end := x.ndim - after) < before:
                raise AxisError(f"array {index} has fewer than the {before + after} named axes.")
            shape = (*x.shape[:before], multiply_sizes(x.shape[before:end]), *x.shape[end:])
            named = replace_axis(shape, before, "*")
            if parts and named != (first := replace_axis(parts[0].shape, before, "*")):
                raise SizeMismatchError(
                    f"the named axes of array {index} are {named}, and those of array 0 {first}. "
                    "Use repeat to give an array the sizes of the others.",
                    actual=named,
                    expected=first,
                )
            parts.append(_reshape_part(x, shape))
    with annotate_errors(f"pack(arrays, {pattern!r})"):
        length = sum(part.shape[before] for part in parts)
        check_element_count(replace_axis(parts[0].shape, before, length))
        if isinstance(parts[0], np.ndarray):
            return np.concatenate(parts, before)
        parts = sharding.unify_shardings(parts)
        with sharding.translate_errors(parts[0]), sharding.catch_sharded_axes(parts[0], [before]):
            return jnp.concatenate(parts, before)


def _unpack_array(key: tuple[str, Sequence[Shape]], arrays: Sequence[Any]) -> list[Any]:
    (pattern, stars), (x,) = key, arrays
    before, after = parse_star_pattern(pattern)
    with annotate_errors(f"unpack(x, {format_value(list(stars))}, {pattern!r})", x.shape):
        if x.ndim != before + 1 + after:
            raise AxisError(f"the pattern describes {before + 1 + after} axes, not {x.ndim}.")
        stars = _infer_part_shapes(stars, x.shape[before])
        lengths = list(map(multiply_sizes, stars))
        if isinstance(x, np.ndarray):
            parts: Sequence[Any] = np.split(x, list(accumulate(lengths[:-1])), before)
        else:
            with sharding.translate_errors(x), sharding.catch_sharded_axes(x, [before]):
                parts = lax.split(sharding.sum_unreduced(x), lengths, before)
        shapes = (check_limits(replace_axis(x.shape, before, *star)) for star in stars)
        return list(map(_reshape_part, parts, shapes))


def _infer_part_shapes(stars: Sequence[Shape], length: Size) -> Sequence[Shape]:
    """The shapes with their -1 inferred. Together they must hold `length` elements."""
    check_scopes(chain([length], *stars))
    open_stars = [star for star in stars if -1 in star]
    taken = sum(multiply_sizes(star) for star in stars if -1 not in star)
    if len(open_stars) > 1:
        raise MultipleInferredError(f"{len(open_stars)} shapes hold a -1, and only one may.")
    if not open_stars:
        split_axis(length, (taken,), "the * axis")
        return stars
    require_minimum_size(
        length, taken, "the * axis", "the shapes without a -1 take", "Check the shapes."
    )
    rest = split_axis(length - taken, open_stars[0], "the rest of the * axis")
    return [rest if -1 in star else star for star in stars]


def _reshape_part(x: Any, shape: Shape) -> Any:
    check_element_count(shape)
    return (
        x.reshape(shape) if isinstance(x, np.ndarray) else lower_plan(Plan(x.shape, (), shape), x)
    )
