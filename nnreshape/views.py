"""Lazy views. Their methods validate each op, and layers and functions are written with them."""

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from itertools import chain
from typing import Any, Concatenate, SupportsIndex

import jax
import numpy as np
from numpy.typing import DTypeLike, NDArray

from nnreshape.errors import CopyRequiredError, InvalidShapeError, ReshapeError, SizeMismatchError
from nnreshape.layout import StridedLayout
from nnreshape.ops.base import Op
from nnreshape.ops.broadcast import Broadcast
from nnreshape.ops.pad import plan_padding
from nnreshape.ops.reduce import Reduce
from nnreshape.ops.roll import Roll
from nnreshape.ops.slice import Slice
from nnreshape.ops.transpose import Transpose
from nnreshape.ops.windows import plan_windows
from nnreshape.plan import Plan
from nnreshape.runtime.dispatch import execute_plan
from nnreshape.runtime.inputs import ArrayLike, Input, as_input, get_jax_dtype
from nnreshape.shapes.dialects import Dialect, TargetShape
from nnreshape.shapes.indexing import resolve_index
from nnreshape.shapes.patterns import Pattern, Reduction, as_reduction
from nnreshape.shapes.regrouping import Name, Side, regroup_axes
from nnreshape.shapes.sizes import Shape, Size, multiply_sizes
from nnreshape.shapes.windows import WindowSpec
from nnreshape.validation.arguments import (
    Order,
    ShapeLike,
    as_integer,
    as_order,
    as_permutation,
    as_size,
    check_limits,
    resolve_axis,
)
from nnreshape.validation.spatial import (
    FillLike,
    PadMode,
    WidthsLike,
    as_pad_mode,
    as_pairs,
    as_shifts,
    as_width,
    zip_arguments,
)
from nnreshape.validation.values import as_number

type ViewMethod[**Arguments] = Callable[Concatenate[View, Arguments], View]


def view(x: ArrayLike) -> View:
    """A lazy view of `x`. Nothing is read or moved until `materialize`.

    Args:
        x: A JAX or NumPy array, a scalar, or an `nnx.Param`.

    Raises:
        TypeError: `x` is none of these.

    >>> view(jnp.arange(12).reshape(3, 4))[1:, ::2].transpose().reshape(-1).materialize()
    Array([ 4,  8,  6, 10], dtype=int32)
    """
    base = as_input(x)
    return View(base, Plan.create_identity(base.shape))


