"""These run on a GPU, or on the simulated one that scripts/check_native.sh builds."""

import concurrent.futures

import numpy as np
import pytest
import tf_optim_kernels

from tests.kernels import arrays, checks
from tests.kernels.arrays import Gpu
from tests.kernels.cases import RULES, Case

pytestmark = pytest.mark.skipif(not Gpu.available(), reason=arrays.NO_GPU)


@pytest.mark.parametrize("rule", RULES)
def test_matches_the_oracle(rule):
    for seed in range(1, 5):
        checks.against_oracle(Gpu(), Case(rule, seed, narrow=False))


@pytest.mark.parametrize("rule", RULES)
def test_matches_the_cpu(rule):
    for seed in range(5, 10):
        checks.gpu_against_cpu(rule, seed)


@pytest.mark.parametrize("rule", ["adam", "adafactor_momentum"])
def test_a_repeated_call_gives_the_same_bits(rule):
    checks.identical([Gpu(), Gpu()], Case(rule, 4, narrow=True))


@pytest.mark.parametrize("rule", ["adam", "adafactor"])
def test_more_variables_than_one_launch_holds(rule):
    checks.gpu_against_cpu(rule, 1, shapes=[(7, 3)] * 260, alike=True)


def test_variables_of_many_signatures_in_one_call():
    checks.gpu_against_cpu("adam", 1, count=40)


@pytest.mark.parametrize("words", ["", "lazy"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, arrays.BFLOAT16])
def test_repeats_of_an_id_give_the_same_bits_as_on_the_cpu(dtype, words):
    for width in (4, 70, 100, 512, 772):
        checks.gpu_adds_repeats(dtype, width, words)


def test_more_variables_than_one_launch_of_the_totals_holds():
    count = 1300
    plan = "\n".join([f"v2 variables={count}", *(f"sgd id={k}" for k in range(count))])
    weights = [np.zeros(1, np.float32) for _ in range(count)]
    gradients = [np.full(1, k, np.float32) for k in range(count)]
    sums = Gpu().run("measure", arrays.Call(plan, weights, gradients, arrays.common_settings()))
    np.testing.assert_array_equal(sums[:, arrays.SQUARES], np.arange(count) ** 2)


def test_more_chunks_than_a_block_has_threads():
    gradient = np.ones(130 * 16384 + 3, np.float16)
    call = arrays.Call("v2 variables=1\nsgd id=0", [gradient], [gradient], arrays.common_settings())
    assert Gpu().run("measure", call)[0, arrays.SQUARES] == gradient.size


@pytest.mark.parametrize("words", ["", "lazy", "lazy average"])
def test_bad_ids_write_nothing(words):
    checks.gpu_ignores_bad_ids(words)


class TestDlpack:
    @pytest.fixture
    def make(self):
        torch = pytest.importorskip("torch")
        device = "cpu" if tf_optim_kernels.cuda.emulated else "cuda"
        return lambda value, dtype: torch.tensor(value, dtype=getattr(torch, dtype), device=device)

    @pytest.fixture
    def bind(self, make):
        def bind(weights, gradient, sums=None, **options):
            settings = [make(x, "float64") for x in [*arrays.common_settings(rate=1.0), 1.0]]
            sums = make([[0] * arrays.SUM_COUNT], "float64") if sums is None else sums
            plan = "v2 variables=1\nsgd id=0"
            operands = [weights], [gradient], settings, sums
            return tf_optim_kernels.cuda.bind_apply(plan, *operands, **options)

        return bind

    def test_a_call_keeps_its_arrays_and_sees_them_change(self, make, bind):
        weights, gradient = make([8, 8], "bfloat16"), make([1, 2], "bfloat16")
        call = bind(weights, gradient)
        call.enqueue()
        gradient *= 2
        del gradient
        call.enqueue()
        assert weights.tolist() == [5, 2]

    def test_a_thread_with_no_context(self, make, bind):
        weights = make([8, 8], "float32")
        call = bind(weights, make([1, 2], "float32"))
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(call.enqueue).result()
        assert weights.tolist() == [7, 6]

    def test_a_call_waits_for_earlier_work_on_its_stream(self, make, bind):
        if tf_optim_kernels.cuda.emulated:
            pytest.skip("PyTorch has no streams on a simulated GPU")
        torch = pytest.importorskip("torch")
        stream = torch.cuda.Stream()
        weights, gradient = make([8, 8], "float32"), make([1, 2], "float32")
        call = bind(weights, gradient, stream=stream.cuda_stream)
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)
            gradient *= 2
            call.enqueue()
            assert weights.tolist() == [6, 4]

    def test_a_producer_that_takes_no_stream(self, make, bind):
        class LikeTensorFlow:
            def __init__(self, tensor):
                self.tensor = tensor

            def __dlpack_device__(self):
                return 2, 0

            def __dlpack__(self, stream=None):
                if stream is not None:
                    raise RuntimeError("no stream is supported")
                return self.tensor.__dlpack__()

        weights = make([8, 8], "float32")
        bind(weights, LikeTensorFlow(make([1, 2], "float32"))).enqueue()
        assert weights.tolist() == [7, 6]

    def test_bad_arrays_are_refused(self, make, bind):
        square = make([[1, 2], [3, 4]], "float32")
        with pytest.raises(ValueError, match="C-contiguous"):
            bind(square, square.T)
        with pytest.raises(ValueError, match="supports DLPack"):
            bind(square, square.tolist())
        with pytest.raises(ValueError, match="unsupported dtype"):
            bind(square, square.int())
        with pytest.raises(ValueError, match=r"sums must be float64 of shape \[1, 6\]"):
            bind(square, square.clone(), sums=square.double())
