"""`reshape`, with the validation and the view function that it shares with its layer."""

import jax
from jax.sharding import NamedSharding, PartitionSpec

from nnreshape.backend.sharding import Sharding
from nnreshape.call_spec import Arguments, CallSpec
from nnreshape.errors import CopyRequiredError, InvalidShapeError, ReshapeError, format_value
from nnreshape.ops.reshard import Reshard
from nnreshape.runtime.dispatch import execute_call
from nnreshape.runtime.inputs import ArrayLike
from nnreshape.shapes.dialects import Dialect, TargetShape
from nnreshape.shapes.sizes import Shape, has_unknown
from nnreshape.validation.arguments import Order, ShapeLike, as_choice, as_flag, as_order
from nnreshape.views import View


def reshape(
    x: ArrayLike,
    shape: ShapeLike,
    *,
    order: Order = "C",
    dialect: Dialect = "numpy",
    reverse: bool = False,
    copy: bool | None = None,
    donate: bool = False,
    out_sharding: Sharding | None = None,
) -> jax.Array:
    """Gives `x` a new shape. With integers alone, this is `jnp.reshape` with better errors.

    Args:
        x: A JAX or NumPy array, a scalar, or an `nnx.Param`.
        shape: The whole output, batch axis included. One -1 is inferred, and None keeps the
            input axis at its position. `evaluate_shape` lists every code.
        order: `"C"` reads and writes the last axis fastest, `"F"` the first.
        dialect: `"numpy"`, `"onnx"` or `"mxnet"`: what 0 and negative entries mean.
        reverse: In MXNet's dialect, match the codes from the right.
        copy: False shares the buffer of `x` or raises `CopyRequiredError`; under a trace it only
            checks that no element moves. True gives a new buffer even for an unchanged shape.
        donate: Reshape in place and delete `x`. It has no effect on a NumPy array, or under `jit`,
            `grad` or any other transformation.
        out_sharding: A `NamedSharding` or `PartitionSpec` for the result.

    Raises:
        InvalidShapeError: An argument is malformed.
        TracedShapeError: A size is a traced value.
        MultipleInferredError: More than one size is -1.
        SizeMismatchError, IndivisibleError: The shape does not hold the elements of the input.
        AmbiguousShapeError: A -1 is combined with a size of zero.
        AxisError: An entry refers to an axis that the input lacks.
        CopyRequiredError: `copy=False` cannot be honoured.
        ShardingError: The result needs data from other devices, or `out_sharding` does not fit.
        TypeError: `x` is no array, or holds a number that needs 64 bits while x64 is off.

    >>> reshape(jnp.zeros((32, 7, 7, 64)), (None, -1)).shape
    (32, 3136)
    """
    try:
        arguments = validate_reshape_arguments(shape, order, dialect, reverse, copy, out_sharding)
        copy = copy if copy is None else bool(copy)
        if as_flag(donate, "donate") and copy:
            raise InvalidShapeError("copy=True asks for a new buffer, donate=True for the old one.")
    except ReshapeError as error:
        error.set_request("reshape", shape=shape)
        raise
    return execute_call(CallSpec(reshape, apply_reshape, arguments), x, copy, donate)


def validate_reshape_arguments(
    shape: ShapeLike,
    order: Order,
    dialect: Dialect,
    reverse: bool,
    copy: bool | None,
    out_sharding: Sharding | None,
) -> Arguments:
    if out_sharding is not None and not isinstance(out_sharding, NamedSharding | PartitionSpec):
        raise InvalidShapeError(
            f"out_sharding must be a NamedSharding or a PartitionSpec, "
            f"not {format_value(out_sharding)}."
        )
    target = TargetShape.validate(shape, dialect, reverse)
    return frozendict(
        shape=target.entries,
        order=as_order(order),
        dialect=target.dialect,
        reverse=target.reverse,
        copy=as_choice(copy, "copy", (None, False, True)),
        out_sharding=out_sharding,
    )


def apply_reshape(
    x: View,
    shape: Shape,
    order: Order,
    dialect: Dialect,
    reverse: bool,
    copy: bool | None,
    out_sharding: Sharding | None,
) -> View:
    y = x.reshape(shape, order, dialect=dialect, reverse=reverse)
    if copy is False and y._plan.reordering_ops and not has_unknown(x.shape):
        raise CopyRequiredError(
            f"order='F' moves elements ({y._plan.explain()}), as JAX arrays are row-major. "
            "Drop copy=False, or use order='C'."
        )
    return y if out_sharding is None else y._append(Reshard(y.shape, out_sharding), shape=y.shape)
