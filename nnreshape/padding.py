"""Pads batches on the host, to a few sizes, so that a step compiles a few times."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from nnreshape.buckets import Buckets
from nnreshape.compat import Tracer
from nnreshape.errors import BatchError, InvalidShapeError, annotate_errors, format_value
from nnreshape.shapes.sizes import replace_axis
from nnreshape.validation.arguments import ShapeLike, as_integer, resolve_axis
from nnreshape.validation.values import as_number, can_represent

RAGGED_HINT = "To stack sequences of different lengths, use pad_sequences."


def pad_batch[Batch](
    batch: Batch,
    axis: int = 0,
    buckets: ShapeLike | None = None,
    multiple_of: int = 1,
    *,
    fill: Any = None,
) -> tuple[Batch, NDArray[np.bool_]]:
    """Pads every array in a pytree to the next bucket size, on the host, compiling nothing.

    Args:
        batch: A pytree of NumPy or JAX arrays that agree in length along `axis`.
        axis: The axis to pad: 1 for time-major data or for sequence lengths.
        buckets: The sizes to pad to. By default `multiple_of` times a power of two, at least 16.
        multiple_of: Rounds each bucket up to a multiple of this, such as a device count.
        fill: `"repeat"` for the last valid row, a number, or a pytree of these that matches the
            top of the batch. It is required off axis 0, where a repeat could mark padding as valid
            in an attention mask; there a key that it omits gets 0. On axis 0 the default is
            `"repeat"`: zeros would work for a masked loss, but they turn its gradients to NaN when
            they pass through a norm.

    Returns:
        The pytree with padded NumPy arrays, and a boolean vector that is true for valid rows.

    Raises:
        BatchError: The batch is empty or traced, its lengths disagree, no bucket holds it, or
            `fill` is missing or does not suit it.
        AxisError: An array has no such axis.
        InvalidShapeError: Another argument is malformed.
        TypeError: A leaf is no array.

    >>> padded, mask = pad_batch(np.array([7, 8, 9]), buckets=(4, 8))
    >>> padded, mask
    (array([7, 8, 9, 9]), array([ True,  True,  True, False]))
    """
    with annotate_errors("pad_batch"):
        axis, sizes = as_integer(axis, "axis"), Buckets.validate(buckets, multiple_of)
        arrays, tree = flatten_with_names(batch, "batch", is_array_like)
        hint = RAGGED_HINT if _contains_list(batch) else ""
        for name, array in arrays.items():
            check_array(array, name, hint)
        axes = {name: resolve_axis(axis, array.ndim, name) for name, array in arrays.items()}
        size = get_common_length(
            [(name, array.shape[axes[name]]) for name, array in arrays.items()],
            f"along axis {axis}, ",
            hint or "Leave out of the batch what has no batch axis.",
        )
        if fill is None and axis != 0:
            raise BatchError(
                f"axis={axis} needs a fill. Within a sequence use a number, or one for each array, "
                "as in fill={'ids': 0, 'labels': -100}. For whole samples use fill='repeat'."
            )
        bucket = sizes.find_bucket(size)
        default = "repeat" if axis == 0 else 0
        entries = broadcast_prefix(
            default if fill is None else fill, batch, default, "fill", "the batch"
        )
        fills = map(as_fill, entries)
        padded = [
            _pad_axis(array, axes[name], bucket, leaf_fill, name)
            for (name, array), leaf_fill in zip(arrays.items(), fills, strict=True)
        ]
    mask = np.zeros(bucket, bool)
    mask[:size] = True
    return jax.tree.unflatten(tree, padded), mask


def get_common_length(lengths: Sequence[tuple[str, int]], prefix: str, hint: str) -> int:
    if not lengths:
        raise BatchError("there is no array with an axis to pad.")
    first, size = lengths[0]
    for name, other in lengths:
        if other != size:
            raise BatchError(
                f"{prefix}{first} has length {size} but {name} has {other}. {hint}",
                sizes=(size, other),
            )
    return size


def _pad_axis(array: Any, axis: int, size: int, fill: Any, name: str) -> Any:
    """A new array on the host, `size` long on this axis. PRNG keys stay a JAX array."""
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):  # NumPy cannot hold keys
        data = _pad_axis(jax.random.key_data(array), axis, size, fill, name)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    array = np.asarray(array)
    padded = allocate_array(replace_axis(array.shape, axis, size), array.dtype)
    rows, valid = padded.swapaxes(0, axis), array.swapaxes(0, axis)
    if fill == "repeat" and not len(valid):
        raise BatchError(f"{name} is empty, so there is no row to repeat. Skip it.", size=0)
    check_fill(rows.dtype, fill, name)
    rows[: len(valid)] = valid
    rows[len(valid) :] = valid[-1:] if fill == "repeat" else fill
    return padded


def allocate_array(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    try:
        return np.empty(shape, dtype)
    except MemoryError, ValueError:
        raise BatchError(f"{shape} does not fit in memory. Use a smaller bucket.") from None


def check_fill(dtype: Any, fill: Any, name: str) -> None:
    if fill != "repeat" and not can_represent(dtype, fill):
        raise BatchError(
            f"{name} has dtype {dtype}, which cannot hold the fill {format_value(fill)}. "
            "Convert it, or give it a fill of its own.",
            value=fill,
        )


def broadcast_prefix(prefix: Any, tree: Any, default: Any, option: str, name: str) -> list[Any]:
    """The entry of `prefix` for each leaf of `tree`. A key that a dict omits gets `default`."""

    def add_defaults(entry: Any, node: Any) -> Any:
        if isinstance(entry, dict) and isinstance(node, dict) and entry.keys() <= node.keys():
            completed = copy.copy(node)  # of the same class
            completed.update(
                {key: add_defaults(entry.get(key, default), node[key]) for key in node}
            )
            return completed
        if type(entry) is type(node) is tuple and len(entry) == len(node):
            return tuple(map(add_defaults, entry, node))
        return entry

    try:
        entries = jax.tree.broadcast(add_defaults(prefix, tree), tree, is_leaf=_is_none)
    except ValueError:
        raise BatchError(
            f"{option}={format_value(prefix)} does not match the top of {name}, "
            f"{jax.tree.structure(tree)}."
        ) from None
    pairs = zip(*(jax.tree.leaves(x, _is_none) for x in (entries, tree)), strict=True)
    return [entry for entry, leaf in pairs if leaf is not None]


def _is_none(value: object) -> bool:
    return value is None


def as_fill(value: Any) -> Any:
    if isinstance(value, str) and value != "repeat":
        raise InvalidShapeError(f"fill must be 'repeat' or a number, not {format_value(value)}.")
    return value if isinstance(value, str) else as_number(value, "fill")


def is_array_like(node: object) -> bool:
    """Also true for a pytree that is one array, such as a sparse matrix."""
    is_wrapper = hasattr(type(node), "__jax_array__")  # such as nnx.Variable
    return hasattr(node, "shape") and hasattr(node, "dtype") and not is_wrapper


def flatten_with_names(
    tree: Any, root: str, is_leaf: Callable[[Any], bool]
) -> tuple[dict[str, Any], Any]:
    leaves, structure = jax.tree.flatten_with_path(tree, is_leaf)
    return {f"{root}{jax.tree_util.keystr(path)}": leaf for path, leaf in leaves}, structure


def _contains_list(tree: Any) -> bool:
    return any(map(_is_list, jax.tree.leaves(tree, _is_list)))


def _is_list(value: object) -> bool:
    return isinstance(value, list)


def check_array(array: Any, name: str, hint: str = "") -> None:
    if isinstance(array, Tracer):
        raise BatchError(f"{name} is traced. Pad before the jitted step, not inside it.")
    if not isinstance(array, np.ndarray | jax.Array) or isinstance(array, np.ma.MaskedArray):
        problem = f"only plain arrays can be padded, and {name} is {type(array).__name__}."
        raise TypeError(f"{problem} {hint}".strip())
