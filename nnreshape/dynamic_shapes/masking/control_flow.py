"""Rules for the primitives whose derivatives would be lost if their bodies were inlined."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax

from nnreshape import compat
from nnreshape.dynamic_shapes.context import RuleContext, UnsupportedPrimitiveError
from nnreshape.dynamic_shapes.masking.differentiable import ControlRule
from nnreshape.dynamic_shapes.masking.differentiable import DifferentiableInterpreter as Interpreter
from nnreshape.dynamic_shapes.regions import split_region
from nnreshape.dynamic_shapes.rules import control_flow
from nnreshape.dynamic_shapes.tracing import extend_trace
from nnreshape.errors import BatchError


def _eval_remat(interpreter: Interpreter, context: RuleContext, *args: Any) -> Any:
    params = context.params
    if params["differentiated"]:
        return control_flow.RULES["remat2"](context, *args)
    body = partial(context.eval_jaxpr, params["jaxpr"], *args)
    return jax.checkpoint(body, prevent_cse=bool(params["prevent_cse"]), policy=params["policy"])()


def _eval_cond(interpreter: Interpreter, context: RuleContext, *args: Any) -> Any:
    results = control_flow.RULES["cond"](context, *args)
    return list(map(interpreter.mask_tangent, results, context.out_shapes))


def _eval_scan(interpreter: Interpreter, context: RuleContext, *args: Any) -> Any:
    """Reverse mode needs a static length, so the iterations past the logical one are inactive."""
    sizes, params = interpreter.sizes, context.params
    constants, initial_carry, xs = control_flow.split_scan_operands(context, args)
    shapes, carry_count = context.in_shapes, len(initial_carry)
    length = sizes.get_padded_size(params["length"])
    is_valid = sizes.compute_mask([length], (params["length"],), [0])

    def eval_body(carry: list[Any], inputs: Any) -> tuple[list[Any], list[Any]]:
        is_active, slices = inputs
        inner, operands = interpreter, [*constants, *carry]
        if is_active is None:
            inner.mark_shared(list(compress(slices, map(inner.is_shared, xs))))
        else:
            inner = interpreter.replace(sizes.replace(sizes.counts, is_active))
            operands = [
                x if inner.is_shared(x) else inner.mask_tangent(x, shape)
                for x, shape in zip(operands, shapes, strict=False)
            ]
        outputs = inner.eval_jaxpr(params["jaxpr"], *operands, *slices)
        updated = outputs[:carry_count]
        if is_active is not None:
            updated = [lax.select(is_active, *pair) for pair in zip(updated, carry, strict=True)]
        out_shapes = [
            *context.out_shapes[:carry_count],
            *(x[1:] for x in context.out_shapes[carry_count:]),
        ]
        outputs = [
            inner.mask_tangent(y, shape) if inner.is_shared(original) else y
            for y, original, shape in zip(
                [*updated, *outputs[carry_count:]], outputs, out_shapes, strict=True
            )
        ]
        return outputs[:carry_count], outputs[carry_count:]

    carry = list(map(interpreter.mask_tangent, initial_carry, context.out_shapes))
    carry, ys = lax.scan(
        eval_body, carry, (is_valid, xs), length, params["reverse"], params["unroll"]
    )
    return [*carry, *ys]


def _eval_custom_jvp(interpreter: Interpreter, context: RuleContext, *args: Any) -> Any:
    """Also for a linear solve, whose body is not differentiable either."""
    call = _CustomCall(interpreter, context, args)

    @jax.custom_jvp
    def function(inputs: list[Any], others: Any) -> Any:
        return call.eval_primal(inputs, others)

    def compute_tangents(bind: Any, inputs: list[Any], tangents: list[Any]) -> Any:
        return jax.jvp(bind, (inputs,), (tangents,))[1]

    @function.defjvp
    def apply_jvp(primals: Any, tangents: Any) -> Any:
        results = function(*primals)
        rule = compute_tangents, call.input_avals, True
        inexact = iter(call.eval_derivative(*rule, *primals, tangents[0]))
        zeros: Any = jax.custom_derivatives.zero_from_primal
        return results, [next(inexact) if _is_inexact(y) else zeros(y) for y in results]

    return function(*call.operands)


def _eval_custom_vjp(interpreter: Interpreter, context: RuleContext, *args: Any) -> Any:
    call = _CustomCall(interpreter, context, args)

    @jax.custom_vjp
    def function(inputs: list[Any], others: Any) -> Any:
        return call.eval_primal(inputs, others)

    def compute_cotangents(bind: Any, inputs: list[Any], cotangents: list[Any]) -> Any:
        return jax.vjp(bind, inputs)[1](cotangents)[0]

    def apply_backward(primals: Any, cotangents: list[Any]) -> Any:
        """It repeats the forward pass, which XLA shares with the first."""
        avals = [var.aval for var in context.eqn.outvars]
        inexact = list(compress(cotangents, map(_is_inexact, avals)))
        rule = compute_cotangents, list(filter(_is_inexact, avals)), False
        return call.eval_derivative(*rule, *primals, inexact), None

    function.defvjp(lambda *primals: (function(*primals), primals), apply_backward)
    return function(*call.operands)


class _CustomCall:
    """An equation with its own derivative, which is traced with symbolic sizes when it is needed.

    A rule must not close over tracers, so the counts are among the `operands`.
    """

    def __init__(self, interpreter: Interpreter, context: RuleContext, args: Sequence[Any]) -> None:
        self._interpreter, self._eqn = interpreter, context.eqn
        avals = [var.aval for var in context.eqn.invars]
        constant_count = context.params.get("num_consts", 0)
        self._is_input = [_is_inexact(x) and i >= constant_count for i, x in enumerate(avals)]
        self._is_shared = list(map(interpreter.is_shared, args))
        self.input_avals, self._other_avals = self._partition(avals)
        constants = [_reject_derivative(x) if _is_inexact(x) else x for x in args[:constant_count]]
        inputs, others = self._partition([*constants, *args[constant_count:]])
        self.operands = inputs, (others, interpreter.sizes.counts, interpreter.sizes.is_active)

    def eval_primal(self, inputs: list[Any], others: Any) -> list[Any]:
        args, interpreter = self._merge(inputs, others[0]), self._make_interpreter(others, False)
        return interpreter.apply_rule(self._eqn, self._eqn.params, args)

    def eval_derivative(
        self, derive: Callable[..., Any], avals: list[Any], is_linear: bool, *operands: Any
    ) -> list[Any]:
        """`derive(bind, inputs, vectors)`, for `vectors` with these `avals`."""
        inputs, others, vectors = operands

        def call_rule(inputs: list[Any], constants: list[Any], vectors: list[Any]) -> Any:
            def bind(inputs: list[Any]) -> list[Any]:
                results = compat.bind_eqn(
                    self._eqn, self._merge(inputs, constants), self._eqn.params
                )
                return list(filter(_is_inexact, results))

            return derive(bind, inputs, vectors)

        branch = self._interpreter.branch
        jaxpr, is_used = extend_trace(
            branch.trace, call_rule, self.input_avals, self._other_avals, avals
        )
        guards = branch.trace.scope.get_required_guards()
        if any(split_region(region, guards) for region in branch.regions):
            raise UnsupportedPrimitiveError("has a derivative that branches on the count")
        interpreter = self._make_interpreter(others, is_linear)
        interpreter.mark_shared(list(compress(self._merge(inputs, others[0]), self._is_shared)))
        if is_linear:
            interpreter.mark_shared(list(compress(vectors, self._partition(self._is_shared)[0])))
        results = interpreter.eval_jaxpr(jaxpr, *compress([*inputs, *others[0], *vectors], is_used))
        return list(map(interpreter.mask_value, results, map(interpreter.get_shape, jaxpr.outvars)))

    def _make_interpreter(self, others: Any, is_linear: bool) -> Interpreter:
        return self._interpreter.replace(self._interpreter.sizes.replace(*others[1:]), is_linear)

    def _partition(self, items: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        pairs = list(zip(items, self._is_input, strict=True))
        return [x for x, flag in pairs if flag], [x for x, flag in pairs if not flag]

    def _merge(self, inputs: list[Any], others: list[Any]) -> list[Any]:
        sources = iter(others), iter(inputs)
        return [next(sources[flag]) for flag in self._is_input]


@jax.custom_jvp
def _reject_derivative(x: Any) -> Any:
    """JAX has no derivative for a value that a custom rule closes over. Zero would be wrong."""
    return x


@_reject_derivative.defjvp
def _raise_for_closure(primals: Any, tangents: Any) -> NoReturn:
    raise BatchError(
        "a custom_jvp or custom_vjp function closes over a value that is differentiated. "
        "Pass that value as an argument."
    )


def _is_inexact(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


RULES: dict[str, ControlRule] = {
    "cond": _eval_cond,
    "custom_jvp_call": _eval_custom_jvp,
    "custom_linear_solve": _eval_custom_jvp,
    "custom_vjp_call": _eval_custom_vjp,
    "remat2": _eval_remat,
    "scan": _eval_scan,
}
