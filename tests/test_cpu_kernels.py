"""CPU kernels and their selection. On other platforms the layers run the portable form."""

import math
from functools import partial
from itertools import islice

import einops
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from copy_cases import generate_cases
from helpers import arange, assert_same, cpu_only
from jax.experimental import checkify

from nnreshape import portable
from nnreshape.backend.cpu_kernels import transpose_by_loops, transpose_by_tiles
from nnreshape.backend.primitive import SumOfCopies, select_kernel
from nnreshape.layers import Patchify, Rearrange, Reduce, Unpatchify, Upsample
from nnreshape.ops.broadcast import Broadcast
from nnreshape.ops.transpose import Transpose

PATCHES = "b (h p) (w q) c -> b (h w) (p q c)"
DTYPES = [jnp.float32, jnp.bfloat16, jnp.float16, jnp.uint8, jnp.complex64, bool]
DTYPES += [jnp.float8_e4m3fn, jnp.float8_e5m2]
LOOPS, FUSIBLE_LOOPS, TILES = "loops", "fusible loops", "tiles"
SWAP = partial(transpose_by_loops, shape=(5, 7, 3, 12), axes=(0, 2, 1, 3))
KERNELS = {
    "loops": partial(SWAP, target=(15, 84)),
    "merged loops": partial(SWAP, loop_shape=(5, 3, 84), target=(5, 252)),
    # This one aborted LLVM in bfloat16.
    "short write": partial(transpose_by_loops, shape=(6, 25000), axes=(1, 0), target=(150000,)),
    "fusible": partial(transpose_by_loops, shape=(2, 2000, 3), axes=(0, 2, 1)),
    "tiles": partial(transpose_by_tiles, shape=(5, 49, 301), axes=(0, 2, 1), target=(5, 1, 14749)),
}


def select_for_pattern(pattern, shape, dtype, **sizes):
    plan = Rearrange(pattern, **sizes)._call_spec.build_plan(shape)
    return plan.ops[0].select_cpu_kernel(jnp.dtype(dtype), plan.output_shape)


def get_kernel_name(kernel):
    if kernel.func is transpose_by_tiles:
        return TILES
    return LOOPS if "target" in kernel.keywords else FUSIBLE_LOOPS


@pytest.mark.parametrize(
    ("pattern", "shape", "dtype", "sizes", "expected"),
    [
        (PATCHES, (16, 224, 224, 3), "float32", {"p": 16, "q": 16}, LOOPS),
        (PATCHES, (1, 224, 224, 3), "bfloat16", {"p": 16, "q": 16}, None),
        (PATCHES, (16, 224, 224, 3), "float32", {"p": 2, "q": 2}, FUSIBLE_LOOPS),
        (PATCHES, (1, 224, 224, 3), "float32", {"p": 2, "q": 2}, FUSIBLE_LOOPS),
        (PATCHES, (1, 224, 224, 3), "bfloat16", {"p": 2, "q": 2}, None),
        ("b t (n d) -> b n t d", (1, 197, 768), "float32", {"n": 12}, None),
        ("b t (n d) -> b n t d", (1, 197, 768), "uint8", {"n": 12}, FUSIBLE_LOOPS),
        ("b t (n d) -> b n t d", (16, 197, 768), "float32", {"n": 12}, FUSIBLE_LOOPS),
        ("b t (n d) -> b n t d", (16, 197, 192), "float32", {"n": 12}, None),
        ("b t (n d) -> b n t d", (64, 197, 384), "uint8", {"n": 12}, LOOPS),
        ("b n t d -> b t (n d)", (16, 12, 197, 64), "float32", {}, LOOPS),
        ("b h w (c p q) -> b (h p) (w q) c", (4, 46, 95, 64), "bfloat16", {"p": 4, "q": 4}, None),
        (PATCHES, (16, 224, 224, 1), "bfloat16", {"p": 4, "q": 4}, None),
        ("b n t d -> b t (n d)", (77, 12, 273, 8), "bfloat16", {}, None),
        ("b t (g c) -> b t (c g)", (8, 256, 12), "float32", {"g": 3}, FUSIBLE_LOOPS),
        ("b t d -> b d t", (16, 197, 768), "float32", {}, None),
        ("b h w c -> b (c h w)", (16, 28, 28, 96), "float32", {}, TILES),
        ("b h w c -> b (c h w)", (128, 7, 7, 96), "float32", {}, TILES),
        ("b (c p q) h w -> b c (h p) (w q)", (71, 9, 64, 28), "float32", {"p": 3, "q": 3}, LOOPS),
    ],
)
def test_transpose_kernel_selection(pattern, shape, dtype, sizes, expected):
    kernel = select_for_pattern(pattern, shape, dtype, **sizes)
    assert (kernel and get_kernel_name(kernel)) == expected


@pytest.mark.parametrize(("size", "innermost"), [(16, (16, 24, 2)), (8, (2, 8, 24)), (4, (2, 48))])
def test_row_is_split_or_merged_to_fill_vectors(size, innermost):
    kernel = select_for_pattern(
        "b (t s) (h p) (w q) c -> b (t h w) (s p q c)",
        (4, 4, 224, 224, 3),
        "float32",
        s=2,
        p=size,
        q=size,
    )
    assert kernel.keywords["loop_shape"][-len(innermost) :] == innermost


