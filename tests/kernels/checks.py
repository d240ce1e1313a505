"""Comparisons between devices, and with the oracle."""

import numpy as np

from tests.kernels import arrays
from tests.kernels.cases import RATE, ROWWISE, RULES, Case
from tests.oracle import Oracle

CLIP_SCALE = 5  # its position among the settings
CLIP_NORM = 3.0

# A GPU adds the sums of Adafactor, Lamb and a row in another order, and has its own powf.
INEXACT_ON_A_GPU = ("adafactor", "lamb", "ftrl_power", *ROWWISE)

# A signed slot, an unsigned one, and both in each order and with a third.
SLOT_ARRANGEMENTS = ("lion", "adagrad", "adam", "rmsprop_momentum", "amsgrad")


def _oracle_for(case):
    s = case.settings
    oracle = Oracle(
        case.rule.optimizer,
        [arrays.decode(variable.weights) for variable in case.variables],
        learning_rate=RATE,
        weight_decay=s["weight_decay"],
        grad_scale=s["gradient_scale"],
        saturate=s["saturate"],
        clipvalue=s["clip_value"],
        clipnorm=CLIP_NORM,
        zero_infs=case.cleans,
        zero_nans=case.cleans,
        gradient_accumulation_steps=case.micro_steps,
        use_ema=case.averages,
        ema_momentum=0.75,
        ema_overwrite_frequency=case.overwrite_at,
        **case.rule.options,
    )
    for parameter, variable in zip(oracle.parameters, case.variables, strict=True):
        parameter.gate = variable.gate
        parameter.settings["lazy"] = variable.lazy
        if variable.block:
            parameter.settings["gate_block"] = variable.block
    return oracle


def assert_close(actual, expected, label):
    """Within float32 rounding of the array's largest element, since results can cancel."""
    scale = np.abs(expected).max(initial=0.0)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5 * scale, err_msg=label)


def against_oracle(device, case):
    """Three updates in float32, each variable clipped to the norm that the device measured."""
    oracle = _oracle_for(case)
    for action, step in case.schedule(3):
        call, gradients = case.call(action, step)
        measured = device.run("measure", call)
        norms = np.sqrt(measured[:, arrays.CLIPPED_SQUARES])
        call.settings[CLIP_SCALE] = CLIP_NORM / np.maximum(norms, CLIP_NORM)
        applied = device.run("apply", call)
        oracle.apply(gradients)
        for sums in (measured, applied) if action == arrays.UPDATE else ():
            assert_close(np.sqrt(sums[:, arrays.SQUARES].sum()), oracle.grad_norm, case.plan)
    for variable, parameter in zip(case.variables, oracle.parameters, strict=True):
        label = f"{variable.line()}, shape {variable.shape}"
        assert_close(variable.weights, parameter.weights, f"weights of {label}")
        if case.averages:
            assert_close(variable.average, parameter.average, f"average of {label}")
        for name in filter(None, variable.slots) if variable.weights.size else ():
            actual, expected = variable.slots[name], parameter.slots[name]
            if actual.ndim < expected.ndim:  # row-wise
                expected = expected.reshape(len(expected), -1)[:, 0]
            assert_close(actual, expected, f"{name} of {label}")


def _calls(case):
    """Real updates, then a skipped step and one at rate 0."""
    scales = np.linspace(0.5, 1, case.id_count)
    for action, step in case.schedule():
        yield case.call(action, step, clip_scale=scales)[0]
    yield case.call(arrays.SKIP, 3)[0]
    yield case.call(arrays.UPDATE, 3, rate=0.0)[0]


def assert_same_bits(actual, expected, label):
    for k, (a, b) in enumerate(zip(actual, expected, strict=True)):
        assert a.tobytes() == b.tobytes(), f"array {k} ({a.dtype} {a.shape}) differs:\n{label}"


def identical(devices, case):
    """The state and the sums have the same bits on all the devices."""
    for call in _calls(case):
        runs = zip(devices, [call.copy() for _ in devices[1:]] + [call], strict=True)
        first, *others = (
            [device.run("measure", own), device.run("apply", own), *own.state]
            for device, own in runs
        )
        for other in others:
            assert_same_bits(other, first, case.plan)


