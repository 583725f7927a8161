"""Primitives that hold a jaxpr. `batch_jit` is not differentiated afterwards, so they inline it."""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, Sharding

from nnreshape.dynamic_shapes.context import Rule, RuleContext, UnsupportedPrimitiveError
from nnreshape.dynamic_shapes.expressions import is_dynamic


def _eval_call(param_name: str, context: RuleContext, *args: Any) -> list[Any]:
    return context.eval_jaxpr(context.params[param_name], *args)


def _eval_jit(context: RuleContext, *args: Any) -> list[Any]:
    params = context.params
    if any(layout is not None for layout in (*params["in_layouts"], *params["out_layouts"])):
        raise UnsupportedPrimitiveError("has a layout for its arguments or results")
    inputs = map(_constrain_sharding, args, params["in_shardings"])
    outputs = context.eval_jaxpr(params["jaxpr"], *inputs)
    return list(map(_constrain_sharding, outputs, params["out_shardings"]))


def _constrain_sharding(x: Any, sharding: Any) -> Any:
    if not isinstance(sharding, Sharding):
        return x
    if not isinstance(sharding, NamedSharding) or sharding.memory_kind not in (None, "device"):
        raise UnsupportedPrimitiveError(f"has the sharding {sharding}")
    # Explicit axes run as Auto ones, on the mesh that the interpreter has set.
    return lax.with_sharding_constraint(
        x, sharding.spec if sharding.mesh.explicit_axes else sharding
    )


def _eval_remat(context: RuleContext, *args: Any) -> list[Any]:
    """As JAX lowers it: an optimization barrier makes XLA recompute instead of reusing."""
    flags = context.params["prevent_cse"]
    flags = flags if isinstance(flags, tuple) else (flags,) * len(args)
    if context.params["differentiated"] and any(flags):
        outputs = iter(lax.optimization_barrier(list(compress(args, flags))))
        args = tuple(next(outputs) if flag else arg for arg, flag in zip(args, flags, strict=True))
    return context.eval_jaxpr(context.params["jaxpr"], *args)


def _eval_linear_solve(context: RuleContext, *args: Any) -> list[Any]:
    lengths = context.params["const_lengths"]
    constants = args[lengths.matvec + lengths.vecmat :][: lengths.solve]
    return context.eval_jaxpr(context.params["jaxprs"].solve, *constants, *args[sum(lengths) :])


def _eval_cond(context: RuleContext, index: jax.Array, *args: Any) -> Any:
    branches = [partial(context.eval_jaxpr, branch, *args) for branch in context.params["branches"]]
    if (platforms := context.params.get("branches_platforms")) is None:
        return lax.switch(index, branches)
    pairs = zip(platforms, branches, strict=True)
    by_platform = {name: branch for names, branch in pairs for name in names or ["default"]}
    return lax.platform_dependent(**by_platform)


def _eval_while(context: RuleContext, *args: Any) -> Any:
    params = context.params
    cond_end = params["cond_nconsts"]
    body_end = cond_end + params["body_nconsts"]
    # Under vmap the predicate has an entry for each mapped index.
    shape = context.sizes.canonicalize(params["cond_jaxpr"].out_avals[0].shape)
    axes = range(len(shape))

    def eval_predicate(carry: list[Any]) -> Any:
        (predicate,) = context.eval_jaxpr(params["cond_jaxpr"], *args[:cond_end], *carry)
        if context.sizes.is_active is not None:  # the loop may not terminate on padding
            predicate &= context.sizes.is_active
        return context.sizes.fill_padding(jnp.asarray(predicate), shape, axes, False)

    def eval_body(carry: list[Any]) -> list[Any]:
        updated = context.eval_jaxpr(params["body_jaxpr"], *args[cond_end:body_end], *carry)
        if not shape:
            return updated
        is_active, pairs = eval_predicate(carry), zip(updated, carry, strict=True)
        return [lax.select(lax.broadcast_in_dim(is_active, a.shape, axes), a, b) for a, b in pairs]

    return lax.while_loop(lambda carry: eval_predicate(carry).any(), eval_body, [*args[body_end:]])


def split_scan_operands(context: RuleContext, args: Sequence[Any]) -> tuple[Any, list[Any], Any]:
    """The constants, the initial carry and the scanned operands."""
    end = _count_unscanned(context.in_shapes, context.params["jaxpr"].in_avals)
    start = end - _count_unscanned(context.out_shapes, context.params["jaxpr"].out_avals)
    return args[:start], list(args[start:end]), args[end:]


def _eval_scan(context: RuleContext, *args: Any) -> list[Any]:
    sizes, params = context.sizes, context.params
    body, length, reverse = params["jaxpr"], params["length"], params["reverse"]
    constants, initial_carry, xs = split_scan_operands(context, args)
    carry_count = len(initial_carry)

    def eval_body(carry: list[Any], x: Any) -> tuple[list[Any], list[Any]]:
        outputs = context.eval_jaxpr(body, *constants, *carry, *x)
        return outputs[:carry_count], outputs[carry_count:]

    if not is_dynamic(length):
        carry, ys = lax.scan(eval_body, initial_carry, xs, length, reverse, params["unroll"])
        return [*carry, *ys]

    def eval_iteration(iteration: jax.Array, state: Any) -> Any:
        index = logical_length - 1 - iteration if reverse else iteration
        carry, y = eval_body(state[0], [lax.dynamic_index_in_dim(x, index, 0, False) for x in xs])
        pairs = zip(state[1], y, strict=True)
        return carry, [lax.dynamic_update_index_in_dim(ys, y, index, 0) for ys, y in pairs]

    # The loop stops at the logical length, so padding costs no iterations.
    logical_length = sizes.get_logical_size(length)
    ys_types = zip(context.out_shapes[carry_count:], body.out_avals[carry_count:], strict=True)
    ys = [jnp.zeros(sizes.get_padded_shape(shape), aval.dtype) for shape, aval in ys_types]
    carry, ys = lax.fori_loop(0, logical_length, eval_iteration, (initial_carry, ys))
    return [*carry, *ys]


def _count_unscanned(shapes: list[Any], body_avals: list[Any]) -> int:
    """A scanned operand has one axis more than its counterpart in the body."""
    return sum(len(shape) == aval.ndim for shape, aval in zip(shapes, body_avals, strict=True))


CALLS = ("composite", "custom_jvp_call", "custom_vjp_call", "eval_jaxpr")
RULES: dict[str, Rule] = {
    **dict.fromkeys(CALLS, partial(_eval_call, "call_jaxpr")),
    "cond": _eval_cond,
    "custom_linear_solve": _eval_linear_solve,
    "custom_vmap_call": partial(_eval_call, "call"),
    "jit": _eval_jit,
    "remat2": _eval_remat,
    "scan": _eval_scan,
    "while": _eval_while,
}
