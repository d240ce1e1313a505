"""The parts of the package that depend on the environment. pyproject.toml holds the rest."""

import os
import pathlib
import shutil

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

from build_support import native, target, wheel

prebuilt = os.environ.get(wheel.PREBUILT)


class BuildWithCMake(build_ext):
    def run(self) -> None:
        if prebuilt:
            shutil.copytree(prebuilt, self.build_lib, dirs_exist_ok=True)
        else:
            native.build_into(native.ROOT if self.inplace else pathlib.Path(self.build_lib))

    def get_outputs(self) -> list[str]:
        folder = native.ROOT if self.inplace else pathlib.Path(self.build_lib)
        return [f"{self.build_lib}/{name}" for name in native.products_in(folder)]

    def get_output_mapping(self) -> dict[str, str]:
        in_place = native.products_in(native.ROOT) if self.inplace else []
        return {f"{self.build_lib}/{name}": name for name in in_place}


class Wheel(bdist_wheel):
    def run(self) -> None:
        # setuptools would pack whatever an earlier build has left there.
        shutil.rmtree(self.get_finalized_command("build").build_lib, ignore_errors=True)
        super().run()

    def get_tag(self) -> tuple[str, str, str]:
        python, abi, platform = super().get_tag()
        return ("py3", "none", platform) if prebuilt else (python, abi, platform)


# The wheel for every TensorFlow names none. pip would put `tensorflow` over `tensorflow-cpu`, and
# Keras 3 over the Keras 2 of TensorFlow 2.15.
tensorflow = None if prebuilt else target.find()
frameworks = [target.requirement(tensorflow), *target.keras_requirements(tensorflow)]
setup(
    install_requires=[
        *([] if prebuilt else frameworks),
        "absl-py",
        "matplotlib",
        "numpy",
        "pyyaml",
        "wrapt",
    ],
    extras_require={
        "tensorflow": frameworks,
        "legacy": target.legacy_requirements(tensorflow),
        "test": [
            "nvidia-cuda-nvrtc-cu12",
            "nvidia-cuda-runtime-cu12",
            "pybind11",
            "jedi",
            "pytest",
            "pytest-timeout",
            "pytest-xdist",
            "setuptools>=70.1",
            "tensorboard",
        ],
        "docs": [
            "griffelib==2.5.0",
            "mkdocs==1.6.1",
            "mkdocs-material==9.8.3",
            "mkdocstrings==1.0.8",
            "mkdocstrings-python==2.0.12",
            "pymdown-extensions==14.1",
            "ruff==0.17.8",
        ],
        # Pinned, because a new release formats and judges the same code differently.
        "lint": [
            "clang-format==23.1.5",
            "import-linter==2.18",
            "mypy==2.5.0",
            "ruff==0.17.8",
            "types-PyYAML",
        ],
    },
    ext_modules=[Extension("tf_optim_kernels", sources=[])],
    cmdclass={"build_ext": BuildWithCMake, "bdist_wheel": Wheel},
)
