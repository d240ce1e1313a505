"""Gives each run a folder of its own, so that nothing is ever overwritten."""

import itertools
import os
import pathlib
import tempfile
from collections.abc import Callable


def prepare(parent: pathlib.Path) -> None:
    """Raises ValueError now, before any training, if the results could not be written.

    Args:
        parent: The folder of the runs.
    """
    try:
        parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=parent).close()
    except OSError as error:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise ValueError(f"Cannot write to the output folder '{parent}': {reason}.") from None


def write_run(parent: pathlib.Path, write: Callable[[pathlib.Path], object]) -> pathlib.Path:
    """Lets `write` fill a folder, which appears as the first free `run_N` once it is whole.

    Args:
        parent: The folder of the runs.
        write: Is given the folder to fill.
    """
    with tempfile.TemporaryDirectory(prefix=".unfinished_", dir=parent) as staging:
        folder = pathlib.Path(staging, "run")  # unlike `staging`, it has the usual permissions
        folder.mkdir()
        write(folder)
        names = (parent / f"run_{number}" for number in itertools.count(1))
        return folder.rename(next(name for name in names if not os.path.lexists(name)))
