"""To Python code, a dynamic dimension is indistinguishable from the integer that `jit` passes."""

import copy
import dataclasses
import math
import numbers
import operator
import pickle
import random
import re
import warnings
from fractions import Fraction
from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import (
    arange,
    assert_close,
    count_compilations,
    declared_jit,
    is_padded,
    make_mesh,
    read_output,
    start_python,
)
from jax import lax

from nnreshape import RecompileWarning, compat
from nnreshape.dynamic_shapes import tracing
from nnreshape.dynamic_shapes.bounds import compute_bounds
from nnreshape.dynamic_shapes.expressions import Atom, as_expression, evaluate
from nnreshape.dynamic_shapes.guards import SymbolicScope
from nnreshape.dynamic_shapes.symbolic_dim import create_dimension
from nnreshape.layers import Permute, Reshape

pytestmark = [
    pytest.mark.usefixtures("poison"),
    pytest.mark.filterwarnings("ignore:.* has compiled:nnreshape.RecompileWarning"),
]


def ones(size):
    return np.ones((size, 2), np.float32)


def call_or_default(function, default):
    try:
        return function()
    except Exception:
        return default


def match_size(n):
    match n:
        case 6:
            return 1
        case int():
            return 2
    return 3


@lru_cache
def double_size(n):
    return 2 * n


# Each function of `(x, n)`, with a size and the value that `jit` returns for it.
KNOWN_VALUES = {
    "dict lookup": (lambda x, n: x.sum() * {8: 10.0}.get(n, 1.0), 8, 160),
    "set lookup": (lambda x, n: n in {3, 8}, 8, True),
    "lru_cache": (lambda x, n: double_size(n), 8, 16),
    "isinstance": (lambda x, n: x.sum() * (10 if isinstance(n, int) else 1), 8, 160),
    "abstract base": (lambda x, n: isinstance(n / 2, numbers.Integral), 8, False),
    "type": (lambda x, n: type(n) is int, 8, True),
    "hasattr": (lambda x, n: hasattr(n, "shape") or hasattr(n, "dtype"), 8, False),
    "match": (lambda x, n: match_size(n), 8, 2),
    "str": (lambda x, n: x.sum() * (10 if str(n) == "8" else 1), 8, 160),
    "format": (lambda x, n: len(f"{n:03d}{x.shape}"), 8, 9),
    "type name": (lambda x, n: "[8,2]" in str(jax.typeof(x)), 8, True),
    "layer repr": (lambda x, n: repr(Reshape((n, -1))) == "Reshape((8, -1))", 8, True),
    "explain": (lambda x, n: "8" in Permute((1, 0)).explain(x.shape), 8, True),
    "len in try": (lambda x, n: call_or_default(lambda: len(x), -1), 8, 8),
    "JAX error in try": (lambda x, n: call_or_default(lambda: len(jnp.unstack(x)), -1), 8, 8),
    "division by zero in try": (lambda x, n: call_or_default(lambda: 8 / (n - 8), -1.0), 8, -1),
    "equal to a tracer": (lambda x, n: n == (x[:, 0] > 0).sum(), 8, True),
    "array_equal": (lambda x, n: jnp.array_equal(x, ones(6)), 6, True),
    "packbits": (lambda x, n: (jnp.packbits(x > 0, 0) == 255).all(), 8, True),
    "double precision": (lambda x, n: (jnp.arange(n) < 0.6 * n).sum(), 25, 15),
    "true division": (lambda x, n: jnp.ceil(n / 7), 21, 3),
    "truncation": (lambda x, n: jnp.array(n * 0.57, int), 100, 56),
    "large power": (lambda x, n: 2**n / 2 ** (n - 1) + 2**n % 7, 40, 4),
    "FLOP count": (lambda x, n: 6 * n * 10**9 * x.size / 1e12, 10, np.float32(1.2)),
    "fill_value": (lambda x, n: jnp.take(x[0], jnp.array(9), fill_value=n), 6, 6),
    "integer_pow": (lambda x, n: lax.integer_pow(2.0, n), 6, 64),
    "stride": (lambda x, n: jnp.arange(20)[::n].sum(), 6, 36),
    "window stride": (
        lambda x, n: lax.reduce_window(jnp.arange(20), 0, lax.add, (1,), (n,), "VALID").sum(),
        6,
        36,
    ),
    "dilation": (
        lambda x, n: lax.conv_general_dilated(
            jnp.arange(7.0)[None, None], jnp.ones((1, 1, 2)), (1,), "VALID", rhs_dilation=(n,)
        ).sum(),
        6,
        6,
    ),
    "scatter body": (lambda x, n: x.at[0].apply(lambda v: v * n).sum(), 6, 22),
    "initial value": (lambda x, n: lax.reduce(x[:, 0], 10.0, lax.add, (0,)), 6, 16),
    "NumPy": (lambda x, n: np.prod(x.shape) + np.arange(n).sum() + (np.ones(2) * n)[0], 6, 33),
    "Fraction": (lambda x, n: float(n * Fraction(1, 4)), 6, 1.5),
    "method": (lambda x, n: n.bit_length(), 6, 3),
    "copies": (lambda x, n: copy.deepcopy(n) + pickle.loads(pickle.dumps(n)), 6, 12),
    "repetition": (lambda x, n: len([0] * n + n * [1]), 6, 12),
    "loop": (lambda x, n: sum(range(n)) + sum(row.sum() for row in x), 6, 27),
}


