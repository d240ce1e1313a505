"""The code that finds the driver and NVRTC, and caches, loads and launches kernels.

It runs on tests/simulated_gpu, with the stand-in for NVRTC. Libraries are loaded once in a process,
so each scenario has a process of its own.
"""

import concurrent.futures
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import tf_optim_kernels

from tests.simulated_gpu import build

pytestmark = [
    pytest.mark.skipif(not hasattr(tf_optim_kernels, "cuda"), reason="built without CUDA"),
    pytest.mark.skipif(not shutil.which("g++"), reason="the stand-ins need g++"),
]

PRELUDE = """
import concurrent.futures, os
import numpy as np
from tf_optim_kernels import cuda
from tests.kernels import arrays
from tests.simulated_gpu import controls

cuda.search_for_nvrtc(os.environ["PACKAGES"].split(":"))

calls = controls.count

def operands(count=1):
    plan = "\\n".join([f"v2 variables={count}", *(f"sgd id={k}" for k in range(count))])
    settings = [np.array(x, np.float64) for x in [*arrays.common_settings(rate=1.0), 1.0]]
    weights = [np.zeros(5, np.float32) for _ in range(count)]
    return plan, weights, [np.ones(5, np.float32)] * count, settings

def bind(count=1, stream=0):
    call = operands(count)
    return cuda.bind_apply(*call, np.zeros((count, 6)), stream=stream), call[1]

def step(count=1, stream=0):
    call, weights = bind(count, stream)
    call.enqueue()
    assert (np.array(weights) == -1).all()

def failure(action=step):
    try:
        action()
    except (RuntimeError, ValueError) as error:
        return str(error)
    raise AssertionError("nothing failed")
"""


def can_load(name):
    script = f"import ctypes; ctypes.CDLL({name!r})"
    return subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    return build.host(tmp_path_factory.mktemp("simulated_gpu"))


@pytest.fixture
def run(stand_ins, tmp_path):
    """Runs a script with the stand-ins and an empty cache, and returns what it prints."""

    def run(script, **variables):
        paths = [str(Path(tf_optim_kernels.__file__).parent), str(build.ROOT)]
        own = {"TF_OPTIM_CACHE": str(tmp_path / "cache"), "PYTHONPATH": os.pathsep.join(paths)}
        environment = os.environ | stand_ins | own | {"PACKAGES": ""} | variables
        command = [sys.executable, "-P", "-c", PRELUDE + textwrap.dedent(script)]
        return subprocess.check_output(command, env=environment, text=True).strip()

    return run


@pytest.fixture
def package(stand_ins, tmp_path):
    """Installs a stand-in for NVRTC as pip does. Returns the variables that make it be found."""

    def package(description):
        major = description.split()[0]
        folder = tmp_path / "site/nvidia" / ("cuda_nvrtc" if major == "12" else "cu13") / "lib"
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(stand_ins["TF_OPTIM_NVRTC"], folder / f"libnvrtc.so.{major}")
        (folder / "nvrtc.txt").write_text(description)
        return {"TF_OPTIM_NVRTC": "", "PACKAGES": f"{tmp_path}/empty:{tmp_path}/site"}

    return package


def test_importing_starts_no_driver_and_a_second_step_loads_nothing(run):
    script = """
        print(calls("cuInit"))
        step(), step()
        print(calls("cuModuleLoadData"), calls("cuMemAlloc_v2"), calls("cuMemFree_v2"))
        print(controls.context_depth(), cuda.emulated)
    """
    assert run(script).split() == ["0", "2", "2", "2", "0", "True"]


@pytest.mark.parametrize(("version", "launches"), [("12010", "2"), ("12000", "4")])
def test_gpt2s_tensors_take_one_launch_and_one_for_their_sums(run, version, launches):
    assert (
        run('step(148); print(calls("cuLaunchKernel"))', SIMULATED_GPU_DRIVER=version) == launches
    )


