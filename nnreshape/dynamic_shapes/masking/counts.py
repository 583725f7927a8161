"""The values of expressions of traced counts. `batch_jit` evaluates them on the host instead."""

import itertools
import math
from contextlib import suppress
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnreshape.dynamic_shapes.bounds import Ranges
from nnreshape.dynamic_shapes.context import Sizes, UnsupportedPrimitiveError, is_device_evaluable
from nnreshape.dynamic_shapes.expressions import (
    Atom,
    evaluate,
    get_variables,
    is_dynamic,
    iterate_atoms,
)
from nnreshape.dynamic_shapes.guards import SymbolicScope

MAX_TABLE_SIZE = 2**21


class CountSizes(Sizes):
    """With `is_active`, a traced boolean, no element is valid where that is false."""

    def __init__(
        self, scope: SymbolicScope, ranges: Ranges, counts: dict[str, jax.Array], is_active: Any
    ) -> None:
        super().__init__(scope, ranges, {})
        self.counts, self.is_active = counts, is_active

    def replace(self, counts: dict[str, jax.Array], is_active: Any) -> CountSizes:
        return CountSizes(self.scope, dict(self.ranges), counts, is_active)

    def compute_valid_indices(self, size: Any, length: int) -> jax.Array:
        is_valid = super().compute_valid_indices(size, length)
        return is_valid if self.is_active is None else is_valid & self.is_active

    def get_value(self, expression: Any, dtype: Any) -> jax.Array:
        if type(expression) is Atom and expression.function is None:
            return self.counts[expression.text]
        atoms = iterate_atoms(expression)
        if is_dynamic(expression) and all(
            x.function is None or is_device_evaluable(x) for x in atoms
        ):
            return jnp.asarray(self.get_logical_size(expression), dtype)
        ranges = tuple((name, self.ranges[name]) for name in sorted(get_variables(expression)))
        table = jnp.asarray(_tabulate(expression, ranges, dtype))
        return table[*(self.counts[name] - low for name, (low, _) in ranges)]


@lru_cache(maxsize=16)
def _tabulate(expression: Any, ranges: tuple[tuple[str, Any], ...], dtype: Any) -> Any:
    """A device has no equivalent of Python's doubles and long integers, so this lists values."""
    axes = {name: range(low, high + 1) for name, (low, high) in ranges}
    if math.prod(map(len, axes.values())) > MAX_TABLE_SIZE:
        raise UnsupportedPrimitiveError(f"computes {expression} in Python for too many counts")
    table = np.zeros([len(sizes) for sizes in axes.values()], dtype)
    with np.errstate(all="ignore"):
        for index, sizes in enumerate(itertools.product(*axes.values())):
            with suppress(ArithmeticError, TypeError, ValueError):  # the guards exclude these sizes
                table.flat[index] = evaluate(expression, dict(zip(axes, sizes, strict=True)))
    return table
