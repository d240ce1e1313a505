"""Installs that go wrong, and what the user then sees. scripts/check_wheel.sh makes a good one."""

import dataclasses
import json
import os
import pathlib
import re
import shlex
import shutil
import subprocess
import sys
import venv

import pytest
import tensorflow as tf

import tf_optim
from build_support import native, target
from tf_optim._backends import choice
from tf_optim._backends.native import library, rebuild
from tf_optim._base import front_ends

TRAIN = """
import json, warnings
import numpy as np, tensorflow as tf

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import tf_optim

    for _ in range(2):
        model = tf.keras.Sequential([tf.keras.layers.Dense(1, kernel_initializer="zeros")])
        model.compile(tf_optim.AdamW(0.1), "mse")
        losses = [float(model.train_on_batch(np.ones((4, 2)), np.ones(4))) for _ in range(2)]
messages = [str(w.message) for w in caught if "tf_optim" in str(w.message)]
print(json.dumps([model.optimizer.active_backend, losses, messages]))
"""
needs_cmake = pytest.mark.skipif(bool(native.missing_tools()), reason="needs CMake and Ninja")


@pytest.fixture(autouse=True)
def default_switches(monkeypatch):
    for name in ("TF_OPTIM_CUDA", "TF_OPTIM_REQUIRE_NATIVE", "TF_OPTIM_PYTHON"):
        monkeypatch.delenv(name, raising=False)


def fallback_message(site):
    """Trains with the package in `site`, and returns its only message."""
    output = subprocess.check_output([sys.executable, "-c", TRAIN], cwd=site, text=True)
    backend, losses, [message] = json.loads(output.splitlines()[-1])
    assert backend == "portable"
    assert losses[1] < losses[0]
    return message


def command_in(message):
    return shlex.split(re.findall(r"`(.*?)`", message)[-1])


def write_record(folder, versions=(tf.__version__,)):
    record = {"shims": {version: f"{version}.so" for version in versions}, "cuda": False}
    (folder / "build_info.json").write_text(json.dumps(record))


def test_another_tensorflow_version_trains_with_one_message(tmp_path):
    shutil.copytree(library.FOLDER.parents[1], tmp_path / "tf_optim")
    write_record(tmp_path / "tf_optim" / "_backends" / "native", ["2.14.1"])
    message = fallback_message(tmp_path)
    assert f"built for TensorFlow 2.14.1, but this is TensorFlow {tf.__version__}" in message
    assert command_in(message)[1:5] == [sys.executable, "-m", "pip", "install"]


