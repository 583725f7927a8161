"""Loads the layers that earlier releases pickled."""

import sys
from collections.abc import Callable
from typing import Any


class _DiscardedTuple(tuple[object, ...]):
    """Replaces an internal named tuple that 0.1.0 stored beside the arguments of a layer."""

    def __new__(cls, *fields: object) -> _DiscardedTuple:
        return super().__new__(cls, fields)


def register_legacy_names(layers: dict[str, Any]) -> None:
    """Defines the names that pickles of 0.1.0 import, given the public `layers` by name."""
    for module, name in [
        ("general", "Rearrange"),
        ("images", "Patchify"),
        ("images", "Unpatchify"),
    ]:
        setattr(sys.modules[f"nnreshape.layers.{module}"], name, layers[name])
    for module, name in [("functions", "ReshapeRequest"), ("shapes.dialects", "Target")]:
        setattr(sys.modules[f"nnreshape.{module}"], name, _DiscardedTuple)


def restore_state(state: dict[str, Any], construct: Callable[[dict[str, Any]], Any]) -> Any:
    """The layer that `construct` builds from the arguments in `state`, and those arguments."""
    if "_names" in state:  # 0.1.0 stored its internals too
        state = {name: value for name, value in state.items() if name in state["_names"]}
    if state.get("overlap") != "mean":
        return construct(state), state
    # 0.2.0 accepted a mean over pixels that no patch covers. It loads, and raises when called.
    layer = construct(state | {"overlap": "sum"})
    if "overlap" in layer._call_spec.arguments:
        layer._set_arguments(**layer._call_spec.arguments | {"overlap": "mean"})
    return layer, state
