"""The base class, and the inverse of a layer. A layer is a view function and its arguments."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from operator import methodcaller
from typing import Any, ClassVar

import jax
from flax import nnx

from nnreshape.call_spec import (
    Arguments,
    CallSpec,
    bind_arguments,
    get_library_base,
    unwrap_arguments,
)
from nnreshape.errors import (
    InvalidShapeError,
    NotInvertibleError,
    SizeMismatchError,
    annotate_errors,
    format_value,
)
from nnreshape.plan import Plan
from nnreshape.runtime.dispatch import execute_call
from nnreshape.runtime.inputs import ArrayLike
from nnreshape.shapes.recovery import infer_input_shape
from nnreshape.shapes.sizes import Shape, have_equal_count, replace_unknowns
from nnreshape.validation.arguments import ShapeLike
from nnreshape.validation.values import ExactValue
from nnreshape.views import View

from .migration import restore_state

MAX_LAYERS = 512
_FINAL_METHODS = ("__call__", "output_shape", "inverse", "explain", "__eq__", "__hash__")
_INTERNAL_PREFIXES = ("__", "_nnx")  # nnx.capture and nnx.tabulate mark every module for a while
_SUBCLASS_HINT = (
    "Write it as a function for Custom, or hold the layer in an nnx.Module of your own."
)


class Layer(nnx.Module):
    """A shape layer: no parameters, no state, fixed fields, and equal to any layer built alike.

    In `output_shape`, `inverse` and `explain`, a None in the shape is a size not known yet, and a
    check that depends on it waits for the call. A subclass may only fix the arguments of a layer.
    """

    copy: bool | None = None  # only Reshape lets users choose
    _view_fn: ClassVar[Callable[..., View]]
    _call_spec: CallSpec
    _subclass_attributes: Arguments = frozendict()  # the attributes that a user's subclass adds

    def __init_subclass__(cls, **options: Any) -> None:
        if get_library_base(cls) is Layer:
            raise TypeError(f"{cls.__name__} cannot derive from Layer itself. {_SUBCLASS_HINT}")
        for name in _FINAL_METHODS:
            if getattr(cls, name) is not getattr(get_library_base(cls), name):
                raise TypeError(
                    f"{cls.__name__} overrides {name}, which plans ignore. {_SUBCLASS_HINT}"
                )
        super().__init_subclass__(**options)

    def __call__(self, x: ArrayLike, *, key: object = None) -> jax.Array:
        """Applies the layer.

        Args:
            x: A JAX or NumPy array, a scalar, or an `nnx.Param`.
            key: Ignored. Equinox's `Sequential` passes one.

        Raises:
            ReshapeError: The input does not fit. The class of the layer lists the cases.
            TypeError: `x` is no array, or holds a number that needs 64 bits while x64 is off.
        """
        return execute_call(self._call_spec, x, self.copy)

    def output_shape(self, input_shape: ShapeLike) -> Shape:
        """The result's shape, with no array made.

        Args:
            input_shape: The shape of the input, with None for a size not known yet.

        Raises:
            ReshapeError: What a call on that shape would raise.
        """
        return replace_unknowns(self._call_spec.build_plan_for_shape(input_shape).output_shape)

    def inverse(self, input_shape: ShapeLike) -> Layer:
        """A layer that gives back an input of this shape, whatever its unknown sizes are.

        Args:
            input_shape: The shape of the input, with None for a size not known yet.

        Raises:
            NotInvertibleError: The layer loses data.
            AmbiguousShapeError: The output does not determine the sizes that are None.
            ReshapeError: What a call on that shape would raise.
        """
        return Inverse(self, input_shape)

    def explain(self, input_shape: ShapeLike) -> str:
        """Says whether elements move, and gives the fused ops if they do.

        Args:
            input_shape: The shape of the input, with None for a size not known yet.

        Raises:
            ReshapeError: What a call on that shape would raise.
        """
        return f"{self}: {self._call_spec.build_plan_for_shape(input_shape).explain()}"

    def _annotate_errors(self, **details: object) -> AbstractContextManager[None]:
        return annotate_errors(type(self).__name__, **details)

    def _set_arguments(self, **arguments: Any) -> None:
        """Stores the validated arguments, and exposes each as a field."""
        call_spec = CallSpec(type(self), self._view_fn, frozendict(arguments))
        vars(self).update(call_spec.values, _call_spec=call_spec)

    def _count_layers(self) -> int:
        """The plain layers that planning this one visits."""
        return 1

    def _get_parts(self) -> tuple[Layer, ...]:
        return (self,)

    def _get_fields(self) -> tuple[tuple[str, Any], ...]:
        """The arguments, and what a user's subclass adds."""
        fields = ((name, getattr(self, name)) for name in self._call_spec.arguments)
        return (*fields, *unwrap_arguments(self._subclass_attributes).items())

    def _get_key(self) -> Any:
        """Unlike the call spec, it is defined for layers that a pytree function has mapped."""
        return (
            ExactValue(self._get_fields()),
            vars(self).get("_call_spec"),
            self._subclass_attributes,
        )

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._get_key() == other._get_key()

    def __hash__(self) -> int:
        return hash(self._call_spec)

    def __repr__(self) -> str:
        return repr(self._call_spec)

    __str__ = __repr__

    def __getstate__(self) -> dict[str, Any]:
        return dict(self._get_fields())

    def __setstate__(self, state: dict[str, Any]) -> None:
        def construct(arguments: dict[str, Any]) -> Any:
            args, kwargs = bind_arguments(cls := get_library_base(type(self)), arguments)
            return cls(*args, **kwargs)

        layer, state = restore_state(state, construct)
        vars(self).update(vars(layer))
        if "_call_spec" in vars(self):
            self._set_arguments(**self._call_spec.arguments)  # in the name of a subclass
        for name in [name for name in state if name not in vars(self)]:
            setattr(self, name, state[name])

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith(_INTERNAL_PREFIXES):
            self._reject_change(name)
            has_state = any(map(nnx.is_data, jax.tree.leaves(value, nnx.is_data)))
            if has_state or get_library_base(type(self)) is type(self):
                raise AttributeError(
                    f"{type(self).__name__} has no state, so it cannot take {name!r}. Is this a "
                    "checkpoint of a Sequential with other layers? Each layer renumbers those "
                    "after it. To keep weights beside a shape layer, hold both in an nnx.Module."
                )
            vars(self)["_subclass_attributes"] = self._subclass_attributes | {
                name: ExactValue(value)
            }
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if not name.startswith(_INTERNAL_PREFIXES):
            self._reject_change(name)
        super().__delattr__(name)

    def _reject_change(self, name: str) -> None:
        if hasattr(self, name):
            raise AttributeError(f"{type(self).__name__}.{name} is fixed. Build a new layer.")


