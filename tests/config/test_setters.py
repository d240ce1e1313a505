"""A setter acts, or raises as the constructor would. A config always loads."""

import json

import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests.keras.subclasses import trained, variables_of

OPTIONS = {"learning_rate": 0.1, "lr_map": {"bias": 0.5}, "weight_decay": 0.1, "clipnorm": 1.0}


def test_a_config_can_be_passed_to_the_constructor_and_to_load_config(front, front_end):
    optimizer = front_end.Adam(**OPTIONS)
    expected = trained(optimizer, variables_of(front))
    config = json.loads(json.dumps(optimizer.get_config()))
    loaded = tf_optim.load_config(config | {"optimizer": "adam"}, front_end=front)
    for copy in (front_end.Adam(**config), loaded):
        np.testing.assert_equal(trained(copy, variables_of(front)), expected)


@pytest.mark.parametrize(
    "name, value",
    [
        ("learning_rate", 0.02),
        ("beta_1", 0.5),
        ("epsilon", 0.1),
        ("weight_decay", 0.5),
        ("clipnorm", None),
        ("lr_map", {"kernel": 2.0}),
        ("groups", [tf_optim.Group("table", weight_decay=0.0)]),
        ("grad_scale", 0.01),
        ("amsgrad", True),
        ("gradient_accumulation_steps", 3),
    ],
)
@pytest.mark.parametrize("built", [False, True])
def test_a_setter_equals_the_argument_or_is_refused_by_name(front, front_end, name, value, built):
    optimizer, variables = front_end.Adam(**OPTIONS), variables_of(front)
    if built:
        optimizer.build(variables)
    if built and name in ("amsgrad", "gradient_accumulation_steps"):
        with pytest.raises(ValueError, match=name):
            setattr(optimizer, name, value)
        value = getattr(front_end.Adam(), name)
    else:
        setattr(optimizer, name, value)
    expected = trained(front_end.Adam(**OPTIONS | {name: value}), variables_of(front))
    np.testing.assert_equal(trained(optimizer, variables), expected)


@pytest.mark.parametrize(
    "name, value",
    [
        ("learning_rate", -0.1),
        ("beta_1", 1.5),
        ("global_clipnorm", 1.0),
        ("clipnorm", 1e-39),
        ("lr_map", {"(" * 5000 + ")" * 5000: 1.0}),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_wrong_value_is_refused_and_changes_nothing(front_end, name, value):
    optimizer = front_end.Adam(**OPTIONS)
    before = optimizer.get_config()
    with pytest.raises(ValueError):
        front_end.Adam(**OPTIONS | {name: value})
    with pytest.raises(ValueError):
        setattr(optimizer, name, value)
    assert optimizer.get_config() == before


def test_a_clip_that_the_constructor_refuses_cannot_be_set(front, front_end):
    optimizer = front_end.Adam(**OPTIONS)
    with pytest.raises(ValueError, match="clipvalue"):
        optimizer.clipvalue = 0.1 if front == "keras3" else 1e-39


def test_a_collection_cannot_be_changed_in_place(front_end):
    optimizer = front_end.Adam(**OPTIONS)
    with pytest.raises(TypeError, match="lr_map"):
        optimizer.lr_map["w"] = 2.0


def test_what_yellowfin_tunes_cannot_be_set_under_it(front, front_end):
    optimizer = front_end.YellowFin()
    trained(optimizer, variables_of(front))
    with pytest.raises(ValueError, match="momentum"):
        optimizer.momentum = 0.5


def test_a_wrappers_setters_act_or_raise(front, front_end):
    wrapper = front_end.LossScaleOptimizer(front_end.SGD(), initial_scale=8.0)
    with pytest.raises(ValueError, match="loss_scale_factor"):
        wrapper.loss_scale_factor = 4.0
    with pytest.raises(ValueError, match="dynamic_growth_steps"):
        wrapper.dynamic_growth_steps = 0
    wrapper.dynamic_growth_steps = 1
    trained(wrapper, variables_of(front))
    scale = wrapper.dynamic_scale if front == "keras3" else wrapper.loss_scale
    assert float(tf.convert_to_tensor(scale)) == 64
    assert type(wrapper).from_config(wrapper.get_config()).dynamic_growth_steps == 1


def test_the_argument_and_the_method_exclude_from_weight_decay_side_by_side(front_end):
    def decayed(optimizer):
        before = [float(variable) for variable in variables]
        optimizer.apply_gradients([(tf.zeros([]), variable) for variable in variables])
        return [float(variable) != old for variable, old in zip(variables, before, strict=True)]

    variables = [tf.Variable(1.0, name=name) for name in "abcd"]
    optimizer = front_end.AdamW(0.1, 0.5, exclude_from_weight_decay=variables[:1])
    optimizer.exclude_from_weight_decay(variables[1:2], ["c"])
    loaded = type(optimizer).from_config(optimizer.get_config())
    for each in (optimizer, loaded):
        assert decayed(each) == [False, False, False, True]
        each.exclude_from_weight_decay = None
        assert decayed(each) == [True, False, False, True]
