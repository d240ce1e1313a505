"""The plot of a run's losses."""

import pathlib
from typing import Any

from tf_optim._tools.demo.training import Curves

LOSS_LABEL = "loss (nats per byte)"


def save_losses(figure: Any, curves: Curves, path: pathlib.Path) -> None:
    axes = figure.subplots()
    axes.plot(curves.steps, curves.training, marker=".", label="training")
    axes.plot(curves.steps, curves.held_out, marker=".", label="held out")
    axes.set(xlabel="step", ylabel=LOSS_LABEL)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)
