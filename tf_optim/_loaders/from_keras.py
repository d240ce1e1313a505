"""Continues the run of a stock Keras optimizer."""

from typing import Any

from tf_optim._base import checks, front_ends, replicas
from tf_optim._keras import stock
from tf_optim._loaders import from_addons
from tf_optim._step.loss_scale import Policy


def from_keras(optimizer: Any, **overrides: Any) -> Any:
    """Returns a tf_optim optimizer that goes on where a stock one stands, which stays as it is.

    It takes over the settings, the slots, the average, a partly accumulated gradient, the
    exclusions from weight decay and the number of updates. A stock `LossScaleOptimizer` becomes
    tf_optim's, with its scale.

    Under accumulation Keras 3 gives a schedule the number of micro-steps, and tf_optim the number
    of updates. Pass a `learning_rate` that is counted in updates to stay on the same curve.

    The result is of the same family. It is built if a Keras 3 optimizer was. One from tf_keras does
    not record its variables, so the state arrives with the first step, or with
    `build(model.trainable_variables)`.

    Args:
        optimizer: One of Keras's own, or one of TensorFlow Addons' that `tf_optim.addons` has. It
            may be in a stock `LossScaleOptimizer`.
        **overrides: Arguments of the new optimizer or its wrapper. `state_dtype="int8"` or
            `"bfloat16"` converts the state.

    Examples:
        >>> optimizer = tf_optim.from_keras(keras.optimizers.AdamW(0.01), state_dtype="int8")
        >>> model.compile(optimizer, "mse")
    """
    if not hasattr(optimizer, "inner_optimizer"):
        return _converted(optimizer, overrides)
    policy = {name: overrides.pop(name) for name in checks.field_names(Policy) if name in overrides}
    inner = optimizer.inner_optimizer
    ours = _converted(inner, overrides)
    with replicas.scope_of(inner):
        return _wrap(optimizer, front_ends.named(ours._front_end).LossScaleOptimizer, ours, policy)


def _converted(optimizer: Any, overrides: dict[str, Any]) -> Any:
    convert = from_addons.converted if from_addons.is_wrapper(optimizer) else stock.converted
    return convert(optimizer, overrides)


def _wrap(wrapper: Any, cls: Any, inner: Any, policy: dict[str, Any]) -> Any:
    arguments = {name: getattr(wrapper, name) for name in ("initial_scale", "dynamic_growth_steps")}
    if not getattr(wrapper, "dynamic", True):
        return cls(inner, dynamic=False, **arguments | policy)
    ours = cls(inner, **arguments | policy)
    if hasattr(wrapper, "loss_scale"):
        scale, good_steps = wrapper.loss_scale, wrapper.dynamic_counter
    elif wrapper.built:
        scale, good_steps = wrapper.dynamic_scale, wrapper.step_counter
    else:
        return ours
    if "initial_scale" not in policy:
        replicas.assign(ours._dynamic_scale.scale, scale.numpy())
        replicas.assign(ours._dynamic_scale.good_steps, int(good_steps.numpy()))
    return ours
