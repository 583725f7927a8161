"""Every name that JAX or Flax may move, drop or has never documented. Check these on an upgrade."""

import operator
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import config, core, debugging, dtypes, mesh
from jax._src.array import ArrayImpl
from jax._src.core import canonicalize_slice
from jax._src.lax import convolution, lax
from jax._src.numpy import fft, indexing, lax_numpy
from jax._src.xla_bridge import backends_are_initialized
from jax.core import Tracer, eval_context, max_dim
from jax.experimental.layout import Format, Layout, with_layout_constraint
from jax.experimental.multihost_utils import process_allgather
from jax.extend import source_info_util
from jax.extend.backend import register_backend_cache
from jax.extend.core import (
    InconclusiveDimensionOperation,
    Jaxpr,
    JaxprEqn,
    Literal,
    Primitive,
    Var,
    find_top_trace,
    get_opaque_trace_state,
    primitives,
)
from jax.interpreters import ad, batching, mlir, partial_eval, xla
from jax.sharding import PartitionSpec

__all__ = [
    "ArrayImpl",
    "Format",
    "InconclusiveDimensionOperation",
    "Jaxpr",
    "JaxprEqn",
    "Literal",
    "Primitive",
    "Tracer",
    "Var",
    "backends_are_initialized",
    "canonicalize_slice",
    "max_dim",
    "process_allgather",
    "register_backend_cache",
    "source_info_util",
]

# The traces that follow the rules of a primitive, and the tools that have tables of their own.
_TRACES = ("Batch", "DynamicJaxpr", "Eval", "JaxprTrace", "JVP", "Linearize", "Remat")
_TOOLS = ("custom_fusion", "fus", "jet", "make_jaxpr", "mosaic", "mpmd", "pallas", "sparsify")
_TRANSFORMS = ("jax._src.interpreters", "jax._src.ad_checkpoint")

with eval_context():
    _UNTRACED = get_opaque_trace_state()


def is_tracing() -> bool:
    return bool(get_opaque_trace_state() != _UNTRACED)


def is_under_transformation() -> bool:
    """Also true where JAX runs part of a transformed function eagerly, as it does a custom rule."""
    modules = (frame.f_globals.get("__name__") or "" for frame, _ in traceback.walk_stack(None))
    return is_tracing() or is_jit_disabled() or any(m.startswith(_TRANSFORMS) for m in modules)


def _iterate_traces() -> Iterator[Any]:
    trace = find_top_trace(())
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)


def get_vmap_sizes() -> list[Any]:
    """The size of each `vmap` that this call is under."""
    return [trace.axis_data.size for trace in _iterate_traces() if hasattr(trace, "axis_data")]


def supports_custom_primitives(x: jax.Array) -> bool:
    """Whether every active transformation is one that `define_linear_primitive` has rules for."""
    for trace in _iterate_traces():
        info = getattr(getattr(trace, "frame", None), "debug_info", None)
        kind = type(trace)
        is_known = kind.__module__.startswith("jax._src.") and kind.__name__.startswith(_TRACES)
        if not is_known or (info and info.traced_for.startswith(_TOOLS)):
            return False
    return not isinstance(getattr(jax.typeof(x), "layout", None), Layout)  # `explicit_layout`


