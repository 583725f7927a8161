"""Executes a call: inline under a trace, and through a cached compiled function otherwise."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from nnreshape.compat import Tracer, is_tracing, is_under_transformation
from nnreshape.errors import CopyRequiredError, InvalidShapeError, ReshapeError
from nnreshape.plan import Plan
from nnreshape.runtime.aliasing import alias_buffer
from nnreshape.runtime.host_arrays import copy_required_elements
from nnreshape.runtime.inputs import ArrayLike, Input, as_input, copy_if_mutable, get_jax_dtype
from nnreshape.runtime.lowering import lower_plan
from nnreshape.shapes.sizes import Shape

MAX_CACHED_PLANS = 512
MAX_COMPILED_FUNCTIONS = 400  # each takes up to 0.4 MB, so the cache stays under 200 MB
MAX_COMPILED_ARRAYS = 64  # with more inputs or outputs, compiling takes seconds
MIN_ADOPTED_BYTES = 2**20  # from here on, a second copy costs more than the 100 µs of device_put

type Function = Callable[..., Any]


class Plannable(Hashable, Protocol):
    """Equal instances give equal plans."""

    @property
    def name(self) -> str:
        """The name of its operations in a profile."""

    def build_plan(self, input_shape: Shape) -> Plan: ...

    def annotate_error(self, error: ReshapeError, input_shape: Shape) -> None: ...


class FixedPlan(NamedTuple):
    """The plan of a view, which is built already."""

    plan: Plan
    name: str = "view"

    def build_plan(self, input_shape: Shape) -> Plan:
        return self.plan

    def annotate_error(self, error: ReshapeError, input_shape: Shape) -> None:
        error.set_request("view(x).materialize()", input_shape)


class Executable:
    def __init__(self, plan: Plan, name: str) -> None:
        self.plan, self.name = plan, name
        self.is_concrete = plan.is_concrete
        self.has_fast_path = not plan.is_identity and self.is_concrete

    def get_compiled(self, donate: bool = False) -> Callable[..., jax.Array]:
        """A function of the input, and of any offsets that were extracted from the plan."""
        return _get_compiled(_compile_plan, self, donate)


@lru_cache(maxsize=MAX_CACHED_PLANS)
def get_executable(call: Plannable, shape: Shape) -> Executable:
    return Executable(call.build_plan(shape), call.name)


def execute_call(
    call: Plannable, x: ArrayLike, copy: bool | None = None, donate: bool = False
) -> jax.Array:
    """With `copy=False`, `call` must have checked that its plan moves no element."""
    kind: type = type(x)
    is_on_device = _is_device_array(kind)
    array: Any = x if is_on_device else as_input(x)
    executable = get_executable(call, array.shape)
    try:
        if is_on_device and executable.has_fast_path and copy is None and not donate:
            return executable.get_compiled()(array)
        if isinstance(array, Tracer):
            with jax.named_scope(executable.name):
                return lower_plan(executable.plan, array)
        if not executable.is_concrete and not is_tracing():
            raise InvalidShapeError(
                "a symbolic size has no value outside jax.export. Give a number."
            )
        # Under `grad` or `vmap` an argument can be concrete, and still belongs to the caller.
        if donate and isinstance(array, jax.Array) and not is_under_transformation():
            return _execute_in_place(executable, array)
        if copy is False and array.size:
            return _execute_aliased(executable, array)
        return _execute_copying(executable, array, force_copy=bool(copy))
    except ReshapeError as error:
        call.annotate_error(error, array.shape)
        raise


def execute_plan(plan: Plan, x: Input) -> jax.Array:
    """A loop over a view tends to move its slices, so their offsets are run-time arguments."""
    call = FixedPlan(plan)
    kind: type = type(x)
    if not _is_device_array(kind) or plan.is_identity or not plan.is_concrete:
        return execute_call(call, x)
    try:
        return _execute_with_offsets(call, x)
    except ReshapeError as error:
        call.annotate_error(error, x.shape)
        raise


def execute_variadic[Key: Hashable, T](
    function: Callable[[Key, Sequence[Any]], T],
    key: Key,
    arrays: Sequence[ArrayLike],
    output_count: int = 1,
) -> T:
    """`function(key, arrays)` in one dispatch. If they are many, it gets NumPy arrays."""
    inputs: Any = arrays
    if not all(map(_is_device_array, map(type, arrays))):
        inputs = list(map(as_input, arrays))
        if any(isinstance(x, Tracer) for x in inputs):
            return function(key, [jnp.asarray(copy_if_mutable(x)) for x in inputs])
    if max(len(inputs), output_count) > MAX_COMPILED_ARRAYS and _can_run_on_host(inputs):
        dtype = jnp.result_type(*set(map(get_jax_dtype, inputs)))
        committed = (x.sharding for x in inputs if isinstance(x, jax.Array) and x.committed)
        with jax.transfer_guard("allow"):
            host_arrays = [np.asarray(copy_if_mutable(x), dtype) for x in inputs]
            on_device: T = jax.device_put(function(key, host_arrays), next(committed, None))
        return on_device
    compiled = _get_compiled(_compile_variadic, function, key, *[x.shape for x in inputs])
    result: T = compiled(*inputs if inputs is arrays else map(copy_if_mutable, inputs))
    return result


@lru_cache(maxsize=MAX_COMPILED_FUNCTIONS)
def _get_compiled(compile_function: Callable[..., Function], *key: Hashable) -> Function:
    """JAX frees an executable when its function leaves this cache."""
    return compile_function(*key)


def _compile_plan(executable: Executable, donate: bool) -> Function:
    plan, name = executable.plan, executable.name

    def nnreshape(x: jax.Array, *offsets: jax.Array) -> jax.Array:
        with jax.named_scope(name):
            # jit would return an unmodified argument without copying it.
            return jnp.copy(x) if plan.is_identity else lower_plan(plan, x, offsets)

    if not all(op.is_cacheable for op in plan.ops):
        return lambda x, *offsets: nnreshape(jnp.asarray(x), *offsets)
    return jax.jit(nnreshape, donate_argnums=(0,) if donate else ())


def _compile_variadic(function: Function, key: Hashable, *shapes: Shape) -> Function:
    def nnreshape(*arrays: jax.Array) -> Any:
        return function(key, arrays)

    return jax.jit(nnreshape)


@lru_cache(maxsize=64)
def _is_device_array(kind: type) -> bool:
    """Several times faster than isinstance, for which a tracer is a jax.Array too."""
    return issubclass(kind, jax.Array) and not issubclass(kind, Tracer)


def _can_run_on_host(inputs: Sequence[Input]) -> bool:
    """NumPy has no shardings, weak types or PRNG keys."""
    avals = (jax.typeof(x) for x in inputs if isinstance(x, jax.Array))
    return not is_tracing() and not any(
        aval.weak_type or aval.sharding.mesh.size or jnp.issubdtype(aval.dtype, jax.dtypes.extended)
        for aval in avals
    )


def _execute_copying(executable: Executable, x: Input, force_copy: bool) -> jax.Array:
    if not isinstance(x, np.ndarray):
        return x if executable.plan.is_identity and not force_copy else executable.get_compiled()(x)
    array, plan = copy_required_elements(x, executable.plan)
    if not plan.ops and array.nbytes >= MIN_ADOPTED_BYTES:
        result: jax.Array = jax.device_put(array.reshape(plan.output_shape))
        return result
    if plan is executable.plan and not any(op.shrinks for op in plan.ops):
        return executable.get_compiled()(array)
    return _execute_with_offsets(FixedPlan(plan, executable.name), array)


def _execute_with_offsets(call: FixedPlan, x: Input) -> jax.Array:
    plan, offsets = call.plan.extract_offsets()
    return get_executable(FixedPlan(plan, call.name), x.shape).get_compiled()(x, *offsets)


def _execute_in_place(executable: Executable, x: jax.Array) -> jax.Array:
    result = executable.get_compiled(donate=True)(x)
    # XLA copies instead while another array aliases the buffer. The input is deleted either way.
    if not x.is_deleted():
        x.delete()
    return result


def _execute_aliased(executable: Executable, x: Input) -> jax.Array:
    try:
        if executable.plan.ops:
            raise CopyRequiredError("out_sharding may move the data. Drop it, or drop copy=False.")
        return alias_buffer(x, executable.plan.output_shape)
    except CopyRequiredError:
        # XLA manages a constant under jit, and an array in its own shape aliases itself.
        if is_tracing() or (executable.plan.is_identity and isinstance(x, jax.Array)):
            return _execute_copying(executable, x, force_copy=False)
        raise
