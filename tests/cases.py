"""One list of layers for every transform test, each with an independent reference."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from onnx import helper
from onnx.reference import ReferenceEvaluator

from nnreshape import layers as nl


class Case(NamedTuple):
    layer: nl.Layer
    sample: tuple[int, ...]  # the input's shape after the batch axis
    reference: Callable[[np.ndarray], np.ndarray]
    loses_data: bool = False

    def compute_gradient(self, x, weights):
        """The gradient of `(layer(x) * weights).sum()`, from what the reference does to each unit.

        Every case is linear, but for a constant, and treats the rows of a batch alike.
        """
        size = x[0].size
        units = np.eye(size + 1, size, dtype=x.dtype).reshape(-1, *self.sample)
        *columns, constant = self.reference(units).reshape(size + 1, -1)
        return (weights.reshape(len(x), -1) @ (columns - constant).T).reshape(x.shape)


def onnx(operator, **attributes):
    evaluator = ReferenceEvaluator(helper.make_node(operator, ["x"], ["y"], **attributes))
    return lambda x: evaluator.run(None, {"x": x})[0]


def channels_last(function):
    return lambda x: np.moveaxis(function(np.moveaxis(x, -1, 1)), 1, -1)


def gather(shape, source):
    """The array of this shape after the batch axis whose element `i` is `x[:, *source(*i)]`."""
    return lambda x: x[:, *source(*np.indices(shape))]


def reshaped(*shape, order="C"):
    return lambda x: x.reshape((len(x), *shape), order=order)


def windows(size, step, dilation=(1, 1)):
    """Patches of `(batch, H, W, C)`, one window at a time."""

    def reference(x):
        extent = [(n - 1) * d + 1 for n, d in zip(size, dilation, strict=True)]
        patches = [
            x[:, i : i + extent[0] : dilation[0], j : j + extent[1] : dilation[1]]
            for i in range(0, x.shape[1] - extent[0] + 1, step[0])
            for j in range(0, x.shape[2] - extent[1] + 1, step[1])
        ]
        return np.stack(patches, 1).reshape(len(x), len(patches), -1)

    return reference


def folded(extract, image, mean=False):
    """Adds each element to the index that `extract` reads it from."""
    indices = extract(np.arange(np.prod(image)).reshape(1, *image)).ravel()

    def reference(x):
        sums = [np.bincount(indices, row.ravel(), np.prod(image)) for row in x]
        counts = np.maximum(np.bincount(indices, minlength=np.prod(image)), 1) if mean else 1
        return (np.array(sums) / counts).reshape(-1, *image).astype(x.dtype)

    return reference


def padded(*widths, **options):
    return lambda x: np.pad(x, [(0, 0), *widths], **options)


def split_heads(x, heads):
    return x.reshape((None, None, heads, -1)).transpose((0, 2, 1, 3))


def mirror(x):
    return x[:, ::-1].transpose((0, 2, 1))


CASES = [
    Case(
        nl.PadOrCrop((2, 6)), (5, 3, 2), lambda x: padded((0, 0), (1, 2), (0, 0))(x[:, 1:3]), True
    ),
    Case(nl.Custom(split_heads, 2), (5, 6), gather((2, 5, 3), lambda h, t, d: (t, h * 3 + d))),
    Case(nl.Custom(mirror), (2, 3), gather((3, 2), lambda w, h: (1 - h, w))),
    Case(
        nl.Patchify((2, 3), channels_first=True),
        (5, 4, 9),
        gather((6, 30), lambda n, k: (k // 6, n // 3 * 2 + k // 3 % 2, n % 3 * 3 + k % 3)),
    ),
    Case(
        nl.Unpatchify((2, 3), (4, 9), channels_first=True),
        (6, 30),
        gather((5, 4, 9), lambda c, h, w: (h // 2 * 3 + w // 3, c * 6 + h % 2 * 3 + w % 3)),
    ),
    Case(nl.Reshape((-1, 3, 8)), (4, 6), reshaped(3, 8)),
    Case(nl.Reshape((None, 3, -1), order="F"), (4, 6), reshaped(3, 8, order="F")),
    Case(nl.Reshape((0, -3, -4, 2, -1), dialect="mxnet"), (2, 3, 6), reshaped(6, 2, 3)),
    Case(nl.Flatten(), (2, 3, 4), reshaped(24)),
    Case(nl.Flatten(-3, -2), (2, 3, 4), reshaped(6, 4)),
    Case(nl.Unflatten(-2, (2, -1)), (6, 5), reshaped(2, 3, 5)),
    Case(nl.Squeeze((1, -1)), (1, 3, 1), lambda x: x[:, 0, :, 0]),
    Case(nl.Unsqueeze((1, -1)), (2, 3), lambda x: x[:, None, :, :, None]),
    Case(nl.Permute((0, -1, 1, 2)), (2, 3, 4), gather((4, 2, 3), lambda c, h, w: (h, w, c))),
    *(
        Case(nl.PixelShuffle(2, mode=mode, channels_first=first), sample, reference)
        for mode in ("CRD", "DCR")
        for shuffle in [onnx("DepthToSpace", blocksize=2, mode=mode)]
        for first, sample, reference in [
            (True, (12, 2, 5), shuffle),
            (False, (2, 5, 12), channels_last(shuffle)),
        ]
    ),
    Case(
        nl.PixelShuffle((3,), mode="CRD"),
        (4, 6),
        gather((12, 2), lambda t, c: (t // 3, c * 3 + t % 3)),
    ),
    Case(
        nl.PixelUnshuffle(2, mode="DCR"),
        (4, 10, 3),
        channels_last(onnx("SpaceToDepth", blocksize=2)),
    ),
    Case(
        nl.PixelUnshuffle((2, 3), mode="CRD", channels_first=True),
        (5, 4, 9),
        gather((30, 2, 3), lambda c, h, w: (c // 6, h * 2 + c // 3 % 2, w * 3 + c % 3)),
    ),
    Case(
        nl.Patchify((2, 3)),
        (4, 9, 5),
        gather((6, 30), lambda n, k: (n // 3 * 2 + k // 15, n % 3 * 3 + k // 5 % 3, k % 5)),
    ),
    Case(
        nl.Patchify((2, 1, 3)),
        (4, 5, 6, 2),
        gather(
            (20, 12),
            lambda n, k: (n // 10 * 2 + k // 6, n // 2 % 5, n % 2 * 3 + k // 2 % 3, k % 2),
        ),
    ),
    Case(
        nl.Unpatchify((2, 3), (4, 9)),
        (6, 30),
        gather((4, 9, 5), lambda h, w, c: (h // 2 * 3 + w // 3, h % 2 * 15 + w % 3 * 5 + c)),
    ),
    Case(nl.ChannelShuffle(2), (5, 6), lambda x: x[..., [0, 3, 1, 4, 2, 5]]),
    Case(nl.ChannelShuffle(3, channels_first=True), (6, 2, 5), lambda x: x[:, [0, 2, 4, 1, 3, 5]]),
    Case(
        nl.Rearrange("b t (h d) -> b h t d", h=2),
        (5, 6),
        gather((2, 5, 3), lambda h, t, d: (t, h * 3 + d)),
    ),
    Case(
        nl.Chain(nl.Permute((0, 3, 1, 2)), nl.Flatten()),
        (2, 3, 4),
        gather((24,), lambda k: (k // 3 % 2, k % 3, k // 6)),
    ),
    Case(  # two copies whose factors do not line up
        nl.Chain(nl.ChannelShuffle(2), nl.ChannelShuffle(2)),
        (6,),
        lambda x: x[:, [0, 4, 3, 2, 1, 5]],
    ),
    Case(nl.ChannelShuffle(2).inverse((None, 6)), (6,), lambda x: x[:, [0, 2, 4, 1, 3, 5]]),
    Case(
        nl.Repeat("b h d -> b d (2 h r)", r=3),
        (2, 4),
        gather((4, 12), lambda d, k: (k // 3 % 2, d)),
    ),
    Case(
        nl.Reduce("b (h 2) c -> b c h", "sum"), (6, 2), lambda x: (x[:, ::2] + x[:, 1::2]).mT, True
    ),
    Case(nl.Upsample((2, 3)), (2, 3, 2), lambda x: x.repeat(2, 1).repeat(3, 2)),
    Case(nl.Upsample((2,), channels_first=True), (2, 3), lambda x: x.repeat(2, 2)),
    Case(
        nl.Pad((1, (0, 2)), value=-1), (2, 3, 2), padded((1, 1), (0, 2), (0, 0), constant_values=-1)
    ),
    Case(nl.Pad(2, mode="reflect"), (3, 4, 2), padded((2, 2), (2, 2), (0, 0), mode="reflect")),
    Case(
        nl.Pad(((5, 1),), mode="wrap", channels_first=True),
        (2, 3),
        padded((0, 0), (5, 1), mode="wrap"),
    ),
    Case(nl.PadToMultiple(4, mode="edge"), (3, 6, 2), padded((0, 1), (0, 2), (0, 0), mode="edge")),
    Case(nl.Crop((1, (0, 2))), (4, 5, 2), lambda x: x[:, 1:3, :3], True),
    Case(nl.CenterCrop(2, channels_first=True), (2, 5, 4), lambda x: x[..., 1:3, 1:3], True),
    Case(nl.Roll((1, -2), (1, -1)), (3, 2, 5), lambda x: np.roll(x, (1, -2), (1, -1))),
    Case(nl.Flip((1, -1)), (3, 2, 4), lambda x: x[:, ::-1, :, ::-1]),
    Case(nl.Patchify((2, 3), stride=(1, 2)), (4, 7, 2), windows((2, 3), (1, 2))),
    Case(
        nl.Patchify(2, stride=(3, 2), dilation=(1, 2)),
        (6, 8, 2),
        windows((2, 2), (3, 2), (1, 2)),
        True,
    ),
    Case(
        nl.Patchify((3,), stride=2, channels_first=True),
        (2, 7),
        gather((3, 6), lambda n, k: (k // 3, n * 2 + k % 3)),
    ),
    Case(
        nl.Unpatchify((2, 3), (4, 8), stride=(1, 2), overlap="sum"),
        (9, 12),
        folded(windows((2, 3), (1, 2)), (4, 8, 2)),
        True,
    ),
    Case(
        nl.Unpatchify(2, (4, 3), stride=1, overlap="mean"),
        (6, 8),
        folded(windows((2, 2), (1, 1)), (4, 3, 2), mean=True),
        True,
    ),
    Case(nl.Unpatchify(2, (5, 6), stride=3), (4, 8), folded(windows((2, 2), (3, 3)), (5, 6, 2))),
    Case(
        nl.Patchify((3,), stride=2).inverse((None, 5, 1)),
        (2, 3),
        lambda x: x.reshape(-1, 6, 1)[:, [0, 1, 3, 4, 5]],
        True,
    ),
]
