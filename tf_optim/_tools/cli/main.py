"""Parses the command line and runs a command.

This file imports nothing from tf_optim until a command is chosen, so that `--help` is quick.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from absl import logging
from absl.flags import argparse_flags

COMMANDS = {
    "train": "train a small transformer on text, and export it",
    "bench": "time the optimizers beside their peers",
    "doctor": "show what is installed, and check the kernels",
}
BAD_INPUT, INTERRUPTED = 2, 130


class _Parser(argparse_flags.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(BAD_INPUT, f"{self.prog}: error: {message} (see `{self.prog} --help`)\n")


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="tf-optim", description="Fused optimizers for TensorFlow.")
    commands = parser.add_subparsers(dest="command", required=True, parser_class=_Parser)
    chosen = next((word for word in words if word in COMMANDS), None)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        if name == chosen:
            module = importlib.import_module(f"tf_optim._tools.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run_command=module.run)
    return parser.parse_args(words)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command in `argv`, which leaves out the program's name, and returns its status."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    try:
        args = _parse(sys.argv[1:] if argv is None else argv)
        return args.run_command(args)
    except KeyboardInterrupt:
        print("tf-optim: interrupted", file=sys.stderr)
        return INTERRUPTED
    except (ImportError, OSError, ValueError) as error:
        if logging.level_debug():  # --verbosity=1
            raise
        print(f"tf-optim: error: {' '.join(str(error).split())}", file=sys.stderr)
        return BAD_INPUT
