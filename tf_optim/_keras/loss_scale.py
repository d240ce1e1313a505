"""What the adapters' loss-scaling wrappers have in common."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_optim._base import checks, compat, replicas, scalars, views
from tf_optim._base.scalars import Scalar
from tf_optim._keras import descriptors
from tf_optim._keras.optimizer import Optimizer
from tf_optim._step import gradients, loss_scale
from tf_optim._step.loss_scale import DynamicScale, LossScaling, Policy

DOC = """Scales the loss so that float16 gradients neither underflow nor overflow.

It subclasses the stock wrapper, so `compile` does not wrap it again. Unscaling and the overflow
check are part of the fused step, and see the gradients of all replicas. A step that overflows
changes nothing but the scale and `skipped_steps`. The methods and settings of the optimizer inside
can be used on the wrapper. Under accumulation each micro-step counts as a step, and any change of
the scale clears both counts below.

Args:
    inner_optimizer: A tf_optim optimizer.
    initial_scale: The first scale.
    dynamic_growth_steps: The scale grows after this many finite steps in a row.
    growth_ratio: The factor by which it grows, unless it would become infinite.
    backoff_steps: The scale falls after this many steps that overflow, in a row or not.
    backoff_ratio: The factor by which it falls, down to 1.

Examples:
    >>> optimizer = tf_optim.LossScaleOptimizer(tf_optim.AdamW(global_clipnorm=1.0))
    >>> model.compile(optimizer, "mse")  # for a model under the "mixed_float16" policy

References:
    - Micikevicius et al. 2017, Mixed Precision Training. arXiv:1710.03740
"""

_FORWARDED = (
    *("active_backend", "averaged_weights", "exclude_from_weight_decay", "gate", "grad_norm"),
    *("finalize_variable_values", "read_state", "set_lr_scale", "skipped_steps", "summary"),
    *("flush", "gradient_norms"),
)
_POLICY = checks.field_names(Policy)


def check_inner(inner: Any, front_end: type[Optimizer]) -> None:
    if not isinstance(inner, front_end):
        package = front_end.__module__.rpartition(".")[0]
        cure = "`tf_optim.from_keras` converts a stock one."
        if isinstance(inner, Optimizer):
            cure = "Take the LossScaleOptimizer from the same package as the optimizer."
        raise ValueError(
            f"`inner_optimizer` must be an optimizer from {package}. Received: {inner!r}. {cure}"
        )


def enclose(inner: Optimizer) -> None:
    """From now on `inner` refuses settings that a loss scaler cannot work with."""
    inner._store(_in_own_wrapper=True)
    try:
        inner._check_options(inner._config.options)
    except ValueError:
        inner._store(_in_own_wrapper=False)
        raise


class Wrapper:
    """Makes the wrapper offer what the optimizer inside does, and its policy as attributes."""

    inner_optimizer: Any
    _policy: Policy
    _dynamic_scale: Any

    def _is_inner_setting(self, name: str) -> bool:
        held = vars(self)
        inner = held.get("inner_optimizer") or held.get(compat.V2WrapperFields.INNER)
        return isinstance(inspect.getattr_static(type(inner), name, None), descriptors.Setting)

    def __getattribute__(self, name: str) -> Any:
        if name in _FORWARDED or (name[0] != "_" and self._is_inner_setting(name)):
            return getattr(self.inner_optimizer, name)
        if name in _POLICY and "_policy" in vars(self) and self._dynamic_scale is not None:
            return getattr(self._policy, name)
        return super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_inner_setting(name):
            setattr(self.inner_optimizer, name, value)
        elif name in _POLICY and "_policy" in vars(self):
            self._set_policy(name, value)
        else:
            super().__setattr__(name, value)

    def _set_policy(self, name: str, value: Any) -> None:
        if self._dynamic_scale is None:
            raise ValueError(f"With `dynamic=False` the scale is fixed, so `{name}` cannot be set.")
        policy, inner = dataclasses.replace(self._policy, **{name: value}), self._inners()[0]
        if name == "initial_scale":
            if inner._current(inner._update_counter()) or inner._current(inner.skipped_steps):
                raise ValueError("`initial_scale` is only where the scale starts, and it has.")
            inner._get_state().execute(
                replicas.assign(self._dynamic_scale.scale, policy.initial_scale)
            )
        else:
            inner._warn_if_traced(name)
        self.__dict__["_policy"] = policy

    def _inners(self) -> list[Optimizer]:
        return [self.inner_optimizer]

    def reset_state(self, match: Any = None) -> None:
        """Resets the optimizer inside, and without `match` the scale too.

        Args:
            match: As for `Group`.
        """
        for inner in self._inners():
            inner.reset_state(match)
        if match is None and self._dynamic_scale is not None:
            pairs = zip(self._dynamic_scale[1:], (self._policy.initial_scale, 0, 0), strict=True)
            ops = [op for variable, value in pairs for op in replicas.assign(variable, value)]
            self._inners()[0]._get_state().execute(ops)

    def _step_inside(
        self,
        grads: Sequence[Any],
        variables: Sequence[Any],
        divisor: Scalar,
        apply: Callable[[Any, Sequence[Any]], Any],
        summed: bool = False,
    ) -> tuple[Any, Any]:
        """`apply` takes the optimizer inside and the gradients.

        Returns its result, and whether the gradients were finite if that was tested here.
        """
        inner, dynamic = self.inner_optimizer, self._dynamic_scale
        if isinstance(inner, Optimizer) and not inner._sees_gradients:
            return apply(inner._bind(loss_scaling=LossScaling(divisor, dynamic)), grads), None
        # Code that is not ours comes first. It must see true gradients, and may hide an overflow.
        scaling = loss_scale.with_finite_test(LossScaling(), grads, summed)
        if isinstance(inner, Optimizer):
            inner = inner._bind(loss_scaling=scaling)
        else:  # Keras's MultiOptimizer, whose optimizers each skip a gradient of NaN
            divisor = scalars.select(scaling.finite, divisor, math.nan)
        result = apply(inner, gradients.unscaled(grads, variables, divisor))
        if dynamic and not replicas.is_bystander(dynamic.scale):
            writes = [variable.assign(value) for variable, value in dynamic.after(scaling.finite)]
            result = tf.group(result, writes) if isinstance(result, tf.Operation) else result
        return result, scaling.finite


def dynamic_scale(policy: Policy, variables: Sequence[Any]) -> DynamicScale:
    return DynamicScale(policy, *map(views.unwrap, variables))


def unwrapped(optimizer: Any) -> Optimizer:
    """The tf_optim optimizer inside any loss-scaling wrapper."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    if not isinstance(inner, Optimizer):
        raise ValueError(
            f"This needs a tf_optim optimizer. Received: {inner!r}. If the model has several, "
            "give the callback one as `optimizer=`."
        )
    return inner


def current_scale(optimizer: Any) -> float | None:
    """The factor by which the loss is multiplied, in any wrapper or none."""
    if hasattr(type(optimizer), "loss_scale"):  # tf_keras's wrappers
        return float(optimizer.loss_scale)
    if isinstance(optimizer, Optimizer):
        return optimizer._config.options.loss_scale_factor
    return float(optimizer.scale_loss(1.0))
