"""What a config builds."""

import inspect
import json
import pathlib

import numpy as np
import pytest
import tensorflow as tf
import yaml

import tf_optim
from tf_optim._tools.demo.model import build_model

RECIPES = pathlib.Path(__file__).parents[2] / "configs"
COSINE = {"schedule": "CosineDecay", "initial_learning_rate": 1, "decay_steps": 10}


@pytest.fixture
def load(front_end):
    name = front_end.__name__.rpartition(".")[2]
    return lambda source: tf_optim.load_config(source, front_end=name)


def first_steps(optimizer, names):
    """How far a gradient of 1 moves a variable of each name."""
    variables = [tf.Variable([0.0], name=name) for name in names]
    optimizer.apply_gradients([(tf.ones([1]), variable) for variable in variables])
    assert optimizer.active_backend == "native"
    return [-float(variable[0]) for variable in variables]


def test_the_default_front_end_follows_tf_keras():
    assert type(tf_optim.load_config({"optimizer": "adam"})) is tf_optim.Adam
    with pytest.raises(ValueError, match=r"front_end.*'keras'"):
        tf_optim.load_config({"optimizer": "adam"}, front_end="keras")


def test_every_optimizer_takes_every_argument_of_its_class(front_end, load):
    names = [n for n in front_end.__all__ if n[0].isupper() and not n.endswith("Optimizer")]
    assert len(names) >= 13
    for name in names:
        cls = getattr(front_end, name)
        defaults = {key: p.default for key, p in inspect.signature(cls).parameters.items()}
        defaults.pop("gradient_aggregator", None)
        defaults.pop("gradient_transformers", None)
        defaults.pop("lazy")  # under `legacy` it follows the rule
        loaded = load({"optimizer": name.upper(), **defaults, "name": "mine"})
        assert type(loaded) is cls
        assert loaded.get_config() == cls(name="mine").get_config()


def test_name_can_stand_for_optimizer(front_end, load):
    assert type(load({"name": "adam_w", "learning_rate": 0.5})) is front_end.AdamW


def test_groups_come_before_layerwise_decay_and_that_before_the_map(load):
    optimizer = load(
        {
            "optimizer": "sgd",
            "backend": "native",
            "learning_rate": 1,
            "lr_map": {"^[abd]": 7},
            "layerwise_decay": {"matches": ["^a", "^b", "^c"], "rate": 0.5},
            "groups": [
                {"match": "^a", "lr_scale": 3},
                {"match": "^e", "learning_rate": COSINE | {"initial_learning_rate": 2}},
            ],
        }
    )
    assert first_steps(optimizer, "abcdef") == [3, 0.5, 1, 7, 2, 1]


def test_a_dict_may_hold_objects_and_is_left_as_it_was(keras, load):
    schedule = keras.optimizers.schedules.ExponentialDecay(0.5, 10, 0.1)
    groups = [tf_optim.Group("^a", lr_scale=2)]
    config = {"optimizer": "sgd", "learning_rate": schedule, "groups": groups, "version": "1"}
    before = dict(config)
    assert first_steps(load(config), "ab") == [1, 0.5]
    assert config == before
    assert len(groups) == 1


@pytest.mark.parametrize(
    ("text", "at_five"),
    [
        ("schedule: cosine_decay, initial_learning_rate: 1, decay_steps: 1e1", 0.5),
        ("name: CosineDecayRestarts, initial_learning_rate: 1, first_decay_steps: 10", 0.5),
        (
            "schedule: CosineDecay, initial_learning_rate: 0, decay_steps: 9, warmup_target: 1,"
            " warmup_steps: 10",
            0.5,
        ),
        (
            "schedule: ExponentialDecay, initial_learning_rate: 1, decay_steps: 2,"
            " decay_rate: 0.5, staircase: 'true'",
            0.25,
        ),
        (
            "schedule: InverseTimeDecay, initial_learning_rate: 1, decay_steps: 5, decay_rate: 3",
            0.25,
        ),
        ("schedule: PiecewiseConstantDecay, boundaries: [2, 8], values: [1, 0.5, 0]", 0.5),
        (
            "schedule: PolynomialDecay, initial_learning_rate: 1, decay_steps: 10,"
            " end_learning_rate: 0",
            0.5,
        ),
        ("schedule: FactorSchedule, factors: linear_warmup, warmup_steps: 20", 0.25),
        (
            "schedule: FactorSchedule, factors: legacy, decay_scheme: none, optimizer: sgd,"
            " warmup_steps: 0",
            0.1,
        ),
    ],
)
def test_schedules_drive_the_step(load, text, at_five):
    optimizer = load(yaml.safe_load(f"{{optimizer: sgd, learning_rate: {{{text}}}}}"))
    optimizer.iterations.assign(5)
    assert first_steps(optimizer, "a") == pytest.approx([at_five], rel=1e-6)


