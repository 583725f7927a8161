"""Observes, through `sys.monitoring`, two uses of a dimension that call none of its methods.

`type(n)` reveals the class. And an exception that JAX raises only for a symbolic dimension changes
the result if user code catches it. Both specialize.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import CodeType
from typing import Any

from nnreshape.dynamic_shapes.call_sites import find_call_site
from nnreshape.dynamic_shapes.diagnostics import describe_exception
from nnreshape.dynamic_shapes.guards import SymbolicScope
from nnreshape.dynamic_shapes.symbolic_dim import is_symbolic

_UNRESERVED_TOOL_IDS = (4, 3)
_PROTOCOL_EXCEPTIONS = (AttributeError, KeyError, StopIteration)
_EVENTS = sys.monitoring.events

_scopes_by_thread: dict[int, list[SymbolicScope]] = {}
_lock = threading.Lock()


@contextmanager
def monitor_scope(scope: SymbolicScope) -> Iterator[None]:
    """Events are process-wide, so they are on only while some thread traces."""
    thread = threading.get_ident()
    with _lock:
        _scopes_by_thread.setdefault(thread, []).append(scope)
        sys.monitoring.set_events(acquire_tool_id(), _EVENTS.CALL | _EVENTS.PY_UNWIND)
    try:
        yield
    finally:
        with _lock:
            _scopes_by_thread[thread].pop()
            if not _scopes_by_thread[thread]:
                del _scopes_by_thread[thread]
            if not _scopes_by_thread:
                sys.monitoring.set_events(acquire_tool_id(), _EVENTS.NO_EVENTS)


@cache
def acquire_tool_id() -> int:
    for tool_id in _UNRESERVED_TOOL_IDS:
        if sys.monitoring.get_tool(tool_id) is None:
            sys.monitoring.use_tool_id(tool_id, "nnreshape")
            sys.monitoring.register_callback(tool_id, _EVENTS.CALL, _handle_call)
            sys.monitoring.register_callback(tool_id, _EVENTS.PY_UNWIND, _handle_unwind)
            return tool_id
    raise RuntimeError(f"the sys.monitoring tool IDs {_UNRESERVED_TOOL_IDS} are in use")


def _handle_call(code: CodeType, offset: int, function: object, argument: Any) -> object:
    if function is not type:
        return sys.monitoring.DISABLE
    if is_symbolic(argument):
        site = find_call_site(frame := sys._getframe(1))
        if site.frame is frame and not site.is_library:
            argument.specialize("is passed to type()", "Use isinstance.")
    return None


def _handle_unwind(code: CodeType, offset: int, error: BaseException) -> None:
    scopes = _scopes_by_thread.get(threading.get_ident())
    if not scopes or not isinstance(error, Exception) or isinstance(error, _PROTOCOL_EXCEPTIONS):
        return
    frame = sys._getframe(1)
    site = find_call_site(frame)
    is_from_library = site.is_library or site.frame is not frame
    if is_from_library and not find_call_site(frame.f_back).is_library:
        description, line, hint = describe_exception(error)
        scopes[-1].specialize(scopes[-1].values, description, hint, line)  # which catches it
