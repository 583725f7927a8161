"""`batch_jit`: `jit` that shares one compilation among many sizes."""

import inspect
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial, update_wrapper
from itertools import starmap
from types import MethodType
from typing import Any, TypedDict, Unpack, overload

import jax
from jax.sharding import NamedSharding, PartitionSpec

from nnreshape import compat
from nnreshape.backend.sharding import Sharding
from nnreshape.dynamic_shapes import stages
from nnreshape.dynamic_shapes.arguments import (
    Kind,
    Structure,
    classify_type,
    extract_receiver,
    is_nnx_object,
)
from nnreshape.dynamic_shapes.bucket_grid import BucketGrid, BucketsLike
from nnreshape.dynamic_shapes.diagnostics import CompilationLog
from nnreshape.dynamic_shapes.dispatcher import Dispatcher
from nnreshape.dynamic_shapes.flat_function import FlatFunction, Outputs
from nnreshape.dynamic_shapes.launch import Launch
from nnreshape.dynamic_shapes.nnx_state import EMPTY_GRAPH, Graph, GraphCache
from nnreshape.dynamic_shapes.precompilation import Precompiler
from nnreshape.dynamic_shapes.shortcut import has_shortcut, try_shortcut
from nnreshape.dynamic_shapes.signature import Signature
from nnreshape.errors import InvalidShapeError, ReshapeError, annotate_errors, format_value

MAX_DISPATCHERS = 32
SELECTORS = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")


class Options(TypedDict, total=False):
    in_axes: Any
    buckets: BucketsLike | None
    sharding: Sharding | None
    in_shardings: Any
    out_shardings: Any
    static_argnums: int | Sequence[int] | None
    static_argnames: str | Sequence[str] | None
    donate_argnums: int | Sequence[int] | None
    donate_argnames: str | Sequence[str] | None
    keep_unused: bool
    inline: Any
    compiler_options: dict[str, Any] | None
    device: Any
    backend: str | None


@overload
def batch_jit[**Arguments, Result](
    fun: Callable[Arguments, Result], **options: Unpack[Options]
) -> BatchJit[Arguments, Result]: ...
@overload
def batch_jit[**Arguments, Result](
    fun: None = None, **options: Unpack[Options]
) -> Callable[[Callable[Arguments, Result]], BatchJit[Arguments, Result]]: ...
def batch_jit(
    fun: Callable[..., Any] | None = None,
    *,
    in_axes: Any = None,
    buckets: BucketsLike | None = None,
    sharding: Sharding | None = None,
    **jit_options: Any,
) -> Any:
    """Like `jax.jit` and `nnx.jit`, but dimensions that change stop causing compilations.

    A call returns what `jit` returns, up to rounding, and the step needs no mask. An axis of any
    array is dynamic from the first call at which its size changes. What cannot be padded is
    compiled for the exact shape, with a `RecompileWarning` at the third compilation. NNX objects
    among the arguments are updated in place.

    Args:
        fun: The step. Leave it out to get a decorator.
        in_axes: Axes that are dynamic from the first call, as a prefix of the positional arguments
            as for `jax.vmap`. An entry is None, the batch axis, or names for the leading axes such
            as `"b _ t"`, with `_` for a static one. With `buckets` or `sharding` it defaults to 0.
        buckets: The only sizes to pad to: a sequence for the batch or the first name, a dict of
            sequences by name for their product, or a list of such dicts for their union. By
            default the sizes are selected by their estimated cost.
        sharding: A `PartitionSpec` with one entry, on the mesh that is set, or a `NamedSharding`.
            It shards the batch, or the first name, whose buckets become multiples of its devices.
        **jit_options: Any option of `jax.jit`, such as `static_argnames` or `donate_argnums`.

    Returns:
        The step, with `compile_buckets`, `explain_compilations` and the methods of `jit`.

    Raises:
        BatchError: At a call, declared sizes disagree, or a size is above all `buckets`.
        AxisError: At a call, an array lacks an axis that `in_axes` declares.
        InvalidShapeError: An argument here is malformed, or names a parameter that `fun` lacks.
        TypeError: At a call, an argument is not static and not made of arrays and numbers.

    >>> mean = batch_jit(lambda x: x.mean())
    >>> [mean(jnp.arange(size)).item() for size in (3, 4, 5, 6)]  # two compilations
    [1.0, 1.5, 2.0, 2.5]
    """
    with annotate_errors("batch_jit"):
        _check_batch_sharding(sharding)
    if unknown := set(jit_options) - set(inspect.signature(jax.jit).parameters):
        raise TypeError(f"batch_jit() got an unexpected keyword argument {min(unknown)!r}")

    def wrap(fun: Callable[..., Any]) -> Any:
        with annotate_errors("batch_jit"):
            if not callable(fun):
                raise InvalidShapeError(f"fun must be a function, not {format_value(fun)}.")
            return BatchJit(fun, in_axes, buckets, sharding, jit_options)

    return wrap if fun is None else wrap(fun)


