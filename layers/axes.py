"""Layers that merge, split, drop, add, reorder, roll or flip axes by position."""

from nnreshape.errors import AxisError, InvalidShapeError, SizeMismatchError, annotate_errors
from nnreshape.shapes.dialects import as_target_sizes
from nnreshape.shapes.inference import split_axis
from nnreshape.shapes.sizes import Shape, have_equal_count, multiply_sizes, replace_axis
from nnreshape.validation.arguments import (
    Axes,
    ShapeLike,
    as_axes,
    as_integer,
    as_integers,
    resolve_axes,
    resolve_axis,
    resolve_permutation,
)
from nnreshape.validation.spatial import as_shift, zip_arguments
from nnreshape.views import View

from .base import Layer


def flatten(x: View, start_axis: int, end_axis: int) -> View:
    shape = x.shape
    first, last = resolve_axis(start_axis, x.ndim), resolve_axis(end_axis, x.ndim)
    check_axis_order(first, last)
    merged = multiply_sizes(shape[first : last + 1])
    return x._append(shape=(*shape[:first], merged, *shape[last + 1 :]))


class Flatten(Layer):
    """Merges the axes from `start_axis` to `end_axis`, both included, into one.

    `Flatten(-3)` takes any number of batch axes, or none, as under `vmap`.

    Args:
        start_axis: The first axis to merge. The default keeps the batch axis.
        end_axis: The last one.

    Raises:
        InvalidShapeError: An argument is malformed.
        AxisError: The axes are in the wrong order; or, at the call, out of range.

    >>> Flatten().output_shape((None, 7, 7, 64))
    (None, 3136)
    """

    start_axis: int
    end_axis: int
    _view_fn = staticmethod(flatten)

    def __init__(self, start_axis: int = 1, end_axis: int = -1) -> None:
        with self._annotate_errors():
            first, last = as_integer(start_axis, "start_axis"), as_integer(end_axis, "end_axis")
            if (first < 0) == (last < 0):
                check_axis_order(first, last)
            self._set_arguments(start_axis=first, end_axis=last)


def unflatten(x: View, axis: int, sizes: Shape) -> View:
    index = resolve_axis(axis, x.ndim)
    with annotate_errors(None, shape=sizes):
        parts = split_axis(x.shape[index], sizes, f"axis {axis}")
    return x.reshape(replace_axis(x.shape, index, *parts))


class Unflatten(Layer):
    """Splits one axis into `sizes`, one of which may be -1.

    Args:
        axis: The axis to split, counting the batch axis.
        sizes: The sizes of the new axes.

    Raises:
        InvalidShapeError: An argument is malformed.
        AxisError: At the call, the axis is out of range.
        MultipleInferredError: More than one size is -1.
        SizeMismatchError, IndivisibleError: At the call, the sizes do not fit the axis.

    >>> Unflatten(-1, (8, -1)).output_shape((None, 10, 512))
    (None, 10, 8, 64)
    """

    axis: int
    sizes: Shape
    _view_fn = staticmethod(unflatten)

    def __init__(self, axis: int, sizes: ShapeLike) -> None:
        with self._annotate_errors(shape=sizes):
            if not (parts := as_target_sizes(sizes, "sizes")):
                raise InvalidShapeError("sizes is empty. Give one or more, or use Squeeze.")
            self._set_arguments(axis=as_integer(axis, "axis"), sizes=parts)


def squeeze(x: View, axis: Axes) -> View:
    dropped = resolve_axes(axis, x.ndim)
    for index in dropped:
        if not have_equal_count((x.shape[index],), ()):
            raise SizeMismatchError(
                f"axis {index} has size {x.shape[index]}, and only an axis of size 1 can be "
                "dropped. Name another axis, or merge this one with Flatten.",
                axis=index,
                actual=x.shape[index],
                expected=1,
            )
    return x.reshape([size for index, size in enumerate(x.shape) if index not in dropped])