def define_linear_primitive(
    name: str,
    *,
    decompose: Callable[..., jax.Array | None],
    transpose: Callable[..., jax.Array],
    batch: Callable[..., jax.Array],
    lower: Callable[..., jax.Array],
) -> Callable[..., jax.Array]:
    """A primitive with one input, whose result has the parameter `shape` and the same dtype.

    Each rule gets an array first and the parameters last. `decompose` may give the result before
    the primitive is bound, also when a finished jaxpr is run again. `transpose` gets the input's
    shape too, `batch` has the mapped axis first, and `lower` is told if it is for one CPU.
    """

    class DecomposingPrimitive(Primitive):
        def bind(self, x: Any, **params: Any) -> Any:
            y = decompose(x, **params)
            return Primitive.bind(self, x, **params) if y is None else y

    def eval_abstractly(x: Any, **params: Any) -> Any:
        return x.update(shape=params["shape"], sharding=x.sharding.update(spec=PartitionSpec()))

    def apply_transpose_rule(y: Any, x: Any, **params: Any) -> list[Any]:
        return [None if isinstance(y, ad.Zero) else transpose(y, x.aval.shape, **params)]

    def apply_batching_rule(_: Any, args: Any, axes: Any, **params: Any) -> tuple[Any, int | None]:
        if axes[0] is None:
            return primitive.bind(*args, **params), None
        return batch(jnp.moveaxis(args[0], axes[0], 0), **params), 0

    def apply_lowering_rule(context: mlir.LoweringRuleContext, x: Any, **params: Any) -> Any:
        module = context.module_context
        is_single_cpu = (
            tuple(module.platforms) == ("cpu",)
            and not module.lowering_parameters.for_export
            and isinstance(module.axis_context, mlir.ShardingContext)
            and module.axis_context.num_devices == 1
        )
        return mlir.lower_fun(lambda x: lower(x, is_single_cpu, **params), False)(context, x)

    primitive: Primitive = DecomposingPrimitive(name)
    primitive.def_impl(partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(eval_abstractly)
    ad.deflinear2(primitive, apply_transpose_rule)
    batching.fancy_primitive_batchers[primitive] = apply_batching_rule
    mlir.register_lowering(primitive, apply_lowering_rule)
    return primitive.bind


def constrain_row_major(x: jax.Array) -> jax.Array:
    """Ends a fusion here. An optimization barrier would too, but would not fix the layout."""
    constrained: jax.Array = with_layout_constraint(x, Layout(tuple(range(x.ndim))))
    return constrained


def is_jit_disabled() -> bool:
    return bool(jax.config.jax_disable_jit)


def set_weak_type(x: jax.Array, weak_type: bool) -> jax.Array:
    params = {"new_dtype": x.dtype, "weak_type": weak_type, "sharding": None}
    result: jax.Array = primitives.convert_element_type_p.bind(x, **params)
    return result


def bind_eqn(eqn: JaxprEqn, args: Any, params: dict[str, Any]) -> Any:
    return eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(params))


def get_source_lines(eqn: JaxprEqn) -> list[tuple[str, int]]:
    """The files and lines of the calls that created `eqn`, innermost first."""
    stack = eqn.source_info.traceback
    return [(frame.file_name, frame.line_num) for frame in stack.frames] if stack else []


def requests_sharding(eqn: JaxprEqn) -> bool:
    """Whether the user gave the result of `eqn` a sharding."""
    shardings = eqn.params.get("out_shardings", ())
    is_constraint = eqn.primitive.name in ("device_put", "reshard", "sharding_constraint")
    return is_constraint or any(isinstance(x, jax.sharding.Sharding) for x in shardings)


def lower_and_prune(traced: Any) -> tuple[Jaxpr, list[bool]]:
    """The jaxpr without high-level primitives or dead code, and which of its inputs are used."""
    jaxpr = traced.lojax.jaxpr  # tracers that the function closed over are its first inputs
    jaxpr = jaxpr.with_consts([*jaxpr.consts, *traced._consts])
    pruned, _, is_used = partial_eval.dce_jaxpr_consts(jaxpr, [True] * len(jaxpr.outvars))
    return pruned, is_used


def compute_dense_ragged_dot(*args: Any, **params: Any) -> Any:
    """What `ragged_dot_general` lowers to on a CPU: a masked product with every group."""
    params.pop("reduction_order", None)
    return lax._ragged_dot_general_impl(*args, **params)


def find_foreign_primitive(jaxpr: Jaxpr) -> JaxprEqn | None:
    """A user's high-level primitive, whose own derivative `lower_and_prune` would discard."""
    for eqn in jaxpr.eqns:
        if not type(eqn.params.get("_prim", eqn)).__module__.startswith("jax."):
            return eqn
        for body in core.jaxprs_in_params(eqn.params):
            if found := find_foreign_primitive(body):
                return found
    return None


def get_debug_callback(eqn: JaxprEqn) -> tuple[Callable[..., Any], bool]:
    """The function that a debug primitive calls with its operands, and whether it is ordered."""
    params = eqn.params
    if "callback" in params:
        return params["callback"], params["effect"] is debugging.ordered_debug_effect
    options = dict(params["np_printoptions"]), params["has_placeholders"], params["logging_record"]
    write = partial(debugging._format_print_callback, params["fmt"], *options)
    callback = debugging._make_flat_callback(params["in_tree"], write, params["static_args"])
    return callback, params["ordered"]


