"""Inputs at which an op could silently return a wrong result, or take far too long."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import arange, assert_same, cpu_only, declared_jit
from numpy.lib.stride_tricks import sliding_window_view

import nnreshape as nr
from nnreshape import layers as nl


def apply_custom_vjp(function, w):
    wrapped = jax.custom_vjp(lambda w: w)
    wrapped.defvjp(lambda w: (function(w), None), lambda _, g: (g,))
    return jax.grad(wrapped)(w)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, w: jax.grad(f)(w),
        lambda f, w: jax.vmap(f)(w[None]),
        lambda f, w: jax.jvp(f, (w,), (w,)),
        lambda f, w: jax.checkpoint(f)(w),
        lambda f, w: jax.disable_jit()(jax.jit(f))(w),
        apply_custom_vjp,
    ],
)
def test_donate_has_no_effect_under_a_transformation(transform):
    x = jnp.asarray(arange((2, 3)))
    transform(lambda w: nr.reshape(x, -1, donate=True).sum() * w, jnp.ones(()))
    assert_same(x, arange((2, 3)))


def test_mean_over_uncovered_pixels_names_the_padding():
    with pytest.raises(nr.SizeMismatchError, match=r"Pad\(\(\(0, 4\), .*image_size=\(52, 52, 52\)"):
        nl.Unpatchify((16, 16, 16), 48, stride=12, overlap="mean")
    with pytest.raises(nr.SizeMismatchError, match=r"Pad\(\(\(0, 2\),\)\).*image_size=\(7,\)"):
        nl.Unpatchify((4,), 5, stride=3, overlap="mean")
    with pytest.raises(nr.SizeMismatchError, match="smaller stride"):
        nl.Unpatchify(2, 5, stride=3, overlap="mean")


def test_pickled_mean_over_uncovered_pixels_loads_and_raises_when_called():
    stored = pickle.dumps(nl.Unpatchify((3,), 6, stride=2, overlap="sum"), 0)
    layer = pickle.loads(stored.replace(b"Vsum", b"Vmean"))
    assert layer.overlap == "mean"
    with pytest.raises(nr.SizeMismatchError, match="no mean"):
        layer(arange((2, 3)))


@pytest.mark.parametrize(
    "is_selected",
    [
        bool,
        lambda n: n % 2,
        lambda n: n == 3,
        lambda n: n != 3,
        lambda n: n in {3},
        lambda n: (n,) == (3,),
    ],
)
def test_unknown_size_has_no_truth_value(is_selected):
    layer = nl.Custom(lambda v: v.pad({0: (0, 1)}) if is_selected(v.shape[0]) else v)
    with pytest.raises(nr.AmbiguousShapeError):
        layer.inverse((None, 3))
    assert layer(arange((3, 3))).shape == (3 + bool(is_selected(3)), 3)


def export_function(function, shape, *constraints):
    sizes = jax.export.symbolic_shape(shape, constraints=constraints)
    return jax.export.export(jax.jit(function))(jax.ShapeDtypeStruct(sizes, "float32")).call


def test_inconclusive_checks_on_symbolic_sizes_raise():
    layer = nl.Patchify((2,), stride=1, dilation=4)

    def round_trip(x):
        return layer.inverse(x.shape)(layer(x))

    with pytest.raises(nr.NotInvertibleError):
        export_function(round_trip, "t, 1", "t >= 5")
    assert_same(export_function(round_trip, "t, 1", "t >= 8")(arange((9, 1))), arange((9, 1)))
    with pytest.raises(nr.InvalidShapeError, match="at least 0"):
        export_function(lambda x: nr.view(x).pad((0, 8 - x.shape[0])).materialize(), "t")


def test_overlapping_patches_export_with_lower_bounds():
    layer, x = nl.Patchify(3, stride=1), arange((2, 5, 4, 3))

    def function(x):
        patches = layer(x)
        return patches + 1, nl.Unpatchify(3, x.shape[1:3], stride=1, overlap="mean")(patches)

    patches, images = export_function(function, "b, h, w, 3", "h >= 3", "w >= 3")(x)
    assert_same(patches, layer(x) + 1)
    np.testing.assert_allclose(images, x, 1e-6)


@pytest.mark.parametrize("mode", ["edge", "wrap", "reflect", "symmetric"])
def test_wide_pad_exports_for_any_length(mode):
    pad = export_function(nl.Pad(((4, 7),), mode=mode), "t, 1")
    for x in (arange((size, 1)) for size in (1, 2, 3, 9)):
        assert_same(pad(x), np.pad(x, [(4, 7), (0, 0)], mode))


@pytest.mark.parametrize("array_module", [jnp, np])
@pytest.mark.parametrize(
    ("mode", "expected"),
    [("edge", [4, 4]), ("wrap", [4, 0]), ("reflect", [3, 4]), ("symmetric", [0, 0])],
)
def test_pad_wider_than_32_bits(array_module, mode, expected):
    x = array_module.arange(5, dtype="int32")
    assert nr.view(x).pad((0, 2**32), mode)[-2:].materialize().tolist() == expected


@pytest.mark.parametrize("shift", [1 - 2**63, 2**63 - 1])
def test_roll_by_an_extreme_shift(shift):
    x = np.arange(1000, dtype=np.int32)
    assert_same(nr.view(x).roll(shift)[-3:].materialize(), np.roll(x, shift % 1000)[-3:])


@dataclasses.dataclass(frozen=True)
class ScaledSum:
    scale: float

    def __call__(self, x, axes):
        return self.scale * x.sum(axes)


def test_reductions_that_compare_equal_are_distinguished():
    apply_layer = jax.jit(lambda layer, x: layer(x))
    for x in (np.arange(3), jnp.arange(3)):
        for scale, dtype in [(1, np.int32), (1.0, np.float32)]:
            assert_same(nr.reduce(x, "a ->", ScaledSum(scale)), dtype(3))
            assert_same(apply_layer(nl.Reduce("a ->", ScaledSum(scale)), x), dtype(3))


def test_view_compares_its_elements():
    x = nr.view(jnp.arange(3))
    assert (1 in x, 3 in x, bool(x[0]), bool(x[1])) == (True, False, False, True)
    assert ((x == 1).tolist(), (x != 1).tolist()) == ([0, 1, 0], [1, 0, 1])


def test_pack_records_the_shape_of_a_wrapped_array():
    class Wrapper:
        def __jax_array__(self):
            return jnp.ones((2, 3, 4))

    assert nr.pack([Wrapper()], "b *")[1] == [(3, 4)]


@pytest.mark.parametrize(
    "layer",
    [
        nl.Pad(1),
        nl.Pad(5, mode="reflect"),
        nl.Patchify(2, stride=1),
        nl.Unpatchify((1,), 7, stride=2),
    ],
    ids=repr,
)
def test_weak_type_is_kept(layer):
    assert layer(jnp.full((4, 4, 1), 2.0)).weak_type


def test_fill_value_that_rounds_to_the_minimum_is_accepted():
    x = np.zeros((1, 1), np.float32)
    assert nl.Pad((1,), value=-3.4028235e38)(x)[0, 0] == np.finfo(np.float32).min
    assert nl.Pad((1,), value=65519)(x.astype(np.float16))[0, 0] == 65504
    with pytest.raises(nr.InvalidShapeError, match="cannot hold"):
        nl.Pad((1,), value=65520)(x.astype(np.float16))


@pytest.mark.parametrize("mode", ["edge", "wrap", "reflect", "symmetric"])
def test_wide_pad_under_strict_promotion(mode):
    with jax.numpy_dtype_promotion("strict"):
        assert_same(
            nl.Pad((3,), mode=mode)(arange((3, 1))), np.pad(arange((3, 1)), [(3, 3), (0, 0)], mode)
        )


@cpu_only
@pytest.mark.parametrize(
    "select",
    [lambda v: v[5:37], lambda v: v[::1000], lambda v: v[:, ::100], lambda v: v[40:4:-3, ::-7]],
)
def test_sliced_windows_are_not_materialized(select):
    x = arange((500_000,))
    function = jax.jit(lambda x: select(nr.view(x).windows(400, 0)).materialize())
    assert_same(function(x), select(sliding_window_view(x, 400)))
    assert function.lower(x).compile().memory_analysis().temp_size_in_bytes <= x.nbytes


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_many_parts_take_at_most_one_compilation_each_way(convert, compilations):
    parts = [arange((2, index % 50, 1 + index % 3)) for index in range(500)]
    inputs, rows = jax.device_put(parts) if convert is jnp.asarray else parts, arange((1000, 3))
    row_list = jax.device_put(list(rows)) if convert is jnp.asarray else list(rows)
    packed, shapes = nr.pack(inputs, "b *")
    unpacked, stacked = nr.unpack(packed, shapes, "b *"), nr.rearrange(row_list, "a b -> b a")
    assert len(compilations) <= 1
    assert_same(stacked, rows.T)
    for actual, expected in zip(unpacked, parts, strict=True):
        assert_same(actual, expected)


@pytest.mark.parametrize("length", range(1, 9))
def test_pad_or_crop_has_the_extra_row_at_the_end(length):
    x, layer = 1 + arange((length, 1)), nl.PadOrCrop((4,))
    before = abs(length - 4) // 2
    expected = (
        x[before : before + 4] if length > 4 else np.pad(x, [(before, 4 - length - before), (0, 0)])
    )
    assert_same(layer(x), expected)
    assert_same(export_function(layer, "t, 1")(x), expected)
    assert layer.output_shape((None, 1)) == (4, 1)


def test_pad_or_crop_takes_dynamic_sizes():
    step = declared_jit(lambda x, skip: nl.PadOrCrop(skip.shape[:1])(x), in_axes=("a", "b"))
    for a, b in [(5, 8), (6, 9), (9, 4)]:
        assert_same(step(arange((a, 2)), np.zeros(b)), nl.PadOrCrop((b,))(arange((a, 2))))
