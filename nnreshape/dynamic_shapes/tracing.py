"""Traces a step with symbolic dimensions, and finds what in its jaxpr depends on them."""

import math
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnreshape import compat
from nnreshape.compat import Jaxpr, JaxprEqn
from nnreshape.dynamic_shapes.context import UnsupportedPrimitiveError, is_device_evaluable
from nnreshape.dynamic_shapes.derivatives import TREE_DIFFERENTIATED, extend_jvp_rule
from nnreshape.dynamic_shapes.diagnostics import describe_exception, find_user_line
from nnreshape.dynamic_shapes.dimensions import replace_sizes
from nnreshape.dynamic_shapes.expressions import Atom, Expression, get_variables, make_call
from nnreshape.dynamic_shapes.flat_function import FlatFunction, Outputs
from nnreshape.dynamic_shapes.guards import SymbolicScope
from nnreshape.dynamic_shapes.monitoring import acquire_tool_id, monitor_scope
from nnreshape.dynamic_shapes.overrides import extend_arange, extend_getitem
from nnreshape.dynamic_shapes.references import find_symbolic_values
from nnreshape.dynamic_shapes.rules import control_flow
from nnreshape.dynamic_shapes.signature import DynamicAxes
from nnreshape.dynamic_shapes.symbolic_dim import SymbolicDim, SymbolicScalar, create_dimension
from nnreshape.errors import RecompileWarning

INT32 = np.dtype("int32")
_registration_lock = threading.Lock()


@dataclass(eq=False)
class SymbolicTrace:
    """A jaxpr that is valid for all sizes that satisfy the guards of `scope`."""

    scope: SymbolicScope
    outputs: Outputs
    jaxpr: Jaxpr  # its inputs are the used ones among `(donated, kept)`
    is_used: list[bool]
    original_jaxpr: Jaxpr  # with high-level primitives
    dynamic_eqns: dict[JaxprEqn, frozenset[str]] = field(default_factory=dict)  # and variables
    # Ordered sets, so that every process builds the same program.
    shape_variables: dict[str, None] = field(default_factory=dict)
    host_expressions: dict[tuple[Any, np.dtype[Any]], None] = field(default_factory=dict)


def trace_symbolically(
    function: FlatFunction, scope: SymbolicScope, types: Sequence[Any], axes: DynamicAxes
) -> SymbolicTrace | None:
    """Returns None if the step needs a size's value, which `scope.specialization` then records."""
    dimensions = {name: create_dimension(scope, name) for name in scope.values}
    try:
        with monitor_scope(scope):
            traced = function.trace(_replace_sizes(types, axes, dimensions))
            # High-level primitives run Python on the dimensions when they are expanded.
            jaxpr, is_used = compat.lower_and_prune(traced)
        trace = SymbolicTrace(scope, traced.out_info[0], jaxpr, is_used, traced.jaxpr)
        for value in find_symbolic_values(trace.outputs):
            value.specialize("is stored in a static field or attribute", "Return it as a leaf.")
        _record_sizes(trace, [*dimensions.values(), *_analyze_jaxpr(trace, jaxpr)])
    except Exception as error:
        description, line, hint = describe_exception(error)
        scope.specialize(scope.values, description, hint, line)
        return None
    finally:
        scope.is_open = False
    return None if scope.specialization else trace


def extend_trace(
    trace: SymbolicTrace, function: Callable[..., Any], *avals: Any
) -> tuple[Jaxpr, list[bool]]:
    """Traces `function` with the dimensions of `trace`, which may get further guards."""
    scope, types = trace.scope, jax.tree.map(compat.make_struct, avals)
    scope.is_open = True
    try:
        with monitor_scope(scope):
            jaxpr, is_used = compat.lower_and_prune(jax.jit(function).trace(*types))
        _analyze_jaxpr(trace, jaxpr)
    finally:
        scope.is_open = False
    if scope.specialization:
        raise UnsupportedPrimitiveError(f"has a derivative in which {scope.specialization.cause}")
    return jaxpr, is_used


def iterate_subjaxprs(eqn: JaxprEqn) -> Iterator[Jaxpr]:
    """The bodies of a call, a loop or a branch."""
    if eqn.primitive.name in control_flow.RULES:
        yield from (x for x in _flatten_tuples(eqn.params.values()) if type(x) is Jaxpr)


def is_symbolic_dim_supported() -> bool:
    """Registers `SymbolicDim` at first use. If JAX does not handle it as expected, warns once."""
    with _registration_lock:
        return _register_symbolic_dim()


@cache
def _register_symbolic_dim() -> bool:
    try:
        acquire_tool_id()
        compat.register_dimension_types(SymbolicDim, SymbolicScalar)
        for name in TREE_DIFFERENTIATED:
            compat.wrap_jvp_rule(name, extend_jvp_rule)
        compat.wrap_arange(extend_arange)
        compat.wrap_getitem(extend_getitem)
        _check_registration()
    except Exception as error:
        warnings.warn(
            f"JAX {jax.__version__} does not accept nnreshape's symbolic dimensions ({error!r}), "
            "so batch_jit compiles for each shape, as jit does. Upgrade nnreshape.",
            RecompileWarning,
            skip_file_prefixes=(os.path.dirname(__file__),),
        )
        return False
    return True


