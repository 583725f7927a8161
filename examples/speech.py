"""Transcribes audio files with a pretrained wav2vec 2.0, in batches that change no transcript."""

import argparse
import json
import mimetypes
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, chain, groupby
from pathlib import Path
from typing import Any

import av
import jax
import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from speech_model import SAMPLE_RATE, Wav2Vec2, load_model
from tqdm import tqdm

from nnreshape import batch_jit, mask_inputs, pad_sequences

type Clip = NDArray[np.float32]

MAX_SECONDS = 60  # attention needs memory in the square of the length
BUCKET_SECONDS = 2, 3, 4, 5, 6, 8, 10, 12, 15, 20, 25, 30, 40, 50, MAX_SECONDS
BUCKETS = {"b": (2, 4, 8, 16, 32, 64), "t": [SAMPLE_RATE * n for n in BUCKET_SECONDS]}
BATCH_SECONDS = 12
FILES_IN_MEMORY = 128
# No playlists, which could make FFmpeg open other files or URLs.
DECODER_OPTIONS = {"format_whitelist": "aac,aiff,flac,matroska,mov,mp3,ogg,wav"}


@batch_jit(in_axes=(None, "b t", "b t"), buckets=BUCKETS)
def predict_batch(model: Wav2Vec2, clips: Any, mask: Any) -> Any:
    def predict_clip(clip: jax.Array) -> Any:
        logits = model(clip)
        return logits, logits.shape[0]

    return jax.vmap(mask_inputs(predict_clip))(clips, where=mask)


def group_by_length(clips: Sequence[Clip], batch_seconds: float) -> Iterator[list[int]]:
    """The indices of each batch."""
    pending = sorted(range(len(clips)), key=lambda index: -len(clips[index]))
    while pending:
        max_size = batch_seconds * SAMPLE_RATE / len(clips[pending[0]])
        size = max((size for size in BUCKETS["b"] if size <= max_size), default=1)
        yield pending[:size]
        pending = pending[size:]


def compute_logits(
    model: Wav2Vec2, clips: Sequence[Clip], batch_seconds: float
) -> Iterator[tuple[int, NDArray[np.float32]]]:
    """The index and the logits of each clip."""

    def run_batch(indices: list[int]) -> Any:
        batch = pad_sequences([clips[index] for index in indices], buckets=BUCKETS["t"])
        return zip(indices, *jax.device_get(predict_batch(model, *batch)), strict=True)

    # With two threads, one batch runs while the next one is traced or transferred.
    with ThreadPoolExecutor(2) as pool:
        for results in pool.map(run_batch, group_by_length(clips, batch_seconds), buffersize=2):
            yield from ((index, logits[:frame_count]) for index, logits, frame_count in results)


def decode_logits(logits: NDArray[np.float32], tokens: dict[int, str]) -> str:
    """Greedy CTC decoding: repeats merge, and a blank separates two equal letters."""
    text = "".join(tokens.get(int(index), "") for index, _ in groupby(logits.argmax(-1)))
    return " ".join(text.replace("|", " ").split())


def load_pretrained(source: str) -> tuple[Wav2Vec2, dict[int, str]]:
    """The model, and the text of each token but the blank."""
    directory = Path(source)
    if not directory.is_dir():
        directory = Path(snapshot_download(source, allow_patterns=["*.json", "model.safetensors"]))
    model = load_model(directory)
    vocabulary = json.loads((directory / "vocab.json").read_bytes())
    return model, {index: text for text, index in vocabulary.items() if index != model.blank_index}


def load_clip(path: Path, min_length: int) -> Clip:
    """One channel at `SAMPLE_RATE`. It decodes no more than `MAX_SECONDS`, whatever the header."""
    mixing = {"rematrix_maxval": "1"}  # the mean of the channels, with no gain
    resampler, chunks = av.AudioResampler("flt", "mono", SAMPLE_RATE, options=mixing), bytearray()
    with av.open(path, options=DECODER_OPTIONS) as file:
        for frame in chain(file.decode(file.streams.audio[0]), [None]):  # None flushes
            chunks += b"".join(x.to_ndarray().tobytes() for x in resampler.resample(frame))
            if len(chunks) > 4 * MAX_SECONDS * SAMPLE_RATE:
                raise ValueError(f"it is longer than the limit of {MAX_SECONDS} s. Split it.")
    clip = np.frombuffer(chunks, np.float32)
    if len(clip) < min_length:
        raise ValueError(f"it is shorter than the minimum of {min_length / SAMPLE_RATE} s.")
    if not np.isfinite(clip.var()):
        raise ValueError("its samples are not finite, or too large.")
    return clip


def list_audio_files(path: Path) -> list[Path]:
    """A directory stands for its audio files at any depth, apart from hidden ones."""
    if not path.is_dir():
        return [path]
    return [
        file
        for file in sorted(path.rglob("[!.]*"))
        if file.is_file() and (mimetypes.guess_file_type(file)[0] or "").startswith("audio/")
    ] or [path]


def print_error(subject: object, error: Exception) -> None:
    match error:
        case KeyError():
            reason = f"it lacks {error}"
        case IsADirectoryError():
            reason = "it holds no audio file."
        case FileNotFoundError() | PermissionError() if error.filename:
            reason = f"{error.strerror}: {error.filename}"
        case av.FFmpegError() | IndexError():  # the latter if it has no audio stream
            reason = "it is empty, damaged or not audio."
        case _:
            reason = (str(error).strip() or repr(error)).splitlines()[0]
    tqdm.write(f"error: cannot load {subject}: {reason}", sys.stderr)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("paths", nargs="+", type=Path, help=f"directories, or files of up to {MAX_SECONDS} s")
    add("--model", default="facebook/wav2vec2-base-960h", help="a name or a directory")
    add("--batch-seconds", type=float, default=BATCH_SECONDS, help="the audio in one batch")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> int:
    args = parse_arguments(argv)
    try:
        model, tokens = load_pretrained(args.model)
    except Exception as error:  # the Hub's errors have no common base
        print_error(args.model, error)
        return 1
    paths = [file for path in args.paths for file in list_audio_files(path)]
    failure_count = 0
    with tqdm(total=len(paths), unit="file", leave=False, disable=None) as progress:
        for group in batched(paths, FILES_IN_MEMORY, strict=False):
            loaded: list[tuple[Path, Clip]] = []
            for path in group:
                try:
                    loaded.append((path, load_clip(path, model.min_length)))
                except (av.FFmpegError, IndexError, OSError, ValueError) as error:
                    print_error(path, error)
                    failure_count += 1
                    progress.update()
            transcripts, clips = {}, [clip for _, clip in loaded]
            for index, logits in compute_logits(model, clips, args.batch_seconds):
                transcripts[index] = decode_logits(logits, tokens)
                progress.update()
            for index, (path, _) in enumerate(loaded):
                progress.write(f"{path}: {transcripts[index]}")
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
