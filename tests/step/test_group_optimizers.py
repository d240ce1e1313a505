"""`Group(match, optimizer=...)`: several rules under one clip, skip and loss scale."""

import json
import re

import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests import models, table
from tests.harness import BACKENDS, Run, assert_same_update, bits, changed, state_of
from tests.oracle import Oracle, Rows, yellowfin
from tf_optim import Group

SHARED = {"gradient_accumulation_steps": 2, "use_ema": True, "ema_momentum": 0.7}
OTHERS = {
    "embeddings": ("Adagrad", {"learning_rate": 0.3, "lazy": True, "lr_map": {"emb": 0.5}}),
    "bias": ("SGD", {"learning_rate": 0.2, "momentum": 0.5, "weight_decay": 0.3}),
}


def mixed(front, mode="eager", others=OTHERS, **options):
    package = getattr(tf_optim, front)
    groups = [Group(key, optimizer=getattr(package, n)(**own)) for key, (n, own) in others.items()]
    options = (
        {"learning_rate": 0.05, "weight_decay": 0.1, "global_clipnorm": 20.0} | SHARED | options
    )
    return Run("AdamW", table.weights(), front, mode, groups=groups, **options)


def dense(gradient, shape):
    if not isinstance(gradient, Rows):
        return np.float64(gradient)
    total = np.zeros(shape)
    np.add.at(total, gradient.indices, gradient.values)
    return total


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_each_rule_sees_the_gradient_under_one_clip_and_one_skip(front, mode, backend):
    run, weights = mixed(front, mode, backend=backend), table.weights()
    rules = OTHERS | {"kernel": ("AdamW", {"learning_rate": 0.05, "weight_decay": 0.1})}
    oracles = [
        Oracle(rules[k][0], {k: w}, family=front, **rules[k][1], **SHARED)
        for k, w in weights.items()
    ]
    batches = table.batches(4)
    for pair in (batches[:2], batches[2:]):
        run.train([pair[0], [*pair[0][:2], np.full(7, np.nan, np.float32)], pair[1]])
        means = [
            (dense(a, w.shape) + dense(b, w.shape)) / 2
            for a, b, w in zip(*pair, weights.values(), strict=True)
        ]
        for gradients in pair:
            for oracle, gradient in zip(oracles, gradients, strict=True):
                oracle.options.grad_scale = 20 / yellowfin.norm(means)
                oracle.apply([gradient])
    assert (run.optimizer.iterations.numpy(), run.optimizer.skipped_steps.numpy()) == (2, 2)
    for variable, oracle, start in zip(run.variables, oracles, weights.values(), strict=True):
        assert_same_update(variable, oracle.weights[0], start)
        assert_same_update(
            run.optimizer.read_state(variable)["average"], oracle.parameters[0].average, start
        )


def test_a_self_tuning_rule_sees_only_its_own_variables(front):
    options = {"global_clipnorm": None, "gradient_accumulation_steps": None}
    run = mixed(front, others={"kernel": ("YellowFin", {})}, **options).train(table.batches(4))
    alone = Run("YellowFin", {"kernel": table.weights()["kernel"]}, front)
    alone.train([gradients[1:2] for gradients in table.batches(4)])
    assert bits(run.variables[1:2]) == bits(alone.variables)


def test_it_resumes_from_its_config_and_a_checkpoint(front, tmp_path):
    first, second = mixed(front, state_dtype="int8").train(table.batches(3)), mixed(front)
    first.optimizer.groups[1].optimizer.learning_rate = 0.125
    config = json.loads(json.dumps(first.optimizer.get_config()))
    second.optimizer = type(first.optimizer).from_config(config)
    second.checkpoint().read(first.checkpoint().write(str(tmp_path / "run")))
    assert not changed(*(run.train(table.batches(3, seed=2)).bits() for run in (first, second)))