def lone_call(rule, size, slots, average):
    """An update of one vector, from zeros."""
    state = [np.zeros(size, np.float32)]
    for _ in RULES[rule].slots:
        state.append(np.zeros(size, slots))
        state += [np.zeros(-(-size // 256), np.int16)] * (slots == np.uint8)
    state += [np.zeros(size, average)] if average else []
    plan = f"v2 variables=1 seed=5\n{rule} id=0" + " average" * bool(average)
    settings = arrays.common_settings(rate=RATE, average_weight=0.25) + RULES[rule].coefficients(1)
    return arrays.Call(plan, state, [np.zeros(size, np.float32)], settings)


def _awkward_gradients(rng, size):
    """Groups of every spread that int8 tells apart, then ones that its quick encoder hands on."""
    for spread in (0.1, 1, 2.5, 6, 20):
        yield rng.choice([-1, 0, 1, 1], size) * np.exp(rng.uniform(-spread, spread, size))
    for odd in (0.0, 1e-18, 1e19, 3.39e38, np.inf, np.nan, -np.nan):
        values = rng.normal(size=size) * (np.arange(size) >= 256)
        values[rng.integers(size - 1, size=2)] = odd
        yield values


def blocks_against_elements(device, rule, slots):
    """A tile is taken by blocks only if its size is a multiple of 32. Dropping a last element that
    stays zero so sends all the others through the general codecs, and changes no group's range.
    """
    rng = np.random.default_rng(0)
    for size in (32, 256 + 64, 1024):
        for gradient in _awkward_gradients(rng, size):
            calls = [lone_call(rule, n, slots, arrays.BFLOAT16) for n in (size, size - 1)]
            for step in (1, 2, 3):
                for call in calls:
                    call.inputs[0][: size - 1] = np.roll(gradient[:-1], step)
                    call.settings[1][...] = step
                    device.run("apply", call)
                for k, (whole, cut) in enumerate(zip(*(c.state for c in calls), strict=True)):
                    label = f"array {k} of size {size}, step {step}"
                    np.testing.assert_array_equal(whole[: cut.size], cut, label)


def gpu_against_cpu(rule, seed, **options):
    # Where float32 results may differ in the last bit, a narrow format could round them apart.
    exact = not rule.startswith(INEXACT_ON_A_GPU)
    case = Case(rule, seed, narrow=exact and seed % 3 > 0, **options)
    for call in _calls(case):
        own = call.copy()
        for phase in ("measure", "apply"):
            actual, expected = arrays.Gpu().run(phase, own), arrays.Cpu().run(phase, call)
            for sums in (actual, expected):
                sums[:, arrays.OVERFLOWS] = sums[:, arrays.OVERFLOWS] > 0
            for row, reference in zip(actual, expected, strict=True):
                assert_close(row, reference, f"sums of {phase}:\n{case.plan}")
        if exact:
            assert_same_bits(own.state, call.state, case.plan)
        else:
            for actual, expected in zip(own.state, call.state, strict=True):
                assert_close(actual, expected, case.plan)


def call_with_ids(words, ids, order, rows=40, width=70):
    """One step of gradient descent at rate 1 from zero, with a gradient of ones."""
    state = [np.zeros((rows, width), np.float32) for _ in range(1 + ("average" in words))]
    inputs = [np.ones((len(ids), width), np.float32), np.array(ids), np.array(order)]
    settings = [*arrays.common_settings(rate=1.0), 1.0]
    return arrays.Call(f"v2 variables=1\nsgd id=0 sparse {words}", state, inputs, settings)


def gpu_adds_repeats(dtype, width, words=""):
    """Long runs of one id, which a GPU reads several rows at a time, give the CPU's bits."""
    rng = np.random.default_rng(width)
    ids = rng.permutation(np.repeat([0, 2, 3, 5, 6], [37, 8, 7, 16, 9]))
    order = np.argsort(ids, kind="stable")
    inputs = [arrays.encode(rng.normal(size=(len(ids), width)), dtype), ids[order], order]
    plan = f"v2 variables=1\nsgd id=0 sparse {words}"
    settings = [*arrays.common_settings(rate=1.0), 1.0]
    call = arrays.Call(plan, [np.zeros((7, width), np.float32)], inputs, settings)
    own = call.copy()
    for phase in ("measure", "apply"):
        assert_close(arrays.Gpu().run(phase, own), arrays.Cpu().run(phase, call), plan)
    assert_same_bits(own.state, call.state, plan)


def gpu_ignores_bad_ids(words):
    """A GPU cannot raise in time. The good rows are updated, and nothing else is written."""
    ids = [-(2**63), -41, -1, 3, 3, 17, 17, 39, 40, 41, 2**40, 2**63 - 1]
    order = [0, 1, 2, 3, 4, -1, 2**40, 7, 8, 9, 10, 11]
    call = call_with_ids(words, ids, order)
    expected = np.zeros((40, 70), np.float32)
    expected[3], expected[39] = -2, -1
    assert arrays.Gpu().run("measure", call)[0, arrays.SQUARES] == 5 * 70
    arrays.Gpu().run("apply", call)
    np.testing.assert_array_equal(call.state[0], expected)
    # A bad entry among repeats that are read together.
    call = call_with_ids(words, [5] * 16, [0, 1, -1, 3, 16, *range(5, 16)], width=64)
    arrays.Gpu().run("apply", call)
    assert (call.state[0][5] == -14).all() and np.count_nonzero(call.state[0]) == 64
    # Unsorted ids give no particular result, but the guards around the arrays must still hold.
    shuffled = np.random.default_rng(0).permutation(ids)
    arrays.Gpu().run("apply", call_with_ids(words, shuffled, order))
