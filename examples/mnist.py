"""Trains on MNIST with a new batch size at every step, data-parallel over all visible devices."""

import argparse
import math
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from mnist_data import DataError, Split, load_dataset
from mnist_models import MODELS
from numpy.typing import NDArray
from tqdm import tqdm
lazy from matplotlib.figure import Figure

from nnreshape import batch_jit


def shard_rows(images: Any) -> Any:
    return jax.lax.with_sharding_constraint(images, jax.P("batch"))


def draw_batches(count: int, sizes: range, rng: np.random.Generator) -> list[NDArray[np.int64]]:
    """Shuffled indices in batches of random sizes. The last batch takes what is left."""
    ends = np.cumsum(rng.integers(sizes.start, sizes.stop, count))
    return np.split(rng.permutation(count), ends[ends < count])


@batch_jit
def train_step(model: nnx.Sequential, optimizer: Any, images: Any, labels: Any) -> Any:
    def loss(model: nnx.Sequential) -> Any:
        logits = model(shard_rows(images))
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    value, grads = nnx.value_and_grad(loss)(model)
    optimizer.update(model, grads)
    return value


@batch_jit
def classify(model: nnx.Sequential, images: Any) -> Any:
    return model(shard_rows(images)).argmax(axis=1)


def train(model: nnx.Sequential, data: Split, args: argparse.Namespace) -> list[float]:
    rng = np.random.default_rng(args.seed)
    epochs = [draw_batches(len(data.labels), args.batch_size, rng) for _ in range(args.epochs)]
    schedule = optax.cosine_decay_schedule(args.learning_rate, sum(map(len, epochs)))
    optimizer = nnx.Optimizer(model, optax.adamw(schedule, weight_decay=0.05), wrt=nnx.Param)
    losses: list[float] = []
    with record_compilations("train_step") as compilations:
        for number, batches in enumerate(epochs, 1):
            for rows in tqdm(batches, f"epoch {number}", leave=False, disable=None):
                loss = float(train_step(model, optimizer, data.images[rows], data.labels[rows]))
                if not math.isfinite(loss):
                    sys.exit(f"error: the loss is {loss} in epoch {number}. Lower --learning-rate.")
                losses.append(loss)
            mean = np.average(losses[-len(batches) :], weights=[len(rows) for rows in batches])
            print(f"epoch {number}: loss {mean:.4f}")
    sizes = {len(rows) for batches in epochs for rows in batches}
    print(f"{len(sizes)} batch sizes took {len(compilations)} compilations")
    return losses


@contextmanager
def record_compilations(name: str = "") -> Iterator[list[float]]:
    """The seconds of each XLA compile of a function that has this in its name."""
    seconds: list[float] = []

    def record_event(event: str, duration_secs: float, **details: str | int) -> None:
        if event.endswith("backend_compile_duration") and name in str(details["fun_name"]):
            seconds.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield seconds
    jax.monitoring.unregister_event_duration_listener(record_event)


def predict(model: nnx.Sequential, images: NDArray[np.float32]) -> NDArray[np.int32]:
    starts = range(0, len(images), 256)
    return np.concatenate([classify(model, images[start : start + 256]) for start in starts])


def export_model(model: nnx.Sequential, path: Path) -> None:
    """Writes the model, weights included, for one device of any kind and any batch size."""
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 784"), np.float32)
    local = jax.tree.map(lambda weight: jax.device_put(np.asarray(weight)), model)
    forward = jax.jit(lambda images: local(images))
    path.write_bytes(jax.export.export(forward, platforms=("cpu", "cuda", "tpu"))(rows).serialize())


def plot_results(
    losses: list[float], test: Split, predicted: NDArray[np.int32], path: Path
) -> None:
    figure = Figure(figsize=(9, 5), layout="constrained")
    grid = figure.add_gridspec(2, 10, height_ratios=(3, 1))
    figure.add_subplot(grid[0, :], xlabel="step", ylabel="training loss").plot(losses, lw=0.7)
    for column, image, label, prediction in zip(range(10), *test, predicted, strict=False):
        axes = figure.add_subplot(grid[1, column])
        axes.imshow(image.reshape(28, 28), cmap="gray_r")
        axes.set_title(f"{prediction}" if prediction == label else f"{prediction}, not {label}")
        axes.set_axis_off()
    figure.savefig(path)


def parse_size_range(text: str) -> range:
    numbers = re.findall(r"\d+", text)
    if not re.fullmatch(r"\d+(:\d+)?", text):
        example = ":".join(numbers) if len(numbers) == 2 else "16:128"
        raise argparse.ArgumentTypeError(f"give N or LOW:HIGH, as in --batch-size {example}")
    low, high = int(numbers[0]), int(numbers[-1])
    if not 1 <= low <= high < 2**31:
        raise argparse.ArgumentTypeError("give N or LOW:HIGH, with 1 <= LOW <= HIGH < 2**31")
    return range(low, high + 1)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", choices=MODELS, default="conv", help="default: conv")
    add("--dataset", choices=("sample", "mnist", "fashion"), help="default: sample, no download")
    add("--data-dir", type=Path, help="read the IDX files in or below this directory")
    add(
        "--batch-size",
        type=parse_size_range,
        default="16:128",
        help="N or LOW:HIGH (default: 16:128)",
    )
    add("--epochs", type=int, default=8, help="default: 8")
    add("--learning-rate", type=float, default=4e-3, help="default: 0.004")
    add("--seed", type=int, default=0, help="default: 0")
    add("--plot", type=Path, metavar="FILE", help="draw the loss curve and some predictions")
    add("--export", type=Path, metavar="FILE", help="write the model for jax.export.deserialize")
    args = parser.parse_args(argv)
    if args.epochs < 1 or not 0 <= args.seed < 2**32 or not 0 < args.learning_rate < math.inf:
        parser.error("--epochs and --learning-rate must be positive, and --seed 0 to 2**32 - 1")
    if args.dataset == "sample" and args.data_dir:
        parser.error("--data-dir goes with --dataset mnist or fashion")
    for path in (args.plot, args.export):  # before the training, which would be lost
        if path and (path.is_dir() or not path.parent.is_dir()):
            parser.error(f"cannot write {path}: give a file name in a directory that exists")
    if args.plot and args.export and args.plot.resolve() == args.export.resolve():
        parser.error("--plot and --export name the same file")
    if args.plot and args.plot.suffix.lower() not in (".png", ".jpg", ".jpeg", ".pdf", ".svg"):
        parser.error("--plot takes a .png, .jpg, .pdf or .svg file")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    try:
        data, test = load_dataset(args.dataset or "sample", args.data_dir)
    except DataError as error:
        sys.exit(f"error: {error}")
    mesh = jax.make_mesh((jax.device_count(),), ("batch",), (jax.sharding.AxisType.Auto,))
    with jax.set_mesh(mesh):
        model = MODELS[args.model](nnx.Rngs(args.seed))
        losses = train(model, data, args)
        predicted = predict(model, test.images)
    print(f"test accuracy: {np.mean(predicted == test.labels):.4f}")
    writers = (
        (args.export, partial(export_model, model)),
        (args.plot, partial(plot_results, losses, test, predicted)),
    )
    failures = []
    for path, write in writers:
        try:
            if path:
                write(path)
        except OSError as error:
            failures.append(f"error: cannot write {path}: {error.strerror}.")
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
