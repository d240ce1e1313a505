"""Scalar programs, on the CPU and on a real or simulated GPU."""

import numpy as np
import pytest
import tf_optim_kernels

from tests.kernels import arrays
from tests.kernels.arrays import Gpu

DEVICES = [
    "cpu",
    pytest.param("gpu", marks=pytest.mark.skipif(not Gpu.available(), reason=arrays.NO_GPU)),
]
SIZE = 300  # more than a block has threads
UNARY = {"sqrt": np.sqrt, "exp": np.exp, "log": np.log, "cos": np.cos, "sinh": np.sinh}
UNARY |= {"asinh": np.arcsinh, "floor": np.floor, "abs": np.abs, "is_finite": np.isfinite}
EXACT = ["add", "subtract", "multiply", "minimum", "maximum"]
EXACT += ["equal", "not_equal", "less", "less_equal"]
BINARY = {name: getattr(np, name) for name in (*EXACT, "divide", "power")} | {"modulo": np.mod}
FOLDS = {"sum": np.add, "least": np.minimum, "greatest": np.maximum}


def run(device, lines, inputs, outputs):
    """`outputs` only give the shapes and dtypes."""
    outputs = [np.zeros(x.shape, np.uint8 if x.dtype == bool else x.dtype) for x in outputs]
    if device == "cpu":
        tf_optim_kernels.scalars("\n".join(lines), inputs, outputs)
        return outputs
    inputs, outputs = ([Gpu()._place(x, 1) for x in side] for side in (inputs, outputs))
    tf_optim_kernels.cuda.scalars("\n".join(lines), *([x for x, _ in s] for s in (inputs, outputs)))
    return [fetch() for _, fetch in outputs]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["float64", "float32", "int64"])
def test_every_operation_matches_numpy(device, dtype):
    random = np.random.default_rng(0)
    x, y = (random.normal(size=(2, SIZE)) * 4).astype(dtype)
    flags = random.integers(2, size=SIZE, dtype=np.uint8)
    cases = {f"{name} 0 1 {SIZE} 1": BINARY[name](x, y) for name in EXACT}
    cases[f"select {2 * SIZE} 1 {SIZE - 1} -1 {SIZE} 0"] = np.where(flags, x[::-1], y[0])
    for name, function in FOLDS.items():
        cases[f"{name} 0 1 50 6"] = function.accumulate(x.reshape(50, 6))[-1]
    if dtype != "int64":
        cases[f"divide 0 1 {SIZE} 1"] = x / y
        cases["to_integer 0 1"] = x.astype(np.int64)
        cases[f"from_integer {2 * SIZE} 1"] = flags.astype(dtype)
    if dtype == "float64":
        with np.errstate(all="ignore"):
            cases |= {f"{name} 0 1": function(x) for name, function in UNARY.items()}
            cases |= {f"{name} 0 1 {SIZE} 1": function(x, y) for name, function in BINARY.items()}
    lines, filled = [f"load {name} {SIZE}" for name in (dtype, dtype, "bool")], 3 * SIZE
    for case, expected in cases.items():
        name, numbers = case.split(" ", 1)
        lines.append(f"{name} {dtype} {expected.size} {numbers}")
        lines.append(f"store {expected.dtype} {expected.size} {filled} 1")
        filled += expected.size
    actual = run(device, lines, [x, y, flags], cases.values())
    for got, (case, expected) in zip(actual, cases.items(), strict=True):
        np.testing.assert_allclose(got, expected, 1e-14 * (dtype == "float64"), err_msg=case)


@pytest.mark.parametrize("device", DEVICES)
def test_each_line_reads_what_other_threads_and_launches_wrote(device):
    x = expected = np.arange(SIZE) ** 2
    lines = [f"load int64 {SIZE}"]
    count = 2 * tf_optim_kernels.instructions_per_launch
    for k in range(1, count):
        lines.append(f"add int64 {SIZE} {k * SIZE - 1} -1 0 1")
        expected = expected[::-1] + x
    lines.append(f"store int64 {SIZE} {(count - 1) * SIZE} 1")
    np.testing.assert_array_equal(run(device, lines, [x], [x])[0], expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("\n", "unknown operation ''"),
        ("tanh float64 1 0 0", "unknown operation 'tanh'"),
        ("copy float16 1 0 0", "unknown dtype"),
        ("divide int64 1 0 0 0 0", "needs floats"),
        ("copy float64 0 0 0", "a count needs an integer from 1"),
        ("add float64 1 0 0", "a cell needs an integer"),
        ("copy float64 1 0 0 0", "too many numbers"),
        ("copy float64 5 0 1", "reads outside the 4 cells"),
        ("copy float64 2 0 -1", "reads outside"),
        ("select float64 1 0 0 0 0 4 0", "reads outside"),
        ("sum float64 2 0 1 2 3", "reads outside"),
        ("sum float64 1 1 0 3 -1", "reads outside"),
        ("copy float64 65535 0 0\n" * 257, "fills over"),
        ("load float64 1", "it has 2 inputs, got 1"),
        ("store float64 4 0 1", "it has 1 outputs, got 0"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_program_is_refused(line, message):
    with pytest.raises(ValueError, match=message):
        run("cpu", ["load float64 4", line], [np.ones(4)], [])


def test_random_programs_run_or_are_refused():
    """Under a sanitizer, this shows that no program that passes leaves its arrays."""
    random, ran = np.random.default_rng(0), 0
    names = [*UNARY, *BINARY, *FOLDS, "select", "copy", "from_integer", "to_integer"]
    numbers = [0, 0, 0, 1, 1, 1, 2, 3, -1, 7, 65535, 2**24, -(2**24)]
    x = np.array([0, -1, np.nan, np.inf, 1e300, 2.0**63, -0.0, 1])
    for _ in range(5000):
        dtype = random.choice(["float64", "float32", "int64", "bool"])
        words = [random.choice(names), dtype, *random.choice(numbers, random.choice([3, 5, 7]))]
        lines = ["load float64 8", " ".join(map(str, words)), "store float32 1 8 0"]
        try:
            run("cpu", lines, [x], [np.zeros(1, np.float32)])
            ran += 1
        except ValueError as error:
            assert str(error).startswith("program: ")
    assert 100 < ran < 4000