def test_quantization_specs(load):
    optimizer = load({"optimizer": "adam", "param_qspec": {"ebits": "4", "denorm": "no"}})
    assert optimizer.param_qspec == tf_optim.QuantizeSpec(ebits=4, denorm=False)
    with pytest.raises(ValueError, match=r"^config: .*`ebit`.*`ebits`"):
        load({"optimizer": "adam", "param_qspec": {"ebit": 4}})


def test_loss_scaling(front_end, load):
    def scaler(value):
        return load({"optimizer": "sgd", "loss_scale": value})

    assert type(scaler("false")) is front_end.SGD
    for value in ("dynamic", True, {}):
        assert type(scaler(value)) is front_end.LossScaleOptimizer
    config = scaler({"initial_scale": "1024", "backoff_steps": 2}).get_config()
    assert (config["initial_scale"], config["backoff_steps"]) == (1024, 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer": "adamm"}, "optimizer: Unknown optimizer 'adamm'. Did you mean `Adam`"),
        ({"optimizer": "LossScaleOptimizer"}, "Unknown optimizer"),
        ({"optimizer": {"name": "adam"}}, "`optimizer` must be a name"),
        ({"optimizer": None}, "Unknown optimizer None"),
        ({"weight_decy": 1}, "Unknown key `weight_decy`. Did you mean `weight_decay`"),
        ({"lr": 1}, "Unknown key `lr`. Did you mean `learning_rate`"),
        ({"nesterov": True}, "Unknown key `nesterov`"),
        ({"gradient_transformers": ["print"]}, "Unknown key `gradient_transformers`"),
        ({"version": 2, "new_key": 1}, "`version` is 2.*Upgrade"),
        ({"name": ["a"]}, "`name` must be text"),
        ({"learning_rate": -1}, "learning_rate=-1"),
        ({"learning_rate": "0,001"}, "learning_rate='0,001'"),
        ({"learning_rate": "1e999"}, "`learning_rate` must be finite"),
        ({"learning_rate": "yes"}, "`learning_rate` must be a number"),
        ({"learning_rate": None}, "`learning_rate` must be a number"),
        ({"amsgrad": "maybe"}, "amsgrad='maybe'"),
        ({"seed": 1.5}, "`seed` must be an integer"),
        ({"groups": {"match": "a"}}, "`groups` must be a list"),
        ({"groups": [{"match": "a"}, "b"]}, r"groups\[1\]: Expected `key: value`"),
        ({"groups": [{"lr_scale": 1}]}, r"groups\[0\]: The key `match` is missing"),
        ({"groups": [{"match": "a", "lr_scal": 1}]}, r"groups\[0\].*`lr_scal`.*`lr_scale`"),
        ({"groups": [{"match": "("}]}, r"groups\[0\]: `match` has a broken"),
        ({"lr_map": {1: 2, "1": 3}}, "`1` is repeated"),
        ({"layerwise_decay": {"matches": ["a"]}}, "layerwise_decay: The key `rate` is missing"),
        ({"layerwise_decay": {"matches": {"a": 1}, "rate": 1}}, "`matches` must be a list"),
        ({"layerwise_decay": {"matches": ["a"] * 3, "rate": 1e300}}, "layerwise_decay: "),
        ({"loss_scale": 128}, "loss_scale: .*`loss_scale_factor`"),
        ({"loss_scale": True, "loss_scale_factor": 2}, "Give only one"),
        ({"loss_scale": {"initial": 1}}, "loss_scale: .*Did you mean `initial_scale`"),
        ({"learning_rate": {"schedule": "os.system"}}, "learning_rate: .*Unknown schedule"),
        ({"learning_rate": {"class_name": "eval", "module": "builtins"}}, "`schedule` is missing"),
        ({"learning_rate": COSINE | {"decay_steps": 0}}, "learning_rate: `decay_steps`"),
        ({"learning_rate": COSINE | {"decay_step": 1}}, "Did you mean `decay_steps`"),
        ({"learning_rate": COSINE | {"warmup_steps": 5}}, "needs `warmup_target`"),
        ({"learning_rate": COSINE | {"warmup_target": 5}}, "needs `warmup_steps`"),
        ({"learning_rate": {"schedule": "CosineDecay"}}, "`initial_learning_rate` is missing"),
    ],
)
def test_errors_name_the_file_and_the_key(load, tmp_path, change, message):
    path = tmp_path / "mine.json"
    path.write_text(json.dumps({"optimizer": "adam"} | change))
    with pytest.raises(ValueError, match=rf"mine\.json: .*{message}"):
        load(path)


