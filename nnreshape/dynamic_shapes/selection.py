"""Selects the padded shape for a call: the ski-rental problem.

Padding costs on every call, and a compilation once. A call runs the cheapest executable that covers
it. A tighter one is compiled once it would have saved more than its compilation on the calls so
far. All of this is a function of those calls and of the cost model, and reads no clock.
"""

import math
import operator
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

from nnreshape.buckets import MIN_DEFAULT_BUCKET
from nnreshape.dynamic_shapes.bounds import Ranges, compute_bounds
from nnreshape.dynamic_shapes.caching import insert_bounded
from nnreshape.dynamic_shapes.cost_model import CostModel, Footprint
from nnreshape.dynamic_shapes.expressions import evaluate
from nnreshape.shapes.sizes import round_up

MAX_BOXES = 64
MAX_COUNTED_SHAPES = 4096
MAX_REVIEWED_CELLS = 128
REVIEWS_PER_COMPILATION = 8  # so that reviews take a small fraction of the overhead
MASK_OVERHEAD_DIVISOR = 10  # masks and lost asynchrony add about a tenth to a step
# The limits on headroom.
MAX_GROWTH = 4  # of the product of the sizes, over the largest call so far
MAX_MEMORY_PERCENT = 130  # of the largest call so far
NEGLIGIBLE_BYTE_COUNT = 2**24  # as the cost model counts, which is several times the peak
SMALL_BYTE_COUNT = 2**30
HEADROOM_CALL_COUNT = 8  # headroom may waste one compilation in this many calls

type Point = tuple[int, ...]  # a size for each dimension


class Box(NamedTuple):
    """The sizes that one executable serves."""

    lows: Point
    highs: Point
    footprint: Footprint

    def contains(self, point: Point) -> bool:
        return _is_within(self.lows, point) and _is_within(point, self.highs)


@dataclass(frozen=True)
class Selection:
    """For calls at `point`: `box`, or with None the exact shape."""

    selector: Selector
    point: Point
    cell: Point  # `point`, rounded up
    box: Box | None
    reason: str  # why `box` is new, if it is
    time: int
    overhead: int
    box_count: int

    def is_current(self) -> bool:
        selector = self.selector
        return self.box_count == selector.box_count and not (
            selector.is_review_due(self.overhead)
            or selector.is_recurring(self.point, self.overhead)
        )

    def record_call(self) -> None:
        selector = self.selector
        selector.unreviewed_overhead += self.overhead
        for counts, key in (selector.point_counts, self.point), (selector.cell_counts, self.cell):
            insert_bounded(counts, key, counts[key] + 1, MAX_COUNTED_SHAPES)


