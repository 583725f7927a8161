"""Evaluates a jaxpr that was traced with symbolic dimensions, on padded arrays."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp

from nnreshape import compat
from nnreshape.compat import Jaxpr, JaxprEqn, Literal, Var, source_info_util
from nnreshape.dynamic_shapes.context import (
    Rule,
    RuleContext,
    Sizes,
    UnsupportedPrimitiveError,
    get_zero,
    resize_axes,
)
from nnreshape.dynamic_shapes.expansions import Expansions
from nnreshape.dynamic_shapes.rules import RULES, control_flow
from nnreshape.dynamic_shapes.rules.elementwise import ELEMENTWISE
from nnreshape.dynamic_shapes.rules.reduction import get_summed_axes
from nnreshape.dynamic_shapes.rules.shape import preserves_rows
from nnreshape.shapes.sizes import Shape


class Interpreter:
    """Applies a rule to each of `dynamic_eqns`, and binds the other equations unchanged.

    With `auto_sharding`, the jaxpr has Explicit shardings in its types and runs on Auto axes, where
    a rule can move data along a sharded axis.
    """

    def __init__(
        self, sizes: Sizes, dynamic_eqns: Collection[JaxprEqn], auto_sharding: bool = False
    ) -> None:
        self.sizes, self.dynamic_eqns, self.auto_sharding = sizes, dynamic_eqns, auto_sharding
        self._expansions = Expansions(sizes)

    def eval_jaxpr(self, jaxpr: Jaxpr, *args: Any, zero_padded: bool = False) -> list[Any]:
        """With `zero_padded`, the padding of `args` is known to hold zeros."""
        summed_axes: dict[Var, set[int]] = defaultdict(set)
        for eqn in filter(self.dynamic_eqns.__contains__, jaxpr.eqns):
            for var, axes in zip(eqn.invars, self.get_zeroed_axes(eqn), strict=False):
                if isinstance(var, Var):
                    summed_axes[var].update(axes)
        env: dict[Var, Any] = {}
        zeroed: set[Any] = set(jaxpr.invars if zero_padded else ())

        def read(var: Any) -> Any:
            return var.val if isinstance(var, Literal) else env[var]

        def write(variables: Any, values: Any) -> None:
            for var, value in zip(variables, values, strict=True):
                if var in summed_axes and var not in zeroed:
                    axes, zero = sorted(summed_axes[var]), get_zero(var.aval.dtype)
                    env[var] = self.sizes.fill_padding(value, self.get_shape(var), axes, zero)
                    self._expansions.record_masked(env[var], value)
                else:
                    env[var] = value

        write([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *args])
        for eqn in jaxpr.eqns:
            if preserves_rows(eqn, self.sizes) and eqn.invars[0] in zeroed:
                zeroed.update(eqn.outvars)
            write(eqn.outvars, self._eval_eqn(eqn, list(map(read, eqn.invars))))
        return list(map(read, jaxpr.outvars))

    def get_shape(self, var: Any) -> Shape:
        shape: Shape = self.sizes.canonicalize(getattr(var.aval, "shape", ()))
        return shape

    def conform_to_type(self, value: Any, var: Any) -> Any:
        """`padded(a) + padded(b)` can exceed `padded(a + b)`, and a rule may lose a weak type."""
        if not hasattr(var.aval, "weak_type"):  # a token
            return value
        if jax.typeof(value).weak_type != var.aval.weak_type:
            value = compat.set_weak_type(jnp.asarray(value), var.aval.weak_type)
        shape = self.sizes.get_padded_shape(self.get_shape(var))
        return value if jnp.shape(value) == shape else resize_axes(value, dict(enumerate(shape)))

    def get_zeroed_axes(self, eqn: JaxprEqn) -> Sequence[Sequence[int]]:
        return get_summed_axes(eqn)

    def dispatch_eqn(self, eqn: JaxprEqn, args: list[Any]) -> list[Any]:
        if self.auto_sharding:
            return self._eval_with_auto_sharding(eqn, args)
        if eqn in self.dynamic_eqns:
            return self.apply_rule(eqn, eqn.params, args)
        return _as_list(eqn, compat.bind_eqn(eqn, args, eqn.params))

    def record_elementwise(self, result: Any, function: Any, operands: list[Any]) -> None:
        self._expansions.record_op(result, function, operands)

    def _eval_eqn(self, eqn: JaxprEqn, args: list[Any]) -> list[Any]:
        mesh, info = jax.sharding.get_abstract_mesh(), eqn.source_info
        name_stack = source_info_util.current_name_stack() + info.name_stack
        with (
            source_info_util.user_context(info.traceback, name_stack=name_stack),
            eqn.ctx.manager,
            jax.sharding.use_abstract_mesh(mesh) if self.auto_sharding else nullcontext(),
        ):
            try:
                return self.dispatch_eqn(eqn, args)
            except UnsupportedPrimitiveError as error:
                error.eqns.append(eqn)
                raise

    def _eval_with_auto_sharding(self, eqn: JaxprEqn, args: list[Any]) -> list[Any]:
        """Explicit shardings in parameters become constraints on the results."""
        name = eqn.primitive.name
        params = eqn.params | {k: None for k in ("sharding", "out_sharding") if k in eqn.params}
        if is_reshard := name in ("reshard", "sharding_constraint"):
            results = args
        elif eqn in self.dynamic_eqns or name in control_flow.RULES:
            results = self.apply_rule(eqn, params, args)
        else:
            results = _as_list(eqn, compat.bind_eqn(eqn, args, params))
        if is_reshard or eqn.params.get("out_sharding") is not None:
            spec = eqn.outvars[0].aval.sharding.spec  # type: ignore[attr-defined]
            if any(spec.partitions):
                results = [jax.lax.with_sharding_constraint(results[0], jax.P(*spec.partitions))]
        return results

    def apply_rule(
        self, eqn: JaxprEqn, params: dict[str, Any], args: list[Any], rule: Rule | None = None
    ) -> list[Any]:
        if (rule := rule or RULES.get(eqn.primitive.name)) is None:
            raise UnsupportedPrimitiveError("has no rule for a dynamic size")
        context = RuleContext(
            self.sizes,
            eqn,
            {name: self.sizes.canonicalize(value) for name, value in params.items()},
            list(map(self.get_shape, eqn.invars)),
            list(map(self.get_shape, eqn.outvars)),
            self.eval_jaxpr,
            self._expansions.fill_padding,
        )
        # The user's strict promotion settings must not apply to the arithmetic of a rule.
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            results = _as_list(eqn, rule(context, *args))
        results = list(map(self.conform_to_type, results, eqn.outvars))
        if eqn.primitive.name in ELEMENTWISE and len(results) == 1:
            self.record_elementwise(results[0], context.bind, args)
        return results


def _as_list(eqn: JaxprEqn, result: Any) -> list[Any]:
    return list(result) if eqn.primitive.multiple_results else [result]
