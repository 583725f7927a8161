"""Traces a function for every count of selected elements.

The counts are not known until the program runs. Guards split them into regions, and each distinct
trace is a branch. Most functions have one, or a second one for the count 0.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np

from nnreshape.dynamic_shapes.bounds import Ranges
from nnreshape.dynamic_shapes.call import Call
from nnreshape.dynamic_shapes.diagnostics import PADDING_HINT, Cause
from nnreshape.dynamic_shapes.flat_function import FlatFunction
from nnreshape.dynamic_shapes.guards import Equalities, SymbolicScope
from nnreshape.dynamic_shapes.regions import Region, get_largest_sizes, split_region
from nnreshape.dynamic_shapes.trace_cache import TraceCache, TraceCacheEntry
from nnreshape.dynamic_shapes.tracing import SymbolicTrace, trace_symbolically
from nnreshape.errors import BatchError

MAX_TRACES = 128
COUNT_HINT = "The count is not known until the program runs, so use jnp on it."


@dataclass(eq=False)
class Branch:
    trace: SymbolicTrace
    cause: Cause | str | None  # of its guards
    regions: list[Region] = field(default_factory=list)

    @property
    def ranges(self) -> Ranges:
        return {
            name: (min(r[name][0] for r in self.regions), max(r[name][-1] for r in self.regions))
            for name in self.regions[0]
        }

    def test_counts(self, counts: Mapping[str, Any], limits: Mapping[str, int]) -> Any:
        """Whether the traced `counts`, which are at most `limits`, are in one of the regions."""
        tests = []  # for each dimension, a vector with an entry for each region
        for name, count in counts.items():
            allowed = [region[name] for region in self.regions]
            lows, highs = (np.array([sizes[end] for sizes in allowed], "int32") for end in (0, -1))
            if list(map(len, allowed)) == list(highs - lows + 1):
                tests.append((count >= lows) & (count <= highs))
            else:
                table = [np.isin(np.arange(limits[name] + 1), sizes) for sizes in allowed]
                tests.append(jnp.asarray(np.array(table))[:, count])
        return reduce(jnp.logical_and, tests).any()


class _CountTraces(TraceCache):
    def __init__(self, function: FlatFunction, limits: Mapping[str, int]) -> None:
        super().__init__(function)
        self._ranges = {name: (0, limit) for name, limit in limits.items()}

    def iterate_entries(self, call: Call) -> Iterator[TraceCacheEntry]:
        """The last has no trace if the function raises even with integers for all sizes."""
        sizes, cause = call.sizes, None
        while True:
            yield (entry := self.find_entry(call, sizes, cause))
            if entry.trace or not sizes:
                return
            sizes = {name: size for name, size in sizes.items() if name not in entry.specialized}
            cause = entry.cause

    def trace_types(self, types: Any, call: Call, sizes: dict[str, int]) -> Any:
        def trace(equalities: Equalities) -> tuple[SymbolicScope, SymbolicTrace | None]:
            scope = SymbolicScope(sizes, self._ranges, equalities)
            return scope, trace_symbolically(self.function, scope, types, call.axes)

        # A warning at some other count than the first would be about a call that nobody made.
        with warnings.catch_warnings(action="ignore") if self.entries else nullcontext():
            scope, result = trace(Equalities.GUARD_IF_EQUAL)
            if scope.has_equal_sizes and (general := trace(Equalities.ASSUME_UNEQUAL))[1]:
                return general
        return scope, result


def trace_branches(function: FlatFunction, call: Call) -> tuple[list[Branch], bool]:
    """The branches for all counts up to the sizes of `call`, and whether they cover all of them."""
    traces, branches, is_complete = _CountTraces(function, call.sizes), dict[Any, Branch](), True
    regions: list[Region] = [{name: range(size + 1) for name, size in call.sizes.items()}]
    while regions:
        region = regions.pop()
        entries = traces.iterate_entries(call.resize(get_largest_sizes(region)))
        for entry in entries:
            if len(traces.entries) > MAX_TRACES:
                raise _make_count_error(entry.cause, "has too many cases, because")
            if parts := split_region(region, entry.guards):
                regions += parts
                break
            if entry.trace:
                branches.setdefault(entry, Branch(entry.trace, entry.cause)).regions.append(region)
            elif not entry.specialized:
                is_complete = False
            elif any(len(region[name]) > 1 for name in entry.specialized):
                # An error specializes too. If that is all, the function raises in all the region.
                if not entry.is_error and not _raises_at_both_ends(traces, call, region):
                    raise _make_count_error(entry.cause, "needs the count in Python:")
                entry.is_error, is_complete = True, False
                break
    if not branches:
        function.trace(call.values)  # raises the error of the function
    return list(branches.values()), is_complete


def _raises_at_both_ends(traces: _CountTraces, call: Call, region: Region) -> bool:
    ends = ({name: sizes[index] for name, sizes in region.items()} for index in (-1, 0))
    return not any(
        entry.trace for end in ends for entry in traces.iterate_entries(call.resize(end))
    )


def _make_count_error(cause: Any, problem: str) -> BatchError:
    if isinstance(cause, Cause) and cause.hint == PADDING_HINT:
        cause = cause._replace(hint=COUNT_HINT)
    return BatchError(f"the function {problem} {cause}")
