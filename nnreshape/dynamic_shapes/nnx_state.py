"""Passes the state of NNX objects into a step and back, as `nnx.jit` does, with less work.

`nnx.jit` rebuilds every object after each call. Here, unless the step changes their structure, only
the variables that it changed are written.
"""

import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax

from nnreshape import compat
from nnreshape.dynamic_shapes.arguments import is_nnx_object

CONTEXT_TAG = "nnreshape.batch_jit"
MAX_CACHED_GRAPHS = 8


class Graph(NamedTuple):
    """NNX objects, flattened. A leaf is a variable or a bare array."""

    objects: Sequence[Any]
    graphdef: Any
    # Each begins with 0 for an argument or 1 for a result, and the index of the object.
    paths: Sequence[tuple[Any, ...]]
    leaves: Sequence[Any]

    @classmethod
    def flatten(cls, objects: Sequence[Any]) -> Graph:
        if not objects:
            return EMPTY_GRAPH
        graphdef, state = _get_nnx().flatten((objects, []), graph=True)
        return cls(objects, graphdef, state.paths, state.leaves)

    def copy(self) -> Graph:
        if self.graphdef is None:
            return self
        return Graph.flatten(_get_nnx().unflatten(self.graphdef, self.get_values())[0])

    def get_values(self) -> list[Any]:
        return [x.get_raw_value() if hasattr(x, "get_raw_value") else x for x in self.leaves]

    def apply_update(self, update: Update, values: Sequence[Any]) -> Sequence[Any]:
        """Writes the `values` that a step returned, and returns the objects among its results."""
        if update.graphdef is None:
            for index, value in zip(update.written, values, strict=True):
                self.leaves[index].set_raw_value(value)
            return ()
        nnx = _get_nnx()
        with nnx.update_context(CONTEXT_TAG):
            _flatten_in_context(self.objects, [])
            with nnx.merge_context(CONTEXT_TAG, False) as context:
                results: Sequence[Any] = context.unflatten(update.graphdef, list(values))[1]
        return results


EMPTY_GRAPH = Graph((), None, (), ())


class Update(NamedTuple):
    """Either the indices of the variables that a step wrote, or the whole new structure."""

    written: tuple[int, ...] = ()
    graphdef: Any = None


class GraphCache:
    """Flattens NNX objects several times faster than `nnx.flatten`, if their structure recurs.

    JAX's own flattening visits every attribute and variable too, but records neither sharing nor
    the metadata of variables. With those added it is a fingerprint of the graph.
    """

    def __init__(self) -> None:
        self._entries: list[tuple[Any, Graph]] = []  # `leaves` holds indices among JAX's leaves

    def flatten(self, objects: Sequence[Any]) -> Graph:
        if not objects:
            return EMPTY_GRAPH
        compat.consume_cached_partial()
        fingerprint, leaves = _compute_fingerprint(objects)
        for key, cached in self._entries if fingerprint else ():
            if key == fingerprint:
                variables = [leaves[index] for index in cached.leaves]
                return Graph(objects, cached.graphdef, cached.paths, variables)
        graph = Graph.flatten(objects)
        indices = {id(leaf): index for index, leaf in enumerate(leaves)}
        if fingerprint and all(id(leaf) in indices for leaf in graph.leaves):
            cached = graph._replace(objects=(), leaves=[indices[id(x)] for x in graph.leaves])
            self._entries = [(fingerprint, cached), *self._entries[: MAX_CACHED_GRAPHS - 1]]
        return graph


def call_on_copies(
    function: Callable[[Sequence[Any]], list[Any]],
    graphdef: Any,
    values: list[Any],
    donated: Collection[int],
) -> tuple[Update, Graph]:
    """Calls `function`, which maps objects to the objects among its results, on new objects.

    The returned graph holds the leaves to write back.
    """
    if graphdef is None:
        if not (results := function(())):
            return Update(), EMPTY_GRAPH
        new_graphdef, state = _get_nnx().flatten(([], results), graph=True)
        return Update(graphdef=new_graphdef), Graph((), None, state.paths, state.leaves)
    nnx, initial = _get_nnx(), [jax.tree.flatten(value) for value in values]
    with nnx.update_context(CONTEXT_TAG):
        outer = Graph.flatten(nnx.unflatten(graphdef, values)[0])  # represents the caller's objects
        _flatten_in_context(outer.objects, [])
        with nnx.merge_context(CONTEXT_TAG, True) as context:
            objects, _ = context.unflatten(graphdef, values)
        final = _flatten_in_context(objects, function(objects))
    if final.graphdef == graphdef.with_same_outer_index():
        pairs = enumerate(zip(final.get_values(), initial, strict=True))
        written = [i for i, pair in pairs if i in donated or _has_changed(*pair)]
        if all(_is_plain_variable(outer.leaves[index]) for index in written):
            paths, leaves = ([column[i] for i in written] for column in (final.paths, final.leaves))
            return Update(tuple(written)), Graph((), None, paths, leaves)
    return Update(graphdef=final.graphdef), final


def resolve_sharding(entry: Any, path: tuple[Any, ...], leaf: Any) -> Any:
    """The sharding of `leaf`, from its object's entry of `in_shardings` or `out_shardings`."""
    if isinstance(entry, _get_nnx().StateSharding):
        return entry.map_prefix(path[2:], leaf)
    return entry.get_raw_value() if isinstance(entry, _get_nnx().Variable) else entry


def is_random_state(variable: Any) -> bool:
    return variable is not None and isinstance(variable, _get_nnx().RngState)


def _flatten_in_context(objects: Sequence[Any], results: list[Any]) -> Graph:
    with _get_nnx().split_context(CONTEXT_TAG) as context:
        graphdef, state = context.flatten((objects, results))
    return Graph(objects, graphdef, state.paths, state.leaves)


def _compute_fingerprint(objects: Sequence[Any]) -> tuple[Any, list[Any]]:
    """It is None if the objects have a leaf that is no variable, such as a bare array."""
    visited: dict[int, int] = {}
    annotations: list[Any] = []

    def is_leaf(node: Any) -> bool:
        if not is_nnx_object(node):
            return False
        if id(node) in visited:
            annotations.append(visited[id(node)])
            return True
        visited[id(node)] = len(visited)
        is_variable = hasattr(type(node), "get_raw_value")
        annotations.append((type(node), dict(node.get_metadata())) if is_variable else None)
        return is_variable

    leaves, treedef = jax.tree.flatten(objects, is_leaf)
    if len(leaves) != len(annotations) - annotations.count(None):
        return None, leaves
    return (treedef, annotations), leaves


def _has_changed(value: Any, initial: tuple[list[Any], Any]) -> bool:
    leaves, treedef = jax.tree.flatten(value)
    return treedef != initial[1] or any(a is not b for a, b in zip(leaves, initial[0], strict=True))


def _is_plain_variable(leaf: Any) -> bool:
    return isinstance(leaf, _get_nnx().Variable) and not isinstance(leaf.get_raw_value(), jax.Ref)


def _get_nnx() -> Any:
    """Called only once an NNX object exists, so that `import nnreshape` does not import Flax."""
    return sys.modules["flax.nnx"]
