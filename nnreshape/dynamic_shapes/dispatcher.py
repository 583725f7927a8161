"""Selects the trace and the executable for a call, for arguments of one structure."""

import math
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from nnreshape import compat
from nnreshape.buckets import MAX_BUCKET_COUNT
from nnreshape.dynamic_shapes import cost_model, transfer
from nnreshape.dynamic_shapes.bounds import Ranges
from nnreshape.dynamic_shapes.bucket_grid import BucketGrid
from nnreshape.dynamic_shapes.caching import insert_bounded
from nnreshape.dynamic_shapes.call import Call, assign_shardings
from nnreshape.dynamic_shapes.diagnostics import Cause, Compilation, CompilationLog
from nnreshape.dynamic_shapes.dimensions import Dimensions, replace_sizes
from nnreshape.dynamic_shapes.executable import Executable
from nnreshape.dynamic_shapes.flat_function import FlatFunction
from nnreshape.dynamic_shapes.guards import MIN_SIZE
from nnreshape.dynamic_shapes.launch import Launch
from nnreshape.dynamic_shapes.selection import MAX_BOXES, Selection, Selector
from nnreshape.dynamic_shapes.trace_cache import TraceCache, TraceCacheEntry
from nnreshape.dynamic_shapes.tracing import SymbolicTrace
from nnreshape.shapes.sizes import round_up

MAX_LAUNCHES = 1024
MAX_EXACT_SHAPES = 2048
MAX_RANK_COMBINATIONS = 32
NEW_STRUCTURE = "a static argument, a function or the pytree structure of the arguments is new"
NEW_TYPE = "a dtype, a rank, a size that is never padded or a setting of JAX is new"


