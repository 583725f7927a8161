"""Which arguments of a step are static, donated or sharded, and which of their axes are dynamic."""

import inspect
import textwrap
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from inspect import Parameter
from typing import Any, NamedTuple

import jax

from nnreshape.dynamic_shapes.arguments import Kind, StaticArgument, Structure
from nnreshape.dynamic_shapes.nnx_state import Graph, resolve_sharding
from nnreshape.errors import AxisError, BatchError, InvalidShapeError, format_value
from nnreshape.padding import get_common_length
from nnreshape.validation.arguments import (
    STATIC_AXIS,
    as_axis_names,
    as_integer,
    as_integers,
    resolve_axis,
)

BATCH = "batch"  # the name of the dimension that an integer in `in_axes` declares
MISMATCH_HINT = "Give what has no batch axis, such as parameters, None in in_axes."

type DynamicAxes = dict[int, dict[int, str]]  # array index -> axis -> dimension name


class Signature(NamedTuple):
    in_axes: Any
    in_shardings: Any
    parameter_names: tuple[str, ...]  # of the positional parameters
    static: frozenset[int | str]  # by index and by name
    donated: frozenset[int | str]

    @classmethod
    def validate(
        cls, fun: Callable[..., Any], in_axes: Any, in_shardings: Any, selectors: dict[str, Any]
    ) -> Signature:
        """`selectors` holds the arguments of `jit` that end in `_argnums` and `_argnames`."""
        parameters: list[Parameter] = []
        with suppress(ValueError):  # a built-in function may have no signature
            parameters += inspect.signature(fun).parameters.values()
        names = tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)
        checked: dict[str, Any] = {
            option: (as_integers if option.endswith("nums") else _as_names)(value, option) or None
            for option, value in selectors.items()
            if value is not None
        }
        try:  # jit checks them against the parameters
            jax.jit(fun, **checked)
        except ValueError as error:
            raise InvalidShapeError(textwrap.shorten(str(error), 500)) from None
        # A negative index counts from the last parameter, or with *args from the last argument.
        count = 0 if any(p.kind is p.VAR_POSITIONAL for p in parameters) else len(names)

        def select_parameters(prefix: str) -> frozenset[int | str]:
            keys = (*(checked.get(f"{prefix}_{kind}") or () for kind in ("argnums", "argnames")),)
            selected = _resolve_indices([*keys[0], *keys[1]], count)
            # As for jit, a parameter is selected however it is passed.
            return selected.union(*(pair for pair in enumerate(names) if selected & set(pair)))

        in_axes = jax.tree.map(_as_axis_spec, tuple(in_axes) if type(in_axes) is list else in_axes)
        in_shardings = tuple(in_shardings) if type(in_shardings) is list else in_shardings
        return cls(in_axes, in_shardings, names, *map(select_parameters, ("static", "donate")))

    def list_declared_names(self) -> list[str]:
        """The batch comes first."""
        specs = sorted(jax.tree.leaves(self.in_axes), key=lambda spec: isinstance(spec, str))
        names = " ".join(spec if isinstance(spec, str) else BATCH for spec in specs).split()
        return [name for name in dict.fromkeys(names) if name != STATIC_AXIS]

    def wrap_static(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        if self.static:
            static = _resolve_indices(self.static, len(args))
            args = tuple(StaticArgument(arg) if i in static else arg for i, arg in enumerate(args))
            kwargs = {k: StaticArgument(v) if k in static else v for k, v in kwargs.items()}
        return args, kwargs

    def describe_inputs(self, structure: Structure, graph: Graph) -> Inputs:
        """`structure` is that of `(args, kwargs, receiver)`."""
        args, kwargs, _ = structure.treedef.unflatten(range(len(structure.slots)))
        axis_specs, _ = self._broadcast(structure, "in_axes", self.in_axes, len(args))
        names, specs = [], {}
        for index, (path, kind) in enumerate(structure.iterate_paths(Kind.ARRAY)):
            names.append(self._format_path(*path))
            if axis_specs[index] is not None and kind is not Kind.STATE:
                specs[index] = axis_specs[index]
        owners = [self._format_path(*path) for path, _ in structure.iterate_paths(Kind.OBJECT)]
        names += [".".join([owners[index], *map(str, path)]) for _, index, *path in graph.paths]

        donated = _resolve_indices(self.donated, len(args))
        flags = tuple(i in donated for i in range(len(args))), {k: k in donated for k in kwargs}
        array_flags, object_flags = structure.broadcast_prefix((*flags, False))
        is_donated = array_flags + [object_flags[path[1]] for path in graph.paths]

        prefix = self.in_shardings
        if type(prefix) is tuple:  # as for jit, it has no entries for static arguments
            entries, static = list(prefix), _resolve_indices(self.static, len(args))
            for index in filter(static.__contains__, range(len(args))):
                entries.insert(index, None)
            prefix = tuple(entries)
        shardings, object_shardings = self._broadcast(structure, "in_shardings", prefix, len(args))
        shardings += [
            resolve_sharding(object_shardings[path[1]], path, leaf)
            for path, leaf in zip(graph.paths, graph.leaves, strict=True)
        ]
        return Inputs(
            structure,
            graph.graphdef,
            names,
            len(array_flags),
            specs,
            donated=[index for index, flag in enumerate(is_donated) if flag],
            kept=[index for index, flag in enumerate(is_donated) if not flag],
            shardings=None if prefix is None else shardings,
            object_shardings=object_shardings,
            donated_keys=donated,
            is_plain=structure.has_only_arrays and prefix is None,
        )

    def _broadcast(self, structure: Structure, option: str, prefix: Any, count: int) -> Any:
        try:
            return structure.broadcast_prefix((prefix, None, None))
        except ValueError:
            raise BatchError(
                f"{option}={format_value(prefix)} does not match the {count} positional arguments. "
                "Give one entry for each, with None where it does not apply."
            ) from None

    def _format_path(self, part: Any, key: Any = None, *path: Any) -> str:
        """For a key path within `(args, kwargs, receiver)`."""
        if part.idx:
            name = key.key if key else "self"
        else:
            names = self.parameter_names
            name = names[key.idx] if key.idx < len(names) else f"args[{key.idx}]"
        return name + jax.tree_util.keystr(path)


def unwrap_static(argument: Any) -> Any:
    return argument.value if type(argument) is StaticArgument else argument


@dataclass(frozen=True)
class Inputs:
    """Describes the flat values of a call: the arrays, then the leaves of the NNX objects."""

    structure: Structure
    graphdef: Any
    names: list[str]
    array_count: int
    axis_specs: dict[int, int | str]  # the entry of `in_axes` for each array that has one
    donated: list[int]
    kept: list[int]
    shardings: list[Any] | None
    object_shardings: list[Any]
    donated_keys: frozenset[int | str]
    is_plain: bool  # only arrays and static arguments, and no `in_shardings`

    def split(self, values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        if not self.donated:
            return [], list(values)
        return [values[i] for i in self.donated], [values[i] for i in self.kept]

    def split_exact(self, values: Sequence[Any]) -> tuple[Any, Any]:
        """As `split`, for an exact shape. Plain arguments keep their pytrees, for `shortcut`."""
        if not self.is_plain:
            return self.split(values)
        return self.partition(*self.structure.treedef.unflatten(values)[:2])

    def partition(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        if not self.donated:
            return (), (args, kwargs)
        keys = self.donated_keys
        donated = [x if i in keys else None for i, x in enumerate(args)]
        kept = [None if i in keys else x for i, x in enumerate(args)]
        if kwargs:
            donated.append({k: x for k, x in kwargs.items() if k in keys})
            kept.append({k: x for k, x in kwargs.items() if k not in keys})
        return donated, kept

    def join(self, donated: list[Any], kept: list[Any]) -> list[Any]:
        values = dict(zip(self.donated + self.kept, donated + kept, strict=True))
        return [values[index] for index in range(len(values))]

    def check_types(self, values: Sequence[Any]) -> None:
        """`jit` would raise for these too, but under a name that the user has never seen."""
        for name, value in zip(self.names[: self.array_count], values, strict=False):
            try:
                if not hasattr(value, "ndim"):
                    jax.typeof(value)
            except TypeError:
                raise TypeError(
                    f"{name} is {format_value(value)}, which is no array or number. Leave it "
                    "out, or list its argument in static_argnames."
                ) from None

    def find_declared_axes(self, values: Sequence[Any]) -> DynamicAxes:
        """A scalar, such as a learning rate or a key, has none whatever `in_axes` declares."""
        axes = {
            index: _resolve_axis_spec(spec, ndim, self.names[index])
            for index, spec in self.axis_specs.items()
            if (ndim := getattr(values[index], "ndim", 0))
        }
        return {index: names for index, names in axes.items() if names}

    def check_declared_sizes(self, values: Sequence[Any]) -> None:
        lengths: dict[str, list[tuple[str, int]]] = {}
        for index, names in self.find_declared_axes(values).items():
            for axis, name in names.items():
                lengths.setdefault(name, []).append((self.names[index], values[index].shape[axis]))
        for name, pairs in lengths.items():
            if name == BATCH:
                get_common_length(pairs, "", MISMATCH_HINT)
            elif name != STATIC_AXIS:
                get_common_length(pairs, f"along {name}, ", "Give the axes two names in in_axes.")


def _resolve_indices(keys: Iterable[int | str], count: int) -> frozenset[int | str]:
    return frozenset(key + count if type(key) is int and key < 0 else key for key in keys)


def _as_names(value: Any, option: str) -> tuple[str, ...]:
    names = value if isinstance(value, tuple | list | set | frozenset) else [value]
    if not all(isinstance(name, str) for name in names):
        raise InvalidShapeError(f"{option} holds names, not {format_value(value)}.")
    return tuple(names)


def _as_axis_spec(value: Any) -> int | str:
    if not isinstance(value, str):
        return as_integer(value, "each entry of in_axes")
    return " ".join(as_axis_names(value, "in_axes"))


def _resolve_axis_spec(spec: int | str, ndim: int, array_name: str) -> dict[int, str]:
    if isinstance(spec, int):
        return {resolve_axis(spec, ndim, array_name): BATCH}
    if len(names := spec.split()) > ndim:
        raise AxisError(f"in_axes names the axes {spec!r}, but {array_name} has rank {ndim}.")
    return dict(enumerate(names))
