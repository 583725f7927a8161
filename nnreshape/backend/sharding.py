"""Shardings for reshapes on Explicit meshes, where JAX rejects many that need no communication.

A mesh axis is one digit of the flat row-major index, and its weight is the number of blocks above
it. A reshape moves no element, so each digit keeps its weight. No data crosses devices if each
digit is still the next leading digit of some axis.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import jax
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from nnreshape.errors import ReshapeError, ShardingError
from nnreshape.shapes.sizes import Shape, divide_sizes, make_nonnegative, multiply_sizes

type Sharding = NamedSharding | PartitionSpec


class ShardedAxisError(Exception):
    """JAX rejects an op along `mesh_axis`. `translate_errors` restates this for the user."""

    def __init__(self, mesh_axis: str) -> None:
        self.mesh_axis = mesh_axis


def get_sharding(x: jax.Array) -> NamedSharding:
    """The sharding in the type of `x`, which names Explicit mesh axes only."""
    sharding: NamedSharding = jax.typeof(x).sharding
    return sharding


def get_partitions(x: jax.Array, whole: Iterable[int] = ()) -> tuple[Any, ...]:
    """For each axis of `x`, the Explicit mesh axes that it is sharded over.

    Raises unless each device holds the `whole` of the given axes.
    """
    sharding = get_sharding(x)
    spec = list(sharding.spec.partitions)
    for axis in whole:
        for name in get_mesh_axes(spec[axis]):
            if sharding.mesh.shape[name] > 1:
                raise ShardedAxisError(name)
        spec[axis] = None
    return tuple(spec)


def _drop_reduced_axes(sharding: NamedSharding) -> NamedSharding:
    return sharding.update(spec=PartitionSpec(*sharding.spec.partitions))


def sum_unreduced(x: jax.Array) -> jax.Array:
    """The same value with no reduced or unreduced axes, which few operations support."""
    sharding = get_sharding(x)
    if not (sharding.spec.reduced or sharding.spec.unreduced):
        return x
    with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
        summed: jax.Array = jax.sharding.reshard(x, _drop_reduced_axes(sharding))
    return summed


def reshape(x: jax.Array, shape: Shape) -> jax.Array:
    if x.shape == (shape := tuple(map(make_nonnegative, shape))):
        return x
    sharding = get_sharding(x)
    if AxisType.Explicit not in sharding.mesh.axis_types:
        return lax.reshape(x, shape)
    names, unassigned = _assign_mesh_axes(x, shape)
    if unassigned is not None:
        with _catch_sharded_axis(unassigned):
            return lax.reshape(x, shape)
    # Passed even when all None: under vmap a sharded batch axis is hidden, yet JAX would raise.
    spec = sharding.spec.update(partitions=[tuple(axis) or None for axis in names])
    return lax.reshape(x, shape, out_sharding=sharding.update(spec=spec))


@contextmanager
def _catch_sharded_axis(mesh_axis: str) -> Iterator[None]:
    try:
        yield
    except ReshapeError:
        raise
    except Exception as error:  # JAX's class is private, and sometimes a bare AssertionError
        raise ShardedAxisError(mesh_axis) from error


def catch_sharded_axes(x: jax.Array, axes: Iterable[int]) -> AbstractContextManager[None]:
    """For ops that move elements along `axes` of `x`, which JAX rejects if one is sharded."""
    entries = get_partitions(x)
    names = [name for axis in axes for name in get_mesh_axes(entries[axis])]
    return _catch_sharded_axis(names[0]) if names else nullcontext()


def apply_locally(
    operation: Callable[[jax.Array], jax.Array], x: jax.Array, spec: Sequence[Any]
) -> jax.Array:
    """An `operation` that needs no communication to give `spec`, though JAX cannot infer that."""
    sharding = get_sharding(x)
    if AxisType.Explicit not in sharding.mesh.axis_types:
        return operation(x)
    with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
        axes, target = sharding.mesh.explicit_axes, sharding.update(spec=PartitionSpec(*spec))
        y: jax.Array = jax.sharding.auto_axes(operation, axes=axes, out_sharding=target)(x)
    return y


def take(x: jax.Array, indices: jax.Array, axis: int) -> jax.Array:
    """As `jnp.take`, for a vector of indices in range. The other axes keep their sharding."""
    sharding, spec = get_sharding(x), PartitionSpec(*get_partitions(x, whole=[axis]))
    explicit = AxisType.Explicit in sharding.mesh.axis_types
    return x.at[(*[slice(None)] * axis, indices)].get(
        mode="promise_in_bounds",
        wrap_negative_indices=False,
        out_sharding=sharding.update(spec=spec) if explicit else None,
    )


def unify_shardings(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """The arrays in one sharding. A replicated one, such as a class token, follows."""
    arrays = list(map(sum_unreduced, arrays))
    sharded = [x for x in arrays if any(get_partitions(x))]
    if not sharded:
        return arrays
    target = get_sharding(sharded[0])
    for other in map(get_sharding, sharded):
        if other.spec != target.spec:
            raise ShardingError(
                f"one array is sharded by {target.spec}, and another by {other.spec}. "
                "Give them one sharding with jax.sharding.reshard.",
                sharding=other.spec,
            )
    with jax.sharding.use_abstract_mesh(target.mesh.abstract_mesh):
        return [jax.sharding.reshard(x, target) for x in arrays]


@contextmanager
def translate_errors(x: jax.Array) -> Iterator[None]:
    """Restates a `ShardedAxisError` in terms of the user's input `x`."""
    try:
        yield
    except ShardedAxisError as error:
        raise _make_sharding_error(x, error.mesh_axis) from error.__cause__


