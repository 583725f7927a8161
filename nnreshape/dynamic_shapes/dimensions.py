"""Infers which axes are dynamic, and which of them are one dimension, from the calls so far."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from nnreshape.dynamic_shapes.signature import DynamicAxes
from nnreshape.validation.arguments import STATIC_AXIS

type Shapes = Sequence[tuple[int, ...]]  # one for each flat value of a call


@dataclass(frozen=True)
class Dimensions:
    """An axis is dynamic once its size has changed. Axes that always had equal sizes share a name.

    `history` holds the first call and each call that contradicted the names. Such a call splits a
    group of axes, so there are at most as many as axes.
    """

    history: tuple[Shapes, ...]
    names: DynamicAxes  # with `STATIC_AXIS` where `in_axes` has it

    @classmethod
    def infer(
        cls, history: tuple[Shapes, ...], declared: DynamicAxes, array_names: Sequence[str]
    ) -> Dimensions:
        def get_sizes(index: int, axis: int) -> tuple[int, ...]:
            return tuple(shapes[index][axis] for shapes in history)

        axes = {index: dict(names) for index, names in declared.items()}
        names_by_sizes: dict[tuple[int, ...], str] = {}
        for index, names in declared.items():
            for axis, name in names.items():
                if name != STATIC_AXIS:
                    names_by_sizes.setdefault(get_sizes(index, axis), name)
        for index, shape in enumerate(history[0]):
            for axis in range(len(shape)):
                if (
                    axis in declared.get(index, ())
                    or len(set(sizes := get_sizes(index, axis))) == 1
                ):
                    continue
                name = f"{array_names[index]}.shape[{axis}]"
                while name in names_by_sizes.values():  # custom pytrees may repeat a key
                    name += "'"
                axes.setdefault(index, {})[axis] = names_by_sizes.setdefault(sizes, name)
        return cls(history, axes)

    @cached_property
    def axes(self) -> DynamicAxes:
        axes = {
            index: {axis: name for axis, name in names.items() if name != STATIC_AXIS}
            for index, names in self.names.items()
        }
        return {index: names for index, names in axes.items() if names}

    def has_ranks_of(self, shapes: Shapes) -> bool:
        return list(map(len, shapes)) == list(map(len, self.history[0]))

    def read_sizes(self, shapes: Shapes) -> dict[str, int]:
        return {
            name: shapes[index][axis]
            for index, names in self.axes.items()
            for axis, name in names.items()
        }

    def is_consistent_with(self, shapes: Shapes) -> bool:
        sizes, expected = self.read_sizes(shapes), list(self.history[0])
        for index, names in self.names.items():
            expected[index] = tuple(
                sizes.get(names[axis], actual) if axis in names else first
                for axis, (first, actual) in enumerate(
                    zip(expected[index], shapes[index], strict=True)
                )
            )
        return expected == shapes


def replace_sizes[T](
    shape: Sequence[int], names: Mapping[int, str], sizes: Mapping[str, T]
) -> tuple[int | T, ...]:
    """`shape` with the entry of `sizes` for each axis whose name has one."""
    return tuple(sizes.get(names.get(axis, ""), size) for axis, size in enumerate(shape))
