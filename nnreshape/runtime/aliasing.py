"""`copy=False`: a second `jax.Array` on the same memory.

JAX has no such operation. On the CPU, NumPy can view a JAX buffer and JAX can adopt NumPy's view
of it. While both arrays live, donating either one makes XLA copy, so neither changes the other.
"""

from typing import Any
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from nnreshape.compat import Tracer
from nnreshape.errors import CopyRequiredError
from nnreshape.runtime.inputs import ALIGNMENT, Input, get_jax_dtype
from nnreshape.shapes.sizes import Shape

# The first NumPy view of each buffer. A view of each new array would keep all its ancestors alive.
_root_views: WeakValueDictionary[object, NDArray[Any]] = WeakValueDictionary()


def alias_buffer(x: Input, shape: Shape) -> jax.Array:
    if obstacle := _find_aliasing_obstacle(x):
        raise _make_aliasing_error(obstacle)
    with jax.transfer_guard("allow"):
        if isinstance(x, jax.Array):
            address, device = x.unsafe_buffer_pointer(), x.sharding if x.committed else None
            # Unlike np.asarray, __array__ raises rather than aborts if another thread deletes x.
            host = _root_views.setdefault((address, x.dtype, x.size), x.__array__())
        else:
            address, device, host = x.ctypes.data, None, x
        result: jax.Array = jax.device_put(host.reshape(shape), device, may_alias=True)
    # JAX promises only that it may alias.
    if not isinstance(result, Tracer) and result.unsafe_buffer_pointer() != address:
        raise _make_aliasing_error("JAX would not adopt the buffer on this device")
    return result


def _find_aliasing_obstacle(x: Input) -> str | None:
    if jnp.issubdtype(x.dtype, jax.dtypes.extended):
        return "the input holds PRNG keys"
    if jax.dtypes.itemsize_bits(x.dtype) < 8 and x.dtype != bool:
        return f"{x.dtype} is packed into less than a byte"
    if not jax.sharding.get_abstract_mesh().empty:
        return "a mesh is set"
    if (dtype := jax.dtypes.canonicalize_dtype(get_jax_dtype(x))) != x.dtype:
        return f"JAX converts {x.dtype} to {dtype}"
    if isinstance(x, np.ndarray):
        if not x.flags.c_contiguous:
            return f"the NumPy input is not row-major and contiguous (byte strides {x.strides})"
        if x.ctypes.data % ALIGNMENT:
            return f"the NumPy input is not aligned to {ALIGNMENT} bytes"
        return None
    if isinstance(x.sharding, jax.NamedSharding) or x.sharding.num_devices > 1:
        return "the input is sharded over a mesh"
    if (platform := x.device.platform) != "cpu":  # type: ignore[union-attr]
        return f"the input is on a {platform} device, and only CPU buffers can be shared"
    if jax.typeof(x).weak_type:
        return "the input is weakly typed, which the result would not be"
    if x.format.layout.major_to_minor != tuple(range(x.ndim)):  # type: ignore[attr-defined]
        return "the input's layout is not row-major"
    return None


def _make_aliasing_error(obstacle: str) -> CopyRequiredError:
    return CopyRequiredError(
        f"the buffer cannot be shared: {obstacle}. Drop copy=False, or let reshape reuse a JAX "
        "array's buffer with donate=True."
    )
