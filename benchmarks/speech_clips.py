"""The speech example on 100 synthesized clips, against `jit` and PyTorch on each clip.

It needs the program `flite` and the model from the Hub. Each implementation runs in a new process,
and its time includes imports, loading and compilation.
"""

import importlib.util
import pickle
import random
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import soundfile
lazy import jax
lazy import speech
lazy import torch
lazy import transformers
lazy from timing import print_header, print_row

type Implementation = Callable[[list[Path]], list[Any]]  # from files to logits

OURS, SLICE_SECONDS = "mask_inputs and batch_jit", 2
MODEL = "facebook/wav2vec2-base-960h"
DIFFERENCE = "largest difference in a logit"
CLIP_COUNT, PADDED_BATCH_SIZE = 100, 4
PHRASES = (
    "the old captain, a tired student, my neighbour, the young doctor, her brother, that baker",
    "carried, painted, forgot, measured, repaired, described, borrowed, opened",
    "the wooden boat, a heavy basket, several letters, the garden gate, an empty bottle",
    "before sunrise, near the station, without a word, during the storm, on monday evening",
)


def synthesize_clips(directory: Path) -> list[Path]:
    """Generated sentences in three voices, cut to a length from 1 to 12 s."""
    rng, paths = random.Random(0), [directory / f"{index}.wav" for index in range(CLIP_COUNT)]
    for path in paths:
        sentences = (" ".join(rng.choice(part.split(", ")) for part in PHRASES) for _ in range(6))
        voice = rng.choice(["slt", "rms", "awb"])
        subprocess.run(
            ["flite", "-voice", voice, "-t", ". ".join(sentences), "-o", path], check=True
        )
        samples, rate = soundfile.read(path)
        soundfile.write(path, samples[: int(rng.uniform(1, 12) * rate)], rate)
    return paths


def run_ours(paths: list[Path]) -> list[Any]:
    model, _ = speech.load_pretrained(MODEL)
    clips = [speech.load_clip(path, model.min_length) for path in paths]
    logits = dict(speech.compute_logits(model, clips, speech.BATCH_SECONDS))
    return [logits[index] for index in range(len(paths))]


def run_jit(paths: list[Path]) -> list[Any]:
    (model, _), predict = speech.load_pretrained(MODEL), jax.jit(lambda model, clip: model(clip))
    return [np.asarray(predict(model, speech.load_clip(path, 1))) for path in paths]


def run_torch(paths: list[Path], dtype: str = "float32") -> list[Any]:
    model = transformers.Wav2Vec2ForCTC.from_pretrained(MODEL).eval().to(getattr(torch, dtype))
    preprocess = transformers.AutoFeatureExtractor.from_pretrained(MODEL)
    inputs = (
        preprocess(soundfile.read(path)[0], sampling_rate=16_000, return_tensors="pt")
        for path in paths
    )
    with torch.inference_mode():
        return [model(x.input_values.to(model.dtype)).logits[0].numpy() for x in inputs]


def run_zero_padded(paths: list[Path], frame_counts: list[int]) -> list[Any]:
    """As if in batches of 4 in the given order, each normalized and then padded to its longest."""
    (model, _), predict = speech.load_pretrained(MODEL), jax.jit(lambda model, clip: model(clip))
    model.normalizes_input, logits = False, []
    for start in range(0, len(paths), PADDED_BATCH_SIZE):
        clips = [speech.load_clip(path, 1) for path in paths[start : start + PADDED_BATCH_SIZE]]
        for clip in clips:
            normalized = (clip - clip.mean()) / np.sqrt(clip.var() + 1e-7)
            logits.append(predict(model, np.pad(normalized, (0, max(map(len, clips)) - len(clip)))))
    return [np.asarray(row)[:count] for row, count in zip(logits, frame_counts, strict=True)]


def save_logits(function: Implementation, paths: list[Path], output_path: Path) -> None:
    output_path.write_bytes(pickle.dumps(function(paths)))


def time_processes(
    implementations: dict[str, Implementation], paths: list[Path]
) -> dict[str, tuple[float, list[Any]]]:
    """Seconds and logits. One process runs at a time, in slices, so that drift affects all."""
    outputs = {name: paths[0].with_name(f"{name}.pickle") for name in implementations}
    running = {
        name: get_context("spawn").Process(target=save_logits, args=(f, paths, outputs[name]))
        for name, f in implementations.items()
    }
    seconds = dict.fromkeys(implementations, 0.0)
    with ExitStack() as stack:
        while running:
            for name, process in list(running.items()):
                start = time.perf_counter()
                if process.pid:
                    psutil.Process(process.pid).resume()
                else:
                    process.start()
                    stack.callback(process.kill)  # a suspended one would block the exit
                process.join(SLICE_SECONDS)
                if process.is_alive():
                    psutil.Process(process.pid).suspend()
                else:
                    del running[name]
                seconds[name] += time.perf_counter() - start
    return {name: (seconds[name], pickle.loads(outputs[name].read_bytes())) for name in seconds}


def compare_precisions(paths: list[Path]) -> None:
    """It separates rounding, which this model amplifies, from errors in the port."""
    implementations: dict[str, Implementation] = {
        "float64": partial(run_torch, dtype="float64"),
        "PyTorch in float32": run_torch,
        OURS: run_ours,
    }
    (_, (_, expected)), *others = time_processes(implementations, paths).items()
    print_header(f"Against PyTorch in float64, {len(paths)} clips", "implementation", DIFFERENCE)
    for name, (_, logits) in others:
        print_row(name, format_difference(logits, expected))


def format_difference(actual: list[Any], expected: list[Any]) -> str:
    return f"{max(abs(a - b).max() for a, b in zip(actual, expected, strict=True)):.1e}"


def run() -> None:
    if not shutil.which("flite"):
        print("\nThe speech benchmark needs the program flite.")
        return
    _, tokens = speech.load_pretrained(MODEL)  # downloads it, before anything is timed
    implementations: dict[str, Implementation] = {OURS: run_ours, "jit on each clip": run_jit}
    if importlib.util.find_spec("torch") and importlib.util.find_spec("transformers"):
        implementations["PyTorch on each clip"] = run_torch
    with tempfile.TemporaryDirectory() as directory:
        paths = synthesize_clips(Path(directory))
        results = time_processes(implementations, paths)
        our_seconds, ours = results[OURS]
        padded = run_zero_padded(paths, list(map(len, ours)))
        if "PyTorch on each clip" in results:
            compare_precisions(paths[:8])

    def compare_with_ours(logits: list[Any]) -> tuple[str, int]:
        pairs = zip(ours, logits, strict=True)
        texts = ({speech.decode_logits(x, tokens) for x in pair} for pair in pairs)
        return format_difference(logits, ours), sum(len(x) > 1 for x in texts)

    columns = "seconds", "our speed-up", DIFFERENCE, "changed transcripts"
    print_header(f"{CLIP_COUNT} clips", "implementation", *columns)
    for name, (seconds, logits) in results.items():
        print_row(name, seconds, seconds / our_seconds, *compare_with_ours(logits))
    print_row("zero padding", "", "", *compare_with_ours(padded))
