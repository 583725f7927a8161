"""Primitives that index into a dynamic axis. They clip, fill or drop at its logical size."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.lax import GatherScatterMode as Mode

from nnreshape.dynamic_shapes.context import (
    Rule,
    RuleContext,
    UnsupportedPrimitiveError,
    resize_axes,
)
from nnreshape.dynamic_shapes.expressions import is_dynamic
from nnreshape.dynamic_shapes.rules.reduction import get_identity
from nnreshape.shapes.sizes import Shape

# For each scatter that combines, the monoid whose identity leaves the operand unchanged.
_MONOIDS = frozendict(add="sum", sub="sum", mul="prod", min="min", max="max")


def _get_scatter_window(numbers: Any, ndim: int, updates_shape: Shape) -> Shape:
    """The extent of one update along each axis of the operand."""
    window_sizes = (updates_shape[axis] for axis in numbers.update_window_dims)
    unit_axes = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    return tuple(1 if axis in unit_axes else next(window_sizes) for axis in range(ndim))


def _widen_index(index: jax.Array) -> jax.Array:
    """In a signed type that can hold an invalid index and any logical size."""
    dtype = jnp.int64 if index.dtype.itemsize == 8 else jnp.int32
    if index.dtype in (jnp.uint32, jnp.uint64):
        index = jnp.minimum(index, jnp.iinfo(dtype).max)
    return index.astype(dtype)


def _get_max_start(context: RuleContext, window: Shape, axis: int) -> Any:
    return context.sizes.get_logical_size(context.in_shapes[0][axis] - window[axis])


def _restrict_indices(
    context: RuleContext, indices: jax.Array, axes: Sequence[int], window: Shape, clip: bool
) -> jax.Array:
    """Clips or invalidates each start index whose window would leave the logical operand."""
    if context.params["mode"] not in (Mode.CLIP, Mode.FILL_OR_DROP, Mode.PROMISE_IN_BOUNDS):
        raise UnsupportedPrimitiveError(f"has the mode {context.params['mode']}")
    indices = _widen_index(indices)
    limits = jnp.array([_get_max_start(context, window, axis) for axis in axes], indices.dtype)
    limits = jnp.broadcast_to(limits, indices.shape)
    if clip:
        return jnp.clip(indices, 0, limits)
    return jnp.where(indices > limits, _make_invalid_indices(context, indices), indices)


def _make_invalid_indices(context: RuleContext, indices: jax.Array) -> jax.Array:
    """A gather fills at these, and a scatter drops, for the whole window.

    They increase from row to row, so they keep `unique_indices` and `indices_are_sorted` true.
    """
    # An operand may be extended by a window, which is at most as long as it.
    first = 2 * max(context.sizes.get_padded_shape(context.in_shapes[0]), default=0)
    if 2 * first + (count := math.prod(indices.shape[:-1])) > jnp.iinfo(indices.dtype).max:
        raise UnsupportedPrimitiveError(f"needs indices that do not fit {indices.dtype}")
    rows = lax.iota(indices.dtype, count).reshape(*indices.shape[:-1], 1)
    return jnp.broadcast_to(first + rows, indices.shape)


def _stays_sorted(context: RuleContext) -> bool:
    """Whether the indices that the rules replace by invalid ones are the last in flat order."""
    _, *rest = shape = context.in_shapes[1]
    is_suffix = shape[-1] == 1 and not any(map(is_dynamic, rest))
    has_batching = context.params["dimension_numbers"].operand_batching_dims
    return bool(context.params["indices_are_sorted"] and is_suffix and not has_batching)


def _extend_operand(
    context: RuleContext, x: jax.Array, window: Shape, indexed_axes: Sequence[int]
) -> jax.Array:
    """Extends `x` until a padded window fits at every start index, or XLA would clamp the index."""
    get_padded_size = context.sizes.get_padded_size
    for axis, (size, operand_size) in enumerate(zip(window, context.in_shapes[0], strict=True)):
        max_start = get_padded_size(operand_size - size) if axis in indexed_axes else 0
        x = resize_axes(x, {axis: max(x.shape[axis], get_padded_size(size) + max_start)})
    return x


def _eval_gather(context: RuleContext, x: jax.Array, indices: jax.Array) -> Any:
    params, shape = context.params, context.in_shapes[0]
    axes, window = params["dimension_numbers"].start_index_map, params["slice_sizes"]
    if any(is_dynamic(shape[axis]) or is_dynamic(window[axis]) for axis in axes):
        clip = params["mode"] != Mode.FILL_OR_DROP
        indices = _restrict_indices(context, indices, axes, window, clip)
    has_padded_indices = any(map(is_dynamic, context.in_shapes[1]))
    return context.bind(
        _extend_operand(context, x, window, axes),
        indices,
        slice_sizes=context.sizes.get_padded_shape(window),
        unique_indices=False,  # it matters only for derivatives, which exist already
        indices_are_sorted=_stays_sorted(context) and not has_padded_indices,
    )


def _eval_scatter(
    context: RuleContext, x: jax.Array, indices: jax.Array, updates: jax.Array
) -> Any:
    sizes, numbers = context.sizes, context.params["dimension_numbers"]
    operand_shape, _, updates_shape = context.in_shapes
    window = _get_scatter_window(numbers, x.ndim, updates_shape)
    axes, clip = numbers.scatter_dims_to_operand_dims, context.params["mode"] == Mode.CLIP
    indices = _restrict_indices(context, indices, axes, window, clip)
    # A window that spans a whole axis writes its padding onto padding. A shorter one would write
    # it onto valid elements.
    partial_axes = [a for a, n in enumerate(window) if is_dynamic(n) and n != operand_shape[a]]
    kind = _MONOIDS.get(context.eqn.primitive.name.partition("-")[2])
    is_single = indices.ndim == 1 and indices.size and not jnp.iscomplexobj(x)
    if partial_axes and is_single and (kind or context.params["update_jaxpr"] is None):
        return _scatter_one_window(context, x, indices, updates, window, kind)
    for axis in partial_axes:  # split into single updates, so that those of padding can be dropped
        indices, numbers = _unroll_window(
            indices, numbers, axis, sizes.get_padded_size(window[axis])
        )
    index_shape = tuple(
        size for axis, size in enumerate(updates_shape) if axis not in numbers.update_window_dims
    )
    batching_axes = numbers.scatter_indices_batching_dims
    masked_axes = [axis for axis in range(len(index_shape)) if axis not in batching_axes]
    if not indices.shape[-1] and any(is_dynamic(index_shape[axis]) for axis in masked_axes):
        raise UnsupportedPrimitiveError("has no index with which to drop the padding")
    return context.bind(
        _extend_operand(context, x, window, ()),
        sizes.fill_padding(
            indices, index_shape, masked_axes, _make_invalid_indices(context, indices)
        ),
        updates,
        dimension_numbers=numbers,
        mode=Mode.FILL_OR_DROP,
        unique_indices=context.params["unique_indices"] and not partial_axes,
        indices_are_sorted=_stays_sorted(context) and not partial_axes,
    )


def _scatter_one_window(
    context: RuleContext,
    x: jax.Array,
    index: jax.Array,
    update: jax.Array,
    window: Shape,
    kind: str | None,
) -> Any:
    """As in `x.at[1:].set(y)`. The padding of `update` gets values that change nothing."""
    sizes, numbers = context.sizes, context.params["dimension_numbers"]
    axes = numbers.scatter_dims_to_operand_dims
    x = _extend_operand(context, x, window, axes)
    if kind:
        neutral: Any = get_identity(kind, x.dtype)
    else:
        starts = [index[axes.index(a)] if a in axes else 0 * index[0] for a in range(x.ndim)]
        neutral = lax.dynamic_slice(x, starts, sizes.get_padded_shape(window)).reshape(update.shape)
    update = sizes.fill_padding(update, context.in_shapes[2], range(update.ndim), neutral)
    return context.bind(x, index, update, mode=Mode.FILL_OR_DROP)


def _unroll_window(indices: jax.Array, numbers: Any, axis: int, size: int) -> tuple[jax.Array, Any]:
    """Turns the window along `axis` of the operand into an axis of `size` indices."""
    unit_axes = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    rank = sum(other not in unit_axes for other in range(axis))
    update_axis, targets = numbers.update_window_dims[rank], numbers.scatter_dims_to_operand_dims
    index_axis = update_axis - rank
    if axis not in targets:
        targets += (axis,)
        indices = resize_axes(indices, {indices.ndim - 1: len(targets)})
    indices = jnp.repeat(jnp.expand_dims(indices, index_axis), size, index_axis)
    offsets = lax.broadcasted_iota(indices.dtype, indices.shape, index_axis)
    column = lax.broadcasted_iota("int32", indices.shape, indices.ndim - 1) == targets.index(axis)
    batching_axes = numbers.scatter_indices_batching_dims
    return jnp.where(column & (indices >= 0), indices + offsets, indices), numbers._replace(
        update_window_dims=tuple(a for a in numbers.update_window_dims if a != update_axis),
        inserted_window_dims=tuple(sorted((*numbers.inserted_window_dims, axis))),
        scatter_dims_to_operand_dims=targets,
        scatter_indices_batching_dims=tuple(a + (a >= index_axis) for a in batching_axes),
    )


def _clip_starts(context: RuleContext, starts: Sequence[Any], window: Shape) -> list[jax.Array]:
    return [
        jnp.clip(_widen_index(jnp.asarray(start)), 0, _get_max_start(context, window, axis))
        for axis, start in enumerate(starts)
    ]


def _eval_dynamic_slice(context: RuleContext, x: jax.Array, *starts: jax.Array) -> Any:
    window = context.out_shape
    return context.bind(
        _extend_operand(context, x, window, range(x.ndim)),
        *_clip_starts(context, starts, window),
        slice_sizes=context.sizes.get_padded_shape(window),
    )


def _eval_dynamic_update_slice(
    context: RuleContext, x: jax.Array, update: jax.Array, *starts: jax.Array
) -> Any:
    shape, window = context.in_shapes[:2]
    x = _extend_operand(context, x, window, range(x.ndim))
    clipped = _clip_starts(context, starts, window)
    partial_axes = [axis for axis in range(x.ndim) if window[axis] != shape[axis]]
    if (is_valid := context.sizes.compute_mask(update.shape, window, partial_axes)) is not None:
        update = lax.select(is_valid, update, lax.dynamic_slice(x, clipped, update.shape))
    return context.bind(x, update, *clipped)


RULES: dict[str, Rule] = {
    **{f"scatter-{kind}": _eval_scatter for kind in ("add", "sub", "mul", "min", "max")},
    "dynamic_slice": _eval_dynamic_slice,
    "dynamic_update_slice": _eval_dynamic_update_slice,
    "gather": _eval_gather,
    "scatter": _eval_scatter,
}
