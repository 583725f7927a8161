"""Derivatives of products and running extrema along a dynamic axis.

JAX differentiates these by a binary tree, which needs a static length. So the operand is extended
with the identity to a power of two, and one trace serves all the lengths up to it.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from nnreshape.compat import is_symbolic_dim
from nnreshape.dynamic_shapes.rules.reduction import get_identity
from nnreshape.dynamic_shapes.symbolic_dim import SymbolicDim, find_static_bound

# The name of each primitive, and of its monoid.
TREE_DIFFERENTIATED = frozendict(
    reduce_prod="prod", cumprod="prod", cummax="max", cummin="min", cumlogsumexp="logsumexp"
)


def extend_jvp_rule(name: str, jvp_rule: Callable[..., Any]) -> Callable[..., Any]:
    def compute_jvp(primals: Any, tangents: Any, **params: Any) -> Any:
        (x,), is_reversed = primals, params.get("reverse", False)
        axes = params["axes"] if "axes" in params else [params["axis"]]
        config = [(0, 0, 0)] * x.ndim
        dynamic_axes = [a for a in axes if type(x.shape[a]) is SymbolicDim]
        other_axes = [a for a in range(x.ndim) if a not in axes and type(x.shape[a]) is SymbolicDim]
        if "axes" in params and other_axes:  # JAX's rule converts the whole shape to integers
            mapped = other_axes[-1]
            inner = params | {"axes": tuple(axis - (axis > mapped) for axis in axes)}
            out_axis = mapped - sum(axis < mapped for axis in axes)
            return jax.vmap(lambda *xs: compute_jvp(*xs, **inner), mapped, out_axis)(
                primals, tangents
            )
        if not any(is_symbolic_dim(x.shape[axis]) for axis in dynamic_axes):
            return jvp_rule(primals, tangents, **params)
        for axis in dynamic_axes:
            width = find_static_bound(x.shape[axis]) - x.shape[axis]
            config[axis] = (width, 0, 0) if is_reversed else (0, width, 0)
        identity = get_identity(TREE_DIFFERENTIATED[name], x.dtype)
        x, tangent = jax.jvp(lambda x: lax.pad(x, identity, config), (x,), tuple(tangents))
        results = jvp_rule((x,), (tangent,), **params)
        if "axes" in params:
            return results
        cropping = [(-low, -high, 0) for low, high, _ in config]
        return tuple(lax.pad(y, jax.numpy.zeros((), y.dtype), cropping) for y in results)

    return compute_jvp
