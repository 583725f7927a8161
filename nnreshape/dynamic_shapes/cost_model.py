"""Estimates the time and memory of a trace from its FLOPs, bytes and equations.

Times are integer femtoseconds, so that every process computes exactly the same ones.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax

from nnreshape.compat import Jaxpr, JaxprEqn
from nnreshape.dynamic_shapes.expressions import Expression, evaluate, is_dynamic
from nnreshape.dynamic_shapes.symbolic_dim import canonicalize
from nnreshape.dynamic_shapes.tracing import SymbolicTrace, iterate_subjaxprs
from nnreshape.shapes.sizes import Shape

PICOSECOND, MICROSECOND, MILLISECOND = 10**3, 10**9, 10**12

type Term = tuple[Expression, ...]  # a product of dynamic sizes


class Platform(NamedTuple):
    flop_time: int
    byte_time: int  # for each byte that an equation writes, before fusion
    copy_byte_time: int  # to pad or unpad
    copy_time: int  # for each array that is padded or unpadded
    compile_time: int
    compile_eqn_time: int

    @property
    def max_host_bytes(self) -> int:
        """Copying more than this through host memory takes longer than a small compilation."""
        return self.compile_time // self.copy_byte_time


CPU = Platform(
    flop_time=20 * PICOSECOND,
    byte_time=60 * PICOSECOND,
    copy_byte_time=200 * PICOSECOND,
    copy_time=30 * MICROSECOND,
    compile_time=40 * MILLISECOND,
    compile_eqn_time=2 * MILLISECOND,
)
ACCELERATOR = Platform(
    flop_time=PICOSECOND // 100,
    byte_time=PICOSECOND // 4,
    copy_byte_time=50 * PICOSECOND,
    copy_time=100 * MICROSECOND,
    compile_time=100 * MILLISECOND,
    compile_eqn_time=5 * MILLISECOND,
)
# XLA fuses these into their consumers, so they write nothing.
_FREE_PRIMITIVES = frozenset(
    {"broadcast_in_dim", "convert_element_type", "iota", "reshape", "slice", "squeeze"}
)


def find_platform(values: Iterable[Any]) -> Platform:
    """That of the first committed array, or else of the default device."""
    committed = (x for x in values if isinstance(x, jax.Array) and x.committed)
    device, *_ = next(committed, jax.device_put(0)).devices()
    return CPU if device.platform == "cpu" else ACCELERATOR


class Footprint(NamedTuple):
    """The part of a cost that depends on the sizes of arrays, which padding increases."""

    loop_times: tuple[int, ...]  # of one iteration, for each entry of `CostModel.count_iterations`
    byte_count: int  # of all dynamic arrays, which is several times the peak memory
    copy_time: int


class CostModel:
    def __init__(self, trace: SymbolicTrace, platform: Platform, shard_count: int) -> None:
        self._scope, self._platform, self._shard_count = trace.scope, platform, shard_count
        # A scan stops at its logical length, so the times are grouped by their dynamic trip counts.
        self._times: defaultdict[Term, Counter[Term]] = defaultdict(Counter)
        self._bytes: Counter[Term] = Counter()
        self._copies: Counter[Term] = Counter()
        self.compile_time = platform.compile_time
        self._add_jaxpr(trace.jaxpr, ())
        for aval in (*trace.jaxpr.in_avals, *trace.jaxpr.out_avals):
            if any(map(is_dynamic, shape := self._get_shape(aval))):
                _add_term(self._bytes, shape, aval.dtype.itemsize)
                _add_term(self._copies, shape, aval.dtype.itemsize * platform.copy_byte_time)
                self._copies[()] += platform.copy_time
        self._bytes.pop((), None)
        polynomials = (*self._times.values(), self._bytes, self._copies)
        self._sizes = {size for polynomial in polynomials for term in polynomial for size in term}

    def measure(self, get_size: Callable[[Expression], int]) -> Footprint:
        sizes = {size: max(get_size(size), 0) for size in self._sizes}

        def add_terms(polynomial: Counter[Term]) -> int:
            return sum(k * math.prod(map(sizes.__getitem__, t)) for t, k in polynomial.items())

        times = tuple(add_terms(terms) // self._shard_count for terms in self._times.values())
        return Footprint(times, add_terms(self._bytes), add_terms(self._copies))

    def count_iterations(self, values: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(math.prod(max(evaluate(n, values), 0) for n in loops) for loops in self._times)

    def _get_shape(self, aval: Any) -> Shape:
        shape: Shape = canonicalize(self._scope, getattr(aval, "shape", ()))
        return shape

    def _add_jaxpr(self, jaxpr: Jaxpr, loops: Shape) -> None:
        dynamic_loops, repeats = _split_factors(loops)
        times = self._times[dynamic_loops]
        for eqn in jaxpr.eqns:
            self.compile_time += self._platform.compile_eqn_time
            name, bodies = eqn.primitive.name, list(iterate_subjaxprs(eqn))
            length = (canonicalize(self._scope, eqn.params["length"]),) if name == "scan" else ()
            for body in bodies:
                self._add_jaxpr(body, loops + length)
            if name in _FREE_PRIMITIVES or (bodies and not length):
                continue
            _add_term(times, self._count_flops(eqn), repeats * self._platform.flop_time)
            for aval in (var.aval for var in eqn.outvars):
                if hasattr(aval, "dtype"):
                    shape, itemsize = self._get_shape(aval), aval.dtype.itemsize
                    _add_term(self._bytes, shape, itemsize)
                    _add_term(times, shape, repeats * itemsize * self._platform.byte_time)

    def _count_flops(self, eqn: JaxprEqn) -> Shape:
        """As a list of factors. Equations that memory traffic dominates count as 0."""
        inputs = [self._get_shape(var.aval) for var in eqn.invars]
        output = self._get_shape(eqn.outvars[0].aval) if eqn.outvars else ()
        match eqn.primitive.name, eqn.params.get("dimension_numbers"):
            case "dot_general", ((contracting, _), _):
                return 2, *output, *(inputs[0][axis] for axis in contracting)
            case "conv_general_dilated", (_, rhs_spec, _):
                return 2, *output, *(inputs[1][axis] for axis in rhs_spec[1:])
            case "ragged_dot_general", _:
                return 2, *output, *max(inputs[0], inputs[1], key=len)[-2:-1]
            case "cholesky" | "eigh" | "lu" | "qr" | "svd" | "triangular_solve", _:
                return *inputs[-1], inputs[0][-1]
            case "fft" | "sort" | "top_k", _:
                return 500, *inputs[0]
        return (0,)


def _split_factors(factors: Shape) -> tuple[Term, int]:
    dynamic: Any = sorted(filter(is_dynamic, factors), key=str)
    return tuple(dynamic), math.prod(size for size in factors if not is_dynamic(size))


def _add_term(polynomial: Counter[Term], factors: Shape, scale: int) -> None:
    term, coefficient = _split_factors(factors)
    if coefficient:
        polynomial[term] += coefficient * scale
