"""`einsum` and `parse_shape`, which name axes as einops does and move no data of their own."""

import string
from typing import Any

import jax
import jax.numpy as jnp

from nnreshape.errors import AxisError, InvalidShapeError, SizeMismatchError, annotate_errors
from nnreshape.runtime.inputs import ArrayLike, as_input, copy_if_mutable
from nnreshape.shapes.patterns import as_pattern_text, check_axis_names, make_pattern_error
from nnreshape.shapes.sizes import Shape, Size, have_equal_count


def einsum(*arrays_and_pattern: ArrayLike | str) -> jax.Array:
    """`jnp.einsum` with whole words for axes, and the pattern last.

    Args:
        *arrays_and_pattern: The arrays, and then a pattern with the axes of each array between
            commas, `->`, and the axes of the result. `...` stands for any number of axes.

    Raises:
        InvalidShapeError: The pattern is malformed, or describes another number of arrays.
        AxisError: An array has another number of axes than the pattern gives it.
        SizeMismatchError: Two axes with one name differ in size, and neither has size 1.

    >>> einsum(jnp.ones((2, 5, 8)), jnp.ones((8, 3)), "batch time d, d out -> batch out").shape
    (2, 3)
    """
    with annotate_errors("einsum"):
        *operands, pattern = arrays_and_pattern or [None]
        text = as_pattern_text(pattern)
        if text.count("->") != 1:
            raise make_pattern_error(text, "it needs exactly one '->', as in 'i j, j k -> i k'")
        left, right = text.replace("…", "...").split("->")
        inputs, output = [part.split() for part in left.split(",")], right.split()
        names = list(dict.fromkeys(name for axes in inputs for name in axes if name != "..."))
        check_axis_names([name.strip("_") and name for name in names], text, "")
        check_axis_names(output, text, "...", *names)
        if missing := [name for name in output if not any(name in axes for axes in inputs)]:
            raise make_pattern_error(text, f"{missing[0]!r} is on the right only")
        if len(inputs) != len(operands) or len(names) > len(string.ascii_letters):
            raise InvalidShapeError(
                f"the pattern describes {len(inputs)} arrays with {len(names)} axis names. It must "
                f"describe the {len(operands)} given, with at most 52 names.",
                pattern=text,
            )
        arrays = [copy_if_mutable(as_input(x)) for x in operands]
        sizes: dict[str, Size] = {}
        for axes, x in zip(inputs, arrays, strict=True):
            for name, size in _match_axes(axes, x.shape, text):
                if size != 1 and not have_equal_count((sizes.setdefault(name, size),), (size,)):
                    message = f"the axis {name!r} has the sizes {sizes[name]} and {size}."
                    raise SizeMismatchError(message, actual=size, expected=sizes[name])
    letters = dict(zip(names, string.ascii_letters, strict=False)) | {"...": "..."}
    *subscripts, result = ("".join(letters[name] for name in axes) for axes in (*inputs, output))
    return jnp.einsum(f"{','.join(subscripts)}->{result}", *arrays)


def parse_shape(x: Any, pattern: str) -> dict[str, Any]:
    """The size of each named axis of `x`.

    Args:
        x: An array, or anything else that has a `shape`.
        pattern: An entry for each axis: a name, `_` to skip it, or the size that it must have.
            One `...` skips any number of axes.

    Raises:
        InvalidShapeError: The pattern is malformed.
        AxisError: `x` has another number of axes than the pattern.
        SizeMismatchError: An axis differs from its number in the pattern.

    >>> parse_shape(jnp.zeros((2, 3, 5, 7)), "batch _ h w")
    {'batch': 2, 'h': 5, 'w': 7}
    """
    shape = x.shape if hasattr(x, "shape") else as_input(x).shape
    with annotate_errors("parse_shape", shape):
        text = as_pattern_text(pattern)
        axes = text.replace("…", "...").replace("()", " 1 ").split()
        names = [name for name in axes if name != "_" and not name.isdecimal()]
        check_axis_names(names, text, "...")
        pairs = _match_axes(axes, shape, text)
        for name, size in pairs:
            if name.isdecimal() and size != int(name):
                message = f"an axis has size {size}, where the pattern has {name}."
                raise SizeMismatchError(message, actual=size, expected=int(name))
    return {name: size for name, size in pairs if name in names}


def _match_axes(names: list[str], shape: Shape, pattern: str) -> list[tuple[str, Size]]:
    """Each name other than `...`, with the size of its axis."""
    if names.count("...") > 1:
        raise make_pattern_error(pattern, "an array can have only one '...'")
    count = len(names) - names.count("...")
    if count > len(shape) or (count < len(shape) and "..." not in names):
        raise AxisError(f"{' '.join(names)!r} describes {count} axes, but the shape is {shape}.")
    start = names.index("...") if "..." in names else count
    sizes = (*shape[:start], *shape[len(shape) - count + start :])
    return list(zip((name for name in names if name != "..."), sizes, strict=True))
