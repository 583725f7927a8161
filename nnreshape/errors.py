"""One class for each way a shape request can fail.

Low-level code raises with the rule that was violated. A caller that knows the layer or call adds it
to the message, with `set_request` or `annotate_errors`.
"""

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager

type Size = int | str | None  # text for a symbolic size, and None for an unknown one


class ReshapeError(ValueError):
    """The base of every error here. Details are attributes, held as plain data for pickling.

    Attributes:
        reason: The rule that was violated, and a hint.
        request: The layer or call that failed, as text.
        input_shape: The shape of its input, or None if the request is wrong for any input.
        shape: The shape that was asked for, if there was one.
    """

    request: str | None = None
    input_shape: tuple[Size, ...] | None = None
    shape: tuple[Size, ...] | Size = None

    def __init__(self, reason: str, **details: object) -> None:
        super().__init__(reason)
        self.reason = reason
        self.record_details(**details)

    def set_request(self, request: object, input_shape: object = None, **details: object) -> None:
        """Sets the layer or call and its input, unless a caller further in has set them.

        With None for `request`, it only records `details`.
        """
        if request is None:
            self.record_details(**details)
        elif self.request is None:
            self.request = text if len(text := str(request)) <= 1000 else f"{text[:1000]}..."
            self.record_details(input_shape=input_shape, **details)
            suffix = "" if input_shape is None else f" got an input of shape {input_shape}"
            self.args = (f"{self.request}{suffix}: {self.reason}",)

    def record_details(self, **details: object) -> None:
        """Sets the attributes that are not set yet."""
        for name, value in details.items():
            vars(self).setdefault(name, _to_plain_data(value))

    def add_hint(self, hint: str) -> None:
        """Adds a sentence to the reason."""
        self.reason += f" {hint}"
        self.args = (f"{self.args[0]} {hint}",)


class InvalidShapeError(ReshapeError):
    """An argument is malformed or past a limit. `value` or `pattern` holds it."""

    value: object = None
    pattern: str | None = None


class MultipleInferredError(ReshapeError):
    """More than one size is left to be inferred, in a shape or in a group of `pattern`."""

    pattern: str | None = None


class TracedShapeError(ReshapeError):
    """A size, axis or index is a traced `value`, which is not known until the program runs."""

    value: object = None


class SizeMismatchError(ReshapeError):
    """Sizes do not agree: the input has `actual` where the request needs `expected`."""

    actual: tuple[Size, ...] | Size = None
    expected: tuple[Size, ...] | Size = None
    axis: int | None = None


class IndivisibleError(ReshapeError):
    """`divisor` does not divide `size`, or cannot be shown to for a symbolic size."""

    size: Size = None
    divisor: Size = None


class AmbiguousShapeError(ReshapeError):
    """Any size would fit: -1 is next to a zero, or an inverse depends on the unknown `axes`."""

    axes: tuple[int, ...] | None = None


class AxisError(ReshapeError, IndexError):
    """An axis or index is out of range or repeated, or the input has the wrong number of axes."""

    axis: int | None = None


class CopyRequiredError(ReshapeError):
    """No copy was allowed, and one is needed. `strides` are those of the input layout."""

    strides: tuple[int, ...] | None = None


class NotInvertibleError(ReshapeError):
    """A layer loses data, so it has no inverse."""


class ShardingError(ReshapeError):
    """JAX rejects a result that needs data from other devices, or `out_sharding` does not fit."""

    axis: int | None = None
    mesh_axis: str | None = None
    sharding: str | None = None


class BatchError(ReshapeError):
    """A batch cannot be padded: its sizes disagree, or no bucket or fill suits it."""

    size: Size = None
    sizes: tuple[int, ...] | None = None
    buckets: tuple[int, ...] | None = None
    value: object = None


class RecompileWarning(UserWarning):
    """A step under `batch_jit` keeps compiling, because it needs the exact value of a size.

    The message has the source line and a hint, and `step.explain_compilations()` lists the causes.
    `warnings.simplefilter("error", RecompileWarning)` makes it an error.
    """


@contextmanager
def annotate_errors(
    request: object, input_shape: object = None, **details: object
) -> Iterator[None]:
    """Calls `set_request` on any `ReshapeError`. It costs 2 µs, so hot paths use `try`."""
    try:
        yield
    except ReshapeError as error:
        error.set_request(request, input_shape, **details)
        raise


class _ShortRepr(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxtuple, self.maxlist = 2, 16, 16
        self.maxstring = self.maxother = 120

    def repr_int(self, x: int, level: int) -> str:
        # Python raises when it formats an integer of thousands of digits.
        return repr(x) if x.bit_length() < 128 else f"<an integer of {x.bit_length()} bits>"


format_value = _ShortRepr().repr
"""A `repr` that stays short and fast for any value."""


def _to_plain_data(value: object, depth: int = 2) -> object:
    """Keeps numbers, strings and short sequences of them, and formats anything else."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, tuple | list) and depth and len(value) <= 64:
        return tuple(_to_plain_data(item, depth - 1) for item in value)
    text = format_value(value)
    return None if text == "None" else text  # an unknown size is reported as None
