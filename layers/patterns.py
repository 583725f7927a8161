"""Layers that take a pattern in einops's notation."""

from typing import SupportsIndex

from flax import nnx

from nnreshape.errors import InvalidShapeError
from nnreshape.functions import patterns
from nnreshape.shapes.patterns import Reduction
from nnreshape.shapes.sizes import Size
from nnreshape.validation.arguments import accept_keywords

from .base import Layer


class Rearrange(Layer):
    """Splits, reorders and merges axes by name, as `nnreshape.rearrange` does.

    Args:
        pattern: The input's axes, `->`, and the output's. Parentheses group axes into one, `...`
            stands for any number of axes, and `1` or `()` for an axis of size one.
        **sizes: The sizes of named axes. Each group on the left may leave one out.

    Raises:
        InvalidShapeError: The pattern is malformed, or has an axis on one side only.
        MultipleInferredError: A group on the left leaves out more than one size.
        AxisError, IndivisibleError, SizeMismatchError: At the call, the input does not fit.

    >>> Rearrange("b t (h d) -> b h t d", h=4).output_shape((None, 10, 64))
    (None, 4, 10, 16)
    """

    pattern: str
    sizes: tuple[tuple[str, Size], ...]
    _view_fn = staticmethod(patterns.apply_pattern)

    @accept_keywords("self", "pattern")
    def __init__(self, pattern: str, /, **sizes: SupportsIndex) -> None:
        with self._annotate_errors():
            self._set_arguments(**patterns.validate_pattern_arguments("rearrange", pattern, sizes))


class Repeat(Layer):
    """As `Rearrange`, and repeats the input along new axes, as `nnreshape.repeat` does.

    Args:
        pattern: The input's axes, `->`, and the output's, with parentheses to group axes and `...`
            for any number of them. An axis on the right only is new, and may be a number.
        **sizes: The sizes of named axes, and of every new one.

    Raises:
        InvalidShapeError: The pattern is malformed, drops an axis, or lacks the size of a new one.
        MultipleInferredError: A group on the left leaves out more than one size.
        AxisError, IndivisibleError, SizeMismatchError: At the call, the input does not fit.

    >>> Repeat("b t h d -> b t (h 4) d").output_shape((None, 10, 2, 16))
    (None, 10, 8, 16)
    """

    pattern: str
    sizes: tuple[tuple[str, Size], ...]
    _view_fn = staticmethod(patterns.apply_pattern)

    @accept_keywords("self", "pattern")
    def __init__(self, pattern: str, /, **sizes: SupportsIndex) -> None:
        with self._annotate_errors():
            self._set_arguments(**patterns.validate_pattern_arguments("repeat", pattern, sizes))


class Reduce(Layer):
    """As `Rearrange`, and reduces the axes that are left out, as `nnreshape.reduce` does.

    Args:
        pattern: The input's axes, `->`, and the output's, with parentheses to group axes and `...`
            for any number of them. An axis on the left only is reduced, and may be a number.
        reduction: `"sum"`, `"mean"`, `"max"`, `"min"`, `"prod"`, `"any"`, `"all"`, or a function
            of an array and the tuple of axes to reduce.
        **sizes: The sizes of named axes. Each group on the left may leave one out.

    Raises:
        InvalidShapeError: The pattern is malformed or adds an axis, or the reduction is unknown.
        MultipleInferredError: A group on the left leaves out more than one size.
        AxisError, IndivisibleError, SizeMismatchError: At the call, the input does not fit.

    >>> Reduce("b (h 2) (w 2) c -> b h w c", "max").output_shape((None, 8, 8, 3))
    (None, 4, 4, 3)
    """

    pattern: str
    reduction: Reduction
    sizes: tuple[tuple[str, Size], ...]
    _view_fn = staticmethod(patterns.apply_pattern)

    @accept_keywords("self", "pattern", "reduction")
    def __init__(self, pattern: str, reduction: Reduction, /, **sizes: SupportsIndex) -> None:
        with self._annotate_errors():
            if nnx.is_data(reduction):
                raise InvalidShapeError(
                    "a shape layer has no state, so its reduction cannot be a module. "
                    "Call nnreshape.reduce in a module of your own."
                )
            self._set_arguments(
                **patterns.validate_pattern_arguments("reduce", pattern, sizes, reduction)
            )
