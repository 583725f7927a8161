"""Generated nonsense for every public entry: a documented error or a result, and nothing else."""

import pickle
import random
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import arange, assert_same

import nnreshape as nr
from nnreshape import layers as nl

X = jnp.asarray(arange((2, 4, 4, 4)))
LAYOUT = nr.StridedLayout.contiguous(X.shape)
(SYMBOL,), (FOREIGN_SYMBOL,) = jax.export.symbolic_shape("n"), jax.export.symbolic_shape("m")
SCALARS = [
    *(None, ..., True, 0, 1, 2, -1, -2, -4, -5, 2**31, 2**62, 2**63, -(2**63), 10**5000),
    *(2.0, float("nan"), 1j, "", "2", b"2", np.True_, np.uint64(2**63), object(), len, SYMBOL),
]
INVALID_VALUES = [
    *SCALARS,
    *(
        (SYMBOL, FOREIGN_SYMBOL),
        (-SYMBOL, -1),
        (2**62, 0),
        (2**61 - 1, 0),
        (2**31, 2**31, 0),
        (2**60, 0),
    ),
    *((), [], {}, {2}, range(3), iter([1]), slice(1), slice(None, None, 0), slice("a")),
    *(slice(10**5000), slice(None, None, 10**30), [1] * 10**6, (-1,) * 10**6, (None,) * 100),
    *((1,) * 40, (2,) * 64, (0, 2**62), (0, 2**62, 2**62), [[1, 2]], jax.P("nowhere")),
    reduce(lambda inner, _: [inner], range(5000), 1),
    *(np.ones(10**6, int), np.ones((2, 2), int), np.ones(2), np.ones(2, bool), np.array(None)),
    *(np.ma.masked_all(2, int), jnp.ones(2), jnp.array(2.0), jnp.array(True), jax.random.key(0)),
    *("(" * 10**6, "(" * 2000 + ")" * 2000 + "->", "a " * 2000 + "->", "1" * 4000 + "->", "\0->"),
]
PIXEL = {"factor": 2, "mode": "CRD", "channels_first": False}
RESHAPE = {"shape": (-1, 4), "order": "C", "dialect": "numpy", "reverse": False, "copy": None}


def make_caller(kind):
    def call(x=X, input_shape=(None, 4, 4, 4), **fields):
        layer = kind(**fields)
        layer.explain(input_shape)
        return layer.inverse(input_shape)(layer(x))

    return call


def explain_only(kind):
    """For layers whose result may be too large to make."""
    return lambda **fields: kind(**fields).explain((None, 4, 4, 4))