class Dispatcher:
    def __init__(
        self,
        function: FlatFunction,
        buckets: BucketGrid | None,
        sharding: Any,
        batch_name: str | None,
        log: CompilationLog,
    ) -> None:
        self.function, self.inputs, self.buckets = function, function.inputs, buckets
        self.traces = TraceCache(function)
        self.lock = threading.RLock()
        self._sharding, self._batch_name, self._log = sharding, batch_name, log
        self._previous_key: Any = None
        self._repeat_count, self._has_compiled = 0, False
        self._launches: dict[Any, Launch] = {}
        self._dimensions_by_ranks: dict[tuple[int, ...], Dimensions] = {}
        self._exact_compilations: dict[Any, Compilation] = {}

    def get_launch(self, values: Sequence[Any], will_run: bool) -> Launch:
        """With `will_run`, the call counts toward later selections, and may compile."""
        if compat.is_tracing() or compat.is_jit_disabled():  # the sizes are static already
            self.inputs.check_declared_sizes(values)
            return Launch(self.inputs, self.function.jit_exact(values))
        if self._sharding is not None and will_run and jax.process_count() > 1:
            transfer.check_processes_agree(values[i] for i in self.describe_call(values).axes)
        try:
            key = compat.make_type_key(values)
        except TypeError:
            self.inputs.check_types(values)
            raise
        # Hashing shardings is slow, so only a launch that depends on them has them in its key.
        if (launch := self._launches.get(key)) is None:
            sharded_key = key, *(x.sharding for x in values if type(x) is compat.ArrayImpl)
            launch = self._launches.get(sharded_key)
        if launch is None or (launch.selection and not launch.selection.is_current()):
            with self.lock:
                stale, launch = launch, self.create_launch(self.describe_call(values), will_run)
                launch.call_count = stale.call_count if stale else 0
                if will_run:
                    full_key = sharded_key if launch.depends_on_shardings else key
                    insert_bounded(self._launches, full_key, launch, MAX_LAUNCHES)
        if will_run:
            self._repeat_count = self._repeat_count + 1 if key == self._previous_key else 1
            self._previous_key = key
            launch.record_call(self._repeat_count)
        return launch

    def get_launch_like(self, lowered: Launch, values: Sequence[Any]) -> Launch | None:
        """A launch of the executable of `lowered`, or None if that does not serve `values`."""
        if (executable := lowered.executable) is None:
            return lowered if compat.get_avals(values) == lowered.avals else None
        shapes = compat.get_array_shapes(compat.get_avals(values))
        if not executable.dimensions.has_ranks_of(shapes):
            return None
        call = self.describe_call(values, executable.dimensions)
        return self._describe_padded_launch(executable, call) if executable.serves(call) else None

    def describe_call(self, values: Sequence[Any], dimensions: Dimensions | None = None) -> Call:
        """By default the `dimensions` are those that the history implies, with this call."""
        self.inputs.check_declared_sizes(values)
        avals = compat.get_avals(values)
        shapes = compat.get_array_shapes(avals)
        if dimensions is None:
            dimensions = self._dimensions_by_ranks.get(tuple(map(len, shapes)))
            if dimensions is None or not dimensions.is_consistent_with(shapes):
                history = (*(dimensions.history if dimensions else ()), shapes)
                declared = self.inputs.find_declared_axes(values)
                dimensions = Dimensions.infer(history, declared, self.inputs.names)
        sizes = dimensions.read_sizes(shapes)
        if self.buckets:  # of dimensions that a guard equates, the first one keeps its buckets
            sizes = {name: sizes[name] for name in self.buckets.names if name in sizes} | sizes
        shardings = assign_shardings(self.inputs, dimensions.axes, self._sharding, self._batch_name)
        return Call(values, avals, dimensions, sizes, shardings, self.buckets)

    def create_launch(self, call: Call, will_run: bool) -> Launch:
        """The caller holds `lock`."""
        _ = call.bucket_ranges  # raises for a size above the buckets, even if none is padded
        # The step may be failing for a reason of its own, so the caches change only on success.
        traces, exact_key = self.traces.copy(), call.make_trace_key(())
        launch: Launch | None = None
        cause: Cause | str | None = None
        for entry in () if exact_key in self._exact_compilations else traces.iterate_entries(call):
            if entry.trace:
                launch = self._launch_padded(entry, call, will_run)
            cause = entry.cause
            if entry.trace and launch is None:
                cause = "the padding of this shape has cost as much as a compilation"
        if launch is None:
            launch = self._launch_exact(call)
            compilation = self._exact_compilations.get(exact_key)
            if will_run and compilation is None:
                compilation = self._record(_format_sizes(call.sizes, {}), cause or NEW_TYPE)
                insert_bounded(self._exact_compilations, exact_key, compilation, MAX_EXACT_SHAPES)
            launch.compilation = compilation
        self.traces = traces
        if will_run:
            ranks = tuple(map(len, call.dimensions.history[0]))
            insert_bounded(self._dimensions_by_ranks, ranks, call.dimensions, MAX_RANK_COMBINATIONS)
        if launch.compilation and launch.compilation.functions_by_placement:
            functions = launch.compilation.functions_by_placement
            launch.function = functions.get(call.find_placement(), launch.jitted)
            launch.max_host_bytes = math.inf
        return launch

    def _record(self, shapes: str, cause: Cause | str | None) -> Compilation:
        if not self._has_compiled and not isinstance(cause, Cause):
            cause = NEW_STRUCTURE if self._log.compilation_count else None
        compilation = self._log.record(shapes, cause)
        self._has_compiled = True
        return compilation

    def _launch_padded(self, entry: TraceCacheEntry, call: Call, will_run: bool) -> Launch | None:
        """Returns None if the exact shape is cheaper, or if it has had to specialize `entry`."""
        assert entry.trace is not None
        try:
            ranges, selection = self._select_ranges(entry, call)
            if ranges is None:
                return None
            key = tuple(ranges.items())
            executable = entry.executables.get(key)
            executable = executable or Executable(self.function, entry.trace, ranges, call)
            launch = self._describe_padded_launch(executable, call)
        except Exception as error:
            entry.specialize(error)
            return None
        if executable.compilation is None:
            args = launch.pad_inputs(call.values)
            try:
                lowered = executable.jitted.lower(*args)
                if will_run:
                    lowered.compile()
            except Exception as error:  # if the step is at fault, its exact trace raises again
                entry.specialize(error)
                return None
            if will_run:
                cause = entry.cause or (selection.reason if selection else None)
                shapes = _format_sizes(call.sizes | executable.expressions, ranges)
                executable.compilation = self._record(shapes, cause)
                entry.cause = None
            limit = MAX_BOXES if selection else MAX_BUCKET_COUNT
            insert_bounded(entry.executables, key, executable, limit)
        if selection and will_run:
            selection.selector.commit(selection)
        launch.compilation, launch.selection = executable.compilation, selection
        return launch

    def _select_ranges(
        self, entry: TraceCacheEntry, call: Call
    ) -> tuple[Ranges | None, Selection | None]:
        assert entry.trace is not None
        limits = {name: entry.trace.scope.ranges[name] for name in entry.trace.shape_variables}
        if self.buckets:
            ranges = call.bucket_ranges
            return {n: (max(ranges[n][0], MIN_SIZE), ranges[n][1]) for n in limits}, None
        if entry.selector is None:
            entry.selector = _create_selector(entry.trace, limits, call)
        selection = entry.selector.select(call.sizes)
        return selection.box and entry.selector.get_ranges(selection.box), selection

    def _describe_padded_launch(self, executable: Executable, call: Call) -> Launch:
        trace = executable.trace
        padded_sizes = {
            name: round_up(size, call.shard_counts[name])
            for name, size in executable.padded_sizes.items()
        }
        input_layouts = _get_host_layouts(call)
        for index, names in call.axes.items():
            shape = replace_sizes(call.avals[index].shape, names, padded_sizes)
            input_layouts[index] = shape, transfer.fit_sharding(call.shardings[index], shape)
        result_layouts = {
            index: (shape, self._select_result_spec(trace, index, call))
            for index, shape in executable.compute_result_shapes(call.sizes).items()
        }
        return Launch(
            self.inputs,
            executable.jitted,
            input_layouts,
            self._find_unused(call, trace.is_used),
            executable.compute_host_values(call.sizes),
            result_layouts,
            executable=executable,
            max_host_bytes=executable.platform.max_host_bytes,
        )

    def _select_result_spec(self, trace: SymbolicTrace, index: int, call: Call) -> Any:
        """The partition spec of an unpadded result, or None for that of the padded result."""
        var: Any = trace.jaxpr.outvars[index]
        if trace.outputs.shardings and trace.outputs.shardings[index] is not None:
            return None
        # With `sharding`, a result must not be sharded at some sizes and replicated at others.
        if self._sharding is not None and not any(
            transfer.count_shards(getattr(call.values[i], "sharding", None), axis) > 1
            for i, names in call.axes.items()
            for axis in names
        ):
            producer = next((eqn for eqn in trace.jaxpr.eqns if var in eqn.outvars), None)
            if producer is None or not compat.requests_sharding(producer):
                return PartitionSpec()
        return var.aval.sharding.spec if var.aval.sharding.mesh.explicit_axes else None

    def _launch_exact(self, call: Call) -> Launch:
        shardings = {
            index: transfer.fit_sharding(call.get_sharding(index), call.avals[index].shape)
            for index in call.axes
        }
        views = list(replace(call, shardings=shardings).iterate_views())
        if self._sharding is not None and len(views) > 1:
            with suppress(Exception):
                return self._describe_exact_launch(call, *views[0])
            return self._describe_exact_launch(call, *views[1])
        return self._describe_exact_launch(call, *views[0])

    def _describe_exact_launch(self, call: Call, types: list[Any], shardings: Any) -> Launch:
        input_layouts = _get_host_layouts(call)
        for index in filter(call.shardings.get, call.axes):
            input_layouts[index] = call.avals[index].shape, shardings[index]
        _, is_used = compat.lower_and_prune(self.function.trace(types))
        jitted, unused = self.function.jit_exact(types), self._find_unused(call, is_used)
        return Launch(self.inputs, jitted, input_layouts, unused, avals=call.avals)

    def _find_unused(self, call: Call, is_used: list[bool]) -> frozenset[int]:
        if all(is_used):
            return frozenset()
        owners = [
            index
            for index in (*self.inputs.donated, *self.inputs.kept)
            for _ in jax.tree.leaves(call.values[index])
        ]
        return frozenset(owners).difference(compress(owners, is_used))


def _create_selector(trace: SymbolicTrace, limits: Ranges, call: Call) -> Selector:
    platform = cost_model.find_platform(call.values)
    costs = cost_model.CostModel(trace, platform, math.prod(call.shard_counts.values()))
    static = {name: size for name, size in call.sizes.items() if name not in trace.scope.values}
    earlier_sizes = map(call.dimensions.read_sizes, call.dimensions.history)
    comparable = [sizes for sizes in earlier_sizes if static.items() <= sizes.items()]
    return Selector(costs, limits, call.shard_counts, comparable)


def _get_host_layouts(call: Call) -> dict[int, tuple[tuple[int, ...], Any]]:
    """A NumPy array is copied and checked even if it needs no padding."""
    return {i: (x.shape, None) for i, x in enumerate(call.values) if type(x) is np.ndarray}


def _format_sizes(sizes: Mapping[str, Any], ranges: Ranges) -> str:
    descriptions = (
        "{} from {} to {}".format(name, *ranges[name]) if name in ranges else f"{name} = {size}"
        for name, size in sizes.items()
    )
    return ", ".join(descriptions) or "exact shapes"
