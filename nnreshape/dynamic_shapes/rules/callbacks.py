"""`jax.debug.print` and `jax.debug.callback`. The host drops the padding before it calls back."""

from itertools import chain
from typing import Any

import jax
import numpy as np

from nnreshape import compat
from nnreshape.dynamic_shapes.context import (
    Rule,
    RuleContext,
    UnsupportedPrimitiveError,
    require_static,
)
from nnreshape.dynamic_shapes.references import find_symbolic_values


def _eval_debug_callback(context: RuleContext, *args: jax.Array) -> list[Any]:
    sizes, params = context.sizes, context.eqn.params
    if find_symbolic_values(params) or params["partitioned"]:
        raise UnsupportedPrimitiveError("is partitioned, or has a dynamic size in its closure")
    if any(jax.numpy.issubdtype(x.dtype, jax.dtypes.extended) for x in args):
        require_static(chain(*context.in_shapes), "prints keys beside")
    callback, is_ordered = compat.get_debug_callback(context.eqn)

    def call_with_valid_elements(is_active: Any, shapes: Any, arrays: Any) -> None:
        if is_active is None or is_active:
            callback(*map(_unpad_argument, arrays, shapes))

    shapes = [list(map(sizes.get_logical_size, shape)) for shape in context.in_shapes]
    jax.debug.callback(call_with_valid_elements, sizes.is_active, shapes, args, ordered=is_ordered)
    return []


def _unpad_argument(x: jax.Array, shape: list[Any]) -> jax.Array:
    if (sizes := tuple(map(int, shape))) == x.shape:
        return x
    result: jax.Array = jax.device_put(np.asarray(x)[*map(slice, sizes)], x.sharding)
    return result


RULES: dict[str, Rule] = dict.fromkeys(("debug_callback", "debug_print"), _eval_debug_callback)
