"""The symbolic traces of a step, each with the guards under which it is valid."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from nnreshape import compat
from nnreshape.dynamic_shapes.call import Call
from nnreshape.dynamic_shapes.context import UnsupportedPrimitiveError
from nnreshape.dynamic_shapes.diagnostics import (
    Cause,
    describe_exception,
    describe_unsupported,
)
from nnreshape.dynamic_shapes.executable import Executable
from nnreshape.dynamic_shapes.flat_function import FlatFunction
from nnreshape.dynamic_shapes.guards import MAX_SIZE, MIN_SIZE, Guard, SymbolicScope
from nnreshape.dynamic_shapes.selection import Selector
from nnreshape.dynamic_shapes.tracing import (
    SymbolicTrace,
    is_symbolic_dim_supported,
    trace_symbolically,
)

MAX_TRACES = 64


@dataclass(eq=False)
class TraceCacheEntry:
    """For sizes that satisfy `guards`: a trace, or the dimensions that must be specialized."""

    key: Any
    guards: tuple[Guard, ...]
    trace: SymbolicTrace | None
    specialized: frozenset[str] = frozenset()
    cause: Cause | str | None = None  # of the specialization, or of the trace
    executables: dict[Any, Executable] = field(default_factory=dict)
    selector: Selector | None = None
    is_error: bool = False  # whether the function is known to raise for these sizes under `jit` too

    def count_satisfied_guards(self, sizes: Mapping[str, int]) -> int:
        """Stops at the first failure, since a guard may rely on the earlier ones."""
        return len(list(takewhile(lambda guard: guard.is_satisfied(sizes), self.guards)))

    def specialize(self, error: Exception) -> None:
        """Discards the trace, which raised `error` when it was padded."""
        assert self.trace is not None
        self.specialized, self.cause = frozenset(self.trace.scope.values), describe_exception(error)
        if isinstance(error, UnsupportedPrimitiveError):
            self.cause = describe_unsupported(error)
            if error.eqns:
                variables = error.variables or self.trace.dynamic_eqns.get(
                    error.eqns[0], frozenset()
                )
                self.specialized = self.specialized & variables or self.specialized
        self.trace = self.selector = None


@dataclass
class TraceCache:
    function: FlatFunction
    entries: list[TraceCacheEntry] = field(default_factory=list)  # the most recent first

    def copy(self) -> TraceCache:
        return TraceCache(self.function, self.entries[:MAX_TRACES])

    def iterate_entries(self, call: Call) -> Iterator[TraceCacheEntry]:
        """The entry for `call`, and then those with the specialized dimensions as integers.

        It continues past an entry that has a trace only if the caller has specialized that.
        """
        sizes = {name: size for name, size in call.sizes.items() if MIN_SIZE <= size <= MAX_SIZE}
        if not sizes or compat.is_checking_for_nans():  # the padding may hold NaN
            return
        cause: Cause | str | None = None
        while sizes and is_symbolic_dim_supported():
            yield (entry := self.find_entry(call, sizes, cause))
            if entry.trace:
                return
            sizes = {name: size for name, size in sizes.items() if name not in entry.specialized}
            cause = entry.cause

    def find_entry(
        self, call: Call, sizes: dict[str, int], cause: Cause | str | None
    ) -> TraceCacheEntry:
        key, longest_match = call.make_trace_key(sizes), -1
        for entry in self.entries:
            if entry.key == key:
                if (count := entry.count_satisfied_guards(sizes)) == len(entry.guards):
                    return entry
                if count > longest_match:  # where this call leaves the paths traced so far
                    longest_match, cause = count, entry.guards[count].cause
        for types, _ in call.iterate_views():
            scope, trace = self.trace_types(types, call, sizes)
            if trace:
                entry = TraceCacheEntry(key, scope.get_required_guards(), trace, cause=cause)
                break
        else:
            guards, variables, cause = scope.specialization or ((), frozenset(), None)
            entry = TraceCacheEntry(key, guards, None, variables, cause)
        self.entries.insert(0, entry)
        return entry

    def trace_types(
        self, types: Any, call: Call, sizes: dict[str, int]
    ) -> tuple[SymbolicScope, SymbolicTrace | None]:
        scope = SymbolicScope(sizes, bucket_ranges=call.bucket_ranges)
        return scope, trace_symbolically(self.function, scope, types, call.axes)
