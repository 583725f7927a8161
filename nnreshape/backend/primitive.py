"""Binds a primitive of our own for a linear op that a CPU kernel runs faster, and only for that.

The kernels use layout constraints, which `jax.export` rejects and the partitioner gathers around.
Only a lowering rule can tell whether either applies. A primitive also gives the backward pass and
`vmap` kernels of their own. Under a transformation that has no rule for it, it decomposes.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.sharding import AxisType

from nnreshape import compat
from nnreshape.backend import sharding
from nnreshape.backend.cpu_kernels import Kernel, is_narrow_float
from nnreshape.shapes.sizes import Shape, Size

MIN_KERNEL_BYTES = 2**16  # a smaller array stays in the cache in any order
TYPICAL_SIZE = 64  # for a symbolic size, until `batch_jit` binds the op again with its padded size

_is_portable = jax.make_user_context(False)


class LinearOp(Protocol):
    @property
    def input_shape(self) -> Shape: ...
    @property
    def output_shape(self) -> Shape: ...
    @property
    def preserves_padding(self) -> bool:
        """Whether the padding that `batch_jit` adds to a symbolic axis stays padding."""

    def lower_portably(self, x: jax.Array, shape: Shape) -> jax.Array:
        """The result in `shape`, by standard primitives that run on any platform."""

    def get_adjoint(self) -> LinearOp: ...
    def add_batch_axis(self, size: Size) -> Any: ...
    def map_sizes(self, function: Callable[[Shape], Shape]) -> Any: ...
    def select_cpu_kernel(self, dtype: Any, shape: Shape) -> Kernel | None:
        """For a result that is read in `shape`, or None if the portable form is as fast."""


class DuplicatingOp(LinearOp, Protocol):
    def sum_copies(self, y: jax.Array) -> jax.Array: ...
    def select_cpu_sum_kernel(self) -> Kernel | None: ...


@dataclass(frozen=True)
class SumOfCopies:
    """The adjoint of `op`: for each input element of `op`, the sum of its copies."""

    op: DuplicatingOp

    @property
    def input_shape(self) -> Shape:
        return self.op.output_shape

    @property
    def output_shape(self) -> Shape:
        return self.op.input_shape

    @property
    def preserves_padding(self) -> bool:
        return self.op.preserves_padding

    def lower_portably(self, x: jax.Array, shape: Shape) -> jax.Array:
        return sharding.reshape(self.op.sum_copies(widen_floats(x)).astype(x.dtype), shape)

    def get_adjoint(self) -> LinearOp:
        return self.op

    def add_batch_axis(self, size: Size) -> SumOfCopies:
        return SumOfCopies(self.op.add_batch_axis(size))

    def map_sizes(self, function: Callable[[Shape], Shape]) -> SumOfCopies:
        return SumOfCopies(self.op.map_sizes(function))

    def select_cpu_kernel(self, dtype: Any, shape: Shape) -> Kernel | None:
        kernel = self.op.select_cpu_sum_kernel()
        return kernel and (lambda y: kernel(widen_floats(y)).astype(dtype))


@contextmanager
def portable() -> Iterator[None]:
    """Within this context, nnreshape emits only standard JAX primitives.

    Use it around a tool that reads a finished jaxpr, such as an ONNX converter. Functions that
    `jit` has seen are traced again. The values are the same, and large copies on a CPU slower.

    >>> with portable():
    ...     jaxpr = jax.make_jaxpr(Patchify(16))(jnp.zeros((8, 224, 224, 3)))
    >>> [eqn.primitive.name for eqn in jaxpr.eqns]
    ['reshape', 'transpose', 'reshape']
    """
    with _is_portable(True):
        yield


def apply_linear_op(x: jax.Array, op: LinearOp, shape: Shape) -> jax.Array:
    """`op` applied to `x`, in `shape`."""
    if not _can_bind(x) or not _has_kernel(x, op, shape):
        return op.lower_portably(x, shape)
    bind = partial(_bind, op=op, shape=shape)
    if AxisType.Explicit not in sharding.get_sharding(x).mesh.axis_types:
        return bind(x)
    # On an Explicit mesh, the result must have the sharding that the portable form would give.
    spec = jax.eval_shape(partial(op.lower_portably, shape=shape), x).sharding.spec
    return sharding.apply_locally(bind, x, spec.partitions)


def select_kernel(op: LinearOp, dtype: Any, shape: Shape) -> Kernel | None:
    count = max(math.prod(op.input_shape), math.prod(op.output_shape))
    if count * dtype.itemsize < MIN_KERNEL_BYTES or jax.dtypes.itemsize_bits(dtype) < 8:
        return None
    return op.select_cpu_kernel(dtype, shape)


def widen_floats(x: jax.Array) -> jax.Array:
    """Narrow floats are summed in float32, as `jnp.sum` does. In bfloat16, 256 + 1 is 256."""
    return x.astype(jnp.float32) if is_narrow_float(x.dtype) else x


def with_float32_tangents(
    function: Kernel, x: jax.Array, tangent_fn: Kernel | None = None
) -> jax.Array:
    """`function(x)` for a linear function that copies elements, so that its gradient sums them.

    Only tangents are widened, since a conversion could change the bits of `x`. `tangent_fn` is an
    equivalent function whose transpose is preferable.
    """
    if not is_narrow_float(x.dtype) and not (tangent_fn and jnp.issubdtype(x.dtype, jnp.inexact)):
        return function(x)

    def compute_jvp(primals: Any, tangents: Any) -> Any:
        tangent = (tangent_fn or function)(widen_floats(*tangents))
        return wrapped(*primals), tangent.astype(dtype)

    wrapped: Any = jax.custom_jvp(function)
    wrapped.defjvp(compute_jvp)
    dtype = x.dtype  # a closure over `x` would leak a tracer
    result: jax.Array = wrapped(x)
    return result


def _can_bind(x: jax.Array) -> bool:
    x_sharding = sharding.get_sharding(x)
    meshes = x_sharding.mesh, jax.sharding.get_abstract_mesh()
    return (
        not _is_portable.value
        # Asking for the backend would initialize it, after which the device count cannot be set.
        and (not compat.backends_are_initialized() or jax.default_backend() == "cpu")
        and all(mesh.size <= 1 and not mesh.manual_axes for mesh in meshes)
        and not (x_sharding.spec.reduced or x_sharding.spec.unreduced)
        and not jnp.issubdtype(x.dtype, jax.dtypes.extended)
        and compat.supports_custom_primitives(x)
    )


def _has_kernel(x: jax.Array, op: LinearOp, shape: Shape) -> bool:
    """Whether `op` or its adjoint will have a kernel, once any enclosing `vmap` is applied."""
    if not op.preserves_padding or 0 in (*x.shape, *shape):
        return False
    source = x.shape
    for size in compat.get_vmap_sizes():
        op, source, shape = op.add_batch_axis(size), (size, *source), (size, *shape)
    op = op.map_sizes(_estimate_shape)
    if select_kernel(op, x.dtype, _estimate_shape(shape)):
        return True
    is_differentiable = jnp.issubdtype(x.dtype, jnp.inexact)
    return is_differentiable and bool(
        select_kernel(op.get_adjoint(), x.dtype, _estimate_shape(source))
    )


def _estimate_shape(shape: Shape) -> Shape:
    return tuple(size if type(size) is int else TYPICAL_SIZE for size in shape)


def _decompose(x: jax.Array, *, op: LinearOp, shape: Shape) -> jax.Array | None:
    return None if _can_bind(x) else op.lower_portably(x, shape)


def _transpose(y: jax.Array, source: Shape, *, op: LinearOp, shape: Shape) -> jax.Array:
    return apply_linear_op(y, op.get_adjoint(), source)


def _batch(x: jax.Array, *, op: LinearOp, shape: Shape) -> jax.Array:
    return apply_linear_op(x, op.add_batch_axis(x.shape[0]), (x.shape[0], *shape))


def _lower(x: jax.Array, is_single_cpu: bool, *, op: LinearOp, shape: Shape) -> jax.Array:
    kernel = is_single_cpu and select_kernel(op, x.dtype, shape)
    return kernel(x).reshape(shape) if kernel else op.lower_portably(x, shape)


_bind = compat.define_linear_primitive(
    "nnreshape_linear_op", decompose=_decompose, transpose=_transpose, batch=_batch, lower=_lower
)
