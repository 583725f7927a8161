"""The sizes that a dynamic axis is padded to."""

from typing import NamedTuple

from nnreshape.errors import BatchError, InvalidShapeError
from nnreshape.shapes.sizes import round_up
from nnreshape.validation.arguments import ShapeLike, as_integer, as_items

MIN_DEFAULT_BUCKET = 16  # each smaller one would cost a compilation to save a few rows
MAX_BUCKET_COUNT = 4096
MAX_BUCKET_SIZE = 2**31 - 1


class Buckets(NamedTuple):
    sizes: tuple[int, ...] | None  # None for `multiple` times the powers of two
    multiple: int

    @classmethod
    def validate(cls, buckets: ShapeLike | None, multiple_of: int = 1) -> Buckets:
        multiple = _as_bucket(multiple_of, "multiple_of")
        if buckets is None:
            return cls(None, multiple)
        items = as_items(buckets, "buckets", max_length=MAX_BUCKET_COUNT)
        if not items:
            raise InvalidShapeError("buckets is empty. Give some sizes, or None for the defaults.")
        return cls(tuple(_as_bucket(size, "each bucket") for size in items), multiple)

    def find_bucket(self, size: int) -> int:
        """The smallest bucket that is at least `size`."""
        return self.find_range(size)[1]

    def find_range(self, size: int, name: str = "the length to pad") -> tuple[int, int]:
        """The smallest and the largest size that share the bucket of `size`."""
        if self.sizes is None:
            exponent = ((max(size, MIN_DEFAULT_BUCKET) - 1) // self.multiple).bit_length()
            bucket = self.multiple << exponent
            has_smaller = exponent and bucket // 2 >= MIN_DEFAULT_BUCKET
            return bucket // 2 + 1 if has_smaller else 0, bucket
        rounded = [round_up(bucket, self.multiple) for bucket in self.sizes]
        if size > max(rounded):
            raise BatchError(
                f"{name} is {size}, and the largest bucket holds {max(rounded)}. "
                "Add a larger bucket, or split the data.",
                size=size,
                buckets=self.sizes,
            )
        smallest = max((bucket + 1 for bucket in rounded if bucket < size), default=0)
        return smallest, min(bucket for bucket in rounded if bucket >= size)


def _as_bucket(value: object, name: str) -> int:
    size = as_integer(value, name, minimum=1)
    if size > MAX_BUCKET_SIZE:
        raise InvalidShapeError(f"{name} is {size}, past the limit of 2**31 - 1.", value=size)
    return size
