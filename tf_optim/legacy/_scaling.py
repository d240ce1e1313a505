"""Dynamic loss scaling for both of tf_keras's families."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import tensorflow as tf

from tf_optim._base import checks, compat, docstrings, front_ends, scalars
from tf_optim._keras import loss_scale
from tf_optim._keras.identifiers import Identifiers
from tf_optim._step.loss_scale import DynamicScale, Policy, usable
from tf_optim.legacy._keras import keras
from tf_optim.legacy._tf_keras import TfKerasOptimizer

DOC = docstrings.merged(
    loss_scale.DOC,
    """
    As with the stock wrapper, `apply_gradients` takes what `get_unscaled_gradients` returns.
    `minimize` and `fit` leave the unscaling to the fused step. The result is of the family of
    `inner_optimizer`.

    Args:
        dynamic: False keeps the scale at `initial_scale`.
    """,
)


def stock_wrapper(family: type) -> Any:
    """The public name is a factory, which picks one of its subclasses."""
    wrappers = keras.mixed_precision.LossScaleOptimizer.__subclasses__()
    return next(cls for cls in wrappers if issubclass(cls, family))


class TfKerasWrapper(loss_scale.Wrapper):
    _front_end: ClassVar[str]
    _scale_variables: list[tf.Variable]
    dynamic: bool

    def __new__(cls, inner_optimizer: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_ours = isinstance(inner_optimizer, TfKerasOptimizer)
        if is_ours and inner_optimizer._front_end != cls._front_end:
            other = front_ends.named(inner_optimizer._front_end).LossScaleOptimizer
            return other(inner_optimizer, *args, **kwargs)
        return super().__new__(cls)

    def __init__(
        self,
        inner_optimizer: Any,
        dynamic: bool = True,
        initial_scale: float | None = None,
        dynamic_growth_steps: int | None = None,
        *,
        growth_ratio: float = Policy.growth_ratio,
        backoff_ratio: float = Policy.backoff_ratio,
        backoff_steps: int = Policy.backoff_steps,
    ) -> None:
        loss_scale.check_inner(inner_optimizer, front_ends.named(self._front_end).Optimizer)
        policy = Policy(
            Policy.initial_scale if initial_scale is None else initial_scale,
            Policy.dynamic_growth_steps if dynamic_growth_steps is None else dynamic_growth_steps,
            growth_ratio,
            backoff_ratio,
            backoff_steps,
        )
        if dynamic is False and policy != Policy(policy.initial_scale):
            raise ValueError("With `dynamic=False` the scale neither grows nor backs off.")
        loss_scale.enclose(inner_optimizer)
        super().__init__(inner_optimizer, dynamic, initial_scale, dynamic_growth_steps)  # type: ignore[call-arg]
        variables = []
        if dynamic:
            fields = compat.V2WrapperFields(self)
            variables = [*fields.scale_and_count(), fields.add_counter("bad_steps")]
        vars(self).update(_scale_variables=variables, _policy=policy)

    @property
    def _dynamic_scale(self) -> DynamicScale | None:
        variables = self._scale_variables
        return loss_scale.dynamic_scale(self._policy, variables) if variables else None

    @property
    def loss_scale(self) -> tf.Tensor:
        return self._dynamic_scale.current() if self._dynamic_scale else super().loss_scale  # type: ignore[misc]

    def build(self, var_list: Iterable[Any]) -> None:
        self.inner_optimizer.build(var_list)

    def _step(self, pairs: Any, name: str | None, aggregate: bool, divisor: Any) -> Any:
        pairs = list(pairs)
        grads, variables = zip(*pairs, strict=True) if pairs else ((), ())
        named = {} if aggregate else {"experimental_aggregate_gradients": False}

        def apply(inner: Any, unscaled: Any) -> Any:
            given = list(zip(unscaled, variables, strict=True))
            return inner.apply_gradients(given, name=name, **named)

        return self._step_inside(grads, variables, divisor, apply, summed=not aggregate)[0]

    def _minimize(
        self, loss: Any, tape: Any, name: str | None, gradients_of: Callable[..., Any]
    ) -> Any:
        """`gradients_of` takes the scaled loss and the tape."""
        if tape is None and not callable(loss):
            raise ValueError("`tape` is required when `loss` is a tensor.")
        tape = tf.GradientTape() if tape is None else tape
        scale = usable(self.loss_scale)

        def scaled_loss() -> tf.Tensor:
            value = loss() if callable(loss) else loss
            return value * tf.cast(scale, value.dtype)

        return self._step(gradients_of(scaled_loss, tape), name, True, scalars.read(scale))

    def _weight_list(self) -> list[tf.Variable]:
        """Unlike the stock wrapper's, these include the scale, so that an .h5 file keeps it."""
        return [*self.inner_optimizer.variables(), *self._scale_variables]

    def set_weights(self, weights: Iterable[Any]) -> None:
        """Also takes what the stock wrapper saved, which has no scale."""
        self.inner_optimizer._set_weights_and(list(weights), self._scale_variables)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()  # type: ignore[misc]
        return config | dataclasses.asdict(self._policy) if self.dynamic else config

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Any:
        """Also takes the config of a stock wrapper, whose stock optimizer becomes ours."""
        inner, names = config["inner_optimizer"], ("dynamic", *checks.field_names(Policy))
        if isinstance(inner, Mapping):
            inner = Identifiers(cls._front_end).deserialize(inner, custom_objects)
        return cls(inner, **{name: config[name] for name in names if name in config})