@pytest.mark.parametrize("name", KNOWN_VALUES)
def test_result_equals_jit(name):
    function, size, expected = KNOWN_VALUES[name]

    def call(x):
        return function(x, x.shape[0])

    step = declared_jit(call)
    assert_close(step(ones(size - 1)), jax.jit(call)(ones(size - 1)))
    assert step(ones(size)) == expected
    assert_close(step(ones(size + 1)), jax.jit(call)(ones(size + 1)))


def fork_rngs(count):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return nnx.Rngs(0).fork(split=count)


SHARED = {
    "isinstance": lambda x, n: isinstance(n, int),
    "ceil": lambda x, n: (math.ceil(n / 4), jnp.zeros(math.ceil(n / 4) + 2)),
    "round": lambda x, n: (x[: round(0.3 * n) + 2], round(n / 7, 1)),
    "floats": lambda x, n: (x / n**0.5, n * np.log(2), np.sqrt(n), n * np.float32(2), 1 / n),
    "NumPy integer": lambda x, n: np.int64(3) * n,
    "bits": lambda x, n: (n << 2, n >> 1, n & 5, n | 1, n ^ 3, ~n, abs(-n), divmod(n, 3)),
    "decreasing size": lambda x, n: jnp.ones(200 - n).cumsum(),
    "remainder size": lambda x, n: jnp.ones(n % 5 + 2).cumsum(),
    "threshold": lambda x, n: x if n > 40 else -x,
    "keys": lambda x, n: (nnx.Rngs(0).split(n).default.key[...], fork_rngs(n).default.key[...]),
}


@pytest.mark.parametrize("name", SHARED)
def test_sizes_share_one_compilation(name):
    def call(x):
        return SHARED[name](x, x.shape[0])

    step = declared_jit(call)
    for size in (17, 32, 20, 27):
        assert_close(step(ones(size)), jax.jit(call)(ones(size)))
    assert count_compilations(step) == 1, step.explain_compilations()
    assert is_padded(step)


def test_integer_that_overflows_raises_as_under_jit():
    step = declared_jit(lambda x: x.sum() + 2 ** x.shape[0])
    assert step(ones(30)) == 2**30 + 60
    with pytest.raises(OverflowError):
        step(ones(31))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Summary:
    total: jax.Array
    count: int = dataclasses.field(metadata={"static": True})


