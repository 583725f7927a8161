"""The flat arguments of a call for which there is no launch yet, and their shardings."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from nnreshape import compat
from nnreshape.dynamic_shapes import transfer
from nnreshape.dynamic_shapes.bounds import Ranges
from nnreshape.dynamic_shapes.bucket_grid import BucketGrid
from nnreshape.dynamic_shapes.dimensions import Dimensions, replace_sizes
from nnreshape.dynamic_shapes.signature import DynamicAxes, Inputs


@dataclass(frozen=True)
class Call:
    values: Sequence[Any]
    avals: Sequence[Any]
    dimensions: Dimensions
    sizes: dict[str, int]
    shardings: dict[int, Any]  # that the options give the dynamic arrays, or None
    buckets: BucketGrid | None = None

    @property
    def axes(self) -> DynamicAxes:
        return self.dimensions.axes

    def get_sharding(self, index: int) -> Any:
        return self.shardings[index] or getattr(self.values[index], "sharding", None)

    @cached_property
    def shard_counts(self) -> dict[str, int]:
        """For each dimension, the number that must divide its padded size."""
        counts = dict.fromkeys(self.sizes, 1)
        for index, names in self.axes.items():
            for axis, name in names.items():
                count = transfer.count_shards(self.get_sharding(index), axis)
                counts[name] = math.lcm(counts[name], count)
        return counts

    @cached_property
    def bucket_ranges(self) -> Ranges:
        """Empty with no `buckets`. Raises for a size above them."""
        return self.buckets.find_ranges(self.sizes, self.shard_counts) if self.buckets else {}

    def find_placement(self) -> tuple[Any, ...]:
        """The shardings that `jit` compiles for, whether or not the arrays are committed."""
        shardings = [
            self.shardings.get(index) or get_committed_sharding(value)
            for index, value in enumerate(self.values)
        ]
        distinct = {sharding for sharding in shardings if sharding is not None}
        if len(distinct) > 1 or not all(map(jax.sharding.is_single_device_sharding, distinct)):
            return tuple(shardings)
        return tuple(distinct) or (jax.device_put(0).sharding,)

    def make_trace_key(self, dynamic: Collection[str]) -> Any:
        """The types of the arguments, with names in place of the `dynamic` sizes."""
        types, placeholders = list(self.avals), {name: name for name in dynamic}
        for index, names in self.axes.items():
            aval = types[index]
            shape = replace_sizes(aval.shape, names, placeholders)
            if shape != aval.shape:
                types[index] = shape, aval.dtype, aval.weak_type, aval.sharding, aval.memory_space
        return compat.get_trace_context(), *types

    def resize(self, sizes: Mapping[str, int]) -> Call:
        """The same call at other `sizes`, with a `jax.ShapeDtypeStruct` for each dynamic array."""
        values, avals = list(self.values), list(self.avals)
        for index, names in self.axes.items():
            shape = replace_sizes(avals[index].shape, names, sizes)
            sharding = transfer.fit_sharding(get_committed_sharding(values[index]), shape)
            values[index] = compat.make_struct(avals[index], shape=shape, sharding=sharding)
            (avals[index],) = compat.get_avals([values[index]])
        return replace(self, values=values, avals=avals, sizes=self.sizes | dict(sizes))

    def iterate_views(self) -> Iterator[tuple[list[Any], dict[int, Any]]]:
        """Types to trace with, and the shardings in them.

        On Explicit axes JAX rejects some ops along a sharded axis, such as a slice. For a step that
        has one, the second view has the dynamic axes replicated.
        """
        sharded = {index: self.get_sharding(index) for index in self.axes}
        views = [sharded]
        if any(isinstance(s, NamedSharding) and s.mesh.explicit_axes for s in sharded.values()):
            replicated = {i: transfer.replicate_axes(s, self.axes[i]) for i, s in sharded.items()}
            views += [replicated] * (replicated != sharded)
        for shardings in views:
            types = list(self.values)
            for index, sharding in shardings.items():
                aval, is_named = self.avals[index], isinstance(sharding, NamedSharding)
                types[index] = compat.make_struct(aval, sharding=sharding if is_named else None)
            yield types, shardings


def assign_shardings(
    inputs: Inputs, axes: DynamicAxes, batch_sharding: Any, batch_name: str | None
) -> dict[int, Any]:
    """The sharding of each dynamic array, from `in_shardings` or else from `sharding`."""
    batch_sharding = transfer.bind_to_mesh(batch_sharding, "sharding")
    shardings = dict.fromkeys(axes)
    for index, names in axes.items():
        axis = next((axis for axis in names if names[axis] == batch_name), None)
        if inputs.shardings and (entry := inputs.shardings[index]) is not None:
            sharding = entry.sharding if isinstance(entry, compat.Format) else entry
            shardings[index] = transfer.bind_to_mesh(sharding, "in_shardings")
        elif batch_sharding is not None and (axis is not None or index in inputs.axis_specs):
            entries = [] if axis is None else [*[None] * axis, batch_sharding.spec[0]]
            shardings[index] = batch_sharding.update(spec=PartitionSpec(*entries))
    return shardings


def get_committed_sharding(value: Any) -> Any:
    return getattr(value, "sharding", None) if getattr(value, "committed", True) else None
