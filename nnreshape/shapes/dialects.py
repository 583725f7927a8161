"""The three ways to write a target shape, each translated to sizes, one -1 and None."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

from nnreshape.errors import (
    AmbiguousShapeError,
    AxisError,
    InvalidShapeError,
    MultipleInferredError,
    ReshapeError,
    annotate_errors,
    format_value,
)
from nnreshape.shapes.inference import find_sections, resolve_shape, split_axis
from nnreshape.shapes.sizes import Shape, Size, multiply_sizes, replace_nones, replace_unknowns
from nnreshape.validation.arguments import (
    MAX_AXES,
    ShapeLike,
    as_choice,
    as_flag,
    as_items,
    as_shape,
    as_size,
    check_limits,
)

type Dialect = Literal["numpy", "onnx", "mxnet"]

INFER, COPY, COPY_REST, MERGE, SPLIT = -1, 0, -2, -3, -4


def evaluate_shape(
    input_shape: ShapeLike, shape: ShapeLike, *, dialect: Dialect = "numpy", reverse: bool = False
) -> Shape:
    """The concrete shape that `shape` asks for, given the input's. No array is made.

    Args:
        input_shape: The shape of the input. A None is a size not known yet, and gives None wherever
            the result depends on it.
        shape: The whole output, batch axis included. One -1 is inferred, and None keeps the input
            axis at its position.
        dialect: `"numpy"`, `"onnx"` or `"mxnet"`: what 0 and negative entries mean.
        reverse: In MXNet's dialect, match the codes from the right.

    Raises:
        InvalidShapeError: An argument is malformed.
        MultipleInferredError: More than one size is -1.
        SizeMismatchError, IndivisibleError: The shape does not hold the elements of the input.
        AmbiguousShapeError: A -1 is combined with a size of zero.
        AxisError: An entry refers to an axis that the input lacks.

    In every dialect a positive or symbolic entry is that size, and one -1 is inferred:

    >>> evaluate_shape((32, 784), (-1, 28, 28, 1))
    (32, 28, 28, 1)

    In `"numpy"`, 0 is a size of zero. None keeps the input axis at its position, and the axes
    on each side of it must keep their element count:

    >>> evaluate_shape((0, 6), (3, 0))
    (3, 0)
    >>> evaluate_shape((0, 6), (None, 2, -1))
    (0, 2, 3)

    In `"onnx"`, 0 copies the input axis at its position:

    >>> evaluate_shape((2, 3, 4), (-1, 0, 2), dialect="onnx")
    (4, 3, 2)

    `"mxnet"` iterates over the input, and every size and -1 consumes one axis. 0 copies the next
    axis, -2 copies all that remain, -3 merges the next two, and `-4, a, b` splits the next one,
    where `a` or `b` may be a -1 of its own:

    >>> evaluate_shape((2, 3, 4), (4, 0, 2), dialect="mxnet")
    (4, 3, 2)
    >>> evaluate_shape((2, 3, 4), (-2, 1), dialect="mxnet")
    (2, 3, 4, 1)
    >>> evaluate_shape((2, 3, 4), (-3, 0), dialect="mxnet")
    (6, 4)
    >>> evaluate_shape((2, 3, 4), (0, 0, -4, -1, 2), dialect="mxnet")
    (2, 3, 2, 2)

    `reverse=True`, in that dialect only, iterates from the right, so a split reads `a, b, -4`:

    >>> evaluate_shape((10, 5, 4), (-1, 0), dialect="mxnet", reverse=True)
    (50, 4)
    """
    with annotate_errors("evaluate_shape", shape=shape):
        given = as_shape(input_shape, "input_shape", unknowns=True)
        target = TargetShape.validate(shape, dialect, reverse)
    with annotate_errors(f"evaluate_shape({target.entries})", given, shape=target.entries):
        return replace_unknowns(check_limits(target.evaluate(replace_nones(given))))


def as_target_sizes(values: ShapeLike, name: str, *, nones: bool = False) -> Shape:
    """Sizes and at most one -1, for a caller that has no dialect to suggest."""
    sizes = tuple(
        None if nones and size is None else as_size(size, f"each entry of {name}", minimum=INFER)
        for size in as_items(values, name)
    )
    _check_inferred(sizes, sizes, zero_is_size=True)
    return check_limits(sizes)


class TargetShape(NamedTuple):
    """A requested shape that is valid for some input."""

    entries: Shape
    dialect: Dialect
    reverse: bool

    @classmethod
    def validate(
        cls, shape: ShapeLike, dialect: Dialect = "numpy", reverse: bool = False
    ) -> TargetShape:
        dialect = as_choice(dialect, "dialect", ("numpy", "onnx", "mxnet"))
        reverse = as_flag(reverse, "reverse")
        # MXNet spends three entries on the two axes of a split, and may spend one on none.
        items = as_items(
            shape, "shape", max_length=2 * MAX_AXES if dialect == "mxnet" else MAX_AXES
        )
        entries = tuple([e if e is None else as_size(e, "each entry of shape") for e in items])
        return _validate_target(entries, dialect, reverse)

    def evaluate(self, input_shape: Shape) -> Shape:
        entries = self.entries
        if self.dialect == "onnx":
            entries = tuple(
                _get_input_size(input_shape, axis, size) if size == COPY else size
                for axis, size in enumerate(entries)
            )
        elif self.dialect == "mxnet":
            direction = -1 if self.reverse else 1
            entries = _translate_mxnet(input_shape, entries[::direction], self.reverse)[::direction]
        elif None in entries:
            last_kept = max(axis for axis, size in enumerate(entries) if size is None)
            _get_input_size(input_shape, last_kept, None)
        return resolve_shape(input_shape, entries)


@lru_cache(maxsize=256)
def _validate_target(entries: Shape, dialect: Dialect, reverse: bool) -> TargetShape:
    if reverse and dialect != "mxnet":
        raise InvalidShapeError("reverse=True belongs to dialect='mxnet'. Drop it, or add that.")
    _check_codes(entries, dialect)
    codes = entries
    if dialect == "mxnet":
        codes = tuple(
            code for code, _ in _iterate_mxnet_codes(entries[::-1] if reverse else entries)
        )
    try:
        _check_inferred(entries, codes, zero_is_size=dialect == "numpy")
    except ReshapeError as error:
        error.add_hint(f"To keep an input axis use {None if dialect == 'numpy' else COPY}.")
        if isinstance(error, AmbiguousShapeError):
            error.add_hint("Or pass dialect='onnx', where 0 does that.")
        raise
    check_limits(tuple(size for size in entries if type(size) is int and size > 0))
    return TargetShape(entries, dialect, reverse)


def _check_inferred(entries: Shape, codes: Shape, zero_is_size: bool) -> None:
    if codes.count(INFER) > 1:
        raise MultipleInferredError(
            f"{entries} has {codes.count(INFER)} entries of -1, and only one size can be inferred. "
            "Give the others."
        )
    if zero_is_size and any({INFER, 0} <= set(entries[part]) for part in find_sections(entries)):
        raise AmbiguousShapeError(
            f"in {entries}, -1 is combined with a size of 0, so any size would fit. "
            "Give every size."
        )


def _check_codes(entries: Shape, dialect: Dialect) -> None:
    for entry in entries:
        if entry is None and dialect != "numpy":
            raise InvalidShapeError(f"dialect={dialect!r} has no None. Use 0 to copy an axis.")
        if type(entry) is int and entry < (SPLIT if dialect == "mxnet" else INFER):
            hint = "Pass dialect='mxnet' for MXNet's codes" if entry >= SPLIT else "Give a size"
            raise InvalidShapeError(
                f"{entry} in {format_value(entries)} means nothing in dialect={dialect!r}. "
                f"{hint}, or use -1 to infer a size.",
                value=entry,
            )


def _get_input_size(input_shape: Shape, axis: int, code: int | None) -> Size:
    if not -len(input_shape) <= axis < len(input_shape):
        raise AxisError(
            f"{code} needs input axis {axis}, but the input has {len(input_shape)} axes. "
            "Give a size there instead.",
            axis=axis,
        )
    return input_shape[axis]


def _iterate_mxnet_codes(entries: Shape) -> Iterator[tuple[Size, Shape]]:
    """Each code, with the two sizes that follow it if it is a split."""
    rest = iter(entries)
    for code in rest:
        halves = (next(rest, None), next(rest, None)) if code == SPLIT else ()
        if any(half is None or half in (COPY_REST, MERGE, SPLIT) for half in halves):
            raise InvalidShapeError(
                "-4 takes two sizes, as in (-4, 2, -1), or (2, -1, -4) with reverse=True."
            )
        if halves == (INFER, INFER):
            raise MultipleInferredError("-4 can infer only one of its two sizes. Give the other.")
        if INFER in halves and 0 in halves:
            raise AmbiguousShapeError(
                "-4 cannot infer a size next to 0, as any would fit. Give it."
            )
        yield code, halves


def _translate_mxnet(input_shape: Shape, entries: Shape, reverse: bool) -> Shape:
    """Both `entries` and the result are in the order of iteration."""
    sizes: list[Size] = []
    consumed_count = 0

    def consume_axis(code: int) -> tuple[int, Size]:
        nonlocal consumed_count
        axis = ~consumed_count if reverse else consumed_count
        consumed_count += 1
        return axis, _get_input_size(input_shape, axis, code)

    for code, halves in _iterate_mxnet_codes(entries):
        if code == COPY:
            sizes.append(consume_axis(code)[1])
        elif code == COPY_REST:
            sizes += [consume_axis(code)[1] for _ in input_shape[consumed_count:]]
        elif code == MERGE:
            sizes.append(multiply_sizes([consume_axis(code)[1], consume_axis(code)[1]]))
        elif code == SPLIT:
            axis, size = consume_axis(code)
            sizes += split_axis(size, halves, f"axis {axis}")
        else:
            sizes.append(code)
            consumed_count += 1
    return tuple(sizes)