def test_size_in_a_static_field_is_an_integer():
    step = declared_jit(lambda x: Summary(x.sum(), x.shape[0]))
    for size in (5, 6):
        assert type(step(ones(size)).count) is int
        assert step(ones(size)).count == size


def test_size_in_the_closure_of_a_callback_is_that_of_the_call():
    seen = []

    @declared_jit
    def step(x):
        n = x.shape[0]
        jax.debug.callback(lambda: seen.append(n == 5))

    for size in (6, 5, 7):
        step(ones(size))
        jax.effects_barrier()
    assert seen == [False, True, False]


def test_size_that_escapes_by_a_side_effect_is_a_constant():
    sizes = []
    declared_jit(lambda x: sizes.append(x.shape[0]))(ones(5))
    (n,) = sizes
    assert (n + 1, str(n), {5: "found"}[n], jnp.ones(n).shape) == (6, "5", "found", (5,))
    assert declared_jit(lambda x: x.sum() * n)(ones(7)) == 70


def test_guard_in_a_cached_inner_function_applies_to_every_trace():
    inner = jax.jit(lambda x: x.sum() if x.shape[0] % 3 else -x.sum())
    for step in (declared_jit(inner), declared_jit(lambda x: inner(x))):
        assert [step(ones(size)) for size in (5, 6, 7, 9)] == [10, -12, 14, -18]


def generate_integer(rng, depth):
    """The source of an integer expression of `a` and `b`."""
    if not depth:
        return rng.choice(["a", "a", "b", "b", str(rng.randint(-3, 12))])
    x, y = (generate_integer(rng, rng.randrange(depth)) for _ in range(2))
    k, condition = rng.randint(2, 9), f"{x} {rng.choice(['==', '!=', '<', '<=', '>', '>='])} {y}"
    return rng.choice(
        [
            *(f"({x} {symbol} {y})" for symbol in ("+", "-", "*", "//", "%", "&", "|")),
            *(f"({x} {symbol} {k})" for symbol in ("//", "//", "%", "%", "*", ">>", "// -")),
            *(f"{name}({x}, {y})" for name in ("max", "min")),
            *(f"{name}({x} / {k})" for name in ("math.ceil", "math.floor", "round", "int")),
            *(f"abs({x})", f"({x} ** 2)", f"round(2 ** ({x} % 5 - 2))", f"({x} or {y})"),
            *(f"({x} if {condition} else {y})", f"({k} if {condition} else {y})"),
            *(f"({x} if {x} / {k} > {y} else {k})", f"({x} in ({k}, {y}))"),
            *(f"{{{k}: 1}}.get({x}, {y})", f"len(str({x}))", f"(3, 1, 4)[{x} % 3]"),
            *(f"len(format({x} / 4, '.1f'))", f"isinstance(2 ** ({x} - {k}), int)"),
        ]
    )


def compile_program(source):
    return eval(f"lambda a, b: {source}", {"math": math})


def run_or_name_error(function, *args):
    try:
        return function(*args)
    except (ArithmeticError, TypeError) as error:
        return type(error)


@pytest.mark.parametrize("seed", range(8))
def test_guards_admit_only_sizes_that_take_the_same_path(seed):
    rng, reuse_count = random.Random(seed), 0
    for _ in range(150):
        program = compile_program(source := generate_integer(rng, 4))
        scope = SymbolicScope({"a": rng.randint(2, 20), "b": rng.randint(2, 20)})
        result = run_or_name_error(program, *(create_dimension(scope, name) for name in "ab"))
        scope.is_open = False
        assert result == run_or_name_error(program, *scope.values.values()), source
        if scope.specialization or isinstance(result, type):
            continue
        expression = scope.simplify(result.expression) if hasattr(result, "scope") else result
        for a, b in np.ndindex(19, 19):
            values = {"a": a + 2, "b": b + 2}
            if all(guard.is_satisfied(values) for guard in scope.guards.values()):
                assert evaluate(expression, values) == program(a + 2, b + 2), (source, values)
                reuse_count += 1
    assert reuse_count > 5000


