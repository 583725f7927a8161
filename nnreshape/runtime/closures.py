"""Compiles a user's function once, yet always runs it on the arrays that it closes over now.

`jit` caches by the identity of a function, so it would keep the weights of the first call.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import jax

MAX_CACHED_PROGRAMS = 8


@dataclass(frozen=True)
class _Program:
    key: Any
    lowered: Any = field(compare=False)


def compile_closure(traced: Any, example: jax.Array) -> Callable[[jax.Array], Any]:
    """For a function of one array, whose trace is `traced`. Its result is a list of leaves."""
    constants, function = traced.closure_convert()
    constants = jax.device_put(constants)

    def call_closure(constants: Any, x: jax.Array) -> list[Any]:
        return jax.tree.leaves(function(constants, x))

    lowered = jax.jit(call_closure).lower(constants, example)
    text = lowered.as_text()
    types = ((jax.typeof(x), x.sharding, x.committed) for x in (*constants, example))
    # The text does not show what a callback does, so a program with one is not shared.
    key = hashlib.sha256(text.encode()).digest(), *types, object() if "callback" in text else None
    return partial(_compile_program(_Program(key, lowered)), constants)


@lru_cache(maxsize=MAX_CACHED_PROGRAMS)
def _compile_program(program: _Program) -> Any:
    return program.lowered.compile()