def test_threads_and_gpus_share_images_but_not_contexts(run, tmp_path):
    script = """
        cuda.device_count()
        bound = []
        for gpu in (0, 1, 2) * 4:
            controls.set_owner(gpu)
            bound.append(bind(stream=controls.new_stream(gpu) if len(bound) > 5 else 0))
        def work(pair):
            for _ in range(5):
                pair[0].enqueue()
            return controls.context_depth()
        assert not any(concurrent.futures.ThreadPoolExecutor(4).map(work, bound))
        assert all((weights[0] == -5).all() for _, weights in bound)
        print(calls("cuModuleLoadData"))
    """
    assert run(script, SIMULATED_GPU_ARCHITECTURES="90 80 90") == "6"
    assert len(list((tmp_path / "cache").iterdir())) == 4


def test_threads_that_start_together_load_a_kernel_once(run):
    script = """
        list(concurrent.futures.ThreadPoolExecutor(8).map(lambda _: step(), range(8)))
        print(calls("cuModuleLoadData"))
    """
    assert run(script) == "2"


def test_kernels_are_loaded_again_after_a_reset(run):
    assert run('step(); controls.reset(0); step(); print(calls("cuModuleLoadData"))') == "4"


def test_host_memory_and_another_gpus_stream_are_refused(run):
    script = """
        cuda.device_count()
        print(failure(lambda: step(stream=controls.new_stream(1))))
        controls.set_owner(-1)
        print(failure())
    """
    stream, memory = run(script, SIMULATED_GPU_ARCHITECTURES="90 90").splitlines()
    assert "stream does not belong to the GPU" in stream
    assert "not in GPU memory" in memory


def test_no_driver(run):
    if can_load("libcuda.so.1"):
        pytest.skip("this machine has a driver")
    message = run("print(cuda.device_count(), failure())", LD_LIBRARY_PATH="")
    assert message.startswith("0 there is no CUDA driver") and "525 or newer" in message


@pytest.mark.parametrize(
    ("variables", "parts"),
    [
        ({"SIMULATED_GPU_DRIVER": "11080"}, ["supports CUDA 11.8", "need 12.0", "525 or newer"]),
        ({"SIMULATED_GPU_ARCHITECTURES": "none"}, ["could not start: no CUDA-capable device"]),
        ({"SIMULATED_GPU_ARCHITECTURES": "60"}, ["need sm_70", "got sm_60"]),
        (
            {"TF_OPTIM_NVRTC": "/absent/libnvrtc.so"},
            ["no usable NVRTC", "CUDA 12.8", "/absent/", "pip install nvidia-cuda-nvrtc-cu12"],
        ),
        ({"TF_OPTIM_NVRTC": "libm.so.6"}, ["libm.so.6 lacks nvrtc", "unset TF_OPTIM_NVRTC"]),
        ({"PATH": ""}, ["NVRTC 12.5 at", "NVRTC_ERROR_COMPILATION", "not found"]),
    ],
    ids=["old driver", "no GPU", "old GPU", "no NVRTC", "not NVRTC", "NVRTC fails"],
)
def test_an_unusable_machine_is_explained(run, variables, parts):
    message = run("print(failure())", **variables)
    assert [part for part in parts if part not in message] == [], message


@pytest.mark.parametrize(
    ("function", "error", "parts"),
    [
        ("cuMemAlloc_v2", 2, ["allocate memory: out of memory"]),
        ("cuModuleLoadData", 2, ["out of memory", "TF_FORCE_GPU_ALLOW_GROWTH"]),
        ("cuModuleLoadData", 200, ["error 200", "NVRTC 12.5", "CUDA 12.8", "Update the driver"]),
        ("cuLaunchKernel", 2, ["launch a tf_optim kernel: out of memory"]),
    ],
)
def test_a_refused_call_is_explained_and_can_be_tried_again(run, function, error, parts):
    script = f"""
        controls.fail("{function}", {error})
        print(failure())
        controls.fail("{function}", 0)
        step()
        assert controls.context_depth() == 0
    """
    message = run(script)
    assert [part for part in parts if part not in message] == [], message


