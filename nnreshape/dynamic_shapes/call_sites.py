"""Identifies the code that uses a symbolic dimension, by its stack frame.

JAX tests for a constant size by calling `operator.index` and catching the error, while user code
must get the integer. Only the caller distinguishes the two.
"""

import os
import sys
import sysconfig
from functools import lru_cache
from types import FrameType
from typing import NamedTuple

from nnreshape import compat

# These handle symbolic dimensions, and need to distinguish them from integers.
SYMBOLIC_PACKAGES = frozenset({"jax", "nnreshape"})
# These hash shapes only to cache on them or to check that they agree.
LIBRARY_PACKAGES = SYMBOLIC_PACKAGES | {
    *("chex", "einops", "equinox", "flax", "haiku", "jaxlib", "jaxtyping", "opt_einsum", "optax")
}
_TRANSPARENT_MODULES = ("numpy", "nnreshape.dynamic_shapes.symbolic_dim")
_TEXT_METHODS = (".explain", ".__repr__", ".__str__")  # the only public ones that return text
_STDLIB_PREFIXES = (sysconfig.get_path("stdlib"), "<frozen ")


class CallSite(NamedTuple):
    package: str
    module: str
    function: str  # for a nested function, the outermost one
    frame: FrameType

    @property
    def is_symbolic_aware(self) -> bool:
        return self.package in SYMBOLIC_PACKAGES

    @property
    def is_library(self) -> bool:
        return self.package in LIBRARY_PACKAGES

    def is_jax_function(self, names: frozenset[str]) -> bool:
        return self.package == "jax" and self.function in names


def find_call_site(frame: FrameType | None = None) -> CallSite:
    """The first frame, from `frame` or the caller outward, that does not merely forward a call."""
    frame = frame or sys._getframe(1)
    while True:
        code, module = frame.f_code, frame.f_globals.get("__name__") or ""
        names = _classify_code(module, code.co_filename, code.co_qualname)
        if names is not None or frame.f_back is None:
            return CallSite(*(names or ("", "", "")), frame)
        frame = frame.f_back


@lru_cache(maxsize=4096)
def _classify_code(module: str, filename: str, qualname: str) -> tuple[str, str, str] | None:
    package, function = module.partition(".")[0], qualname.partition(".<")[0]
    is_transparent = (
        package in _TRANSPARENT_MODULES
        or module in _TRANSPARENT_MODULES
        or _is_stdlib_file(filename)
        or (package == "jax" and function in compat.COMPARISON_HELPERS)
    )
    return None if is_transparent else (package, module, function)


def is_preparing_message(site: CallSite) -> bool:
    """Whether the text that `site` is formatting can reach user code only in an exception.

    `monitoring` observes those. JAX and this library prepare some messages in advance.
    """
    if site.is_jax_function(compat.TYPE_FORMATTERS):
        while site.module == compat.CORE_MODULE:
            site = find_call_site(site.frame.f_back)
        return site.is_library
    if site.package != "nnreshape":
        return False
    while (caller := find_call_site(site.frame.f_back)).package == "nnreshape":
        site = caller
    return not site.function.endswith(_TEXT_METHODS)


def is_user_file(filename: str) -> bool:
    """By file name, since the tracebacks in a jaxpr do not name modules."""
    modules = filter(None, map(sys.modules.get, (*LIBRARY_PACKAGES, "numpy")))
    directories = tuple(os.path.join(path, "") for module in modules for path in module.__path__)
    return not (_is_stdlib_file(filename) or filename.startswith((*directories, "<string>")))


def _is_stdlib_file(filename: str) -> bool:
    return filename.startswith(_STDLIB_PREFIXES) and "-packages" not in filename
