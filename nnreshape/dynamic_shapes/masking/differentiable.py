"""An interpreter whose padded program can be differentiated afterwards.

The padding of a cotangent may hold NaN, just as that of a value may. So wherever the transpose of
an equation would move padding into valid elements, the tangent of its result is masked. That
changes no value, and in reverse mode it costs one select.

Where the sizes are not active (another branch, or a scan past its length), nothing at all is valid.
Under `vmap` the rows then still share their weights, which must get no NaN either. A *shared* value
is one that depends on no selected element, and this never selects on a shared operand of a product,
which would copy the weights for each row.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from nnreshape import compat
from nnreshape.compat import JaxprEqn
from nnreshape.dynamic_shapes.context import (
    UnsupportedPrimitiveError,
    get_zero,
)
from nnreshape.dynamic_shapes.expressions import is_dynamic
from nnreshape.dynamic_shapes.interpreter import Interpreter
from nnreshape.dynamic_shapes.masking.counts import CountSizes
from nnreshape.dynamic_shapes.rules import callbacks, control_flow, reduction
from nnreshape.dynamic_shapes.rules.elementwise import ELEMENTWISE
from nnreshape.shapes.sizes import Shape

# The transposes of these keep padding in the padding.
_SEPARABLE = frozenset(
    [
        "copy",
        "name",
        "reduce_max",
        "reduce_min",
        "reduce_sum",
        "sharding_constraint",
        "squeeze",
        "stop_gradient",
        "transpose",
    ]
)
# These are linear in their first operand, so no value in the padding enters their transposes.
_LINEAR = frozenset(
    [
        "broadcast_in_dim",
        "dynamic_slice",
        "gather",
        "nnreshape_linear_op",
        "reshape",
        "rev",
        "slice",
        "split",
        "tile",
    ]
)
_PRODUCTS = frozenset({"conv_general_dilated", "dot_general", "ragged_dot_general"})

type ControlRule = Callable[..., list[Any]]  # (interpreter, context, *padded inputs)


class DifferentiableInterpreter(Interpreter):
    """With `is_linear`, the jaxpr computes tangents, which are transposed as they are."""

    sizes: CountSizes

    def __init__(
        self,
        sizes: CountSizes,
        branch: Any,
        rules: dict[str, ControlRule],
        shared: dict[int, Any],
        is_linear: bool = False,
    ) -> None:
        super().__init__(sizes, branch.trace.dynamic_eqns)
        self.branch, self._rules, self._shared, self._is_linear = branch, rules, shared, is_linear

    def replace(self, sizes: CountSizes, is_linear: bool = False) -> DifferentiableInterpreter:
        is_linear |= self._is_linear
        return DifferentiableInterpreter(sizes, self.branch, self._rules, self._shared, is_linear)

    def mark_shared(self, values: Collection[Any]) -> None:
        self._shared.update({id(value): value for value in values})

    def is_shared(self, value: Any) -> bool:
        return id(value) in self._shared or not isinstance(value, compat.Tracer)

    def mask_tangent(self, x: Any, shape: Shape) -> Any:
        if not _is_differentiable(x) or (mask := self._compute_mask(x, shape)) is None:
            return x
        return lax.select(mask, x, jnp.zeros_like(x) if self._is_linear else lax.stop_gradient(x))

    def mask_value(self, x: Any, shape: Shape) -> Any:
        if (mask := self._compute_mask(x, shape)) is None:
            return x
        return lax.select(mask, x, jnp.full_like(x, get_zero(x.dtype)))

    def get_zeroed_axes(self, eqn: JaxprEqn) -> Sequence[Sequence[int]]:
        if eqn.primitive.name in _PRODUCTS:  # the transposes sum over the other axes
            return [range(var.aval.ndim) for var in eqn.invars[:2]]  # type: ignore[attr-defined]
        return super().get_zeroed_axes(eqn)

    def record_elementwise(self, *_: Any) -> None:
        """The masks of `expansions` have other derivatives."""

    def dispatch_eqn(self, eqn: JaxprEqn, args: list[Any]) -> list[Any]:
        name, is_active = eqn.primitive.name, self.sizes.is_active
        if name == "fft" and 0 in self.get_shape(eqn.outvars[0]):
            args = lax.stop_gradient(args)  # JAX's transpose would divide by the length
        if eqn not in self.dynamic_eqns and not (eqn.effects and is_active is not None):
            if all(map(self.is_shared, args)):
                self.mark_shared(results := super().dispatch_eqn(eqn, args))
                return results
            if is_active is None:
                return super().dispatch_eqn(eqn, args)
        if name in self._rules:
            return self.apply_rule(eqn, eqn.params, args, partial(self._rules[name], self))
        if name in control_flow.RULES or name in callbacks.RULES:
            return self.apply_rule(eqn, eqn.params, args)
        if eqn.effects:
            raise UnsupportedPrimitiveError("has a side effect, and some counts would skip it")
        in_shapes, out_shapes = (list(map(self.get_shape, x)) for x in (eqn.invars, eqn.outvars))
        if name in ELEMENTWISE and len(out_shapes) == 1:
            operands = [
                self._broadcast_operand(*x, out_shapes[0])
                for x in zip(args, in_shapes, strict=True)
            ]
            return super().dispatch_eqn(eqn, operands)
        if name in _SEPARABLE:
            return super().dispatch_eqn(eqn, args)
        if name not in _LINEAR:
            args = [self._protect_operand(name, *x) for x in zip(args, in_shapes, strict=True)]
        if name == "ragged_dot_general":  # JAX cannot `vmap` it over rows that share their weights
            rule = partial(reduction.eval_ragged_dot, is_dense=True)
            results = self.apply_rule(eqn, eqn.params, args, rule)
        else:
            results = super().dispatch_eqn(eqn, args)
        return list(map(self.mask_tangent, results, out_shapes))

    def _compute_mask(self, x: Any, shape: Shape) -> Any:
        mask = self.sizes.compute_mask(jnp.shape(x), shape, range(len(shape)))
        return self.sizes.is_active if mask is None else mask

    def _broadcast_operand(self, x: Any, shape: Shape, out_shape: Shape) -> Any:
        """The transpose of an implicit broadcast is a sum, so the mask must come after it."""
        sizes = zip(shape or [1] * len(out_shape), out_shape, strict=True)
        is_broadcast = any(is_dynamic(size) and not is_dynamic(own) for own, size in sizes)
        is_exposed = self.is_shared(x) and self.sizes.is_active is not None
        if not _is_differentiable(x) or not (is_broadcast or is_exposed):
            return x
        return self.mask_tangent(
            jnp.broadcast_to(x, self.sizes.get_padded_shape(out_shape)), out_shape
        )

    def _protect_operand(self, name: str, x: Any, shape: Shape) -> Any:
        if not _is_differentiable(x):
            return x
        if name in _PRODUCTS and (self.is_shared(x) or any(map(is_dynamic, shape))):
            return x  # see `get_zeroed_axes`
        return self.mask_tangent(x, shape) if self.is_shared(x) else self.mask_value(x, shape)


def _is_differentiable(x: Any) -> bool:
    return isinstance(x, compat.Tracer) and jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)
