import pytest

from tests.simulated_gpu import controls
from tests.simulated_gpu.scenarios import common


@pytest.fixture(params=common.FRONT_ENDS)
def front(request):
    return request.param


@pytest.fixture(autouse=True)
def no_faults():
    """A fault that TensorFlow or a fallback swallowed still fails its test."""
    before = controls.count("fault")
    yield
    assert controls.count("fault") == before, "the simulated GPU printed a fault"
