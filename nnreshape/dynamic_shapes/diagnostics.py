"""Records why a function was compiled again, and reports it with the user's source line."""

import linecache
import os
import sys
import textwrap
import traceback
import warnings
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

from nnreshape import compat
from nnreshape.dynamic_shapes.call_sites import is_user_file
from nnreshape.errors import RecompileWarning

WARNING_THRESHOLD = 3  # compilations with one cause
MAX_LOG_ENTRIES = 32
MAX_CAUSES = 256
PADDING_HINT = "To share compilations, pad with pad_batch and mask by hand."


class Cause(NamedTuple):
    description: str
    line: str | None
    hint: str

    def __str__(self) -> str:
        location = f", at {self.line}" if self.line else ""
        return f"{self.description}{location}. {self.hint}".rstrip()


@dataclass(eq=False)
class Compilation:
    """One executable, and its use so far. The times are estimates."""

    shapes: str
    cause: Cause | str | None
    call_count: int = 0
    time: int = 0
    overhead: int = 0
    functions_by_placement: dict[Any, Any] = field(default_factory=dict)  # from `compile_buckets`

    def __str__(self) -> str:
        usage = f"{self.call_count} call{'s' * (self.call_count != 1)}"
        if self.time:
            usage += f", padding overhead about {self.overhead / (self.time + self.overhead):.0%}"
        return f"{self.shapes} ({usage})" + (f"\n     because {self.cause}" if self.cause else "")


class CompilationLog:
    def __init__(self, name: str) -> None:
        self._name = name
        self._entries: deque[Compilation] = deque(maxlen=MAX_LOG_ENTRIES)
        self.compilation_count = 0
        self._counts_by_source: Counter[str] = Counter()

    def record(self, shapes: str, cause: Cause | str | None) -> Compilation:
        """Call it before the step runs, since a warnings filter may make it raise.

        A `cause` that is a string is no fault of the step, and never leads to a warning.
        """
        if isinstance(cause, Cause):
            # After a colon comes the message of an error, whose values differ between sizes.
            source = f"{cause.line} {cause.description.partition(':')[0]}"
            if self._counts_by_source[source] == WARNING_THRESHOLD - 1:
                message = f"{self._name} has compiled {WARNING_THRESHOLD} times because {cause}"
                package_directory = os.path.dirname(__file__)
                warnings.warn(message, RecompileWarning, skip_file_prefixes=(package_directory,))
            if source in self._counts_by_source or len(self._counts_by_source) < MAX_CAUSES:
                self._counts_by_source[source] += 1
        self.compilation_count += 1
        self._entries.append(compilation := Compilation(shapes, cause))
        return compilation

    def format(self) -> str:
        count = self.compilation_count
        omitted = f", of which the last {MAX_LOG_ENTRIES} are" if count > MAX_LOG_ENTRIES else ""
        header = f"{self._name}: {count} compilation{'s' * (count != 1)}{omitted}"
        entries = enumerate(self._entries, count - len(self._entries) + 1)
        return "\n".join([header, *(f"{number:3}. {entry}" for number, entry in entries)])


def find_user_line(frames: Iterable[tuple[str, int]] | None = None) -> str | None:
    """The first of `frames`, by default the current stack, that is outside the known libraries."""
    if frames is None:
        stack = traceback.walk_stack(sys._getframe())
        frames = ((frame.f_code.co_filename, line) for frame, line in stack)
    for filename, line in frames:
        if is_user_file(filename):
            code = linecache.getline(filename, line).strip()
            return f"{filename}:{line}, `{code}`" if code else f"{filename}:{line}"
    return None


def describe_exception(error: BaseException) -> Cause:
    """The cause for an error that a dynamic size raises and the exact size may not."""
    frames = [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]
    summary = textwrap.shorten(str(error).strip().partition("\n")[0], 200).rstrip(".")
    description = f"a dynamic size raises {type(error).__name__}: {summary}"
    return Cause(description, find_user_line(reversed(frames)), PADDING_HINT)


def describe_unsupported(error: Any) -> Cause:
    """The cause for an `UnsupportedPrimitiveError`."""
    if not error.eqns:
        return Cause(str(error), None, PADDING_HINT)
    line = find_user_line(chain.from_iterable(map(compat.get_source_lines, error.eqns)))
    return Cause(f"`{error.eqns[0].primitive.name}` {error}", line, PADDING_HINT)
