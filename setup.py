"""The parts of the package that depend on the environment. pyproject.toml holds the rest."""

import pathlib

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

from build_support import native, target


class BuildWithCMake(build_ext):
    def run(self) -> None:
        native.build_into(native.ROOT if self.inplace else pathlib.Path(self.build_lib))

    def get_outputs(self) -> list[str]:
        return [f"{self.build_lib}/{name}" for name in native.PRODUCTS]

    def get_output_mapping(self) -> dict[str, str]:
        in_place = [name for name in native.PRODUCTS if (native.ROOT / name).exists()]
        return {f"{self.build_lib}/{name}": name for name in in_place} if self.inplace else {}


tensorflow = target.find()
legacy = target.legacy_requirements(tensorflow)
setup(
    install_requires=[
        target.requirement(tensorflow),
        *target.keras_requirements(tensorflow),
        "absl-py",
        "matplotlib",
        "numpy",
        "pyyaml",
        "wrapt",
    ],
    extras_require={
        "legacy": legacy,
        "test": [
            "nvidia-cuda-nvrtc-cu12",
            "pybind11",
            "jedi",
            "pytest",
            "pytest-timeout",
            "pytest-xdist",
            "setuptools>=70.1",
            "tensorboard",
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
    cmdclass={"build_ext": BuildWithCMake},
)
