"""Layers under `batch_jit`, with every axis dynamic and with dimensions as their arguments."""

import math

import jax
import numpy as np
import pytest
from cases import CASES
from helpers import IS_SWEEP, apply_with_vjp, arange, assert_close, assert_same, count_compilations

import nnreshape as nr
from nnreshape import batch_jit
from nnreshape import layers as nl

pytestmark = pytest.mark.usefixtures("poison")


@pytest.mark.filterwarnings("ignore:.* has compiled:nnreshape.RecompileWarning")
@pytest.mark.parametrize("case", CASES, ids=lambda case: repr(case.layer))
def test_every_layer_and_its_gradient_with_every_axis_dynamic(case):
    x = arange((3, *case.sample))
    step = batch_jit(lambda x: apply_with_vjp(case.layer, x), in_axes=" ".join("abcde"[: x.ndim]))
    y, (gradient,) = step(x)
    assert_same(y, case.reference(x))
    assert_close(np.asarray(gradient), case.compute_gradient(x, np.asarray(y)).astype(x.dtype))
    assert "a from" in step.explain_compilations()


def split_rows(x, count):
    return x.reshape((None, count, -1))[:, ::-1]


# Each makes a layer for an input of shape (b, h, w, 4), where h and w are even.
INVERTIBLE = {
    "Reshape": lambda b, h, w: nl.Reshape((b, h * w, -1)),
    "Reshape, Fortran order": lambda b, h, w: nl.Reshape((None, w, h, 4), order="F"),
    "Flatten": lambda b, h, w: nl.Flatten(1, 2),
    "Unflatten": lambda b, h, w: nl.Unflatten(1, (h // 2, 2)),
    "Unsqueeze and Squeeze": lambda b, h, w: nl.Chain(nl.Unsqueeze((1, 3)), nl.Squeeze(1)),
    "Permute": lambda b, h, w: nl.Permute((2, 0, 3, 1)),
    "PixelShuffle": lambda b, h, w: nl.PixelShuffle(2, mode="CRD"),
    "PixelUnshuffle": lambda b, h, w: nl.PixelUnshuffle(2, mode="DCR"),
    "ChannelShuffle": lambda b, h, w: nl.ChannelShuffle(h // 2, channels_first=True),
    "Patchify": lambda b, h, w: nl.Patchify(2),
    "Patchify, a grid": lambda b, h, w: nl.Patchify((h // 2, w // 2)),
    "Patchify, overlapping": lambda b, h, w: nl.Patchify(4, stride=2),
    "Unpatchify": lambda b, h, w: nl.Chain(nl.Patchify(2), nl.Unpatchify(2, (w, h))),
    "Rearrange": lambda b, h, w: nl.Rearrange("b (p q) w c -> (b q) w (p c)", p=h // 2),
    "Repeat": lambda b, h, w: nl.Repeat("b h w c -> b (r h) w c", r=b),
    "Upsample": lambda b, h, w: nl.Upsample(2),
    "Upsample, a dynamic factor": lambda b, h, w: nl.Upsample((b, 1)),
    "Pad": lambda b, h, w: nl.Pad(((b, 1), (0, h // 2)), value=-1),
    **{
        f"Pad, {mode}": lambda b, h, w, mode=mode: nl.Pad(((2, h // 2), (1, 3)), mode=mode)
        for mode in ("edge", "reflect", "wrap")
    },
    "PadToMultiple": lambda b, h, w: nl.PadToMultiple(8, mode="edge"),
    "Roll": lambda b, h, w: nl.Roll((h // 2, -3), (1, 2)),
    "Flip": lambda b, h, w: nl.Flip((0, 2)),
    "Custom": lambda b, h, w: nl.Custom(split_rows, w),
}
LOSSY = {
    "Crop": lambda b, h, w: nl.Crop(((h // 4, 1), (0, w // 2))),
    "CenterCrop": lambda b, h, w: nl.CenterCrop((h // 2, w - 3)),
    "PadOrCrop": lambda b, h, w: nl.PadOrCrop((w, h)),
    "Reduce": lambda b, h, w: nl.Reduce("b (p q) w c -> b q c", "mean", p=h // 2),
    "Reduce, max": lambda b, h, w: nl.Reduce("b (h 2) (w 2) c -> b h w c", "max"),
    **{
        f"Unpatchify, {overlap}": lambda b, h, w, overlap=overlap: nl.Chain(
            nl.Patchify(4, stride=2), nl.Unpatchify(4, (h, w), stride=2, overlap=overlap)
        )
        for overlap in ("sum", "mean")
    },
}
FUNCTIONS = {
    "reshape": lambda x: nr.reshape(x, (x.shape[2], -1)),
    "rearrange": lambda x: nr.rearrange(x, "b h w c -> (w b) h c", **nr.parse_shape(x, "b h _ _")),
    "pack": lambda x: nr.unpack(*nr.pack([x, x[:, 0]], "b * c"), "b * c"),
    "einsum": lambda x: nr.einsum(x, x, "b h w c, b k w c -> b h k"),
    "view": lambda x: nr.view(x)[:, 1 : x.shape[1] - 1 : 2].windows(3, 2).materialize(),
}


def make_function(name):
    def apply_layer(x):
        layer = (INVERTIBLE | LOSSY)[name](*x.shape[:3])
        y = layer(x)
        return (y, layer.inverse(x.shape)(2 * y)) if name in INVERTIBLE else y

    return FUNCTIONS.get(name, apply_layer)


@pytest.mark.parametrize("name", INVERTIBLE | LOSSY | FUNCTIONS)
def test_dimensions_as_arguments_share_compilations(name):
    def compute(x):
        return apply_with_vjp(make_function(name), x)

    step, rng = batch_jit(compute), np.random.default_rng(0)
    for index in range(40):
        shape = rng.integers(2, 6), *2 * rng.integers(3, 9, 2), 4
        results = step(x := arange(shape) / np.float32(math.prod(shape)))
        if IS_SWEEP or index == 39:
            assert_close(results, jax.jit(compute)(x), 1e-4)
    assert count_compilations(step) <= 4, step.explain_compilations()
