import gc
import gzip
import hashlib
import struct
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import mnist_data
import numpy as np
import pytest
from helpers import arange
from mnist_data import DataError, load_dataset

IMAGES, LABELS = arange((6, 28, 28), np.uint8), arange((6,), np.uint8)
TRAIN_IMAGES, TRAIN_LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


def encode_idx(array):
    return struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def write_files(directory, joint="-", suffix="", pack=bytes):
    for prefix in ("train", "t10k"):
        (directory / f"{prefix}-images{joint}idx3-ubyte{suffix}").write_bytes(
            pack(encode_idx(IMAGES))
        )
        (directory / f"{prefix}-labels{joint}idx1-ubyte{suffix}").write_bytes(
            pack(encode_idx(LABELS))
        )


def assert_loaded(splits):
    for images, labels in splits:
        np.testing.assert_allclose(images * 255, IMAGES.reshape(6, 784), atol=1e-4)
        np.testing.assert_array_equal(labels, LABELS)


def test_sample_is_shuffled_and_held_out():
    train, test = load_dataset("sample")
    assert (train.images.shape, test.images.shape) == ((4000, 784), (1000, 784))
    assert np.bincount(test.labels).min() > 70
    assert not {row.tobytes() for row in train.images} & {row.tobytes() for row in test.images}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("joint", "-.")
def test_files_are_read_however_they_are_named_and_packed(tmp_path, joint, suffix, pack):
    write_files(tmp_path, joint, suffix, pack)
    assert_loaded(load_dataset("mnist", tmp_path))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (TRAIN_IMAGES, None, "has no train-images-idx3-ubyte"),
        (TRAIN_IMAGES, b"", "cut off"),
        (TRAIN_IMAGES, encode_idx(IMAGES)[:-1], "cut off"),
        (TRAIN_IMAGES, gzip.compress(encode_idx(IMAGES))[:-5], "cut off"),
        (TRAIN_IMAGES, gzip.compress(encode_idx(IMAGES))[:-8] + bytes(8), "CRC"),
        (TRAIN_IMAGES, encode_idx(IMAGES) + b"\n", "extra data"),
        (TRAIN_IMAGES, b"<html>Not found</html>", "not an IDX file of 28x28 images"),
        (TRAIN_IMAGES, encode_idx(IMAGES[:, :14]), "not an IDX file of 28x28 images"),
        (TRAIN_IMAGES, struct.pack(">4I", 0x803, 2**32 - 1, 28, 28), "declares 4294967295"),
        (TRAIN_LABELS, encode_idx(IMAGES), "not an IDX file of labels"),
        (TRAIN_LABELS, encode_idx(LABELS[:5]), "has 5 labels"),
        (TRAIN_LABELS, encode_idx(LABELS + 7), "the label 12"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_file_gets_a_message_with_its_cause(tmp_path, name, content, cause):
    write_files(tmp_path)
    (tmp_path / name).unlink()
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=cause):
        load_dataset("mnist", tmp_path)


@pytest.fixture
def run_exported(tmp_path, monkeypatch):
    """A directory that a server on loopback offers as the mnist download."""
    directory = tmp_path / "served"
    directory.mkdir()
    write_files(directory, suffix=".gz", pack=gzip.compress)
    sums = {
        file.name: "md5:" + hashlib.md5(file.read_bytes()).hexdigest()
        for file in directory.iterdir()
    }
    assert set(sums) == set(mnist_data.CHECKSUMS["mnist"])
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setitem(mnist_data.URLS, "mnist", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setitem(mnist_data.CHECKSUMS, "mnist", sums)
        monkeypatch.setattr(mnist_data.pooch, "os_cache", lambda name: tmp_path / name)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield directory
        server.shutdown()


def test_download_happens_once(run_exported):
    assert_loaded(load_dataset("mnist"))
    for file in run_exported.iterdir():
        file.unlink()
    assert_loaded(load_dataset("mnist"))


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # pooch leaves a 404 response open
def test_failed_download_names_its_cause_and_can_be_tried_again(run_exported):
    file = run_exported / f"{TRAIN_LABELS}.gz"
    good = file.read_bytes()
    file.write_bytes(good[:-1])
    with pytest.raises(DataError, match="checksum is wrong"):
        load_dataset("mnist")
    file.unlink()
    with pytest.raises(DataError, match="404"):
        load_dataset("mnist")
    gc.collect()
    file.write_bytes(good)
    assert_loaded(load_dataset("mnist"))


def test_layouts_of_torchvision_and_kaggle_are_found(tmp_path):
    for name in ("MNIST", "FashionMNIST"):
        (tmp_path / name / "raw").mkdir(parents=True)
        write_files(tmp_path / name / "raw")
    (tmp_path / "FashionMNIST/raw" / TRAIN_LABELS).write_bytes(encode_idx(LABELS + 1))
    assert_loaded(load_dataset("mnist", tmp_path))
    assert load_dataset("fashion", tmp_path)[0].labels[0] == 1
    with pytest.raises(DataError, match="Give one of them"):
        load_dataset("sample", tmp_path)
    for file in list((tmp_path / "MNIST/raw").iterdir()):
        moved = file.rename(tmp_path / "moving")
        file.mkdir()
        moved.rename(file / file.name)
    assert_loaded(load_dataset("mnist", tmp_path / "MNIST"))


@pytest.mark.parametrize("name", ["mnist_train.csv", "mnist.npz"])
def test_other_formats_and_a_missing_directory_are_named(tmp_path, name):
    with pytest.raises(DataError, match="does not exist"):
        load_dataset("mnist", tmp_path / name)
    (tmp_path / name).write_text("label,pixel0")
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(DataError, match=f"{name}.*IDX files.*not CSV, .npz"):
            load_dataset("mnist", path)


def test_the_other_data_set_is_rejected(tmp_path):
    (directory := tmp_path / "MNIST/raw").mkdir(parents=True)
    write_files(directory)
    with pytest.raises(DataError, match="holds MNIST, but --dataset is fashion"):
        load_dataset("fashion", tmp_path)
    write_files(tmp_path)
    (tmp_path / TRAIN_LABELS).write_bytes(encode_idx(np.uint8([5, 0, 4, 1, 9, 2, 1, 3, 1, 4])))
    (tmp_path / TRAIN_IMAGES).write_bytes(encode_idx(np.zeros((10, 28, 28), np.uint8)))
    assert len(load_dataset("mnist", tmp_path)[0].labels) == 10
    with pytest.raises(DataError, match="holds MNIST"):
        load_dataset("fashion", tmp_path)
