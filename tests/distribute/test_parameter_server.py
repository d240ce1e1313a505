"""ParameterServerStrategy, with each server and the coordinator in its own process."""

import numpy as np
import tensorflow as tf

from tests import training as models
from tests.distribute.cluster import Cluster
from tests.step import scenarios
from tests.step.scenarios import BATCHES, FRONT_ENDS, by_fit, by_loop, on_one_device

# The head starts small in a model this wide, and has far to go.
WIDE = {"width": 512, "state_dtype": "int8", "learning_rate": 1e-3, "lr_map": {"head": 20}}


def serve():
    """Importing this module has imported tf_optim, which a server needs to know the ops."""
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    tf.distribute.Server(
        resolver.cluster_spec(), resolver.task_type, resolver.task_id, protocol="grpc"
    ).join()


def connect(shards=1):
    partitioner = tf.distribute.experimental.partitioners.FixedShardsPartitioner(shards)
    return tf.distribute.ParameterServerStrategy(
        tf.distribute.cluster_resolver.TFConfigClusterResolver(),
        partitioner if shards > 1 else None,
    )


def schedule(name, strategy, steps, **options):
    """Returns the last state, and each step's loss."""
    model, optimizer = scenarios.create(name, strategy, **options)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)

    @tf.function(autograph=False)
    def step(ids, targets):
        return strategy.run(lambda: models.train_step(model, optimizer, ids, targets))

    batches = list(zip(*(np.split(x, BATCHES) for x in models.make_data(BATCHES)), strict=True))
    losses = [coordinator.schedule(step, batches[k % BATCHES]) for k in range(steps)]
    coordinator.join()
    return models.snapshot(model, optimizer), coordinator.fetch(losses)


def coordinate_one_worker():
    strategy = connect()
    results = {"fit": by_fit("legacy", strategy)}
    for name in FRONT_ENDS:
        results[name], _ = schedule(name, strategy, BATCHES)
    sharded = connect(shards=2)
    model, _ = scenarios.create("legacy", sharded)
    results["shards"] = [variable.device for variable in model.trainable_variables]
    results["sharded fit"] = by_fit("legacy", sharded)
    results["sharded loop"], _ = schedule("legacy", sharded, BATCHES)
    return results


def coordinate_two_workers():
    strategy = connect()
    return [schedule(name, strategy, 30 * BATCHES, **WIDE) for name in FRONT_ENDS]


def run(folder, coordinate, workers):
    with Cluster(folder, chief=1, worker=workers, ps=2) as cluster:
        cluster.start("ps", serve)
        cluster.start("worker", serve)
        cluster.start("chief", coordinate)
        return cluster.results("chief")[0]


def test_one_worker_equals_one_device(tmp_path):
    results = run(tmp_path, coordinate_one_worker, workers=1)
    looped = {name: on_one_device(by_loop, name) for name in FRONT_ENDS}
    for name in FRONT_ENDS:
        models.assert_close(results[name], looped[name])
    fitted = on_one_device(by_fit, "legacy")
    models.assert_close(results["fit"], fitted)
    assert len(results["shards"]) == 9
    assert len(set(results["shards"])) == 2
    models.assert_close(results["sharded fit"], fitted)
    models.assert_close(results["sharded loop"], looped["legacy"])


def test_two_workers_converge(tmp_path):
    for state, losses in run(tmp_path, coordinate_two_workers, workers=2):
        assert all(np.isfinite(value).all() for value in state.values())
        assert np.mean(losses[-BATCHES:]) < 0.1 * np.mean(losses[:BATCHES])
