"""The `tf-optim` script.

Importing anything from tf_optim loads TensorFlow, which takes seconds and fixes its log level.
So this runs the command line's own file, and the package loads once a command is chosen.
"""

import importlib.util
import pathlib
import runpy


def main() -> int:
    package = importlib.util.find_spec("tf_optim")
    assert package is not None and package.origin is not None
    return runpy.run_path(str(pathlib.Path(package.origin).parent / "_tools" / "cli" / "main.py"))[
        "main"
    ]()
