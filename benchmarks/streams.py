"""`batch_jit` on streams of random shapes, compilation included, and at constant shapes."""

import importlib.util
import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil
from epoch import make_model_and_optimizer
from epoch import step as mnist_step
from flax import nnx
from jax.extend.backend import get_backend
from matplotlib.figure import Figure
from mnist_models import MODELS
from steps import get_peak_bytes
from stream_models import WORKLOADS, Workload, train_step
from timing import print_header, print_row, run_benchmark, time_steps
lazy import torch_transformer

from nnreshape import batch_jit

SEED = 2700  # the selection policy was tuned on others
STEP_COUNT = 300
SAMPLE_COUNT = 12  # `jit` runs on this many of the shapes, since all would take an hour
CURVE_STYLES = {
    "batch_jit": "C0-",
    "nnx.jit": "C1--",
    "eager PyTorch": "C7:",
    "torch.compile": "k-.",
}
FINE_BUCKETS = {"b": (4, 6, 8, 10, 12, 14, 16), "t": (33, 49, 65, 81, 97, 113, 129)}


def bind_new_model(step: Callable[..., Any], workload: Workload) -> Any:
    model = workload.make_model(nnx.Rngs(0))
    return partial(step, model, nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param))


def draw_stream(workload: Workload) -> list[Any]:
    rng = np.random.default_rng(SEED)
    return [workload.draw_inputs(rng) for _ in range(STEP_COUNT)]


def get_shapes(batch: Any) -> tuple[Any, ...]:
    return tuple(x.shape for x in batch)


def count_compilations(step: Any) -> int:
    return int(re.findall(r"(\d+) compilation", step.func.explain_compilations())[0])


def find_peak_bytes() -> int:
    """The most that any live executable needs, by XLA's analysis."""
    executables = get_backend().live_executables()
    return max(get_peak_bytes(x.get_compiled_memory_stats()) for x in executables)


@contextmanager
def record_phases() -> Iterator[Counter[str]]:
    """The seconds in JAX's three phases. Only the outermost of nested traces counts."""
    seconds: Any = Counter()

    def record_event(event: str, duration_secs: float, **details: Any) -> None:
        if "train_step" in str(details.get("fun_name")):
            seconds[event.rpartition("/")[2]] += duration_secs

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield seconds
    jax.monitoring.unregister_event_duration_listener(record_event)


def compare_warm(ours: Any, peer: Any, sample: list[Any]) -> tuple[float, float]:
    """The seconds for a warm epoch under `peer`, and our time over theirs."""
    totals = Counter[str]()
    for batch in sample:
        # `lower` records no call, so that timing a shape does not make it a recurring one.
        compiled = partial(ours.func.lower(*ours.args, *batch).compile(), *ours.args)
        totals.update(run_benchmark({"ours": compiled, "peer": peer}, *batch, round_count=5))
    return totals["peer"] * STEP_COUNT / len(sample), totals["ours"] / totals["peer"]


