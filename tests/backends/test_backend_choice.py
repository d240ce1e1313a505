"""What `backend="auto"` does on a GPU. The second CPU stands in for it."""

import contextlib
import dataclasses
import functools
import warnings

import numpy as np
import pytest
import tensorflow as tf
import tf_optim_kernels

import tf_optim
from tests.harness import needs_xla, run_python
from tf_optim._backends import choice, fallback
from tf_optim._backends.native import backend, kernel_self_test, library, selfcheck
from tf_optim._base import compat
from tf_optim._quantization import site

GPU = "/CPU:1"


class Ops:
    """The real ops. They note each call, and run `fault` after those on the stand-in."""

    def __init__(self, real):
        self.real, self.calls, self.fault = real, [], lambda name, arguments, result: result

    def __getattr__(self, name):
        def op(*positional, **arguments):
            result = getattr(self.real, name)(*positional, **arguments)
            if not tf.nest.flatten(result)[0].device.endswith(GPU[1:]):
                return result
            self.calls.append((name, arguments))
            return self.fault(name, arguments, result)

        return op


@pytest.fixture
def ops(monkeypatch):
    loaded = dataclasses.replace(library.load(), has_cuda=True, ops=Ops(library.load().ops))
    monkeypatch.setattr(library, "load", lambda: loaded)
    for module in (backend, choice):
        monkeypatch.setattr(module, "device_type", lambda device: "GPU")
    monkeypatch.setattr(fallback, "local_gpu", lambda device: GPU)
    monkeypatch.setattr(fallback, "_check", functools.cache(fallback._check.__wrapped__))
    monkeypatch.setattr(choice, "_warned", set())
    return loaded.ops


@pytest.fixture
def checked(ops, monkeypatch):
    """The specimens that are checked, each with whether XLA compiles it."""
    made, fault = [], kernel_self_test.KernelTest.fault

    def noted(self, device, compiled):
        made.append((self, compiled))
        return fault(self, device, compiled)

    monkeypatch.setattr(kernel_self_test.KernelTest, "fault", noted)
    return made


def rows(variable):
    return tf.IndexedSlices(tf.ones((2, *variable.shape[1:]), variable.dtype), tf.constant([0, 0]))


def read(handle):
    for dtype in (tf.float32, tf.bfloat16, tf.uint8, tf.int16):
        with contextlib.suppress(tf.errors.InvalidArgumentError):
            return np.array(tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype).numpy())
    raise AssertionError("the variable has an unexpected dtype")


def train(optimizer, kinds, shapes=((4, 3),), dtype=tf.float32, wrap=lambda step: step):
    """One step for each of `kinds`, which makes a variable's gradient. Returns the weights."""
    with tf.device(GPU):
        variables = [tf.Variable(tf.ones(shape, dtype), name=f"v{len(shape)}") for shape in shapes]
        optimizer.build(variables)
        for kind in kinds:
            step = wrap(functools.partial(_step, optimizer, kind, variables))
            step()
    return variables


def _step(optimizer, kind, variables):
    optimizer.apply_gradients([(kind(variable), variable) for variable in variables])


@pytest.mark.filterwarnings("error:tf_optim")
def test_each_kernel_is_checked_once(front_end, checked):
    for _ in range(2):
        optimizer = front_end.Adam()
        train(optimizer, [tf.ones_like, tf.ones_like, rows], shapes=[(4, 3), (9, 2)])
        assert optimizer.active_backend == "native"
    assert [(specimen.sparse, compiled) for specimen, compiled in checked] == [
        (False, False),
        (True, False),
    ]


@needs_xla
@pytest.mark.filterwarnings("error:tf_optim")
def test_a_compiled_step_is_checked_under_xla(checked, monkeypatch):
    monkeypatch.setitem(globals(), "GPU", "/CPU:0")  # XLA knows only one CPU
    train(tf_optim.Adam(), [tf.ones_like], wrap=tf.function(jit_compile=True))
    assert [compiled for _, compiled in checked] == [True]


def test_a_backend_that_was_asked_for_is_not_checked(ops, checked):
    train(tf_optim.Adam(backend="native"), [tf.ones_like])
    assert not checked and [name for name, _ in ops.calls] == ["tf_optim_apply"]


@pytest.mark.skipif(not hasattr(tf_optim_kernels, "cuda"), reason="built without CUDA")
@pytest.mark.filterwarnings("error:tf_optim")
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"use_ema": True, "state_dtype": "int8", "lazy": True}),
        ("Adafactor", {"beta_1": 0.9, "state_dtype": "bfloat16"}),
        ("YellowFin", {}),
        ("Ftrl", {"learning_rate_power": -0.7, "gradient_accumulation_steps": 2}),
        ("RMSprop", {"centered": True, "groups": [tf_optim.Group("v2", gate_block=(8, 16))]}),
    ],
)
def test_the_checks_reach_the_very_kernels_that_the_step_does(ops, checked, name, options, dtype):
    def kernels(plan, state, inputs, settings):
        return {p.source for p in tf_optim_kernels.cuda.programs(plan, state, inputs, settings)}

    def some(variable):
        return rows(variable) if len(variable.shape) == 2 else None

    optimizer = getattr(tf_optim, name)(**options)
    shapes = [(), (5000,), (1, 5000), (96, 64), (64, 1, 80), (3, 3, 20, 30)]
    train(optimizer, [tf.ones_like, some], shapes, dtype)
    used, covered = set(), set()
    for op, call in ops.calls:
        if op == "tf_optim_apply" and "coefficients=" in call["plan"]:
            state = [read(h) for handles in call["state"] for h in tf.reshape(handles, [-1])]
            others = ([np.array(x.numpy()) for x in call[key]] for key in ("inputs", "settings"))
            used |= kernels(call["plan"], state, *others)
    for specimen, _ in checked:
        operands = specimen.fresh_state(), specimen.inputs(1), specimen.settings(2, 1)
        covered |= kernels(specimen.plan, *operands)
    assert used and used == covered


