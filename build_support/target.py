"""Decides which TensorFlow to build for, and which one to depend on."""

import dataclasses
import json
import os
import subprocess
import sys

from build_support import probe

OLDEST = (2, 15)


@dataclasses.dataclass(frozen=True)
class TensorFlow:
    distribution: str  # "tensorflow", "tensorflow-cpu" ...
    version: str
    folder: str

    @property
    def release(self) -> tuple[int, int]:
        major, minor = self.version.split(".")[:2]
        return int(major), int(minor)


def _in_target_environment() -> dict[str, str] | None:
    # pip builds with the target's own interpreter, and hides its packages through PYTHON*
    # variables. -E ignores those.
    python = os.environ.get("TF_OPTIM_PYTHON") or sys.executable
    try:
        output = subprocess.check_output([python, "-E", "-P", probe.__file__], text=True)
        return json.loads(output.splitlines()[-1])
    except (OSError, ValueError, IndexError, subprocess.CalledProcessError) as error:
        raise SystemExit(
            f"Cannot ask {python} for its TensorFlow ({error}). "
            "Set TF_OPTIM_PYTHON to the interpreter that will use tf_optim."
        ) from error


def find() -> TensorFlow | None:
    """The target environment's TensorFlow, or else the one that was fetched for this build."""
    for look in (_in_target_environment, probe.describe):
        found = look()
        if found and TensorFlow(**found).release >= OLDEST:
            return TensorFlow(**found)
    return None


def requirement(tensorflow: TensorFlow | None) -> str:
    """Names the distribution that is there, and pins nothing, so that pip leaves it alone."""
    name = tensorflow.distribution if tensorflow else "tensorflow"
    return f"{name}>={OLDEST[0]}.{OLDEST[1]}"


def keras_requirements(tensorflow: TensorFlow | None) -> list[str]:
    """Before 3.7, Keras 3 has other variables and counters. TensorFlow 2.15 brings Keras 2."""
    return [] if tensorflow and tensorflow.release == (2, 15) else ["keras>=3.7"]


def legacy_requirements(tensorflow: TensorFlow | None) -> list[str]:
    """Keras 2 in the version that goes with `tensorflow`. Any other would replace it."""
    if tensorflow is None:
        return ["tf-keras"]
    major, minor = tensorflow.release
    return [f"tf-keras=={major}.{minor}.*"] if tensorflow.release > (2, 15) else []
