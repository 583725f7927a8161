"""Converts the samples of `pad_sequences` to one column of NumPy arrays for each field."""

import array
import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from numbers import Integral, Number
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from nnreshape.errors import BatchError
from nnreshape.padding import check_array, flatten_with_names, is_array_like
from nnreshape.validation.values import can_represent

_TEXT_TYPES = (str, bytes, os.PathLike)


class Column(NamedTuple):
    """One field of all samples. An item is None where the sample has an empty list."""

    names: list[str]
    items: list[Any]
    is_text: bool


def flatten_samples(sequences: Sequence[Any]) -> tuple[list[Column], Any]:
    """The columns, and the structure of a sample."""
    if not isinstance(sequences, list | tuple):
        raise TypeError(
            f"pad_sequences takes a list with one item for each sample, not "
            f"{type(sequences).__name__}. For arrays that are stacked already, use pad_batch."
        )
    if not sequences:
        raise BatchError("there is no sample. Skip this batch.", size=0)
    rows, first = [], jax.tree.structure(sequences[0], _is_field)
    for index, sample in enumerate(sequences):
        fields, structure = flatten_with_names(sample, f"sequences[{index}]", _is_field)
        if structure != first:
            raise BatchError(
                f"sequences[0] is {first}, but sequences[{index}] is {structure}. Give each sample "
                "the same fields, and each sequence as a list or an array."
            )
        rows.append(fields.items())
    return [_make_column(dict(fields)) for fields in zip(*rows, strict=True)], first


def promote_dtypes(arrays: Collection[NDArray[Any]]) -> np.dtype[Any]:
    """As NumPy promotes, but integers stay exact: it makes floats of uint64 and a signed type."""
    dtype = np.result_type(*{x.dtype for x in arrays})
    if dtype.kind != "f" or any(x.dtype.kind not in "biu" for x in arrays):
        return dtype
    minimum = min(int(x.min(initial=0)) for x in arrays)
    maximum = max(int(x.max(initial=0)) for x in arrays)
    if minimum < 0 and not can_represent(np.int64, maximum):
        raise BatchError(f"no integer type holds both {minimum} and {maximum}. Convert them.")
    return np.dtype(np.int64 if minimum < 0 else np.uint64)


def _is_field(node: object) -> bool:
    """A list is always one sequence, whatever its items are."""
    return isinstance(node, list) or is_array_like(node)


def _is_text(value: Any) -> bool:
    return isinstance(value[0] if isinstance(value, list) and value else value, _TEXT_TYPES)


def _make_column(fields: dict[str, Any]) -> Column:
    names, values = list(fields), list(fields.values())
    if any(map(_is_text, values)) and all(_is_text(x) or _is_empty_list(x) for x in values):
        return Column(names, values, True)
    return Column(names, list(map(_as_array, values, names)), False)


def _is_empty_list(value: object) -> bool:
    return isinstance(value, list) and not value


def _as_array(value: Any, name: str) -> NDArray[Any] | None:
    if _is_empty_list(value):
        return None
    if isinstance(value, list):
        return _convert_list(value, name)
    if not isinstance(value, Number | np.generic):
        check_array(value, name)
    return np.asarray(value)


def _convert_list(values: list[Any], name: str) -> NDArray[Any]:
    if type(values[0]) is int:  # twice as fast as NumPy, which first looks for a dtype
        with suppress(TypeError, OverflowError):
            return np.frombuffer(array.array("q", values), np.int64)
    if not isinstance(values[0], Number):
        for leaf in jax.tree.leaves(values, is_array_like):
            if not isinstance(leaf, Number | np.generic):
                check_array(leaf, f"an item of {name}")
    hint = "A list is one sequence. Hold the fields of a sample in a tuple or a dict."
    try:
        result = np.asarray(values)
    except ValueError:
        raise BatchError(f"{name} is a list of uneven items. {hint}") from None
    if result.dtype.kind in "OSU":
        raise BatchError(f"{name} is a list that no array of numbers can hold. {hint}")
    if result.dtype.kind == "f" and not isinstance(values[0], float):
        leaves = jax.tree.leaves(values)
        if (
            all(isinstance(x, Integral) or np.asarray(x).dtype.kind in "biu" for x in leaves)
            and leaves
        ):
            return np.asarray(values, promote_dtypes(list(map(np.asarray, leaves))))
    return result
