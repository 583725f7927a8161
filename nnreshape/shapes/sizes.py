"""Exact arithmetic on the three kinds of size: integers, `jax.export` symbols and unknowns.

A symbol represents every size, so a check on it must be proved now. An unknown represents the one
size that a call will have, so a check on it passes now and is repeated then.
"""

import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import jax

from nnreshape.compat import InconclusiveDimensionOperation, max_dim
from nnreshape.errors import AmbiguousShapeError, InvalidShapeError

type Size = Any  # int, Unknown, or a symbolic size, for which JAX has no public type
type Shape = tuple[Size, ...]

MAX_INDEX = 2**31 - 1


class Term(NamedTuple):
    """The result of `operation` on two sizes, where that is not a product of unknowns."""

    operation: str
    left: Size
    right: Size


type Factors = frozenset[int | Term]


@dataclass(frozen=True, eq=False)
class Unknown:
    """`numerator / denominator` times the `factors`: input axes whose size was None, and terms.

    Within the library, `==` means provably equal. The function of a `Custom` layer would take it
    to mean equal, so for that caller a test of the value raises.
    """

    factors: Factors
    numerator: Size = 1
    denominator: Size = 1

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Unknown) and vars(self) == vars(other):
            return True
        if other is not None and _is_called_by_user():
            self._raise_ambiguous()
        return False

    def __hash__(self) -> int:
        if _is_called_by_user():
            self._raise_ambiguous()
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        return "None"

    def __mul__(self, other: Size) -> Size:
        return multiply_sizes([self, other])

    def __add__(self, other: Size) -> Size:
        if isinstance(other, Unknown) and (other.factors, other.denominator) == (
            self.factors,
            self.denominator,
        ):
            return _make_scaled(
                self.factors, [self.numerator + other.numerator], [self.denominator]
            )
        match tuple(self.factors), self.numerator, self.denominator:
            case [Term("+", left, right)], 1, 1:
                return left + (right + other)
        return self if other == 0 else make_term("+", self, other)

    __rmul__, __radd__ = __mul__, __add__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return (
            divide_sizes([self], [other])
            if self._is_multiple(other)
            else make_term("//", self, other)
        )

    def __rfloordiv__(self, other: Size) -> Size:
        return make_term("//", other, self)

    def __mod__(self, other: Size) -> Size:
        return 0 if self._is_multiple(other) else make_term("%", self, other)

    def __rmod__(self, other: Size) -> Size:
        return make_term("%", other, self)

    def _is_multiple(self, other: Size) -> bool:
        return other == 1 or (
            is_concrete([self.numerator, other])
            and self.denominator == 1
            and self.numerator % other == 0
        )

    def _raise_ambiguous(self, *_: object) -> NoReturn:
        raise AmbiguousShapeError("it needs the value of a size that is None. Give that size.")

    __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __int__ = __float__ = _raise_ambiguous
    __pow__ = __truediv__ = __rtruediv__ = _raise_ambiguous


def _is_called_by_user() -> bool:
    """Whether the caller of the calling method is outside this library."""
    return not sys._getframe(2).f_globals.get("__name__", "").startswith("nnreshape.")


def make_term(operation: str, left: Size, right: Size) -> Unknown:
    return Unknown(frozenset([Term(operation, left, right)]))


def has_unknown(sizes: Iterable[Size]) -> bool:
    return any(isinstance(size, Unknown) for size in sizes)


def is_symbolic(size: Size) -> bool:
    return not isinstance(size, int | Unknown)


def replace_nones(shape: Shape) -> Shape:
    return tuple(Unknown(frozenset([i])) if size is None else size for i, size in enumerate(shape))


def replace_unknowns(shape: Shape) -> Shape:
    return tuple(None if isinstance(size, Unknown) else size for size in shape)


