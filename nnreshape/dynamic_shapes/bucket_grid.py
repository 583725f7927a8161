"""The `buckets` of `batch_jit`: a union of Cartesian products of padded sizes."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nnreshape.buckets import MAX_BUCKET_COUNT, Buckets
from nnreshape.dynamic_shapes.bounds import Ranges
from nnreshape.dynamic_shapes.guards import MIN_SIZE
from nnreshape.errors import BatchError, InvalidShapeError, format_value
from nnreshape.validation.arguments import ShapeLike

type BucketsLike = ShapeLike | Mapping[str, ShapeLike] | Sequence[Mapping[str, ShapeLike]]


@dataclass(frozen=True)
class BucketGrid:
    products: tuple[dict[str, tuple[int, ...]], ...]  # all have the same names

    @classmethod
    def validate(cls, buckets: Any, declared_names: Sequence[str]) -> BucketGrid:
        """A bare sequence of sizes is for the first of `declared_names`."""
        if isinstance(buckets, Mapping):
            buckets = [buckets]
        elif not (
            isinstance(buckets, list | tuple) and any(isinstance(x, Mapping) for x in buckets)
        ):
            buckets = [{declared_names[0]: buckets}]
        for product in buckets:
            if not isinstance(product, Mapping) or not product or set(product) != set(buckets[0]):
                raise InvalidShapeError(
                    "each entry of buckets must be a dict with the same names, as in "
                    f"[{{'b': 64, 't': 128}}, {{'b': 8, 't': 1024}}], not {format_value(buckets)}."
                )
        if unknown := [name for name in buckets[0] if name not in declared_names]:
            raise InvalidShapeError(
                f"buckets has the name {unknown[0]!r}, but in_axes declares only "
                f"{', '.join(declared_names)}. Name the axes, as in in_axes='b t'."
            )
        products = tuple({name: _as_sizes(x[name], name) for name in buckets[0]} for x in buckets)
        count = sum(math.prod(map(len, product.values())) for product in products)
        if count > MAX_BUCKET_COUNT:
            raise InvalidShapeError(f"buckets has {count} shapes; the limit is {MAX_BUCKET_COUNT}.")
        return cls(products)

    @property
    def names(self) -> Collection[str]:
        return self.products[0].keys()

    def find_ranges(self, sizes: Mapping[str, int], multiples: Mapping[str, int]) -> Ranges:
        """The smallest bucket that covers `sizes`. A name with no buckets gets powers of two."""
        candidates = []
        for product in self.products:
            try:
                candidates.append(
                    {
                        name: Buckets(product.get(name), multiples[name]).find_range(size, name)
                        for name, size in sizes.items()
                    }
                )
            except BatchError:
                if len(self.products) == 1:
                    raise
        if not candidates:
            shape = ", ".join(f"{name} = {sizes[name]}" for name in self.names if name in sizes)
            raise BatchError(
                f"no entry of buckets={format_value(list(self.products))} covers {shape}. "
                "Add a larger bucket, or split the data.",
                sizes=tuple(sizes.values()),
            )
        # Sizes 0 and 1 are never padded, so their buckets cost nothing.
        padded = [name for name, size in sizes.items() if size >= MIN_SIZE]
        return min(candidates, key=lambda ranges: math.prod(ranges[name][1] for name in padded))


def _as_sizes(value: Any, name: str) -> tuple[int, ...]:
    if (sizes := Buckets.validate(value).sizes) is None:
        raise InvalidShapeError(
            f"buckets has None for {name!r}. Give sizes, or leave the name out."
        )
    return tuple(sorted(set(sizes)))
