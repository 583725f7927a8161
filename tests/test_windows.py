"""Windows that may overlap, and their fold."""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import folded
from helpers import arange, assert_close, assert_same, compute_offsets, declared_jit
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper
from onnx.reference import ReferenceEvaluator

import nnreshape as nr
from nnreshape import layers as nl


def make_reference(size, stride, dilation, channels_first):
    """`Patchify` of a batch, from NumPy's own windows."""

    def extract(x):
        x, rank = x if channels_first else np.moveaxis(x, -1, 1), len(size)
        extent = [(n - 1) * d + 1 for n, d in zip(size, dilation, strict=True)]
        y = sliding_window_view(x, extent, range(2, 2 + rank))
        y = y[:, :, *(slice(None, None, step) for step in (*stride, *dilation))]
        y = np.moveaxis(y, 1, 1 + rank if channels_first else -1)
        return y.reshape(len(x), math.prod(y.shape[1 : 1 + rank]), -1)

    return extract


def check_against_numpy(size, image, channels, batch=2, dtype=np.float32, **options):
    """The windows, their gradient, both folds and the inverse, against NumPy."""
    sample = (channels, *image) if options["channels_first"] else (*image, channels)
    x, extract = arange((batch, *sample)) % 61, make_reference(size, **options)
    layer, patches = nl.Patchify(size, **options), extract(x)
    is_covered = np.unique(extract(arange((1, *sample)))).size == x[0].size
    kinds = ("sum", "mean") if is_covered else ("sum",)
    folds = [nl.Unpatchify(size, image, overlap=kind, **options) for kind in kinds]
    weights = (arange(patches.shape) % 5).astype(dtype)

    @jax.jit
    def compute_all(x, weights):
        y, pull_back = jax.vjp(layer, x)
        return y, *pull_back(weights), *(fold(weights) for fold in folds)

    y, gradient, total, *means = compute_all(x.astype(dtype), weights)
    wide = weights.astype(np.float32)
    assert_same(y, patches.astype(dtype))
    assert_same(gradient, folded(extract, sample)(wide).astype(dtype))
    assert_same(total, gradient)
    if is_covered:
        expected_mean = jnp.asarray(folded(extract, sample, True)(wide), dtype)
        assert_close(*means, expected_mean, 2 * float(jnp.finfo(dtype).eps))
        assert_same(layer.inverse((None, *sample))(patches), x)
        return True
    with pytest.raises(nr.SizeMismatchError, match="no patch"):
        nl.Unpatchify(size, image, overlap="mean", **options)
    with pytest.raises(nr.NotInvertibleError, match="Patchify"):
        layer.inverse((None, *sample))
    return False


def test_generated_windows_agree_with_numpy():
    rng, inverted = random.Random(0), 0
    for _ in range(50):
        rank = rng.choice([1, 1, 2, 2, 3])
        size, stride, dilation, count = (
            rng.choices(options, k=rank)
            for options in ([1, 2, 3, 4], [1, 1, 2, 3], [1, 1, 1, 2, 3], [1, 2, 3, 4])
        )
        axes = zip(size, stride, dilation, count, strict=True)
        image = [(n - 1) * s + (k - 1) * d + 1 + (rng.random() < 0.1) for k, s, d, n in axes]
        options = {"stride": stride, "dilation": dilation, "channels_first": rng.random() < 0.5}
        inverted += check_against_numpy(size, image, rng.choice([1, 2, 3]), **options)
    assert 10 < inverted < 40


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("size", "stride", "dilation", "image", "channels", "channels_first"),
    [
        ((400,), (160,), (1,), (8080,), 1, False),
        ((5,), (1,), (3,), (700,), 8, False),
        ((3, 3), (1, 1), (1, 1), (40, 37), 16, False),
        ((3, 3), (2, 2), (1, 1), (131, 130), 1, False),
        ((7, 7), (4, 4), (1, 1), (63, 67), 3, False),
        ((7, 5), (4, 2), (1, 2), (63, 67), 3, True),
        ((2, 2), (3, 3), (1, 1), (64, 64), 12, False),
        ((3, 4, 3), (2, 2, 1), (1, 1, 1), (11, 18, 17), 2, False),
    ],
)
def test_windows_large_enough_for_the_cpu_kernels(
    size, stride, dilation, image, channels, channels_first, dtype
):
    options = {"stride": stride, "dilation": dilation, "channels_first": channels_first}
    check_against_numpy(size, image, channels, dtype=dtype, **options)


def test_ten_samples_make_four_frames():
    frames = nl.Patchify((4,), stride=2)(np.arange(10)[:, None])
    assert frames.tolist() == [list(range(start, start + 4)) for start in (0, 2, 4, 6)]


def test_nine_patches_fold_back():
    x = arange((4, 4, 1))
    patches = nl.Patchify(2, stride=1)(x)
    assert patches.shape == (9, 4)
    assert_same(nl.Unpatchify(2, 4, stride=1, overlap="mean")(patches), x)
    counts = np.outer([1, 2, 2, 1], [1, 2, 2, 1]).astype(np.float32)[..., None]
    assert_same(nl.Unpatchify(2, 4, stride=1, overlap="sum")(patches), x * counts)


