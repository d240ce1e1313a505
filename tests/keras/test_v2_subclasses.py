"""Subclasses and wrappers of our OptimizerV2s give what those of the stock classes give."""

import importlib

import numpy as np
import pytest
import tensorflow as tf

import tf_optim
from tests import training
from tests.keras.subclasses import assert_like_stock, assert_same_training, trained, variables_of
from tf_optim._base import front_ends

keras = importlib.import_module(front_ends.legacy_package())
stock, ours = keras.optimizers.legacy, tf_optim.legacy


class Centralised:
    def _resource_apply_dense(self, grad, var, apply_state=None):
        return super()._resource_apply_dense(grad - tf.reduce_mean(grad), var, apply_state)


class ShiftedRows:
    def _resource_apply_sparse(self, grad, var, indices, apply_state=None):
        return super()._resource_apply_sparse(grad + 0.5, var, indices, apply_state)


class ShiftedDuplicates:
    def _resource_apply_sparse_duplicate_indices(self, grad, var, indices, **kwargs):
        return super()._resource_apply_sparse_duplicate_indices(grad + 0.5, var, indices, **kwargs)


class DecayFirst:
    """As TensorFlow Addons' decoupled decay and BERT's AdamW do it."""

    def _resource_apply_dense(self, grad, var, apply_state=None):
        with tf.control_dependencies([var.assign_sub(0.1 * var)]):
            return super()._resource_apply_dense(grad, var, apply_state=apply_state)


class HalfRate:
    def _decayed_lr(self, var_dtype):
        return super()._decayed_lr(var_dtype) / 2


class Prepared:
    def _prepare_local(self, var_device, var_dtype, apply_state):
        super()._prepare_local(var_device, var_dtype, apply_state)
        apply_state[var_device, var_dtype]["shrink"] = tf.constant(0.9)

    def _resource_apply_dense(self, grad, var, apply_state):
        var.assign(var * apply_state[var.device, var.dtype.base_dtype]["shrink"])
        return super()._resource_apply_dense(grad, var, apply_state)


def shifted(pairs):
    return [(tf.add(g, 0.5), variable) for g, variable in pairs]


class Transformed:
    def _transform_gradients(self, grads_and_vars):
        return shifted(super()._transform_gradients(grads_and_vars))


class Aggregated:
    def _aggregate_gradients(self, grads_and_vars):
        return shifted(super()._aggregate_gradients(grads_and_vars))


class Unaggregated:
    def _transform_unaggregated_gradients(self, grads_and_vars):
        return shifted(grads_and_vars)


class Applied:
    def apply_gradients(self, grads_and_vars, **kwargs):
        return super().apply_gradients(shifted(grads_and_vars), **kwargs)


HOOKED = [Centralised, ShiftedRows, ShiftedDuplicates, DecayFirst, HalfRate, Prepared, Transformed]
FUSED = [Aggregated, Unaggregated, Applied]


def maker(mixin, **options):
    return lambda base: type("Mine", (mixin, base), {})(0.05, clipnorm=3.0, decay=0.1, **options)


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("mixin", HOOKED + FUSED)
def test_an_override_is_called_as_in_stock(mixin, mode):
    optimizer = assert_like_stock("legacy", maker(mixin), ours.Adam, stock.Adam, mode=mode)
    assert optimizer.active_backend == ("hooks" if mixin in HOOKED else "native")


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "RMSprop", "Ftrl"])
def test_super_applies_each_rule(name):
    bases = getattr(ours, name), getattr(stock, name)
    options = {"momentum": 0.5} if name in ("SGD", "RMSprop") else {}
    assert_like_stock("legacy", maker(DecayFirst, **options), *bases, tolerance=1e-4)


def test_a_change_that_the_rule_would_not_read_is_refused():
    class OwnEpsilon(ours.Adam):
        def _prepare_local(self, var_device, var_dtype, apply_state):
            super()._prepare_local(var_device, var_dtype, apply_state)
            apply_state[var_device, var_dtype]["epsilon"] = tf.constant(1.0)

    with pytest.raises(ValueError, match="epsilon"):
        trained(OwnEpsilon(), variables_of("legacy"))