class Selector:
    """The executables of one trace, and the statistics of its calls."""

    def __init__(
        self,
        costs: CostModel,
        limits: Ranges,
        multiples: Mapping[str, int],
        earlier_sizes: Iterable[Mapping[str, int]],
    ) -> None:
        """Each dimension is within its entry of `limits`, and is padded to one of `multiples`."""
        self._costs, self._limits = costs, limits
        self._multiples = [multiples[name] for name in limits]
        self._measure_point = lru_cache(maxsize=MAX_COUNTED_SHAPES)(self._measure_uncached)
        self._boxes: list[Box] = []
        self._largest_point: Point = (0,) * len(limits)
        self._largest_byte_count = self._largest_volume = 0
        self.box_count = self.unreviewed_overhead = 0
        self.point_counts: Counter[Point] = Counter()
        self.cell_counts: Counter[Point] = Counter()
        for sizes in earlier_sizes:
            self._record_extent(self._as_point(sizes))

    def select(self, sizes: Mapping[str, int]) -> Selection:
        """It changes nothing until `commit`."""
        point, reason = self._as_point(sizes), ""
        if (box := self._find_cheapest_box(point)) is None:
            box, reason = self._add_headroom(point), "no executable covers it"
        time, overhead = self._estimate_overhead(box, point)
        if self.is_recurring(point, overhead):
            return Selection(self, point, point, None, "", time, 0, self.box_count)
        if not reason and self.is_review_due(overhead) and (tighter := self._find_tighter(point)):
            box, reason = tighter, "padding has cost as much as a compilation"
            time, overhead = self._estimate_overhead(box, point)
        cell, box_count = self._round_point(point), self.box_count + bool(reason)
        return Selection(self, point, cell, box, reason, time, overhead, box_count)

    def commit(self, selection: Selection) -> None:
        self._record_extent(selection.point)
        if self.is_review_due(selection.overhead):
            self.unreviewed_overhead = -selection.overhead
        if selection.box and selection.reason:
            self._boxes = [selection.box, *self._boxes[: MAX_BOXES - 1]]
            self.box_count += 1

    def get_ranges(self, box: Box) -> Ranges:
        return dict(zip(self._limits, zip(box.lows, box.highs, strict=True), strict=True))

    def is_review_due(self, overhead: int) -> bool:
        total = self.unreviewed_overhead + overhead
        return total * REVIEWS_PER_COMPILATION > self._costs.compile_time

    def is_recurring(self, point: Point, overhead: int) -> bool:
        """Whether an exact executable would have saved its compilation, with one more call."""
        saving = (self.point_counts[point] + 1) * overhead
        if saving <= self._costs.compile_time:
            return False
        # An exact shape that the device count does not divide would run whole on every device.
        return not any(map(operator.mod, point, self._multiples))

    def _as_point(self, sizes: Mapping[str, int]) -> Point:
        return tuple(map(sizes.__getitem__, self._limits))

    def _record_extent(self, point: Point) -> None:
        self._largest_point = tuple(map(max, self._largest_point, point))
        self._largest_volume = max(self._largest_volume, _compute_volume(point))
        self._largest_byte_count = max(self._largest_byte_count, self._count_bytes(point))

    def _count_bytes(self, point: Point) -> int:
        measurement = self._measure_point(point)
        return measurement[0].byte_count if measurement else 0

    def _measure_uncached(self, point: Point) -> tuple[Footprint, tuple[int, ...]] | None:
        """The footprint and the iteration counts. None if a size is undefined at `point`."""
        values = dict(zip(self._limits, point, strict=True))
        with suppress(ArithmeticError, TypeError, ValueError, Warning):
            footprint = self._costs.measure(partial(evaluate, values=values))
            return footprint, self._costs.count_iterations(values)
        return None

    def _estimate_time(self, footprint: Footprint, point: Point) -> int:
        measurement = self._measure_point(point)
        return int(math.sumprod(footprint.loop_times, measurement[1])) if measurement else 0

    def _estimate_overhead(self, box: Box, point: Point) -> tuple[int, int]:
        """The time at the exact shape, and the time that `box` adds to it."""
        measurement = self._measure_point(point)
        assert measurement is not None
        time, padded_time = (self._estimate_time(x, point) for x in (measurement[0], box.footprint))
        copy_time = box.footprint.copy_time * (point != box.highs)
        return time, padded_time - time + padded_time // MASK_OVERHEAD_DIVISOR + copy_time

    def _find_cheapest_box(self, point: Point) -> Box | None:
        covering = (box for box in self._boxes if box.contains(point))
        return min(
            covering, key=lambda box: self._estimate_time(box.footprint, point), default=None
        )

    def _round_point(self, point: Point) -> Point:
        return tuple(self._round_size(size, axis) for axis, size in enumerate(point))

    def _round_size(self, size: int, axis: int) -> int:
        """Up to three significant bits (16, 20, 24, 28, 32, 40), within the limit of the guards."""
        size = round_up(size, 1 << max(size.bit_length() - 3, 0))
        size = min(size, int([*self._limits.values()][axis][1]))
        return round_up(size, self._multiples[axis])

    def _get_byte_limit(self, point: Point) -> int:
        """A small step may also combine the largest size of each dimension, which saves boxes."""
        largest = max(self._largest_byte_count, self._count_bytes(point))
        combined = self._count_bytes(tuple(map(max, self._largest_point, point)))
        if combined <= min(MAX_GROWTH * largest, SMALL_BYTE_COUNT):
            largest = max(largest, combined)
        return max(largest * MAX_MEMORY_PERCENT // 100, NEGLIGIBLE_BYTE_COUNT)

    def _add_headroom(self, point: Point) -> Box:
        """Grows each dimension in turn, the one that is furthest below its largest size first."""
        largest = tuple(map(max, self._largest_point, point))
        byte_limit = self._get_byte_limit(point)
        highs = tuple(map(round_up, point, self._multiples))
        measurement = self._measure_point(point)
        assert measurement is not None
        time_limit = self._estimate_time(measurement[0], point)
        time_limit += self._costs.compile_time // HEADROOM_CALL_COUNT
        axes = list(range(len(point)))
        volume_limit = MAX_GROWTH * max(self._largest_volume, _compute_volume(point))
        baseline = [max(size, MIN_DEFAULT_BUCKET // MAX_GROWTH) for size in largest]
        while axes:
            axis = min(axes, key=lambda axis: highs[axis] / baseline[axis])
            size = self._round_size(highs[axis] + 1, axis)
            grown = (*highs[:axis], size, *highs[axis + 1 :])
            if (
                size > highs[axis]
                and _compute_volume(grown) <= volume_limit
                and (measurement := self._measure_point(grown))
                and measurement[0].byte_count <= byte_limit
                and self._estimate_time(measurement[0], point) <= time_limit
            ):
                highs = grown
            else:
                axes.remove(axis)
        return self._make_box(point, highs)

    def _make_box(self, point: Point, highs: Point) -> Box:
        """It serves the smaller sizes too, as far as no size that decreases makes that costly."""

        def measure_box(lows: Point) -> Box:
            ranges = dict(zip(self._limits, zip(lows, highs, strict=True), strict=True))
            return Box(lows, highs, self._costs.measure(lambda n: compute_bounds(n, ranges)[1]))

        narrow = measure_box(point)
        limit = max(narrow.footprint.byte_count * 12 // 10, NEGLIGIBLE_BYTE_COUNT)
        for quarters in range(4):
            pairs = zip(point, self._limits.values(), strict=True)
            with suppress(ArithmeticError):
                box = measure_box(tuple(max(size * quarters // 4, low) for size, (low, _) in pairs))
                if box.footprint.byte_count <= limit:
                    return box
        return narrow

    def _find_tighter(self, point: Point) -> Box | None:
        """The box around `point` that would have saved most, if that pays for a compilation."""
        own_cell, byte_limit = self._round_point(point), self._get_byte_limit(point)
        history = [
            (cell, count, self._estimate_time(box.footprint, cell))
            for cell, count in self.cell_counts.most_common(MAX_REVIEWED_CELLS)
            if (box := self._find_cheapest_box(cell))
        ]

        def estimate_saving(box: Box) -> int:
            return sum(
                count * max(time - self._estimate_time(box.footprint, cell), 0)
                for cell, count, time in history
                if box.contains(cell)
            )

        corners = dict.fromkeys(tuple(map(max, own_cell, cell)) for cell, _, _ in history)
        candidates = [
            Box((0,) * len(point), corner, measurement[0])
            for corner in corners
            if (measurement := self._measure_point(corner))
            and measurement[0].byte_count <= byte_limit
        ]
        if not candidates:
            return None
        box = self._make_box(point, max(candidates, key=estimate_saving).highs)
        return box if estimate_saving(box) > self._costs.compile_time else None


def _compute_volume(point: Point) -> int:
    return math.prod(max(size, MIN_DEFAULT_BUCKET // MAX_GROWTH) for size in point)


def _is_within(point: Point, corner: Point) -> bool:
    return all(map(operator.le, point, corner))
