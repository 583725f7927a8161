"""The `where` argument: which axes each mask selects from, and moving its elements first."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnreshape import compat
from nnreshape.dynamic_shapes.arguments import Kind, Structure, is_array
from nnreshape.errors import BatchError, format_value
from nnreshape.shapes.sizes import replace_axis


@dataclass(eq=False)
class Mask:
    """One dimension. A mask of several axes merges them, as NumPy's indexing does."""

    array: Any

    @cached_property
    def count(self) -> jax.Array:
        return jnp.sum(self.array, dtype="int32")

    @cached_property
    def _destinations(self) -> Any:
        """A permutation that moves the selected elements first. None if they are known to be."""
        flat = self.array.reshape(-1)
        if not isinstance(flat, compat.Tracer) and (np.diff(np.asarray(flat, int)) <= 0).all():
            return None
        selected_count, indices = jnp.cumsum(flat, dtype="int32"), lax.iota("int32", flat.size)
        return jnp.where(flat, selected_count - 1, self.count + indices - selected_count)

    @cached_property
    def _sources(self) -> Any:
        indices = lax.iota("int32", self.array.size)
        return jnp.zeros_like(self._destinations).at[self._destinations].set(indices, **_PERMUTING)

    def compact(self, x: jax.Array, axis: int) -> jax.Array:
        """`x` with the axes of the mask, from `axis` on, merged and the selection first."""
        x = x.reshape(*x.shape[:axis], self.array.size, *x.shape[axis + self.array.ndim :])
        return x if self._destinations is None else _permute_axis(x, axis, self._sources)

    def expand(self, y: jax.Array, axis: int) -> jax.Array:
        """The inverse of `compact`, with zeros for the elements that are not selected."""
        y = y if self._destinations is None else _permute_axis(y, axis, self._destinations)
        y = y.reshape(replace_axis(y.shape, axis, *self.array.shape))
        is_valid = lax.broadcast_in_dim(self.array, y.shape, range(axis, axis + self.array.ndim))
        return lax.select(is_valid, y, jnp.zeros_like(y))


_PERMUTING: Any = frozendict(
    unique_indices=True, mode="promise_in_bounds", wrap_negative_indices=False
)


def _permute_axis(x: jax.Array, axis: int, indices: jax.Array) -> jax.Array:
    return x.at[*[slice(None)] * axis, indices].get(**_PERMUTING)


@dataclass(frozen=True)
class _AxisMasks:
    """A leaf of `where`. None skips an axis."""

    arrays: Sequence[Any]


def assign_masks(
    where: Any, structure: Structure, values: Sequence[Any], names: Sequence[str]
) -> dict[int, dict[int, Mask]]:
    """The masks of each flat array that has some, by the axis that they will have.

    `structure` is that of `(args, kwargs, receiver)`.
    """
    args, _, _ = structure.treedef.unflatten(range(len(structure.slots)))
    if type(where) is tuple and len(where) != len(args):
        raise BatchError(
            f"where has {len(where)} entries, but there are {len(args)} positional arguments. Give "
            "one for each. For a mask on each axis of one argument, write where=((rows, columns),)."
        )
    entries = where if type(where) is tuple else [where] * len(args)
    prefix = tuple(_group_masks(entry, arg) for entry, arg in zip(entries, args, strict=True))
    try:
        leaves, _ = structure.broadcast_prefix((prefix, None, None))
    except ValueError:
        raise BatchError(
            f"where={jax.tree.structure(where)} is no prefix of the positional arguments, "
            f"{jax.tree.structure(args)}. Use None for what has no mask."
        ) from None
    masks: dict[int, Mask] = {}
    assigned = {}
    kinds = [kind for _, kind in structure.iterate_paths(Kind.ARRAY)]
    # One mask for all arguments is not meant for the weights of an Equinox module either.
    skipped = (Kind.STATE,) if type(where) is tuple else (Kind.STATE, Kind.FILTERED)
    for index, leaf in enumerate(leaves):
        if leaf is not None and values[index].ndim and kinds[index] not in skipped:
            _check_masks(leaf.arrays, values[index], names[index])
            assigned[index] = {
                axis: masks.setdefault(id(compat.unwrap_vmap(x)), Mask(x))
                for axis, x in enumerate(leaf.arrays)
                if x is not None
            }
    if not masks:
        raise BatchError("where selects from no array. Pass the arrays as positional arguments.")
    return assigned


def _group_masks(entry: Any, argument: Any) -> Any:
    """`entry` with `_AxisMasks` for leaves. A tuple of masks for one array is one leaf."""
    if entry is None:
        return None
    if is_array(entry):
        return _AxisMasks([entry])
    if (
        type(entry) is tuple
        and type(argument) is int
        and all(x is None or is_array(x) for x in entry)
    ):
        return _AxisMasks(entry)
    treedef: Any
    children, treedef = jax.tree.flatten(entry, lambda node: node is not entry)
    parts, expected = jax.tree.flatten(argument, lambda node: node is not argument)
    if type(argument) is int or jax.tree_util.treedef_is_leaf(treedef):
        raise BatchError(
            f"where has {format_value(entry)} for an array. A mask is a boolean array; convert a "
            "list with np.array."
        )
    return treedef.unflatten(map(_group_masks, children, parts)) if treedef == expected else entry


def _check_masks(masks: Sequence[Any], x: Any, name: str) -> None:
    for mask in masks:
        if mask is not None and mask.dtype != bool:
            raise BatchError(
                f"the mask for {name}, of shape {x.shape}, has shape {mask.shape} and dtype "
                f"{mask.dtype}, not bool. For zeros and ones, pass mask.astype(bool).",
                sizes=(x.shape, mask.shape),
            )
    shape: tuple[Any, ...] = ()
    for mask in masks:
        shape += (x.shape[len(shape) : len(shape) + 1] or (None,)) if mask is None else mask.shape
    if any(mask is not None and not mask.ndim for mask in masks) or x.shape[: len(shape)] != shape:
        raise BatchError(
            f"{name} has shape {x.shape}, which does not begin with that of its mask, {shape}. "
            "For an array with no mask, give where an entry for each argument, with None for it.",
            sizes=(x.shape, shape),
        )
