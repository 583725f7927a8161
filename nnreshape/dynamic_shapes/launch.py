"""How to run a step on arguments of given types: what to pad, what to call and what to unpad."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

from nnreshape.dynamic_shapes import transfer
from nnreshape.dynamic_shapes.diagnostics import Compilation
from nnreshape.dynamic_shapes.executable import Executable
from nnreshape.dynamic_shapes.selection import Selection
from nnreshape.dynamic_shapes.signature import Inputs
from nnreshape.runtime.inputs import get_jax_dtype

# From either count on, a shape is worth the small compilations that keep its calls asynchronous.
RECURRING_REPEAT_COUNT, RECURRING_CALL_COUNT = 3, 64

type Layouts = Mapping[int, tuple[tuple[int, ...], Any]]  # a shape, and a sharding or None


@dataclass
class Launch:
    inputs: Inputs
    jitted: Any
    input_layouts: Layouts = field(default_factory=dict)
    unused_inputs: frozenset[int] = frozenset()
    host_values: list[Any] = field(default_factory=list)
    result_layouts: Layouts = field(default_factory=dict)
    _: KW_ONLY
    executable: Executable | None = None  # None for the exact `avals`
    avals: Sequence[Any] | None = None
    compilation: Compilation | None = None
    selection: Selection | None = None
    max_host_bytes: float = math.inf  # of an array that is padded or unpadded through host memory
    call_count: int = 0
    repeat_count: int = 0

    def __post_init__(self) -> None:
        self.function = self.jitted  # or its form from `compile_buckets`

    @property
    def depends_on_shardings(self) -> bool:
        is_plain_jit = self.executable is None and self.function is self.jitted
        return not is_plain_jit or any(sharding for _, sharding in self.input_layouts.values())

    def record_call(self, repeat_count: int) -> None:
        """`repeat_count` is the number of consecutive calls at this shape."""
        self.call_count, self.repeat_count = self.call_count + 1, repeat_count
        is_recurring = (
            repeat_count >= RECURRING_REPEAT_COUNT or self.call_count >= RECURRING_CALL_COUNT
        )
        if is_recurring and self.function is self.jitted:  # `compile_buckets` rules out compiling
            self.max_host_bytes = -1
        if self.compilation:
            self.compilation.call_count += 1
            if self.selection:
                self.selection.record_call()
                self.compilation.time += self.selection.time
                self.compilation.overhead += self.selection.overhead

    def lower(self, values: Sequence[Any]) -> Any:
        return self.jitted.lower(*self.pad_inputs(values))

    def pad_inputs(self, values: Sequence[Any]) -> tuple[Any, Any, list[Any]]:
        """The arguments for `function`."""
        padded = list(values)
        for index, (shape, sharding) in self.input_layouts.items():
            x = values[index]
            if index in self.unused_inputs and isinstance(x, np.ndarray):
                x = np.zeros((0,) * x.ndim, get_jax_dtype(x))  # its values need not fit 32 bits
            padded[index] = transfer.pad_array(x, shape, sharding, self.max_host_bytes)
        split = self.inputs.split if self.executable else self.inputs.split_exact
        donated, kept = split(padded)
        return donated, kept, self.host_values

    def unpad_results(self, leaves: list[Any], start: int, stop: int) -> list[Any]:
        results = leaves[start:stop]
        for index, (shape, spec) in self.result_layouts.items():
            if start <= index < stop:
                results[index - start] = transfer.unpad_array(
                    leaves[index], shape, spec, self.max_host_bytes
                )
        return results
