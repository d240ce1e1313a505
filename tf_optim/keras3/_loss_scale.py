"""Dynamic loss scaling for Keras 3."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_optim._base import compat, docstrings, replicas, scalars, views
from tf_optim._checkpoint import positional, saving, trackables
from tf_optim._keras import loss_scale
from tf_optim._keras.identifiers import Identifiers
from tf_optim._step.loss_scale import DynamicScale, Policy, usable
from tf_optim.keras3._optimizer import Optimizer, register

_OWN = ("dynamic_scale", "step_counter", "bad_step_counter")


@register
class LossScaleOptimizer(loss_scale.Wrapper, compat.Branch, keras.optimizers.LossScaleOptimizer):
    __doc__ = docstrings.merged(
        loss_scale.DOC,
        """
        Args:
            name: The wrapper's name.
            **kwargs: As for Keras's wrapper.
        """,
    )

    def __init__(
        self,
        inner_optimizer: Any,
        initial_scale: float = Policy.initial_scale,
        dynamic_growth_steps: int = Policy.dynamic_growth_steps,
        name: str | None = None,
        *,
        growth_ratio: float = Policy.growth_ratio,
        backoff_ratio: float = Policy.backoff_ratio,
        backoff_steps: int = Policy.backoff_steps,
        **kwargs: Any,
    ) -> None:
        inners = _inside(inner_optimizer)
        for inner in inners:
            loss_scale.check_inner(inner, Optimizer)
            if inner is not inner_optimizer and inner.zero_nans:
                raise ValueError("Inside Keras's MultiOptimizer, `zero_nans` would hide overflows.")
        policy = Policy(
            initial_scale, dynamic_growth_steps, growth_ratio, backoff_ratio, backoff_steps
        )
        # Like Keras's, this wrapper turns off the `loss_scale_factor` of the optimizer inside.
        keras.optimizers.LossScaleOptimizer.__init__(
            self, inner_optimizer, policy.initial_scale, dynamic_growth_steps, name=name, **kwargs
        )
        for inner in inners:
            loss_scale.enclose(inner)
        self.dynamic_scale = self._add_state(_OWN[0], policy.initial_scale, "float32")
        self.step_counter = self._add_state(_OWN[1], 0, "int64")
        self.bad_step_counter = self._add_state(_OWN[2], 0, "int64")
        self.__dict__["_policy"] = policy

    def _inners(self) -> list[Any]:
        return _inside(self.inner_optimizer)

    def _add_state(self, name: str, value: float, dtype: str) -> keras.Variable:
        """An optimizer inside saves it with its own, so that all of it loads or none does."""
        inner = self._inners()[0]
        with replicas.scope_of(inner):
            variable = self.add_variable((), keras.initializers.Constant(value), dtype, name=name)

        def initial() -> tf.Tensor:
            return tf.constant(self._policy.initial_scale if name == _OWN[0] else 0, dtype)

        inner._get_state().share(name, variable.value, initial)
        inner._restore.fill_extras([name])
        return variable

    @property
    def _dynamic_scale(self) -> DynamicScale:
        return loss_scale.dynamic_scale(self._policy, [getattr(self, name) for name in _OWN])

    @property
    def iterations(self) -> keras.Variable:
        """Those of the optimizer inside, which an older Keras's wrapper does not show."""
        return self.inner_optimizer.iterations

    def build(self, var_list: Iterable[Any]) -> None:
        self.inner_optimizer.build(list(var_list))
        self.built = self.inner_optimizer.built

    def scale_loss(self, loss: Any) -> Any:
        """Multiplies by the current scale. `apply_gradients` takes the gradients of the result.

        Args:
            loss: A scalar tensor.
        """
        return keras.ops.multiply(loss, usable(self._dynamic_scale.current()))

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Sequence[Any], trainable_variables: Iterable[Any] | None = None) -> None:
        """Takes one step with gradients of the scaled loss, and adapts the scale."""
        inner, fields = self.inner_optimizer, compat.Keras3Fields(self.inner_optimizer)
        if len(grads) == 0:
            return
        variables = None if trainable_variables is None else list(trainable_variables)
        _, finite = self._step_inside(
            grads,
            fields.trainable_variables if variables is None else variables,
            scalars.read(usable(self._dynamic_scale.current())),
            lambda bound, unscaled: bound.apply(unscaled, variables),
        )
        if not isinstance(inner, Optimizer):  # which has counted a skipped step too
            counter = views.local(fields.counter.value)
            counter.assign_sub(tf.cast(~finite, counter.dtype))
        self.built = inner.built

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Any]]) -> keras.Variable:
        super().apply_gradients(grads_and_vars)
        return self.iterations

    def set_weights(self, weights: Iterable[Any]) -> None:
        variables = [variable.value for variable in self.variables]
        positional.assign_in_order(
            self._inners()[0]._get_state(), variables, saving.as_arrays(weights)
        )

    def checkpoint_children(self, exporting: bool) -> dict[str, Any]:
        inners = [] if isinstance(self.inner_optimizer, Optimizer) else self._inners()
        return {"inner_optimizer": self.inner_optimizer} | {
            f"inner_{k}": o for k, o in enumerate(inners)
        }

    def restored_child(self, name: str, children: Mapping[str, Any]) -> Any:
        if name.startswith(trackables.PREFIX):  # of an optimizer that had no wrapper
            return self._inners()[0].restored_child(name, {})
        return children.get(name)

    def save_own_variables(self, store: Any) -> None:
        """Keras saves the optimizer inside by itself, and that holds the scale."""

    def load_own_variables(self, store: Mapping[str, Any]) -> None:
        """The state of an optimizer that had no wrapper lies here, and the one inside reads it."""
        names = list(store.keys())
        if names and saving.MANIFEST not in names:
            message = (
                "Skipping the loss scale, because tf_optim.LossScaleOptimizer did not save it."
            )
            warnings.warn(message, stacklevel=2)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | dataclasses.asdict(self._policy)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Any:
        """Also takes the config of Keras's wrapper, whose stock optimizer becomes ours."""
        values = dict(config)
        inner = values.pop("inner_optimizer")
        is_multi = inner["class_name"] == "MultiOptimizer" and not inner.get("registered_name")
        revive = keras.optimizers.deserialize if is_multi else Identifiers("keras3").deserialize
        if not values.pop("dynamic", True):  # of tf_keras's wrapper
            raise ValueError("Under Keras 3, a fixed loss scale is `loss_scale_factor`.")
        return cls(revive(inner, custom_objects), **values)


def _inside(optimizer: Any) -> list[Any]:
    """The optimizers of a Keras `MultiOptimizer`, or else the one that is given."""
    if type(optimizer).__name__ != "MultiOptimizer" or isinstance(optimizer, Optimizer):
        return [optimizer]
    if not optimizer.optimizers:
        raise ValueError("Build a MultiOptimizer whose map is a function before you wrap it.")
    return list(optimizer.optimizers)
