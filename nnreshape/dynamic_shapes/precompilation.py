"""`compile_buckets`: compiles every executable that a call within the buckets can select.

Guards split a bucket into regions with different traces. This finds one call in each region.
"""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from nnreshape import compat
from nnreshape.buckets import Buckets
from nnreshape.dynamic_shapes.call import Call
from nnreshape.dynamic_shapes.dispatcher import Dispatcher
from nnreshape.dynamic_shapes.guards import MIN_SIZE
from nnreshape.dynamic_shapes.regions import Region, get_largest_sizes, split_region
from nnreshape.dynamic_shapes.trace_cache import MAX_TRACES, TraceCacheEntry
from nnreshape.errors import BatchError, RecompileWarning


class Precompiler:
    def __init__(self, dispatcher: Dispatcher, values: Sequence[Any]) -> None:
        self._dispatcher, self._example = dispatcher, dispatcher.describe_call(values)
        self._compiled: set[Any] = set()

    def compile_buckets(self) -> None:
        """The caller holds the lock of the dispatcher."""
        self._dispatcher.create_launch(self._example, will_run=False)  # raises as a call would
        regions = list(self._iterate_cells())
        while regions:
            region = regions.pop()
            call = self._example.resize(get_largest_sizes(region))
            entries = list(self._dispatcher.traces.iterate_entries(call))
            if len(self._dispatcher.traces.entries) >= MAX_TRACES:
                raise BatchError(f"there are too many cases to cover, because {entries[0].cause}")
            if parts := split_region(region, (x for entry in entries for x in entry.guards)):
                regions += parts
            elif self._is_accepted(call, entries):
                self._compile_call(call, region)
            elif entries and not entries[-1].is_error:
                # The step may have failed after it read a size, and so only for this one.
                smallest = self._example.resize({name: x[0] for name, x in region.items()})
                if self._is_accepted(smallest, entries):
                    self._check_specializations(smallest, region)
                entries[-1].is_error = True

    def _iterate_cells(self) -> Iterator[Region]:
        """Each bucket. Size 1 is a cell of its own, since it has its own trace."""
        grid, example = self._dispatcher.buckets, self._example
        declared = self._dispatcher.inputs.find_declared_axes(example.values).values()
        for name in example.sizes:
            if any(name in x.values() for x in declared) and (not grid or name not in grid.names):
                raise BatchError(
                    f"compile_buckets needs buckets for {name}, as in {{{name!r}: (16, 64)}}."
                )
        if grid is None:
            raise BatchError("compile_buckets needs buckets, as in batch_jit(buckets=(16, 64)).")
        names = [name for name in grid.names if name in example.sizes]
        # Between the sizes of all the products, every call selects the same bucket.
        intervals = []
        for name in names:
            sizes = tuple(size for product in grid.products for size in product[name])
            buckets = Buckets(sizes, example.shard_counts[name])
            ends = sorted({0, MIN_SIZE - 1, *map(buckets.find_bucket, sizes)})
            intervals.append([range(low + 1, high + 1) for low, high in itertools.pairwise(ends)])
        for cell in itertools.product(*intervals):
            region: Region = dict(zip(names, cell, strict=True))
            try:
                grid.find_ranges(get_largest_sizes(region), example.shard_counts)
            except BatchError:
                continue
            yield {name: [size] for name, size in example.sizes.items()} | region

    def _is_accepted(self, call: Call, entries: list[TraceCacheEntry]) -> bool:
        """False if the step raises at these sizes, as it would under `jit`."""
        if entries and entries[-1].trace:
            return True
        if entries and entries[-1].is_error:
            return False
        try:
            self._dispatcher.create_launch(call, will_run=False).lower(call.values)
        except Exception:
            return False
        return True

    def _check_specializations(self, call: Call, region: Region) -> None:
        self._dispatcher.create_launch(call, will_run=False)  # padding may specialize a trace
        for entry in self._dispatcher.traces.iterate_entries(call):
            if any(len(region[name]) > 1 for name in entry.specialized):
                raise BatchError(f"compile_buckets cannot cover every size, because {entry.cause}")

    def _compile_call(self, call: Call, region: Region) -> None:
        self._check_specializations(call, region)
        with warnings.catch_warnings(action="ignore", category=RecompileWarning):
            launch = self._dispatcher.create_launch(call, will_run=True)
        assert launch.compilation is not None
        if launch.compilation not in self._compiled:
            self._compiled.add(launch.compilation)
            function = compat.get_native_function(launch.lower(call.values).compile())
            launch.compilation.functions_by_placement[call.find_placement()] = function
