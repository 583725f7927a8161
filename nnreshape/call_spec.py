"""A layer or a call as one value, which is its cache key and defines its equality and repr."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter
from typing import Any, NamedTuple

from nnreshape.errors import ReshapeError, annotate_errors
from nnreshape.plan import Plan
from nnreshape.shapes.sizes import Shape, replace_nones
from nnreshape.validation.arguments import ShapeLike, as_shape
from nnreshape.validation.values import ExactValue
from nnreshape.views import View

type Arguments = frozendict[str, Any]


class CallSpec(NamedTuple):
    """A function from view to view, and its validated arguments under their public names."""

    caller: Callable[..., Any]  # the public function or layer class
    view_fn: Callable[..., View]
    arguments: Arguments

    @property
    def values(self) -> dict[str, Any]:
        return unwrap_arguments(self.arguments)

    @property
    def name(self) -> str:
        return self.caller.__name__

    def build_plan(self, input_shape: Shape) -> Plan:
        try:
            return self.view_fn(View(None, Plan.create_identity(input_shape)), **self.values)._plan
        except ReshapeError as error:
            self.annotate_error(error, input_shape)
            raise

    def build_plan_for_shape(self, input_shape: ShapeLike) -> Plan:
        """The plan for a shape that a user wrote, with None for a size not known yet."""
        with annotate_errors(self):
            shape = as_shape(input_shape, "input_shape", unknowns=True)
        return self.build_plan(replace_nones(shape))

    def annotate_error(self, error: ReshapeError, input_shape: Shape) -> None:
        error.set_request(self, input_shape, shape=self.values.get("shape"))

    def __repr__(self) -> str:
        own = get_library_base(self.caller)
        args, kwargs = bind_arguments(own, self.values)
        texts = [
            *map(_format_argument, args),
            *(f"{name}={_format_argument(value)}" for name, value in kwargs.items()),
        ]
        call = f"{own.__name__}({', '.join(texts if isinstance(own, type) else ['x', *texts])})"
        return call if own is self.caller else f"<{self.caller.__name__}: {call}>"


def unwrap_arguments(arguments: Arguments) -> dict[str, Any]:
    return {
        name: value.value if isinstance(value, ExactValue) else value
        for name, value in arguments.items()
    }


def get_library_base(caller: Callable[..., Any]) -> Callable[..., Any]:
    """The library's layer of which `caller` is a user's preset, or else `caller` itself."""
    ancestors: Iterable[Callable[..., Any]] = getattr(caller, "__mro__", [caller])
    return next(kind for kind in ancestors if kind.__module__.startswith("nnreshape."))


def bind_arguments(
    function: Callable[..., Any], values: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The shortest arguments that give the parameters of `function` these values."""
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    # For a class, the signature would be that of Flax's metaclass.
    signature = inspect.signature(vars(function).get("__init__", function))
    for name, parameter in signature.parameters.items():
        if name not in values:
            continue
        value = values[name]
        if parameter.kind is Parameter.VAR_POSITIONAL:
            args += value
        elif parameter.kind is Parameter.VAR_KEYWORD:
            kwargs.update(value)
        elif parameter.default is Parameter.empty and parameter.kind != Parameter.KEYWORD_ONLY:
            args.append(value)
        elif ExactValue(value) != ExactValue(parameter.default):
            kwargs[name] = value
    return args, kwargs


def _format_argument(value: Any) -> str:
    return value.__name__ if inspect.isroutine(value) else repr(value)