def _check_registration() -> None:
    scope = SymbolicScope({"n": 6})
    size = create_dimension(scope, "n")

    def function(x: jax.Array) -> jax.Array:
        return jax.lax.mul(jnp.concatenate([x, x[1:]]), 0.5 * size)

    try:
        x = jax.ShapeDtypeStruct((size,), jnp.result_type(float))  # float64 if x64 is on
        (result,) = jax.make_jaxpr(function)(x).out_avals
    finally:
        scope.is_open = False
    if scope.specialization or result.shape[0].expression != 2 * size.expression - 1:
        raise RuntimeError("a dimension was treated as a constant")


def _replace_sizes(
    types: Sequence[Any], axes: DynamicAxes, sizes: Mapping[str, SymbolicDim]
) -> list[Any]:
    replaced = list(types)
    for index, names in axes.items():
        replaced[index] = types[index].update(shape=replace_sizes(types[index].shape, names, sizes))
    return replaced


def _analyze_jaxpr(trace: SymbolicTrace, jaxpr: Jaxpr) -> list[SymbolicScalar]:
    """Finds the dynamic equations in `jaxpr`, at any depth, and returns the sizes in them."""
    found: dict[int, SymbolicScalar] = {}
    staged: dict[Any, SymbolicScalar] = {}
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        if name == compat.SYMBOLIC_VALUE:
            staged[eqn.outvars[0]] = scalar = eqn.params["scalar"]
            if scalar.scope is trace.scope:
                trace.host_expressions[scalar.expression, jax.typeof(scalar.value).dtype] = None
            trace.dynamic_eqns[eqn] = get_variables(scalar.expression)
            continue
        shapes = [getattr(var.aval, "shape", ()) for var in (*eqn.invars, *eqn.outvars)]
        values: list[Any] = [size for size in chain(*shapes) if type(size) is SymbolicDim]
        is_dynamic = False
        if name in control_flow.RULES:  # the other parameters are derivative rules, which never run
            for body in iterate_subjaxprs(eqn):
                values += _analyze_jaxpr(trace, body)
                is_dynamic |= any(map(trace.dynamic_eqns.__contains__, body.eqns))
            values += [x for x in _flatten_tuples(eqn.params.values()) if type(x) is SymbolicDim]
        else:
            values += [x for x in find_symbolic_values(eqn.params) if x.scope is trace.scope]
        if values or is_dynamic:
            trace.dynamic_eqns[eqn] = get_variables(*{x.expression for x in values})
            found |= {id(value): value for value in values}
        if name == "reshape" and math.prod(shapes[0]) != math.prod(shapes[1]):
            raise TypeError("reshape changes the element count")  # which only lowering checks
        is_forwarding = name in ("convert_element_type", "copy", "stage")
        if is_forwarding and type(source := eqn.invars[0]) is compat.Var and source in staged:
            staged[eqn.outvars[0]] = staged[source]
            _guard_truncation(staged[source], eqn)
    return list(found.values())


def _record_sizes(trace: SymbolicTrace, values: Sequence[Any]) -> None:
    """Records what the interpreter needs in order to bound and to evaluate these sizes."""

    def visit(size: Any) -> None:
        for monomial in size.terms if isinstance(size, Expression) else ():
            for atom in monomial:
                if is_device_evaluable(atom):
                    for argument in atom.arguments:
                        visit(argument)
                elif (atom, INT32) not in trace.host_expressions:
                    trace.host_expressions[atom, INT32] = None
                    trace.shape_variables.update(dict.fromkeys(sorted(get_variables(atom))))

    dimensions = (x for x in values if type(x) is SymbolicDim and x.scope is trace.scope)
    for expression in dict.fromkeys(x.expression for x in dimensions):
        visit(trace.scope.simplify(expression))


def _guard_truncation(scalar: SymbolicScalar, eqn: JaxprEqn) -> None:
    """`jit` may truncate a Python float directly, where this trace rounds it to float32 first."""
    is_truncated = jnp.issubdtype(eqn.params.get("new_dtype", float), jnp.integer)
    if is_truncated and isinstance(scalar.value, float):
        description = f"{scalar.expression} is too close to an integer for float32"
        hint, line = "Round it with math.floor.", find_user_line(compat.get_source_lines(eqn))
        guard: Atom = make_call(_truncates_as_float32, scalar.expression)
        scalar.scope.add_guard(guard, _truncates_as_float32(scalar.value), description, hint)
        if not _truncates_as_float32(scalar.value):
            scalar.scope.specialize(get_variables(guard), description, hint, line)


def _truncates_as_float32(value: float) -> bool:
    return abs(value) < 2**24 and math.trunc(value) == math.trunc(float(np.float32(value)))


def _flatten_tuples(values: Any) -> Iterator[Any]:
    for value in values:
        yield from _flatten_tuples(value) if issubclass(type(value), tuple | list) else [value]
