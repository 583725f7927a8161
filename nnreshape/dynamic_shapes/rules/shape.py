"""Primitives that move elements along a dynamic axis. Each puts the valid elements first again."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from operator import mul
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from nnreshape.backend.primitive import apply_linear_op
from nnreshape.compat import JaxprEqn
from nnreshape.dynamic_shapes.context import (
    Rule,
    RuleContext,
    Sizes,
    UnsupportedPrimitiveError,
    get_zero,
    resize_axes,
    take_clipped,
)
from nnreshape.dynamic_shapes.expressions import is_dynamic
from nnreshape.dynamic_shapes.guards import MAX_SIZE
from nnreshape.ops.transpose import Transpose
from nnreshape.shapes.sizes import Shape, Size

MAX_UNROLLED_TILES = 8  # copies, which are several times faster than a gather of single elements


def preserves_rows(eqn: JaxprEqn, sizes: Sizes) -> bool:
    """Whether `eqn` moves elements only within their rows, so that zero padding stays zero."""
    factors: Shape = ()
    match eqn.primitive.name, eqn.params:
        case ("reshape", {"dimensions": None}) | ("transpose", {"permutation": (0, *_)}):
            pass
        case "nnreshape_linear_op", {"op": Transpose(axes=(0, *_)) as op}:
            factors = sizes.canonicalize(op.input_shape)
        case _:
            return False
    variables: Any = eqn.invars[0], eqn.outvars[0]
    source, target = (sizes.canonicalize(var.aval.shape) for var in variables)
    has_static_rows = not any(map(is_dynamic, (*source[1:], *target[1:], *factors[1:])))
    return has_static_rows and source[:1] == target[:1] and any(map(is_dynamic, source))


def reshape_padded(sizes: Sizes, x: jax.Array, source: Shape, target: Shape) -> jax.Array:
    """Reshapes `x` from the logical shape `source` to `target`."""
    if 0 in source or 0 in target:
        return jnp.zeros_like(x, shape=sizes.get_padded_shape(target))
    groups = _match_axis_groups(source, target)
    if not all(_is_contiguous(sizes, *group) for group in groups):
        x = x.reshape([math.prod(sizes.get_padded_shape(axes)) for axes, _ in groups])
        for axis, group in enumerate(groups):
            if not _is_contiguous(sizes, *group):
                x = take_clipped(x, axis, _compute_source_indices(sizes, *group))
    return lax.reshape(x, sizes.get_padded_shape(target))


def pad_axis(
    sizes: Sizes, x: jax.Array, axis: int, value: Any, low: Size, interior: int, length: int
) -> jax.Array:
    """`lax.pad` with a dynamic `low`, to the static `length`. The padding of `x` moves with it."""
    min_low, max_low = sizes.get_bounds(low)
    dilated_size = max((x.shape[axis] - 1) * (interior + 1) + 1, 0)
    config = [(0, 0, 0)] * x.ndim
    config[axis] = max_low, length - min_low - dilated_size, interior
    x = lax.pad(x, jnp.asarray(value, x.dtype), config)
    if not is_dynamic(low):
        return x
    offset = sizes.get_logical_size(max_low - low)
    return lax.dynamic_slice_in_dim(x, offset, length, axis, allow_negative_indices=False)


def reverse_axis(sizes: Sizes, x: jax.Array, axis: int, size: Size) -> jax.Array:
    if not is_dynamic(size):
        return lax.rev(x, [axis])
    return take_clipped(x, axis, sizes.get_logical_size(size) - 1 - _make_indices(sizes, size))


def _match_axis_groups(source: Shape, target: Shape) -> list[tuple[Shape, Shape]]:
    """The shortest groups of adjacent axes that hold the same elements in both shapes."""
    counts = {count: j for j, count in enumerate(accumulate(target, mul, initial=1))}
    prefixes = enumerate(accumulate(source[:-1], mul))
    ends = {counts[count]: i + 1 for i, count in prefixes if 0 < counts.get(count, 0) < len(target)}
    boundaries = [(0, 0), *((i, j) for j, i in ends.items()), (len(source), len(target))]
    return [(source[i:k], target[j:m]) for (i, j), (k, m) in pairwise(boundaries)]


def _is_contiguous(sizes: Sizes, source: Shape, target: Shape) -> bool:
    """If only the first axis of a group is dynamic, its valid elements are a contiguous prefix."""
    inner_sizes = ([size for size in group if size != 1][1:] for group in (source, target))
    counts = {math.prod(sizes.get_padded_shape(group)) for group in (source, target)}
    return len(counts) == 1 and not any(is_dynamic(size) for inner in inner_sizes for size in inner)


def _is_free_reshape(sizes: Sizes, source: Shape, target: Shape) -> bool:
    return all(_is_contiguous(sizes, *group) for group in _match_axis_groups(source, target))


def _compute_source_indices(sizes: Sizes, source: Shape, target: Shape) -> jax.Array:
    """For each flat index of the padded `target`, the flat index in the padded `source`."""
    if max(math.prod(sizes.get_padded_shape(group)) for group in (source, target)) > MAX_SIZE:
        raise UnsupportedPrimitiveError("merges 2**31 elements or more with a dynamic axis")
    logical_index: Any = 0
    for axis, size in enumerate(target):
        digit = lax.broadcasted_iota("int32", sizes.get_padded_shape(target), axis)
        logical_index = logical_index * sizes.get_logical_size(size) + digit
    offset: Any = 0
    stride = 1
    for size in source[:0:-1]:
        radix = jnp.maximum(sizes.get_logical_size(size), 1)
        logical_index, digit = lax.div(logical_index, radix), lax.rem(logical_index, radix)
        offset, stride = offset + digit * stride, stride * sizes.get_padded_size(size)
    return jnp.ravel(offset + logical_index * stride)


def _make_indices(sizes: Sizes, size: Size) -> jax.Array:
    return lax.iota("int32", sizes.get_padded_size(size))


def _slice_axis(
    sizes: Sizes, x: jax.Array, axis: int, start: Size, size: Size, stride: Size
) -> jax.Array:
    if not is_dynamic(stride) and not jnp.issubdtype(x.dtype, jax.dtypes.extended):
        length = max((sizes.get_padded_size(size) - 1) * stride + 1, 0)
        if is_dynamic(start) or start + length > x.shape[axis]:
            x, start = pad_axis(sizes, x, axis, get_zero(x.dtype), -start, 0, length), 0
        return lax.slice_in_dim(x, start, start + length, stride, axis)
    offsets = _make_indices(sizes, size) * sizes.get_logical_size(stride)
    return take_clipped(x, axis, sizes.get_logical_size(start) + offsets)


def _eval_reshape(context: RuleContext, x: jax.Array) -> jax.Array:
    order = context.params["dimensions"] or range(x.ndim)
    source = tuple(context.in_shapes[0][axis] for axis in order)
    return reshape_padded(context.sizes, lax.transpose(x, order), source, context.out_shape)


def _eval_linear_op(context: RuleContext, x: jax.Array) -> jax.Array:
    sizes, (source,), target = context.sizes, context.in_shapes, context.out_shape
    op = context.params["op"].map_sizes(lambda shape: sizes.canonicalize(tuple(shape)))
    padded_op = op.map_sizes(sizes.get_padded_shape)
    # Where a reshape is free, the kernel gets the shape that it would get without padding.
    if not _is_free_reshape(sizes, source, op.input_shape):
        x = reshape_padded(sizes, x, source, op.input_shape)
    if _is_free_reshape(sizes, op.output_shape, target):
        return apply_linear_op(x, padded_op, sizes.get_padded_shape(target))
    return reshape_padded(
        sizes, apply_linear_op(x, padded_op, padded_op.output_shape), op.output_shape, target
    )


def _eval_slice(context: RuleContext, x: jax.Array) -> jax.Array:
    strides = context.params["strides"] or (1,) * x.ndim
    spans = zip(context.params["start_indices"], context.out_shape, strides, strict=True)
    for axis, span in enumerate(spans):
        x = _slice_axis(context.sizes, x, axis, *span)
    return x


def _eval_split(context: RuleContext, x: jax.Array) -> list[jax.Array]:
    axis = context.params["axis"]
    lengths = [shape[axis] for shape in context.out_shapes]
    spans = zip(accumulate(lengths, initial=0), lengths, strict=False)
    return [_slice_axis(context.sizes, x, axis, start, length, 1) for start, length in spans]


def _join_axis(
    sizes: Sizes, parts: Sequence[jax.Array], lengths: Sequence[Size], axis: int
) -> jax.Array:
    """Each part overwrites the padding of the one before it."""
    if not any(map(is_dynamic, lengths[:-1])):
        return lax.concatenate(parts, axis)
    starts = list(accumulate(lengths[:-1]))
    ends = (
        sizes.get_padded_size(n) + x.shape[axis] for n, x in zip(starts, parts[1:], strict=True)
    )
    joined = resize_axes(parts[0], {axis: max(ends)})
    for start, x in zip(map(sizes.get_logical_size, starts), parts[1:], strict=True):
        joined = lax.dynamic_update_slice_in_dim(
            joined, x, start, axis, allow_negative_indices=False
        )
    return joined


def _eval_concatenate(context: RuleContext, *operands: jax.Array) -> jax.Array:
    axis = context.params["dimension"]
    return _join_axis(context.sizes, operands, [shape[axis] for shape in context.in_shapes], axis)


def _eval_pad(context: RuleContext, x: jax.Array, value: jax.Array) -> jax.Array:
    sizes, (shape, _) = context.sizes, context.in_shapes
    config = list(context.params["padding_config"])
    for axis, (low, high, interior) in enumerate(config):
        if any(map(is_dynamic, (shape[axis], low, high, interior))) and config[axis] != (0, 0, 0):
            if is_dynamic(interior):
                raise UnsupportedPrimitiveError("has a dynamic interior padding")
            if is_dynamic(high) or high > 0:
                x = sizes.fill_padding(x, shape, [axis], value)
            length = sizes.get_padded_size(context.out_shape[axis])
            x = pad_axis(sizes, x, axis, value, low, interior, length)
            config[axis] = 0, 0, 0
    return lax.pad(x, value, config) if any(map(any, config)) else x


def _eval_rev(context: RuleContext, x: jax.Array) -> jax.Array:
    for axis in context.params["dimensions"]:
        x = reverse_axis(context.sizes, x, axis, context.out_shape[axis])
    return x


def _eval_tile(context: RuleContext, x: jax.Array) -> jax.Array:
    sizes = context.sizes
    for axis, (size, tiled) in enumerate(zip(context.in_shapes[0], context.out_shape, strict=True)):
        count = context.params["reps"][axis]
        if size != tiled and not is_dynamic(count) and 0 < count <= MAX_UNROLLED_TILES:
            x = _join_axis(sizes, [x] * count, [size] * count, axis)
        elif size != tiled:
            period = jnp.maximum(sizes.get_logical_size(size), 1)
            x = take_clipped(x, axis, _make_indices(sizes, tiled) % period)
    return x


RULES: dict[str, Rule] = {
    "concatenate": _eval_concatenate,
    "nnreshape_linear_op": _eval_linear_op,
    "pad": _eval_pad,
    "reshape": _eval_reshape,
    "rev": _eval_rev,
    "slice": _eval_slice,
    "split": _eval_split,
    "tile": _eval_tile,
}
