"""What counts as an array, and how NumPy data reaches JAX without aliasing its owner's buffer."""

import math
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from nnreshape.compat import is_symbolic_dim
from nnreshape.errors import format_value
from nnreshape.validation.values import can_represent

ALIGNMENT = 64  # XLA's CPU backend adopts a buffer at such an address, and copies any other


class WrapsArray(Protocol):
    def __jax_array__(self) -> Any: ...


type ArrayLike = jax.typing.ArrayLike | WrapsArray
type Input = jax.Array | NDArray[Any]


def as_input(x: Any) -> Input:
    if isinstance(x, jax.Array):
        return x
    if isinstance(x, np.ndarray | np.generic) and not isinstance(x, np.ma.MaskedArray):
        number = jnp.issubdtype(x.dtype, jnp.number) and x.dtype.kind != "m"
        if not number and x.dtype not in (bool, jax.dtypes.float0):
            raise TypeError(f"JAX has no arrays of dtype {x.dtype}. Convert the input to numbers.")
        return np.asarray(x)
    if isinstance(x, bool | int | float | complex):
        if not can_represent(jax.dtypes.canonicalize_dtype(type(x)), x):
            raise _make_overflow_error(x, jax.dtypes.canonicalize_dtype(type(x)))
        return jnp.asarray(x)
    if isinstance(x, jax.Ref):
        raise TypeError("expected an array, not a jax.Ref. Read its value with ref[...].")
    if hasattr(type(x), "__jax_array__") and not is_symbolic_dim(x):  # such as nnx.Param
        return as_input(x.__jax_array__())
    raise TypeError(
        f"expected a JAX or NumPy array, not {type(x).__name__}. Convert it with jnp.asarray, "
        "or use jax.tree.map for a pytree of arrays."
    )


def get_jax_dtype(x: Input) -> Any:
    """The dtype that `x` has as a JAX array: native byte order, and 32 bits unless x64 is on."""
    if isinstance(x, jax.Array):
        return x.dtype
    return jax.dtypes.canonicalize_dtype(x.dtype if x.dtype.isnative else x.dtype.newbyteorder())


def _make_overflow_error(value: object, dtype: Any) -> TypeError:
    hint = "Scale the data or convert it yourself"
    if not jax.config.read("jax_enable_x64"):
        hint += ", or turn on x64: jax.config.update('jax_enable_x64', True)"
    return TypeError(
        f"{format_value(value)} does not fit {dtype}, which JAX would store it as. {hint}."
    )


def copy_if_mutable(x: Input) -> Input:
    """JAX may alias a NumPy buffer, or read it after the call has returned, whatever it is told."""
    if not isinstance(x, np.ndarray):
        return x
    copy = allocate_aligned(x.shape, get_jax_dtype(x))
    copy_checked(x, copy)
    return copy


def allocate_aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    raw = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % ALIGNMENT)


def copy_checked(source: NDArray[Any], target: NDArray[Any]) -> None:
    """Copies, and may round. Raises if an integer would wrap around or a float would overflow."""
    if target.itemsize == source.itemsize or not source.size:
        np.copyto(target, source, casting="unsafe")
        return
    if source.dtype.kind in "iu":
        for extreme in (source.min().item(), source.max().item()):
            if not can_represent(target.dtype, extreme):
                raise _make_overflow_error(extreme, target.dtype)
    try:
        with np.errstate(over="raise"):
            np.copyto(target, source, casting="unsafe")
    except FloatingPointError:
        finite = source[np.isfinite(source)]
        raise _make_overflow_error(finite[abs(finite).argmax()].item(), target.dtype) from None
