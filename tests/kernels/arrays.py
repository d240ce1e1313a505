"""A call's operands in NumPy, as cc/host/job.h orders them, and the devices that run a call."""

import copy
import dataclasses
import importlib.util
import os
import subprocess

import numpy as np
import tf_optim_kernels

BFLOAT16 = np.uint16  # NumPy lacks the type, so the module takes its bits
SKIP, ACCUMULATE, UPDATE = range(3)
SQUARES, OVERFLOWS, CLIPPED_SQUARES = range(3)
SUM_COUNT = 6
GUARD_BYTE = 0xA5
NO_GPU = "there is no simulated GPU, and no real one that PyTorch can use"

# A script that makes a build of its own names the folder, so that no other can pass for it.
if _build := os.environ.get("TF_OPTIM_TEST_BUILD"):
    _loaded = tf_optim_kernels.__file__
    assert os.path.samefile(os.path.dirname(_loaded), _build), f"{_loaded} hides {_build}"


def encode(values, dtype):
    if dtype == BFLOAT16:
        bits = np.array(values, np.float32).view(np.uint32)
        return np.array(bits >> 16, BFLOAT16)
    return np.array(values, dtype)


def decode(array):
    if array.dtype == BFLOAT16:
        array = np.array(array.astype(np.uint32) << 16, np.uint32).view(np.float32)
    return array.astype(np.float64)


def common_settings(
    action=UPDATE,
    step=1,
    gradient_scale=1.0,
    saturate=0.0,
    clip_value=0.0,
    clip_scale=1.0,
    rate=1e-3,
    weight_decay=0.0,
    average_weight=1.0,
    overwrite=False,
    micro_steps=1,
    stream=0,
):
    """In the order of SettingIndex."""
    conditioning = [gradient_scale, saturate, clip_value, clip_scale]
    update = [rate, weight_decay, average_weight, overwrite]
    return [action, step, *conditioning, *update, micro_steps, stream]


@dataclasses.dataclass
class Call:
    plan: str
    state: list
    inputs: list
    settings: list
    misalign: int = 0  # elements by which a GPU's arrays miss a 16-byte boundary

    def __post_init__(self):
        self.settings = [np.array(setting, np.float64) for setting in self.settings]

    def copy(self):
        return copy.deepcopy(self)

    @property
    def id_count(self):
        return int(self.plan.split("variables=")[1].split()[0])


@dataclasses.dataclass
class Cpu:
    instruction_set: str = ""
    threads: int = 1

    def run(self, phase, call):
        """`phase` is "measure" or "apply". Returns the sums."""
        function = getattr(tf_optim_kernels, phase)
        return function(call.plan, call.state, call.inputs, call.settings, **vars(self))


@dataclasses.dataclass
class Served:
    """The CPU kernels in a process that runs server.cc."""

    process: subprocess.Popen
    threads: int = 1

    DTYPES = (np.float32, np.float16, BFLOAT16, np.float64, np.uint8, np.int16, np.int64)

    def run(self, phase, call):
        self._send([("measure", "apply").index(phase), self.threads], call.plan.encode())
        for arrays in (call.state, call.inputs, call.settings):
            self._send([len(arrays)])
            for a in arrays:
                self._send([self.DTYPES.index(a.dtype), a.ndim, *a.shape], a.tobytes())
        self.process.stdin.flush()
        sums = np.empty((call.id_count, SUM_COUNT))
        for a in (sums, *call.state):
            a[...] = np.frombuffer(self.process.stdout.read(a.nbytes), a.dtype).reshape(a.shape)
        return sums

    def _send(self, numbers, data=None):
        numbers = numbers if data is None else [*numbers, len(data)]
        self.process.stdin.write(np.array(numbers, np.int64).tobytes() + (data or b""))


class Gpu:
    """The CUDA kernels, real or simulated. Every array lies between guards that must not change."""

    # Under a sanitizer there are no guards, so that it also sees a stray read.
    GUARD = 0 if os.environ.get("TF_OPTIM_TEST_SANITIZED") else 256

    @staticmethod
    def available():
        found = hasattr(tf_optim_kernels, "cuda") and tf_optim_kernels.cuda.device_count() > 0
        if os.environ.get("TF_OPTIM_TEST_SIMULATED"):
            assert found and tf_optim_kernels.cuda.emulated, "the simulated driver did not load"
        if not found or tf_optim_kernels.cuda.emulated:
            return found
        # PyTorch holds the arrays on a real GPU.
        has_torch = importlib.util.find_spec("torch") is not None
        return has_torch and importlib.import_module("torch").cuda.is_available()

    def run(self, phase, call):
        sums = np.full((call.id_count, SUM_COUNT), np.nan)
        lists = call.state, call.inputs, call.settings, [sums]
        placed = [[self._place(array, call.misalign) for array in arrays] for arrays in lists]
        state, inputs, settings, (result,) = ([view for view, _ in pairs] for pairs in placed)
        bind = getattr(tf_optim_kernels.cuda, f"bind_{phase}")
        bind(call.plan, state, inputs, settings, result).enqueue()
        for arrays, pairs in zip(lists, placed, strict=True):
            writable = arrays is lists[3] or (arrays is call.state and phase == "apply")
            for array, (_, fetch) in zip(arrays, pairs, strict=True):
                after = fetch()
                if writable:
                    array[...] = after
                assert array.tobytes() == after.tobytes(), "a read-only array was written"
        return sums

    def _place(self, array, misalign):
        """Returns the array on the device, and a function that reads it back."""
        start = self.GUARD + misalign * array.itemsize
        end = start + array.nbytes
        image = np.full(max(end + self.GUARD, 8), GUARD_BYTE, np.uint8)  # PyTorch cannot view less
        image[start:end] = np.frombuffer(array.tobytes(), np.uint8)
        if tf_optim_kernels.cuda.emulated:
            memory, dtype = image, array.dtype
        else:
            import torch

            memory = torch.from_numpy(image).cuda()
            name = "bfloat16" if array.dtype == BFLOAT16 else array.dtype.name
            dtype = getattr(torch, name)

        def fetch():
            after = memory if memory is image else memory.cpu().numpy()
            guards = np.concatenate([after[:start], after[end:]])
            assert (guards == GUARD_BYTE).all(), "a kernel wrote outside its array"
            return after[start:end].view(array.dtype).reshape(array.shape)

        return memory[start:end].view(dtype).reshape(array.shape), fetch
