"""Masks a reduction over broadcast operands, such as all pairs of rows, without storing them.

On a CPU, XLA fuses arithmetic into a reduction, but not a select. Arithmetic alone cannot remove a
NaN. So the small operands repeat index 0 in their padding, and the large array is computed again
from them. Its padding then repeats valid elements, which a minimum and a maximum can replace: a
NaN survives only where the result of the reduction is NaN anyway.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from nnreshape.dynamic_shapes.context import Sizes
from nnreshape.dynamic_shapes.expressions import is_dynamic
from nnreshape.shapes.sizes import Shape

MIN_EXPANSION = 8  # of the result over each operand
MAX_OP_COUNT = 32


class Recipe(NamedTuple):
    result: Any  # keeps its `id` in use
    function: Callable[..., Any]  # elementwise
    operands: Sequence[Any]
    op_count: int


class Expansions:
    """Remembers how each array that is much larger than its sources was computed."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._recipes: dict[int, Recipe] = {}

    def record_op(self, result: Any, function: Callable[..., Any], operands: Sequence[Any]) -> None:
        recipes = [self._recipes.get(id(x)) for x in operands]
        op_count = 1 + sum(recipe.op_count for recipe in recipes if recipe)
        sources = (x for x, recipe in zip(operands, recipes, strict=True) if not recipe)
        is_expansion = all(MIN_EXPANSION * jnp.size(x) <= jnp.size(result) for x in sources)
        if is_expansion and op_count <= MAX_OP_COUNT:
            self._recipes[id(result)] = Recipe(result, function, operands, op_count)

    def record_masked(self, masked: Any, original: Any) -> None:
        if recipe := self._recipes.get(id(original)):
            self._recipes[id(masked)] = recipe._replace(result=masked)

    def fill_padding(self, x: jax.Array, shape: Shape, axes: Sequence[int], value: Any) -> Any:
        """For a reduction over `axes` with the identity `value`. None if `x` is no expansion."""
        axes = [axis for axis in axes if is_dynamic(shape[axis])]
        has_first_index = all(self._sizes.get_bounds(shape[axis])[0] > 0 for axis in axes)
        if id(x) not in self._recipes or not axes or not has_first_index or x.dtype.kind != "f":
            return None
        x = self._recompute(x, shape, axes)
        for axis in axes:
            mask_shape = [size if i == axis else 1 for i, size in enumerate(x.shape)]
            is_valid = self._sizes.compute_mask(mask_shape, shape, [axis])
            low, high = (jnp.where(is_valid, s * math.inf, value).astype(x.dtype) for s in (-1, 1))
            x = lax.max(lax.min(x, high), low)
        return x

    def _recompute(self, x: Any, shape: Shape, axes: Sequence[int]) -> Any:
        if recipe := self._recipes.get(id(x)):
            return recipe.function(*(self._recompute(y, shape, axes) for y in recipe.operands))
        for axis in axes:
            if jnp.ndim(x) and x.shape[axis] > 1:
                x = self._sizes.fill_padding(x, shape, [axis], lax.index_in_dim(x, 0, axis))
        return x
