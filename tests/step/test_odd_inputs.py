"""Gradients and settings that a step could take in the wrong way without a word."""

import numpy as np
import pytest
import tensorflow as tf

from tests import training
from tests.harness import Run, changed, draw, needs_xla
from tests.oracle import Rows
from tf_optim import Quantizer, QuantizeSpec

pytestmark = pytest.mark.usefixtures("on_cpu")


@needs_xla
def test_a_token_out_of_range_corrupts_nothing_under_xla(front_end, keras, any_backend):
    ids, targets = training.make_data(2)
    ids[3, 1] = 12
    model = training.compiled(keras, front_end.Adam(backend=any_backend), jit_compile=True)
    model.fit(ids, targets, training.BATCH, verbose=0)
    assert model.optimizer.iterations.numpy() == 2
    assert all(np.isfinite(weights).all() for weights in model.get_weights())


@pytest.mark.parametrize("mode", ["eager", "xla"])
@pytest.mark.parametrize("micro_steps", [None, 3])
def test_listed_rows_decay_whatever_their_values(front, any_backend, mode, micro_steps, tmp_path):
    options = {"weight_decay": 0.5, "gradient_accumulation_steps": micro_steps}
    run, other = (
        Run("addons.AdamW", [np.ones((5, 2), "f")], front, mode, backend=any_backend, **options)
        for _ in "ab"
    )
    run.step([Rows(np.int32([3, 3]), np.float32([[1, 2], [-1, -2]]))])
    other.checkpoint().read(run.checkpoint().write(str(tmp_path / "run")))
    other.build().optimizer.flush()
    np.testing.assert_array_equal(other.variables[0].numpy()[:, 0], [1, 1, 1, 0.5, 1])


def test_one_tensor_that_both_replicas_are_given_counts_once(
    front, front_end, keras, mirrored_strategy
):
    def moved(optimizers):
        with mirrored_strategy.scope():
            layer, optimizer = keras.layers.Dense(1, None, False, "zeros"), optimizers.SGD(1.0)
            layer.build((1, 1))
        gradient = tf.ones([1, 1])
        mirrored_strategy.run(lambda: optimizer.apply_gradients([(gradient, layer.kernel)]))
        return layer.get_weights()[0].item()

    assert moved(front_end) == -1
    assert front != "keras3" or moved(keras.optimizers) == -1  # tf_keras's own raise an IndexError


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [("AdamW", "weight_decay", None), ("YellowFin", "learning_rate", 0)],
)
def test_a_setter_refuses_what_a_config_could_not_load(front_end, name, setting, value):
    optimizer = getattr(front_end, name)()
    config = optimizer.get_config()
    with pytest.raises(ValueError, match=setting):
        setattr(optimizer, setting, value)
    assert optimizer.get_config() == config


def test_assigning_the_exclusions_acts(front):
    run = Run("AdamW", draw(0, [(2,), (2,)]), front, weight_decay=0.5)
    run.optimizer.exclude_from_weight_decay = ["w1"]
    before = run.build().bits()
    assert changed(before[:2], run.train([[np.zeros(2, "f")] * 2]).bits()[:2]) == [0]


def test_the_active_backend_shows_a_fallback(front):
    run = Run("Adam", [np.ones(2, "float32"), np.ones(2, "float64")], front, backend="auto")
    run.step([np.ones(2, "float32"), np.ones(2, "float64")])
    assert run.optimizer.active_backend == "portable"


def test_a_quantization_log_is_appended_to_and_no_other_file_is_touched(tmp_path):
    log, other = tmp_path / "log", tmp_path / "notes.txt"
    Quantizer(QuantizeSpec(logfile=log))(tf.ones(3))
    (resumed := tmp_path / "resumed").write_text(earlier := log.read_text())
    Quantizer(QuantizeSpec(logfile=resumed))(tf.ones(3))
    assert resumed.read_text().startswith(earlier)
    assert len(resumed.read_text().splitlines()) == len(earlier.splitlines()) + 1
    other.write_text("my notes\n")
    with pytest.raises(ValueError, match="is no quantization log"):
        Quantizer(QuantizeSpec(logfile=other))(tf.ones(3))
    assert other.read_text() == "my notes\n"
