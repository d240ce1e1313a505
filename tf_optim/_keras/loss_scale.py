"""What both front ends' loss-scaling wrappers have in common."""

from typing import Any

from tf_optim._keras import arguments
from tf_optim._keras.optimizer import Optimizer

DOC = """Scales the loss so that float16 gradients neither underflow nor overflow.

It subclasses the stock wrapper, so `compile` does not wrap it again. Unscaling and the overflow
check are part of the fused step, and see the gradients of all replicas. A step that overflows
changes nothing but the scale and `skipped_steps`. The methods and settings of the optimizer inside
can be used on the wrapper.

Args:
    inner_optimizer: A tf_optim optimizer.
    initial_scale: The first scale.
    dynamic_growth_steps: The scale grows after this many finite steps in a row.
    growth_ratio: By this factor, unless it would become infinite.
    backoff_steps: The scale falls after this many steps that overflow, in a row or not.
    backoff_ratio: By this factor, down to 1.
"""

_FORWARDED = (
    "active_backend",
    "averaged_weights",
    "exclude_from_weight_decay",
    "finalize_variable_values",
    "gate",
    "grad_norm",
    "read_state",
    "set_lr_scale",
    "skipped_steps",
    "summary",
)


def check_inner(inner: Any, front_end: type[Optimizer]) -> None:
    if not isinstance(inner, front_end):
        package = front_end.__module__.rpartition(".")[0]
        raise ValueError(
            f"`inner_optimizer` must be an optimizer from {package}. "
            f"Received: {inner!r}. `tf_optim.from_keras` converts a stock one."
        )
    if inner._engine.options.loss_scale_factor is not None:
        raise ValueError("The wrapper's scale replaces `loss_scale_factor`. Give only one.")
    if inner._engine.options.skip_nonfinite is False:
        raise ValueError(
            "A loss scaler must skip steps that overflow: drop `skip_nonfinite=False`."
        )


class Forwarding:
    """Makes the wrapper offer what the optimizer inside does."""

    inner_optimizer: Optimizer

    def _is_inner_setting(self, name: str) -> bool:
        inner = vars(self).get("inner_optimizer") or vars(self).get("_optimizer")
        return isinstance(getattr(type(inner), name, None), arguments.Setting)

    def __getattribute__(self, name: str) -> Any:
        if name in _FORWARDED or (name[0] != "_" and self._is_inner_setting(name)):
            return getattr(self.inner_optimizer, name)
        return super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_inner_setting(name):
            setattr(self.inner_optimizer, name, value)
        else:
            super().__setattr__(name, value)


def unwrapped(optimizer: Any) -> Optimizer:
    """The tf_optim optimizer inside any loss-scaling wrapper."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    if not isinstance(inner, Optimizer):
        raise ValueError(f"This needs a tf_optim optimizer. Received: {inner!r}")
    return inner


def current_scale(optimizer: Any) -> float | None:
    """The factor by which the loss is multiplied, in any wrapper or none."""
    if hasattr(type(optimizer), "loss_scale"):  # tf_keras's wrappers
        return float(optimizer.loss_scale)
    if isinstance(optimizer, Optimizer):
        return optimizer._engine.options.loss_scale_factor
    return float(optimizer.scale_loss(1.0))
