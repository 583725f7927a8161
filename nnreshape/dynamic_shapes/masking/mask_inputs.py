"""`mask_inputs`: `fun(x[mask])` where JAX cannot express `x[mask]`."""

from collections.abc import Callable
from typing import Any

from nnreshape.dynamic_shapes.arguments import Kind, Structure, extract_receiver
from nnreshape.dynamic_shapes.flat_function import FlatFunction
from nnreshape.dynamic_shapes.masking.evaluation import eval_masked
from nnreshape.dynamic_shapes.masking.masks import assign_masks
from nnreshape.dynamic_shapes.nnx_state import Graph
from nnreshape.dynamic_shapes.signature import Signature
from nnreshape.dynamic_shapes.tracing import is_symbolic_dim_supported
from nnreshape.errors import BatchError, InvalidShapeError, annotate_errors, format_value


def mask_inputs[Result](fun: Callable[..., Result]) -> Callable[..., Result]:
    """Makes `fun` see only the elements that a mask selects, under `jit`, `vmap` and `grad`.

    `mask_inputs(fun)(x, where=mask)` returns `fun(x[mask])`. So under `jax.vmap` a model that is
    written for one example, with no mask, runs on a ragged batch. Masked-out elements reach no
    result and no gradient, even if they are NaN.

    `where` is a boolean mask for the leading axes of every positional array. Or it is a tuple with
    an entry for each positional argument: None, a mask, a tuple with a mask for each leading axis,
    or a pytree prefix of the argument with such leaves. Keywords, scalars and NNX objects are
    passed through, and NNX objects are updated in place.

    A result axis that has the length of the selection is scattered back to the indices of the mask.
    Any other dynamic axis has its valid elements first. The rest is zero. At a count for which
    `fun` would raise, floats are NaN.

    Args:
        fun: A function or a module.

    Returns:
        A function with the arguments of `fun`, and the keyword `where`.

    Raises:
        BatchError: At a call, a mask has the wrong shape or dtype, or `fun` needs the count in
            Python or has an operation with no rule.
        InvalidShapeError: `fun` is not callable.

    >>> x, mask = jnp.array([1.0, jnp.nan, 3.0]), jnp.array([True, False, True])
    >>> jax.jit(mask_inputs(lambda x: x - x.mean()))(x, where=mask).tolist()
    [-1.0, 0.0, 1.0]
    """
    with annotate_errors("mask_inputs"):
        if not callable(fun):
            raise InvalidShapeError(f"fun must be a function, not {format_value(fun)}.")
    name, (call, receiver) = getattr(fun, "__name__", type(fun).__name__), extract_receiver(fun)
    signature = Signature.validate(fun, None, None, {})

    def call_masked(*args: Any, where: Any, **kwargs: Any) -> Any:
        values: list[Any] = []
        objects: list[Any] = []
        structure = Structure.extract((args, kwargs, receiver), values, objects, Kind.MIXED)
        graph = Graph.flatten(objects)
        inputs = signature.describe_inputs(structure, graph)
        with annotate_errors(f"mask_inputs({name})"):
            if not is_symbolic_dim_supported():
                raise BatchError("this version of JAX is not supported. Upgrade nnreshape.")
            masks = assign_masks(where, structure, values, inputs.names)
            function = FlatFunction(call, name, inputs, None, {})
            outputs, leaves = eval_masked(function, [*values, *graph.get_values()], masks, graph)
        results = outputs.write_state(graph, leaves[outputs.array_count :])
        return outputs.structure.unflatten(iter(leaves), iter(results))

    call_masked.__name__ = call_masked.__qualname__ = name
    call_masked.__doc__ = fun.__doc__
    return call_masked
