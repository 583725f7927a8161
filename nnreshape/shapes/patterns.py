"""Patterns in einops's notation, such as `"b (h p) c -> b h (p c)"` and `"b * d"`."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache
from itertools import chain, count
from types import EllipsisType
from typing import Any, Literal, NamedTuple, get_args

from nnreshape.errors import InvalidShapeError, MultipleInferredError, format_value
from nnreshape.shapes.regrouping import Group, Number, Side
from nnreshape.shapes.sizes import Size
from nnreshape.validation.arguments import MAX_AXES, as_integer, as_size
from nnreshape.validation.values import ExactValue, IdenticalValue

MAX_LENGTH = 4096

type PatternKind = Literal["rearrange", "repeat", "reduce"]
type NamedReduction = Literal["sum", "mean", "max", "min", "prod", "any", "all"]
REDUCTIONS = get_args(NamedReduction.__value__)
_NAMED_REDUCTIONS = {name: ExactValue(name) for name in REDUCTIONS}
type Reduction = NamedReduction | Callable[[Any, tuple[int, ...]], Any]


class Pattern(NamedTuple):
    """A pattern and its given sizes, valid for some input."""

    text: str
    sizes: tuple[tuple[str, Size], ...]

    @classmethod
    def validate(cls, kind: PatternKind, text: str, sizes: Mapping[str, object]) -> Pattern:
        _check_pattern(kind, as_pattern_text(text), tuple(sizes))
        return cls(text, tuple([(n, as_size(sizes[n], n, minimum=0)) for n in sorted(sizes)]))

    @property
    def sides(self) -> tuple[Side, Side]:
        return _parse_pattern(self.text)


def as_pattern_text(pattern: object) -> str:
    if not isinstance(pattern, str):
        raise InvalidShapeError(f"the pattern must be a string, not {format_value(pattern)}.")
    if len(pattern) > MAX_LENGTH:
        raise InvalidShapeError(
            f"the pattern has {len(pattern)} characters; the limit is {MAX_LENGTH}."
        )
    return pattern


def as_reduction(value: Reduction) -> ExactValue:
    if callable(value) and isinstance(value, Hashable):
        return IdenticalValue(value)
    if isinstance(value, str) and value in REDUCTIONS:
        return _NAMED_REDUCTIONS[value]
    raise InvalidShapeError(
        f"the reduction must be {', '.join(map(repr, REDUCTIONS))}, or a function of an array and "
        f"its axes, not {format_value(value)}.",
        value=value,
    )


@lru_cache(maxsize=256)
def parse_star_pattern(text: str) -> tuple[int, int]:
    """The number of axes before and after the `*` in a pattern for `pack` or `unpack`."""
    words = text.split()
    if words.count("*") != 1:
        raise make_pattern_error(text, "it needs exactly one * between spaces, as in 'b * d'")
    check_axis_names([word for word in words if word != "*"], text)
    return words.index("*"), len(words) - words.index("*") - 1


def _get_names(side: Side) -> list[str | Number]:
    """Every name and number on one side, `...` included."""
    names = chain(*([item] if item is ... else item for item in side))
    return ["..." if name is ... else name for name in names]


@lru_cache(maxsize=256)
def _check_pattern(kind: PatternKind, text: str, given: tuple[str, ...]) -> None:
    left, right = _parse_pattern(text)
    old, new = _get_names(left), _get_names(right)
    added = [name for name in new if name not in old]
    _check_one_sided_axes(kind, text, [name for name in old if name not in new], added)
    for name in given:
        if name == "..." or name not in old + new:
            raise InvalidShapeError(
                f"a size is given for {format_value(name)}, which is not in {format_value(text)}. "
                "Drop it, or check its spelling.",
                pattern=text,
            )
    for axis in added:
        if isinstance(axis, str) and axis not in given:
            raise make_pattern_error(
                text, f"{format_value(axis)} is new, so it needs a size, as in {axis}=2"
            )
    for group in (_get_names([item]) for item in left):
        missing = [name for name in group if isinstance(name, str) and name not in given]
        if len(missing) > 1:
            raise MultipleInferredError(
                f"({' '.join(map(str, group))}) has {len(missing)} sizes to infer, and only one "
                f"can be. Give the others, as in {missing[-1]}=2.",
                pattern=text,
            )


def _check_one_sided_axes(
    kind: PatternKind, text: str, dropped: list[str | Number], added: list[str | Number]
) -> None:
    """Only `reduce` drops axes, and only `repeat` adds them."""
    if "..." in added:
        raise make_pattern_error(text, "'...' is on one side only. Put it on the left too")
    if shared := set(map(str, dropped)) & set(map(str, added)):
        problem = "has no name, so it is another axis on each side. Name it and pass its size"
        raise make_pattern_error(text, f"{min(shared)} {problem}")
    for one_sided, others, needed in ((added, dropped, "repeat"), (dropped, added, "reduce")):
        if one_sided and kind != needed:
            use = f"{needed} (the layer is {needed.title()})"
            hint = (
                f"Check its spelling, or use {use} in a separate call" if others else f"Use {use}"
            )
            action = "add" if one_sided is added else "drop"
            problem = f"is on one side only, and {kind} cannot {action} an axis"
            raise make_pattern_error(text, f"{format_value(str(one_sided[0]))} {problem}. {hint}")


@lru_cache(maxsize=256)
def _parse_pattern(text: str) -> tuple[Side, Side]:
    if text.count("->") != 1:
        raise make_pattern_error(text, "it needs exactly one '->', as in 'b h w c -> b c h w'")
    serials = count()

    def parse_factor(word: str) -> str | Number | EllipsisType:
        if not word.isdecimal():
            return ... if word == "..." else word
        return Number(as_integer(int(word), "a number in the pattern", minimum=1), next(serials))

    def parse_side(side: str) -> Side:
        items: list[Group | EllipsisType] = []
        for group, word, stray in re.findall(r"\(([^()]*)\)|([^() ]+)|([()])", side):
            if stray:
                raise make_pattern_error(text, "parentheses must come in pairs, and cannot nest")
            words = [
                part for part in (word or group).split(" ") if part and part.lstrip("0") != "1"
            ]
            items.append(... if word == "..." else tuple(map(parse_factor, words)))
        if len(items) - (... in items) > MAX_AXES:
            raise make_pattern_error(
                text, f"one side has {len(items)} axes; the limit is {MAX_AXES}"
            )
        check_axis_names([name for name in _get_names(items) if isinstance(name, str)], text, "...")
        return tuple(items)

    left, right = map(parse_side, text.replace("…", "...").split("->"))
    if any(item is not ... and ... in item for item in left):
        raise make_pattern_error(text, "on the left, ... cannot be inside parentheses")
    return left, right


def check_axis_names(names: list[str], text: str, *allowed: str) -> None:
    for name, occurrences in Counter(names).items():
        if name not in allowed and not (name.isidentifier() and name == name.strip("_")):
            problem = "is no axis name. Use a word with no _ at its ends"
            raise make_pattern_error(text, f"{format_value(name)} {problem}")
        if occurrences > 1:
            raise make_pattern_error(
                text, f"{format_value(name)} occurs more than once on one side"
            )


def make_pattern_error(text: str, problem: str) -> InvalidShapeError:
    return InvalidShapeError(f"bad pattern {format_value(text)}: {problem}.", pattern=text)
