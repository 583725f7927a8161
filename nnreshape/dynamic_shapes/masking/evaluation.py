"""Evaluates every branch on padded arrays, and selects the results of the one that is active."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nnreshape import compat
from nnreshape.dynamic_shapes.call import Call
from nnreshape.dynamic_shapes.context import UnsupportedPrimitiveError, get_zero, resize_axes
from nnreshape.dynamic_shapes.diagnostics import describe_unsupported
from nnreshape.dynamic_shapes.dimensions import Dimensions
from nnreshape.dynamic_shapes.flat_function import FlatFunction, Outputs
from nnreshape.dynamic_shapes.masking.branches import Branch, trace_branches
from nnreshape.dynamic_shapes.masking.control_flow import RULES
from nnreshape.dynamic_shapes.masking.counts import CountSizes
from nnreshape.dynamic_shapes.masking.differentiable import DifferentiableInterpreter
from nnreshape.dynamic_shapes.masking.masks import Mask
from nnreshape.dynamic_shapes.nnx_state import Graph, is_random_state
from nnreshape.dynamic_shapes.regions import get_largest_sizes
from nnreshape.dynamic_shapes.symbolic_dim import SymbolicDim, find_static_bound
from nnreshape.errors import BatchError
from nnreshape.ops.pad import resize_axis
from nnreshape.runtime.inputs import copy_if_mutable

RULE_HINT = "Move that operation out of the function, or reduce the selected axis before it."


@dataclass(eq=False)
class Dimension:
    """A mask; or with no mask, a dynamic dimension of an enclosing trace, which has `size`."""

    name: str
    size: Any  # of the axis outside the function
    mask: Mask | None

    def __post_init__(self) -> None:
        self.limit = _get_static_bound(self.size)
        self.count = self.mask.count if self.mask else jnp.asarray(self.size, "int32")


@dataclass(frozen=True)
class BranchResults:
    leaves: list[Any]  # with zeros in the padding
    axes: list[list[set[str]]]  # for each axis of each leaf, the dimensions whose count it has
    is_active: Any


def eval_masked(
    function: FlatFunction, values: list[Any], masks: dict[int, dict[int, Mask]], graph: Graph
) -> tuple[Outputs, list[Any]]:
    dimensions, values, axes = _compact_inputs(values, masks, function.inputs.names)
    types = [jax.tree.map(_get_type, value) for value in values]
    limits, avals = {name: d.limit for name, d in dimensions.items()}, compat.get_avals(types)
    call = Call(types, avals, Dimensions((), axes), limits, dict.fromkeys(axes))
    branches, is_complete = trace_branches(function, call)
    main, *others = sorted(branches, key=_count_points, reverse=True)
    for branch in others:
        _check_same_results(main, branch)
    is_conditional = bool(others) or not is_complete
    results = [
        _eval_branch(branch, values, axes, dimensions, is_conditional) for branch in (main, *others)
    ]
    outputs = main.trace.outputs
    # Where the function would raise, it writes no state.
    written = [graph.leaves[index] for index in outputs.update.written]
    previous = [(x, y) for x in written for y in jax.tree.leaves(x.get_raw_value())]
    defaults = dict(enumerate(previous, outputs.array_count))
    leaves = []
    for index, leaf in enumerate(results[0].leaves):
        variable, default = defaults.get(index, (None, None))
        if is_conditional and not is_random_state(variable):  # which `nnx.vmap` may broadcast
            leaf = _select_result(results, index, default)
        per_branch = zip(*(result.axes[index] for result in results), strict=True)
        names = [set.intersection(*candidates) for candidates in per_branch]
        leaves.append(_expand_result(leaf, [dimensions[min(x)] if x else None for x in names]))
    return outputs, leaves


def _compact_inputs(
    values: list[Any], masks: dict[int, dict[int, Mask]], array_names: Sequence[str]
) -> tuple[dict[str, Dimension], list[Any], dict[int, dict[int, str]]]:
    """The dimensions by name, the padded values, and the dimension of each dynamic axis."""
    dimensions: dict[Any, Dimension] = {}
    values, axes = list(values), dict[int, dict[int, str]]()
    for index, x in enumerate(values):
        own_masks = masks.get(index, {})
        if isinstance(x, np.ndarray) and x.dtype.kind in "iu":
            x = copy_if_mutable(x)  # raises for an integer that would wrap around
        for axis, mask in own_masks.items():
            x = mask.compact(jnp.asarray(x), axis)
        for axis, size in enumerate(getattr(x, "shape", ())):
            if (key := own_masks.get(axis, size)) is size and type(size) is int:
                continue
            if key not in dimensions:
                name = f"{array_names[index]}.shape[{axis}]"
                dimensions[key] = Dimension(name, size, own_masks.get(axis))
            axes.setdefault(index, {})[axis] = dimensions[key].name
            x = _resize_axis(x, axis, dimensions[key].limit)
        values[index] = x
    return {dimension.name: dimension for dimension in dimensions.values()}, values, axes


def _get_static_bound(size: Any) -> int:
    if type(size) is not SymbolicDim and compat.is_symbolic_dim(size):
        raise BatchError(
            f"an argument has the symbolic size {size}. In an export only the batch of an "
            "enclosing jax.vmap may be symbolic."
        )
    return find_static_bound(size) if type(size) is SymbolicDim else int(size)


def _resize_axis(x: jax.Array, axis: int, size: Any) -> jax.Array:
    """`size` or the size of the axis may be symbolic, and is not compared."""
    if type(size) is int and type(x.shape[axis]) is int:
        return resize_axes(x, {axis: size})
    return resize_axis(x, axis, size)


def _get_type(x: Any) -> Any:
    return compat.make_struct(jax.typeof(x)) if isinstance(x, jax.Array) else x


def _count_points(branch: Branch) -> int:
    return sum(math.prod(map(len, region.values())) for region in branch.regions)


def _check_same_results(main: Branch, other: Branch) -> None:
    def describe(branch: Branch) -> Any:
        outputs, avals = branch.trace.outputs, branch.trace.jaxpr.out_avals
        types = [f"{aval.dtype} of rank {aval.ndim}" for aval in avals]
        return types, outputs.structure, outputs.update, outputs.state_treedef

    if (actual := describe(other)) != (expected := describe(main)):
        counts = [get_largest_sizes(branch.regions[0]) for branch in (main, other)]
        raise BatchError(
            f"the function returns or writes {expected[0]} for {counts[0]}, but {actual[0]} or "
            f"another structure for {counts[1]}, because {other.cause or main.cause}"
        )


def _eval_branch(
    branch: Branch,
    values: list[Any],
    axes: dict[int, dict[int, str]],
    dimensions: dict[str, Dimension],
    is_conditional: bool,
) -> BranchResults:
    trace, is_active = branch.trace, None
    counts = {name: dimension.count for name, dimension in dimensions.items()}
    if is_conditional:  # an inactive branch runs at counts for which it is valid
        is_active = branch.test_counts(counts, {name: d.limit for name, d in dimensions.items()})
        largest = get_largest_sizes(branch.regions[0])
        counts = {name: jnp.where(is_active, counts[name], largest[name]) for name in counts}
    sizes = CountSizes(trace.scope, branch.ranges, counts, is_active)
    interpreter = DifferentiableInterpreter(sizes, branch, RULES, {})
    owners = [index for index, value in enumerate(values) for _ in jax.tree.leaves(value)]
    used = compress(zip(owners, jax.tree.leaves(values), strict=True), trace.is_used)
    args = []
    for (index, x), var in zip(used, trace.jaxpr.invars, strict=True):
        if index in axes:
            x = interpreter.mask_value(
                interpreter.conform_to_type(x, var), interpreter.get_shape(var)
            )
        else:
            interpreter.mark_shared([x])
        args.append(x)
    interpreter.mark_shared(trace.jaxpr.consts)
    try:
        if eqn := compat.find_foreign_primitive(trace.original_jaxpr):
            failure = UnsupportedPrimitiveError(
                "is a user's primitive with a derivative of its own"
            )
            failure.eqns.append(eqn)
            raise failure
        leaves = interpreter.eval_jaxpr(trace.jaxpr, *args)
    except UnsupportedPrimitiveError as error:
        raise BatchError(str(describe_unsupported(error)._replace(hint=RULE_HINT))) from None
    shapes = list(map(interpreter.get_shape, trace.jaxpr.outvars))
    leaves = [
        sizes.fill_padding(x, shape, range(len(shape)), get_zero(x.dtype)) if _is_plain(x) else x
        for x, shape in zip(map(jnp.asarray, leaves), shapes, strict=True)
    ]
    expressions = {
        name: trace.scope.get_size(name) if name in trace.scope.values else low
        for name, (low, _) in branch.ranges.items()
    }
    names = [[{n for n in counts if expressions[n] == size} for size in shape] for shape in shapes]
    return BranchResults(leaves, names, is_active)


def _is_plain(x: jax.Array) -> bool:
    return not jnp.issubdtype(x.dtype, jax.dtypes.extended)


def _select_result(results: list[BranchResults], index: int, default: Any) -> jax.Array:
    candidates = [result.leaves[index] for result in results]
    shape = tuple(map(max, zip(*(x.shape for x in candidates), strict=True)))
    if default is None or default.shape != shape or default.dtype != candidates[0].dtype:
        is_inexact = jnp.issubdtype(candidates[0].dtype, jnp.inexact)
        default = jnp.zeros_like(candidates[0], shape=shape)
        default = jnp.full_like(default, jnp.nan) if is_inexact else default
    selected: jax.Array = default
    for result, x in zip(results, candidates, strict=True):
        selected = lax.select(result.is_active, resize_axes(x, dict(enumerate(shape))), selected)
    return selected


def _expand_result(y: jax.Array, dimensions: list[Dimension | None]) -> jax.Array:
    for axis, dimension in reversed(list(enumerate(dimensions))):
        if dimension:
            y = _resize_axis(resize_axes(y, {axis: dimension.limit}), axis, dimension.size)
            y = dimension.mask.expand(y, axis) if dimension.mask else y
    return y
