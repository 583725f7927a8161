"""The ViT example, on a tiny model with random weights."""

import json
import math

import numpy as np
import pytest
import vit
from PIL import Image
from safetensors.numpy import load_file, save_file

CONFIG = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "patch_size": 4}
CONFIG |= {"image_size": 8, "layer_norm_eps": 1e-12, "hidden_act": "gelu"}
BLOCK = "vit.encoder.layer.0"
QKV = [f"{BLOCK}.attention.attention.{part}" for part in ("query", "key", "value")]
EMBED = "vit.embeddings.patch_embeddings.projection"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    path, rng = tmp_path_factory.mktemp("model"), np.random.default_rng(0)
    layers = dict.fromkeys([*QKV, f"{BLOCK}.attention.output.dense"], (8, 8))
    layers |= dict.fromkeys(
        [f"{BLOCK}.layernorm_before", f"{BLOCK}.layernorm_after", "vit.layernorm"], (8,)
    )
    layers |= {f"{BLOCK}.intermediate.dense": (12, 8), f"{BLOCK}.output.dense": (8, 12)}
    layers |= {EMBED: (8, 3, 4, 4), "classifier": (5, 8)}
    shapes = {
        "vit.embeddings.cls_token": (1, 1, 8),
        "vit.embeddings.position_embeddings": (1, 5, 8),
    }
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    weights = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(weights, path / "model.safetensors")
    (path / "config.json").write_text(json.dumps(CONFIG | {"id2label": dict(enumerate("abcde"))}))
    (path / "preprocessor_config.json").write_text('{"image_mean": [0.5], "image_std": [0.5]}')
    return path


def compute_reference_logits(image, weights):
    """The model in NumPy, on the weights as they are stored."""

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name, x):
        unit = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        return unit * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    patches = [image[i : i + 4, j : j + 4] for i in (0, 4) for j in (0, 4)]
    x = np.einsum("npqc,ocpq->no", patches, weights[f"{EMBED}.weight"]) + weights[f"{EMBED}.bias"]
    x = (
        np.vstack([weights["vit.embeddings.cls_token"][0], x])
        + weights["vit.embeddings.position_embeddings"][0]
    )
    q, k, v = (linear(name, norm(f"{BLOCK}.layernorm_before", x)) for name in QKV)
    heads = []
    for head in (slice(4), slice(4, 8)):
        scores = np.exp(q[:, head] @ k[:, head].T / 2)
        heads.append(scores / scores.sum(1, keepdims=True) @ v[:, head])
    x = x + linear(f"{BLOCK}.attention.output.dense", np.hstack(heads))
    up = linear(f"{BLOCK}.intermediate.dense", norm(f"{BLOCK}.layernorm_after", x))
    x = x + linear(f"{BLOCK}.output.dense", up * (1 + np.vectorize(math.erf)(up / 2**0.5)) / 2)
    return linear("classifier", norm("vit.layernorm", x[0]))


def test_logits_are_those_of_the_stored_weights(directory):
    model, _ = vit.load_model(str(directory))
    images, weights = (
        np.random.default_rng(1).normal(size=(3, 8, 8, 3)),
        load_file(directory / "model.safetensors"),
    )
    expected = [compute_reference_logits(image, weights) for image in images]
    np.testing.assert_allclose(model(images), expected, atol=1e-4)


def test_files_as_users_save_them_give_one_result(directory, tmp_path, capsys):
    grey = np.random.default_rng(2).integers(0, 256, (21, 34), np.uint8)
    image, turned = Image.fromarray(grey), Image.Exif()
    turned[0x0112] = 3  # the camera was upside down
    for mode in ("L", "RGB", "RGBA", "P"):
        image.convert(mode).save(tmp_path / f"{mode}.png")
    image.rotate(180).save(tmp_path / "turned.png", exif=turned)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    files = list(map(str, tmp_path.iterdir())) * 6
    assert vit.main([*files, "--model", str(directory), "--top", "2"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[::3] == files
    weights, (_, config) = (
        load_file(directory / "model.safetensors"),
        vit.load_model(str(directory)),
    )
    best = compute_reference_logits(vit.load_image(tmp_path / "RGB.png", config), weights).argmax()
    assert len(set(lines[1::3])) == 1
    assert lines[1].endswith(f"% {'abcde'[best]}")


def test_bad_image_prints_one_line_and_is_skipped(directory, tmp_path, capsys):
    Image.new("RGB", (300, 200), "red").save(tmp_path / "good.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "good.jpg").read_bytes()[:700])
    (tmp_path / "text.jpg").write_text("hello")
    files = [str(tmp_path / f"{name}.jpg") for name in ("missing", "cut", "good", "text")]
    assert vit.main([*files, "--model", str(directory)]) == 1
    out, err = capsys.readouterr()
    assert out.splitlines()[0] == files[2]
    assert [line.split(":")[1].split()[-1] for line in err.splitlines()] == files[:2] + files[3:]


def test_model_that_cannot_be_loaded_prints_one_line(tmp_path, monkeypatch, capsys):
    def fail(*_, **__):
        raise ConnectionError("no route\nand much more")

    monkeypatch.setattr(vit, "snapshot_download", fail)
    assert vit.main(["a.png"]) == vit.main(["a.png", "--model", str(tmp_path)]) == 1
    download, empty = capsys.readouterr().err.splitlines()
    assert download.endswith("no route")
    assert "config.json" in empty


def test_wide_and_transparent_images_load_as_they_look(tmp_path):
    config = {"image_size": 8, "image_mean": 0, "image_std": 1}
    gray = np.random.default_rng(0).integers(0, 256, (8, 8), np.uint8)
    gray[:3] = 255
    rgba = np.stack([*[np.where(gray == 255, 0, gray)] * 3, (gray != 255) * 255], -1)
    images = {
        "wide.pgm": gray.astype(np.uint16) * 257,
        "unit.tiff": np.float32(gray / 255),
        "float.tiff": np.float32(gray),
        "transparent.png": np.uint8(rgba),
    }
    for name, pixels in images.items():
        Image.fromarray(pixels).save(tmp_path / name)
        np.testing.assert_allclose(
            vit.load_image(tmp_path / name, config)[..., 1], gray / 255, 1e-6
        )
    Image.fromarray(np.float32(gray) - 9).save(tmp_path / "signed.tiff")
    with pytest.raises(ValueError, match="between 0 and 255"):
        vit.load_image(tmp_path / "signed.tiff", config)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"do_normalize": False, "rescale_factor": 0.5}, [0, 0, 50, 50]),
        ({"do_rescale": False, "image_mean": 20, "image_std": 2}, [-10, -10, 40, 40]),
        ({"do_rescale": False, "do_normalize": False, "resample": 2}, [0, 25, 75, 100]),
    ],
)
def test_preprocessing_follows_the_configuration(options, expected, tmp_path):
    Image.fromarray(np.uint8([[0, 100]])).save(tmp_path / "image.png")
    pixels = vit.load_image(tmp_path / "image.png", {"image_size": 4, "resample": 0} | options)
    assert pixels[0, :, 0].tolist() == expected


def test_png_with_a_zero_filled_tail_is_skipped(directory, tmp_path, capsys):
    noise = np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8)
    Image.fromarray(noise).save(good := tmp_path / "good.png")
    data = good.read_bytes()
    (bad := tmp_path / "bad.png").write_bytes(data[:60_000].ljust(len(data), b"\0"))
    assert vit.main([str(bad), str(good), "--model", str(directory)]) == 1
    out, err = capsys.readouterr()
    assert out.startswith(str(good))
    assert err.startswith(f"error: cannot load {bad}")
