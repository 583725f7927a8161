"""Reads from a NumPy array only the elements that a plan keeps, which matters for a mapped file."""

import math
import mmap
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnreshape.ops.base import Op
from nnreshape.ops.slice import Slice
from nnreshape.ops.transpose import Transpose
from nnreshape.plan import Plan
from nnreshape.runtime.inputs import allocate_aligned, copy_checked, copy_if_mutable, get_jax_dtype
from nnreshape.shapes.sizes import is_concrete
from nnreshape.validation.values import convert_fill_value

GATHER_COST = 32  # reading one element by its index costs about as much as copying this many
CHUNK_SIZE = 2**16


def copy_required_elements(array: NDArray[Any], plan: Plan) -> tuple[Any, Plan]:
    """A private copy of what `plan` needs, and the plan that remains to be applied to it."""
    if plan.ops and isinstance(first := plan.ops[0], Slice):
        with suppress(ValueError):  # NumPy would copy the whole array to reshape it
            array = array.reshape(first.input_shape, copy=False)[first.slices]
            plan = Plan(array.shape, plan.ops[1:], plan.output_shape)
    if ops := _select_host_ops(array, plan.ops):
        gathered = _gather_output(array, ops)
        return gathered, Plan(gathered.shape, plan.ops[len(ops) :], plan.output_shape)
    if not array.flags.c_contiguous:
        # NumPy transposes slowly, so copy in memory order and let XLA restore the axis order.
        order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]) or -np.inf)
        array = array.transpose(order)
        restore = Transpose(array.shape, tuple(map(order.index, range(array.ndim))))
        plan = Plan.create_identity(array.shape).append(restore, *plan.ops, shape=plan.output_shape)
    return copy_if_mutable(array), plan


def _select_host_ops(array: NDArray[Any], ops: Sequence[Op]) -> Sequence[Op]:
    """The ops up to the smallest output, if that is a small part of the array or of a file."""
    leading = list(takewhile(lambda op: op.has_sources and is_concrete(op.output_shape), ops))
    counts = [array.size, *(math.prod(op.output_shape) for op in leading)]
    is_cheaper = _is_memory_mapped(array) or min(counts) * GATHER_COST <= array.size
    return leading[: counts.index(min(counts))] if is_cheaper else []


def _is_memory_mapped(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def _gather_output(array: NDArray[Any], ops: Sequence[Op]) -> NDArray[Any]:
    """Traces each output element back to its source, in chunks that bound the memory."""
    result = allocate_aligned((math.prod(ops[-1].output_shape),), get_jax_dtype(array))
    for start in range(0, result.size, CHUNK_SIZE):
        chunk = result[start : start + CHUNK_SIZE]
        indices, fills = np.arange(start, start + chunk.size), []
        for op in reversed(ops):
            indices, is_constant, constant = op.find_sources(indices)
            if is_constant is not None:
                fills.append((is_constant, convert_fill_value(constant, result.dtype)))
        copy_checked(array[np.unravel_index(indices, array.shape)], chunk)
        for mask, value in reversed(fills):
            chunk[mask] = value
    return result