class InverseCallSpec(CallSpec):
    def __repr__(self) -> str:
        return "{layer!r}.inverse({input_shape})".format_map(self.values)


def check_invertible(parts: Sequence[CallSpec], plan: Plan) -> None:
    """`plan` is that of the `parts` in a row. An error names the first of them to lose data."""
    try:
        plan.invert()
    except NotInvertibleError:
        prefix = Plan.create_identity(plan.input_shape)
        for part in parts:
            part_plan = part.build_plan(prefix.output_shape)
            prefix = prefix.append(*part_plan.ops, shape=part_plan.output_shape)
            try:
                prefix.invert()
            except NotInvertibleError as error:
                error.add_hint("So it has no inverse.")
                part.annotate_error(error, part_plan.input_shape)
                raise error from None
        raise
    infer_input_shape(plan.input_shape, plan.output_shape, plan.output_shape, plan.input_count)


def apply_inverse(x: View, layer: CallSpec, input_shape: Shape) -> View:
    """Finds the input that gave `x`, and runs its plan backwards."""
    general = layer.build_plan_for_shape(input_shape)
    source = infer_input_shape(
        general.input_shape, general.output_shape, x.shape, general.input_count
    )
    plan = None if any(type(n) is int and n < 0 for n in source) else layer.build_plan(source)
    if plan is None or not all(map(have_equal_count, zip(plan.output_shape), zip(x.shape))):
        raise SizeMismatchError(
            f"it undoes a layer that gives {general.output_shape}, and no input gives this shape. "
            "Use None for a size that varies.",
            actual=x.shape,
            expected=general.output_shape,
        )
    return x._append(*plan.invert().ops, shape=source)


class Inverse(Layer):
    """What `Layer.inverse` returns: finds the input that gave this shape, and undoes its plan."""

    layer: Layer
    input_shape: Shape
    _view_fn = staticmethod(apply_inverse)

    def __init__(self, layer: Layer, input_shape: ShapeLike) -> None:
        plan = layer._call_spec.build_plan_for_shape(input_shape)
        vars(self).update(layer=layer, input_shape=replace_unknowns(plan.input_shape))
        with annotate_errors(f"The inverse of {layer}", plan.input_shape):
            check_count(self._count_layers())
            check_invertible([part._call_spec for part in layer._get_parts()], plan)

    @property
    def _call_spec(self) -> CallSpec:  # type: ignore[override]
        arguments = frozendict(layer=as_layer(self.layer)._call_spec, input_shape=self.input_shape)
        return InverseCallSpec(Inverse, self._view_fn, arguments)

    def _count_layers(self) -> int:
        return 2 * self.layer._count_layers()

    def __reduce__(self) -> tuple[Any, ...]:
        return methodcaller("inverse", self.input_shape), (self.layer,)


def as_layer(value: object) -> Layer:
    if not isinstance(value, Layer):
        hint = "Use nnx.Sequential for other modules."
        raise InvalidShapeError(f"{format_value(value)} is no shape layer. {hint}")
    return value


def check_count(count: int) -> None:
    if count > MAX_LAYERS:
        raise InvalidShapeError(
            f"a layer can hold at most {MAX_LAYERS} others, and an inverse counts its layer twice."
        )
