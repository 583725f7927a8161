"""Two functions of `jnp` for symbolic dimensions. For any other arguments each calls JAX's own."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from nnreshape import compat
from nnreshape.dynamic_shapes.symbolic_dim import is_symbolic


def extend_arange(arange: Callable[..., Any]) -> Callable[..., Any]:
    """JAX supports floats in `arange` only as constants."""

    def make_range(start: Any, stop: Any = None, step: Any = None, **options: Any) -> Any:
        first, end = (0, start) if stop is None else (start, stop)
        bounds = first, end, (stride := 1 if step is None else step)
        if any(map(is_symbolic, bounds)) and not options.get("out_sharding"):
            dtype = jax.dtypes.canonicalize_dtype(options["dtype"] or jnp.result_type(*bounds))
            has_float = jnp.issubdtype(jnp.result_type(*bounds), jnp.floating)
            if has_float and dtype in (jnp.float32, jnp.float64):
                indices = lax.iota(dtype, compat.max_dim(math.ceil((end - first) / stride), 0))
                return jnp.asarray(first, dtype) + jnp.asarray(stride, dtype) * indices
        return arange(start, stop, step, **options)

    return make_range


def extend_getitem(getitem: Callable[..., Any]) -> Callable[..., Any]:
    """JAX slices a symbolic shape by a gather, whose gradient is 10 times slower than a pad."""

    def get_item(x: Any, index: Any, **options: Any) -> Any:
        if options or not any(map(is_symbolic, x.shape)):
            return getitem(x, index, **options)
        items = list(index) if type(index) is tuple else [index]
        is_sharded = any(jax.typeof(x).sharding.spec.partitions)
        if is_sharded or not all(map(_is_basic_item, items)):
            return getitem(x, index)
        if (slices := _expand_ellipsis(items, x.ndim)) is None:
            return getitem(x, index)
        remaining = tuple(slice(None) if type(item) is slice else item for item in items)
        y = _apply_slices(x, slices)
        return getitem(y, remaining) if any(type(i) is not slice for i in items) else y

    return get_item


def _is_basic_item(item: Any) -> bool:
    if type(item) is not slice:
        return item is None or item is ... or type(item) is int
    ends = (
        x is None or type(x) is int or compat.is_symbolic_dim(x) for x in (item.start, item.stop)
    )
    return all(ends) and (item.step is None or (type(item.step) is int and item.step != 0))


def _expand_ellipsis(items: list[Any], ndim: int) -> list[slice] | None:
    """A slice for each axis, whole where `items` has an integer. None if `items` is malformed."""
    indices = [i for i, item in enumerate(items) if item is ...] or [len(items)]
    before, after = (
        [item if type(item) is slice else slice(None) for item in part if item is not None]
        for part in (items[: indices[0]], items[indices[0] + 1 :])
    )
    count = ndim - len(before) - len(after)
    return [*before, *[slice(None)] * count, *after] if count >= 0 and len(indices) == 1 else None


def _apply_slices(x: Any, slices: list[slice]) -> Any:
    for axis, item in enumerate(slices):
        if all(part is None for part in (item.start, item.stop, item.step)):
            continue
        start, step, size = compat.canonicalize_slice(item, x.shape[axis])
        if step != 1 and size == 0:
            start, step = 0, 1
        last = start + (size - 1) * step
        starts, limits, strides = [0] * x.ndim, list(x.shape), [1] * x.ndim
        starts[axis], limits[axis] = (start, last + 1) if step > 0 else (last, start + 1)
        strides[axis] = abs(step)
        x = lax.slice(x, starts, limits, strides if abs(step) > 1 else None)
        x = lax.rev(x, [axis]) if step < 0 else x
    return x