ENTRIES = {
    "evaluate_shape": (nr.evaluate_shape, {"input_shape": (2, 4), "shape": -1, "dialect": "mxnet"}),
    "reshape": (nr.reshape, {"x": X, **RESHAPE, "out_sharding": None}),
    "reshape_empty": (nr.reshape, {"x": jnp.zeros((0, 2)), **RESHAPE}),
    "view_empty": (lambda shape: nr.view(X)[:0].reshape(shape)[::-1].materialize(), {"shape": 0}),
    "reshape_numpy": (nr.reshape, {"x": np.zeros((0, 2)), **RESHAPE, "donate": False}),
    "rearrange": (
        lambda x, pattern, a: nr.rearrange(x, pattern, a=a),
        {"x": X, "pattern": "... (a b) -> b a ...", "a": 2},
    ),
    "pad_batch": (nr.pad_batch, {"batch": X, "axis": 0, "buckets": None, "multiple_of": 1}),
    "batch_jit": (
        lambda **options: nr.batch_jit(jnp.sin, **options).lower(X),
        {"in_axes": 0, "buckets": None, "sharding": None, "static_argnames": ()},
    ),
    "fill": (lambda fill: nr.pad_batch(X, 1, fill=fill), {"fill": 0}),
    "pad_sequences": (
        lambda **options: nr.pad_sequences([[1], [2, 3]], **options),
        {"side": "left", "buckets": None, "multiple_of": 1},
    ),
    "Custom": (
        make_caller(lambda function, value: nl.Custom(function, value)),
        {"function": nr.View.reshape, "value": (None, -1)},
    ),
    "layout": (nr.StridedLayout, {"shape": (2, 2), "strides": (2, 1), "offset": 0}),
    "contiguous": (nr.StridedLayout.contiguous, {"shape": (2, 2), "order": "C"}),
    "layout_steps": (
        lambda index, axes, **rest: LAYOUT[index].transpose(axes).reshape(**rest).collapse(),
        {"index": 0, "axes": (0, 1, 2), "shape": -1, "order": "C"},
    ),
    "view": (
        lambda x, index, axes, **rest: (
            nr.view(x)[index].transpose(axes).reshape(**rest).materialize()
        ),
        {"x": X, "index": 0, "axes": None, "shape": -1, "order": "C"},
    ),
    "Reshape": (
        make_caller(nl.Reshape),
        {"x": X, "input_shape": X.shape, **RESHAPE, "out_sharding": None},
    ),
    "Flatten": (make_caller(nl.Flatten), {"input_shape": X.shape, "start_axis": 1, "end_axis": -1}),
    "Unflatten": (make_caller(nl.Unflatten), {"axis": 1, "sizes": (2, -1)}),
    "Squeeze": (make_caller(nl.Squeeze), {"axis": ()}),
    "Unsqueeze": (make_caller(nl.Unsqueeze), {"axis": 0}),
    "Permute": (make_caller(nl.Permute), {"axes": (0, 3, 1, 2)}),
    "PixelShuffle": (make_caller(nl.PixelShuffle), PIXEL),
    "PixelUnshuffle": (make_caller(nl.PixelUnshuffle), PIXEL),
    "Patchify": (make_caller(nl.Patchify), {"patch_size": 2, "input_shape": X.shape}),
    "Unpatchify": (make_caller(nl.Unpatchify), {"patch_size": 2, "image_size": 4}),
    "ChannelShuffle": (make_caller(nl.ChannelShuffle), {"groups": 2, "channels_first": False}),
    "Rearrange": (
        make_caller(lambda pattern, a: nl.Rearrange(pattern, a=a)),
        {"pattern": "... (a b) -> b a ...", "a": 2},
    ),
    "Repeat": (
        explain_only(lambda pattern, a: nl.Repeat(pattern, a=a)),
        {"pattern": "... -> a ...", "a": 2},
    ),
    "Reduce": (
        explain_only(lambda pattern, reduction: nl.Reduce(pattern, reduction)),
        {"pattern": "... c -> c", "reduction": "max"},
    ),
    "Upsample": (explain_only(nl.Upsample), {"factor": 2, "channels_first": False}),
    "Pad": (explain_only(nl.Pad), {"padding": 1, "mode": "constant", "value": 0}),
    "pad_value": (make_caller(lambda value: nl.Pad(1, value=value)), {"value": 0}),
    "PadToMultiple": (explain_only(nl.PadToMultiple), {"multiple": 3, "mode": "edge", "value": 0}),
    "Crop": (make_caller(nl.Crop), {"cropping": 0}),
    "CenterCrop": (make_caller(nl.CenterCrop), {"size": 4}),
    "Roll": (make_caller(nl.Roll), {"shift": 1, "axis": 1}),
    "Flip": (make_caller(nl.Flip), {"axis": 1}),
    "windows": (make_caller(nl.Patchify), {"patch_size": 2, "stride": 1, "dilation": 1}),
    "fold": (
        explain_only(nl.Unpatchify),
        {"patch_size": 2, "image_size": 3, "stride": 1, "dilation": 1, "overlap": "sum"},
    ),
    "view_borders": (
        lambda width, value, shift, axis: (
            nr.view(X).pad(width, constant_values=value).roll(shift, axis).layout
        ),
        {"width": 1, "value": 0, "shift": 1, "axis": None},
    ),
    "view_windows": (
        lambda **options: nr.view(X).windows(**options).materialize(),
        {"size": 2, "axis": 1, "step": 1},
    ),
    "pack": (
        lambda x, pattern: nr.pack(x, pattern),
        {"x": [X, X[:, 0]], "pattern": "b * c"},
    ),
    "unpack": (nr.unpack, {"x": X, "shapes": [(), (-1,)], "pattern": "b * w c"}),
    "Chain": (make_caller(lambda layer: nl.Chain(layer)), {"layer": nl.Flatten()}),
}


@pytest.mark.parametrize("name", ENTRIES)
def test_invalid_input_gives_a_short_documented_error(name):
    function, good = ENTRIES[name]
    rng = random.Random(name)
    mixed = [tuple(rng.choices(SCALARS, k=rng.randint(1, 4))) for _ in range(60)]
    errors = []
    for argument in good:
        for_data = (TypeError,) if argument in ("x", "batch", "function") else ()
        # JAX itself walks a pytree, and takes its time or its stack over a monstrous one.
        for invalid in (
            SCALARS if argument in ("batch", "fill", "in_axes") else INVALID_VALUES + mixed
        ):
            try:
                function(**good | {argument: invalid})
            except (nr.ReshapeError, *for_data) as error:
                errors.append(pickle.loads(pickle.dumps(error)))
    assert errors
    assert max(len(str(error)) for error in errors) < 2000
    function(**good)
    assert_same(nr.reshape(X, -1), arange((128,)))


def test_layers_within_layers_have_a_limit():
    assert len(reduce(nl.Chain, [nl.Flatten()] * 512).layers) == 512
    with pytest.raises(nr.InvalidShapeError, match="at most 512"):
        nl.Chain(*[nl.Flatten()] * 10**6)
    for layer in (nl.ChannelShuffle(2), nl.Chain()):
        with pytest.raises(nr.InvalidShapeError, match="at most 512"):
            reduce(lambda inner, _: inner.inverse(X.shape), range(1000), layer)
