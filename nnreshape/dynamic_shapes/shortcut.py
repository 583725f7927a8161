"""Lets `jit` dispatch a step whose exact shape keeps recurring, with no Python for each array."""

from typing import Any

from nnreshape.dynamic_shapes.flat_function import CacheMissError, Outputs, probe
from nnreshape.dynamic_shapes.launch import Launch

MIN_REPEAT_COUNT = 8  # a miss costs as much as several hits save


def has_shortcut(launch: Launch) -> bool:
    """Whether `launch` is plain `jit` on the user's own pytrees, and has run several times."""
    is_plain = launch.inputs.is_plain and not launch.input_layouts
    is_exact = launch.compilation is not None and not launch.depends_on_shardings
    return launch.repeat_count >= MIN_REPEAT_COUNT and is_plain and is_exact


def try_shortcut(launch: Launch, args: Any, kwargs: Any) -> tuple[Outputs, list[Any]] | None:
    """The flat results, or None if `jit` has no trace for these arguments. Then nothing ran."""
    probe.is_active = True
    try:
        results: tuple[Outputs, list[Any]] = launch.jitted(
            *launch.inputs.partition(args, kwargs), []
        )
    except CacheMissError, TypeError:  # a function or an NNX variable is a TypeError to `jit`
        return None
    finally:
        probe.is_active = False
    return results
