import re

import jax
import mnist
import numpy as np
import pytest
from flax import nnx
from helpers import read_output, start_python, sweep_only
from mnist_data import load_dataset
from mnist_models import MODELS


def parse_accuracy(output):
    return float(re.fullmatch(r"test accuracy: (\d\.\d{4})", output.splitlines()[-1])[1])


def run_script(*arguments, **environment):
    return read_output(start_python(mnist.__file__, *arguments, **environment))


def test_batches_vary_in_size_and_drop_no_example():
    batches = mnist.draw_batches(1000, range(5, 40), np.random.default_rng(0))
    assert sorted(np.concatenate(batches)) == list(range(1000))
    assert len({len(batch) for batch in batches}) > 10
    assert all(5 <= len(batch) < 40 for batch in batches[:-1])
    assert list(map(len, mnist.draw_batches(8, range(4, 5), np.random.default_rng(0)))) == [4, 4]


@sweep_only
def test_defaults_learn():
    output = run_script()
    assert parse_accuracy(output) >= 0.96
    sizes, compilations = re.search(r"(\d+) batch sizes took (\d+) compilations", output).groups()
    assert int(sizes) > 100
    assert int(compilations) <= 8


def test_script_learns_plots_and_exports_and_three_devices_agree(tmp_path):
    arguments = "--model", "mlp", "--epochs", 2, "--batch-size", "50:64"
    files = "--plot", tmp_path / "plot.png", "--export", tmp_path / "model.bin"
    output = run_script(*arguments, *files)
    assert (accuracy := parse_accuracy(output)) > 0.88
    assert int(re.search(r"batch sizes took (\d+) compilations", output)[1]) <= 4
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    model = jax.export.deserialize(bytearray((tmp_path / "model.bin").read_bytes()))
    _, test = load_dataset("sample")
    correct = np.mean(model.call(test.images).argmax(axis=1) == test.labels)
    assert correct == pytest.approx(accuracy, abs=0.002)
    assert model.call(test.images[:1]).shape == (1, 10)
    sharded = run_script(*arguments, JAX_NUM_CPU_DEVICES="3", JAX_PLATFORMS="cpu")
    assert parse_accuracy(sharded) == pytest.approx(accuracy, abs=0.005)


@pytest.mark.parametrize("name", MODELS)
def test_every_model_treats_rows_equally_in_any_batch_and_exports(name, tmp_path):
    model, rows = MODELS[name](nnx.Rngs(0)), np.random.default_rng(0).random((5, 784), np.float32)
    mnist.export_model(model, tmp_path / "model.bin")
    exported = jax.export.deserialize(bytearray((tmp_path / "model.bin").read_bytes()))
    np.testing.assert_allclose(
        exported.call(rows[:2]), jax.jit(lambda x: model(x))(rows)[:2], atol=1e-4
    )


@pytest.mark.parametrize(
    "arguments",
    [
        "--batch-size 0",
        "--batch-size 9:3",
        "--batch-size 1:2:3",
        "--epochs 0",
        "--plot no/such.png",
    ],
)
def test_bad_options_stop_before_training(arguments, capsys):
    with pytest.raises(SystemExit):
        mnist.main(arguments.split())
    assert "error: " in capsys.readouterr().err


def test_missing_data_is_a_short_message_and_no_switch_to_the_sample(tmp_path):
    with pytest.raises(SystemExit, match=r"error: .* has no train-images"):
        mnist.main(["--data-dir", str(tmp_path)])


def test_range_with_a_dash_is_shown_the_correct_form(capsys):
    with pytest.raises(SystemExit):
        mnist.main(["--batch-size", "8-64"])
    assert "--batch-size 8:64" in capsys.readouterr().err


QUICK = ["--model", "linear", "--epochs", "1", "--batch-size", "512"]


def test_loss_that_is_not_finite_ends_the_run():
    with pytest.raises(SystemExit, match=r"error: the loss is (nan|inf)"):
        mnist.main([*QUICK, "--learning-rate", "1e30"])


def test_unwritable_file_costs_neither_the_accuracy_nor_the_other_file(tmp_path, capsys):
    (tmp_path / "model.bin").symlink_to(tmp_path / "gone" / "model.bin")
    with pytest.raises(SystemExit, match=r"error: cannot write .*model\.bin"):
        mnist.main([*QUICK, f"--export={tmp_path}/model.bin", f"--plot={tmp_path}/loss.png"])
    assert parse_accuracy(capsys.readouterr().out) > 0.3
    assert (tmp_path / "loss.png").exists()


def test_plot_may_not_overwrite_the_export(tmp_path, capsys):
    with pytest.raises(SystemExit):
        mnist.main(
            [f"--export={tmp_path}/out.png", f"--plot={tmp_path}/../{tmp_path.name}/out.png"]
        )
    assert "the same file" in capsys.readouterr().err
