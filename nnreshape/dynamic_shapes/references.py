"""Finds the symbolic values that an arbitrary object references, such as a callback's closure."""

import gc
import inspect
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType, NoneType
from typing import Any

import jax
import numpy as np

from nnreshape.compat import Jaxpr, Primitive, Tracer
from nnreshape.dynamic_shapes.call_sites import LIBRARY_PACKAGES
from nnreshape.dynamic_shapes.symbolic_dim import SymbolicScalar

_SCALAR_TYPES = frozenset({NoneType, bool, int, float, complex, str, bytes})
_OPAQUE_TYPES = (
    *(type, ModuleType, CodeType, FrameType, BuiltinFunctionType, np.dtype, np.generic, Primitive),
    *(jax.sharding.Sharding, jax.sharding.Mesh, jax.sharding.AbstractMesh),
)


def find_symbolic_values(root: Any, types: tuple[type, ...] = (SymbolicScalar,)) -> list[Any]:
    """The instances of `types` that are reachable from `root`, other than through modules."""
    found, pending, visited = [], [root], {}
    while pending:
        value = pending.pop()
        if type(value) in _SCALAR_TYPES or id(value) in visited:
            continue
        visited[id(value)] = value  # keeps a temporary alive, or its id could be reused
        if issubclass(type(value), types):
            found.append(value)
        else:
            pending += _get_referents(value)
    return found


def _get_referents(value: Any) -> list[Any]:
    kind = type(value)
    if issubclass(kind, _OPAQUE_TYPES):
        return []
    if issubclass(kind, Tracer):
        return [value.aval]
    if kind is Jaxpr:
        variables = [*value.invars, *(var for eqn in value.eqns for var in eqn.outvars)]
        return [*(var.aval for var in variables), *(eqn.params for eqn in value.eqns)]
    if kind is jax.ShapeDtypeStruct:
        return [value.shape]
    if kind is np.ndarray:
        return list(value.flat) if value.dtype == object else []
    if kind is FunctionType:
        referents = [value.__closure__, value.__defaults__, value.__kwdefaults__]
        if (value.__module__ or "").partition(".")[0] not in LIBRARY_PACKAGES:
            referents += map(value.__globals__.get, value.__code__.co_names)
        return referents
    return [] if inspect.isgenerator(value) else gc.get_referents(value)