@pytest.mark.parametrize("seed", range(12))
def test_generated_programs_at_sizes_in_random_order(seed):
    rng = random.Random(seed)
    scale, length = (compile_program(generate_integer(rng, 3)) for _ in range(2))

    def function(x, y):
        sizes = x.shape[0], y.shape[0]
        return scale(*sizes) * (x.sum() + y.sum()), jnp.arange(length(*sizes) % 23).sum()

    def compute_expected(a, b):
        return scale(a, b) * 2 * (a + b), sum(range(length(a, b) % 23))

    step = declared_jit(function, in_axes=("a", "b"))
    for _ in range(20):
        a, b = rng.randint(1, 12), rng.randint(1, 12)
        actual = run_or_name_error(step, ones(a), ones(b))
        assert actual == run_or_name_error(compute_expected, a, b)


@pytest.mark.parametrize("seed", range(4))
def test_normal_form_keeps_the_value_and_bounds_contain_it(seed):
    rng = random.Random(seed)

    def generate(depth):
        if not depth:
            name = rng.choice("ab")
            return as_expression(Atom(name)), lambda values: values[name]
        (x, f), (y, g), k = generate(depth - 1), generate(rng.randrange(depth)), rng.randint(2, 8)
        if rng.random() < 0.5:
            apply = rng.choice([operator.add, operator.sub, operator.mul])
            return apply(x, y), lambda values: apply(f(values), g(values))
        apply, k = rng.choice([operator.add, operator.floordiv, operator.mod]), rng.choice([k, -k])
        return apply(x, k), lambda values: apply(f(values), k)

    for _ in range(200):
        expression, reference = generate(4)
        low, high = compute_bounds(expression, {"a": (2, 16), "b": (17, 32)})
        for _ in range(10):
            values = {"a": rng.randint(2, 16), "b": rng.randint(17, 32)}
            assert low <= evaluate(expression, values) == reference(values) <= high


def test_dimensions_that_a_guard_equates_share_compilations():
    def function(tokens, labels):
        return (tokens[:, 1:] * labels).sum(1), tokens.reshape(2, -1).sum(1)

    step = declared_jit(function, in_axes=("b t", "b u"))
    for batch, length in [(10, 16), (6, 9), (4, 12)]:
        args = np.arange(batch * length).reshape(batch, -1), np.ones((batch, length - 1), int)
        assert_close(step(*args), jax.jit(function)(*args))
    assert count_compilations(step) == 1, step.explain_compilations()
    with pytest.raises(TypeError, match="incompatible shapes"):
        step(np.ones((4, 9), int), np.ones((4, 9), int))


def test_specialization_leaves_the_other_dimensions_dynamic():
    step = declared_jit(lambda x: x.sum() / len(x), in_axes="b t")
    assert [step(np.ones((3, length))) for length in (5, 9, 7)] == [5, 9, 7]
    assert re.search(r"1 compilation\n.*b = 3, t from 2 to .*\n.*len", step.explain_compilations())


def test_results_do_not_depend_on_the_equality_shortcuts(monkeypatch):
    def function(x):
        table = jnp.broadcast_to(x[0], (6, 2))
        return jnp.diagonal(x @ table.T), x[:6], jax.vmap(jnp.add, (0, None))(x, table[0])

    with_shortcuts = declared_jit(function)
    expected = [with_shortcuts(np.cumsum(ones(size), 0)) for size in (6, 7, 2, 5)]
    monkeypatch.setattr(compat, "EQUALITY_SHORTCUTS", frozenset())
    monkeypatch.setattr("nnreshape.dynamic_shapes.symbolic_dim.PLANNING_MODULES", ())
    step = declared_jit(function)
    assert_close([step(np.cumsum(ones(size), 0)) for size in (6, 7, 2, 5)], expected)


