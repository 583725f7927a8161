"""Random primitives. Each valid element gets the value that it would get without padding."""

import math
from typing import Any

import jax

from nnreshape.dynamic_shapes.context import Rule, RuleContext, UnsupportedPrimitiveError
from nnreshape.dynamic_shapes.expressions import is_dynamic
from nnreshape.dynamic_shapes.rules.shape import reshape_padded
from nnreshape.shapes.sizes import Shape


def _require_threefry(key: jax.Array) -> None:
    """With it, each value depends only on the key and on its index in the flat result."""
    if str(jax.random.key_impl(key)) != "threefry2x32" or not jax.threefry_partitionable.value:
        raise UnsupportedPrimitiveError(
            "depends on the padded size, unless its key is JAX's default, partitionable "
            "threefry2x32"
        )


def _merge_dynamic_axes(shape: Shape) -> Shape:
    """A shape with the same elements, in which only the leading axis is dynamic."""
    end = max((axis + 1 for axis, size in enumerate(shape) if is_dynamic(size)), default=0)
    return (math.prod(shape[:end]), *shape[end:])


def _eval_sample(context: RuleContext, key: jax.Array) -> Any:
    _require_threefry(key)
    sizes, shape = context.sizes, _merge_dynamic_axes(context.params["shape"])
    samples = context.bind(key, shape=sizes.get_padded_shape(shape))
    source = context.in_shapes[0] + shape
    return jax.tree.map(lambda y: reshape_padded(sizes, y, source, context.out_shape), samples)


def _eval_fold_in(context: RuleContext, key: jax.Array, data: jax.Array) -> Any:
    _require_threefry(key)
    return context.bind(key, data)


def _eval_rejection_sampler(context: RuleContext, key: jax.Array, rate: jax.Array) -> jax.Array:
    _require_threefry(key)
    sizes, shape = context.sizes, context.out_shape
    merged = context.in_shapes[0] + _merge_dynamic_axes(shape[key.ndim :])
    rate = reshape_padded(sizes, rate, shape, merged)
    # It may never terminate on arbitrary values in the padding.
    rate = sizes.fill_padding(rate, merged, range(len(merged)), 1)
    return reshape_padded(sizes, context.bind(key, rate), merged, shape)


RULES: dict[str, Rule] = {
    "random_bits": _eval_sample,
    "random_fold_in": _eval_fold_in,
    "random_gamma": _eval_rejection_sampler,
    "random_poisson": _eval_rejection_sampler,
    "random_split": _eval_sample,
}