class Squeeze(Layer):
    """Drops axes of size one. They must be named, so a batch of one is never lost.

    Args:
        axis: An axis of the input, or a tuple of them.

    Raises:
        InvalidShapeError: An argument is malformed.
        AxisError: An axis is named twice; or, at the call, it is out of range.
        SizeMismatchError: At the call, a named axis has another size.

    >>> Squeeze((1, 2)).output_shape((1, 1, 1, 10))
    (1, 10)
    """

    axis: Axes
    _view_fn = staticmethod(squeeze)

    def __init__(self, axis: ShapeLike) -> None:
        with self._annotate_errors():
            self._set_arguments(axis=as_axes(axis))


def unsqueeze(x: View, axis: Axes) -> View:
    ndim = x.ndim + (len(axis) if isinstance(axis, tuple) else 1)
    added = resolve_axes(axis, ndim, "an output")
    return x[tuple(None if index in added else slice(None) for index in range(ndim))]


class Unsqueeze(Layer):
    """Adds axes of size one, at these positions of the output.

    Args:
        axis: A position in the output, or a tuple of them.

    Raises:
        InvalidShapeError: An argument is malformed.
        AxisError: An axis is named twice; or, at the call, it is out of range.

    >>> Unsqueeze(-1).output_shape((None, 28, 28))
    (None, 28, 28, 1)
    """

    axis: Axes
    _view_fn = staticmethod(unsqueeze)

    def __init__(self, axis: ShapeLike) -> None:
        with self._annotate_errors():
            self._set_arguments(axis=as_axes(axis))


class Permute(Layer):
    """Reorders all the axes, batch axis included, as `jnp.transpose` does.

    Args:
        axes: For each axis of the output, the input axis that it is.

    Raises:
        InvalidShapeError: An argument is malformed.
        AxisError: `axes` is no permutation; or, at the call, the input has another rank.

    >>> Permute((0, 3, 1, 2)).output_shape((None, 32, 32, 3))
    (None, 3, 32, 32)
    """

    axes: tuple[int, ...]
    _view_fn = staticmethod(View.transpose)

    def __init__(self, axes: ShapeLike) -> None:
        with self._annotate_errors():
            order = as_integers(axes, "axes")
            if len(order) in order and 0 not in order:
                hint = f"Use {(0, *order)}."
                raise AxisError(f"{order} leaves out the batch axis. {hint}", axis=len(order))
            resolve_permutation(order, len(order))
            self._set_arguments(axes=order)


class Roll(Layer):
    """Shifts elements along axes, cyclically, as `np.roll` does.

    Args:
        shift: How far, towards the end if positive. One integer for all axes, or one for each.
        axis: An axis or a tuple of them, counting the batch axis.

    Raises:
        InvalidShapeError: An argument is malformed, or the two do not pair up.
        AxisError: At the call, an axis is out of range.

    >>> Roll(1, -1)(jnp.arange(4))
    Array([3, 0, 1, 2], dtype=int32)
    """

    shift: Axes
    axis: Axes
    _view_fn = staticmethod(View.roll)

    def __init__(self, shift: ShapeLike, axis: ShapeLike) -> None:
        with self._annotate_errors():
            pairs = zip_arguments(shift=shift, axis=axis)
            shifts = tuple(as_shift(amount) for amount, _ in pairs)
            axes = tuple(as_integer(index, "axis") for _, index in pairs)
            self._set_arguments(
                shift=shifts[0] if len(set(shifts)) == 1 else shifts,
                axis=axes[0] if len(axes) == 1 else axes,
            )


def flip(x: View, axis: Axes) -> View:
    flipped = resolve_axes(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if index in flipped else 1) for index in range(x.ndim))]


class Flip(Layer):
    """Reverses the order of elements along axes, as `np.flip` does.

    Args:
        axis: An axis or a tuple of them, counting the batch axis.

    Raises:
        InvalidShapeError: `axis` is malformed.
        AxisError: An axis is named twice; or, at the call, it is out of range.

    >>> Flip(-1)(jnp.arange(4))
    Array([3, 2, 1, 0], dtype=int32)
    """

    axis: Axes
    _view_fn = staticmethod(flip)

    def __init__(self, axis: ShapeLike) -> None:
        with self._annotate_errors():
            self._set_arguments(axis=as_axes(axis))


def check_axis_order(first: int, last: int) -> None:
    if first > last:
        raise AxisError(f"start_axis {first} comes after end_axis {last}. Swap them.", axis=first)