def unwrap_vmap(x: Any) -> Any:
    """`vmap` makes a new tracer for each argument, even for one array that is passed twice."""
    while isinstance(x, Tracer) and getattr(x, "batch_dim", None) == 0:
        x = getattr(x, "val")  # noqa: B009
    return x


def make_struct(aval: Any, **overrides: Any) -> jax.ShapeDtypeStruct:
    fields = {"shape": aval.shape, "sharding": None if aval.sharding.mesh.empty else aval.sharding}
    return jax.ShapeDtypeStruct(dtype=aval.dtype, weak_type=aval.weak_type, **fields | overrides)


def get_current_trace() -> Any:
    return find_top_trace(())


def get_avals(values: Sequence[Any]) -> list[Any]:
    """A hashable type for each value. An NNX variable may hold a pytree of arrays."""
    return list(map(_get_aval, values))


def _get_aval(value: Any) -> Any:
    try:
        return core.shaped_abstractify(value)
    except TypeError:
        leaves, treedef = jax.tree.flatten(value)
        return treedef, *map(core.shaped_abstractify, leaves)


def get_array_shapes(avals: Sequence[Any]) -> list[tuple[int, ...]]:
    """It is `()` for what cannot be padded, such as a `jax.Ref` or a pytree."""
    return [aval.shape if type(aval) is core.ShapedArray else () for aval in avals]


def make_type_key(values: Sequence[Any]) -> tuple[Any, ...]:
    """With equal shardings, equal keys imply equal avals. It is 20 times faster than those."""
    types = [x.aval if type(x) is ArrayImpl else (type(x), _get_aval(x)) for x in values]
    return get_trace_context(), *types


def get_native_function(compiled: Any) -> Any:
    """What `compiled.__call__` forwards to, with no Python frame in which Ctrl-C could raise."""
    return compiled._executable.create_cpp_call(compiled._params) or compiled


def get_trace_context() -> Any:
    """The settings that select among the traces and executables of `jit`."""
    return config.trace_context(), mesh.get_concrete_mesh()


def is_transfer_guarded() -> bool:
    return bool(
        config.transfer_guard_host_to_device.value
        or config.transfer_guard_device_to_device.value
        or config.transfer_guard_device_to_host.value
    )


def is_checking_for_nans() -> bool:
    return bool(config.debug_nans.value or config.debug_infs.value)


def consume_cached_partial() -> None:
    """`nnx.cached_partial` raises unless the function that it wraps takes its cache."""
    sys.modules["flax.nnx.graphlib"].GRAPH_CONTEXT.tmp_static_cache = None


# How JAX's own functions use a symbolic dimension. A function that is missing from these tables
# costs a guard or a specialization, and changes no result.

# These only forward a comparison, so their caller counts as its call site.
COMPARISON_HELPERS = frozenset(
    {
        "definitely_equal",
        "definitely_equal_one_of_dim",
        "definitely_equal_shape",
        "is_constant_shape",
        "unsafe_map",
    }
)
# These call `operator.index` or `int` to detect a constant, and catch the TypeError.
CONSTANT_PROBES = frozenset(
    {
        "_canonicalize_dimension",
        "canonicalize_slice",
        "fori_loop",
        "is_constant_dim",
        "NDIndexer.to_dynamic_slice",
        "NDIndexer.to_static_slice",
        "_ensure_index_tuple",
    }
)
# These raise if a probe fails, although they then use the size only in arithmetic.
CONSTANT_CHECKS = frozenset({"_shuffle", "_squeeze"})
# These test sizes for equality only to select a shorter program with the same result.
EQUALITY_SHORTCUTS = frozenset(
    {
        "_get_sharding_for_varying_out_shape",
        "_index_to_gather",
        "broadcast_batcher",
        "broadcast_in_dim",
        "diagonal",
    }
)
# If two sizes are equal, these select a shorter program with the same result as otherwise, unless
# they would have raised. `mask_inputs` relies on that, since there each guard costs a branch.
SHAPE_RULE_MODULES = (
    *("jax._src.lax.", "jax._src.interpreters.", "jax._src.core", "jax._src.util"),
    *("jax._src.numpy.einsum", "jax._src.numpy.util", "jax._src.numpy.vectorize"),
    *("jax._src.numpy.tensor_contractions", "jax._src.numpy.ufuncs", "opt_einsum"),
)
SHAPE_RULE_FUNCTIONS = frozenset({"_take"})
# These accept only an instance of `int`, and then work with a symbolic one too.
INTEGER_CHECKS = frozenset({"_is_integer_index", "canonicalize_shape"})
# These compute the iteration count of a binary search, where further iterations change nothing.
ITERATION_BOUNDS = frozenset({"_searchsorted_scan_impl"})
# These format the shape in the name of a type.
TYPE_FORMATTERS, CORE_MODULE = frozenset({"_get_shape_sharding_str"}), core.__name__
# These check that a device count divides a size.
SHARD_SIZE_CHECKS = frozenset({"_check_divisibility", "_divide_shape_by_partitions"})

