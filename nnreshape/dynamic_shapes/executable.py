"""A symbolic trace, jitted for one padded size of each dimension."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from nnreshape import compat
from nnreshape.dynamic_shapes import transfer
from nnreshape.dynamic_shapes.bounds import Ranges
from nnreshape.dynamic_shapes.call import Call
from nnreshape.dynamic_shapes.context import Sizes, UnsupportedPrimitiveError
from nnreshape.dynamic_shapes.cost_model import find_platform
from nnreshape.dynamic_shapes.diagnostics import Compilation
from nnreshape.dynamic_shapes.expressions import evaluate, is_dynamic
from nnreshape.dynamic_shapes.flat_function import FlatFunction
from nnreshape.dynamic_shapes.guards import MIN_SIZE
from nnreshape.dynamic_shapes.interpreter import Interpreter
from nnreshape.dynamic_shapes.tracing import SymbolicTrace


class Executable:
    """Serves the sizes within `ranges` that satisfy the guards of `trace`."""

    def __init__(
        self, function: FlatFunction, trace: SymbolicTrace, ranges: Ranges, call: Call
    ) -> None:
        self.trace, self.ranges, self.dimensions = trace, ranges, call.dimensions
        self.sizes, self.platform = Sizes(trace.scope, ranges, {}), find_platform(call.values)
        self.compilation: Compilation | None = None
        self.expressions = {name: trace.scope.get_size(name) for name in trace.scope.values}
        self.padded_sizes = {n: self.sizes.get_padded_size(x) for n, x in self.expressions.items()}
        self._trace_key = call.make_trace_key(trace.scope.values)
        shapes = (self.sizes.canonicalize(_get_shape(aval)) for aval in trace.jaxpr.out_avals)
        self._result_shapes = {i: x for i, x in enumerate(shapes) if any(map(is_dynamic, x))}
        self.jitted = function.jit(self._call_padded, trace.outputs.shardings)
        # One vector for each dtype, since every argument of a call costs a transfer.
        self._expressions_by_dtype: dict[Any, list[Any]] = {}
        for expression, dtype in trace.host_expressions:
            self._expressions_by_dtype.setdefault(dtype, []).append(expression)

    def serves(self, call: Call) -> bool:
        scope = self.trace.scope
        return (
            self.dimensions.is_consistent_with(compat.get_array_shapes(call.avals))
            and call.make_trace_key(scope.values) == self._trace_key
            and all(call.sizes[name] >= MIN_SIZE for name in scope.values)
            and all(low <= call.sizes[name] <= high for name, (low, high) in self.ranges.items())
            and all(guard.is_satisfied(call.sizes) for guard in scope.guards.values())
        )

    def compute_host_values(self, values: Mapping[str, int]) -> list[Any]:
        with np.errstate(over="ignore"):  # as in jit, a float that overflows becomes infinite
            return [
                np.array([evaluate(expression, values) for expression in expressions], dtype)
                for dtype, expressions in self._expressions_by_dtype.items()
            ]

    def compute_result_shapes(self, values: Mapping[str, int]) -> dict[int, tuple[int, ...]]:
        """The logical shape of each flat result that is padded."""
        return {
            index: tuple(evaluate(size, values) for size in shape)
            for index, shape in self._result_shapes.items()
        }

    def _call_padded(self, donated: list[Any], kept: list[Any], vectors: list[Any]) -> Any:
        jaxpr = self.trace.jaxpr
        args = list(compress(jax.tree.leaves((donated, kept)), self.trace.is_used))
        mesh = _find_mesh([*jaxpr.in_avals, *(var.aval for var in jaxpr.constvars)])
        shardings = self.trace.outputs.shardings
        if shardings and any(isinstance(shardings[i], compat.Format) for i in self._result_shapes):
            raise UnsupportedPrimitiveError("out_shardings gives a dynamic result a layout")
        if mesh is None or not mesh.explicit_axes:
            return self.trace.outputs, self._interpret(False, jaxpr.consts, args, vectors)
        specs = [self._get_padded_spec(aval, mesh) for aval in jaxpr.out_avals]
        with jax.sharding.use_abstract_mesh(mesh):
            interpret = jax.sharding.auto_axes(
                lambda *operands: self._interpret(True, *operands),
                axes=mesh.explicit_axes,
                out_sharding=specs,
            )
            return self.trace.outputs, list(interpret(jaxpr.consts, args, vectors))

    def _interpret(
        self, auto_sharding: bool, constants: list[Any], args: list[Any], vectors: Sequence[Any]
    ) -> list[Any]:
        host_values = {
            (expression, dtype): jax.lax.index_in_dim(vector, index, keepdims=False)
            for vector, (dtype, expressions) in zip(
                vectors, self._expressions_by_dtype.items(), strict=True
            )
            for index, expression in enumerate(expressions)
        }
        sizes = Sizes(self.trace.scope, self.ranges, host_values)
        interpreter = Interpreter(sizes, self.trace.dynamic_eqns, auto_sharding)
        jaxpr = self.trace.jaxpr.with_consts(constants)
        # A sharded input may be padded further, to a multiple of its device count.
        inputs = map(interpreter.conform_to_type, args, jaxpr.invars)
        return interpreter.eval_jaxpr(jaxpr, *inputs, zero_padded=True)

    def _get_padded_spec(self, aval: Any, mesh: Any) -> PartitionSpec:
        if aval.sharding.spec.unreduced:
            raise UnsupportedPrimitiveError("a result has unreduced axes")
        shape = self.sizes.get_padded_shape(self.sizes.canonicalize(aval.shape))
        sharding = transfer.fit_sharding(NamedSharding(mesh, aval.sharding.spec), shape)
        spec: PartitionSpec = sharding.spec
        return spec


def _get_shape(aval: Any) -> tuple[Any, ...]:
    return getattr(aval, "shape", ())  # a token has none


def _find_mesh(avals: list[Any]) -> Any:
    shardings = (aval.sharding for aval in avals if hasattr(aval, "sharding"))
    meshes = [jax.sharding.get_abstract_mesh(), *(sharding.mesh for sharding in shardings)]
    return next((mesh for mesh in meshes if not mesh.empty), None)