def replace_axis(shape: Shape, axis: int, *sizes: Size) -> Shape:
    """`shape` with these sizes for `axis`, which is not negative."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def is_concrete(shape: Iterable[Size]) -> bool:
    return {int}.issuperset(map(type, shape))


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def max_size(left: Size, right: Size) -> Size:
    return make_term("max", left, right) if has_unknown([left, right]) else max_dim(left, right)


def are_identical(left: Size, right: Size) -> bool:
    """Equality without a guard: two dimensions with equal values in one trace are not identical."""
    return hash(left) == hash(right) and bool(left == right)


def is_provably_less(left: Size, right: Size) -> bool:
    try:
        return bool(left < right)
    except InconclusiveDimensionOperation:
        return False


def make_nonnegative(size: Size) -> Size:
    """`size`, which is not negative, in a form for which JAX can prove that.

    JAX rejects `(h - 2) * (w - 2)` as a size even if both factors are known to be positive.
    """
    return max_dim(size, 0) if jax.export.is_symbolic_dim(size) else size


def multiply_sizes(sizes: Iterable[Size]) -> Size:
    unknown, numerator, denominator = _split_factors(sizes)
    return _make_scaled(unknown, numerator, denominator) if unknown else math.prod(numerator)


def divide_sizes(sizes: Sequence[Size], divisors: Sequence[Size]) -> Size | None:
    """The product of `sizes` over that of `divisors`, or None if that is not a whole number."""
    if is_concrete(sizes) and is_concrete(divisors):
        return None if 0 in divisors else _divide_exactly(math.prod(sizes), math.prod(divisors))
    unknown, numerator, denominator = _split_factors(sizes)
    divisor_unknowns, divisor_numerator, divisor_denominator = _split_factors(divisors)
    check_scopes(numerator + divisor_numerator)
    if 0 in divisor_numerator:
        return None
    if 0 in numerator:
        return 0
    if not divisor_unknowns <= unknown:
        return None
    return _make_scaled(
        unknown - divisor_unknowns, numerator + divisor_denominator, denominator + divisor_numerator
    )


def infer_quotient(sizes: Sequence[Size], divisors: Sequence[Size]) -> Size | None:
    """As `divide_sizes`, but an unknown divisor that does not cancel may yet turn out to divide."""
    quotient = divide_sizes(sizes, divisors)
    if quotient is None and not _split_factors(divisors)[0] <= _split_factors(sizes)[0]:
        return make_term("//", multiply_sizes(sizes), multiply_sizes(divisors))
    return quotient


def have_equal_count(left: Shape, right: Shape) -> bool:
    """Whether two shapes hold as many elements, or may once their unknowns are known."""
    if make_nonnegative(multiply_sizes(left)) == make_nonnegative(multiply_sizes(right)):
        return True
    if _split_factors(left)[0] != _split_factors(right)[0]:
        return True
    return divide_sizes(left, right) == 1 or divide_sizes(right, left) == 1


def format_product(sizes: Shape) -> str:
    """`16 * 2 * 2 = 64`, for messages."""
    total = str(multiply_sizes(sizes))
    return f"{' * '.join(map(str, sizes))} = {total}" if len(sizes) > 1 else total


def _split_factors(sizes: Iterable[Size]) -> tuple[Factors, list[Size], list[Size]]:
    """The unknown factors, the known factors and the known divisors of a product."""
    unknown: Factors = frozenset()
    numerator, denominator = [], []
    for size in sizes:
        if isinstance(size, Unknown):
            if unknown & size.factors:  # a set cannot hold a square
                size = make_term("*", size, unknown)
            unknown |= size.factors
            numerator.append(size.numerator)
            denominator.append(size.denominator)
        else:
            numerator.append(size)
    check_scopes(numerator)
    return unknown, numerator, denominator


def check_scopes(sizes: Iterable[Size]) -> None:
    if len({size.scope for size in sizes if is_symbolic(size)}) > 1:
        raise InvalidShapeError(
            "these symbolic sizes come from different scopes. Take them from x.shape, or make "
            "them in one call of jax.export.symbolic_shape."
        )


def _make_scaled(unknown: Factors, numerator: list[Size], denominator: list[Size]) -> Size | None:
    if 0 in numerator:
        return 0
    # Cancel first: under `mod(b, 2) == 0`, JAX can divide b by 2 but not 6*b by 12.
    common = math.gcd(
        *(math.prod(n for n in side if type(n) is int) for side in (numerator, denominator))
    )
    reduced_numerator, reduced_denominator = (
        math.prod(numerator) // common,
        math.prod(denominator) // common,
    )
    quotient = _divide_exactly(reduced_numerator, reduced_denominator)
    if unknown:
        return (
            Unknown(unknown, reduced_numerator, reduced_denominator)
            if quotient is None
            else Unknown(unknown, quotient)
        )
    return _divide_by_factors(math.prod(numerator), denominator) if quotient is None else quotient


def _divide_by_factors(size: Size, factors: list[Size]) -> Size | None:
    """Divides by one factor at a time, which cancels a coefficient such as the 6 in `6*b`."""
    for factor in sorted(factors, key=lambda n: -n if type(n) is int else 0):
        size = _divide_exactly(size, factor)
        if size is None:
            break
    return size


def _divide_exactly(size: Size, divisors: Size) -> Size | None:
    try:
        quotient, remainder = divmod(size, divisors)
    except InconclusiveDimensionOperation:
        return None
    return quotient if remainder == 0 else None
