"""The adapter for OptimizerV2."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_optim._base import compat, replicas, scalars, views
from tf_optim._config.arguments import Pairs
from tf_optim._config.options import CLIPS
from tf_optim._keras import config, extension_points, stock_configs
from tf_optim._keras.base import OptimizerBase
from tf_optim._rules.custom import CustomRule
from tf_optim._state.state import LEARNING_RATE
from tf_optim.legacy._keras import OptimizerV2, keras
from tf_optim.legacy._subclasses import Subclassing

# The stock classes of these take an epsilon of 0 for None.
_STOCK_FAMILIES = ("adam", "adamax", "adadelta", "adagrad", "nadam", "rmsprop")


class Optimizer(Subclassing):
    """The base of every optimizer, and of one that you write in Python.

    Write a subclass as for `OptimizerV2`: hyperparameters with `_set_hyper`, slots in
    `_create_slots`, and the update in `_resource_apply_dense` and `_resource_apply_sparse`. It then
    has groups, `lr_map`, accumulation, skipping and the average, and its state is saved with its
    variables.
    """

    _HAS_AGGREGATE_GRAD = True
    _front_end, _points = "legacy", extension_points.V2
    _trailing = ("name",)
    _only_here = {"gradient_aggregator": None}
    _stock_settings, _left_to_callers = (*CLIPS, *config.FUNCTIONS), ()
    _untracked = ("base_optimizer",)  # of Keras's wrapper, for checkpoints of TensorFlow 2.3
    _shown_iterations: tf.Variable | None = None

    def __init__(
        self,
        name: str,
        gradient_aggregator: Callable[[Pairs], Pairs] | None = None,
        gradient_transformers: Sequence[Callable[[Pairs], Pairs]] | None = None,
        **options: Any,
    ) -> None:
        self._construct(locals())

    def _as_in_family(self, given: dict[str, Any]) -> dict[str, Any]:
        family, epsilon = self._rule.family, given.get("epsilon", True)
        if epsilon is None or (scalars.is_zero(epsilon) and family in _STOCK_FAMILIES):
            given["epsilon"] = keras.backend.epsilon()
        for name, value in stock_configs.v2_forms(family, given.get("momentum", 0.0)).items():
            holder = given if name in given else given["options"]
            if holder.get(name) is None:
                holder[name] = value
        return super()._as_in_family(given)

    def _start_stock_base(self, learning_rate: Any, values: Mapping[str, Any]) -> None:
        name = values.get("name") or type(self).__name__
        OptimizerV2.__init__(self, name)
        fields = compat.V2Fields(self)
        fields.wrapped = False
        self._store(_aggregator=values.get("gradient_aggregator"))
        if learning_rate is not None:
            fields.hypers[LEARNING_RATE] = learning_rate

    def _attach(self) -> None:
        super()._attach()
        self._list_hypers()
        # The stock class's `_prepare_local` reads these.
        for attribute, name in compat.V2_ATTRIBUTES.items():
            if name in self._config.names():
                self.__dict__[attribute] = self._config.get(name)

    def _own_name(self) -> str:
        return compat.V2Fields(self).name

    def _share_learning_rate_of(self, inner: OptimizerBase) -> None:
        is_v2 = isinstance(inner, OptimizerV2)
        compat.V2Fields(self).hypers = compat.V2Fields(inner).hypers if is_v2 else {}

    def _run_in_session(self, ops: list[tf.Operation]) -> None:
        compat.V2Fields(self).session(keras).run(ops)

    def _current(self, value: Any) -> float:
        if tf.compat.v1.executing_eagerly_outside_functions():
            return super()._current(value)
        return float(keras.backend.get_value(value() if callable(value) else value))

    def _update_counter(self) -> tf.Variable:
        fields = compat.V2Fields(self)
        if fields.counter is None:
            with compat.outside_traces(), replicas.scope_of(self):
                fields.counter = self._plain_variable("iter", 0, tf.int64)
            for inner in self._sharing_iterations():
                setattr(inner, fields.COUNTER, fields.counter)
        return fields.counter

    def _lr_source(self) -> Any:
        self._create_hypers()
        hypers, options = compat.V2Fields(self).hypers, self._config.options
        needs_lr = options.weight_decay, options.decay, options.warmup_steps
        if LEARNING_RATE not in hypers and (options.all_groups or any(needs_lr)):
            raise ValueError(
                f'{type(self).__name__} has no hyperparameter "learning_rate", so groups, '
                "`lr_map`, decay and a warm-up have no learning rate to act on."
            )
        return hypers.get(LEARNING_RATE, 1.0)

    def _call_schedule(self, schedule: Any, iterations: tf.Tensor) -> tf.Tensor:
        return schedule(tf.cast(iterations, tf.float32))

    def _has_stock_wrapper(self) -> bool:
        return compat.V2Fields(self).wrapped and not self._in_own_wrapper

    # OptimizerV2's interface

    @property
    def iterations(self) -> tf.Variable:
        """The number of real updates, which leaves out micro-steps and skipped steps."""
        counter = self._update_counter()
        if not self._has_stock_wrapper():
            return counter
        # The stock wrapper adds 1 to this variable whenever it skips a step, which would upset
        # the bias correction and the start of the average. It gets a copy, which each step resets.
        if self._shown_iterations is None:
            with compat.outside_traces(), replicas.scope_of(self):
                first = counter.numpy() if tf.executing_eagerly() else 0
                self._store(_shown_iterations=self._plain_variable("shown_iter", first, tf.int64))
        return self._shown_iterations

    @iterations.setter
    def iterations(self, variable: tf.Variable) -> None:
        OptimizerV2.iterations.fset(self, variable)

    @tf.autograph.experimental.do_not_convert
    def build(self, var_list: Iterable[Any]) -> None:
        """Creates the state of those that have none yet, and resolves their groups."""
        self._create_all_weights(list(var_list))

    def _create_all_weights(self, var_list: Iterable[Any]) -> None:
        variables = list(var_list)
        with self._thread_lock:
            self._create_hypers()
            Subclassing._create_slots(self, variables)
            self._create_subclass_slots(variables)

    def _maybe_build(self, variables: Sequence[Any]) -> None:
        with self._thread_lock:
            if self._restore.state.unknown(variables):
                self.build(variables)
            self._check_hypers()

    def _transform_loss(self, loss: tf.Tensor) -> tf.Tensor:
        return self.scale_loss(loss)

    def get_gradients(self, loss: tf.Tensor, params: Any) -> list[tf.Tensor]:
        return super().get_gradients(self.scale_loss(loss), params)

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        name: str | None = None,
        experimental_aggregate_gradients: bool = True,
    ) -> Any:
        """Takes one step. It returns `iterations`, or in a TensorFlow 1 graph the op to run."""
        pairs = list(grads_and_vars)
        if not pairs:
            return tf.no_op()
        with tf.name_scope(name or compat.V2Fields(self).name):
            step, shown = (
                self._prepared(pairs, not experimental_aggregate_gradients),
                self.iterations,
            )
            counter = self._update_counter()

            def run() -> None:
                with tf.control_dependencies(self._hyper_checks()):
                    self._step(*step)

            op = self._as_op(run, step[1])
        if not tf.compat.v1.executing_eagerly_outside_functions():
            return op
        if shown is not counter and not tf.executing_eagerly():
            return replicas.shared_op()  # like the other branch of the stock wrapper's `cond`
        return shown

    def _after_step(self) -> None:
        if self._shown_iterations is not None:
            views.local(self._shown_iterations).assign(views.local(self._update_counter()))

    def _aggregate(self, pairs: Pairs) -> Iterable[tuple[Any, Any]]:
        return self._sum_by("_aggregate_gradients", self._transform_unaggregated_gradients(pairs))

    def _as_op(self, work: Callable[[], Any], variables: Sequence[Any]) -> tf.Operation | None:
        """A TensorFlow 1 graph orders nothing by itself."""
        if tf.executing_eagerly() or tf.inside_function():
            work()
            return tf.no_op()
        self._maybe_build(variables)
        return compat.inlined_in_order(work)

    def __dir__(self) -> list[str]:
        # A checkpoint saves the slots of whatever lists this name, and refuses any that it has
        # already met as a child, as it has ours.
        return [name for name in super().__dir__() if name != "get_slot_names"]

    # Saving

    @property
    def weights(self) -> list[tf.Variable]:
        """There are none until the optimizer is built or loaded."""
        return self._weight_list() if self._restore.state.shared else []

    def variables(self) -> list[tf.Variable]:
        return self.weights

    def checkpoint_children(self, exporting: bool) -> dict[str, Any]:
        children = super().checkpoint_children(exporting)
        if exporting and self._shown_iterations is not None:
            children["shown_iterations"] = self._shown_iterations
        return children

    def _stock_fields_of_copy(self, slots: set[int]) -> dict[str, Any]:
        fields = compat.V2Fields(self)
        return fields.without_slots([v for v in fields.own_variables if id(v) not in slots])

    def get_config(self) -> dict[str, Any]:
        fields = compat.V2Fields(self)
        learning_rate = (
            {}
            if self._rule is CustomRule
            else {LEARNING_RATE: config.plain(self, fields.hypers[LEARNING_RATE])}
        )
        return {"name": fields.name, **learning_rate, **config.settings(self, ())}
