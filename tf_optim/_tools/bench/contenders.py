"""Each function sets up one optimizer on a workload, and returns what takes a step.

All the TensorFlow contenders get the same treatment: their step is one `tf.function`, and the
gradients are tensors that it captures.
"""

import importlib
import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_optim._backends.call import Settings
from tf_optim._base import views
from tf_optim._tools.bench.workloads import Workload

THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Runner(NamedTuple):
    step: Callable[[], Any]  # returns once the step is complete
    state_bytes: Callable[[], int] | None = None


def tensorflow(
    workload: Workload,
    make: Callable[[], Any],
    mode: str = "graph",
    closed_share: float = 0.0,
    dtype: str | None = None,
) -> Runner:
    """`mode` is "graph", "xla" or "eager". `closed_share` closes that share of the gates."""
    optimizer = make()
    is_keras3 = hasattr(optimizer, "stateless_apply")
    variable = importlib.import_module("keras").Variable if is_keras3 else tf.Variable
    dtype = dtype or workload.dtype
    weights = (tf.cast(w, dtype) for w in workload.weights())
    variables = [variable(w, name=f"w{k}", dtype=dtype) for k, w in enumerate(weights)]
    gradients = [tf.cast(g, dtype) for g in workload.gradients()]
    if workload.id_count is not None:
        ids, shape = tf.constant(workload.ids()), tf.constant(workload.shapes[0])
        gradients = [tf.IndexedSlices(gradients[0], ids, shape)]
    if closed_share:
        optimizer.build(variables)
        for gate in (optimizer.gate(v) for v in variables if len(v.shape) > 1):
            ranks = np.random.default_rng(3).permutation(math.prod(gate.shape)).reshape(gate.shape)
            gate.assign((ranks >= closed_share * ranks.size).astype(np.float32))

    def apply() -> None:
        unscaled = getattr(optimizer, "get_unscaled_gradients", list)  # of tf_keras's loss scalers
        optimizer.apply_gradients(zip(unscaled(gradients), variables, strict=True))

    traced = tf.function(apply, jit_compile=mode == "xla", autograph=False)
    run = apply if mode == "eager" else traced

    def step() -> None:
        if not getattr(optimizer, "built", True):
            optimizer.build(variables)  # as `fit` does, so that the step is traced only once
        run()

    def state_bytes() -> int:
        state = optimizer.variables() if callable(optimizer.variables) else optimizer.variables
        unwrapped = map(views.unwrap, state)
        return sum(v.shape.num_elements() * v.dtype.size for v in unwrapped)

    return Runner(step, state_bytes)


def overhead(workload: Workload) -> Runner:
    """A graph that only reads the weights and the gradients, which any optimizer's must."""
    variables = [tf.Variable(w) for w in workload.weights()]
    gradients = [tf.constant(g) for g in workload.gradients()]

    @tf.function(autograph=False)
    def read() -> None:
        for variable, gradient in zip(variables, gradients, strict=True):
            variable.read_value(), tf.identity(gradient)

    return Runner(read)


def pytorch(
    workload: Workload,
    make: Callable[[Any, Any], Any],
    extras: bool = False,
    dtype: str | None = None,
) -> Runner:
    """`make` takes torch and the parameters. `extras` adds foreach clipping and averaging."""
    torch = importlib.import_module("torch")
    torch.set_num_threads(THREADS)
    stored = getattr(torch, dtype or workload.dtype)
    parameters = [torch.nn.Parameter(torch.tensor(w).to(stored)) for w in workload.weights()]
    for parameter, values in zip(parameters, workload.gradients(), strict=True):
        gradient = torch.tensor(values).to(stored)
        if workload.id_count is not None:
            ids = torch.tensor(workload.ids())[None]
            gradient = torch.sparse_coo_tensor(
                ids, gradient, parameter.shape, check_invariants=True
            )
        parameter.grad = gradient
    optimizer = make(torch, parameters)
    averages = [parameter.detach().clone() for parameter in parameters] if extras else []

    def step() -> None:
        with torch.no_grad():
            if extras:
                torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
            optimizer.step()
            if extras:
                torch._foreach_lerp_(averages, parameters, 0.01)

    def state_bytes() -> int:
        state = [x for slots in optimizer.state.values() for x in slots.values()] + averages
        distinct = {x.data_ptr(): x for x in state if torch.is_tensor(x)}
        return sum(x.numel() * x.element_size() for x in distinct.values())

    return Runner(step, state_bytes)


def _flat_arrays(workload: Workload, count: int) -> list[np.ndarray]:
    """Aligned as TensorFlow aligns them."""
    arrays = []
    for _ in range(count):
        raw = np.empty(workload.parameters + 16, np.float32)
        array = raw[-raw.ctypes.data % 64 // 4 :][: workload.parameters]
        array[:] = 0.01
        arrays.append(array)
    return arrays


def streaming_loop(workload: Workload, slots: int) -> Runner:
    """Reads a gradient, and reads and writes the weights and `slots` slots, with one addition."""
    kernels = importlib.import_module("tf_optim_kernels")
    gradient, *targets = _flat_arrays(workload, 2 + slots)
    return Runner(lambda: kernels.stream(gradient, targets, threads=THREADS))


def kernel(workload: Workload, rule: str, slots: int, coefficients: tuple[float, ...]) -> Runner:
    """A rule on the memory of `streaming_loop`, without TensorFlow."""
    kernels = importlib.import_module("tf_optim_kernels")
    gradient, *state = _flat_arrays(workload, 2 + slots)
    update_at_rate_1 = Settings(learning_rate=1.0)
    settings = [np.array(float(value)) for value in (*update_at_rate_1, *coefficients)]
    plan = f"v2 variables=1\n{rule} id=0"
    return Runner(lambda: kernels.apply(plan, state, [gradient], settings, threads=THREADS))