def _make_sharding_error(x: jax.Array, mesh_axis: str) -> ShardingError:
    """Names the axis of the user's input, not that of an intermediate."""
    axis = next(
        (i for i, entry in enumerate(get_partitions(x)) if mesh_axis in get_mesh_axes(entry)), None
    )
    return ShardingError(
        f"{'an axis' if axis is None else f'axis {axis}'} is sharded over the mesh axis "
        f"{mesh_axis!r}, and the result would need data from other devices. Replicate that axis "
        "first with jax.sharding.reshard, or give reshape or Reshape an out_sharding.",
        axis=axis,
        mesh_axis=mesh_axis,
        sharding=get_sharding(x).spec,
    )


def compute_with_sharding(
    compute: Callable[[jax.Array], jax.Array], x: jax.Array, shape: Shape, sharding: Sharding
) -> jax.Array:
    """`compute(x)`, which has `shape`, under `sharding`. XLA selects the communication."""
    x = sum_unreduced(x)
    try:
        target = _bind_to_mesh(sharding, x)
        summed = _drop_reduced_axes(target)
        summed.shard_shape(shape)  # raises unless the mesh axes divide the sizes
        if AxisType.Explicit not in target.mesh.axis_types:
            result: jax.Array = lax.with_sharding_constraint(compute(x), target)
            return result
        if get_sharding(x).mesh.empty and isinstance(target.mesh, Mesh):
            x = jax.device_put(x, target.update(spec=PartitionSpec()))  # gives jit the devices
        with jax.sharding.use_abstract_mesh(target.mesh.abstract_mesh):
            result = jax.sharding.auto_axes(compute, out_sharding=summed)(x)
            # Given unreduced axes, auto_axes would leave the whole value on each device.
            result = result if target == summed else jax.sharding.reshard(result, target)
        return result
    except Exception as error:
        raise ShardingError(
            f"out_sharding={sharding} does not fit a result of shape {shape}: {error}",
            sharding=sharding,
        ) from error


def _bind_to_mesh(sharding: Sharding, x: jax.Array) -> NamedSharding:
    if isinstance(sharding, NamedSharding):
        return sharding
    for mesh in (jax.sharding.get_abstract_mesh(), get_sharding(x).mesh):
        if not mesh.empty:
            return NamedSharding(mesh, sharding)
    raise ValueError("it names no mesh. Pass a NamedSharding, or call jax.set_mesh first.")


def get_mesh_axes(entry: Any) -> tuple[str, ...]:
    """The names in one entry of a PartitionSpec."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def _assign_mesh_axes(x: jax.Array, new: Shape) -> tuple[list[list[str]], str | None]:
    """The mesh axes on each axis of `new`, and the first mesh axis that cannot be assigned."""
    old, spec = x.shape, get_partitions(x)
    names: list[list[str]] = [[] for _ in new]
    if 0 in old:  # Nothing to send, and no weights to compare. An empty batch axis stays sharded.
        for axis, (entry, before, after) in enumerate(zip(spec, old, new, strict=False)):
            if before == after == 0:
                names[axis] += get_mesh_axes(entry)
        return names, None
    devices = get_sharding(x).mesh.shape
    for source, entry in enumerate(spec):
        weight = multiply_sizes(old[:source])
        for name in get_mesh_axes(entry):
            for axis, size in enumerate(new):
                taken = [devices[other] for other in names[axis]]
                if (
                    multiply_sizes([*new[:axis], *taken]) == weight
                    and divide_sizes([size], [*taken, devices[name]]) is not None
                    and (size == 1) == (old[source] == 1)
                ):
                    names[axis].append(name)
                    break
            else:
                if devices[name] > 1:  # a mesh axis of one device can simply be dropped
                    return names, name
            weight = multiply_sizes([weight, devices[name]])
    return names, None
