"""Splits axes into named factors, and merges them again. Patterns and image layers both do this."""

from collections.abc import Mapping, Sequence
from itertools import chain
from types import EllipsisType
from typing import NamedTuple

from nnreshape.errors import AxisError
from nnreshape.shapes.inference import split_axis
from nnreshape.shapes.sizes import Shape, Size, multiply_sizes


class Number(NamedTuple):
    """A factor that is written as its size. No two are the same factor."""

    size: int
    serial: int

    def __str__(self) -> str:
        return str(self.size)


# An axis is the names of its factors. A bare `...` stands for any number of axes, and in a group
# on the right for all of them merged.
type Name = str | Number
type Group = tuple[Name | EllipsisType, ...]
type Side = Sequence[Group | EllipsisType]


class Regrouping(NamedTuple):
    """The sizes of the factors on each side, in their order, and the shape of the result."""

    left: dict[Name, Size]
    right: dict[Name, Size]
    shape: Shape


def regroup_axes(
    input_shape: Shape,
    left: Side,
    right: Side,
    given: Mapping[str, Size],
    labels: Sequence[str] = (),
) -> Regrouping:
    """Takes the axes from `left` to `right`. Errors call the groups of `left` by their `labels`."""
    named = len(left) - (... in left)
    ellipsis_count = len(input_shape) - named
    if ellipsis_count < 0 or (ellipsis_count and ... not in left):
        qualifier, hint = ("at least ", "") if ... in left else ("", ", or use ... for the rest")
        raise AxisError(
            f"the pattern describes {qualifier}{named} axes, but the input has "
            f"{len(input_shape)}. Name each axis on the left{hint}."
        )
    # No user can write these names.
    ellipsis_names: list[Name] = [f"...{index}" for index in range(ellipsis_count)]
    sizes: dict[Name, Size] = {}

    def get_given_size(name: Name) -> Size:
        return name.size if isinstance(name, Number) else given.get(name, -1)

    unused_labels = iter(labels)
    for axis, group in enumerate(_expand_ellipsis(left, ellipsis_names)):
        if group and group[0] in ellipsis_names:
            sizes[group[0]] = input_shape[axis]
            continue
        label = next(unused_labels, f"axis {axis}, ({' '.join(map(str, group))}),")
        parts = split_axis(input_shape[axis], tuple(map(get_given_size, group)), label)
        sizes.update(zip(group, parts, strict=True))
    groups = _expand_ellipsis(right, ellipsis_names)
    new = {name: sizes[name] if name in sizes else get_given_size(name) for name in chain(*groups)}
    return Regrouping(
        sizes, new, tuple(multiply_sizes(new[name] for name in group) for group in groups)
    )


def _expand_ellipsis(side: Side, ellipsis_names: list[Name]) -> list[list[Name]]:
    groups: list[list[Name]] = []
    for item in side:
        if item is ...:
            groups += [[name] for name in ellipsis_names]
        else:
            groups.append(
                list(chain(*(ellipsis_names if name is ... else [name] for name in item)))
            )
    return groups
