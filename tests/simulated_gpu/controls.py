"""What a test can ask of the simulated driver in its own process."""

import ctypes
import functools


@functools.cache
def _driver():
    library = ctypes.CDLL("libcuda.so.1")
    library.simulated_gpu_new_stream.restype = ctypes.c_size_t
    return library


def count(event):
    """How often it has happened.

    An event is a call such as "cuMemAlloc_v2", a kernel's launch such as "tf_optim_sweep on GPU 0",
    any "launch on GPU 0", or a "fault" in a kernel, an image or a copy.
    """
    return _driver().simulated_gpu_count(event.encode())


def fail(function, error):
    """Makes a function of the driver return this error from now on. 0 ends that."""
    _driver().simulated_gpu_fail(function.encode(), error)


def context_depth():
    """How many contexts the calling thread has on its stack."""
    return _driver().simulated_gpu_context_depth()


def new_stream(gpu):
    return _driver().simulated_gpu_new_stream(gpu)


def reset(gpu):
    """As cudaDeviceReset: the context keeps its address, and loses its kernels."""
    _driver().simulated_gpu_reset(gpu)


def set_owner(gpu):
    """The GPU that host arrays count as being on, 0 at first. -1 is none."""
    _driver().simulated_gpu_set_owner(gpu)