def divide_by_length(x):
    return x.sum() / len(x)


def test_third_compilation_for_one_cause_warns_once_with_the_line():
    step = declared_jit(divide_by_length)
    with warnings.catch_warnings(record=True, action="always") as caught:
        counts = [(step(ones(size)), len(caught))[1] for size in (4, 5, 4, 6, 7, 8)]
    assert counts == [0, 0, 0, 1, 1, 1]
    assert (caught[0].category, caught[0].filename) == (RecompileWarning, __file__)
    pattern = rf"{__file__}:\d+, `return x.sum\(\) / len\(x\)`. Write x.shape\[0\] for len"
    assert re.search(pattern, str(caught[0].message))
    assert len(re.findall(pattern, step.explain_compilations())) == 5


def test_warning_as_an_error_is_raised_before_anything_is_donated():
    step = declared_jit(lambda w, x: w + len(x), in_axes=(None, 0), donate_argnums=0)
    w = step(step(jnp.zeros(()), ones(2)), ones(3))
    with warnings.catch_warnings(action="error"), pytest.raises(RecompileWarning):
        step(w, ones(4))
    assert w == 5


def test_failed_guard_is_reported_with_its_line():
    step = declared_jit(lambda x: x if x.shape[0] > 9 else -x)
    assert [step(ones(size))[0, 0] for size in (5, 12, 9, 10)] == [-1, 1, -1, 1]
    assert re.search(r"2 compilations.*batch > 9, at .*else -x", step.explain_compilations(), re.S)


@pytest.mark.parametrize(
    "sabotage",
    [
        "nnreshape.compat.CONSTANT_PROBES = frozenset()",
        "del jax._src.dtypes.register_canonicalize_value_handler",
    ],
)
def test_broken_registration_falls_back_to_jit_with_one_warning(sabotage):
    code = f"""
import warnings, jax, numpy as np, nnreshape
{sabotage}
with warnings.catch_warnings(record=True, action="always") as caught:
    for step in (nnreshape.batch_jit(np.sum), nnreshape.batch_jit(lambda x: x.size)):
        print([int(step(np.ones(size))) for size in (3, 4, 5, 6)])
print([warning.category.__name__ for warning in caught])
"""
    assert read_output(start_python("-c", code)) == 2 * "[3, 4, 5, 6]\n" + "['RecompileWarning']\n"


def test_reshape_that_jit_rejects_only_while_lowering_is_rejected():
    step = declared_jit(lambda x: lax.reshape(x, (x.shape[0] // 2, 4)))
    assert step(ones(6)).shape == (3, 4)
    with pytest.raises(ValueError, match="number of output elements"):
        step(ones(7))


SETTINGS = {
    "x64": jax.enable_x64,
    "strict dtypes": lambda: jax.numpy_dtype_promotion("strict"),
    "strict ranks": lambda: jax.numpy_rank_promotion("raise"),
    "no jit": jax.disable_jit,
    "no transfers": lambda: jax.transfer_guard("disallow"),
    "NaN checks": lambda: jax.debug_nans(True),
    "leak checks": jax.checking_leaks,
    "internal checks": lambda: jax.enable_checks(True),
    "a mesh": lambda: jax.set_mesh(make_mesh(jax.sharding.AxisType.Explicit, data=2)),
    "eager constants": jax.ensure_compile_time_eval,
}


@pytest.mark.parametrize("name", SETTINGS)
def test_self_test_passes_under_the_settings_of_the_first_call(name):
    assert tracing.is_symbolic_dim_supported()
    with SETTINGS[name]():
        assert tracing._check_registration() is None


def test_equal_products_with_a_common_factor_share_one_padded_size():
    def function(x, y):
        return (x.ravel() * y.ravel()).sum()

    step, x = declared_jit(function, in_axes=("b t", "b u")), arange((3, 5))
    assert step(x, x + 1) == (x * (x + 1)).sum()
    assert "u = t" in step.explain_compilations()
