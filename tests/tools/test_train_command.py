import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from tests.harness import ROOT
from tf_optim._base import front_ends, views
from tf_optim._tools.cli.main import main
from tf_optim._tools.demo import data, output
from tf_optim._tools.demo.model import CONTEXT, build_model


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.bin"
    path.write_bytes(b"the quick brown fox \xff\x00 jumps. " * 50)
    return path


def train(*words):
    return main(["train", *map(str, words)])


def test_it_trains_and_exports(text, tmp_path, capsys):
    out = tmp_path / "out"
    (out / "run_1").mkdir(parents=True)
    (out / "run_1" / "loss.png").write_text("mine")
    flags = ["--steps", 12, "--state-dtype", "int8", "--backend", "native", "--seed", 3]
    assert train("--text", text, "--output", out, *flags) == 0

    printed, folder = capsys.readouterr().out, out / "run_2"
    assert "12/12" in printed and "Backend: native" in printed and str(folder) in printed
    assert sorted(os.listdir(out)) == ["run_1", "run_2"]
    assert (out / "run_1" / "loss.png").read_text() == "mine"
    assert (folder / "loss.png").read_bytes().startswith(b"\x89PNG")
    kernels = [row for row in (folder / "optimizer.txt").read_text().split("\n") if "kernel" in row]
    assert len(kernels) == 13 and all("int8" in row for row in kernels)

    inputs, targets = data.load_corpus(text).held_out_batch()
    exported = tf.saved_model.load(str(folder / "saved_model"))
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(targets, exported.serve(inputs))
    reported = json.loads((folder / "losses.json").read_text())["held_out"][-1]
    assert np.mean(losses) == pytest.approx(reported, rel=1e-4)
    assert reported < np.log(256) / 2


def test_a_config_with_gates_prunes_within_the_run(text, tmp_path, capsys):
    config = ROOT / "configs" / "block_pruning.yaml"
    assert train("--text", text, "--output", tmp_path, "--config", config, "--steps", 4) == 0
    assert "Sparsity: 50.0% of 1,536 blocks" in capsys.readouterr().out
    exported = tf.saved_model.load(str(tmp_path / "run_1" / "saved_model"))
    kernels = [v.numpy() for v in exported.variables if v.shape == (128, 512)]
    assert [np.mean(kernel == 0) for kernel in kernels] == [0.5, 0.5]
    assert train("--text", text, "--output", tmp_path, "--sparsity", 0.5) != 0
    assert "`gate_block`" in capsys.readouterr().err


def test_a_config_under_tf_keras(text, tmp_path):
    config = tmp_path / "optimizer.json"
    settings = {"use_ema": True, "loss_scale": "dynamic", "state_dtype": "int8"}
    config.write_text(json.dumps({"optimizer": "Lion", **settings}))
    flags = ["--config", config, "--state-dtype", "bfloat16", "--backend", "native", "--steps", "2"]
    done = subprocess.run(
        [sys.executable, "-m", "tf_optim", "train", "--text", text, "--output", tmp_path, *flags],
        env=os.environ | {"TF_USE_LEGACY_KERAS": str(int(front_ends.has_keras3()))},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "Lion: " in done.stdout and "Backend: native" in done.stdout
    assert "bfloat16" in (tmp_path / "run_1" / "optimizer.txt").read_text()
    assert tf.saved_model.contains_saved_model(str(tmp_path / "run_1" / "saved_model"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--text", "missing"], "'missing': No such file"),
        (["--text", "."], "Is a directory"),
        (["--text", "empty"], "'empty' is empty"),
        (["--text", "short"], "'short' is too short (649 bytes)"),
        (["--steps", 0], "--steps=0"),
        (["--seed", -1], "seed=-1"),
        (["--config", "missing.yaml"], "missing.yaml"),
        (["--output", "short"], "'short': it is not a folder"),
    ],
)
def test_bad_input_writes_nothing(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").touch()
    (tmp_path / "short").write_bytes(b"x" * (data.MIN_BYTES - 1))
    assert train(*words) == 2
    assert message in capsys.readouterr().err
    assert sorted(os.listdir()) == ["empty", "short"]


def test_a_run_that_diverges_exports_nothing(text, tmp_path, capsys):
    config, out = tmp_path / "optimizer.json", tmp_path / "out"
    config.write_text('{"optimizer": "SGD", "learning_rate": 1e30}')
    assert train("--text", text, "--config", config, "--output", out) == 2
    assert "Try a lower learning rate" in capsys.readouterr().err
    assert not os.listdir(out)


def test_an_interrupted_write_leaves_nothing(tmp_path):
    def write(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        output.write_run(tmp_path, write)
    assert not os.listdir(tmp_path)


def test_the_shortest_text_gives_batches_from_its_training_part(text):
    text.write_bytes(bytes(k % 100 for k in range(585)) + b"\xff" * 65)
    corpus = data.load_corpus(text)
    for inputs, targets in corpus.training_batches(100, seed=0).as_numpy_iterator():
        np.testing.assert_array_equal((inputs + 1) % 100, targets)
    np.testing.assert_array_equal(corpus.held_out_batch(), np.full((2, 1, CONTEXT), 255))


def test_the_model_is_causal_and_has_stable_paths(keras):
    model = build_model(keras=keras)
    paths = [views.path_of(variable) for variable in model.trainable_variables]
    assert len(set(paths)) == len(paths) == 38
    named = {"embeddings/byte/embeddings", "block_1/attention/key/kernel", "final_norm/gamma"}
    assert named <= set(paths)
    tokens = np.zeros((2, CONTEXT), np.int32)
    tokens[1, 10] = 1
    first, second = model(tokens).numpy()
    changed = np.abs(first - second).max(1) > 1e-5
    assert changed.tolist() == [False] * 10 + [True] * (CONTEXT - 10)
