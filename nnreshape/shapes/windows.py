"""The arithmetic of windows along one axis."""

import math
from typing import Literal, NamedTuple

from nnreshape.errors import InvalidShapeError
from nnreshape.shapes.inference import require_minimum_size
from nnreshape.shapes.sizes import MAX_INDEX, Size, has_unknown, is_concrete, max_size

type Overlap = Literal["sum", "mean"]


class WindowSpec(NamedTuple):
    """`count` windows of `size`. Element `j` of window `i` has the index `i*stride + j*dilation`.

    An axis without windows is `WindowSpec(n, 1)`, or `WindowSpec(1, n)` if each window spans it.
    """

    count: Size
    size: Size
    stride: int = 1
    dilation: int = 1
    remainder: Size = 0  # the number of elements after the last window

    @classmethod
    def fit(cls, length: Size, size: int, stride: int, dilation: int, name: str) -> WindowSpec:
        """All the windows that fit in `length`. `name` is what the user calls the axis."""
        extent, hint = (size - 1) * dilation + 1, "Pad the input, or use a smaller one."
        require_minimum_size(length, extent, name, "one window spans", hint)
        count = (length - extent) // stride + 1
        spec = cls(count, size, 1 if count == 1 else stride, 1 if size == 1 else dilation)
        indices = length, count * size, spec.stride**2 * (spec.dilation > 1)
        if not spec.is_tiling and is_concrete(indices) and max(indices) > MAX_INDEX:
            raise InvalidShapeError(f"along {name}, window indices exceed the limit of 2**31 - 1.")
        return spec._replace(remainder=length - spec.length)

    @property
    def length(self) -> Size:
        overhang = (self.size - 1) * self.dilation + 1 - self.stride
        return self.count * self.stride + overhang + self.remainder

    @property
    def is_trivial(self) -> bool:
        return 1 in (self.count, self.size) and self[2:] == (1, 1, 0)

    @property
    def is_tiling(self) -> bool:
        return self.is_trivial or self[2:] == (self.size, 1, 0)

    @property
    def has_overlap(self) -> bool:
        return bool(self._count_duplicates() != 0)

    @property
    def covers_axis(self) -> bool:
        """Whether every element is provably in a window. An unknown size is checked at the call."""
        if self.remainder != 0 and not has_unknown([self.remainder]):
            return False
        if self.dilation == 1:
            return self.is_trivial or self.stride <= self.size
        distinct_count = self.count * self.size - self._count_duplicates()
        return has_unknown([self.count]) or distinct_count == self.length

    def _count_duplicates(self) -> Size:
        """The number of window elements that also occur in a later window."""
        if self.is_trivial:
            return 0
        common = math.gcd(self.stride, self.dilation)
        window_count = max_size(self.count - self.dilation // common, 0)
        return window_count * max(self.size - self.stride // common, 0)
