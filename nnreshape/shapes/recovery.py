"""Infers from a layer's output shape the input sizes that were given as None."""

from nnreshape.errors import AmbiguousShapeError, AxisError
from nnreshape.shapes.inference import split_axis
from nnreshape.shapes.sizes import Shape, Size, Term, Unknown, divide_sizes, multiply_sizes


def infer_input_shape(inputs: Shape, outputs: Shape, actual: Shape, count: Size) -> Shape:
    """The input shape that gave `actual`, for a layer that takes `inputs` to `outputs`.

    `count` is the number of input elements, as far as the layer fixes it.
    """
    if len(actual) != len(outputs):
        raise AxisError(
            f"it undoes a layer that gives {outputs}, so it needs {len(outputs)} axes, "
            f"not {len(actual)}. Ask for the inverse with the shape that the layer really gets."
        )
    found: dict[int, Size] = {}
    for index, (size, value) in enumerate(zip(outputs, actual, strict=True)):
        found |= _solve_for_input(size, value, f"axis {index}")
    missing = [i for i, size in enumerate(inputs) if isinstance(size, Unknown) and i not in found]
    if missing:
        found |= dict.fromkeys(missing, _infer_missing_size(inputs, count, missing))
    return tuple(found.get(axis, size) for axis, size in enumerate(inputs))


def _solve_for_input(size: Size, value: Size, name: str) -> dict[int, Size]:
    """The input axis, if only one, that `size` depends on, and what gives `size` this `value`."""
    if not isinstance(size, Unknown) or len(size.factors) > 1:
        return {}
    quotient, _ = split_axis(value, (-1, size.numerator), name)
    match tuple(size.factors):
        case [int(axis)]:
            return {axis: multiply_sizes([quotient, size.denominator])}
        case [Term("+", left, int(right))]:
            return _solve_for_input(
                left, multiply_sizes([quotient, size.denominator]) - right, name
            )
    return {}


def _infer_missing_size(inputs: Shape, count: Size, missing: list[int]) -> Size:
    """Axes that do not appear in the output must supply the elements that the others do not."""
    size = divide_sizes(
        [count], [known for axis, known in enumerate(inputs) if axis not in missing]
    )
    if size is None or isinstance(size, Unknown) or (len(missing) > 1 and size != 1):
        raise AmbiguousShapeError(
            f"the output does not determine the unknown sizes of input axes {tuple(missing)}. "
            "Give sizes in place of None, for all but one of the axes that are merged.",
            axes=missing,
        )
    return size