@pytest.mark.parametrize("side", [9, 64])
def test_unpatchify_mean_is_exact_for_constant_input(side):
    x = arange((side, side, 1))
    patches = nl.Patchify(7, stride=1)(x)
    assert_same(nl.Unpatchify(7, side, stride=1, overlap="mean")(patches), x)


@pytest.mark.parametrize("side", [5, 128])
def test_values_are_moved_and_never_multiplied(side):
    layer, x = nl.Patchify(3, stride=1), np.zeros((side, side, 1), np.float32)
    x[2, 2] = np.inf
    assert (np.isinf(layer(x)).sum(), np.isnan(layer(x)).sum()) == (9, 0)
    assert_same(nl.Unpatchify(3, side, stride=1, overlap="sum")(layer(x)), x)
    large = arange(x.shape, np.int32) + 2**30
    assert_same(layer(large), make_reference((3, 3), (1, 1), (1, 1), False)(large[None])[0])
    bits = np.frombuffer(np.random.default_rng(0).bytes(x.size * 2), jnp.bfloat16).reshape(x.shape)
    assert np.asarray(layer.inverse(x.shape)(layer(bits))).tobytes() == bits.tobytes()


def test_sum_of_narrow_numbers_does_not_wrap_or_saturate():
    fold = nl.Unpatchify((512,), 1023, stride=1, overlap="sum")
    assert fold(np.full((512, 512), 255, np.uint8)).max() == 255 * 512
    assert fold(jnp.ones((512, 512), jnp.bfloat16)).max() == 512


def test_fold_agrees_with_onnx():
    operator = helper.make_node(
        "Col2Im", ["x", "image", "block"], ["y"], strides=[2, 1], dilations=[1, 2]
    )
    x = arange((2, 12, 12))
    inputs = {"x": x.mT, "image": np.array([7, 6]), "block": np.array([3, 2])}
    options = {"stride": (2, 1), "dilation": (1, 2), "channels_first": True, "overlap": "sum"}
    (expected,) = ReferenceEvaluator(operator).run(None, inputs)
    assert_same(nl.Unpatchify((3, 2), (7, 6), **options)(x), expected)


def test_windows_that_leave_out_only_padding_are_inverted():
    stem, x = nl.Chain(nl.Pad(2), nl.Patchify(7, stride=4)), arange((2, 16, 16, 3))
    assert_same(stem.inverse((None, 16, 16, 3))(stem(x)), x)


def test_inverse_finds_an_unknown_length_at_stride_one():
    layer = nl.Patchify((3,), stride=1)
    for x in (arange((2, 5, 2)), arange((1, 3, 2))):
        assert_same(layer.inverse((None, None, 2))(layer(x)), x)
    assert nl.Patchify(3, stride=2).output_shape((None, None, 9, 2)) == (None, None, 18)


def test_time_may_be_the_axis_that_varies():
    layer = nl.Patchify((4,), stride=2)
    step = declared_jit(jax.value_and_grad(lambda x: (layer(x) ** 2).sum()), in_axes=1)
    for x in (arange((2, 4, 1)), arange((2, 11, 1)), arange((2, 18, 1))):
        assert_close(step(x), jax.value_and_grad(lambda x: (layer(x) ** 2).sum())(x))


@pytest.mark.parametrize(
    ("size", "axis", "step"), [(3, 1, 1), (2, -1, 2), ((2, 3), (2, 0), 1), ((2, 2), (1, 1), 1)]
)
def test_view_has_the_windows_and_strides_of_numpy(size, axis, step):
    x = arange((4, 5, 6))
    expected = sliding_window_view(x, size, axis)[:, :, ::step]
    windows = nr.view(x).windows(size, axis, step)
    assert_same(windows.materialize(), expected)
    assert (compute_offsets(windows.layout) == expected).all()


def test_program_grows_with_neither_the_window_nor_the_image():
    def count_lines(size, side):
        layer = nl.Chain(
            nl.Patchify(size, stride=2), nl.Unpatchify(size, side, stride=2, overlap="mean")
        )
        gradient = jax.jit(jax.grad(lambda x: (layer(x) ** 2).sum()))
        return len(gradient.lower(jax.ShapeDtypeStruct((2, side, side, 3), "float32")).as_text())

    assert count_lines(31, 1001) < 1.5 * count_lines(5, 101)


@pytest.mark.parametrize(
    ("layer", "kind", "message"),
    [
        (
            lambda: nl.Patchify(3, stride=1, dilation=2),
            nr.SizeMismatchError,
            "height is 4.*spans 5",
        ),
        (lambda: nl.Patchify(3), nr.IndivisibleError, "not a multiple of 3"),
        (lambda: nl.Patchify(2, dilation=2), nr.InvalidShapeError, "Give a stride"),
        (lambda: nl.Patchify(2, stride=(1, 1, 1)), nr.InvalidShapeError, "one size for each"),
        (lambda: nl.Patchify(2, stride=0), nr.InvalidShapeError, "at least 1"),
        (lambda: nl.Unpatchify(2, 4, stride=1), nr.InvalidShapeError, "overlap='mean'"),
        (lambda: nl.Unpatchify(2, 4, stride=1, overlap="sum"), nr.SizeMismatchError, "patch count"),
    ],
)
def test_errors_are_typed(layer, kind, message):
    with pytest.raises(kind, match=message):
        layer()(arange((4, 6, 4)))
