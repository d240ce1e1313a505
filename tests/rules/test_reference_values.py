"""Figures published by, or measured on, the optimizers that ours replace. The oracle must agree."""

import numpy as np
import pytest

from tests.harness import BACKENDS, Run, as_float64, needs_keras3
from tests.oracle import Oracle, Rows

P, G = np.float32([1, 2, 3, 4]), np.float32([0.1, 0.1, 0.01, 0.01])


@pytest.fixture(params=[*BACKENDS, "oracle"])
def train(request):
    """Steps one variable, and returns its weights and its average."""

    def train(name, weights, gradients, **options):
        weights = [np.float32(weights)]
        if request.param == "oracle":
            oracle = Oracle(name, weights, **options)
            for gradient in gradients:
                oracle.apply([gradient])
            return oracle.weights[0], oracle.parameters[0].average
        run = Run(name, weights, backend=request.param, **options).train([g] for g in gradients)
        (variable,) = run.variables
        return as_float64(variable), run.optimizer.read_state(variable).get("average")

    return train


def rows(ids, values):
    return Rows(np.int64(ids), np.float32(values))


@needs_keras3  # keras2's starts before the first update
def test_moving_average(train):
    weights, average = train("SGD", P, [G, G], learning_rate=2.0, use_ema=True, ema_momentum=0.5)
    np.testing.assert_allclose(weights, [0.6, 1.6, 2.96, 3.96], 1e-6)
    np.testing.assert_allclose(average, [0.7, 1.7, 2.97, 3.97], 1e-6)


@pytest.mark.parametrize(
    ("start", "g", "expected"),
    [
        ([1, 1, 2], 0.1, [0.997000072, 1, 1.997000072]),
        ([3, 3, 4], 0.01, [2.997000722, 3, 3.997000722]),
    ],
)
def test_addons_lazy_adam(train, start, g, expected):
    weights, _ = train("LazyAdam", start, [rows([0, 2], [g, g])] * 3, epsilon=1e-7)
    np.testing.assert_allclose(weights, expected, 2e-7)


def test_addons_repeated_indices(train):
    twice, _ = train("LazyAdam", [1, 2], [rows([1, 1], [0.1, 0.1])] * 3)
    once, _ = train("LazyAdam", [1, 2], [rows([1], [0.2])] * 3)
    np.testing.assert_array_equal(twice, once)


def test_addons_adamw(train):
    # Addons does not multiply its decay of 0.01 by the rate.
    weights, _ = train("AdamW", P, [G] * 3, epsilon=1e-8, weight_decay=0.01 / 1e-3)
    np.testing.assert_allclose(weights, [0.967328907, 1.937627907, 2.907926971, 3.878225971], 3e-7)


@pytest.mark.parametrize(
    ("n", "expected"),
    [
        (1, [-28.99997, -27.99997, -26.99976, -25.99976]),
        (2, [-28.999977, 2, -26.999836, -25.999836]),
        (3, [-28.999979, -27.999924, 32.999306, -25.999893]),
        (4, [-28.99998, 2, 32.999805, -25.99992]),
    ],
)
def test_tensor2tensor_multistep_adam(train, n, expected):
    micro = [G, [0.2, -0.1, 0.02, 0.02], [0.3, 0.1, -0.04, 0.04], [0.4, -0.1, -0.04, 0.06]]
    options = {"learning_rate": 10.0, "beta_1": 0.2, "beta_2": 0.99}
    gradients = list(np.float32(micro[:n])) * 3
    weights, _ = train("MultistepAdam", P, gradients, gradient_accumulation_steps=n, **options)
    np.testing.assert_allclose(weights, expected, 1e-6)


@pytest.mark.parametrize(
    ("steps", "options", "expected"),
    [
        (1, {}, [0.9759188, 2.036875, 2.9555964, 3.9589272, 4.960691, 6.0378675]),
        (2, {}, [0.9093718, 2.0150697, 2.9714131, 3.9817085, 4.938297, 6.0053797]),
        (
            2,
            {"learning_rate": 0.1, "beta_1": 0.9, "multiply_by_parameter_scale": False},
            [0.9711236, 2.0123782, 2.9824076, 3.985825, 4.9750586, 6.0101132],
        ),
    ],
)
def test_tensor2tensor_adafactor(train, steps, options, expected):
    gradients = np.float32([[0.1, -0.2, 0.3, 0.4, 0.5, -0.6], [0.3, 0.1, -0.1, -0.2, 0.2, 0.4]])
    gradients, options = gradients.reshape(2, 2, 3)[:steps], {"learning_rate": 0.01} | options
    weights, _ = train("Adafactor", [[1, 2, 3], [4, 5, 6]], gradients, **options)
    np.testing.assert_allclose(weights.ravel(), expected, 5e-7)


def test_adam_sums_repeated_indices_before_squaring(train):
    gradients = [np.ones(3, np.float32), rows([0, 0], [1, 2])]
    weights, _ = train("Adam", [1, 1, 1], gradients, learning_rate=0.1)
    # Keras measured these with 1 - 0.999 rounded to float32.
    np.testing.assert_allclose(weights, [0.8082239, 0.8329961, 0.8329961], 3e-6)


