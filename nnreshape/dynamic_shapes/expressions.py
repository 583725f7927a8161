"""Symbolic expressions: integer polynomials in a normal form, over variables and function calls.

Equality is syntactic, and nothing here records a guard. An operation whose result is constant
returns an `int`.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

type Monomial = tuple[Atom, ...]  # sorted, with one entry for each power
type Size = Expression | int


@dataclass(frozen=True, order=True)
class Atom:
    """A variable, or `function(*arguments)` with Python's semantics and a result of any type."""

    text: str
    function: Callable[..., Any] | None = field(default=None, compare=False)
    arguments: tuple[Any, ...] = field(default=(), compare=False)

    def __repr__(self) -> str:
        return self.text


def make_call(function: Callable[..., Any], *arguments: Any) -> Atom:
    # NumPy's `floor` returns a float and Python's an int, so their names must differ.
    prefix = "np." if function.__module__ == "numpy" else ""
    text = f"{prefix}{function.__name__}({', '.join(map(repr, arguments))})"
    return Atom(text, function, arguments)


class Expression:
    """A sum of monomials with nonzero integer coefficients, in graded lexicographic order."""

    __slots__ = ("terms", "text")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self.text = " + ".join(map(_format_term, terms.items())).replace("+ -", "- ")

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self.text == other.text

    def __add__(self, other: Size) -> Size:
        return sum_terms([*self.terms.items(), *get_terms(other).items()])

    def __mul__(self, other: Size) -> Size:
        return sum_terms(
            (tuple(sorted(left + right)), a * b)
            for left, a in self.terms.items()
            for right, b in get_terms(other).items()
        )

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - other * (self // other)

    def __rmod__(self, other: Size) -> Size:
        return other - self * (other // self)


def as_expression(atom: Atom) -> Expression:
    return Expression({(atom,): 1})


def is_dynamic(size: object) -> bool:
    return type(size) is Expression


def get_terms(size: Size) -> dict[Monomial, int]:
    return size.terms if isinstance(size, Expression) else {(): size} if size else {}


def sum_terms(terms: Iterable[tuple[Monomial, int]]) -> Size:
    totals: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        totals[monomial] = totals.get(monomial, 0) + coefficient
    monomials = sorted(filter(totals.get, totals), key=lambda monomial: (-len(monomial), monomial))
    if not any(monomials):
        return totals.get((), 0)
    return Expression({monomial: totals[monomial] for monomial in monomials})


def get_constant_divisor(monomial: Monomial) -> int | None:
    """`c` if `monomial` is `floordiv(a, c)` for an integer expression `a`."""
    match monomial:
        case (Atom(function=operator.floordiv, arguments=(Expression(), int(divisor))),):
            return divisor
    return None


def divide_monomial(monomial: Monomial, divisor: Monomial) -> Monomial | None:
    remaining = Counter(monomial)
    remaining.subtract(divisor)
    return None if -remaining else tuple(sorted(remaining.elements()))


def iterate_atoms(node: Any) -> Iterator[Atom]:
    """Every atom in `node`, the arguments of a call before the call."""
    if isinstance(node, Expression):
        for monomial in node.terms:
            for atom in monomial:
                yield from iterate_atoms(atom)
    elif isinstance(node, Atom):
        for argument in node.arguments:
            yield from iterate_atoms(argument)
        yield node


def get_variables(*nodes: Any) -> frozenset[str]:
    return frozenset(a.text for node in nodes for a in iterate_atoms(node) if a.function is None)


def evaluate(node: Any, values: Mapping[str, int]) -> Any:
    """The value of an expression, atom or constant, given the `values` of its variables."""
    if isinstance(node, Expression):
        return sum(
            coefficient * math.prod(evaluate(atom, values) for atom in monomial)
            for monomial, coefficient in node.terms.items()
        )
    if not isinstance(node, Atom):
        return node
    if node.function is None:
        return values[node.text]
    return node.function(*(evaluate(argument, values) for argument in node.arguments))


def substitute(size: Size, pattern: Monomial, replacement: Size) -> Size:
    """`size` with `replacement` for each factor `pattern`, within integer quotients too."""

    def substitute_atom(atom: Atom) -> Size:
        if atom.function is operator.floordiv and all(map(_is_size, atom.arguments)):
            dividend, divisor = (substitute(x, pattern, replacement) for x in atom.arguments)
            return dividend // divisor
        return as_expression(atom)

    total: Size = 0
    for monomial, coefficient in get_terms(size).items():
        term: Size = coefficient
        while (quotient := divide_monomial(monomial, pattern)) is not None:
            monomial, term = quotient, term * replacement
        for atom in monomial:
            term *= substitute_atom(atom)
        total += term
    return total


def _is_size(value: object) -> bool:
    return type(value) in (int, Expression)


def _floor_divide(dividend: Size, divisor: Size) -> Size:
    if isinstance(divisor, Expression):
        quotient = _divide_exactly(dividend, divisor)
        if quotient is not None:
            return quotient
        return as_expression(make_call(operator.floordiv, dividend, divisor))
    if divisor < 0:
        return -dividend // -divisor
    terms = dict(get_terms(dividend))
    offset, constant = divmod(terms.pop((), 0), divisor)
    inexact = {monomial: k for monomial, k in terms.items() if k % divisor}
    exact = offset + sum_terms((m, k // divisor) for m, k in terms.items() if m not in inexact)
    if not inexact:
        return exact
    remainder = sum_terms([*inexact.items(), ((), constant)])
    if next(iter(inexact.values())) < 0:  # floor(-a / c) == -ceil(a / c)
        return exact - (divisor - 1 - remainder) // divisor
    if (common := math.gcd(divisor, *inexact.values())) > 1:
        reduced = sum_terms((m, k // common) for m, k in get_terms(remainder).items())
        return exact + reduced // (divisor // common)
    for monomial, coefficient in inexact.items():
        if coefficient == 1 and (inner := get_constant_divisor(monomial)):
            # (a // d + b) // c == (a + d * b) // (d * c), so chained strides stay one quotient.
            rest = remainder - as_expression(monomial[0])
            numerator: Size = monomial[0].arguments[0] + inner * rest
            return exact + numerator // (inner * divisor)
    return exact + as_expression(make_call(operator.floordiv, remainder, divisor))


def _divide_exactly(dividend: Size, divisor: Expression) -> Size | None:
    """Polynomial long division, or None if it leaves a remainder."""
    leading, scale = next(iter(divisor.terms.items()))
    quotient: Size = 0
    while dividend != 0:
        monomial, coefficient = next(iter(get_terms(dividend).items()))
        factors = divide_monomial(monomial, leading)
        if factors is None or coefficient % scale:
            return None
        term = sum_terms([(factors, coefficient // scale)])
        quotient, dividend = quotient + term, dividend - term * divisor
    return quotient


def _format_term(term: tuple[Monomial, int]) -> str:
    monomial, coefficient = term
    factors = [atom.text for atom in monomial]
    if abs(coefficient) != 1 or not factors:
        factors.insert(0, str(abs(coefficient)))
    return "-" * (coefficient < 0) + "*".join(factors)
