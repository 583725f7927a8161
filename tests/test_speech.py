"""The speech example, on a tiny model with random weights."""

import json
import math
import os
import shutil

import numpy as np
import pytest
import soundfile
import speech
from helpers import count_compilations
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load_file, save_file
from speech_model import SAMPLE_RATE

CONFIG = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
CONFIG |= {"intermediate_size": 12, "layer_norm_eps": 1e-5, "vocab_size": 5, "pad_token_id": 0}
CONFIG |= {"conv_dim": [6, 4], "conv_kernel": [40, 19], "conv_stride": [20, 16], "conv_bias": False}
CONFIG |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
VOCABULARY = {"<pad>": 0, "|": 1, "A": 2, "B": 3, "C": 4}
CONVS, ENCODER = "wav2vec2.feature_extractor.conv_layers", "wav2vec2.encoder"
PROJECTION, POSITIONS = "wav2vec2.feature_projection", f"{ENCODER}.pos_conv_embed.conv"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    path, rng = tmp_path_factory.mktemp("model"), np.random.default_rng(0)
    layers = {f"{CONVS}.0.layer_norm": (6,), f"{PROJECTION}.layer_norm": (4,), "lm_head": (5, 8)}
    layers |= {f"{PROJECTION}.projection": (8, 4), f"{ENCODER}.layer_norm": (8,)}
    for block in (f"{ENCODER}.layers.{index}" for index in range(2)):
        layers |= {f"{block}.attention.{name}_proj": (8, 8) for name in ("q", "k", "v", "out")}
        layers |= {f"{block}.layer_norm": (8,), f"{block}.final_layer_norm": (8,)}
        layers[f"{block}.feed_forward.intermediate_dense"] = 12, 8
        layers[f"{block}.feed_forward.output_dense"] = 8, 12
    shapes = {f"{CONVS}.0.conv.weight": (6, 1, 40), f"{CONVS}.1.conv.weight": (4, 6, 19)}
    shapes |= {f"{POSITIONS}.weight_g": (1, 1, 4), f"{POSITIONS}.weight_v": (8, 4, 4)}
    shapes[f"{POSITIONS}.bias"] = (8,)
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    scales = {name: 0.1 if name.endswith("bias") else 0.5 for name in shapes}
    weights = {name: np.float32(rng.normal(0, scales[name], shapes[name])) for name in shapes}
    weights |= {name: x + 1 for name, x in weights.items() if name.endswith("norm.weight")}
    save_file(weights, path / "model.safetensors")
    (path / "config.json").write_text(json.dumps(CONFIG))
    (path / "preprocessor_config.json").write_text('{"do_normalize": true}')
    (path / "vocab.json").write_text(json.dumps(VOCABULARY))
    return path


