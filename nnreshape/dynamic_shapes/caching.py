"""The eviction that all caches of `batch_jit` share."""

from contextlib import suppress
from typing import Any


def insert_bounded(cache: dict[Any, Any], key: Any, value: Any, limit: int) -> None:
    """Evicts the oldest entry, so that a lookup need not write and needs no lock."""
    cache[key] = value
    if len(cache) > limit:
        with suppress(KeyError, RuntimeError):  # another thread is evicting
            del cache[next(iter(cache))]