def test_small_and_packed_arrays_and_long_sums_get_no_kernel():
    op, byte = Transpose((64, 16, 16, 48), (0, 2, 1, 3)), jnp.dtype("uint8")
    assert select_kernel(op, byte, (64, 16, 768))
    assert not select_kernel(op, jnp.dtype("int4"), (64, 16, 768))
    assert not select_kernel(Transpose((4, 16, 16, 48), (0, 2, 1, 3)), byte, (4, 16, 768))
    for count, expected in [(2, True), (100, False)]:
        total = SumOfCopies(Broadcast((2**16, 1), (2**16, count)))
        assert bool(select_kernel(total, byte, (2**16,))) == expected


@pytest.mark.parametrize("dtype", [np.dtype(dtype) for dtype in DTYPES], ids=str)
@pytest.mark.parametrize("name", KERNELS)
def test_every_bit_survives(name, dtype):
    """Random bits hold signalling NaNs, subnormals and both zeros, which arithmetic would alter."""
    kernel = KERNELS[name]
    raw = np.random.default_rng(0).bytes(math.prod(kernel.keywords["shape"]) * dtype.itemsize)
    x = np.frombuffer(raw, np.uint8) > 127 if dtype.kind == "b" else np.frombuffer(raw, dtype)
    result = jax.jit(kernel)(x)
    assert result.dtype == dtype
    expected = x.reshape(kernel.keywords["shape"]).transpose(kernel.keywords["axes"])
    assert np.asarray(result).tobytes() == expected.tobytes()
    if jax.default_backend() == "cpu":
        assert jax.jit(kernel).lower(x).compile().memory_analysis().temp_size_in_bytes <= 64


@pytest.mark.parametrize("case", list(islice(generate_cases(0, (1.1e6, 2e6)), 24)), ids=str)
def test_generated_copies_give_the_values_of_einops(case):
    x = (arange(case.shape) % 251).astype(jnp.dtype(case.dtype))
    expected = einops.rearrange(x, case.pattern, **case.sizes)
    assert_same(Rearrange(case.pattern, **case.sizes)(x), expected)


@pytest.mark.parametrize(
    ("pattern", "shape", "sizes"),
    [(PATCHES, (3, 98, 84, 3), {"p": 14, "q": 14}), ("b h w c -> b (c h w)", (5, 9, 9, 301), {})],
)
def test_transforms(pattern, shape, sizes):
    layer, x = Rearrange(pattern, **sizes), arange(shape)
    y = einops.rearrange(x, pattern, **sizes)

    def looped(x):
        _, ys = jax.lax.scan(lambda _, row: (None, jax.checkpoint(layer)(row)), None, x[None])
        return jax.lax.cond(x.sum() > 0, lambda: ys[0], lambda: layer(-x))

    gradient = jax.grad(lambda x: (looped(x) ** 2).sum() / 2)
    assert_same(jax.jit(gradient)(x), x)
    assert_same(jax.jit(lambda x: jax.jvp(gradient, (x,), (x,))[1])(x), x)
    assert_same(jax.vmap(layer, in_axes=1)(np.stack([x, -x], 1)), np.stack([y, -y]))
    assert_same(jax.vmap(lambda a: a + layer(x))(np.float32([0, 1])), np.stack([y, y + 1]))
    assert_same(checkify.checkify(layer, checkify.all_checks)(x)[1], y)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_short_sums_large_enough_for_a_kernel(dtype):
    x = (arange((8, 40, 60, 9)) % 7).astype(jnp.dtype(dtype))
    expected = x.astype(np.float32).reshape(8, 20, 2, 20, 3, 9).sum((2, 4)).astype(x.dtype)
    assert_same(Reduce("b (h 2) (w 3) c -> b h w c", "sum")(x), expected)
    assert_same(*jax.vjp(jax.vmap(Upsample((2, 3))), expected)[1](x), expected)


@cpu_only
@pytest.mark.parametrize(
    ("layer", "shape", "after"),
    [
        (Unpatchify(16, (128, 192), channels_first=True), (8, 96, 256), lambda y: y),
        (Rearrange("b n t d -> b t (n d)"), (4, 12, 50, 64), lambda y: y * 2),
        (Patchify(3, stride=2), (4, 33, 33, 8), lambda y: y * 2),
    ],
)
def test_kernel_and_what_follows_it_need_no_second_buffer(layer, shape, after):
    x, step = arange(shape), jax.jit(lambda x: after(layer(x)))
    with portable():
        expected = step(x)
    assert_same(step(x), expected)
    assert step.lower(x).compile().memory_analysis().temp_size_in_bytes < expected.nbytes / 4


@cpu_only
def test_only_the_cpu_gets_layout_constraints():
    traced = jax.jit(Patchify(16)).trace(jax.ShapeDtypeStruct((8, 224, 224, 3), "float32"))
    for platform in ("cpu", "cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert ("LayoutConstraint" in text) == (platform == "cpu")