def test_no_value_of_a_wrong_type_gets_through(front_end, load):
    for name in ("AdamW", "Adafactor", "YellowFin"):
        for key in inspect.signature(getattr(front_end, name)).parameters:
            with pytest.raises(ValueError, match=rf"^config: .*{key}"):
                load({"optimizer": name, key: [{"odd": [None]}]})


@pytest.fixture(scope="module")
def demo_shapes():
    variables = build_model().trainable_variables
    return {getattr(v, "path", v.name).removesuffix(":0"): tuple(v.shape) for v in variables}


def row_of(summary, path):
    return next(line for line in summary.splitlines() if line.startswith(path))


# Such as of a pattern that matches nothing. The lazy tables get dense gradients here.
@pytest.mark.filterwarnings("error::UserWarning", "ignore:The tables")
@pytest.mark.parametrize("path", sorted(RECIPES.iterdir()), ids=lambda path: path.stem)
def test_recipes_train_the_variables_of_the_demo(load, demo_shapes, path):
    optimizer = load(path)
    optimizer.backend = "native"
    variables = {
        name: tf.Variable(tf.ones(shape), name=name) for name, shape in demo_shapes.items()
    }
    optimizer.build(list(variables.values()))
    optimizer.iterations.assign(100)
    optimizer.apply_gradients([(tf.ones_like(v), v) for v in variables.values()])
    moved = {name: 1 - variable.numpy().mean() for name, variable in variables.items()}
    assert all(0 < distance < 0.1 for distance in moved.values())

    summary = optimizer.summary(print_fn=lambda _: None, per_variable=True)
    matrix, table = "block_0/mlp/expand/kernel", "embeddings/byte/embeddings"
    if path.stem == "fine_tuning":
        ratios = [moved[name] / moved["head/kernel"] for name in (table, matrix)]
        np.testing.assert_allclose(ratios, [0.8**3, 0.8**2], rtol=1e-3)
    elif path.stem == "transformer_base":
        assert float(optimizer._lr_source()(8000)) == pytest.approx(2 / (512 * 8000) ** 0.5)
    elif path.stem == "low_memory":
        assert "int8" in row_of(summary, matrix)
        assert "bfloat16" in row_of(summary, table)
    elif path.stem == "six_bytes":
        assert all("int8" in row_of(summary, name) for name in (matrix, table))
    elif path.stem == "block_pruning":
        assert optimizer.gate(variables[matrix]).shape == (8, 32)
    elif path.stem == "embeddings":
        assert "lazy" in row_of(summary, table)
        assert "lazy" not in row_of(summary, matrix)
    elif path.stem in ("muon", "muon_ema"):
        assert "Muon, 128 x 512" in row_of(summary, matrix)
        assert all("AdamW" in row_of(summary, name) for name in (table, "head/kernel"))
    else:
        assert type(optimizer).__name__ == "YellowFin"


def test_overrides_replace_and_add_keys(front, keras, tmp_path):
    path = tmp_path / "adam.yaml"
    path.write_text("optimizer: Adam\nlearning_rate: 0.5\nbeta_1: 0.75\nglobal_clipnorm: 1\n")
    rate = keras.optimizers.schedules.CosineDecay(0.25, 10)
    changes = {"optimizer": "AdamW", "state_dtype": "int8", "global_clipnorm": None}
    groups = [tf_optim.Group("bias", weight_decay=0)]
    made = tf_optim.load_config(path, front_end=front, learning_rate=rate, groups=groups, **changes)
    assert (type(made).__name__, made.state_dtype, made.global_clipnorm) == (*changes.values(),)
    assert made.get_config()["learning_rate"]["config"]["initial_learning_rate"] == 0.25
    assert (float(made.beta_1), len(made.groups)) == (0.75, 1)
    with pytest.raises(ValueError, match="yaml with its overrides: Unknown key `lr`"):
        tf_optim.load_config(path, lr=0.1)

    source = {"optimizer": "SGD"}
    assert float(tf_optim.load_config(source=source, learning_rate=0.5).learning_rate) == 0.5
    assert source == {"optimizer": "SGD"}
