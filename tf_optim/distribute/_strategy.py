"""TensorFlow's strategy for several workers, with the answers that Keras 3 needs from it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_optim._base import front_ends, replicas
from tf_optim.distribute import _inputs, _shares


class MultiWorkerMirroredStrategy(tf.distribute.MultiWorkerMirroredStrategy, replicas.Unanimous):
    """The stock strategy, under which Keras 3's `fit`, `evaluate` and `predict` equal one device.

    It takes the stock arguments, and works with any optimizer. Create it before any other use of
    TensorFlow. Custom loops and tf_keras behave as under the stock class, except that `reduce` also
    takes nests, and scalars along axis 0.

    Args:
        cluster_resolver: Describes the cluster. None reads `TF_CONFIG`.
        communication_options: A `tf.distribute.experimental.CommunicationOptions`.

    Examples:
        >>> strategy = tf_optim.distribute.MultiWorkerMirroredStrategy()  # doctest: +SKIP
        >>> with strategy.scope():  # doctest: +SKIP
        ...     model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
        ...     model.compile(tf_optim.AdamW(), "mse")
    """

    has_run_a_model = False
    # The latest step's logs, each with its value over all the samples if that is known.
    _logs: Sequence[tuple[Any, Any]] = ()

    def experimental_distribute_dataset(
        self, dataset: tf.data.Dataset, options: tf.distribute.InputOptions | None = None
    ) -> Any:
        """Divides each of the dataset's batches among the replicas."""
        if not (front_ends.has_keras3() and tf.executing_eagerly()):
            return super().experimental_distribute_dataset(dataset, options)
        distributed = super().experimental_distribute_dataset(_inputs.in_order(dataset), options)
        return _inputs.Dataset(distributed, dataset.element_spec, self)

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        options: tf.distribute.RunOptions | None = None,
    ) -> Any:
        """Calls `fn` on each replica. A Keras 3 model's step counts by its share of the batch."""
        model = _model_of(fn)
        self.has_run_a_model |= model is not None
        if model is None or len(args) != 1 or kwargs or self.num_replicas_in_sync == 1:
            return super().run(fn, args, kwargs, options)
        if tuple(map(int, keras.__version__.split(".")[:2])) < (3, 8):
            raise RuntimeError(
                f"Keras {keras.__version__} does not scale the loss for a strategy, so its `fit` "
                "on several workers would not equal one device. Install Keras 3.8 or later."
            )
        with _shares.weighted(fn, model) as step, self.agreeing_on_overflow():
            logs = super().run(step, args, kwargs, options)
        self._logs = [(value, None) for value in tf.nest.flatten(logs)]
        if not isinstance(logs, dict):
            return logs
        whole = self._whole_logs(model, logs)
        logs = logs | tf.nest.map_structure(self._on_each_replica, whole)
        known = {
            key: whole.get(key, tf.nest.map_structure(lambda _: None, logs[key])) for key in logs
        }
        self._logs = list(zip(tf.nest.flatten(logs), tf.nest.flatten(known), strict=True))
        return logs

    def _whole_logs(self, model: Any, logs: dict[str, Any]) -> dict[str, Any]:
        """The metrics among the logs. The mean of replicas' results is not that of all samples."""
        with self.scope():
            whole = model.get_metrics_result()
        if whole.keys() == logs.keys():  # Keras then takes them for the metrics too
            return whole
        # A step with logs of its own may also give another value under a metric's name.
        shared = {key: logs[key] for key in logs if key in whole and tf.is_tensor(whole[key])}

        @tf.autograph.experimental.do_not_convert
        def differences(own: dict[str, Any]) -> dict[str, Any]:
            results = model.get_metrics_result()
            pairs = {key: (tf.cast(own[key], results[key].dtype), results[key]) for key in own}
            return {key: tf.reduce_sum(tf.abs(a - b)) for key, (a, b) in pairs.items()}

        found = {}
        for key, difference in super().run(differences, (shared,)).items():
            is_metric = tf.equal(super().reduce("SUM", difference, None), 0)
            mean = tf.cast(super().reduce("MEAN", logs[key], None), whole[key].dtype)
            found[key] = tf.where(is_metric, whole[key], mean)
        return found

    def _on_each_replica(self, value: Any) -> Any:
        return self.experimental_distribute_values_from_function(lambda _: value)

    def reduce(self, reduce_op: Any, value: Any, axis: Any) -> Any:
        """Reduces each part of `value` over the replicas, and along `axis` if it has any.

        Keras asks for the "MEAN" of a first batch to learn its shapes, and gets only those.
        """
        shapes = (
            _inputs.shapes_to_build_from(value) if (reduce_op, axis) == ("MEAN", None) else None
        )
        if shapes is not None:
            return shapes
        return tf.nest.map_structure(lambda part: self._reduced(reduce_op, part, axis), value)

    def _reduced(self, reduce_op: Any, value: Any, axis: Any) -> Any:
        for log, whole in self._logs:
            if log is value and reduce_op == "MEAN":  # a log has no batch axis
                return super().reduce(reduce_op, value, None) if whole is None else whole
        first = self.experimental_local_results(value)[0]
        if axis == 0 and tf.is_tensor(first) and first.shape.rank == 0:
            axis = None
        return super().reduce(reduce_op, value, axis)


def _model_of(function: Any) -> Any:
    """The Keras 3 model whose training or test step this is, if it is one."""
    model: Any = getattr(function, "__self__", None)
    is_model = front_ends.has_keras3() and isinstance(model, keras.Model)
    return model if is_model and function in (model.train_step, model.test_step) else None