def measure_stream(name: str) -> dict[str, Any]:
    workload = WORKLOADS[name]
    batches = draw_stream(workload)
    ours, peer = (bind_new_model(jit(train_step), workload) for jit in (batch_jit, nnx.jit))
    jax.clear_caches()
    with record_phases() as phases:
        cold_times = time_steps(ours, batches)
    compilation_count = count_compilations(ours)
    time_steps(ours, batches)
    our_bytes = find_peak_bytes()
    # Evenly spaced by size, so that the sample has the mean cost of the stream.
    by_size = sorted(batches, key=lambda batch: sum(x.size for x in batch))
    sample = by_size[STEP_COUNT // SAMPLE_COUNT // 2 :: STEP_COUNT // SAMPLE_COUNT]
    first_call_time = statistics.mean(time_steps(peer, sample))
    warm_time, warm_ratio = compare_warm(ours, peer, sample)
    compile_time = first_call_time - warm_time / STEP_COUNT
    largest = peer.func.lower(*peer.args, *by_size[-1]).compile().memory_analysis()
    result = {
        "seconds": sum(cold_times),
        "compilations": compilation_count,
        "jit seconds": warm_time + compile_time * len(set(map(get_shapes, batches))),
        "warm jit seconds": warm_time,
        "warm ratio": warm_ratio,
        "memory ratio": our_bytes / get_peak_bytes(largest),
        "phases": phases,
    }
    if name == "transformer":
        options: Any = {"in_axes": (None, None, "b t"), "buckets": FINE_BUCKETS}
        result["fine warm ratio"] = compare_warm(
            bind_new_model(batch_jit(train_step, **options), workload), peer, sample
        )[1]
    jax.clear_caches()
    peer_times: list[float] = []
    while sum(peer_times) < sum(cold_times):
        peer_times += time_steps(peer, [batches[len(peer_times)]])
    return result | {"step times": {"batch_jit": cold_times, "nnx.jit": peer_times}}


def draw_chart(step_times: dict[str, dict[str, list[float]]], path: Path) -> None:
    """For each model and implementation, the time so far against the step."""
    figure = Figure(figsize=(8, 5.6), layout="constrained")
    for axes, (model, curves) in zip(figure.subplots(2, 2).flat, step_times.items(), strict=False):
        for label, times in curves.items():
            axes.plot(np.cumsum([0, *times]), CURVE_STYLES[label], label=label, linewidth=1.5)
        top = 1.05 * max(sum(times) for times in curves.values())
        axes.set(title=model, xlim=(0, STEP_COUNT), ylim=(0, top))
    figure.legend(handles=figure.axes[0].lines, loc="outside upper center", ncols=4)
    figure.supxlabel("training step")
    figure.supylabel("seconds so far, compilation included")
    figure.savefig(path, dpi=100)


def run(chart: Path | None = None) -> None:
    results = {name: measure_stream(name) for name in WORKLOADS}
    columns = "seconds", "compilations", "jit seconds", "warm jit seconds"
    columns += ("warm ratio", "memory ratio")  # type: ignore[assignment]
    print_header("300 steps at random shapes", "model", *columns, "speed-up")
    speed_ups = [result["jit seconds"] / result["seconds"] for result in results.values()]
    for (name, result), speed_up in zip(results.items(), speed_ups, strict=True):
        print_row(name, *map(result.get, columns), speed_up)
    print(f"\nMean speed-up: {statistics.geometric_mean(speed_ups):.2f}")
    print(f"Warm ratio on 49 buckets: {results['transformer']['fine warm ratio']:.2f}")
    print_header("Seconds in the first epoch", "model", "tracing", "lowering", "compiling", "rest")
    for name, result in results.items():
        names = "jaxpr_trace", "jaxpr_to_mlir_module", "backend_compile"
        phases = [result["phases"][f"{phase}_duration"] for phase in names]
        print_row(name, *phases, result["seconds"] - sum(phases))
    if importlib.util.find_spec("torch"):
        results["transformer"]["step times"] |= run_torch(results["transformer"]["seconds"])
    if chart:
        draw_chart({name: result["step times"] for name, result in results.items()}, chart)


def run_torch(our_seconds: float) -> dict[str, list[float]]:
    """Returns the step times of the first epoch."""
    print_header("The transformer in PyTorch", "mode", "seconds", "warm seconds", "our speed-up")
    batches, step_times = draw_stream(WORKLOADS["transformer"]), {}
    for name, is_compiled in (("eager PyTorch", False), ("torch.compile", True)):
        step = torch_transformer.make_train_step(is_compiled)
        step_times[name] = time_steps(step, batches)
        cold, warm = sum(step_times[name]), sum(time_steps(step, batches))
        print_row(name, cold, warm, cold / our_seconds)
    return step_times


def measure_constant_batch(options: dict[str, Any]) -> float:
    """An MLP on 60,000 rows in batches of 72: our time over `nnx.jit`'s, after three epochs."""
    images, labels = np.ones((72, 784), np.float32), np.zeros(72, np.int32)
    epoch = [(images, labels)] * (60_000 // 72) + [(images[: 60_000 % 72], labels[: 60_000 % 72])]

    def run_steps(step: Any) -> Any:
        return [step(*batch) for batch in epoch[-100:]][-1]

    steps = {
        name: partial(jit(mnist_step), *make_model_and_optimizer(MODELS["mlp"]))
        for name, jit in (("ours", batch_jit(**options)), ("peer", nnx.jit))
    }
    time_steps(steps["ours"], 3 * epoch)
    times = run_benchmark({name: partial(run_steps, step) for name, step in steps.items()})
    return times["ours"] / times["peer"]


def measure_many_arrays(function: Callable[..., Any], is_nested: bool) -> float:
    arrays = [jnp.full(4, float(index), "float32") for index in range(200)]
    layers = {f"layer{i}": {"w": arrays[2 * i], "b": arrays[2 * i + 1]} for i in range(100)}
    arguments = layers if is_nested else arrays, jnp.ones((8, 4))

    def call(step: Any) -> Any:
        return jax.tree.leaves(step(*arguments))[-1]

    steps = {"ours": batch_jit(function), "peer": jax.jit(function)}
    times = run_benchmark({k: partial(call, step) for k, step in steps.items()}, round_count=201)
    return times["ours"] / times["peer"]


def run_steady() -> None:
    print_header("Constant shapes", "workload", "time / jit")
    print_row("batches of 72, inferred", measure_constant_batch({}))
    print_row("batches of 72, declared", measure_constant_batch({"in_axes": 0}))
    functions: dict[str, Callable[..., Any]] = {
        "updated": lambda state, x: jax.tree.map(lambda w: w + x.sum(), state),
        "summed": lambda state, x: jnp.stack(jax.tree.leaves(state)).sum() + x.sum(),
    }
    for name, function in functions.items():
        for container, is_nested in (("a list", False), ("100 dicts", True)):
            print_row(
                f"200 arrays in {container}, {name}", measure_many_arrays(function, is_nested)
            )
    print_header("Distinct shapes", "shapes so far", "µs for a new one", "process memory, MB")
    step, shapes = batch_jit(jnp.sum), np.random.default_rng(SEED).permutation(10_000)
    for index, part in enumerate(np.split(shapes, 5), 1):
        times = time_steps(step, [(np.ones((2 + i // 100, 2 + i % 100), np.int8),) for i in part])
        megabytes = psutil.Process().memory_info().rss // 10**6
        print_row(index * len(part), round(statistics.median(times) * 1e6), megabytes)
