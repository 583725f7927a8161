"""Infers a -1, checks element counts, and suggests a shape when they disagree."""

from nnreshape.compat import InconclusiveDimensionOperation
from nnreshape.errors import AmbiguousShapeError, IndivisibleError, ReshapeError, SizeMismatchError
from nnreshape.shapes.sizes import (
    Shape,
    Size,
    check_scopes,
    divide_sizes,
    format_product,
    has_unknown,
    have_equal_count,
    infer_quotient,
    is_concrete,
    is_symbolic,
    multiply_sizes,
)


def find_sections(entries: Shape) -> list[slice]:
    """The groups of axes between Nones. Each starts at one index in the input and the output."""
    if None not in entries:
        return [slice(0, None)]
    kept = [axis for axis, size in enumerate(entries) if size is None]
    return list(map(slice, [0, *(axis + 1 for axis in kept)], [*kept, None]))


def resolve_shape(input_shape: Shape, entries: Shape) -> Shape:
    """`entries` with each None taken from the input and the -1 inferred."""
    shape = list(entries)
    if None in entries:
        shape = [input_shape[axis] if size is None else size for axis, size in enumerate(entries)]
    for part in find_sections(entries):
        if -1 in entries[part]:
            shape[entries.index(-1)] = _infer_size(input_shape, entries, part)
        elif not have_equal_count(input_shape[part], entries[part]):
            raise SizeMismatchError(
                f"{_describe_count(input_shape, entries, part)}, "
                f"not {multiply_sizes(entries[part])}. "
                + _suggest_shape(input_shape, entries, part),
                actual=multiply_sizes(input_shape[part]),
                expected=multiply_sizes(entries[part]),
            )
    return tuple(shape)


def split_axis(size: Size, parts: Shape, name: str) -> Shape:
    """`parts` of one axis, with their -1 inferred. `name` is what the user calls the axis."""
    known = tuple(part for part in parts if part != -1)
    if len(known) == len(parts):
        if not have_equal_count((size,), parts):
            raise SizeMismatchError(
                f"{name} has size {size}, not {format_product(parts)}. "
                "Change the input or the shape so that they agree.",
                actual=size,
                expected=multiply_sizes(parts),
            )
        return parts
    if 0 in known:
        raise AmbiguousShapeError(f"{name} is split by 0, so any size would fit. Give every size.")
    inferred = infer_quotient([size], known)
    if inferred is None:
        divisor = multiply_sizes(known)
        if is_concrete((size, divisor)):
            below = size - size % divisor
            nearest = f"sizes that work are {below} and" if below else "size that works is"
            problem = f"is not a multiple of {divisor}. The nearest {nearest} {below + divisor}."
        else:
            problem = (
                f"cannot be shown to be a multiple of {divisor}. {_suggest_constraint(divisor)}"
            )
        raise IndivisibleError(f"{name} is {size}, which {problem}", size=size, divisor=divisor)
    return tuple(inferred if part == -1 else part for part in parts)


def require_minimum_size(size: Size, needed: Size, name: str, need: str, hint: str) -> None:
    """An axis that the user calls `name` must have size `needed`, for the reason `need`."""
    check_scopes([size, needed])
    try:
        if has_unknown([size, needed]) or size >= needed:
            return
    except InconclusiveDimensionOperation:
        hint = f"Constrain the symbolic size, as in '{size} >= {needed}'."
        reason = f"{name} is {size}, and {need} {needed}. {hint}"
        raise SizeMismatchError(reason, actual=size, expected=needed) from None
    reason = f"{name} is {size}, but {need} {needed}. {hint}"
    raise SizeMismatchError(reason, actual=size, expected=needed)


def _infer_size(input_shape: Shape, entries: Shape, part: slice) -> Size:
    known = [size for size in entries[part] if size != -1]
    if 0 in known:
        raise AmbiguousShapeError(
            "-1 is combined with a size of 0, so any size would fit. Give the size, or use the "
            "default dialect, where None keeps an axis even if it is empty."
        )
    inferred = infer_quotient(input_shape[part], known)
    if inferred is not None:
        return inferred
    size, divisor = multiply_sizes(input_shape[part]), multiply_sizes(known)
    if not any(map(is_symbolic, (size, divisor))):
        problem = f"which is not a multiple of {divisor}."
    else:
        problem = (
            f"which cannot be shown to be a multiple of {divisor}. {_suggest_constraint(divisor)}"
        )
    if entries[0] == -1 and part.stop is None and len(input_shape) > 1:
        sample = input_shape[1:]
        hint = (
            f"One sample has {format_product(sample)} elements: to keep the batch axis, make the "
            f"sizes after -1 multiply to that, as in {(-1, multiply_sizes(sample))}."
        )
    else:
        hint = f"Make the sizes beside -1 multiply to a divisor of {size}."
    raise IndivisibleError(
        f"{_describe_count(input_shape, entries, part)}, {problem} {hint}",
        size=size,
        divisor=divisor,
    )


def _suggest_constraint(divisor: Size) -> str:
    return f"Declare the symbolic size as a multiple, like '{divisor}*n', or constrain its mod."


def _describe_count(input_shape: Shape, entries: Shape, part: slice) -> str:
    if None not in entries:
        subject = "it has"
    elif part == slice(1, None):
        subject = "each sample has"
    elif part.stop is None:
        subject = f"the axes after the kept axis {part.start - 1} hold"
    else:
        subject = f"the axes before the kept axis {part.stop} hold"
    return f"{subject} {format_product(input_shape[part])} elements"


def _suggest_shape(input_shape: Shape, entries: Shape, part: slice) -> str:
    """Changes the one size that is likeliest to be wrong, or else merges the whole section."""
    actual, requested = input_shape[part], entries[part]
    if (
        None not in entries
        and len(actual) > 1
        and multiply_sizes(actual[1:]) == multiply_sizes(requested)
    ):
        return f"A shape includes the batch axis: use {(-1, *requested)}."
    if part.stop is not None:
        try:
            resolve_shape(input_shape[part.stop :], entries[part.stop :])
        except ReshapeError:  # the hint must not lead to a second error
            entries = (*entries[: part.stop + 1], *input_shape[part.stop + 1 :])
    before, after = entries[: part.start], entries[part.start + len(requested) :]
    # A leading size is often a batch size written out. Elsewhere suspect the last one first.
    candidates = sorted(range(len(requested)), key=lambda i: (part.start + i > 0, -i))
    for i in candidates:
        size = divide_sizes(actual, requested[:i] + requested[i + 1 :])
        if size is not None:
            before, after = before + requested[:i], requested[i + 1 :] + after
            break
    else:
        if part.stop is not None:  # merging here would move the None that follows
            return f"Use {(*before, *actual, *after)}, or -1 in place of None to mix the axes."
        size = multiply_sizes(actual)
    exact, inferred = (*before, size, *after), (*before, -1, *after)
    if -1 in entries:
        return f"Use {exact}."
    if type(size) is not int:
        return f"Use {inferred} to infer it."
    return f"Use {exact}, or {inferred} to infer it."
