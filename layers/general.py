"""Layers that can express any change of shape: by sizes, a function or other layers."""

from collections.abc import Callable
from typing import Any, Concatenate

from flax import nnx

from nnreshape.backend.sharding import Sharding
from nnreshape.call_spec import CallSpec
from nnreshape.errors import InvalidShapeError, format_value
from nnreshape.functions.reshape import apply_reshape, validate_reshape_arguments
from nnreshape.shapes.dialects import Dialect
from nnreshape.shapes.sizes import Shape
from nnreshape.validation.arguments import Order, ShapeLike
from nnreshape.validation.values import ExactValue, as_function, as_immutable
from nnreshape.views import View

from .base import Layer, as_layer, check_count


class Reshape(Layer):
    """Gives the input a new shape, as `nnreshape.reshape` does.

    Args:
        shape: The whole output, batch axis included. One -1 is inferred, and None keeps the input
            axis at its position.
        order: `"C"` reads and writes the last axis fastest, `"F"` the first.
        dialect: `"numpy"`, `"onnx"` or `"mxnet"`: what 0 and negative entries mean.
        reverse: In MXNet's dialect, match the codes from the right.
        copy: False shares the buffer of the input or fails. True always gives a new one.
        out_sharding: A `NamedSharding` or `PartitionSpec` for the result.

    Raises:
        InvalidShapeError: An argument is malformed.
        MultipleInferredError: More than one size is -1.
        SizeMismatchError, IndivisibleError: The shape does not hold the elements of the input.
        AmbiguousShapeError: A -1 is combined with a size of zero.
        AxisError: An entry refers to an axis that the input lacks.
        CopyRequiredError: `copy=False` cannot be honoured.
        ShardingError: The result needs data from other devices, or `out_sharding` does not fit.

    >>> Reshape((-1, 28, 28, 1)).output_shape((32, 784))
    (32, 28, 28, 1)
    """

    shape: Shape
    order: Order
    dialect: Dialect
    reverse: bool
    out_sharding: Sharding | None
    _view_fn = staticmethod(apply_reshape)

    def __init__(
        self,
        shape: ShapeLike,
        *,
        order: Order = "C",
        dialect: Dialect = "numpy",
        reverse: bool = False,
        copy: bool | None = None,
        out_sharding: Sharding | None = None,
    ) -> None:
        with self._annotate_errors(shape=shape):
            options = order, dialect, reverse, copy, out_sharding
            self._set_arguments(**validate_reshape_arguments(shape, *options))


class Custom(Layer):
    """Your own layer: `function(x, *args, **kwargs)` takes a `View` and gives one.

    Args:
        function: It must be pure, as under `jit`. Its view has a shape and methods, but no array.
        *args: Numbers, strings, None, functions, or tuples of these.
        **kwargs: The same, by name.

    Raises:
        InvalidShapeError: An argument could change later; or, at the call, the function does not
            give a view of its input.
        ReshapeError: At the call, whatever a method of the view raises, in the name of this layer.

    >>> Custom(lambda x, step: x[:, ::step], 2).output_shape((None, 10))
    (None, 5)
    """

    function: Callable[..., View]
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]

    def __init__(
        self, function: Callable[Concatenate[View, ...], View], /, *args: Any, **kwargs: Any
    ) -> None:
        with self._annotate_errors():
            self._set_arguments(
                function=as_function(function, "the function"),
                args=ExactValue(as_immutable(args, "each argument")),
                kwargs=ExactValue(as_immutable(sorted(kwargs.items()), "each argument")),
            )

    @staticmethod
    def _view_fn(x: View, function: Callable[..., View], args: Any, kwargs: Any) -> View:
        y = function(x, *args, **dict(kwargs))
        if not isinstance(y, View) or y._base is not None or y._plan.input_shape != x.shape:
            raise InvalidShapeError(
                f"its function must give a view of its input, not {format_value(y)}."
            )
        return y


class Chain(Layer):
    """Shape layers in a row, planned as one: one dispatch, and the fewest copies.

    Args:
        *layers: The layers, first to last. A chain among them is unpacked.

    Raises:
        InvalidShapeError: One of them is no shape layer, or there are more than 512.
        ReshapeError: At the call, whatever one of them raises, in its own name.

    >>> Chain(Permute((0, 3, 1, 2)), Flatten()).output_shape((None, 7, 7, 64))
    (None, 3136)
    """

    layers: tuple[Layer, ...]

    def __init__(self, *layers: Layer) -> None:
        with self._annotate_errors():
            check_count(len(layers))
            parts = tuple(part for layer in layers for part in as_layer(layer)._get_parts())
            nnx.Module.__setattr__(self, "layers", nnx.data(parts))
            check_count(self._count_layers())

    @staticmethod
    def _view_fn(x: View, layers: tuple[CallSpec, ...]) -> View:
        for layer in layers:
            plan = layer.build_plan(x.shape)
            x = x._append(*plan.ops, shape=plan.output_shape)
        return x

    @property
    def _call_spec(self) -> CallSpec:  # type: ignore[override]
        # Read at each call, since a pytree function may have replaced a layer.
        try:
            call_specs = tuple([layer._call_spec for layer in self.layers])
        except AttributeError:
            call_specs = tuple(as_layer(layer)._call_spec for layer in self.layers)  # raises
        return CallSpec(type(self), self._view_fn, frozendict(layers=call_specs))

    def _count_layers(self) -> int:
        return max(1, sum(layer._count_layers() for layer in self.layers))

    def _get_parts(self) -> tuple[Layer, ...]:
        return self.layers