class Lookahead(stock.Optimizer):
    """Drives another optimizer one variable at a time, as TensorFlow Addons' wrappers do."""

    def __init__(self, inner):
        super().__init__("Lookahead")
        self._optimizer = inner
        self._track_trackable(inner, "inner")

    def _create_slots(self, var_list):
        self._optimizer._create_slots(var_list=var_list)
        for variable in var_list:
            self.add_slot(variable, "slow", variable.read_value())

    def _create_hypers(self):
        self._optimizer._create_hypers()

    def _prepare(self, var_list):
        return self._optimizer._prepare(var_list=var_list)

    def apply_gradients(self, grads_and_vars, name=None, **kwargs):
        self._optimizer._iterations = self.iterations
        return super().apply_gradients(grads_and_vars, name, **kwargs)

    def _halfway(self, update, var):
        with tf.control_dependencies([update]):
            slow = self.get_slot(var, "slow")
            return var.assign(slow.assign((slow + var) / 2))

    def _resource_apply_dense(self, grad, var):
        return self._halfway(self._optimizer._resource_apply_dense(grad, var), var)

    def _resource_apply_sparse(self, grad, var, indices):
        return self._halfway(self._optimizer._resource_apply_sparse(grad, var, indices), var)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_wrapper_drives_ours_one_variable_at_a_time(mode):
    wrapper = assert_like_stock(
        "legacy", lambda base: Lookahead(base(0.05, decay=0.1)), ours.Adam, stock.Adam, mode=mode
    )
    assert wrapper._optimizer.iterations.numpy() == 3


def test_a_wrapper_drives_ours_on_two_replicas(mirrored_strategy):
    def run(base):
        with mirrored_strategy.scope():
            model, wrapper = training.make_model(keras), Lookahead(base(0.05))
            # TensorFlow cannot initialise a mirrored slot from a variable within a trace.
            wrapper._create_all_weights(model.trainable_variables)
        training.loop(model, wrapper, 3, mirrored_strategy)
        return model.get_weights()

    for actual, expected in zip(run(ours.Adam), run(stock.Adam), strict=True):
        np.testing.assert_allclose(actual, expected, atol=5e-6)


def test_a_wrapped_optimizer_resumes(tmp_path):
    def start():
        wrapper, variables = Lookahead(ours.Adam(0.05)), variables_of("legacy")
        return wrapper, variables, tf.train.Checkpoint(wrapper=wrapper, variables=variables)

    *run, checkpoint = start()
    trained(*run)
    path = checkpoint.write(tmp_path / "run")
    *resumed, checkpoint = start()
    checkpoint.read(path)
    np.testing.assert_equal(trained(*resumed, [3]), trained(*run, [3]))


def test_what_such_a_wrapper_would_go_past_is_refused():
    with pytest.raises(ValueError, match="`use_ema` needs the whole step"):
        trained(Lookahead(ours.Adam(use_ema=True)), variables_of("legacy"))


def test_a_slot_beside_a_built_in_rule_is_found_and_saved(tmp_path):
    class Remembering(ours.Adam):
        def _create_slots(self, var_list):
            super()._create_slots(var_list)
            for variable in var_list:
                self.add_slot(variable, "peak")

    optimizer, variables = Remembering(), variables_of("legacy")
    trained(optimizer, variables)
    assert (optimizer.active_backend, optimizer.get_slot_names()) == ("native", ["m", "v", "peak"])
    optimizer.get_slot(variables[2], "peak").assign([7.0] * 5)
    path = tf.train.Checkpoint(optimizer=optimizer, variables=variables).write(tmp_path / "run")
    optimizer, variables = Remembering(), variables_of("legacy", 1)
    tf.train.Checkpoint(optimizer=optimizer, variables=variables).read(path)
    np.testing.assert_array_equal(optimizer.get_slot(variables[2], "peak"), [7] * 5)


def test_an_aggregator_takes_the_place_of_the_sum():
    def make(base):
        return base(0.05, gradient_aggregator=shifted, gradient_transformers=[shifted])

    assert_like_stock("legacy", make, ours.Adam, stock.Adam)


@pytest.mark.parametrize("mixin", [Aggregated, Applied, Centralised])
def test_an_override_inside_our_wrapper_sees_unscaled_gradients(mixin):
    def run(optimizer):
        variables = variables_of("legacy")
        for _ in range(3):
            optimizer.minimize(lambda: sum(tf.reduce_sum(tf.sin(v)) for v in variables), variables)
        return [variable.numpy() for variable in variables]

    wrapper = ours.LossScaleOptimizer(maker(mixin)(ours.Adam))
    assert_same_training(run(wrapper), run(maker(mixin)(stock.Adam)))