def compute_reference_logits(clip, directory):
    """The model in NumPy, on the weights as they are stored."""
    weights = load_file(directory / "model.safetensors")

    def standardize(x, axis, epsilon):
        return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + epsilon)

    def apply_norm(name, x, axis=1):
        return standardize(x, axis, 1e-5) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def apply_linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def apply_gelu(x):
        return x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2

    def convolve(x, kernel, stride=1):
        return np.einsum(
            "tik,oik->to", sliding_window_view(x, kernel.shape[2], 0)[::stride], kernel
        )

    x = convolve(
        standardize(np.float64(clip), 0, 1e-7)[:, None], weights[f"{CONVS}.0.conv.weight"], 20
    )
    x = apply_gelu(apply_norm(f"{CONVS}.0.layer_norm", x, axis=0))
    x = apply_gelu(convolve(x, weights[f"{CONVS}.1.conv.weight"], 16))
    x = apply_linear(f"{PROJECTION}.projection", apply_norm(f"{PROJECTION}.layer_norm", x))
    directions = weights[f"{POSITIONS}.weight_v"]
    kernel = weights[f"{POSITIONS}.weight_g"] * directions / np.sqrt((directions**2).sum((0, 1)))
    groups = map(convolve, np.hsplit(np.pad(x, ((2, 2), (0, 0))), 2), np.split(kernel, 2))
    positions = np.hstack(list(groups))[:-1] + weights[f"{POSITIONS}.bias"]
    x = apply_norm(f"{ENCODER}.layer_norm", x + apply_gelu(positions))
    for block in (f"{ENCODER}.layers.{index}" for index in range(2)):
        q, k, v = (apply_linear(f"{block}.attention.{name}_proj", x) for name in "qkv")
        heads = []
        for head in (slice(4), slice(4, 8)):
            scores = np.exp(q[:, head] @ k[:, head].T / 2)
            heads.append(scores / scores.sum(1, keepdims=True) @ v[:, head])
        merged = apply_linear(f"{block}.attention.out_proj", np.hstack(heads))
        x = apply_norm(f"{block}.layer_norm", x + merged)
        hidden = apply_gelu(apply_linear(f"{block}.feed_forward.intermediate_dense", x))
        x += apply_linear(f"{block}.feed_forward.output_dense", hidden)
        x = apply_norm(f"{block}.final_layer_norm", x)
    return apply_linear("lm_head", x)


def make_tone(rate, seconds=1.0):
    times = np.arange(int(rate * seconds)) / rate
    return np.sin(2 * np.pi * 440 * times) * np.sin(np.pi * times / seconds) / 2


def test_logits_do_not_depend_on_the_batch(directory):
    model, _ = speech.load_pretrained(str(directory))
    rng = np.random.default_rng(1)
    clips = [np.float32(rng.normal(1, 1, size)) for size in (9000, 400, 32_000, 721, 20_001)]
    expected = [compute_reference_logits(clip, directory) for clip in clips]
    speech.predict_batch.clear_cache()
    for batch_seconds in (0, 12):
        actual = dict(speech.compute_logits(model, clips, batch_seconds))
        for index, logits in enumerate(expected):
            np.testing.assert_allclose(actual[index], logits, atol=1e-3)
    assert count_compilations(speech.predict_batch) == 2
    zero_padded = compute_reference_logits(np.pad(clips[0], (0, 9000)), directory)
    assert abs(zero_padded[: len(expected[0])] - expected[0]).max() > 0.1


def test_decoding_merges_repeats_and_drops_blanks():
    logits = np.eye(5)[[1, 2, 2, 0, 2, 3, 1, 0, 1, 4, 0, 1]]
    assert speech.decode_logits(logits, {1: "|", 2: "A", 3: "B", 4: "C"}) == "AAB C"


@pytest.mark.parametrize("rate", [8000, 44_100, 48_000])
@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg", "mp3"])
def test_every_format_and_rate_gives_the_same_clip(suffix, rate, tmp_path):
    path = tmp_path / f"stereo.{suffix}"
    soundfile.write(path, make_tone(rate)[:, None] * [0.5, 1.5], rate)
    clip = speech.load_clip(path, 400)
    assert len(clip) == pytest.approx(SAMPLE_RATE, abs=512 * (suffix == "ogg"))  # one block
    np.testing.assert_allclose(clip[:15_000], make_tone(SAMPLE_RATE)[:15_000], atol=0.05)


def test_length_in_the_header_is_not_trusted(tmp_path):
    soundfile.write(path := tmp_path / "streamed.flac", make_tone(SAMPLE_RATE), SAMPLE_RATE)
    data = bytearray(path.read_bytes())
    data[22:26] = bytes(4)  # the sample count, which an encoder that writes to a pipe leaves at 0
    path.write_bytes(data)
    np.testing.assert_allclose(speech.load_clip(path, 400), make_tone(SAMPLE_RATE), atol=1e-4)


