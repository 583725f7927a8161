import math
import random

import einops
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import arange, assert_close, assert_same

import nnreshape as nr
from nnreshape.layers import Rearrange, Reduce, Repeat


def sample_pattern(rng):
    sizes = {
        name: rng.choice([1, 2, 2, 3])
        for name in rng.sample(["a", "b2", "c_d", "é", "x"], rng.randint(0, 5))
    }

    def groups(names):
        result = []
        while names or rng.random() < 0.2:
            count = rng.choice([0, 1, 1, 2, 3])
            result.append(names[:count])
            names = names[count:]
        return result

    def format_group(group):
        if not group:
            return rng.choice(["1", "()", "(1)"])
        return group[0] if len(group) == 1 and rng.random() < 0.8 else f"({' '.join(group)})"

    left = groups(list(sizes))
    words, shape = (
        list(map(format_group, left)),
        [math.prod(sizes[n] for n in group) for group in left],
    )
    given = {
        n: sizes[n] for group in left for n in rng.sample(group, len(group))[rng.randint(0, 1) :]
    }
    names = list(sizes)
    if rng.random() < 0.5:
        index = rng.randint(0, len(left))
        words.insert(index, "...")
        shape[index:index] = [2, 3][: rng.randint(0, 2)]
        names.append("...")
    right = groups(rng.sample(names, len(names)))
    return tuple(shape), f"{' '.join(words)} -> {' '.join(map(format_group, right))}", given


def test_generated_patterns_give_the_values_of_einops():
    rng = random.Random(0)
    for _ in range(150):
        shape, pattern, sizes = sample_pattern(rng)
        x = arange(shape)
        assert_same(nr.rearrange(x, pattern, **sizes), einops.rearrange(x, pattern, **sizes))


def add_unit_axes(rng, pattern, side):
    """The pattern with one more named axis and one more number on one side."""
    sides = pattern.split(" -> ")
    words = sides[side].split(" ")
    for word in rng.sample(["new", "2"], rng.randint(1, 2)):
        words.insert(rng.randint(0, len(words)), word)
    sides[side] = " ".join(words)
    return " -> ".join(sides)


def test_generated_repeats_give_the_values_of_einops():
    rng = random.Random(2)
    for _ in range(80):
        shape, pattern, sizes = sample_pattern(rng)
        pattern, x = add_unit_axes(rng, pattern, 1), arange(shape)
        sizes |= {"new": rng.choice([1, 3])} if "new" in pattern else {}
        expected = einops.repeat(x, pattern, **sizes)
        assert_same(nr.repeat(x, pattern, **sizes), expected)
        assert_same(Repeat(pattern, **sizes).inverse(shape)(expected), x)


def test_generated_reductions_give_the_values_of_einops():
    rng, reduced = random.Random(3), 0
    for _ in range(120):
        shape, pattern, sizes = sample_pattern(rng)
        left, right = pattern.split(" -> ")
        words = right.replace("(", " ( ").replace(")", " ) ").split()
        kept = [word for word in words if word in "()" or rng.random() < 0.6]
        pattern, x = f"{left} -> {' '.join(kept)}", jnp.asarray(arange(shape) % 3)
        reduction = rng.choice(["sum", "mean", "max", "min", "prod", "any", "all", jnp.median])
        expected = einops.reduce(x, pattern, reduction, **sizes)
        assert_close(nr.reduce(x, pattern, reduction, **sizes), expected)
        reduced += expected.size < x.size
    assert reduced > 40


def test_reduction_sees_what_its_closure_holds_now():
    weights, x = [1.0], jnp.asarray(arange((2, 3)))

    def weighted(x, axes):
        return (x * weights[0]).sum(axes)

    layer = Reduce("a b -> b", weighted)
    for weights[0] in (1.0, 2.0):
        for y in (layer(x), layer(np.asarray(x)), nr.reduce(list(x), "a b -> b", weighted)):
            assert_same(y, x.sum(0) * weights[0])
    assert jax.grad(lambda w: nr.reduce(x, "a b ->", lambda x, axes: (w * x).sum(axes)))(1.0) == 15


def test_upsampling_is_for_repeat_and_rearrange_says_so():
    pattern, x = "b h w c -> b (h 2) (w 2) c", arange((1, 2, 3, 2))
    assert_same(nr.repeat(x, pattern), x.repeat(2, 1).repeat(2, 2))
    with pytest.raises(nr.InvalidShapeError, match="Use repeat"):
        nr.rearrange(x, pattern)


