"""A module with a train function saves with stock ops only, and goes on training elsewhere."""

import json

import numpy as np
import tensorflow as tf

import tf_optim
from tests.harness import FRONT_ENDS, bits, draw, run_python

X = np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 4)


class Trainer(tf.Module):
    def __init__(self, optimizer):
        self.optimizer = optimizer
        kernel, bias = draw(0, [(4, 3), (3,)])
        self.kernel, self.bias = tf.Variable(kernel, name="kernel"), tf.Variable(bias, name="bias")

    @tf.function(input_signature=[tf.TensorSpec([2, 4])])
    def train(self, x):
        variables = [self.kernel, self.bias]
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(x @ self.kernel + self.bias))
        self.optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        return {"loss": loss}


ELSEWHERE = """
    import json, sys
    sys.modules["tf_optim"] = None
    import numpy as np, tensorflow as tf

    x, losses = np.float32(json.loads(sys.argv[1])), []
    for path in sys.argv[2:]:
        module = tf.saved_model.load(path)
        losses.append([float(module.train(x)["loss"]) for _ in range(4)])
        converter = tf.lite.TFLiteConverter.from_saved_model(path)
        sets = tf.lite.OpsSet
        converter.target_spec.supported_ops = [sets.TFLITE_BUILTINS, sets.SELECT_TF_OPS]
        assert b"TfOptim" not in converter.convert()
    print(json.dumps(losses))
"""


def test_a_train_function_goes_on_without_this_package(tmp_path):
    paths, expected = [], []
    for front in FRONT_ENDS:
        front_end = getattr(tf_optim, front)
        everything = {"global_clipnorm": 1.0, "use_ema": True, "gradient_accumulation_steps": 2}
        wrapped = front_end.LossScaleOptimizer(front_end.SGD(0.1, momentum=0.5), initial_scale=4.0)
        for optimizer, steps in (
            (front_end.Adam(0.1), 0),
            (front_end.AdamW(0.1, lr_map={"bias": 0.5}, **everything), 3),
            (wrapped, 1),
        ):
            module = Trainer(optimizer)
            for _ in range(steps):
                module.train(X)
            paths.append(tmp_path / str(len(paths)))
            tf.saved_model.save(module, paths[-1], signatures={"train": module.train})
            assert b"TfOptimApply" not in (paths[-1] / "saved_model.pb").read_bytes()
            expected.append([float(module.train(X)["loss"]) for _ in range(4)])
            graph = module.train.get_concrete_function().graph.as_graph_def()
            assert "TfOptimApply" in str(graph)  # the module itself keeps the kernels
    losses = json.loads(run_python(ELSEWHERE, X.tolist(), *paths).splitlines()[-1])
    np.testing.assert_allclose(losses, expected, rtol=1e-5)


def test_an_export_is_quiet_and_its_variables_are_a_checkpoint(front_end, tmp_path, caplog):
    module, resumed = Trainer(front_end.Adam(0.1)), Trainer(front_end.Adam(0.1))
    module.train(X)
    tf.saved_model.save(module, tmp_path)
    tf.saved_model.load(tmp_path)
    assert "manifest" not in caplog.text and "python values" not in caplog.text
    tf.train.Checkpoint(resumed).read(tmp_path / "variables" / "variables")
    module.train(X), resumed.train(X)
    assert bits([resumed.kernel, resumed.bias]) == bits([module.kernel, module.bias])