@needs_cmake
def test_install_without_a_compiler_trains_with_one_message(tmp_path, monkeypatch):
    source, site = tmp_path / "my source", tmp_path / "site"
    skipped = shutil.ignore_patterns(".*", "bazel-*", "build", "BUILD", "*output", "*venv*")
    shutil.copytree(native.ROOT, source, ignore=skipped)
    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--no-deps", "--target", site, source], check=True)

    assert not list(site.rglob("*.so")), "the checkout's own libraries were installed"
    message = fallback_message(site)
    assert "no C++ compiler was found" in message
    assert command_in(message)[-1] == str(source)
    doctor = subprocess.run(
        [sys.executable, site / "bin" / "tf-optim", "doctor"],
        env=os.environ | {"PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    assert doctor.returncode == 1
    assert "portable, because the op library was not built: no C++ compiler" in doctor.stdout


def test_gpu_without_cuda_falls_back_with_one_message(monkeypatch):
    without_cuda = dataclasses.replace(library.load(), has_cuda=False)
    monkeypatch.setattr(library, "load", lambda: without_cuda)
    monkeypatch.setattr(choice, "_warned", set())
    with pytest.warns(
        UserWarning, match="without CUDA .TF_OPTIM_CUDA was OFF.*pip install"
    ) as caught:
        chosen = [choice.choose("auto", "/GPU:0", tf.float32).name for _ in range(2)]
    assert chosen == ["portable", "portable"]
    assert len(caught) == 1
    assert choice.choose("auto", "/CPU:0", tf.float32).name == "native"
    with pytest.raises(RuntimeError, match="without CUDA"):
        choice.choose("native", "/GPU:0", tf.float32)


@pytest.mark.skipif(not front_ends.has_keras3(), reason="there is only one Keras")
def test_docs_give_the_import_under_the_error_for_the_wrong_front_end(front_end, keras):
    other = tf_optim.legacy if front_end is tf_optim.keras3 else tf_optim.keras3
    with pytest.raises(ValueError) as raised:
        keras.Sequential([keras.layers.Dense(1)]).compile(other.Adam(), "mse")
    error = str(raised.value).split(" at 0x")[0]
    page = (native.ROOT / "docs" / "install.md").read_text()
    assert error in page
    assert re.search(r"from (\S+) import", page.split(error)[1])[1] == front_end.__name__.replace(
        "legacy", "keras2"
    )


@pytest.mark.parametrize(
    ("built_for", "running", "accepted"),
    [
        ("2.19.0", "2.19.1", True),
        ("2.22.0rc1", "2.22.0-rc1", True),
        ("2.23.0.dev20260101", "2.23.0-dev20260101", True),
        ("2.23.0.dev20260101", "2.23.0-dev20260102", False),
        ("2.23.0.dev20260101", "2.23.0", False),
        ("2.2.0", "2.22.0", False),
    ],
)
def test_version_is_checked_before_loading(tmp_path, monkeypatch, built_for, running, accepted):
    loaded = []
    monkeypatch.setattr(tf, "__version__", running)
    monkeypatch.setattr(tf, "load_op_library", loaded.append)
    write_record(tmp_path, ["2.15.1", built_for, "2.16.2"])
    assert ("was built for" not in library.open_library(tmp_path).problem) == accepted
    assert loaded == [f"{tmp_path}/{built_for}.so"] * accepted


def test_an_early_keras_3_is_refused_by_name(monkeypatch):
    monkeypatch.setattr("keras.__version__", "3.6.0")
    with pytest.raises(ImportError, match=r"needs Keras 3\.7 .* This is Keras 3\.6\.0"):
        front_ends.has_keras3.__wrapped__()


def test_damaged_install_is_explained(tmp_path):
    assert "not built" in library.open_library(tmp_path).problem
    (tmp_path / f"{tf.__version__}.so").write_text("not a library")
    for text in ("{", "3", "[]", '"failure"'):
        (tmp_path / "build_info.json").write_text(text)
        assert "unreadable" in library.open_library(tmp_path).problem
    write_record(tmp_path)
    assert "does not load" in library.open_library(tmp_path).problem


@pytest.mark.parametrize(
    ("url", "more", "expected"),
    [
        ("file://{}", {"dir_info": {}}, "{}"),
        ("file://{}", {"vcs_info": {"vcs": "git", "commit_id": "ab1"}}, "git+file://{}@ab1"),
        (
            "https://a.invalid/s.zip",
            {"subdirectory": "b"},
            "https://a.invalid/s.zip#subdirectory=b",
        ),
        ("https://a.invalid/tf_optim.whl", {"archive_info": {}}, "."),
        ("file://{}/deleted", {"dir_info": {}}, "."),
    ],
)
def test_cure_names_the_origin(tmp_path, url, more, expected):
    record = tmp_path / "tf_optim-0.1.0.dist-info" / "direct_url.json"
    record.parent.mkdir()
    record.write_text(json.dumps({"url": url.format(tmp_path)} | more))
    advice = rebuild.advice(tmp_path)
    assert command_in(advice)[-1] == expected.format(tmp_path)
    assert ("in a checkout" in advice) == (expected == ".")


def test_cure_keeps_a_checkout_editable():
    assert command_in(rebuild.advice(native.ROOT))[-2:] == ["--editable", str(native.ROOT)]


@pytest.mark.parametrize(
    ("version", "legacy"), [("2.19.1", ["tf-keras==2.19.*"]), ("2.15.1", [])], ids=["2.19", "2.15"]
)
def test_build_targets_the_environments_tensorflow(tmp_path, monkeypatch, version, legacy):
    venv.create(tmp_path, symlinks=True)
    [site] = tmp_path.glob("lib/*/site-packages")
    files = {
        "tensorflow/__init__.py": "raise ImportError",
        f"tensorflow_cpu-{version}.dist-info/METADATA": f"Name: tensorflow_cpu\nVersion: {version}",
        f"tensorflow_cpu-{version}.dist-info/top_level.txt": "tensorflow",
        "isolation/sitecustomize.py": f"import sys; sys.path.remove({str(site)!r})",  # as pip does
    }
    for name, text in files.items():
        (site / name).parent.mkdir(exist_ok=True)
        (site / name).write_text(text)
    monkeypatch.setenv("PYTHONPATH", str(site / "isolation"))
    monkeypatch.setenv("TF_OPTIM_PYTHON", str(tmp_path / "bin" / "python"))

    found = target.find()
    assert found == target.TensorFlow("tensorflow_cpu", version, str(site / "tensorflow"))
    assert target.requirement(found) == "tensorflow_cpu>=2.15"
    assert target.legacy_requirements(found) == legacy
    assert target.keras_requirements(found) == ["keras>=3.7"] * bool(legacy)


@pytest.fixture
def failing_cuda(tmp_path, monkeypatch):
    """Puts in CMake's place a build that succeeds only without CUDA."""
    output = tmp_path / "output"

    def compile_(tensorflow, cuda):
        if cuda != "OFF":
            raise native.BuildError("a header is missing")
        (output / "lib" / native.FOLDER).mkdir(parents=True)
        for name in (native.MODULE, *native.libraries_of([tensorflow])):
            (output / "lib" / name).touch()

    monkeypatch.setattr(native, "BUILD", output)
    monkeypatch.setattr(native, "_compile", compile_)
    monkeypatch.setattr(target, "find", lambda: target.TensorFlow("tensorflow", "2.22.0", ""))


def test_a_failing_gpu_path_leaves_the_cpu_kernels(tmp_path, failing_cuda):
    native.build_into(tmp_path)
    assert (tmp_path / native.CORE).exists()
    record = json.loads((tmp_path / native.RECORD).read_text())
    assert record.pop("shims") == {"2.22.0": "libtf_optim_ops_2_22.so"}
    assert record == {"cuda": False, "cuda_failure": "a header is missing"}


@pytest.mark.parametrize(
    ("value", "message"),
    [("on", "a header is missing"), ("maybe", "one of AUTO, ON, OFF, got 'maybe'")],
)
def test_cuda_switch_can_stop_the_install(tmp_path, monkeypatch, failing_cuda, value, message):
    monkeypatch.setenv("TF_OPTIM_CUDA", value)
    with pytest.raises(SystemExit, match=message):
        native.build_into(tmp_path)


@needs_cmake
def test_required_build_fails_and_keeps_the_last_library(tmp_path, monkeypatch):
    old = pathlib.Path(tmp_path, native.CORE)
    old.parent.mkdir(parents=True)
    old.touch()
    monkeypatch.setattr(native, "BUILD", tmp_path / "build")
    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    monkeypatch.setenv("TF_OPTIM_REQUIRE_NATIVE", "1")
    with pytest.raises(SystemExit, match=r"no C\+\+ compiler was found"):
        native.build_into(tmp_path)
    assert old.exists()
