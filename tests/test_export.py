import pickle

import jax
import numpy as np
import pytest
from cases import CASES
from helpers import arange, assert_same
from jax import export

import nnreshape as nr
from nnreshape import layers as nl


def make_struct(text, *constraints):
    return jax.ShapeDtypeStruct(export.symbolic_shape(text, constraints=constraints), np.float32)


def round_trip(function, x):
    exported = export.export(jax.jit(function), platforms=("cpu", "cuda", "tpu"))(x)
    return export.deserialize(exported.serialize()).call


@pytest.mark.parametrize("case", CASES, ids=lambda case: repr(case.layer))
def test_every_layer_exports_with_symbolic_batch_and_sequence_sizes(case):
    call = round_trip(
        jax.vmap(case.layer), make_struct(f"t, b, {', '.join(map(str, case.sample))}")
    )
    for sizes in [(1, 1), (2, 3)]:
        xs = arange((*sizes, *case.sample))
        assert_same(call(xs), np.stack([case.reference(x) for x in xs]))


@pytest.mark.parametrize(
    ("layer", "shape", "shapes"),
    [
        (nl.Reshape((-1, 6)), make_struct("b, t, 6"), [(2, 3, 6), (1, 5, 6)]),
        (nl.Reshape((2, -1, 6)), make_struct("b, 6", "mod(b, 2) == 0"), [(2, 6), (6, 6)]),
        (nl.Reshape((2, -1, 6)), make_struct("6*b", "mod(b, 2) == 0"), [(12,), (36,)]),
        (nl.Reshape((0, -1), dialect="onnx"), make_struct("b, t, 2"), [(2, 3, 2)]),
        (nl.Reshape(-1, order="F"), make_struct("b, t + 1"), [(2, 3), (4, 2)]),
        (nl.Patchify(2), make_struct("b, 2*h, 2*w, 3"), [(1, 2, 4, 3), (2, 6, 4, 3)]),
        (nl.Patchify(2), make_struct("b, h, 4, 3", "mod(h, 2) == 0"), [(1, 2, 4, 3), (2, 6, 4, 3)]),
        (
            nl.Rearrange("b t (h d) -> (b h) t d", h=2),
            make_struct("b, t, 6"),
            [(2, 3, 6), (1, 4, 6)],
        ),
        (
            nl.Patchify(3, stride=2),
            make_struct("b, h, 5, 2", "h >= 3"),
            [(1, 3, 5, 2), (2, 8, 5, 2)],
        ),
        (nl.Patchify((2,), stride=1).inverse((None, 1)), make_struct("n, 2"), [(1, 2), (4, 2)]),
        (
            nl.Chain(nl.PadToMultiple(4), nl.Patchify(4)),
            make_struct("h, w, 1"),
            [(3, 4, 1), (9, 2, 1)],
        ),
        (nl.Pad((3,), mode="reflect"), make_struct("t, 2"), [(1, 2), (5, 2)]),
        (
            nl.Chain(nl.Upsample(2), nl.Crop(1)),
            make_struct("h + 1, w + 1, 2"),
            [(2, 3, 2), (4, 2, 2)],
        ),
        (nl.CenterCrop((3,)), make_struct("t, 2", "t >= 3"), [(3, 2), (8, 2)]),
        (nl.Roll(-3, 0), make_struct("t, 2"), [(2, 2), (5, 2)]),
        (nl.Reduce("b (t 2) -> t", "mean"), make_struct("b, 2*t"), [(1, 2), (2, 6)]),
        (nl.Flatten(0).inverse((None, 3)), make_struct("3*b"), [(6,), (9,)]),
    ],
    ids=repr,
)
def test_symbolic_sizes_are_split_and_merged(layer, shape, shapes):
    call = round_trip(layer, shape)
    for x in map(arange, shapes):
        assert_same(call(x), layer(x))


def test_symbolic_size_may_be_an_entry():
    def split_and_transpose(x):
        halves = nr.reshape(x, (2, -1, 6))
        return nr.rearrange(nr.reshape(halves, (x.shape[0] * 6,)), "(b d) -> d b", b=x.shape[0])

    call = round_trip(split_and_transpose, make_struct("b, 6", "mod(b, 2) == 0"))
    assert_same(call(arange((4, 6))), arange((4, 6)).T)


@pytest.mark.parametrize("index", [np.s_[:, 0], np.s_[-1, 1:], np.s_[::-1, ::2], np.s_[:, :-1]])
def test_view_slices_symbolic_axes(index):
    call = round_trip(
        lambda x: nr.view(x)[index].transpose().materialize(), make_struct("b, t + 1")
    )
    for x in (arange((1, 2)), arange((3, 5))):
        assert_same(call(x), x[index].T)


def test_concrete_sizes_export_too_with_their_gradient():
    x = arange((8, 64, 64, 3))
    exported = export.export(jax.jit(nl.Patchify(8)))(x)
    call = export.deserialize(exported.serialize(vjp_order=1)).call
    assert_same(call(x), nl.Patchify(8)(x))
    assert_same(jax.grad(lambda x: (call(x) ** 2).sum() / 2)(x), x)


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda x: nr.reshape(x, (x.shape[0], 25)), nr.SizeMismatchError),
        (nl.Reshape((None, 25)), nr.SizeMismatchError),
        (nl.Reshape((1, 24)), nr.SizeMismatchError),
        (nl.Squeeze(0), nr.SizeMismatchError),
        (nl.Reshape((-1, 48)), nr.IndivisibleError),
        (nl.Patchify(2), nr.IndivisibleError),
        (nl.Patchify(2, stride=1), nr.SizeMismatchError),
        (lambda x: nr.view(x)[3], nr.AxisError),
        (lambda x: nr.view(x).layout, nr.InvalidShapeError),
    ],
)
def test_what_cannot_be_shown_for_every_size_fails_while_tracing(function, kind):
    with pytest.raises(kind) as caught:
        round_trip(function, make_struct("b, 4, 6"))
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
