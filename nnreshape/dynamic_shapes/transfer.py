"""Pads the arrays that go into a step, and unpads those that come out.

`jnp.pad` and `y[:n]` compile once for each size, and are asynchronous. A copy through host memory
compiles nothing, and blocks. The caller selects by `max_host_bytes`.
"""

import hashlib
import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from nnreshape import compat
from nnreshape.backend.sharding import get_mesh_axes
from nnreshape.dynamic_shapes.context import get_zero
from nnreshape.errors import BatchError
from nnreshape.runtime.inputs import (
    allocate_aligned,
    as_input,
    copy_checked,
    copy_if_mutable,
    get_jax_dtype,
)


def bind_to_mesh(sharding: Any, option: str) -> Any:
    """For a `PartitionSpec`, the sharding on the mesh that is set."""
    if not isinstance(sharding, PartitionSpec):
        return sharding
    mesh = jax.sharding.get_mesh()
    names = {name for entry in sharding.partitions for name in get_mesh_axes(entry)}
    if mesh.empty or not names <= set(mesh.axis_names):
        raise BatchError(
            f"{option}={sharding} names no axis of a mesh that is set. "
            "Call jax.set_mesh first, or pass a NamedSharding."
        )
    return NamedSharding(mesh, sharding)


def count_shards(sharding: Any, axis: int) -> int:
    if not isinstance(sharding, NamedSharding) or axis >= len(sharding.spec.partitions):
        return 1
    return math.prod(sharding.mesh.shape[n] for n in get_mesh_axes(sharding.spec.partitions[axis]))


def replicate_axes(sharding: Any, axes: Iterable[int]) -> Any:
    if not isinstance(sharding, NamedSharding) or not (axes := set(axes)):
        return sharding
    entries = [None if i in axes else entry for i, entry in enumerate(sharding.spec.partitions)]
    return sharding.update(spec=sharding.spec.update(partitions=entries))


def fit_sharding(sharding: Any, shape: tuple[int, ...]) -> Any:
    """`sharding` with each axis replicated whose shard count does not divide its size."""
    return replicate_axes(
        sharding, (i for i, n in enumerate(shape) if n % count_shards(sharding, i))
    )


def pad_array(x: Any, shape: tuple[int, ...], sharding: Any, max_host_bytes: float) -> Any:
    """`x` extended with zeros to `shape`, under `sharding`, or else on the devices that hold it."""
    if sharding is None and type(x) is compat.ArrayImpl and x.shape == shape:
        return x
    if sharding is None and isinstance(x, jax.Array) and x.committed:
        sharding = fit_sharding(x.sharding, shape)
    if isinstance(x, jax.ShapeDtypeStruct):
        return x.update(shape=shape, sharding=sharding or fit_sharding(x.sharding, shape))
    if not isinstance(x, jax.Array):  # copied even if full, since JAX may read it after the call
        x = _pad_on_host(as_input(x), shape)
    elif x.shape != shape and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        data = jax.random.key_data(x)
        data = pad_array(data, shape + data.shape[x.ndim :], None, max_host_bytes)
        x = jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    elif x.shape != shape and _is_copied_on_host(x, max_host_bytes):
        x = _pad_on_host(np.asarray(x), shape)
    elif x.shape != shape:
        x = _pad_on_device(_replicate_resized_axes(x, shape), shape)
    return x if sharding is None else _put_array(x, sharding)


def unpad_array(
    y: jax.Array, shape: tuple[int, ...], spec: PartitionSpec | None, max_host_bytes: float
) -> jax.Array:
    """The leading `shape` of `y`, sharded by `spec` or else as `y` is, where the sizes divide."""
    sharding: Any = y.sharding if y.committed else None
    if spec is not None and isinstance(sharding, NamedSharding):
        sharding = sharding.update(spec=spec)
    sharding = fit_sharding(sharding, shape)
    if y.shape == shape:
        return y if spec is None or sharding is None else _put_array(y, sharding)
    if jnp.issubdtype(y.dtype, jax.dtypes.prng_key):
        data = jax.random.key_data(y)
        data = unpad_array(data, shape + data.shape[y.ndim :], spec, max_host_bytes)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(y))
    if not y.is_fully_addressable or not _is_copied_on_host(y, max_host_bytes):
        y = _replicate_resized_axes(y, shape)
    if _is_copied_on_host(y, max_host_bytes):
        valid = np.asarray(y)[tuple(map(slice, shape))]
        # JAX may adopt the view, which would keep all of the padded buffer alive.
        return _put_array(valid if 2 * valid.size >= y.size else copy_if_mutable(valid), sharding)
    y = _slice_on_device(y, shape)
    return y if sharding is None else _put_array(y, sharding)


def check_processes_agree(arrays: Iterable[Any]) -> None:
    """Each process contributes only its shards of an array, so all must pass the same one.

    `jax.device_put` compares whole arrays, which compiles once for each shape.
    """
    local = [x for x in arrays if getattr(x, "is_fully_addressable", True)]
    if not local:
        return
    digest = hashlib.sha256()
    for x in local:
        is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        array = np.ascontiguousarray(jax.random.key_data(x) if is_key else x)
        digest.update(repr((array.shape, array.dtype)).encode())
        digest.update(array.reshape(-1).view(np.uint8))
    digests = compat.process_allgather(np.frombuffer(digest.digest(), np.uint32))
    if (digests != digests[0]).any():
        raise BatchError(
            "the processes passed different host arrays. Pass the same whole batch in each, or "
            "combine their parts with jax.make_array_from_process_local_data."
        )


def _pad_on_host(x: Any, shape: tuple[int, ...]) -> Any:
    padded = allocate_aligned(shape, get_jax_dtype(x))
    valid = tuple(map(slice, x.shape))
    copy_checked(x, padded[valid])
    for axis, size in enumerate(x.shape):
        if size < shape[axis]:
            padded[*valid[:axis], size:] = get_zero(padded.dtype)
    return padded


def _is_copied_on_host(x: jax.Array, max_host_bytes: float) -> bool:
    is_whole = x.is_fully_addressable or x.is_fully_replicated
    return is_whole and not x.weak_type and x.nbytes <= max_host_bytes


def _put_array(x: Any, sharding: Any) -> jax.Array:
    if sharding is None or sharding.is_fully_addressable or isinstance(x, jax.Array):
        result: jax.Array = jax.device_put(x, sharding)
        return result
    return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)


def _replicate_resized_axes(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    resized = [axis for axis, size in enumerate(shape) if size != x.shape[axis]]
    sharding = replicate_axes(x.sharding, resized)
    return x if sharding == x.sharding else _put_array(x, sharding)


@partial(jax.jit, static_argnums=1)
def _pad_on_device(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    config = [(0, padded - size, 0) for size, padded in zip(x.shape, shape, strict=True)]
    return jax.lax.pad(x, jnp.full_like(x, get_zero(x.dtype), shape=()), config)


@partial(jax.jit, static_argnums=1)
def _slice_on_device(y: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jax.lax.slice(y, (0,) * y.ndim, shape)
