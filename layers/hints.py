"""Tries other arguments when an image does not fit a layer, and suggests those that would fit."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import wraps
from typing import Any

from nnreshape.errors import ReshapeError
from nnreshape.validation.spatial import expand_per_axis
from nnreshape.views import View

type ViewFunction = Callable[..., View]


def add_layout_hints(*spatial: str) -> Callable[[ViewFunction], ViewFunction]:
    """Adds a hint if the other layout would fit, or fewer axes in the `spatial` arguments."""

    def decorate(view_fn: ViewFunction) -> ViewFunction:
        @wraps(view_fn)
        def wrapper(x: View, **arguments: Any) -> View:
            try:
                return view_fn(x, **arguments)
            except ReshapeError as error:
                for changes, hint in _iterate_alternatives(x.ndim, spatial, arguments):
                    with suppress(ReshapeError):
                        view_fn(x, **arguments | changes)
                        error.add_hint(hint)
                        break
                raise

        return wrapper

    return decorate


def _iterate_alternatives(
    ndim: int, spatial: tuple[str, ...], arguments: dict[str, Any]
) -> Iterator[tuple[dict[str, Any], str]]:
    first = not arguments["channels_first"]
    other = {"channels_first": first}
    rank = len(expand_per_axis(arguments[spatial[0]])) if spatial else 0
    # With no axis left for a batch, the input is likelier to have fewer spatial axes.
    for smaller_rank in range(min(rank - 1, ndim - 2), 0, -1) if ndim <= rank + 1 else ():
        truncated = {
            n: expand_per_axis(arguments[n], rank)[-smaller_rank:]
            for n in spatial
            if arguments[n] is not None
        }
        axes = "one spatial axis" if smaller_rank == 1 else f"{smaller_rank} spatial axes"
        hint = f"The shape would fit {axes}, as in {spatial[0]}={truncated[spatial[0]]}"
        yield truncated, f"{hint}."
        yield truncated | other, f"{hint} with channels_first={first}."
    position = "first" if first else "last"
    yield other, f"The shape would fit channels_first={first}, with channels {position}."
