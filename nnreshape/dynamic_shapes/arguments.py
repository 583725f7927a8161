"""Flattens the arguments or results of a step into arrays, NNX objects and a static structure."""

import inspect
import sys
from collections.abc import Callable, Iterator
from enum import Enum
from functools import lru_cache, partial
from itertools import islice
from typing import Any, NamedTuple

import jax
import numpy as np

from nnreshape.validation.values import ExactValue


class Kind(Enum):
    ARRAY = "is passed to jit"
    FUNCTION = "is static if it is a leaf"
    OBJECT = "is an NNX object or variable, which is updated in place"
    STATE = "is an nnx.State, which has no batch axis"
    FILTERED = "is an Equinox module, in which only arrays are traced"
    MIXED = "is an argument of mask_inputs, in which only arrays are traced"

    __hash__ = object.__hash__  # Enum's own is written in Python


@jax.tree_util.register_static
class StaticArgument(ExactValue):
    """An argument that was declared static, as a pytree with no leaves."""

    def __init__(self, value: Any) -> None:
        hash(value)  # as for jit: a change to a mutable one would go unnoticed
        super().__init__(value)


class Structure(NamedTuple):
    """A pytree without its arrays and objects. A slot is a kind, a static value or a structure."""

    treedef: Any
    slots: tuple[Any, ...]
    kind: Kind = Kind.ARRAY

    @classmethod
    def extract(
        cls, tree: Any, arrays: list[Any], objects: list[Any], kind: Kind = Kind.ARRAY
    ) -> Structure:
        """Appends the arrays and the NNX objects of `tree` to `arrays` and `objects`."""
        leaves, treedef = jax.tree.flatten(tree, _LEAF_PREDICATES[kind])
        slots: list[Any] = []
        for leaf in leaves:
            slot: Any = classify_type(type(leaf))
            is_filtered = kind is Kind.FILTERED or (kind is Kind.MIXED and slot is Kind.ARRAY)
            if slot is Kind.FUNCTION or (is_filtered and not is_array(leaf)):
                slot = ExactValue(leaf)
            elif slot is Kind.ARRAY:
                arrays.append(leaf)
            elif slot is Kind.OBJECT:
                objects.append(leaf)
            else:
                slot = cls.extract(leaf, arrays, objects, slot)
            slots.append(slot)
        return cls(treedef, tuple(slots), kind)

    @property
    def has_only_arrays(self) -> bool:
        return self.slots.count(Kind.ARRAY) == len(self.slots)

    def match_arrays(self, tree: Any) -> list[Any] | None:
        """The leaves of `tree` if it has this structure, of only arrays. No loop is in Python."""
        if not self.has_only_arrays:
            return None
        leaves, treedef = jax.tree.flatten(tree)
        kinds = {classify_type(cls) for cls in set(map(type, leaves))}
        return leaves if treedef == self.treedef and kinds <= {Kind.ARRAY} else None

    def unflatten(self, arrays: Iterator[Any], objects: Iterator[Any]) -> Any:
        if self.has_only_arrays:
            return self.treedef.unflatten(islice(arrays, len(self.slots)))

        def get_leaf(slot: Any) -> Any:
            if isinstance(slot, Kind):
                return next(arrays if slot is Kind.ARRAY else objects)
            return slot.value if isinstance(slot, ExactValue) else slot.unflatten(arrays, objects)

        return self.treedef.unflatten(map(get_leaf, self.slots))

    def broadcast_prefix(self, prefix: Any) -> tuple[list[Any], list[Any]]:
        """The entry of the pytree `prefix` for each array, and for each object."""
        is_special = _LEAF_PREDICATES[self.kind] or (lambda node: False)
        placeholders = self.treedef.unflatten(range(len(self.slots)))
        entries = jax.tree.broadcast(prefix, placeholders, lambda x: x is None or is_special(x))
        for_arrays, for_objects = [], []
        for slot, entry in zip(self.slots, self.treedef.flatten_up_to(entries), strict=True):
            if isinstance(slot, Structure):
                nested_arrays, nested_objects = slot.broadcast_prefix(entry)
                for_arrays += nested_arrays
                for_objects += nested_objects
            elif isinstance(slot, Kind):
                (for_arrays if slot is Kind.ARRAY else for_objects).append(entry)
        return for_arrays, for_objects

    def iterate_paths(self, leaf_kind: Kind) -> Iterator[tuple[tuple[Any, ...], Kind]]:
        """The key path of each array or object, and the kind of the structure that holds it."""
        placeholders = self.treedef.unflatten(range(len(self.slots)))
        for path, index in jax.tree.leaves_with_path(placeholders):
            if isinstance(slot := self.slots[index], Structure):
                yield from ((path + suffix, kind) for suffix, kind in slot.iterate_paths(leaf_kind))
            elif slot is leaf_kind:
                yield path, self.kind


def _classify_type(cls: type) -> Kind:
    # Whoever passes such an object has imported its library.
    nnx, equinox = sys.modules.get("flax.nnx"), sys.modules.get("equinox")
    if nnx and issubclass(cls, (nnx.Pytree, nnx.Variable)):
        return Kind.OBJECT
    if nnx and issubclass(cls, nnx.State):
        return Kind.STATE
    if equinox and issubclass(cls, equinox.Module):
        return Kind.FILTERED
    return Kind.FUNCTION if any("__call__" in vars(base) for base in cls.__mro__) else Kind.ARRAY


classify_type: Callable[[type], Kind] = lru_cache(maxsize=1024)(_classify_type)


def is_nnx_object(node: Any) -> bool:
    return classify_type(type(node)) is Kind.OBJECT


def extract_receiver(fun: Callable[..., Any]) -> tuple[Callable[..., Any], Any]:
    """`fun` with an NNX object that it is bound to as an explicit first argument, and that object.

    A closure over the object would keep the weights that it had at the first call.
    """
    if isinstance(fun, partial):
        call, receiver = extract_receiver(fun.func)
        args, keywords = fun.args, fun.keywords
        return lambda self, *more, **kw: call(self, *args, *more, **keywords | kw), receiver
    if inspect.ismethod(fun) and is_nnx_object(fun.__self__):
        return fun.__func__, fun.__self__
    if is_nnx_object(fun):
        return type(fun).__call__, fun
    return lambda _, /, *args, **kwargs: fun(*args, **kwargs), None


def _is_special(node: Any) -> bool:
    return classify_type(type(node)) not in _PYTREE_KINDS


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


_PYTREE_KINDS = (Kind.ARRAY, Kind.FUNCTION)
_LEAF_PREDICATES = {
    Kind.ARRAY: _is_special,
    Kind.STATE: is_nnx_object,
    Kind.FILTERED: None,
    Kind.MIXED: _is_special,
}