def test_transcripts_are_in_the_given_order_and_bad_files_get_one_line(directory, tmp_path, capfd):
    rng = np.random.default_rng(2)
    (tmp_path / "recordings/day").mkdir(parents=True)
    (tmp_path / "no_audio").mkdir()
    names = "z.wav", "recordings/b.FLAC", "recordings/day/a.wav", os.fsdecode(b"caf\xe9.wav")
    clips = {
        name: rng.integers(-9999, 9999, rng.integers(4000, 30_000), np.int16) for name in names
    }
    for name, clip in clips.items():
        soundfile.write(os.fsencode(tmp_path / name), clip, SAMPLE_RATE)
    for name in ("text.wav", "text.mp3", "recordings/notes.txt", "recordings/._b.FLAC"):
        (tmp_path / name).write_text("hello\n" * 100)
    (tmp_path / "empty.mp3").touch()
    (tmp_path / "playlist.wav").write_text("ffconcat version 1.0\nfile z.wav\n")
    soundfile.write(tmp_path / "no_samples.wav", np.zeros(0), SAMPLE_RATE)
    soundfile.write(tmp_path / "short.wav", np.ones(399), SAMPLE_RATE)
    soundfile.write(tmp_path / "long.flac", np.zeros(61 * 8000), 8000)
    soundfile.write(tmp_path / "nan.wav", np.full(999, np.nan), SAMPLE_RATE, "FLOAT")
    reasons = dict.fromkeys(["text.wav", "text.mp3", "empty.mp3", "playlist.wav"], "not audio")
    reasons |= dict.fromkeys(["no_samples.wav", "short.wav"], "minimum of 0.025 s")
    reasons |= {"long.flac": "limit of 60 s", "nan.wav": "not finite", "no_audio": "no audio"}
    reasons["missing.wav"] = "No such file"
    paths = [str(tmp_path / name) for name in (names[0], *reasons, "recordings", names[-1])]

    assert speech.main([*paths, "--model", str(directory)]) == 1
    out, err = capfd.readouterr()
    _, tokens = speech.load_pretrained(str(directory))
    for line, (name, clip) in zip(out.splitlines(), clips.items(), strict=True):
        expected = speech.decode_logits(compute_reference_logits(clip / 2**15, directory), tokens)
        assert expected
        assert line.endswith(f"{name[-4:]}: {expected}")
    for line, (name, reason) in zip(err.splitlines(), reasons.items(), strict=True):
        assert line.startswith(f"error: cannot load {tmp_path / name}: ")
        assert reason in line
    assert speech.main([paths[0], "--model", str(directory)]) == 0


def test_model_loads_as_transformers_saves_it_today(directory, tmp_path):
    shutil.copytree(directory, tmp_path, dirs_exist_ok=True)
    (tmp_path / "preprocessor_config.json").unlink()
    (tmp_path / "processor_config.json").write_text('{"feature_extractor": {"do_normalize": true}}')
    weights = load_file(directory / "model.safetensors")
    for index, suffix in enumerate("gv"):
        name = f"{POSITIONS}.parametrizations.weight.original{index}"
        weights[name] = weights.pop(f"{POSITIONS}.weight_{suffix}")
    save_file(weights, tmp_path / "model.safetensors")
    model, clip = speech.load_pretrained(str(tmp_path))[0], np.float32(make_tone(SAMPLE_RATE))
    ((_, actual),) = speech.compute_logits(model, [clip], 0)
    np.testing.assert_allclose(actual, compute_reference_logits(clip, directory), atol=1e-3)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"do_stable_layer_norm": True}, "its do_stable_layer_norm is True"),
        ({"intermediate_size": 16}, "does not have the sizes in config.json"),
        ({"num_hidden_layers": 3}, "it lacks 'wav2vec2.encoder.layers.2."),
    ],
)
def test_unsupported_model_gets_one_line(change, reason, directory, tmp_path, capsys):
    shutil.copytree(directory, tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | change))
    assert speech.main(["a.wav", "--model", str(tmp_path)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert reason in line
