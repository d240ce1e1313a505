"""The rounding to simulated formats, on each instruction set and on a real or simulated GPU."""

import types

import numpy as np
import pytest
import tf_optim_kernels

from tests.kernels import arrays
from tests.kernels.arrays import Gpu
from tests.quantization import reference

no_gpu = pytest.mark.skipif(not Gpu.available(), reason=arrays.NO_GPU)
DEVICES = [*tf_optim_kernels.instruction_sets(), pytest.param("gpu", marks=no_gpu)]


def run(device, fields, x, stochastic=False, in_place=False, misalign=0):
    rounding = tf_optim_kernels.Format(
        fields["ebits"], fields["fbits"], fields["denorm"], stochastic, key=7
    )
    operands = [x.copy(), np.zeros_like(x), np.array(fields["emax"]), np.array(3)]
    fetchers = [lambda array=array: array for array in operands]
    if device == "gpu":
        operands, fetchers = zip(*(Gpu()._place(a, misalign) for a in operands), strict=True)
    target = 0 if in_place else 1
    arguments = rounding, operands[0], operands[target], *operands[2:]
    if device == "gpu":
        tf_optim_kernels.cuda.quantize(*arguments)
    else:
        tf_optim_kernels.quantize(*arguments, instruction_set=device)
    return fetchers[target]()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "widest"), [(np.float32, 23), (arrays.BFLOAT16, 7)])
def test_matches_the_reference_and_the_baseline(device, dtype, widest):
    random = np.random.default_rng(0)
    for size in [0, 1, 3, 255, 256, 257, 1024, 1028, *random.integers(1, 3000, 20)]:
        fields = reference.random_format(random, widest)
        x = arrays.encode(random.permutation(reference.awkward_floats(random, size))[:size], dtype)
        placement = {"in_place": random.integers(2), "misalign": random.integers(2)}
        with np.errstate(invalid="ignore"):
            expected = reference.rounded(arrays.decode(x), types.SimpleNamespace(**fields))
            reference.assert_same_bits(arrays.decode(run(device, fields, x, **placement)), expected)
        drawn = run(device, fields, x, stochastic=True, **placement)
        assert drawn.tobytes() == run("baseline", fields, x, stochastic=True).tobytes()


def test_bad_arrays_are_refused():
    rounding = tf_optim_kernels.Format(4, 3, True, False, 0)
    x, scalar = np.ones(4, np.float32), np.array(0)
    for operands, message in [
        ((x, x[:3], scalar, scalar), "shape of x"),
        ((x.astype(np.float16), x.astype(np.float16), scalar, scalar), "float32 or bfloat16"),
        ((x, x, np.array(0.0), scalar), "emax must be an int64 scalar"),
    ]:
        with pytest.raises(ValueError, match=message):
            tf_optim_kernels.quantize(rounding, *operands)