SYMBOLIC_VALUE = "nnreshape_symbolic_value"
_symbolic_value_p = Primitive(SYMBOLIC_VALUE)
_symbolic_value_p.def_abstract_eval(lambda scalar: jax.typeof(scalar.value))
# Reached only through a cached jaxpr that outlives its trace, where `jit` would keep a constant.
_symbolic_value_p.def_impl(lambda scalar: jnp.asarray(scalar.value))
mlir.register_lowering(_symbolic_value_p, mlir.lower_fun(lambda scalar: scalar.value, False))


def bind_symbolic_value(scalar: Any) -> Any:
    return _symbolic_value_p.bind(scalar=scalar)


def register_dimension_types(dimension_type: type, scalar_type: type) -> None:
    """Registers the classes where JAX registers its own symbolic dimension.

    A few functions of JAX convert a size to an integer although a symbolic one would do. Each gets
    a wrapper, once, that changes nothing for any other type.
    """
    for cls in (dimension_type, scalar_type):
        core.pytype_aval_mappings[cls] = lambda x: jax.typeof(x.value)
        dtypes.register_canonicalize_value_handler(cls, _stage_scalar)
    dtypes.python_scalar_types.add(dimension_type)
    dtypes.python_scalar_types_to_dtypes[dimension_type] = dtypes.python_scalar_types_to_dtypes[int]
    make_constant: Any = lax._const
    get_concrete_value = core.concrete_or_error

    def is_dynamic(value: Any) -> bool:
        return type(value) is dimension_type and core.is_symbolic_dim(value)

    def make_constant_or_stage(example: Any, value: Any) -> Any:  # for `pmean` over a `vmap`
        if not is_dynamic(value):
            return make_constant(example, value)
        return value if type(example) is int else jnp.full_like(example, value, shape=())

    def get_concrete_value_or_size(force: Any, val: Any, context: str = "") -> Any:
        if force in (int, operator.index) and is_dynamic(val):  # for `random.choice(key, n)`
            return val
        return get_concrete_value(force, val, context)

    def get_index_or_size(value: Any) -> Any:  # for convolution padding and FFT lengths
        return value if is_dynamic(value) else operator.index(value)

    vars(lax)["_const"] = make_constant_or_stage
    vars(core)["concrete_or_error"] = get_concrete_value_or_size
    operators = SimpleNamespace(**vars(operator) | {"index": get_index_or_size})
    vars(convolution)["operator"] = vars(fft)["operator"] = operators


def wrap_arange(wrap: Callable[[Any], Any]) -> None:
    vars(lax_numpy)["_arange"] = wrap(lax_numpy._arange)


def wrap_getitem(wrap: Callable[[Any], Any]) -> None:
    vars(indexing)["rewriting_take"] = wrap(indexing.rewriting_take)


def wrap_jvp_rule(name: str, wrap: Callable[[str, Any], Any]) -> None:
    primitive = getattr(primitives, f"{name}_p")
    ad.primitive_jvps[primitive] = wrap(name, ad.primitive_jvps[primitive])


def _stage_scalar(scalar: Any) -> Any:
    return dtypes.canonicalize_value(scalar.stage())


def is_symbolic_dim(value: object) -> bool:
    """True for the dimensions of `jax.export` and of `batch_jit`."""
    return bool(core.is_symbolic_dim(value))
