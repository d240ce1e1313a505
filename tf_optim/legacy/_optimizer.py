"""The adapter for OptimizerV2."""

import copy
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_optim._base import compat, replicas, scalars, views
from tf_optim._checkpoint import saving, snapshot
from tf_optim._config.arguments import Pairs
from tf_optim._keras import config, extension_points, transformers
from tf_optim._keras.base import OptimizerBase
from tf_optim._rules.custom import CustomRule
from tf_optim._state import state
from tf_optim._state.state import LEARNING_RATE, Initial
from tf_optim._step import gradients
from tf_optim.legacy._keras import OptimizerV2, keras
from tf_optim.legacy._subclasses import Subclassing

_CLIPS = ("clipnorm", "clipvalue", "global_clipnorm")
_NO_ZERO_EPSILON = ("adamax", "adadelta", "nadam")  # whose stock class takes 0 for None
_SUMMED_BY_CALLER = (
    "`experimental_aggregate_gradients=False`, which tf_keras's LossScaleOptimizer passes and "
    "tf_optim's does not,"
)


class Optimizer(Subclassing):
    """The base of every optimizer, and of one that you write in Python.

    Write a subclass as for `OptimizerV2`: hyperparameters with `_set_hyper`, slots in
    `_create_slots`, and the update in `_resource_apply_dense` and `_resource_apply_sparse`. It then
    has groups, `lr_map`, accumulation, skipping and the average, and its state is saved with its
    variables. `help(tf_optim.legacy.Adam)` lists the arguments.
    """

    _HAS_AGGREGATE_GRAD = True
    _front_end, _keras, _points = "legacy", keras, extension_points.V2
    _trailing = ("name",)
    _only_here = ("gradient_aggregator",)
    _stock_settings, _left_to_callers = _CLIPS, ()
    _untracked = ("base_optimizer",)  # of Keras's wrapper, for checkpoints of TensorFlow 2.3
    _shown_iterations: tf.Variable | None = None
    _built_by_loader = False
    gradient_aggregator: Any

    def __init__(
        self,
        name: str,
        gradient_aggregator: Callable[[Pairs], Pairs] | None = None,
        gradient_transformers: Sequence[Callable[[Pairs], Pairs]] | None = None,
        **options: Any,
    ) -> None:
        self._construct(locals())

    def _with_old_spellings(self, given: dict[str, Any]) -> dict[str, Any]:
        epsilon = given.get("epsilon", True)
        if epsilon is None or (scalars.is_zero(epsilon) and self._rule.family in _NO_ZERO_EPSILON):
            given["epsilon"] = keras.backend.epsilon()
        if "lr" in given["options"]:
            warnings.warn("The `lr` argument is deprecated; use `learning_rate`.", stacklevel=4)
            given["options"] = dict(given["options"])
            given[LEARNING_RATE] = given["options"].pop("lr")
        return given

    def _start_stock_base(self, learning_rate: Any, values: Mapping[str, Any]) -> None:
        name = values.get("name") or type(self).__name__
        OptimizerV2.__init__(self, name)
        fields = compat.V2Fields(self)
        fields.wrapped = False
        self.__dict__["_default_aggregator"] = self.gradient_aggregator
        self.gradient_aggregator = values.get("gradient_aggregator") or self.gradient_aggregator
        if learning_rate is not None:
            fields.hypers[LEARNING_RATE] = learning_rate

    def _attach(self) -> None:
        super()._attach()
        self._list_hypers()
        # The stock class's `_prepare_local` reads these.
        for attribute, name in compat.V2_ATTRIBUTES.items():
            if name in self._config.names():
                self.__dict__[attribute] = self._config.get(name)

    def _has_functions(self, name: str) -> bool:
        if name == "gradient_aggregator":
            return self.gradient_aggregator is not self._default_aggregator
        return super()._has_functions(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "gradient_transformers":
            value = transformers.check(value)
        super().__setattr__(name, value)
        # Wrappers such as Addons' Lookahead give the optimizer inside their own counter.
        is_counter = name == compat.V2Fields.COUNTER and value is not None
        if is_counter and "_restore" in vars(self) and self._restore.state.shared:
            self._restore.state.share(state.ITERATIONS, value)

    def _own_name(self) -> str:
        return compat.V2Fields(self).name

    def _share_learning_rate_of(self, inner: OptimizerBase) -> None:
        compat.V2Fields(self).hypers = compat.V2Fields(inner).hypers

    def _new_variable(
        self, name: str, initial: Initial, shape: tuple[int, ...], dtype: tf.DType
    ) -> tf.Variable:
        return self._plain_variable(name, initial, dtype)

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
        needs_rate = options.weight_decay, options.decay, options.warmup_steps
        if LEARNING_RATE not in hypers and (options.all_groups or any(needs_rate)):
            raise ValueError(
                f'{type(self).__name__} has no hyperparameter "learning_rate", so groups, '
                "`lr_map`, decay and a warm-up have no rate to act on."
            )
        return hypers.get(LEARNING_RATE, 1.0)

    def _call_schedule(self, schedule: Any, iterations: tf.Tensor) -> tf.Tensor:
        return schedule(tf.cast(iterations, tf.float32))

    def _has_stock_wrapper(self) -> bool:
        return compat.V2Fields(self).wrapped and not self._in_own_wrapper

    def _is_mixed_float16(self) -> bool:
        return keras.mixed_precision.global_policy().name == "mixed_float16"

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
                self._shown_iterations = self._plain_variable("shown_iter", first, tf.int64)
        return self._shown_iterations

    @iterations.setter
    def iterations(self, variable: tf.Variable) -> None:
        OptimizerV2.iterations.fset(self, variable)

    @tf.autograph.experimental.do_not_convert
    def build(self, var_list: Iterable[Any]) -> None:
        """Creates the state of those that have none yet, and resolves their groups."""
        self._create_all_weights(list(var_list))
        self._store(_built_by_loader=False)

    def _create_all_weights(self, var_list: Iterable[Any]) -> None:
        """Beside `build`, it is `load_model` that calls this, and then `set_weights`."""
        variables = list(var_list)
        with self._lock:
            self._create_hypers()
            Subclassing._create_slots(self, variables)
            self._create_subclass_slots(variables)
        self._store(_built_by_loader=True)

    def _maybe_build(self, variables: Sequence[Any]) -> None:
        with self._lock:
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
        grads: Sequence[Any]
        grads, variables = zip(*pairs, strict=True)
        self._maybe_build(variables)
        divisor = self._config.options.loss_scale_factor or 1.0
        with tf.name_scope(name or compat.V2Fields(self).name):
            if experimental_aggregate_gradients and self._sees_gradients:
                grads, variables = self._aggregated(
                    gradients.unscaled(grads, variables, divisor), variables
                )
                divisor = 1.0
            elif experimental_aggregate_gradients:
                grads = self._summed(grads, variables)
            elif replicas.count() > 1:
                self._config.options.check_micro_steps_are_summed(_SUMMED_BY_CALLER)
            step, shown = self._transformed(grads, variables, divisor), self.iterations
            counter = self._update_counter()

            def run() -> None:
                with tf.control_dependencies(self._hyper_checks()):
                    self._step(*step)

            op = self._as_op(run, variables)
        if not tf.compat.v1.executing_eagerly_outside_functions():
            return op
        if shown is not counter and not tf.executing_eagerly():
            return replicas.shared_op()  # like the other branch of the stock wrapper's `cond`
        return shown

    def _after_step(self) -> None:
        if self._shown_iterations is not None:
            views.local(self._shown_iterations).assign(views.local(self._update_counter()))

    def _aggregated(self, grads: Sequence[Any], variables: Sequence[Any]) -> tuple[Any, Any]:
        pairs = list(zip(grads, variables, strict=True))
        given = [pair for pair in pairs if pair[0] is not None]
        if given:
            given = list(self._aggregate(self._transform_unaggregated_gradients(given)))
        grads, variables = zip(*given, *(pair for pair in pairs if pair[0] is None), strict=True)
        self._maybe_build(variables)
        return grads, variables

    def _aggregate(self, pairs: Pairs) -> Iterable[tuple[Any, Any]]:
        options = self._config.options
        if self._has_functions("gradient_aggregator") or "_aggregate_gradients" in self._overrides:
            options.check_micro_steps_are_summed("`gradient_aggregator` or `_aggregate_gradients`")
        if not options.sums_locally:
            return self._aggregate_gradients(pairs)
        grads, variables = zip(*pairs, strict=True)
        return zip(self._summed(grads, variables), variables, strict=True)

    def _as_op(self, work: Callable[[], Any], variables: Sequence[Any]) -> tf.Operation | None:
        """A TensorFlow 1 graph orders nothing by itself, but a function within it does."""
        if tf.executing_eagerly() or tf.inside_function():
            work()
            return tf.no_op()
        self._maybe_build(variables)

        def traced() -> tf.Tensor:
            work()
            return tf.constant(0)

        return tf.group(tf.function(traced, autograph=False)())

    def __dir__(self) -> list[str]:
        # A checkpoint saves the slots of whatever lists this name, and refuses any that it has
        # already met as a child, as it has ours.
        return [name for name in super().__dir__() if name != "get_slot_names"]

    # Saving

    @property
    def weights(self) -> list[tf.Variable]:
        """There are none until the optimizer is built or loaded."""
        if not self._restore.state.shared:
            return []
        self._exchange_local_sums()
        return [v for name, v in self._saved_arrays().items() if not name.endswith(LEARNING_RATE)]

    def variables(self) -> list[tf.Variable]:
        return self.weights

    def set_weights(self, weights: Iterable[Any]) -> None:
        """Assigns a value to each of `weights`, or raises and assigns none."""
        self._set_weights_and(saving.as_arrays(weights), [])

    def _set_weights_and(self, values: list[Any], more: list[tf.Variable]) -> None:
        """`more` are a wrapper's variables, whose values come last if they are there at all."""
        loading, saved_groups = self._built_by_loader, self._saved_groups
        self._store(_built_by_loader=False)
        if not self._is_built and len(values) in (0, len(more)):
            return
        # An .h5 file has a plain list, and the config beside it says what that is.
        manifest = saved_groups.config.get("state", {}) if saved_groups else {}
        listed = [
            spec for spec in manifest.get("arrays", ()) if not spec[0].endswith(LEARNING_RATE)
        ]
        is_described = listed and len(values) - len(listed) in (0, len(more))
        if not is_described or (self._is_built and not loading):
            return self._set_weights_in_order(values, more)
        arrays = {name: value for (name, _, _), value in zip(listed, values, strict=False)}
        shared = [name for name in manifest["shared"] if name in arrays]
        saved = snapshot.parse({**manifest, "arrays": listed, "shared": shared}, arrays)
        scale = list(zip(more, values[len(listed) :], strict=False))
        for variable, value in scale:
            snapshot.check_array(variable.name, value, variable.dtype, ())
        saved.weights_loaded = loading
        self._load(saved)
        return self._get_state().execute(op for pair in scale for op in replicas.assign(*pair))

    def _set_weights_in_order(self, values: list[Any], more: list[tf.Variable]) -> None:
        own = self._get_state().variables
        variables = [v for name, v in own.items() if not name.endswith(LEARNING_RATE)]
        has_scale = more and values and values[-1].dtype.kind == "i" and not values[-1].shape
        end = len(values) - (len(more) if has_scale else 0)
        saving.assign_with_training_weights(
            self._get_state(), variables, values[:end], list(zip(more, values[end:], strict=False))
        )

    def _has_state_to_describe(self) -> bool:
        """The counters alone are among `weights`, which an .h5 file lists without names."""
        return super()._has_state_to_describe() or bool(self._restore.state.shared)

    def _state_in_config(self) -> dict[str, Any]:
        return self._manifest()

    def checkpoint_children(self, exporting: bool) -> dict[str, Any]:
        children = super().checkpoint_children(exporting)
        if exporting and self._shown_iterations is not None:
            children["shown_iterations"] = self._shown_iterations
        return children

    def __getstate__(self) -> dict[str, Any]:
        """The state waits in the copy for the variables, whether the same ones or copies."""
        fields, own, saved = compat.V2Fields(self), self._restore.state, None
        if own.shared:
            saved = self._snapshot()
            for record in saved.records:
                record.identity = record.identity.for_pickling()
        slots = {id(v) for var_state in own.var_states for v in var_state.extras.values()}
        kept = {name: value for name, value in vars(self).items() if name not in _REMADE}
        kept |= fields.without_slots([v for v in fields.own_variables if id(v) not in slots])
        if "_own_config" in kept:
            kept["_own_config"] = self._config.without_variables()
        return {"kept": kept, "saved": saved, "resolved": config.resolved(self)}

    def __setstate__(self, copied: dict[str, Any]) -> None:
        self._store(**copied["kept"])
        self._attach()
        config.take_up(self, copied["resolved"])
        if copied["saved"] is not None:
            for record in copied["saved"].records:
                record.identity = record.identity.unpickled()
            self._load(copied["saved"])

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        clone = memo[id(self)] = type(self).__new__(type(self))
        strategy = compat.strategy_of(self)
        memo[id(strategy)] = strategy
        with replicas.scope_of(self):
            clone.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return clone

    def _serialize_schedule(self, learning_rate: Any) -> Any:
        return keras.optimizers.schedules.serialize(learning_rate)

    @classmethod
    def _deserialize_schedule(cls, config: Any, custom_objects: Any) -> Any:
        # Within the load of an .h5 file, tf_keras looks for a class by `class_name` alone.
        if cls._registered_object(config.get("registered_name"), custom_objects):
            config = {**config, "class_name": config["registered_name"]}
        return keras.optimizers.schedules.deserialize(config, custom_objects=custom_objects)

    def get_config(self) -> dict[str, Any]:
        fields = compat.V2Fields(self)
        learning_rate = (
            {}
            if self._rule is CustomRule
            else {LEARNING_RATE: config.plain(self, fields.hypers[LEARNING_RATE])}
        )
        return {"name": fields.name, **learning_rate, **config.settings(self, ())}


_REMADE = (
    *("_resolver", "_restore", "_eager_steps", "_subclass_state", "_lock", "_users", "_node"),
    *("_gradient_warnings", "_saved_groups", "_is_traced"),
)
