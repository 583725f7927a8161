"""Convolutions and pooling. The padding of a dynamic axis is filled as the op would pad it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from nnreshape.dynamic_shapes.context import (
    Rule,
    RuleContext,
    Sizes,
    get_zero,
    require_static,
    resize_axes,
)
from nnreshape.dynamic_shapes.expressions import is_dynamic
from nnreshape.dynamic_shapes.rules.reduction import get_identity
from nnreshape.dynamic_shapes.rules.shape import pad_axis, reshape_padded
from nnreshape.shapes.sizes import Shape, Size, replace_axis


@dataclass(frozen=True)
class WindowAxis:
    """`count` windows, `stride` apart, along an axis that is dilated and then padded."""

    axis: int
    count: Size
    extent: int  # of one dilated window, at its padded size
    stride: int
    padding: tuple[Size, Size]
    dilation: int


def _align_windows(
    sizes: Sizes, x: jax.Array, value: Any, windows: Sequence[WindowAxis]
) -> tuple[jax.Array, tuple[tuple[int, int], ...], tuple[int, ...]]:
    """The operand, static padding and dilation that give the same windows.

    The padding of `x` holds `value` already, so it serves as the high padding.
    """
    paddings, dilations = [], []
    for window in windows:
        (low, high), dilation = window.padding, window.dilation
        length = (sizes.get_padded_size(window.count) - 1) * window.stride + window.extent
        if is_dynamic(low):
            x = pad_axis(sizes, x, window.axis, value, low, dilation - 1, length)
            low, high, dilation = 0, 0, 1
        else:
            required = length - low - (x.shape[window.axis] - 1) * dilation - 1
            high = max(required, 0 if is_dynamic(high) else high)
        paddings.append((low, high))
        dilations.append(dilation)
    return x, tuple(paddings), tuple(dilations)


def _eval_conv(context: RuleContext, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """The interpreter has zeroed the padding of the spatial and feature axes."""
    sizes, params, (lhs_shape, rhs_shape) = context.sizes, context.params, context.in_shapes
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    strides, rhs_dilation = params["window_strides"], params["rhs_dilation"]
    require_static([*strides, *params["lhs_dilation"], *rhs_dilation], "has a stride that follows")
    windows = [
        WindowAxis(
            lhs_spec[i + 2],
            context.out_shape[out_spec[i + 2]],
            (rhs.shape[rhs_spec[i + 2]] - 1) * rhs_dilation[i] + 1,
            strides[i],
            padding,
            params["lhs_dilation"][i],
        )
        for i, padding in enumerate(params["padding"])
    ]
    lhs, padding, lhs_dilation = _align_windows(sizes, lhs, get_zero(lhs.dtype), windows)
    batch_groups, feature_groups = params["batch_group_count"], params["feature_group_count"]
    group_count = batch_groups * feature_groups
    lhs = _pad_groups(sizes, lhs, lhs_shape, lhs_spec[0], batch_groups)
    lhs = _pad_groups(sizes, lhs, lhs_shape, lhs_spec[1], feature_groups)
    y: jax.Array = context.bind(
        lhs,
        _pad_groups(sizes, rhs, rhs_shape, rhs_spec[0], group_count),
        padding=padding,
        lhs_dilation=lhs_dilation,
        batch_group_count=sizes.get_padded_size(batch_groups),
        feature_group_count=sizes.get_padded_size(feature_groups),
    )
    if group_count == 1:
        return y
    axis, size = out_spec[1], context.out_shape[out_spec[1]]
    grouped = replace_axis(y.shape, axis, group_count, size // group_count)
    merged = replace_axis(y.shape, axis, size)
    return reshape_padded(sizes, y.reshape(sizes.get_padded_shape(grouped)), grouped, merged)


def _pad_groups(sizes: Sizes, x: jax.Array, shape: Shape, axis: int, count: Size) -> jax.Array:
    """A convolution splits `axis` into `count` equal groups, so each needs its own padding."""
    group_size = shape[axis] // count
    if count == 1 or not is_dynamic(group_size):
        return x
    grouped = replace_axis(x.shape, axis, count, group_size)
    y = reshape_padded(sizes, x, replace_axis(x.shape, axis, shape[axis]), grouped)
    y = sizes.fill_padding(y, grouped, [axis + 1], get_zero(y.dtype))
    return lax.collapse(y, axis, axis + 2)


def _prepare_pooling(
    context: RuleContext, x: jax.Array, shape: Shape, out_shape: Shape, value: Any
) -> tuple[jax.Array, dict[str, Any]]:
    """The operand and the parameters for pooling `x`, whose logical shape is `shape`."""
    params, ones = context.params, (1,) * x.ndim
    names = "window_dimensions", "window_dilation", "window_strides", "base_dilation"
    settings = list(zip(*(params.get(name) or ones for name in names), strict=True))
    require_static((size for setting in settings for size in setting), "has a window that follows")
    windows = [
        WindowAxis(axis, out_shape[axis], (size - 1) * spacing + 1, stride, padding, dilation)
        for axis, ((size, spacing, stride, dilation), padding) in enumerate(
            zip(settings, params["padding"], strict=True)
        )
    ]
    # Without high padding, a valid window contains no element past the logical size.
    mixed_axes = [w.axis for w in windows if is_dynamic(w.padding[1]) or w.padding[1] > 0]
    x = context.sizes.fill_padding(x, shape, mixed_axes, value)
    x, padding, dilation = _align_windows(context.sizes, x, value, windows)
    overrides = {"padding": padding, "base_dilation": dilation}
    return x, {name: value for name, value in overrides.items() if name in params}


def _eval_pool(kind: str, context: RuleContext, x: jax.Array) -> Any:
    identity = get_identity(kind, x.dtype)
    x, overrides = _prepare_pooling(context, x, context.in_shapes[0], context.out_shape, identity)
    return context.bind(x, **overrides)


def _eval_reduce_window(context: RuleContext, *args: jax.Array) -> Any:
    """XLA pads with the initial values, whether or not they are an identity."""
    operands, initial_values = args[: len(args) // 2], args[len(args) // 2 :]
    prepared = [
        _prepare_pooling(context, x, context.in_shapes[0], context.out_shape, value)
        for x, value in zip(operands, initial_values, strict=True)
    ]
    return context.bind(*(x for x, _ in prepared), *initial_values, **prepared[0][1])


def _get_selection_identity(context: RuleContext, x: jax.Array) -> Any:
    return get_identity("max" if context.params["select_prim"].name == "ge" else "min", x.dtype)


def _eval_select_and_gather(context: RuleContext, tangents: jax.Array, x: jax.Array) -> Any:
    shapes = context.in_shapes[1], context.out_shape
    tangents, _ = _prepare_pooling(context, tangents, *shapes, get_zero(tangents.dtype))
    x, overrides = _prepare_pooling(context, x, *shapes, _get_selection_identity(context, x))
    return context.bind(tangents, x, **overrides)


def _eval_select_and_scatter(context: RuleContext, source: jax.Array, x: jax.Array) -> Any:
    sizes, params, (source_shape, shape) = context.sizes, context.params, context.in_shapes
    identity = _get_selection_identity(context, x)
    x, overrides = _prepare_pooling(context, x, shape, source_shape, identity)
    layout = x.shape, overrides["padding"], params["window_dimensions"], params["window_strides"]
    counts = [(n + sum(pads) - k) // step + 1 for n, pads, k, step in zip(*layout, strict=True)]
    source = sizes.fill_padding(source, source_shape, range(x.ndim), get_zero(source.dtype))
    y = context.bind(resize_axes(source, dict(enumerate(counts))), x, **overrides)
    for axis, (low, _) in enumerate(params["padding"]):
        if is_dynamic(low):  # undo the shift by `low`
            length = sizes.get_padded_size(shape[axis])
            y = pad_axis(sizes, y, axis, jnp.zeros((), y.dtype), -low, 0, length)
    return y


RULES: dict[str, Rule] = {
    **{f"reduce_window_{kind}": partial(_eval_pool, kind) for kind in ("max", "min", "sum")},
    "conv_general_dilated": _eval_conv,
    "reduce_window": _eval_reduce_window,
    "select_and_gather_add": _eval_select_and_gather,
    "select_and_scatter_add": _eval_select_and_scatter,
}
