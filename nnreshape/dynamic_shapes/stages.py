"""The ahead-of-time stages of a step. Each forwards what it does not define to JAX's stage."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Stage:
    stage: Any
    # (compiled, args, kwargs) -> the step's result
    run_compiled: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "stage"), name)


class Traced(Stage):
    def lower(self, **options: Any) -> Lowered:
        return Lowered(self.stage.lower(**options), self.run_compiled)


class Lowered(Stage):
    def compile(self, *args: Any, **options: Any) -> Compiled:
        return Compiled(self.stage.compile(*args, **options), self.run_compiled)


class Compiled(Stage):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the step's arguments, at any size that this executable serves."""
        return self.run_compiled(self.stage, args, kwargs)