def test_a_wrong_kernel_falls_back_when_it_is_first_needed(ops):
    def spoil_one_weight(name, arguments, result):
        if name == "tf_optim_apply" and "sparse" in arguments["plan"]:
            handle = arguments["state"][0]
            weights = read(handle)
            weights[-1, -1] += 1e-3
            tf.raw_ops.AssignVariableOp(resource=handle, value=weights)
        return result

    ops.fault, steps = spoil_one_weight, [tf.ones_like, rows, rows, tf.ones_like]
    optimizer = tf_optim.Adam(0.1)
    with pytest.warns(UserWarning, match="'weight' differs .*adam id=0 sparse.*doctor") as caught:
        [actual] = train(optimizer, steps)
    assert len(caught) == 1
    assert optimizer.active_backend == "portable"
    assert "failed their check" in optimizer.summary(print_fn=str)
    [expected] = train(tf_optim.Adam(0.1, backend="portable"), steps)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize(
    "error", [tf.errors.InternalError(None, None, "no usable NVRTC"), KeyError("no usable NVRTC")]
)
def test_any_error_in_a_check_is_one_warning(ops, error):
    def fail(*_):
        raise error

    ops.fault = fail
    with pytest.warns(UserWarning, match="portable backend.*no usable NVRTC") as caught:
        [weights] = train(tf_optim.SGD(0.5), [tf.ones_like])
        assert choice.choose("auto", GPU, tf.float32).name == "portable"
    assert len(caught) == 1 and np.all(weights.numpy() == 0.5)


def test_wrong_rounding_is_found(ops):
    ops.fault = lambda name, arguments, result: -result
    with pytest.warns(UserWarning, match="rounding to a simulated format differs"):
        assert choice.choose("auto", GPU, tf.float32).name == "portable"


def test_wrong_scalars_are_found_before_a_traced_step(ops):
    def spoil_the_last(name, arguments, result):
        return [*result[:-1], result[-1] * (1 + 1e-9)] if name == "tf_optim_scalars" else result

    ops.fault, optimizer = spoil_the_last, tf_optim.SGD(0.5)
    with pytest.warns(UserWarning, match="arithmetic of a step's scalars differs"):
        [weights] = train(optimizer, [tf.ones_like], wrap=tf.function)
    assert optimizer.active_backend == "portable" and np.all(weights.numpy() == 0.5)


def test_rounding_runs_on_the_device_that_it_was_chosen_for():
    with tf.device(GPU):
        x = tf.ones(4)
    spec = tf_optim.QuantizeSpec(ebits=4, fbits=3, frequency=0, stochastic=0)
    assert site.Site(spec, None, 0, "x", "native").round(x).device == x.device


def test_portable_int8_state_takes_no_int64_minimum():
    """That reduction has no GPU kernel, so its input would go through the host."""
    optimizer = tf_optim.Adam(state_dtype="int8", backend="portable")
    variables = train(optimizer, [], shapes=[(64, 64)])
    step = tf.function(lambda: _step(optimizer, tf.ones_like, variables))
    operations = step.get_concrete_function().graph.get_operations()
    reductions = [op.type for op in operations if op.type in ("Min", "Max")]
    assert set(reductions) == {"Max"}


def test_float64_falls_back_aloud_on_a_gpu_only(request):
    with warnings.catch_warnings(action="error"):
        assert choice.choose("auto", "/CPU:0", tf.float64).name == "portable"
    request.getfixturevalue("ops")
    with pytest.warns(UserWarning, match="do not take float64"):
        assert choice.choose("auto", GPU, tf.float64).name == "portable"


def test_xla_under_an_old_tensorflow_has_a_cure(ops, monkeypatch):
    old = dataclasses.replace(library.load(), has_xla=False)
    monkeypatch.setattr(library, "load", lambda: old)
    monkeypatch.setattr(compat, "in_xla", lambda: True)
    with pytest.warns(UserWarning, match="jit_compile=False"):
        assert choice.choose("auto", GPU, tf.float32).name == "portable"
    with pytest.raises(RuntimeError, match="jit_compile=False"):
        choice.choose("native", GPU, tf.float32)


def test_each_local_gpu_is_checked_for_itself(monkeypatch):
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind: ["first", "second"])
    devices = ["", "/job:ps/task:3/device:GPU:1", "/GPU:2"]
    assert [fallback.local_gpu(device) for device in devices] == ["/GPU:0", "/GPU:1", None]


def test_a_step_in_a_session_graph_leaves_the_devices_to_the_session():
    code = """
        import tensorflow as tf
        from tf_optim import legacy
        from tf_optim._backends import choice, fallback

        tf.compat.v1.disable_eager_execution()
        choice.device_type, fallback.local_gpu = lambda _: "GPU", lambda _: "/GPU:0"
        weight, optimizer = tf.Variable([1.0, 2.0]), legacy.Adam(0.25, global_clipnorm=1.0)
        step = optimizer.apply_gradients([(weight * 2, weight)])
        tf.config.threading.set_intra_op_parallelism_threads(1)  # raises once the runtime is up
        with tf.compat.v1.Session() as session:
            session.run(tf.compat.v1.global_variables_initializer())
            session.run(step)
            print(optimizer.active_backend, *session.run(weight).round(3))
    """
    assert run_python(code).split() == ["native", "0.75", "1.75"]


@needs_xla
def test_the_doctors_comparison_can_run_under_xla():
    assert selfcheck.largest_difference("/CPU:0", compiled=True) <= selfcheck.TOLERANCE