MATRIX = [[1, -2, 3], [0.5, 0.25, -1]]
THREE = np.float32(
    [
        [[0.1, 0.2, -0.3], [0.4, -0.5, 0.6]],
        [[-0.2, 0.1, 0.4], [0.3, 0.3, -0.1]],
        [[0.3, -0.1, 0.2], [-0.6, 0.2, 0.5]],
    ]
)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("Adamax", {}, [0.904224, -2.201858, 3.053622]),
        ("Adadelta", {"learning_rate": 1.0}, [0.998220, -2.001404, 2.998824]),
        ("Nadam", {"schedule_decay": 1.0}, [0.898715, -2.124588, 2.987076]),
        ("Nadam", {"schedule_decay": 0.004}, [0.896653, -2.120297, 2.982108]),
        ("Lamb", {"weight_decay": 0.1}, [0.765099, -2.508458, 2.855147]),
        ("Muon", {}, [0.959189, -2.019534, 2.978674]),
        ("ScheduleFreeAdamW", {}, [0.932997, -2.115987, 2.995076]),
        ("addons.AdamW", {"weight_decay": 0.01}, [0.874212, -2.170561, 2.952123]),
        ("addons.SGDW", {"weight_decay": 0.01, "momentum": 0.9}, [0.951288, -2.003120, 2.895730]),
        ("addons.RectifiedAdam", {"weight_decay": 0.1}, [0.889508, -1.890070, 2.737992]),
        ("addons.AdaBelief", {"rectify": False}, [0.891251, -2.261720, 3.050163]),
        ("addons.LAMB", {"weight_decay": 0.1}, [0.717035, -2.405552, 2.705338]),
    ],
)
def test_the_first_row_of_a_matrix(train, name, options, expected):
    gradients = list(THREE) * (3 if name == "addons.RectifiedAdam" else 1)
    weights, _ = train(name, MATRIX, gradients, **{"learning_rate": 0.1} | options)
    np.testing.assert_allclose(weights[0], expected, rtol=0, atol=3e-6)


# Update -> h_min, h_max, variance, distance, rate, momentum, first weight.
YELLOWFIN = {
    "constant": {
        2: (1999.002, 4999.005, 4990.011, 1.598919e-6, 0.4995000, 0.5004972),
        10: (9955.130, 384176.6, 381169.7, 3.519488e-6, 0.4955180, 0.5044567),
        50: (1.035782e7, 4.240933e7, 4.083575e7, 5.621584e-6, 0.4760789, 0.5228937),
    },
    "original": {
        2: (1.131254, 1.304504, 0.01525128, 0.9045498, 0.008221402, 0.001268007, 0.9934238),
        10: (0.8547696, 1.738025, 0.9298849, 0.8906779, 0.0163025, 0.2228615, 0.9878415),
        30: (0.7458323, 2.066179, 1.012997, 0.8808673, 0.046378, 0.2701814, 1.020566),
    },
    "tensor2tensor": {
        2: (0.8484387, 0.9783767, 0.01143846, 1.044485, 1.000096, 1.268013e-6, -0.7507684),
        30: (0.5593727, 1.549633, 0.7597481, 1.017139, 0.9841608, 0.0065957, 0.7077878),
    },
}


def yellowfin_case(case):
    """The options, the weights, and the gradient as a function of the update's number."""
    if case != "constant":
        weights = np.ones(4, np.float32)
        return {"preset": case}, weights, lambda t: np.float32([np.sin(t), np.cos(2 * t), 0.5, 0])
    off = "zero_debias h_max_log_smooth h_min_log_smooth use_adapt_grad_clip use_unsmoothed_lr_mu"
    options = {"learning_rate": 0.5, "momentum": 0.5} | dict.fromkeys(off.split(), False)
    weights = np.ones(1_000_001, np.float32)
    return options, weights, lambda t: weights * t


@pytest.mark.parametrize(("case", "expected"), YELLOWFIN.items(), ids=YELLOWFIN)
def test_yellowfin_in_the_oracle(case, expected):
    options, weights, gradient = yellowfin_case(case)
    oracle = Oracle("YellowFin", [weights], **options)
    for t in range(1, min(max(expected), 30) + 1):
        oracle.apply([gradient(t)])
        if t in expected:
            names = ("h_min", "h_max", "variance", "distance", "rate", "momentum")
            found = [*(getattr(oracle.tuner, name) for name in names), oracle.weights[0][0]]
            np.testing.assert_allclose(found[: len(expected[t])], expected[t], 1e-3)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("case", "expected"), YELLOWFIN.items(), ids=YELLOWFIN)
def test_yellowfin(case, expected, backend):
    options, weights, gradient = yellowfin_case(case)
    run = Run("YellowFin", [weights], backend=backend, **options)
    for t in range(1, (max(expected) if backend == "native" else 10) + 1):
        run.step([gradient(t)])
        if t in expected:
            tuned = run.tuner()
            found = [tuned["rate"], tuned["momentum"], run.variables[0].numpy()[0]]
            np.testing.assert_allclose(found[: len(expected[t]) - 4], expected[t][4:], 1e-3)