@pytest.mark.filterwarnings("ignore:.*HDF5")
def test_a_saved_model_with_a_loss_scale_goes_on(front, front_end, keras, tmp_path):
    lent = front_end.Adagrad(0.1, state_dtype="int8")
    groups = [Group("table", optimizer=lent), Group("head", optimizer=lent, lr_scale=0.5)]
    optimizer = front_end.LossScaleOptimizer(front_end.Adam(groups=groups), initial_scale=8.0)
    model = models.fit(models.model(keras, optimizer))
    model.save(path := str(tmp_path / ("model.h5" if front == "legacy" else "model.keras")))
    loaded = keras.models.load_model(path)
    assert loaded.optimizer.groups[0].optimizer is loaded.optimizer.groups[1].optimizer
    assert bits(models.fit(loaded).weights) == bits(models.fit(model).weights)


def test_replicas_stay_identical(front, mirrored_strategy):
    single = mixed(front, grad_scale=2.0).train(table.batches(4))
    with mirrored_strategy.scope():
        run = mixed(front)
    run.function = tf.function(
        lambda g: mirrored_strategy.run(lambda: run.apply(tf.nest.map_structure(tf.identity, g))),
        autograph=False,
    )
    run.train(table.batches(4))
    for alone, shared, start in zip(
        single.variables, run.variables, table.weights().values(), strict=True
    ):
        assert_same_update(shared, alone, start)
    for variable in state_of(run.optimizer):
        assert len(set(bits(getattr(variable, "_value", variable).values))) == 1


def test_the_lenders_settings_act_later_too(front_end):
    lent, variable = front_end.SGD(1.0), tf.Variable([8.0], name="w")
    optimizer = front_end.Adam(groups=[Group("w", optimizer=lent)])
    optimizer.build([variable])
    lent.learning_rate, lent.weight_decay = 0.5, 0.5
    optimizer.apply_gradients([(tf.ones(1), variable)])
    assert variable.numpy() == 5.5
    for name, value in (("clipnorm", 1.0), ("momentum", 0.5)):
        with pytest.raises(ValueError, match=r"whole step|cannot change"):
            setattr(lent, name, value)
    assert lent.clipnorm is None


@pytest.mark.parametrize(
    "option",
    [
        {"global_clipnorm": 1.0},
        {"use_ema": True},
        {"gradient_accumulation_steps": 2},
        {"loss_scale_factor": 2.0},
        {"skip_nonfinite": True},
        {"gradient_transformers": [list]},
    ],
    ids=lambda option: next(iter(option)),
)
def test_what_belongs_to_the_whole_step_is_refused(front_end, option):
    with pytest.raises(ValueError, match=f"`{next(iter(option))}.*whole step"):
        front_end.Adam(groups=[Group("w", optimizer=front_end.SGD(**option))])


def test_only_a_bare_optimizer_of_ours_can_serve(front_end, keras):
    for other in (keras.optimizers.SGD(), front_end.LossScaleOptimizer(front_end.SGD()), "SGD"):
        with pytest.raises(ValueError, match="must be a tf_optim optimizer"):
            Group("w", optimizer=other)


def test_a_config_file_and_the_summary_have_it(front, tmp_path):
    (tmp_path / "mixed.yaml").write_text(
        "optimizer: AdamW\n"
        "groups:\n"
        "  - match: embeddings\n"
        "    optimizer:\n"
        "      optimizer: Adagrad\n"
        "      learning_rate: {schedule: CosineDecay, initial_learning_rate: 0.5, decay_steps: 9}\n"
        "      state_dtype: int8\n"
        "  - {match: bias, optimizer: sgd}\n"
    )
    run = Run("AdamW", table.weights(), front)
    run.optimizer = tf_optim.load_config(tmp_path / "mixed.yaml", front_end=front)
    lines = run.build().optimizer.summary(lambda _: None).splitlines()
    assert [re.split(r"\s{2,}", line)[3:7] for line in lines[:4]] == [
        ["Optimizer", "Learning rate", "Weight decay", "State"],
        ["Adagrad", "0.5", "0", "int8"],
        ["AdamW", "0.001", "0.004", "float32"],
        ["SGD", "0.01", "0", "float32"],
    ]
    with pytest.raises(ValueError, match=r"groups\[0\]: optimizer: .*Did you mean `momentum`"):
        tf_optim.load_config(
            {
                "optimizer": "Adam",
                "groups": [{"match": "a", "optimizer": {"name": "SGD", "momentun": 1}}],
            }
        )