def test_list_is_stacked(compilations):
    q, k, v = (jax.device_put(arange((4, 6)) + 100 * n) for n in range(3))
    fused = nr.rearrange([q, k, v], "n i o -> i (n o)")
    assert len(compilations) == 1
    assert_same(fused, np.concatenate([q, k, v], 1))
    assert_same(jax.jit(lambda *w: nr.reduce(w, "n i o -> i o", "max"))(q, k, v), v)
    assert_same(nr.repeat((1, np.float32(2.5)), "n -> (n 2)"), np.float32([1, 1, 2.5, 2.5]))


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda x: nr.rearrange(x, "a b -> a"), nr.InvalidShapeError, "Use reduce"),
        (lambda x: nr.rearrange(x, "a b -> a c"), nr.InvalidShapeError, "Check its spelling"),
        (lambda x: nr.repeat(x, "a b -> a b c"), nr.InvalidShapeError, "needs a size, as in c=2"),
        (lambda x: nr.repeat(x, "a b -> a 2"), nr.InvalidShapeError, "repeat cannot drop"),
        (lambda x: nr.repeat(x, "a b -> a b 0"), nr.InvalidShapeError, "at least 1"),
        (lambda x: nr.repeat(x, "a b -> a b ..."), nr.InvalidShapeError, "on the left too"),
        (lambda x: nr.reduce(x, "a b -> a 2", "sum"), nr.InvalidShapeError, "reduce cannot add"),
        (lambda x: nr.reduce(x, "a b -> a", "avg"), nr.InvalidShapeError, "'mean'"),
        (lambda x: nr.reduce(x[:0], "a b -> b", "max"), nr.SizeMismatchError, "is empty"),
        (lambda x: nr.reduce(x, "a b -> a", lambda x, _: x), nr.SizeMismatchError, "must drop"),
        (lambda x: nr.rearrange([x, x.T], "n a b -> n b a"), nr.SizeMismatchError, "array 1 has"),
        (lambda x: nr.rearrange([], "n -> n"), nr.InvalidShapeError, "1 to 65536 entries"),
        (lambda x: Repeat("a b -> a b n", n=0).inverse(x.shape), nr.NotInvertibleError, "0 times"),
    ],
)
def test_errors_of_repeat_and_reduce(call, kind, message):
    with pytest.raises(kind, match=message):
        call(arange((2, 6)))


def test_damaged_patterns_are_accepted_or_rejected_as_einops_does():
    rng, error_count = random.Random(1), 0
    for _ in range(2000):
        shape, pattern, sizes = sample_pattern(rng)
        index = rng.randrange(len(pattern))
        damage = rng.choice(
            ["", " ", "(", ")", ".", "...", "a", "_", "1", "2", "0", "->", ",", "\t"]
        )
        pattern = pattern[:index] + damage + pattern[index + rng.randint(0, 1) :]
        try:
            expected = einops.rearrange(arange(shape), pattern, **sizes).shape
        except einops.EinopsError, ValueError:
            error_count += 1
            with pytest.raises(nr.ReshapeError):
                Rearrange(pattern, **sizes).output_shape(shape)
        else:
            assert Rearrange(pattern, **sizes).output_shape(shape) == expected
    assert 1000 < error_count < 1900


@pytest.mark.parametrize(
    ("pattern", "sizes", "kind", "message"),
    [
        ("a b", {}, nr.InvalidShapeError, "exactly one '->'"),
        ("a b -> a", {}, nr.InvalidShapeError, "'b' is on one side only"),
        ("a a -> a", {}, nr.InvalidShapeError, "more than once"),
        ("a ((b)) -> a b", {}, nr.InvalidShapeError, "cannot nest"),
        ("a (b 2) -> a b 2", {}, nr.InvalidShapeError, "has no name"),
        ("a (...) -> a ...", {}, nr.InvalidShapeError, "inside parentheses"),
        ("a b -> b a", {"c": 2}, nr.InvalidShapeError, "a size is given for 'c'"),
        ("a (b c) -> a b c", {"c": -1}, nr.InvalidShapeError, "c must be at least 0"),
        ("a (b c) -> a b c", {"c": 0}, nr.AmbiguousShapeError, "any size"),
        ("a (b c) -> a b c", {"c": 4}, nr.IndivisibleError, r"axis 1, \(b c\), is 6"),
        ("a b -> b a", {"b": 5}, nr.SizeMismatchError, "has size 6, not 5"),
        ("a b c -> c b a", {}, nr.AxisError, "describes 3 axes, but the input has 2"),
    ],
)
def test_errors_are_typed(pattern, sizes, kind, message):
    with pytest.raises(kind, match=message):
        nr.rearrange(arange((2, 6)), pattern, **sizes)


def test_traced_size_is_rejected():
    with pytest.raises(nr.TracedShapeError):
        jax.jit(lambda n: nr.rearrange(arange((6,)), "(a b) -> a b", a=n))(2)


def test_order_of_sizes_does_not_matter():
    assert Rearrange("(a b) -> b a", a=2, b=3) == Rearrange("(a b) -> b a", b=3, a=2)