def _annotate_method[**Arguments](method: ViewMethod[Arguments]) -> ViewMethod[Arguments]:
    """Names the method in its errors. In a layer, where a view has no array, the layer is named."""
    name = "[...]" if method.__name__ == "__getitem__" else f".{method.__name__}"

    @wraps(method)
    def wrapper(self: View, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> View:
        try:
            return method(self, *args, **kwargs)
        except ReshapeError as error:
            if self._base is not None:
                error.set_request(f"view(x){name}", self.shape)
            elif not self._plan.is_identity:
                error.add_note(f"The call was x{name}, where x had the shape {self.shape}.")
            raise

    return wrapper


class View:
    """The ops recorded on an array. Make one with `view`; each method returns a new one.

    The function of a `Custom` layer gets a view with no array, which has only a shape and methods.
    """

    __slots__ = ("_base", "_plan")

    def __init__(self, base: Input | None, plan: Plan) -> None:
        self._base, self._plan = base, plan

    @property
    def shape(self) -> Shape:
        """The shape of the result."""
        return self._plan.output_shape

    @property
    def ndim(self) -> int:
        """The rank of the result."""
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        """The dtype of the result, as JAX stores it."""
        return get_jax_dtype(self._get_array())

    @property
    def layout(self) -> StridedLayout:
        """Strides into the row-major base, or into the last result that strides cannot express."""
        return self._plan.compute_layout()

    @_annotate_method
    def __getitem__(self, index: Any) -> View:
        """Basic indexing: integers, slices, None and `...`. An index is never clamped.

        Args:
            index: One such item, or a tuple of them.

        Raises:
            AxisError: An integer is out of range, or there are too many items.
            InvalidShapeError: An item is of another kind, such as an array.
        """
        selection = resolve_index(self.shape, index)
        return self._append(Slice(self.shape, selection.spans), shape=selection.shape)

    @_annotate_method
    def transpose(self, axes: ShapeLike | None = None) -> View:
        """Reorders the axes, or reverses them if none are given.

        Args:
            axes: For each axis of the result, the axis that it is now.

        Raises:
            AxisError: `axes` is no permutation of all the axes.
        """
        op = Transpose(self.shape, as_permutation(axes, self.ndim))
        return self._append(op, shape=op.output_shape)

    @_annotate_method
    def reshape(
        self,
        shape: ShapeLike,
        order: Order = "C",
        *,
        dialect: Dialect = "numpy",
        reverse: bool = False,
    ) -> View:
        """As `nnreshape.reshape`.

        Args:
            shape: The whole output, batch axis included. One -1 is inferred, and None keeps the
                input axis at its position.
            order: `"C"` reads and writes the last axis fastest, `"F"` the first.
            dialect: `"numpy"`, `"onnx"` or `"mxnet"`: what 0 and negative entries mean.
            reverse: In MXNet's dialect, match the codes from the right.

        Raises:
            ReshapeError: As from that function.
        """
        try:
            sizes = TargetShape.validate(shape, dialect, reverse).evaluate(self._plan.output_shape)
        except ReshapeError as error:
            error.record_details(shape=shape)
            raise
        if as_order(order) == "F":
            return self.transpose()._append(shape=sizes[::-1]).transpose()
        return self._append(shape=sizes)

    @_annotate_method
    def rearrange(self, pattern: str, /, **sizes: SupportsIndex) -> View:
        """As `nnreshape.rearrange`.

        Args:
            pattern: The axes before and after, in einops's notation.
            **sizes: The sizes of named axes.

        Raises:
            ReshapeError: As from that function.
        """
        return self._apply_pattern(Pattern.validate("rearrange", pattern, sizes))

    @_annotate_method
    def repeat(self, pattern: str, /, **sizes: SupportsIndex) -> View:
        """As `nnreshape.repeat`.

        Args:
            pattern: The axes before and after, in einops's notation.
            **sizes: The sizes of named axes.

        Raises:
            ReshapeError: As from that function.
        """
        return self._apply_pattern(Pattern.validate("repeat", pattern, sizes))

    @_annotate_method
    def pad(
        self, pad_width: WidthsLike, mode: PadMode = "constant", *, constant_values: FillLike = 0
    ) -> View:
        """As `np.pad`, in the modes constant, edge, reflect, symmetric and wrap.

        Args:
            pad_width: One width for all, one `(before, after)` for all axes, a pair for each axis,
                or a dict from axes to widths or pairs.
            mode: How the padding is filled.
            constant_values: In mode constant, the number, in the same forms as `pad_width`.

        Raises:
            InvalidShapeError: An argument is malformed.
            SizeMismatchError: An axis is empty, and `mode` needs its elements.
        """
        widths = as_pairs(pad_width, self.ndim, "pad_width", as_width)
        values = as_pairs(constant_values, self.ndim, "constant_values", as_number)
        ops = plan_padding(self.shape, widths, as_pad_mode(mode, *chain(*values)), values)
        return self._append(*ops, shape=ops[-1].output_shape)

    @_annotate_method
    def roll(self, shift: ShapeLike, axis: ShapeLike | None = None) -> View:
        """As `np.roll`: shifts along one axis or several, or with None along the flat elements.

        Args:
            shift: How far, towards the end if positive. One integer, or one for each axis.
            axis: An axis, a tuple of them, or None.

        Raises:
            InvalidShapeError: An argument is malformed.
            AxisError: An axis is out of range.
        """
        shape = (multiply_sizes(self.shape),) if axis is None else self.shape
        shifts = as_shifts(shift, 0 if axis is None else axis, shape)
        return self._append(Roll(shape, shifts), shape=self.shape)

    @_annotate_method
    def windows(self, size: ShapeLike, axis: ShapeLike, step: ShapeLike = 1) -> View:
        """As NumPy's `sliding_window_view`. Windows that do not fit are left out.

        Each argument is an integer, or a tuple with an entry for each axis with windows.

        Args:
            size: The length of a window, which becomes a new last axis.
            axis: The axis of the windows, which then counts the windows.
            step: The distance between the starts of two windows.

        Raises:
            InvalidShapeError: An argument is malformed.
            AxisError: An axis is out of range.
            SizeMismatchError: An axis is shorter than one window.
        """
        y, specs = self, dict[int, WindowSpec]()
        for length, index, stride in zip_arguments(size=size, axis=axis, step=step):
            index = resolve_axis(as_integer(index, "axis"), self.ndim)
            if specs and index <= max(specs):  # the new axes come in the order of the entries
                y, specs = y._extract_windows(specs), {}
            length = as_size(length, "size", minimum=1)
            stride = as_integer(stride, "step", minimum=1)
            specs[index] = WindowSpec.fit(y.shape[index], length, stride, 1, f"axis {index}")
        return y._extract_windows(specs)

    def materialize(self) -> jax.Array:
        """Runs all the ops as one XLA computation, eagerly or under a trace.

        Raises:
            ShardingError: The result needs data from other devices, and JAX rejects that.
            InvalidShapeError: The dtype cannot hold the value of a pad.
        """
        return execute_plan(self._plan, self._get_array())

    def __jax_array__(self) -> jax.Array:
        return self.materialize()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise CopyRequiredError("a view has no buffer until it is run. Drop copy=False.")
        return np.array(self.materialize(), dtype, copy=copy)

    # Python's defaults would answer these for the view, and not for its elements.
    def __contains__(self, value: object) -> bool:
        return bool((self == value).any())

    def __eq__(self, other: Any) -> Any:
        return jax.numpy.asarray(self.materialize() == other)

    def __ne__(self, other: Any) -> Any:
        return ~(self == other)

    def __bool__(self) -> bool:
        return bool(self.materialize())

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        dtype = "" if self._base is None else f", dtype={self.dtype}"
        return f"View(shape={self.shape}{dtype})"

    def _apply_pattern(self, pattern: Pattern, reduction: Reduction = "sum") -> View:
        return self._regroup(*pattern.sides, dict(pattern.sizes), reduction=reduction)

    def _regroup(
        self,
        left: Side,
        right: Side,
        given: Mapping[str, Size],
        labels: Sequence[str] = (),
        reduction: Reduction = "sum",
    ) -> View:
        """Reduces the factors that are on the left only, transposes, and broadcasts new ones."""
        source, target, shape = regroup_axes(self.shape, left, right, given, labels)
        kept = [name for name in target if name in source]
        dropped = [name for name in source if name not in target]
        if (
            isinstance(reduction, str)
            and reduction in ("max", "min")
            and 0 in map(source.get, dropped)
        ):
            raise SizeMismatchError(f"an axis to reduce is empty, so it has no {reduction}.")

        def make_transpose(old: list[Name], new: list[Name]) -> Transpose:
            return Transpose(tuple(source[name] for name in old), tuple(map(old.index, new)))

        # A user's function gets the reduced axes last, as from einops.
        order = kept + dropped if callable(reduction) else list(source)
        first = make_transpose(list(source), order)
        return self._append(
            first,
            Reduce(first.output_shape, tuple(map(order.index, dropped)), as_reduction(reduction)),
            make_transpose([name for name in order if name in target], kept),
            Broadcast(tuple(source.get(name, 1) for name in target), tuple(target.values())),
            shape=shape,
        )

    def _extract_windows(self, specs: Mapping[int, WindowSpec]) -> View:
        all_specs = tuple(specs.get(i, WindowSpec(size, 1)) for i, size in enumerate(self.shape))
        shape = (*(spec.count for spec in all_specs), *(spec.size for spec in specs.values()))
        return self._append(*plan_windows(all_specs), shape=shape)

    def _append(self, *ops: Op, shape: Shape) -> View:
        return View(self._base, self._plan.append(*ops, shape=check_limits(shape)))

    def _get_array(self) -> Input:
        if self._base is None:
            raise InvalidShapeError(
                "its function gets a view with no array, so it can use only the view's shape and "
                "methods. Join layers with Chain, and do arithmetic in an enclosing module."
            )
        return self._base
