"""A step as a pure function of flat lists of arrays, for arguments of one structure."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp

from nnreshape.dynamic_shapes.arguments import Structure
from nnreshape.dynamic_shapes.nnx_state import Graph, Update, call_on_copies, resolve_sharding
from nnreshape.dynamic_shapes.signature import Inputs, unwrap_static
from nnreshape.dynamic_shapes.symbolic_dim import is_symbolic


class CacheMissError(Exception):
    """`jit` began to trace while `probe` was active."""


class _Probe(threading.local):
    is_active = False


probe = _Probe()


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Outputs:
    """Describes the flat results of a call: the arrays, then the leaves of the updated state."""

    structure: Structure
    array_count: int
    update: Update
    state_treedef: Any
    shardings: list[Any] | None

    @cached_property
    def has_only_arrays(self) -> bool:
        return self.structure.has_only_arrays and self.update == Update()

    def write_state(self, graph: Graph, state_leaves: list[Any]) -> Sequence[Any]:
        """Updates the objects of `graph`, and returns the objects among the results."""
        return graph.apply_update(self.update, self.state_treedef.unflatten(state_leaves))


class FlatFunction:
    """Its jitted forms take `(donated, kept, host_values)` and return `(Outputs, leaves)`."""

    def __init__(
        self,
        fun: Callable[..., Any],
        name: str,
        inputs: Inputs,
        out_shardings: Any,
        jit_options: dict[str, Any],
    ) -> None:
        self.name, self.inputs = name, inputs
        self._fun, self._out_shardings, self._jit_options = fun, out_shardings, jit_options
        self._named = self._set_name(self._call_flat)
        self._unconstrained = self.jit(self._named, None)

    def trace(self, values: Sequence[Any]) -> Any:
        return self._unconstrained.trace(*self.inputs.split_exact(values), [])

    def jit_exact(self, values: Sequence[Any]) -> Any:
        """The jitted function with no padding. `out_shardings` may need a trace for `values`."""
        if self._out_shardings is None and self.inputs.shardings is None:
            return self._unconstrained
        return self.jit(self._named, self.trace(values).out_info[0].shardings)

    def jit(self, function: Callable[..., Any], out_shardings: list[Any] | None) -> Any:
        options = dict(self._jit_options)
        if self.inputs.shardings is not None:
            options["in_shardings"] = (*self.inputs.split(self.inputs.shardings), None)
        if out_shardings is not None:
            options["out_shardings"] = None, out_shardings
        named = function if function is self._named else self._set_name(function)
        return jax.jit(named, donate_argnums=0, **options)

    def _set_name(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Logs and profiles then show the user's name for the step."""
        named: Any = partial(function)
        named.__name__ = self.name
        return named  # type: ignore[no-any-return]

    def _call_flat(self, donated: list[Any], kept: list[Any], host_values: Any) -> Any:
        if probe.is_active:
            raise CacheMissError
        inputs = self.inputs
        if inputs.is_plain:
            donated, kept = jax.tree.leaves(donated), jax.tree.leaves(kept)
        values, array_count = inputs.join(donated, kept), inputs.array_count
        arrays: list[Any] = []
        structures: list[Structure] = []

        def call_with_objects(objects: Sequence[Any]) -> list[Any]:
            args, kwargs, receiver = inputs.structure.unflatten(iter(values), iter(objects))
            kwargs = {name: unwrap_static(value) for name, value in kwargs.items()}
            result = self._fun(receiver, *map(unwrap_static, args), **kwargs)
            result_objects: list[Any] = []
            structures.append(Structure.extract(result, arrays, result_objects))
            return result_objects

        donated_state = {index - array_count for index in inputs.donated}
        state_values = values[array_count:]
        update, graph = call_on_copies(
            call_with_objects, inputs.graphdef, state_values, donated_state
        )
        state = graph.get_values()
        shardings = None
        if self._out_shardings is not None or inputs.shardings is not None:
            shardings, result_shardings = structures[0].broadcast_prefix(self._out_shardings)
            entries = inputs.object_shardings, result_shardings
            for path, leaf, value in zip(graph.paths, graph.leaves, state, strict=True):
                sharding = resolve_sharding(entries[path[0]][path[1]], path, leaf)
                shardings += [sharding] * len(jax.tree.leaves(value))
        state_leaves, state_treedef = jax.tree.flatten(state)
        leaves = [jnp.asarray(x) if is_symbolic(x) else x for x in (*arrays, *state_leaves)]
        return Outputs(structures[0], len(arrays), update, state_treedef, shardings), leaves