@pytest.mark.parametrize(
    ("gpu", "driver", "expected"),
    [
        (90, 13000, "12.5 90 False"),  # every supported TensorFlow brings CUDA 12
        (87, 12080, "12.5 80 False"),  # code for the start of the family
        (103, 13000, "13.0 100 False"),  # not that of sm_101, a Tegra chip
        (101, 13000, "13.0 101 False"),
        (120, 13000, "13.0 120 False"),  # machine code is preferred to PTX
        (120, 12080, "12.5 90 True"),  # the driver refuses CUDA 13
    ],
)
def test_the_choice_of_nvrtc(run, package, gpu, driver, expected):
    variables = package("12 5 70 80 90") | package("13 0 75 80 90 100 101 120")
    if can_load("libnvrtc.so.12") or any(Path("/usr/local/cuda/lib64").glob("libnvrtc.so.1?")):
        pytest.skip("this machine's own NVRTC would compete")
    script = f"t = cuda.Toolchain({gpu}); step(); print(t.version, t.architecture, t.ptx)"
    machine = {
        "SIMULATED_GPU_ARCHITECTURES": str(gpu),
        "SIMULATED_GPU_DRIVER": str(driver),
    }
    assert run(script, **variables, **machine) == expected


@pytest.mark.parametrize(
    ("description", "gpu", "finding"),
    [("13 0 75 90", "90", "too new for the driver"), ("12 9 70 90", "120", "not know that GPU")],
)
def test_an_nvrtc_that_does_not_fit_is_named(run, package, tmp_path, description, gpu, finding):
    package(description)
    [path] = tmp_path.rglob("libnvrtc.so.*")
    message = run("print(failure())", TF_OPTIM_NVRTC=str(path), SIMULATED_GPU_ARCHITECTURES=gpu)
    version = ".".join(description.split()[:2])
    assert f"NVRTC {version} at {path}" in message and finding in message and "CUDA 12.8" in message


class TestCache:
    COMPILE = """
        compiled = cuda.programs(*operands())[-1].compile(cuda.Toolchain({}))
        print(compiled.from_cache, compiled.path)
    """

    @pytest.fixture
    def compile_(self, run):
        def compile_(architecture=90, **variables):
            found, _, path = run(self.COMPILE.format(architecture), **variables).partition(" ")
            return found == "True", path

        return compile_

    def test_what_was_compiled_without_a_gpu_serves_one(self, run):
        fill = """
            for program in cuda.programs(*operands()) + cuda.common_programs()[:1]:
                program.compile(cuda.Toolchain(90))
        """
        run(fill, SIMULATED_GPU_ARCHITECTURES="none")
        assert run('step(); print("stepped")', PATH="") == "stepped"  # nothing could compile

    def test_the_key_holds_the_architecture_and_the_compiler(self, compile_, package):
        first = compile_()
        others = [
            compile_(80),
            compile_(**package("12 6 90")),
            compile_(SIMULATED_GPU_DRIVER="12000"),
        ]
        assert [found for found, _ in (first, *others)] == [False] * 4
        assert compile_() == (True, first[1])

    def test_a_damaged_entry_is_rebuilt(self, compile_):
        path, other = Path(compile_()[1]), Path(compile_(80)[1])
        good = path.read_bytes()
        for damaged in (b"", good[:-9], good[:-9] + b"x" + good[-8:], other.read_bytes()):
            path.write_bytes(damaged)
            assert compile_() == (False, str(path))
            assert path.read_bytes() == good

    def test_a_folder_that_cannot_be_written_only_costs_time(self, run, compile_, tmp_path):
        (tmp_path / "file").touch()  # unlike permissions, this also stops root
        blocked = {"TF_OPTIM_CACHE": str(tmp_path / "file" / "cache")}
        assert compile_(**blocked) == (False, "")
        assert run('step(); print("stepped")', **blocked) == "stepped"

    def test_workers_fill_it_at_once(self, run, tmp_path):
        list(concurrent.futures.ThreadPoolExecutor(4).map(run, ["step()"] * 4))
        assert [path.suffix for path in (tmp_path / "cache").iterdir()] == [".kernel"] * 2
        run("step()", PATH="")

    def test_the_default_folder(self, run):
        script, unset = "print(cuda.cache_folder())", {"TF_OPTIM_CACHE": "", "HOME": "/h"}
        assert run(script, **unset, XDG_CACHE_HOME="/x") == "/x/tf_optim"
        assert run(script, **unset, XDG_CACHE_HOME="") == "/h/.cache/tf_optim"
