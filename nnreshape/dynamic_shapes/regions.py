"""Splits a finite set of shapes by guards, so that one trace serves each part."""

import itertools
import math
from collections.abc import Iterable, Sequence

from nnreshape.dynamic_shapes.expressions import get_variables
from nnreshape.dynamic_shapes.guards import Guard
from nnreshape.errors import BatchError

MAX_GUARD_EVALUATIONS = 2**22  # for one guard

type Region = dict[str, Sequence[int]]  # the Cartesian product of these sorted sizes


def get_largest_sizes(region: Region) -> dict[str, int]:
    return {name: sizes[-1] for name, sizes in region.items()}


def split_region(region: Region, guards: Iterable[Guard]) -> list[Region]:
    """Two parts, or none if all of `region` satisfies the guards, as its largest sizes must."""
    ranges = {name: (sizes[0], sizes[-1]) for name, sizes in region.items()}
    corner = get_largest_sizes(region)
    for guard in guards:
        names = [n for n in sorted(get_variables(guard.expression)) if len(region[n]) > 1]
        if not names or guard.is_implied_by(ranges):
            continue
        for name in names:
            if failing := _find_failing_sizes(guard, name, region[name], corner):
                passing = sorted(set(region[name]).difference(failing))
                return [region | {name: failing}, region | {name: passing}]
        part = {name: region[name] for name in names}
        if len(names) > 1 and not _is_satisfied_throughout(guard, part, corner):
            sizes, middle = region[names[0]], len(region[names[0]]) // 2
            return [region | {names[0]: half} for half in (sizes[:middle], sizes[middle:])]
    return []


def _find_failing_sizes(
    guard: Guard, name: str, sizes: Sequence[int], corner: dict[str, int]
) -> list[int]:
    """By bisection, so that a threshold costs few evaluations even on a long axis."""
    if len(sizes) <= 8:
        return [size for size in sizes if not guard.is_satisfied(corner | {name: size})]
    if guard.is_implied_by({n: (x, x) for n, x in corner.items()} | {name: (sizes[0], sizes[-1])}):
        return []
    halves = sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :]
    return [n for half in halves for n in _find_failing_sizes(guard, name, half, corner)]


def _is_satisfied_throughout(guard: Guard, region: Region, corner: dict[str, int]) -> bool:
    if math.prod(map(len, region.values())) > MAX_GUARD_EVALUATIONS:
        raise BatchError(f"there are too many cases to cover, because {guard.cause}")
    points = (
        dict(zip(region, sizes, strict=True)) for sizes in itertools.product(*region.values())
    )
    return all(guard.is_satisfied(corner | point) for point in points)