class BatchJit[**Arguments, Result]:
    """A step under `batch_jit`. Call it with the arguments of the step."""

    _shortcut: Launch | None

    def __init__(
        self,
        fun: Callable[Arguments, Result],
        in_axes: Any,
        buckets: BucketsLike | None,
        sharding: Sharding | None,
        jit_options: dict[str, Any],
    ) -> None:
        update_wrapper(self, fun, updated=())
        self._fun, self._sharding, self._jit_options = fun, sharding, jit_options
        self._options = in_axes, buckets, sharding, jit_options
        needs_batch = buckets is not None or sharding is not None
        in_axes = 0 if in_axes is None and needs_batch else in_axes
        self._name = getattr(fun, "__name__", "step")
        selectors = {name: jit_options.get(name) for name in SELECTORS}
        self._signature = Signature.validate(
            fun, in_axes, jit_options.get("in_shardings"), selectors
        )
        names = self._signature.list_declared_names()
        if needs_batch and not names:
            raise InvalidShapeError("buckets and sharding need a dynamic axis in in_axes.")
        self._batch_name = names[0] if names else None
        self._buckets = None if buckets is None else BucketGrid.validate(buckets, names)
        self._call_with_receiver, self._receiver = extract_receiver(fun)
        self._lock = threading.Lock()
        self.clear_cache()
        compat.register_backend_cache(self, "nnreshape.batch_jit")

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        result: Result
        if launch := self._shortcut:
            if results := try_shortcut(launch, *self._signature.wrap_static(args, kwargs)):
                launch.compilation.call_count += 1  # type: ignore[union-attr]
                result = _finish_call(launch, EMPTY_GRAPH, *results)
                return result
            self._shortcut = None
        dispatcher, graph, values = self._flatten(args, kwargs)
        with _exempt_padding_from_transfer_guard(values):
            try:
                launch = dispatcher.get_launch(values, will_run=True)
            except ReshapeError as error:
                error.set_request(f"batch_jit({self._name})")
                raise
            result = _execute(launch, launch.function, graph, values)
        self._shortcut = launch if has_shortcut(launch) else None
        return result

    def compile_buckets(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        """Compiles for every size from 1 to the largest of `buckets`, so that no call has to.

        The arguments are those of any one call, and a `jax.ShapeDtypeStruct` may stand for an
        array. Nothing runs. Sizes at which the step raises are skipped.

        Raises:
            BatchError: A declared dimension has no buckets, or the step needs the value of a size.
        """
        dispatcher, _, values = self._flatten(args, kwargs)
        with annotate_errors(f"batch_jit({self._name})"), dispatcher.lock:
            Precompiler(dispatcher, values).compile_buckets()

    def explain_compilations(self) -> str:
        """Lists each executable with its sizes, calls, padding overhead and cause."""
        return self._log.format()

    def trace(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
        """As for `jit`: the program for these exact shapes, with no padding."""
        dispatcher, _, values = self._flatten(args, kwargs)
        leaves = jax.tree.leaves(
            (*self._signature.wrap_static(args, kwargs), self._receiver), is_nnx_object
        )
        if all(classify_type(type(leaf)) is Kind.ARRAY for leaf in leaves):
            # JAX's own stages, which `jax.export` requires.
            return jax.jit(self._fun, **self._jit_options).trace(*args, **kwargs)
        traced = dispatcher.function.jit_exact(values).trace(
            *dispatcher.inputs.split_exact(values), []
        )
        return stages.Traced(traced, partial(self._run_compiled, dispatcher, None))

    def lower(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> stages.Lowered:
        """The program that this call would run. A `jax.ShapeDtypeStruct` may stand for an array."""
        dispatcher, _, values = self._flatten(args, kwargs)
        with annotate_errors(f"batch_jit({self._name})"):
            launch = dispatcher.get_launch(values, will_run=False)
        return stages.Lowered(launch.lower(values), partial(self._run_compiled, dispatcher, launch))

    def eval_shape(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
        """As for `jit`: the result with a `jax.ShapeDtypeStruct` for each array. Nothing runs."""
        dispatcher, graph, values = self._flatten(args, kwargs)
        jitted, inputs = dispatcher.function.jit_exact(values), dispatcher.inputs
        outputs, leaves = jitted.eval_shape(*inputs.split_exact(values), [])
        return _finish_call(Launch(inputs, jitted), graph.copy(), outputs, leaves)

    def clear_cache(self) -> None:
        """Discards the traces, the executables and the inferred dimensions."""
        self._dispatchers: list[Dispatcher] = []  # the most recently used first
        self._graphs = GraphCache()
        self._shortcut = None
        self._log = CompilationLog(f"batch_jit({self._name})")

    cache_clear = clear_cache  # the name that `jax.clear_caches` calls

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        """For `copy` and cloudpickle, which get the step and its options, and no caches."""
        return BatchJit, (self._fun, *self._options)

    def _run_compiled(
        self, expected: Dispatcher, lowered: Launch | None, compiled: Any, args: Any, kwargs: Any
    ) -> Any:
        """With no `lowered` launch, `compiled` takes the arguments as they are."""
        dispatcher, graph, values = self._flatten(args, kwargs)
        launch: Launch | None = None
        if dispatcher is expected:
            with annotate_errors(f"batch_jit({self._name})"):
                exact = Launch(dispatcher.inputs, None)
                launch = dispatcher.get_launch_like(lowered, values) if lowered else exact
        if launch is None:
            raise TypeError("the step was compiled for another structure, type or size.")
        with _exempt_padding_from_transfer_guard(values):
            return _execute(launch, compiled, graph, values)

    def _flatten(self, args: Any, kwargs: Any) -> tuple[Dispatcher, Graph, list[Any]]:
        arguments = *self._signature.wrap_static(args, kwargs), self._receiver
        for recent in self._dispatchers[:1]:
            if (arrays := recent.inputs.structure.match_arrays(arguments)) is not None:
                return recent, EMPTY_GRAPH, arrays
        values: list[Any] = []
        objects: list[Any] = []
        structure = Structure.extract(arguments, values, objects)
        graph = self._graphs.flatten(objects)
        values += graph.get_values()
        # A list, since comparing the structure of a model is faster than hashing it as well.
        with self._lock:
            for dispatcher in self._dispatchers:
                inputs = dispatcher.inputs
                if inputs.structure == structure and inputs.graphdef == graph.graphdef:
                    break
            else:
                dispatcher = self._create_dispatcher(structure, graph, values)
            if dispatcher not in self._dispatchers[:1]:
                others = [other for other in self._dispatchers if other is not dispatcher]
                self._dispatchers = [dispatcher, *others[: MAX_DISPATCHERS - 1]]
        return dispatcher, graph, values

    def _create_dispatcher(self, structure: Structure, graph: Graph, values: Any) -> Dispatcher:
        hash(structure)  # a change to a mutable callable would go unnoticed
        with annotate_errors(f"batch_jit({self._name})"):
            inputs = self._signature.describe_inputs(structure, graph)
        inputs.check_types(values)
        options = {k: v for k, v in self._jit_options.items() if k not in SELECTORS}
        options.pop("in_shardings", None)
        out_shardings = options.pop("out_shardings", None)
        function = FlatFunction(
            self._call_with_receiver, self._name, inputs, out_shardings, options
        )
        return Dispatcher(function, self._buckets, self._sharding, self._batch_name, self._log)


def _exempt_padding_from_transfer_guard(values: list[Any]) -> AbstractContextManager[Any]:
    """Padding moves data on the user's behalf, but a host argument must still trip the guard."""
    is_exempt = compat.is_transfer_guarded() and all(isinstance(x, jax.Array) for x in values)
    return jax.transfer_guard("allow") if is_exempt else nullcontext()


def _execute(launch: Launch, function: Any, graph: Graph, values: list[Any]) -> Any:
    # After donation the results are the only copy of the state. `extend` stores them before Python
    # handles a signal, so they are written back even if Ctrl-C arrives during the call.
    results: list[tuple[Outputs, list[Any]]] = []
    try:
        results.extend(starmap(function, [launch.pad_inputs(values)]))
        return _finish_call(launch, graph, *results[0])
    except KeyboardInterrupt:
        if results:
            _write_state(launch, graph, *results[0])
        raise


def _write_state(launch: Launch, graph: Graph, outputs: Outputs, leaves: list[Any]) -> Any:
    return outputs.write_state(
        graph, launch.unpad_results(leaves, outputs.array_count, len(leaves))
    )


def _finish_call(launch: Launch, graph: Graph, outputs: Outputs, leaves: list[Any]) -> Any:
    if outputs.has_only_arrays and not launch.result_layouts:
        return outputs.structure.treedef.unflatten(leaves)
    objects = _write_state(launch, graph, outputs, leaves)  # first, since unpadding may block
    arrays = launch.unpad_results(leaves, 0, outputs.array_count)
    return outputs.structure.unflatten(iter(arrays), iter(objects))


def _check_batch_sharding(sharding: Sharding | None) -> None:
    if sharding is None:
        return
    spec = sharding.spec if isinstance(sharding, NamedSharding) else sharding
    entries = spec.partitions if isinstance(spec, PartitionSpec) else ()
    if len(entries) != 1 or entries[0] is PartitionSpec.UNCONSTRAINED:
        raise InvalidShapeError(
            "sharding applies to the batch axis, so it needs one entry, as in P('data'), "
            f"not {format_value(sharding)}."
        )
