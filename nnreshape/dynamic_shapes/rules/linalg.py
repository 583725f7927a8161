"""Matrix decompositions and solvers, over dynamic batch axes or on matrices of dynamic size."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from nnreshape.dynamic_shapes.context import Rule, RuleContext, Sizes, require_static
from nnreshape.dynamic_shapes.expressions import is_dynamic
from nnreshape.shapes.sizes import Shape

BATCHED_ONLY = """
    cholesky_update eig eigh geqp3 hessenberg ormqr schur symmetric_product tridiagonal
    tridiagonal_solve
"""


def _bind_batched(
    context: RuleContext, args: Sequence[jax.Array], batch_ndim: int, **overrides: Any
) -> Any:
    """An iterative solver may not converge on arbitrary values, so padding repeats entry 0."""

    def fill_batch_padding(x: jax.Array, shape: Shape) -> Any:
        first = x[(slice(1),) * batch_ndim]
        return context.sizes.fill_padding(x, shape, range(batch_ndim), first)

    filled = map(fill_batch_padding, args, context.in_shapes)
    return context.bind(*filled, **overrides)


def _eval_batched(context: RuleContext, *args: jax.Array) -> Any:
    batch_ndim = max(map(len, context.in_shapes)) - 2
    shapes = (*context.in_shapes, *context.out_shapes)
    require_static((size for shape in shapes for size in shape[batch_ndim:]), "decomposes")
    return _bind_batched(context, args, batch_ndim)


def _fill_matrix_padding(sizes: Sizes, x: jax.Array, shape: Shape, value: Any) -> Any:
    return sizes.fill_padding(x, shape, (x.ndim - 2, x.ndim - 1), value)


def _extend_with_identity(sizes: Sizes, x: jax.Array, shape: Shape) -> Any:
    """The block diagonal matrix of `x` and the identity, whose factors are block diagonal too."""
    return _fill_matrix_padding(sizes, x, shape, jnp.eye(x.shape[-2], x.shape[-1], dtype=x.dtype))


def _eval_triangular_factorization(context: RuleContext, x: jax.Array) -> Any:
    """A row of zeros never becomes a pivot, so a tall matrix may have dynamic rows too."""
    (shape,) = context.in_shapes
    if shape[-2] != shape[-1]:
        return _eval_tall(context, x)
    return _bind_batched(context, [_extend_with_identity(context.sizes, x, shape)], x.ndim - 2)


def _eval_triangular_solve(context: RuleContext, a: jax.Array, b: jax.Array) -> Any:
    a = _extend_with_identity(context.sizes, a, context.in_shapes[0])
    b = _fill_matrix_padding(context.sizes, b, context.in_shapes[1], 0)
    return _bind_batched(context, [a, b], a.ndim - 2)


def _eval_pivots_to_permutation(context: RuleContext, pivots: jax.Array) -> Any:
    sizes, axis = context.sizes, pivots.ndim - 1
    no_swaps = jnp.arange(pivots.shape[axis])
    pivots = sizes.fill_padding(pivots, context.in_shapes[0], [axis], no_swaps)
    size = sizes.get_padded_size(context.params["permutation_size"])
    return _bind_batched(context, [pivots], axis, permutation_size=size)


def _eval_tall(context: RuleContext, x: jax.Array, *rest: jax.Array) -> Any:
    """Rows of zeros change no Householder reflection, so a tall matrix may have dynamic rows."""
    columns = (shape[-1] for shape in (*context.in_shapes, *context.out_shapes[:1]))
    require_static(columns, "decomposes")
    x = _fill_matrix_padding(context.sizes, x, context.in_shapes[0], 0)
    return _bind_batched(context, [x, *rest], x.ndim - 2)


def _eval_svd(context: RuleContext, x: jax.Array) -> Any:
    """Zeros add only zero singular values, but they can change the signs of singular vectors."""
    (shape,) = context.in_shapes
    if context.params["compute_uv"] or not any(map(is_dynamic, shape[-2:])):
        return _eval_batched(context, x)
    return _bind_batched(context, [_fill_matrix_padding(context.sizes, x, shape, 0)], x.ndim - 2)


RULES: dict[str, Rule] = {
    **dict.fromkeys(BATCHED_ONLY.split(), _eval_batched),
    **dict.fromkeys(("cholesky", "lu"), _eval_triangular_factorization),
    **dict.fromkeys(("geqrf", "householder_product", "qr"), _eval_tall),
    "lu_pivots_to_permutation": _eval_pivots_to_permutation,
    "svd": _eval_svd,
    "triangular_solve": _eval_triangular_solve,
}
